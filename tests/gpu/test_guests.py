"""Other libraries' CUDA arrays enter, and nothing races with their streams. On the emulator's model of order."""

import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from arrays import assert_same_bits, random
from devices import emulated
from operations import OPERATIONS, bind

import fastnn
from fastnn import _gpu
from fastnn._devices import BACKENDS, adopt
from fastnn._dispatch import as_array
from fastnn.compat import opencv
from fastnn.compat import tensorflow as tf_drop_in
from gpu.emulator import DeviceArray

CUPY, OWNER, OTHER = 10, 20, 30  # streams
X = random((2, 5, 6, 4))


class Exporter:
    """Keeps DLPack's rules, and tells no more."""

    def __init__(self, driver, values=X, stream=OWNER, device=0):
        self.driver, self.stream, self.memory = driver, stream, values.view(DeviceArray)
        self.memory.ordinal, self.shape, self.dtype = device, values.shape, values.dtype

    def __dlpack_device__(self):
        return 2, self.memory.ordinal

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        if stream != -1:
            self.driver.make_wait(0 if stream in (None, 1) else stream, self.driver.record(self.stream))
        return self.memory


class JaxArray(Exporter):
    pass


class TensorFlowTensor(Exporter):
    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        if stream is not None:
            raise RuntimeError("tf.Tensor does not support DLPack export with a non-None stream")
        self.driver.wait_for_device()
        return self.memory


class TorchTensor(Exporter):
    is_cuda, is_cpu, requires_grad = True, False, False

    def is_floating_point(self):
        return self.dtype.kind == "f"

    def is_neg(self):
        return False

    def resolve_conj(self):
        return self

    resolve_neg = resolve_conj


class Interface:
    def __init__(self, driver, values=X, stream=OWNER):
        self.shape, self.dtype = values.shape, values.dtype
        self.__cuda_array_interface__ = {"data": (values, False), "version": 3, "stream": stream}


class OldInterface(Interface):
    def __init__(self, driver, values=X):
        super().__init__(driver, values)
        self.__cuda_array_interface__ = {"data": (values, False), "version": 2}


class BothProtocols(Exporter):
    @property
    def __cuda_array_interface__(self):
        return {"data": (self.memory, False), "version": 3, "stream": self.stream}


WITH_STREAM = [TorchTensor, Interface, BothProtocols]
IMMUTABLE = [JaxArray, TensorFlowTensor]
WITHOUT_STREAM = [Exporter, OldInterface]


@pytest.fixture
def driver(monkeypatch):
    """It notes its launches, copies and allocations in `work`."""
    with emulated() as gpu:
        driver, backend = gpu.driver, BACKENDS[DeviceArray]
        driver.stream, driver.work, driver.torch_streams, driver.torch_memory = CUPY, [], {0: OWNER, 1: OTHER}, []

        def note(owner, name):
            def noted(*arguments):
                driver.work.append(driver.streams.enqueue(name, driver.stream))
                return function(*arguments)

            function = getattr(owner, name)
            monkeypatch.setattr(owner, name, noted)

        def torch_empty(size, dtype, device):
            driver.torch_memory.append(np.empty(size, dtype))
            return TorchTensor(driver, driver.torch_memory[-1], device=device[1])

        note(driver, "launch"), note(driver, "empty"), note(_gpu.GpuBackend, "copy")
        cuda = SimpleNamespace(current_stream=lambda device: SimpleNamespace(cuda_stream=driver.torch_streams[device]))
        torch = SimpleNamespace(Tensor=TorchTensor, cuda=cuda, bfloat16="S1", uint8="u1", empty=torch_empty)
        torch.device, torch.version = lambda *place: place, SimpleNamespace(hip=None)
        torch.utils = SimpleNamespace(dlpack=SimpleNamespace(to_dlpack=lambda tensor: tensor.memory))
        monkeypatch.setitem(sys.modules, "torch", torch)
        monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(Array=JaxArray))
        monkeypatch.setitem(sys.modules, "tensorflow", SimpleNamespace(Tensor=TensorFlowTensor))
        monkeypatch.setattr(_gpu, "cupy_backend", lambda: backend)
        adopt("x", JaxArray(driver, stream=CUPY))  # a library's first array takes the long way
        driver.streams.events = 0
        yield driver


def noted(driver, name="launch"):
    return [work for work in driver.work if work.name == name]


def call_between(driver, streams, call):
    """Gives its result, once all its kernels are known to follow and to precede the other work of these streams."""
    before = [driver.streams.enqueue("before", stream) for stream in streams]
    result = call()
    after = [driver.streams.enqueue("after", stream) for stream in streams]
    kernels = noted(driver, "copy") or noted(driver)
    assert kernels
    for first, last in zip(before, after, strict=True):
        assert driver.streams.are_in_order(first, *kernels, last), f"a race with stream {first.stream}"
    assert driver.stream == CUPY
    return result


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation_runs_in_a_tensors_stream(driver, name):
    def put(array):
        return array.view(DeviceArray)

    result = call_between(driver, [CUPY, OWNER], bind(name, TorchTensor(driver), put))
    assert {launch.stream for launch in noted(driver)} == {OWNER}
    assert_same_bits(result, bind(name, put(X), put)())


