"""From a hub id or a path to a local folder.

The hub is asked for the latest commit of a revision. If it fails to supply that in any way, the
latest commit of the same revision that the cache holds whole is used, with a warning. The same
happens if the caller refuses the new commit's settings.
"""

import logging
import os
from collections.abc import Callable, Sequence
from functools import cache as memoize
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from huggingface_hub import is_offline_mode

from lorgnette.checkpoints import hub_errors
from lorgnette.checkpoints.hub_address import HubAddress, is_commit, parse_address
from lorgnette.checkpoints.hub_cache import Listing, RepositoryCache, files_in
from lorgnette.checkpoints.hub_client import HubClient
from lorgnette.checkpoints.hub_files import ADAPTER_CONFIG, MODEL_CONFIG, FileSelection
from lorgnette.core.errors import CheckpointError

log = logging.getLogger(__name__)

# The patterns of a model's files. The small ones come first, so that a model can be refused before
# its weights are downloaded.
SETTINGS = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
WEIGHTS = ("*.safetensors",)

# Returns why the settings in a folder cannot be used, or None if they can.
FindFlaw = Callable[[Path], str | None]

_SHORT_COMMIT = 8
_NAMED_SUBFOLDERS = 5


class ModelFiles(NamedTuple):
    folder: Path  # It holds the settings.
    fetch_weights: Callable[[], Path]  # It adds the weights to that folder, and returns it.


def is_folder(name: str) -> bool:
    """Whether a name is a folder's, which wins over a hub id that is spelled the same."""
    return Path(name).expanduser().is_dir()


def check_name(name: str, revision: str | None) -> None:
    """Refuses what can be neither a folder nor a hub id, without asking the hub."""
    if not is_folder(name):
        _address(name, revision)


def locate(
    name: str,
    files: Sequence[str],
    *,
    left_out: Sequence[str] = (),
    config: str | None = None,
    revision: str | None = None,
    cache: str | None = None,
    token: str | bool | None = None,
    find_flaw: FindFlaw | None = None,
) -> Path:
    """Returns the folder that `name` stands for, which is a path or a hub id.

    Of a folder on the hub, it downloads the files that match a pattern in `files` and none in
    `left_out`, unless they are in the cache. If that folder lacks the file `config`, it is refused.
    """
    if is_folder(name):
        return _local_folder(name, revision)
    hub_folder = _HubFolder(_address(name, revision), cache, token, find_flaw)
    configs = () if config is None else (config,)
    selection = FileSelection(files, left_out, configs)
    commit = hub_folder.fetch_usable(selection)
    if config == ADAPTER_CONFIG:
        # An adapter loads without its settings, so no error would tell of their loss.
        hub_folder.warn_of_missing_settings(selection, commit)
    return hub_folder.path(commit)


def locate_model(
    name: str,
    *,
    needs_weights: bool = True,
    revision: str | None = None,
    cache: str | None = None,
    token: str | bool | None = None,
    find_flaw: FindFlaw | None = None,
) -> ModelFiles:
    """Finds a model's settings and weights, which are always those of one commit."""
    if is_folder(name):
        folder = _local_folder(name, revision)
        return ModelFiles(folder, lambda: folder)

    address = _address(name, revision)
    hub_folder = _HubFolder(address, cache, token, find_flaw)
    whole_model = FileSelection((*SETTINGS, *WEIGHTS), configs=(MODEL_CONFIG,))
    if needs_weights and hub_folder.cached_commit(whole_model) is not None:
        # A newer commit's weights must be here before its settings are read. After that it would
        # be too late to go back to the cached commit.
        folder = hub_folder.path(hub_folder.fetch_usable(whole_model))
        return ModelFiles(folder, lambda: folder)

    # An adapter passes here, so that the caller can say what to do with it.
    settings = FileSelection(SETTINGS, configs=(MODEL_CONFIG, ADAPTER_CONFIG))
    # With no weights in the cache, an earlier commit is no model to go back to.
    commit = hub_folder.fetch(settings) if needs_weights else hub_folder.fetch_usable(settings)

    @memoize
    def fetch_weights() -> Path:
        return hub_folder.path(hub_folder.fetch(FileSelection(WEIGHTS), commit))

    return ModelFiles(hub_folder.path(commit), fetch_weights)


