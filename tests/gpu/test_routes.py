"""Which kernels a call takes, and that they agree whatever the arrays' layout."""

import math
import weakref
from functools import partial

import arrays as ar
import numpy as np
import pytest
import test_lrn
import test_moving
import test_pool
import test_statistics
import test_weights
from arrays import assert_same, assert_same_bits, random
from devices import DEVICES, OnDevice
from hypothesis import given
from hypothesis import strategies as st
from operations import OPERATIONS, bind
from test_views import VIEWS, in_the_same_order

import fastnn
from fastnn import _reference as reference
from fastnn._core.arguments import as_tuple
from fastnn._devices import BACKENDS
from fastnn._gpu import arguments, slots, small_pool
from fastnn._ops.execution import CACHE
from gpu.emulator import DeviceArray, Emulator
from gpu.recorder import recording

NARROW_FLOATS = [np.dtype("f4"), np.dtype("f2"), ar.bfloat16]


@pytest.fixture(scope="module", params=["emulated", "cuda"])
def gpu(request):
    with DEVICES[request.param]() as device:
        yield device


def blank(shape, dtype="f4"):
    return np.empty(shape, dtype).view(DeviceArray)


def lrn(shape, axis, size=5, dtype="f4", **options):
    x = blank(shape, dtype)
    fastnn.lrn(x, size, axis=axis, **options), fastnn.lrn_grad(x, x, size, axis=axis, **options)


def moving(shape, axis, size, dtype="f4"):
    x = blank(shape, dtype)
    fastnn.moving_max(x, size, axis=axis), fastnn.moving_std(x, size, axis=axis, skipna=True)


def pool(shape, axis, ratio=1.44, dtype="f4"):
    x, regions = blank(shape, dtype), fastnn.fractional_regions(shape, ratio, axis=axis, overlapping=True, rng=0)
    fastnn.fractional_max_pool_grad(fastnn.fractional_max_pool(x, regions), x, regions)
    fastnn.fractional_avg_pool_grad(fastnn.fractional_avg_pool(x, regions), regions)


SMALL_LRN, GENERAL_LRN = ["small_window"] * 2, ["window"] * 2
LONG_PASS = ["apply", *["make_subtotals"] * 3, "join_piece"]
SMALL_POOL, GENERAL_POOL = ["small_pool"] * 4, ["pool", "pool", "pool_gradient", "pool", "pool_gradient"]


