"""A GPU for machines without one, so that the code that only a GPU reaches is run at all.

Tensors stay in the CPU's memory and kernels run in Triton's interpreter, but CUDA's rules hold. Devices do not mix,
and numpy cannot read a GPU's tensor. A graph may not wait for the device, copy from the host or compile, and its replay
runs no Python of ours: it repeats the recorded calls on the same memory, which must still be alive.
"""

import gc
import threading
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime import interpreter

MEMORY = 8 << 30
_WAITS = {"item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
_NO_DATA = {
    "__get__",
    "__len__",
    "size",
    "stride",
    "dim",
    "numel",
    "element_size",
    "data_ptr",
    "is_contiguous",
}


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _index(tensor):
    return getattr(tensor.untyped_storage(), "gpu", None)


class _Address:
    """A tensor as a graph knows it: without keeping it alive."""

    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = self.storage()
        assert storage is not None, "a graph reads memory that has been freed"
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.view)


class Graph:
    def __init__(self, gpu):
        self.gpu, self.calls = gpu, []

    def capture_begin(self, pool, capture_error_mode):
        gpu = self.gpu
        assert gpu.side_stream == gpu.current and not gpu.capturing and not gc.isenabled()
        assert pool is None or pool in [other.memory for other in gpu.graphs], "its pool has died"
        self.memory, gpu.capturing, gpu.captures = pool or object(), self, gpu.captures + 1

    def capture_end(self):
        self.gpu.capturing = None
        self.gpu.graphs.add(self)

    def pool(self):
        return self.memory

    def replay(self):
        self.gpu.replays += 1
        with torch._C.DisableTorchFunction():
            for function, arguments, results in self.calls:
                args, kwargs = tree_map_only(_Address, _Address.tensor, arguments)
                for result, fresh in zip(results, _tensors(function(*args, **kwargs)), strict=True):
                    if result is not None:
                        result.copy_(fresh)


