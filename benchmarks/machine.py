"""Facts about this machine and this process."""

import platform
import re
import resource
import subprocess
import sys
from pathlib import Path


def cpu_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(
            ["sysctl", "-n", "machdep.cpu.brand_string"], text=True
        ).strip()
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


def peak_bytes(who: int = resource.RUSAGE_SELF) -> int:
    """The highest resident size, mapped weights included. RUSAGE_CHILDREN counts children once they have ended."""
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
