"""A reduction of a masked array is one with `where`, whose result is masked where nothing was left."""

from typing import Any

import numpy as np

from fastnn._core.backend import Array
from fastnn._core.layout import compact


def kept(x: Array, where: Array | None, skipna: bool) -> Array:
    """What counts of x, as an array that broadcasts to it. It takes the room of one mask at most."""
    mask, values = compact(np.asarray(np.ma.getmask(x))), compact(np.asarray(x))
    where = np.True_ if where is None else compact(where)
    shape = np.broadcast_shapes(mask.shape, where.shape, values.shape if skipna else ())
    keep = np.empty_like(values, bool, shape=shape)  # in the order of x, if it has as many axes
    if not skipna:
        return np.greater(where, mask, out=keep)
    np.equal(values, values, out=keep)
    np.greater(keep, mask, out=keep)
    return np.logical_and(keep, where, out=keep)


def masked(values: Array, has_values: Array) -> Any:
    """A scalar, or `numpy.ma.masked`, if it has no axes."""
    result = np.ma.MaskedArray(values, mask=~has_values)
    return result if result.ndim else result[()]
