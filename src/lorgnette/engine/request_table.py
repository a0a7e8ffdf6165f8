"""The engine's unfinished requests, and what they hold between them."""

from collections import Counter
from collections.abc import Iterable

from lorgnette.engine.request import RequestState
from lorgnette.engine.sequence import Sequence
from lorgnette.lora.store import AdapterHandle


class RequestTable:
    """Keeps running totals, so that the end of one request needs no scan of the others.

    A request enters `by_id` first and leaves it last. So if Ctrl-C lands in one of these methods,
    `by_id` is not empty, which tells `Engine.run` to start with a new table.
    """

    def __init__(self) -> None:
        self.by_id: dict[str, RequestState] = {}
        # The requests that wait for their adapter or their grammar, by id and oldest first.
        self.loading: dict[str, RequestState] = {}
        # The request of each sequence that the scheduler holds.
        self.owners: dict[Sequence, RequestState] = {}
        # How many requests use each adapter. Those of the base model are not counted.
        self.adapter_handles: Counter[AdapterHandle] = Counter()
        self.pixel_bytes = 0

    def add(self, state: RequestState) -> None:
        self.by_id[state.request.id] = state
        self.loading[state.request.id] = state
        self.pixel_bytes += state.pixel_bytes
        if state.request.adapters:
            self.adapter_handles[state.adapter_handle] += 1

    def mark_started(self, state: RequestState) -> None:
        del self.loading[state.request.id]
        for sequence in state.choices:
            self.owners[sequence] = state

    def remove(self, state: RequestState) -> None:
        """Removes a request whose sequences have all left `owners`."""
        if state.request.adapters:
            self.adapter_handles[state.adapter_handle] -= 1
            if self.adapter_handles[state.adapter_handle] == 0:
                del self.adapter_handles[state.adapter_handle]
        self.pixel_bytes -= state.pixel_bytes
        self.loading.pop(state.request.id, None)
        del self.by_id[state.request.id]

    @property
    def num_sequences(self) -> int:
        """The sequences that the scheduler holds, and those that loading requests will add."""
        return len(self.owners) + sum(state.request.params.n for state in self.loading.values())

    def started(self) -> Iterable[RequestState]:
        """Returns the requests that have a sequence in the scheduler, each of them once."""
        return dict.fromkeys(self.owners.values())
