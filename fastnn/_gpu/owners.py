"""How another library hands over a CUDA array, and what it may do with that array afterwards."""

import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

from fastnn._core.backend import Array
from fastnn._gpu.driver import Driver

_DEFAULT_STREAM = 0
_LEGACY_STREAM = 1  # the protocols' name for the default stream
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)
_IMMUTABLE = [("jax", "Array"), ("tensorflow", "Tensor")]  # no protocol says this


class Owner(NamedTuple):
    named_stream: int | None = None
    is_pytorch: bool = False
    may_write: bool = True

    @property
    def hides_stream(self) -> bool:
        return self.named_stream is None and not self.is_pytorch

    def stream(self, device: int) -> int | None:
        """In which it would go on with the array now."""
        return pytorch_stream(device) if self.is_pytorch else self.named_stream


PYTORCH = Owner(is_pytorch=True)


def pytorch_stream(device: int) -> int:
    torch = sys.modules["torch"]
    try:  # as Triton and PyTorch's own compiler ask, since the public way makes an object and takes as long as a launch
        return int(torch._C._cuda_getCurrentRawStream(device))
    except AttributeError:
        return int(torch.cuda.current_stream(device).cuda_stream)


def order(driver: Driver, first: int, then: int) -> None:
    """Of two streams. No event may cross the edge of a capture, and none need: what is captured does not run now."""
    if first != then and driver.captures(first) == driver.captures(then):
        driver.make_wait(then, driver.record(first))


def borrow(driver: Driver, foreign: Any) -> tuple[Owner, Array]:
    """A view, with the owner's pending work ordered before the current stream's. The reverse is left to the caller."""
    owner, array = _handed_over(driver, foreign)
    device = driver.device_of(array)
    stream, own = owner.stream(device), driver.stream_handle(device)
    if stream is not None and stream != own:
        with driver.using(device):
            order(driver, stream, own)
    return owner, array


def pytorch_bytes(driver: Driver, size: int) -> Array:
    torch = sys.modules["torch"]
    tensor = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", driver.current_device()))
    return from_pytorch(driver, tensor)


def _handed_over(driver: Driver, foreign: Any) -> tuple[Owner, Array]:
    if _is_instance(foreign, "torch", "Tensor"):
        return PYTORCH, from_pytorch(driver, foreign)
    if any(_is_instance(foreign, *kind) for kind in _IMMUTABLE):
        return Owner(may_write=False), _from_dlpack(driver, foreign)
    if hasattr(foreign, "__dlpack__") and not _names_a_stream(foreign):
        return Owner(), _from_dlpack(driver, foreign)
    return _from_interface(driver, foreign)


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _names_a_stream(foreign: Any) -> bool:
    with suppress(AttributeError, *_REFUSALS):  # the interface lacks some types that DLPack has
        return foreign.__cuda_array_interface__.get("stream") is not None
    return False


def from_pytorch(driver: Driver, tensor: Any) -> Array:
    """Unlike `__dlpack__`, this serves any device, orders no streams, and runs no Python."""
    return driver.view(sys.modules["torch"].utils.dlpack.to_dlpack(tensor))


def _from_dlpack(driver: Driver, foreign: Any) -> Array:
    with suppress(*_REFUSALS):
        return driver.view(foreign)
    # TensorFlow refuses to be given a stream. Without one, DLPack means the default stream.
    array = driver.view(foreign.__dlpack__())
    with driver.using(device := driver.device_of(array)):
        order(driver, _DEFAULT_STREAM, driver.stream_handle(device))
    return array


def _from_interface(driver: Driver, foreign: Any) -> tuple[Owner, Array]:
    interface = foreign.__cuda_array_interface__
    # Without its stream, for which CuPy would make the host wait.
    array = driver.view(SimpleNamespace(__cuda_array_interface__=interface | {"stream": None}, kept_alive=foreign))
    stream = interface.get("stream")
    if stream is None and interface["version"] < 3:  # before which None did not promise that the values are ready
        with driver.using(driver.device_of(array)):
            if not driver.is_capturing():
                driver.wait_for_device()
    return Owner(_DEFAULT_STREAM if stream == _LEGACY_STREAM else stream), array
