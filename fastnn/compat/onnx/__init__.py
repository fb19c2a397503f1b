"""ONNX operators for the reference evaluator, and an ONNX Runtime session whose LRN nodes run on fastnn.

Attributes
----------
OPS : list of operator classes
    For ``onnx.reference.ReferenceEvaluator(model, new_ops=OPS)``: LRN, ReduceSum, ReduceMean, ReduceProd, ReduceMin,
    ReduceMax and ReduceL2.

Examples
--------
>>> import onnx.parser
>>> from onnx.reference import ReferenceEvaluator
>>> from fastnn.compat.onnx import OPS
>>> model = onnx.parser.parse_model(
...     '<ir_version: 8, opset_import: ["" : 13]> norm (float[2] x) => (float[1] y) { y = ReduceL2(x) }'
... )
>>> ReferenceEvaluator(model, new_ops=OPS).run(None, {"x": np.float32([3, 4])})
[array([5.], dtype=float32)]
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from fastnn.compat._errors import needing_extra

if TYPE_CHECKING:
    from fastnn.compat.onnx._reference_ops import OPS
    from fastnn.compat.onnx._session import InferenceSession

__all__ = ["OPS", "InferenceSession"]
_HOMES = {"OPS": "_reference_ops", "InferenceSession": "_session"}

with needing_extra("onnx"):
    if not find_spec("onnx"):
        raise ModuleNotFoundError(name="onnx")


def __getattr__(name: str) -> Any:
    """Each loads only its own library: a server has no use for the reference evaluator."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
