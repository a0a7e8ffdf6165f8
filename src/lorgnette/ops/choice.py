"""Chooses a backend from the options `device` and `dtype`."""

import logging
import os
from pathlib import Path

import torch

from lorgnette.core.errors import InputError, UnusableGpuError, first_line
from lorgnette.ops.cuda.card import AMPERE, check_gpus
from lorgnette.ops.interface import Ops
from lorgnette.ops.reference import Reference

log = logging.getLogger(__name__)

CPU_DTYPES = ("auto", "float32")  # On a CPU, any other means "auto".
_NVIDIA_DRIVER = Path("/dev/nvidiactl")


def names_gpu(device: str) -> bool:
    """Returns whether that value of the option `device` leads to a GPU on this machine."""
    return device.startswith("cuda") or (device == "auto" and torch.cuda.is_available())


def log_unseen_gpu() -> None:
    """Says why torch sees no GPU, on a machine that has one which the user has not hidden."""
    if not _NVIDIA_DRIVER.exists() or "CUDA_VISIBLE_DEVICES" in os.environ:
        return
    if torch.version.cuda:
        cause = f"torch needs a driver for CUDA {torch.version.cuda}. Check it with nvidia-smi"
    else:
        cause = "this torch was built without CUDA. Install a CUDA build of it"
    log.info("Using the CPU, though this machine has an NVIDIA driver: %s.", cause)


def choose_ops(device: str, dtype: str, rank: int = 0, ranks: int = 1) -> Ops:
    """Returns the backend for one of `ranks` processes that share a model.

    On CUDA the processes take consecutive GPUs, starting from the one that `device` names.
    UnusableGpuError is raised if one of those cannot run the kernels.
    """
    if names_gpu(device):
        _, _, index = device.partition(":")
        return _choose_cuda(int(index or 0), dtype, rank, ranks)
    if dtype == "float32":
        return Reference()
    # The other backends work without the C++ extension, so only this one may import it.
    from lorgnette.ops.native import Native

    return Native()


def _choose_cuda(first_gpu: int, dtype: str, rank: int, ranks: int) -> Ops:
    try:
        from lorgnette.ops.cuda.backend import Cuda
        from lorgnette.ops.cuda.dot import INTERPRETED
    except ImportError as error:
        if not (error.name or "").startswith("triton"):
            raise
        raise UnusableGpuError(
            "CUDA needs Triton, which comes with the extra lorgnette[cuda]. "
            'Run pip install ".[cuda]" in a clone, beside a CUDA build of torch.'
        ) from None

    if INTERPRETED:
        return Cuda(torch.device("cpu"), _torch_dtype(dtype, has_bfloat16=True))
    try:
        capability = check_gpus(range(first_gpu, first_gpu + ranks))
        torch_dtype = _torch_dtype(dtype, has_bfloat16=capability >= AMPERE)
        ops = Cuda(torch.device("cuda", first_gpu + rank), torch_dtype, capability)
        _run_one_kernel(ops)
    except InputError:
        raise
    except Exception as error:
        raise UnusableGpuError(
            f"A first kernel failed on the GPU ({first_line(error)}). Check the GPU with "
            "nvidia-smi, and install a C compiler and Python's headers, which Triton needs."
        ) from error
    return ops


def _run_one_kernel(ops: Ops) -> None:
    """Finds out, before any weights are read, whether Triton can compile and launch here."""
    ones = torch.ones(1, 16)
    norm = ops.norm_weights(ones[0], None, 1e-6, centred=False)
    ops.norm(ones.to(ops.device), [norm]).cpu()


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
