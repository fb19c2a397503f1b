"""Local calls as graphs: each chunk of the result is a tile, computed from one box of each input, however chunked."""

import bisect
import itertools
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from fastnn._core.arguments import as_tuple
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType
from fastnn._dask.chunks import Recipe, as_declared
from fastnn._dask.graph import Graph
from fastnn._ops.execution import CACHE, Cache
from fastnn._ops.local import LocalCall, Tile, with_cells_of

Piece = tuple[int, int, int]  # along one axis: a chunk's number, and the start and stop of a part of it
Grid = tuple[int, ...]  # how many pieces an input comes in, along each axis


def by_tiles(call: LocalCall, inputs: list[Array], metas: list[Array]) -> Any:
    """The first result, and with a second meta the winners."""
    recipe = Recipe.of(call)._replace(options=with_cells_of((), call.chunk_options))  # without the whole boundaries
    segments = [call.segments(axis, chunks) for axis, chunks in enumerate(inputs[0].chunks)]
    graph, results = Graph(type(call).__name__, inputs, repr(recipe), segments), [meta.dtype for meta in metas]
    edges = [[list(itertools.accumulate(chunks, initial=0)) for chunks in array.chunks] for array in inputs]
    for numbered in itertools.product(*map(enumerate, segments)):
        index, tile = zip(*numbered, strict=True)
        grids, references = [], []
        for array, own_edges, box in zip(inputs, edges, call.reads(tile, range(len(tile))), strict=True):
            pieces = list(map(_pieces, own_edges, box))
            grids.append(tuple(map(len, pieces)))
            references += [_reference(graph, array, piece) for piece in itertools.product(*pieces)]
        graph.add((graph.name, *index), _compute, recipe, tile, grids, results, *references)
    return graph.results([[len(one.kept) for one in axis] for axis in segments], metas)


def _pieces(edges: list[int], span: range) -> list[Piece]:
    """Of the chunks that a span meets."""
    chunks = range(bisect.bisect_right(edges, span.start) - 1, bisect.bisect_left(edges, span.stop))
    return [
        (chunk, max(span.start - edges[chunk], 0), min(span.stop, edges[chunk + 1]) - edges[chunk])
        for chunk in chunks
        if edges[chunk] < edges[chunk + 1]
    ]


def _reference(graph: Graph, array: Array, piece: tuple[Piece, ...]) -> Any:
    """A halo is cut out by a task of its own, so that only it travels, and its chunk can be let go."""
    chunk = TaskRef((array.name, *(number for number, _, _ in piece)))
    if all(stop - start == sizes[number] for (number, start, stop), sizes in zip(piece, array.chunks, strict=True)):
        return chunk
    key = (f"halo-{graph.name}-{array.name}", *itertools.chain(*piece))
    return graph.add(key, _crop, chunk, tuple(slice(start, stop) for _, start, stop in piece))


def _crop(array: Array, slices: tuple[slice, ...]) -> Array:
    part = array[slices]
    return array if part.shape == array.shape else part.copy(order="K")


def _compute(recipe: Recipe, tile: Tile, grids: list[Grid], dtypes: list[DType], *pieces: Array) -> Any:
    remaining, kept = iter(pieces), tuple(slice(one.kept.start, one.kept.stop) for one in tile)

    def join(name: str, grid: Grid) -> Array:
        if not grid:
            return as_declared(name, recipe.dtypes[name], next(remaining))
        parts = [join(name, grid[1:]) for _ in range(grid[0])]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, -len(grid))

    cache = Cache(0) if any(one.boundaries for one in tile) else CACHE  # those serve this task alone
    own = recipe._replace(options=with_cells_of(tile, recipe.options))
    tiles = as_tuple(own.run(*map(join, recipe.dtypes, grids), cache=cache))
    # A tile's own cells may all be small enough for narrower winners.
    results = [_crop(one, kept).astype(dtype, copy=False) for one, dtype in zip(tiles, dtypes, strict=True)]
    return results if len(results) > 1 else results[0]
