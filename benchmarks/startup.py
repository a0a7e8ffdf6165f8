"""Run as a program, this is `lorgnette` itself, stopped where its first encoding would begin."""

import os
import subprocess
import sys
from importlib.machinery import ModuleSpec, PathFinder
from time import perf_counter
from typing import Any

_REACHED = b"encoding\n"


def measure(file: str, model: str, trials: int) -> dict[str, float]:
    commands = {
        "convert": (
            ["-m", "benchmarks.startup", "convert", file, "--model", model, "--device", "cpu"],
            _REACHED,
        ),
        "torch": (["-c", "import torch"], b""),
    }
    best: dict[str, float] = {}
    for name, (words, expected) in [*commands.items()] * trials:
        start = perf_counter()
        with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE) as child:
            line = child.stdout.readline()
            seconds = perf_counter() - start
        if child.returncode or line != expected:
            raise SystemExit(f"Timing the start of {name} failed; see above.")
        best[name] = min(seconds, best.get(name, seconds))
    return best


class _StopAtEncoder:
    """Patches the encoder when the command imports it, since importing it first would change what overlaps."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "lorgnette.engine.encoder":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def patched(module: Any) -> None:
            execute(module)
            module.ImageEncoder.advance = _stop

        spec.loader.exec_module = patched
        return spec


def _stop(*_: object) -> None:
    os.write(1, _REACHED)
    os._exit(0)


if __name__ == "__main__":
    sys.meta_path.insert(0, _StopAtEncoder())
    from lorgnette.cli.main import main

    raise SystemExit(main())
