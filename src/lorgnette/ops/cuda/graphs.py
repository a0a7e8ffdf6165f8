"""Records a computation as CUDA graphs, with room between them for what a graph must not hold."""

import gc
from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import Tensor

Action = Callable[[], object]


class GraphRecorder:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._live_graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._open_graph: torch.cuda.CUDAGraph | None = None  # the one that is being captured
        self._actions: list[Action] = []

    def record(self, compute: Callable[[], Tensor]) -> tuple[list[Action], Tensor]:
        """Returns the actions that repeat `compute`, and the tensor that will hold its result."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The allocator cannot give memory back during a capture.
        gc_was_enabled = gc.isenabled()
        gc.disable()  # If the collector freed another graph, that would spoil the capture.
        try:
            with torch.cuda.stream(self._stream):
                self._begin_graph()
                try:
                    result = compute()
                finally:
                    self._end_graph()
            return self._actions, result
        finally:
            self._actions = []
            if gc_was_enabled:
                gc.enable()

    def run_between_graphs(self, action: Action) -> None:
        """Runs `action`, or during `record` splits the graph in two and puts `action` between."""
        if self._open_graph is None:
            action()
        else:
            self._end_graph()
            self._actions.append(action)
            self._begin_graph()

    def _begin_graph(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # Graphs run one at a time, so they can share a memory pool. A pool dies with its last
        # graph, so it is taken from a graph that is still alive.
        live_graph = next(iter(self._live_graphs), None)
        pool = None if live_graph is None else live_graph.pool()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        self._open_graph = graph

    def _end_graph(self) -> None:
        graph = self._open_graph
        if graph is None:
            return
        self._open_graph = None
        graph.capture_end()
        self._live_graphs.add(graph)
        self._actions.append(graph.replay)
