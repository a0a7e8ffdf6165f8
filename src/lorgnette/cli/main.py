"""Chooses the subcommand, and turns its failures into one line and an exit status."""

import argparse
import os
import sys
from collections.abc import Sequence

from lorgnette import __version__
from lorgnette.cli import convert, inspect
from lorgnette.core.errors import CheckpointError, InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lorgnette", description="Run vision-language and OCR models.")
    parser.add_argument("--version", action="version", version=f"lorgnette {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in convert, inspect:
        command.register(commands)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except KeyboardInterrupt:
        print("lorgnette: interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails again
        return 141
    except MemoryError:
        print("lorgnette: out of memory. Close other programs, or choose a smaller model.", file=sys.stderr)
        return 2
    except (InputError, CheckpointError, OSError) as error:
        print("lorgnette:", *str(error).split(), file=sys.stderr)
        return 2
