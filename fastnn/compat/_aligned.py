"""Results that TensorFlow and JAX can take over without a copy."""

import math

import numpy as np

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType

ALIGNMENT = 64  # bytes, which both demand


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)
