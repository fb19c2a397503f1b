"""The precisions that LRN can work in, and the constants of lrn.hpp for each."""

import math
from typing import NamedTuple

from fastnn._core.dtypes import Element
from fastnn._core.plans import LrnPlan


class Constants(NamedTuple):
    scale: float
    bias: float
    beta: float
    head: float  # -beta = head + tail, and head has 12 bits: its product with a norm's exponent is exact
    tail: float
    lowest: float  # these two are powers of two, and bound the norms that are trusted
    highest: float
    weight: float  # of the shared terms


def precisions(narrowest: Element, window: int, scale: float, bias: float, beta: float) -> tuple[Element, ...]:
    """Those in which the constants, and a sum of `window` terms, stay far inside the range."""
    fitting = []
    is_moderate = _is_within(scale, -60, 30) and _is_within(beta, -20, 1) and bias <= 2**30
    if narrowest == Element.FLOAT32 and window <= 2**24 and is_moderate:
        fitting.append(Element.FLOAT32)
    if _is_within(scale, -180, 180) and _is_within(beta, -60, 9):
        fitting.append(Element.FLOAT64)
    return (*fitting, Element.EXTENDED)


def constants(plan: LrnPlan, precision: Element) -> Constants:
    """A trusted norm's power is a normal number, and in the gradient so is highest / lowest."""
    if precision == Element.EXTENDED:
        return Constants(plan.scale, plan.bias, plan.beta, 0, 0, 0, 1, 0)
    is_gradient = plan.kernel == "lrn_grad"
    if precision == Element.FLOAT32:
        of_power, below, above = (80, 80, 40) if is_gradient else (80, 80, 80)
    else:
        of_power, below, above = (1000, 300, 700) if is_gradient else (1000, 800, 1000)
    most = int(of_power / max(abs(plan.beta), 1))
    lowest, highest = 2.0 ** -min(most, below), 2.0 ** min(most, above)
    mantissa, exponent = math.frexp(-plan.beta)
    head = math.ldexp(round(mantissa * 2**12), exponent - 12)
    weight = -2 * plan.beta * plan.scale / highest
    return Constants(plan.scale, plan.bias, plan.beta, head, -plan.beta - head, lowest, highest, weight)


def _is_within(value: float, lowest_exponent: int, highest_exponent: int) -> bool:
    return value == 0 or 2.0**lowest_exponent <= abs(value) <= 2.0**highest_exponent
