"""Fractional max and average pooling, and their gradients."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from fastnn._core import dtypes
from fastnn._core.arguments import Shape, flag
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import REALS, REALS_AND_BOOL, DType, Element, Kind, element_of, working_float
from fastnn._core.layout import Order, merge_axes
from fastnn._core.plans import PoolPlan
from fastnn._ops.call import Options, Result
from fastnn._ops.execution import Cache
from fastnn._ops.local import LocalCall, Segment, by_cells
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
    name: ClassVar[str]  # of the kernel
    full_shape: Shape
    pooled_shape: Shape

    @staticmethod
    def parse(cells: Cells, dtype: Any) -> Options:
        return cells, dtypes.requested(dtype)

    def fit(self, cells: Cells, first: Array, sources: tuple[Element, ...], dtype: DType) -> None:
        """The first input is x, or else has the pooled shape."""
        self.dtype, self.types = dtypes.native(dtype), (*sources, element_of("the result", dtype))
        self.boundaries = cells.by_axis(len(first.shape))
        self.overlapping, self.uploads = flag("overlapping", cells.overlapping), cells.uploads
        if "x" in self.names:
            self.full_shape, self.pooled_shape = first.shape, resized("x", first.shape, self.boundaries, pooling=True)
        else:
            self.full_shape = resized(self.names[0], first.shape, self.boundaries, pooling=False)
            self.pooled_shape = first.shape
        self.shape = self.full_shape if self.is_gradient else self.pooled_shape
        self.work = self.grad_work = working_float(sources[0], self.types[-1])

    def check_pooled(self, name: str, array: Array) -> None:
        if array.shape != self.pooled_shape:
            raise ValueError(f"{name} has shape {array.shape}, but must have the pooled shape: {self.pooled_shape}")

    def segments(self, axis: int, chunks: Sequence[int]) -> list[Segment]:
        if axis not in self.boundaries:
            return super().segments(axis, chunks)
        return by_cells(chunks, self.boundaries[axis], self.overlapping, self.is_gradient, "x" not in self.names)

    def plan(self, order: Order) -> PoolPlan:
        roles = ((self.full_shape[axis], axis if axis in self.boundaries else None) for axis in order)
        merged = merge_axes(roles, carried=None)
        if all(axis is None for _, axis in merged):  # every pooled axis has length 1, but kernels need one
            merged.insert(0, (1, min(self.boundaries)))
        places = {axis: place for place, (_, axis) in enumerate(merged) if axis is not None}
        return PoolPlan(
            kernel=self.name,
            types=self.types,
            axes=tuple((length, None if axis is None else self.boundaries[axis]) for length, axis in merged),
            index_order=tuple(places[axis] for axis in sorted(places)),
            overlapping=self.overlapping,
            work=self.work,
            grad_work=self.grad_work,
            uploads=self.uploads,
        )


class MaxPool(Pool):
    name = "max_pool"

    def __init__(self, x: Array, cells: Cells, _: Any) -> None:
        self.fit(cells, x, (element_of("x", x.dtype, REALS),), x.dtype)
        self.work = dtypes.ordering_type(self.types[0])


class MaxPoolWinners(MaxPool):
    name = "max_pool_winners"

    def __init__(self, x: Array, cells: Cells, _: Any) -> None:
        super().__init__(x, cells, None)
        self.second = Result(self.shape, winners_dtype(self.boundaries.values(), self.overlapping), 0)
        self.types += (element_of("winners", self.second.dtype),)


class MaxPoolGrad(Pool):
    name = "max_pool_grad"
    names: ClassVar[tuple[str, ...]] = ("x", "grad")

    def __init__(self, x: Array, grad: Array, cells: Cells, _: Any) -> None:
        source, result = element_of(self.names[0], x.dtype, REALS), element_of("grad", grad.dtype, REALS)
        self.fit(cells, x, (source, result), grad.dtype)
        self.check_pooled("grad", grad)
        self.work = dtypes.ordering_type(source)
        self.grad_work = Element.UINT64 if result.kind == Kind.INTEGER else working_float(result)


class WinnersGrad(MaxPoolGrad):
    """The winners come first, since they lie as x did."""

    name, names = "winners_grad", ("winners", "grad")

    def __init__(self, winners: Array, grad: Array, cells: Cells, _: Any) -> None:
        element_of("winners", winners.dtype, (Kind.INTEGER,))
        super().__init__(winners, grad, cells, None)


class WinnersGradLikeX(MaxPoolGrad):
    """x is checked, and gives the result its layout, but is not read."""

    names = ("x", "grad", "winners")

    def __init__(self, x: Array, grad: Array, winners: Array, cells: Cells, _: Any) -> None:
        super().__init__(x, grad, cells, None)
        self.check_pooled("winners", winners)
        self.without_x = WinnersGrad(winners, grad, cells, None)

    def prepare(self, backend: Backend, order: Order) -> Kernel:
        kernel = self.without_x.prepare(backend, order)
        return lambda x, grad, winners, dx: kernel(winners, grad, dx)


class AvgPool(Pool):
    name = "avg_pool"

    def __init__(self, x: Array, cells: Cells, dtype: DType | None) -> None:
        source = element_of(self.names[0], x.dtype, REALS_AND_BOOL)
        result = dtypes.result_dtype(dtype, dtypes.floating(x.dtype), Kind.FLOATING, Kind.FLOATING)
        self.fit(cells, x, (source,), result)


class AvgPoolGrad(AvgPool):
    name, names = "avg_pool_grad", ("grad",)
