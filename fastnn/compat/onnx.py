"""ONNX operators for the reference evaluator, and an ONNX Runtime session whose LRN nodes run on fastnn."""

from typing import Any

import numpy as np

from fastnn._backend import Array
from fastnn.compat import _same_dtype
from fastnn.compat._extras import needing_extra

with needing_extra("onnx"):
    from onnx.reference.op_run import OpRun

from fastnn.compat._onnx_session import InferenceSession, lrn

__all__ = ["OPS", "InferenceSession"]


def _run_lrn(self: OpRun, x: Array, **attributes: Any) -> tuple[Array]:
    return (lrn(x, **attributes),)


def _reduction(name: str) -> Any:
    # `axes` is an attribute in the older opsets, and an input in the newer.
    def run(
        self: OpRun, data: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> tuple[Array]:
        axes = () if axes is None else tuple(np.ravel(axes).tolist())
        return (_same_dtype.reduce(name, data, axes if axes or noop_with_empty_axes else None, bool(keepdims)),)

    return run


_RUNS = {f"Reduce{name.title()}": _reduction(name) for name in ("sum", "mean", "prod", "min", "max")}
_RUNS |= {"ReduceL2": _reduction("euclidean_norm"), "LRN": _run_lrn}

#: For ``onnx.reference.ReferenceEvaluator(model, new_ops=OPS)``.
OPS: list[type[OpRun]] = [type(name, (OpRun,), {"op_domain": "", "_run": run}) for name, run in _RUNS.items()]
