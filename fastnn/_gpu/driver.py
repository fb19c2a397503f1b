"""What the launch code has of CUDA: a driver, and the arithmetic of blocks."""

from typing import TYPE_CHECKING, Any

from fastnn._gpu.declarations import constant

# The tests' emulator has the same methods, so the launch code must load without CuPy.
if TYPE_CHECKING:
    from fastnn._gpu import cupy_driver

    Driver = cupy_driver.CupyDriver
else:
    Driver = Any

THREADS = constant("indexing.cuh", "THREADS")  # in every block
SHARED_BYTES = 48 << 10  # that every GPU grants a block


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def blocks_for(threads: int) -> int:
    return ceil_div(threads, THREADS)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
