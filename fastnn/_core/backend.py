"""What the operations need from a library that holds its arrays in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastnn._core.arguments import Shape
from fastnn._core.dtypes import DType
from fastnn._core.layout import Order, inverse
from fastnn._core.plans import BlockPlan, NormalisePlan, Plan

Array = Any
Kernel = Callable[..., None]  # takes the inputs, and then the results
Compute = Callable[[tuple[Array, ...], Array | None], Array]  # takes the inputs and `out`


def in_turn(kernels: Sequence[Kernel]) -> Kernel:
    """All of them, on the same arrays."""

    def run(*arrays: Array) -> None:
        for kernel in kernels:
            kernel(*arrays)

    return kernels[0] if len(kernels) == 1 else run


class Backend(ABC):
    """Allocates and launches, and never validates."""

    name: str
    array_type: type[Any]
    tile_bytes: int  # of an array that one kernel hands to the next
    held: int  # the elements of a slice that one task can hold
    holds_slabs = False  # a slice of several lines
    is_guest = False  # or it serves views of another library's CUDA arrays

    @abstractmethod
    def describe(self, array: Array) -> tuple[Any, ...]:
        """The fields of the array's Layout."""

    @abstractmethod
    def prepare(self, plan: Plan) -> Kernel:
        """The kernel's arrays have any strides, and the result overlaps no input."""

    @abstractmethod
    def fuse(self, plan: BlockPlan) -> Kernel | None:
        """The same, if it can do this epilogue in one pass."""

    @abstractmethod
    def table_parts(self, plan: NormalisePlan) -> int:
        """In how many parts it adds up each sum of the plan's table."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array: ...

    @abstractmethod
    def may_overlap(self, a: Array, b: Array) -> bool: ...

    @abstractmethod
    def address(self, array: Array) -> int: ...

    def allocator(self, shape: Shape, dtype: DType, order: Order) -> Callable[[], Array]:
        """Makes results whose axes lie in this order."""
        in_memory, axes = tuple(shape[axis] for axis in order), inverse(order)
        if list(order) == sorted(order):
            return partial(self.empty, shape, dtype)
        return lambda: self.empty(in_memory, dtype).transpose(axes)

    def copy(self, to: Array, array: Array) -> None:
        to[...] = array

    def detached(self, array: Array) -> Array:
        """An input, for work outside `on_device`."""
        return array

    def beside(self, array: Array, values: Array) -> Array:
        """NumPy values on an array's device."""
        return values
