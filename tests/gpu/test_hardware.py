"""What only a real GPU can show."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import assert_same_bits, random
from devices import cuda
from operations import OPERATIONS, bind

import fastnn


@pytest.fixture(scope="module")
def cupy():
    with cuda() as device:
        yield device.cupy


@pytest.fixture(autouse=True)
def leave_memory_to_other_workers(cupy):
    yield
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_agrees_with_the_cpu(cupy, name):
    x = random((8, 64, 50, 72))
    np.testing.assert_allclose(bind(name, cupy.asarray(x), cupy.asarray)().get(), bind(name, x)(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("lrn", [{}, None], ids=["alexnet", "without lrn"])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize(("shape", "axis", "pooled"), [((8, 96, 55, 55), 1, (2, 3)), ((8, 55, 55, 96), 3, (1, 2))])
def test_a_block_agrees_with_the_cpu(cupy, shape, axis, pooled, dtype, lrn):
    x, bias, tolerance = random(shape, dtype), random(96, dtype), 1e-5 if dtype == "f4" else 2e-3
    steps = {"axis": axis, "lrn": lrn, "regions": fastnn.regular_regions(shape, 2, axis=pooled, overlapping=True)}
    on_gpu = cupy.asarray(x), cupy.asarray(bias)
    y, winners = fastnn.epilogue(*on_gpu, **steps, return_winners=True)
    np.testing.assert_allclose(y.get(), fastnn.epilogue(x, bias, **steps), rtol=tolerance, atol=tolerance)
    expected = fastnn.epilogue_grad(y.get(), x, bias, **steps, winners=winners.get())
    for given in winners, None:
        for result, one in zip(fastnn.epilogue_grad(y, *on_gpu, **steps, winners=given), expected, strict=True):
            np.testing.assert_allclose(result.get(), one, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", OPERATIONS)
def test_work_is_ordered_on_the_current_stream(cupy, name):
    values = random((8, 64, 50, 70))
    expected = bind(name, cupy.asarray(values), cupy.asarray)().get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, source, ballast = cupy.zeros(values.shape, "f4"), cupy.asarray(values), cupy.ones(1 << 27, "f4")
        call = bind(name, x, cupy.asarray)
        for _ in range(100):
            ballast += 1  # keeps the stream busy, so a launch on any other would find zeros in x
        x[...] = source
        result = call()
        assert not stream.done, "the call waited for the GPU"
        assert_same_bits(result.get(), expected)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_captured_call_touches_no_memory_of_the_pool(cupy, name):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        call = bind(name, cupy.asarray(random((4, 20, 3000, 7))), cupy.asarray)
        expected = call().get()
        out = cupy.zeros(expected.shape, expected.dtype)
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        call(out=out)
        graph = stream.end_capture()
        others = [cupy.full(1 << size, 7, "u1") for size in range(9, 24) for _ in range(4)]
        graph.launch(stream), graph.launch(stream)
        assert_same_bits(out.get(), expected)
        assert all((other == 7).all() for other in others)


def test_a_new_threads_first_use_of_cuda_may_be_a_repeated_call(cupy):
    x, out = cupy.ones((8, 16), "f4"), cupy.zeros(16, "f4")
    fastnn.reduce_sum(x, 0, out=out)
    x += 1
    with ThreadPoolExecutor(1) as thread:
        thread.submit(fastnn.reduce_sum, x, 0, out=out).result()
    np.testing.assert_array_equal(out.get(), 16)


@pytest.fixture
def torch(cupy):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch


def test_a_tensor_on_a_side_stream_may_change_right_after_the_call(cupy, torch):
    values, ballast = random((8, 64, 50, 70)), cupy.ones(1 << 27, "f4")
    expected = fastnn.lrn(cupy.asarray(values), axis=1).get()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.as_tensor(values, device="cuda")
        for _ in range(100):
            ballast += 1  # keeps CuPy's stream busy
        y = fastnn.lrn(x, axis=1)
        x.add_(1)
    assert_same_bits(y.get(), expected)


@pytest.mark.parametrize("name", OPERATIONS)
def test_pytorchs_graph_captures_a_call(cupy, torch, name):
    values, graph = random((4, 20, 300, 7)), torch.cuda.CUDAGraph()
    x = torch.zeros(values.shape, device="cuda")
    arguments, keywords = OPERATIONS[name](values)

    def on_gpu(one):
        return x if one is values else cupy.asarray(one) if isinstance(one, np.ndarray) else one

    arguments, keywords = list(map(on_gpu, arguments)), {key: on_gpu(one) for key, one in keywords.items()}
    getattr(fastnn, name)(*arguments, **keywords)
    with torch.cuda.graph(graph):
        y = getattr(fastnn, name)(*arguments, **keywords)
    x.copy_(torch.as_tensor(values))
    graph.replay(), graph.replay()
    torch.cuda.synchronize()
    assert_same_bits(y.get(), getattr(fastnn, name)(*arguments, **keywords).get())


def test_a_tensor_that_is_dropped_at_once_is_still_read(cupy, torch):
    with cupy.cuda.Stream(non_blocking=True):
        ballast = cupy.ones(1 << 27, "f4")
        for _ in range(100):
            ballast += 1
        total = fastnn.reduce_sum(torch.ones(1 << 20, device="cuda"))
        torch.zeros(1 << 20, device="cuda")  # would take the same memory, on a stream that is idle
        assert total.get() == 1 << 20


def test_more_than_two_to_the_31_elements(cupy):
    if cupy.cuda.Device().mem_info[0] < 14 << 30:
        pytest.skip("needs 14 GiB of free GPU memory")
    x = cupy.zeros(((1 << 25) + 2, 64), "f2")
    x[-2:] = cupy.asarray(random((2, 64), "f2"))
    end, regions = x[-2:].copy(), fastnn.Regions([range(0, 65, 2)], axis=1)
    for call in (
        lambda a: fastnn.lrn(a, axis=1),
        lambda a: fastnn.moving_max(a, 9, axis=1),
        lambda a: fastnn.bias_add(a, end[0], axis=1),
        lambda a: fastnn.fractional_max_pool(a, regions),
        lambda a: fastnn.fractional_max_pool_grad(fastnn.fractional_avg_pool(a, regions), a, regions),
        lambda a: fastnn.reduce_sum(a, 1),
        lambda a: fastnn.reduce_median(a, 1),
        lambda a: fastnn.layer_norm(a, end[0], axis=1),
    ):
        assert_same_bits(call(x)[-2:].get(), call(end).get())
    assert_same_bits(fastnn.bias_add_grad(x, axis=1).get(), fastnn.bias_add_grad(end, axis=1).get())


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_other_libraries_arrays_enter_without_a_copy(cupy, library):
    module = pytest.importorskip(library)
    if not (module.cuda.is_available() if library == "torch" else module.default_backend() == "gpu"):
        pytest.skip(f"this {library} has no CUDA")
    x = module.ones((1024, 1024), device="cuda") if library == "torch" else module.numpy.ones((1024, 1024), "f4")
    before = cupy.get_default_memory_pool().used_bytes()
    _, view = fastnn._devices.adopt("x", x)
    assert cupy.get_default_memory_pool().used_bytes() == before
    assert isinstance(view, cupy.ndarray)
    np.testing.assert_array_equal(fastnn.reduce_sum(x, 0).get(), 1024)


def test_tensorflows_tensors_enter(cupy):
    tf = pytest.importorskip("tensorflow")
    if not tf.config.list_physical_devices("GPU"):
        pytest.skip("this tensorflow has no CUDA")
    with tf.device("GPU:0"):
        x = tf.ones((1024, 1024)) * 2
    np.testing.assert_array_equal(fastnn.reduce_sum(x, 0).get(), 2048)
