"""Reductions as graphs: a tree of tasks for each chunk of the result."""

import itertools
import operator
from typing import Any

from dask.base import tokenize
from dask.task_spec import Task, TaskRef

from fastnn._core.backend import Array
from fastnn._dask.graph import Graph, alone, as_array
from fastnn._dask.trees import tree_for
from fastnn._ops.cuts import spans
from fastnn._ops.reduce import Reduce

_FAN_IN = 8


def _chunked_like(x: Array, mask: Array) -> Array:
    """The mask keeps its length of 1 along any axis on which it is broadcast."""
    mask = mask[(None,) * (x.ndim - mask.ndim)]
    return mask.rechunk(tuple((1,) if n == 1 else sizes for n, sizes in zip(mask.shape, x.chunks, strict=True)))


def reduce(call: Reduce, arrays: list[Array], *metas: Array) -> Any:
    x, tree = arrays[0], tree_for(call)
    masks = [_chunked_like(x, mask) for mask in arrays[1:]]
    name = f"reduce_{call.operator}-{tokenize([array.name for array in arrays], repr(tree), call.shape)}"
    starts = [[span.start for span in spans(sizes)] for sizes in x.chunks]
    filled = [[number for number, size in enumerate(sizes) if size] for sizes in x.chunks]
    chunks = [(1,) if axis in call.axes else [size for size in x.chunks[axis] if size] for axis in call.result_axes]
    graph: Graph = {}

    def add(key: tuple[Any, ...], *task: Any) -> Any:
        graph[key] = Task(key, alone, *task)
        return TaskRef(key)

    def leaf(block: tuple[int, ...]) -> Any:
        origin = tuple(map(operator.getitem, starts, block))
        own = [TaskRef((mask.name, *(i * (n > 1) for i, n in zip(block, mask.shape, strict=True)))) for mask in masks]
        return add((f"leaf-{name}", *block), tree.start, origin, TaskRef((x.name, *block)), *own)

    for index in itertools.product(*(range(len(sizes)) for sizes in chunks)):
        place = dict(zip(call.result_axes, index, strict=True))
        blocks = [numbers if axis in call.axes else [numbers[place[axis]]] for axis, numbers in enumerate(filled)]
        partials = list(map(leaf, itertools.product(*blocks)))
        while len(partials) > _FAN_IN:
            partials = [
                add((f"branch-{name}", *index, len(partials), start), tree.branch, *partials[start : start + _FAN_IN])
                for start in range(0, len(partials), _FAN_IN)
            ]
        add((name, *index), tree.root, tuple(sizes[i] for sizes, i in zip(chunks, index, strict=True)), *partials)
    roots = as_array(name, graph, chunks, [x, *masks], metas[0])
    if call.second is None:
        return roots
    return tuple(roots.map_blocks(operator.getitem, number, meta=meta) for number, meta in enumerate(metas))
