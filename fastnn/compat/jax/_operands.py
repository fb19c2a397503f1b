"""Operands as JAX's arrays."""

from typing import Any

import jax
from jax import numpy as jnp

from fastnn._core.dtypes import element_of, native
from fastnn._dispatch import as_array


def converted(name: str, value: Any, is_second: bool = False) -> jax.Array:
    return value if isinstance(value, jax.Array) else jnp.asarray(_checked(name, value, is_second))


def _checked(name: str, value: Any, is_second: bool) -> Any:
    """JAX would drop a mask or a unit. A list that holds its arrays may be traced, so goes item by item."""
    if isinstance(value, list | tuple) and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return _checked_items(name, value, is_second)
    array = as_array(name, value, is_second=is_second)
    element_of(name, array.dtype)
    return array.astype(native(array.dtype), copy=False)


def _checked_items(name: str, value: Any, is_second: bool) -> Any:
    """Python's numbers stay as they are, to take the dtype of the arrays beside them."""
    if isinstance(value, list | tuple):
        return [_checked_items(f"{name}[{index}]", item, is_second) for index, item in enumerate(value)]
    if isinstance(value, jax.Array) or type(value) in (bool, int, float):
        return value
    return _checked(name, value, is_second)
