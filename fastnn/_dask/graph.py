"""What the graphs of all operations share."""

from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from fastnn._core.backend import Array
from fastnn._cpu.runtime import threads
from fastnn._devices import adopt, adopt_all
from fastnn._ops.call import Operation, Options
from fastnn._ops.execution import CACHE, Cache

Graph = dict[Any, Any]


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
