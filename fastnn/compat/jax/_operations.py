"""Each operation by our kernels, and in JAX's own operations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax import numpy as jnp

import fastnn
from fastnn._core.arguments import Shape, axes_of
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
    def of(cls, call: pool.Pool, regions: Regions, *others: Any) -> Self:
        axis = _from_the_end(regions.axis, len(call.shape))
        regions = Regions(regions.boundaries, axis=axis, overlapping=regions.overlapping)
        return cls(jax.dtypes.canonicalize_dtype(call.dtype), 1, regions, *others)

    def shape(self, shape: Shape) -> Shape:
        counts = {axis: len(one) - 1 for axis, one in zip(self.regions.axis, self.regions.boundaries, strict=True)}
        return tuple(counts.get(axis, length) for axis, length in enumerate(shape, -len(shape)))

    def along_each_axis(self, x: jax.Array, reduce: Any) -> jax.Array:
        """From the last. `reduce` gets (..., cells, taps) and which taps are real; a small cell repeats its last."""
        for axis, boundaries in sorted(zip(self.regions.axis, self.regions.boundaries, strict=True), reverse=True):
            first, last = boundaries[:-1, None], np.minimum(boundaries[1:] + self.regions.overlapping, boundaries[-1])
            taps, last = first + np.arange((last - boundaries[:-1]).max()), last[:, None] - 1
            x = jnp.moveaxis(reduce(jnp.moveaxis(x, axis, -1)[..., np.minimum(taps, last)], taps <= last), -1, axis)
        return x


class MaxPool(Pool):
    @classmethod
    def checked(cls, x: jax.Array, regions: Regions) -> Self:
        return cls.of(pool.MaxPool(x, cells_of(regions), None), regions)

    def value(self, x: Array, out: Array) -> None:
        fastnn.fractional_max_pool(x, self.regions, out=out)

    def gradient(self, x: Array, grad: Array, out: Array) -> None:
        fastnn.fractional_max_pool_grad(grad, x, self.regions, out=out)

    def in_jax(self, x: jax.Array) -> jax.Array:
        def first_maximum(cells: jax.Array, _: Array) -> jax.Array:
            return jnp.take_along_axis(cells, cells.argmax(-1, keepdims=True), -1)[..., 0]

        if jnp.issubdtype(x.dtype, np.floating):  # so that the shares of a gradient are rounded once
            x = x.astype(_working_dtype(x.dtype))
        return self.along_each_axis(x, first_maximum).astype(self.dtype)


@dataclass(frozen=True)
class AvgPool(Pool):
    is_linear = True
    source: DType

    @classmethod
    def checked(cls, x: jax.Array, regions: Regions, dtype: Any) -> Self:
        return cls.of(pool.AvgPool(x, *pool.AvgPool.parse(cells_of(regions), dtype)), regions, x.dtype)

    def input_types(self, grad: Any, *_: Any) -> Group:
        shape = resized("grad", grad.shape, cells_of(self.regions).by_axis(grad.ndim), pooling=False)
        return [grad.update(shape=shape, dtype=self.source)]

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
        (source,) = self.input_types(jax.typeof(grad))
        (result,) = jax.linear_transpose(self.means, source.update(dtype=work))(grad.astype(work))
        return [result.astype(self.source)]

    def means(self, x: jax.Array) -> jax.Array:
        return self.along_each_axis(x, lambda cells, real: cells.mean(-1, where=real))


@dataclass(frozen=True)
class Epilogue(Operation):
    """Under `vmap`, the bias has the added axes too."""

    axis: int
    slope: float
    norm: Lrn | None
    pooling: MaxPool | None

    @classmethod
    def checked(cls, x: jax.Array, biases: list[jax.Array], axis: Any, slope: Any, norm: Any, regions: Any) -> Self:
        operation, norm = epilogue.BiasedEpilogue if biases else epilogue.Epilogue, lrn_arguments(norm)
        cells = None if regions is None else cells_of(regions)
        axis, slope, *_ = operation.parse(axis, slope, norm, cells, False)
        call = operation(x, *biases, axis, slope, None, cells, False)  # LRN is checked below: a length may be symbolic
        wide = jax.ShapeDtypeStruct(x.shape, call.work)
        norm = norm and Lrn.checked(wide, norm[0], call.axis, *norm[1:], None)
        return cls(
            x.dtype, 1 + len(biases), call.axis - x.ndim, call.slope, norm, regions and MaxPool.checked(wide, regions)
        )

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
        for *inputs, out in self.samples(arrays):
            fastnn.epilogue(*inputs, **self.steps(), out=out)

    def gradient(self, *arrays: Array) -> None:
        if self.inputs == 1:
            x, grad, dx = arrays
            return input_grad(grad, x, **self.steps(), out=dx)
        for x, bias, grad, dx, dbias in self.samples(arrays):
            fastnn.epilogue_grad(grad, x, bias, **self.steps(), out=(dx, dbias))

    def in_jax(self, x: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        x = x.astype(_working_dtype(self.dtype))
        if bias is not None:
            others = [axis for axis in range(bias.ndim - 1, x.ndim) if axis != self.axis + x.ndim]
            x += jnp.expand_dims(bias.astype(x.dtype), others)
        x = jnp.where(x <= 0, x * self.slope if self.slope else 0, x)
        for step in filter(None, (self.norm, self.pooling)):
            x = apply(step, x)
        return x.astype(self.dtype)
