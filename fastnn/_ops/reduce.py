"""Reductions over any axes."""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from fastnn._core import dtypes
from fastnn._core.arguments import Ints, Shape, degrees, flag, integers
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType, Element, Kind, Kinds, element_of
from fastnn._core.layout import Order, stand_in
from fastnn._core.plans import ReduceAxis, ReducePlan, ResultOptions
from fastnn._ops.call import Options, Result
from fastnn._ops.over_axes import OverAxes
from fastnn._ops.reductions import REDUCTIONS

_SMALLEST_BLOCK = 48  # elements, of the innermost axes that an engine takes at once


class Reduce(OverAxes):
    """With `returns_states`, x is a chunk, and the result is `words` arrays of uint64 for `JoinStates`.

    Places are then counted `within` a whole array: its shape, and the index there of the chunk's first element.
    """

    @staticmethod
    def parse(name: str, axis: Any, keepdims: Any, dtype: Any, skipna: Any = False, ddof: Any = 0) -> Options:
        axis, ddof = None if axis is None else integers("axis", axis), degrees(ddof)
        return name, axis, flag("keepdims", keepdims), dtypes.requested(dtype), flag("skipna", skipna), ddof

    def kinds(self, name: str) -> Kinds:
        return REDUCTIONS[self.options[0]].kinds if name == self.names[0] else super().kinds(name)

    def check(
        self,
        x: Array,
        name: str,
        axis: Ints | None,
        keepdims: bool,
        dtype: DType | None,
        skipna: bool = False,
        ddof: float = 0,
        returns_states: bool = False,
        within: tuple[Shape, Shape] | None = None,
    ) -> None:
        self.name, self.ddof, asked, shape = name, ddof, REDUCTIONS[name], x.shape
        self.reduction, self.dtype = asked, asked.result_dtype(x.dtype, dtype)
        if self.dtype.kind == "b" and asked.for_bools:
            self.reduction = REDUCTIONS[asked.for_bools]
        elif self.dtype.kind in "iu" and asked.for_integers:
            self.reduction = REDUCTIONS[asked.for_integers]

        if not shape and axis in (0, -1) and asked.takes_scalar_axis:
            axis = ()
        self.words = self.reduction.words * (2 if self.source.kind == Kind.COMPLEX else 1)
        self.set_axes(x, axis, keepdims, skipna, (self.words,) * returns_states)
        if asked.of_nothing is None and not self.count:
            raise ValueError(f"axis={axis} of x with shape {shape} is empty, but {name} needs a value")
        self.fill = asked.of_nothing or 0
        self.second = Result(self.shape, asked.second_dtype(self.dtype)) if asked.second_dtype else None
        self.chunk_options = name, self.axes, False, self.dtype, skipna, ddof
        self.returns_states, self.within = returns_states, within or (shape, (0,) * len(shape))

    def results(self) -> list[Result]:
        return [Result(self.shape, np.dtype(np.uint64))] if self.returns_states else super().results()

    def work_order(self, order: Order) -> Order:
        """Engines take the three innermost groups of kept or reduced axes at once, so those should not be tiny.

        If they are, the next group of reduced axes moves in to join the inner one: (R, K, R, K) becomes (R, R, K, K).
        """
        order = self._with_places_in_order(order) if self.reduction.finds_place else order
        long = [axis for axis in reversed(order) if self.input_shape[axis] > 1]
        if len(long) < 3:
            return order
        groups = [list(group) for _, group in itertools.groupby(long, self.axes.__contains__)]
        if long[0] in self.axes:
            groups.insert(0, [])
        while len(groups) > 3 and self.size_of(groups[0] + groups[1] + groups[2]) < _SMALLEST_BLOCK:
            groups[:4] = groups[0] + groups[2], groups[1] + groups[3]
        outermost_first = reversed(list(itertools.chain(*groups)))
        return tuple(next(outermost_first) if axis in long else axis for axis in order)

    def _with_places_in_order(self, order: Order) -> Order:
        """A place is only cheap to follow along axes that are in index order. If few are, all are put so."""
        inner = len(order)
        for position, axis in reversed(list(enumerate(order))):
            if axis in self.axes and self.input_shape[axis] > 1:
                if axis > inner and self.size_of(order[position + 1 :]) < _SMALLEST_BLOCK:
                    reduced = iter(self.axes)
                    return tuple(next(reduced) if one in self.axes else one for one in order)
                inner = axis
        return order

    def plan(self, order: Order) -> ReducePlan:
        whole, corner = self.within
        steps = {axis: math.prod(whole[one] for one in self.axes if one > axis) for axis in self.axes}
        axes = [(self.input_shape[axis], steps.get(axis, 0)) for axis in order]
        types = self.types
        if self.source.kind == Kind.COMPLEX and len(types) == 2 and not (self.skipna or self.returns_states):
            types, axes = self._in_parts(axes)
        lowest, highest = 0, 1
        if self.dtype.kind in "iu":
            lowest, highest = np.iinfo(self.dtype).min % 2**64, np.iinfo(self.dtype).max
        return ReducePlan(
            kernel="reduce",
            types=types,
            formula=self.reduction.formula,
            value_type=self.value_type(types[0]),
            words=self.words,
            finds_place=self.reduction.finds_place,
            gpu_load_bytes=self.reduction.gpu_load_bytes,
            axes=_merged(axes, self.reduction.finds_place),
            last_length=axes[-1][0] if axes else 1,
            first_place=sum(corner[axis] * steps[axis] for axis in self.axes),
            count=self.count,
            options=ResultOptions(self.ddof, lowest, highest),
            skipna=self.skipna,
            has_mask="where" in self.names,
            has_weights="weights" in self.names,
            returns_states=self.returns_states,
        )

    def value_type(self, source: Element) -> Element:
        if source.kind == Kind.COMPLEX:
            return Element.COMPLEX128
        if source.kind == Kind.FLOATING or not self.reduction.keeps_integers:
            result = element_of("the result", self.dtype)
            return dtypes.working_float(source, result if self.reduction.is_as_wide_as_result else source)
        return dtypes.working_integer(source)

    def _in_parts(self, axes: list[tuple[int, int]]) -> tuple[tuple[Element, ...], list[tuple[int, int]]]:
        """With no gaps, the parts of complex numbers can be one more axis of real ones: kept, or for a norm reduced."""
        if self.name in ("sum", "mean"):
            return (self.source.part, self.types[1].part), [*axes, (2, 0)]
        inner = math.prod(length for length, _ in itertools.takewhile(lambda axis: not axis[1], reversed(axes)))
        if self.name == "euclidean_norm" and not 1 < inner < _SMALLEST_BLOCK:  # which would leave a tiny block
            return (self.source.part, self.types[1]), [*axes, (2, 1)]
        return self.types, axes


