"""LRN, pooling and the epilogue for JAX's arrays, under `jit`, `vmap`, sharding and any differentiation."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import DTypeLike

from fastnn._core.arguments import Integers
from fastnn._core.dtypes import element_of, native
from fastnn._dispatch import as_array
from fastnn._regions import Regions
from fastnn.compat._errors import needing_extra

with needing_extra("jax"):
    import jax

from fastnn.compat.jax import _operations
from fastnn.compat.jax._primitive import apply

__all__ = ["epilogue", "fractional_avg_pool", "fractional_max_pool", "lrn"]


def lrn(
    x: Any,
    size: Integers = 5,
    *,
    axis: Integers,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    norm_by_size: bool = True,
    origin: Integers = 0,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """As `fastnn.lrn`. Only x may be traced.

    Examples
    --------
    >>> import jax
    >>> from fastnn.compat import jax as nn
    >>> normalise = jax.jit(lambda x: nn.lrn(x, 3, axis=0, alpha=1, beta=0.5, bias=0, norm_by_size=False))
    >>> print(normalise(np.float32([0, 3, 4])).round(3))
    [0.  0.6 0.8]
    """
    x = _converted("x", x)
    return apply(_operations.Lrn.checked(x, size, axis, alpha, beta, bias, norm_by_size, origin, dtype), x)


def fractional_max_pool(x: Any, regions: Regions, *, return_winners: bool = False) -> Any:
    """As `fastnn.fractional_max_pool`. Under `jit`, the regions are a static argument.

    Examples
    --------
    >>> import jax
    >>> from fastnn.compat import jax as nn
    >>> pool = jax.jit(nn.fractional_max_pool, static_argnums=1)
    >>> pool(np.float32([3, 1, 4, 1, 5]), fastnn.Regions([[0, 2, 5]], axis=0)).tolist()
    [3.0, 5.0]
    """
    x = _converted("x", x)
    return apply(_operations.MaxPool.checked(x, regions, return_winners), x)


def fractional_avg_pool(x: Any, regions: Regions, *, dtype: DTypeLike | None = None) -> jax.Array:
    """As `fastnn.fractional_avg_pool`. Under `jit`, the regions are a static argument.

    Examples
    --------
    >>> import jax
    >>> from fastnn.compat import jax as nn
    >>> regions = fastnn.Regions([[0, 1, 3]], axis=0)
    >>> jax.grad(lambda x: nn.fractional_avg_pool(x, regions).sum())(np.float32([3, 1, 4])).tolist()
    [1.0, 0.5, 0.5]
    """
    x = _converted("x", x)
    return apply(_operations.AvgPool.checked(x, regions, dtype), x)


def epilogue(
    x: Any,
    bias: Any = None,
    *,
    axis: Integers,
    negative_slope: float = 0.0,
    lrn: Mapping[str, Any] | None = None,
    regions: Regions | None = None,
    return_winners: bool = False,
) -> Any:
    """As `fastnn.epilogue`. Only x and the bias may be traced.

    Examples
    --------
    >>> import jax
    >>> from fastnn.compat import jax as nn
    >>> x = np.float32([[1, -2], [3, 4]])
    >>> jax.grad(lambda bias: nn.epilogue(x, bias, axis=0).sum())(np.float32([0, 0])).tolist()
    [1.0, 2.0]
    """
    x = _converted("x", x)
    biases = [] if bias is None else [_converted("bias", bias, is_second=True)]
    operation = _operations.Epilogue.checked(x, biases, axis, negative_slope, lrn, regions, return_winners)
    return apply(operation, x, *(one.astype(x.dtype) for one in biases))


def _converted(name: str, value: Any, is_second: bool = False) -> jax.Array:
    return value if isinstance(value, jax.Array) else jax.numpy.asarray(_checked(name, value, is_second))


def _checked(name: str, value: Any, is_second: bool, is_item: bool = False) -> Any:
    """JAX would drop a mask or a unit. A list that holds its arrays may be traced, so goes item by item."""
    if isinstance(value, list | tuple) and (is_item or any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))):
        return [_checked(f"{name}[{index}]", item, is_second, True) for index, item in enumerate(value)]
    if is_item and (isinstance(value, jax.Array) or type(value) in (bool, int, float)):
        return value  # a number takes the dtype of the arrays beside it
    array = as_array(name, value, is_second=is_second)
    element_of(name, array.dtype)
    return array.astype(native(array.dtype), copy=False)
