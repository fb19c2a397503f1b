# cython: binding=True, annotation_typing=False
"""Reductions over any axes."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from fastnn._core.arguments import Integers
from fastnn._core.backend import Array
from fastnn._dispatch import dispatch, dispatch_given
from fastnn._ops.quantile import Quantile
from fastnn._ops.reduce import Reduce

ReduceWhere = Reduce.taking("x", "where")
ReduceWeighted = Reduce.taking("x", "where", "weights")
QuantileWhere = Quantile.taking("x", "where")


def _reduce(x: Array, where: Array | None, options: tuple[Any, ...], out: Any) -> Any:
    return dispatch(Reduce, (x,), options, out) if where is None else dispatch(ReduceWhere, (x, where), options, out)


def _weighted(x: Array, where: Array | None, weights: Array | None, options: tuple[Any, ...], out: Any) -> Any:
    if weights is None:
        return _reduce(x, where, options, out)
    return dispatch_given(ReduceWeighted, (x, where, weights), (f"weighted_{options[0]}", *options[1:]), out)


def reduce_sum(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    where: Array | None = None,
    weights: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The sum over some axes, as `numpy.sum`. Floats are accumulated in higher precision, and rounded once.

    Parameters
    ----------
    x : array of bool, integers, floats or complex numbers
        Masked values are left out, and the result is then masked where nothing is left.
    axis : int, or a tuple or list of them, optional
        By default all axes; ``()`` reduces none.
    keepdims : bool
        Whether the reduced axes stay, with length 1.
    dtype : dtype, optional
        Of the result; by default NumPy's. It never narrows the arithmetic.
    skipna : bool
        Whether NaNs are left out.
    where : array of bool that broadcasts to x, optional
        Values are left out where it is false.
    weights : real array that broadcasts to x, optional
        Each value's factor; 0 leaves it out. Their sum stands for the count, and the result is floating.
        Only sums, means and variances take them.
    out : array, optional
        Receives the result, and has exactly its shape and dtype.

    Examples
    --------
    >>> fastnn.reduce_sum([[1, 2], [3, 4]], axis=0)
    array([4, 6])
    >>> fastnn.reduce_sum([[1, np.nan], [3, 4]], axis=1, skipna=True, where=[False, True])
    array([0., 4.])
    """
    return _weighted(x, where, weights, ("sum", axis, keepdims, dtype, skipna), out)


