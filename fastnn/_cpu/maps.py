"""Two maps of one file share bytes, but no address."""

import mmap
import os
from typing import Any, NamedTuple

import numpy as np

from fastnn._core.backend import Array
from fastnn._core.layout import byte_bounds
from fastnn._system import mapped_file


def may_share_file(a: Array, b: Array) -> bool:
    """Also true for two maps whose files cannot be told apart."""
    first, second = _mapped(a), _mapped(b)
    if first is None or second is None or first.memory is second.memory:
        return False
    places = [_by_name(first), _by_name(second)]
    if None in places:
        places = [mapped_file(array.ctypes.data) for array in (a, b)]
    if places[0] is None or places[1] is None:
        return True
    (file, offset), (other_file, other_offset) = places[0], places[1]
    low, high = byte_bounds(offset, a.shape, a.strides, a.itemsize)
    other_low, other_high = byte_bounds(other_offset, b.shape, b.strides, b.itemsize)
    return file == other_file and low < other_high and other_low < high


class _Mapped(NamedTuple):
    array: Array
    root: Array  # the array that was made on the memory
    memory: mmap.mmap


def _mapped(array: Array) -> _Mapped | None:
    root, owner = array, array.base
    while isinstance(owner, np.ndarray | memoryview):
        root, owner = (owner, owner.base) if isinstance(owner, np.ndarray) else (root, owner.obj)
    return _Mapped(array, root, owner) if isinstance(owner, mmap.mmap) else None


def _by_name(mapped: _Mapped) -> tuple[Any, int] | None:
    """The file and the offset of the first element, which a `numpy.memmap` knows on any system."""
    if not isinstance(mapped.root, np.memmap):
        return None
    try:
        status = os.stat(mapped.root.filename or "")
    except OSError:  # it has no name, or no longer
        return None
    return (status.st_dev, status.st_ino), mapped.array.ctypes.data - mapped.root.ctypes.data + mapped.root.offset
