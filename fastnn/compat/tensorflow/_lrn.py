"""The raw operations of LRN."""

import math
from functools import partial
from typing import Any

import fastnn
from fastnn._core.arguments import integer, real, shown
from fastnn._core.backend import Array
from fastnn._core.dtypes import Kind, element_of
from fastnn.compat.tensorflow._bridge import Function, Name, Operation, apply, gradient_of, in_float64
from fastnn.compat.tensorflow._operands import Tensor, cast, check_rank, converted, holds_tensor, tf, widened

_SMALL = 1 << 12


def LRN(
    *, input: Array, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5, name: Name = None
) -> Array:
    """As `tf.raw_ops.LRN`: across the last of four axes."""
    lrn = _Lrn(depth_radius, bias, alpha, beta)
    return lrn.apply(lrn.kernel, lrn.own, lrn.gradient, converted({"input": input}, "float32"), name)


def LRNGrad(
    *,
    input_grads: Array,
    input_image: Array,
    output_image: Array,
    depth_radius: int = 5,
    bias: float = 1,
    alpha: float = 1,
    beta: float = 0.5,
    name: Name = None,
) -> Array:
    """As `tf.raw_ops.LRNGrad`. fastnn's kernel checks the shape of `output_image`, and recomputes its values."""
    lrn = _Lrn(depth_radius, bias, alpha, beta)
    named = {"input_image": input_image, "input_grads": input_grads, "output_image": output_image}
    return lrn.apply(lrn.grad_kernel, lrn.own_grad, lrn.second_gradient, converted(named, "float32"), name)


class _Lrn:
    def __init__(self, depth_radius: int, bias: float, alpha: float, beta: float) -> None:
        self.radius = integer("depth_radius", depth_radius)
        if self.radius < 0:
            raise ValueError(f"depth_radius={shown(depth_radius)} must not be negative")
        self.bias, self.alpha, self.beta = real("bias", bias), real("alpha", alpha), real("beta", beta)
        self.numbers: dict[str, Any] = {"bias": self.bias, "alpha": self.alpha, "beta": self.beta}

    def apply(self, kernel: Function, own: Function, gradient: Function, operands: list[Array], name: Name) -> Array:
        x, bias, alpha = operands[0], self.bias, self.alpha
        is_refused = not math.isfinite(bias + alpha + self.beta) or bias < 0 or alpha < 0 or bias == alpha == 0
        if is_refused and holds_tensor(x):  # TensorFlow takes any numbers
            return apply(Operation(None, own, gradient), operands, name)
        # In float64, a narrower square cannot overflow. With a bias, no window of zeros gives NaN.
        small = _SMALL if self.radius <= 5 and bias > 0 and x.dtype != "float64" else 0
        return apply(Operation(kernel, own, gradient, small), operands, name)

    def keywords(self, name: str, x: Array) -> dict[str, Any]:
        check_rank(name, x, 4, 4)
        element_of(name, x.dtype, (Kind.FLOATING,))
        return self.numbers | {"size": 2 * self.radius + 1, "axis": -1, "norm_by_size": False}

    def kernel(self, new_out: Function, x: Array) -> Array:
        return fastnn.lrn(x, **self.keywords("input", x), out=new_out(x.shape, x.dtype))

    def grad_kernel(self, new_out: Function, x: Array, grad: Array, y: Array) -> Array:
        keywords = self.keywords("input_image", x)
        if y.shape != x.shape:
            raise ValueError(f"output_image has shape {y.shape}, but must have that of input_image: {x.shape}")
        return fastnn.lrn_grad(grad, x, **keywords, out=new_out(x.shape, x.dtype))

    def gradient(self, grad: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        return [self.apply(self.grad_kernel, self.own_grad, self.second_gradient, [x, grad, y], None)]

    def second_gradient(self, v: Tensor, x: Tensor, grad: Tensor, *_: Tensor) -> list[Tensor]:
        return [*gradient_of(partial(in_float64, self.grad_by_formula), v, x, grad), None]

    def reach(self, x: Tensor) -> int:
        channels = x.shape.with_rank(4)[3]
        return self.radius if channels is None else min(self.radius, max(channels - 1, 0))

    def window_sums(self, values: Tensor) -> Tensor:
        reach = self.reach(values)
        padded = tf.pad(values, [[0, 0]] * 3 + [[reach, reach]])
        return tf.add_n([padded[..., tap : tap - 2 * reach or None] for tap in range(2 * reach + 1)])

    def own(self, x: Tensor) -> Tensor:
        if x.dtype == tf.float64:  # which TensorFlow's LRN does not take
            return x * (self.bias + self.alpha * self.window_sums(x * x)) ** -self.beta
        return cast(tf.raw_ops.LRN(input=widened(x), depth_radius=self.reach(x), **self.numbers), x.dtype)

    def own_grad(self, x: Tensor, grad: Tensor, y: Tensor) -> Tensor:
        if x.dtype != tf.float32:
            return cast(self.grad_by_formula(widened(x), grad), x.dtype)
        images = {"input_image": x, "input_grads": cast(grad, x.dtype), "output_image": cast(y, x.dtype)}
        return tf.raw_ops.LRNGrad(**images, depth_radius=self.reach(x), **self.numbers)

    def grad_by_formula(self, x: Tensor, grad: Tensor) -> Tensor:
        """Unlike its LRNGrad, TensorFlow can differentiate this."""
        norm = self.bias + self.alpha * self.window_sums(x * x)
        direct = cast(grad, x.dtype) * norm**-self.beta
        return direct - 2 * self.alpha * self.beta * x * self.window_sums(direct * x / norm)