@pytest.mark.parametrize("kind", WITH_STREAM + IMMUTABLE + WITHOUT_STREAM)
def test_an_array_enters_without_a_copy_or_a_race(driver, kind):
    y = call_between(driver, [CUPY] + [OWNER] * (kind not in IMMUTABLE), lambda: fastnn.reduce_max(kind(driver), 0))
    assert type(y) is DeviceArray
    np.testing.assert_array_equal(y, X.max(0))
    assert [(work.name, work.stream) for work in driver.work] == [
        ("empty", CUPY),
        ("launch", OWNER if kind in WITH_STREAM else CUPY),
    ]
    assert (noted(driver)[0] in driver.streams.finished) == (kind in WITHOUT_STREAM)


@pytest.mark.parametrize("kind", WITH_STREAM + IMMUTABLE + WITHOUT_STREAM)
def test_a_view_follows_its_owners_pending_work(driver, kind):
    pending = driver.streams.enqueue("pending", OWNER)
    adopt("x", kind(driver))
    assert driver.streams.are_in_order(pending, driver.streams.enqueue("a check of its values", CUPY))


def test_the_default_stream_has_two_names(driver):
    driver.stream = 0
    fastnn.reduce_max(Interface(driver, stream=1), 0)
    assert (noted(driver)[0].stream, driver.streams.events) == (0, 0)


def test_an_exporter_that_takes_no_stream_has_used_the_default_one(driver):
    class Old(Exporter):
        def __dlpack__(self):
            return super().__dlpack__()

    call_between(driver, [OWNER], lambda: fastnn.reduce_max(Old(driver), 0))
    assert noted(driver)[0].stream == CUPY


def test_an_array_that_cannot_be_exported_is_a_type_error(driver):
    class Refusing(Exporter):
        def __dlpack__(self, **options):
            raise BufferError("it is deleted")

    with pytest.raises(TypeError, match=r"x is a Refusing .* it is deleted"):
        fastnn.reduce_max(Refusing(driver))


def test_a_result_from_the_pool_follows_the_last_use_of_its_memory(driver):
    fastnn.reduce_minmax(TorchTensor(driver), 0)
    assert [work.stream for work in noted(driver, "empty")] == [CUPY, CUPY]
    assert driver.streams.are_in_order(*noted(driver, "empty"), *noted(driver))


@pytest.mark.parametrize("first", [lambda driver, values: values.view(DeviceArray), TorchTensor, JaxArray])
@pytest.mark.parametrize("scale", [[2] * 5, np.full(5, 2, "f4").view(DeviceArray)], ids=["list", "cupy"])
def test_operands_of_several_libraries_and_out(driver, first, scale):
    x, bias, out = first(driver, X), Interface(driver, np.ones(5, "f4"), OTHER), np.empty_like(X).view(DeviceArray)
    streams = [CUPY, OTHER] + [OWNER] * (first is TorchTensor)
    assert call_between(driver, streams, lambda: fastnn.bias_add(x, bias, axis=1, scale=scale, out=out)) is out
    np.testing.assert_array_equal(out, (X + 1) * 2)


def test_a_tensor_on_another_device_takes_that_devices_stream(driver):
    y = fastnn.reduce_max(TorchTensor(driver, device=1), 0)
    assert (y.ordinal, noted(driver)[0].stream, driver.current) == (1, OTHER, 0)


def test_each_call_asks_for_the_owners_stream(driver):
    x = TorchTensor(driver)
    for driver.torch_streams[0] in (OWNER, OTHER, CUPY):
        fastnn.reduce_max(x, 0)
    assert [launch.stream for launch in noted(driver)] == [OWNER, OTHER, CUPY]


def test_a_repeated_call_in_one_stream_still_minds_a_change_of_stream_and_a_capture(driver):
    driver.torch_streams[0], x = CUPY, TorchTensor(driver)
    fastnn.reduce_max(x, 0), fastnn.reduce_max(x, 0)
    driver.torch_streams[0] = OWNER
    driver.work.clear()
    call_between(driver, [CUPY, OWNER], lambda: fastnn.reduce_max(x, 0))
    driver.torch_streams[0], driver.streams.capturing = CUPY, {CUPY}
    assert type(fastnn.reduce_max(x, 0)) is driver.captured_type


def test_an_integer_bias_is_checked_after_its_owners_pending_work(driver, monkeypatch):
    def noted_min(array, *arguments, **options):
        checks.append(driver.streams.enqueue("check", driver.stream))
        return np.asarray(array).min(*arguments, **options)

    checks, pending = [], driver.streams.enqueue("pending", OWNER)
    monkeypatch.setattr(DeviceArray, "min", noted_min)
    fastnn.bias_add(TorchTensor(driver, np.ones(3, "i1")), TorchTensor(driver, np.ones(3, "i8")), axis=0)
    assert driver.streams.are_in_order(pending, checks[0])


