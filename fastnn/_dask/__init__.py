"""Dask arrays: a checked call becomes a lazy graph whose tasks call the public functions on chunks."""

import math
from typing import Any

import dask.array as da
import numpy as np

from fastnn._backend import Array, Call, Executor
from fastnn._bias import BiasCall
from fastnn._dask import local, reductions
from fastnn._lrn import LrnCall
from fastnn._pool import PoolCall
from fastnn._reduce import ReduceCall


class DaskExecutor(Executor):
    name = "Dask"
    is_lazy = True

    def execute(self, call: Call, inputs: tuple[Array, ...], out: Array | None) -> Array:
        if out is not None:
            raise TypeError("out must be None for a Dask array, whose result is lazy")
        arrays = [_lazy(array, inputs) for array in inputs]
        meta = np.empty_like(arrays[0]._meta, call.dtype, shape=(0,) * len(call.shape))
        if call.has_no_input:
            return da.full(call.shape, call.fill, dtype=call.dtype, meta=meta)
        if isinstance(call, ReduceCall):
            return reductions.reduce(call, arrays[0], meta)
        if isinstance(call, LrnCall):
            return local.lrn(call, arrays, meta)
        if isinstance(call, BiasCall):
            return local.bias_add(call, arrays, meta)
        assert isinstance(call, PoolCall)
        return local.pool(call, arrays, meta)


def _lazy(array: Array, inputs: tuple[Array, ...]) -> Array:
    """An operand in memory is chunked like a Dask one of its shape, if there is one."""
    if isinstance(array, da.Array):
        return array
    alike = [other.chunks for other in inputs if isinstance(other, da.Array) and other.shape == array.shape]
    return da.from_array(array, alike[0] if alike else "auto" if array.size else -1, asarray=False)


DASK = DaskExecutor()


def adopt(name: str, array: Any) -> tuple[Executor, Array]:
    if any(map(math.isnan, array.shape)):
        raise ValueError(
            f"{name} has shape {array.shape}, but its chunk sizes must be known: see compute_chunk_sizes()"
        )
    if isinstance(array._meta, np.ma.MaskedArray):
        raise TypeError(f"{name} has masked chunks, whose masks would be ignored")
    return DASK, array
