"""What the graphs of all operations share."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from fastnn._core.backend import Array
from fastnn._cpu.runtime import threads


class Graph:
    """The tasks of one call. `settings` are all that sets them apart from other tasks on the same inputs."""

    def __init__(self, label: str, inputs: Sequence[Array], *settings: Any) -> None:
        self.name, self.inputs = f"{label}-{tokenize([one.name for one in inputs], settings)}", inputs
        self.tasks: dict[Any, Any] = {}

    def add(self, key: tuple[Any, ...], function: Callable[..., Any], *arguments: Any) -> Any:
        self.tasks[key] = Task(key, _alone, function, *arguments)
        return TaskRef(key)

    def results(self, chunks: Sequence[Sequence[int]], metas: Sequence[Array]) -> Any:
        """An array, or with two metas a pair: each chunk's task then gives a pair."""
        graph = HighLevelGraph.from_collections(self.name, self.tasks, self.inputs)
        array = da.Array(graph, self.name, tuple(map(tuple, chunks)), meta=metas[0])
        if len(metas) == 1:
            return array
        return tuple(array.map_blocks(operator.getitem, number, meta=meta) for number, meta in enumerate(metas))


def _alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a task on the one thread that the scheduler gave it."""
    before = threads.set_team(1)
    try:
        with np.errstate(all="ignore"):
            return function(*arguments)
    finally:
        threads.set_team(before)


def chunked_like(x: Array, other: Array) -> Array:
    """It keeps its length of 1 along any axis on which it is broadcast."""
    other = other[(None,) * (x.ndim - other.ndim)]
    return other.rechunk(tuple((1,) if n == 1 else sizes for n, sizes in zip(other.shape, x.chunks, strict=True)))


def chunk_beside(array: Array, block: tuple[int, ...]) -> Any:
    """Of an array that is chunked like x, after any first axis of its own."""
    numbers = (0,) * (array.ndim - len(block)) + block
    return TaskRef((array.name, *(number if n > 1 else 0 for number, n in zip(numbers, array.shape, strict=True))))
