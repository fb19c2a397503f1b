"""Each operation by our kernels, and in JAX's own operations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax import numpy as jnp

import fastnn
from fastnn._core.arguments import Shape, axes_of, flag
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType
from fastnn._core.layout import stand_in
from fastnn._epilogue import input_grad, lrn_arguments
from fastnn._ops import epilogue, lrn, pool
from fastnn._regions import Regions, cells_of, resized
from fastnn.compat.jax import _lrn
from fastnn.compat.jax._primitive import Group, Operation, apply

_ANY_LENGTH = 2**31  # stands for a symbolic one, where a window is cut to its axis


def _working_dtype(*dtypes: DType) -> DType:
    return np.dtype(np.float64 if np.float64 in dtypes else np.float32)


def _from_the_end(axis: int | tuple[int, ...], rank: int) -> tuple[int, ...]:
    return tuple(one - rank for one in axes_of(axis, rank))


def _rounded_once(gradient: Callable[..., Array], grad: Array, out: Array) -> None:
    """The kernels would first round a gradient of another dtype, which may not fit the new one."""
    if grad.dtype == out.dtype:
        gradient(grad, out=out)
    else:
        out[...] = gradient(grad.astype(_working_dtype(grad.dtype, out.dtype)))


def _into(outs: Sequence[Array]) -> dict[str, Any]:
    return {"out": outs[0]} if len(outs) == 1 else {"out": outs, "return_winners": True}


@dataclass(frozen=True)
class Lrn(Operation):
    options: tuple[tuple[str, Any], ...]
    norm: _lrn.Norm

    @classmethod
    def checked(cls, x: jax.Array, *arguments: Any) -> Self:
        (size, axis, origin), norm, _ = parsed = lrn.Lrn.parse(*arguments)
        shape = tuple(_ANY_LENGTH if jax.export.is_symbolic_dim(length) else length for length in x.shape)
        call, axis = lrn.Lrn(stand_in(shape, x.dtype), *parsed), _from_the_end(axis, x.ndim)
        names = ("size", "axis", "origin", "alpha", "beta", "bias", "norm_by_size")
        options = tuple(zip(names, (size, axis, origin, *norm), strict=True))
        window = tuple((one, *call.reach[one]) for one in axis)
        return cls(jax.dtypes.canonicalize_dtype(call.dtype), 1, options, (window, call.scale, call.bias, call.beta))

    def value(self, x: Array, out: Array) -> None:
        fastnn.lrn(x, **dict(self.options), dtype=self.dtype, out=out)

    def gradient(self, x: Array, grad: Array, out: Array) -> None:
        def kernel(grad: Array, out: Array | None = None) -> Array:
            return fastnn.lrn_grad(grad, x, **dict(self.options), dtype=grad.dtype, out=out)

        _rounded_once(kernel, grad, out)

    def derivative(self, point: Group, grad: jax.Array | None, directions: Sequence[Group]) -> Group:
        (x,) = point
        work = _working_dtype(x.dtype, self.dtype)
        arrays = jax.tree.map(lambda one: one.astype(work), (x, grad, *(one for (one,) in directions)))
        return [_lrn.derivative(self.norm, *arrays).astype(self.dtype if grad is None else x.dtype)]


@dataclass(frozen=True)
class Pool(Operation):
    regions: Regions

    @classmethod
    def of(cls, call: pool.Pool, regions: Regions, **others: Any) -> Self:
        axis = _from_the_end(regions.axis, len(call.shape))
        regions = Regions(regions.boundaries, axis=axis, overlapping=regions.overlapping)
        return cls(jax.dtypes.canonicalize_dtype(call.dtype), 1, regions, **others)

    def shape(self, shape: Shape) -> Shape:
        counts = {axis: len(one) - 1 for axis, one in zip(self.regions.axis, self.regions.boundaries, strict=True)}
        return tuple(counts.get(axis, length) for axis, length in enumerate(shape, -len(shape)))

    def unpooled(self, pooled: Any, dtype: DType) -> Any:
        """The type of an input."""
        shape = resized("grad", pooled.shape, cells_of(self.regions).by_axis(pooled.ndim), pooling=False)
        return pooled.update(shape=shape, dtype=dtype)

    def axes(self) -> Iterator[tuple[int, Array, Array]]:
        """From the last, each with its cells' starts and widths."""
        for axis, boundaries in sorted(zip(self.regions.axis, self.regions.boundaries, strict=True), reverse=True):
            yield axis, boundaries[:-1], pool.cell_widths(boundaries, self.regions.overlapping)


def _taps(x: jax.Array, axis: int, starts: Array, widths: Array) -> jax.Array:
    """As (..., cells, taps). A narrow cell repeats its last."""
    return jnp.moveaxis(x, axis, -1)[..., starts[:, None] + np.minimum(np.arange(widths.max()), widths[:, None] - 1)]


