"""How much one request, or all of them together, may ask for."""

from dataclasses import dataclass, fields
from typing import Any, Self

from lorgnette.core import checks


@dataclass(frozen=True)
class Limits:
    """The keys of the `limits` option. A refusal names its key as `limits.<key>`."""

    image_pixels: int = 256_000_000
    decoded_image_bytes: int = 4 << 30  # at one moment; further images wait
    download_bytes: int = 256 << 20  # for one request
    download_seconds: float = 30.0  # for one image, redirects included
    redirects: int = 5
    choices: int = 128
    stop_strings: int = 64
    stop_string_length: int = 1024
    stop_token_ids: int = 128
    cache_salt_length: int = 1024
    schema_bytes: int = 1 << 20
    schema_depth: int = 64
    compile_seconds: float = 10.0
    render_seconds: float = 120.0  # for one page of a PDF
    step_seconds: float = 600.0  # an engine process that is silent for longer counts as stuck

    # These concern the server alone.
    prompts: int = 1024
    adapters: int = 1024
    body_bytes: int = 256 << 20
    json_values: int = (
        4_000_000  # in one body, counted by its commas and brackets; parsing holds the GIL
    )
    header_bytes: int = 64 << 10
    header_fields: int = 256
    waiting_requests: int = 4096
    waiting_bytes: int = 4 << 30
    silence_seconds: float = 60.0
    drain_seconds: float = 30.0

    @classmethod
    def of(cls, given: Any) -> Self:
        kinds = {each.name: each.type for each in fields(cls)}
        values: dict[str, Any] = {
            key: checks.integer(f"limits.{key}", value, 0)
            if kinds[key] is int
            else checks.number(f"limits.{key}", value, 0.001, 10**6)
            for key, value in checks.mapping("limits", given, kinds).items()
        }
        return cls(**values)
