"""No ordinary value, window or layout makes a call much slower than its neighbours."""

import itertools
import math
import time
from functools import partial

import arrays as ar
import numpy as np
import pytest
from arrays import random
from devices import host
from interpreters import CPUS, needs_openmp, needs_two_cpus, output
from operations import OPERATIONS, bind
from test_quantiles import HARD

import fastnn
from fastnn._cpu.runtime.instruction_sets import INSTRUCTION_SETS


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def cpu(request):
    with host(request.param):
        yield


@pytest.fixture(autouse=True)
def one_thread():
    fastnn.set_num_threads(1)
    yield
    fastnn.set_num_threads(None)


def seconds(call):
    start = time.perf_counter()  # a thread's own clock can stand still in a virtual machine
    call()
    return time.perf_counter() - start


def assert_costs_at_most(factor, case, usual, time_of=seconds):
    """By each one's best time. They take turns until that is so, since the machine may be busy."""
    best, best_usual, give_up = math.inf, math.inf, time.perf_counter() + 20
    for turn in itertools.count():
        best, best_usual = min(best, time_of(case)), min(best_usual, time_of(usual))
        if turn >= 2 and best <= factor * best_usual:
            return
        assert time.perf_counter() < give_up or turn < 5, f"it takes {best / best_usual:.1f} times as long"


def seconds_with(call, array, values):
    """Values are compared in one array, since its address alone can double a call's time by aliasing in the cache."""
    array[...] = values
    return seconds(call)


def assert_special_values_cost_little(make_call, dtype):
    clean = (random((2, 32, 40, 40), "f8") * 100).astype(dtype)
    x, chances = clean.copy(), np.random.default_rng(0).random(clean.shape)
    time_of = partial(seconds_with, make_call(x), x)
    for value, density in itertools.product([np.nan, np.inf, 0], [0.001, 0.5, 1]):
        assert_costs_at_most(1.5, np.where(chances < density, np.array(value, dtype), clean), clean, time_of)


@pytest.mark.parametrize("dtype", ar.FLOATS, ids=str)
@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {"reduce_all", "reduce_any"}))  # which stop early
def test_nan_inf_and_zero_cost_little(cpu, name, dtype):
    assert_special_values_cost_little(partial(bind, name), dtype)


@pytest.mark.parametrize("name", ["reduce_sum", "reduce_std", "reduce_max", "reduce_argmax"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
def test_the_pattern_of_gaps_costs_little(cpu, name, dtype):
    x, function = random((64, 40, 100), dtype), getattr(fastnn, name)
    mask = np.empty(x.shape, bool)
    time_of = partial(seconds_with, partial(function, x, 0, where=mask), mask)
    assert_costs_at_most(1.5, random(x.shape, bool, 1), np.ones(x.shape, bool), time_of)
    if dtype != "u1":
        assert_special_values_cost_little(lambda x: partial(function, x, (2, 3), skipna=True), dtype)


@pytest.mark.parametrize("dtype", ar.FLOATS, ids=str)
@pytest.mark.parametrize(("axis", "size"), [(1, 5), (3, 5), ((2, 3), 21)])
@pytest.mark.parametrize(("beta", "bias"), [(0.75, 0), (0.5, 0), (1, 0), (0.6, 0), (0.6, 1)])
def test_nan_inf_and_zero_cost_little_in_any_lrn(cpu, beta, bias, axis, size, dtype):
    options = {"size": size, "axis": axis, "beta": beta, "bias": bias}
    assert_special_values_cost_little(lambda x: partial(fastnn.lrn, x, **options), dtype)
    assert_special_values_cost_little(lambda x: partial(fastnn.lrn_grad, x, x, **options), dtype)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "small", "large", "factor"),
    [
        ("lrn", (1000, 1000), "f8", 241, 251, 2),
        ("lrn_grad", (1000, 1000), "f8", 141, 151, 2),
        ("lrn_grad", (100, 100, 100), "f4", 5, 13, 3),
        # These grow by 4 to 8 times, and would by hundreds if time followed the window.
        ("lrn_grad", (100, 100, 100), "f4", 5, 21, 15),
        ("lrn", (1000, 1000), "f8", 21, 1999, 15),
        ("lrn_grad", (1000, 1000), "f8", 21, 601, 15),
        ("lrn_grad", (1_000_000,), "f4", 21, 500_001, 15),
    ],
)
def test_time_does_not_follow_the_window(name, shape, dtype, small, large, factor):
    x = random(shape, dtype)
    call = partial(getattr(fastnn, name), *[x] * (1 + name.endswith("grad")), axis=tuple(range(x.ndim)), out=x.copy())
    assert_costs_at_most(factor, partial(call, size=large), partial(call, size=small))


