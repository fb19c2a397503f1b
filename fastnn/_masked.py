"""A reduction of a masked array is one with `where`, whose result is masked where nothing was left."""

from typing import Any

import numpy as np

from fastnn._core.arguments import as_tuple
from fastnn._core.backend import Array
from fastnn._core.layout import compact
from fastnn._core.meaning import is_masked
from fastnn._devices import run
from fastnn._ops.call import Inputs, Operation, Options
from fastnn._ops.reduce import Reduce


def reduce_masked(operation: Operation, inputs: Inputs, options: Options, out: Any) -> Any:
    """An `out` that is masked gets the result's mask, and a plain one the values of slices with nothing left."""
    is_pair = isinstance(out, tuple | list)
    outs = tuple(out) if is_pair else (out,)
    targets = [one.data if is_masked(one) else one for one in outs]
    results, has_values = reduce_unmasked(operation, inputs, options, targets if is_pair else targets[0])
    if out is None:
        outs = tuple(masked(one, has_values) for one in as_tuple(results))
    else:
        for one in filter(is_masked, outs):
            one.mask = True  # which gives it an array of flags, to be written also if the mask is hard
            np.logical_not(has_values, out=np.ma.getmask(one))
    return outs if len(outs) > 1 else outs[0]


def reduce_unmasked(operation: Operation, inputs: Inputs, options: Options, out: Any = None) -> tuple[Any, Array]:
    """The plain results, and whether any value was left for each. It takes the room of one mask at most."""
    call, x = operation.taking(*inputs)(*inputs.values(), *options), np.asarray(inputs["x"])
    mask, values = compact(np.asarray(np.ma.getmask(inputs["x"]))), compact(x)
    others = [compact(one) for name, one in inputs.items() if name != "x"]
    shape = np.broadcast_shapes(mask.shape, *(one.shape for one in others), values.shape if call.skipna else ())
    keep = np.empty_like(values, bool, shape=shape)  # in the order of x, if it has as many axes
    if call.skipna:
        np.greater(np.equal(values, values, out=keep), mask, out=keep)
    else:
        np.logical_not(mask, out=keep)
    for other in others:
        np.logical_and(keep, other, out=keep)
    operands = {"x": x} if keep.size == 1 and keep.all() else {"x": x, "where": keep}
    if "weights" in inputs:
        operands["weights"] = inputs["weights"]
    results = run(operation, operands, options, out)
    return results, run(Reduce, {"x": np.broadcast_to(keep, x.shape)}, ("any", call.axes, call.keepdims, None))


def masked(values: Array, has_values: Array) -> Any:
    """A scalar, or `numpy.ma.masked`, if it has no axes."""
    result = np.ma.MaskedArray(values, mask=~np.broadcast_to(has_values, np.shape(values)))
    return result if result.ndim else result[()]
