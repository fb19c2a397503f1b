"""Launching cuda/lrn.cu."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastnn._dtypes import Element
from fastnn._gpu.arguments import Operand, Struct, common_element, divisor, struct, table
from fastnn._gpu.driver import THREADS, Driver, blocks_for, ceil_div
from fastnn._gpu.variants import WORK_TYPES, pack_of, variant
from fastnn._plans import Attempt, LrnPlan, NoRoom

_MOST_AXES, _DIRECT_TAPS = 36, 16  # as in the kernel
_SHARED_BYTES = 47 << 10  # of the 48 KiB that every GPU grants a block; the kernel's own table has the rest
_SCRATCH_BYTES = 12 << 20
_ROW = 32  # adjacent elements that make a warp's access coalesced


class Tiling(NamedTuple):
    box: tuple[int, ...]  # these two are extents, innermost first
    tile: tuple[int, ...]
    tiles: int
    buffered: int  # the elements of all of a block's buffers


def lrn(driver: Driver, plan: LrnPlan, x: Operand, out: Operand) -> None:
    lrn_grad(driver, plan, x, x, out)  # the forward build never reads the second operand


def lrn_grad(driver: Driver, plan: LrnPlan, x: Operand, grad: Operand, out: Operand) -> None:
    tiling = _tiling(plan)
    if tiling.buffered * plan.attempts[-1].work.size > plan.scratch_limit:
        raise NoRoom
    unsettled = driver.scratch(tiling.tiles)

    def launch(attempt: Attempt, repairing: bool) -> None:
        block_bytes = tiling.buffered * attempt.work.size
        in_shared = block_bytes <= _SHARED_BYTES and attempt.work != Element.EXTENDED
        # Parameters that need a wider type than the arrays do are rare, and share the build for Any.
        usual = in_shared and attempt.work == max(out.type, Element.FLOAT32)
        element = common_element(x, grad, out) if usual else None
        blocks = blocks_for(tiling.tiles, 1)
        if not in_shared:
            blocks = min(blocks, max((_SCRATCH_BYTES + x.array.nbytes // 25) // block_bytes, 1))
        arguments = (
            *x.arguments,
            *grad.arguments,
            *out.arguments,
            _geometry(plan, pack_of(element)),
            struct([plan.scale, plan.bias, plan.beta, attempt.limit, attempt.boost], np.float64),
            unsettled,
            np.int64(repairing),
            unsettled if in_shared else driver.scratch(blocks * block_bytes),
            np.int64(0 if in_shared else tiling.buffered),
        )
        build = variant("lrn.cu", element, WORK=WORK_TYPES[attempt.work], GRADIENT=str(int(plan.kernel == "lrn_grad")))
        driver.launch(build, "lrn", blocks, THREADS, arguments, block_bytes if in_shared else 0)

    # Nobody waits to learn whether a tile is marked, so the last resort is always launched, and mostly ends at once.
    launch(plan.attempts[0], repairing=False)
    if len(plan.attempts) > 1:
        launch(plan.attempts[-1], repairing=True)


@lru_cache(maxsize=256)
def _tiling(plan: LrnPlan) -> Tiling:
    """Coalesced rows and a small share of halo if shared memory has room, and less of both until it has."""
    is_gradient = plan.kernel == "lrn_grad"
    lengths = [length for length, _, _ in reversed(plan.axes)]
    reaches = [before + after for _, before, after in reversed(plan.axes)]
    halos = [reach * (1 + is_gradient) for reach in reaches]
    buffers = 2 + is_gradient + (max(reaches) >= _DIRECT_TAPS)
    room = min(_SHARED_BYTES // (buffers * plan.attempts[0].work.size), 4096)

    for times, row in [(8, _ROW), (4, _ROW), (3, _ROW // 2), (2, _ROW // 4)]:
        box = [min(max(times * halo, 1), length) for length, halo in zip(lengths, halos, strict=True)]
        box[0] = min(max(box[0], row), lengths[0])
        if math.prod(box) <= room:
            break
    for axis, length in enumerate(lengths):
        fitting = room * box[axis] // math.prod(box)
        box[axis] = min(max(box[axis], fitting - fitting % 8 if axis == 0 else fitting), length)
    tile = [extent - halo * (extent < length) for extent, halo, length in zip(box, halos, lengths, strict=True)]
    return Tiling(tuple(box), tuple(tile), math.prod(map(ceil_div, lengths, tile)), buffers * math.prod(box))


@lru_cache(maxsize=256)
def _geometry(plan: LrnPlan, pack: int) -> Struct:
    box, tile, tiles, _ = _tiling(plan)
    row_packs = ceil_div(box[0], pack)
    axes = (
        [length, before, after, step, *divisor(extent), *divisor(ceil_div(length, step))]
        for (length, before, after), extent, step in zip(reversed(plan.axes), box, tile, strict=True)
    )
    counts = [len(box), tiles, math.prod(box), row_packs * math.prod(box[1:])]
    return struct([*counts, *divisor(row_packs), *table(axes, _MOST_AXES, 10)])
