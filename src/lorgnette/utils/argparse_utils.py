"""The argument parser of vLLM's scripts."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

from lorgnette.cli.flags import describe_unknown, normalize
from lorgnette.core.errors import InputError

__all__ = ["FlexibleArgumentParser"]


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Reads `--a_b` as `--a-b`, and `--a.b 1` as `--a '{"b": 1}'`."""

    def __init__(self, *args: Any, add_json_tip: bool = True, **kwargs: Any) -> None:
        """`add_json_tip` only adds a paragraph to vLLM's --help."""
        super().__init__(*args, **kwargs)

    def parse_known_args(  # type: ignore[override]
        self, args: Iterable[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        try:
            words = normalize(list(sys.argv[1:] if args is None else args))
        except InputError as error:
            self.error(str(error))
        return super().parse_known_args(words, namespace)

    def parse_args(  # type: ignore[override]
        self, args: Iterable[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(args, namespace)
        if unknown:
            self.error(describe_unknown(self, unknown))
        return parsed
