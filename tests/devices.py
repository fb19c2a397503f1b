"""The back ends that the suite runs on. One that this machine lacks is skipped, and so shows in the summary."""

import contextlib
import functools

import numpy as np
import pytest

import fastnn
from fastnn._cpu import CPU, runnable_instruction_sets


class Host:
    def put(self, array):
        """The array on the device, with the same strides."""
        return array

    def get(self, array):
        return array


@contextlib.contextmanager
def host(instruction_set):
    if instruction_set not in runnable_instruction_sets():
        pytest.skip(f"{instruction_set} does not run here")
    before = CPU.instruction_set
    CPU.load(instruction_set)
    yield Host()
    CPU.load(before)


DEVICES = {name: functools.partial(host, name) for name in ("baseline", "avx2")}


class OnDevice:
    def __init__(self, device):
        self.device = device

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            arguments = [self.device.put(a) if isinstance(a, np.ndarray) else a for a in arguments]
            return self.device.get(getattr(fastnn, name)(*arguments, **keywords))

        return call
