"""Joining a Ray cluster, or starting one on loopback."""

import logging
import math
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import ray
from ray._private import ray_constants, state
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from lorgnette.cluster.placement import Plan, fitted, plan
from lorgnette.core.errors import InputError
from lorgnette.core.options import EngineArgs
from lorgnette.system.cores import usable_cores

log = logging.getLogger(__name__)


@dataclass
class _Connection:
    """Overlapping conversions share it: were it closed under one, Ray would start a cluster on its defaults."""

    users: int = 0
    ending: ExitStack = field(default_factory=ExitStack)
    lock: threading.RLock = field(default_factory=threading.RLock)


_connection = _Connection()


@contextmanager
def connected(address: str | None, *, relay_logs: bool = False) -> Iterator[None]:
    """A caller's own connection is used, and left open."""
    with _connection.lock, ExitStack() as stack:
        if ray.is_initialized():
            if address not in (None, "auto", joined := ray.get_runtime_context().gcs_address):
                raise InputError(
                    f"This process has joined the Ray at {joined}, not {address}. Pass ray=True."
                )
        else:
            if address is None:
                stack.enter_context(confined())
            stack.callback(ray.shutdown, wait_for_processes=True)
            _join(address, relay_logs)
            _connection.ending.push(stack.pop_all())
        _connection.users += 1
    try:
        yield
    finally:
        with _connection.lock:
            _connection.users -= 1
            if not _connection.users:
                _connection.ending.close()


def _join(address: str | None, relay_logs: bool) -> None:
    # With TPUs, Ray would ask a cloud's metadata service about them.
    local = (
        {}
        if address
        else {"num_cpus": usable_cores(), "resources": {"TPU": 0}, "include_dashboard": False}
    )
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if address and address != "auto":  # Ray would keep trying for many minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=relay_logs, **local)  # type: ignore[arg-type]
    except (OSError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        what = f"join the Ray cluster at {address}" if address else "start a local Ray"
        remedy = (
            "Check the address, Ray's version and its token"
            if address
            else "Its logs are in Ray's temp folder"
        )
        raise InputError(f"Cannot {what} ({error}). {remedy}.") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # which Ray replaces


@contextmanager
def confined() -> Iterator[None]:
    """Nodes started meanwhile listen on loopback, ask for a token that only their family has, and contact nobody."""
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes loopback the node's address
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }

    def reread() -> None:
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    def restore(before: dict[str, str]) -> None:
        for name in environment:
            os.environ.pop(name, None)
        os.environ.update(before)
        reread()

    with ExitStack() as stack:
        stack.callback(
            restore, {name: os.environ[name] for name in environment if name in os.environ}
        )
        os.environ.update(environment)
        reread()
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Even without the dashboard and usage statistics, this process starts and probes three clouds' metadata
        # services. Ray has no option against that.
        stack.enter_context(patch.object(Node, "start_api_server", lambda *_, **__: None))
        yield


def confine_replica() -> None:
    """In a Serve replica, before it opens its gRPC port, which Ray binds to every interface even on such a node."""
    from ray.serve._private import replica

    if (host := ray.util.get_node_ip_address()) == "127.0.0.1":
        bind = vars(replica)["add_port_to_grpc_server"]
        vars(replica)["add_port_to_grpc_server"] = lambda server, address: bind(
            server, address.replace("[::]", host)
        )


def reserve(args: EngineArgs, replicas: int | None, most: float = math.inf) -> Plan:
    """Plans for what is free, or else for what the cluster has once others have finished."""
    whole = plan([node["Resources"] for node in ray.nodes() if node["Alive"]], args, replicas, most)
    if args.gpu_memory_utilization and not whole.gpus:
        log.warning("gpu_memory_utilization has no effect on a CPU.")
    try:
        free = plan(list(state.available_resources_per_node().values()), args, replicas, most)
        if bool(free.gpus) == bool(whole.gpus):
            return free
    except InputError:
        pass
    log.warning("The cluster is busy, so some of %s may have to wait.", whole)
    return whole


def settle(args: EngineArgs) -> EngineArgs:
    """In a replica: keeps it, and the processes that it starts, within what it has reserved."""
    import torch

    args, threads = fitted(args, ray.get_runtime_context().get_assigned_resources())
    os.environ["OMP_NUM_THREADS"] = str(threads)  # Ray sets it only if the node has not
    torch.set_num_threads(threads)
    return args
