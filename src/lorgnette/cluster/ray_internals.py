"""Two things that Ray knows but has no public way to tell. These only read; `local.py` patches."""

from typing import Any

from lorgnette.cluster.placement import Resources


def free_resources() -> list[Resources]:
    """What is free on each node. `ray.available_resources` gives only the sum over all nodes."""
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


def running_http_options() -> dict[str, Any] | None:
    """The HTTP options of the Ray Serve that runs on the cluster, or None if none runs.

    `serve.start` would merely log that it ignores options that differ from these.
    """
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return None if client is None else dict(vars(client.http_config))
