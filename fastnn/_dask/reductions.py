"""Reductions as graphs. Each chunk hands on its accumulator's state, and a tree of tasks joins those.

A quantile has no state, so each of its slices is gathered into one chunk.
"""

import itertools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import TaskRef

from fastnn._core.arguments import Shape, as_tuple
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType
from fastnn._core.meaning import is_masked
from fastnn._dask.chunks import Recipe, as_declared
from fastnn._dask.graph import Graph, chunk_beside, chunked_like
from fastnn._devices import run
from fastnn._masked import masked, reduce_unmasked
from fastnn._ops.over_axes import OverAxes
from fastnn._ops.reduce import JoinStates, Reduce

_FAN_IN, _LEAST_GATHERED_BYTES = 8, 8 << 20


class Partial(NamedTuple):
    values: Any  # states, or at the root the results
    has_values: Array | None  # whether any value was, for each result; None where no chunk is masked


class Tree(NamedTuple):
    """The tasks of one call."""

    recipe: Recipe
    dtype: DType  # of the result
    is_joined: bool  # or else each chunk has all the values of its results, and gives those
    is_masked: bool  # as x is declared

    def leaf(self, within: tuple[Shape, Shape] | None, *chunks: Array) -> Partial:
        inputs, has_values = {}, None
        for (name, dtype), chunk in zip(self.recipe.dtypes.items(), chunks, strict=True):
            may_float = name == "weights" or (name != "where" and self.dtype.kind not in "biu")
            inputs[name] = as_declared(name, dtype, chunk, may_be_masked=name == "x", may_float=may_float)
        recipe = self.recipe._replace(options=(*self.recipe.options, True, within)) if self.is_joined else self.recipe
        if self.is_masked or is_masked(inputs.get("x")):
            values, has_values = reduce_unmasked(recipe.operation, inputs, recipe.options)
        else:
            values = recipe.run(*inputs.values())
        return Partial(values.reshape(len(values), -1) if self.is_joined else values, has_values)

    def branch(self, is_root: bool, *partials: Partial) -> Partial:
        states, flags = zip(*partials, strict=True)
        (name, *_, ddof), (source, *_) = self.recipe.options, self.recipe.dtypes.values()
        values = run(JoinStates, {"states": np.stack(states)}, (name, source, self.dtype, ddof, is_root))
        return Partial(values, None if any(one is None for one in flags) else np.any([*map(np.ravel, flags)], 0))


def _results(front: Shape, shape: Shape, root: Partial) -> Any:
    values = [one.reshape(front + shape) for one in as_tuple(root.values)]
    results = [one[()] if root.has_values is None else masked(one, root.has_values.reshape(shape)) for one in values]
    return results if len(results) > 1 else results[0]


def _with_whole_slices(x: Array, axes: tuple[int, ...]) -> Array:
    """Other axes are cut further, so that chunks keep their size. Dask rechunks 32 axes at most."""
    if all(x.numblocks[axis] == 1 for axis in axes):
        return x
    sizes = tuple(-1 if axis in axes else "auto" for axis, length in enumerate(x.shape) if length != 1)
    limit = max(math.prod(x.chunksize) * x.itemsize, _LEAST_GATHERED_BYTES)
    long = x[tuple(0 if length == 1 else slice(None) for length in x.shape)].rechunk(sizes, block_size_limit=limit)
    return long[tuple(None if length == 1 else slice(None) for length in x.shape)]


def reduce(call: OverAxes, arrays: list[Array], metas: list[Array]) -> Any:
    if isinstance(call, Reduce):
        x, recipe = arrays[0], Recipe.of(call)._replace(operation=Reduce)
        finds_place, returns_states = call.reduction.finds_place, call.returns_states
    else:
        x, recipe = _with_whole_slices(arrays[0], call.axes), Recipe.of(call)
        finds_place = returns_states = False
    arrays = [x, *(chunked_like(x, one) for one in arrays[1:])]
    filled = [[number for number, size in enumerate(sizes) if size] for sizes in x.chunks]
    is_joined = returns_states or any(len(filled[axis]) > 1 for axis in call.axes)
    tree = Tree(recipe, call.dtype, is_joined, is_masked(x._meta))
    graph, result_axes = Graph(f"reduce_{call.name}", arrays, repr(tree), call.shape), sorted(call.result_axes)
    starts = [list(itertools.accumulate(sizes, initial=0)) for sizes in x.chunks]
    chunks = [(1,) if axis in call.axes else [size for size in x.chunks[axis] if size] for axis in result_axes]

    def leaf(block: tuple[int, ...]) -> Any:
        # Chunks of one shape share their prepared call, unless it depends on where they lie.
        within = (x.shape, tuple(map(operator.getitem, starts, block))) if finds_place else None
        inputs = [TaskRef((x.name, *block)), *(chunk_beside(other, block) for other in arrays[1:])]
        return graph.add((f"leaf-{graph.name}", *block), tree.leaf, within, *inputs)

    for index in itertools.product(*(range(len(sizes)) for sizes in chunks)):
        along = dict(zip(result_axes, index, strict=True))
        blocks = [numbers if axis in call.axes else [numbers[along[axis]]] for axis, numbers in enumerate(filled)]
        level = list(map(leaf, itertools.product(*blocks)))
        while (count := len(level)) > 1:
            is_root = count <= _FAN_IN and not returns_states
            level = [
                graph.add((f"join-{graph.name}", *index, count, i), tree.branch, is_root, *level[i : i + _FAN_IN])
                for i in range(0, count, _FAN_IN)
            ]
        shape = tuple(map(operator.getitem, chunks, index))
        graph.add((graph.name, *(0 for _ in call.front), *index), _results, call.front, shape, level[0])
    results = graph.results([*zip(call.front), *chunks], metas)
    if result_axes == call.result_axes:
        return results
    return results.transpose([*map(result_axes.index, call.result_axes)])
