"""An option's flag, spelled as vLLM spells it, and how the words after it are read."""

import argparse
import json
import logging
import re
from collections.abc import Callable, Collection
from typing import Any

from lorgnette.core.merging import merged
from lorgnette.core.option import (
    Choice,
    Dict,
    Integer,
    Kind,
    ListOf,
    Number,
    Switch,
    Text,
    TextOrTrue,
)
from lorgnette.core.vllm_options import VLLM_OPTIONS

log = logging.getLogger(__name__)

# A parser's `add_argument`, or that of one of its groups.
AddArgument = Callable[..., argparse.Action]

_ALIASES = {
    "api_server_count": "-asc",
    "attention_config": "-ac",
    "compilation_config": "-cc",
    "data_parallel_address": "-dpa",
    "data_parallel_backend": "-dpb",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_multi_port_external_lb": "-dpm",
    "data_parallel_rank": "-dpn",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_size": "-dp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_start_rank": "-dpr",
    "decode_context_parallel_size": "-dcp",
    "diffusion_config": "-dc",
    "enable_expert_parallel": "-ep",
    "gpu_memory_utilization": "--device-memory-utilization",
    "nnodes": "-n",
    "node_rank": "-r",
    "optimization_level": "-O",
    "output": "-o",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
    "quantization": "-q",
    "speculative_config": "-sc",
    "tensor_parallel_size": "-tp",
}
_COUNT_WITH_UNIT = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT])")
_PAIRS = re.compile(r"\w+=[^=,]+(, ?\w+=[^=,]+)*")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flag(
    add: AddArgument, name: str, kind: Kind, help_text: str = argparse.SUPPRESS
) -> argparse.Action:
    spellings = [flag_of(name)]
    if name in _ALIASES:
        spellings.append(_ALIASES[name])
    action = add(*spellings, dest=name, help=help_text, **_argparse_settings(kind))
    opposite = opposite_of(name)
    if isinstance(kind, Switch) and opposite and opposite not in VLLM_OPTIONS:
        hidden = argparse.SUPPRESS
        add(flag_of(opposite), dest=name, action="store_false", default=hidden, help=hidden)
    return action


def add_hidden_flags(add: AddArgument, declared: Collection[str]) -> None:
    """Adds vLLM's flags that are not among the `declared` options. --help does not list them.

    Each must take as many words as it does in vLLM, or it would swallow a MODEL that follows it.
    """
    for name, answer in VLLM_OPTIONS.items():
        if name not in declared:
            add_flag(add, name, answer.kind)


def opposite_of(name: str) -> str | None:
    """As in vLLM, --disable-x turns the switch --enable-x off, and the other way round."""
    verb, _, subject = name.partition("_")
    if verb == "enable":
        return f"disable_{subject}"
    if verb == "disable":
        return f"enable_{subject}"
    return None


def _argparse_settings(kind: Kind) -> dict[str, Any]:
    match kind:
        case Switch():
            return {"action": argparse.BooleanOptionalAction}
        case Integer():
            return {"type": count, "metavar": "N"}
        case Number():
            return {"type": float, "metavar": "X"}
        case Text():
            return {"metavar": kind.placeholder}
        case TextOrTrue():
            return {"nargs": "?", "const": True, "metavar": kind.placeholder}
        case Choice():
            return {"metavar": "{" + ",".join(kind.values) + "}"}
        case ListOf():
            return {"nargs": "+", "action": _StoreList} | _argparse_settings(kind.item)
        case Dict():
            return {"action": _MergeJson, "metavar": "JSON"}
    return {"type": guess_value}


def parse_word(kind: Kind, word: str) -> Any:
    """Reads one word as the flag of this kind would. Raises ValueError if it cannot."""
    parse = _argparse_settings(kind).get("type", str)
    return parse(word)


def count(word: str) -> int:
    """Reads an integer, where 8k is 8,000 and 8K is 8,192. "auto" is -1."""
    if word == "auto":
        return -1
    match = _COUNT_WITH_UNIT.fullmatch(word)
    if match is None:
        return int(word)
    number, unit = match.groups()
    base = 1000 if unit.islower() else 1024
    multiplier: int = base ** ("kmgt".index(unit.lower()) + 1)
    return round(float(number) * multiplier)


def guess_value(word: str) -> Any:
    """Reads a word whose type is not declared: as JSON, as a count like 8k, or else as text."""
    if word == "None":  # This is how vLLM's launch lines leave a flag at its default.
        return None
    if _COUNT_WITH_UNIT.fullmatch(word):
        return count(word)
    try:
        return json.loads(word)
    except ValueError:
        return word


def parse_dict(word: str) -> Any:
    """Reads JSON, or pairs like image=2,video=0, which older releases of vLLM took."""
    if not _PAIRS.fullmatch(word):
        return guess_value(word)
    pairs = (pair.strip().split("=") for pair in word.split(","))
    return {key: guess_value(value) for key, value in pairs}


class _StoreList(argparse.Action):
    """As in vLLM, a repeated flag replaces the earlier list, and a notice says so."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest, self.default)
        if earlier not in (self.default, values):
            log.warning(
                "Only the last %s counts. To keep all its values, put them after one flag.",
                option_string,
            )
        setattr(namespace, self.dest, values)


class _MergeJson(argparse.Action):
    """Takes a JSON object, and lays it over those given before with the same flag."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        given = parse_dict(values)
        if given is None:
            return
        if not isinstance(given, dict):
            message = f"""must be a JSON object, like '{{"key": 1}}', got {values!r}"""
            raise argparse.ArgumentError(self, message)
        setattr(namespace, self.dest, merged(getattr(namespace, self.dest, None), given))
