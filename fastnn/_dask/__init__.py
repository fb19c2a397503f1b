"""Dask arrays: a checked call becomes a lazy graph whose tasks run the same operation on chunks."""

import math
import operator

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from fastnn._core.backend import Array
from fastnn._core.layout import compact
from fastnn._core.meaning import is_masked
from fastnn._dask import chunks, local, reductions, slices
from fastnn._masked import masked
from fastnn._ops.bias import BiasAddGrad
from fastnn._ops.call import Inputs, Operation, Options, Result
from fastnn._ops.local import LocalCall
from fastnn._ops.normalise import Normalise
from fastnn._ops.over_axes import OverAxes


def build(operation: Operation, given: Inputs, options: Options, out: Array | None) -> Array:
    if da.Array is not da.core.Array:
        raise TypeError("Dask's array.query-planning is not supported: set it to False before importing dask.array")
    for name, array in given.items():
        if any(map(math.isnan, array.shape)):
            raise ValueError(f"{name} has shape {array.shape}, but chunk sizes must be known: see compute_chunk_sizes")
        if isinstance(array, da.Array):
            chunks.check(name, array._meta, operation.honours_masks and name == "x")
    inputs = tuple(given.values())
    call = operation.taking(*given)(*inputs, *options)
    if call.check_values and not isinstance(inputs[-1], da.Array):
        call.check_values(inputs[-1])
    if out is not None:
        raise TypeError("out must be None for a Dask array, whose result is lazy")
    if call.broadcasts:
        inputs = inputs[0], *(one if isinstance(one, da.Array) else compact(one) for one in inputs[1:])
    arrays = [_lazy(array, inputs) for array in inputs]
    metas = [_meta_for(one, arrays[0]._meta) for one in call.results()]
    if 0 in arrays[0].shape + call.shape:
        filled = tuple(_filled(one, call.fill, meta) for one, meta in zip(call.results(), metas, strict=True))
        return filled if len(filled) > 1 else filled[0]
    if isinstance(call, OverAxes):
        return reductions.reduce(call, arrays, metas)
    if isinstance(call, Normalise):
        return slices.normalise(call, arrays, build)
    assert isinstance(call, LocalCall)
    if not (call.second and call.is_gradient):
        return local.by_tiles(call, arrays, metas)
    dx = local.by_tiles(call, arrays, metas[:1])
    return dx, build(BiasAddGrad, {"grad": dx}, (call.axes, None), None)


def _meta_for(result: Result, like: Array) -> Array:
    shape = (0,) * len(result.shape)
    if is_masked(like):  # whose fill value may not suit the result
        return np.ma.zeros(shape, result.dtype)
    return np.empty_like(like, result.dtype, shape=shape)


def _filled(result: Result, value: float, meta: Array) -> Array:
    """For an input that is empty."""
    options = {"dtype": result.dtype, "chunks": -1 if 0 in result.shape else "auto"}
    if is_masked(meta):
        values = da.full(result.shape, value, **options)
        return values.map_blocks(masked, np.False_, meta=meta)
    values = da.full(result.shape, value, meta=meta, **options)
    return values if result.shape else values.map_blocks(operator.getitem, (), meta=meta)


def _lazy(array: Array, inputs: tuple[Array, ...]) -> Array:
    """An operand in memory is chunked like a Dask one of its shape, if there is one. Dask would copy a broadcast."""
    if isinstance(array, da.Array):
        return array
    alike = [other.chunks for other in inputs if isinstance(other, da.Array) and other.shape == array.shape]
    sizes = alike[0] if alike else normalize_chunks("auto" if array.size else -1, array.shape, dtype=array.dtype)
    stored = array if is_masked(array) else compact(array)
    stored_sizes = [own if n == sum(own) else (n,) for n, own in zip(stored.shape, sizes, strict=True)]
    return da.broadcast_to(da.from_array(stored, tuple(stored_sizes), asarray=False), array.shape, sizes)
