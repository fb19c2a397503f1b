"""What the chunks of a reduction hand on. It stays in float64, and is rounded once, at the root of the tree."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnn._core.arguments import Shape, as_tuple
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType, Kind, element_of
from fastnn._core.plans import VARIANCES, Operator
from fastnn._dask.graph import run
from fastnn._dask.moments import Moments, Squares
from fastnn._ops.reduce import Reduce, ReduceWhere

_MANTISSAS = 512  # whose product is well inside float64's range
_SUM_SCALE = 2.0**-64  # which no count makes up for


class Chunk(NamedTuple):
    origin: Shape  # the index of its first element in the whole array
    values: Array
    mask: Array | None = None


def _reduced(
    operator: Operator, values: Array, mask: Array | None, axis: Any, dtype: Any = None, skipna: bool = False
) -> Any:
    operation, inputs = (Reduce, [values]) if mask is None else (ReduceWhere, [values, mask])
    return run(operation, (operator, axis, False, dtype, skipna), *inputs)


@dataclass(frozen=True)
class Tree:
    """A partial result is the operator's own, flattened. A partial norm is a norm, so it is scaled by nature."""

    operator: Operator
    shape: Shape  # of the whole array
    axes: tuple[int, ...]
    skipna: bool
    ddof: float
    work: DType
    dtypes: tuple[DType, ...]  # of the results

    def apply(self, operator: Operator, values: Array, axis: Any) -> Array:
        return _reduced(operator, values, None, axis, self.work)[...]

    def fold(self, operator: Operator, chunk: Chunk, dtype: DType | None = None) -> list[Array]:
        results = _reduced(operator, chunk.values, chunk.mask, self.axes, dtype, self.skipna)
        return [result.ravel() for result in as_tuple(results)]

    def leaf(self, chunk: Chunk) -> Any:
        return self.fold(self.operator, chunk, self.work)[0]

    def branch(self, *partials: Any) -> Any:
        return self.apply(self.operator, np.stack(partials), 0)

    def finish(self, partial: Any) -> list[Array]:
        return [partial]

    def results(self, partial: Any) -> list[Array]:
        wide_and_dtypes = zip(self.finish(partial), self.dtypes, strict=True)
        return [_reduced(Operator.SUM, wide, None, (), dtype) for wide, dtype in wide_and_dtypes]


class MeanTree(Tree):
    """The count; the sum, which gives the exact mean of whole numbers; and a scaled one, for when that overflows."""

    def leaf(self, chunk: Chunk) -> list[Any]:
        (total,) = self.fold(Operator.SUM, chunk, self.work)
        count = chunk.values.size // total.size
        if chunk.mask is not None:
            (count,) = self.fold(Operator.SUM, Chunk(chunk.origin, chunk.mask))
        if np.isfinite(total).all():
            return [count, total, total * _SUM_SCALE]
        return [count, total, np.where(total == 0, 0, super().leaf(chunk) * (count * _SUM_SCALE))]

    def branch(self, *partials: list[Any]) -> list[Any]:
        counts, *sums = zip(*partials, strict=True)
        return [sum(counts), *(self.apply(Operator.SUM, np.stack(terms), 0) for terms in sums)]

    def finish(self, partial: list[Any]) -> list[Array]:
        count, total, scaled = partial
        return [np.where(np.isfinite(total), total / count, scaled / (count * _SUM_SCALE))]


class ProductTree(Tree):
    """A chunk's product may leave the range where the whole does not, so it is a mantissa and an exponent."""

    def leaf(self, chunk: Chunk) -> Array:
        terms = super().leaf(chunk)[None]
        if not (np.isfinite(terms) & (abs(terms) >= np.finfo(self.work).tiny)).all():
            factors = _reduced(Operator.PROD, chunk.values, chunk.mask, (), self.work, self.skipna)
            terms = np.moveaxis(factors, self.axes, range(len(self.axes))).reshape(-1, terms.size)
        return self.multiply(terms, 0)

    def branch(self, *partials: Array) -> Array:
        return self.multiply(np.stack([one[0] for one in partials]), sum(one[1] for one in partials))

    def finish(self, partial: Array) -> list[Array]:
        return [_scaled(partial[0], partial[1].real.clip(-5000, 5000).astype(np.int32))]

    def multiply(self, terms: Array, exponent: Array) -> Array:
        while True:
            exponents = np.frexp(np.maximum(abs(terms.real), abs(terms.imag)))[1]
            terms, exponent = _scaled(terms, -exponents), exponent + exponents.sum(0, np.float64)
            if len(terms) == 1:
                return np.stack([terms[0], exponent])
            rows = min(len(terms), _MANTISSAS)
            blocks = terms[len(terms) % rows :].reshape(rows, -1, terms.shape[1])
            terms = np.concatenate([terms[: len(terms) % rows], self.apply(Operator.PROD, blocks, 0)])


def _scaled(values: Array, exponents: Array) -> Array:
    return np.ldexp(values[..., None].view(np.float64), exponents[..., None]).view(values.dtype)[..., 0]


