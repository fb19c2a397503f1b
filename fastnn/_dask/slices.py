"""Normalisation as a graph. Slices that span chunks take the passes of those that are too long to hold."""

import itertools
import operator
from typing import Any

import numpy as np

from fastnn._core.arguments import as_tuple
from fastnn._core.backend import Array
from fastnn._core.layout import padded
from fastnn._core.plans import Phase
from fastnn._dask.chunks import Recipe, as_declared
from fastnn._dask.graph import Graph, chunk_beside, chunked_like
from fastnn._ops.call import Result, Run
from fastnn._ops.normalise import Normalise, along
from fastnn._ops.reduce import Reduce

_MOST_AXES = 32  # that Dask rechunks


def normalise(call: Normalise, arrays: list[Array], build: Run) -> Any:
    """`build` makes the graph of any call."""
    if len(call.shape) >= _MOST_AXES and 1 in call.shape:
        results = as_tuple(call.with_an_axis_less(build, dict(zip(call.names, arrays, strict=True)), None))
        results = tuple(along(call.shape.index(1) - len(call.shape), None, one) for one in results)
        return results if call.sums_affine else results[0]
    x = arrays[0].rechunk(tuple(tuple(filter(None, sizes)) for sizes in arrays[0].chunks))
    if call.phase == Phase.WHOLE and any(x.numblocks[axis] > 1 for axis in call.axes):
        return call.in_passes(build, dict(zip(call.names, [x, *arrays[1:]], strict=True)), None)

    arrays = [x, *(one if one.ndim > x.ndim else chunked_like(x, one) for one in arrays[1:])]
    recipe = Recipe.of(call)
    graph = Graph(call.formula, arrays, repr(recipe))
    for block in itertools.product(*map(range, x.numblocks)):
        graph.add((graph.name, *block), _compute, recipe, *(chunk_beside(one, block) for one in arrays))
    chunks = graph.results(x.chunks, [np.empty_like(x._meta, call.dtype, shape=(0,) * x.ndim)])
    if call.phase == Phase.SUMS:
        return _sum(build, chunks, slice(None), call.results()[0])
    if not call.sums_affine:
        return chunks
    sums = (_sum(build, chunks, number, one) for number, one in enumerate(call.results()) if number)
    return chunks.map_blocks(operator.getitem, 0, meta=chunks._meta), *sums


def _compute(recipe: Recipe, *chunks: Array) -> Any:
    return recipe.run(*map(as_declared, recipe.dtypes, recipe.dtypes.values(), chunks))


def _sum(build: Run, chunks: Array, which: int | slice, result: Result) -> Array:
    """Of that part of what each chunk gives. The result may have a first axis of its own."""
    lengths, front = padded(result.shape, chunks.ndim), [(2,)] * (len(result.shape) > chunks.ndim)
    sizes = [own if n > 1 else (1,) * len(own) for n, own in zip(lengths, chunks.chunks, strict=True)]
    meta = np.empty_like(chunks._meta, np.float64, shape=(0,) * len(front + sizes))
    parts = chunks.map_blocks(operator.getitem, which, chunks=front + sizes, new_axis=[0] * len(front), meta=meta)
    axes = tuple(axis for axis, n in enumerate(lengths, len(front)) if n == 1)
    total = build(Reduce, {"x": parts}, ("sum", axes, True, result.dtype), None)
    return total[(0,) * (parts.ndim - len(result.shape))]
