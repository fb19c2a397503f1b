# cython: binding=True, annotation_typing=False
"""Adding a bias along some axes, and its gradient."""

import numpy as np
from numpy.typing import DTypeLike

from fastnn._core.arguments import Integers
from fastnn._core.backend import Array
from fastnn._dispatch import dispatch
from fastnn._ops.bias import BiasAdd, BiasAddGrad

_NUMBERS = (int, float, np.generic)
BiasAddScaled = BiasAdd.taking("x", "bias", "scale")


def bias_add(
    x: Array,
    bias: Array,
    *,
    axis: Integers,
    scale: Array | float | None = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """Adds ``bias[i]`` to every element of x whose index along `axis` is i.

    Parameters
    ----------
    x : array of floats, integers (which wrap) or complex numbers
    bias : array with exactly the lengths of x along `axis`
        It is converted to the result's dtype. An integer that does not fit is an error.
    axis : int or tuple
        In the order of the bias's own axes.
    scale : number, or array like bias, optional
        Gives ``(x + bias) * scale``, and needs a floating result.
    dtype : dtype, optional
        Of the result; by default that of x.
    out : array, optional
        Receives the result, and has exactly its shape and dtype. ``out=x`` works in place.

    Examples
    --------
    >>> fastnn.bias_add([[1, 2], [3, 4]], [10, 20], axis=0)
    array([[11, 12],
           [23, 24]])
    >>> fastnn.bias_add(np.uint8([[0, 255]]), [-100, -55], axis=1, scale=[0.5, 0.25], dtype="f4")
    array([[-50.,  50.]], dtype=float32)
    >>> frames, dark = np.uint16([[[12, 25]], [[14, 29]]]), np.float32([[10, 21]])
    >>> fastnn.bias_add(frames, -dark, axis=(1, 2), scale=0.5, dtype="f4").tolist()
    [[[1.0, 2.0]], [[2.0, 4.0]]]
    """
    if scale is None or isinstance(scale, _NUMBERS):
        return dispatch(BiasAdd, (x, bias), (axis, dtype, scale), out)
    return dispatch(BiasAddScaled, (x, bias, scale), (axis, dtype, None), out)


def bias_add_grad(grad: Array, *, axis: Integers, dtype: DTypeLike | None = None, out: Array | None = None) -> Array:
    """The gradient of `bias_add` with respect to the bias: the sum of `grad` over every axis but those of `axis`.

    Floats are accumulated in higher precision and rounded once. `dtype` and `out` are as in `bias_add`.

    >>> fastnn.bias_add_grad([[1, 2], [3, 4]], axis=0)
    array([3, 7])
    """
    return dispatch(BiasAddGrad, (grad,), (axis, dtype), out)
