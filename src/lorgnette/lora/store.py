"""Loaded adapters, least recently used first, and those on their way in."""

import logging
import time
from collections import OrderedDict
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from lorgnette.core.adapter import NO_ADAPTER, Adapter
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.lora.binding import Binding
from lorgnette.lora.peft import PeftFolder, signature
from lorgnette.lora.sites import Sites

log = logging.getLogger(__name__)

Key = tuple[tuple[object, ...], ...]  # a signature for each folder
_SLICE_SECONDS = 0.005


@dataclass(eq=False)
class Ticket:
    """A claim on an adapter. Whoever holds one keeps those weights, whatever becomes of the files or the store."""

    adapter: Adapter | None = None
    error: Exception | None = None


class AdapterStore:
    def __init__(self, sites: Sites, capacity: int, max_rank: int) -> None:
        self._sites, self._capacity, self._max_rank = sites, capacity, max_rank
        self._held: OrderedDict[Key, Ticket] = OrderedDict()
        self._alive: WeakValueDictionary[Key, Ticket] = (
            WeakValueDictionary()
        )  # also evicted ones still in use
        self._loading: dict[Ticket, Generator[None, None, None]] = {}
        self._none = Ticket(NO_ADAPTER)

    def __len__(self) -> int:
        return len(self._held)

    @property
    def held(self) -> set[Adapter | None]:
        return {ticket.adapter for ticket in self._held.values()}

    @property
    def pinned(self) -> int:
        """Adapters that only requests keep alive."""
        return len(self._alive.keys() - self._held.keys())

    def claim(self, folders: Sequence[Path]) -> Ticket:
        """The adapter that stacks these, in order. If it is not ready, `work` will fill in the ticket."""
        if not folders:
            return self._none
        key = tuple(map(signature, folders))
        ticket = self._alive.get(key)
        if ticket is None or ticket.error:
            ticket = self._alive[key] = Ticket()
            job = self._load(folders, key, ticket)
            self._loading[ticket] = job
            self._advance(ticket)  # opens the files
        elif ticket.adapter:
            self._hold(key, ticket)
        return ticket

    def work(self) -> None:
        """Loads for a few milliseconds, so that running requests are not kept waiting."""
        deadline = time.perf_counter() + _SLICE_SECONDS
        while self._loading:
            self._advance(next(iter(self._loading)))
            if time.perf_counter() > deadline:
                break

    def load(self, folders: Sequence[Path]) -> Adapter:
        ticket = self.claim(folders)
        while ticket.adapter is None:
            if ticket.error:
                raise ticket.error
            self._advance(ticket)
        return ticket.adapter

    def forget(self, folder: Path) -> None:
        for key in [key for key in self._alive if any(each[0] == folder.resolve() for each in key)]:
            del self._alive[key]
            self._held.pop(key, None)

    def _advance(self, ticket: Ticket) -> None:
        try:
            next(self._loading[ticket])
        except StopIteration:
            del self._loading[ticket]
        except BaseException as error:
            del self._loading[ticket]
            ticket.error = (
                error
                if isinstance(error, Exception)
                else InputError("Loading the adapter was interrupted.")
            )
            if not isinstance(error, Exception):
                raise
            if isinstance(
                error, InputError
            ):  # its frames hold the ticket and the tensors, in a cycle
                ticket.error = InputError(str(error))

    def _load(
        self, folders: Sequence[Path], key: Key, ticket: Ticket
    ) -> Generator[None, None, None]:
        opened = []
        for folder in folders:
            with _naming(folder):
                opened.append(PeftFolder(folder))
        yield
        binding = Binding(self._sites, self._max_rank)
        for folder, saved in zip(folders, opened, strict=True):
            with _naming(folder):
                yield from binding.add(saved)
                if problems := binding.findings.problems:
                    more = (
                        f" `lorgnette inspect` lists {len(problems) - 1} more."
                        if len(problems) > 1
                        else ""
                    )
                    raise InputError(problems[0] + more)
        ticket.adapter = yield from binding.finish()
        log.info("Loaded adapter %s; %s.", " + ".join(map(_label, folders)), binding.findings)
        self._hold(key, ticket)

    def _hold(self, key: Key, ticket: Ticket) -> None:
        self._held[key] = ticket
        self._held.move_to_end(key)
        while len(self._held) > self._capacity:
            self._held.popitem(last=False)


def _label(folder: Path) -> str:
    """The hub's cache names a folder by its commit, under the repository's name."""
    if folder.parent.name == "snapshots":
        return folder.parents[1].name.removeprefix("models--").replace("--", "/")
    return folder.resolve().name


@contextmanager
def _naming(folder: Path) -> Generator[None, None, None]:
    try:
        yield
    except (InputError, CheckpointError) as error:
        raise InputError(f"Adapter {_label(folder)} is refused. {error}") from None
