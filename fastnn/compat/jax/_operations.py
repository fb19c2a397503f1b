"""Each operation by our kernels, and in JAX's own operations. Axes count from the end, so `vmap` can add more."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax import numpy as jnp

import fastnn
from fastnn._core.arguments import Shape, axes_of
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType
from fastnn._ops import epilogue, lrn, pool
from fastnn._regions import Regions, cells_of


@dataclass(frozen=True)
class Operation(ABC):
    dtype: DType  # of the result

    @property
    def inputs(self) -> int:
        return 1

    def shape(self, shape: Shape) -> Shape:
        return shape

    @abstractmethod
    def value(self, *inputs_and_out: Array, **_: Any) -> None: ...

    @abstractmethod
    def gradient(self, *inputs_grad_and_outs: Array, **_: Any) -> None: ...

    @abstractmethod
    def in_jax(self, *inputs: Any, **_: Any) -> jax.Array: ...

    def widened(self, x: jax.Array) -> jax.Array:
        return x.astype(np.float64 if np.float64 in (x.dtype, self.dtype) else np.float32)


def _from_the_end(axis: int | tuple[int, ...], rank: int) -> tuple[int, ...]:
    return tuple(one - rank for one in axes_of(axis, rank))


@dataclass(frozen=True)
class Lrn(Operation):
    options: tuple[tuple[str, Any], ...]
    reach: tuple[tuple[int, int], ...]
    scale: float

    @classmethod
    def checked(cls, x: jax.Array, *arguments: Any) -> Self:
        (size, axis, origin), norm, _ = parsed = lrn.Lrn.parse(*arguments)
        call = lrn.Lrn(x, *parsed)
        names = ("size", "axis", "origin", "alpha", "beta", "bias", "norm_by_size")
        options = tuple(zip(names, (size, _from_the_end(axis, x.ndim), origin, *norm), strict=True))
        return cls(jax.dtypes.canonicalize_dtype(call.dtype), options, tuple(call.reach), call.scale)

    def value(self, x: Array, out: Array) -> None:
        fastnn.lrn(x, **dict(self.options), dtype=self.dtype, out=out)

    def gradient(self, x: Array, grad: Array, out: Array) -> None:
        fastnn.lrn_grad(grad, x, **dict(self.options), out=out)

    def in_jax(self, x: jax.Array) -> jax.Array:
        x, options = self.widened(x), dict(self.options)
        reach = ((0, 0),) * (x.ndim - len(self.reach)) + self.reach
        sums = jax.lax.reduce_window(x * x, 0.0, jax.lax.add, [sum(one) + 1 for one in reach], [1] * x.ndim, reach)
        norm = options["bias"] + self.scale * sums
        return jnp.where(norm == 0, 0, x * jnp.where(norm == 0, 1, norm) ** -options["beta"]).astype(self.dtype)


@dataclass(frozen=True)
class Pool(Operation):
    regions: Regions

    @classmethod
    def of(cls, call: pool.Pool, regions: Regions) -> Self:
        axis = _from_the_end(regions.axis, len(call.shape))
        regions = Regions(regions.boundaries, axis=axis, overlapping=regions.overlapping)
        return cls(jax.dtypes.canonicalize_dtype(call.dtype), regions)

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

        return self.along_each_axis(x, first_maximum)


class AvgPool(Pool):
    @classmethod
    def checked(cls, x: jax.Array, regions: Regions, dtype: Any) -> Self:
        return cls.of(pool.AvgPool(x, *pool.AvgPool.parse(cells_of(regions), dtype)), regions)

    def value(self, x: Array, out: Array) -> None:
        fastnn.fractional_avg_pool(x, self.regions, dtype=self.dtype, out=out)

    def gradient(self, _: Array, grad: Array, out: Array) -> None:
        if grad.dtype == out.dtype:
            fastnn.fractional_avg_pool_grad(grad, self.regions, out=out)
        else:
            wide = np.float64 if np.float64 in (grad.dtype, out.dtype) else np.float32
            out[...] = fastnn.fractional_avg_pool_grad(grad.astype(wide), self.regions)

    def in_jax(self, x: jax.Array) -> jax.Array:
        return self.along_each_axis(self.widened(x), lambda cells, real: cells.mean(-1, where=real)).astype(self.dtype)


@dataclass(frozen=True)
class Epilogue(Operation):
    """Under `vmap`, the bias has the added axes too."""

    has_bias: bool
    axis: int
    slope: float
    norm: Lrn | None
    pooling: MaxPool | None

    @classmethod
    def checked(cls, x: jax.Array, biases: list[jax.Array], axis: Any, slope: Any, norm: Any, regions: Any) -> Self:
        operation, norm = epilogue.BiasedEpilogue if biases else epilogue.Epilogue, epilogue.lrn_arguments(norm)
        call = operation(
            x, *biases, *operation.parse(axis, slope, norm, None if regions is None else cells_of(regions))
        )
        wide = jax.ShapeDtypeStruct(x.shape, call.work)
        norm = norm and Lrn.checked(wide, norm[0], call.axis, *norm[1:], None)
        return cls(
            x.dtype, bool(biases), call.axis - x.ndim, call.slope, norm, regions and MaxPool.checked(wide, regions)
        )

    @property
    def inputs(self) -> int:
        return 1 + self.has_bias

    def shape(self, shape: Shape) -> Shape:
        return self.pooling.shape(shape) if self.pooling else shape

    def steps(self) -> dict[str, Any]:
        norm = self.norm and {name: value for name, value in self.norm.options if name != "axis"}
        return {
            "axis": self.axis,
            "negative_slope": self.slope,
            "lrn": norm,
            "regions": self.pooling and self.pooling.regions,
        }

    def samples(self, arrays: tuple[Array, ...]) -> Iterator[list[Array]]:
        for index in np.ndindex(arrays[1].shape[:-1] if self.has_bias else ()):
            yield [array[index] for array in arrays]

    def value(self, *arrays: Array, **_: Any) -> None:
        for *inputs, out in self.samples(arrays):
            fastnn.epilogue(*inputs, **self.steps(), out=out)

    def gradient(self, *arrays: Array, **_: Any) -> None:
        unwanted = [] if self.has_bias else [np.empty(arrays[0].shape[self.axis], self.dtype)]
        for *inputs, grad, dx, dbias in self.samples((*arrays, *unwanted)):
            fastnn.epilogue_grad(grad, *inputs, **self.steps(), out=(dx, dbias))

    def in_jax(self, x: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        x = self.widened(x)
        if bias is not None:
            x += jnp.expand_dims(bias, [axis for axis in range(bias.ndim - 1, x.ndim) if axis != self.axis + x.ndim])
        x = jnp.where(x <= 0, x * self.slope if self.slope else 0, x)
        for step in filter(None, (self.norm, self.pooling)):
            x = step.in_jax(x)
        return x.astype(self.dtype)
