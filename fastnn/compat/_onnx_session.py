"""An ONNX Runtime session whose LRN nodes run on fastnn."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

import fastnn
from fastnn._arguments import integer, shown
from fastnn._backend import Array
from fastnn._dispatch import adopt
from fastnn._dtypes import REALS_AND_BOOL, element_of, native
from fastnn.compat import _onnx_stages
from fastnn.compat._extras import needing_extra


def lrn(x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    return fastnn.lrn(x, size, axis=1, alpha=alpha, beta=beta, bias=bias, origin=integer("size", size) % 2 - 1)


class InferenceSession:
    """As ONNX Runtime's, on the CPU. It runs the model between the LRN nodes of the main graph, and fastnn runs those.

    `model` is a path, the bytes of a model or a `ModelProto`.
    """

    def __init__(self, model: Any, sess_options: Any = None) -> None:
        with needing_extra("onnx"):
            import onnxruntime

        def session(source: Any, options: Any) -> Any:
            source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
            return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

        if not isinstance(sess_options, onnxruntime.SessionOptions | None):
            raise TypeError(f"sess_options is a {type(sess_options).__name__}, but must be SessionOptions or None")
        whole = _load(model)
        self._stages: list[tuple[_onnx_stages.Stage, Any]] = []
        if not any(map(_onnx_stages.is_lrn, whole.graph.node)):
            self._outer = session(model, sess_options)
            return
        if sess_options is None:
            sess_options = onnxruntime.SessionOptions()
            # Each stage has its own threads, which would go on spinning through the next.
            sess_options.add_session_config_entry("session.force_spinning_stop", "1")
        elif sess_options.optimized_model_filepath:
            raise ValueError(
                "sess_options.optimized_model_filepath must be empty, since the model runs in several parts"
            )
        if isinstance(model, str | os.PathLike):
            onnx.load_external_data_for_model(whole, os.path.dirname(os.fspath(model)))

        graph = whole.graph
        weights = {tensor.name for tensor in graph.initializer}
        self._types = {value.name: value.type for value in graph.input}
        self._required = set(self._types) - weights
        self._fed = self._required if whole.ir_version < 4 else set(self._types)  # later, a feed may override a weight
        self._outputs = [value.name for value in graph.output]
        self._defaults = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer if t.name in self._fed}
        for stage in _onnx_stages.cut(graph, self._fed):
            part = session(_onnx_stages.model_of(stage, whole, self._types), sess_options) if stage.outputs else None
            for value in part.get_outputs() if part else ():
                if value.name not in weights:
                    self._types[value.name] = _onnx_stages.parse_type(value.type, value.shape)
            for node in stage.lrns:
                lrn(np.empty((0, 0)), **_attributes(node))  # reports a bad attribute now
                self._types[node.output[0]] = self._type_of(node.input[0], graph)
            self._stages.append((stage, part))
        self._outer = session(self._signature(whole), None)

    def get_inputs(self) -> list[Any]:
        return [value for value in self._outer.get_inputs() if not self._stages or value.name in self._required]

    def get_outputs(self) -> list[Any]:
        if not self._stages:
            return list(self._outer.get_outputs())
        described = {value.name: value for value in self._outer.get_outputs()}
        return [described[name] for name in self._outputs]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if not self._stages:
            return list(self._outer.run(output_names, input_feed, run_options))
        if not hasattr(input_feed, "keys"):
            raise TypeError(f"input_feed is a {type(input_feed).__name__}, but must map names to arrays")
        if not isinstance(output_names, Iterable | None):
            raise TypeError(f"output_names is a {type(output_names).__name__}, but must be a list or None")
        names = list(output_names or self._outputs)
        if not self._required <= set(input_feed) <= self._fed:
            raise ValueError(
                f"input_feed has {sorted(input_feed)}, but the model's inputs are {sorted(self._required)}"
            )
        if not set(names) <= set(self._outputs):
            raise ValueError(f"output_names has {shown(names)}, but the model's outputs are {self._outputs}")
        values = self._defaults | dict(input_feed)
        for stage, part in self._stages:
            if part is not None:
                feed = {
                    name: values[name] for name in stage.inputs if name in values and self._is_fed(name, input_feed)
                }
                values |= zip(stage.outputs, part.run(stage.outputs, feed, run_options), strict=True)
            for node in stage.lrns:
                values[node.output[0]] = lrn(self._checked(node.input[0], values), **_attributes(node))
        return [values[name] for name in names]

    def _is_fed(self, name: str, input_feed: Mapping[str, Any]) -> bool:
        return name in self._types and (name in input_feed or name not in self._defaults)

    def _type_of(self, name: str, graph: onnx.GraphProto) -> onnx.TypeProto:
        weight = next((tensor for tensor in graph.initializer if tensor.name == name), None)
        return (
            self._types[name] if weight is None else onnx.helper.make_tensor_type_proto(weight.data_type, weight.dims)
        )

    def _checked(self, name: str, values: dict[str, Any]) -> Array:
        """An input that goes straight to an LRN node never meets ONNX Runtime's checks."""
        if name not in self._fed:
            return values[name]
        declared, x = self._types[name].tensor_type, values[name]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        x = x if isinstance(x, np.ndarray) else _converted(name, x, dtype)
        if native(x.dtype) != dtype:
            raise TypeError(f"input {name!r} has dtype {x.dtype}, but the model takes {dtype}")
        lengths = [dim.dim_value or None for dim in declared.shape.dim]
        if lengths and (
            len(lengths) != x.ndim or any(n not in (None, m) for n, m in zip(lengths, x.shape, strict=True))
        ):
            raise ValueError(f"input {name!r} has shape {x.shape}, but the model takes {lengths}")
        return x

    def _signature(self, whole: onnx.ModelProto) -> onnx.ModelProto:
        """A model without nodes, from which ONNX Runtime describes the inputs and outputs in its own types."""
        graph, make = whole.graph, onnx.helper.make_value_info
        outputs = [
            value if value.type.tensor_type.HasField("shape") else make(value.name, self._type_of(value.name, graph))
            for value in graph.output
        ]
        inputs = {value.name: value for value in (*graph.input, *outputs)}
        empty = onnx.helper.make_graph([], graph.name, list(inputs.values()), outputs)
        return onnx.helper.make_model(empty, opset_imports=whole.opset_import, ir_version=whole.ir_version)


def _converted(name: str, values: Any, dtype: Any) -> Array:
    array = adopt(f"input {name!r}", values)[1]
    if array.dtype.kind not in "OSU":  # these may yet be numbers, such as fractions
        element_of(f"input {name!r}", array.dtype, REALS_AND_BOOL)
    try:
        return array.astype(dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"input {name!r} is {shown(values)}, but must hold numbers that fit {dtype}") from error


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _load(model: Any) -> onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        return model
    if isinstance(model, bytes):
        return onnx.load_model_from_string(model)
    if isinstance(model, str | os.PathLike):
        return onnx.load(model, load_external_data=False)
    raise TypeError(f"model is a {type(model).__name__}, but must be a path, bytes or a ModelProto")
