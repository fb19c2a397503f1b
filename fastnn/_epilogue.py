"""What follows a convolution, in one pass over memory, and its gradient."""

import inspect
from collections.abc import Mapping
from typing import Any

from fastnn import _lrn
from fastnn._core.arguments import Integers, shown
from fastnn._core.backend import Array
from fastnn._dispatch import dispatch_given
from fastnn._ops.epilogue import Epilogue
from fastnn._ops.pool import cache_of
from fastnn._regions import Regions, cells_of

_FORWARD, _GRADIENT = Epilogue.taking("x", "bias"), Epilogue.taking("x", "grad", "winners", "bias")
_LRN_KEYS = ("size", "alpha", "beta", "bias", "norm_by_size", "origin")
_KEYWORDS = {key: inspect.signature(_lrn.lrn).parameters[key].default for key in _LRN_KEYS}


def lrn_arguments(lrn: Any) -> tuple[Any, ...] | None:
    """A mapping's values, in a tuple that a cache can have as a key."""
    if lrn is None:
        return None
    if type(lrn) is not dict and not isinstance(lrn, Mapping):
        raise TypeError(f"lrn must be a mapping of lrn's keywords or None, not {shown(lrn)}")
    arguments = {**_KEYWORDS, **lrn}
    if len(arguments) > len(_LRN_KEYS):
        raise TypeError(f"lrn={shown(lrn)} must have no other keys than {', '.join(_LRN_KEYS)}")
    return tuple(arguments.values())


def _run(operation: Any, inputs: Any, axis: Any, slope: Any, lrn: Any, regions: Any, is_pair: Any, out: Any) -> Any:
    if regions is None:
        return dispatch_given(operation, inputs, (axis, slope, lrn_arguments(lrn), None, is_pair), out)
    arguments = axis, slope, lrn_arguments(lrn), cells_of(regions), is_pair
    return dispatch_given(operation, inputs, arguments, out, cache_of(regions))


def input_grad(
    grad: Array, x: Array, *, axis: int, negative_slope: float, lrn: Any, regions: Any, winners: Any = None, out: Array
) -> Array:
    """The first result of `epilogue_grad` alone, for a drop-in that has no bias."""
    return _run(_GRADIENT, (x, grad, winners, None), axis, negative_slope, lrn, regions, False, out)


def epilogue(
    x: Array,
    bias: Array | None = None,
    *,
    axis: Integers,
    negative_slope: float = 0.0,
    lrn: Mapping[str, Any] | None = None,
    regions: Regions | None = None,
    return_winners: bool = False,
    out: Array | None = None,
) -> Array:
    """A bias, a leaky ReLU, LRN and max pooling, in that order. A step that is None is left out.

    Parameters
    ----------
    x : array of floats
        Half types are computed in float32, and rounded once.
    bias : 1-D array, exactly as long as the axis, optional
    axis : int
        Of the channels, for the bias and for LRN.
    negative_slope : float
        What a value of 0 or less is multiplied by: 0 is a ReLU, and 1 is no activation.
    lrn : mapping, optional
        Any of `lrn`'s size, alpha, beta, bias, norm_by_size and origin; ``{}`` has its defaults.
    regions : Regions, optional
        On other axes. `regular_regions` gives those of ordinary pooling.
    return_winners : bool
        Whether the result is the pair of y and the pooling's winners, as from `fractional_max_pool`. Needs `regions`.
    out : array or pair, optional
        Receives the result, and has exactly its shape and dtype.

    Examples
    --------
    >>> x = np.array([[1.0, -2, 3, 0], [-5, -6, 7, 8]])
    >>> fastnn.epilogue(x, [1, 0], axis=0, regions=fastnn.regular_regions(x.shape, 2, axis=1))
    array([[2., 4.],
           [0., 8.]])
    """
    return _run(_FORWARD, (x, bias), axis, negative_slope, lrn, regions, return_winners, out)


def epilogue_grad(
    grad: Array,
    x: Array,
    bias: Array | None = None,
    *,
    axis: Integers,
    negative_slope: float = 0.0,
    lrn: Mapping[str, Any] | None = None,
    regions: Regions | None = None,
    winners: Array | None = None,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """The gradients of `epilogue` with respect to x and to the bias, also if there is none. It needs nothing saved.

    `grad` has the shape of the epilogue's result, and is converted to the dtype of x. `out` is a pair.
    The activation's slope is `negative_slope` at 0, and 1 at NaN. The epilogue's `winners` spare it the search.

    >>> fastnn.epilogue_grad([[10, 20], [30, 40]], [[1.0, -2], [3, 4]], axis=0, negative_slope=0.5)
    (array([[10., 10.],
           [30., 40.]]), array([20., 70.]))
    """
    return _run(_GRADIENT, (x, grad, winners, bias), axis, negative_slope, lrn, regions, True, out)  # type: ignore[no-any-return]