class JoinStates(Reduce):
    """Of (chunks, words, outputs), from chunks of the source's dtype. It gives the results, or one state for all."""

    names = ("states",)

    def check(self, states: Array, name: str, source: DType, dtype: DType, ddof: float, is_last: bool) -> None:  # type: ignore[override]
        (chunks, _, outputs), self.source = states.shape, element_of("x", source)
        super().check(stand_in((chunks, 1, outputs), source), name, (0, 1), False, dtype, False, ddof, not is_last)

    def work_order(self, order: Order) -> Order:
        return 0, 1, 2

    def plan(self, order: Order) -> ReducePlan:
        plan, axes = super().plan(order), (ReduceAxis(self.input_shape[2], 0),)
        return replace(plan, types=self.types, value_type=self.value_type(self.source), axes=axes, joins_states=True)


def _merged(axes: list[tuple[int, int]], finds_place: bool) -> tuple[ReduceAxis, ...]:
    """Kept and reduced axes in turn. If places matter, an axis of length 1 parts two whose steps do not merge."""
    merged: list[ReduceAxis] = []
    for length, step in axes:
        if length == 1:
            continue
        if merged and bool(step) == bool(merged[-1].place_step):
            if not finds_place or merged[-1].place_step == length * step:
                length *= merged.pop().length
            else:
                merged.append(ReduceAxis(1, 0))
        merged.append(ReduceAxis(length, step))
    return tuple(merged) or (ReduceAxis(1, 0),)
