"""Launching cuda/bias.cu."""

import numpy as np

from fastnn._dtypes import Element, Kind
from fastnn._gpu.arguments import Operand, common_element, divisor, struct
from fastnn._gpu.driver import THREADS, Driver, blocks_for, ceil_div
from fastnn._gpu.variants import WORK_TYPES, pack_of, variant
from fastnn._plans import BiasPlan


def bias_add(driver: Driver, plan: BiasPlan, x: Operand, bias: Operand, out: Operand) -> None:
    element = common_element(x, bias, out)
    work = Element.UINT64 if plan.work.kind == Kind.INTEGER else plan.work
    arguments = (*x.arguments, *bias.arguments, *out.arguments, np.int64(x.size))
    driver.launch(
        variant("bias.cu", element, WORK=WORK_TYPES[work]),
        "bias_add",
        blocks_for(ceil_div(x.size, pack_of(element))),
        THREADS,
        (*arguments, struct(divisor(plan.inner)), struct(divisor(bias.size))),
    )
