"""Reductions as graphs. Each chunk hands on its accumulator's state, and a tree of tasks joins those.

A quantile has no state, so each of its slices is gathered into one chunk.
"""

import itertools
import math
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
from fastnn._ops.call import Operation, Options
from fastnn._ops.local import spans
from fastnn._ops.over_axes import OverAxes, taking
from fastnn._ops.reduce import JoinStates, Reduce

_FAN_IN, _LEAST_GATHERED_BYTES = 8, 8 << 20


class Partial(NamedTuple):
    values: Any  # states, or at the root the results
    has_values: Array | None  # whether any value was, for each result; None where no chunk is masked


@dataclass(frozen=True)
class Tree:
    """The tasks of one call. A masked chunk's mask is one more `where`."""

    operation: Operation
    options: Options
    operands: dict[str, DType]  # those after the first input
    axes: tuple[int, ...]
    dtype: DType
    skipna: bool
    is_joined: bool  # or else each chunk has all the values of its results, and gives those
    x_name: str  # these four are of the first input, as it is declared
    x_dtype: DType
    may_be_masked: bool
    is_masked: bool

    def leaf(self, within: tuple[Shape, Shape] | None, x: Array, *others: Array) -> Partial:
        x = as_declared(self.x_name, self.x_dtype, x, self.may_be_masked, may_float=self.dtype.kind not in "biu")
        pairs, has_values = zip(self.operands.items(), others, strict=True), None
        operands = {name: as_declared(name, dtype, one, may_float=name == "weights") for (name, dtype), one in pairs}
        if self.is_masked or is_masked(x):
            x, operands = np.asarray(x), masks.with_mask(np.ma.asanyarray(x), operands, self.skipna)
            keep = np.broadcast_to(operands["where"], x.shape)
            has_values = run(Reduce, ("any", self.axes, False, None), keep).ravel()
        options = (*self.options, True, within) if self.is_joined else self.options
        values = run(taking(self.operation, *operands), options, *on_one_device(x, *operands.values()))
        return Partial(values.reshape(len(values), -1) if self.is_joined else values, has_values)

    def branch(self, is_root: bool, *partials: Partial) -> Partial:
        states, flags = zip(*partials, strict=True)
        name, *_, ddof = self.options
        values = run(JoinStates, (self.x_dtype, name, self.dtype, ddof, is_root), np.stack(states))
        return Partial(values, None if any(one is None for one in flags) else np.any(flags, 0))


def _results(front: Shape, shape: Shape, root: Partial) -> Any:
    values = [one.reshape(front + shape) for one in as_tuple(root.values)]
    results = [
        one[()] if root.has_values is None else masks.masked(one, root.has_values.reshape(shape)) for one in values
    ]
    return tuple(results) if len(results) == 2 else results[0]


def chunked_like(x: Array, other: Array) -> Array:
    """It keeps its length of 1 along any axis on which it is broadcast."""
    other = other[(None,) * (x.ndim - other.ndim)]
    return other.rechunk(tuple((1,) if n == 1 else sizes for n, sizes in zip(other.shape, x.chunks, strict=True)))


def chunk_beside(array: Array, block: tuple[int, ...]) -> Any:
    """Of an array that is chunked like x, after any first axis of its own."""
    numbers = (0,) * (array.ndim - len(block)) + block
    return TaskRef((array.name, *(number if n > 1 else 0 for number, n in zip(numbers, array.shape, strict=True))))


def _with_whole_slices(x: Array, axes: tuple[int, ...]) -> Array:
    """Other axes are cut further, so that chunks keep their size. Dask rechunks 32 axes at most."""
    if all(x.numblocks[axis] == 1 for axis in axes):
        return x
    sizes = tuple(-1 if axis in axes else "auto" for axis, length in enumerate(x.shape) if length != 1)
    limit = max(math.prod(x.chunksize) * x.itemsize, _LEAST_GATHERED_BYTES)
    long = x[tuple(0 if length == 1 else slice(None) for length in x.shape)].rechunk(sizes, block_size_limit=limit)
    return long[tuple(None if length == 1 else slice(None) for length in x.shape)]


def reduce(call: OverAxes, arrays: list[Array], *metas: Array) -> Any:
    x = arrays[0] if isinstance(call, Reduce) else _with_whole_slices(arrays[0], call.axes)
    finds_place = isinstance(call, Reduce) and call.reduction.finds_place
    filled = [[number for number, size in enumerate(sizes) if size] for sizes in x.chunks]
    returns_states = isinstance(call, Reduce) and call.returns_states
    is_joined = returns_states or any(len(filled[axis]) > 1 for axis in call.axes)
    declared = call.names[0], x.dtype, call.honours_masks, is_masked(x._meta)
    others = [chunked_like(x, one) for one in arrays[1:]]
    operands = {name: one.dtype for name, one in zip(call.names[1:], others, strict=True)}
    dtype = call.chunk_options[3] if returns_states else call.dtype
    tree = Tree(call.alone, call.chunk_options, operands, call.axes, dtype, call.skipna, is_joined, *declared)
    name = f"reduce_{call.name}-{tokenize([array.name for array in (x, *others)], repr(tree), call.shape)}"
    starts = [[span.start for span in spans(sizes)] for sizes in x.chunks]
    result_axes = sorted(call.result_axes)
    chunks = [(1,) if axis in call.axes else [size for size in x.chunks[axis] if size] for axis in result_axes]
    graph: Graph = {}

    def add(key: tuple[Any, ...], *task: Any) -> Any:
        graph[key] = Task(key, alone, *task)
        return TaskRef(key)

    def leaf(block: tuple[int, ...]) -> Any:
        # Chunks of one shape share their prepared call, unless it depends on where they lie.
        within = (x.shape, tuple(map(operator.getitem, starts, block))) if finds_place else None
        inputs = [TaskRef((x.name, *block)), *(chunk_beside(other, block) for other in others)]
        return add((f"leaf-{name}", *block), tree.leaf, within, *inputs)

    for index in itertools.product(*(range(len(sizes)) for sizes in chunks)):
        along = dict(zip(result_axes, index, strict=True))
        blocks = [numbers if axis in call.axes else [numbers[along[axis]]] for axis, numbers in enumerate(filled)]
        level = list(map(leaf, itertools.product(*blocks)))
        while (count := len(level)) > 1:
            is_root = count <= _FAN_IN and not returns_states
            level = [
                add((f"join-{name}", *index, count, i), tree.branch, is_root, *level[i : i + _FAN_IN])
                for i in range(0, count, _FAN_IN)
            ]
        shape = tuple(sizes[i] for sizes, i in zip(chunks, index, strict=True))
        add((name, *(0 for _ in call.front), *index), _results, call.front, shape, level[0])
    roots = as_array(name, graph, [*zip(call.front), *chunks], [x, *others], metas[0])
    if call.second is None:
        return (
            roots if result_axes == call.result_axes else roots.transpose([*map(result_axes.index, call.result_axes)])
        )
    return tuple(roots.map_blocks(operator.getitem, number, meta=meta) for number, meta in enumerate(metas))
