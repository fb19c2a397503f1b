"""LRN and its derivatives of any order, in JAX's own operations.

They are written out, since JAX would take its own through plain floats, whose range the steps leave.
"""

import operator
from collections.abc import Iterable, Iterator
from functools import partial, reduce

import jax

from fastnn.compat.jax._scaled import Scaled

Window = tuple[tuple[int, int, int], ...]  # for each of its axes: the axis, and the reach before and after an index
Norm = tuple[Window, float, float, float]  # and the scale, bias and beta
Directions = tuple[Scaled, ...]


@partial(jax.jit, static_argnums=0)
def derivative(norm: Norm, x: jax.Array, grad: jax.Array | None, *directions: jax.Array) -> jax.Array:
    """Of LRN, or with `grad` of its gradient, once along each direction. All are float32, or all float64."""
    terms, along = _Terms(x, *norm), tuple(map(Scaled.of, directions))
    return (terms.normalised(0, along) if grad is None else terms.gradient(Scaled.of(grad), along)).rounded()


class _Terms:
    """With `norm = bias + scale * window_sums(x * x)`. Each method differentiates its formula along the directions."""

    def __init__(self, x: jax.Array, window: Window, scale: float, bias: float, beta: float) -> None:
        self.constant = partial(Scaled.constant, dtype=x.dtype)
        self.x, self.window, self.beta = Scaled.of(x), window, beta
        self.scale = self.constant(scale)
        self.norm = self.constant(bias) + self.scale * _window_sums(self.x * self.x, window)

    def power(self, lower: int, directions: Directions) -> Scaled:
        """`norm ** -(beta + lower)`"""
        if not directions:
            return reduce(operator.mul, [self.norm.reciprocal()] * lower, self.norm.power(-self.beta))
        return self.inner_factor(lower) * _sum(
            _window_sums(directions[0] * factor, self.window) * self.power(lower + 1, others)
            for factor, others in self.product_rule(directions[1:])
        )

    def normalised(self, lower: int, directions: Directions) -> Scaled:
        """`x * norm ** -(beta + lower)`"""
        return _sum(factor * self.power(lower, others) for factor, others in self.product_rule(directions))

    def gradient(self, grad: Scaled, directions: Directions) -> Scaled:
        """`grad * norm ** -beta - 2 * scale * beta * x * mirrored_sums(grad * x * norm ** -(beta + 1))`"""
        mirrored = tuple((axis, after, before) for axis, before, after in self.window)
        return grad * self.power(0, directions) + self.inner_factor(0) * _sum(
            factor * _window_sums(grad * self.normalised(1, others), mirrored)
            for factor, others in self.product_rule(directions)
        )

    def inner_factor(self, lower: int) -> Scaled:
        """What the chain rule puts before the next lower power."""
        return self.constant(-2) * self.scale * self.constant(self.beta + lower)

    def product_rule(self, directions: Directions) -> Iterator[tuple[Scaled, Directions]]:
        """For each term in a derivative of `x * f`: what has become of x, and the directions that are left to f."""
        yield self.x, directions
        for index, direction in enumerate(directions):
            yield direction, directions[:index] + directions[index + 1 :]


def _sum(terms: Iterable[Scaled]) -> Scaled:
    return reduce(operator.add, terms)


def _window_sums(values: Scaled, window: Window) -> Scaled:
    """From runs whose widths are the powers of two in the window's: pairwise, so that long windows stay accurate."""
    for axis, before, after in window:
        length, size = values.mantissa.shape[axis], before + 1 + after
        runs, parts = values.padded(axis, before, after), []
        for width in (2**bit for bit in range(size.bit_length())):
            if width > 1:
                runs = runs.padded(axis, 0, -width // 2) + runs.padded(axis, -width // 2, 0)
            if size & width:
                start = size % width
                parts.append(runs.padded(axis, -start, start + length - runs.mantissa.shape[axis]))
        values = _sum(parts)
    return values
