"""The CPU time that Linux control groups allow this process, which OpenMP does not look at."""

import math
import os


def _words(path: str) -> list[str]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read().split()
    except OSError:
        return []


def _limit(folder: str) -> float:
    """The CPUs that one group allows, in version 2's file or version 1's two."""
    words = _words(f"{folder}/cpu.max") or _words(f"{folder}/cpu.cfs_quota_us") + _words(f"{folder}/cpu.cfs_period_us")
    try:
        quota, period = map(int, words)
    except ValueError:  # no file, or "max"
        return math.inf
    return quota / period if quota > 0 and period > 0 else math.inf


def cpu_quota(root: str = "") -> int | None:
    """The tightest quota of the process's groups and their ancestors, rounded up; None if there is none."""
    mount = f"{root}/sys/fs/cgroup"
    cpus = _limit(mount)
    for line in _words(f"{root}/proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Inside a container, the group's own folder may be mounted in place of an ancestor's.
        while True:
            cpus = min(
                cpus, *(_limit(f"{mount}/{name}{group}") for name in {controllers, "cpu" if controllers else ""})
            )
            if group == os.path.dirname(group):
                break
            group = os.path.dirname(group)
    return None if math.isinf(cpus) else math.ceil(cpus)
