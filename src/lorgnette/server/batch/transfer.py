"""Fetches a batch from a URL, and uploads its results to one.

These URLs come from whoever runs the command, so they may name any host, unlike an image's.
"""

import logging
import os
import time
import urllib.request
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from typing import IO
from urllib.error import HTTPError, URLError

from lorgnette.core import checks
from lorgnette.core.errors import InputError

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 300
_PAUSES_SECONDS = (1, 4, 16)  # before each further attempt
_CHUNK_BYTES = 1 << 20
_MAX_COPIED_BYTES = 64 << 30


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def shown(name: str) -> str:
    """Leaves a URL's query and password out, because they are secrets."""
    if not is_url(name):
        return name
    scheme, _, rest = name.partition("?")[0].partition("://")
    authority, slash, path = rest.partition("/")
    return f"{scheme}://{authority.rpartition('@')[2]}{slash}{path}"


def copy_input(source: IO[bytes], copy: IO[bytes]) -> None:
    while chunk := source.read(_CHUNK_BYTES):
        copy.write(chunk)
        if copy.tell() > _MAX_COPIED_BYTES:
            raise InputError(
                f"The input is over {_MAX_COPIED_BYTES >> 30} GiB, the limit for a pipe or a URL. "
                "Save it as a file, and name that."
            )


def download(url: str, file: IO[bytes]) -> None:
    def get() -> None:
        file.seek(0)
        file.truncate()
        with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response:
            copy_input(response, file)
            if response.length:  # Reading in chunks does not notice a body that was cut short.
                raise IncompleteRead(b"", response.length)

    _attempt(get, f"Cannot download {shown(url)}")


def upload(url: str, file: IO[bytes]) -> None:
    def put() -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        # Object stores refuse an upload of unknown length.
        headers = {"Content-Length": str(size), "Content-Type": "application/octet-stream"}
        request = urllib.request.Request(url, file, headers, method="PUT")
        urllib.request.urlopen(request, timeout=_SILENCE_SECONDS).close()

    _attempt(put, f"Cannot upload to {shown(url)}")


def _attempt(transfer: Callable[[], None], failure: str) -> None:
    """Repeats a transfer whose fault may pass."""
    for pause in (*_PAUSES_SECONDS, None):
        try:
            transfer()
            return
        except InputError:
            raise
        except (OSError, HTTPException, ValueError) as error:
            cause, may_pass = _diagnose(error)
        if pause is None or not may_pass:
            raise InputError(f"{failure} ({cause}). Check the URL.")
        log.warning("%s (%s). Trying again in %d s.", failure, cause, pause)
        time.sleep(pause)


def _diagnose(error: Exception) -> tuple[str, bool]:
    """Returns the cause without the URL, and whether another attempt could succeed."""
    match error:
        case HTTPError():
            error.close()
            is_busy = error.code == HTTPStatus.TOO_MANY_REQUESTS
            return f"status {error.code}", is_busy or error.code >= HTTPStatus.INTERNAL_SERVER_ERROR
        case URLError():
            return checks.show(str(error.reason)), isinstance(error.reason, OSError)
        case OSError():
            return error.strerror or type(error).__name__, True
        case IncompleteRead():
            return "the connection closed early", True
    return "the URL or its answer is not valid HTTP", False
