"""What all reductions share."""

import math
from collections.abc import Sequence

from fastnn._core.arguments import Ints, Shape, axes_of
from fastnn._core.backend import Array
from fastnn._core.dtypes import Kind
from fastnn._core.layout import Order
from fastnn._ops.call import Call


class OverAxes(Call):
    """Its inputs are x, and any of `where` and `weights`, in this order. Its `chunk_options` keep no reduced axes."""

    honours_masks = broadcasts = True
    name: str

    def set_axes(self, x: Array, axis: Ints | None, keepdims: bool, skipna: bool, front: Shape) -> None:
        """`front` has the lengths of any axes of the result that come before those of x."""
        self.input_shape, self.keepdims, self.front, rank = x.shape, keepdims, front, len(x.shape)
        self.axes = tuple(range(rank) if axis is None else sorted(axes_of(axis, rank)))
        self.count = self.size_of(self.axes)
        self.result_axes = [one for one in range(rank) if keepdims or one not in self.axes]
        self.shape = (*front, *(1 if one in self.axes else x.shape[one] for one in self.result_axes))
        self.skipna = skipna and self.source.kind >= Kind.FLOATING
        self.check_broadcasts(x.shape, "where", "weights")

    def size_of(self, axes: Sequence[int]) -> int:
        return math.prod(self.input_shape[axis] for axis in axes)

    def result_order(self, order: Order) -> Order:
        own = (len(self.front) + self.result_axes.index(axis) for axis in order if axis in self.result_axes)
        return (*range(len(self.front)), *own)
