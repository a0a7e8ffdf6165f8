"""The flags of the benchmarks that compare engines on pages."""

import argparse
import shlex
from pathlib import Path

from lorgnette.documents import DEFAULT_MODEL
from lorgnette.system.cores import usable_cores


def parse_with_shared(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Its `llama` is the command that starts llama-server, or empty."""
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--threads", type=int, default=usable_cores())
    add("--max-tokens", type=int, help="stop each answer early and retry none, for short trials")
    add("--llama-server", type=Path, metavar="PATH", help="without it, llama.cpp is not timed")
    add("--gguf", type=Path, help="the model for llama-server")
    add("--mmproj", type=Path, help="its vision tower")
    add(
        "--llama-flags", default="", help="more flags for llama-server, like --llama-flags='-fa on'"
    )
    args = parser.parse_args()
    if args.threads < 1 or (args.max_tokens is not None and args.max_tokens < 2):
        parser.error("--threads must be at least 1, and --max-tokens at least 2")
    args.llama = []
    if any(files := [args.llama_server, args.gguf, args.mmproj]):
        if not all(path and path.is_file() for path in files):
            parser.error("llama needs --llama-server, --gguf and --mmproj, each an existing file")
        server, model, tower = (str(path.absolute()) for path in files)
        args.llama = [server, "-m", model, "--mmproj", tower, *shlex.split(args.llama_flags)]
    return args
