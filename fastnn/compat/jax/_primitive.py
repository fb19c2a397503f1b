"""One primitive, which gives an operation's value, tangent or gradient: by our kernels on the CPU, else by JAX's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jax import numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fastnn._core.dtypes import element_of, native
from fastnn._dispatch import as_array
from fastnn.compat._aligned import aligned_empty
from fastnn.compat.jax._operations import Operation

# The operands are the inputs; then, for a tangent, theirs; and for a gradient, the result's.
Role = Literal["value", "tangent", "gradient"]

_primitive = Primitive("fastnn")
_primitive.multiple_results = True


def converted(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = as_array(name, value)
    element_of(name, array.dtype)
    return jnp.asarray(array.astype(native(array.dtype), copy=False))


def apply(operation: Operation, *inputs: jax.Array) -> jax.Array:
    return _primitive.bind(*inputs, operation=operation, role="value")[0]


def _in_jax(*operands: Any, operation: Operation, role: Role) -> Sequence[Any]:
    inputs, others = operands[: operation.inputs], operands[operation.inputs :]
    if role == "value":
        return [operation.in_jax(*inputs)]
    if role == "tangent":
        return [jax.jvp(operation.in_jax, inputs, others)[1]]
    return list(jax.vjp(operation.in_jax, *inputs)[1](*others))


@_primitive.def_abstract_eval
def _results(*operands: Any, operation: Operation, role: Role) -> Sequence[Any]:
    if role == "gradient":
        return [one.update(weak_type=False) for one in operands[: operation.inputs]]
    return [operands[0].update(shape=operation.shape(operands[0].shape), dtype=operation.dtype, weak_type=False)]


def _kernel(operation: Operation, role: Role) -> Callable[..., None]:
    function = operation.value if role == "value" else operation.gradient
    return lambda _, outs, *operands: function(*map(np.asarray, (*operands, *outs)))


@_primitive.def_impl
def _eagerly(*operands: Any, operation: Operation, role: Role) -> Sequence[Any]:
    """Without compiling, since regions are often new in every step."""
    operands = tuple(map(jnp.asarray, operands))
    device, *others = operands[0].devices()
    if role == "tangent" or others or device.platform != "cpu":
        return _in_jax(*operands, operation=operation, role=role)
    results = _results(*map(jax.typeof, operands), operation=operation, role=role)
    outs = [aligned_empty(one.shape, one.dtype) for one in results]
    _kernel(operation, role)(None, outs, *operands)
    return jax.device_put(outs, device if operands[0].committed else None, may_alias=True)  # type: ignore[no-any-return]


def _lowered_on_cpu(context: Any, *operands: Any, operation: Operation, role: Role) -> Any:
    function = partial(_in_jax, operation=operation, role=role)
    is_exported = context.module_context.lowering_parameters.for_export  # and so cannot call back
    if role != "tangent" and not is_exported:
        function = buffer_callback(_kernel(operation, role), list(context.avals_out))
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _batched(operands: Sequence[Any], axes: Sequence[int | None], **options: Any) -> tuple[Any, list[int]]:
    count = next(one.shape[axis] for one, axis in zip(operands, axes, strict=True) if axis is not None)
    results = _primitive.bind(*map(partial(batching.bdim_at_front, size=count), operands, axes), **options)
    return results, [0] * len(results)


def _differentiated(operands: Sequence[Any], tangents: Sequence[Any], operation: Operation, role: Role) -> Any:
    results = _primitive.bind(*operands, operation=operation, role=role)
    tangents = [ad.instantiate_zeros(one) for one in tangents]
    if role == "value":
        return results, _primitive.bind(*operands, *tangents, operation=operation, role="tangent")
    return results, jax.jvp(partial(_in_jax, operation=operation, role=role), tuple(operands), tuple(tangents))[1]


def _transposed(grads: Sequence[Any], *operands: Any, operation: Operation, role: Role) -> list[Any]:
    inputs, tangents = operands[: operation.inputs], operands[operation.inputs :]
    if role != "tangent":
        raise NotImplementedError("only a tangent is linear; use jax.vjp")
    results = _primitive.bind(*inputs, ad.instantiate_zeros(grads[0]), operation=operation, role="gradient")
    wanted = [one if ad.is_undefined_primal(tangent) else None for one, tangent in zip(results, tangents, strict=True)]
    return [None] * len(inputs) + wanted


mlir.register_lowering(_primitive, mlir.lower_fun(_in_jax, multiple_results=True))
mlir.register_lowering(_primitive, _lowered_on_cpu, platform="cpu")
batching.primitive_batchers[_primitive] = _batched
ad.primitive_jvps[_primitive] = _differentiated
ad.primitive_transposes[_primitive] = _transposed
