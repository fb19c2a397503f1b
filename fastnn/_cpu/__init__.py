"""The back end for NumPy arrays: compiled kernels, for the best instruction set that the CPU runs."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

import numpy as np

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array, Backend
from fastnn._core.dtypes import DType
from fastnn._core.layout import Order
from fastnn._core.plans import BlockPlan, NormalisePlan, Plan, StagedPlan
from fastnn._cpu import block
from fastnn._cpu.maps import may_share_file
from fastnn._cpu.runtime import threads
from fastnn._cpu.runtime.instruction_sets import INSTRUCTION_SETS
from fastnn._cpu.tiles.kernel import Allocator, Kernel
from fastnn._cpu.tiles.stages import StagedKernel


def runnable_instruction_sets() -> list[str]:
    """Those that are built and that the CPU runs, from the oldest up to the one that FASTNN_ISA names."""
    names = list(INSTRUCTION_SETS)
    cap = os.environ.get("FASTNN_ISA") or names[-1]
    if cap not in names:
        raise ValueError(f"FASTNN_ISA={cap!r} must be one of: {', '.join(names)}")
    built = [name for name in names[: names.index(cap) + 1] if find_spec(f"fastnn._cpu.kernels.convert_{name}")]
    return [name for name in built if all(map(threads.cpu_has, INSTRUCTION_SETS[name].features))]


class CpuBackend(Backend):
    array_type = np.ndarray
    name = "NumPy"
    tile_bytes, held, holds_slabs = 5 << 18, 1 << 18, True
    describe = staticmethod(attrgetter("shape", "strides", "dtype", "flags.aligned"))  # type: ignore[assignment]
    empty = staticmethod(np.empty)  # type: ignore[assignment]

    def __init__(self, instruction_set: str | None = None) -> None:
        self.instruction_set = instruction_set or runnable_instruction_sets()[-1]
        names = "convert", "map", "reduce", "window", "pool", "slices", "normalise"
        self.modules = {name: import_module(f"fastnn._cpu.kernels.{name}_{self.instruction_set}") for name in names}

    def prepare(self, plan: Plan) -> Callable[..., None]:
        if isinstance(plan, StagedPlan):
            return StagedKernel(plan, self.job_for).run
        return Kernel(partial(self.job_for, plan)).run

    def fuse(self, plan: BlockPlan) -> Callable[..., None] | None:
        return block.prepare(self, plan)

    def table_parts(self, plan: NormalisePlan) -> int:
        return int(self.modules["normalise"].tiling(plan)[-1])

    def job_for(self, plan: Plan) -> tuple[Any, tuple[Any, ...]]:
        """A job, and the operands through which it sees its arrays.

        The engine "window" and the kernel "lrn" name the function `lrn` in kernels/window.pyx, built as `window_avx2`.
        """
        operands = tuple(map(self.modules["convert"].operand, plan.types))
        kernel = getattr(self.modules[plan.engine], plan.kernel)
        if plan.activation:
            kernel = partial(self.modules["map"].with_activation, kernel)
        return kernel(plan, *operands), operands

    def allocator(self, shape: Shape, dtype: DType, order: Order) -> Callable[[], Array]:
        return Allocator(shape, dtype, order).new

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def may_overlap(self, a: Array, b: Array) -> bool:
        if a.flags.owndata and b.flags.owndata:
            return a is b
        return np.may_share_memory(a, b) or (not b.flags.owndata and may_share_file(a, b))
