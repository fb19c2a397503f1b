"""The back ends that the suite runs on. One that this machine lacks is skipped, and so shows in the summary."""

import contextlib
import functools
import os

import numpy as np
import pytest
from gpu.emulator import DeviceArray, Emulator, bounds, memory_at

import fastnn
from fastnn._cpu import CpuBackend, runnable_instruction_sets
from fastnn._cpu.runtime.instruction_sets import INSTRUCTION_SETS
from fastnn._devices import BACKENDS
from fastnn._gpu import GpuBackend, cupy_backend


class Host:
    def put(self, array):
        """The array on the device, with the same strides."""
        return array

    def get(self, array):
        return array


@contextlib.contextmanager
def host(instruction_set):
    if instruction_set not in runnable_instruction_sets():
        pytest.skip(f"{instruction_set} is not built, or does not run here")
    before, BACKENDS[np.ndarray] = BACKENDS[np.ndarray], CpuBackend(instruction_set)
    yield Host()
    BACKENDS[np.ndarray] = before


class Emulated:
    def __init__(self):
        self.driver = Emulator()

    def put(self, array):
        return in_native_order(array).view(DeviceArray)

    def get(self, array):
        assert isinstance(array, DeviceArray)
        return np.array(array)


class Cuda:
    def __init__(self, cupy):
        self.cupy = cupy

    def put(self, array):
        array = in_native_order(array)
        if not array.size:
            return self.cupy.empty(array.shape, array.dtype)
        low, high = bounds(array)
        memory = self.cupy.empty(high - low + 16, "u1")[low % 16 :][: high - low]
        memory.set(memory_at(low, high))
        return self.cupy.ndarray(array.shape, array.dtype, memory.data + (array.ctypes.data - low), array.strides)

    def get(self, array):
        assert isinstance(array, self.cupy.ndarray)
        return cupy_backend().dense(array).get()


def in_native_order(array):
    """A GPU has no other."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


@contextlib.contextmanager
def emulated():
    device = Emulated()
    BACKENDS[DeviceArray] = GpuBackend(device.driver)
    yield device
    del BACKENDS[DeviceArray]
    BACKENDS.pop(device.driver.captured_type, None)


@contextlib.contextmanager
def cuda():
    cupy = pytest.importorskip("cupy")
    try:
        cupy.cuda.runtime.getDeviceProperties(0)
    except cupy.cuda.runtime.CUDARuntimeError:
        pytest.skip("no CUDA device: the GPU back end is only compiled and emulated")
    if os.environ.get("FASTNN_TEST_NO_POOL"):
        cupy.cuda.set_allocator(None)
    yield Cuda(cupy)


DEVICES = {name: functools.partial(host, name) for name in INSTRUCTION_SETS} | {"emulated": emulated, "cuda": cuda}


class OnDevice:
    def __init__(self, device):
        self.device = device

    def __getattr__(self, name):
        function = getattr(fastnn, name)  # now, or Hypothesis would find hooks here and lose a failure's report

        def put(value):
            return self.device.put(value) if isinstance(value, np.ndarray) else value

        def call(*arguments, **keywords):
            results = function(*map(put, arguments), **{key: put(value) for key, value in keywords.items()})
            if not isinstance(results, tuple):
                return self.device.get(results)
            return tuple(None if one is None else self.device.get(one) for one in results)

        return call
