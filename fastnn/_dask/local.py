"""The operations whose results depend on nearby inputs only: LRN, bias, pooling and the epilogue."""

import math
from functools import partial
from typing import Any

from fastnn._core.backend import Array
from fastnn._dask import reductions
from fastnn._dask.graph import Step, by_boxes, run
from fastnn._ops.bias import BiasAdd, BiasAddGrad
from fastnn._ops.call import Call, Operation, Options
from fastnn._ops.cuts import Cut, by_cells, cells_within, with_halo
from fastnn._ops.epilogue import Epilogue
from fastnn._ops.execution import CACHE, Cache
from fastnn._ops.lrn import Lrn
from fastnn._ops.pool import Pool


def _run_boxes(operation: Operation, options: Options, _: Any, *boxes: Array) -> Array:
    return run(operation, options, *boxes)


def _steps(call: Call, cuts: list[Cut], is_channel: bool = False) -> list[Step]:
    """The detail is the boundaries within what a chunk reads."""

    def read(name: str, cut: Cut) -> range | None:
        return cut.cells if name == "grad" else cut.positions if name == "x" or is_channel else None

    return [Step(tuple(read(name, cut) for name in call.names), cut.kept, cut.boundaries) for cut in cuts]


def lrn(call: Lrn, arrays: list[Array], meta: Array) -> Array:
    is_gradient = len(arrays) == 2  # which reaches through two windows
    steps = [
        _steps(call, with_halo(chunks, before + after * is_gradient, after + before * is_gradient))
        for chunks, (before, after) in zip(arrays[0].chunks, call.reach, strict=True)
    ]
    sizes = tuple(before + after + 1 for before, after in call.reach)
    origins = tuple(before - size // 2 for (before, _), size in zip(call.reach, sizes, strict=True))
    norm = (call.scale if call.scale or call.bias else math.ulp(0), call.beta, call.bias, False)
    options = ((sizes, tuple(range(len(sizes))), origins), norm, call.dtype)
    function = partial(_run_boxes, type(call), options)
    return by_boxes("lrn_grad" if is_gradient else "lrn", function, call.names, arrays, steps, meta)


def bias_add(call: BiasAdd, arrays: list[Array], meta: Array) -> Array:
    steps = [_steps(call, with_halo(chunks), axis == call.axis) for axis, chunks in enumerate(arrays[0].chunks)]
    function = partial(_run_boxes, type(call), (call.axis, call.dtype))
    return by_boxes("bias_add", function, call.names, arrays, steps, meta)


def pool(call: Pool, arrays: list[Array], meta: Array) -> Array:
    def cut(axis: int, chunks: tuple[int, ...]) -> list[Cut]:
        if axis not in call.boundaries:
            return with_halo(chunks)
        return by_cells(chunks, call.boundaries[axis], call.overlapping, "grad" in call.names, "x" not in call.names)

    steps = [_steps(call, cut(*numbered)) for numbered in enumerate(arrays[0].chunks)]
    function = partial(_pool_boxes, type(call), call.overlapping, call.dtype)
    return by_boxes(f"fractional_{call.name}", function, call.names, arrays, steps, meta)


def _pool_boxes(operation: Operation, overlapping: bool, dtype: Any, details: list[Any], *boxes: Array) -> Array:
    return run(operation, (cells_within(details, overlapping), dtype), *boxes, cache=Cache(0))


def epilogue(call: Epilogue, arrays: list[Array], meta: Array, *bias_meta: Array) -> Any:
    steps = [_steps(call, call.cut(axis, chunks), axis == call.axis) for axis, chunks in enumerate(arrays[0].chunks)]
    options = (call.axis, call.slope, call.lrn_options, call.overlapping)
    function = partial(_epilogue_boxes, type(call), options)
    result = by_boxes("epilogue" + "_grad" * call.is_gradient, function, call.names, arrays, steps, meta)
    if not call.is_gradient:
        return result
    return result, reductions.reduce(BiasAddGrad(result, call.axis, None), [result], *bias_meta)


def _epilogue_boxes(operation: Operation, options: Options, details: list[Any], *boxes: Array) -> Array:
    cells = cells_within(details, options[-1])
    result = run(operation, (*options[:-1], cells), *boxes, cache=Cache(0) if cells else CACHE)
    return result[0] if isinstance(result, tuple) else result  # a chunk's own dbias would count its halo
