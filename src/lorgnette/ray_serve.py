"""`lorgnette.ray_serve:build`, for the import_path of a Ray Serve config."""

from typing import TYPE_CHECKING, Any

from lorgnette.cli import serve
from lorgnette.cluster import require_ray
from lorgnette.core.errors import InputError

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build"]

# Ray Serve's config has its own settings for these.
_SET_BY_RAY = {"host", "port", "uds", "ssl_certfile", "ssl_keyfile", "root_path", "ray", "replicas"}


def build(args: dict[str, Any]) -> "Application":
    """`args` are the flags of `lorgnette serve`, as in a --config file."""
    given = serve.config_reader().read_mapping(args, "args")
    misplaced = sorted(_SET_BY_RAY & given.keys())
    if misplaced:
        raise InputError(
            f"args cannot set {', '.join(misplaced)}. "
            "Use the config's http_options and num_replicas."
        )
    engine_args, settings, _ = serve.sort_options(given)
    serve.refuse_tls_beyond_ray(settings)
    require_ray("ray.serve", engine_args)
    from lorgnette.cluster.serve import application

    return application(engine_args, settings)