def _along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape([-1 if one == axis else 1 for one in range(-rank, 0)])


class MaxPool(Pool):
    @classmethod
    def checked(cls, x: jax.Array, regions: Regions, return_winners: Any) -> Self:
        call = pool.MaxPool(x, cells_of(regions), None)
        dtype = jax.dtypes.canonicalize_dtype(pool.winners_dtype(regions.boundaries, regions.overlapping))
        return cls.of(call, regions, winners_dtype=dtype, returns_winners=flag("return_winners", return_winners))

    def value(self, x: Array, *outs: Array) -> None:
        fastnn.fractional_max_pool(x, self.regions, **_into(outs))

    def by_winners(self, inputs: Group, y: jax.Array, winners: jax.Array) -> tuple[Operation, Group]:
        return AtWinners(self.dtype, 1, self.regions, notes=1), [winners]

    def in_jax(self, x: jax.Array) -> Any:
        places, inner = jnp.zeros_like(x, int), 1
        for axis, starts, widths in self.axes():
            cells = [_taps(one, axis, starts, widths) for one in (x, places)]
            best = cells[0].argmax(-1, keepdims=True)
            chosen = [*(jnp.take_along_axis(one, best, -1) for one in cells), best]
            x, places, best = (jnp.moveaxis(one[..., 0], -1, axis) for one in chosen)
            places, inner = places + best * inner, inner * _along(widths, axis, x.ndim)
        return (x, places.astype(self.winners_dtype)) if self.returns_winners else x


@dataclass(frozen=True)
class AtWinners(Pool):
    """The derivative of max pooling. Its point is the winners; after an activation, also y and any bias."""

    is_linear = True
    axis: int = -1  # of the bias
    slope: float = 1

    def input_types(self, winners: Any, *others: Any) -> Group:
        return [self.unpooled(winners, self.dtype), *others[1 : self.inputs]]

    def gradient(self, winners: Array, *arrays: Array) -> None:
        grad, dx, *dbias = arrays[self.notes - 1 :]
        if self.slope != 1:  # a maximum has its winner's sign
            y = arrays[0].astype(_working_dtype(self.dtype) if self.slope else self.dtype, copy=False)
            grad = input_grad(grad, y, axis=self.axis, negative_slope=self.slope, lrn=None, regions=None, out=None)
        _rounded_once(partial(fastnn.fractional_max_pool_grad, x=None, regions=self.regions, winners=winners), grad, dx)
        for out in dbias:
            fastnn.bias_add_grad(dx, axis=(*range(out.ndim - 1), self.axis), out=out)

    def derivative(self, point: Group, grad: jax.Array | None, directions: Sequence[Group]) -> Group:
        def linear(*inputs: jax.Array) -> jax.Array:
            y = self.picked(_biased(self.axis, *inputs), point[0])
            return (y if self.slope == 1 else _rectified(y, point[1], self.slope)).astype(self.dtype)

        if grad is None:
            return [linear(*directions[0])]
        return list(jax.linear_transpose(linear, *self.input_types(*map(jax.typeof, point)))(grad))

    def picked(self, x: jax.Array, winners: jax.Array) -> jax.Array:
        places, indices, inner = winners.astype(int), 0, 1
        for axis, starts, widths in self.axes():
            places, within = divmod(places, _along(widths, axis, x.ndim))
            indices, inner = indices + (_along(starts, axis, x.ndim) + within) * inner, inner * x.shape[axis]
        axes, last = sorted(self.regions.axis), range(-len(self.regions.axis), 0)
        x, indices = (jnp.moveaxis(one, axes, last) for one in (x, indices))
        flat = (jax.lax.collapse(one, one.ndim - len(axes)) for one in (x, indices))
        return jnp.moveaxis(jnp.take_along_axis(*flat, axis=-1).reshape(indices.shape), last, axes)


