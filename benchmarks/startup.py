"""Times `lorgnette convert` from its launch to its first encoding.

Run as a program, this module is the `lorgnette` command, except that it exits at that point.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from time import perf_counter
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:  # The timed process must import no more than the command does.
    from benchmarks.results import StartupSeconds

_REACHED_ENCODING = b"encoding\n"


def measure(file: str, model: str, trials: int) -> "StartupSeconds":
    convert = ["-m", "benchmarks.startup", "convert", file, "--model", model, "--device", "cpu"]
    convert_seconds = []
    torch_seconds = []
    for _ in range(trials):
        convert_seconds.append(_time_first_line("convert", convert, _REACHED_ENCODING))
        torch_seconds.append(_time_first_line("torch", ["-c", "import torch"], b""))
    return {"convert": min(convert_seconds), "torch": min(torch_seconds)}


def _time_first_line(name: str, python_arguments: list[str], expected_line: bytes) -> float:
    """Times Python up to its first line of output, or up to its end if it prints nothing."""
    began = perf_counter()
    with subprocess.Popen([sys.executable, *python_arguments], stdout=subprocess.PIPE) as child:
        line = child.stdout.readline()
        seconds = perf_counter() - began
    if child.returncode != 0 or line != expected_line:
        raise SystemExit(f"Timing the start of {name} failed; see above.")
    return seconds


class _StopAtEncoder:
    """An import hook that replaces `ImageEncoder.advance` once the command imports it.

    Importing the encoder beforehand would load torch earlier than the command does, and before
    `launch` has tuned the garbage collector for that import.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "lorgnette.engine.encoder":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            module.ImageEncoder.advance = _report_and_exit

        spec.loader.exec_module = execute_and_patch
        return spec


def _report_and_exit(*_: object) -> NoReturn:
    os.write(1, _REACHED_ENCODING)
    os._exit(0)


if __name__ == "__main__":
    sys.meta_path.insert(0, _StopAtEncoder())
    from lorgnette.cli.main import launch

    raise SystemExit(launch())
