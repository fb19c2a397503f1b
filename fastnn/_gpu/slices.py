"""Launching the slices engine: cuda/sort_slices.cu for short slices, and cuda/search_slices.cu for long ones."""

from fastnn._core.backend import Kernel, in_turn
from fastnn._core.dtypes import working_float
from fastnn._core.limits import scratch_limit
from fastnn._core.plans import QuantilePlan
from fastnn._gpu.arguments import NARROW_LIMIT, Operand
from fastnn._gpu.declarations import Fields, Variant, constant
from fastnn._gpu.driver import THREADS, Driver, ceil_div, power_of_two
from fastnn._gpu.variants import WORK_TYPES, Storage, variant

_MOST_TARGETS = constant("search_slices.cu", "MOST_TARGETS")
_FEW_TARGETS = 32  # whose histograms have room for digits of 8 bits; more get 5
_TURN = THREADS * constant("slices.cuh", "IN_FLIGHT")  # elements that a block loads at once
_TILE_BYTES, _LEAST_PART, _ENOUGH_BLOCKS = 32 << 10, 16 * _TURN, 1024


def prepare(driver: Driver, plan: QuantilePlan, *operands: Operand) -> Kernel:
    # A search's time grows with the number of quantiles, and a network's with the rows.
    longest = _TILE_BYTES // working_float(plan.types[0]).size // (4 if len(plan.q) <= 4 else 1)
    if plan.shape[1] <= longest:
        return _sort(driver, plan, operands)
    return in_turn([_search(driver, batch, operands) for batch in plan.batches(_MOST_TARGETS // 2)])


def _sort(driver: Driver, plan: QuantilePlan, operands: tuple[Operand, ...]) -> Kernel:
    padded, size = power_of_two(max(plan.shape[1], 4)), working_float(plan.types[0]).size
    columns = min(_TILE_BYTES // (padded * size), THREADS)
    pitch = padded + (padded // 8 + 32 // columns if columns < 32 else 1)
    build = _build("sort_slices.cu", plan, operands, ROWS=padded, COLUMNS=columns, PITCH=pitch)
    blocks, shared_bytes = ceil_div(plan.slices, columns), columns * pitch * size
    return driver.bind(build, "sort_slices", blocks, _slices(plan, operands), shared_bytes, takes=(0, -2, -1))


def _search(driver: Driver, plan: QuantilePlan, operands: tuple[Operand, ...]) -> Kernel:
    _, rows, width = plan.shape
    targets = 2 * len(plan.q)
    room, bits = (_FEW_TARGETS, 8) if targets <= _FEW_TARGETS else (_MOST_TARGETS, 5)
    columns = min(power_of_two(width), room // power_of_two(targets))
    tiles, bins = ceil_div(plan.slices, columns), columns * targets * (2**bits + 1)
    passes = ceil_div(8 * working_float(plan.types[0]).size, bits)
    build = _build("search_slices.cu", plan, operands, DIGIT_BITS=bits)
    table_bytes = tiles * passes * bins * (4 if _storage(operands).is_narrow else 8)
    has_room = table_bytes <= scratch_limit(operands[0].size * plan.types[0].size)
    parts = max(min(_ENOUGH_BLOCKS // tiles, rows * columns // _LEAST_PART) * has_room, ceil_div(rows, NARROW_LIMIT))
    part_rows = ceil_div(rows, parts * _TURN) * _TURN
    parts = ceil_div(rows, part_rows)
    fields = {"slices": _slices(plan, operands), "columns": columns, "tiles": tiles}

    def bound(number: int, blocks: int) -> Kernel:
        return driver.bind(build, "search_slices", blocks, fields | {"part_rows": part_rows, "pass": number}, 4 * bins)

    last = bound(passes, tiles)
    if parts == 1:
        return lambda *arrays: last(arrays[0], arrays[-2], arrays[-1], arrays[-1])
    launch = in_turn([bound(-1, tiles), *(bound(number, tiles * parts) for number in range(passes)), last])
    return lambda *arrays: launch(arrays[0], arrays[-2], driver.scratch(table_bytes), arrays[-1])


def _slices(plan: QuantilePlan, operands: tuple[Operand, ...]) -> Fields:
    formats = {"x": operands[0].format, "mask": operands[-2].format, "out": operands[-1].format}
    shape = {"count": plan.slices, "rows": plan.shape[1], "width": plan.shape[2]}
    question = {"q": plan.q, "q_count": len(plan.q), "places": plan.places, "method": plan.method}
    return {**formats, **shape, **question, "counts_nan": not plan.skipna}


def _storage(operands: tuple[Operand, ...]) -> Storage:
    """Only x has a build for its type and its strides."""
    return Storage(operands[0].type, not operands[0].is_packed, all(operand.is_narrow for operand in operands))


def _build(file: str, plan: QuantilePlan, operands: tuple[Operand, ...], **macros: int) -> Variant:
    """Where a call has no mask, x stands for it."""
    macros |= {"MASKED": plan.has_mask, "WIDE": plan.shape[2] > 1}
    return variant(file, _storage(operands), VALUE=WORK_TYPES[working_float(plan.types[0])], **macros)
