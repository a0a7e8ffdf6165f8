"""Where a run trains, and in which number format."""

import logging

import torch

from lorgnette.core.engine_checks import check_device
from lorgnette.core.errors import InputError, first_line
from lorgnette.ops.choice import log_unseen_gpu, names_gpu
from lorgnette.ops.cuda.card import AMPERE

log = logging.getLogger(__name__)


def choose_device(option: str) -> torch.device:
    name = check_device("device", option)
    if not names_gpu(name):
        if name == "auto":
            log_unseen_gpu()
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"torch sees no GPU {name}. Check nvidia-smi, or pass --device cpu.")
    try:
        ones = torch.ones(2, 2, device=device)
        (ones @ ones).cpu()
    except RuntimeError as error:
        cause = f"torch cannot compute on the GPU ({first_line(error)})"
        if name != "auto":
            raise InputError(f"{cause}. Check nvidia-smi, or pass --device cpu.") from None
        log.warning("Using the CPU, since %s.", cause)
        return torch.device("cpu")
    return device


def base_dtype(device: torch.device) -> torch.dtype:
    """That of the base model. PEFT keeps the adapter in float32."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= AMPERE:
        return torch.bfloat16
    return torch.float32
