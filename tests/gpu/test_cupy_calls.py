"""Holds the one file that touches CuPy to the installed CuPy's signatures. This needs no GPU."""

import ast
import inspect
import re
import sys
import types

import numpy as np
import pytest

import fastnn
from fastnn import _gpu
from fastnn._gpu import variants

cupy = pytest.importorskip("cupy")
from fastnn._gpu import cupy_driver  # noqa: E402

TREE = ast.parse(inspect.getsource(cupy_driver))

# What the file calls on objects that it got from CuPy, by the method's name.
METHODS = {
    "get_function": cupy.RawModule.get_function,
    "record": cupy.cuda.Stream.record,
    "wait_event": cupy.cuda.Stream.wait_event,
    "is_capturing": cupy.cuda.Stream.is_capturing,
    "synchronize": cupy.cuda.Event.synchronize,
    "copy": cupy.ndarray.copy,
}


def signature(function):
    """Cython leaves it in the docstring's first line, with C types."""
    try:
        return inspect.signature(function)
    except ValueError:
        declared = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1]
        parameters = [re.sub(r"^\w+ (?=\w)", "", part.strip()) for part in re.sub(r"=[^,]*", "=0", declared).split(",")]
        return inspect.signature(eval(f"lambda {', '.join(parameters)}: 0"))


def calls():
    for node in ast.walk(TREE):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            name, counts = ast.unparse(node.func), (len(node.args), [keyword.arg for keyword in node.keywords])
            if re.fullmatch(r"(cupy|nvrtc)(\.\w+)+", name):
                yield pytest.param(eval(name, vars(cupy_driver)), *counts, id=name)
            elif node.func.attr in METHODS:
                yield pytest.param(METHODS[node.func.attr], counts[0] + 1, counts[1], id=name)


@pytest.mark.parametrize(("function", "positional", "keywords"), list(calls()))
def test_each_call_fits_cupys_signature(function, positional, keywords):
    assert signature(function).bind(*range(positional), **dict.fromkeys(keywords)) is not None


def test_each_attribute_exists():
    used = {node.attr for node in ast.walk(TREE) if isinstance(node, ast.Attribute)}
    owners = [
        cupy.ndarray,
        cupy.cuda.Device,
        cupy.cuda.Event,
        cupy.cuda.MemoryPointer,
        *map(vars(cupy_driver).get, ["variants", "CupyDriver"]),
    ]
    owners += [
        cupy,
        cupy.cuda,
        cupy.cuda.runtime,
        cupy_driver.nvrtc,
        cupy.cuda.Stream,
        cupy.RawModule,
        cupy_driver.warnings,
        str,
        bytes,
        list,
    ]
    assert {name for name in used if not any(hasattr(owner, name) for owner in owners)} == set()
    assert "shared_mem" in cupy.RawKernel.__call__.__doc__


def test_a_launch_loads_the_compiled_file(tmp_path, monkeypatch):
    seen = {}

    def module(path):
        seen["start"] = np.fromfile(path, "S4", 1)[0]
        return types.SimpleNamespace(
            get_function=lambda name: lambda *given, **more: seen.update({name: (*given, more)})
        )

    monkeypatch.setenv("FASTNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cupy, "RawModule", module)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 99)
    monkeypatch.setattr(cupy.cuda, "Device", lambda _: types.SimpleNamespace(compute_capability="80"))
    cupy_driver.CupyDriver().launch(variants.variant("bias.cu", None, WORK="float"), "bias_add", 5, 64, (), 16)
    assert seen == {"start": b"\x7fELF", "bias_add": ((5,), (64,), (), {"shared_mem": 16})}


def test_the_configuration_says_what_is_missing(monkeypatch, capsys):
    def no_driver(device):
        raise RuntimeError("cudaErrorNoDevice")

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", no_driver)
    fastnn.show_config()
    assert "lacks a CUDA driver or device: cudaErrorNoDevice" in capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, cupy_driver.__name__)
    monkeypatch.delattr(_gpu, "cupy_driver")
    assert "CuPy is not installed" in _gpu.describe()
