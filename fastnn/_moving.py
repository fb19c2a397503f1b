"""Statistics of each element's window."""

from collections.abc import Sequence
from typing import Literal, SupportsIndex

from numpy.typing import DTypeLike

from fastnn._core.arguments import Integers
from fastnn._core.backend import Array
from fastnn._dispatch import dispatch
from fastnn._ops.moving import Moving

Origin = SupportsIndex | Literal["trailing"] | Sequence[SupportsIndex | Literal["trailing"]]


def moving_sum(
    x: Array,
    size: Integers,
    *,
    axis: Integers,
    origin: Origin = 0,
    min_count: int = 1,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    out: Array | None = None,
) -> Array:
    """The `reduce_sum` of each element's window. A window is cut at the array's ends.

    Parameters
    ----------
    x : array of floats, integers or bool
    size : int, or one for each axis
        The window's length.
    axis : int or tuple
        One to three axes; several make a box.
    origin : "trailing" or an int, or one of those for each axis
        A trailing window ends at its element. Otherwise that of index i runs from ``i - size//2 - origin`` to
        ``i + (size-1)//2 - origin``, and must hold i.
    min_count : int
        A window with fewer values gives NaN. From 0 to the window's size; above 1, the result must be floating.
    dtype : dtype, optional
        Of the result; by default the reduction's. It never narrows the arithmetic.
    skipna : bool
        Whether NaNs are left out.
    out : array, optional
        Receives the result, and has exactly its shape and dtype.

    Examples
    --------
    >>> fastnn.moving_sum([1, 2, 3, 4], 3, axis=0)
    array([3, 6, 9, 7])
    """
    return dispatch(Moving, (x,), ("sum", size, axis, origin, min_count, dtype, skipna, 0), out)


def moving_mean(
    x: Array,
    size: Integers,
    *,
    axis: Integers,
    origin: Origin = 0,
    min_count: int = 1,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    out: Array | None = None,
) -> Array:
    """The `reduce_mean` of each element's window. The arguments are those of `moving_sum`.

    >>> fastnn.moving_mean([1, 3, np.nan, 7], 2, axis=0, origin="trailing", skipna=True)
    array([1., 2., 3., 7.])
    """
    return dispatch(Moving, (x,), ("mean", size, axis, origin, min_count, dtype, skipna, 0), out)


def moving_min(
    x: Array,
    size: Integers,
    *,
    axis: Integers,
    origin: Origin = 0,
    min_count: int = 1,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    out: Array | None = None,
) -> Array:
    """The `reduce_min` of each element's window. The arguments are those of `moving_sum`.

    >>> fastnn.moving_min([4, 1, 5, 9], 3, axis=0)
    array([1, 1, 1, 5])
    """
    return dispatch(Moving, (x,), ("min", size, axis, origin, min_count, dtype, skipna, 0), out)


def moving_max(
    x: Array,
    size: Integers,
    *,
    axis: Integers,
    origin: Origin = 0,
    min_count: int = 1,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    out: Array | None = None,
) -> Array:
    """The `reduce_max` of each element's window. The arguments are those of `moving_sum`.

    >>> fastnn.moving_max([4.0, 1, 5, 9], 2, axis=0, origin="trailing", min_count=2)
    array([nan,  4.,  5.,  9.])
    """
    return dispatch(Moving, (x,), ("max", size, axis, origin, min_count, dtype, skipna, 0), out)


def moving_var(
    x: Array,
    size: Integers,
    *,
    axis: Integers,
    origin: Origin = 0,
    min_count: int = 1,
    ddof: float = 0,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    out: Array | None = None,
) -> Array:
    """The `reduce_var` of each element's window, with its `ddof`. The other arguments are those of `moving_sum`.

    >>> fastnn.moving_var([1, 3, 3, 7], 2, axis=0, origin="trailing", ddof=1)
    array([nan,  2.,  0.,  8.])
    """
    return dispatch(Moving, (x,), ("var", size, axis, origin, min_count, dtype, skipna, ddof), out)


def moving_std(
    x: Array,
    size: Integers,
    *,
    axis: Integers,
    origin: Origin = 0,
    min_count: int = 1,
    ddof: float = 0,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    out: Array | None = None,
) -> Array:
    """The `reduce_std` of each element's window, with its `ddof`. The other arguments are those of `moving_sum`.

    >>> fastnn.moving_std([1, 3, 3, 7], 2, axis=0, origin="trailing")
    array([0., 1., 0., 2.])
    """
    return dispatch(Moving, (x,), ("std", size, axis, origin, min_count, dtype, skipna, ddof), out)
