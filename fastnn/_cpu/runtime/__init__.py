"""Loads the module that starts threads, and with it the OpenMP runtime, and tells it about this process."""

import os
import re
from importlib.util import find_spec

from fastnn._system import cpu_quota, forked_with, keeping_affinity

__all__ = ["threads"]

if find_spec(f"{__name__}.threads") is None:
    raise ImportError(
        f"fastnn's kernels are not built in {os.path.dirname(os.path.dirname(__path__[0]))}. To use this checkout, run "
        "`pip install -e .` in it. To use a copy made by `pip install .`, start Python in another directory."
    )


def _stack_bytes() -> int:
    """Of a worker, or 0 for the system's default."""
    for name in ("OMP_STACKSIZE", "GOMP_STACKSIZE"):
        if size := re.fullmatch(r"\s*\+?(\d{1,18})\s*([bkmg]?)\s*", os.environ.get(name, "").lower()):
            return min(int(size[1]) << 10 * "bkmg".index(size[2] or "k"), 1 << 62)
    return 0


_inherited = forked_with()
with keeping_affinity():  # under OMP_PROC_BIND, a runtime binds the thread that loads it to one core
    from fastnn._cpu.runtime import threads
threads.configure(cpu_quota(), _stack_bytes(), os.path.realpath(threads.openmp_runtime() or "") + "\n" in _inherited)
