"""LRN on the window engine: which of the formulas in cuda/lrn.cuh a plan takes."""

import math
from typing import NamedTuple

from fastnn._core.dtypes import Element
from fastnn._core.plans import LrnPlan
from fastnn._gpu.declarations import Fields
from fastnn._math.lrn import Constants, constants


class Formula(NamedTuple):
    """See window.cuh."""

    name: str
    fields: Fields
    precision: Element
    state_bytes: int


def formulas(plan: LrnPlan) -> tuple[Formula | None, Formula]:
    """The quick one, if the parameters allow any, and the one that has the range for all values."""

    def formula(name: str, precision: Element, **changed: float) -> Formula:
        lrn = constants(plan, precision)
        fields = {"lrn": lrn._asdict() | changed, "highest_term": _highest_term(lrn, precision)}
        return Formula(name, fields, precision, precision.size)

    # Float32 would take 0 * inf and NaN ** 0 for ordinary NaNs, and a tiny bias can leave even the range of float64.
    if Element.FLOAT32 in plan.precisions and plan.scale and plan.beta and not 0 < plan.bias < 2**-80:
        quick = formula("ThreeQuartersLrn" if plan.beta == 0.75 else "Float32Lrn", Element.FLOAT32)
        return quick, formula("WidenedLrn", Element.FLOAT64, highest=1, weight=-2 * plan.beta * plan.scale)
    wide = formula("ExtendedLrn", Element.EXTENDED)
    return formula("Float64Lrn", Element.FLOAT64) if Element.FLOAT64 in plan.precisions else None, wide


def _highest_term(lrn: Constants, precision: Element) -> float:
    """A shared term is an own one times x * highest / norm, and is multiplied by another x of the same window.

    No x there exceeds sqrt(norm / scale). The sum of a box's terms needs room too.
    """
    room = 2.0**112 if precision == Element.FLOAT32 else 2.0**1008
    least_divisor = min(lrn.scale, math.sqrt(lrn.scale) * math.sqrt(max(lrn.bias, lrn.lowest)), 1)
    return room / lrn.highest * least_divisor
