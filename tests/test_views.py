"""A view is read and written where it lies, and gives the bits that its copy would."""

import tracemalloc

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same_bits, random
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from operations import OPERATIONS, bind, taking

import fastnn
from fastnn._core.layout import Layout
from fastnn._cpu.runtime import threads


def field_of_records(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


VIEWS = {
    "crop": lambda x: x[:, 1:-1, 2:, 3:-2],
    "channel group": lambda x: x[:, 2:-1],
    "every other sample": lambda x: x[::2],
    "every other value": lambda x: x[..., ::2],
    "every third value": lambda x: x[..., 1::3],
    "mirrored": lambda x: x[..., ::-1],
    "upside down": lambda x: x[:, :, ::-1],
    "broadcast rows": lambda x: np.broadcast_to(x[:, :, :1], x.shape),
    "field": field_of_records,
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "swapped crop": lambda x: x.astype(x.dtype.newbyteorder())[..., 1:-1],
}


def in_the_same_order(view):
    order = Layout(view.shape, view.strides, view.dtype, True).order()
    return np.ascontiguousarray(view.transpose(order), ar.native(view.dtype)).transpose(np.argsort(order))


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("dtype", ["f4", "f2", "f8", "u1"])
@pytest.mark.parametrize("shape", [(3, 9, 30, 210), (4, 70, 9, 11)])
def test_a_view_gives_the_bits_of_its_copy(cpu, shape, dtype, kind):
    view = VIEWS[kind](random(shape, dtype))
    copy = in_the_same_order(view)
    for name in taking(dtype):
        assert_same_bits(bind(name, view)(), bind(name, copy)())


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
@pytest.mark.parametrize("shape", [(2, 3, 1500), (5, 70, 263), (1, 601, 1033), (2, 9001, 37), (1, 2, 70_001)])
def test_a_long_run_is_folded_in_pieces_that_miss_nothing(cpu, shape, dtype):
    rng = np.random.default_rng(0)
    view = rng.integers(1, 100, shape).astype(dtype)[..., 3:-1]
    view[rng.random(view.shape) < 3 / view[0].size] = 100
    runs = view.reshape(len(view), -1)
    for x in view, view.copy():
        np.testing.assert_array_equal(fastnn.reduce_sum(x, (1, 2), dtype="f8"), runs.sum(1, dtype="f8"))
        np.testing.assert_array_equal(fastnn.reduce_argmax(x, (1, 2)), runs.argmax(1))
    assert_same_bits(fastnn.reduce_var(view, (1, 2)), fastnn.reduce_var(view.copy(), (1, 2)))


@given(st.data(), ar.shapes(size=60_000), st.sampled_from(ar.FLOATS + ar.COMPLEX + ar.INTEGERS[:2]))
def test_any_slices_as_input_and_result(cpu, data, shape, dtype):
    def sliced(values):
        margins = [data.draw(st.sampled_from([0, 0, 1, 5])) for _ in values.shape]
        whole = np.zeros([length + 2 * margin for length, margin in zip(values.shape, margins, strict=True)], dtype)
        view = whole[(*(slice(margin, -margin or None) for margin in margins), ...)]
        view[...] = values
        return view

    x, axis = random(shape, dtype), data.draw(ar.axes(len(shape)))
    bias, size = random(shape[axis[0]], dtype), data.draw(st.integers(1, 20))
    calls = [
        lambda a, **out: fastnn.bias_add(a, bias, axis=axis[0], **out),
        lambda a, **out: fastnn.reduce_sum(a, axis, keepdims=True, dtype=dtype, **out),
    ]
    if dtype in ar.FLOATS:
        calls += [lambda a, **out: fastnn.lrn_grad(a, a, size, axis=axis, **out)]
    for call in calls:
        expected = call(x)
        out = sliced(np.zeros_like(expected))
        assert_same_bits(call(sliced(x) if data.draw(st.booleans()) else x, out=out), expected)
        out[...] = 0
        assert not out.base.any()


def peak_bytes(call):
    threads.release_scratch()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_is_not_copied(kind):
    fastnn.set_num_threads(1)
    view = VIEWS[kind](np.ones((4, 16, 128, 512), "f4"))
    for name in OPERATIONS:
        call = bind(name, view)
        shape = call().shape
        out = np.empty((*shape[:-1], shape[-1] + 1), call().dtype)[..., 1:]
        assert peak_bytes(lambda call=call, out=out: call(out=out)) < view.nbytes / 2, name


def test_sliding_windows_are_not_expanded():
    windows = sliding_window_view(np.arange(10**5, dtype="f8"), 10**3)
    assert peak_bytes(lambda: fastnn.reduce_mean(windows, -1)) < windows.nbytes / 100
    np.testing.assert_array_equal(fastnn.reduce_mean(windows, -1), np.arange(len(windows)) + 499.5)
