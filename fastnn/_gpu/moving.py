"""Moving statistics: one launch of moving.cu, or else a long window's steps through scratch."""

import math
from functools import partial
from typing import Any

from fastnn._core.backend import Kernel
from fastnn._core.dtypes import Element, Kind
from fastnn._core.plans import MovingPlan
from fastnn._gpu import long_window, moving_tiles
from fastnn._gpu.arguments import Operand, tiled_storage_of
from fastnn._gpu.driver import Driver
from fastnn._gpu.variants import WORK_TYPES, Storage, variant

_USUAL_RANK, _HIGHEST_RANK = 3, 7  # which have builds; other arrays get further axes of length 1


def prepare(driver: Driver, plan: MovingPlan, x: Operand, out: Operand) -> Kernel:
    build = partial(variant, FORMULA=f"{plan.formula}<{WORK_TYPES[plan.value_type]}>")
    formats: dict[str, Any] = {"x": x.format, "out": out.format}
    options = {"options": plan.options, "skipna": plan.skipna}
    has_gaps = plan.skipna or plan.formula == "MovingVariance"
    size, rank = _state_bytes(plan, has_gaps, False), _USUAL_RANK if len(plan.axes) <= _USUAL_RANK else _HIGHEST_RANK
    axes = [(1, 0, 0)] * (rank - len(plan.axes)) + [*plan.axes]
    if tile := moving_tiles.cheapest(axes, plan.value_type.size, size, driver.most_shared_bytes()):
        storage = tiled_storage_of(x, out)
        tiled = build("moving.cu", storage, GAPS=has_gaps, BOX=len(tile.windowed) > 1, RANK=rank, STATE_BYTES=size)
        return driver.bind(tiled, "moving", math.prod(tile.counts), formats | options | tile.fields(), tile.starts[-1])

    size = _state_bytes(plan, True, plan.value_type == Element.FLOAT64)
    in_steps = build("long_window.cu", Storage(), WIDE="LongMoving", GRADIENT=0, GAPS=1, STATE_BYTES=size)
    run = long_window.prepare(driver, in_steps, formats | {"grad": None, "wide": options}, plan.axes, 1, x, size)
    return lambda x, out: run(x, x, out)


def _state_bytes(plan: MovingPlan, has_gaps: bool, is_wider: bool) -> int:
    """Of a Total. The kernels check it."""
    if plan.formula == "MovingVariance":
        return 8 * (4 + (plan.value_type == Element.FLOAT64) + is_wider)
    if plan.formula == "MovingSum":
        return 8 * (1 + has_gaps + is_wider)
    return plan.value_type.size * (2 if has_gaps and plan.value_type.kind == Kind.FLOATING else 1)
