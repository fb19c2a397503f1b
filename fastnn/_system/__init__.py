"""All that is particular to an operating system. system.h is the part that the kernels need."""

import os
from pathlib import Path

from fastnn._system.linux import cpu_quota, forked_with, keeping_affinity, mapped_file

__all__ = ["cache_folder", "cpu_quota", "forked_with", "keeping_affinity", "mapped_file"]


def cache_folder() -> Path:
    users = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FASTNN_CACHE_DIR") or Path(users, "fastnn"))
