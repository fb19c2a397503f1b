"""Calls on other libraries' CUDA arrays: in the owner's stream, and in order with every other stream concerned."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fastnn import _gpu
from fastnn._core.backend import Array, Backend, Compute
from fastnn._core.layout import Layout, compact
from fastnn._gpu import GpuBackend, owners
from fastnn._gpu.driver import Driver
from fastnn._gpu.owners import PYTORCH, Owner


class GuestBackend(GpuBackend):
    """A back end of its own, so that a call on CuPy's arrays alone pays nothing for it."""

    is_guest = True

    def __init__(self, driver: Driver, input_owners: tuple[Owner | None, ...]) -> None:
        """None stands for CuPy."""
        super().__init__(driver)
        self.input_owners = input_owners
        self.owners = [owner for owner in input_owners if owner is not None]

    def is_ready(self, device: int) -> bool:
        own = self.driver.stream_handle(device)
        for owner in self.owners:
            if owner.stream(device) != own:
                return False
        return not self.driver.held and super().is_ready(device)

    def on_device(
        self, device: int, compute: Compute, inputs: tuple[Array, ...], out: Array | None, new: Callable[[], Array]
    ) -> Array:
        if self.is_ready(device):
            return super().on_device(device, compute, inputs, out, new)
        driver = self.driver
        with driver.using(device):
            streams = [stream for owner in self.owners if (stream := owner.stream(device)) is not None]
            streams.append(driver.stream_handle(device))
            working = next(filter(driver.captures, streams), streams[0])
            others = set(streams) - {working}
            # First, so that the wait for CuPy's stream covers the last use of the memory that its pool hands out.
            result = self.new_result(device, new) if out is None else out
            for stream in others:
                owners.order(driver, stream, working)
            try:
                with driver.on_stream(working):
                    return super().on_device(device, compute, inputs, result, new)
            finally:
                for stream in others:
                    owners.order(driver, working, stream)
                if not driver.captures(working):  # a graph's inputs are the caller's to keep and to order
                    self.protect(inputs, working)

    def new_result(self, device: int, new: Callable[[], Array]) -> Array:
        """A graph of PyTorch's forbids CuPy's pool to grow, and must keep the memory that it writes to."""
        driver = self.driver
        if PYTORCH not in self.owners or not driver.captures(PYTORCH.stream(device)):
            return new()
        with driver.allocating(partial(owners.pytorch_bytes, driver)):
            result = new()
        if isinstance(result, tuple):
            return tuple(array.view(driver.captured_type) for array in result)
        return result.view(driver.captured_type)

    def protect(self, inputs: tuple[Array, ...], working: int) -> None:
        """From the owners whose stream is unknown, and so cannot be made to wait."""
        held = self.driver.held
        for event in list(held):
            if event.done:
                held.pop(event, None)  # another thread may have been first
        exposed = {number: owner for number, owner in enumerate(self.input_owners) if owner and owner.hides_stream}
        if any(owner.may_write for owner in exposed.values()):
            self.driver.record(working).synchronize()
        elif exposed:
            held[self.driver.record(working)] = [inputs[number] for number in exposed]

    def detached(self, array: Array) -> Array:
        """For work of unknown length in CuPy's stream: the view if that is the owner's stream, and else a copy."""
        driver, device = self.driver, self.driver.device_of(array)
        stream = self.owners[0].stream(device)
        with driver.using(device):
            if stream == driver.stream_handle(device):
                return array
            if driver.captures(stream) and not driver.is_capturing():
                raise RuntimeError(
                    "the graph would miss this call, which runs in CuPy's stream; "
                    "make it `with cupy.cuda.Stream.from_external(stream)`, for the stream that captures"
                )

        def copy(inputs: tuple[Array, ...], out: Array) -> Array:
            self.copy(out, inputs[0])
            return out

        stored = compact(array)
        new = self.allocator(stored.shape, stored.dtype, Layout(*self.describe(stored)).order())
        return np.broadcast_to(self.on_device(device, copy, (stored,), None, new), array.shape)


_backend_for = lru_cache(256)(GuestBackend)  # since prepared calls are found by their back end


def adopt(driver: Driver, foreign: Any) -> tuple[Backend, Array]:
    owner, array = owners.borrow(driver, foreign)
    return _backend_for(driver, (owner,)), array


def borrow_tensors(tensors: tuple[Any, ...]) -> tuple[GuestBackend, tuple[Array, ...]]:
    """Of floats, whose values nothing checks: they are only read in `on_device`, which orders the streams."""
    driver = _gpu.cupy_backend().driver
    return _backend_for(driver, (PYTORCH,)), tuple([owners.from_pytorch(driver, tensor) for tensor in tensors])


def run_for_pytorch(function: Callable[..., Any], tensors: Sequence[Any]) -> None:
    """Calls it with views of the tensors, in PyTorch's stream. They hold its results too, so no other is concerned."""
    driver = _gpu.cupy_backend().driver
    arrays = [owners.from_pytorch(driver, tensor) for tensor in tensors]
    stream = owners.pytorch_stream(device := driver.device_of(arrays[0]))
    if (device, stream) == (driver.current_device(), driver.stream_handle(device)):
        function(*arrays)
        return
    with driver.using(device), driver.on_stream(stream):
        function(*arrays)


def for_captured(driver: Driver) -> Backend:
    """For the results of calls in PyTorch's graphs, so that a further call on one is captured as well."""
    return _backend_for(driver, (PYTORCH,))


def together(backends: Sequence[Backend]) -> Backend:
    """For a call whose inputs have these back ends, of which at least one is a guest's."""
    guests = [backend if isinstance(backend, GuestBackend) else None for backend in backends]
    return _backend_for(next(filter(None, guests)).driver, tuple(guest and guest.owners[0] for guest in guests))
