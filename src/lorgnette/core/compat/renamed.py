"""vLLM's options that we honour under another name."""

from dataclasses import dataclass
from typing import Any

from lorgnette.core.option import Integer, Kind, Switch, Text


@dataclass(frozen=True)
class Renamed:
    target: str  # our option, or a key of one like "limits.choices"
    kind: Kind
    inert_values: tuple[Any, ...] = ()  # These leave our option as it is, and so does None.
    when_on: Any = True  # the value that a switch gives our option


def _switch(target: str, when_on: Any = True) -> Renamed:
    return Renamed(target, Switch(), (False,), when_on)


RENAMED: dict[str, Renamed] = {
    "h11_max_header_count": Renamed("limits.header_fields", Integer(0)),
    "h11_max_incomplete_event_size": Renamed("limits.header_bytes", Integer(0)),
    "language_model_only": _switch("limit_mm_per_prompt.image", 0),
    "max_num_queued_reqs": Renamed("limits.waiting_requests", Integer(0)),
    "shutdown_timeout": Renamed("limits.drain_seconds", Integer(0), (0,)),
    "spec_method": Renamed("speculative_config.method", Text()),
    "spec_model": Renamed("speculative_config.model", Text()),
    "spec_tokens": Renamed("speculative_config.num_speculative_tokens", Integer(1)),
    # vLLM has dropped these, but launch lines still carry them.
    "disable_mm_preprocessor_cache": _switch("mm_processor_cache_gb", 0),
    "guided_decoding_disable_additional_properties": _switch(
        "structured_outputs_config.disable_additional_properties"
    ),
    "guided_decoding_disable_any_whitespace": _switch(
        "structured_outputs_config.disable_any_whitespace"
    ),
    "ngram_prompt_lookup_max": Renamed("speculative_config.prompt_lookup_max", Integer(1)),
    "ngram_prompt_lookup_min": Renamed("speculative_config.prompt_lookup_min", Integer(1)),
    "num_speculative_tokens": Renamed("speculative_config.num_speculative_tokens", Integer(1)),
    "speculative_model": Renamed("speculative_config.model", Text()),
}
