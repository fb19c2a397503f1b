"""The back end for NumPy arrays: compiled kernels, for the best instruction set that the CPU runs."""

import os
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from fastnn._backend import Array, Backend, Call
from fastnn._cpu import results
from fastnn._cpu.openmp import team
from fastnn._cpu.quota import cpu_quota
from fastnn._plans import Plan

INSTRUCTION_SETS = ("baseline", "avx2")
_empty = np.empty
_KERNELS = {
    "lrn": ("lrn", "lrn_grad"),
    "bias": ("bias_add",),
    "pool": ("max_pool", "max_pool_grad", "avg_pool", "avg_pool_grad"),
    "planes": ("plane_max", "plane_max_grad"),
    "reduce": ("reduce",),
}


def runnable_instruction_sets() -> tuple[str, ...]:
    """From the oldest to the best, up to the one that FASTNN_ISA names."""
    cap = os.environ.get("FASTNN_ISA") or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise ValueError(f"FASTNN_ISA={cap!r} must be one of: {', '.join(INSTRUCTION_SETS)}")
    if cap == "avx2" and team.runs_avx2() and find_spec("fastnn._cpu.avx2.lrn"):
        return INSTRUCTION_SETS
    return INSTRUCTION_SETS[:1]


class CpuBackend(Backend):
    array_type = np.ndarray
    name = "NumPy"
    extended = np.dtype(np.longdouble) if np.finfo(np.longdouble).maxexp > 1024 else None
    empty = staticmethod(results.empty)
    may_overlap = staticmethod(np.may_share_memory)  # type: ignore[assignment]

    def __init__(self) -> None:
        self.load(runnable_instruction_sets()[-1])

    def load(self, instruction_set: str) -> None:
        package = f"fastnn._cpu.{instruction_set}"
        self.instruction_set = instruction_set
        convert = import_module(f"{package}.convert")
        self.call_kernel, self.call_if_dense = convert.call_kernel, convert.call_if_dense
        self.kernels: dict[str, Callable[..., None]] = {
            name: getattr(import_module(f"{package}.{module}"), name)
            for module, names in _KERNELS.items()
            for name in names
        }

    def execute(self, call: Call, inputs: tuple[Array, ...], out: Array | None) -> Array:
        # A tiny call that has been made before: the steps that this skips would be a third of its time.
        if out is None and call.is_tiny and len(inputs) == 1 and (plan := call.plans.get(None)):
            result = _empty(call.shape, call.dtype)
            if self.call_if_dense(self.kernels[plan.kernel], plan, inputs[0], result):
                return result
        return super().execute(call, inputs, out)

    def is_dense(self, array: Array) -> bool:
        flags = array.flags
        return flags.c_contiguous and flags.aligned and array.dtype.isnative  # type: ignore[no-any-return]

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def check_out(self, call: Call, out: Array) -> None:
        super().check_out(call, out)
        if type(out) is not np.ndarray and isinstance(out, np.ma.MaskedArray):
            raise TypeError("out is a masked array, whose mask would be ignored")
        if not out.flags.writeable:
            raise ValueError("out is read-only, but must be writable")

    def launch(self, plan: Plan, inputs: tuple[Array, ...], out: Array) -> None:
        if len(inputs) > 1 and not inputs[1].dtype.isnative:
            inputs = inputs[0], self.densify(inputs[1]), *inputs[2:]
        self.call_kernel(self.kernels[plan.kernel], plan, inputs, out)


CPU = CpuBackend()
team.set_quota(cpu_quota())
