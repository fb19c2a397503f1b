"""Launching cuda/small_lrn.cu, and the plans that it serves."""

import math

import numpy as np

from fastnn._core.backend import Kernel
from fastnn._core.plans import LrnPlan
from fastnn._gpu.arguments import Operand, storage_of
from fastnn._gpu.driver import Driver, blocks_for, ceil_div
from fastnn._gpu.variants import NARROW_FLOATS, own_build, variant
from fastnn._gpu.words import Words, activation_words, divisor, formats, reals

REACHES = (2, 4, 5)  # to either side, that there are builds for
_BOOST = 2.0**64  # as in the kernel


def serves(plan: LrnPlan) -> bool:
    """By the plan alone, since the general kernel rounds otherwise. The plan must also allow float32."""
    reaches = [max(before, after) for _, before, after in plan.axes if before or after]
    is_small = len(reaches) == 1 and reaches[0] <= REACHES[-1]
    return is_small and own_build(*plan.types) in NARROW_FLOATS and plan.beta != 0  # NaN ** 0 is no NaN


def any_power(beta: float) -> Words:
    """AnyPower in power.cuh."""
    mantissa, exponent = math.frexp(-beta)
    head = math.ldexp(round(mantissa * 2**12), exponent - 12)
    return reals([head, -beta - head], np.float32)


def prepare(driver: Driver, plan: LrnPlan, x: Operand, grad: Operand, out: Operand) -> Kernel:
    place = next(place for place, (_, before, after) in enumerate(plan.axes) if before or after)
    (length, before, after), inner = plan.axes[place], math.prod(axis[0] for axis in plan.axes[place + 1 :])
    reach = next(reach for reach in REACHES if reach >= max(before, after))
    storage, is_gradient = storage_of(x, grad, out), plan.kernel == "lrn_grad"

    run = storage.pack if inner == 1 else 8 if is_gradient or reach > 2 else 12  # RUN in the kernel
    runs = ceil_div(length, run)
    threads = ceil_div(x.size, run) if inner == 1 else x.size // length * runs
    words = [*formats(x, grad, out), x.size, threads, before, after, *divisor(length), *divisor(inner), *divisor(runs)]
    words += [-is_gradient * reach % length, *reals([plan.scale, plan.bias, plan.beta])]
    words += reals([plan.scale, plan.bias, -2 * plan.beta * plan.scale / _BOOST, 0], np.float32) + any_power(plan.beta)
    words += activation_words(plan.activation, grad)
    power = "ThreeQuarters" if plan.beta == 0.75 else "AnyPower"
    macros = {"GRADIENT": is_gradient, "ACTIVATES": plan.activation is not None, "ADJACENT": inner == 1}
    build = variant("small_lrn.cu", storage, REACH=reach, POWER=power, **macros)
    return driver.bind(build, "small_lrn", blocks_for(threads), words)
