"""The emulator catches the mistakes that a GPU may let pass."""

from pathlib import Path

import numpy as np
import pytest

from fastnn._gpu.variants import Variant
from gpu.emulator import DeviceArray, Emulator, KernelFault

FAULTY = Variant(str(Path(__file__).with_name("faulty.cu")), ("-DINDEX=int",))
X = np.arange(64, dtype="f4")


def run(name, *numbers, skip=0, blocks=1, threads=64, kind=np.int64):
    driver = Emulator()
    y = driver.empty((64,), X.dtype)
    driver.launch(FAULTY, name, blocks, threads, (driver.upload(X)[skip:], y, *map(kind, numbers)))
    return y


def test_right_kernels_pass():
    assert isinstance(run("wide_copy"), DeviceArray)
    assert run("reverse", 1).tolist() == X[::-1].tolist()
    assert run("shift", 0, 0).tolist() == X.tolist()


@pytest.mark.parametrize(
    ("name", "numbers", "options", "fault"),
    [
        pytest.param("reverse", [0], {}, "order of threads", id="missing barrier"),
        pytest.param("shift", [0, 1], {}, "write outside", id="write past the end"),
        pytest.param("shift", [0, -1], {}, "write outside", id="write before the start"),
        pytest.param("shift", [1, 0], {}, "never written", id="read past the end"),
        pytest.param("shift", [0, 0], {"kind": np.int32}, "arguments of types", id="narrow argument"),
        pytest.param("shift", [0, 0], {"kind": np.float64}, "arguments of types", id="float argument"),
        pytest.param("shift", [0], {}, "arguments of types", id="missing argument"),
        pytest.param("shift", [0, 0], {"blocks": 0}, "launch of 0 blocks", id="empty grid"),
        pytest.param("shift", [0, 0], {"threads": 2048}, "2048 threads", id="large block"),
        pytest.param("wide_copy", [], {"skip": 1}, "misaligned", id="misaligned load"),
        pytest.param("divergent", [], {}, "different barriers", id="divergent barrier"),
    ],
)
def test_catches(name, numbers, options, fault):
    with pytest.raises(KernelFault, match=fault):
        run(name, *numbers, **options)
