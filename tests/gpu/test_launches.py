"""Devices, tuning, uploads and caches, on the emulator."""

import concurrent.futures

import numpy as np
import pytest
from arrays import assert_same, assert_same_bits, random
from devices import emulated

import fastnn
from fastnn import _gpu, _reference
from fastnn._gpu import pool, reduce, variants
from fastnn._gpu.tuning import Tuner
from gpu.emulator import DeviceArray


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(reduce, "TUNER", Tuner())
    with emulated() as device:
        yield device


def on(ordinal, array):
    array = array.view(DeviceArray)
    array.ordinal = ordinal
    return array


def test_nothing_crosses_devices(gpu):
    x = random((4, 4))
    for bias, out in [(x[0], None), (on(1, x[0]), None), (on(0, x[0]), on(1, x.copy())), (on(0, x[0]), x.copy())]:
        with pytest.raises(TypeError, match=r"on one|must be a CuPy array"):
            fastnn.bias_add(on(0, x), bias, axis=0, out=out)
    with pytest.raises(TypeError, match="one device"):
        fastnn.bias_add(x, on(0, x[0]), axis=0)


def test_work_goes_to_the_arrays_device_and_a_list_follows(gpu):
    for y in (fastnn.bias_add(on(1, np.ones(2)), [1, 2], axis=0), fastnn.bias_add([1.0, 2], on(1, np.ones(2)), axis=0)):
        assert (y.ordinal, y.tolist(), gpu.driver.current) == (1, [2, 3], 0)


@pytest.mark.parametrize("protocol", [{"__dlpack_device__": lambda self: (2, 0)}, {"__cuda_array_interface__": {}}])
def test_other_cuda_arrays_enter(gpu, monkeypatch, protocol):
    monkeypatch.setattr(_gpu, "cupy_backend", lambda: _gpu.GpuBackend(gpu.driver))
    y = fastnn.reduce_sum(type("Foreign", (), protocol | {"memory": np.ones((2, 3))})(), 0)
    assert (type(y), y.tolist(), gpu.driver.uploads) == (DeviceArray, [2, 2, 2], 0)


def test_regions_are_uploaded_once_for_each_device(gpu):
    regions, x = fastnn.fractional_regions((9, 9), 1.5, axis=(0, 1), rng=0), random((9, 9))
    for ordinal in (0, 0, 1, 0, 1):
        y = fastnn.fractional_max_pool(on(ordinal, x), regions)
        fastnn.fractional_max_pool_grad(y, on(ordinal, x.T), regions)
    assert gpu.driver.uploads == 2


@pytest.mark.parametrize("cells", [8, 30, 200])
@pytest.mark.parametrize("axis", [(0, 1, 2), (1,), (0, 3)])
def test_maxima_are_noted_in_parts(gpu, monkeypatch, cells, axis):
    monkeypatch.setattr(pool, "NOTED_CELLS", cells)
    x = random((7, 6, 5, 9))
    regions = fastnn.fractional_regions(x.shape, 1.5, axis=axis, overlapping=True, rng=0)
    grad = random(regions.output_shape(x.shape))
    dx = fastnn.fractional_max_pool_grad(gpu.put(grad), gpu.put(x), regions)
    assert_same(gpu.get(dx), _reference.fractional_max_pool_grad(grad, x, regions))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_every_launch_plan_gives_the_same_bits(gpu, monkeypatch, axis):
    grad, results = gpu.put(random((90, 13, 150), "f8")), []
    for launch_plan in reduce.LAUNCH_PLANS:
        monkeypatch.setattr(reduce.TUNER, "best", lambda *_, chosen=launch_plan: chosen)
        results.append(gpu.get(fastnn.bias_add_grad(grad, axis=axis)))
        assert_same_bits(results[-1], results[0])


def test_the_bias_gradient_is_timed_once_and_never_while_capturing(gpu):
    def timings(grad, axis):
        before = gpu.driver.timings
        fastnn.bias_add_grad(grad, axis=axis)
        return (gpu.driver.timings - before) / len(reduce.LAUNCH_PLANS)

    grad = random((5, 7))
    gpu.driver.capturing = True
    assert timings(on(0, grad), 0) == 0
    gpu.driver.capturing = False
    calls = [(on(0, grad), 0), (on(0, grad), 1), (on(1, grad), 0), (on(0, grad[1:]), 0), (on(0, grad.astype("f2")), 0)]
    assert [timings(*call) for call in calls * 2] == [1] * 5 + [0] * 5


def test_the_tuner_picks_the_quickest_and_is_bounded_and_thread_safe(gpu, monkeypatch):
    tuner, launched = Tuner(capacity=3), []
    monkeypatch.setattr(gpu.driver, "seconds", lambda work: work() or abs(launched[-1] - 5))
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        winners = set(threads.map(lambda _: tuner.best(gpu.driver, "key", [1, 4, 9], launched.append), range(99)))
    assert (winners, len(launched)) == ({4}, 4)
    for key in range(9):
        tuner.best(gpu.driver, key, [1], launched.append)
    assert list(tuner.winners) == [6, 7, 8]


def test_builds_are_cached_on_disk_if_it_is_writable(tmp_path, monkeypatch):
    def binary(architecture):
        return variants.cached_binary(variants.variant("bias.cu", None), architecture, "12", compile).read_bytes()

    def compile(source, name, options):
        compiled.append(name)
        return str(len(compiled)).encode(), ""

    compiled = []
    monkeypatch.setenv("FASTNN_CACHE_DIR", str(tmp_path))
    assert [binary("sm_80"), binary("sm_80"), binary("sm_90")] == [b"1", b"1", b"2"]
    monkeypatch.setenv("FASTNN_CACHE_DIR", str(next(tmp_path.iterdir())))  # a file
    assert binary("sm_80") == b"3"
