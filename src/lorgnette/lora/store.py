"""An LRU cache of loaded adapters, which also loads new ones between decoding steps."""

import logging
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from lorgnette.core.adapter import NO_ADAPTER, Adapter
from lorgnette.core.errors import InputError
from lorgnette.lora.building import build_adapter
from lorgnette.lora.matching import Matcher
from lorgnette.lora.naming import display_name, errors_name_the_adapter
from lorgnette.lora.peft import FolderSignature, PeftFolder, signature
from lorgnette.lora.sites import Sites

log = logging.getLogger(__name__)

_StackKey = tuple[FolderSignature, ...]
_SLICE_SECONDS = 0.005  # how long loading may keep running requests waiting at each step


@dataclass(eq=False)
class AdapterHandle:
    """A request's hold on an adapter. Both fields are None while the adapter is loading.

    Whoever has the handle keeps those weights, whatever becomes of the files or of the store.
    """

    adapter: Adapter | None = None
    error: Exception | None = None


class AdapterStore:
    def __init__(self, sites: Sites, capacity: int, max_rank: int) -> None:
        self._sites = sites
        self._capacity = capacity
        self._max_rank = max_rank
        # The loaded adapters that the store keeps, with the least recently used first.
        self._cache: OrderedDict[_StackKey, AdapterHandle] = OrderedDict()
        # Every handle that anyone has, also if its adapter is loading or has been evicted.
        self._alive: WeakValueDictionary[_StackKey, AdapterHandle] = WeakValueDictionary()
        # The work that is left for each adapter that is loading.
        self._loading: dict[AdapterHandle, Iterator[None]] = {}
        self._base_model = AdapterHandle(NO_ADAPTER)

    def __len__(self) -> int:
        return len(self._cache)

    @property
    def held(self) -> set[Adapter | None]:
        """The adapters in the cache."""
        return {handle.adapter for handle in self._cache.values()}

    @property
    def uncached_handles(self) -> set[AdapterHandle]:
        """The handles that only requests keep alive, whose adapters are loading or evicted."""
        return {handle for key, handle in self._alive.items() if key not in self._cache}

    def claim(self, folders: Sequence[Path]) -> AdapterHandle:
        """Returns a handle for the adapter that stacks these folders in order.

        If that adapter is not loaded yet, later calls of `work` fill in the handle.
        """
        if not folders:
            return self._base_model
        key = tuple(signature(folder) for folder in folders)
        handle = self._alive.get(key)
        if handle is None or handle.error:
            handle = AdapterHandle()
            self._alive[key] = handle
            self._loading[handle] = self._load_in_steps(folders, key, handle)
            # The first step opens the files, so that the request gets what they hold at this time.
            self._step(handle)
        elif handle.adapter:
            self._keep(key, handle)
        return handle

    def work(self) -> None:
        """Loads for a few milliseconds only, so that running requests are not kept waiting."""
        deadline = time.perf_counter() + _SLICE_SECONDS
        while self._loading:
            oldest = next(iter(self._loading))
            self._step(oldest)
            if time.perf_counter() > deadline:
                break

    def load(self, folders: Sequence[Path]) -> Adapter:
        """Returns the adapter that stacks these folders, loading it at once if need be."""
        handle = self.claim(folders)
        while handle.adapter is None:
            if handle.error:
                raise handle.error
            self._step(handle)
        return handle.adapter

    def forget(self, folder: Path) -> None:
        """Drops every adapter that was read from this folder, so that it will be read again."""
        folder = folder.resolve()
        for key in list(self._alive):
            if any(stacked.folder == folder for stacked in key):
                self._alive.pop(key, None)
                self._cache.pop(key, None)

    def _step(self, handle: AdapterHandle) -> None:
        """Does the next piece of an adapter's loading, and leaves any error in its handle.

        The handle gets a new error, because the traceback of the one that was raised holds the
        handle and the tensors. That cycle would delay freeing them.
        """
        try:
            next(self._loading[handle])
        except StopIteration:
            del self._loading[handle]
        except InputError as error:
            del self._loading[handle]
            handle.error = InputError(str(error))
        except Exception as error:
            del self._loading[handle]
            log.exception("Loading an adapter failed.")
            cause = type(error).__name__
            handle.error = RuntimeError(f"Loading the adapter failed with {cause}. See the log.")
        except BaseException:
            del self._loading[handle]
            handle.error = InputError("Loading the adapter was interrupted.")
            raise

    def _load_in_steps(
        self, folders: Sequence[Path], key: _StackKey, handle: AdapterHandle
    ) -> Iterator[None]:
        peft_folders = []
        for folder in folders:
            with errors_name_the_adapter(folder):
                peft_folders.append(PeftFolder(folder))
        yield

        matcher = Matcher(self._sites, self._max_rank)
        for folder, peft_folder in zip(folders, peft_folders, strict=True):
            with errors_name_the_adapter(folder):
                yield from matcher.add(peft_folder)
                _raise_first(matcher.report.problems)

        handle.adapter = yield from build_adapter(matcher.matches, self._sites)
        names = " + ".join(display_name(folder) for folder in folders)
        log.info("Loaded adapter %s; %s.", names, matcher.report)
        for warning in matcher.report.warnings:
            log.warning("Adapter %s: %s", names, warning)
        self._keep(key, handle)

    def _keep(self, key: _StackKey, handle: AdapterHandle) -> None:
        """Caches an adapter as the most recently used, and evicts those beyond the capacity."""
        self._cache[key] = handle
        self._cache.move_to_end(key)
        while len(self._cache) > self._capacity:
            self._cache.popitem(last=False)


def _raise_first(problems: Sequence[str]) -> None:
    """Raises the first of an adapter's problems, if it has any, and counts the others."""
    if not problems:
        return
    message = problems[0]
    if len(problems) > 1:
        message += f" `lorgnette inspect` lists {len(problems) - 1} more."
    raise InputError(message)
