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
    lrn = block.lrn and replace(block.lrn, kernel="lrn_grad")
    if not _serves(plan := replace(block.pool, types=block.types, steps=block.steps, lrn=lrn)):
        return None
    return _gradient(backend, block, plan) if "grad" in block.names else backend.prepare(plan)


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


def _gradient(backend: Backend, block: BlockPlan, plan: PoolPlan) -> Kernel:
    first, kernel = ("winners", "winners_grad") if "winners" in block.names else ("x", "max_pool_grad")
    activation = block.steps if first == "x" and not plan.lrn else None  # the search takes x through the map engine
    biases = ["bias"] * block.steps.per_channel * (2 if activation else 1)
    numbers = [block.names.index(name) for name in (first, "grad", "x", *biases, "result")]
    types = (*(block.types[number] for number in numbers), Element.FLOAT64)
    route = backend.prepare(replace(plan, kernel=kernel, types=types, activation=activation))
    rows = math.ceil(math.prod(block.shape) / max(block.steps.channels, 64) / _TERMS_PER_SUM)
    table = stand_in((rows, block.steps.channels), np.dtype(np.float64))
    add_up = BiasAddGrad(table, 1, block.dtype).prepare(backend, (0, 1))

    def compute(*arrays: Array) -> None:
        route(*[arrays[number] for number in numbers], sums := np.empty(table.shape))
        if len(arrays) > len(block.names):
            add_up(sums, arrays[-1])

    return compute
