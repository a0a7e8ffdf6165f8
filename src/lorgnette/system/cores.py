"""How many cores this process may really use."""

import os
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Those that it may run on, or its share of time under a cgroup's quota: more threads would only be throttled."""
    cores = [
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # version 2, or version 1
                files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
                for group in Path(path.lstrip("/"), "child").parents:
                    with suppress(
                        OSError, ValueError
                    ):  # no such group in a container's view, or "max"
                        folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / group
                        quota, period = map(
                            int, " ".join((folder / name).read_text() for name in files).split()
                        )
                        cores += [max(1, quota // period)] if quota > 0 else []
    return min(cores)
