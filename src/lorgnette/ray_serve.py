"""`lorgnette.ray_serve:build`, for the import_path of a Ray Serve config."""

import argparse
from typing import TYPE_CHECKING, Any

from lorgnette.cli import flags, serve
from lorgnette.cluster import Cluster
from lorgnette.core.errors import InputError

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build"]

_CONFIGS_OWN = {
    "host",
    "port",
    "uds",
    "ssl_certfile",
    "ssl_keyfile",
    "root_path",
    "ray",
    "replicas",
}


def build(args: dict[str, Any]) -> "Application":
    """`args` are the flags of `lorgnette serve`, as in a --config file."""
    parser = argparse.ArgumentParser(prog="lorgnette")
    serve.register(parser.add_subparsers())
    try:
        given, unknown = parser.parse_known_args(["serve", *flags.from_config(args)])
    except SystemExit:
        raise InputError(
            "A value in args is not valid; stderr names it. See `lorgnette serve --help`."
        ) from None
    if unknown:
        raise InputError(
            f"{unknown[0].partition('=')[0]} is not a flag of `lorgnette serve`. Remove it from args."
        )
    if names := sorted(_CONFIGS_OWN & vars(given).keys()):
        raise InputError(
            f"args cannot set {', '.join(names)}. Use the config's http_options and num_replicas."
        )
    engine, settings = serve.read_options(given)
    Cluster.of(True, None, engine)  # for its refusals
    from lorgnette.cluster.serve import application

    return application(engine, settings)
