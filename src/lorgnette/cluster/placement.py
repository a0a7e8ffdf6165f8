"""How many replicas a cluster takes, what each reserves, and the options that it runs with."""

import math
import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lorgnette.core.engine_args import DEFAULT_GPU_MEMORY_UTILIZATION, EngineArgs
from lorgnette.core.errors import InputError

Resources = Mapping[str, float]  # by Ray's names, such as "CPU" and "GPU"

# Decoding is bound by memory, so further cores do more good as another replica.
_CORES_PER_PROCESS = 8
_GPU_FRACTIONS = 10_000  # Ray counts a GPU in this many parts.
_NAMED_NODES = 8


@dataclass(frozen=True)
class ReplicaPlan:
    replicas: int
    cores: int  # for each replica
    gpus: float  # likewise

    def __str__(self) -> str:
        text = f"{_counted(self.replicas, 'replica')} of {_counted(self.cores, 'core')}"
        if self.gpus:
            text += f" and {_counted(self.gpus, 'GPU')}"
        return text


class _NodeResources(NamedTuple):
    cores: int
    gpus: int


def count_processes(args: EngineArgs) -> int:
    """Those of one replica. They share a node, and each needs a core and perhaps a GPU."""
    return args.tensor_parallel_size * args.pipeline_parallel_size


def plan_replicas(
    resources: Sequence[Resources],
    args: EngineArgs,
    replicas: int | None,
    most_replicas: float = math.inf,
) -> ReplicaPlan:
    """Without `replicas` it fills the nodes. `most_replicas` is how many there is work for."""
    processes = count_processes(args)
    nodes = [_NodeResources(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in resources]
    usable = [node for node in nodes if node.cores >= processes]
    has_gpus = any(node.gpus for node in nodes)
    on_gpus = args.device == "cuda" or (args.device == "auto" and has_gpus)
    if on_gpus:
        filling = _room_on_gpus(usable, processes, cores=processes, replicas_per_gpu=1)
    else:
        filling = sum(max(1, node.cores // (_CORES_PER_PROCESS * processes)) for node in usable)
    count = int(min(replicas or max(1, filling), most_replicas))

    if on_gpus:
        plan = _plan_on_gpus(usable, processes, count)
    else:
        plan = _plan_on_cpus(usable, processes, count)
    if plan is not None:
        return plan
    needed = ReplicaPlan(count, processes, processes if on_gpus else 0)
    sizes = ", ".join(f"{node.cores} and {node.gpus}" for node in nodes[:_NAMED_NODES])
    if len(nodes) > _NAMED_NODES:
        sizes += ", ..."
    remedy = "Add nodes, or lower --replicas, -tp or -pp"
    if on_gpus:
        remedy += ", or pass --device cpu"
    raise InputError(
        f"The cluster has no room for {needed}: its nodes' cores and GPUs are {sizes}. {remedy}."
    )


def _plan_on_cpus(nodes: list[_NodeResources], processes: int, count: int) -> ReplicaPlan | None:
    """Gives each replica as many cores as lets `count` of them fit."""
    most_cores = max((node.cores for node in nodes), default=0)
    for cores in range(most_cores, processes - 1, -1):
        if sum(node.cores // cores for node in nodes) >= count:
            return ReplicaPlan(count, cores, gpus=0)
    return None


def _plan_on_gpus(nodes: list[_NodeResources], processes: int, count: int) -> ReplicaPlan | None:
    """Shares GPUs as little as possible. Only replicas of one process can share one."""
    most_per_gpu = count if processes == 1 else 1
    for replicas_per_gpu in range(1, most_per_gpu + 1):
        for cores in range(_CORES_PER_PROCESS * processes, processes - 1, -1):
            if _room_on_gpus(nodes, processes, cores, replicas_per_gpu) >= count:
                share = (_GPU_FRACTIONS // replicas_per_gpu) / _GPU_FRACTIONS
                return ReplicaPlan(count, cores, processes * share)
    return None


def _room_on_gpus(
    nodes: list[_NodeResources], processes: int, cores: int, replicas_per_gpu: int
) -> int:
    """How many replicas fit, with `cores` for each."""
    room = 0
    for node in nodes:
        by_gpus = (node.gpus // processes) * replicas_per_gpu
        room += min(node.cores // cores, by_gpus)
    return room


def fit_to_reservation(args: EngineArgs, reserved: Resources) -> tuple[EngineArgs, int]:
    """Returns the options of a replica that holds `reserved`, and its number of threads."""
    args = copy(args)
    gpus = reserved.get("GPU", 0)
    if args.device == "auto":
        args.device = "cuda" if gpus else "cpu"
    if 0 < gpus < 1:
        whole = args.gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION
        args.gpu_memory_utilization = whole * gpus
    return args, max(1, int(reserved.get("CPU", 1)))


def with_absolute_paths(args: EngineArgs) -> EngineArgs:
    """Returns a copy for a process that has another working folder."""
    args = copy(args)
    for name in "model", "tokenizer", "chat_template", "allowed_local_media_path":
        if getattr(args, name):
            setattr(args, name, absolute_if_path(getattr(args, name)))
    if args.generation_config not in ("auto", "vllm"):
        args.generation_config = absolute_if_path(args.generation_config)
    if args.download_dir:
        args.download_dir = str(Path(args.download_dir).expanduser().absolute())
    loras = args.default_mm_loras
    args.default_mm_loras = {kind: absolute_if_path(path) for kind, path in loras.items()}
    return args


def absolute_if_path(name: str) -> str:
    """A hub id, or the text of a template, stays as it is."""
    return str(Path(name).absolute()) if os.path.exists(name) else name


def _counted(amount: float, noun: str) -> str:
    plural = "s" if amount > 1 else ""
    return f"{amount:g} {noun}{plural}"
