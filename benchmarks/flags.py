"""The flags that several benchmarks share."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from lorgnette.documents import DEFAULT_MODEL
from lorgnette.system.cores import usable_cores


def add_speculation_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-speculation",
        dest="speculation",
        action="store_false",
        help="decode one token a step, without drafts",
    )


def describe_speculation(enabled: bool) -> str:
    return "Speculation is on." if enabled else "Speculation is off."


def parse_with_engine_flags(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None
) -> argparse.Namespace:
    """Adds the flags of a comparison between engines, and parses the arguments.

    The result's `llama_command` starts llama-server. It is empty if none was named.
    """
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument(
        "--max-tokens", type=int, help="stop each answer early and retry none, for short trials"
    )
    parser.add_argument(
        "--llama-server", type=Path, metavar="PATH", help="without it, llama.cpp is not timed"
    )
    parser.add_argument("--gguf", type=Path, help="the model for llama-server")
    parser.add_argument("--mmproj", type=Path, help="its vision tower")
    parser.add_argument(
        "--llama-flags", default="", help="more flags for llama-server, like --llama-flags='-fa on'"
    )
    args = parser.parse_args(argv)
    if args.threads < 1:
        parser.error("--threads must be at least 1")
    if args.max_tokens is not None and args.max_tokens < 2:
        parser.error("--max-tokens must be at least 2")
    args.llama_command = _llama_command(parser, args)
    return args


def _llama_command(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[str]:
    files = [args.llama_server, args.gguf, args.mmproj]
    if not any(files) and not args.llama_flags:
        return []
    if not all(path is not None and path.is_file() for path in files):
        parser.error("llama needs --llama-server, --gguf and --mmproj, each an existing file")
    server, model, tower = (str(path.absolute()) for path in files)
    return [server, "-m", model, "--mmproj", tower, *shlex.split(args.llama_flags)]
