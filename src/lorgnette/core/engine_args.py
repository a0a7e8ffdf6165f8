"""The engine's options, which are the keywords of `LLM` and the flags of `lorgnette serve`."""

import argparse
import logging
import os
import re
from copy import copy
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from lorgnette.core import checks
from lorgnette.core.answer_markers import REASONING_PARSERS
from lorgnette.core.device_default import DeviceDefault, for_device
from lorgnette.core.errors import InputError
from lorgnette.core.flags import add_flag
from lorgnette.core.limits import Limits
from lorgnette.core.option import (
    Choice,
    Dict,
    Integer,
    ListOf,
    Number,
    Switch,
    Text,
    TextOrTrue,
    check_options,
    declared_options,
    option,
)
from lorgnette.core.vllm_options import HARMLESS, REFUSED

log = logging.getLogger(__name__)

DEFAULT_GPU_MEMORY_UTILIZATION = 0.9

_Parser = TypeVar("_Parser", bound=argparse.ArgumentParser)
# The default of each follows the other's value, so a parser must not fill it in.
_LINKED_DEFAULTS = ("max_loras", "max_cpu_loras")

_DTYPE = Choice("auto", "float32", "bfloat16", "float16")
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}
_QUANTIZATION = Choice(
    "auto",
    "int8",
    "int8_balanced",
    "int8_fast",
    "int4",
    "awq",
    "bitsandbytes",
    "compressed-tensors",
    "fp8",
    "gptq",
)
# vLLM's other words for these values, most of which name a kernel.
_QUANTIZATION_ALIASES = {
    "none": "auto",
    "auto_awq": "awq",
    "awq_marlin": "awq",
    "auto_gptq": "gptq",
    "gptq_marlin": "gptq",
    "compressed_tensors": "compressed-tensors",
    "fbgemm_fp8": "fp8",
    "fp8_per_block": "fp8",
    "fp8_per_channel": "fp8",
    "fp8_per_tensor": "fp8",
}
_LONGEST_DRAFT = 64


def _check_dtype(name: str, value: object) -> str:
    spelled = str(value).removeprefix("torch.")
    return _DTYPE.check(name, _DTYPE_ALIASES.get(spelled, spelled))


def _check_quantization(name: str, value: object) -> str:
    spelled = str(value).lower()
    return _QUANTIZATION.check(name, _QUANTIZATION_ALIASES.get(spelled, spelled))


def _check_device(name: str, value: object) -> str:
    device = str(value)
    if device == "auto":
        name = "LORGNETTE_DEVICE"
        device = os.environ.get(name) or "auto"
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise InputError(
            f"{name}={checks.show(device)} is not supported. "
            "Use auto, cpu, cuda, or a GPU like cuda:1."
        )
    return device


def _check_max_model_len(name: str, value: object) -> int | None:
    if value in (-1, "auto"):
        return None
    return checks.integer(name, value, 2)


def _check_batch_size(name: str, value: object) -> int:
    if isinstance(value, DeviceDefault):
        return value  # The usual check would make it a plain integer.
    return checks.integer(name, value, 1)


def _check_byte_count(name: str, value: object) -> int:
    """Scripts write sizes like 4e9, which is a float."""
    return int(checks.number(name, value, 1))


def _check_speculative_config(name: str, value: object) -> dict[str, Any]:
    counts = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
    config = checks.mapping(name, value, ("method", *counts))
    method = config.get("method", "ngram")
    if method != "ngram":
        raise InputError(f'{name} supports only the method "ngram", got {checks.show(method)}.')
    for key in counts:
        if key in config:
            least = config.get("prompt_lookup_min", 1) if key == "prompt_lookup_max" else 1
            checks.integer(f"{name}[{key!r}]", config[key], least, _LONGEST_DRAFT)
    return config


def _check_default_loras(name: str, value: object) -> dict[str, str]:
    paths = checks.mapping(name, value, ["image"])
    return {kind: Text().check(f"{name}[{kind!r}]", path) for kind, path in paths.items()}


def _check_media_limits(name: str, value: object) -> dict[str, int]:
    counts = {}
    for kind, limit in checks.mapping(name, value, ("image", "video", "audio")).items():
        # vLLM also takes {"count": 2, "width": 512}, whose sizes only guide its memory profiling.
        count = limit.get("count") if isinstance(limit, dict) else limit
        counts[kind] = checks.integer(f"{name}[{kind!r}]", count, 0)
    return counts


def _check_limits(name: str, value: object) -> dict[str, float]:
    Limits.of(value)
    return checks.mapping(name, value)


