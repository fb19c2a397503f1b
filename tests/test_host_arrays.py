"""What counts as an array on the host, and how much memory a call takes."""

import array
import tracemalloc

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, random
from operations import OPERATIONS, bind

import fastnn

X = random((3, 9))


class WithArray:
    def __array__(self, dtype=None, copy=None):
        return X


class WithDlpack:
    __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__


@pytest.mark.parametrize("x", [WithArray(), WithDlpack(), memoryview(X), X.view(np.recarray)])
def test_host_objects_give_numpy(x):
    y = fastnn.lrn(x, axis=1)
    assert type(y) is np.ndarray
    assert_same(y, fastnn.lrn(X, axis=1))


@pytest.mark.parametrize("x", [[1, 2], (1, 2), range(1, 3), array.array("i", [1, 2]), b"\1\2"])
def test_sequences_and_buffers(x):
    assert fastnn.bias_add(x, [1, 1], axis=0).tolist() == [2, 3]


@pytest.mark.parametrize("x", [np.ma.array(X), X.astype(object), X.astype("U4"), np.zeros(X.shape, "M8[s]"), None])
def test_other_things_are_type_errors(x):
    with pytest.raises(TypeError, match=r"^x "):
        fastnn.lrn(x, axis=1)


def test_out_must_be_writable_and_unmasked():
    with pytest.raises(ValueError, match="read-only"):
        fastnn.lrn(X, axis=1, out=np.frombuffer(X.tobytes(), "f4").reshape(X.shape))
    with pytest.raises(TypeError, match="masked"):
        fastnn.lrn(X, axis=1, out=np.ma.array(X.copy()))


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_lean(call, x):
    assert peak_of(call) < 2**24 + x.nbytes / 20


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("order", ["C", "F"])
def test_dense_input_is_not_copied(name, order):
    x = np.ones((8, 96, 128, 128), "f2", order)
    call = bind(name, x)
    out = np.empty_like(call(), order="C")
    assert_lean(lambda: call(out=out), x)


def test_a_read_only_file_is_not_copied(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4096, 2048), "f4"))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_lean(lambda: assert_same(fastnn.bias_add_grad(x, axis=1), np.full(2048, 4096, "f4")), x)


def test_bias_in_place_and_conversions_need_no_copy():
    frames, x = np.ones((40, 1024, 1024), "u1"), np.ones((40, 1024, 1024), "f4")
    assert_lean(lambda: fastnn.bias_add(x, np.ones(40), axis=0, out=x), x)
    assert_lean(lambda: fastnn.lrn(frames, 9, axis=(1, 2), dtype="f4", out=x), frames)


@pytest.mark.parametrize("dtype", ["f2", ar.bfloat16])
def test_one_huge_cell_needs_little_scratch(dtype):
    x, regions = np.ones((4096, 4096), dtype), fastnn.Regions([[0, 4096]] * 2, axis=(0, 1))
    out = np.empty_like(x)
    assert_lean(lambda: fastnn.fractional_avg_pool(x, regions), x)
    assert_lean(lambda: fastnn.fractional_max_pool_grad(x[:1, :1], x, regions, out=out), x)
