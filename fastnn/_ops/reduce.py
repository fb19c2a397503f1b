"""Reductions over any axes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastnn._core import dtypes
from fastnn._core.arguments import axes_of, flag, integers, real
from fastnn._core.backend import Array
from fastnn._core.dtypes import ANY_KIND, REALS_AND_BOOL, DType, Element, Kind, element_of
from fastnn._core.layout import Order, merge_axes
from fastnn._core.plans import VARIANCES, Operator, ReducePlan
from fastnn._ops.call import Call, Options, Result

_SHORTEST_BLOCK = 64  # elements that are worth taking out of index order


def _widened(dtype: DType) -> DType:
    return np.dtype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(dtype.kind, dtype))


def _real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtypes.floating(dtype)


class Rule(NamedTuple):
    """What NumPy's function of an operator's name does."""

    result: Callable[[DType], DType]  # the default, for an input's dtype
    of_nothing: float | None  # None is an error
    kinds: tuple[Kind, ...] = ANY_KIND
    on_bools: Operator | None = None  # the operator's meaning for a bool result
    takes_scalar_axis: bool = True  # 0 or -1, on an array of no axes
    second: Callable[[DType], DType] | None = None  # for the first result's dtype, if there are two


RULES = {
    Operator.SUM: Rule(_widened, 0, on_bools=Operator.ANY),
    Operator.MEAN: Rule(dtypes.floating, math.nan, takes_scalar_axis=False),
    Operator.PROD: Rule(_widened, 1, on_bools=Operator.ALL),
    Operator.NORM: Rule(_real, 0, takes_scalar_axis=False),
    Operator.MIN: Rule(dtypes.native, None, REALS_AND_BOOL, Operator.ALL),
    Operator.MAX: Rule(dtypes.native, None, REALS_AND_BOOL, Operator.ANY),
    Operator.ALL: Rule(lambda _: np.dtype(bool), 1),
    Operator.ANY: Rule(lambda _: np.dtype(bool), 0),
    Operator.MINMAX: Rule(dtypes.native, None, REALS_AND_BOOL, second=dtypes.native),
    Operator.ARGMIN: Rule(lambda _: np.dtype(np.int64), None, REALS_AND_BOOL),
    Operator.ARGMAX: Rule(lambda _: np.dtype(np.int64), None, REALS_AND_BOOL),
    Operator.VAR: Rule(_real, math.nan, takes_scalar_axis=False),
    Operator.STD: Rule(_real, math.nan, takes_scalar_axis=False),
    Operator.MOMENTS: Rule(dtypes.floating, math.nan, takes_scalar_axis=False, second=_real),
    Operator.PARTIAL_MOMENTS: Rule(lambda _: np.dtype(np.complex128), 0, REALS_AND_BOOL, second=dtypes.native),
}


class Reduce(Call):
    honours_masks = True

    @staticmethod
    def parse(operator: Operator, axis: Any, keepdims: Any, dtype: Any, skipna: Any = False, ddof: Any = 0) -> Options:
        axis, ddof = None if axis is None else integers("axis", axis), real("ddof", ddof)
        if not ddof >= 0:
            raise ValueError(f"ddof={ddof} must be 0 or more")
        return operator, axis, flag("keepdims", keepdims), dtypes.requested(dtype), flag("skipna", skipna), ddof

    def __init__(
        self,
        x: Array,
        operator: Operator,
        axis: int | tuple[int, ...] | None,
        keepdims: bool,
        dtype: DType | None,
        skipna: bool = False,
        ddof: float = 0,
    ) -> None:
        rule, shape = RULES[operator], x.shape
        self.input_shape, self.source = shape, element_of("x", x.dtype, rule.kinds)
        default = rule.result(x.dtype)
        lowest = self.source.kind if rule.result is _widened else element_of("the result", default).kind
        self.dtype = dtypes.result_dtype(dtype, default, lowest)
        self.operator = rule.on_bools if rule.on_bools and self.dtype == bool else operator

        if not shape and axis in (0, -1) and rule.takes_scalar_axis:
            axis = ()
        self.axes = tuple(range(len(shape)) if axis is None else sorted(axes_of(axis, len(shape))))
        self.count = math.prod(shape[one] for one in self.axes)
        if rule.of_nothing is None and not self.count:
            raise ValueError(f"axis={axis} of x with shape {shape} is empty, but {operator} needs a value")
        self.fill = rule.of_nothing or 0
        self.result_axes = [one for one in range(len(shape)) if keepdims or one not in self.axes]
        self.shape = tuple(1 if one in self.axes else shape[one] for one in self.result_axes)
        self.second = Result(self.shape, rule.second(self.dtype), self.fill) if rule.second else None
        self.skipna, self.ddof = skipna and self.source.kind in (Kind.FLOATING, Kind.COMPLEX), ddof
        self.finds_place = operator in (Operator.ARGMIN, Operator.ARGMAX)

    def work_order(self, order: Order) -> Order:
        """An index is only cheap to follow along axes that are in index order. If few are, all are put so."""
        block, inner = 1, len(order)
        for axis in reversed(order if self.finds_place else ()):
            if axis in self.axes and self.input_shape[axis] > 1:
                if axis > inner and block < _SHORTEST_BLOCK:
                    reduced = iter(self.axes)
                    return tuple(next(reduced) if one in self.axes else one for one in order)
                inner = axis
            block *= self.input_shape[axis]
        return order

    def result_order(self, order: Order) -> Order:
        return tuple(self.result_axes.index(axis) for axis in order if axis in self.result_axes)

    def plan(self, order: Order) -> ReducePlan:
        axes = [(self.input_shape[axis], axis in self.axes) for axis in order]
        merged = (self.with_places(order) if self.finds_place else merge_axes(axes, lambda _: True)) or [(1, False)]
        has_mask, of_nothing = len(self.names) > 1, (math.nan, math.nan)
        if self.dtype.kind in "biu":
            of_nothing = (1, 0) if self.dtype == bool else (np.iinfo(self.dtype).max, np.iinfo(self.dtype).min)
        results = (element_of("the result", one.dtype) for one in self.results())
        return ReducePlan(
            kernel="reduce",
            types=(self.source, *[Element.BOOL] * has_mask, *results),
            operator=self.operator,
            lengths=tuple(length for length, _ in merged),
            ends_reduced=bool(merged[-1][1]),
            places=tuple(int(step) for _, step in merged if self.finds_place),
            divisor=self.count if self.operator in (Operator.MEAN, *VARIANCES) else 1,
            ddof=self.ddof,
            skipna=self.skipna,
            has_mask=has_mask,
            of_nothing=of_nothing,
        )

    def with_places(self, order: Order) -> list[tuple[int, Any]]:
        """Merged axes, and their steps in the index: 0 if kept. An axis of length 1 parts two that do not merge."""
        merged: list[tuple[int, int]] = []
        for axis in (axis for axis in order if self.input_shape[axis] > 1):
            length = self.input_shape[axis]
            step = math.prod(self.input_shape[one] for one in self.axes if one > axis) * (axis in self.axes)
            if merged and merged[-1][1] == length * step:
                length *= merged.pop()[0]
            elif merged and merged[-1][1] and step:
                merged.append((1, 0))
            merged.append((length, step))
        return merged


class ReduceWhere(Reduce):
    names = ("x", "where")
    broadcasts = True

    def __init__(self, x: Array, where: Array, *options: Any) -> None:
        super().__init__(x, *options)
        element_of("where", where.dtype, (Kind.BOOL,))
        pairs = zip(reversed(where.shape), reversed(x.shape), strict=False)
        if len(where.shape) > len(x.shape) or any(own not in (1, length) for own, length in pairs):
            raise ValueError(f"where has shape {where.shape}, but must broadcast to that of x: {x.shape}")
