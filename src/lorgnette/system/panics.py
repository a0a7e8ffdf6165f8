"""Keeps a panic in a Rust library, such as tokenizers or llguidance, from ending the engine."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def panics_as_errors() -> Iterator[None]:
    """Raises RuntimeError for a panic, which `except Exception` would not catch.

    PyO3 derives its PanicException straight from BaseException, and offers no way to import it.
    """
    try:
        yield
    except (Exception, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as panic:
        raise RuntimeError(f"A native library panicked: {panic}") from panic
