"""From a URL or a path to an image's bytes or file, as far as the operator allows."""

import os
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.inputs.media.data_url import decode_data_url
from lorgnette.inputs.media.download import Downloader
from lorgnette.inputs.media.hosts import AllowedHosts
from lorgnette.inputs.media.images import ImageSource
from lorgnette.inputs.media.scope import OwnFile, RequestScope
from lorgnette.inputs.policy import TRUSTED, CallerPolicy

_LONGEST_URL = 1 << 16
_LONGEST_PATH = 4096
_LONGEST_SCHEME = 32  # with the "://" after it


class MediaRules:
    """Where images may come from.

    If they are given, `domains` are the only hosts to download from, and `folder` is the only one
    to read from. Otherwise `policy` decides.
    """

    def __init__(
        self,
        domains: Sequence[str] = (),
        folder: str = "",
        limits: Limits | None = None,
        policy: CallerPolicy = TRUSTED,
    ) -> None:
        self.hosts = AllowedHosts(domains, policy)
        self.folder = Path(os.path.realpath(folder)) if folder else None
        self.limits = limits or Limits()
        self.policy = policy


class Fetcher:
    """Finds the images of one request.

    Downloads wait as files in `scope`, so that a call of many prompts does not hold them in memory.
    """

    def __init__(self, rules: MediaRules, scope: RequestScope) -> None:
        self._rules = rules
        self._scope = scope
        self._downloader = Downloader(rules.hosts, rules.limits, rules.policy, scope)

    def locate(self, source: "str | os.PathLike[str] | OwnFile | ImageSource") -> ImageSource:
        """Resolves a URL or a path. Anything else is left for `open_image` to judge."""
        self._scope.check()
        if isinstance(source, OwnFile):
            return source.path
        if isinstance(source, os.PathLike):
            return self._local_file(os.fsdecode(source))
        if not isinstance(source, str):
            return source
        try:
            return self._locate_url(source)
        except InputError:
            raise
        except ValueError:
            raise InputError(f"{checks.show(source)} is not a valid URL or path.") from None

    def _locate_url(self, url: str) -> bytes | Path:
        beginning = url[:_LONGEST_SCHEME].lower()
        if beginning.startswith("data:"):
            return decode_data_url(url, self._scope)
        if len(url) > _LONGEST_URL:
            raise InputError(
                f"A URL may have {_LONGEST_URL:,} characters, got {len(url):,}. "
                "If this is the image itself, put data:image/png;base64, before it."
            )
        if beginning.startswith(("http:", "https:")):
            return self._downloader.download(url)
        if beginning.startswith("file:"):
            parts = urlsplit(url)
            if parts.netloc in ("", "localhost"):
                return self._local_file(urllib.request.url2pathname(parts.path))
        if "://" not in beginning:
            return self._local_file(url)
        raise InputError(
            f"Cannot fetch {checks.show(url)}. Use a data:, http:, https: or local file: URL."
        )

    def _local_file(self, name: str) -> Path:
        if not self._rules.policy.may_see_files:
            return self._shared_file(name)
        folder = self._rules.folder
        if folder and not Path(os.path.realpath(name)).is_relative_to(folder):
            raise InputError(f"{checks.show(name)} is outside allowed_local_media_path.")
        return Path(name)

    def _shared_file(self, name: str) -> Path:
        """Every refusal reads the same, so that a stranger cannot tell which files exist."""
        folder = self._rules.folder
        if folder and len(name) <= _LONGEST_PATH:
            with suppress(OSError, ValueError, RecursionError):
                # Each ".." is removed before the disk is asked. Otherwise a path that leaves the
                # folder and comes back would tell which other folders exist.
                absolute = os.path.abspath(name)  # noqa: PTH100
                # Unless it is strict, realpath stops at a link that loops and misses later links.
                path = Path(os.path.realpath(absolute, strict=True))
                if path.is_relative_to(folder) and path.is_file():
                    return path
        raise InputError(
            "This is neither a data: or http(s) URL nor a regular file inside "
            "allowed_local_media_path. Send the image as data:image/png;base64,..."
        )
