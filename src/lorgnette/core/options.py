"""The engine's options. Each of vLLM's keywords is honoured, accepted as harmless, or refused by name."""

import logging
import os
import re
from dataclasses import dataclass, field, fields
from typing import Any

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits

log = logging.getLogger(__name__)

# These cannot change an answer here: they tune machinery that we lack, or switch on what needs no switch.
HARMLESS = frozenset({
    "async_scheduling", "attention_backend", "block_size", "compilation_config", "cpu_offload_gb",
    "disable_custom_all_reduce", "disable_log_requests", "disable_log_stats", "distributed_executor_backend",
    "enable_chunked_prefill", "enable_log_requests", "enable_lora", "enable_lora_embedding_modules",
    "enable_tower_connector_lora", "fully_sharded_loras", "lora_dtype",
    "mm_encoder_tp_mode", "mm_processor_cache_type", "optimization_level",
    "served_model_name", "skip_mm_profiling", "swap_space", "trust_remote_code", "trust_request_mm_kwargs",
    "use_tqdm_on_load",
})  # fmt: skip

_REPLICAS = "Start a server for each replica, or use `lorgnette serve --ray`."
_PARSE_IT = "Parse the answer's text yourself."

# Keyword: the values beside None that ask for nothing, and the remedy for any other.
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "data_parallel_size": ((1,), _REPLICAS),
    "kv_transfer_config": ((), _REPLICAS),
    "quantization": ((), 'Load the unquantized checkpoint: dtype="auto" quantizes it on a CPU.'),
    "kv_cache_dtype": (("auto",), "The cache's type follows dtype."),
    "scheduling_policy": (("fcfs",), "Requests start in the order given."),
    "lora_modules": (([],), "Pass lora_request with each call."),
    "lora_target_modules": (
        ([],),
        "An adapter is applied whole; save a copy without the modules to leave out.",
    ),
    "logits_processors": (
        ([],),
        "Use logit_bias, allowed_token_ids, bad_words or repetition_detection.",
    ),
    "logprobs_mode": (
        ("raw_logprobs",),
        "Logprobs are the model's own, before temperature and penalties.",
    ),
    "tool_call_parser": (("",), _PARSE_IT),
    "reasoning_parser": (("",), _PARSE_IT),
    "enable_mm_embeds": ((False,), "Pass the images themselves."),
    "enable_prompt_embeds": ((False,), "Pass text or token ids."),
    "runner": (("auto", "generate"), "lorgnette only generates text."),
    "tokenizer_mode": (("auto", "hf"), "The tokenizer is read from the checkpoint's own files."),
    "skip_tokenizer_init": ((False,), "Leave it out, and pass detokenize=False in SamplingParams."),
}

GPU_SHARE = 0.9  # the default of gpu_memory_utilization
DTYPES = ("auto", "float32", "bfloat16", "float16")
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}


