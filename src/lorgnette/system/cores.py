"""How many cores this process may really use."""

import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the cores that it may run on, or fewer under a container's CPU quota.

    More threads than the quota allows would only be throttled. Tests pass their own `root`.
    """
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return min([cores, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """Yields, in cores, the quota of this process's cgroup and of each cgroup above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers:  # cgroup version 2
            mount = root / "sys/fs/cgroup"
            files = ["cpu.max"]
        elif "cpu" in controllers.split(","):  # cgroup version 1
            mount = root / "sys/fs/cgroup/cpu"
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own_group = Path(name.lstrip("/"))
        for group in [own_group, *own_group.parents]:
            try:
                text = " ".join((mount / group / file).read_text() for file in files)
                quota, period = map(int, text.split())
            except (OSError, ValueError):
                continue  # A container does not see the groups above it, and "max" is no quota.
            if quota > 0:
                yield max(1, quota // period)
