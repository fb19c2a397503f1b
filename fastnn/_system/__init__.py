"""What the system says about this process: outside Linux, little. system.h is the part that the kernels need."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/self/stat


def _read(path: str | Path) -> str:
    try:
        return os.fsdecode(Path(path).read_bytes())
    except OSError:
        return ""


def _limit(folder: Path) -> float:
    """The CPUs that one group allows, in version 2's file or version 1's two."""
    text = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
    try:
        quota, period = map(int, text.split())
    except ValueError:  # no file, or "max"
        return math.inf
    return quota / period if quota > 0 and period > 0 else math.inf


def cpu_quota(root: str = "") -> int | None:
    """The tightest quota of the process's control groups and their ancestors, rounded up. OpenMP ignores these."""
    cpus, mounts = math.inf, _read(f"{root}/proc/self/mountinfo")
    for version_1, group in re.findall(r"(?m)^\d+:((?:.*,)?cpu(?:,[^:]*)?|):(.*)", _read(f"{root}/proc/self/cgroup")):
        kind = r"cgroup \S+ (?:\S*,)?cpu(?:,|$)" if version_1 else "cgroup2 "
        for escaped in re.findall(rf"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - {kind}", mounts):
            top, mount = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path) for path in escaped)
            # A container sees only its own part of the tree, which is mounted from `top`.
            below = Path(os.path.relpath(group, top) if Path(group).is_relative_to(top) else "")
            cpus = min(cpus, *(_limit(Path(root + mount, folder)) for folder in (below, *below.parents)))
    return None if math.isinf(cpus) else math.ceil(cpus)


def forked_with() -> str:
    """In a forked child, the files that are mapped, each at the end of a line."""
    flags = _read("/proc/self/stat").rpartition(")")[2].split()[6:7]
    return _read("/proc/self/maps") if flags and int(flags[0]) & _FORKED_WITHOUT_EXEC else ""


def mapped_file(address: int) -> tuple[tuple[str, str], int] | None:
    """The device and inode of the file that an address shows, and the offset in it."""
    for line in _read("/proc/self/maps").split("\n")[:-1]:
        span, _, offset, device, inode = line.split()[:5]
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return (device, inode), int(offset, 16) + address - start
    return None


@contextmanager
def keeping_affinity() -> Iterator[None]:
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    yield
    if cpus and cpus != os.sched_getaffinity(0):
        os.sched_setaffinity(0, cpus)


def cache_folder() -> Path:
    users = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FASTNN_CACHE_DIR") or Path(users, "fastnn"))
