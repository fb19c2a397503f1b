"""Reductions as graphs: a tree of tasks for each chunk of the result."""

import itertools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.base import tokenize
from dask.task_spec import Task, TaskRef

from fastnn._core import masks
from fastnn._core.arguments import Shape
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType
from fastnn._core.meaning import is_masked
from fastnn._core.plans import Operator
from fastnn._dask.chunks import as_declared
from fastnn._dask.graph import Graph, alone, as_array, on_one_device
from fastnn._dask.trees import Chunk, Tree, tree_for
from fastnn._ops.local import spans
from fastnn._ops.reduce import Reduce

_FAN_IN = 8


class Partial(NamedTuple):
    state: Any
    is_left: Array | None  # whether any value was, for each result; None where no chunk is masked


@dataclass(frozen=True)
class Tasks:
    """A tree's steps, with a masked chunk's mask as one more `where`."""

    tree: Tree
    name: str  # these four are of the first input, as it is declared
    dtype: DType
    may_be_masked: bool
    is_masked: bool

    def leaf(self, origin: Shape, x: Array, *where: Array) -> Partial:
        x = as_declared(self.name, self.dtype, x, self.may_be_masked, may_float=self.tree.work.kind in "fc")
        where = tuple(as_declared("where", np.dtype(bool), one) for one in where)
        if not (self.is_masked or is_masked(x)):
            return Partial(self.tree.leaf(Chunk(origin, *on_one_device(x, *where))), None)
        x = np.ma.asanyarray(x)
        keep = np.broadcast_to(masks.kept(x, where[0] if where else None, self.tree.skipna), x.shape)
        (is_left,) = self.tree.fold(Operator.ANY, Chunk(origin, keep))
        return Partial(self.tree.leaf(Chunk(origin, np.asarray(x), keep)), is_left)

    def branch(self, *partials: Partial) -> Partial:
        states, flags = zip(*partials, strict=True)
        is_left = None if any(one is None for one in flags) else np.any(flags, 0)
        return Partial(self.tree.branch(*states), is_left)

    def root(self, shape: Shape, *partials: Partial) -> Any:
        state, is_left = self.branch(*partials)
        results = tuple(
            one.reshape(shape)[()] if is_left is None else masks.masked(one.reshape(shape), is_left.reshape(shape))
            for one in self.tree.results(state)
        )
        return results if len(results) == 2 else results[0]


def _chunked_like(x: Array, mask: Array) -> Array:
    """The mask keeps its length of 1 along any axis on which it is broadcast."""
    mask = mask[(None,) * (x.ndim - mask.ndim)]
    return mask.rechunk(tuple((1,) if n == 1 else sizes for n, sizes in zip(mask.shape, x.chunks, strict=True)))


def reduce(call: Reduce, arrays: list[Array], *metas: Array) -> Any:
    x = arrays[0]
    tasks = Tasks(tree_for(call), call.names[0], x.dtype, call.honours_masks, is_masked(x._meta))
    wheres = [_chunked_like(x, mask) for mask in arrays[1:]]
    name = f"reduce_{call.operator}-{tokenize([array.name for array in arrays], repr(tasks), call.shape)}"
    starts = [[span.start for span in spans(sizes)] for sizes in x.chunks]
    filled = [[number for number, size in enumerate(sizes) if size] for sizes in x.chunks]
    chunks = [(1,) if axis in call.axes else [size for size in x.chunks[axis] if size] for axis in call.result_axes]
    graph: Graph = {}

    def add(key: tuple[Any, ...], *task: Any) -> Any:
        graph[key] = Task(key, alone, *task)
        return TaskRef(key)

    def leaf(block: tuple[int, ...]) -> Any:
        origin = tuple(map(operator.getitem, starts, block))
        own = [TaskRef((mask.name, *(i * (n > 1) for i, n in zip(block, mask.shape, strict=True)))) for mask in wheres]
        return add((f"leaf-{name}", *block), tasks.leaf, origin, TaskRef((x.name, *block)), *own)

    for index in itertools.product(*(range(len(sizes)) for sizes in chunks)):
        place = dict(zip(call.result_axes, index, strict=True))
        blocks = [numbers if axis in call.axes else [numbers[place[axis]]] for axis, numbers in enumerate(filled)]
        partials = list(map(leaf, itertools.product(*blocks)))
        while len(partials) > _FAN_IN:
            partials = [
                add((f"branch-{name}", *index, len(partials), start), tasks.branch, *partials[start : start + _FAN_IN])
                for start in range(0, len(partials), _FAN_IN)
            ]
        add((name, *index), tasks.root, tuple(sizes[i] for sizes, i in zip(chunks, index, strict=True)), *partials)
    roots = as_array(name, graph, chunks, [x, *wheres], metas[0])
    if call.second is None:
        return roots
    return tuple(roots.map_blocks(operator.getitem, number, meta=meta) for number, meta in enumerate(metas))