@dataclass(init=False, kw_only=True)
class EngineArgs:
    """The fields are the honoured keywords. As in vLLM, None asks for a keyword's default."""

    model: str
    tokenizer: str | None = None
    revision: str | None = None
    tokenizer_revision: str | None = None
    download_dir: str | None = None
    hf_token: str | bool | None = field(default=None, repr=False)
    hf_overrides: dict[str, Any]
    dtype: str = "auto"  # one of DTYPES
    load_format: str = "auto"  # or "dummy" for random weights
    seed: int = 0

    device: str = "auto"  # or "cpu", "cuda" or "cuda:N"
    gpu_memory_utilization: float | None = None  # None is GPU_SHARE
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1

    max_model_len: int | None = None  # None is the most that the model and the cache allow
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 1024
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True
    mm_processor_cache_gb: float = 0.25
    enforce_eager: bool = False
    speculation: bool = True
    speculative_config: dict[str, Any]
    max_logprobs: int = 20  # -1 lifts the limit

    max_loras: int = 8  # in one step
    max_cpu_loras: int = 32  # kept loaded; max_loras if that is more
    max_lora_rank: int = 512
    default_mm_loras: dict[str, str]
    use_shipped_lora: bool = True

    generation_config: str = "auto"  # or "vllm" for none, or a folder
    override_generation_config: dict[str, Any]
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]
    limit_mm_per_prompt: dict[str, int]
    allowed_local_media_path: str = ""
    allowed_media_domains: list[str]
    limits: dict[str, float]  # changes to `Limits`

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        honoured = _honoured({"model": model, **options})
        for name, value in honoured.items():
            if isinstance(value, os.PathLike):
                honoured[name] = os.fspath(value)
        for name in (
            "hf_overrides",
            "override_generation_config",
            "default_chat_template_kwargs",
            "mm_processor_kwargs",
            "limits",
        ):
            honoured[name] = checks.mapping(name, honoured.get(name))
        honoured["limit_mm_per_prompt"] = _media_limits(honoured.get("limit_mm_per_prompt"))
        honoured["speculative_config"] = _speculative_config(honoured.get("speculative_config"))
        defaults = checks.mapping("default_mm_loras", honoured.get("default_mm_loras"), ["image"])
        honoured["default_mm_loras"] = {
            kind: checks.text(
                "default_mm_loras['image']",
                os.fspath(path) if isinstance(path, os.PathLike) else path,
            )
            for kind, path in defaults.items()
        }
        domains = checks.items("allowed_media_domains", honoured.get("allowed_media_domains", []))
        honoured["allowed_media_domains"] = [
            checks.text("each of allowed_media_domains", each) for each in domains
        ]
        honoured["model"] = checks.text("model", honoured.get("model"))
        vars(self).update(honoured)
        self._check()

    def _check(self) -> None:
        names = (
            "tokenizer",
            "revision",
            "tokenizer_revision",
            "download_dir",
            "generation_config",
            "chat_template",
        )
        for name in (*names, "allowed_local_media_path"):
            if getattr(self, name) is not None:
                checks.text(name, getattr(self, name))
        if not isinstance(self.hf_token, str | bool | None):
            raise InputError(
                "hf_token must be a string, or True for the token that `hf auth login` saved."
            )
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = _DTYPE_ALIASES.get(dtype, dtype)
        if self.dtype not in DTYPES:
            raise InputError(
                f"dtype={checks.show(dtype)} is not supported. Use one of {', '.join(DTYPES)}."
            )
        self.device = _device(str(self.device))
        if (share := self.gpu_memory_utilization) is not None:
            self.gpu_memory_utilization = checks.number("gpu_memory_utilization", share, 0.001, 1)
        self.tensor_parallel_size = checks.integer(
            "tensor_parallel_size", self.tensor_parallel_size, 1
        )
        self.pipeline_parallel_size = checks.integer(
            "pipeline_parallel_size", self.pipeline_parallel_size, 1
        )
        self.seed = checks.integer("seed", self.seed, 0, 2**64 - 1)
        if self.max_model_len in (None, -1, "auto"):
            self.max_model_len = None
        else:
            self.max_model_len = checks.integer("max_model_len", self.max_model_len, 2)
        self.max_num_seqs = checks.integer("max_num_seqs", self.max_num_seqs, 1)
        self.max_num_batched_tokens = checks.integer(
            "max_num_batched_tokens", self.max_num_batched_tokens, 1
        )
        if self.kv_cache_memory_bytes is None:
            self.kv_cache_memory_bytes = _cache_bytes_from_environment()
        else:
            self.kv_cache_memory_bytes = int(
                checks.number("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1)
            )
        self.mm_processor_cache_gb = checks.number(
            "mm_processor_cache_gb", self.mm_processor_cache_gb, 0
        )
        self.max_logprobs = checks.integer("max_logprobs", self.max_logprobs, -1)
        self.max_loras = checks.integer("max_loras", self.max_loras, 1)
        held = vars(self).get("max_cpu_loras", max(self.max_cpu_loras, self.max_loras))
        self.max_cpu_loras = checks.integer("max_cpu_loras", held, self.max_loras)
        self.max_lora_rank = checks.integer("max_lora_rank", self.max_lora_rank, 1)
        checks.flag("enable_prefix_caching", self.enable_prefix_caching)
        if self.load_format not in ("auto", "safetensors", "dummy"):
            raise InputError(
                f'load_format must be "auto", "safetensors" or "dummy", got {checks.show(self.load_format)}.'
            )
        checks.flag("use_shipped_lora", self.use_shipped_lora)
        if not checks.flag("speculation", self.speculation) and self.speculative_config:
            raise InputError(
                "speculative_config has no use with speculation off. Leave one of them out."
            )
        checks.flag("enforce_eager", self.enforce_eager)
        Limits.of(self.limits)


def _honoured(options: dict[str, Any]) -> dict[str, Any]:
    """Sorts keywords: raises for a refused or unknown one, logs the harmless ones, and returns the rest."""
    names = {each.name for each in fields(EngineArgs)}
    for name, value in options.items():
        if name in REFUSED:
            defaults, remedy = REFUSED[name]
            if value is not None and value not in defaults:
                raise InputError(f"{name} is not supported, got {checks.show(value)}. {remedy}")
        elif name not in names and name not in HARMLESS:
            hint = checks.nearest(name, [*names, *HARMLESS, *REFUSED]) or " Leave it out."
            raise InputError(f"{checks.show(name)} is not an option of lorgnette.{hint}")
    given = {name: value for name, value in options.items() if value is not None}
    if harmless := sorted(HARMLESS.intersection(given)):
        log.warning(
            "These options have no effect in lorgnette and change no answer: %s.",
            ", ".join(harmless),
        )
    return {name: value for name, value in given.items() if name in names}


def _device(given: str) -> str:
    name = "LORGNETTE_DEVICE" if given == "auto" else "device"
    device = (os.environ.get(name) or given) if given == "auto" else given
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise InputError(
            f"{name}={checks.show(device)} is not supported. Use auto, cpu, cuda, or a GPU like cuda:1."
        )
    return device


def _speculative_config(given: Any) -> dict[str, Any]:
    counts = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
    config = checks.mapping("speculative_config", given, ("method", *counts))
    if config.get("method", "ngram") != "ngram":
        raise InputError(
            f'speculative_config supports only the method "ngram", got {checks.show(config["method"])}.'
        )
    for key in config.keys() & counts:
        least = config.get("prompt_lookup_min", 1) if key == "prompt_lookup_max" else 1
        checks.integer(
            f"speculative_config[{key!r}]", config[key], least if isinstance(least, int) else 1, 64
        )
    return config


def _media_limits(limits: Any) -> dict[str, int]:
    """vLLM also takes {"count": n, "width": ...}, whose sizes only guide its memory profiling."""
    counts = {}
    for kind, limit in checks.mapping(
        "limit_mm_per_prompt", limits, ("image", "video", "audio")
    ).items():
        count = limit.get("count") if isinstance(limit, dict) else limit
        counts[kind] = checks.integer(f"limit_mm_per_prompt[{kind!r}]", count, 0)
    return counts


def _cache_bytes_from_environment() -> int | None:
    name = "VLLM_CPU_KVCACHE_SPACE"
    value = os.environ.get(name) or "0"
    try:
        gibibytes = float(value)
    except ValueError:
        raise InputError(f"{name} must be a number of GiB, got {checks.show(value)}.") from None
    return int(checks.number(name, gibibytes, 0) * 2**30) or None
