"""A reduction of a masked array is one with `where`, whose result is masked where nothing was left."""

from typing import Any

import numpy as np

from fastnn._core.backend import Array
from fastnn._core.layout import compact


def with_mask(x: Array, operands: dict[str, Array], skipna: bool) -> dict[str, Array]:
    """The operands, with a `where` that says all that counts of x. It takes the room of one mask at most."""
    mask, values = compact(np.asarray(np.ma.getmask(x))), compact(np.asarray(x))
    others = list(map(compact, operands.values()))
    shape = np.broadcast_shapes(mask.shape, *(one.shape for one in others), values.shape if skipna else ())
    keep = np.empty_like(values, bool, shape=shape)  # in the order of x, if it has as many axes
    if skipna:
        np.greater(np.equal(values, values, out=keep), mask, out=keep)
    else:
        np.logical_not(mask, out=keep)
    for other in others:
        np.logical_and(keep, other, out=keep)
    return {"where": keep} | {name: one for name, one in operands.items() if name != "where"}


def masked(values: Array, has_values: Array) -> Any:
    """A scalar, or `numpy.ma.masked`, if it has no axes."""
    result = np.ma.MaskedArray(values, mask=~np.broadcast_to(has_values, np.shape(values)))
    return result if result.ndim else result[()]
