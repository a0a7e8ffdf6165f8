"""How many replicas a cluster takes, what each reserves, and the options that it runs with."""

import math
import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path

from lorgnette.core.errors import InputError
from lorgnette.core.options import DEFAULT_GPU_MEMORY_UTILIZATION, EngineArgs

Resources = Mapping[str, float]  # by Ray's names
_CORES = 8  # for a replica: decoding is bound by memory, so more cores do better as another replica


@dataclass(frozen=True)
class Plan:
    replicas: int
    cores: int  # of each
    gpus: float

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU{'s' * (self.gpus > 1)}" if self.gpus else ""
        return f"{self.replicas} replica{'s' * (self.replicas > 1)} of {self.cores} core{'s' * (self.cores > 1)}{gpus}"


def plan(
    nodes: Sequence[Resources], args: EngineArgs, replicas: int | None, most: float = math.inf
) -> Plan:
    """A replica's processes share a node. `most` is how many replicas there is work for."""
    ranks = processes(args)
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    on_gpus = args.device == "cuda" or (args.device == "auto" and any(gpus for _, gpus in sizes))
    groups = [
        (cores, gpus // ranks if on_gpus else cores) for cores, gpus in sizes if cores >= ranks
    ]

    def room(cores: int, sharing: int) -> int:
        return sum(min(own // cores, places * sharing) for own, places in groups)

    filling = (
        room(ranks, 1) if on_gpus else sum(max(1, cores // (_CORES * ranks)) for cores, _ in groups)
    )
    count = int(min(replicas or max(1, filling), most))
    for sharing in range(1, count + 1 if on_gpus and ranks == 1 else 2):  # replicas on one GPU
        if room(ranks, sharing) >= count:
            limit = _CORES * ranks if on_gpus else max(cores for cores, _ in groups)
            cores = next(cores for cores in range(limit, 0, -1) if room(cores, sharing) >= count)
            return Plan(
                count, cores, ranks * (10_000 // sharing) / 10_000 if on_gpus else 0
            )  # Ray counts in 1/10,000
    need = Plan(count, ranks, ranks if on_gpus else 0)
    have = ", ".join(f"{cores} and {gpus}" for cores, gpus in sizes[:8]) + (
        ", ..." if sizes[8:] else ""
    )
    remedy = "Add nodes, or lower --replicas, -tp or -pp" + (
        ", or pass --device cpu" if on_gpus else ""
    )
    raise InputError(
        f"The cluster has no room for {need}: its nodes' cores and GPUs are {have}. {remedy}."
    )


def processes(args: EngineArgs) -> int:
    return args.tensor_parallel_size * args.pipeline_parallel_size


def fitted(args: EngineArgs, reserved: Resources) -> tuple[EngineArgs, int]:
    """The options of a replica that holds `reserved`, and the threads for its engine to share out."""
    args, gpus = copy(args), reserved.get("GPU", 0)
    if args.device == "auto":
        args.device = "cuda" if gpus else "cpu"
    if 0 < gpus < 1:
        args.gpu_memory_utilization = (
            args.gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION
        ) * gpus
    return args, max(1, int(reserved.get("CPU", 1)))


def portable(args: EngineArgs) -> EngineArgs:
    """For a process with another working folder."""
    args = copy(args)
    for name in (
        "model",
        "tokenizer",
        "chat_template",
        "allowed_local_media_path",
        "generation_config",
    ):
        if (value := getattr(args, name)) and (
            name != "generation_config" or value not in ("auto", "vllm")
        ):
            setattr(args, name, anchored(value))
    args.download_dir = args.download_dir and str(Path(args.download_dir).expanduser().absolute())
    args.default_mm_loras = {kind: anchored(path) for kind, path in args.default_mm_loras.items()}
    return args


def anchored(name: str) -> str:
    """A path made absolute. A hub id or a template stays as it is."""
    return str(Path(name).absolute()) if os.path.exists(name) else name  # noqa: PTH110 (it never raises)
