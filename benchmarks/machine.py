"""Facts about this machine and this process."""

import platform
import re
import resource
import subprocess
import sys
from pathlib import Path


def cpu_name() -> str:
    if sys.platform == "darwin":
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    if match is None:
        return platform.machine()
    return match[1]


def peak_bytes(who: int = resource.RUSAGE_SELF) -> int:
    """Returns the highest resident size so far, which includes mapped weights.

    RUSAGE_CHILDREN covers only the children that have ended.
    """
    peak = resource.getrusage(who).ru_maxrss
    if sys.platform == "darwin":
        return peak
    return peak * 1024  # Linux counts in KiB.
