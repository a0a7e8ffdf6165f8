import argparse
import dataclasses
import re
from pathlib import Path

import pytest

from lorgnette import AsyncEngineArgs, EngineArgs
from lorgnette.core.compat import environment
from lorgnette.core.errors import InputError
from lorgnette.core.option import declared_options
from lorgnette.core.vllm_options import HARMLESS, REFUSED, RENAMED, VLLM_OPTIONS
from lorgnette.utils import FlexibleArgumentParser

MANUAL = (Path(__file__).parents[2] / "docs/vllm.md").read_text(encoding="utf-8")


def test_each_name_has_one_answer():
    assert len(VLLM_OPTIONS) == len(HARMLESS) + len(REFUSED) + len(RENAMED)
    assert not VLLM_OPTIONS.keys() & declared_options(EngineArgs).keys()


def test_harmless_options_give_one_notice(caplog):
    args = EngineArgs(
        "m", enforce_eager=True, swap_space=4, kv_cache_dtype="fp8", data_parallel_size=1
    )
    assert args == EngineArgs("m", enforce_eager=True)
    (record,) = caplog.records
    assert record.message.endswith(
        ": kv_cache_dtype, swap_space. The KV cache's type follows dtype."
    )


def test_turning_off_what_is_always_on_is_not_called_harmless(caplog):
    EngineArgs("m", enable_tower_connector_lora=False, enable_lora=True)
    turned_off, harmless = caplog.messages
    assert turned_off.startswith("enable_tower_connector_lora cannot be turned off")
    assert harmless.endswith("change no answer: enable_lora.")


def test_a_refused_option_passes_only_at_its_default():
    for name, refusal in REFUSED.items():
        for default in (None, *refusal.inert_values):
            assert EngineArgs("m", **{name: default}) == EngineArgs("m")
        with pytest.raises(InputError, match=f"{name} is not supported"):
            EngineArgs("m", **{name: {"image": 2}})


@pytest.mark.parametrize(
    ("options", "same"),
    [
        ({"max_cpu_loras": 2}, {"max_cpu_loras": 2, "max_loras": 2}),
        ({"language_model_only": False}, {}),
        ({"structured_outputs_config": {"disable_fallback": True}}, {}),
        (
            {"language_model_only": True, "limit_mm_per_prompt": {"vision_chunk": 0}},
            {"limit_mm_per_prompt": {"image": 0, "vision_chunk": 0}},
        ),
        ({"limit_mm_per_prompt": {"image": {"width": 512}}}, {}),
        (
            {"shutdown_timeout": 5, "h11_max_header_count": 9, "limits": {"choices": 2}},
            {"limits": {"drain_seconds": 5, "header_fields": 9, "choices": 2}},
        ),
        (
            {"speculative_model": "[ngram]", "num_speculative_tokens": 100},
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 64}},
        ),
        (
            {"structured_outputs_config": {"backend": "xgrammar", "reasoning_parser": "qwen3"}},
            {"reasoning_parser": "qwen3"},
        ),
        (
            {"guided_decoding_disable_any_whitespace": True},
            {"structured_outputs_config": {"disable_any_whitespace": True}},
        ),
    ],
)
def test_other_ways_to_say_the_same(options, same):
    assert EngineArgs("m", **options) == EngineArgs("m", **same)


def test_a_value_that_is_passed_over_gets_a_notice(caplog):
    args = EngineArgs(
        "m",
        language_model_only=True,
        limit_mm_per_prompt={"image": 4},
        speculative_config={"prompt_lookup_mx": 4},
    )
    assert (args.limit_mm_per_prompt, args.speculative_config) == ({"image": 0}, {})
    assert "language_model_only replaces" in caplog.text
    assert "Did you mean prompt_lookup_max" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_loras": 4, "max_cpu_loras": 2}, "max_cpu_loras.*at least 4"),
        ({"kv_cache_type": "fp8"}, "Did you mean kv_cache_dtype"),
        ({"limit_mm_per_prompt": {"image": {"cuont": 1}}}, "Did you mean count"),
        (
            {"structured_outputs_config": {"enable_in_reasoning": True}},
            "enable_in_reasoning is not",
        ),
        (
            {
                "structured_outputs_config": {"reasoning_parser": "qwen3"},
                "reasoning_parser": "granite",
            },
            "different parsers",
        ),
    ],
)
def test_refusals(options, words):
    with pytest.raises(InputError, match=words):
        EngineArgs("m", **options)


