"""The engines that are timed. Each is a module with a function `run(job) -> Run`."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from benchmarks.job import Job, Run


def run_here(job: Job) -> Run:
    """Imports only the job's own engine, so that the others add nothing to its memory."""
    module_name = job.engine.partition("-")[0]
    return import_module(f"benchmarks.engines.{module_name}").run(job)


def run_in_new_process(job: Job, result_file: Path) -> Run:
    """A new process has cold caches, and a peak memory that is the engine's own."""
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks.engines", str(result_file)],
        input=json.dumps(asdict(job)),
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": str(job.threads)},
        stdout=sys.stderr,
    )
    if process.returncode != 0:
        raise SystemExit(f"{job.engine} failed; see above.")
    return Run.from_json(json.loads(result_file.read_text()))
