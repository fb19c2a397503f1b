"""Medians and quantiles over any axes."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from fastnn._core.arguments import Integers
from fastnn._core.backend import Array
from fastnn._dispatch import dispatch
from fastnn._ops.over_axes import taking
from fastnn._ops.quantile import Quantile


def _rank(x: Array, where: Array | None, options: tuple[Any, ...], out: Array | None) -> Array:
    if where is None:
        return dispatch(Quantile, (x,), options, out)
    return dispatch(taking(Quantile, "where"), (x, where), options, out)


def reduce_median(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    where: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The median over some axes, as `numpy.median`: `reduce_quantile` at 0.5.

    Examples
    --------
    >>> fastnn.reduce_median([[1, 9, 2], [3, np.nan, 4]], axis=1, skipna=True)
    array([2. , 3.5])
    """
    return _rank(x, where, (0.5, "linear", axis, keepdims, dtype, skipna), out)


def reduce_quantile(
    x: Array,
    q: float | Sequence[float] | Array,
    axis: Integers | None = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    where: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Exact quantiles over some axes, as `numpy.quantile`, but x is not copied.

    The result is floating, and NaN for a slice with a NaN or with nothing left. The other arguments are those of
    `reduce_sum`.

    Parameters
    ----------
    x : array of bool, integers or floats
    q : number from 0 to 1, or a sequence of them
        A sequence adds a first axis to the result.
    method : "linear", "lower", "higher", "nearest" or "midpoint"
        What lies between two ranks.

    Examples
    --------
    >>> fastnn.reduce_quantile([2, 7, np.inf], [0.25, 0.5, 0.75])
    array([4.5, 7. , inf])
    """
    return _rank(x, where, (q, method, axis, keepdims, dtype, skipna), out)