@dataclass(frozen=True)
class AvgPool(Pool):
    is_linear = True
    source: DType

    @classmethod
    def checked(cls, x: jax.Array, regions: Regions, dtype: Any) -> Self:
        return cls.of(pool.AvgPool(x, *pool.AvgPool.parse(cells_of(regions), dtype)), regions, source=x.dtype)

    def input_types(self, grad: Any, *_: Any) -> Group:
        return [self.unpooled(grad, self.source)]

    def value(self, x: Array, out: Array) -> None:
        fastnn.fractional_avg_pool(x, self.regions, dtype=self.dtype, out=out)

    def gradient(self, grad: Array, out: Array) -> None:
        _rounded_once(partial(fastnn.fractional_avg_pool_grad, regions=self.regions), grad, out)

    def derivative(self, point: Group, grad: jax.Array | None, directions: Sequence[Group]) -> Group:
        work = _working_dtype(self.source, self.dtype)
        if grad is None:
            x = directions[0][0].astype(work)
            means, without_overflow = self.means(x), self.means(x * 2.0**-32) * 2.0**32
            return [jnp.where(jnp.isfinite(means), means, without_overflow).astype(self.dtype)]
        (result,) = jax.linear_transpose(self.means, self.unpooled(jax.typeof(grad), work))(grad.astype(work))
        return [result.astype(self.source)]

    def means(self, x: jax.Array) -> jax.Array:
        for axis, starts, widths in self.axes():
            is_real = np.arange(widths.max()) < widths[:, None]
            x = jnp.moveaxis(_taps(x, axis, starts, widths).mean(-1, where=is_real), -1, axis)
        return x


def _biased(axis: int, x: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """In the working dtype. Under `vmap`, the bias has the added axes too."""
    x = x.astype(_working_dtype(x.dtype))
    if bias is None:
        return x
    others = [one for one in range(bias.ndim - 1, x.ndim) if one != axis + x.ndim]
    return x + jnp.expand_dims(bias.astype(x.dtype), others)


def _rectified(terms: jax.Array, signs: jax.Array, slope: float) -> jax.Array:
    return jnp.where(signs <= 0, terms * slope if slope else 0, terms)


@dataclass(frozen=True)
class Epilogue(Operation):
    axis: int
    slope: float
    norm: Lrn | None
    pooling: MaxPool | None

    @classmethod
    def checked(cls, x: jax.Array, biases: list[jax.Array], axis: Any, slope: Any, *steps: Any) -> Self:
        (norm, regions, is_pair), operation = steps, epilogue.Epilogue.taking("x", *["bias"] * len(biases))
        norm, cells = lrn_arguments(norm), None if regions is None else cells_of(regions)
        axis, slope, *_, is_pair = operation.parse(axis, slope, norm, cells, is_pair)
        call = operation(x, *biases, axis, slope, None, cells, is_pair)  # without LRN, whose length may be symbolic
        wide = jax.ShapeDtypeStruct(x.shape, call.work)
        norm = Lrn.checked(wide, norm[0], call.axis, *norm[1:], None) if norm else None
        pooling = regions and MaxPool.checked(wide, regions, False)
        winners = {"winners_dtype": pooling and pooling.winners_dtype, "returns_winners": is_pair}
        return cls(x.dtype, 1 + len(biases), call.axis - x.ndim, call.slope, norm, pooling, **winners)

    def by_winners(self, inputs: Group, y: jax.Array, winners: jax.Array) -> tuple[Operation, Group]:
        if self.norm or not self.pooling:
            return super().by_winners(inputs, y, winners)
        point = [winners, y, *inputs[1:]]
        return AtWinners(self.dtype, self.inputs, self.pooling.regions, self.axis, self.slope, notes=len(point)), point

    def shape(self, shape: Shape) -> Shape:
        return self.pooling.shape(shape) if self.pooling else shape

    def steps(self) -> dict[str, Any]:
        norm = self.norm and {name: value for name, value in self.norm.options if name != "axis"}
        regions = self.pooling and self.pooling.regions
        return {"axis": self.axis, "negative_slope": self.slope, "lrn": norm, "regions": regions}

    def samples(self, arrays: tuple[Array, ...]) -> Iterator[list[Array]]:
        for index in np.ndindex(arrays[1].shape[:-1] if self.inputs == 2 else ()):
            yield [array[index] for array in arrays]

    def value(self, *arrays: Array) -> None:
        for sample in self.samples(arrays):
            steps = self.steps() | _into(sample[self.inputs :])
            fastnn.epilogue(*sample[: self.inputs], **steps)

    def gradient(self, *arrays: Array) -> None:
        for sample in self.samples(arrays):
            (*point, grad), outs = sample[: -self.inputs], sample[-self.inputs :]
            steps: Any = self.steps() | {"winners": point.pop() if self.notes else None}
            if self.inputs == 1:
                input_grad(grad, *point, **steps, out=outs[0])
            else:
                fastnn.epilogue_grad(grad, *point, **steps, out=(outs[0], outs[1]))

    def in_jax(self, *inputs: jax.Array) -> Any:
        x = _biased(self.axis, *inputs)
        x = _rectified(x, x, self.slope)
        x = apply(self.norm, x) if self.norm else x
        if self.pooling is None:
            return x.astype(self.dtype)
        y, winners = apply(replace(self.pooling, returns_winners=True), x)
        return (y.astype(self.dtype), winners) if self.returns_winners else y.astype(self.dtype)
