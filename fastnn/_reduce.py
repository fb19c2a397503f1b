"""Reductions over any axes."""

import math
from collections.abc import Collection

from fastnn._arguments import Shape
from fastnn._backend import Call
from fastnn._dtypes import DType, Element, Kind, element_of
from fastnn._layout import Order, merge_axes
from fastnn._plans import Operator, ReducePlan

_OF_NOTHING = {Operator.MEAN: math.nan, Operator.PROD: 1, Operator.ALL: 1}


class ReduceCall(Call):
    def __init__(
        self, operator: Operator, shape: Shape, source: Element, axes: Collection[int], keepdims: bool, dtype: DType
    ) -> None:
        self.result_axes = [axis for axis in range(len(shape)) if keepdims or axis not in axes]
        super().__init__(tuple(1 if axis in axes else shape[axis] for axis in self.result_axes), dtype)
        self.operator, self.source_shape, self.source, self.axes = operator, shape, source, axes
        self.count = math.prod(shape[axis] for axis in axes)
        self.fill = _OF_NOTHING.get(operator, 0)

    def result_order(self, order: Order) -> Order:
        return tuple(self.result_axes.index(axis) for axis in order if axis in self.result_axes)

    def plan(self, order: Order) -> ReducePlan:
        axes = [(self.source_shape[axis], axis in self.axes) for axis in order]
        source, result = self.source, element_of("the result", self.dtype)
        if source.kind == Kind.COMPLEX and self.operator in (Operator.SUM, Operator.MEAN):
            source, result = source.part, result.part
            axes.append((2, False))
        elif source.kind == Kind.COMPLEX and self.operator == Operator.NORM:
            source = source.part
            axes.append((2, True))
        merged = merge_axes(axes, lambda reduced: True) or [(1, False)]
        return ReducePlan(
            kernel="reduce",
            types=(source, result),
            operator=self.operator,
            lengths=tuple(length for length, _ in merged),
            ends_reduced=merged[-1][1],
            divisor=self.count if self.operator == Operator.MEAN else 1,
        )
