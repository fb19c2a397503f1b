"""Softmax and its logarithm over any axes, and their gradients."""

from numpy.typing import DTypeLike

from fastnn._core.arguments import Integers
from fastnn._core.backend import Array
from fastnn._normalise import normalise


def softmax(
    x: Array, *, axis: Integers, dtype: DTypeLike | None = None, where: Array | None = None, out: Array | None = None
) -> Array:
    """``exp(x) / sum(exp(x))`` over some axes. The other arguments are those of `layer_norm`.

    A value counts as -inf where the bool array `where`, which broadcasts to x, is false. A slice of nothing but -inf
    gives zeros, and one with a NaN or +inf gives NaN.

    Examples
    --------
    >>> fastnn.softmax([[5, 9], [7, 7]], axis=1, where=np.tri(2, dtype=bool))
    array([[1. , 0. ],
           [0.5, 0.5]])
    """
    return normalise(("Softmax", axis, 0.0, dtype), out, x=x, where=where)


def log_softmax(
    x: Array, *, axis: Integers, dtype: DTypeLike | None = None, where: Array | None = None, out: Array | None = None
) -> Array:
    """The logarithm of `softmax`, whose arguments it has. A result near 0 keeps its digits.

    Examples
    --------
    >>> fastnn.log_softmax([25, 0], axis=0)
    array([-1.38879439e-11, -2.50000000e+01])
    """
    return normalise(("LogSoftmax", axis, 0.0, dtype), out, x=x, where=where)


def softmax_grad(grad: Array, y: Array, *, axis: Integers, out: Array | None = None) -> Array:
    """The gradient of `softmax`, from its result `y` and the gradient `grad` of that.

    Examples
    --------
    >>> fastnn.softmax_grad([1, 0], [0.5, 0.5], axis=0)
    array([ 0.25, -0.25])
    """
    return normalise(("SoftmaxGrad", axis), out, y=y, grad=grad)


def log_softmax_grad(grad: Array, y: Array, *, axis: Integers, out: Array | None = None) -> Array:
    """The gradient of `log_softmax`, from its result `y` and the gradient `grad` of that.

    Examples
    --------
    >>> fastnn.log_softmax_grad([1, 0], np.log([0.5, 0.5]), axis=0)
    array([ 0.5, -0.5])
    """
    return normalise(("LogSoftmaxGrad", axis), out, y=y, grad=grad)
