"""Launching cuda/normalise.cu, which explains the words."""

import math
from typing import Any, NamedTuple

from fastnn._core.backend import Kernel
from fastnn._core.plans import NormalisePlan, Phase, Slices
from fastnn._gpu.arguments import MOST_STRIDES, Axis, Operand, axes, merged
from fastnn._gpu.declarations import constant
from fastnn._gpu.driver import THREADS, Driver, ceil_div, power_of_two
from fastnn._gpu.variants import ELEMENT_TYPES, PACK_BYTES, Storage, variant

HELD = 32 * THREADS
_ARRAYS = ["x", "other", "scale", "bias", "states", "sums", "out", "table"]
_TABLE_ENTRIES = 3 * 128 * 8 * THREADS  # which fill a large GPU
_ROUND_BYTES = 1 << 10  # of x in one entry at most, since its error grows with the terms
_STATE_BYTES, _SECTOR = constant("normalise.cu", "STATE_BYTES"), 32


class _Shares(NamedTuple):
    """How slices are shared out."""

    slices: int
    items: int
    lanes: int
    team: int
    turns: int
    summing: str
    rounds: int
    abreast: int
    pieces: int


def _share(plan: NormalisePlan) -> _Shares:
    slabs, lines, length = plan.shapes["x"]
    is_across, size = plan.slices == Slices.COLUMNS, max(plan.types[0].size, plan.rounding.size)
    slices, items = (length, lines) if is_across else (lines, length)
    summing = "NO_SUMS" if not plan.has_table else "BY_SLICE" if plan.sums_down == is_across else "BY_ITEM"
    lanes = 1 if is_across else math.gcd(items, PACK_BYTES // size)
    usual = 8 if plan.formula.endswith("Grad") or plan.work.size == 8 else 16  # items of a thread
    team = max(power_of_two(ceil_div(items, usual)), 1 if is_across else min(_SECTOR // (lanes * size), items // lanes))
    team = min(power_of_two(team), THREADS if not is_across else 16 if plan.phase == Phase.WHOLE else 8)
    turns = ceil_div(items, team * lanes)
    if plan.phase != Phase.WHOLE:
        turns = min(turns, usual // lanes, 12)
    pieces = ceil_div(items, team * turns * lanes)
    if summing == "BY_ITEM":
        rounds = min(
            max(ceil_div(slabs * slices * items, _TABLE_ENTRIES), 4), _ROUND_BYTES // plan.types[0].size, slices
        )
        return _Shares(slices, items, lanes, team, turns, summing, rounds, ceil_div(slices, rounds), pieces)
    rounds = min(pieces, 8) if summing == "BY_SLICE" else 1
    return _Shares(slices, items, lanes, team, turns, summing, rounds, slices, ceil_div(pieces, rounds))


def table_parts(plan: NormalisePlan) -> int:
    shares = _share(plan)
    return shares.abreast if shares.summing == "BY_ITEM" else shares.pieces


def prepare(driver: Driver, plan: NormalisePlan, *given: Operand) -> Kernel:
    """x stands for an input that a call lacks, and the last array for a result."""
    shares, names = _share(plan), [*plan.shapes, "table"]
    operands = dict(zip(names, given, strict=False))
    split = {name: _split(plan, name, operands[name]) for name in plan.shapes}
    large = {name: one for name, one in split.items() if name not in ("states", "sums")}
    ranks = [max(len(one[group]) for one in large.values()) for group in (1, 2)]
    kept_rank, rank = (one if one <= 2 else MOST_STRIDES for one in ranks)

    teams = plan.shapes["x"][0] * shares.pieces * shares.abreast
    fields: dict[str, Any] = dict.fromkeys(_ARRAYS[:-1])
    for name, (_, kept, reduced) in split.items():
        layout = {"kept": _padded(kept, kept_rank), "reduced": _padded(reduced, rank)}
        fields[name] = layout if name in large else axes(kept)
    steps = {name: split[name][0][0][1] if name in split else 0 for name in ("states", "sums")}
    fields |= {"state_step": steps["states"], "sum_step": steps["sums"], "options": plan.options}
    fields |= {"teams": teams, "slices": shares.slices, "items": shares.items, "rounds": shares.rounds}
    fields |= {"table_half": given[-1].size // 2, "abreast": shares.abreast, "pieces": shares.pieces}

    held = shares.turns * shares.lanes
    shared_sums = held if shares.summing == "BY_ITEM" and held <= 8 else 0
    macros: dict[str, Any] = {
        "FORMULA": plan.formula,
        "IS_GRADIENT": plan.formula.endswith("Grad"),
        "PHASE": plan.phase,
    }
    macros |= {"TEAM": shares.team, "TURNS": shares.turns, "LANES": shares.lanes, "SUMMING": shares.summing}
    macros |= {"ACROSS": plan.slices == Slices.COLUMNS, "KEPT_RANK": kept_rank, "RANK": rank}
    macros |= {"WORK": ELEMENT_TYPES[plan.work], "RESULT": ELEMENT_TYPES[plan.rounding], "SHARED_SUMS": shared_sums}
    macros |= {name.upper(): ELEMENT_TYPES[operands.get(name, given[0]).type] for name in ("other", "scale", "bias")}
    for name in "x", "other", "scale", "bias", "out":
        access = _access(operands[name], *split[name][1:], shares.lanes) if name in split else "ABSENT"
        macros[f"{name.upper()}_ACCESS"] = access
    build = variant("normalise.cu", Storage(plan.types[0], is_narrow=all(one.is_narrow for one in given)), **macros)
    blocks, shared_bytes = ceil_div(teams, THREADS // shares.team), THREADS * (_STATE_BYTES + 16 * shared_sums)
    takes = [names.index(name) if name in operands else -1 if name in ("out", "table") else 0 for name in _ARRAYS]
    return driver.bind(build, "normalise", blocks, fields, shared_bytes, takes)


def _split(plan: NormalisePlan, name: str, array: Operand) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """Its axes of words, of slices and of items. It has a stride of 0 where it is constant."""
    lengths, remaining = plan.shapes[name], iter(array.axes)
    groups: list[list[Axis]] = []
    for size in array.size // math.prod(lengths), *lengths:
        groups.append([])
        while math.prod(own for own, _ in groups[-1]) < size:
            groups[-1].append(next(remaining))
    slabs, lines, length = (own or [(n, 0)] for own, n in zip(groups[1:], plan.shapes["x"], strict=True))
    kept, reduced = (length, lines) if plan.slices == Slices.COLUMNS else (lines, length)
    return merged(groups[0]), merged(slabs + kept), merged(reduced)


def _padded(own: list[Axis], rank: int) -> Any:
    return axes(own + [(1, 0)] * (rank == 2 and len(own) == 1))


def _access(array: Operand, kept: list[Axis], reduced: list[Axis], lanes: int) -> str:
    (length, stride), *outer = reduced
    if length % lanes or stride not in (0, 1):
        return "APART"
    steps = [array.misalignment // array.type.size, *(step for n, step in kept + outer if n > 1)]
    is_aligned = math.gcd(lanes, *steps) == lanes
    return "SAME" if stride == 0 else "ADJACENT" if is_aligned else "APART"
