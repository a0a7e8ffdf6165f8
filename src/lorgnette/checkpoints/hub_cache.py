"""What huggingface_hub's cache holds of a repository.

The library keeps a commit's files in models--OWNER--NAME/snapshots/COMMIT, as links into blobs/,
and the commit of each branch or tag in refs/. Two notes of ours lie beside those:

- A commit's listing, which tells a whole snapshot from one whose download was cut short.
- A revision's history. Any program may move a ref to a commit of which it downloads only a part,
  and the history then leads to the earlier commit that is whole.

A note that is missing or damaged is done without.
"""

import json
import logging
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants

from lorgnette.checkpoints.hub_address import HubAddress, is_commit
from lorgnette.checkpoints.hub_files import is_weights

log = logging.getLogger(__name__)

# The path of each file of a commit, with the hash that names it in blobs/.
Listing = dict[str, str]

_NOTES = ".lorgnette/v1"  # Another format gets another folder.


class RepositoryCache:
    def __init__(self, repository: str, cache: str | Path | None) -> None:
        self.repository = repository
        self.cache = Path(cache or constants.HF_HUB_CACHE).expanduser().resolve()
        self._root = self.cache / f"models--{repository.replace('/', '--')}"

    def folder(self, commit: str, subfolder: str = "") -> Path:
        return self._root / "snapshots" / commit / subfolder

    def commits(self, revision: str | None) -> list[str]:
        """Returns the cached commits that a revision has stood for, the latest first."""
        if revision is not None and is_commit(revision):
            commits = [revision]
        else:
            commits = [self._read_ref(revision), *self._read_history(revision)]
        commits = [commit for commit in commits if is_commit(commit)]
        return [commit for commit in dict.fromkeys(commits) if self.folder(commit).is_dir()]

    def move_ref(self, revision: str | None, commit: str) -> None:
        if revision == commit:
            return
        history = list(dict.fromkeys([commit, *self.commits(revision)]))
        if history != self._read_history(revision):
            _write(self._history_path(revision), json.dumps(history))
        if commit != self._read_ref(revision):
            _write(self._ref_path(revision), commit)

    def listing(self, commit: str) -> Listing | None:
        listing = _read_note(self._listing_path(commit))
        return listing if isinstance(listing, dict) else None

    def save_listing(self, commit: str, listing: Listing) -> None:
        with suppress(OSError):
            # `hf cache` calls a repository corrupted if it has no folder of snapshots.
            (self._root / "snapshots").mkdir(parents=True, exist_ok=True)
        if listing != self.listing(commit):
            _write(self._listing_path(commit), json.dumps(listing))

    def file_names(self, commit: str, subfolder: str) -> list[str]:
        """Returns the files that a folder has on the hub, as far as the cache knows."""
        listing = self.listing(commit)
        if listing is not None:
            return list(files_in(listing, subfolder))
        # Another program downloaded this commit. It took the settings that it needed, and we make
        # do with those. But no weights may be missing.
        names = {name for name in self.library_listing(commit, subfolder) if is_weights(name)}
        with suppress(OSError):
            folder = self.folder(commit, subfolder)
            names.update(path.name for path in folder.iterdir() if path.is_file())
        return sorted(names)

    def stored_bytes(self) -> int:
        """Returns the size of the repository's files, with those that are still downloading."""
        total = 0
        for path in self._root.glob("blobs/*"):
            with suppress(OSError):  # A download is renamed when it ends.
                total += path.stat().st_size
        return total

    def library_listing(self, commit: str, subfolder: str) -> Listing:
        """Newer releases of huggingface_hub keep a listing of their own after some downloads."""
        read_tree = getattr(huggingface_hub, "get_cached_repo_tree", None)
        if read_tree is None:
            return {}
        try:
            files = read_tree(self.repository, revision=commit, cache_dir=self.cache)
        except huggingface_hub.errors.CachedRepoTreeNotFoundError:
            return {}
        return files_in({file.path: file.blob_id for file in files}, subfolder)

    def _read_ref(self, revision: str | None) -> str:
        try:
            return self._ref_path(revision).read_text(encoding="utf-8").strip()
        except (OSError, ValueError):
            return ""

    def _read_history(self, revision: str | None) -> list[str]:
        history = _read_note(self._history_path(revision))
        return history if isinstance(history, list) else []

    def _ref_path(self, revision: str | None) -> Path:
        return self._root / "refs" / (revision or constants.DEFAULT_REVISION)

    def _history_path(self, revision: str | None) -> Path:
        name = quote(revision or constants.DEFAULT_REVISION, safe="")
        return self._root / _NOTES / "histories" / f"{name}.json"

    def _listing_path(self, commit: str) -> Path:
        return self._root / _NOTES / "listings" / f"{commit}.json"


def files_in(listing: Listing, subfolder: str) -> Listing:
    """Returns the files that lie directly in a subfolder, by their names there."""
    files = {}
    for path, file_hash in listing.items():
        parent, _, name = path.rpartition("/")
        if parent == subfolder:
            files[name] = file_hash
    return files


def address_of(folder: Path) -> HubAddress | None:
    """Returns what a folder of the cache is a copy of, with its commit as the revision."""
    snapshot = _snapshot_around(folder)
    if snapshot is None:
        return None
    repository = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
    subfolder = "/".join(folder.relative_to(snapshot).parts)
    return HubAddress(repository, snapshot.name, subfolder)


def listed_files(folder: Path) -> Listing:
    """Returns the files that a folder of the cache has on the hub. Any other folder has none."""
    snapshot = _snapshot_around(folder)
    address = address_of(folder)
    if snapshot is None or address is None:
        return {}
    listing = RepositoryCache(address.repository, snapshot.parents[2]).listing(snapshot.name)
    return files_in(listing or {}, address.subfolder)


def _snapshot_around(folder: Path) -> Path | None:
    for path in (folder, *folder.parents):
        if is_commit(path.name) and path.match("models--*/snapshots/*"):
            return path
    return None


def _read_note(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def _write(path: Path, text: str) -> None:
    """Replaces a file in one step, since other processes may be reading it."""
    partial = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        # A cache may be mounted read-only, and the models in it must still load.
        log.debug("Cannot write %s: %s", path, error)
        with suppress(OSError):
            partial.unlink()
