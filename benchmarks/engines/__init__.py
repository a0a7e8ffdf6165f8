"""The engines that are timed. Each is a module with a function `run(job) -> Run`."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from benchmarks.job import LEVEL_VARIABLE, Job, Run

_ROOT = Path(__file__).parents[2]


def run_here(job: Job) -> Run:
    """Imports only the job's own engine, so that the others add nothing to its memory."""
    module_name = job.engine.partition("-")[0]
    return import_module(f"benchmarks.engines.{module_name}").run(job)


def environment(job: Job) -> dict[str, str]:
    variables = os.environ | {"OMP_NUM_THREADS": str(job.threads)}
    if job.level is not None:
        variables[LEVEL_VARIABLE] = job.level
    if job.python != sys.executable:
        # Another interpreter must find `benchmarks`, but neither this tree's lorgnette nor the
        # libraries that our own PYTHONPATH may name.
        variables["PYTHONPATH"] = str(_ROOT)
    return variables


def run_in_new_process(job: Job, result_file: Path) -> Run:
    """A new process has cold caches, and a peak memory that is the engine's own."""
    process = subprocess.run(
        [job.python, "-m", "benchmarks.engines", str(result_file)],
        input=json.dumps(asdict(job)),
        text=True,
        env=environment(job),
        stdout=sys.stderr,
    )
    if process.returncode != 0:
        raise SystemExit(f"{job.engine} failed; see above.")
    return Run.from_json(json.loads(result_file.read_text()))