class StandIn(TorchFunctionMode):
    def __init__(self, count=1):
        super().__init__()
        self.count, self.current, self.capturing = count, 0, None
        self.captures = self.replays = 0
        self.graphs, self.side_stream = weakref.WeakSet(), None
        self.compiled, self.alive, self.returned = set(), weakref.WeakSet(), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        inputs = _tensors((args, kwargs))
        here = next((index for each in inputs if (index := _index(each)) is not None), None)
        if name == "__get__" and here is not None:
            told = {"device": torch.device("cuda", here), "is_cuda": True}
            return told.get(function.__self__.__name__) or function(*args)
        asked = [kwargs.get("device"), *(each for each in args[1:] if name == "to")]
        target = next(
            (torch.device(each) for each in asked if isinstance(each, str | torch.device)), None
        )
        target = torch.device("cpu") if name == "cpu" else target
        there = here if target is None else target.index if target.type == "cuda" else None
        if name in _NO_DATA or here is there is None:
            return function(*args, **kwargs)

        assert name not in ("numpy", "__array__"), "numpy cannot read a tensor on a GPU"
        if name in ("to", "cpu"):
            dtype = next(
                (each for each in args[1:] if isinstance(each, torch.dtype)), args[0].dtype
            )
            function, args, kwargs = (
                partial(torch.Tensor.to, dtype=dtype, copy=here != there),
                args[:1],
                {},
            )
        elif name not in ("copy_", "__getitem__", "__setitem__") or _index(args[0]) is None:
            assert all(_index(each) == there or not each.ndim for each in inputs), (
                f"{name} mixes devices"
            )
        if target and "device" in kwargs:
            kwargs["device"] = "cpu"
        if "out_dtype" in kwargs:
            function(*(each.to("meta") for each in args), **kwargs)  # which checks the call
            function, kwargs = lambda a, b: a.float() @ b.float(), {}
        if self.capturing:
            masked = name.endswith("etitem__") and any(
                each.dtype == torch.bool for each in _tensors(args[1])
            )
            assert name not in _WAITS and not masked, f"{name} waits for the GPU inside a graph"
            assert all(_index(each) == there for each in inputs), (
                f"{name} copies from the host inside a graph"
            )
            assert name not in ("tensor", "as_tensor"), "a graph copies from the host"
        if name in _WAITS:
            self.returned.append(args[0].numel())
        result = self.launch(function, args, kwargs)
        for each in _tensors(result) if there is not None else ():
            each.untyped_storage().gpu = there
            self.alive.add(each.untyped_storage())
        return result

    def launch(self, function, args, kwargs):
        result = function(*args, **kwargs)
        if self.capturing:
            known = [each.untyped_storage() for each in _tensors((args, kwargs))]
            fresh = [
                None if any(t.untyped_storage() is s for s in known) else t
                for t in _tensors(result)
            ]
            self.capturing.calls.append(
                (function, tree_map_only(torch.Tensor, _Address, (args, kwargs)), fresh)
            )
        return result

    def kernel(self, run, executor, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            assert all(_index(each) == self.current for each in _tensors(args)), (
                "a kernel is given another's memory"
            )
            named = zip(executor.arg_names, args, strict=True)
            key = (
                executor.fn.__name__,
                *(value for name, value in named if name in executor.constexprs),
            )
            assert key in self.compiled or not self.capturing, "a kernel is compiled inside a graph"
            self.compiled.add(key)
            self.launch(partial(run, executor), args, kwargs)

    @contextmanager
    def stream(self, stream):
        self.side_stream = stream.device.index
        try:
            yield
        finally:
            self.side_stream = None

    @contextmanager
    def device(self, index):
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before

    def used(self, device=None):
        return sum(storage.nbytes() for storage in self.alive)

    @contextmanager
    def installed(self):
        run, run_thread = interpreter.GridExecutor.__call__, threading.Thread.run
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: self.count,
            "get_device_name": lambda _: "a stand-in",
            "get_device_capability": lambda _: (8, 0),
            "mem_get_info": lambda _: (MEMORY - self.used(), MEMORY),
            "memory_reserved": self.used,
            "empty_cache": lambda: None,
            "set_device": lambda device: setattr(self, "current", device.index),
            "current_stream": lambda _: SimpleNamespace(synchronize=lambda: None),
            "Stream": lambda device: SimpleNamespace(device=device),
            "CUDAGraph": partial(Graph, self),
            "stream": self.stream,
            "synchronize": lambda: None,
            "device": self.device,
        }

        def in_thread(thread):
            with self:  # torch keeps a mode for one thread
                run_thread(thread)

        with pytest.MonkeyPatch.context() as patch, self:
            for name, value in cuda.items():
                patch.setattr(torch.cuda, name, value)
            patch.setattr(
                torch.distributed,
                "ProcessGroupNCCL",
                type("Nccl", (Nccl,), {"gpu": self}),
                raising=False,
            )
            patch.setattr("lorgnette.ops.cuda.dot.INTERPRETED", False)
            patch.setattr(
                interpreter.GridExecutor,
                "__call__",
                lambda *args, **kw: self.kernel(run, *args, **kw),
            )
            patch.setattr(threading.Thread, "run", in_thread)
            yield self


class Nccl:
    """gloo, for tensors on the stand-in."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        gloo = torch.distributed.ProcessGroupGloo
        settings = gloo._Options()
        settings._devices, settings._timeout = (
            [gloo.create_device(hostname="127.0.0.1")],
            options._timeout,
        )
        self.group = gloo(store, rank, size, settings)

    def abort(self):
        self.group.abort()

    def _group_start(self):
        pass

    _group_end = _group_start

    def __getattr__(self, name):
        def call(tensors, *rest):
            with torch._C.DisableTorchFunction():
                assert _index(tensors[0]) is not None and tensors[0].is_contiguous(), (
                    "NCCL needs a GPU's whole tensor"
                )
                assert not self.gpu.capturing, "NCCL cannot abort while a graph holds a collective"
                return getattr(self.group, name)(tensors, *rest)

        return call


def gpus(count=1):
    """The machine's own GPUs if it has any, and None; or else the stand-in."""
    if not torch.cuda.is_available():
        return StandIn(count).installed()
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    return nullcontext()
