"""The window engine: a formula over a moving box, in registers, in shared memory, or else in scratch."""

import math
from functools import partial
from typing import Any

from fastnn._core.backend import Kernel
from fastnn._core.dtypes import Element
from fastnn._core.plans import LrnPlan, MovingPlan
from fastnn._gpu import boxes, long_window, moving
from fastnn._gpu.arguments import Operand, activation_fields, storage_of, strides_of, tiled_storage_of
from fastnn._gpu.declarations import Fields
from fastnn._gpu.driver import THREADS, Driver, ceil_div
from fastnn._gpu.lrn import formulas
from fastnn._gpu.variants import NARROW_FLOATS, Storage, own_build, variant

_REACHES = {1: (2, 4, 5, 8), 2: (2, 4, 5)}  # to either side, that small_window.cu has builds for, by rounds
_MOST_TERMS = 7**4  # of a result in a box
_TAKES = 0, -2, -1  # x; the gradient or the bias, or else x again; and the result
_RUN = 7  # windows that a thread of window.cu joins at once; an odd number spreads a warp over all the banks


def is_small(plan: LrnPlan) -> bool:
    """By the plan alone, since the other kernels round otherwise."""
    quick, _ = formulas(plan)
    windows = [(axis, before, after) for axis, (_, before, after) in enumerate(plan.axes) if before or after]
    is_float32 = quick is not None and quick.precision == Element.FLOAT32 and own_build(*plan.types) in NARROW_FLOATS
    if not is_float32 or not windows or any(max(reaches) > _REACHES[_rounds(plan)][-1] for _, *reaches in windows):
        return False
    # A repair joins every term again. Without a bias, any window of zeros needs one.
    terms = math.prod(before + after + 1 for _, before, after in windows) ** _rounds(plan)
    return len(windows) == 1 or (windows[-1][0] == windows[0][0] + 1 and terms <= _MOST_TERMS and plan.bias > 0)


def _rounds(plan: LrnPlan) -> int:
    return 2 if plan.kernel.endswith("grad") else 1


def prepare(driver: Driver, plan: LrnPlan | MovingPlan, *operands: Operand) -> Kernel:
    if isinstance(plan, MovingPlan):
        return moving.prepare(driver, plan, *operands)
    return _bound(driver, plan, *(operands[number] for number in _TAKES))


def _bound(driver: Driver, plan: LrnPlan, *operands: Operand) -> Kernel:
    (x, grad, out), (quick, wide) = operands, formulas(plan)
    rounds = _rounds(plan)
    fields: dict[str, Any] = {"x": x.format, "grad": grad.format, "out": out.format, "wide": wide.fields}
    build = partial(variant, WIDE=wide.name, GRADIENT=rounds > 1)
    if quick and is_small(plan):
        storage = storage_of(*operands)
        macros, blocks, runs = _runs(plan, rounds, storage)
        fields |= {"quick": quick.fields, "activation": activation_fields(plan.activation, grad), **runs}
        small = build("small_window.cu", storage, QUICK=quick.name, ACTIVATES=plan.activation is not None, **macros)
        return driver.bind(small, "small_window", blocks, fields, takes=_TAKES)

    # A long window rounds by its place in a run.
    run = 1 if plan.joins_in_turn and max(before + after + 1 for _, before, after in plan.axes) >= _RUN else _RUN
    if quick and (fitting := list(boxes.candidates(plan.axes, rounds, run, quick.state_bytes, wide.state_bytes))):
        box, storage = min(fitting), tiled_storage_of(*operands)
        fields |= {"quick": quick.fields, **boxes.fields(plan.axes, rounds, box)}
        general = build("window.cu", storage, QUICK=quick.name, RUN=run)
        return driver.bind(general, "window", box.tiles, fields, box.bytes, _TAKES)

    in_steps = build("long_window.cu", Storage())
    launch = long_window.prepare(driver, in_steps, fields, plan.axes, rounds, x, wide.state_bytes)
    return lambda *arrays: launch(*(arrays[number] for number in _TAKES))


def _runs(plan: LrnPlan, rounds: int, storage: Storage) -> tuple[dict[str, int], int, Fields]:
    """The macros, blocks and fields of small_window.cu."""
    lengths = [length for length, _, _ in plan.axes]
    (axis, length, before, after), *second = [(axis, *one) for axis, one in enumerate(plan.axes) if any(one[1:])]
    _, width, left, right = second[0] if second else (axis, 1, 0, 0)
    size, inner = math.prod(lengths), strides_of(lengths)[axis]
    reach, depth = next(reach for reach in _REACHES[rounds] if reach >= max(before, after)), inner // width
    run = storage.pack if inner == 1 else 8
    is_whole = storage.is_narrow and not storage.is_strided and (length % run == 0 if inner == 1 else length >= run)
    has_room = is_whole and reach == 2 and not (second and rounds > 1)  # in the registers
    if has_room and storage.pack == 8 and inner > 1 and length >= 14:  # only half types gain from longer runs
        run = min(14, 8, key=lambda run: ceil_div(length, run) * (run + 2 * reach))

    # Narrow groups waste sectors, and wide ones make wide margins.
    columns = rounds * max(left, right)
    group = min(depth, 16 if 2 * columns <= storage.pack else 8) if second else depth
    groups, runs = ceil_div(depth, group), ceil_div(length, run)
    margin = columns * group if THREADS % (width * group) else 0
    threads = ceil_div(size, run) if inner == 1 else size // (length * depth) * runs * groups * group

    def taps(before: int, after: int, left: int, right: int) -> Fields:
        first, end = [*range(1, before + 1), *[length] * (reach - before)], [length - 1 - i for i in range(after)]
        return {"before": before, "after": after, "left": left, "right": right, "first": first, "end": end}

    fields: dict[str, Any] = {"length": length, "inner": inner, "runs": runs}
    fields |= {"width": width, "depth": depth, "group": group, "groups": groups}
    fields |= {"taps": taps(before, after, left, right), "mirrored": taps(after, before, right, left)}
    fields |= {"size": size, "threads": threads, "margin": margin, "wrapped_halo": -reach * (rounds - 1) % length}
    macros = {"REACH": reach, "RUN": run, "ADJACENT": inner == 1, "WHOLE": is_whole, "BOX": bool(second)}
    return macros, ceil_div(threads, THREADS - 2 * margin), fields
