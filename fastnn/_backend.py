"""The way from a checked call to a kernel, for every back end that holds its arrays in memory."""

from abc import ABC, abstractmethod
from typing import Any

from fastnn._arguments import Shape
from fastnn._dtypes import DType, native
from fastnn._layout import Order, inverse, memory_order, overlaps_itself
from fastnn._plans import Plan

Array = Any


class Call(ABC):
    """An operation whose arguments have been checked, for inputs of known shapes and dtypes."""

    shape: Shape  # of the result
    dtype: DType
    fill: float = 0  # every result, if the first input is empty
    elementwise = False  # so the result can overwrite the first input

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        self.plans: dict[Order | None, Plan] = {}

    @abstractmethod
    def plan(self, order: Order) -> Plan:
        """The work for a first input whose axes lie in this order."""

    def result_order(self, order: Order) -> Order:
        return order


class Backend(ABC):
    """Arrays of one library. Subclasses allocate and launch; they never validate."""

    array_type: type[Any]
    name: str

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array: ...

    @abstractmethod
    def may_overlap(self, a: Array, b: Array) -> bool: ...

    @abstractmethod
    def is_dense(self, array: Array) -> bool:
        """Whether kernels can read it as it is: in C order, aligned, and of native byte order."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def launch(self, plan: Plan, inputs: tuple[Array, ...], out: Array) -> None:
        """The first input is dense. The others and `out` have any strides, and `out` overlaps no input."""

    def execute(self, call: Call, inputs: tuple[Array, ...], out: Array | None) -> Array:
        """The first input's memory order is the order of the work, and of a new result."""
        first = inputs[0]
        order = None if first.flags.c_contiguous else memory_order(first.strides)
        if out is not None:
            self.check_out(call, out)
        if not first.size:
            result = self.empty(call.shape, call.dtype) if out is None else out
            result[...] = call.fill
            return result

        plan = call.plans.get(order)
        if plan is None:
            plan = call.plans[order] = call.plan(order or tuple(range(first.ndim)))
        in_place = out is not None and self.can_write(call, inputs, out)
        if order is None:
            result = target = out if in_place else self.empty(call.shape, call.dtype)
        else:
            inputs = tuple(a.transpose(order) if a.ndim == first.ndim else a for a in inputs)
            result, target = self.ordered_result(call, order, out if in_place else None)
        if not self.is_dense(inputs[0]):
            inputs = (self.densify(inputs[0]), *inputs[1:])
        self.launch(plan, inputs, target)
        if out is None or in_place:
            return result
        out[...] = result
        return out

    def ordered_result(self, call: Call, order: Order, out: Array | None) -> tuple[Array, Array]:
        """The result, and a view of it with its axes in the order of the work."""
        order = call.result_order(order)
        if out is not None:
            return out, out.transpose(order)
        target = self.empty(tuple(call.shape[axis] for axis in order), call.dtype)
        return target.transpose(inverse(order)), target

    def densify(self, array: Array) -> Array:
        copy = self.empty(array.shape, native(array.dtype))
        copy[...] = array
        return copy

    def can_write(self, call: Call, inputs: tuple[Array, ...], out: Array) -> bool:
        """Whether a kernel can write to `out` without changing what it has yet to read."""
        first = inputs[0]
        if self.may_overlap(first, out) and not (
            call.elementwise
            and (self.address(first), first.strides, first.itemsize) == (self.address(out), out.strides, out.itemsize)
        ):
            return False
        return len(inputs) == 1 or not self.may_overlap(inputs[1], out)

    def check_out(self, call: Call, out: Array) -> None:
        if not isinstance(out, self.array_type):
            raise TypeError(f"out is a {type(out).__name__}, but must be a {self.name} array like the result")
        if out.dtype != call.dtype:
            raise TypeError(f"out has dtype {out.dtype}, but must have the result's: {call.dtype}")
        if out.shape != call.shape:
            raise ValueError(f"out has shape {out.shape}, but must have the result's: {call.shape}")
        if not out.flags.c_contiguous and overlaps_itself(out.shape, out.strides, out.itemsize):
            raise ValueError(f"out has strides {out.strides} for shape {out.shape}, but must not overlap itself")
