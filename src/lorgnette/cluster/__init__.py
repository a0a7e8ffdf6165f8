"""Replicas on a Ray cluster. Ray is an extra, so neither this module nor `placement` imports it."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.options import EngineArgs


@dataclass(frozen=True)
class Cluster:
    address: str | None = None  # None starts a local Ray
    replicas: int | None = None  # None fills the cluster

    @classmethod
    def of(cls, ray: object, replicas: object, args: EngineArgs) -> "Cluster | None":
        """From the options `ray` and `replicas`."""
        if ray is False:
            if replicas is not None:
                raise InputError(
                    "replicas are run by Ray. Add --ray (ray=True in Python), or leave replicas out."
                )
            return None
        if ray is not True and not is_address(ray):
            raise InputError(
                f'ray must be True, "auto" or the head node\'s "HOST:PORT", got {checks.show(ray)}.'
            )
        if ":" in args.device:
            raise InputError(
                f"Ray chooses each replica's GPUs, so device={args.device} cannot be honoured. Use cuda."
            )
        count = None if replicas is None else checks.integer("replicas", replicas, 1)
        if not all(
            map(find_spec, ("ray", "pyarrow", "aiohttp"))
        ):  # the others come with Ray's own extras
            raise InputError(
                'Ray is missing. Install the extra lorgnette[ray]: in a clone, pip install ".[ray]".'
            )
        return cls(None if ray is True else str(ray), count)

    def spread(self, *job: Any) -> Any:
        """For `Conversion`."""
        from lorgnette.cluster.convert import spread

        return spread(self, *job)


def is_address(word: object) -> bool:
    """Not ray://, over which Ray Data does not work."""
    return isinstance(word, str) and bool(
        re.fullmatch(r"auto|([\w.-]+|\[[\w:.%]+\]):\d{1,5}", word)
    )
