"""Operators for ONNX's reference evaluator."""

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

import fastnn
from fastnn._core.arguments import as_tuple, integer, integers, truth
from fastnn._core.backend import Array
from fastnn._core.meaning import plain
from fastnn._dispatch import as_array
from fastnn.compat import _same_dtype


def _run_lrn(
    self: OpRun, x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> tuple[Array]:
    return (fastnn.lrn(x, size, axis=1, alpha=alpha, beta=beta, bias=bias, origin=integer("size", size) % 2 - 1),)


def _reduction(name: str) -> Any:
    # `axes` is an attribute in the older opsets, and an input in the newer.
    def run(
        self: OpRun, data: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> tuple[Array]:
        data, axes = as_array("data", data, may_be_masked=True), plain("axes", axes)
        axes = axes.ravel() if isinstance(axes, np.ndarray) else axes
        axes = () if axes is None else as_tuple(integers("axes", axes))
        named = axes or truth("noop_with_empty_axes", noop_with_empty_axes)
        return (_same_dtype.reduce(name, data, axes if named else None, truth("keepdims", keepdims)),)

    return run


_RUNS = {f"Reduce{name.title()}": _reduction(name) for name in ("sum", "mean", "prod", "min", "max")}
_RUNS |= {"ReduceL2": _reduction("euclidean_norm"), "LRN": _run_lrn}

#: For ``onnx.reference.ReferenceEvaluator(model, new_ops=OPS)``.
OPS: list[type[OpRun]] = [type(name, (OpRun,), {"op_domain": "", "_run": run}) for name, run in _RUNS.items()]
