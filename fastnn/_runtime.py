"""Threads and configuration."""

import platform

import numpy as np

from fastnn._core.arguments import integer, shown
from fastnn._cpu import CpuBackend
from fastnn._cpu.runtime import threads
from fastnn._version import VERSION


def set_num_threads(n: int | None) -> None:
    """Caps the threads of fastnn's calls, and no other library's. None lifts the cap.

    >>> fastnn.set_num_threads(1)
    >>> fastnn.get_num_threads()
    1
    >>> fastnn.set_num_threads(None)
    """
    if n is not None:
        n = integer("n", n)
        if n < 1:
            raise ValueError(f"n={shown(n)} must be at least 1, or None to lift the cap")
    threads.set_cap(n)


def get_num_threads() -> int:
    """The number of threads that a large call from this thread would use now.

    >>> fastnn.set_num_threads(4)
    >>> 1 <= fastnn.get_num_threads() <= 4  # fewer, on a machine with fewer cores
    True
    >>> fastnn.set_num_threads(None)
    """
    return threads.available_threads()


def show_config() -> None:
    """Prints the version, the instruction set, the OpenMP runtime, the threads and the state of the GPU.

    >>> fastnn.show_config()
    fastnn ...
    instruction set: ...
    threads: ...
    GPU: ...
    """
    from fastnn import _gpu

    print(f"fastnn {VERSION} (Python {platform.python_version()}, NumPy {np.__version__}, {platform.machine()})")
    print(f"instruction set: {CpuBackend().instruction_set}")
    otherwise = "threads come from the system's pool" if threads.has_system_pool() else "calls run on one thread"
    print(f"OpenMP runtime: {threads.openmp_runtime() or f'none; {otherwise}'}")
    print(f"threads: {get_num_threads()}")
    print(f"GPU: {_gpu.describe()}")
