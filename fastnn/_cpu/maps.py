"""Two maps of one file share bytes, but no address."""

import mmap
import os
from typing import Any

import numpy as np

from fastnn._core.backend import Array
from fastnn._core.layout import byte_bounds
from fastnn._system import mapped_file

_QUICKER_TO_COPY = 4 << 20  # bytes of `out`, than to read the system's list of maps


def may_share_file(a: Array, b: Array) -> bool:
    """Of an input and an `out`. Also true for two maps whose files cannot be told apart."""
    (root, owner), (other_root, other_owner) = _origin(a), _origin(b)
    maps = isinstance(owner, mmap.mmap), isinstance(other_owner, mmap.mmap)
    if not any(maps) or owner is None or other_owner is None or owner is other_owner:
        return False
    places = [_by_name(a, root), _by_name(b, other_root)] if all(maps) else [None]
    if None in places:
        if b.nbytes <= _QUICKER_TO_COPY:
            return True
        places = [mapped_file(array.ctypes.data) for array in (a, b)]
    if places[0] is None or places[1] is None:
        return all(maps)
    (file, offset), (other_file, other_offset) = places[0], places[1]
    low, high = byte_bounds(offset, a.shape, a.strides, a.itemsize)
    other_low, other_high = byte_bounds(other_offset, b.shape, b.strides, b.itemsize)
    return file == other_file and low < other_high and other_low < high


def _origin(array: Array) -> tuple[Array, Any]:
    """The array that was made on the memory, and that memory's owner: None for NumPy; another's may be a map too."""
    root, owner = array, array.base
    while isinstance(owner, memoryview) or hasattr(owner, "base"):
        root = owner if isinstance(owner, np.ndarray) else root
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return root, owner


def _by_name(array: Array, root: Array) -> tuple[Any, int] | None:
    """The file and the offset of the first element, which a `numpy.memmap` knows on any system."""
    if not isinstance(root, np.memmap):
        return None
    try:
        status = os.stat(root.filename or "")
    except OSError:  # it has no name, or no longer
        return None
    if not status.st_ino:  # some file systems do not number their files
        return None
    return (status.st_dev, status.st_ino), array.ctypes.data - root.ctypes.data + root.offset
