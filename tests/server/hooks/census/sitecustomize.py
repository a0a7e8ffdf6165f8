"""On SIGUSR1, a process writes how many of Python's memory blocks it holds to TMPDIR/blocks-PID.

Nearly every object takes at least one block.
"""

import gc
import os
import signal
import sys
from pathlib import Path


def write_block_count(*_):
    gc.collect()
    path = Path(os.environ["TMPDIR"], f"blocks-{os.getpid()}")
    path.write_text(str(sys.getallocatedblocks()))


signal.signal(signal.SIGUSR1, write_block_count)