@pytest.mark.parametrize("name", ["moving_mean", "moving_std", "moving_max"])
@pytest.mark.parametrize(
    ("shape", "axis", "sizes"),
    [((2_000_000,), 0, (3, 1000, 10_000)), ((100_000, 20), 0, (3, 250, 2000)), ((1400, 1400), (0, 1), (3, 101))],
)
def test_a_moving_windows_time_follows_neither_its_size_nor_its_values(name, shape, axis, sizes):
    x = random(shape)
    call = partial(getattr(fastnn, name), x, axis=axis, skipna=True, out=x.copy())
    for size in sizes:
        assert_costs_at_most(2, partial(call, size), partial(call, 31))
    time_of, unordered = partial(seconds_with, partial(call, 31), x), x.copy()
    for values in np.sort(x, 0), -np.sort(x, 0), np.where(x > 0, np.nan, x), np.nan:
        assert_costs_at_most(1.5, values, unordered, time_of)


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("shape", "factor"), [((5000, 200), 1.5), ((100, 10_000), 8), ((1, 4_000_000), 12)], ids=str)
def test_a_quantiles_time_is_bounded_on_any_data(kind, dtype, shape, factor):
    """Long slices may take a few slower passes, where ordinary ones take one."""
    x, line = random(shape, dtype), HARD[kind](shape[1], np.random.default_rng(0))
    time_of = partial(seconds_with, partial(fastnn.reduce_median, x, 1, skipna=True), x)
    assert_costs_at_most(factor, line, x.copy(), time_of)


def test_products_tiny_blocks_and_a_strided_result_keep_up_with_numpy():
    factors, blocks = 1 + random((1024, 1024)) / 1000, random((131072, 2, 2, 2))
    x, bias, out = random((20_000, 64)), random(64), np.empty((20_000, 128), "f4")[:, :64]
    assert_costs_at_most(1, partial(fastnn.reduce_prod, factors, 0), partial(np.prod, factors, 0, "f8"))
    assert_costs_at_most(
        1, partial(fastnn.reduce_euclidean_norm, blocks, (1, 3)), partial(np.linalg.norm, blocks, axis=(1, 3))
    )
    assert_costs_at_most(1.5, partial(fastnn.bias_add, x, bias, axis=1, out=out), partial(np.add, x, bias, out=out))


@pytest.mark.parametrize("shape", [(8, 96, 55, 55), (1, 8, 9, 9)])
def test_it_is_no_slower_than_the_separate_calls(shape):
    x, bias, regions = random(shape), random(shape[1]), fastnn.regular_regions(shape, 2, axis=(2, 3), overlapping=True)

    def in_turn():
        return fastnn.fractional_max_pool(fastnn.lrn(np.maximum(fastnn.bias_add(x, bias, axis=1), 0), axis=1), regions)

    assert_costs_at_most(1, partial(fastnn.epilogue, x, bias, axis=1, lrn={}, regions=regions), in_turn)


@pytest.mark.parametrize("name", ["reduce_any", "reduce_all"])
def test_searches_stop_early(cpu, name):
    late = np.full(1 << 27, name == "reduce_all")
    early = late.copy()
    early[5] = late[-1] = name == "reduce_any"
    search = getattr(fastnn, name)
    assert_costs_at_most(1 / 4, partial(search, early), partial(search, late))


@needs_two_cpus
@needs_openmp
def test_a_worker_that_shares_its_core_does_not_hold_calls_up():
    code = f"""
        import os, statistics, subprocess, sys, timeit, numpy as np
        os.sched_setaffinity(0, {CPUS[:2]})
        import fastnn
        spin = "import os; os.sched_setaffinity(0, {CPUS[1:2]}); print(flush=True); any(iter(int, 1))"
        x, medians = np.ones(1 << 18, "f4"), []
        with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as neighbour:
            neighbour.stdout.readline()
            for threads in (2, 1) * 3:
                fastnn.set_num_threads(threads)
                medians.append(statistics.median(timeit.repeat(lambda: fastnn.reduce_max(x), number=20, repeat=50)))
            neighbour.kill()
        print(min(medians[::2]) / min(medians[1::2]))
    """
    assert float(output(code)) < 2