def _local_folder(name: str, revision: str | None) -> Path:
    if revision is not None:
        raise CheckpointError(
            f"revision={revision!r} applies to hub ids, but {name} is a folder. Drop it."
        )
    return Path(name).expanduser()


def _address(name: str, revision: str | None) -> HubAddress:
    """Parses a name that is no folder's. What is plainly a mistyped path never goes to the hub."""
    if not Path(name).exists() and not name.startswith((".", "~", os.sep)):
        address = parse_address(name, revision)
        if not is_folder(address.repository):
            return address
    raise CheckpointError(
        f"{name} is not a folder. Name the folder that holds the files, or a hub id."
    )


class _HubFolder:
    """A repository, or a subfolder of one, at a revision."""

    def __init__(
        self,
        address: HubAddress,
        cache: str | None,
        token: str | bool | None,
        find_flaw: FindFlaw | None,
    ) -> None:
        self._address = address
        self._cache = RepositoryCache(address.repository, cache)
        self._token = token
        self._find_flaw = find_flaw
        self._downloaded_commit: str | None = None

    def path(self, commit: str) -> Path:
        return self._cache.folder(commit, self._address.subfolder)

    def cached_commit(self, selection: FileSelection, commit: str | None = None) -> str | None:
        """Returns the latest commit of the revision for which the cache has all these files."""
        whole = self._whole_commits(selection, commit or self._address.revision)
        for index, candidate in enumerate(whole):
            if not self._looks_partial(selection, candidate, whole[index + 1 :]):
                return candidate
        return None

    def fetch_usable(self, selection: FileSelection) -> str:
        """Like `fetch`, but goes back to a cached commit if the new one's settings have a flaw.

        If all have one, it returns the new commit, whose error the caller then meets.
        """
        latest = self.fetch(selection)
        whole = self._whole_commits(selection, self._address.revision)
        others = [commit for commit in whole if commit != latest]
        if self._find_flaw is None or not others:
            return latest
        flaw = self._find_flaw(self.path(latest))
        if flaw is None:
            return latest
        for commit in others:
            if self._find_flaw(self.path(commit)) is None:
                cause = f"commit {latest[:_SHORT_COMMIT]} is refused ({flaw.rstrip('.')})"
                return self._fall_back(commit, cause)
        return latest

    def fetch(self, selection: FileSelection, commit: str | None = None) -> str:
        """Returns the commit whose files are now in the cache. With `commit`, no other will do."""
        revision = commit or self._address.revision
        cached = self.cached_commit(selection, commit)
        if is_offline_mode():
            return self._offline_commit(revision, cached)
        if cached is not None and is_commit(revision) and self._lacks_nothing(selection, cached):
            return cached

        client = HubClient(self._cache, self._token, has_fallback=cached is not None)
        try:
            latest = client.resolve(revision)
            self._download(client, selection, latest)
        except Exception as error:  # The HTTP client's own errors pass through the hub's library.
            if cached is not None:
                return self._fall_back(cached, hub_errors.cause(error))
            if isinstance(error, CheckpointError):
                raise
            raise hub_errors.refusal(self._address, error) from error

        if cached is not None and not self._is_whole(selection, latest):
            return self._fall_back(cached, f"commit {latest[:_SHORT_COMMIT]} lacks weights")
        if cached not in (None, latest):
            log.info("Updated %s to commit %s.", self._address, latest[:_SHORT_COMMIT])
        self._cache.move_ref(revision, latest)
        self._downloaded_commit = latest
        return latest

    def warn_of_missing_settings(self, selection: FileSelection, commit: str) -> None:
        """PEFT downloads only an adapter's config and weights, and so leaves such a copy."""
        if commit == self._downloaded_commit:
            return
        missing = self._missing_settings(selection, commit)
        if missing is None:
            lack = "may lack the tokenizer, chat template or processor that it was trained with"
        elif missing:
            lack = f"lacks {', '.join(missing)}"
        else:
            return
        log.warning(
            "The cached copy of %s %s. The model's settings apply in place of missing ones. "
            "Load it once while the hub can be reached, with HF_HUB_OFFLINE unset.",
            self._address,
            lack,
        )

    def _whole_commits(self, selection: FileSelection, revision: str | None) -> list[str]:
        commits = self._cache.commits(revision)
        return [commit for commit in commits if self._is_whole(selection, commit)]

    def _missing_settings(self, selection: FileSelection, commit: str) -> list[str] | None:
        """Returns None if the cache has no listing of the commit to tell by."""
        subfolder = self._address.subfolder
        names = files_in(self._cache.listing(commit) or {}, subfolder)
        if not names:
            names = self._cache.library_listing(commit, subfolder)
        if not names:
            return None
        return selection.missing_settings(names, self.path(commit))

    def _looks_partial(self, selection: FileSelection, commit: str, earlier: list[str]) -> bool:
        """Whether another program left out settings of this commit that an earlier one has."""
        missing = self._missing_settings(selection, commit)
        for other in earlier:
            names = self._cache.file_names(other, self._address.subfolder)
            lost = set(selection.missing_settings(names, self.path(commit)))
            if missing is not None:
                lost.intersection_update(missing)  # The new commit has dropped the others.
            if lost:
                return True
        return False

    def _lacks_nothing(self, selection: FileSelection, commit: str) -> bool:
        """Whether the hub has nothing to add to a commit that counts as whole."""
        missing = self._missing_settings(selection, commit)
        if missing is not None:
            return not missing
        return self._find_flaw is not None and self._find_flaw(self.path(commit)) is None

    def _is_whole(self, selection: FileSelection, commit: str) -> bool:
        names = self._cache.file_names(commit, self._address.subfolder)
        return selection.is_whole(names, self.path(commit))

    def _download(self, client: HubClient, selection: FileSelection, commit: str) -> None:
        listing = self._cache.listing(commit) or client.list_files(commit)
        subfolder = self._address.subfolder
        names = files_in(listing, subfolder)
        if not names or not selection.has_config(names):
            raise self._wrong_folder(selection, listing)

        # A new snapshot needs its listing at once, to show that it is not whole yet. One that
        # another program began may be in use without some settings, and must stay so if we fail.
        if not self._cache.folder(commit).exists():
            self._cache.save_listing(commit, listing)
        downloaded: set[str] = set()
        while missing := selection.next_downloads(names, self.path(commit)):
            if downloaded.intersection(missing):
                raise OSError(f"{missing[0]} was not stored under the commit that was asked for")
            client.download(commit, [str(PurePosixPath(subfolder, name)) for name in missing])
            downloaded.update(missing)
        self._cache.save_listing(commit, listing)

    def _wrong_folder(self, selection: FileSelection, listing: Listing) -> CheckpointError:
        """Names the folders of the repository that do have the config."""
        wanted = selection.configs[0] if selection.configs else "files"
        paths = [PurePosixPath(path) for path in listing]
        subfolders = ["/".join(path.parent.parts) for path in paths if path.name == wanted]
        if not subfolders:
            return CheckpointError(f"{self._address} has no {wanted}. Check the spelling.")
        # By length first, so that checkpoint-1000 comes after checkpoint-500.
        subfolders.sort(key=lambda subfolder: (len(subfolder), subfolder))
        choices = [
            str(HubAddress(self._address.repository, self._address.revision, subfolder))
            for subfolder in subfolders[-_NAMED_SUBFOLDERS:]
        ]
        return CheckpointError(
            f"{self._address} has no {wanted}. Name a folder that has: {', '.join(choices)}."
        )

    def _offline_commit(self, revision: str | None, cached: str | None) -> str:
        if cached is None:
            raise CheckpointError(
                f"{self._address} is not in the cache, or not whole, and HF_HUB_OFFLINE is set. "
                "Check the spelling, connect once with it unset, or name a local folder."
            )
        if cached != self._cache.commits(revision)[0]:
            return self._fall_back(cached, "the cache holds only a part of a later commit")
        return cached

    def _fall_back(self, cached: str, cause: str) -> str:
        log.warning(
            "Cannot update %s: %s. Using commit %s from the cache.",
            self._address,
            cause,
            cached[:_SHORT_COMMIT],
        )
        return cached
