"""Reads the lines of a batch, and makes a request of each."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.server.bodies import VALUE_MARKS
from lorgnette.server.errors import HttpError
from lorgnette.server.protocol import ChatBody
from lorgnette.server.responses import Json

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/tokenize", "/detokenize")
_LONGEST_CUSTOM_ID = 4096
_CHUNK_BYTES = 1 << 20
_SPARE_BYTES = len(codecs.BOM_UTF8) + len(b"\r\n")


class Line(NamedTuple):
    number: int  # It counts from 1, and blank lines count too.
    content: bytes | None  # It is None if the line is too long.


@dataclass(frozen=True)
class BatchRequest:
    """What a line asks for. With a `refusal`, it goes no further."""

    line_number: int
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    refusal: HttpError | None = None
    is_malformed: bool = False  # whether the line does not even have the form of a request


def read_lines(file: IO[bytes], limits: Limits) -> Iterator[Line]:
    """Yields the lines that are not blank, from the start of the file."""
    file.seek(0)
    longest = limits.body_bytes + _SPARE_BYTES
    number = 0
    while content := file.readline(longest):
        number += 1
        if len(content) == longest and not content.endswith(b"\n"):
            _skip_rest_of_line(file)
            yield Line(number, None)
            continue
        # Any line may have a BOM, since files are joined with `cat`.
        content = content.removeprefix(codecs.BOM_UTF8).strip()
        if content:
            yield Line(number, content if len(content) <= limits.body_bytes else None)


def _skip_rest_of_line(file: IO[bytes]) -> None:
    while chunk := file.readline(_CHUNK_BYTES):
        if chunk.endswith(b"\n"):
            return


def parse_request(line: Line, limits: Limits) -> BatchRequest:
    custom_id = None
    try:
        fields = _parse_object(line.content, limits)
        custom_id = checks.text("custom_id", fields.get("custom_id"), _LONGEST_CUSTOM_ID)
        method = checks.text("method", fields.get("method"))
        url = checks.text("url", fields.get("url"))
        body = fields.get("body")
        if not isinstance(body, dict):
            raise InputError(f"body must be a JSON object, got {checks.show(body)}.", "body")
        _check_beside_body(fields)
        content = _encode(body)
    except InputError as error:
        refusal = HttpError(400, str(error), error.param)
        return BatchRequest(line.number, custom_id, refusal=refusal, is_malformed=True)
    return BatchRequest(line.number, custom_id, url, content, _refusal(method, url, body))


def _parse_object(content: bytes | None, limits: Limits) -> Json:
    if content is None:
        raise InputError(
            f"The line is over limits.body_bytes, which is {limits.body_bytes:,}. Shorten it."
        )
    values = sum(map(content.count, VALUE_MARKS))
    if values > limits.json_values:
        raise InputError(
            f"The line has {values:,} values; limits.json_values is {limits.json_values:,}. "
            "Give fewer."
        )
    try:
        fields = json.loads(content.decode())
    except UnicodeDecodeError as error:
        raise InputError(
            f"The line is not UTF-8 at byte {error.start}. Save the file as UTF-8."
        ) from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"The line is not JSON: {error.msg.removesuffix(' at')} at character {error.pos}. "
            "Write each request on one line."
        ) from None
    except (ValueError, RecursionError):
        raise InputError(
            "The line is nested too deeply, or has a number with too many digits. Correct it."
        ) from None
    if not isinstance(fields, dict):
        raise InputError("The line must be a JSON object with custom_id, method, url and body.")
    return fields


def _check_beside_body(fields: Json) -> None:
    """People keep notes of their own in a line, but a request's field there would be lost."""
    for name in ChatBody.model_fields:
        if name in fields and name not in fields["body"]:
            raise InputError(
                f"{name} stands beside body, where it has no effect. Move it in.", name
            )


def _encode(body: Json) -> bytes:
    try:
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise InputError("The body is nested too deeply. Correct it.", "body") from None
    # UTF-8 has no lone surrogates, and Python's escape for one is also JSON's.
    return text.encode(errors="backslashreplace")


def _refusal(method: str, url: str, body: Json) -> HttpError | None:
    if method.upper() != "POST":
        return HttpError(400, f"method must be POST, got {checks.show(method)}.", "method")
    if url not in URLS:
        message = f"The url {checks.show(url)} is not supported. Use one of {', '.join(URLS)}."
        return HttpError(400, message, "url")
    if body.get("stream") not in (None, False):
        return HttpError(400, "A batch cannot stream. Leave stream out.", "stream")
    return None
