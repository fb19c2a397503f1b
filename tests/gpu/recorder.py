"""A driver that notes each launch, and runs none."""

import contextlib
from typing import NamedTuple

from fastnn._devices import BACKENDS
from fastnn._gpu import GpuBackend
from fastnn._gpu.variants import Variant
from gpu.emulator import DeviceArray, Emulator
from gpu.limits import HAS_NVRTC


class Launch(NamedTuple):
    build: Variant
    name: str
    arguments: tuple


@contextlib.contextmanager
def recording(checks_limits=HAS_NVRTC):
    driver, launches, before = Emulator(), [], BACKENDS.get(DeviceArray)
    driver.checks_limits = lambda _: checks_limits
    driver.launch = lambda build, name, blocks, threads, arguments, _: launches.append(Launch(build, name, arguments))
    BACKENDS[DeviceArray] = GpuBackend(driver)
    try:
        yield launches
    finally:
        del BACKENDS[DeviceArray]
        BACKENDS.update({DeviceArray: before} if before else {})
