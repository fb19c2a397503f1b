"""Operands as JAX's arrays, and as the core's checks can read them."""

from typing import Any

import jax
from jax import numpy as jnp

from fastnn._core.dtypes import element_of, native
from fastnn._dispatch import as_array


def converted(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = as_array(name, value)
    element_of(name, array.dtype)
    return jnp.asarray(array.astype(native(array.dtype), copy=False))
