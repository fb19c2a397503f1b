"""Scratch stays inside its bound, nothing leaks, and running out of memory is an ordinary error."""

import contextlib
import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import random
from interpreters import needs_linux, needs_openmp, needs_plain_malloc, output
from operations import OPERATIONS, bind, taking

import fastnn
from fastnn._cpu.runtime import threads


@contextlib.contextmanager
def traced():
    """NumPy's arrays and the kernels' scratch both go through Python's allocator hooks."""
    threads.release_scratch()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def assert_scratch_is_bounded(call, x, out=None):
    out = np.array(call()) if out is None else out
    with traced():
        call(out=out)
        assert 0 < tracemalloc.get_traced_memory()[1] <= (16 << 20) + x.nbytes / 20


@pytest.mark.parametrize("name", taking("u1"))
@pytest.mark.parametrize("shape", [(2, 4, 2, 400_000), (400_000, 4, 2, 2), (2, 4, 400_000, 2), (40, 40, 40, 100)])
def test_scratch_is_bounded(name, shape):
    x = np.ones(shape, "u1")
    assert_scratch_is_bounded(bind(name, x), x)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("order", ["C", "F"])
def test_dense_input_is_not_copied(name, order):
    x = np.ones((8, 96, 128, 128), "f2", order)
    assert_scratch_is_bounded(bind(name, x), x, np.empty_like(bind(name, x)(), order="C"))


def test_a_read_only_file_is_not_copied(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4096, 2048), "f4"))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_scratch_is_bounded(bind("bias_add_grad", x), x)
    assert (fastnn.bias_add_grad(x, axis=1) == 4096).all()


def test_a_conversion_needs_no_copy():
    frames = np.ones((40, 1024, 1024), "u1")
    assert_scratch_is_bounded(lambda **out: fastnn.lrn(frames, 9, axis=(1, 2), dtype="f4", **out), frames)


def test_adding_a_bias_in_place_needs_no_copy():
    x = np.ones((3, 4_000_000), "f4")
    for axis, bias in enumerate([np.ones(3), np.ones(4_000_000)]):
        assert_scratch_is_bounded(lambda out, a=axis, b=bias: fastnn.bias_add(x, b, axis=a, out=out), x, x)
    x, bias = x.reshape(3, 2000, 2000), np.ones((2000, 3, 2000))
    for axis, own in ((2, 0), bias[:, :, 0]), ((2, 0, 1), bias):
        assert_scratch_is_bounded(lambda out, a=axis, b=own: fastnn.bias_add(x, b, axis=a, scale=0.5, out=out), x, x)


@pytest.mark.parametrize(
    ("shape", "axis", "size"),
    [
        ((2_000_000,), 0, 60_001),
        ((2_000_000,), 0, 700_001),
        ((60_000, 20), 0, 10**9),
        ((1100, 1100), (0, 1), 101),
        ((1100, 1100), (0, 1), 10**9),
        ((1100, 1100), (0, 1), 301),
        ((100, 100, 100), (0, 1, 2), 31),
        ((64, 64, 256), (0, 1), 9),
        ((160, 100, 128), (0, 1), 16),
        ((32, 32, 32, 32), (0, 1, 2, 3), 25),
        ((7,) * 7, tuple(range(7)), 3),
    ],
)
def test_scratch_is_bounded_for_any_window(shape, axis, size):
    x, out = np.ones(shape, "f4"), np.empty(shape, "f4")
    x.flat[0] = 3e38  # which has its windows computed again, in a wider precision
    assert_scratch_is_bounded(lambda out: fastnn.lrn(x, size, axis=axis, out=out), x, out)
    assert_scratch_is_bounded(lambda out: fastnn.lrn_grad(x, x, size, axis=axis, out=out), x, out)
    if np.size(axis) <= 3:
        x, out = x.astype("f8"), out.astype("f8")
        x.flat[0] = 1e300
        assert_scratch_is_bounded(lambda out: fastnn.moving_std(x, size, axis=axis, out=out), x, out)


