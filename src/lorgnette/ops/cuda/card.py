"""Whether this torch can use the machine's GPUs."""

import re

import torch

from lorgnette.core.errors import UnusableGpuError

Capability = tuple[int, int]  # a compute capability, as its major and minor version

# The first compute capability with bfloat16. Triton uses no tensor cores before it either.
AMPERE: Capability = (8, 0)

# An entry of torch's architecture list, such as sm_86, sm_90a or compute_120.
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)[af]?")


def check_gpus(gpus: range) -> Capability:
    """Returns the lowest compute capability of these GPUs, or raises UnusableGpuError."""
    _check_visible(gpus)
    capabilities = [torch.cuda.get_device_capability(index) for index in gpus]
    architectures = torch.cuda.get_arch_list()
    for index, capability in zip(gpus, capabilities, strict=True):
        if not has_code_for(capability, architectures):
            major, minor = capability
            raise UnusableGpuError(
                f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)}"
                f", which is sm_{major}{minor}, but only for {', '.join(architectures)}. "
                "Install a build of torch that has."
            )
    return min(capabilities)


def has_code_for(capability: Capability, architectures: list[str]) -> bool:
    """Returns whether a build of torch for these architectures runs on such a GPU.

    Machine code (sm_) also runs on later GPUs of the same major version. PTX (compute_) is compiled
    by the driver, for any later GPU.
    """
    matches = [match for name in architectures if (match := _ARCHITECTURE.fullmatch(name))]
    if not matches:
        return True  # The list says nothing that we can read, so the first kernel must decide.
    for match in matches:
        built_for = (int(match[2]), int(match[3]))
        is_portable = match[1] == "compute" or built_for[0] == capability[0]
        if is_portable and built_for <= capability:
            return True
    return False


def _check_visible(gpus: range) -> None:
    if not torch.cuda.is_available():
        remedy = "Install a CUDA build of it"
        if torch.version.cuda:
            remedy = "Check the driver and CUDA_VISIBLE_DEVICES"
        raise UnusableGpuError(f"torch sees no GPU. {remedy}.")
    visible = torch.cuda.device_count()
    if gpus.stop > visible:
        raise UnusableGpuError(
            f"This needs the GPUs up to cuda:{gpus.stop - 1}, but torch sees {visible}. "
            "Check CUDA_VISIBLE_DEVICES, "
            "or lower device, tensor_parallel_size or pipeline_parallel_size."
        )