def test_the_environment_sets_limits_and_gives_way_to_the_option(monkeypatch):
    monkeypatch.setenv("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    monkeypatch.setenv("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", "2")
    monkeypatch.setenv("VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB", "8")
    monkeypatch.setenv("VLLM_MAX_N_SEQUENCES", "4")
    monkeypatch.setenv("VLLM_MAX_IMAGE_PIXELS", "0")
    args = EngineArgs("m", limits={"choices": 3})
    assert args.limits == {"redirects": 0, "download_bytes": 2 << 20, "choices": 3}


def test_a_variable_that_we_cannot_honour_is_named(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    monkeypatch.setenv("VLLM_SKIP_MODEL_NAME_VALIDATION", "1")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "0")
    EngineArgs("org/model")
    named = [record.message.partition(" has no effect")[0] for record in caplog.records]
    assert named == ["VLLM_SKIP_MODEL_NAME_VALIDATION", "VLLM_USE_MODELSCOPE"]


@pytest.mark.parametrize("parser_class", [FlexibleArgumentParser, argparse.ArgumentParser])
def test_a_scripts_parser_gives_the_engines_keywords(parser_class, caplog):
    parser = EngineArgs.add_cli_args(parser_class())
    parser.set_defaults(model="m")
    assert EngineArgs(**vars(parser.parse_args([]))) == EngineArgs("m")
    assert not caplog.records
    assert "--max-model-len" in parser.format_help()

    parser.add_argument("--own", type=int)
    namespace = parser.parse_args(["--own=1", "--max-loras=64", "-tp", "2", "--enable-lora"])
    assert (namespace.own, namespace.seed, namespace.enable_lora) == (1, 0, True)
    args = AsyncEngineArgs.from_cli_args(namespace)
    assert args == EngineArgs("m", max_loras=64, tensor_parallel_size=2)
    assert EngineArgs(**dataclasses.asdict(args)) == args


def test_a_script_may_have_a_task_of_its_own():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--task")
    namespace = parser.parse_args(["--model", "m", "--task", "table"])
    assert EngineArgs.from_cli_args(namespace) == EngineArgs("m")


def test_a_list_that_a_repeated_flag_replaces_gets_a_notice(caplog):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(allowed_media_domains=["a"])
    parser.parse_args(["--allowed-media-domains", "b"])
    assert not caplog.records
    namespace = parser.parse_args(["--allowed-media-domains", "b", "--allowed-media-domains", "c"])
    assert namespace.allowed_media_domains == ["c"]
    assert "Only the last --allowed-media-domains counts" in caplog.text


def test_the_flexible_parser_reads_vllms_spellings(capsys):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    namespace = parser.parse_args(["--max_model_len", "8k", "--limit-mm-per-prompt.image", "2"])
    assert (namespace.max_model_len, namespace.limit_mm_per_prompt) == (8000, {"image": 2})
    with pytest.raises(SystemExit):
        parser.parse_args(["--max-modle-len", "2"])
    assert "Did you mean --max-model-len?" in capsys.readouterr().err


def names_in_manual(answer):
    """The names in the first cell of each row whose second cell starts with that word."""
    names = set()
    for cell in re.findall(rf"^\| ([^|]+) \| {answer}\b", MANUAL, re.MULTILINE):
        names.update(re.findall(r"`(\w+)`", cell))
    return names


def test_the_manual_gives_the_same_answers_as_the_code():
    assert names_in_manual("Refused") == REFUSED.keys()
    with_notes = {name for name, harmless in HARMLESS.items() if harmless.note}
    assert names_in_manual("Notice") == with_notes | environment.NOTED_VARIABLES.keys()
    assert [name for name in [*RENAMED, *environment.LIMIT_VARIABLES] if name not in MANUAL] == []
