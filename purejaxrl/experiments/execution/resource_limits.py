"""The memory and CPU cores that this process may use, inside a container or a Slurm job too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def get_memory_limit() -> int:
    """Returns the smallest of the physical memory, cgroup limits and `ulimit -v`, in bytes."""
    limits = [psutil.virtual_memory().total]
    for directory in _list_cgroups("memory"):
        limits += _read_integers(directory / "memory.max", directory / "memory.limit_in_bytes")
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def get_core_count() -> int:
    """Returns the cores in the affinity mask, or a cgroup's CPU quota if that is smaller."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_counts = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for directory in _list_cgroups("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        quota_and_period = _read_integers(*(directory / name for name in names))
        if len(quota_and_period) == 2:  # an unlimited quota is "max" or -1
            quota, period = quota_and_period
            core_counts.append(math.ceil(quota / period))
    return min(core_counts)


def _list_cgroups(controller: str) -> Iterator[Path]:
    """Yields this process's cgroups, of version 1 and 2, and all of their ancestors."""
    lines = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            path = Path(name.removeprefix("/"))
            yield from (root / ancestor for ancestor in (path, *path.parents))


def _read_integers(*paths: Path) -> list[int]:
    """Returns the non-negative integers in those of `paths` that are readable."""
    contents = (path.read_text() for path in paths if os.access(path, os.R_OK))
    return [int(token) for text in contents for token in text.split() if token.isdigit()]
