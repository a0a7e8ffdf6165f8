"""Runs the job on stdin, and writes its result to the file named on the command line."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.engines import run_here
from benchmarks.job import Job

if __name__ == "__main__":
    job = Job(**json.load(sys.stdin))
    run = run_here(job)
    Path(sys.argv[1]).write_text(json.dumps(asdict(run)))
