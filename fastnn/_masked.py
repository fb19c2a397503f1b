"""Reductions of masked arrays in memory."""

from typing import Any

import numpy as np

from fastnn._core import masks
from fastnn._core.meaning import is_masked
from fastnn._devices import adopt_all
from fastnn._ops.call import Operation
from fastnn._ops.execution import CACHE
from fastnn._ops.over_axes import OverAxes, taking
from fastnn._ops.reduce import Reduce


def reduce_masked(operation: Operation, values: tuple[Any, ...], arguments: tuple[Any, ...], out: Any) -> Any:
    """An `out` that is masked gets the result's mask, and a plain one the values of slices with nothing left."""
    backend, inputs = adopt_all(operation.names, values)
    options = operation.parse(*arguments)
    call = operation(*inputs, *options)
    assert isinstance(call, OverAxes)
    is_pair = isinstance(out, tuple | list)
    outs = list(out) if is_pair else [out]
    targets = [one.data if is_masked(one) else one for one in outs]
    operands = masks.with_mask(values[0], dict(zip(operation.names[1:], inputs[1:], strict=True)), call.skipna)
    everywhere = np.broadcast_to(operands["where"], inputs[0].shape)
    if operands["where"].size == 1 and operands["where"].all():  # so the kernels need not look at it
        del operands["where"]
    reduction, inputs = taking(call.alone, *operands), (inputs[0], *operands.values())
    results = CACHE.run(backend, reduction, inputs, options, targets if is_pair else targets[0], True)
    has_values = CACHE.run(backend, Reduce, (everywhere,), ("any", call.axes, call.keepdims, None), None)

    if out is None:
        return (
            tuple(masks.masked(one, has_values) for one in results)
            if call.second
            else masks.masked(results, has_values)
        )
    for one in filter(is_masked, outs):
        one.mask = True  # which gives it an array of flags, to be written also if the mask is hard
        np.logical_not(has_values, out=np.ma.getmask(one))
    return tuple(outs) if is_pair else out
