"""Launching cuda/map.cu."""

from fastnn._core.backend import Kernel
from fastnn._core.dtypes import Element, Kind
from fastnn._core.plans import MapPlan
from fastnn._gpu.arguments import Operand, per_channel_fields, storage_of
from fastnn._gpu.driver import Driver, blocks_for, ceil_div
from fastnn._gpu.variants import ELEMENT_TYPES, WORK_TYPES, variant


def prepare(driver: Driver, plan: MapPlan, *operands: Operand) -> Kernel:
    (*inputs, out), first = operands, operands[0]
    # Only the build for any type rounds the values of the channels.
    storage = storage_of(first._replace(type=plan.rounding), *operands[1:])
    source = ELEMENT_TYPES[None if storage.element is None else first.type]
    work = WORK_TYPES[Element.UINT64 if plan.work.kind == Kind.INTEGER else plan.work]
    parameter = "float" if plan.work == Element.FLOAT32 else "double"
    build = variant("map.cu", storage, FORMULA=plan.formula, WORK=work, PARAMETER=parameter, SOURCE=source)
    arrays = len(inputs) - plan.per_channel
    fields = {
        "arrays": [one.format for one in inputs[:arrays]],
        "out": out.format,
        "size": out.size,
        "per_channel": [per_channel_fields(plan, one) for one in inputs[arrays:]],
        "parameter": plan.parameter,
    }
    takes = 0, min(1, len(inputs) - 1), -2, -1  # an input stands in for one that is missing
    return driver.bind(build, "map", blocks_for(ceil_div(out.size, storage.pack)), fields, takes=takes)
