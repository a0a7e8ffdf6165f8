"""Replicas on a Ray cluster. Ray is an extra, so neither this module nor `placement` imports it."""

import re
from dataclasses import dataclass
from importlib import import_module

from lorgnette.core import checks
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.option import Integer, TextOrTrue, check_options, option

# "auto" or HOST:PORT. Ray Data does not work over a ray:// address.
_ADDRESS = re.compile(r"auto|([\w.-]+|\[[\w:.%]+\]):\d{1,5}")


def _check_ray(name: str, value: object) -> bool | str:
    if isinstance(value, bool) or (isinstance(value, str) and _ADDRESS.fullmatch(value)):
        return value
    raise InputError(
        f'ray must be True, "auto" or the head node\'s "HOST:PORT", got {checks.show(value)}. '
        "For a local Ray on the command line, put --ray last."
    )


@dataclass(frozen=True)
class RayOptions:
    ray: bool | str = option(
        False,
        TextOrTrue("ADDRESS"),
        "Run replicas on Ray: auto, or the head's HOST:PORT. Alone, it starts a local Ray.",
        check=_check_ray,
    )
    replicas: int | None = option(
        None, Integer(1), "Copies of the model, with --ray. Default: fill the cluster."
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.replicas is not None and not self.ray:
            raise InputError(
                "replicas are run by Ray. Add --ray (ray=True in Python), or leave replicas out."
            )

    @property
    def address(self) -> str | None:
        """The cluster to connect to. None starts a local Ray."""
        return self.ray if isinstance(self.ray, str) else None


def require_ray(library: str, args: EngineArgs) -> None:
    """Refuses to go on if `library`, a part of Ray, is missing or cannot run such an engine."""
    if ":" in args.device:
        raise InputError(
            f"Ray chooses each replica's GPUs, so device={args.device} cannot be honoured. "
            "Use cuda."
        )
    try:
        import_module("ray")
        import_module(library)
    except ImportError:
        raise InputError(
            'Ray is missing. Install the extra lorgnette[ray]: in a clone, pip install ".[ray]".'
        ) from None
