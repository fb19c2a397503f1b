"""Devices, streams, graphs, uploads and caches, on the emulator."""

import gc
import itertools
import weakref

import numpy as np
import pytest
from arrays import assert_same, assert_same_bits, laid_out, random
from devices import emulated
from operations import OPERATIONS, bind
from test_lrn import without_room

import fastnn
from fastnn import _gpu, _reference
from fastnn._gpu import pool, variants
from gpu.emulator import DeviceArray


@pytest.fixture
def gpu():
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


def placed(gpu, values, order, offset):
    """On the device, with its axes in this order and so many elements past an aligned address."""
    memory = gpu.driver.empty((values.size + offset,), values.dtype)[offset:]
    array = memory.reshape([values.shape[axis] for axis in order]).transpose(np.argsort(order))
    array[...] = values
    return array


@pytest.mark.parametrize("name", ["bias_add", "lrn", "reduce_sum", "fractional_max_pool"])
def test_a_repeated_call_follows_its_arrays_addresses_and_layouts(gpu, name):
    places = [((0, 1, 2, 3), 0), ((0, 2, 3, 1), 0), ((0, 1, 2, 3), 1)]
    x, arguments, keywords = (x := random((2, 4, 4, 4))), *OPERATIONS[name](x)

    def call(on_device, put, **out):
        given = [on_device if one is x else put(one) if isinstance(one, np.ndarray) else one for one in arguments]
        return getattr(fastnn, name)(*given, **keywords, **out)

    for step, (place, out_place) in enumerate(2 * list(itertools.product(places, [None, *places]))):
        expected = call(x + step, np.asarray)
        order, offset = out_place or place
        out = out_place and placed(gpu, 0 * expected, [axis for axis in order if axis < expected.ndim], offset)
        result = call(placed(gpu, x + step, *place), gpu.put, out=out)
        np.testing.assert_allclose(gpu.get(result), expected, rtol=1e-5, atol=1e-5)


def test_a_repeated_call_is_neither_bound_nor_transposed_again(gpu, monkeypatch):
    x, where = gpu.put(random((3, 4, 5)).T), gpu.put(random(3) > 0)
    first = fastnn.reduce_minmax(x, 1, where=where)
    fastnn.reduce_minmax(x, 1, where=where, out=first)
    monkeypatch.setattr(DeviceArray, "transpose", None), monkeypatch.setattr(_gpu.Launches, "bound", None)
    assert fastnn.reduce_minmax(x, 1, where=where, out=first) is first


@pytest.mark.parametrize("shift", [-16, -12, -4, 0, 4, 12, 16])
def test_a_repeated_call_still_minds_an_overlap(gpu, shift):
    values, memory = random(64), gpu.driver.empty((64,), np.dtype("f4"))
    x, out = memory[16:32], memory[16 + shift : 32 + shift]
    for call in (
        lambda x, **out: fastnn.lrn(x, axis=0, alpha=1, **out),
        lambda x, **out: fastnn.bias_add(x, x[::-1], axis=0, **out),
        lambda x, **out: fastnn.bias_add(x, x * 2, axis=0, **out),
    ):
        memory[...] = values
        expected = call(x, out=memory[48:]).copy()
        assert_same_bits(call(x, out=out), expected)
    pair = memory[:4], memory[4:8]
    fastnn.reduce_minmax(x.reshape(4, 4), 0, out=pair)
    with pytest.raises(ValueError, match="overlap"):
        fastnn.reduce_minmax(x.reshape(4, 4), 0, out=(pair[0], pair[0]))


def test_regions_are_uploaded_once_for_each_device(gpu):
    regions, x = fastnn.fractional_regions((9, 9), 1.5, axis=(0, 1), rng=0), random((9, 9))
    for ordinal in (0, 0, 1, 0, 1):
        y = fastnn.fractional_max_pool(on(ordinal, x), regions)
        fastnn.fractional_max_pool_grad(y, on(ordinal, x.T), regions)
    assert gpu.driver.uploads == 2


@pytest.mark.parametrize("cells", [8, 30, 200])
@pytest.mark.parametrize("axis", [(0, 1, 2), (1,), (0, 3)])
def test_winners_are_stored_in_parts(gpu, monkeypatch, cells, axis):
    monkeypatch.setattr(pool, "MOST_WINNERS", cells)
    x = random((7, 6, 5, 9), "f8")
    regions = fastnn.fractional_regions(x.shape, 1.5, axis=axis, overlapping=True, rng=0)
    grad = random(regions.output_shape(x.shape))
    dx = fastnn.fractional_max_pool_grad(gpu.put(grad), gpu.put(x), regions)
    assert_same(gpu.get(dx), _reference.fractional_max_pool_grad(grad, x, regions))


def test_each_stream_has_its_own_regions_and_a_graph_keeps_them(gpu, monkeypatch):
    regions, x, tables = fastnn.Regions([[0, 2, 4]], axis=0), gpu.put(random(4)), []
    monkeypatch.setattr(gpu.driver, "launch", lambda *given: tables.append(weakref.ref(given[4][4])))
    gpu.driver.streams.capturing.add(2)
    for gpu.driver.stream in (0, 1, 1, 2):
        fastnn.fractional_max_pool(x, regions)
    assert gpu.driver.uploads == 2
    assert tables[0]() is tables[3]() is not tables[1]() is tables[2]()
    del regions
    gc.collect()
    assert [table() is None for table in tables] == [False, True, True, False]


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("layout", ["c", "misaligned"])
def test_a_graph_owns_its_scratch_and_frees_it(gpu, monkeypatch, name, layout):
    call = bind(name, gpu.put(laid_out(random((2, 5, 700, 3)), layout)), gpu.put)
    expected, empty, allocations = call(), gpu.driver.empty, []

    def noted(shape, dtype):
        array = empty(shape, dtype)
        allocations.append((gpu.driver.in_graph, weakref.ref(array)))
        return array

    monkeypatch.setattr(gpu.driver, "empty", noted)
    gpu.driver.streams.capturing.add(gpu.driver.stream)
    assert_same_bits(result := call(), expected)
    (result_is_in_graph, first), *scratch = allocations
    assert (result_is_in_graph, first().ctypes.data) == (False, result.ctypes.data)
    assert [(in_graph, array()) for in_graph, array in scratch] == [(True, None)] * max(len(scratch), layout != "c")


def test_a_window_too_large_for_scratch_frees_its_tables_at_once(gpu, monkeypatch):
    empty, arrays, x = gpu.driver.empty, [], gpu.put(random(900))
    monkeypatch.setattr(gpu.driver, "empty", lambda *given: (a := empty(*given), arrays.append(weakref.ref(a)))[0])
    gc.disable()
    try:
        with without_room(10_000):
            fastnn.lrn_grad(x, x, 201, axis=0)
        assert len(arrays) > 10
        assert not any(array() is not None for array in arrays)
    finally:
        gc.enable()


def test_builds_are_cached_on_disk_if_it_is_writable(tmp_path, monkeypatch):
    def binary(architecture):
        return variants.cached_binary(
            variants.variant("map.cu", variants.Storage()), architecture, "12", compile
        ).read_bytes()

    def compile(source, name, options):
        compiled.append(name)
        return str(len(compiled)).encode(), ""

    compiled = []
    monkeypatch.setenv("FASTNN_CACHE_DIR", str(tmp_path))
    assert [binary("sm_80"), binary("sm_80"), binary("sm_90")] == [b"1", b"1", b"2"]
    monkeypatch.setenv("FASTNN_CACHE_DIR", str(next(tmp_path.iterdir())))  # a file
    assert binary("sm_80") == b"3"
