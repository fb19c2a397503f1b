"""Loads a model with our LRN operator, and keeps that out of the caller's options.

Options keep an operator for good. Under them, ONNX Runtime gives opset 1000 to a model that does not import the default
domain, and cannot load what it then saves.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from fastnn.compat._errors import also
from fastnn.compat.onnx import _operator
from fastnn.compat.onnx._models import may_use_our_lrn

_NO_NODES = b"\x08\x08\x3a\x03\x12\x01g\x42\x02\x10\x0d"  # ir_version: 8, graph {name: "g"}, opset_import {version: 13}
_REGISTERED: weakref.WeakSet[Any] = weakref.WeakSet()  # options refuse the same operator twice
_COPYING = threading.Lock()


def load_model(load: Callable[[Any], None], source: Any, options: Any) -> None:
    """Calls `load` with these options or their like."""
    if not may_use_our_lrn(source):
        return load(options)
    if (copy := _copy_of(options)) is not None:
        try:
            return with_our_lrn(lambda: load(_with_operator(copy)))
        except Exception as error:
            if "not a registered" not in str(error):  # else it needs custom operators, which a copy lacks
                raise
    with_our_lrn(lambda: load(_with_operator(options)))


def with_our_lrn(load: Callable[[], None]) -> None:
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


def _copy_of(options: Any) -> Any:
    """Or None. Only a session can make one, and this one is never started, so it saves nothing."""
    if options is None:
        return onnxruntime.SessionOptions()
    if hasattr(options, "has_providers") and options.has_providers():  # which a copy lacks
        return None
    with _COPYING:
        is_profiling, options.enable_profiling = options.enable_profiling, False  # or it would leave a file
        try:
            copy = native.InferenceSession(options, _NO_NODES, False, False).session_options
        except (native.Fail, native.InvalidArgument):  # they insist on ORT's format
            return None
        finally:
            options.enable_profiling = is_profiling
    copy.enable_profiling = is_profiling
    return copy


def _with_operator(options: Any) -> Any:
    if options not in _REGISTERED:
        options.register_custom_ops_library(_operator.__file__)
        _REGISTERED.add(options)
    return options
