"""Fractional max and average pooling, and their gradients."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastnn._core import dtypes
from fastnn._core.arguments import Shape, flag
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import REALS, DType, Element, Kind, Kinds, working_float
from fastnn._core.layout import Order, merge_axes
from fastnn._core.plans import PoolPlan
from fastnn._ops.call import Options, Result
from fastnn._ops.execution import Cache
from fastnn._ops.local import LocalCall
from fastnn._regions import Boundaries, Cells, Regions, resized


def cache_of(regions: Regions) -> Cache:
    """Prepared calls hold the boundaries, so they should not outlive the regions."""
    if not regions._cache:
        regions._cache.append(Cache(32))
    cache: Cache = regions._cache[0]
    return cache


def cell_widths(boundaries: Boundaries, overlapping: bool) -> Array:
    return np.minimum(boundaries[1:] + overlapping, boundaries[-1]) - boundaries[:-1]


def winners_dtype(boundaries: Iterable[Boundaries], overlapping: bool) -> DType:
    largest = math.prod(int(cell_widths(one, overlapping).max()) for one in boundaries)
    return np.min_scalar_type(min(largest, 2**64) - 1)


class Pool(LocalCall):
    """With the input `grad`, it is the gradient. The first input is x, or else has the pooled shape."""

    def fit(self, first: Array, cells: Cells, dtype: DType) -> None:
        self.dtype, self.boundaries = dtypes.native(dtype), cells.by_axis(len(first.shape))
        self.overlapping, self.uploads = flag("overlapping", cells.overlapping), cells.uploads
        other = resized(self.names[0], first.shape, self.boundaries, pooling="x" in self.names)
        self.full_shape: Shape = first.shape if "x" in self.names else other
        self.shape = self.full_shape if self.is_gradient else other
        self.check_shapes(other if "x" in self.names else first.shape, "the pooled shape", "grad", "winners")

    def plan_of(self, order: Order, kernel: str, work: Element, grad_work: Element) -> PoolPlan:
        roles = ((self.full_shape[axis], axis if axis in self.boundaries else None) for axis in order)
        merged = merge_axes(roles, carried=None)
        if all(axis is None for _, axis in merged):  # every pooled axis has length 1, but kernels need one
            merged.insert(0, (1, min(self.boundaries)))
        axes = tuple((length, None if axis is None else self.boundaries[axis]) for length, axis in merged)
        places = {axis: place for place, (_, axis) in enumerate(merged) if axis is not None}
        index_order = tuple(places[axis] for axis in sorted(places))
        return PoolPlan(kernel, self.types, axes, index_order, self.overlapping, work, grad_work, self.uploads)


class MaxPool(Pool):
    """The gradient takes (x, grad), or (winners, grad), which lie as x did, or (x, grad, winners)."""

    @staticmethod
    def parse(cells: Cells, returns_winners: Any) -> Options:
        return cells, flag("return_winners", returns_winners)

    def kinds(self, name: str) -> Kinds:
        return super().kinds(name) if name == "winners" else REALS

    def check(self, first: Array, cells: Cells, returns_winners: bool) -> None:
        self.fit(first, cells, (self.inputs["grad"] if self.is_gradient else first).dtype)
        if returns_winners:
            self.second = Result(self.shape, winners_dtype(self.boundaries.values(), self.overlapping))

    def plan(self, order: Order) -> PoolPlan:
        kernel, grad_work = "max_pool_winners" if self.second else "max_pool", working_float(self.types[1])
        if self.is_gradient:
            kernel = "winners_grad" if "winners" in self.names else "max_pool_grad"
            grad_work = Element.UINT64 if self.dtype.kind in "iu" else grad_work
        is_long = self.source in (Element.INT64, Element.UINT64)  # which no float holds exactly
        return self.plan_of(order, kernel, self.source if is_long else working_float(self.source), grad_work)

    def prepare(self, backend: Backend, order: Order) -> Kernel:
        if len(self.names) < 3:
            return super().prepare(backend, order)
        # x gives the result its layout, but is not read.
        without_x = MaxPool.taking("winners", "grad")(self.inputs["winners"], self.inputs["grad"], *self.options)
        kernel: Kernel = without_x.prepare(backend, order)
        return lambda x, grad, winners, dx: kernel(winners, grad, dx)


class AvgPool(Pool):
    @staticmethod
    def parse(cells: Cells, dtype: Any) -> Options:
        return cells, dtypes.requested(dtype)

    def check(self, first: Array, cells: Cells, dtype: DType | None) -> None:
        self.fit(first, cells, dtypes.result_dtype(dtype, dtypes.floating(first.dtype), Kind.FLOATING, Kind.FLOATING))

    def plan(self, order: Order) -> PoolPlan:
        work = working_float(*self.types)
        return self.plan_of(order, "avg_pool_grad" if self.is_gradient else "avg_pool", work, work)
