"""Keeps a Ray that lorgnette starts itself on loopback. Every patch to Ray is in this file.

Ray has no options for this, so the patches need its private names. They apply only to nodes whose
address is loopback, and only with the versions of Ray that they were tested with.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from lorgnette.core.errors import InputError

_TESTED_VERSIONS = ("2.61",)
_LOOPBACK = "127.0.0.1"


@contextmanager
def confined() -> Iterator[None]:
    """Nodes that start meanwhile listen only on loopback, ask for a token, and contact nobody.

    The token is random, and only this process and its children know it.
    """
    if not _is_tested_version():
        tested = " or ".join(_TESTED_VERSIONS)
        raise InputError(
            f"A local Ray is known to stay on loopback only with Ray {tested}, "
            f"and this is {ray.__version__}. Install that, or give a cluster's address."
        )
    from ray._private import ray_constants
    from ray._private.node import Node

    environment = {
        # Despite its name, this makes loopback the node's address on any system.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Ray Serve kills a proxy that misses three checks of 5 s while it starts. Its workers run
        # at a low priority, so on a busy machine the proxy needs longer just for its imports.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",
    }
    with (
        _ray_environment(environment),
        # Ray read the first of those variables into this constant when it was imported.
        _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even without the dashboard and usage statistics, the API server would start, and probe
        # the metadata services of three clouds.
        _replaced(Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


def confine_replica() -> None:
    """Keeps a Serve replica's gRPC port on loopback. Ray would bind it to every interface.

    Call it in a replica on a loopback node, before the replica opens that port.
    """
    if not _is_tested_version():
        return  # `confined` refuses this version, so the node is the user's own.
    from ray.serve._private import replica

    names = vars(replica)
    add_port = names["add_port_to_grpc_server"]

    def add_loopback_port(server: Any, address: str) -> Any:
        return add_port(server, address.replace("[::]", _LOOPBACK))

    names["add_port_to_grpc_server"] = add_loopback_port


def _is_tested_version() -> bool:
    return ray.__version__.rpartition(".")[0] in _TESTED_VERSIONS


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _ray_environment(variables: dict[str, str]) -> Iterator[None]:
    originals = {name: os.environ[name] for name in variables if name in os.environ}
    try:
        os.environ.update(variables)
        _reread_environment()
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(originals)
        _reread_environment()


def _reread_environment() -> None:
    """Ray's native code caches its configuration and its token."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
