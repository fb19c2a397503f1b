"""What docs/operations.md lists as a limit is refused at once."""

import time

import numpy as np
import pytest

import fastnn
from fastnn.compat import tensorflow

LONGEST = 2**28


def vast(*shape):
    return np.broadcast_to(np.float32(1), shape)


def assert_refused_quickly(call, message):
    start = time.process_time()
    with pytest.raises(ValueError, match=message):
        call()
    assert time.process_time() - start < 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fastnn.fractional_regions((LONGEST, LONGEST + 1), 1.5, axis=(0, 1)), r"2\*\*28"),
        (lambda: fastnn.Regions([[0, LONGEST + 1]], axis=0), r"2\*\*28"),
        (lambda: fastnn.Regions([range(LONGEST + 2)], axis=0), r"2\*\*28"),
        (lambda: fastnn.Regions([np.broadcast_to(0, 2**40)], axis=0), r"2\*\*28"),
        (lambda: tensorflow.fractional_max_pool(vast(1, LONGEST, LONGEST + 1, 1), 1.5), r"2\*\*28"),
        (lambda: fastnn.fractional_regions((LONGEST,) * 4, 1.5, axis=(0, 1, 2, 3)), "one to three"),
        (lambda: fastnn.reduce_sum(vast(2**40), range(10**18)), "more entries than an array can have axes"),
        (lambda: fastnn.reduce_sum(vast(3), (0,) * 10**7), "more entries than an array can have axes"),
        (lambda: fastnn.lrn(vast(3), (1,) * 10**7, axis=0), "more entries than an array can have axes"),
        (lambda: fastnn.epilogue_grad(*[vast(2**38, 8)] * 2, axis=1, out=[np.ones(8, "f4")] * 2), "out has shape"),
    ],
)
def test_a_limit(call, message):
    assert_refused_quickly(call, message)


def test_an_out_that_only_a_long_search_could_clear():
    shape, strides = (2,) * 16, 4 * np.random.default_rng(0).integers(2**26, 2**27, 16)
    offsets = strides @ np.indices(shape).reshape(16, -1)
    assert len(np.unique(offsets)) == len(offsets)  # so only the limit can refuse it
    never_touched = np.lib.stride_tricks.as_strided(np.zeros(1, "f4"), shape, strides)
    assert_refused_quickly(lambda: fastnn.reduce_sum(vast(*shape), (), out=never_touched), "overlap itself")


def test_pytorchs_limits():
    torch = pytest.importorskip("torch")
    from fastnn.compat.torch import fractional_max_pool2d, local_response_norm

    x = torch.ones(()).expand(1, 1, 2**16, 2**15)
    assert_refused_quickly(lambda: fractional_max_pool2d(x, 2, output_ratio=0.5), r"2\*\*31")
    assert_refused_quickly(lambda: local_response_norm(x, 2**63), r"2\*\*63")
