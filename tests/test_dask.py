import os
import signal
import time

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, assert_within, exact, random
from devices import emulated
from hypothesis import given
from hypothesis import strategies as st
from operations import OPERATIONS, bind

import fastnn
from fastnn import _reference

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
    check(data, fastnn.bias_add, x, random(shape[axis[0]], dtype), axis=axis[0])
    check(data, fastnn.bias_add_grad, x, axis=axis[0])


@given(st.data(), SHAPES, DTYPES)
def test_pooling(data, shape, dtype):
    x, regions = random(shape, "f4").round().astype(dtype), data.draw(ar.regions(shape))
    grad = random(regions.output_shape(shape), dtype, 1)
    check(data, fastnn.fractional_max_pool, x, regions=regions)
    check(data, fastnn.fractional_avg_pool, x, regions=regions)
    check(data, fastnn.fractional_max_pool_grad, grad, x, regions=regions)
    check(data, fastnn.fractional_avg_pool_grad, grad, regions=regions)


@given(
    st.data(), ar.shapes(0, 3, 150), st.sampled_from([name for name in OPERATIONS if "reduce" in name]), st.booleans()
)
def test_reductions(data, shape, name, keepdims):
    dtypes = ar.FLOATS + ar.INTEGERS[:1] + ar.BOOL + ar.COMPLEX[1:] * (name[7:] not in ("min", "max"))
    x = random(shape, data.draw(st.sampled_from(dtypes)))
    check(data, getattr(fastnn, name), x, axis=data.draw(st.none() | ar.axes(len(shape), 0)), keepdims=keepdims)


def test_partial_results_stay_wide_and_scaled():
    halves = da.from_array(np.float16([60000] * 300 + [-60000] * 300 + [1]), 7)
    assert computed(fastnn.reduce_sum(halves)) == 1
    assert computed(fastnn.reduce_sum(da.from_array(np.float32([2**24] + [1] * 1000), 1))) == 16778216
    assert computed(fastnn.reduce_euclidean_norm(da.from_array(np.float16([3000, 4000]), 1))) == 5000
    assert computed(fastnn.reduce_euclidean_norm(da.from_array(np.array([3e200, 4e200]), 1))) == pytest.approx(5e200)
    assert computed(fastnn.reduce_mean(da.full(1000, 200, dtype="u1", chunks=7))) == 200
    assert computed(fastnn.reduce_mean(da.full(12, 1e308, chunks=3))) == 1e308


def test_empty_arrays():
    assert computed(fastnn.reduce_prod(da.ones((0, 3)), 0)).tolist() == [1, 1, 1]
    assert computed(fastnn.lrn(da.ones((0, 3)), axis=1)).shape == (0, 3)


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
    assert len({result.name for result in results}) == len(results)


def test_a_long_axis_is_never_gathered(monkeypatch):
    longest, launch = [], fastnn._cpu.CPU.launch
    monkeypatch.setattr(
        fastnn._cpu.CPU, "launch", lambda plan, inputs, out: longest.append(inputs[0].size) or launch(plan, inputs, out)
    )
    x, regions = da.ones(2000, chunks=50), fastnn.fractional_regions((2000,), 1.5, axis=0, overlapping=True)
    pooled = fastnn.fractional_max_pool(fastnn.lrn_grad(x, x, 9, axis=0), regions)
    computed(fastnn.reduce_sum(fastnn.fractional_max_pool_grad(pooled, x, regions)))
    assert 50 < max(longest) <= 66


def test_tasks_use_one_thread(monkeypatch):
    seen, lrn = set(), fastnn.lrn
    lazy, before = lrn(da.ones((8, 8), chunks=4), axis=0), fastnn.get_num_threads()
    monkeypatch.setattr(fastnn, "lrn", lambda *a, **k: seen.add(fastnn.get_num_threads()) or lrn(*a, **k))
    lazy.compute(scheduler="threads"), lazy.compute(scheduler="sync")
    assert (seen, fastnn.get_num_threads()) == ({1}, before)


def test_chunks_on_the_gpu_take_a_numpy_operand():
    x = random((6, 8))
    with emulated() as gpu:
        lazy = fastnn.bias_add(da.from_array(gpu.put(x), (3, 8), asarray=False), x[0], axis=1)
        chunk = lazy.blocks[1].compute(scheduler="sync")
        assert_same(gpu.get(chunk), x[3:] + x[0])
        assert type(lazy._meta) is type(chunk)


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
        fastnn.reduce_sum(da.ma.masked_less(x, 0))


def test_a_cluster_that_loses_a_worker_gives_the_same_bits():
    distributed = pytest.importorskip("distributed")
    values = random((60, 40, 40))
    regions = fastnn.fractional_regions(values.shape, 1.44, axis=(0, 1), overlapping=True, rng=0)
    x = da.from_array(values, (2, 20, 40)).map_blocks(lambda chunk: time.sleep(0.03) or chunk, meta=values[:0])
    job = fastnn.reduce_mean(fastnn.fractional_max_pool(fastnn.lrn(x, 5, axis=(0, 1)), regions), 0)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        victim, pid = next(iter(client.run(os.getpid).items()))
        future = client.compute(job)
        while not client.has_what()[victim]:
            time.sleep(0.01)
        os.kill(pid, signal.SIGKILL)
        assert not future.done()
        result = future.result(timeout=120)
    ar.assert_same_bits(result, job.compute(scheduler="threads"))
    expected = _reference.fractional_max_pool(_reference.lrn(values, 5, axis=(0, 1)), regions).mean(0)
    np.testing.assert_allclose(result, expected, atol=1e-6)
