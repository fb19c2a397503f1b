"""Imports only go down, and whatever is missing from a table fails loudly."""

import ast
import dataclasses
import os
import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from arrays import random

import fastnn
from fastnn._core.dtypes import Element
from fastnn._core.plans import Operator
from fastnn._cpu.runtime import threads
from fastnn._cpu.runtime.instruction_sets import INSTRUCTION_SETS
from fastnn._devices import adopt
from fastnn._ops.execution import Cache
from fastnn._ops.reduce import RULES, Reduce

PACKAGE = Path(fastnn.__file__).parent
needs_sources = pytest.mark.skipif(not (PACKAGE / "_cpu/simd").exists(), reason="a built package has no headers")

# From the top. "" is the package itself.
LAYERS = [
    ["compat", "__main__"],
    [""],
    ["_epilogue"],
    ["_lrn", "_bias", "_pool", "_reduce", "_runtime"],
    ["_dispatch"],
    ["_dask", "_masked"],
    ["_devices"],
    ["_cpu", "_gpu"],
    ["_ops"],
    ["_math", "_reference"],
    ["_regions"],
    ["_core", "_system", "_version"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imported_by(path):
    """Anywhere in the file, also inside functions."""
    if path.suffix != ".py":
        yield from re.findall(r"(?m)^\s*(?:from|c?import) (fastnn[\w.]*)", path.read_text("utf-8"))
        return
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(name):
    part = [*name.split("."), ""][1]
    return "" if part in fastnn.__all__ or part == "__init__" else part


def test_imports_only_go_down():
    upwards = []
    for path in (path for pattern in ("*.py", "*.pyx", "*.px[di]") for path in PACKAGE.rglob(pattern)):
        own = part_of(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        others = {part_of(name) for name in imported_by(path) if name.partition(".")[0] == "fastnn"} - {own}
        upwards += [(path.name, other) for other in others if DEPTH[other] <= DEPTH[own]]
    assert upwards == []


def test_every_operator_has_a_rule():
    assert RULES.keys() == set(Operator)


@pytest.mark.parametrize("dtype", ["f4", "i4", "c8"])
def test_a_back_end_refuses_an_operator_that_it_does_not_know(device, dtype):
    x, out = device.put(np.ones((3, 4), dtype)), device.put(np.zeros(4, dtype))
    plan = Reduce(x, Operator.PROD, 0, False, x.dtype).plan((0, 1))
    with pytest.raises(KeyError, match="median"):
        adopt("x", x)[0].prepare(dataclasses.replace(plan, operator="median"))(x, out)


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_dask_refuses_an_operator_that_it_does_not_know(monkeypatch, dtype):
    x = pytest.importorskip("dask.array").ones(4, dtype=dtype)
    monkeypatch.setitem(RULES, "median", RULES[Operator.SUM])
    with pytest.raises(KeyError, match="median"):
        fastnn._dispatch.dispatch(Reduce, (x,), ("median", None, False, None), None)


def test_an_instruction_set_has_its_own_vectors(cpu):
    assert cpu.modules["convert"].vector_bytes == INSTRUCTION_SETS[cpu.instruction_set].vector_bytes


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86-64 has several instruction sets")
def test_the_cpu_is_asked_for_every_feature():
    assert {threads.cpu_has(name) for one in INSTRUCTION_SETS.values() for name in one.features} <= {True, False}
    with pytest.raises(KeyError, match="amx"):
        threads.cpu_has("amx")


@needs_sources
@pytest.mark.parametrize("vector_bytes", [32, 128])
def test_a_vector_width_without_its_instructions_does_not_compile(vector_bytes):
    command = [os.environ.get("CXX", "c++"), "-E", f"-DFASTNN_VECTOR_BYTES={vector_bytes}", "-xc++", "simd.hpp"]
    done = subprocess.run(command, cwd=PACKAGE / "_cpu/simd", capture_output=True, text=True)
    assert done.returncode != 0
    assert "no code for this vector width" in done.stderr


@pytest.mark.parametrize("element", [one for one in Element if one != Element.EXTENDED], ids=lambda one: one.name)
def test_the_kernels_number_the_elements_alike(nn, element):
    x = random(99, element.name.lower())
    assert x.itemsize == element.size
    np.testing.assert_array_equal(nn.reduce_sum(x, (), dtype="c16"), x.astype("c16"))


@pytest.mark.parametrize(
    ("capacity", "expected"), [(0, [1, 2, 1, 3, 2, 1, 3, 2]), (2, [1, 2, 3, 1, 2]), (3, [1, 2, 3])]
)
def test_a_call_is_prepared_again_once_newer_ones_have_filled_the_cache(capacity, expected):
    class Noted(Reduce):
        def prepare(self, backend, order):
            prepared.append(length)
            return super().prepare(backend, order)

    cache, prepared = Cache(capacity), []
    for length in (1, 2, 1, 3, 2, 1, 3, 2):
        options = (Operator.SUM, None, False, None)
        assert fastnn._dispatch.dispatch(Noted, (np.ones(length),), options, None, cache) == length
    assert prepared == expected
