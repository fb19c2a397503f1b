# cython: binding=True, annotation_typing=False
"""Local response normalisation and its gradient."""

from numpy.typing import DTypeLike

from fastnn._core.arguments import Integers
from fastnn._core.backend import Array
from fastnn._dispatch import dispatch
from fastnn._ops.lrn import Lrn

LrnGrad = Lrn.taking("x", "grad")


def lrn(
    x: Array,
    size: Integers = 5,
    *,
    axis: Integers,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    norm_by_size: bool = True,
    origin: Integers = 0,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """Local response normalisation: ``x * (bias + a * S) ** -beta``, where S sums ``x**2`` over a window.

    Parameters
    ----------
    x : array of floats, integers or bool
    size : int, or one for each axis
        The window's length. It counts zero outside the array.
    axis : int or tuple
        One axis normalises across channels; several make a box.
    alpha, beta, bias : float
        Finite; alpha and bias are not negative, and not both zero.
    norm_by_size : bool
        Whether ``a`` is alpha over the window's element count, or alpha itself.
    origin : int, or one for each axis
        The window of index i runs from ``i - size//2 - origin`` to ``i + (size-1)//2 - origin``, and must hold i.
        For an even size, 0 gives PyTorch's window and -1 gives ONNX's.
    dtype : floating dtype, optional
        Of the result. By default that of x, or float64 for integers and bool.
    out : array, optional
        Receives the result, and has exactly its shape and dtype.

    Examples
    --------
    >>> fastnn.lrn([0.0, 3.0, 4.0], 3, axis=0, alpha=1, beta=0.5, bias=0, norm_by_size=False)
    array([0. , 0.6, 0.8])
    """
    return dispatch(Lrn, (x,), (size, axis, alpha, beta, bias, norm_by_size, origin, dtype), out)


def lrn_grad(
    grad: Array,
    x: Array,
    size: Integers = 5,
    *,
    axis: Integers,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    norm_by_size: bool = True,
    origin: Integers = 0,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """The gradient of `lrn` with respect to x, given `grad`, the gradient with respect to its result.

    `grad` has the shape of x, and is converted to the result's dtype. The other arguments are those of `lrn`.

    >>> fastnn.lrn_grad([9.0, 0.0], [1.0, 2.0], 3, axis=0, alpha=1, beta=1, norm_by_size=False)
    array([ 1., -1.])
    """
    return dispatch(LrnGrad, (x, grad), (size, axis, alpha, beta, bias, norm_by_size, origin, dtype), out)
