"""What vLLM scripts ask about the machine."""

import torch

__all__ = ["current_platform"]


class _Platform:
    """It describes what torch sees. The `device` option decides where a model runs."""

    def is_cuda(self) -> bool:
        return torch.cuda.is_available() and torch.version.hip is None

    def is_rocm(self) -> bool:
        return torch.cuda.is_available() and torch.version.hip is not None

    def is_cpu(self) -> bool:
        return not torch.cuda.is_available()


current_platform = _Platform()
