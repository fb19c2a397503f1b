"""One primitive for every derivative of every operation: by our kernels on one CPU device, else by JAX's operations.

Its operands are a point, at which the operation is differentiated; for a gradient, that of the result; and any
number of directions, each shaped like the inputs. With no direction, it gives the value or the plain gradient.
It is linear in all but the point and symmetric in the directions, so its tangents and transposes are itself again.
Where maxima are pooled, the point holds their winners, and the inputs only if LRN needs them.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial, reduce
from typing import Any, ClassVar

import jax
import numpy as np
from jax import numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fastnn._core.arguments import Shape, as_tuple
from fastnn._core.dtypes import DType
from fastnn.compat._aligned import aligned_empty
from fastnn.compat.jax._meshes import varying_alike, with_automatic_axes

Group = Sequence[Any]  # one array for each input

_primitive = Primitive("fastnn")
_primitive.multiple_results = True


@dataclass(frozen=True)
class Operation:
    """Axes count from the end, so `vmap` can add more. A linear operation's inputs are a direction, not its point."""

    is_linear: ClassVar[bool] = False
    value: ClassVar[Any] = None  # the kernel, of the inputs and each `out`
    gradient: ClassVar[Callable[..., None]]  # the kernel, of the point, the result's gradient and each `out`
    in_jax: ClassVar[Callable[..., Any]]  # the value in JAX's operations, unless `derivative` is overridden
    dtype: DType  # of the result
    inputs: int  # how many
    _: KW_ONLY
    notes: int = 0  # so many arrays, which have no derivative, end the point
    winners_dtype: DType | None = None  # if it pools maxima
    returns_winners: bool = False

    def by_winners(self, inputs: Group, y: jax.Array, winners: jax.Array) -> tuple["Operation", Group]:
        """The operation that has this one's derivatives, and its point."""
        return replace(self, notes=1, returns_winners=False), [*inputs, winners]

    def shape(self, shape: Shape) -> Shape:
        return shape

    def input_types(self, *gradient_operands: Any) -> Group:
        return gradient_operands[: self.inputs]

    def derivative(self, point: Group, grad: jax.Array | None, directions: Sequence[Group]) -> Group:
        """In JAX's operations: of the value, or with `grad` of the gradient, once along each direction."""

        def along(direction: Group, function: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
            return jax.jvp(function, inputs, tuple(direction))[1]

        function, point = self.in_jax, point[: self.inputs]
        for direction in directions:
            function = partial(along, direction, function)
        return as_tuple(function(*point)) if grad is None else list(jax.vjp(function, *point)[1](grad))


def apply(operation: Operation, *inputs: jax.Array) -> Any:
    def value(*inputs: jax.Array) -> Any:
        results = _bind(operation, False, inputs)
        return tuple(results) if operation.returns_winners else results[0]

    return with_automatic_axes(value, inputs, operation.shape(inputs[0].shape))


def _bind(operation: Operation, is_gradient: bool, *groups: Group) -> Any:
    operands = varying_alike([one for group in groups for one in group])
    return _primitive.bind(*operands, operation=operation, is_gradient=is_gradient)


def _grouped(operands: Group, operation: Operation, is_gradient: bool) -> list[Group]:
    """The point, the result's gradient, and each direction. The first two may be empty."""
    point = operation.notes + (0 if operation.is_linear else operation.inputs)
    starts = range(point + is_gradient, len(operands), operation.inputs)
    directions = [operands[start : start + operation.inputs] for start in starts]
    return [operands[:point], operands[point : point + is_gradient], *directions]


@_primitive.def_abstract_eval
def _results(*operands: Any, operation: Operation, is_gradient: bool) -> Sequence[Any]:
    if is_gradient:
        return [one.update(weak_type=False) for one in operation.input_types(*operands)]
    y = operands[0].update(shape=operation.shape(operands[0].shape), dtype=operation.dtype, weak_type=False)
    return [y, y.update(dtype=operation.winners_dtype)] if operation.returns_winners else [y]


def _in_jax(*operands: Any, operation: Operation, is_gradient: bool) -> Sequence[Any]:
    point, grad, *directions = _grouped(operands, operation, is_gradient)
    return operation.derivative(point, grad[0] if is_gradient else None, directions)


def _kernel(operands: Group, operation: Operation, is_gradient: bool) -> Callable[..., None] | None:
    """As XLA calls it back. Only values and plain gradients have one."""
    _, _, *directions = _grouped(operands, operation, is_gradient)
    function = operation.gradient if is_gradient else operation.value
    if function is None or (directions and not operation.is_linear):
        return None
    return lambda _, outs, *operands: function(*map(np.asarray, (*operands, *outs)))


@_primitive.def_impl
def _eagerly(*operands: Any, **options: Any) -> Sequence[Any]:
    """Without compiling, since regions are often new in every step."""
    operands = tuple(map(jnp.asarray, operands))
    committed = [one for one in operands if one.committed]
    device, *others = {device for one in committed or operands[:1] for device in one.devices()}
    if others or device.platform != "cpu" or not (kernel := _kernel(operands, **options)):
        return _in_jax(*operands, **options)
    outs = [aligned_empty(one.shape, one.dtype) for one in _results(*map(jax.typeof, operands), **options)]
    kernel(None, outs, *operands)
    return jax.device_put(outs, device if committed else None, may_alias=True)  # type: ignore[no-any-return]


def _can_call_back(module: Any) -> bool:
    """An export outlives this process. And the compiler cannot split a callback, so it would gather the operands."""
    if module.lowering_parameters.for_export:
        return False
    devices = module.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        return all(size == 1 or axis in devices.manual_axes for axis, size in devices.mesh.shape.items())
    return not isinstance(devices, mlir.ShardingContext) or devices.num_devices == 1


def _lowered_on_cpu(context: Any, *operands: Any, **options: Any) -> Any:
    function = partial(_in_jax, **options)
    if (kernel := _kernel(operands, **options)) and _can_call_back(context.module_context):
        function = buffer_callback(kernel, list(context.avals_out))
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _batched(operands: Group, axes: Sequence[int | None], operation: Operation, is_gradient: bool) -> Any:
    count = next(one.shape[axis] for one, axis in zip(operands, axes, strict=True) if axis is not None)
    results = _bind(operation, is_gradient, list(map(partial(batching.bdim_at_front, size=count), operands, axes)))
    return results, [0] * len(results)


def _differentiated(operands: Group, tangents: Group, operation: Operation, is_gradient: bool) -> Any:
    """A tangent of the point is one more direction. Any other takes the place of its operand."""
    if operation.winners_dtype is not None and not operation.notes:
        y, winners = _bind(replace(operation, returns_winners=True), False, operands)
        derivative, point = operation.by_winners(operands, y, winners)
        (tangent,) = _bind(derivative, False, point, [ad.instantiate_zeros(one) for one in tangents])
        return ([y, winners], [tangent, _zero(winners)]) if operation.returns_winners else ([y], [tangent])
    groups, terms = _grouped(operands, operation, is_gradient), []
    of_point, *others = _grouped(tangents, operation, is_gradient)
    for index, tangent in enumerate([of_point[: len(of_point) - operation.notes], *others]):
        if not all(isinstance(one, ad.Zero) for one in tangent):
            tangent = [ad.instantiate_zeros(one) for one in tangent]
            changed = [*groups, tangent] if index == 0 else [*groups[:index], tangent, *groups[index + 1 :]]
            terms.append(_bind(operation, is_gradient, *changed))
    results = _bind(operation, is_gradient, operands)
    return results, [reduce(jnp.add, one) for one in zip(*terms, strict=True)] or list(map(_zero, results))


def _zero(like: jax.Array) -> Any:
    return ad.Zero(jax.typeof(like).to_tangent_aval())


def _transposed(cotangents: Group, *operands: Any, operation: Operation, is_gradient: bool) -> list[Any]:
    """The cotangents are a gradient of the result, or else a direction; and the unknown operands are left out."""
    groups = _grouped(operands, operation, is_gradient)
    unknown, *others = (index for index, group in enumerate(groups) if any(map(ad.is_undefined_primal, group)))
    if unknown == 0 or others:
        raise NotImplementedError(f"{type(operation).__name__} is not linear here, so it has no transpose; use jax.vjp")
    cotangents = [ad.instantiate_zeros(one) for one in cotangents]
    known = [*groups, cotangents] if is_gradient else [groups[0], cotangents, *groups[2:]]
    del known[unknown]
    results = _bind(operation, unknown != 1, *known)
    wanted = iter(result for result, one in zip(results, groups[unknown], strict=True) if ad.is_undefined_primal(one))
    return [next(wanted) if ad.is_undefined_primal(one) else None for one in operands]


mlir.register_lowering(_primitive, mlir.lower_fun(_in_jax, multiple_results=True))
mlir.register_lowering(_primitive, _lowered_on_cpu, platform="cpu")
batching.primitive_batchers[_primitive] = _batched
ad.primitive_jvps[_primitive] = _differentiated
ad.primitive_transposes[_primitive] = _transposed
