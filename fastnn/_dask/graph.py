"""Graphs in which each chunk of the result is computed from one box of each input, however those are chunked."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from fastnn._core.backend import Array
from fastnn._core.dtypes import DType
from fastnn._cpu.runtime import threads
from fastnn._dask.chunks import as_declared
from fastnn._devices import adopt, adopt_all
from fastnn._ops.call import Operation, Options
from fastnn._ops.execution import CACHE, Cache

Graph = dict[Any, Any]


class Step(NamedTuple):
    """One chunk of the result, along one axis."""

    reads: tuple[range | None, ...]  # of each input; None if that has no such axis
    kept: range  # of what the function returns
    detail: Any = None  # for the function


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a task on the one thread that the scheduler gave it."""
    before = threads.set_team(1)
    try:
        with np.errstate(all="ignore"):
            return function(*arguments)
    finally:
        threads.set_team(before)


def run(operation: Operation, options: Options, *chunks: Array, cache: Cache = CACHE) -> Array:
    backend, inputs = adopt_all(operation.names, chunks)
    return cache.run(backend, operation, inputs, options, None, True)


def on_one_device(*chunks: Array) -> list[Array]:
    """A NumPy operand that was mixed in joins chunks that are on a GPU."""
    resident = next((chunk for chunk in chunks if type(chunk) is not np.ndarray), chunks[0])
    return [adopt("x", resident)[0].beside(resident, one) if type(one) is np.ndarray else one for one in chunks]


def as_array(name: str, graph: Graph, chunks: Sequence[Sequence[int]], inputs: Sequence[Array], meta: Array) -> Array:
    return da.Array(HighLevelGraph.from_collections(name, graph, inputs), name, tuple(map(tuple, chunks)), meta=meta)


def by_boxes(
    label: str,
    function: Callable[..., Array],
    names: Sequence[str],
    inputs: Sequence[Array],
    steps: Sequence[Sequence[Step]],
    meta: Array,
) -> Array:
    """Each task calls ``function(details, *boxes)``, with one detail for each axis."""
    name = f"{label}-{tokenize(function, steps, [array.name for array in inputs])}"
    edges = [[list(itertools.accumulate(chunks, initial=0)) for chunks in array.chunks] for array in inputs]
    declared = [(own, array.dtype) for own, array in zip(names, inputs, strict=True)]
    graph: Graph = {}
    for numbered in itertools.product(*map(enumerate, steps)):
        index, own = zip(*numbered, strict=True)
        grids, pieces = [], []
        for number, array in enumerate(inputs):
            box = [read for step in own if (read := step.reads[number]) is not None]
            cuts = list(map(_cut, edges[number], box))
            grids.append(tuple(map(len, cuts)))
            pieces += [_piece(graph, name, number, array, parts) for parts in itertools.product(*cuts)]
        graph[name, *index] = Task((name, *index), alone, _compute, function, _Recipe(own, grids, declared), *pieces)
    return as_array(name, graph, [[len(step.kept) for step in axis] for axis in steps], inputs, meta)


def _cut(edges: list[int], span: range) -> list[tuple[int, int, int]]:
    """The chunks that a span meets, each with the start and stop of the part that it takes."""
    chunks = range(bisect.bisect_right(edges, span.start) - 1, bisect.bisect_left(edges, span.stop))
    return [
        (chunk, max(span.start - edges[chunk], 0), min(span.stop, edges[chunk + 1]) - edges[chunk])
        for chunk in chunks
        if edges[chunk] < edges[chunk + 1]
    ]


def _piece(graph: Graph, name: str, number: int, array: Array, parts: tuple[tuple[int, int, int], ...]) -> Any:
    """A halo is cut out by a task of its own, so that only it travels, and its chunk can be let go."""
    chunk = TaskRef((array.name, *(part[0] for part in parts)))
    if all(stop - start == sizes[i] for (i, start, stop), sizes in zip(parts, array.chunks, strict=True)):
        return chunk
    key = (f"halo-{number}-{name}", *itertools.chain(*parts))
    graph[key] = Task(key, _crop, chunk, tuple(slice(start, stop) for _, start, stop in parts))
    return TaskRef(key)


def _crop(array: Array, slices: tuple[slice, ...]) -> Array:
    part = array[slices]
    return array if part.shape == array.shape else part.copy(order="K")


class _Recipe(NamedTuple):
    steps: tuple[Step, ...]
    grids: list[tuple[int, ...]]  # for each input, how many pieces it comes in along each axis
    declared: list[tuple[str, DType]]  # each input's name and dtype


def _compute(function: Callable[..., Array], recipe: _Recipe, *pieces: Array) -> Array:
    remaining = iter(pieces)

    def join(declared: tuple[str, DType], grid: tuple[int, ...], axis: int = 0) -> Array:
        if axis == len(grid):
            return as_declared(*declared, next(remaining))
        parts = [join(declared, grid, axis + 1) for _ in range(grid[axis])]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)

    boxes = on_one_device(*map(join, recipe.declared, recipe.grids))
    result = function([step.detail for step in recipe.steps], *boxes)
    return _crop(result, tuple(slice(step.kept.start, step.kept.stop) for step in recipe.steps))
