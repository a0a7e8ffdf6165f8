"""A hub id, with the revision and the subfolder that it may name."""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from lorgnette.core.errors import CheckpointError

_COMMIT = re.compile(r"[0-9a-f]{40}")
# OWNER/NAME@REVISION/SUBFOLDER is the order of the hub's own file system. There a slash ends the
# revision, unless that is a pull request's.
_REVISION_FIRST = re.compile(
    r"(?P<repository>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/pr/\d+|[^/]+))?"
    r"(?:/(?P<subfolder>[^@]*))?"
)
_REVISION_LAST = re.compile(r"(?P<repository>[^/@]+/[^/@]+)/(?P<subfolder>[^@]+)@(?P<revision>.+)")


@dataclass(frozen=True)
class HubAddress:
    repository: str
    revision: str | None = None  # None stands for the main branch.
    subfolder: str = ""

    def __str__(self) -> str:
        text = self.repository
        if self.revision is not None:
            text += f"@{quote(self.revision, safe='')}"
        if self.subfolder:
            text += f"/{self.subfolder}"
        return text


def parse_address(name: str, revision: str | None = None) -> HubAddress:
    """`revision` is the option of that name, which is the other way to give one."""
    match = _REVISION_FIRST.fullmatch(name) or _REVISION_LAST.fullmatch(name)
    if match is None or not _is_repository_id(match["repository"]):
        raise CheckpointError(
            f"{name} is neither a folder nor a hub repository. Check the spelling: a hub id is "
            "OWNER/NAME, which @REVISION and /SUBFOLDER may follow."
        )

    if match["revision"] is not None:
        in_name = unquote(match["revision"])
        if revision not in (None, in_name):
            raise CheckpointError(
                f"{name} names a revision, and revision={revision!r} names another. Drop one."
            )
        revision = in_name

    subfolder = (match["subfolder"] or "").rstrip("/")
    # Both become paths in the cache, which they must not lead out of.
    if revision is not None and not _is_plain_path(revision):
        raise CheckpointError(f"{revision!r} is not a revision. Name a branch, tag or commit.")
    if subfolder and not _is_plain_path(subfolder):
        raise CheckpointError(
            f"{name} is not a folder, and {subfolder!r} is no subfolder's name on the hub. "
            "Check the spelling."
        )
    return HubAddress(match["repository"], revision, subfolder)


def is_commit(revision: object) -> bool:
    return isinstance(revision, str) and _COMMIT.fullmatch(revision) is not None


def _is_repository_id(text: str) -> bool:
    try:
        validate_repo_id(text)
    except HFValidationError:
        return False
    return True


def _is_plain_path(text: str) -> bool:
    has_special_part = any(part in ("", ".", "..") for part in text.split("/"))
    return text.isprintable() and "\\" not in text and not has_special_part
