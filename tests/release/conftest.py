import gc
import json
import runpy
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

RELEASE = Path(__file__).parent / "a3dc4e6"


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture(scope="session")
def model():
    return str(RELEASE / "model")


@pytest.fixture(scope="session")
def adapter():
    return str(RELEASE / "adapter")


@pytest.fixture(scope="session")
def scan():
    return RELEASE / "job" / "in" / "scan.png"


@pytest.fixture(scope="session")
def released():
    """Reads one of the release's JSON files."""
    return lambda name: json.loads((RELEASE / name).read_text())


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Makes a copy of the stored job the working folder."""
    monkeypatch.chdir(shutil.copytree(RELEASE / "job", tmp_path / "job"))


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs `python -m lorgnette` in this process, which saves importing torch each time."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["lorgnette", *map(str, words)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("lorgnette", run_name="__main__")
        return Result(ended.value.code, *capfd.readouterr())

    thresholds = gc.get_threshold()
    yield run
    gc.set_threshold(*thresholds)
