"""Runs the job on stdin, and writes its result to the file named on the command line."""

import json
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from benchmarks.job import Job

job = Job(**json.load(sys.stdin))
module = import_module(f"benchmarks.engines.{job.engine.partition('-')[0]}")
Path(sys.argv[1]).write_text(json.dumps(asdict(module.run(job))))