def reduce_mean(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    where: Array | None = None,
    weights: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The mean over some axes, as `numpy.mean`; NaN for no values. The arguments are those of `reduce_sum`.

    >>> fastnn.reduce_mean([[1, 2], [3, 4]], axis=1)
    array([1.5, 3.5])
    >>> fastnn.reduce_mean([[np.nan, 4, 10]], axis=1, skipna=True, weights=[5, 1, 2])
    array([8.])
    """
    return _weighted(x, where, weights, ("mean", axis, keepdims, dtype, skipna), out)


def reduce_prod(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    where: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The product over some axes, as `numpy.prod`. The arguments are those of `reduce_sum`.

    >>> fastnn.reduce_prod([[1, 2], [3, 4]], axis=1)
    array([ 2, 12])
    """
    return _reduce(x, where, ("prod", axis, keepdims, dtype, skipna), out)


def reduce_euclidean_norm(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    where: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The root of the sum of squared magnitudes, as `numpy.linalg.vector_norm`, but no square over- or underflows.

    The arguments are those of `reduce_sum`.

    >>> fastnn.reduce_euclidean_norm([[3e200, 4e200]], axis=1)
    array([5.e+200])
    """
    return _reduce(x, where, ("euclidean_norm", axis, keepdims, dtype, skipna), out)


def reduce_min(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    skipna: bool = False,
    where: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The minimum of real values, as `numpy.min`: NaN if any is. The arguments are those of `reduce_sum`.

    >>> fastnn.reduce_min([[1, 5], [3, 4]], axis=0)
    array([1, 4])
    """
    return _reduce(x, where, ("min", axis, keepdims, None, skipna), out)


def reduce_max(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    skipna: bool = False,
    where: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The maximum of real values, as `numpy.max`: NaN if any is. The arguments are those of `reduce_sum`.

    >>> fastnn.reduce_max([[1, 5], [3, 4]], axis=0)
    array([3, 5])
    """
    return _reduce(x, where, ("max", axis, keepdims, None, skipna), out)


def reduce_all(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    where: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Whether no value is zero, as `numpy.all`; it stops early. The arguments are those of `reduce_sum`.

    >>> fastnn.reduce_all([[1, 0], [3, 4]], axis=1)
    array([False,  True])
    """
    return _reduce(x, where, ("all", axis, keepdims, None), out)


def reduce_any(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    where: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Whether any value is not zero, as `numpy.any`; it stops early. The arguments are those of `reduce_sum`.

    >>> fastnn.reduce_any([[1, 0], [0, 0]], axis=1)
    array([ True, False])
    """
    return _reduce(x, where, ("any", axis, keepdims, None), out)


def reduce_minmax(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    skipna: bool = False,
    where: Array | None = None,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """`reduce_min` and `reduce_max` in one pass. `out` is a pair.

    >>> fastnn.reduce_minmax([[1, 5], [3, 4]], axis=0)
    (array([1, 4]), array([3, 5]))
    """
    return _reduce(x, where, ("minmax", axis, keepdims, None, skipna), out)  # type: ignore[no-any-return]


def reduce_argmin(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    skipna: bool = False,
    where: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The index of the first minimum, or of the first NaN, as int64; -1 where nothing is left.

    Over several axes it counts through them in rising order, as `numpy.unravel_index` reads it.
    The arguments are those of `reduce_sum`.

    >>> fastnn.reduce_argmin([[1, 5], [1, 4]], axis=0)
    array([0, 1])
    """
    return _reduce(x, where, ("argmin", axis, keepdims, None, skipna), out)


def reduce_argmax(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    skipna: bool = False,
    where: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The index of the first maximum, or of the first NaN. All else is as in `reduce_argmin`.

    >>> fastnn.reduce_argmax([[[1, 9], [4, 4]], [[9, 0], [4, 8]]], axis=(0, 2))
    array([1, 3])
    """
    return _reduce(x, where, ("argmax", axis, keepdims, None, skipna), out)


def reduce_var(
    x: Array,
    axis: Integers | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    where: Array | None = None,
    weights: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The variance over some axes, as `numpy.var`, but in one pass, and accurate however large the mean.

    It divides by ``count - ddof``, and is NaN where that is not positive. It is real for complex input.
    The other arguments are those of `reduce_sum`.

    >>> fastnn.reduce_var([[1, 4], [3, 3]], axis=1, ddof=1)
    array([4.5, 0. ])
    """
    return _weighted(x, where, weights, ("var", axis, keepdims, dtype, skipna, ddof), out)


def reduce_std(
    x: Array,
    axis: Integers | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    where: Array | None = None,
    weights: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The standard deviation: the root of `reduce_var`, whose arguments it has.

    >>> fastnn.reduce_std([[299, 301, np.nan]], axis=1, skipna=True)
    array([1.])
    """
    return _weighted(x, where, weights, ("std", axis, keepdims, dtype, skipna, ddof), out)


def reduce_moments(
    x: Array,
    axis: Integers | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    where: Array | None = None,
    weights: Array | None = None,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """`reduce_mean` and `reduce_var` in one pass. `out` is a pair, and a complex `dtype` gives a real variance.

    >>> fastnn.reduce_moments([[1, 4], [3, 3]], axis=1)
    (array([2.5, 3. ]), array([2.25, 0.  ]))
    """
    return _weighted(x, where, weights, ("moments", axis, keepdims, dtype, skipna, ddof), out)  # type: ignore[no-any-return]


def reduce_count(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    where: Array | None = None,
    out: Array | None = None,
) -> Array:
    """How many values are not NaN, as int64. The arguments are those of `reduce_sum`.

    >>> fastnn.reduce_count([[1, np.nan], [3, 4]], axis=1)
    array([1, 2])
    """
    return _reduce(x, where, ("count", axis, keepdims, None, True), out)


def reduce_logsumexp(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    where: Array | None = None,
    out: Array | None = None,
) -> Array:
    """``log(sum(exp(x)))`` of real values, without overflow; -inf for none. The arguments are those of `reduce_sum`.

    >>> fastnn.reduce_logsumexp([[1000, 1000], [0, -np.inf]], axis=1)
    array([1000.69314718,    0.        ])
    """
    return _reduce(x, where, ("logsumexp", axis, keepdims, dtype, skipna), out)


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
    """The median over some axes, as `numpy.median`: `reduce_quantile` at 0.5, whose other arguments it has.

    >>> fastnn.reduce_median([[1, 9, 2], [3, np.nan, 4]], axis=1, skipna=True)
    array([2. , 3.5])
    """
    return dispatch_given(QuantileWhere, (x, where), (0.5, "linear", axis, keepdims, dtype, skipna), out)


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
    return dispatch_given(QuantileWhere, (x, where), (q, method, axis, keepdims, dtype, skipna), out)
