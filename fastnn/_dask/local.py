"""The operations whose results depend on nearby inputs only: LRN, bias and pooling."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np

import fastnn
from fastnn._backend import Array
from fastnn._bias import BiasCall
from fastnn._dask.graph import Step, by_boxes, spans
from fastnn._lrn import LrnCall
from fastnn._pool import PoolCall
from fastnn._regions import Boundaries


def _call(name: str, options: dict[str, Any], _: Any, *boxes: Array) -> Array:
    """A gradient's boxes come as (x, grad), and its function takes (grad, x)."""
    return getattr(fastnn, name)(*(boxes[::-1] if name.endswith("_grad") else boxes), **options)


def _with_halo(chunks: tuple[int, ...], before: int, after: int, inputs: int) -> list[Step]:
    steps, length = [], sum(chunks)
    for span in filter(None, spans(chunks)):
        read = range(max(span.start - before, 0), min(span.stop + after, length))
        steps.append(Step((read,) * inputs, range(span.start - read.start, span.stop - read.start)))
    return steps


def lrn(call: LrnCall, arrays: list[Array], meta: Array) -> Array:
    is_gradient = len(arrays) == 2  # which reaches through two windows
    steps = [
        _with_halo(chunks, before + after * is_gradient, after + before * is_gradient, len(arrays))
        for chunks, (before, after) in zip(arrays[0].chunks, call.reach, strict=True)
    ]
    options = {
        "size": tuple(before + after + 1 for before, after in call.reach),
        "origin": tuple(before - (before + after + 1) // 2 for before, after in call.reach),
        "axis": tuple(range(len(call.reach))),
        "alpha": call.scale if call.scale or call.bias else math.ulp(0),
        "norm_by_size": False,
        "beta": call.beta,
        "bias": call.bias,
        "dtype": call.dtype,
    }
    name = "lrn_grad" if is_gradient else "lrn"
    return by_boxes(name, partial(_call, name, options), arrays, steps, meta)


def bias_add(call: BiasCall, arrays: list[Array], meta: Array) -> Array:
    steps = [
        [Step((span, span if axis == call.axis else None), range(len(span))) for span in spans(chunks) if span]
        for axis, chunks in enumerate(arrays[0].chunks)
    ]
    return by_boxes(
        "bias_add", partial(_call, "bias_add", {"axis": call.axis, "dtype": call.dtype}), arrays, steps, meta
    )


def pool(call: PoolCall, arrays: list[Array], meta: Array) -> Array:
    steps = [
        _by_cells(call, call.boundaries[axis], chunks)
        if axis in call.boundaries
        else _with_halo(chunks, 0, 0, len(arrays))
        for axis, chunks in enumerate(arrays[0].chunks)
    ]
    options = {"dtype": call.dtype} if call.kernel == "avg_pool" else {}
    name = f"fractional_{call.kernel}"
    return by_boxes(name, partial(_pool_boxes, name, call.overlapping, options), arrays, steps, meta)


def _by_cells(call: PoolCall, boundaries: Boundaries, chunks: tuple[int, ...]) -> list[Step]:
    """Each chunk takes the cells that start in it. The detail is the boundaries within what it reads."""
    edges, is_gradient, steps = np.cumsum([0, *chunks]), call.kernel.endswith("_grad"), []
    cuts = edges if call.kernel == "avg_pool_grad" else np.searchsorted(boundaries[:-1], edges)
    for first, end in itertools.pairwise(np.unique(cuts).tolist()):
        # With overlap, the cell before adds to this chunk's gradient, and the one after lends its first position.
        low = max(first - (call.overlapping and is_gradient), 0)
        own = boundaries[low : end + 1].tolist()
        own += [own[-1] + 1] * (call.overlapping and end < len(boundaries) - 1)
        positions, cells = range(own[0], own[-1]), range(low, low + len(own) - 1)
        reads = {"max_pool_grad": (positions, cells), "avg_pool_grad": (cells,)}.get(call.kernel, (positions,))
        kept = (
            range(int(boundaries[first]) - own[0], int(boundaries[end]) - own[0]) if is_gradient else range(end - first)
        )
        steps.append(Step(reads, kept, np.subtract(own, own[0])))
    return steps


def _pool_boxes(name: str, overlapping: bool, options: dict[str, Any], details: list[Any], *boxes: Array) -> Array:
    axes = [axis for axis, detail in enumerate(details) if detail is not None]
    regions = fastnn.Regions([details[axis] for axis in axes], axis=axes, overlapping=overlapping)
    return _call(name, options | {"regions": regions}, None, *boxes)
