"""Launching cuda/planes.cu."""

import itertools

from fastnn._dtypes import working_float
from fastnn._gpu.arguments import Operand, divisor, struct
from fastnn._gpu.driver import THREADS, Driver, blocks_for
from fastnn._gpu.variants import WORK_TYPES, variant
from fastnn._plans import PlanesPlan


def planes(driver: Driver, plan: PlanesPlan, source: Operand, starts: Operand, indices: Operand, out: Operand) -> None:
    written = plan.counts if plan.kernel == "plane_max" else plan.lengths
    words = [out.size, *divisor(plan.lanes)]
    for a, first_start in enumerate(itertools.accumulate((0, *plan.counts[:2]))):
        words += [*divisor(written[a]), plan.lengths[a], plan.counts[a], plan.window[a], first_start]
    build = variant("planes.cu", out.type, WORK=WORK_TYPES[working_float(out.type)])
    arguments = (*source.arguments, starts.array, indices.array, *out.arguments, struct(words))
    driver.launch(build, plan.kernel, blocks_for(out.size), THREADS, arguments)
