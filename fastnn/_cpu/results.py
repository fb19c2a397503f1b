"""Memory for results.

malloc reuses small blocks, but hands one of 32 MiB or more back to the system when it is freed. Faulting in and zeroing
its successor then takes as long as a kernel does. So the last such result's pages are kept for the next one. They are
marked as free, and the system takes them back whenever it runs short.
"""

import contextlib
import ctypes
import math
import mmap
from collections import deque
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastnn._arguments import Shape
from fastnn._dtypes import DType

SMALLEST, LARGEST = 31 << 20, 256 << 20
_HUGE_PAGE = 2 << 20
_CAN_RECYCLE = hasattr(mmap, "MADV_HUGEPAGE") and hasattr(mmap, "MADV_FREE")
_spare: deque[mmap.mmap] = deque(maxlen=1)  # whose appends and pops are atomic


class _Lease:
    """The base of a result, which gives the pages back when the last view of them is gone."""

    def __init__(self, pages: mmap.mmap, size: int) -> None:
        self.pages, self.spare = pages, _spare
        start = np.frombuffer(pages, np.uint8).ctypes.data
        start += -start % _HUGE_PAGE
        self.__array_interface__ = {"data": (start, False), "shape": (size,), "typestr": "|u1", "version": 3}

    def __del__(self, free: int = getattr(mmap, "MADV_FREE", 0)) -> None:  # globals may be gone at exit
        try:
            self.pages.madvise(free)
        except OSError:
            return
        self.spare.append(self.pages)


def empty(shape: Shape, dtype: DType) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST or not _CAN_RECYCLE:
        return np.empty(shape, dtype)
    try:
        pages = _spare.pop()
    except IndexError:
        pages = None
    if pages is None or not size + _HUGE_PAGE <= len(pages) <= size * 5 // 4:
        pages = _new_pages(size, pages)
    if pages is None:
        return np.empty(shape, dtype)
    return np.asarray(_Lease(pages, size)).view(dtype).reshape(shape)


def prefer_huge_pages(address: int, size: int) -> None:
    """For a result that another library has allocated, and not touched yet. NumPy does the same for its own."""
    if _CAN_RECYCLE and size >= 2 * _HUGE_PAGE:
        head = -address % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(address + head), ctypes.c_size_t(size - head), mmap.MADV_HUGEPAGE)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _new_pages(size: int, unfit: mmap.mmap | None) -> mmap.mmap | None:
    if unfit is not None:
        unfit.close()  # first, so that it never adds to the peak
    pages = None
    if size <= LARGEST:
        with contextlib.suppress(OSError):  # NumPy then reports the lack of memory
            pages = mmap.mmap(-1, (size // _HUGE_PAGE + 2) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
