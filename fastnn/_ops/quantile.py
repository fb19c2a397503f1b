"""Medians and quantiles over any axes."""

import math
from typing import Any

import numpy as np

from fastnn._core import dtypes
from fastnn._core.arguments import Ints, flag, integers, is_sequence, real, shown
from fastnn._core.backend import Array, Backend, Kernel, in_turn
from fastnn._core.dtypes import DType, Element, Kind
from fastnn._core.layout import Order
from fastnn._core.limits import MOST_QUANTILES
from fastnn._core.meaning import converting
from fastnn._core.plans import Method, QuantilePlan
from fastnn._ops.call import Options
from fastnn._ops.over_axes import OverAxes

_METHODS = [method.name.lower() for method in Method]
_BATCH = 128  # quantiles that a kernel takes
_SHORT, _NARROW = 1 << 12, 64  # rows of a slab, and its columns


class Quantile(OverAxes):
    name, fill = "quantile", math.nan

    @staticmethod
    def parse(q: Any, method: Any, axis: Any, keepdims: Any, dtype: Any, skipna: Any) -> Options:
        if not isinstance(method, str) or method not in _METHODS:
            error = ValueError if isinstance(method, str) else TypeError
            raise error(f"method={shown(method)} must be one of: {', '.join(_METHODS)}")
        axis, dtype = None if axis is None else integers("axis", axis), dtypes.requested(dtype)
        return _fractions(q), str(method), axis, flag("keepdims", keepdims), dtype, flag("skipna", skipna)

    def check(
        self, x: Array, q: Any, method: str, axis: Ints | None, keepdims: bool, dtype: DType | None, skipna: bool
    ) -> None:
        self.q, self.method = np.atleast_1d(q), Method[method.upper()]
        self.dtype = dtypes.result_dtype(dtype, dtypes.floating(x.dtype), Kind.FLOATING, Kind.FLOATING)
        self.set_axes(x, axis, keepdims, skipna, np.shape(q))
        self.chunk_options = q, method, self.axes, False, self.dtype, skipna

    def work_order(self, order: Order) -> Order:
        """The reduced axes come together, before the innermost kept ones. Small slabs are gathered into one."""
        last = max((n for n, axis in enumerate(order) if axis in self.axes and self.input_shape[axis] > 1), default=-1)
        reduced = tuple(axis for axis in order if axis in self.axes)
        outer, inner = (
            tuple(axis for axis in part if axis not in reduced) for part in (order[: last + 1], order[last + 1 :])
        )
        if self.size_of(outer) == 1 or self.count > _SHORT or self.size_of(inner) >= _NARROW:
            return outer + reduced + inner
        return reduced + outer + inner if self.size_of(inner) >= 8 else outer + inner + reduced

    def plan(self, order: Order) -> QuantilePlan:
        width = self.size_of(order[max(map(order.index, self.axes), default=-1) + 1 :])
        shape = self.size_of(order) // (self.count * width), self.count, width
        value_type, places = _ranked_as(self.source, "where" in self.names), self.q.argsort(kind="stable").astype("i8")
        return QuantilePlan("quantile", self.types, shape, value_type, self.q[places], places, self.method, self.skipna)

    def prepare(self, backend: Backend, order: Order) -> Kernel:
        return in_turn([backend.prepare(batch) for batch in self.plan(order).batches(_BATCH)])


def _fractions(q: Any) -> float | tuple[float, ...]:
    if hasattr(q, "__array__") and not isinstance(q, np.ndarray | np.generic):
        with converting("q", q):
            q = np.asarray(q)
    if not is_sequence(q):
        return _fraction(q)
    if len(q[: MOST_QUANTILES + 1]) > MOST_QUANTILES:
        raise ValueError(f"q={shown(q)} must have at most {MOST_QUANTILES} entries")
    return tuple(map(_fraction, q))


def _fraction(value: Any) -> float:
    if not 0 <= (q := real("q, or each entry of it,", value)) <= 1:
        raise ValueError(f"q={q} must be from 0 to 1")
    return q


def _ranked_as(source: Element, has_mask: bool) -> Element:
    """Integers have no key to spare for a gap. A conversion that rounds keeps their order."""
    if has_mask or source.kind == Kind.FLOATING or source.size == 8 or source == Element.UINT32:
        return dtypes.working_float(source)
    return Element.INT16 if source.size == 1 else source
