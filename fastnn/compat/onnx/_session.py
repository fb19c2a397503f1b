"""An ONNX Runtime session whose LRN nodes run on fastnn."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fastnn.compat._errors import also, needing_extra
from fastnn.compat.onnx._feeds import Feeds

with needing_extra("onnx"):
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    from fastnn.compat.onnx._loading import load_model, with_our_lrn

_OLDEST_RUNTIME = (1, 17)
_TEXT_FORMATS = (".json", ".onnxjson", ".txtpb", ".textproto", ".prototxt", ".pbtxt", ".onnxtxt", ".onnxtext")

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
        source, init = _source(model), super().__init__
        load_model(lambda options: init(source, options, providers, provider_options, **kwargs), source, sess_options)
        self._given_options = sess_options  # a copy points to what they keep alive
        self._feeds = Feeds(self.get_inputs())

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Loads the model again for these providers. LRN on the CPU stays with fastnn."""
        with_our_lrn(functools.partial(super().set_providers, providers, provider_options))

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        """The named outputs, or all of them for None. A floating input may be any array on the host."""
        if not isinstance(output_names, Iterable | None) or getattr(output_names, "ndim", 1) == 0:
            raise TypeError(f"output_names is a {type(output_names).__name__}, but must be a list or None")
        feed = self._feeds.converted(input_feed)
        try:
            return super().run(None if output_names is None else list(output_names), feed, run_options)
        except InvalidArgument as error:
            raise also(error, TypeError if "data type" in str(error) else ValueError) from None
        except RuntimeError as error:  # a value that it cannot convert
            raise also(error, TypeError) from None

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[..., Any],
        user_data: Any,
        run_options: Any = None,
    ) -> Any:
        """As `run`, on the session's threads, which then call `callback(outputs, user_data, error)`."""
        feed = self._feeds.converted(input_feed)

        def finish(*results: Any, _kept: Any = feed) -> None:  # ONNX Runtime reads the arrays without holding them
            callback(*results)

        return super().run_async(output_names, feed, finish, user_data, run_options)

    def io_binding(self) -> Any:
        """An `IOBinding`, whose `bind_cpu_input` takes the arrays that `run` takes."""
        return _Binding(self)


class _Binding(onnxruntime.IOBinding):
    def __init__(self, session: InferenceSession) -> None:
        super().__init__(session)
        self._feeds = session._feeds

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        super().bind_cpu_input(name, self._feeds.value(name, arr_on_cpu))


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
