"""Checks of plain arguments. Each returns built-in, hashable values, fit to be keys of a cache of checked calls."""

import math
import numbers
import operator
import reprlib
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from numpy.exceptions import AxisError

from fastnn._core.limits import MOST_AXES

T = TypeVar("T")
Shape = tuple[int, ...]
Ints = int | tuple[int, ...]
Integers = SupportsIndex | Sequence[SupportsIndex]


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() < 1000 else "a huge integer"  # which Python may not print


def shown(value: Any) -> str:
    """A value for an error message, cut short if it is huge."""
    return _Brief().repr(value)


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def integer(name: str, value: Any) -> int:
    if not isinstance(value, bool | np.bool_):
        try:
            return int(operator.index(value))
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, not {shown(value)}")


def integers(name: str, value: Any) -> Ints:
    """An integer, or a tuple from a sequence of them."""
    if type(value) is int:
        return value
    if type(value) is tuple and len(value) <= MOST_AXES:
        for item in value:
            if type(item) is not int:
                break
        else:
            return value
    if not is_sequence(value):
        return integer(name, value)
    if len(value[: MOST_AXES + 1]) > MOST_AXES:
        raise ValueError(f"{name}={shown(value)} has more entries than an array can have axes")
    return tuple(integer(f"each entry of {name}", item) for item in value)


def real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, numbers.Real) and type(value).__name__ != "bfloat16":
        raise TypeError(f"{name} must be a real number, not {shown(value)}")
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def degrees(value: Any) -> float:
    """Of freedom."""
    if not (ddof := real("ddof", value)) >= 0:
        raise ValueError(f"ddof={ddof} must be 0 or more")
    return ddof


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, np.bool_ | numbers.Integral) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {shown(value)}")


def truth(name: str, value: Any) -> bool:
    """For a drop-in whose peer takes any object as a flag."""
    try:
        return bool(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be true or false, but {shown(value)} is neither") from None


def as_tuple(value: T | tuple[T, ...]) -> tuple[T, ...]:
    return value if isinstance(value, tuple) else (value,)


def axes_of(axis: Ints, rank: int) -> tuple[int, ...]:
    """The axes, counted from the front, in the order given."""
    for one in as_tuple(axis):
        if not -rank <= one < rank:
            raise AxisError(one if abs(one) < 2**63 else 2**63, rank, "axis")
    axes = tuple(one % rank for one in as_tuple(axis))
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis={shown(axis)} names an axis twice, for an array of dimension {rank}")
    return axes


def for_each_axis(name: str, value: T | tuple[T, ...], count: int) -> tuple[T, ...]:
    if not isinstance(value, tuple):
        return (value,) * count
    if len(value) != count:
        raise ValueError(f"{name}={shown(value)} must be one number, or one for each of the {count} axes")
    return value
