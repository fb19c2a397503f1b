"""What a chunk hands on for a variance, and how two of those are joined."""

from typing import NamedTuple

import numpy as np

from fastnn._core.backend import Array

_HUGE_UNIT, _TINY_UNIT = 2.0**700, 2.0**-700  # as in the kernels


class Squares(NamedTuple):
    """Sums of squared deviations, which are measured in a unit that keeps each sum within range."""

    total: Array
    unit: Array | float  # just 1.0, unless some need another

    def plus(self, other: "Squares") -> "Squares":
        if isinstance(self.unit, float) and isinstance(other.unit, float):
            return Squares(self.total + other.total, 1.0)
        units = [np.where(one.total == 0, _TINY_UNIT, one.unit) for one in (self, other)]
        common = np.maximum(*units)
        own, others = (unit / common for unit in units)
        return Squares(self.total * own * own + other.total * others * others, common)


class Moments(NamedTuple):
    terms: Array  # their count
    mean: Array
    rest: Array  # what the mean lacks by rounding
    squares: Squares

    @classmethod
    def of(cls, centre: Array, scatter: Array) -> "Moments":
        """From the results of `Operator.PARTIAL_MOMENTS`. A sum that only just fitted gets another unit."""
        total, terms = np.where(scatter.imag == 0, 0, scatter.real), scatter.imag.copy()
        unit, further = _unit_for(terms), _unit_for(total, power=2)
        rest = np.where(np.isfinite(centre.imag), centre.imag, 0)
        squares = Squares(_over(_over(total, further), further), unit * further)
        return cls(_over(terms, unit), centre.real.copy(), rest, squares)

    def merged(self, other: "Moments") -> "Moments":
        """Chan's formula. Means that are infinite, or too far apart to subtract, are only weighted."""
        a, b = self.centred_like(other), other.centred_like(self)
        gap, share = (b.mean - a.mean) + (b.rest - a.rest), b.terms / (a.terms + b.terms)
        step, unit = a.rest + gap * share, _unit_for(gap)
        mean = a.mean + step
        rest, scaled_gap = step - (mean - a.mean), _over(gap, unit)
        if not (is_near := np.isfinite(gap)).all():
            weighted = np.where(a.mean == b.mean, a.mean, a.mean * (1 - share) + b.mean * share)
            mean, rest = np.where(is_near, mean, weighted), np.where(is_near, rest, 0)
            scaled_gap = np.where(is_near, scaled_gap, b.mean / unit - a.mean / unit)
        between = scaled_gap * share * scaled_gap * a.terms
        between[a.terms == 0] = 0
        return Moments(a.terms + b.terms, mean, rest, a.squares.plus(b.squares).plus(Squares(between, unit)))

    def centred_like(self, other: "Moments") -> "Moments":
        """Where it has no terms, and so no mean of its own."""
        if not (is_empty := self.terms == 0).any():
            return self
        mean, rest = np.where(is_empty, other.mean, self.mean), np.where(is_empty, other.rest, self.rest)
        return self._replace(mean=mean, rest=rest)


def _unit_for(values: Array, power: int = 1) -> Array | float:
    """One in which deviations have squares well within range, given their first or second power."""
    sizes, limit = abs(values), 2.0 ** (400 * power)
    is_huge, is_tiny = sizes > limit, (sizes < 1 / limit) & (sizes > 0)
    if not (is_huge.any() or is_tiny.any()):
        return 1.0
    return np.where(is_huge, _HUGE_UNIT, np.where(is_tiny, _TINY_UNIT, 1.0))


def _over(values: Array, unit: Array | float) -> Array:
    return values if isinstance(unit, float) else values / unit
