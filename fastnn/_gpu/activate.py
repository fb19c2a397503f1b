"""Launching cuda/activate.cu."""

from fastnn._core.backend import Kernel
from fastnn._core.plans import Plan
from fastnn._gpu.arguments import Operand, storage_of
from fastnn._gpu.driver import Driver, blocks_for, ceil_div
from fastnn._gpu.variants import WORK_TYPES, variant
from fastnn._gpu.words import activation_words, formats


def activate(driver: Driver, plan: Plan, *operands: Operand) -> Kernel:
    """Of x, perhaps the gradient, perhaps the bias, and the result. Another array stands for one that is missing."""
    assert plan.activation
    is_gradient, storage = plan.kernel == "activate_grad", storage_of(*operands)
    x, grad, bias, out = operands[0], operands[is_gradient], operands[-2], operands[-1]
    build = variant("activate.cu", storage, WORK=WORK_TYPES[plan.activation.work], GRADIENT=is_gradient)
    words = [*formats(x, grad, out), x.size, *activation_words(plan.activation, bias)]
    launch = driver.bind(build, "activate", blocks_for(ceil_div(x.size, storage.pack)), words)
    return lambda *arrays: launch(arrays[0], arrays[is_gradient], *arrays[-2:])
