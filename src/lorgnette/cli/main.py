"""Chooses the subcommand, and turns its failures into one line and an exit status."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from lorgnette import __version__
from lorgnette.cli import convert, evaluate, extract, flags, inspect, run_batch, serve, train
from lorgnette.core.errors import CheckpointError, EngineError, InputError
from lorgnette.system.notices import printable

_CANNOT_RUN = 2
_INTERRUPTED = 130  # A shell gives 128 plus the signal's number, here SIGINT,
_STDOUT_CLOSED = 141  # and here SIGPIPE.


def launch() -> int:
    """The entry point of the program. Unlike `main`, it changes the whole process."""
    # Importing torch makes a million objects, and searching them for garbage takes a fifth of the
    # import's time.
    gc.set_threshold(200_000, 5, 5)
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] in (["serve"], ["run-batch"]):
            words = flags.normalize(words)
        namespace = _parser().parse_args(words)
        return int(namespace.run(namespace))
    except KeyboardInterrupt:
        _complain("interrupted.")
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, which would fail with a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _STDOUT_CLOSED
    except MemoryError:
        _complain("out of memory. Close other programs, or choose a smaller model.")
        return _CANNOT_RUN
    except (InputError, CheckpointError, EngineError, OSError) as error:
        _complain(" ".join(str(error).split()))
        return _CANNOT_RUN


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # The message repeats the words at fault, which a shell's * may have taken from file names.
        super().error(printable(message))


class _CommandParser(_ArgumentParser):
    """Refuses the words that it has no use for itself, since only it knows the command's flags."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self.exit(
                _CANNOT_RUN, f"lorgnette: {printable(flags.describe_unknown(self, unknown))}\n"
            )
        return namespace, []


def _parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(prog="lorgnette", description="Run vision-language and OCR models.")
    parser.add_argument("--version", action="version", version=f"lorgnette {__version__}")
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=_CommandParser
    )
    for command in convert, extract, train, evaluate, serve, run_batch, inspect:
        command.register(commands)
    return parser


def _complain(message: str) -> None:
    print(f"lorgnette: {printable(message)}", file=sys.stderr)
