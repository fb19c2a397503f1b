"""Launches fit the limits of NVRTC's binaries. The recorder checks that for each one, and the emulator for a sample."""

from pathlib import Path

import numpy as np
import pytest
from arrays import random

import fastnn
from fastnn import _reference
from fastnn._gpu.variants import Variant
from gpu import limits
from gpu.emulator import DeviceArray, Emulator
from gpu.recorder import recording

pytestmark = pytest.mark.skipif(not limits.HAS_NVRTC, reason="needs CuPy, for NVRTC")
FAULTY = Variant(str(Path(__file__).with_name("faulty.cu")), ("-DINDEX=int",))
ROOM = limits.SHARED_BYTES - 2 * 1024  # beside the kernel's tables


def launch(name="two_tables", blocks=1, shared_bytes=ROOM):
    driver = Emulator()
    driver.checks_limits = lambda _: True
    y = driver.empty((256,), np.dtype("f4"))
    driver.bind(FAULTY, name, blocks, {"word": []}, shared_bytes)(y)
    return y


def test_a_launch_may_take_all_shared_memory():
    assert launch().tolist() == list(range(256))[::-1]


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"shared_bytes": ROOM + 1}, "2048 static and 47105 dynamic bytes"),
        ({"name": "small_blocks"}, "for at most 128"),
        ({"name": "unread_field"}, "16 bytes of parameters, where the kernel takes 24"),
        ({"name": "long_parameters"}, "4104 bytes of parameters"),
        ({"blocks": 0}, "grid of 0 blocks"),
        ({"blocks": 2**31}, "grid of 2147483648 blocks"),
    ],
)
def test_a_launch_is_refused(options, fault):
    with pytest.raises(limits.RefusedLaunch, match=fault):
        launch(**options)


@pytest.mark.parametrize("dtypes", [("f4", "f8"), ("f8", "f4")], ids="-".join)
def test_a_gradient_of_mixed_types_whose_box_fills_shared_memory(nn, dtypes):
    x, grad = (random(1977, dtype) for dtype in dtypes)
    expected = _reference.lrn_grad(grad.astype("f8"), x.astype("f8"), 1, axis=0)
    np.testing.assert_allclose(nn.lrn_grad(grad, x, 1, axis=0, dtype="f8"), expected, rtol=2e-14)


@pytest.mark.parametrize("dtypes", [("f4", "f8"), ("f8", "f4"), ("f8", "f8")], ids="-".join)
@pytest.mark.parametrize("size", [19, 150])
def test_lrn_fits_at_lengths_near_a_full_box(dtypes, size):
    with recording() as launches:
        for length in [*range(700, 3200, 29), 10**5]:
            x, grad = (np.empty(length, dtype).view(DeviceArray) for dtype in dtypes)
            fastnn.lrn(x, size, axis=0)
            fastnn.lrn_grad(grad, x, size, axis=0)
    assert {launch.name for launch in launches} == {"window"}
