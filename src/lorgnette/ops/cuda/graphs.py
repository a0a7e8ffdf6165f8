"""Records a computation as CUDA graphs, with room between them for what a graph should not hold."""

import gc
from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import Tensor

Action = Callable[[], object]


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._open: torch.cuda.CUDAGraph | None = None
        self._actions: list[Action] = []

    def record(self, compute: Callable[[], Tensor]) -> tuple[list[Action], Tensor]:
        """The actions that repeat `compute`, and where they leave its result."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the allocator cannot give memory back during a capture
        collecting = gc.isenabled()
        gc.disable()  # freeing another graph would spoil the capture
        try:
            with torch.cuda.stream(self._stream):
                self._begin()
                try:
                    result = compute()
                finally:
                    self._end()
            return self._actions, result
        finally:
            self._actions = []
            if collecting:
                gc.enable()

    def between(self, action: Action) -> None:
        if self._open is None:
            action()
        else:
            self._end()
            self._actions.append(action)
            self._begin()

    def _begin(self) -> None:
        # Graphs run one at a time, so they share their memory. A pool dies with its last graph.
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        graph.capture_begin(
            None if other is None else other.pool(), capture_error_mode="thread_local"
        )
        self._open = graph

    def _end(self) -> None:
        graph, self._open = self._open, None
        if graph is not None:
            graph.capture_end()
            self._graphs.add(graph)
            self._actions.append(graph.replay)
