import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lorgnette import EngineArgs, SamplingParams
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.core.option import declared_options
from lorgnette.server.settings import Settings


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_num_seq": 4}, "Did you mean max_num_seqs"),
        ({"dtype": "int4"}, "int4.*float32"),
        ({"device": "tpu"}, "tpu.*cuda:1"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size.*at least 1"),
        ({"max_num_seqs": 0}, "max_num_seqs.*at least 1"),
        ({"max_model_len": "long"}, "max_model_len"),
        ({"hf_overrides": len}, "hf_overrides must be a dict"),
        ({"limit_mm_per_prompt": {"images": 1}}, "Did you mean image"),
        ({"allowed_media_domains": "example.com"}, "must be a list"),
        ({"enable_prefix_caching": "off"}, "True or False"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(InputError, match=words):
        EngineArgs("m", **options)


def test_values_are_normalized_and_survive_a_copy():
    args = EngineArgs(
        Path("m"),
        dtype=torch.float32,
        max_model_len=-1,
        seed=None,
        limit_mm_per_prompt={"image": {"count": 2}},
    )
    assert (args.model, args.dtype, args.max_model_len, args.seed) == ("m", "float32", None, 0)
    assert args.limit_mm_per_prompt == {"image": 2}
    assert EngineArgs(**dataclasses.asdict(args)) == args == dataclasses.replace(args)
    assert "secret" not in repr(EngineArgs("m", hf_token="secret"))


def test_the_cache_size_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "2")
    assert EngineArgs("m").kv_cache_memory_bytes == 2 * 2**30
    assert EngineArgs("m", kv_cache_memory_bytes=5000).kv_cache_memory_bytes == 5000
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "lots")
    with pytest.raises(InputError, match="VLLM_CPU_KVCACHE_SPACE"):
        EngineArgs("m")


def test_the_manual_names_every_option():
    docs = Path(__file__).parents[2] / "docs"
    manual = "".join((docs / name).read_text("utf-8") for name in ("python-api.md", "vllm.md"))
    honoured = [
        field.name for kind in (EngineArgs, SamplingParams) for field in dataclasses.fields(kind)
    ]
    assert [name for name in honoured if f"`{name}" not in manual] == []


@pytest.mark.parametrize("declaring", [EngineArgs, Limits, SamplingParams, Settings])
def test_a_default_is_within_its_own_range(declaring):
    for name, declared in declared_options(declaring).items():
        if declared.default is not None and name != "device":
            assert declared.check(name, declared.default) == declared.default


def test_a_default_is_not_shared_between_instances():
    EngineArgs("m").hf_overrides["key"] = 1
    assert EngineArgs("m").hf_overrides == {}


def test_the_manual_names_every_limit():
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "security.md").read_text(encoding="utf-8")
    assert [name for name in declared_options(Limits) if f"`{name}`" not in manual] == []


def test_importing_the_package_leaves_torch_alone():
    names = ("sampling_params", "outputs", "logprobs", "multimodal.utils")
    modules = ", ".join(f"lorgnette.{name}" for name in names)
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"],
        check=True,
    )
