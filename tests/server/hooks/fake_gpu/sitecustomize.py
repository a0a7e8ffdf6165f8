"""Gives the engine's process a fake GPU, which has a lasting fault once a file exists.

FAULT_FILE names that file. While FAULT_IN_REQUEST is set, an idle engine does not see it, so that a
request is the first to meet the fault.
"""

import os
import sys
from pathlib import Path

if "lorgnette.process.engine_loop" in sys.orig_argv:
    sys.path.append(str(Path(__file__).parents[3]))
    from fake_cuda import FakeCuda
    from lorgnette.engine.engine import Engine

    installed = FakeCuda().installed()  # The fake lasts for as long as this is kept.
    cuda = installed.__enter__()
    fault_file = Path(os.environ["FAULT_FILE"])
    add = Engine.add

    def add_and_watch(engine, request):
        cuda.has_fault = fault_file.exists
        add(engine, request)

    if os.environ.get("FAULT_IN_REQUEST"):
        Engine.add = add_and_watch
    else:
        cuda.has_fault = fault_file.exists
