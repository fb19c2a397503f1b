"""What the primitive needs to know of an operation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType

Group = Sequence[Any]  # one array for each input


@dataclass(frozen=True)
class Operation(ABC):
    """Axes count from the end, so `vmap` can add more. A linear operation has no point: its input is a direction."""

    is_linear: ClassVar[bool] = False
    dtype: DType  # of the result

    @property
    def inputs(self) -> int:
        return 1

    def shape(self, shape: Shape) -> Shape:
        return shape

    def input_types(self, *gradient_operands: Any) -> Group:
        return gradient_operands[: self.inputs]

    @abstractmethod
    def value(self, *inputs_and_out: Array, **_: Any) -> None: ...

    @abstractmethod
    def gradient(self, *point_grad_and_outs: Array, **_: Any) -> None: ...

    @abstractmethod
    def value_in_jax(self, point: Group, directions: Sequence[Group]) -> jax.Array:
        """Differentiated once along each direction."""

    @abstractmethod
    def gradient_in_jax(self, point: Group, grad: jax.Array, directions: Sequence[Group]) -> Group:
        """Differentiated once along each direction."""


class DifferentiatedByJax(Operation):
    @abstractmethod
    def in_jax(self, *inputs: Any, **_: Any) -> jax.Array: ...

    def value_in_jax(self, point: Group, directions: Sequence[Group]) -> jax.Array:
        if not directions:
            return self.in_jax(*point)
        first, *others = directions
        return jax.jvp(lambda *inputs: self.value_in_jax(inputs, others), tuple(point), tuple(first))[1]

    def gradient_in_jax(self, point: Group, grad: jax.Array, directions: Sequence[Group]) -> Group:
        _, backward = jax.vjp(lambda *inputs: self.value_in_jax(inputs, directions), *point)
        return list(backward(grad))