class ExtremesTree(Tree):
    """Whether any value was left, and then the extremes: a NaN alone could mean either."""

    def leaf(self, chunk: Chunk) -> list[Array]:
        extremes = self.fold(self.operator, chunk)
        if self.skipna:
            return [extremes[0] == extremes[0], *extremes]
        if chunk.mask is None:
            return [np.ones_like(extremes[0], bool), *extremes]
        mask = np.broadcast_to(chunk.mask, chunk.values.shape)
        return [_reduced(Operator.ANY, mask, None, self.axes).ravel(), *extremes]

    def branch(self, *partials: list[Array]) -> list[Array]:
        present, *extremes = map(np.stack, zip(*partials, strict=True))
        operators = [Operator.MIN, Operator.MAX] if self.operator == Operator.MINMAX else [self.operator]
        return [present.any(0), *(_reduced(*pair, present, 0) for pair in zip(operators, extremes, strict=True))]

    def finish(self, partial: list[Array]) -> list[Array]:
        return partial[1:]


class PlaceTree(Tree):
    """The extreme, and its index in the whole array or -1."""

    def leaf(self, chunk: Chunk) -> list[Array]:
        (found,), shape = self.fold(self.operator, chunk), chunk.values.shape
        index, output = found, np.arange(found.size, like=found)
        place, step, coordinates = 0, 1, []
        for axis in reversed(range(len(shape))):
            if axis in self.axes:
                index, at = divmod(index, shape[axis])
                place, step = place + (chunk.origin[axis] + at) * step, step * self.shape[axis]
            else:
                output, at = divmod(output, shape[axis])
            coordinates += [at] * (shape[axis] > 1)
        return [chunk.values.squeeze()[(*coordinates[::-1], ...)].ravel(), np.where(found < 0, -1, place)]

    def branch(self, *partials: list[Array]) -> list[Array]:
        values, places = map(np.stack, zip(*partials, strict=True))
        present = places >= 0
        best = _reduced(Operator.MIN if self.operator == Operator.ARGMIN else Operator.MAX, values, present, 0)
        first = _reduced(Operator.MIN, places, present & ((values == best) | (values != values)), 0)
        return [best, np.where(present.any(0), first, -1)]

    def finish(self, partial: list[Array]) -> list[Array]:
        return partial[1:]


class MomentsTree(Tree):
    """The moments of each part of the values."""

    def leaf(self, chunk: Chunk) -> list[Moments]:
        values, parts = chunk.values, []
        is_complex = values.dtype.kind == "c"
        if is_complex and self.skipna:  # a NaN in one part takes the other out too
            chunk = chunk._replace(mask=(values == values) & (True if chunk.mask is None else chunk.mask))
        for part in [values.real, values.imag] if is_complex else [values]:
            parts.append(Moments.of(*self.fold(Operator.PARTIAL_MOMENTS, chunk._replace(values=part))))
        return parts

    def branch(self, *partials: list[Moments]) -> list[Moments]:
        return [functools.reduce(Moments.merged, parts) for parts in zip(*partials, strict=True)]

    def finish(self, partial: list[Moments]) -> list[Array]:
        mean, count = partial[0].mean, partial[0].terms
        if len(partial) == 2:
            mean = np.stack([part.mean for part in partial], 1).view(np.complex128)[:, 0]
        if self.operator == Operator.MEAN:
            return [mean]
        squares, unit = functools.reduce(Squares.plus, [part.squares for part in partial])
        variance = np.where(count > self.ddof, squares / (count - self.ddof), np.nan)
        if self.operator == Operator.STD:
            return [np.sqrt(variance) * unit]
        return [mean, variance * unit * unit] if self.operator == Operator.MOMENTS else [variance * unit * unit]


_TREES = {Operator.MEAN: MeanTree, Operator.PROD: ProductTree}
_TREES |= dict.fromkeys([Operator.SUM, Operator.NORM, Operator.ALL, Operator.ANY], Tree)
_TREES |= dict.fromkeys([Operator.MIN, Operator.MAX, Operator.MINMAX], ExtremesTree)
_TREES |= dict.fromkeys([Operator.ARGMIN, Operator.ARGMAX], PlaceTree)
_TREES |= dict.fromkeys(VARIANCES, MomentsTree)


def tree_for(call: Reduce) -> Tree:
    kind, tree = element_of("the result", call.dtype).kind, _TREES[call.operator]
    work = np.dtype({Kind.FLOATING: np.float64, Kind.COMPLEX: np.complex128}.get(kind, call.dtype))
    if tree is ProductTree and kind == Kind.INTEGER:  # wrapping loses nothing on the way
        tree = Tree
    if tree is MeanTree and (call.skipna or isinstance(call, ReduceWhere)):  # which counts as it reads
        tree = MomentsTree
    dtypes = tuple(result.dtype for result in call.results())
    return tree(call.operator, call.input_shape, call.axes, call.skipna, call.ddof, work, dtypes)
