"""Local response normalisation and its gradient."""

import dataclasses
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastnn import _dtypes
from fastnn._arguments import Integers, Shape, axes_of, flag, for_each_axis, integers, real, shown
from fastnn._backend import Array, Backend, Call
from fastnn._dispatch import adopt, adopt_pair
from fastnn._dtypes import REALS_AND_BOOL, DType, Element, Kind, element_of
from fastnn._layout import Order, merge_axes
from fastnn._plans import Attempt, LrnPlan, NoRoom
from fastnn._wide_lrn import WideLrn

_SCRATCH_BYTES = 15 << 20  # plus 5% of the input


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
    backend, x = adopt("x", x)
    return backend.execute(_check(x, None, size, axis, alpha, beta, bias, norm_by_size, origin, dtype), (x,), out)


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

    Examples
    --------
    >>> fastnn.lrn_grad([9.0, 0.0], [1.0, 2.0], 3, axis=0, alpha=1, beta=1, norm_by_size=False)
    array([ 1., -1.])
    """
    backend, x, grad = adopt_pair("x", x, "grad", grad)
    call = _check(x, grad.dtype, size, axis, alpha, beta, bias, norm_by_size, origin, dtype)
    if grad.shape != x.shape:
        raise ValueError(f"grad has shape {grad.shape}, but must have that of x: {x.shape}")
    return backend.execute(call, (x, grad), out)


class LrnCall(Call):
    def __init__(
        self,
        shape: Shape,
        x_dtype: DType,
        grad_dtype: DType | None,
        size: int | tuple[int, ...],
        axis: int | tuple[int, ...],
        alpha: float,
        beta: float,
        bias: float,
        norm_by_size: bool,
        origin: int | tuple[int, ...],
        dtype: DType | None,
    ) -> None:
        source = element_of("x", x_dtype, REALS_AND_BOOL)
        super().__init__(
            shape, shape, _dtypes.result_dtype(dtype, _dtypes.floating(x_dtype), Kind.FLOATING, Kind.FLOATING)
        )
        grads = () if grad_dtype is None else (_dtypes.converted("grad", grad_dtype, self.dtype, REALS_AND_BOOL),)
        self.types = (source, *grads, element_of("the result", self.dtype))

        axes = axes_of(axis, len(shape))
        if not axes:
            raise ValueError("axis=() must name at least one axis")
        sizes = for_each_axis("size", size, len(axes))
        self.reach = [(0, 0)] * len(shape)  # of the window, before and after an index
        for one, length, shift in zip(axes, sizes, for_each_axis("origin", origin, len(axes)), strict=True):
            self.reach[one] = _reach(length, shift, shape[one])

        for name, value in (("alpha", alpha), ("beta", beta), ("bias", bias)):
            if not math.isfinite(value):
                raise ValueError(f"{name}={value} must be finite")
        if alpha < 0 or bias < 0 or alpha == bias == 0:
            raise ValueError(f"alpha={alpha} and bias={bias} must not be negative, nor both zero")
        self.scale = float(Fraction(alpha) / math.prod(sizes)) if norm_by_size else alpha
        self.beta, self.bias = beta, bias

    def plan(self, order: Order) -> LrnPlan:
        merged = merge_axes(((self.shape[axis], self.reach[axis]) for axis in order), lambda reach: reach == (0, 0))
        return LrnPlan(
            kernel="lrn" if len(self.types) == 2 else "lrn_grad",
            types=self.types,
            axes=tuple((length, *reach) for length, reach in merged) or ((1, 0, 0),),
            scale=self.scale,
            bias=self.bias,
            beta=self.beta,
            attempts=tuple(self.attempts()),
            scratch_limit=_SCRATCH_BYTES + math.prod(self.shape) * self.types[0].size / 20,
        )

    def run(self, backend: Backend, order: Order | None, inputs: tuple[Array, ...], out: Array) -> None:
        plan: Any = self.plan_for(order)
        try:
            backend.launch(plan, inputs, out)
        except NoRoom:
            reach = [self.reach[axis] for axis in order] if order else self.reach
            work = np.dtype(np.float64) if self.is_narrow() and _is_moderate(self.bias, 100) else backend.extended
            wide = None if work is None else WideLrn(backend, plan, reach, work, (*inputs, out))
            if wide is not None and wide.is_feasible:
                wide.run()
            else:
                backend.launch(dataclasses.replace(plan, scratch_limit=math.inf), inputs, out)

    def is_narrow(self) -> bool:
        """Whether the dtypes fit float32, and the parameters keep every step far inside the range of float64."""
        fits = _dtypes.working_float(self.types[0], self.types[-1]) == Element.FLOAT32
        return fits and abs(self.beta) <= 2 and _is_moderate(self.scale, 80)

    def attempts(self) -> Iterator[Attempt]:
        """From the narrowest precision that the dtypes and the parameters allow."""
        beta, window = abs(self.beta), math.prod(before + after + 1 for before, after in self.reach)
        if self.is_narrow() and window <= 4096 and _is_moderate(self.scale, 30) and _is_moderate(beta, 20):
            yield Attempt(Element.FLOAT32, 2.0**40, 2.0**64)
        if _is_moderate(self.scale, 180) and _is_moderate(beta, 180):
            yield Attempt(Element.FLOAT64, 2.0 ** (600 / max(beta, 2)), 2.0**256)
        yield Attempt(Element.EXTENDED, math.inf, 1.0)


def _is_moderate(value: float, exponent: int) -> bool:
    return value == 0 or 2.0**-exponent <= value <= 2.0**exponent


def _reach(size: int, origin: int, length: int) -> tuple[int, int]:
    if size < 1:
        raise ValueError(f"size={shown(size)} must be at least 1")
    before, after = size // 2 + origin, (size - 1) // 2 - origin
    if before < 0 or after < 0:
        raise ValueError(f"origin={shown(origin)} must leave each element inside its own window of size {shown(size)}")
    farthest = max(length - 1, 0)
    return min(before, farthest), min(after, farthest)


_checked = lru_cache(maxsize=256)(LrnCall)


def _check(
    x: Array,
    grad_dtype: DType | None,
    size: Any,
    axis: Any,
    alpha: Any,
    beta: Any,
    bias: Any,
    norm_by_size: Any,
    origin: Any,
    dtype: Any,
) -> LrnCall:
    return _checked(
        x.shape,
        x.dtype,
        grad_dtype,
        integers("size", size),
        integers("axis", axis),
        real("alpha", alpha),
        real("beta", beta),
        real("bias", bias),
        flag("norm_by_size", norm_by_size),
        integers("origin", origin),
        _dtypes.requested(dtype),
    )
