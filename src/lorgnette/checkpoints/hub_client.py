"""Requests to the hub, with the deadlines and retries that huggingface_hub leaves out.

They run on threads that can be abandoned. The HTTP client's own timeouts would not do, because
they apply to each read, and so never end an answer that trickles.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils.tqdm import tqdm

from lorgnette.checkpoints.hub_address import is_commit
from lorgnette.checkpoints.hub_cache import Listing, RepositoryCache
from lorgnette.checkpoints.hub_errors import describe_answer, is_transient, requested_wait
from lorgnette.system.concurrency import start_thread

log = logging.getLogger(__name__)

T = TypeVar("T")

# How long the hub may take over a question, with and without a cached copy to fall back on.
ANSWER_SECONDS_IF_CACHED = 5.0
ANSWER_SECONDS = 30.0
# With a cached copy, a download is given up once it brings fewer bytes than this in that time.
# huggingface_hub writes a file in pieces of 10 MiB, so a slower pace could not be measured.
STALL_BYTES = 10_000_000
STALL_SECONDS = 30.0
RETRY_SECONDS = (1.0, 2.0, 4.0)  # the waits between tries, unless the hub asks for longer ones
_LONGEST_RETRY_SECONDS = 60
# The library repeats some requests itself, and which ones depends on its release. A failure that
# took this long has been through that, and is not tried again.
_RETRIED_SECONDS = 20
_DOWNLOAD_THREADS = 8


class _DelayedProgressBar(tqdm):
    """Appears only if there is something to wait for, so that small files come silently."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options |= {"delay": 1, "leave": False}
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]


class HubClient:
    """It raises whatever the library or its HTTP client does, or TimeoutError."""

    def __init__(
        self, cache: RepositoryCache, token: str | bool | None, *, has_fallback: bool
    ) -> None:
        """With `has_fallback` it gives up early, since the caller has a cached copy to use."""
        self._cache = cache
        self._token = token
        self._has_fallback = has_fallback
        self._api = HfApi(token=token)
        self._answer_seconds = max(ANSWER_SECONDS, constants.HF_HUB_ETAG_TIMEOUT)
        if has_fallback:
            self._answer_seconds = ANSWER_SECONDS_IF_CACHED

    def resolve(self, revision: str | None) -> str:
        """Returns the commit that a revision stands for.

        `HfApi.resolve_revision` would move the cache's ref before the commit's files have come.
        """
        if revision is not None and is_commit(revision):
            return revision
        # The client's timeout is only there to end a thread that has been abandoned.
        timeout = 2 * self._answer_seconds
        repository = self._cache.repository
        ask = partial(self._api.model_info, repository, revision=revision, timeout=timeout)
        commit = self._ask(ask).sha
        if commit is None or not is_commit(commit):
            raise ValueError("the hub's answer names no commit")
        return commit

    def list_files(self, commit: str) -> Listing:
        def ask() -> Listing:
            listing = {}
            repository = self._cache.repository
            for entry in self._api.list_repo_tree(repository, revision=commit, recursive=True):
                if isinstance(entry, RepoFile):
                    listing[entry.path] = entry.lfs.sha256 if entry.lfs else entry.blob_id
            return listing

        return self._ask(ask)

    def download(self, commit: str, paths: Sequence[str]) -> None:
        """`snapshot_download` cannot be abandoned: Python waits for its pool before it exits."""
        waiting = deque(paths)

        def download_waiting() -> None:
            while True:
                try:
                    path = waiting.popleft()
                except IndexError:
                    return
                self._retry(partial(self._download_file, commit, path))

        threads = min(len(paths), _DOWNLOAD_THREADS)
        try:
            self._wait_for_downloads({start_thread(download_waiting) for _ in range(threads)})
        finally:
            waiting.clear()

    def _download_file(self, commit: str, path: str) -> None:
        hf_hub_download(
            self._cache.repository,
            path,
            revision=commit,
            cache_dir=self._cache.cache,
            endpoint=self._api.endpoint,
            token=self._token,
            tqdm_class=_DelayedProgressBar,
        )

    def _wait_for_downloads(self, running: set[Future[None]]) -> None:
        while running:
            # Progress is measured on the disk, because another process may be downloading the same
            # file while our thread waits for its lock.
            bytes_before = self._cache.stored_bytes()
            ended, running = wait(running, STALL_SECONDS, FIRST_EXCEPTION)
            for download in ended:
                download.result()
            has_stalled = self._cache.stored_bytes() - bytes_before < STALL_BYTES
            if running and has_stalled and self._has_fallback:
                raise TimeoutError(
                    f"the hub sent less than {STALL_BYTES / 1e6:g} MB in {STALL_SECONDS:g} seconds"
                )

    def _ask(self, question: Callable[[], T]) -> T:
        def ask_once() -> T:
            answer = start_thread(question)
            if not wait([answer], self._answer_seconds).done:
                raise TimeoutError(f"the hub did not answer in {self._answer_seconds:g} seconds")
            return answer.result()

        return self._retry(ask_once)

    def _retry(self, request: Callable[[], T]) -> T:
        waits = () if self._has_fallback else RETRY_SECONDS
        for least_seconds in waits:
            began = time.monotonic()
            try:
                return request()
            except HfHubHTTPError as error:
                seconds = max(least_seconds, requested_wait(error))
                was_retried = time.monotonic() - began > _RETRIED_SECONDS
                if not is_transient(error) or was_retried or seconds > _LONGEST_RETRY_SECONDS:
                    raise
                log.info(
                    "For %s, %s. Trying again in %g s.",
                    self._cache.repository,
                    describe_answer(error),
                    seconds,
                )
            time.sleep(seconds)
        return request()
