"""Launching cuda/lrn.cu, for the plans that the kernel for small windows does not serve."""

import math
from typing import NamedTuple

from fastnn._core.backend import Array, Kernel
from fastnn._core.dtypes import Element, working_float
from fastnn._core.plans import LrnPlan
from fastnn._gpu import small_lrn
from fastnn._gpu.arguments import Operand, general_storage_of
from fastnn._gpu.driver import Driver, ceil_div
from fastnn._gpu.variants import WORK_TYPES, Storage, variant
from fastnn._gpu.words import Words, divisor, formats, reals, table

_MOST_AXES, _DIRECT_TAPS = 36, 16  # as in the kernel
_SHARED_BYTES = 47 << 10  # of the 48 KiB that every GPU grants a block; the kernel's own table has the rest
_SCRATCH_BYTES, _MOST_BLOCKS = 12 << 20, 1 << 20
_ROW = 32  # adjacent elements that make a warp's access coalesced


class Tiling(NamedTuple):
    box: tuple[int, ...]  # these two are extents, innermost first
    tile: tuple[int, ...]
    tiles: int
    buffered: int  # the elements of all of a block's buffers


class Attempt(NamedTuple):
    """A precision, with what keeps its steps from over- or underflowing unnoticed."""

    work: Element
    limit: float  # a norm between 1 / limit and limit is trusted
    boost: float  # a power of two that the gradient's shared terms are scaled by


def _attempts(plan: LrnPlan) -> list[Attempt]:
    ranges = {
        Element.FLOAT32: (2.0**40, 2.0**64),
        Element.FLOAT64: (2.0 ** (600 / max(abs(plan.beta), 2)), 2.0**256),
        Element.EXTENDED: (math.inf, 1.0),
    }
    # This kernel's float32 sums lose digits in a long window, and its boost leaves less room for a small scale.
    needs_float64 = math.prod(before + after + 1 for before, after in plan.reach) > 4096 or 0 < plan.scale < 2**-30
    return [Attempt(work, *ranges[work]) for work in plan.precisions if not (needs_float64 and work == Element.FLOAT32)]


def scratch_bytes(plan: LrnPlan) -> int:
    return _tiling(plan).buffered * plan.precisions[-1].size


def is_small(plan: LrnPlan) -> bool:
    return _attempts(plan)[0].work == Element.FLOAT32 and small_lrn.serves(plan)


def prepare(driver: Driver, plan: LrnPlan, *operands: Operand) -> Kernel:
    """Forward builds never read their second array, so x stands for it."""
    x, grad, out = operands[0], *operands[-2:]
    first, *others = _attempts(plan)
    if is_small(plan):
        launch = small_lrn.prepare(driver, plan, x, grad, out)
        return lambda *arrays: launch(arrays[0], *arrays[-2:])

    tiling = _tiling(plan)

    def bind(attempt: Attempt, repairing: bool) -> Kernel:
        block_bytes = tiling.buffered * attempt.work.size
        in_shared = block_bytes <= _SHARED_BYTES and attempt.work != Element.EXTENDED
        # Parameters that need a wider type than the arrays do are rare, and share the build for Any.
        usual = in_shared and attempt.work == working_float(out.type)
        storage = general_storage_of(x, grad, out) if usual else Storage()
        most = _MOST_BLOCKS if in_shared else max((_SCRATCH_BYTES + x.size * x.type.size // 25) // block_bytes, 1)
        blocks = min(tiling.tiles, most)
        words = [*formats(x, grad, out), repairing, 0 if in_shared else tiling.buffered]
        words += reals([plan.scale, plan.bias, plan.beta, attempt.limit, attempt.boost])
        words += small_lrn.any_power(plan.beta if attempt.work == Element.FLOAT32 else 0)
        words += _geometry(plan, tiling, storage.pack)
        build = variant("lrn.cu", storage, WORK=WORK_TYPES[attempt.work], GRADIENT=plan.kernel == "lrn_grad")
        launch = driver.bind(build, "lrn", blocks, words, block_bytes * in_shared)
        return lambda *arrays: launch(*arrays, arrays[-1] if in_shared else driver.scratch(blocks * block_bytes))

    # Nobody waits to learn whether a tile is marked, so the last resort is always launched, and mostly ends at once.
    launches = [bind(first, repairing=False), *(bind(last, repairing=True) for last in others[-1:])]

    def run(*arrays: Array) -> None:
        pending = driver.scratch(tiling.tiles)
        for launch in launches:
            launch(arrays[0], *arrays[-2:], pending)

    return run


def _tiling(plan: LrnPlan) -> Tiling:
    """Coalesced rows and a small share of halo if shared memory has room, and less of both until it has."""
    is_gradient = plan.kernel == "lrn_grad"
    lengths = [length for length, _, _ in reversed(plan.axes)]
    reaches = [before + after for _, before, after in reversed(plan.axes)]
    halos = [reach * (1 + is_gradient) for reach in reaches]
    buffers = 2 + is_gradient + (max(reaches) >= _DIRECT_TAPS)
    room = min(_SHARED_BYTES // (buffers * _attempts(plan)[0].work.size), 4096)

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


def _geometry(plan: LrnPlan, tiling: Tiling, pack: int) -> Words:
    box, tile, tiles, _ = tiling
    row_packs = ceil_div(box[0], pack)
    axes = (
        [length, before, after, step, *divisor(extent), *divisor(ceil_div(length, step))]
        for (length, before, after), extent, step in zip(reversed(plan.axes), box, tile, strict=True)
    )
    counts = [len(box), tiles, math.prod(box), row_packs * math.prod(box[1:])]
    return [*counts, *divisor(row_packs), *table(axes, _MOST_AXES, 10)]
