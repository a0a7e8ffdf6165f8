"""Facts about this machine and this process."""

import os
import platform
import re
import resource
import subprocess
import sys
from collections import Counter
from pathlib import Path


def cpu_name() -> str:
    if sys.platform == "darwin":
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    if match is None:
        return platform.machine()
    return match[1]


def multiplies_bfloat16() -> bool:
    """Whether this Linux machine has instructions for that. Other CPUs emulate it, slowly."""
    features = Path("/proc/cpuinfo").read_text().split()
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(features)


def spread_cpus(count: int) -> list[int]:
    """Returns that many of this Linux process's CPUs, on separate cores as far as possible."""
    threads_seen: Counter[str] = Counter()  # by core
    place_in_core = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        core = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        place_in_core[cpu] = threads_seen[core]
        threads_seen[core] += 1
    return sorted(place_in_core, key=place_in_core.get)[:count]


def peak_bytes(who: int = resource.RUSAGE_SELF) -> int:
    """Returns the highest resident size so far, which includes mapped weights.

    RUSAGE_CHILDREN covers only the children that have ended.
    """
    peak = resource.getrusage(who).ru_maxrss
    if sys.platform == "darwin":
        return peak
    return peak * 1024  # Linux counts in KiB.
