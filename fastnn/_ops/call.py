"""What every operation says about a call."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import DType
from fastnn._core.layout import Order
from fastnn._core.plans import Plan

Options = tuple[Any, ...]
Operation = type["Call"]


class Result(NamedTuple):
    shape: Shape
    dtype: DType
    fill: float  # every value, if the first input is empty


class Call(ABC):
    """A checked call. It is made as ``operation(*inputs, *operation.parse(*arguments))``.

    Of the inputs it reads only `shape` and `dtype`, so it serves any arrays that have those.
    """

    names: ClassVar[tuple[str, ...]] = ("x",)  # of the inputs
    parse: ClassVar[Callable[..., Options]]  # turns the other arguments into built-in, hashable values
    shape: Shape  # of the result
    dtype: DType
    fill: float = 0  # every result, if the first input is empty
    second: Result | None = None  # of a call that gives a pair; it is 1-D, or has the shape of the first
    broadcasts = False  # the other inputs, to the shape of the first
    arranges = False  # so its kernel gets the arrays as they are given, and transposes and broadcasts them itself
    honours_masks: ClassVar[bool] = False  # of the first input
    elementwise = False  # so the result can overwrite the first input
    check_values: Callable[[Array], None] | None = None  # of the last input, if its dtype does not settle the matter

    @abstractmethod
    def __init__(self, *inputs_and_options: Any) -> None: ...

    @abstractmethod
    def plan(self, order: Order) -> Plan:
        """The work for a first input whose axes lie in this order."""

    def prepare(self, backend: Backend, order: Order) -> Kernel:
        return backend.prepare(self.plan(order))

    def results(self) -> list[Result]:
        return [Result(self.shape, self.dtype, self.fill), *([self.second] if self.second else [])]

    def work_order(self, order: Order) -> Order:
        """The order in which kernels take the axes of a first input that lies in this one."""
        return order

    def result_order(self, order: Order) -> Order:
        return order
