"""An epilogue with pooling as one kernel of the pool engine. That serves the usual layouts, types and constants."""

import math
from dataclasses import replace

import numpy as np

from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import Element
from fastnn._core.layout import stand_in
from fastnn._core.plans import BlockPlan, PoolPlan
from fastnn._ops.bias import BiasAddGrad

_FEWEST_ADJACENT, _MOST_CHANNELS, _LARGEST_CELL = 16, 1 << 14, 1 << 15  # the last with the channels that a tile needs
_WIDEST_WINDOW, _LOWEST_BIAS = 16, 2**-40
_TERMS_PER_SUM = 256  # so that the rows of sums are a small part of the input


def prepare(backend: Backend, block: BlockPlan) -> Kernel | None:
    """Both directions take the gradient's constants."""
    if block.pool is None:
        return None
    steps = replace(block.steps, formula="BiasRelu", per_channel=1)
    lrn = block.lrn and replace(block.lrn, kernel="lrn_grad")
    if not _serves(plan := replace(block.pool, steps=steps, lrn=lrn)):
        return None
    types, no_bias = dict(zip(block.names, block.types, strict=False)), np.full(steps.channels, -0.0, block.dtype)
    return (_gradient if "grad" in types else _forward)(backend, plan, types, no_bias)


def _serves(plan: PoolPlan) -> bool:
    """With LRN, it is the same for the gradient, which must choose the same maxima."""
    assert plan.steps
    channels, inner, lrn, lengths = plan.steps.channels, plan.steps.inner, plan.lrn, [n for n, _ in plan.axes]
    if plan.steps.work != Element.FLOAT32 or channels > _MOST_CHANNELS:
        return False
    if lrn is None:
        return (channels if inner == 1 else inner) >= _FEWEST_ADJACENT
    is_planar = 0 not in plan.index_order and math.prod(lengths[1:]) == inner > 1
    is_last = inner == 1 and lengths[-1] == channels >= _FEWEST_ADJACENT
    cell = math.prod(int(np.diff(one).max()) + 1 for _, one in plan.axes if one is not None)
    fits = cell * (64 if is_planar else max(channels, 64)) <= _LARGEST_CELL and sum(lrn.axes[0][1:]) < _WIDEST_WINDOW
    is_usual = lrn.precisions[0] == Element.FLOAT32 and lrn.beta > 0 and lrn.bias >= _LOWEST_BIAS
    return (is_planar or is_last) and fits and is_usual


def _forward(backend: Backend, plan: PoolPlan, types: dict[str, Element], no_bias: Array) -> Kernel:
    """`types` has those of the call's arrays, by name."""
    if "bias" in types:
        return backend.prepare(replace(plan, types=tuple(types.values())))
    kernel = backend.prepare(replace(plan, types=(types["x"], *types.values())))
    return lambda x, *results: kernel(x, no_bias, *results)


def _gradient(backend: Backend, plan: PoolPlan, types: dict[str, Element], no_bias: Array) -> Kernel:
    names = ["winners" if "winners" in types else "x", "grad", "x", "bias"]
    plan = replace(plan, kernel="winners_grad" if "winners" in types else "max_pool_grad")
    if not (plan.lrn or "winners" in types):  # the search takes x through the map engine
        plan, names = replace(plan, activation=plan.steps), [*names, "bias"]
    names.append("result")
    kernel = backend.prepare(replace(plan, types=(*(types.get(name, types["x"]) for name in names), Element.FLOAT64)))
    rows = math.ceil(math.prod(length for length, _ in plan.axes) / max(len(no_bias), 64) / _TERMS_PER_SUM)
    table = stand_in((rows, len(no_bias)), np.dtype(np.float64))
    add_up = BiasAddGrad(table, 1, no_bias.dtype).prepare(backend, (0, 1))

    def compute(*arrays: Array) -> None:
        given, sums = dict(zip([*types, "dbias"], arrays, strict=False)), np.empty(table.shape)
        kernel(*[given.get(name, no_bias) for name in names], sums)
        if "dbias" in given:
            add_up(sums, given["dbias"])

    return compute
