"""From `device` and `dtype` to a backend."""

import torch

from lorgnette.core.errors import InputError
from lorgnette.ops.interface import Ops
from lorgnette.ops.native import Native
from lorgnette.ops.reference import Reference


def choose_ops(device: str, dtype: str, rank: int = 0, ranks: int = 1) -> Ops:
    """For one of `ranks` processes that share a model. On CUDA they take that many GPUs in a row."""
    if device.startswith("cuda") or (device == "auto" and torch.cuda.is_available()):
        return _cuda(int(device.partition(":")[2] or 0), dtype, rank, ranks)
    if dtype not in ("auto", "float32"):
        raise InputError(
            f'dtype="{dtype}" needs a GPU. On a CPU use "auto" for speed or "float32" for exact results.'
        )
    return Reference() if dtype == "float32" else Native()


def _cuda(first: int, dtype: str, rank: int, ranks: int) -> Ops:
    try:
        from lorgnette.ops.cuda.backend import Cuda
        from lorgnette.ops.cuda.dot import INTERPRETED
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("triton"):
            raise
        raise InputError(
            'CUDA needs Triton, which comes with the extra lorgnette[cuda]. Run pip install ".[cuda]" in a clone, '
            'beside a CUDA build of torch, or choose device="cpu".'
        ) from None
    if INTERPRETED:
        return Cuda(torch.device("cpu"), getattr(torch, "bfloat16" if dtype == "auto" else dtype))
    if not torch.cuda.is_available():
        cause = (
            "Check the driver and CUDA_VISIBLE_DEVICES"
            if torch.version.cuda
            else "Install a CUDA build of it"
        )
        raise InputError(f'torch sees no GPU. {cause}, or choose device="cpu".')
    if first + ranks > (count := torch.cuda.device_count()):
        raise InputError(
            f"This needs the GPUs up to cuda:{first + ranks - 1}, but torch sees {count}. Check CUDA_VISIBLE_DEVICES, "
            "or lower device, tensor_parallel_size or pipeline_parallel_size."
        )
    ampere = all(
        torch.cuda.get_device_capability(index) >= (8, 0) for index in range(first, first + ranks)
    )
    if dtype == "bfloat16" and not ampere:
        raise InputError(
            'This GPU is older than Ampere and has no bfloat16. Use dtype="float32" or "float16".'
        )
    if dtype == "auto":  # never float16, in which some models overflow
        dtype = "bfloat16" if ampere else "float32"
    return Cuda(torch.device("cuda", first + rank), getattr(torch, dtype))
