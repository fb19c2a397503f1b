"""The back end for CuPy arrays: CUDA kernels, compiled on first use."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array, Backend, Compute, Kernel
from fastnn._core.dtypes import DType
from fastnn._core.layout import byte_bounds
from fastnn._core.plans import BlockPlan, LrnPlan, Plan, StagedPlan
from fastnn._gpu import block, normalise, stages, window
from fastnn._gpu.arguments import MOST_STRIDES, Operand, merged
from fastnn._gpu.driver import Driver
from fastnn._gpu.variants import PACK_BYTES

_MOST_LAYOUTS = 16  # of its arrays, that a plan keeps launches for
_extent = lru_cache(256)(byte_bounds)


class Launches:
    """A plan's kernel, which is bound anew for each way that its arrays lie."""

    def __init__(self, backend: "GpuBackend", plan: Plan) -> None:
        self.backend, self.plan = backend, plan
        self.by_layouts: dict[Any, Kernel] = {}

    def __call__(self, *arrays: Array) -> None:
        self.bound(arrays)(*arrays)

    def bound(self, arrays: tuple[Array, ...]) -> Kernel:
        address = self.backend.driver.address
        layouts = tuple([(array.strides, address(array) % PACK_BYTES) for array in arrays])
        if (launch := self.by_layouts.get(layouts)) is None:
            if len(self.by_layouts) >= _MOST_LAYOUTS:
                self.by_layouts.clear()
            launch = self.by_layouts[layouts] = self.backend.bind(self.plan, arrays)
        return launch


class GpuBackend(Backend):
    name = "CuPy"
    tile_bytes = 64 << 20  # which takes the GPU longer than its launch takes the host
    held = normalise.HELD
    table_parts = staticmethod(normalise.table_parts)

    def __init__(self, driver: Driver) -> None:
        self.driver, self.array_type = driver, driver.array_type

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self.driver.empty(shape, dtype)

    def may_overlap(self, a: Array, b: Array) -> bool:
        # By address: CuPy's own test misses two views that came separately from another library.
        a_low, a_high = _extent(0, a.shape, a.strides, a.itemsize)
        b_low, b_high = _extent(0, b.shape, b.strides, b.itemsize)
        return a_low - b_high < self.driver.address(b) - self.driver.address(a) < a_high - b_low

    def describe(self, array: Array) -> tuple[Any, ...]:
        if type(array) is np.ndarray:  # it was a Python list
            return array.shape, array.strides, array.dtype, 0
        driver = self.driver
        return array.shape, array.strides, array.dtype, driver.address(array) % PACK_BYTES, driver.device_of(array)

    def is_aligned(self, array: Array) -> bool:
        return not math.gcd(self.driver.address(array), *array.strides) % array.itemsize

    def address(self, array: Array) -> int:
        return self.driver.address(array)

    def beside(self, array: Array, values: Array) -> Array:
        with self.driver.using(self.driver.device_of(array)):
            return self.driver.upload(values)

    def is_ready(self, device: int) -> bool:
        """Whether `on_device` would have nothing to do now but compute."""
        return device == self.driver.current_device() and not self.driver.is_capturing()

    def on_device(
        self, device: int, compute: Compute, inputs: tuple[Array, ...], out: Array | None, new: Callable[[], Array]
    ) -> Array:
        """Computes on that device, where inputs from the host are taken first. `new` allocates a result."""
        driver = self.driver
        if device != driver.current_device():
            with driver.using(device):
                return self.on_device(device, compute, inputs, out, new)
        inputs = tuple([array if isinstance(array, self.array_type) else driver.upload(array) for array in inputs])
        if not driver.is_capturing():
            return compute(inputs, out)
        result = new() if out is None else out
        with driver.graph_memory():
            return compute(inputs, result)

    def prepare(self, plan: Plan) -> Kernel:
        if isinstance(plan, StagedPlan):
            return stages.prepare(self, plan)
        if plan.activation and isinstance(plan, LrnPlan) and not window.is_small(plan):
            return stages.after_activation(self, plan)
        return Launches(self, plan)

    def by_address(self, kernel: Kernel, arrays: tuple[Array, ...]) -> Kernel | None:
        """The kernel for arrays that lie like these, if it then needs no more of them than their addresses."""
        if isinstance(kernel, Launches) and all(self.is_addressable(array) for array in arrays):
            return kernel.bound(arrays)
        return None

    def fuse(self, plan: BlockPlan) -> Kernel | None:
        return self.prepare(plan) if block.serves(plan) else None

    def bind(self, plan: Plan, arrays: tuple[Array, ...]) -> Kernel:
        """The launches for arrays that lie like these."""
        if all(self.is_addressable(array) for array in arrays):
            layouts = ((array.shape, array.strides, array.itemsize, self.address(array)) for array in arrays)
            operands = (Operand.of(type, *layout) for type, layout in zip(plan.types, layouts, strict=True))
            launch: Kernel = import_module(f"fastnn._gpu.{plan.engine}").prepare(self.driver, plan, *operands)
            return launch
        kernel = self.prepare(plan)

        def through_copies(*arrays: Array) -> None:
            inputs, outs = arrays[: -plan.results], arrays[-plan.results :]
            targets = [out if self.is_addressable(out) else self.empty(out.shape, out.dtype) for out in outs]
            kernel(*(array if self.is_addressable(array) else self.dense(array) for array in inputs), *targets)
            for out, target in zip(outs, targets, strict=True):
                if target is not out:
                    self.copy(out, target)

        return through_copies

    def dense(self, array: Array) -> Array:
        copy = self.empty(array.shape, array.dtype)
        self.copy(copy, array)
        return copy

    def is_addressable(self, array: Array) -> bool:
        # One axis is left for the parts of complex numbers.
        return self.is_aligned(array) and len(merged(zip(array.shape, array.strides, strict=True))) < MOST_STRIDES

    def copy(self, to: Array, array: Array) -> None:
        # As bytes, since CuPy's own kernels fault on a misaligned element.
        if not (self.is_aligned(to) and self.is_aligned(array)):
            to, array = to[..., None].view(np.uint8), array[..., None].view(np.uint8)
        to[...] = array


@cache
def cupy_backend() -> GpuBackend:
    from fastnn._gpu.cupy_driver import CupyDriver

    return GpuBackend(CupyDriver())


@cache
def is_usable(device: int) -> bool:
    """Whether our kernels can run on this CUDA device. It never raises, and may be asked while a graph is captured."""
    try:
        from fastnn._gpu import cupy_driver

        return cupy_driver.lack(device) is None
    except Exception:  # a broken installation may raise anything
        return False


def describe() -> str:
    """The devices, or what is missing."""
    try:
        from fastnn._gpu import cupy_driver

        return cupy_driver.describe()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return "CuPy is not installed; install the extra `gpu` (CUDA 12) or `gpu-cuda13`"
        return f"CuPy cannot be imported: {str(error).strip()}"