@pytest.mark.parametrize(("shape", "axis"), [((6_000_000,), 0), ((4096, 4096), (0, 1)), ((90, 90, 90, 9), (0, 1, 2))])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_scratch_is_bounded_for_any_cell(shape, axis, dtype):
    x = np.ones(shape, dtype)
    regions = fastnn.fractional_regions(shape, output_size=2, axis=axis, overlapping=True)
    grad = fastnn.fractional_max_pool(x, regions)
    assert_scratch_is_bounded(lambda **out: fastnn.fractional_max_pool(x, regions, **out), x)
    assert_scratch_is_bounded(lambda **out: fastnn.fractional_avg_pool(x, regions, **out), x)
    assert_scratch_is_bounded(lambda **out: fastnn.fractional_max_pool_grad(grad, x, regions, **out), x)
    assert_scratch_is_bounded(lambda **out: fastnn.fractional_avg_pool_grad(grad, regions, **out), grad)


@pytest.mark.parametrize("q", [0.5, [0.1, 0.3, 0.7, 0.9], np.linspace(0, 1, 200)], ids=np.size)
@pytest.mark.parametrize("shape", [(32_767, 130), (40_000, 64), (600_000, 32), (2_000_000, 3)], ids=str)
@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_scratch_is_bounded_for_any_slices(shape, q, dtype):
    x = np.ones(shape, dtype)
    assert_scratch_is_bounded(lambda **out: fastnn.reduce_quantile(x, q, 0, **out), x)


def test_a_hundred_thousand_calls_leak_nothing():
    x, large = random((2, 5, 4, 3)), random((2, 40, 40, 40))
    calls = [bind(name, array) for name in OPERATIONS for array in (x, x.T)]

    def run(rounds):
        for number in range(rounds):
            for call in calls:
                call(out=call())
            with pytest.raises(TypeError):
                fastnn.lrn(x, axis=1, out=x > 0)
            fastnn.reduce_sum(large)  # on threads, in slices
            fastnn.lrn(x, axis=1, alpha=number)  # more than the cache of checked calls holds
            fastnn.fractional_max_pool(x, fastnn.fractional_regions(x.shape, 2, axis=1))
        threads.release_scratch()
        gc.collect(), sys._clear_type_cache()  # which holds on to names that NumPy makes
        return tracemalloc.get_traced_memory()[0], sys.getrefcount(x)

    with traced():
        before, references = run(1000)  # by when the cache has replaced its entries with traced ones
        after, references_after = run(100_000 // len(calls) // 2)
    assert after - before < 50_000
    assert references_after == references


@needs_linux
@needs_plain_malloc
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_loop_of_small_calls_faults_no_pages(dtype):
    """Even where the allocator gives all that is freed back to the system."""
    code = f"""
    import resource, numpy as np, fastnn
    x = np.ones((1, 96, 55, 55), "{dtype}")
    steps = dict(axis=1, lrn={{}}, regions=fastnn.regular_regions(x.shape, 2, axis=(2, 3), overlapping=True))
    out = fastnn.epilogue(x, **steps)
    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        fastnn.epilogue(x, **steps, out=out)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    print(sorted(faults() for _ in range(200))[150])
    """
    assert output(code, OMP_NUM_THREADS="2", **NO_SPARE_HEAP) == "0"


@needs_plain_malloc
def test_little_scratch_is_kept_whatever_the_callers():
    x = np.ones((1100, 1100), "f4")
    with traced(), ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda size: fastnn.lrn(x, size, axis=(0, 1)).all(), [3, 101, 31] * 4))
        fastnn.lrn(x, 3, axis=(0, 1))
        before = tracemalloc.get_traced_memory()[0]
        threads.release_scratch()
        assert 0 < before - tracemalloc.get_traced_memory()[0] <= (16 << 20) + 4096


CAPPED = """
    import resource, numpy as np, fastnn
    from operations import OPERATIONS, bind

    def capped(call, room):
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))
        try:
            return call()
        except MemoryError:
            return None
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
"""
NO_SPARE_HEAP = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1"}


