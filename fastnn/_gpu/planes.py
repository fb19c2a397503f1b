"""Launching cuda/planes.cu."""

import itertools

from fastnn._core.backend import Kernel
from fastnn._core.dtypes import working_float
from fastnn._core.plans import PlanesPlan
from fastnn._gpu.arguments import Operand, general_storage_of
from fastnn._gpu.driver import Driver, blocks_for
from fastnn._gpu.variants import WORK_TYPES, variant
from fastnn._gpu.words import divisor, formats


def planes(
    driver: Driver, plan: PlanesPlan, source: Operand, starts: Operand, indices: Operand, out: Operand
) -> Kernel:
    written = plan.counts if plan.kernel == "plane_max" else plan.lengths
    words = [*formats(source, out), out.size, *divisor(plan.lanes)]
    for a, first_start in enumerate(itertools.accumulate((0, *plan.counts[:2]))):
        words += [*divisor(written[a]), plan.lengths[a], plan.counts[a], plan.window[a], first_start]
    build = variant("planes.cu", general_storage_of(source, out), WORK=WORK_TYPES[working_float(out.type)])
    return driver.bind(build, plan.kernel, blocks_for(out.size), words)
