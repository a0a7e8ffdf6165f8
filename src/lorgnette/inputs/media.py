"""From a URL or a path to an image's bytes. For the caller's own process: it may reach whatever the caller can."""

import base64
import binascii
import http.client
import os
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.inputs.images import ImageSource

_REDIRECTS = (301, 302, 303, 307, 308)


@dataclass(frozen=True)
class MediaRules:
    domains: Sequence[str] = ()  # if any, the only hosts to download from
    folder: str = ""  # if given, the only folder to read from
    max_bytes: int = 256 * 2**20  # downloaded for one request
    max_seconds: float = 30  # for one download, redirects included
    max_redirects: int = 5


class Fetcher:
    """Finds the images of one request. Downloads wait in `spool`, so that a long call does not hold them in memory."""

    def __init__(self, rules: MediaRules, spool: Path) -> None:
        self._rules = rules
        self._spool = spool
        self._bytes_left = rules.max_bytes

    def locate(self, source: Any) -> ImageSource:
        """Resolves a URL or a path. Anything else is left for `open_image` to judge."""
        if isinstance(source, os.PathLike):
            return self._local(Path(source))
        if not isinstance(source, str):
            found: ImageSource = source
            return found
        scheme, colon, _ = source[:16].lower().partition(":")
        try:
            match scheme if colon else "":
                case "data":
                    return _inline(source)
                case "http" | "https":
                    return self._download(source)
                case "file" if urlsplit(source).netloc in ("", "localhost"):
                    return self._local(Path(urllib.request.url2pathname(urlsplit(source).path)))
                case _ if "://" not in source[:32]:
                    return self._local(Path(source))
        except InputError:
            raise
        except ValueError:
            raise InputError(f"{checks.show(source)} is not a valid URL or path.") from None
        raise InputError(f"Cannot fetch {checks.show(source)}. Use a data:, http:, https: or local file: URL.")

    def _local(self, path: Path) -> Path:
        if self._rules.folder and not path.resolve().is_relative_to(Path(self._rules.folder).resolve()):
            raise InputError(f"{checks.show(str(path))} is outside allowed_local_media_path.")
        return path

    def _download(self, url: str) -> Path:
        deadline = time.monotonic() + self._rules.max_seconds
        shown = checks.show(url.partition("?")[0])  # a signed URL's query is a secret
        try:
            with (
                self._open(url, deadline) as response,
                tempfile.NamedTemporaryFile(dir=self._spool, delete=False) as file,
            ):
                self._copy(response, file, deadline)
        except TimeoutError:
            limit = self._rules.max_seconds
            raise InputError(f"Downloading {shown} took over {limit} s. Fetch it first and pass the image.") from None
        except (OSError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise InputError(f"Cannot download {shown}: {str(cause)[:150]}.") from None
        return Path(file.name)

    def _open(self, url: str, deadline: float) -> http.client.HTTPResponse:
        # Without the stock handlers for errors and redirects, each hop comes back here to be checked.
        opener = urllib.request.OpenerDirector()
        for handler in (urllib.request.ProxyHandler(), urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()):
            opener.add_handler(handler)
        for _ in range(self._rules.max_redirects + 1):
            url = quote(url, safe="%/:=&?~#+!$,;'@()*[]")
            self._check_host(url)
            request = urllib.request.Request(url, headers={"User-Agent": "lorgnette"})
            response: http.client.HTTPResponse = opener.open(request, timeout=_seconds_left(deadline))
            if response.status == 200:
                return response
            response.close()
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                raise http.client.HTTPException(f"the server answered {response.status}")
            url = urljoin(url, response.headers["Location"])
        raise http.client.HTTPException(f"it redirects more than {self._rules.max_redirects} times")

    def _check_host(self, url: str) -> None:
        parts = urlsplit(url)
        # Parsers disagree on where a user name ends, which is how allow-lists get bypassed.
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise InputError("An image's URL, and each redirect, must be http(s), with a host and no user name.")
        if self._rules.domains and parts.hostname not in (domain.lower() for domain in self._rules.domains):
            raise InputError(f"The host {checks.show(parts.hostname)} is not in allowed_media_domains.")

    def _copy(self, response: http.client.HTTPResponse, file: IO[bytes], deadline: float) -> None:
        while chunk := response.read1(2**16):  # read1 returns what has come, so a trickle meets the deadline too
            _seconds_left(deadline)
            self._bytes_left -= len(chunk)
            if self._bytes_left < 0:
                raise InputError(f"One request may download {self._rules.max_bytes:,} bytes. Pass smaller images.")
            file.write(chunk)


def _seconds_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _inline(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise InputError("A data: URL must have the form data:image/png;base64,... Encode the image as base64.")
    try:
        return base64.b64decode(b"".join(unquote_to_bytes(payload).split()), validate=True)
    except binascii.Error as error:
        raise InputError(f"The data: URL is not valid base64 ({error}). Encode the image again.") from None
