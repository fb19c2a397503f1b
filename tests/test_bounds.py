"""Kernels stay inside their arrays, however small or large those are."""

import ctypes
import functools
import mmap
import os
import sys
from pathlib import Path

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, assert_same_bits, random
from hypothesis import given
from hypothesis import strategies as st
from operations import OPERATIONS, REDUCTIONS, taking

import fastnn


def forbid(address, size):
    span = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*span, 1, ctypes.byref(ctypes.c_ulong()))  # PAGE_NOACCESS
    else:
        assert ctypes.CDLL(None).mprotect(*span, 0) == 0


def fenced(values, at_end):
    """A copy that ends, or starts, at a page that cannot be touched."""
    page, size = mmap.PAGESIZE, -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        forbid(memory.ctypes.data + offset, page)
    start = page + (size - values.nbytes) * at_end
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def check_fenced(call, arrays, at_end):
    expected = np.asarray(call(*arrays))
    out = fenced(np.zeros_like(expected, order="C"), at_end)
    assert_same_bits(call(*(fenced(array, at_end) for array in arrays), out=out), expected)


@given(st.data(), ar.shapes(max_rank=4), st.sampled_from(ar.FLOATS * 2 + ar.INTEGERS), st.booleans())
def test_nothing_touches_the_pages_round_an_array(cpu, data, shape, dtype, at_end):
    x, axis, regions = random(shape, dtype), data.draw(ar.axes(len(shape))), data.draw(ar.regions(shape))
    grad, size = random(regions.output_shape(shape), dtype), data.draw(st.integers(1, 20))
    calls = [
        ("lrn", [x], {"axis": axis, "size": size}),
        ("lrn_grad", [x, x], {"axis": axis, "size": size}),
        ("bias_add", [x, random(shape[axis[0]], dtype)], {"axis": axis[0]}),
        ("fractional_max_pool", [x], {"regions": regions}),
        ("fractional_avg_pool", [x], {"regions": regions}),
        ("fractional_max_pool_grad", [grad, x], {"regions": regions}),
        ("fractional_avg_pool_grad", [grad], {"regions": regions}),
        ("epilogue", [x, random(shape[axis[0]], dtype)], {"axis": axis[0], "lrn": {"size": size}}),
        *((name, [x], {"axis": axis}) for name in REDUCTIONS if name in OPERATIONS),
        ("reduce_quantile", [x], {"q": (0, 0.3, 1), "axis": axis, "where": random(shape, bool)}),
        ("reduce_var", [x], {"axis": axis, "weights": random(shape, "f8")}),
        ("layer_norm", [x, x, random(shape[-1], dtype)], {"axis": axis}),
        ("softmax", [x], {"axis": axis, "where": random(shape, bool)}),
        ("softmax_grad", [x, x], {"axis": axis}),
        *((name, [x], {"axis": axis[:3], "size": size}) for name in OPERATIONS if name.startswith("moving")),
    ]
    for name, arrays, options in calls:
        if name in taking(dtype):
            check_fenced(functools.partial(getattr(fastnn, name), **options), arrays, at_end)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("axis", "size"), [((1, 2), 3), ((1, 2), 5), (2, 5), (2, 7), (2, 11)])
def test_the_loops_for_common_windows_stay_inside(cpu, axis, size, at_end):
    x = random((40, 13, 55))
    check_fenced(functools.partial(fastnn.lrn, size=size, axis=axis), [x], at_end)
    check_fenced(functools.partial(fastnn.lrn_grad, size=size, axis=axis), [x, x], at_end)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((3, 17, 9, 13), 1), ((2, 5, 6, 34), 1), ((2, 9, 7, 19), 3)])
def test_the_loops_for_the_usual_block_stay_inside(cpu, shape, axis, overlapping, at_end):
    regions = fastnn.regular_regions(shape, 2, axis=(2, 3) if axis == 1 else (1, 2), overlapping=overlapping)
    x, bias, steps = random(shape), random(shape[axis]), {"axis": axis, "lrn": {}, "regions": regions}
    check_fenced(functools.partial(fastnn.fractional_max_pool, regions=regions), [x], at_end)
    check_fenced(functools.partial(fastnn.epilogue, **steps), [x, bias], at_end)

    def gradient(grad, winners, x, bias, out=None):
        return fastnn.epilogue_grad(grad, x, bias, **steps, winners=winners, out=out if out is None else (out, +bias))[
            0
        ]

    check_fenced(gradient, [*fastnn.epilogue(x, bias, **steps, return_winners=True), x, bias], at_end)


@pytest.mark.parametrize(
    ("shape", "axis", "size"),
    [((4096**2 + 1,), 0, 15), ((6, 1024**2 + 3), 0, 5), ((2, 1024**2 + 1), (0, 1), (3, 9)), ((1366561, 7), (0, 1), 3)],
)
def test_tiles_that_leave_less_than_a_vector(cpu, shape, axis, size):
    x = fenced(np.resize(random(1001), shape), at_end=True)
    end = tuple(slice(-60, None) for _ in shape)
    for name, count in ("lrn", 1), ("lrn_grad", 2):
        call = functools.partial(getattr(fastnn, name), size=size, axis=axis, alpha=1)
        np.testing.assert_allclose(call(*[x] * count)[end].flat[-7:], call(*[x[end]] * count).flat[-7:], atol=1e-5)


@pytest.mark.slow
def test_more_than_two_to_the_32_elements_are_right_at_the_far_end():
    """Needs 14 GB."""
    x = np.zeros(((1 << 26) + 2, 64), "u1")
    x[-2:] = end = random((2, 64), "u1")
    regions = fastnn.Regions([range(0, 65, 8)], axis=1)
    for call in (
        lambda a: fastnn.lrn(a, axis=1, dtype="f2"),
        lambda a: fastnn.bias_add(a, end[0], axis=1),
        lambda a: fastnn.fractional_max_pool_grad(fastnn.fractional_max_pool(a, regions), a, regions),
        lambda a: fastnn.reduce_max(a, 1),
    ):
        assert_same(call(x)[-2:].copy(), call(end))
    assert_same(fastnn.reduce_sum(x, 0), end.sum(0))
    assert fastnn.reduce_sum(x) == end.sum()


@pytest.mark.skipif("FASTNN_SANITIZE" not in os.environ, reason="only `make sanitize` has such a build")
def test_the_sanitizers_watch_the_kernels_that_are_loaded(cpu):
    for module in cpu.modules.values():
        binary = Path(module.__file__).read_bytes()
        assert b"__asan_report" in binary
        assert b"__ubsan_handle" in binary