@pytest.mark.parametrize(
    ("call", "given", "kernels"),
    [
        (lrn, [(16, 96, 55, 55), 1], SMALL_LRN),
        (lrn, [(16, 55, 55, 50), -1, 11, "f2"], SMALL_LRN),
        (lrn, [(16, 20, 9, 9), 1, 4, ar.bfloat16], SMALL_LRN),
        (lrn, [(16, 96, 9, 9), 1, 12], ["small_window", "window"]),
        (lrn, [(16, 96, 9, 9), 1, 18], GENERAL_LRN),
        (lrn, [(16, 96, 9, 9), (2, 3), 7], SMALL_LRN),
        (lrn, [(16, 9, 9, 96), (1, 2), 3, "f2"], SMALL_LRN),
        (lrn, [(16, 96, 30, 30), (2, 3), 9], ["small_window", "window"]),
        (lrn, [(16, 96, 9, 9), (1, 3), 3], GENERAL_LRN),
        (lrn, [(16, 96, 9, 9), (1, 2, 3), 3], GENERAL_LRN),
        (lrn, [(16, 96, 9, 9), 1, 5, "f8"], GENERAL_LRN),
        (lrn, [(2, 50_000), 1, 9001], [*LONG_PASS, "apply", *LONG_PASS, *LONG_PASS, *LONG_PASS, "apply"]),
        (moving, [(1000, 90, 180), 0, 365], ["moving"] * 2),
        (moving, [(100_000,), 0, 1000, "f8"], ["moving"] * 2),
        (moving, [(4, 300, 300, 3), (1, 2), 31], ["moving"] * 2),
        (moving, [(50, 50, 50), (0, 1, 2), 3, "f2"], ["moving"] * 2),
        (moving, [(50_000,), 0, 20_000], [*LONG_PASS[:2], *LONG_PASS[1:], "apply"] * 2),
        (pool, [(64, 96, 60, 60), (2, 3)], SMALL_POOL),
        (pool, [(16, 60, 60, 3), (1, 2), 2.5, "f2"], SMALL_POOL),
        (pool, [(16, 9000), 1], SMALL_POOL),
        (pool, [(16, 60, 60, 8), (1, 2), 6.5], SMALL_POOL),
        (pool, [(16, 60, 60, 8), (1, 2), 15], ["small_pool", "small_pool", "pool", "small_pool"]),
        (pool, [(16, 64, 64, 8), (1, 2), 16], GENERAL_POOL),
        (pool, [(16, 9, 9, 9), (1, 2, 3)], GENERAL_POOL),
        (pool, [(16, 9, 9, 9), (1, 3)], GENERAL_POOL),
        (pool, [(16, 9, 9, 9), (2, 3), 1.44, "f8"], GENERAL_POOL),
    ],
    ids=lambda value: getattr(value, "__name__", None) or " ".join(map(str, value)),
)
def test_the_kernels_of_a_call(call, given, kernels):
    with recording() as launches:
        call(*given)
    assert [launch.name for launch in launches] == kernels


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "view", "kernels", "load_bytes"),
    [
        ((8000, 5000), 1, "f4", (), "reduce", 16),
        ((8000, 5001), 1, "f4", (), "reduce", 4),
        ((8000, 5004), 1, "f2", (), "reduce", 8),
        ((1 << 26,), 0, "i8", (), "reduce join_states", 16),
        ((8000, 5000), 0, "i2", (), "reduce join_states", 16),
        ((5, 2_000_000), 0, "f4", (), "reduce", 16),
        ((2_000_000, 3), 0, "u1", (), "reduce join_states", 16),
        ((9000, 1024, 3), 1, "u1", (), "reduce", 16),
        ((700, 512, 7, 7), (0, 2, 3), "f2", (), "reduce join_states", 16),
        ((2_000_000, 3), 1, "f4", (), "short_runs", 16),
        ((63, 255, 7, 7), (2, 3), "f4", (), "short_runs", 4),
        ((16000, 5000), 1, "f4", np.s_[::2, 4:-4], "reduce", 16),
        ((16000, 5000), 1, "f4", np.s_[::2, 1:-3], "reduce", 4),
        ((64, 128, 56, 56), (0, 2, 3), "f4", np.s_[:, :64], "reduce join_states", 16),
    ],
    ids=str,
)
def test_the_kernels_and_loads_of_a_sum(shape, axis, dtype, view, kernels, load_bytes):
    x = blank(shape, dtype)[view]
    with recording() as launches:
        fastnn.reduce_sum(x, axis)
    assert [launch.name for launch in launches] == kernels.split()
    assert f"-DLANES={load_bytes // x.itemsize}" in launches[0].build.macros


@pytest.mark.parametrize("shape", [(180, 256), (256,), (180, 1), (365, 1, 1)])
@pytest.mark.parametrize(("operand", "dtype", "axis"), [("where", bool, (1, 2)), ("weights", "f8", 0)])
def test_a_mask_and_weights_allow_wide_loads(shape, operand, dtype, axis):
    with recording() as launches:
        fastnn.reduce_mean(blank((365, 180, 256)), axis, **{operand: blank(shape, dtype)})
    assert "-DLANES=4" in launches[0].build.macros


@pytest.mark.parametrize("name", ["reduce_sum", "reduce_argmax", "reduce_std"])
@pytest.mark.parametrize("shape", [(1 << 18,), (255_001,), (512, 512), (85_000, 3), (2, 1 << 17), (80, 64, 7, 7)])
def test_a_reduction_of_a_megabyte_is_one_launch(name, shape):
    for axis in [None, *range(len(shape)), tuple(range(0, len(shape), 2))]:
        with recording(checks_limits=False) as launches:
            getattr(fastnn, name)(blank(shape), axis)
        assert len(launches) == 1, axis


@pytest.mark.parametrize(("shape", "dtype"), [((531, 52), "u1"), ((1580, 20), "f2"), ((6538, 5), "c8")])
def test_a_tiny_variance_is_one_launch(shape, dtype):
    with recording(checks_limits=False) as launches:
        fastnn.reduce_var(blank(shape, dtype), 0)
    assert len(launches) == 1


