"""Threads and configuration."""

import platform

import numpy as np

from fastnn._arguments import integer, shown
from fastnn._cpu import CPU
from fastnn._cpu.openmp import team
from fastnn._version import VERSION


def set_num_threads(n: int | None) -> None:
    """Caps the threads of fastnn's calls, and no other library's. None lifts the cap."""
    if n is not None:
        n = integer("n", n)
        if n < 1:
            raise ValueError(f"n={shown(n)} must be at least 1, or None to lift the cap")
    team.set_cap(n)


def get_num_threads() -> int:
    """The number of threads that a large call from this thread would use now."""
    return team.available_threads()


def show_config() -> None:
    """Prints the version, the instruction set, the OpenMP runtime, the threads and the state of the GPU."""
    from fastnn import _gpu

    print(f"fastnn {VERSION} (Python {platform.python_version()}, NumPy {np.__version__}, {platform.machine()})")
    print(f"instruction set: {CPU.instruction_set}")
    print(f"OpenMP runtime: {team.openmp_runtime() or 'none; this build runs on one thread'}")
    print(f"threads: {get_num_threads()}")
    print(f"GPU: {_gpu.describe()}")
