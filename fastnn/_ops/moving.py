"""Moving statistics: a reduction over each element's window."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from fastnn._core import dtypes
from fastnn._core.arguments import degrees, flag, integer, integers, is_sequence, shown
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType, Element, Kind
from fastnn._core.layout import Order
from fastnn._core.plans import MovingOptions, MovingPlan
from fastnn._ops.call import Options
from fastnn._ops.local import Segment
from fastnn._ops.reductions import REDUCTIONS
from fastnn._ops.window import Window, WindowCall

_FORMULAS = {"sum": "MovingSum", "mean": "MovingSum", "min": "MovingMin", "max": "MovingMax"}
_FORMULAS |= {"var": "MovingVariance", "std": "MovingVariance"}
_MOST_AXES = 3
_ANY_COUNT = 2.0**63  # is below this


class Moving(WindowCall):
    @staticmethod
    def parse(
        name: str, size: Any, axis: Any, origin: Any, min_count: Any, dtype: Any, skipna: Any, ddof: Any
    ) -> Options:
        if is_sequence(origin) and len(origin[: _MOST_AXES + 1]) > _MOST_AXES:
            raise ValueError(f"origin={shown(origin)} must have entries for at most {_MOST_AXES} axes")
        origin = tuple(map(_origin, origin)) if is_sequence(origin) else _origin(origin)
        window = integers("size", size), integers("axis", axis), origin
        counting = integer("min_count", min_count), flag("skipna", skipna), degrees(ddof)
        return name, window, counting, dtypes.requested(dtype)

    def check(
        self, x: Array, name: str, window: Window, counting: tuple[int, bool, float], dtype: DType | None
    ) -> None:
        self.name, (min_count, skipna, ddof) = name, counting
        self.dtype = REDUCTIONS[name].result_dtype(x.dtype, dtype, Kind.FLOATING)
        self.set_window(x.shape, window)
        if len(self.sizes) > _MOST_AXES:
            raise ValueError(f"axis={shown(window[1])} must name at most {_MOST_AXES} axes")
        size = math.prod(self.sizes)
        if not 0 <= min_count <= size:
            raise ValueError(f"min_count={shown(min_count)} must be from 0 to the window's size, {shown(size)}")
        if min_count > 1 and self.dtype.kind in "biu":
            raise ValueError(f"min_count={shown(min_count)} gives NaN, so it needs a floating dtype, not {self.dtype}")
        defined_from = 0 if name == "sum" else int(min(ddof, _ANY_COUNT)) + 1
        self.finish = MovingOptions(min(max(min_count, defined_from), _ANY_COUNT), ddof, name == "mean", name == "std")
        self.skipna = skipna and self.source.kind == Kind.FLOATING

    def segments(self, axis: int, chunks: Sequence[int]) -> list[Segment]:
        """Chunks that are shorter than the halo are taken together, or most of the work would be thrown away."""
        halo, edges = sum(self.reach[axis]), [0]
        for edge in itertools.accumulate(chunks):
            if edge - edges[-1] >= halo or edge == self.shape[axis]:
                edges.append(edge)
        return super().segments(axis, [stop - start for start, stop in itertools.pairwise(edges)])

    def plan(self, order: Order) -> MovingPlan:
        (source, result), formula = self.types, _FORMULAS[self.name]
        if result.kind == Kind.FLOATING:
            # A float32 variance can lose its terms times its depth of joins, in units of float64's last digit.
            depth = 128 + max(map(sum, self.reach)) // 32
            is_short = formula == "MovingSum" or self.terms * depth <= 2**29
            value_type = dtypes.working_float(source, result) if is_short else Element.FLOAT64
        elif formula == "MovingSum" and result.kind == Kind.INTEGER:
            formula, value_type = "MovingWrappingSum", Element.UINT64
        else:  # bools add up to their maximum
            formula, value_type = "MovingMin" if self.name == "min" else "MovingMax", dtypes.working_integer(source)
        return MovingPlan("moving", self.types, self.merged_axes(order), formula, value_type, self.finish, self.skipna)


def _origin(value: Any) -> int | str:
    if isinstance(value, str) and value != "trailing":
        raise ValueError(f"origin={shown(value)} must be 'trailing', an integer, or one of those for each axis")
    return "trailing" if isinstance(value, str) else integer("an origin other than 'trailing'", value)
