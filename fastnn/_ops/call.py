"""What every operation says about a call."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, NamedTuple

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import REALS_AND_BOOL, DType, Kind, Kinds, element_of
from fastnn._core.layout import Order
from fastnn._core.plans import Plan

Options = tuple[Any, ...]
Inputs = dict[str, Array]
Operation = type["Call"]
Run = Callable[[Operation, Inputs, Options, Any], Any]  # the last argument is `out`

_KINDS = {"where": (Kind.BOOL,), "winners": (Kind.INTEGER,)}


class Result(NamedTuple):
    shape: Shape
    dtype: DType


class Call:
    """A checked call. It is made as ``operation(*inputs, *operation.parse(*arguments))``.

    Of the inputs it reads only `shape` and `dtype`, so it serves any arrays that have those.
    """

    names: ClassVar[tuple[str, ...]] = ("x",)  # of the inputs
    alone: ClassVar[Operation | None] = None  # the class that `taking` made this one of, and that a pickle can name
    parse: ClassVar[Callable[..., Options]]  # turns the other arguments into built-in, hashable values
    check: Callable[..., None]  # takes the first input and the options, and sets `shape`, `dtype` and the rest
    plan: Callable[[Order], Plan]  # of a call that is one kernel, for a first input whose axes lie in this order
    shape: Shape  # of the result
    dtype: DType
    fill: float = 0  # every result, if the first input is empty
    second: Result | None = None  # of a call that gives a pair; it is 1-D, or has the shape of the first
    broadcasts = False  # the other inputs, to the shape of the first
    arranges = False  # so its kernel gets the arrays as they are given, and transposes and broadcasts them itself
    honours_masks = False  # of the first input
    elementwise = False  # so the result can overwrite the first input
    check_values: Callable[[Array], None] | None = None  # of the last input, if its dtype does not settle the matter

    def __init__(self, *given: Any) -> None:
        self.inputs, self.is_gradient = dict(zip(self.names, given, strict=False)), "grad" in self.names
        self.options = self.chunk_options = given[len(self.names) :]  # the latter are for a part of the inputs
        sources = [element_of(name, one.dtype, self.kinds(name)) for name, one in self.inputs.items()]
        self.source = sources[0]
        self.check(given[0], *self.options)
        self.types = (*sources, *(element_of("the result", one.dtype) for one in self.results()))

    @classmethod
    @cache
    def taking(cls, *names: str) -> Any:
        """The same operation with these inputs."""
        return cls if names == cls.names else type(cls.__name__, (cls,), {"names": names, "alone": cls})

    def kinds(self, name: str) -> Kinds:
        """That an input's dtype may be of."""
        return _KINDS.get(name, REALS_AND_BOOL)

    def check_shapes(self, shape: Shape, whose: str, *names: str) -> None:
        for name, one in self.inputs.items():
            if name in names and one.shape != shape:
                raise ValueError(f"{name} has shape {one.shape}, but must have {whose}: {shape}")

    def check_broadcasts(self, shape: Shape, *names: str) -> None:
        for name in filter(self.inputs.__contains__, names):
            own = self.inputs[name].shape
            if len(own) > len(shape) or any(m not in (1, n) for m, n in zip(own[::-1], shape[::-1], strict=False)):
                raise ValueError(f"{name} has shape {own}, but must broadcast to that of x: {shape}")

    def prepare(self, backend: Backend, order: Order) -> Kernel:
        return backend.prepare(self.plan(order))

    def results(self) -> list[Result]:
        return [Result(self.shape, self.dtype), *([self.second] if self.second else [])]

    def work_order(self, order: Order) -> Order:
        """The order in which kernels take the axes of a first input that lies in this one."""
        return order

    def result_order(self, order: Order) -> Order:
        return order
