"""Joins a Ray cluster or starts a local one, and plans replicas for what it has."""

import logging
import math
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import ray

from lorgnette.cluster.placement import ReplicaPlan, fit_to_reservation, plan_replicas
from lorgnette.cluster.ray_internals import free_resources
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.system.cores import usable_cores

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10


@dataclass
class _SharedConnection:
    """Conversions that overlap share one connection, and the last to end closes it.

    If it were closed while one still ran, Ray would start a new cluster with its own defaults.
    """

    users: int = 0
    cleanup: ExitStack = field(default_factory=ExitStack)
    lock: threading.RLock = field(default_factory=threading.RLock)


_connection = _SharedConnection()


@contextmanager
def connected(address: str | None, *, relay_logs: bool = False) -> Iterator[None]:
    """None starts a local Ray. If the program has connected to Ray itself, that stays open."""
    with _connection.lock:
        if ray.is_initialized():
            _check_is_connected_to(address)
        else:
            _connection.cleanup.push(_connect(address, relay_logs))
        _connection.users += 1
    try:
        yield
    finally:
        with _connection.lock:
            _connection.users -= 1
            if _connection.users == 0:
                _connection.cleanup.close()


def _check_is_connected_to(address: str | None) -> None:
    current = ray.get_runtime_context().gcs_address
    if address not in (None, "auto", current):
        raise InputError(
            f"This process has joined the Ray at {current}, not {address}. Pass ray=True."
        )


def _connect(address: str | None, relay_logs: bool) -> ExitStack:
    """Returns the stack that disconnects again."""
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": relay_logs}
    with ExitStack() as stack:
        if address is None:
            from lorgnette.cluster.local import confined

            stack.enter_context(confined())
            options["num_cpus"] = usable_cores()
            options["include_dashboard"] = False
            # If it found TPUs, Ray would ask a cloud's metadata service about them.
            options["resources"] = {"TPU": 0}
        stack.callback(ray.shutdown, wait_for_processes=True)
        try:
            with _keeping_sigterm_handler():
                _check_is_listening(address)
                ray.init(address or "local", **options)
        except (OSError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
            if address is None:
                raise InputError(
                    f"Cannot start a local Ray ({error}). Its logs are in Ray's temp folder."
                ) from None
            raise InputError(
                f"Cannot join the Ray cluster at {address} ({error}). "
                "Check the address, Ray's version and its token."
            ) from None
        return stack.pop_all()


def _check_is_listening(address: str | None) -> None:
    """Ray itself would keep trying a dead address for many minutes."""
    if address not in (None, "auto"):
        host, _, port = str(address).rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` replaces the program's handler with its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def plan_on_cluster(
    args: EngineArgs, replicas: int | None, most_replicas: float = math.inf
) -> ReplicaPlan:
    """Plans for what is free now, or else for what will be free once other work has ended."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    for_whole = plan_replicas(nodes, args, replicas, most_replicas)
    if args.gpu_memory_utilization and not for_whole.gpus:
        # The replicas say so too, but their logs are not shown.
        log.warning("gpu_memory_utilization has no effect on a CPU.")
    with suppress(InputError):
        for_free = plan_replicas(free_resources(), args, replicas, most_replicas)
        # It is better to wait for busy GPUs than to run on the CPUs beside them.
        if bool(for_free.gpus) == bool(for_whole.gpus):
            return for_free
    log.warning("The cluster is busy, so some of %s may have to wait.", for_whole)
    return for_whole


def apply_reservation(args: EngineArgs) -> EngineArgs:
    """Keeps this replica, and the processes that it starts, within what Ray has given it."""
    import torch

    reserved = ray.get_runtime_context().get_assigned_resources()
    args, threads = fit_to_reservation(args, reserved)
    os.environ["OMP_NUM_THREADS"] = str(threads)  # Ray sets it only if the node has not.
    torch.set_num_threads(threads)
    return args
