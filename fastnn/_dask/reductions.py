"""Reductions as graphs. Each chunk hands on its accumulator's state, and a tree of tasks joins those."""

import itertools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.base import tokenize
from dask.task_spec import Task, TaskRef

from fastnn._core import masks
from fastnn._core.arguments import Shape, as_tuple
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType
from fastnn._core.meaning import is_masked
from fastnn._dask.chunks import as_declared
from fastnn._dask.graph import Graph, alone, as_array, on_one_device, run
from fastnn._ops.local import spans
from fastnn._ops.reduce import JoinStates, Reduce, ReduceWhere

_FAN_IN = 8


class Partial(NamedTuple):
    values: Any  # states, or at the root the results
    has_values: Array | None  # whether any value was, for each result; None where no chunk is masked


@dataclass(frozen=True)
class Tree:
    """The tasks of one call. A masked chunk's mask is one more `where`."""

    name: str
    axes: tuple[int, ...]
    dtype: DType
    skipna: bool
    ddof: float
    is_joined: bool  # or else each chunk has all the values of its results, and gives those
    x_name: str  # these four are of the first input, as it is declared
    x_dtype: DType
    may_be_masked: bool
    is_masked: bool

    def leaf(self, within: tuple[Shape, Shape] | None, x: Array, *where: Array) -> Partial:
        x = as_declared(self.x_name, self.x_dtype, x, self.may_be_masked, may_float=self.dtype.kind not in "biu")
        where, has_values = tuple(as_declared("where", np.dtype(bool), one) for one in where), None
        if self.is_masked or is_masked(x):
            keep = masks.kept(np.ma.asanyarray(x), where[0] if where else None, self.skipna)
            x, where = np.asarray(x), (keep,)
            has_values = run(Reduce, ("any", self.axes, False, None), np.broadcast_to(keep, x.shape)).ravel()
        options = (self.name, self.axes, False, self.dtype, self.skipna, self.ddof, self.is_joined, within)
        values = run(ReduceWhere if where else Reduce, options, *on_one_device(x, *where))
        return Partial(values.reshape(len(values), -1) if self.is_joined else values, has_values)

    def branch(self, is_root: bool, *partials: Partial) -> Partial:
        states, flags = zip(*partials, strict=True)
        values = run(JoinStates, (self.x_dtype, self.name, self.dtype, self.ddof, is_root), np.stack(states))
        return Partial(values, None if any(one is None for one in flags) else np.any(flags, 0))


def _results(shape: Shape, root: Partial) -> Any:
    values = [one.reshape(shape) for one in as_tuple(root.values)]
    results = [
        one[()] if root.has_values is None else masks.masked(one, root.has_values.reshape(shape)) for one in values
    ]
    return tuple(results) if len(results) == 2 else results[0]


def _chunked_like(x: Array, mask: Array) -> Array:
    """The mask keeps its length of 1 along any axis on which it is broadcast."""
    mask = mask[(None,) * (x.ndim - mask.ndim)]
    return mask.rechunk(tuple((1,) if n == 1 else sizes for n, sizes in zip(mask.shape, x.chunks, strict=True)))


def reduce(call: Reduce, arrays: list[Array], *metas: Array) -> Any:
    x = arrays[0]
    filled = [[number for number, size in enumerate(sizes) if size] for sizes in x.chunks]
    is_joined = any(len(filled[axis]) > 1 for axis in call.axes)
    declared = call.names[0], x.dtype, call.honours_masks, is_masked(x._meta)
    tree = Tree(call.name, call.axes, call.dtype, call.skipna, call.ddof, is_joined, *declared)
    wheres = [_chunked_like(x, mask) for mask in arrays[1:]]
    name = f"reduce_{call.name}-{tokenize([array.name for array in arrays], repr(tree), call.shape)}"
    starts = [[span.start for span in spans(sizes)] for sizes in x.chunks]
    result_axes = sorted(call.result_axes)
    chunks = [(1,) if axis in call.axes else [size for size in x.chunks[axis] if size] for axis in result_axes]
    graph: Graph = {}

    def add(key: tuple[Any, ...], *task: Any) -> Any:
        graph[key] = Task(key, alone, *task)
        return TaskRef(key)

    def leaf(block: tuple[int, ...]) -> Any:
        # Chunks of one shape share their prepared call, unless it depends on where they lie.
        within = (x.shape, tuple(map(operator.getitem, starts, block))) if call.reduction.finds_place else None
        inputs = [TaskRef((x.name, *block))]
        for mask in wheres:
            own_block = (number if length > 1 else 0 for number, length in zip(block, mask.shape, strict=True))
            inputs.append(TaskRef((mask.name, *own_block)))
        return add((f"leaf-{name}", *block), tree.leaf, within, *inputs)

    for index in itertools.product(*(range(len(sizes)) for sizes in chunks)):
        along = dict(zip(result_axes, index, strict=True))
        blocks = [numbers if axis in call.axes else [numbers[along[axis]]] for axis, numbers in enumerate(filled)]
        level = list(map(leaf, itertools.product(*blocks)))
        while (count := len(level)) > 1:
            is_root = count <= _FAN_IN
            level = [
                add((f"join-{name}", *index, count, i), tree.branch, is_root, *level[i : i + _FAN_IN])
                for i in range(0, count, _FAN_IN)
            ]
        add((name, *index), _results, tuple(sizes[i] for sizes, i in zip(chunks, index, strict=True)), level[0])
    roots = as_array(name, graph, chunks, [x, *wheres], metas[0])
    if call.second is None:
        return (
            roots if result_axes == call.result_axes else roots.transpose([*map(result_axes.index, call.result_axes)])
        )
    return tuple(roots.map_blocks(operator.getitem, number, meta=meta) for number, meta in enumerate(metas))
