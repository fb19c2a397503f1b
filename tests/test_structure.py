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
from fastnn._cpu.runtime import threads
from fastnn._cpu.runtime.instruction_sets import INSTRUCTION_SETS
from fastnn._ops.execution import Cache
from fastnn._ops.reduce import Reduce

PACKAGE = Path(fastnn.__file__).parent
needs_sources = pytest.mark.skipif(not (PACKAGE / "_cpu/simd").exists(), reason="a built package has no headers")

# From the top. "" is the package itself.
LAYERS = [
    ["compat", "__main__"],
    [""],
    ["_epilogue"],
    ["_lrn", "_bias", "_moving", "_normalise", "_pool", "_reduce", "_runtime"],
    ["_dispatch"],
    ["_dask"],
    ["_masked"],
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


def test_the_cpu_refuses_a_formula_that_it_has_no_row_loop_for(cpu):
    x, out = np.ones((3, 4), "f4"), np.zeros(4, "f4")
    plan = Reduce(x, "prod", 0, False, x.dtype).plan((0, 1))
    with pytest.raises(KeyError, match="MedianOf"):
        cpu.prepare(dataclasses.replace(plan, formula="MedianOf"))(x, out)


def test_the_cpu_refuses_a_record_whose_state_is_too_small(cpu):
    x, out = np.ones((3, 4), "f4"), np.zeros(4, "f4")
    plan = Reduce(x, "mean", 0, False, x.dtype).plan((0, 1))
    with pytest.raises(ValueError, match="5 fields"):
        cpu.prepare(dataclasses.replace(plan, words=4))(x, out)


def test_an_instruction_set_has_its_own_vectors(cpu):
    assert cpu.modules["convert"].vector_bytes == INSTRUCTION_SETS[cpu.instruction_set].vector_bytes


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86-64 has several instruction sets")
def test_the_cpu_is_asked_for_every_feature():
    assert {threads.cpu_has(name) for one in INSTRUCTION_SETS.values() for name in one.features} <= {True, False}
    with pytest.raises(KeyError, match="amx"):
        threads.cpu_has("amx")


@needs_sources
@pytest.mark.parametrize("vector_bytes", [32, 64, 128])
def test_a_vector_width_without_its_instructions_does_not_compile(vector_bytes):
    command = [os.environ.get("CXX", "c++"), "-E", "-I../../_math", f"-DFASTNN_VECTOR_BYTES={vector_bytes}", "simd.hpp"]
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
        options = ("sum", None, False, None)
        assert fastnn._dispatch.dispatch(Noted, (np.ones(length),), options, None, cache) == length
    assert prepared == expected
