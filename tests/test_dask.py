import itertools
import math
import os
import signal
import time
import warnings

import arrays as ar
import numpy as np
import pytest
import test_statistics
import test_weights
from arrays import assert_same, assert_within, exact, random
from devices import emulated
from hypothesis import given
from hypothesis import strategies as st
from interpreters import output
from operations import MOVING, OPERATIONS, REDUCTIONS, bind, dtypes_of, suited_to
from test_moving import windows, with_gaps
from test_views import peak_bytes

import fastnn
from fastnn import _reference
from fastnn._core.arguments import as_tuple
from fastnn._cpu import CpuBackend
from fastnn._devices import BACKENDS

dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
SHAPE = (3, 11, 4, 19)


@st.composite
def chunked(draw, values):
    """Down to chunks of one element, and of none."""
    edges = [[0, *sorted(draw(st.lists(st.integers(0, n), max_size=6 // values.ndim + 1))), n] for n in values.shape]
    return da.from_array(values, [tuple(np.diff(one).tolist()) for one in edges])


def computed(lazy):
    result = np.asarray(lazy.compute(scheduler="sync"))
    assert (result.shape, result.dtype, lazy._meta.ndim) == (lazy.shape, lazy.dtype, lazy.ndim)
    if lazy.ndim:
        assert lazy.blocks[(-1,) * lazy.ndim].compute(scheduler="sync").shape == tuple(c[-1] for c in lazy.chunks)
    return result


def check(data, function, *arrays, **options):
    """Either operand may stay in memory."""
    stays = data.draw(st.sampled_from([None, *range(len(arrays) * (len(arrays) > 1))]))
    lazy = function(*(a if i == stays else data.draw(chunked(a)) for i, a in enumerate(arrays)), **options)
    result, expected = computed(lazy), np.asarray(function(*arrays, **options))
    if result.dtype.kind in "biu":
        assert_same(result, expected)
    else:
        assert result.dtype == expected.dtype
        scale = np.maximum(abs(exact(expected)), 1)
        assert_within(
            result, exact(expected), (ar.eps(result.dtype) + 64 * ar.eps("f4" if result.itemsize < 8 else "f8")) * scale
        )


SHAPES, DTYPES = ar.shapes(max_rank=3, size=150), st.sampled_from([*ar.FLOATS, np.dtype("i1")])


@given(st.data(), SHAPES, DTYPES, st.sampled_from(MOVING))
def test_moving_statistics(data, shape, dtype, name):
    x, options = random(shape, dtype), data.draw(windows(shape))
    if dtype.kind != "i":
        options |= {"skipna": data.draw(st.booleans()), "min_count": data.draw(st.integers(0, max(options["size"])))}
        x = with_gaps(x, 0.1)
    check(data, getattr(fastnn, name), x, **options)


def test_chunks_that_are_shorter_than_a_moving_window_are_taken_together():
    x = random((100, 6), "f8")
    lazy = fastnn.moving_mean(da.from_array(x, (1, 4)), 31, axis=0, origin="trailing")
    assert lazy.chunks == ((30, 30, 30, 10), (4, 2))
    np.testing.assert_allclose(computed(lazy), fastnn.moving_mean(x, 31, axis=0, origin="trailing"), atol=1e-15)


@given(st.data(), SHAPES, DTYPES)
def test_lrn_and_bias(data, shape, dtype):
    x, axis, size = random(shape, dtype), data.draw(ar.axes(len(shape))), data.draw(st.integers(1, 9))
    options = {
        "axis": axis,
        "size": size,
        "origin": data.draw(st.integers(-(size // 2), (size - 1) // 2)),
        "alpha": 1.0,
    }
    check(data, fastnn.lrn, x, **options)
    check(data, fastnn.lrn_grad, random(shape, "f4", 1), x, **options)
    lengths = [shape[one] for one in axis]
    check(data, fastnn.bias_add, x, random(lengths, dtype), axis=axis)
    check(data, fastnn.bias_add, x, random(lengths), axis=axis, scale=0.5, dtype="f4")

    def scaled(x, bias, scale):
        return fastnn.bias_add(x, bias, axis=axis, scale=scale, dtype="f4")

    check(data, scaled, x, *random((2, *lengths)))
    check(data, lambda x, bias: scaled(x, bias, bias[(0,) * bias.ndim]), x, random(lengths))
    check(data, fastnn.bias_add_grad, x, axis=axis)


@given(st.data(), SHAPES, DTYPES)
def test_pooling(data, shape, dtype):
    x, regions = random(shape, "f4").round().astype(dtype), data.draw(ar.regions(shape))
    grad = random(regions.output_shape(shape), dtype, 1)
    check(data, fastnn.fractional_max_pool, x, regions=regions)
    check(data, fastnn.fractional_avg_pool, x, regions=regions)
    check(data, fastnn.fractional_max_pool_grad, grad, x, regions=regions)
    check(data, fastnn.fractional_avg_pool_grad, grad, regions=regions)

    def routed(grad, winners, x=None):
        return fastnn.fractional_max_pool_grad(grad, x, regions, winners=winners)

    y, winners = fastnn.fractional_max_pool(x, regions, return_winners=True)
    lazy = fastnn.fractional_max_pool(data.draw(chunked(x)), regions, return_winners=True)
    assert_same(computed(lazy[0]), y)
    assert_same(computed(lazy[1]), winners)
    check(data, routed, grad, winners, *[x] * data.draw(st.booleans()))


def test_a_chunk_of_small_cells_has_the_winners_dtype_of_all():
    x, regions = da.arange(300, chunks=((4, 296),)), fastnn.Regions([[0, 2, 4, 300]], axis=0)
    winners = fastnn.fractional_max_pool(x, regions, return_winners=True)[1]
    assert_same(computed(winners.blocks[0]), np.array([1, 1], "u2"))


@pytest.mark.parametrize(("dtype", "bias"), [("f8", 1), ("f4", 1), ("f4", 0)])
@pytest.mark.parametrize(("width", "rows", "size"), [(17, 6, 5), (3, 4, 7), (3, 4, 11)])
def test_the_epilogues_gradient_goes_where_the_forward_pass_chose(dtype, bias, width, rows, size):
    """The pixels differ by a few roundings. The gradient's tiles have more of them, which must not change the loops."""
    noise = np.random.default_rng(0).integers(-2, 3, (16, 3 * rows + 1, width)) * np.finfo(dtype).eps
    x = da.from_array((abs(random((16, 1, 1), "f8")) * (1 + noise)).astype(dtype), (-1, rows, -1))
    regions = fastnn.regular_regions(x.shape, 2, axis=(1, 2), overlapping=True)
    options = {"axis": 0, "lrn": {"size": size, "alpha": 1.0, "bias": bias}, "regions": regions}
    y, winners = fastnn.epilogue(x, **options, return_winners=True)
    searched, routed = (fastnn.epilogue_grad(y, x, **options, winners=one)[0] for one in (None, winners))
    assert_same(computed(searched), computed(routed))


@pytest.mark.parametrize("name", REDUCTIONS)
@given(st.data(), ar.shapes(0, 3, 150))
def test_reductions(name, data, shape):
    x, options = data.draw(test_statistics.with_gaps(name, shape, dtypes_of(name)))
    arrays = {"x": x} | {key: options[key] for key in options.keys() & {"where"}}
    stays = data.draw(st.sampled_from([None, *arrays] if len(arrays) > 1 else [None]))
    lazy = {key: data.draw(chunked(array)) for key, array in arrays.items() if key != stays}
    results = tuple(map(computed, as_tuple(getattr(fastnn, name)(**(arrays | options | lazy)))))
    assert [one.dtype for one in results] == [one.dtype for one in as_tuple(getattr(fastnn, name)(x, **options))]
    test_statistics.check(results, name, x, **options)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("chunk", [1, 7, 200])
def test_moments_match_rational_arithmetic(dtype, chunk):
    lines = np.array(list(test_statistics.hard_lines(dtype, 500))).astype(dtype)
    moments = fastnn.reduce_moments(da.from_array(lines, (-1, chunk)), 1)
    test_statistics.assert_is_rational(dask.compute(*moments, scheduler="sync"), lines)


@pytest.mark.parametrize("name", test_weights.WEIGHTED)
@given(st.data(), ar.shapes(1, 3, 150))
def test_weighted_reductions(name, data, shape):
    x, options = data.draw(test_statistics.with_gaps(name, shape, dtypes_of(name)))
    weights = random([data.draw(st.sampled_from([1, n])) for n in shape], "u1") % 4
    given_weights = data.draw(chunked(weights) | st.just(weights))
    results = as_tuple(getattr(fastnn, name)(data.draw(chunked(x)), weights=given_weights, **options))
    test_weights.check(tuple(map(computed, results)), name, x, weights, **options)


@given(st.data(), ar.shapes(0, 3, 150), st.sampled_from([0.3, [0.3], [1, 0, 0.5]]))
def test_quantiles(data, shape, q):
    x, options = data.draw(test_statistics.with_gaps("reduce_quantile", shape, ["f4", "f8", "i2"]))
    lazy = fastnn.reduce_quantile(data.draw(chunked(x)) if shape else da.from_array(x), q, **options)
    assert_same(computed(lazy), np.asarray(fastnn.reduce_quantile(x, q, **options)))


def test_the_advice_for_masked_weights_leaves_their_values_out():
    x, weights = da.from_array(np.array([9.0, 4, 10]), 2), da.from_array(np.ma.masked_equal([5, 1, 2], 5), 2)
    with pytest.raises(TypeError, match=r"pass da.ma.filled\(weights, 0\)"):
        fastnn.reduce_mean(x, weights=weights)
    assert fastnn.reduce_mean(x, weights=da.ma.filled(weights, 0)).compute() == 8


def test_gathering_slices_keeps_chunks_small():
    frames = da.zeros((400, 4000, 4000), chunks=(1, -1, -1))
    largest = max(math.prod(block) for block in itertools.product(*fastnn.reduce_median(frames, 0).chunks))
    assert 400 * largest * 8 <= 4000 * 4000 * 8


def test_a_pair_reads_each_chunk_once():
    reads = []
    x = da.ones((8, 8), chunks=4).map_blocks(lambda chunk: reads.append(1) or chunk, meta=np.ones((0, 0)))
    dask.compute(*fastnn.reduce_moments(x, 0), scheduler="sync")
    assert len(reads) == 4


def test_xarray_stays_lazy_or_is_warned():
    xarray, values = pytest.importorskip("xarray"), random((12, 5), "f8")
    values[::5, 1:3] = np.nan
    array = xarray.DataArray(values, dims=("time", "place"))
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed")):
        lazy = array.chunk(time=5).reduce(fastnn.reduce_std, "time", skipna=True)
        with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"\.reduce\(fastnn.reduce_std"):
            fastnn.reduce_std(array.chunk(time=5), 0)
    for result in lazy.compute(), array.reduce(fastnn.reduce_std, "time", skipna=True):
        xarray.testing.assert_allclose(result, array.std("time"), rtol=1e-13)
    with pytest.warns(UserWarning, match="computed in full") as warned:
        assert_same(fastnn.reduce_max(array.chunk(time=5), 0), values.max(0))
    assert [warning.filename for warning in warned] == [__file__]


def test_partial_results_stay_wide_and_scaled():
    halves = da.from_array(np.float16([60000] * 300 + [-60000] * 300 + [1]), 7)
    assert computed(fastnn.reduce_sum(halves)) == 1
    assert computed(fastnn.reduce_sum(da.from_array(np.float32([2**24] + [1] * 1000), 1))) == 16778216
    assert computed(fastnn.reduce_euclidean_norm(da.from_array(np.float16([3000, 4000]), 1))) == 5000
    assert computed(fastnn.reduce_euclidean_norm(da.from_array(np.array([3e200, 4e200]), 1))) == pytest.approx(5e200)
    assert computed(fastnn.reduce_mean(da.full(1000, 200, dtype="u1", chunks=7))) == 200
    assert computed(fastnn.reduce_mean(da.full(12, 1e308, chunks=3))) == 1e308


@pytest.mark.parametrize(
    ("values", "chunks", "product"),
    [
        (np.arange(400.0), 200, 0),
        (np.arange(400, dtype="f4"), 200, 0),
        (np.arange(400) * 1j, 200, 0),
        (np.float32([2.0**100] * 40 + [2.0**-100] * 40 + [-3]), 40, -3),
        (np.array([2.0**600, 2.0**-600]).repeat(30), 1, 1),
        (np.array([1e300] * 4), 2, np.inf),
        (np.array([0, np.inf, 2, 2]), 1, np.nan),
    ],
)
def test_partial_products_keep_their_exponent(values, chunks, product):
    np.testing.assert_array_equal(computed(fastnn.reduce_prod(da.from_array(values, chunks))), product)


@pytest.mark.parametrize("name", [name for name in REDUCTIONS if name in OPERATIONS])
def test_numpys_highest_rank(name):
    x = random((4, 3) + (1,) * (ar.HIGHEST_RANK - 2), "f8")
    lazy = getattr(fastnn, name)(da.from_array(x, (2, *x.shape[1:])), 0, keepdims=True)
    np.testing.assert_allclose(lazy.compute().ravel(), getattr(fastnn, name)(x, 0).ravel(), rtol=1e-14)


def test_query_planning_is_refused_by_name():
    code = """
        import dask.array as da, fastnn
        try:
            fastnn.reduce_sum(da.ones(4, chunks=2))
        except TypeError as error:
            print(error)
    """
    assert "array.query-planning is not supported" in output(code, DASK_ARRAY__QUERY_PLANNING="True")


def test_empty_arrays():
    assert computed(fastnn.reduce_prod(da.ones((0, 3)), 0)).tolist() == [1, 1, 1]
    assert [computed(one).shape for one in fastnn.reduce_moments(da.ones((0, 3)), 0)] == [(3,)] * 2
    assert computed(fastnn.lrn(da.ones((0, 64, 90, 90), chunks=-1), axis=1)).shape == (0, 64, 90, 90)


@pytest.mark.parametrize("name", OPERATIONS)
def test_building_computes_nothing_and_keys_are_deterministic(name):
    def build(seed):
        return bind(name, da.from_array(random(SHAPE, seed=seed), (2, 3, 2, 5)), lambda a: da.from_array(a, 3))()

    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed")):
        first, again, other = build(0), build(0), build(1)
    assert set(first.dask) == set(again.dask)
    assert first.name != other.name


def test_different_arguments_give_different_keys():
    x = da.ones((8, 8), chunks=4)
    results = [
        fastnn.lrn(x, axis=0),
        fastnn.lrn(x, axis=1),
        fastnn.lrn(x, axis=1, beta=1),
        fastnn.lrn(x, axis=1, dtype="f4"),
    ]
    results += [fastnn.fractional_max_pool(x, fastnn.Regions([[0, cut, 4, 8]], axis=0)) for cut in (1, 2)]
    results += [fastnn.reduce_sum(x, 0), fastnn.reduce_sum(x, 1), fastnn.reduce_sum(x, 1, keepdims=True)]
    results += [fastnn.reduce_var(x, **more) for more in ({}, {"ddof": 1}, {"skipna": True}, {"where": x > 0})]
    results += [*fastnn.reduce_moments(x), *fastnn.reduce_minmax(x), fastnn.reduce_var(x, where=x > 1)]
    assert len({result.name for result in results}) == len(results)


def spy_on_calls(monkeypatch, note):
    class Spy(CpuBackend):
        def prepare(self, plan):
            kernel = super().prepare(plan)
            return lambda *arrays: notes.append(note(arrays)) or kernel(*arrays)

    notes = []
    monkeypatch.setitem(BACKENDS, np.ndarray, Spy())
    return notes


def test_a_long_axis_is_never_gathered(monkeypatch):
    longest = spy_on_calls(monkeypatch, lambda inputs: inputs[0].size)
    x, regions = da.ones(2000, chunks=50), fastnn.fractional_regions((2000,), 1.5, axis=0, overlapping=True)
    pooled = fastnn.fractional_max_pool(fastnn.lrn_grad(x, x, 9, axis=0), regions)
    computed(fastnn.reduce_sum(fastnn.fractional_max_pool_grad(pooled, x, regions)))
    assert 50 < max(longest) <= 66


def test_tasks_use_one_thread(monkeypatch):
    seen, before = spy_on_calls(monkeypatch, lambda _: fastnn.get_num_threads()), fastnn.get_num_threads()
    lazy = fastnn.lrn(da.ones((8, 8), chunks=4), axis=0)
    lazy.compute(scheduler="threads"), lazy.compute(scheduler="sync")
    assert (set(seen), fastnn.get_num_threads()) == ({1}, before)


def test_chunks_on_the_gpu_take_a_numpy_operand():
    x = random((6, 8))
    with emulated() as gpu:
        lazy = fastnn.bias_add(da.from_array(gpu.put(x), (3, 8), asarray=False), x[0], axis=1)
        chunk = lazy.blocks[1].compute(scheduler="sync")
        assert_same(gpu.get(chunk), x[3:] + x[0])
        assert type(lazy._meta) is type(chunk)


@pytest.mark.sampled
@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
@pytest.mark.parametrize("has_gaps", [False, True])
def test_emulated_chunks_hand_on_their_states(name, dtype, has_gaps):
    """In more chunks than one task joins, and one chunk in several slices."""
    x, function = suited_to(name)(random((5, 2100), dtype)), getattr(fastnn, name)
    where = {"where": random(x.shape, bool)} if has_gaps else {}
    with emulated() as gpu:
        lazy = da.from_array(gpu.put(x.T), ((2000, *[10] * 10), 3), asarray=False)
        lazy_where = {key: da.from_array(gpu.put(mask.T), lazy.chunks, asarray=False) for key, mask in where.items()}
        results = as_tuple(function(lazy, 0, **lazy_where))
        first_chunks = [gpu.get(one.blocks[0].compute(scheduler="sync")) for one in results]
    for actual, expected in zip(first_chunks, as_tuple(function(x, 1, **where)), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual[:3], expected[:3], rtol=2e-7 if dtype == "f4" else 1e-12)


def test_bad_arguments_raise_at_the_call():
    x = da.ones((4, 6), chunks=2)
    with pytest.raises(TypeError, match="out must be None"):
        fastnn.lrn(x, axis=0, out=np.ones((4, 6)))
    with pytest.raises(ValueError, match="chunk sizes"):
        fastnn.reduce_sum(x[x > 0])
    with pytest.raises(ValueError, match="size=0"):
        fastnn.lrn(x, 0, axis=0)
    with pytest.raises(ValueError, match="must fit"):
        fastnn.bias_add(x.astype("u1"), [300] * 4, axis=0)
    with pytest.raises(TypeError, match="masked"):
        fastnn.lrn(da.ma.masked_less(x, 0), axis=0)


def test_a_cluster_that_loses_a_worker_gives_the_same_bits(tmp_path):
    def read(chunk, block_id):
        while not any(block_id) and not killed.exists():  # so the job cannot end first
            time.sleep(0.01)
        return chunk

    distributed = pytest.importorskip("distributed")
    values, killed = random((60, 40, 40)), tmp_path / "killed"
    regions = fastnn.fractional_regions(values.shape, 1.44, axis=(0, 1), overlapping=True, rng=0)
    x = da.from_array(values, (2, 20, 40)).map_blocks(read, meta=values[:0])
    job = fastnn.reduce_mean(fastnn.fractional_max_pool(fastnn.lrn(x, 5, axis=(0, 1)), regions), 0)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        pids, future = client.run(os.getpid), client.compute(job)
        while not (holders := [worker for worker, keys in client.has_what().items() if len(keys) > 1]):
            time.sleep(0.01)
        os.kill(pids[holders[0]], signal.SIGKILL)
        assert not future.done()
        killed.touch()
        result = future.result(timeout=120)
    ar.assert_same_bits(result, job.compute(scheduler="threads"))
    expected = _reference.fractional_max_pool(_reference.lrn(values, 5, axis=(0, 1)), regions).mean(0)
    np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["reduce_mean", "lrn_grad"])
def test_an_operand_that_is_broadcast_is_not_expanded(name):
    x, plane = da.ones((200, 500, 500), dtype="f4", chunks=(4, -1, -1)), random((500, 500), bool)
    other = np.broadcast_to(plane, x.shape)
    calls = {
        "reduce_mean": lambda: fastnn.reduce_mean(x, 0, where=other),
        "lrn_grad": lambda: fastnn.lrn_grad(other, x, 1, axis=1, alpha=0)[0],
    }
    assert peak_bytes(calls[name]) < other.size // 10
    assert_same(computed(calls[name]()), np.where(plane, 1, np.nan if name == "reduce_mean" else 0).astype("f4"))


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("actual", ["f8", "i2"])
def test_a_chunk_counts_as_of_the_declared_dtype(name, actual):
    x = (random((3, 5, 4, 7)) * 3).round()
    lazy = da.from_array(x.astype(actual), 3).map_blocks(np.copy, meta=x[:0])
    np.testing.assert_allclose(computed(bind(name, lazy)()), bind(name, x)(), atol=1e-5, rtol=1e-6)


def test_a_chunk_that_the_declared_dtype_cannot_hold():
    lazy = da.from_array(np.array([0.5, 1.5])).map_blocks(np.copy, dtype=int)
    with pytest.raises(TypeError, match="declared as int"):
        fastnn.reduce_sum(lazy).compute()


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_full_reduction_gives_a_scalar(name):
    results = as_tuple(getattr(fastnn, name)(da.ones((4, 4), chunks=2)))
    assert all(isinstance(one.compute(), np.generic) for one in results)
    assert isinstance(fastnn.reduce_sum(da.ones(0)).compute(), np.float64)
