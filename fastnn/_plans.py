"""What a back end is asked to do. A plan describes checked work on dense arrays, with axes in memory order.

`kernel` names the back end's function, and `types` has the element type of each of its arrays, the result last.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastnn._dtypes import Element


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    kernel: str
    types: tuple[Element, ...]


class NoRoom(Exception):
    """A kernel would need more scratch than its plan allows, and has done nothing."""


class Attempt(NamedTuple):
    """A precision for LRN, with what keeps its steps from over- or underflowing unnoticed."""

    work: Element
    limit: float  # a norm between 1 / limit and limit is trusted
    boost: float  # a power of two that the gradient's shared terms are scaled by


@dataclass(frozen=True, slots=True, eq=False)
class LrnPlan(Plan):
    axes: tuple[tuple[int, int, int], ...]  # each one's length, and the window's reach before and after an index
    scale: float
    bias: float
    beta: float
    attempts: tuple[Attempt, ...]  # each computes again what the one before left inf or NaN; the last trusts any norm
    scratch_limit: float  # in bytes


@dataclass(frozen=True, slots=True, eq=False)
class BiasPlan(Plan):
    inner: int  # adjacent elements with the same bias
    work: Element


@dataclass(frozen=True, slots=True, eq=False)
class PoolPlan(Plan):
    axes: tuple[tuple[int, NDArray[np.int64] | None], ...]  # each one's length, and its boundaries if it is pooled
    index_order: tuple[int, ...]  # the pooled ones, in the order that they have in the caller's array
    overlapping: bool
    work: Element
    share_work: Element  # what the shares of the maximum's gradient add up in
    uploads: dict[Any, Any]  # lives as long as the regions, for a back end to keep its copies of them in


@dataclass(frozen=True, slots=True, eq=False)
class PlanesPlan(Plan):
    """See _planes.py. The forward kernel writes its last input, the indices."""

    lengths: tuple[int, ...]  # these three are for depth, height and width
    counts: tuple[int, ...]
    window: tuple[int, ...]
    lanes: int  # the channels if they are last in memory, else 1


class Operator(IntEnum):
    """Numbered as in _cpu/rows/reduce_rows.hpp."""

    SUM = 0
    MEAN = 1
    PROD = 2
    NORM = 3
    MIN = 4
    MAX = 5
    ALL = 6
    ANY = 7


@dataclass(frozen=True, slots=True, eq=False)
class ReducePlan(Plan):
    """A complex sum, mean or norm is a real one with a further axis for the parts."""

    operator: Operator
    lengths: tuple[int, ...]  # of axes that are kept and reduced in turn
    ends_reduced: bool
    divisor: int  # the count for a mean, else 1
    tuned: bool  # whether the same call is likely to recur, so that timing ways to launch it pays
