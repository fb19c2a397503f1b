"""Local calls as graphs: each chunk of the result is a tile, computed from one box of each input, however chunked."""

import bisect
import itertools
from typing import Any, NamedTuple

import numpy as np
from dask.base import tokenize
from dask.task_spec import Task, TaskRef

from fastnn._core.backend import Array
from fastnn._core.dtypes import DType
from fastnn._dask.chunks import as_declared
from fastnn._dask.graph import Graph, alone, as_array, on_one_device, run
from fastnn._ops.call import Options
from fastnn._ops.execution import CACHE, Cache
from fastnn._ops.local import LocalCall, Tile

Piece = tuple[int, int, int]  # along one axis: a chunk's number, and the start and stop of a part of it


class _Recipe(NamedTuple):
    operation: type[LocalCall]
    options: Options
    dtypes: list[DType]  # of the inputs, as they are declared
    tile: Tile
    grids: list[tuple[int, ...]]  # for each input, how many pieces it comes in along each axis


def by_tiles(call: LocalCall, options: Options, inputs: list[Array], metas: list[Array]) -> list[Array]:
    """The first result, and with a second meta the winners."""
    operation, dtypes = type(call), [array.dtype for array in inputs]
    options = call.tile_options(options, ())  # so no task carries the boundaries of the whole array
    segments = [call.segments(axis, chunks) for axis, chunks in enumerate(inputs[0].chunks)]
    name = f"{operation.__name__}-{tokenize(options, segments, [array.name for array in inputs])}"
    edges = [[list(itertools.accumulate(chunks, initial=0)) for chunks in array.chunks] for array in inputs]
    graph: Graph = {}
    for numbered in itertools.product(*map(enumerate, segments)):
        index, tile = zip(*numbered, strict=True)
        grids, references = [], []
        for array, own_edges, box in zip(inputs, edges, call.reads(tile, range(len(tile))), strict=True):
            pieces = list(map(_pieces, own_edges, box))
            grids.append(tuple(map(len, pieces)))
            references += [_reference(graph, name, array, piece) for piece in itertools.product(*pieces)]
        recipe = _Recipe(operation, options, dtypes, tile, grids)
        graph[name, *index] = Task((name, *index), alone, _compute, recipe, *references)
    tiles = as_array(name, graph, [[len(one.kept) for one in axis] for axis in segments], inputs, metas[0])
    if len(metas) == 1:
        return [tiles]
    return [tiles.map_blocks(_one_of, number, meta.dtype, meta=meta) for number, meta in enumerate(metas)]


def _one_of(pair: list[Array], number: int, dtype: DType) -> Array:
    """A tile's own cells may all be small enough for narrower winners."""
    return pair[number].astype(dtype, copy=False)


def _pieces(edges: list[int], span: range) -> list[Piece]:
    """Of the chunks that a span meets."""
    chunks = range(bisect.bisect_right(edges, span.start) - 1, bisect.bisect_left(edges, span.stop))
    return [
        (chunk, max(span.start - edges[chunk], 0), min(span.stop, edges[chunk + 1]) - edges[chunk])
        for chunk in chunks
        if edges[chunk] < edges[chunk + 1]
    ]


def _reference(graph: Graph, name: str, array: Array, piece: tuple[Piece, ...]) -> Any:
    """A halo is cut out by a task of its own, so that only it travels, and its chunk can be let go."""
    chunk = TaskRef((array.name, *(number for number, _, _ in piece)))
    if all(stop - start == sizes[number] for (number, start, stop), sizes in zip(piece, array.chunks, strict=True)):
        return chunk
    key = (f"halo-{name}-{array.name}", *itertools.chain(*piece))
    graph[key] = Task(key, _crop, chunk, tuple(slice(start, stop) for _, start, stop in piece))
    return TaskRef(key)


def _crop(array: Array, slices: tuple[slice, ...]) -> Array:
    part = array[slices]
    return array if part.shape == array.shape else part.copy(order="K")


def _compute(recipe: _Recipe, *pieces: Array) -> Array:
    (operation, options, dtypes, tile, grids), remaining = recipe, iter(pieces)

    def join(name: str, dtype: DType, grid: tuple[int, ...], axis: int = 0) -> Array:
        if axis == len(grid):
            return as_declared(name, dtype, next(remaining))
        parts = [join(name, dtype, grid, axis + 1) for _ in range(grid[axis])]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)

    boxes = on_one_device(*map(join, operation.names, dtypes, grids))
    cache = Cache(0) if any(one.boundaries for one in tile) else CACHE  # those serve this task alone
    result = run(operation, operation.tile_options(options, tile), *boxes, cache=cache)
    kept = tuple(slice(one.kept.start, one.kept.stop) for one in tile)
    return [_crop(one, kept) for one in result] if isinstance(result, tuple) else _crop(result, kept)
