"""Arrays of floats with their exponents kept apart, so that no square, product or power leaves the range.

Float64 would not serve: JAX has it only in its 64-bit mode, and some devices not at all.
"""

import math
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
from jax import numpy as jnp

from fastnn._core.dtypes import DType

# Both leave room in an int32 for the products of many factors.
_LARGEST_EXPONENT = 2**16  # of a power
ZERO_EXPONENT = -(2**24)  # so that a zero never sets the scale of a sum


@dataclass(frozen=True)
class Scaled:
    """The numbers `mantissa * 2**exponent`. Mantissas start near 1, and a few steps do not take them far."""

    mantissa: jax.Array
    exponent: jax.Array

    @classmethod
    def of(cls, values: jax.Array) -> Self:
        mantissa, exponent = jnp.frexp(values)
        return cls(mantissa, jnp.where(mantissa == 0, ZERO_EXPONENT, exponent))

    @classmethod
    def constant(cls, value: float, dtype: DType) -> Self:
        mantissa, exponent = math.frexp(value)
        return cls(dtype.type(mantissa), np.int32(exponent if value else ZERO_EXPONENT))

    def rounded(self) -> jax.Array:
        """In two steps, since the mantissa may bring back an exponent that is itself out of range."""
        half = self.exponent >> 1
        return _shifted(_shifted(self.mantissa, half), self.exponent - half)

    def padded(self, axis: int, before: int, after: int) -> "Scaled":
        """With zeros. A negative amount cuts."""
        amounts = [(0, 0, 0)] * self.mantissa.ndim
        amounts[axis] = (before, after, 0)
        mantissa = jax.lax.pad(self.mantissa, np.zeros((), self.mantissa.dtype), amounts)
        return Scaled(mantissa, jax.lax.pad(self.exponent, np.array(ZERO_EXPONENT, self.exponent.dtype), amounts))

    def __mul__(self, other: "Scaled") -> "Scaled":
        return Scaled(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def __add__(self, other: "Scaled") -> "Scaled":
        exponent = jnp.maximum(self.exponent, other.exponent)
        first, second = (_shifted(one.mantissa, one.exponent - exponent) for one in (self, other))
        return Scaled(first + second, exponent)

    def reciprocal(self) -> "Scaled":
        """Zero for zero."""
        is_zero = self.mantissa == 0
        return Scaled(jnp.where(is_zero, 0, 1 / self.mantissa), jnp.where(is_zero, ZERO_EXPONENT, -self.exponent))

    def power(self, power: float) -> "Scaled":
        """Of numbers that are not negative. Zero for zero."""
        base = Scaled.of(self.mantissa)
        mantissa, exponent = 2 * base.mantissa, (base.exponent + self.exponent - 1).astype(base.mantissa.dtype)
        whole, fraction = _log2_of_power(mantissa, exponent, power)
        is_zero = mantissa == 0
        result = jnp.where(jnp.isfinite(mantissa), jnp.exp2(fraction), mantissa ** int(np.sign(power)))  # inf or NaN
        return Scaled(jnp.where(is_zero, 0, result), jnp.where(is_zero | (result == 0), ZERO_EXPONENT, whole))


def _shifted(values: jax.Array, places: jax.Array) -> jax.Array:
    """Times `2**places`, or the nearest normal power of two: never 0 or inf, which could make a NaN."""
    limits = jnp.finfo(values.dtype)
    biased = jnp.clip(places, limits.minexp, limits.maxexp - 1) + (limits.maxexp - 1)
    return values * jax.lax.bitcast_convert_type(biased.astype(f"int{limits.bits}") << limits.nmant, values.dtype)


def _log2_of_power(mantissa: jax.Array, exponent: jax.Array, power: float) -> tuple[jax.Array, jax.Array]:
    """As an integer and a small rest. Rounding `power * exponent` as a whole would cost the rest its last digits."""
    power = min(max(power, -(2.0**64)), 2.0**64)
    coarse = round(power * 2**11) / 2**11  # whose product with an exponent is exact
    exact, rest = coarse * exponent, (power - coarse) * exponent + power * jnp.log2(mantissa)
    whole = jnp.round(exact + rest)
    fraction = jnp.clip((exact - whole) + rest, -1, 1)
    return jnp.clip(whole, -_LARGEST_EXPONENT, _LARGEST_EXPONENT).astype(np.int32), fraction
