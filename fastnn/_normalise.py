"""Layer and RMS normalisation and softmax over any axes, and their gradients."""

from typing import Any

from numpy.typing import DTypeLike

from fastnn._core.arguments import Integers, shown
from fastnn._core.backend import Array
from fastnn._dispatch import dispatch_given
from fastnn._ops.normalise import Normalise

Norm, NormGrad = Normalise.taking("x", "scale", "bias"), Normalise.taking("x", "grad", "scale", "bias")
Softmax, SoftmaxGrad = Normalise.taking("x", "where"), Normalise.taking("y", "grad")


def _gradients(options: tuple[Any, ...], out: Any, x: Array, grad: Array, **affine: Array | None) -> Any:
    exists = [True, *(one is not None for one in affine.values())]
    if out is not None:
        names = ", ".join(f"d{name}" if is_one else "None" for name, is_one in zip(("x", *affine), exists, strict=True))
        if not isinstance(out, tuple | list):
            raise TypeError(f"out is a {type(out).__name__}, but must be like the result: ({names})")
        if [one is not None for one in out[:4]] != exists:
            raise ValueError(f"out={shown(out)} must be like the result: ({names})")
        out = tuple(one for one in out if one is not None) if any(exists[1:]) else out[0]
    results = dispatch_given(NormGrad, (x, grad, *affine.values()), options, out)
    remaining = iter(results if any(exists[1:]) else [results])
    return tuple(next(remaining) if is_one else None for is_one in exists)


def layer_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Integers,
    eps: float = 1e-5,
    dtype: DTypeLike | None = None,
    skipna: bool = False,
    out: Array | None = None,
) -> Array:
    """``(x - mean) / sqrt(var + eps) * scale + bias``. The axes make it layer, group, instance or batch normalisation.

    Parameters
    ----------
    x : array of bool, integers or floats
    scale, bias : real arrays that broadcast to x, optional
        They are converted to the result's dtype.
    axis : int or tuple
        Those of the mean and the variance.
    eps : float
        Finite and not negative. Where the divisor is 0, so is the normalised value.
    dtype : floating dtype, optional
        Of the result; by default that of x, and float64 for integers and bool.
    skipna : bool
        Whether NaNs are left out of the statistics. They stay NaN.
    out : array, optional
        Receives the result, and has exactly its shape and dtype. ``out=x`` works in place.

    Examples
    --------
    >>> fastnn.layer_norm([[1, 3], [0, 8]], [1, 10], axis=1, eps=0)
    array([[-1., 10.],
           [-1., 10.]])
    """
    return dispatch_given(Norm, (x, scale, bias), ("LayerNorm", axis, eps, dtype, skipna), out)


def rms_norm(
    x: Array,
    scale: Array | None = None,
    *,
    axis: Integers,
    eps: float = 1e-5,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """``x / sqrt(mean(x**2) + eps) * scale``. The arguments are those of `layer_norm`.

    >>> fastnn.rms_norm([1, -7], axis=0, eps=0)
    array([ 0.2, -1.4])
    """
    return dispatch_given(Norm, (x, scale), ("RmsNorm", axis, eps, dtype), out)


def layer_norm_grad(
    grad: Array,
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Integers,
    eps: float = 1e-5,
    out: tuple[Array, Array | None, Array | None] | None = None,
) -> tuple[Array, Array | None, Array | None]:
    """The gradients ``(dx, dscale, dbias)`` of `layer_norm`, for the gradient `grad` of its result.

    All have the dtype of that result. The last two have the shapes of `scale` and `bias`, and are None where those
    are; so is that entry of `out`.

    >>> fastnn.layer_norm_grad([[1, 2]], [[1, 3]], [1, 1], axis=1, eps=0)
    (array([[0., 0.]]), array([-1.,  2.]), None)
    """
    return _gradients(("LayerNormGrad", axis, eps), out, x, grad, scale=scale, bias=bias)  # type: ignore[no-any-return]


def rms_norm_grad(
    grad: Array,
    x: Array,
    scale: Array | None = None,
    *,
    axis: Integers,
    eps: float = 1e-5,
    out: tuple[Array, Array | None] | None = None,
) -> tuple[Array, Array | None]:
    """The gradients ``(dx, dscale)`` of `rms_norm`, as in `layer_norm_grad`.

    >>> fastnn.rms_norm_grad([2, 0], [1, -1], axis=0, eps=0)
    (array([1., 1.]), None)
    """
    return _gradients(("RmsNormGrad", axis, eps), out, x, grad, scale=scale)  # type: ignore[no-any-return]


def softmax(
    x: Array, *, axis: Integers, dtype: DTypeLike | None = None, where: Array | None = None, out: Array | None = None
) -> Array:
    """``exp(x) / sum(exp(x))`` over some axes. The other arguments are those of `layer_norm`.

    A value counts as -inf where the bool array `where`, which broadcasts to x, is false. A slice of nothing but -inf
    gives zeros, and one with a NaN or +inf gives NaN.

    >>> fastnn.softmax([[5, 9], [7, 7]], axis=1, where=np.tri(2, dtype=bool))
    array([[1. , 0. ],
           [0.5, 0.5]])
    """
    return dispatch_given(Softmax, (x, where), ("Softmax", axis, 0.0, dtype), out)


def log_softmax(
    x: Array, *, axis: Integers, dtype: DTypeLike | None = None, where: Array | None = None, out: Array | None = None
) -> Array:
    """The logarithm of `softmax`, whose arguments it has. A result near 0 keeps its digits.

    >>> fastnn.log_softmax([25, 0], axis=0)
    array([-1.38879439e-11, -2.50000000e+01])
    """
    return dispatch_given(Softmax, (x, where), ("LogSoftmax", axis, 0.0, dtype), out)


def softmax_grad(grad: Array, y: Array, *, axis: Integers, out: Array | None = None) -> Array:
    """The gradient of `softmax`, from its result `y` and the gradient `grad` of that.

    >>> fastnn.softmax_grad([1, 0], [0.5, 0.5], axis=0)
    array([ 0.25, -0.25])
    """
    return dispatch_given(SoftmaxGrad, (y, grad), ("SoftmaxGrad", axis), out)


def log_softmax_grad(grad: Array, y: Array, *, axis: Integers, out: Array | None = None) -> Array:
    """The gradient of `log_softmax`, from its result `y` and the gradient `grad` of that.

    >>> fastnn.log_softmax_grad([1, 0], np.log([0.5, 0.5]), axis=0)
    array([ 0.5, -0.5])
    """
    return dispatch_given(SoftmaxGrad, (y, grad), ("LogSoftmaxGrad", axis), out)