def test_a_tensor_that_needs_a_gradient_is_refused(driver):
    x = TorchTensor(driver)
    x.requires_grad = True
    with pytest.raises(TypeError, match="requires a gradient"):
        fastnn.reduce_max(x, 0)


def test_one_stream_needs_no_event_and_no_copy(driver):
    driver.torch_streams[0] = CUPY
    fastnn.reduce_max(X.view(DeviceArray), 0), fastnn.reduce_max(TorchTensor(driver), 0)
    assert np.shares_memory(as_array("x", TorchTensor(driver)), X)
    assert (driver.streams.events, driver.streams.host_waits) == (0, 0)


def test_a_call_that_fails_half_way_leaves_the_streams_in_order(driver, monkeypatch):
    def launch_and_fail(*arguments):
        launch(*arguments)
        raise MemoryError

    def call():
        with pytest.raises(MemoryError):
            fastnn.reduce_max(TorchTensor(driver), 0)

    launch = driver.launch
    monkeypatch.setattr(driver, "launch", launch_and_fail)
    call_between(driver, [CUPY, OWNER], call)


@pytest.mark.parametrize("capturing", [{OWNER}, {CUPY}, {OWNER, CUPY}])
@pytest.mark.parametrize("kind", WITH_STREAM)
def test_a_capture_gets_the_call(driver, kind, capturing):
    driver.streams.capturing = capturing
    y = call_between(driver, capturing, lambda: fastnn.reduce_max(kind(driver), 0))
    np.testing.assert_array_equal(y, X.max(0))
    assert noted(driver)[0].stream == max(capturing)
    in_pytorchs_graph = kind is TorchTensor and OWNER in capturing
    assert [np.shares_memory(y, memory) for memory in driver.torch_memory] == [True] * in_pytorchs_graph


def test_pytorchs_capture_gets_further_calls_on_a_result(driver):
    def calls():
        low, high = fastnn.reduce_minmax(TorchTensor(driver), (0, 2, 3))
        return fastnn.bias_add(fastnn.bias_add(X.view(DeviceArray), low, axis=1), high, axis=1)

    driver.streams.capturing.add(OWNER)
    y = call_between(driver, [OWNER], calls)
    assert {launch.stream for launch in noted(driver)} == {OWNER}
    assert len(driver.torch_memory) == len(noted(driver, "empty")) == 4
    np.testing.assert_array_equal(y, X + X.min((0, 2, 3), keepdims=True) + X.max((0, 2, 3), keepdims=True))

    driver.streams.capturing.clear(), driver.work.clear()
    after_a_replay = call_between(driver, [CUPY, OWNER], lambda: fastnn.bias_add(y, y[0, :, 0, 0], axis=1))
    assert type(after_a_replay) is DeviceArray


@pytest.mark.parametrize("kind", IMMUTABLE)
def test_an_immutable_array_is_held_until_its_kernels_have_run(driver, kind):
    def call():
        values = X.copy()
        fastnn.reduce_max(kind(driver, values), 0)
        gc.collect()
        return weakref.ref(values)

    first = call()
    fastnn.reduce_max(TorchTensor(driver), 0)
    assert first() is not None
    driver.streams.finish()
    driver.streams.capturing.add(OWNER)
    fastnn.reduce_max(TorchTensor(driver), 0)
    assert first() is not None  # since a capture forbids asking an event
    driver.streams.capturing.clear()
    call()
    assert first() is None


@pytest.mark.parametrize("kind", WITH_STREAM + WITHOUT_STREAM)
@pytest.mark.parametrize(
    "drop_in", [lambda x: opencv.LRNLayer().forward([x])[0], lambda x: tf_drop_in.reduce_max(x, 0)]
)
def test_a_drop_in_does_not_race_with_the_owner(driver, monkeypatch, kind, drop_in):
    monkeypatch.delitem(sys.modules, "tensorflow")
    y = call_between(driver, [OWNER], lambda: drop_in(kind(driver)))
    assert driver.streams.are_in_order(*noted(driver, "copy"), *noted(driver))
    assert_same_bits(y, drop_in(X.view(DeviceArray)))


@pytest.mark.parametrize("view", [X.transpose(0, 2, 3, 1), np.broadcast_to(X[:1], X.shape)], ids=["moved", "broadcast"])
def test_a_copy_for_cupys_stream_keeps_the_layout(driver, view):
    copy = as_array("x", TorchTensor(driver, view))
    assert (copy.strides, np.shares_memory(copy, X)) == (view.strides, False)
    np.testing.assert_array_equal(copy, view)


def test_work_in_cupys_stream_is_refused_while_only_the_owners_captures(driver):
    driver.streams.capturing.add(OWNER)
    with pytest.raises(RuntimeError, match="from_external"):
        opencv.LRNLayer().forward([TorchTensor(driver)])
    with driver.on_stream(OWNER):
        opencv.LRNLayer().forward([TorchTensor(driver)])
    assert [launch.stream for launch in noted(driver)] == [OWNER]