@pytest.mark.parametrize(("name", "dtype"), [("moments", "u1"), ("moments", "f2"), ("moments", "c8"), ("mean", "f4")])
@pytest.mark.parametrize("shape", [(1 << 29, 1), (20_000, 30_000), (600, 10**6), (5_000_000, 100), (5_000_000, 161)])
def test_a_reductions_scratch_is_bounded(name, dtype, shape):
    x, sizes = np.broadcast_to(blank(shape[-1:], dtype), shape), [0]
    with recording(checks_limits=False):
        BACKENDS[DeviceArray].driver.scratch = lambda size: sizes.append(size) or blank(1, "u1")
        getattr(fastnn, f"reduce_{name}")(x, 0)
    assert max(sizes) <= (16 << 20) + x.nbytes / 20


@pytest.mark.parametrize(
    ("lrn", "stride", "kernels"),
    [
        (None, None, ["map"]),
        (None, 2, ["small_pool"]),
        (None, 16, ["pool"]),
        ({}, None, ["small_window"]),
        ({}, 2, ["block"]),
        ({"size": 13, "beta": 0.6}, 9, ["block"]),
        ({"size": 15}, 2, ["small_window", "small_pool"]),
        ({"size": 19}, 2, ["map", "window", "small_pool"]),
    ],
)
def test_the_epilogues_kernels(lrn, stride, kernels):
    x = blank((4, 20, 30, 16))
    regions = stride and fastnn.regular_regions(x.shape, stride, axis=(2, 3), overlapping=True)
    with recording() as launches:
        fastnn.epilogue(x, blank((20,)), axis=1, lrn=lrn, regions=regions)
    assert [launch.name for launch in launches] == kernels


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_call_is_two_launches_at_most_and_packs_its_arguments_once(name):
    with recording() as launches:
        call = bind(name, blank((4, 20, 30, 16)).transpose(0, 2, 1, 3), lambda array: array.view(DeviceArray))
        call(), call()
    assert len(launches) in (2, 4)
    for first, again in zip(launches, launches[len(launches) // 2 :], strict=False):
        assert [type(argument) is np.ndarray for argument in first.arguments].count(True) == 1
        assert again.arguments[-1] is first.arguments[-1]


@pytest.mark.parametrize("kind", [kind for kind in VIEWS if kind not in ("field", "swapped", "swapped crop")])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_view_is_read_in_place(name, kind):
    view = VIEWS[kind](blank((4, 20, 30, 16))).view(DeviceArray)
    with recording() as launches:
        bind(name, view, lambda array: array.view(DeviceArray))()
    assert launches[0].arguments[0].ctypes.data == view.ctypes.data


@pytest.mark.sampled
@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize(("shape", "dtype"), [((3, 9, 30, 21), "f4"), ((2, 70, 9, 16), "f2")])
def test_a_view_gives_the_bits_of_its_copy(gpu, shape, dtype, kind):
    view = VIEWS[kind](random(shape, dtype))
    for name in OPERATIONS:
        assert_same_bits(*(gpu.get(bind(name, gpu.put(x), gpu.put)()) for x in (view, in_the_same_order(view))))


def shifted(gpu, x):
    """One element beyond the start of a pack."""
    return gpu.put(np.concatenate([x.ravel()[:1], x.ravel()]))[1:].reshape(x.shape)


@pytest.fixture
def as_if_large(monkeypatch):
    """Small arrays take the builds and the slices of large ones."""
    CACHE.clear()
    monkeypatch.setattr(slots, "_FEW_ELEMENTS", 0)
    monkeypatch.setattr(slots, "_SMALL_BYTES", 0)
    yield
    CACHE.clear()


@pytest.mark.parametrize(("name", "dtype"), [("argmax", "f2"), ("moments", "i1"), ("minmax", "f4")])
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 8, 20, 49, 64, 128, 304, 9000]), min_size=1, max_size=3))
def test_any_arrangement_of_a_blocks_slots(gpu, as_if_large, name, dtype, data, lengths):
    shape = [min(length, max(100_000 // np.prod(lengths[:i], dtype=int), 1)) for i, length in enumerate(lengths)]
    x, options = random(shape, dtype), {"axis": data.draw(ar.axes(len(shape)))}
    options |= {"where": random(shape, bool, 2)} if name == "minmax" else {}
    test_statistics.check(getattr(OnDevice(gpu), f"reduce_{name}")(x, **options), f"reduce_{name}", x, **options)


@pytest.mark.sampled
@pytest.mark.parametrize(("shape", "axis"), [((600, 48), 1), ((600, 48), 0), ((6, 4800), 1)])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("mean", "f2"), ("std", ar.bfloat16), ("argmin", "f4"), ("max", "f8"), ("sum", "c8"), ("euclidean_norm", "f2")],
)
def test_wide_loads_skip_nans(gpu, as_if_large, name, dtype, shape, axis):
    x, options = random(shape, dtype), {"axis": axis, "skipna": True}
    x[random(shape, bool, 1)] = x[0] = x[:, 0] = np.nan
    test_statistics.check(getattr(OnDevice(gpu), f"reduce_{name}")(x, **options), f"reduce_{name}", x, **options)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_search_that_is_decided_stops_no_neighbour(gpu, as_if_large, axis):
    x = np.zeros((20_000, 16), bool)
    x[:, :5] = x[-1, 9] = True
    x = np.ascontiguousarray(x.T) if axis else x
    assert_same(OnDevice(gpu).reduce_any(x, axis), x.any(axis))


@given(st.data(), st.lists(st.sampled_from([1, 3, 4, 8, 36, 49, 132, 1000]), min_size=1, max_size=3))
def test_sums_add_in_one_order_with_any_loads(gpu, as_if_large, data, lengths):
    shape = [min(length, max(200_000 // np.prod(lengths[:i], dtype=int), 1)) for i, length in enumerate(lengths)]
    x, axis = random(shape, data.draw(st.sampled_from(["f4", "f8"]))), data.draw(ar.axes(len(shape)))
    x *= 2.0 ** np.random.default_rng(0).integers(-30, 30, shape)  # so that even float64 must round
    results = (fastnn.reduce_sum(array, axis, keepdims=True, dtype="f8") for array in (gpu.put(x), shifted(gpu, x)))
    assert_same_bits(*map(gpu.get, results))


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "dtype"), [("sum", "f2"), ("mean", "f4"), ("moments", "f4"), ("prod", "f4")])
@pytest.mark.parametrize(("shape", "axis"), [((90_000, 3), 0), ((130, 44, 49), (0, 2)), ((1 << 18,), 0)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_loads_that_serve_several_tasks_change_no_bits(gpu, name, dtype, shape, axis, is_masked):
    x = random(shape, dtype) * (2.0 ** np.random.default_rng(0).integers(-9, 3, shape)).astype(dtype)
    x, options = 1 + x / 99 if name == "prod" else x, {} if dtype == "f2" else {"dtype": "f8"}
    options |= {"where": gpu.put(random(shape, bool, 1))} if is_masked else {}
    results = (getattr(fastnn, f"reduce_{name}")(array, axis, **options) for array in (gpu.put(x), shifted(gpu, x)))
    for wide, narrow in zip(*map(as_tuple, results), strict=True):
        assert_same_bits(gpu.get(wide), gpu.get(narrow))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
def test_the_longest_chains_of_small_integers_do_not_overflow(gpu, dtype):
    limits, nn = np.iinfo(dtype), OnDevice(gpu)
    x = np.full((1 << 20) // limits.dtype.itemsize, limits.min or limits.max, dtype)
    x[::5] = 1
    count, total, squares = x.size, int(x.sum(dtype="i8")), int((x.astype("i8") ** 2).sum())
    assert nn.reduce_sum(x) == total
    assert nn.reduce_moments(x) == pytest.approx((total / count, (count * squares - total**2) / count**2), rel=1e-15)


@pytest.mark.parametrize("size", [1 << 16, 1 << 17, 1 << 18])
def test_a_member_does_not_add_many_small_terms_to_a_large_one(gpu, size):
    for group in 1, 4, 16:  # so many of the small terms vanish beside a large one
        x = np.full(size, 0.999 * 2.0**-53 / group)
        x[:512] = 1
        assert abs(OnDevice(gpu).reduce_sum(x) - math.fsum(x)) <= 32 * ar.eps("f8") * 512


@pytest.mark.parametrize("name", OPERATIONS)
def test_wide_offsets_give_the_same_bits(gpu, name, monkeypatch):
    x = gpu.put(random((3, 21, 10, 12)).transpose(0, 2, 1, 3))
    expected = gpu.get(bind(name, x, gpu.put)())
    CACHE.clear()
    monkeypatch.setattr(arguments, "NARROW_LIMIT", 0)
    assert_same_bits(gpu.get(bind(name, x, gpu.put)()), expected)
    CACHE.clear()


@given(
    st.data(), ar.shapes(max_rank=3, size=3000), st.sampled_from(NARROW_FLOATS), st.integers(0, 5), st.integers(0, 5)
)
def test_small_windows_on_any_values(gpu, data, shape, dtype, before, after):
    rng, size = np.random.default_rng(data.draw(st.integers(0, 99))), before + after + 1
    x, grad, nn = random(shape, "f8"), random(shape, "f8", 1), OnDevice(gpu)
    for values in (x, grad):
        wild = rng.random(shape) < data.draw(st.sampled_from([0, 0.02, 0.5]))
        values[wild] *= rng.choice([0, np.nan, 1e-42, 1e-20, 1e-7, 1e6, 1e20, 1e36], wild.sum())
    options = {"axis": data.draw(st.integers(0, len(shape) - 1)), "size": size, "origin": before - size // 2}
    options |= {
        "alpha": 1.0,
        "beta": data.draw(st.sampled_from([0.75, 0.5, 1, 0.31])),
        "bias": data.draw(st.integers(0, 2)),
    }
    x, grad = (
        np.clip(values, *np.array([-1, 1]) * float(ar.ml_dtypes.finfo(dtype).max)).astype(dtype) for values in (x, grad)
    )
    test_lrn.check_forward(nn, x, **options)
    test_lrn.check_gradient(nn, grad, x, **options)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("share", [0, 0.001])
@pytest.mark.parametrize(
    ("shape", "dtype", "axis", "size", "origin"),
    [
        ((3, 27, 55), "f4", (1, 2), 5, 0),
        ((9, 16, 32), "f4", (1, 2), (3, 4), (1, -2)),
        ((2, 17, 23, 3), "f4", (1, 2), (2, 7), (0, 2)),
        ((2, 9, 37, 20), "f2", (1, 2), 5, 0),
        ((40, 7, 7), "f4", (1, 2), 3, 0),
        ((90, 130), "f4", (0, 1), (19, 6), (4, 0)),
        ((7, 6000), "f4", 1, 400, 150),
        ((300, 3, 40), "f8", (0, 2), (9, 34), (-4, 1)),
    ],
)
def test_boxes_over_many_blocks_with_wild_values(gpu, shape, dtype, axis, size, origin, share):
    x, grad, nn = random(shape, dtype), random(shape, dtype, 1), OnDevice(gpu)
    rng, large = np.random.default_rng(0), {"f2": 6e4, "f4": 1e33, "f8": 1e130}[dtype]
    x[rng.random(shape) < share] = large
    x.flat[rng.integers(x.size, size=2 if share else 0)] = np.nan
    grad[rng.random(shape) < share] = large
    options = {"axis": axis, "size": size, "origin": origin, "alpha": 1.0}
    test_lrn.check_forward(nn, x, **options)
    test_lrn.check_gradient(nn, grad, x, **options)


@given(st.data(), st.sampled_from(NARROW_FLOATS[:2]), st.booleans(), st.sampled_from([1, 3, 4, 17, 20, 136]))
def test_small_cells_in_many_strips(gpu, data, dtype, overlapping, inner):
    planes, height = data.draw(st.sampled_from([1, 2, 5, 23, 32])), data.draw(st.just(1) | st.integers(2, 70))
    shape, nn = (
        (planes, height, data.draw(st.integers(2, max(30_000 // (planes * height * inner), 9))), inner),
        OnDevice(gpu),
    )
    rng, widest = np.random.default_rng(data.draw(st.integers(0, 99))), data.draw(st.sampled_from([1, 2, 3, 7, 15]))
    ends = (np.cumsum(rng.integers(1, widest + 1, length)) for length in shape[1:3])
    boundaries = [[0, *one[one < length], length] for one, length in zip(ends, shape[1:3], strict=True)]
    regions, x = fastnn.Regions(boundaries, axis=(1, 2), overlapping=overlapping), random(shape, dtype)
    grad, tied = random(regions.output_shape(shape), dtype, 1), test_pool.with_ties(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(small_pool, "ENOUGH_THREADS", 1)  # for strips as long as a large array's
        assert_same(nn.fractional_max_pool(tied, regions), reference.fractional_max_pool(tied, regions))
        test_pool.check_max_gradient(nn, grad, tied, regions)
        test_pool.check_average(nn.fractional_avg_pool(x, regions), reference.fractional_avg_pool, x, regions)
        dx = nn.fractional_avg_pool_grad(grad, regions)
    test_pool.check_average(dx, reference.fractional_avg_pool_grad, grad, regions)


def usage_of(function, shape, axis, size):
    """The most bytes of scratch at a time, and the threads for each element."""
    x, used = blank(shape), {"now": 0, "most": 0, "threads": 0}

    def empty(shape, dtype):
        array = blank(shape, dtype)
        used.update(now=used["now"] + array.nbytes, most=max(used["most"], used["now"] + array.nbytes))
        weakref.finalize(array, lambda size: used.update(now=used["now"] - size), array.nbytes)
        return array

    with recording(checks_limits=False):
        driver = BACKENDS[DeviceArray].driver
        driver.empty = empty
        driver.launch = lambda _, __, blocks, threads, *___: used.update(threads=used["threads"] + blocks * threads)
        function(*[x] * (2 if function is fastnn.lrn_grad else 1), size, axis=axis, out=blank(shape))
    return used["most"], used["threads"] / x.size


@pytest.mark.parametrize("function", [fastnn.lrn, fastnn.lrn_grad])
@pytest.mark.parametrize(
    ("shape", "axis", "size"),
    [
        ((8_000_000,), 0, 700_001),
        ((200_000, 20), 0, 10**9),
        ((2500, 2500), (0, 1), 301),
        ((2500, 2500), (0, 1), 10**9),
        ((150, 150, 150), (0, 1, 2), 31),
        ((40,) * 4, (0, 1, 2, 3), 31),
        ((18,) * 5, (0, 1, 2, 3, 4), 10**9),
    ],
)
def test_scratch_is_bounded_for_any_window(function, shape, axis, size):
    assert 0 < usage_of(function, shape, axis, size)[0] <= (16 << 20) + 4 * np.prod(shape) / 20


@pytest.mark.parametrize(("shape", "axis"), [((8_000_000,), 0), ((2500, 2500), (0, 1)), ((150, 150, 150), (0, 1, 2))])
def test_scratch_is_bounded_for_any_moving_window(shape, axis):
    assert 0 < usage_of(fastnn.moving_std, shape, axis, shape[0] // 4)[0] <= (16 << 20) + 4 * np.prod(shape) / 20


@pytest.mark.parametrize(("granted", "is_one_launch"), [(64 << 10, False), (227 << 10, True)])
def test_a_large_box_takes_the_shared_memory_that_a_gpu_grants(monkeypatch, granted, is_one_launch):
    monkeypatch.setattr(Emulator, "granted", granted)
    with recording() as launches:
        fastnn.moving_mean(blank((2000, 2000)), 101, axis=(0, 1))
    assert (len(launches) == 1) == is_one_launch


def test_a_tile_that_is_nearly_all_halo_goes_through_scratch():
    with recording() as launches:
        fastnn.moving_mean(blank((2000, 2000)), 78, axis=(0, 1))
    assert launches[0].name == "apply"


@pytest.mark.parametrize(
    ("name", "shape", "size"),
    [("mean", (150, 140), (101, 101)), ("std", (70, 90), (60, 55)), ("max", (30, 30, 30), (15,) * 3)],
)
def test_tiles_beyond_48_kb(gpu, monkeypatch, name, shape, size):
    monkeypatch.setattr(Emulator, "granted", 227 << 10)
    x = test_moving.with_gaps(random(shape) + 1000, 0.2)
    test_moving.check(OnDevice(gpu), f"moving_{name}", x, size, axis=tuple(range(len(shape))), skipna=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "count", "kernels"),
    [
        ((2048, 50), "f4", 1, ["sort_slices"]),
        ((8192, 50), "u2", 5, ["sort_slices"]),
        ((2049, 50), "f4", 1, ["search_slices"]),
        ((1 << 22, 1), "f4", 16, ["search_slices"] * 6),
        ((1 << 22, 1), "f8", 17, ["search_slices"] * 15),
        ((1 << 22, 1), "f4", 129, ["search_slices"] * (9 + 6)),
        ((1 << 16, 400), "f8", 16, ["search_slices"]),  # whose tables would pass the bound on scratch
    ],
)
def test_the_kernels_of_quantiles(shape, dtype, count, kernels):
    with recording() as launches:
        fastnn.reduce_quantile(blank(shape, dtype), np.linspace(0, 1, count), 0)
    assert [launch.name for launch in launches] == kernels


@pytest.mark.parametrize(
    ("name", "shape", "axis", "kernels"),
    [
        ("layer_norm", (999, 8192), 1, ["normalise"]),
        ("softmax", (512, 999), 0, ["normalise"]),
        ("layer_norm", (999, 8196), 1, ["reduce", "normalise"]),
        ("softmax", (1 << 22,), 0, ["reduce", "join_states", "normalise"]),
        ("layer_norm_grad", (80_000, 768), 1, ["normalise", "reduce", "reduce"]),
    ],
)
def test_the_kernels_of_normalisation(name, shape, axis, kernels):
    x, scale = blank(shape, "f4"), blank(shape[-1:], "f4")
    with recording() as launches:
        getattr(fastnn, name)(*([x, x, scale, scale] if name.endswith("grad") else [x]), axis=axis)
    assert [launch.name for launch in launches] == kernels


@pytest.mark.parametrize(("name", "dtype"), [("mean", "f2"), ("moments", "c8")])
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 20, 49, 128, 200, 9000]), min_size=1, max_size=3))
def test_weights_in_any_arrangement_of_slots(gpu, as_if_large, name, dtype, data, lengths):
    shape = [min(length, max(30_000 // np.prod(lengths[:i], dtype=int), 1)) for i, length in enumerate(lengths)]
    x, weights = random(shape, dtype), abs(random(shape, "f4", 1))
    options = {"axis": data.draw(ar.axes(len(shape))), "where": random(shape, bool, 2)}
    result = getattr(OnDevice(gpu), f"reduce_{name}")(x, weights=weights, **options)
    test_weights.check(result, f"reduce_{name}", x, weights, **options)


@pytest.mark.sampled
@pytest.mark.parametrize("axis", [0, (1, 2), (0, 2)])
@pytest.mark.parametrize("own", [(30, 1), (41, 1, 1)])
@pytest.mark.parametrize("size", [2.0**-1000, 2.0**-400, 2.0**400])
def test_weights_that_are_broadcast_or_scaled_change_no_bits(gpu, axis, own, size):
    """Two of the sizes leave some weights ordinary."""
    x, weights, where = random((41, 30, 52)), 2.0 ** random(own, "f8", 1), random(own, bool, 2)
    mean = partial(OnDevice(gpu).reduce_mean, x, axis, dtype="f8")
    expected = mean(weights=weights + np.zeros_like(x), where=where | np.zeros(x.shape, bool))
    assert_same_bits(mean(weights=weights * size, where=where), expected)


@pytest.mark.parametrize("function", [fastnn.lrn, fastnn.lrn_grad, fastnn.moving_mean])
def test_the_work_does_not_follow_a_long_window(function):
    work = [usage_of(function, (30_000_000,), 0, size)[1] for size in (10**6, 10**7, 10**8)]
    assert max(work) < 2 * work[0]


def test_lrn_of_large_activations_does_not_drift_along_a_deep_axis(gpu):
    """As a running sum in float32 would."""
    x, options = np.maximum(random((1, 4, 4, 1024)) * 100, 0), {"axis": -1, "alpha": 11.0, "beta": 0.5}
    y = OnDevice(gpu).lrn(x, 11, **options)
    np.testing.assert_allclose(y, reference.lrn(x.astype("f8"), 11, **options), rtol=2e-6)
