"""An ONNX Runtime session whose LRN nodes run on fastnn."""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fastnn._core.arguments import shown
from fastnn._core.dtypes import REALS_AND_BOOL, element_of, native
from fastnn._dispatch import as_array
from fastnn.compat._errors import also
from fastnn.compat._extras import needing_extra
from fastnn.compat.onnx import _operator

with needing_extra("onnx"):
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

_OLDEST_RUNTIME = (1, 17)
_FLOATS = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_TEXT_FORMATS = (".json", ".onnxjson", ".txtpb", ".textproto", ".prototxt", ".pbtxt", ".onnxtxt", ".onnxtext")
_REGISTERED: weakref.WeakSet[Any] = weakref.WeakSet()  # options refuse the same operator twice

if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _OLDEST_RUNTIME:
    raise ImportError(f"this needs onnxruntime 1.17 or later, but {onnxruntime.__version__} is installed")


def _taking_peers_keyword(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def renaming(*arguments: Any, **keywords: Any) -> None:
        init(*arguments, **{"model" if name == "path_or_bytes" else name: value for name, value in keywords.items()})

    return renaming


class InferenceSession(onnxruntime.InferenceSession):
    """As ONNX Runtime's, with fastnn's kernels for the LRN nodes that run on the CPU. `model` may be a `ModelProto`.

    Examples
    --------
    >>> import onnx.parser
    >>> import onnxruntime
    >>> from fastnn.compat.onnx import InferenceSession
    >>> model = onnx.parser.parse_model(
    ...     '<ir_version: 8, opset_import: ["" : 13]> norm (float[1, 2] x) => (float[1, 2] y)'
    ...     "{ y = LRN <size = 3, alpha = 3.0, beta = 0.5, bias = 0.0> (x) }"
    ... )
    >>> session = InferenceSession(model, providers=["CPUExecutionProvider"])
    >>> isinstance(session, onnxruntime.InferenceSession)
    True
    >>> session.run(None, {"x": np.float32([[3, 4]])})[0].round(3)
    array([[0.6, 0.8]], dtype=float32)
    """

    __module__ = "fastnn.compat.onnx"

    @_taking_peers_keyword
    def __init__(
        self, model: Any, sess_options: Any = None, providers: Any = None, provider_options: Any = None, **kwargs: Any
    ) -> None:
        if not isinstance(sess_options, onnxruntime.SessionOptions | None):
            raise TypeError(f"sess_options is a {type(sess_options).__name__}, but must be SessionOptions or None")
        source, options = _source(model), onnxruntime.SessionOptions() if sess_options is None else sess_options
        if options not in _REGISTERED:
            options.register_custom_ops_library(_operator.__file__)
            _REGISTERED.add(options)
        _with_our_lrn(functools.partial(super().__init__, source, options, providers, provider_options, **kwargs))
        self._float_inputs = {one.name: _FLOATS[one.type] for one in self.get_inputs() if one.type in _FLOATS}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Loads the model again for these providers. LRN on the CPU stays with fastnn."""
        _with_our_lrn(functools.partial(super().set_providers, providers, provider_options))

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        """The named outputs, or all of them for None. A floating input may be any array on the host."""
        if not hasattr(input_feed, "keys"):
            raise TypeError(f"input_feed is a {type(input_feed).__name__}, but must map names to arrays")
        if not isinstance(output_names, Iterable | None) or getattr(output_names, "ndim", 1) == 0:
            raise TypeError(f"output_names is a {type(output_names).__name__}, but must be a list or None")
        feed = dict(input_feed)
        for name, value in feed.items():
            if name in self._float_inputs and not (type(value) is np.ndarray and value.dtype.isnative):
                feed[name] = _converted(name, value, self._float_inputs[name])
        try:
            return super().run(None if output_names is None else list(output_names), feed, run_options)
        except InvalidArgument as error:
            raise also(error, TypeError if "data type" in str(error) else ValueError) from None
        except RuntimeError as error:  # a value that it cannot convert
            raise also(error, TypeError) from None


def _with_our_lrn(load: Callable[[], None]) -> None:
    """Or with ONNX Runtime's own, if a node has attributes that only that may take."""
    _operator.set_wanted(True)
    try:
        return load()
    except Exception:
        if not _operator.set_wanted(False):
            raise
    finally:
        _operator.set_wanted(False)
    try:
        load()
    except Exception as error:
        raise also(error, ValueError) from None


def _source(model: Any) -> Any:
    """What ONNX Runtime can load."""
    if isinstance(model, str | os.PathLike) and os.fspath(model).endswith(_TEXT_FORMATS):
        import onnx

        model = onnx.load(model)
    if "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
        return model.SerializeToString()
    if not isinstance(model, bytes | str | os.PathLike):
        raise TypeError(f"model is a {type(model).__name__}, but must be a path, bytes or a ModelProto")
    return model


def _converted(name: str, values: Any, dtype: Any) -> Any:
    """ONNX Runtime takes only its own values, lists, and NumPy arrays, whose byte order it ignores."""
    if values is None or type(values).__module__.startswith("onnxruntime"):
        return values
    array = as_array(f"input {name!r}", values)
    if isinstance(values, np.ndarray):
        return array.astype(native(array.dtype), copy=False)
    if array.dtype.kind not in "OSU":  # these may yet be numbers, such as fractions
        element_of(f"input {name!r}", array.dtype, REALS_AND_BOOL)
    try:
        return array.astype(dtype, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"input {name!r} is {shown(values)}, but must hold numbers that fit {dtype.__name__}"
        ) from error
