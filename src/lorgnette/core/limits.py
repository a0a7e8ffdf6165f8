"""How much one request, or all of them together, may ask for."""

from dataclasses import dataclass
from typing import Self

from lorgnette.core import checks
from lorgnette.core.option import Integer, Number, check_options, declared_options, option

_COUNT = Integer(0)
_SECONDS = Number(0.001, 10**6)
_KIB = 1 << 10
_MIB = 1 << 20
_GIB = 1 << 30


@dataclass(frozen=True)
class Limits:
    """The keys of the `limits` option. A refusal names its key as `limits.<key>`."""

    image_pixels: int = option(256_000_000, _COUNT, "Pixels in one image, by its header.")
    decoded_image_bytes: int = option(4 * _GIB, _COUNT, "Images being decoded; others wait.")
    download_bytes: int = option(256 * _MIB, _COUNT, "Downloads for one request.")
    download_seconds: float = option(30.0, _SECONDS, "One download, with its redirects.")
    redirects: int = option(5, _COUNT, "Redirects in one download.")
    choices: int = option(128, _COUNT, "A request's n.")
    stop_strings: int = option(64, _COUNT, "Strings in stop.")
    stop_string_length: int = option(1024, _COUNT, "Characters in each of them.")
    stop_token_ids: int = option(128, _COUNT, "Ids in stop_token_ids.")
    # These two have room for twice the largest vocabularies in use.
    allowed_token_ids: int = option(524_288, _COUNT, "Ids in allowed_token_ids.")
    logit_bias: int = option(524_288, _COUNT, "Tokens in logit_bias.")
    bad_words: int = option(4096, _COUNT, "Strings in bad_words.")
    bad_words_length: int = option(65_536, _COUNT, "Characters in all of them together.")
    cache_salt_length: int = option(1024, _COUNT, "Characters in cache_salt.")
    schema_bytes: int = option(_MIB, _COUNT, "The size of a schema, regex, choice or grammar.")
    schema_depth: int = option(64, _COUNT, "Objects and arrays inside each other in a schema.")
    compile_seconds: float = option(10.0, _SECONDS, "Compiling a schema or a grammar.")
    render_seconds: float = option(120.0, _SECONDS, "Rendering one page of a PDF.")
    step_seconds: float = option(600.0, _SECONDS, "An engine's silence, after which it is stuck.")

    # These concern the server alone.
    prompts: int = option(1024, _COUNT, "Prompts in one request.")
    tools: int = option(128, _COUNT, "Tools in one request.")
    file_pages: int = option(64, _COUNT, "Pages of the PDFs in one chat.")
    adapters: int = option(1024, _COUNT, "Adapters loaded.")
    body_bytes: int = option(256 * _MIB, _COUNT, "One request's body.")
    # Parsing JSON holds the GIL, for a time that follows the number of values rather than bytes.
    json_values: int = option(4_000_000, _COUNT, "A body's commas and opening brackets.")
    header_bytes: int = option(64 * _KIB, _COUNT, "One request's headers.")
    header_fields: int = option(256, _COUNT, "The number of its headers.")
    waiting_requests: int = option(4096, _COUNT, "Open requests beyond max_num_seqs.")
    waiting_bytes: int = option(4 * _GIB, _COUNT, "The bodies of all open requests.")
    silence_seconds: float = option(60.0, _SECONDS, "A client that stops sending or reading.")
    drain_seconds: float = option(30.0, _SECONDS, "Finishing open requests after a signal.")

    def __post_init__(self) -> None:
        check_options(self, prefix="limits.")

    @classmethod
    def of(cls, changes: object) -> Self:
        """Takes the value of the `limits` option."""
        return cls(**checks.mapping("limits", changes, declared_options(cls)))
