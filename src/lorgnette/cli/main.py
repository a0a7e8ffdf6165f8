"""Chooses the subcommand, and turns its failures into one line and an exit status."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence

from lorgnette import __version__
from lorgnette.cli import convert, flags, inspect, serve
from lorgnette.core.errors import CheckpointError, EngineError, InputError


def launch() -> int:
    """As a program. Importing torch makes a million objects, and searching them for garbage is a fifth of its time."""
    gc.set_threshold(200_000, 5, 5)
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lorgnette", description="Run vision-language and OCR models."
    )
    parser.add_argument("--version", action="version", version=f"lorgnette {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in convert, serve, inspect:
        command.register(commands)
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["run-batch"]:
            raise InputError(
                "run-batch is not supported. Send the requests to `lorgnette serve`, or use LLM.chat."
            )
        args = parser.parse_args(flags.normalize(words) if words[:1] == ["serve"] else words)
        return int(args.run(args))
    except KeyboardInterrupt:
        print("lorgnette: interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # or Python's last flush fails again
        return 141
    except MemoryError:
        print(
            "lorgnette: out of memory. Close other programs, or choose a smaller model.",
            file=sys.stderr,
        )
        return 2
    except (InputError, CheckpointError, EngineError, OSError) as error:
        print("lorgnette:", *str(error).split(), file=sys.stderr)
        return 2
