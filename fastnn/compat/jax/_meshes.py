"""What JAX's types say about a mesh of devices, and JAX's own operations take care of themselves."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from fastnn._core.arguments import Shape, as_tuple


def varying_alike(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, casts replicated operands to varying ones. The cast's gradient sums the devices' shares."""
    axes = [_varying_axes(one) for one in operands]
    everywhere = frozenset().union(*axes)
    return [one if own == everywhere else _cast(one, everywhere - own) for one, own in zip(operands, axes, strict=True)]


def _varying_axes(operand: jax.Array) -> Any:
    kind = jax.typeof(operand)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma  # before JAX 0.10


def _cast(operand: jax.Array, axes: frozenset[Any]) -> jax.Array:
    names = tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in axes)
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(operand, names, to="varying")
    return jax.lax.pvary(operand, names)  # before JAX 0.8


def with_automatic_axes(function: Callable[..., jax.Array], inputs: Sequence[jax.Array], shape: Shape) -> jax.Array:
    """Leaves a mesh's explicit axes to the compiler. The result has this shape, and is split as the first input is."""
    shardings = [jax.typeof(one).sharding for one in inputs]
    meshes = [jax.sharding.get_abstract_mesh(), *(one.mesh for one in shardings)]
    mesh = next((one for one in meshes if one.explicit_axes), None)
    if mesh is None:
        return function(*inputs)

    def splits_evenly(length: int, axes: Any) -> bool:
        return axes is not None and length % prod(mesh.shape[axis] for axis in as_tuple(axes)) == 0

    pairs = zip(shape, shardings[0].spec, strict=True)
    spec = PartitionSpec(*(axes if splits_evenly(length, axes) else None for length, axes in pairs))
    function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=NamedSharding(mesh, spec))
    if mesh.manual_axes:  # shard_map can save an input for the gradient only with the type that it has outside
        function = jax.checkpoint(function, prevent_cse=False)
    return function(*inputs)
