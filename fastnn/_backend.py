"""The way from a checked call to a kernel, for every back end that holds its arrays in memory."""

import math
from abc import ABC, abstractmethod
from typing import Any

from fastnn._arguments import Shape
from fastnn._dtypes import DType, native
from fastnn._layout import Order, inverse, memory_order, overlaps_itself
from fastnn._plans import Plan

Array = Any


class Call(ABC):
    """An operation whose arguments have been checked, for inputs of known shapes and dtypes."""

    input_shape: Shape  # of the first input
    shape: Shape  # of the result
    dtype: DType
    fill: float = 0  # every result, if the first input is empty
    elementwise = False  # so the result can overwrite the first input

    def __init__(self, input_shape: Shape, shape: Shape, dtype: DType) -> None:
        self.input_shape, self.shape, self.dtype = input_shape, shape, dtype
        self.has_no_input, self.is_tiny = 0 in input_shape, math.prod(input_shape) < 1 << 16
        self.plans: dict[Order | None, Plan] = {}

    @abstractmethod
    def plan(self, order: Order) -> Plan:
        """The work for a first input whose axes lie in this order."""

    def plan_for(self, order: Order | None) -> Plan:
        """The same, remembered. None is C order."""
        if order not in self.plans:
            self.plans[order] = self.plan(order or tuple(range(len(self.input_shape))))
        return self.plans[order]

    def run(self, backend: "Backend", order: Order | None, inputs: tuple[Array, ...], out: Array) -> None:
        """The arrays have their axes in that order."""
        backend.launch(self.plans.get(order) or self.plan_for(order), inputs, out)

    def result_order(self, order: Order) -> Order:
        return order


class Executor(ABC):
    """What the public functions hand a checked call to."""

    name: str
    is_lazy = False

    @abstractmethod
    def execute(self, call: Call, inputs: tuple[Array, ...], out: Array | None) -> Array: ...

    def beside(self, array: Array, values: Array) -> Array:
        """NumPy values on an array's device."""
        return values


class Backend(Executor):
    """Arrays of one library. Subclasses allocate and launch; they never validate."""

    array_type: type[Any]
    extended: DType | None = None  # a dtype of its arrays with more digits and range than float64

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
        if out is not None:
            self.check_out(call, out)
            if not self.can_write(call, inputs, out):
                self.copy(out, self.execute(call, inputs, None))
                return out
        if call.has_no_input:
            out = self.empty(call.shape, call.dtype) if out is None else out
            out[...] = call.fill
            return out
        if not self.is_dense(first):
            return self.execute_reordered(call, inputs, out)
        if out is None:
            out = self.empty(call.shape, call.dtype)
        call.run(self, None, inputs, out)
        return out

    def execute_reordered(self, call: Call, inputs: tuple[Array, ...], out: Array | None) -> Array:
        """Transposes every array so that the first input's axes are in C order."""
        rank = inputs[0].ndim
        order = tuple(range(rank)) if inputs[0].flags.c_contiguous else memory_order(inputs[0].strides)
        first, *others = (array.transpose(order) if array.ndim == rank else array for array in inputs)
        result_order = call.result_order(order)
        if out is None:
            out = self.empty(tuple(call.shape[axis] for axis in result_order), call.dtype)
            out = out.transpose(inverse(result_order))
        first = first if self.is_dense(first) else self.densify(first)
        call.run(self, order, (first, *others), out.transpose(result_order))
        return out

    def densify(self, array: Array) -> Array:
        copy = self.empty(array.shape, native(array.dtype))
        self.copy(copy, array)
        return copy

    def copy(self, to: Array, array: Array) -> None:
        to[...] = array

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
