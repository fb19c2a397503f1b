"""The back end for CuPy arrays: CUDA kernels, compiled on first use."""

from collections.abc import Callable
from functools import cache

import numpy as np

from fastnn._arguments import Shape
from fastnn._backend import Array, Backend, Call
from fastnn._dtypes import DType
from fastnn._gpu import bias, lrn, planes, pool, reduce
from fastnn._gpu.arguments import MOST_STRIDES, Operand, merged_strides
from fastnn._gpu.driver import Driver
from fastnn._plans import Plan

_KERNELS: dict[str, Callable[..., None]] = {
    "lrn": lrn.lrn,
    "lrn_grad": lrn.lrn_grad,
    "bias_add": bias.bias_add,
    "max_pool": pool.pool,
    "avg_pool": pool.pool,
    "max_pool_grad": pool.max_pool_grad,
    "avg_pool_grad": pool.avg_pool_grad,
    "plane_max": planes.planes,
    "plane_max_grad": planes.planes,
    "reduce": reduce.reduce,
}


class GpuBackend(Backend):
    name = "CuPy"

    def __init__(self, driver: Driver) -> None:
        self.driver, self.array_type = driver, driver.array_type

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self.driver.empty(shape, dtype)

    def may_overlap(self, a: Array, b: Array) -> bool:
        return self.driver.may_overlap(a, b)

    def is_dense(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous) and self.is_aligned(array)

    def is_aligned(self, array: Array) -> bool:
        return not any(step % array.itemsize for step in (self.address(array), *array.strides))

    def address(self, array: Array) -> int:
        return self.driver.address(array)

    def beside(self, array: Array, values: Array) -> Array:
        with self.driver.using(self.driver.device_of(array)):
            return self.driver.upload(values)

    def execute(self, call: Call, inputs: tuple[Array, ...], out: Array | None) -> Array:
        """An input that is still on the host was a Python list."""
        resident = [array for array in (*inputs, out) if isinstance(array, self.array_type)]
        devices = sorted({self.driver.device_of(array) for array in resident})
        if len(devices) > 1:
            raise TypeError(f"the arrays are on CUDA devices {devices}, but must all be on one")
        if out is not None:
            self.check_out(call, out)
        with self.driver.using(devices[0]):
            inputs = tuple(a if isinstance(a, self.array_type) else self.driver.upload(a) for a in inputs)
            return super().execute(call, inputs, out)

    def launch(self, plan: Plan, inputs: tuple[Array, ...], out: Array) -> None:
        inputs = tuple(array if self.is_addressable(array) else self.densify(array) for array in inputs)
        target = out if self.is_addressable(out) else self.empty(out.shape, out.dtype)
        operands = map(Operand, (*inputs, target), plan.types)
        _KERNELS[plan.kernel](self.driver, plan, *operands)
        if target is not out:
            self.copy(out, target)

    def is_addressable(self, array: Array) -> bool:
        # One axis is left for the parts of complex numbers.
        return self.is_aligned(array) and len(merged_strides(array.shape, array.strides)) < MOST_STRIDES

    def copy(self, to: Array, array: Array) -> None:
        # As bytes, since CuPy's own kernels fault on a misaligned element.
        if not (self.is_aligned(to) and self.is_aligned(array)):
            to, array = to[..., None].view(np.uint8), array[..., None].view(np.uint8)
        to[...] = array


@cache
def cupy_backend() -> GpuBackend:
    from fastnn._gpu.cupy_driver import CupyDriver

    return GpuBackend(CupyDriver())


def describe() -> str:
    """The devices, or what is missing."""
    try:
        from fastnn._gpu import cupy_driver
    except ImportError as error:
        if error.name == "cupy":
            return "CuPy is not installed; install the extra `gpu` (CUDA 12) or `gpu-cuda13`"
        return f"CuPy cannot be imported: {str(error).strip()}"
    return cupy_driver.describe()
