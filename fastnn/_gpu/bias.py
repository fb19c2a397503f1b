"""Launching cuda/bias.cu."""

from fastnn._core.backend import Kernel
from fastnn._core.dtypes import Element, Kind
from fastnn._core.plans import BiasPlan
from fastnn._gpu.arguments import Operand, divisor, storage_of
from fastnn._gpu.driver import Driver, blocks_for, ceil_div
from fastnn._gpu.variants import WORK_TYPES, variant


def bias_add(driver: Driver, plan: BiasPlan, *operands: Operand) -> Kernel:
    """Of x, the biases, perhaps the scales, and the result."""
    (x, *others, out), storage = operands, storage_of(*operands)
    work = WORK_TYPES[Element.UINT64 if plan.work.kind == Kind.INTEGER else plan.work]
    build = variant("bias.cu", storage, WORK=work, SCALED=len(operands) == 4)
    per_channel = [
        {"format": one.format, "rounding": out.type, "inner": divisor(plan.inner), "channels": divisor(one.size)}
        for one in others
    ]
    fields = {"x": x.format, "out": out.format, "size": x.size, "bias": per_channel}
    return driver.bind(build, "bias_add", blocks_for(ceil_div(x.size, storage.pack)), fields)
