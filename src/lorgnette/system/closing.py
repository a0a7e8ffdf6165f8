"""Ends a job that runs inside a generator."""

import atexit
from collections.abc import Generator, Iterator
from typing import TypeVar

T = TypeVar("T")


def closed_before_exit(results: Generator[T, None, None]) -> Iterator[T]:
    """Ends a job that its caller stopped reading, before the interpreter shuts down.

    Left to the garbage collector, it could be closed after the modules that it needs are gone. For
    that reason, the last lines here use only local names.
    """
    close = results.close
    unregister = atexit.unregister
    try:
        for index, result in enumerate(results):
            if index == 0:
                # Hooks run in reverse order, so this one runs before any that Ray has added by now.
                atexit.register(close)
            yield result
    finally:
        unregister(close)
        close()
