"""Normalisation as a graph. Slices that span chunks take the passes of those that are too long to hold."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.task_spec import Task

from fastnn._core.arguments import as_tuple
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType
from fastnn._core.layout import padded
from fastnn._core.plans import Phase
from fastnn._dask.chunks import as_declared
from fastnn._dask.graph import Graph, alone, as_array, on_one_device, run
from fastnn._dask.reductions import chunk_beside, chunked_like
from fastnn._ops.call import Options, Result
from fastnn._ops.normalise import Normalise, along, normalising
from fastnn._ops.reduce import Reduce

_MOST_AXES = 32  # that Dask rechunks


def normalise(call: Normalise, arrays: list[Array], build: Callable[..., Array]) -> Any:
    """`build` makes the graph of any call."""
    if len(call.shape) >= _MOST_AXES and 1 in call.shape:
        results = as_tuple(call.with_an_axis_less(build, tuple(arrays), None))
        results = tuple(along(call.shape.index(1) - len(call.shape), None, one) for one in results)
        return results if call.sums_affine else results[0]
    x = arrays[0].rechunk(tuple(tuple(filter(None, sizes)) for sizes in arrays[0].chunks))
    if call.phase == Phase.WHOLE and any(x.numblocks[axis] > 1 for axis in call.axes):
        return call.in_passes(build, (x, *arrays[1:]), None)

    arrays = [x, *(one if one.ndim > x.ndim else chunked_like(x, one) for one in arrays[1:])]
    dtypes = {name: one.dtype for name, one in zip(call.names, arrays, strict=True)}
    options, graph = call.options(call.phase, is_chunk=True), Graph()
    name = f"{call.formula}-{tokenize(call.names, options, [one.name for one in arrays])}"
    for block in itertools.product(*map(range, x.numblocks)):
        inputs = [chunk_beside(one, block) for one in arrays]
        graph[name, *block] = Task((name, *block), alone, _compute, dtypes, options, *inputs)
    chunks = as_array(name, graph, x.chunks, arrays, np.empty_like(x._meta, call.dtype, shape=(0,) * x.ndim))
    if call.phase == Phase.SUMS:
        return _sum(build, chunks, slice(None), call.results()[0])
    if not call.sums_affine:
        return chunks
    sums = (_sum(build, chunks, number, one) for number, one in enumerate(call.results()) if number)
    return chunks.map_blocks(operator.getitem, 0, meta=chunks._meta), *sums


def _compute(dtypes: dict[str, DType], options: Options, *chunks: Array) -> Any:
    return run(normalising(*dtypes), options, *on_one_device(*map(as_declared, dtypes, dtypes.values(), chunks)))


def _sum(build: Callable[..., Array], chunks: Array, which: int | slice, result: Result) -> Array:
    """Of that part of what each chunk gives. The result may have a first axis of its own."""
    lengths, front = padded(result.shape, chunks.ndim), [(2,)] * (len(result.shape) > chunks.ndim)
    sizes = [own if n > 1 else (1,) * len(own) for n, own in zip(lengths, chunks.chunks, strict=True)]
    meta = np.empty_like(chunks._meta, np.float64, shape=(0,) * len(front + sizes))
    parts = chunks.map_blocks(operator.getitem, which, chunks=front + sizes, new_axis=[0] * len(front), meta=meta)
    axes = tuple(axis for axis, n in enumerate(lengths, len(front)) if n == 1)
    return build(Reduce, (parts,), ("sum", axes, True, result.dtype), None)[(0,) * (parts.ndim - len(result.shape))]
