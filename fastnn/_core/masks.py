"""A reduction of a masked array is one with `where`, whose result is masked where nothing was left."""

from typing import Any

import numpy as np

from fastnn._core.backend import Array
from fastnn._core.layout import compact


def kept(x: Array, where: Array | None, skipna: bool) -> Array:
    """What counts of x, as an array that broadcasts to it. It takes the room of one mask at most."""
    mask = compact(np.asarray(np.ma.getmask(x)))
    if skipna:
        keep = np.asarray(x.data == x.data)
        np.greater(keep, mask, out=keep)
    elif where is None:
        return np.asarray(~mask)
    else:
        return np.asarray(np.greater(where, mask))
    return keep if where is None else np.logical_and(keep, where, out=keep)


def masked(values: Array, is_left: Array) -> Any:
    """A scalar, or `numpy.ma.masked`, if it has no axes."""
    result = np.ma.MaskedArray(values, mask=~is_left)
    return result if result.ndim else result[()]
