"""What counts as an array on the host."""

import array
import mmap

import numpy as np
import pytest
from arrays import assert_same, random
from interpreters import needs_linux, needs_plain_malloc
from test_views import peak_bytes

import fastnn

X = random((3, 9))


class WithArray:
    def __array__(self, dtype=None, copy=None):
        return X


class WithDlpack:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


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


def by_memmap(path):
    return np.memmap(path, "f4", "r+")


def by_mmap(path):
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), "f4")


def by_strides(path):
    return np.lib.stride_tricks.as_strided(by_memmap(path))


def by_dlpack(path):
    return np.from_dlpack(by_memmap(path))


@pytest.mark.parametrize(("shift", "size"), [(0, 60_000), (3, 60_000), (4000, 60_000), (4000, 1_200_000)])
@pytest.mark.parametrize("mapped", [by_memmap, by_mmap, by_strides, pytest.param(by_dlpack, marks=needs_linux)])
def test_out_may_be_another_map_of_the_inputs_file(tmp_path, shift, size, mapped):
    values = random(size + shift)
    values.tofile(tmp_path / "x")
    (tmp_path / "link").hardlink_to(tmp_path / "x")
    x = mapped(tmp_path / "x")[:size].reshape(20, -1)
    out = np.memmap(tmp_path / "link", "f4", "r+", 4 * shift, x.shape)
    assert_same(np.array(fastnn.lrn(x, axis=0, out=out)), fastnn.lrn(values[:size].reshape(20, -1), axis=0))


@needs_plain_malloc
@pytest.mark.parametrize("mapped", [by_memmap, pytest.param(by_mmap, marks=needs_linux)])
def test_maps_of_other_bytes_cost_no_copy(tmp_path, mapped):
    for name in "ab":
        np.ones((2, 3000, 3000), "f4").tofile(tmp_path / name)
    (x, _), (_, same_file), (other_file, _) = (mapped(tmp_path / name).reshape(2, 3000, 3000) for name in "aab")
    if not (tmp_path / "a").stat().st_ino:
        pytest.skip("this system does not tell mapped files apart, as under Wine")
    for out in same_file, other_file:
        assert peak_bytes(lambda out=out: fastnn.bias_add(x, x[0], axis=0, out=out)) < x.nbytes / 4
        assert (out == 2).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_tensor_that_only_notes_its_negation(dtype):
    torch = pytest.importorskip("torch")
    negated = torch.ones(3, dtype=getattr(torch, dtype))._neg_view()
    assert fastnn.reduce_sum(negated) == -3
