"""Chooses a backend from the options `device` and `dtype`."""

import torch

from lorgnette.core.errors import InputError
from lorgnette.ops.interface import Ops
from lorgnette.ops.native import Native
from lorgnette.ops.reference import Reference

_AMPERE = (8, 0)  # the first compute capability with bfloat16


def choose_ops(device: str, dtype: str, rank: int = 0, ranks: int = 1) -> Ops:
    """Returns the backend for one of `ranks` processes that share a model.

    On CUDA the processes take consecutive GPUs, starting from the one that `device` names.
    """
    if device.startswith("cuda") or (device == "auto" and torch.cuda.is_available()):
        _, _, index = device.partition(":")
        return _choose_cuda(int(index or 0), dtype, rank, ranks)
    if dtype == "auto":
        return Native()
    if dtype == "float32":
        return Reference()
    raise InputError(
        f'dtype="{dtype}" needs a GPU. '
        'On a CPU use "auto" for speed or "float32" for exact results.'
    )


def _choose_cuda(first_gpu: int, dtype: str, rank: int, ranks: int) -> Ops:
    try:
        from lorgnette.ops.cuda.backend import Cuda
        from lorgnette.ops.cuda.dot import INTERPRETED
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("triton"):
            raise
        raise InputError(
            "CUDA needs Triton, which comes with the extra lorgnette[cuda]. "
            'Run pip install ".[cuda]" in a clone, beside a CUDA build of torch, '
            'or choose device="cpu".'
        ) from None

    if INTERPRETED:
        return Cuda(torch.device("cpu"), _torch_dtype(dtype, has_bfloat16=True))
    gpus = range(first_gpu, first_gpu + ranks)
    _check_visible(gpus)
    has_bfloat16 = all(torch.cuda.get_device_capability(index) >= _AMPERE for index in gpus)
    return Cuda(torch.device("cuda", first_gpu + rank), _torch_dtype(dtype, has_bfloat16))


def _check_visible(gpus: range) -> None:
    """Raises InputError unless torch sees all of these GPUs."""
    if not torch.cuda.is_available():
        remedy = "Install a CUDA build of it"
        if torch.version.cuda:
            remedy = "Check the driver and CUDA_VISIBLE_DEVICES"
        raise InputError(f'torch sees no GPU. {remedy}, or choose device="cpu".')
    visible = torch.cuda.device_count()
    if gpus.stop > visible:
        raise InputError(
            f"This needs the GPUs up to cuda:{gpus.stop - 1}, but torch sees {visible}. "
            "Check CUDA_VISIBLE_DEVICES, "
            "or lower device, tensor_parallel_size or pipeline_parallel_size."
        )


def _torch_dtype(name: str, has_bfloat16: bool) -> torch.dtype:
    """Returns the type to use on a GPU. "auto" is never float16, in which some models overflow."""
    if name == "auto":
        return torch.bfloat16 if has_bfloat16 else torch.float32
    if name == "bfloat16" and not has_bfloat16:
        raise InputError(
            'This GPU is older than Ampere and has no bfloat16. Use dtype="float32" or "float16".'
        )
    dtype: torch.dtype = getattr(torch, name)
    return dtype
