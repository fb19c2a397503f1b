"""Reductions as trees. Partial results stay wide, and are rounded to the result's dtype once, at the root."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from dask.base import tokenize
from dask.task_spec import Task, TaskRef

import fastnn
from fastnn._arguments import Shape
from fastnn._backend import Array
from fastnn._dask.graph import Graph, alone, as_array
from fastnn._dtypes import DType, Kind, element_of
from fastnn._plans import Operator
from fastnn._reduce import ReduceCall

_FAN_IN = 8


class Tree(NamedTuple):
    """The steps of one reduction. A partial norm is a norm, so it is scaled by nature."""

    operator: Operator
    axes: tuple[int, ...]
    terms: int
    wide: DType | None  # for the operators that take a dtype
    dtype: DType

    def apply(self, operator: Operator, values: Array, axis: Any, dtype: DType | None) -> Array:
        function = getattr(
            fastnn, "reduce_euclidean_norm" if operator == Operator.NORM else f"reduce_{operator.name.lower()}"
        )
        return function(values, axis, **({} if self.wide is None else {"dtype": dtype}))[...]

    def leaf(self, chunk: Array) -> Array:
        if self.operator != Operator.MEAN:
            return self.apply(self.operator, chunk, self.axes, self.wide)
        # The sum gives the exact mean of whole numbers. The chunk's share of the mean is for when a sum overflows.
        total = self.apply(Operator.SUM, chunk, self.axes, self.wide)
        if np.isfinite(total).all():
            return np.stack([total, total / self.terms])
        weight = math.prod(chunk.shape[axis] for axis in self.axes) / self.terms
        with np.errstate(invalid="ignore"):
            return np.stack([total, self.apply(Operator.MEAN, chunk, self.axes, self.wide) * weight])

    def branch(self, *partials: Array) -> Array:
        return self.apply(
            Operator.SUM if self.operator == Operator.MEAN else self.operator, np.stack(partials), 0, self.wide
        )

    def root(self, shape: Shape, *partials: Array) -> Array:
        result = self.branch(*partials)
        if self.operator == Operator.MEAN:
            with np.errstate(invalid="ignore"):
                result = np.where(np.isfinite(result[0]), result[0] / self.terms, result[1])
        return (result if self.wide is None else self.apply(Operator.SUM, result, (), self.dtype)).reshape(shape)


def _wide_dtype(call: ReduceCall) -> DType | None:
    if call.operator >= Operator.MIN:
        return None
    kind = element_of("the result", call.dtype).kind
    if kind <= Kind.INTEGER:
        return call.dtype  # wrapping loses nothing on the way
    return np.dtype(
        np.complex128 if call.source.kind == Kind.COMPLEX and call.operator != Operator.NORM else np.float64
    )


def reduce(call: ReduceCall, x: Array, meta: Array) -> Array:
    tree = Tree(call.operator, tuple(sorted(call.axes)), call.count, _wide_dtype(call), call.dtype)
    name = f"reduce_{call.operator.name.lower()}-{tokenize(x.name, tree.axes, call.shape, str(call.dtype))}"
    filled = [[number for number, size in enumerate(sizes) if size] for sizes in x.chunks]
    chunks = [(1,) if axis in call.axes else [size for size in x.chunks[axis] if size] for axis in call.result_axes]
    graph: Graph = {}

    def add(key: tuple[Any, ...], *task: Any) -> Any:
        graph[key] = Task(key, alone, *task)
        return TaskRef(key)

    for index in itertools.product(*(range(len(sizes)) for sizes in chunks)):
        place = dict(zip(call.result_axes, index, strict=True))
        blocks = [numbers if axis in call.axes else [numbers[place[axis]]] for axis, numbers in enumerate(filled)]
        partials = [
            add((f"leaf-{name}", *block), tree.leaf, TaskRef((x.name, *block))) for block in itertools.product(*blocks)
        ]
        while len(partials) > _FAN_IN:
            partials = [
                add((f"branch-{name}", *index, len(partials), start), tree.branch, *partials[start : start + _FAN_IN])
                for start in range(0, len(partials), _FAN_IN)
            ]
        add((name, *index), tree.root, tuple(sizes[i] for sizes, i in zip(chunks, index, strict=True)), *partials)
    return as_array(name, graph, chunks, [x], meta)
