"""From a URL or a path to an image's bytes. A remote caller reaches only what the operator allows."""

import binascii
import io
import os
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.inputs.media.download import Downloader
from lorgnette.inputs.media.hosts import Hosts
from lorgnette.inputs.media.images import ImageSource
from lorgnette.inputs.media.scope import RequestScope

__all__ = ["Fetcher", "MediaRules", "RequestScope"]

_LONGEST_URL, _LONGEST_PATH = 1 << 16, 4096
_PIECE = 1 << 18  # of a data: URL; other threads run between pieces


class MediaRules:
    """If given, `domains` are the only hosts to download from and `folder` the only one to read from."""

    def __init__(
        self,
        domains: Sequence[str] = (),
        folder: str = "",
        limits: Limits | None = None,
        *,
        remote: bool = False,
    ) -> None:
        self.hosts = Hosts(domains, remote=remote)
        self.folder = Path(os.path.realpath(folder)) if folder else None
        self.limits, self.remote = limits or Limits(), remote


class Fetcher:
    """Finds the images of one request. Downloads wait in `scope`, so that a long call does not hold them in memory."""

    def __init__(self, rules: MediaRules, scope: RequestScope) -> None:
        self._rules, self._scope = rules, scope
        self._downloader = Downloader(rules.hosts, rules.limits, scope)

    def locate(self, source: Any) -> ImageSource:
        """Resolves a URL or a path. Anything else is left for `open_image` to judge."""
        self._scope.check()
        if isinstance(source, os.PathLike):
            return self._local(os.fsdecode(source))
        if not isinstance(source, str):
            found: ImageSource = source
            return found
        scheme, colon, _ = source[:16].lower().partition(":")
        try:
            match scheme if colon else "":
                case "data":
                    return self._inline(source)
                case _ if len(source) > _LONGEST_URL:
                    raise InputError(
                        f"A URL may have {_LONGEST_URL:,} characters, got {len(source):,}. "
                        "If this is the image itself, put data:image/png;base64, before it."
                    )
                case "http" | "https":
                    return self._downloader.download(source)
                case "file" if urlsplit(source).netloc in ("", "localhost"):
                    return self._local(urllib.request.url2pathname(urlsplit(source).path))
                case _ if "://" not in source[:32]:
                    return self._local(source)
        except InputError:
            raise
        except ValueError:
            raise InputError(f"{checks.show(source)} is not a valid URL or path.") from None
        raise InputError(
            f"Cannot fetch {checks.show(source)}. Use a data:, http:, https: or local file: URL."
        )

    def _local(self, name: str) -> Path:
        folder = self._rules.folder
        if not self._rules.remote:
            if folder and not Path(os.path.realpath(name)).is_relative_to(folder):
                raise InputError(f"{checks.show(name)} is outside allowed_local_media_path.")
            return Path(name)
        if folder and len(name) <= _LONGEST_PATH:
            with suppress(OSError, ValueError, RecursionError):
                # ".." goes first, or a detour would tell which folders exist. Unless strict, a loop hides later links.
                path = Path(os.path.realpath(os.path.abspath(name), strict=True))  # noqa: PTH100
                if path.is_relative_to(folder) and path.is_file():
                    return path
        raise InputError(
            "This is neither a data: or http(s) URL nor a regular file inside allowed_local_media_path. "
            "Send the image as data:image/png;base64,..."
        )

    def _inline(self, url: str) -> bytes:
        start = url.find(",", 0, 1024) + 1
        if not url[:start].lower().endswith(";base64,"):
            raise InputError(
                "A data: URL must have the form data:image/png;base64,... Encode the image as base64."
            )
        decoded, rest = io.BytesIO(), b""
        try:
            while start < len(url):
                self._scope.check()
                end = start + _PIECE
                if end < len(url) and (escape := url.find("%", end - 2, end)) >= 0:
                    end = escape
                rest += b"".join(unquote_to_bytes(url[start:end]).split())
                whole = (
                    max(0, len(rest) - 1) // 4 * 4
                )  # the last group waits, for only it may be padded
                if b"=" in rest[:whole]:
                    raise binascii.Error("Padding before the end")
                decoded.write(binascii.a2b_base64(rest[:whole], strict_mode=True))
                start, rest = end, rest[whole:]
            decoded.write(binascii.a2b_base64(rest, strict_mode=True))
        except binascii.Error as error:
            cause = (
                "Incorrect length" if "number of data" in str(error) else error
            )  # its count is of the last piece
            raise InputError(
                f"The data: URL is not valid base64 ({cause}). Encode the image again."
            ) from None
        return decoded.getvalue()
