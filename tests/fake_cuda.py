"""A fake GPU for machines without one, so that the code that only a GPU reaches is run at all.

Tensors stay in the CPU's memory and kernels run in Triton's interpreter, but CUDA's rules hold.
Devices do not mix, and numpy cannot read a GPU's tensor. A graph may not wait for the device, copy
from the host or compile. Its replay runs no Python of ours: it repeats the recorded calls on the
same memory, which must still be alive. It also counts launches, copies and waits, and can have a
lasting fault.
"""

import gc
import threading
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime import interpreter

MEMORY = 8 << 30
ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
FAULT = "CUDA error: an illegal memory access was encountered"
# These methods make the host wait for the GPU.
_WAITING = {"item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
# These read no values of the tensor. `__get__` is how torch reports the reading of a property.
_METADATA_ONLY = {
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
_INDEXING = {"__getitem__", "__setitem__"}
# These only reserve memory.
_ALLOCATING = {"empty", "new_empty", "empty_like"}


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _gpu_of(tensor):
    """Returns the index of the fake GPU that holds the tensor, or None for the CPU."""
    return getattr(tensor.untyped_storage(), "gpu", None)


def _first_gpu(tensors):
    for tensor in tensors:
        if _gpu_of(tensor) is not None:
            return _gpu_of(tensor)
    return None


def _first_of_type(values, kind):
    return next((value for value in values if isinstance(value, kind)), None)


def _requested_device(name, args, kwargs):
    """Returns the device on which a call asks for its result, or None if it names none."""
    if name == "cpu":
        return torch.device("cpu")
    candidates = [kwargs.get("device")]
    if name == "to":
        candidates += args[1:]
    device = _first_of_type(candidates, str | torch.device)
    if device is None:
        return None
    return torch.device(device)


def _check_devices_agree(name, args, inputs, gpu):
    # Like CUDA, a GPU's tensor may be copied from or indexed by any other, and scalars go anywhere.
    if name in {"copy_", *_INDEXING} and _gpu_of(args[0]) is not None:
        return
    for tensor in inputs:
        assert _gpu_of(tensor) == gpu or tensor.ndim == 0, f"{name} mixes devices"


def _waits_for_values(name, args):
    if name in _INDEXING:  # The size of what a mask selects is known only on the GPU.
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return name in _WAITING


def _copies_from_host(name, inputs):
    return name in ("tensor", "as_tensor") or any(_gpu_of(tensor) is None for tensor in inputs)


def _is_kernel(name, inputs, result):
    """Whether a call on a GPU computes anything. A view or a bare allocation does not."""
    if name in _ALLOCATING:
        return False
    if name.endswith("_") and name != "__getitem__":  # It works in place, or is an operator.
        return True
    input_storages = {id(tensor.untyped_storage()) for tensor in inputs}
    return any(id(tensor.untyped_storage()) not in input_storages for tensor in _tensors(result))


def _check_graph_can_hold(name, args, inputs, gpu):
    assert not _waits_for_values(name, args), f"{name} waits for the GPU inside a graph"
    for tensor in inputs:
        assert _gpu_of(tensor) == gpu, f"{name} copies from the host inside a graph"
    assert name not in ("tensor", "as_tensor"), "a graph copies from the host"


def _kind_of(argument):
    """Returns what a compiled kernel assumes of an argument that is not a constant."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return argument is None


def _float32_mm(a, b):
    return a.float() @ b.float()


def _cast_as_a_gpu_does(cast, builder, source, target_type):
    """The interpreter would cut off the low bits of a bfloat16, where a GPU rounds to nearest."""
    if (source.dtype.scalar, target_type.scalar) != (tl.float32, tl.bfloat16):
        return cast(builder, source, target_type)
    rounded = torch.tensor(np.asarray(source.data, np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _faster_interpreter(patch):
    """Returns a function that interprets a launch, in less time than Triton takes.

    Triton swaps its language for the interpreter's again at each call of a helper function. Once in
    a launch is enough, for our helpers and for its own. It also looks for an overflow in each sum
    of integers, but would report one only in its debug mode.
    """
    interpret = interpreter.GridExecutor.__call__
    patch_language = interpreter._patch_lang
    patched_packages = set()

    def patch_language_once(function):
        package = function.__module__.partition(".")[0]
        if package in patched_packages:
            return None
        patched_packages.add(package)
        return patch_language(function)

    def interpret_launch(executor, *args, **kwargs):
        patched_packages.clear()
        with np.errstate(all="ignore"):  # A graph's spare rows may hold anything.
            interpret(executor, *args, **kwargs)

    patch.setattr(interpreter, "_patch_lang", patch_language_once)
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    return interpret_launch


class _Address:
    """A tensor as a graph knows it: by its memory, which the graph does not keep alive."""

    def __init__(self, tensor):
        self.storage = weakref.ref(tensor.untyped_storage())
        self.dtype = tensor.dtype
        self.offset = tensor.storage_offset()
        self.shape = tensor.shape
        self.stride = tensor.stride()

    def tensor(self):
        storage = self.storage()
        assert storage is not None, "a graph reads memory that has been freed"
        return torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.stride)


class _RecordedCall:
    """One call in a graph. A replay writes its results where the recorded call left them."""

    def __init__(self, function, args, kwargs, result):
        self.function = function
        self.arguments = tree_map_only(torch.Tensor, _Address, (args, kwargs))
        input_storages = [tensor.untyped_storage() for tensor in _tensors((args, kwargs))]
        # A view of an input, or the result of an op in place, needs no copy and is listed as None.
        self.outputs = []
        for tensor in _tensors(result):
            is_input = any(tensor.untyped_storage() is storage for storage in input_storages)
            self.outputs.append(None if is_input else tensor)

    def replay(self):
        args, kwargs = tree_map_only(_Address, _Address.tensor, self.arguments)
        results = _tensors(self.function(*args, **kwargs))
        for output, result in zip(self.outputs, results, strict=True):
            if output is not None:
                output.copy_(result)


class FakeGraph:
    """Takes the place of `torch.cuda.CUDAGraph`."""

    def __init__(self, cuda):
        self.cuda = cuda
        self.calls = []

    def capture_begin(self, pool, capture_error_mode):
        cuda = self.cuda
        assert cuda.side_stream_gpu == cuda.current_gpu
        assert not cuda.capturing
        assert not gc.isenabled()
        live_pools = [graph.pool() for graph in cuda.graphs]
        assert pool is None or pool in live_pools, "its pool has died"
        self._pool = pool or object()
        cuda.capturing = self
        cuda.captures += 1

    def capture_end(self):
        self.cuda.capturing = None
        self.cuda.graphs.add(self)

    def pool(self):
        return self._pool

    def replay(self):
        self.cuda.raise_any_fault()
        self.cuda.replays += 1
        with torch._C.DisableTorchFunction():
            for call in self.calls:
                call.replay()


class FakeCuda(TorchFunctionMode):
    """Sees every torch call, and marks the storage of each result with the GPU it would be on."""

    def __init__(self, count=1):
        super().__init__()
        self.count = count
        self.current_gpu = 0
        self.side_stream_gpu = None
        self.capturing = None  # the graph that is being captured
        self.graphs = weakref.WeakSet()
        self.storages = weakref.WeakSet()  # those on any GPU
        self.compiled_kernels = set()
        # Tests may set these. While `has_fault` returns True, every use of a GPU fails.
        self.memory = MEMORY
        self.capability = (8, 0)
        self.has_fault = lambda: False
        # Tests read these.
        self.captures = 0
        self.replays = 0
        self.returned = []  # the size of each tensor that the host has waited for
        self.waits = []  # the name of each call that made the host wait, with blocking copies
        self.uploads = 0  # the copies from pinned memory, for which the host does not wait
        self.launches = []  # the name of each kernel, whether Triton's or torch's

    def raise_any_fault(self):
        if self.has_fault():
            raise torch.AcceleratorError(f"{FAULT}\nFor debugging consider passing a variable.")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__name__
        inputs = _tensors((args, kwargs))
        source_gpu = _first_gpu(inputs)
        if name == "__get__" and source_gpu is not None:
            if function.__self__.__name__ == "device":
                return torch.device("cuda", source_gpu)
            if function.__self__.__name__ == "is_cuda":
                return True

        if kwargs.pop("pin_memory", False):
            pinned = function(*args, **kwargs)
            pinned.untyped_storage().pinned = True
            return pinned

        device = _requested_device(name, args, kwargs)
        target_gpu = source_gpu
        if device is not None:
            target_gpu = device.index if device.type == "cuda" else None
        if name in _METADATA_ONLY or (source_gpu is None and target_gpu is None):
            return function(*args, **kwargs)

        assert name not in ("numpy", "__array__"), "numpy cannot read a tensor on a GPU"
        self.raise_any_fault()
        self._count_transfer(name, args, kwargs, inputs)
        if name in ("to", "cpu"):
            dtype = _first_of_type(args[1:], torch.dtype) or args[0].dtype
            function = partial(torch.Tensor.to, dtype=dtype, copy=source_gpu != target_gpu)
            args = args[:1]
            kwargs = {}
        else:
            _check_devices_agree(name, args, inputs, target_gpu)
        if device is not None and "device" in kwargs:
            kwargs["device"] = "cpu"
        if "out_dtype" in kwargs:
            # A CPU cannot run this form of torch.mm, but meta tensors still check its arguments.
            function(*(arg.to("meta") for arg in args), **kwargs)
            function = _float32_mm
            kwargs = {}
        if self.capturing:
            _check_graph_can_hold(name, args, inputs, target_gpu)
        if name in _WAITING:
            self.returned.append(args[0].numel())

        result = self._run_and_record(function, args, kwargs)
        if target_gpu is not None:
            if _is_kernel(name, inputs, result):
                self.launches.append(name)
            for tensor in _tensors(result):
                tensor.untyped_storage().gpu = target_gpu
                self.storages.add(tensor.untyped_storage())
        return result

    def _count_transfer(self, name, args, kwargs, inputs):
        if _waits_for_values(name, args):
            self.waits.append(name)
        elif _copies_from_host(name, inputs):
            is_pinned = name == "to" and getattr(args[0].untyped_storage(), "pinned", False)
            if is_pinned and kwargs.get("non_blocking"):
                self.uploads += 1
            else:
                self.waits.append(name)

    def _synchronize(self, device=None):
        self.raise_any_fault()
        self.waits.append("synchronize")

    def _run_and_record(self, function, args, kwargs):
        result = function(*args, **kwargs)
        if self.capturing:
            self.capturing.calls.append(_RecordedCall(function, args, kwargs, result))
        return result

    def _launch_kernel(self, interpret, executor, args, kwargs):
        self.raise_any_fault()
        self.launches.append(executor.fn.__name__)
        with torch._C.DisableTorchFunction():
            for tensor in _tensors((args, kwargs)):
                assert _gpu_of(tensor) == self.current_gpu, "a kernel is given another's memory"
            # Triton compiles a kernel once for each set of constants and of kinds of pointers.
            arguments = dict(zip(executor.arg_names, args, strict=False)) | kwargs
            constants = tuple(arguments[name] for name in executor.constexprs)
            variant = (executor.fn.__name__, constants, tuple(map(_kind_of, arguments.values())))
            if self.capturing:
                assert variant in self.compiled_kernels, "a kernel is compiled inside a graph"
            self.compiled_kernels.add(variant)
            self._run_and_record(partial(interpret, executor), args, kwargs)

    @contextmanager
    def _use_stream(self, stream):
        self.side_stream_gpu = stream.device.index
        try:
            yield
        finally:
            self.side_stream_gpu = None

    @contextmanager
    def _use_device(self, index):
        previous_gpu = self.current_gpu
        self.current_gpu = index
        try:
            yield
        finally:
            self.current_gpu = previous_gpu

    def _set_device(self, device):
        self.current_gpu = device.index

    def _used_bytes(self, device=None):
        return sum(storage.nbytes() for storage in self.storages)

    @contextmanager
    def installed(self):
        """Patches torch, Triton and new threads to use this fake."""
        torch_cuda = {
            "is_available": lambda: True,
            "device_count": lambda: self.count,
            "get_device_name": lambda _: "Fake GPU",
            "get_device_capability": lambda _: self.capability,
            "get_arch_list": lambda: ARCHITECTURES,
            "mem_get_info": lambda _: (self.memory - self._used_bytes(), self.memory),
            "memory_reserved": self._used_bytes,
            "empty_cache": lambda: None,
            "set_device": self._set_device,
            "current_stream": lambda _: SimpleNamespace(synchronize=self._synchronize),
            "Stream": lambda device: SimpleNamespace(device=device),
            "CUDAGraph": partial(FakeGraph, self),
            "stream": self._use_stream,
            "synchronize": self._synchronize,
            "device": self._use_device,
        }
        cast = interpreter.InterpreterBuilder.cast_impl
        run_thread = threading.Thread.run

        def launch_kernel(executor, *args, **kwargs):
            self._launch_kernel(interpret, executor, args, kwargs)

        def run_thread_with_fake(thread):
            with self:  # torch applies a mode only to the thread that entered it.
                run_thread(thread)

        class Nccl(FakeNccl):
            cuda = self

        with pytest.MonkeyPatch.context() as patch, self:
            interpret = _faster_interpreter(patch)
            for name, value in torch_cuda.items():
                patch.setattr(torch.cuda, name, value)
            patch.setattr(torch.distributed, "ProcessGroupNCCL", Nccl, raising=False)
            patch.setattr("lorgnette.ops.cuda.dot.INTERPRETED", False)
            patch.setattr(interpreter.GridExecutor, "__call__", launch_kernel)
            patch.setattr(
                interpreter.InterpreterBuilder,
                "cast_impl",
                lambda *args: _cast_as_a_gpu_does(cast, *args),
            )
            patch.setattr(threading.Thread, "run", run_thread_with_fake)
            yield self


class FakeNccl:
    """Takes the place of `ProcessGroupNCCL`: it checks NCCL's rules, and sends through gloo."""

    Options = SimpleNamespace
    cuda: FakeCuda

    def __init__(self, store, rank, size, options):
        gloo = torch.distributed.ProcessGroupGloo
        gloo_options = gloo._Options()
        gloo_options._devices = [gloo.create_device(hostname="127.0.0.1")]
        gloo_options._timeout = options._timeout
        self.group = gloo(store, rank, size, gloo_options)

    def abort(self):
        self.group.abort()
        self.cuda.raise_any_fault()

    def _group_start(self):
        pass

    def _group_end(self):
        pass

    def __getattr__(self, name):
        def collective(tensors, *args):
            with torch._C.DisableTorchFunction():
                assert _gpu_of(tensors[0]) is not None, "NCCL needs a tensor on a GPU"
                assert tensors[0].is_contiguous(), "NCCL needs a contiguous tensor"
                assert not self.cuda.capturing, "NCCL cannot abort while a graph holds a collective"
                return getattr(self.group, name)(tensors, *args)

        return collective


def gpus(count=1):
    """Returns a context with `count` GPUs. It yields the fake, or None if the GPUs are real."""
    if not torch.cuda.is_available():
        return FakeCuda(count).installed()
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    return nullcontext()