@dataclass(init=False, kw_only=True)
class EngineArgs:
    """As in vLLM, a keyword that is None takes its default."""

    # What to load. These count in a job's fingerprint through the files that they name.
    model: str = option("", Text("MODEL"), "A hub id or a folder.")
    revision: str | None = option(None, Text(), "The model's branch, tag or commit on the hub.")
    tokenizer: str | None = option(None, Text(), "A hub id or a folder, if not the model's.")
    tokenizer_revision: str | None = option(None, Text(), "The tokenizer's branch, tag or commit.")
    download_dir: str | None = option(None, Text("DIR"), "Where to cache files from the hub.")
    hf_token: str | bool | None = option(
        None, TextOrTrue(), "A hub token; alone, the one that `hf auth login` saved.", secret=True
    )

    # How to load it.
    hf_overrides: dict[str, Any] = option(
        {}, Dict(), "Values to lay over config.json.", changes_answers=True
    )
    dtype: str = option(
        "auto",
        _DTYPE,
        "auto is fast and float32 is exact; the others need a GPU.",
        check=_check_dtype,
        changes_answers=True,
    )
    quantization: str = option(
        "auto",
        _QUANTIZATION,
        "The number format. int4 and bitsandbytes round a float checkpoint's decoder to 4 bits.",
        check=_check_quantization,
        changes_answers=True,
    )
    load_format: str = option(
        "auto",
        Choice("auto", "safetensors", "bitsandbytes", "dummy"),
        "dummy gives random weights, for sizing and benchmarks.",
        changes_answers=True,
    )
    seed: int = option(0, Integer(0, 2**64 - 1), "Seeds the requests that have no seed.")

    # Where it runs. These change only rounding, so that a job may be resumed on other hardware.
    device: str = option(
        "auto",
        Text(),
        "cpu, cuda or cuda:N; auto takes a GPU if there is one that works.",
        check=_check_device,
    )
    gpu_memory_utilization: float | None = option(
        None,
        Number(0.001, 1),
        f"The share of a GPU's memory to fill. Default: {DEFAULT_GPU_MEMORY_UTILIZATION}.",
    )
    tensor_parallel_size: int = option(1, Integer(1), "Split each layer between this many devices.")
    pipeline_parallel_size: int = option(1, Integer(1), "Split the layers into this many stages.")

    # Scheduling and caches.
    max_model_len: int | None = option(
        None,
        Integer(2),
        "The most tokens in a prompt and its answer. Default: what the model and the cache allow.",
        check=_check_max_model_len,
        changes_answers=True,
    )
    max_num_seqs: int = option(
        DeviceDefault(64, on_gpu=128),
        Integer(1),
        "The most sequences, or pages, in one step; a GPU's default is higher.",
        check=_check_batch_size,
    )
    # A prompt's step launches each kernel from Python, so a GPU needs a long one to stay busy.
    max_num_batched_tokens: int = option(
        DeviceDefault(1024, on_gpu=4096),
        Integer(1),
        "The most tokens in one step; a GPU's default is higher.",
        check=_check_batch_size,
    )
    kv_cache_memory_bytes: int | None = option(
        None,
        Integer(1),
        "The KV cache's size. Default: VLLM_CPU_KVCACHE_SPACE in GiB, or what suits the device.",
        check=_check_byte_count,
    )
    enable_prefix_caching: bool = option(True, Switch(), "Reuse the KV blocks of equal prefixes.")
    mm_processor_cache_gb: float = option(
        0.25, Number(0), "The size of the cache of encoded tiles; 0 turns it off."
    )
    enforce_eager: bool = option(False, Switch(), "Run each decoding step op by op.")
    speculation: bool = option(True, Switch(), "Draft tokens, and check several in one step.")
    speculative_config: dict[str, Any] = option(
        {},
        Dict(),
        "num_speculative_tokens, prompt_lookup_min and prompt_lookup_max.",
        check=_check_speculative_config,
    )
    max_logprobs: int = option(20, Integer(-1), "The most top logprobs; -1 lifts the limit.")

    # Adapters. Those that a job uses count in its fingerprint through their files.
    max_loras: int = option(8, Integer(1), "The most adapters in one step.")
    max_cpu_loras: int = option(32, Integer(1), "The adapters kept loaded; at least max_loras.")
    max_lora_rank: int = option(512, Integer(1), "The highest rank of an adapter.")
    default_mm_loras: dict[str, str] = option(
        {},
        Dict(),
        'An adapter for requests with an image that name none, as {"image": PATH}.',
        check=_check_default_loras,
    )
    use_shipped_lora: bool = option(True, Switch(), "Apply the adapter that comes with a model.")

    # Prompts. Converting is always greedy, so the generation config does not change its answers.
    generation_config: str = option(
        "auto", Text(), "Where sampling defaults come from: auto, vllm for none, or a folder."
    )
    override_generation_config: dict[str, Any] = option(
        {}, Dict(), "Values to lay over the generation config."
    )
    chat_template: str | None = option(
        None, Text(), "Jinja text, or a file of it, in place of the model's.", changes_answers=True
    )
    default_chat_template_kwargs: dict[str, Any] = option(
        {}, Dict(), "Variables for the chat template.", changes_answers=True
    )
    reasoning_parser: str = option(
        "",
        Choice("", *REASONING_PARSERS),
        "How the model marks its reasoning, which structured output then leaves free.",
    )
    mm_processor_kwargs: dict[str, Any] = option(
        {}, Dict(), "The model family's image options.", changes_answers=True
    )

    # What requests may ask for.
    limit_mm_per_prompt: dict[str, int] = option(
        {}, Dict(), 'The most images in a prompt, as {"image": N}.', check=_check_media_limits
    )
    enable_mm_embeds: bool = option(
        False, Switch(), "Let a server's clients send image embeddings in place of images."
    )
    allowed_local_media_path: str = option(
        "", Text("DIR"), "The only folder that images are read from."
    )
    allowed_media_domains: list[str] = option(
        [],
        ListOf(Text("HOST")),
        "The only hosts, addresses and ranges that images are downloaded from.",
        protects=True,
    )
    limits: dict[str, float] = option({}, Dict(), "Limits to change.", check=_check_limits)

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        given = _honoured(options)
        for name, declared in declared_options(EngineArgs).items():
            setattr(self, name, given.get(name, declared.default))
        self.model = Text().check("model", model)
        check_options(self)

        # What follows depends on several options, or on the environment.
        if self.kv_cache_memory_bytes is None:
            self.kv_cache_memory_bytes = _cache_bytes_from_environment()
        if self.load_format == "bitsandbytes":
            if self.quantization not in ("auto", "bitsandbytes"):
                raise InputError(
                    'load_format="bitsandbytes" means quantization="bitsandbytes". '
                    "Leave one of the two options out."
                )
            self.quantization = "bitsandbytes"
        if "max_cpu_loras" not in given:
            self.max_cpu_loras = max(self.max_cpu_loras, self.max_loras)
        checks.integer("max_cpu_loras", self.max_cpu_loras, self.max_loras)
        if self.speculative_config and not self.speculation:
            raise InputError(
                "speculative_config has no use with speculation off. Leave one of them out."
            )

    @staticmethod
    def add_cli_args(parser: _Parser, async_args_only: bool = False) -> _Parser:
        """Adds a flag for each keyword. `LLM(**vars(namespace))` takes all that they give.

        The two engines have the same keywords, so `async_args_only` adds none.
        """
        if async_args_only:
            return parser
        add = parser.add_argument_group("engine").add_argument
        declared = declared_options(EngineArgs)
        for name, each in declared.items():
            action = add_flag(add, name, each.kind, each.help.replace("%", "%%"))
            if name not in _LINKED_DEFAULTS:
                action.default = copy(each.default)
        kinds = HARMLESS | {name: refusal.kind for name, refusal in REFUSED.items()}
        for name, kind in kinds.items():
            add_flag(add, name, kind)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes the engine's options from a namespace, which may hold a script's own as well."""
        known = {*declared_options(cls), *HARMLESS, *REFUSED}
        return cls(**{name: value for name, value in vars(args).items() if name in known})


def with_device_defaults(args: EngineArgs, *, gpu: bool) -> EngineArgs:
    """Returns a copy in which the options that were left out have their default for that device."""
    args = copy(args)
    args.max_num_seqs = for_device(args.max_num_seqs, gpu=gpu)
    args.max_num_batched_tokens = for_device(args.max_num_batched_tokens, gpu=gpu)
    return args


def _honoured(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords that we act on. Logs the harmless ones, and raises for any other."""
    declared = declared_options(EngineArgs)
    for name, value in options.items():
        if name in REFUSED:
            REFUSED[name].check(name, value)
        elif name not in declared and name not in HARMLESS:
            hint = checks.nearest(name, [*declared, *HARMLESS, *REFUSED]) or " Leave it out."
            raise InputError(f"{checks.show(name)} is not an option of lorgnette.{hint}")
    given = {name: value for name, value in options.items() if value is not None}
    harmless = sorted(given.keys() & HARMLESS.keys())
    if harmless:
        names = ", ".join(harmless)
        log.warning("These options have no effect in lorgnette and change no answer: %s.", names)
    return {name: value for name, value in given.items() if name in declared}


def _cache_bytes_from_environment() -> int | None:
    name = "VLLM_CPU_KVCACHE_SPACE"
    value = os.environ.get(name) or "0"
    try:
        gibibytes = float(value)
    except ValueError:
        raise InputError(f"{name} must be a number of GiB, got {checks.show(value)}.") from None
    size = int(checks.number(name, gibibytes, 0) * 2**30)
    return size or None