@needs_linux
@needs_plain_malloc
def test_a_result_that_cannot_exist_is_refused_before_any_planning():
    code = """
    import time
    from fastnn._ops.call import Call
    from fastnn._ops.epilogue import Epilogue

    Call.prepare = Epilogue.prepare = None
    x = np.broadcast_to(np.float32(1), (2**38, 8))
    steps = {"axis": 1, "lrn": {}, "regions": fastnn.regular_regions((2**34, 8, 4, 4), 2, axis=(2, 3))}
    images, start = x.reshape(2**34, 8, 4, 4), time.process_time()
    for call in [
        lambda: fastnn.epilogue_grad(x, x, axis=1),
        lambda: fastnn.epilogue(images, **steps),
        lambda: fastnn.epilogue_grad(images[..., :2, :2], images, **steps),
        lambda: fastnn.lrn_grad(x, x, (999, 3), axis=(0, 1)),
        lambda: fastnn.reduce_moments(x, 1),
        lambda: fastnn.lrn([[1.0] * 10**5] * 10**5, axis=0),
        lambda: fastnn.bias_add(np.broadcast_to(np.int8(1), x.shape), np.broadcast_to(1, 2**38), axis=0),
    ]:
        assert capped(call, 16 << 20) is None
    print(time.process_time() - start < 1)
    """
    assert output(CAPPED + code) == "True"


@needs_linux
@needs_plain_malloc
def test_a_result_or_scratch_that_cannot_be_allocated_is_a_memory_error():
    code = """
    x = np.ones((40, 500, 2, 100), "f4")
    for call in [bind(name, x) for name in OPERATIONS if name != "bias_add_grad"]:
        assert capped(call, 1 << 20) is None
        assert np.isfinite(call()[0]).all()
    out = np.zeros_like(x)
    call = lambda: fastnn.lrn_grad(x, x, (51, 51), axis=(1, 3), out=out)
    fastnn._cpu.runtime.threads.release_scratch()
    print(capped(call, 1 << 18), out.any(), call().all())
    """
    assert output(CAPPED + code, **NO_SPARE_HEAP) == "None False True"


@needs_linux
@needs_openmp
@needs_plain_malloc
@pytest.mark.parametrize(("room", "stack"), [(2, {}), (20, {}), (700, {"OMP_STACKSIZE": "512M"})])
def test_threads_that_cannot_be_started_are_done_without(room, stack):
    code = f"""
    x = np.arange(10**7)
    print(capped(lambda: fastnn.reduce_sum(x), {room} << 20) == fastnn.reduce_sum(x) == x.sum())
    """
    assert output(CAPPED + code, OMP_NUM_THREADS="64", **stack, **NO_SPARE_HEAP) == "True"


@needs_linux
@needs_plain_malloc
def test_a_freed_result_is_free():
    code = """
    x = np.ones((50, 1 << 20), "f4")
    def free_and_allocate():
        fastnn.lrn(x, axis=0)
        return (x + 1).shape
    print(capped(free_and_allocate, 300 << 20))
    """
    assert output(CAPPED + code, OMP_NUM_THREADS="2", **NO_SPARE_HEAP) == "(50, 1048576)"


def test_results_come_from_numpys_allocator():
    x = np.ones((16, 1 << 20), "f4")
    with traced():
        y = fastnn.lrn(x, axis=0)
        numpys = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    assert sum(trace.size for trace in numpys.traces) == y.nbytes
    assert (y.base, y.flags.owndata) == (None, True)


@needs_linux
@needs_plain_malloc
def test_huge_pages_are_numpys_choice():
    code = """
        def huge():
            return sum(line.startswith("VmFlags") and " hg" in line for line in open("/proc/self/smaps"))
        before = huge()
        import numpy as np, fastnn
        y = fastnn.lrn(np.ones((16, 1 << 20), "f4"), axis=0)
        print(huge() > before)
    """
    # Python 3.15 asks for huge pages for its own arenas.
    assert output(code, NUMPY_MADVISE_HUGEPAGE="0", PYTHONMALLOC="malloc") == "False"
