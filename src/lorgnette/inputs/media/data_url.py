"""From a data: URL to the bytes that it holds."""

import binascii
import io
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from lorgnette.core.errors import InputError
from lorgnette.system.concurrency import CancellationToken

_LONGEST_DATA_URL = 1 << 31  # This has room for 256 million pixels of uncompressed RGBA.
_LONGEST_HEADER = 1024  # the characters up to the comma
# Decoding holds the GIL, so it is done in pieces of this many characters.
_PIECE_LENGTH = 1 << 18
_GROUP_LENGTH = 4  # Base64 writes three bytes as a group of four characters.


def decode_data_url(url: str, cancellation: CancellationToken) -> bytes:
    """Takes base64, which may be percent-encoded and may hold line breaks."""
    if len(url) > _LONGEST_DATA_URL:
        raise InputError(
            f"A data: URL may have {_LONGEST_DATA_URL:,} characters, got {len(url):,}. "
            "Scale the image down."
        )
    start = url.find(",", 0, _LONGEST_HEADER) + 1
    if not url[:start].lower().endswith(";base64,"):
        raise InputError(
            "A data: URL must have the form data:image/png;base64,... Encode the image as base64."
        )
    try:
        return _decode_base64(_unescaped_pieces(url, start), cancellation)
    except binascii.Error as error:
        cause = str(error)
        if "number of data" in cause:
            cause = "Incorrect length"  # The error's own count is only that of the last piece.
        raise InputError(
            f"The data: URL is not valid base64 ({cause}). Encode the image again."
        ) from None


def _unescaped_pieces(url: str, start: int) -> Iterator[bytes]:
    """Yields the text from `start` on, with its escapes resolved and without whitespace."""
    while start < len(url):
        end = start + _PIECE_LENGTH
        # A piece must not end inside an escape such as %2B.
        escape = url.find("%", end - 2, end)
        if end < len(url) and escape >= 0:
            end = escape
        yield b"".join(unquote_to_bytes(url[start:end]).split())
        start = end


def _decode_base64(pieces: Iterator[bytes], cancellation: CancellationToken) -> bytes:
    decoded = io.BytesIO()
    pending = b""
    for piece in pieces:
        cancellation.check()
        pending += piece
        # The last group so far is held back, because only the last of all may be padded.
        ready_groups = max(0, len(pending) - 1) // _GROUP_LENGTH
        ready = pending[: ready_groups * _GROUP_LENGTH]
        pending = pending[len(ready) :]
        if b"=" in ready:
            raise binascii.Error("Padding before the end")
        decoded.write(binascii.a2b_base64(ready, strict_mode=True))
    decoded.write(binascii.a2b_base64(pending, strict_mode=True))
    return decoded.getvalue()
