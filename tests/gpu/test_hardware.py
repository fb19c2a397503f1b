"""What only a real GPU can show."""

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


def test_the_bias_gradient_can_be_captured(cupy):
    fastnn.bias_add_grad(cupy.ones((3, 3), "f4"), axis=0)  # compiles
    with cupy.cuda.Stream(non_blocking=True) as stream:
        grad, out = cupy.ones((37, 1001), "f4"), cupy.zeros(37, "f4")
        stream.begin_capture()
        fastnn.bias_add_grad(grad, axis=0, out=out)
        stream.end_capture().launch(stream)
        assert out.get().tolist() == [1001] * 37


def test_more_than_two_to_the_31_elements(cupy):
    if cupy.cuda.Device().mem_info[0] < 14 << 30:
        pytest.skip("needs 14 GiB of free GPU memory")
    x = cupy.zeros(((1 << 25) + 2, 64), "f2")
    x[-2:] = cupy.asarray(random((2, 64), "f2"))
    end, regions = x[-2:].copy(), fastnn.Regions([range(0, 65, 2)], axis=1)
    for call in (
        lambda a: fastnn.lrn(a, axis=1),
        lambda a: fastnn.bias_add(a, end[0], axis=1),
        lambda a: fastnn.fractional_max_pool(a, regions),
        lambda a: fastnn.fractional_max_pool_grad(fastnn.fractional_avg_pool(a, regions), a, regions),
        lambda a: fastnn.reduce_sum(a, 1),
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
    _, view = fastnn._dispatch.adopt("x", x)
    assert cupy.get_default_memory_pool().used_bytes() == before
    assert isinstance(view, cupy.ndarray)
    np.testing.assert_array_equal(fastnn.reduce_sum(x, 0).get(), 1024)
