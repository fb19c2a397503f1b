"""The CPU's window engine knows no formula: it runs an accumulator of three fields, whose identity is not zero."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gpu.builds import built_once

import fastnn
from fastnn._core.dtypes import Element
from fastnn._cpu.runtime.instruction_sets import INSTRUCTION_SETS
from fastnn._cpu.tiles.kernel import Kernel

SOURCE = Path(__file__).with_name("window_operation.cpp")
FOLDERS = [Path(fastnn.__file__).parent / folder for folder in ("_cpu/simd", "_math")]
pytestmark = pytest.mark.skipif(not FOLDERS[0].exists(), reason="a built package has no headers")


@pytest.fixture(scope="module")
def new_loops(cpu):
    vector_bytes, features = INSTRUCTION_SETS[cpu.instruction_set]
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC"]
    command += [f"-DFASTNN_VECTOR_BYTES={vector_bytes}", *(f"-m{feature}" for feature in features)]
    command += [*(f"-I{folder}" for folder in FOLDERS), str(SOURCE), "-o"]
    texts = [path.read_bytes() for path in [SOURCE, *sorted(one for folder in FOLDERS for one in folder.glob("*.hpp"))]]
    library = ctypes.CDLL(str(built_once((command, texts), ".so", lambda to: subprocess.check_call([*command, to]))))
    library.new_loops.restype = ctypes.c_void_p
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
    return lambda: new_capsule(library.new_loops(), None, None)


def over_windows(reduce, x, axes):
    for axis, (length, before, after) in enumerate(axes):
        windows = (x.take(range(max(i - before, 0), min(i + after + 1, length)), axis) for i in range(length))
        x = np.stack([reduce(window, axis) for window in windows], axis)
    return x


@pytest.mark.parametrize(("scratch_bytes", "table_bytes"), [(5 << 20, 0), (20_000, 0), (20_000, 1 << 20)])
@pytest.mark.parametrize(
    "axes",
    [
        [(50, 0, 0), (3, 1, 1)],
        [(9, 0, 0), (70, 5, 3)],
        [(9, 0, 0), (43, 3, 3)],
        [(2, 0, 0), (30, 2, 2), (37, 0, 0)],
        [(40, 0, 20), (5, 0, 0)],
        [(2000, 700, 600)],
        [(90, 50, 40), (110, 30, 90)],
        [(9, 4, 4), (8, 1, 0), (7, 6, 6), (10, 2, 3)],
    ],
    ids=str,
)
def test_a_maximum_and_a_mean(cpu, new_loops, monkeypatch, axes, scratch_bytes, table_bytes):
    engine = cpu.modules["window"]
    monkeypatch.setattr(engine, "SCRATCH_BYTES", scratch_bytes)
    monkeypatch.setattr(engine, "TABLE_BYTES", table_bytes)
    x = np.random.default_rng(0).integers(-1000, 0, [length for length, _, _ in axes]).astype("f4")  # so sums are exact
    operands = tuple(map(cpu.modules["convert"].operand, [Element.FLOAT32] * 2))
    job = engine.WindowJob(new_loops(), Element.FLOAT32, axes, operands[0], None, operands[1], None)
    out = np.empty_like(x)
    Kernel(lambda: (job, operands)).run(x, out)
    mean = over_windows(np.sum, x, axes) / over_windows(np.sum, np.ones_like(x), axes)
    np.testing.assert_array_equal(out, over_windows(np.max, x, axes) - mean)
