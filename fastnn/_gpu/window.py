"""The window engine: a formula over a moving box, in registers, in shared memory, or else in scratch."""

import itertools
import math
from functools import partial
from typing import Any

from fastnn._core.backend import Kernel
from fastnn._core.dtypes import Element
from fastnn._core.limits import scratch_limit
from fastnn._core.plans import LrnPlan
from fastnn._core.windows import Tiling, tilings
from fastnn._gpu.arguments import Operand, activation_fields, divisor, general_storage_of, storage_of, strides_of
from fastnn._gpu.declarations import Fields, constant
from fastnn._gpu.driver import SHARED_BYTES, THREADS, Driver, blocks_for, ceil_div
from fastnn._gpu.long_window import DIRECT_TAPS, LongWindow, buffers
from fastnn._gpu.lrn import formulas
from fastnn._gpu.variants import NARROW_FLOATS, Storage, own_build, variant

_REACHES = (2, 4, 5)  # to either side, that small_window.cu has builds for
_BUFFERS_BYTES = SHARED_BYTES - 128  # the kernel's own Box has the rest
_MOST_AXES = constant("window.cu", "MOST_AXES")
_TABLES_SHARE = 1 / 4  # of the scratch
_ROW = 32  # adjacent elements, which make a warp's access coalesced


def is_small(plan: LrnPlan) -> bool:
    """By the plan alone, since the other kernels round otherwise."""
    quick, _ = formulas(plan)
    reaches = [max(before, after) for _, before, after in plan.axes if before or after]
    is_float32 = quick is not None and quick.precision == Element.FLOAT32 and own_build(*plan.types) in NARROW_FLOATS
    return is_float32 and len(reaches) == 1 and reaches[0] <= _REACHES[-1]


def prepare(driver: Driver, plan: LrnPlan, *operands: Operand) -> Kernel:
    """Without a gradient or a bias, x stands for it."""
    launch = _bound(driver, plan, operands[0], *operands[-2:])
    return lambda *arrays: launch(arrays[0], *arrays[-2:])


def _bound(driver: Driver, plan: LrnPlan, *operands: Operand) -> Kernel:
    """Of x, the gradient or the bias, and the result."""
    (x, grad, out), (quick, wide) = operands, formulas(plan)
    shape, rounds = tuple(length for length, _, _ in plan.axes), 2 if plan.kernel.endswith("grad") else 1
    fields: dict[str, Any] = {"x": x.format, "grad": grad.format, "out": out.format, "wide": wide.fields}
    build = partial(variant, WIDE=wide.name, GRADIENT=rounds > 1)
    if quick and is_small(plan):
        storage = storage_of(*operands)
        macros, threads, runs = _runs(plan, rounds, storage)
        fields |= {"quick": quick.fields, "activation": activation_fields(plan.activation, grad), **runs}
        small = build("small_window.cu", storage, QUICK=quick.name, ACTIVATES=plan.activation is not None, **macros)
        return driver.bind(small, "small_window", blocks_for(threads), fields)

    has_subtotals = any(before + after >= DIRECT_TAPS for _, before, after in plan.axes)
    bytes_each = wide.state_bytes * (1 + rounds + (1 if has_subtotals else 0))
    if quick and (tiling := _in_shared_memory(plan, rounds, _BUFFERS_BYTES // bytes_each)):
        storage, volume = general_storage_of(*operands), math.prod(tiling.box)
        row_packs = ceil_div(tiling.box[-1], storage.pack)
        axes = [_window_axis(plan, tiling, axis) for axis in reversed(range(len(shape)))]
        box = {"volume": volume, "packs": volume // tiling.box[-1] * row_packs, "row_packs": divisor(row_packs)}
        fields |= {"quick": quick.fields, "rank": len(axes), "axes": axes, **box}
        general = build("window.cu", storage, QUICK=quick.name)
        return driver.bind(general, "window", _tiles(plan, tiling), fields, volume * bytes_each)

    tiling = _in_scratch(plan, rounds, scratch_limit(x.size * x.type.size) // wide.state_bytes)
    steps = LongWindow(driver, build("long_window.cu", Storage()), fields, shape, tiling, wide.state_bytes)
    return partial(steps.run, rounds)


def _runs(plan: LrnPlan, rounds: int, storage: Storage) -> tuple[dict[str, int], int, Fields]:
    """The macros, threads and fields of small_window.cu."""
    lengths = [length for length, _, _ in plan.axes]
    axis = next(axis for axis, (_, before, after) in enumerate(plan.axes) if before or after)
    (length, before, after), size, inner = plan.axes[axis], math.prod(lengths), strides_of(lengths)[axis]
    reach = next(reach for reach in _REACHES if reach >= max(before, after))
    run = storage.pack if inner == 1 else 8 if rounds > 1 or reach > 2 else 12  # as the registers allow
    threads = ceil_div(size, run) if inner == 1 else size // length * ceil_div(length, run)

    def taps(before: int, after: int) -> Fields:
        first, end = [*range(1, before + 1), *[length] * (reach - before)], [length - 1 - i for i in range(after)]
        return {"before": before, "after": after, "first": first, "end": end}

    fields = {"size": size, "threads": threads, "taps": taps(before, after), "mirrored": taps(after, before)}
    fields |= {"length": divisor(length), "inner": divisor(inner), "runs": divisor(ceil_div(length, run))}
    fields["wrapped_halo"] = -reach % length if rounds > 1 else 0
    return {"REACH": reach, "RUN": run, "ADJACENT": inner == 1}, threads, fields


def _in_shared_memory(plan: LrnPlan, rounds: int, room: int) -> Tiling | None:
    """The one whose boxes add up to least. Short rows waste sectors, and small boxes threads."""

    def cost(tiling: Tiling) -> float:
        return _tiles(plan, tiling) * max(math.prod(tiling.box), 4 * THREADS) * (1 + 4 / tiling.box[-1])

    shapes = itertools.product((_ROW, _ROW // 4, 2), (room * 3 // 4, room // 2, room // 8))
    choices = (one for row, least in shapes for one in itertools.islice(tilings(plan.axes, rounds, row, least, 0), 4))
    fitting = [one for one in choices if math.prod(one.box) <= room and not any(p.is_long for p in one.passes)]
    return min(fitting, key=cost) if fitting and len(plan.axes) <= _MOST_AXES else None


def _tiles(plan: LrnPlan, tiling: Tiling) -> int:
    return math.prod(ceil_div(length, extent) for (length, _, _), extent in zip(plan.axes, tiling.tile, strict=True))


def _in_scratch(plan: LrnPlan, rounds: int, room: int) -> Tiling:
    """None fits if windows of two or three elements span a dozen axes."""
    for_tables = int(room * _TABLES_SHARE)
    choices = list(tilings(plan.axes, rounds, _ROW, room // 10, for_tables))
    return next((one for one in choices if math.prod(one.box) * buffers(one) <= room - for_tables), choices[0])


def _window_axis(plan: LrnPlan, tiling: Tiling, axis: int) -> Fields:
    length, before, after = plan.axes[axis]
    return {
        "length": length,
        "stride": strides_of([length for length, _, _ in plan.axes])[axis],
        "tile": tiling.tile[axis],
        "before": before,
        "after": after,
        "tiles": divisor(ceil_div(length, tiling.tile[axis])),
        "box": divisor(tiling.box[axis]),
        "box_stride": divisor(strides_of(tiling.box)[axis]),
    }
