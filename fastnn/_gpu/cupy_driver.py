"""The only file that touches CuPy."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import cupy
from cupy_backends.cuda.libs import nvrtc
from numpy.typing import NDArray

from fastnn._arguments import Shape
from fastnn._backend import Array
from fastnn._dtypes import DType
from fastnn._gpu import variants
from fastnn._gpu.driver import Driver
from fastnn._gpu.variants import Variant
from fastnn._layout import byte_bounds


def run_nvrtc(source: str, name: str, options: list[str]) -> tuple[bytes, str]:
    """The binary, or PTX for a virtual architecture, and the log. CuPy's own compiler would flush subnormals."""
    program = nvrtc.createProgram(source, name, [], [])
    try:
        nvrtc.compileProgram(program, options)
        is_virtual = any("=compute_" in option for option in options)
        return nvrtc.getPTX(program) if is_virtual else nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC cannot compile {name}:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


@cache
def _kernel(variant: Variant, name: str, device: int) -> Any:
    capability, known = int(cupy.cuda.Device(device).compute_capability), nvrtc.getSupportedArchs()
    # For a GPU that is newer than NVRTC, the driver compiles the PTX.
    architecture = f"sm_{capability}" if capability in known else f"compute_{max(known)}"
    path = variants.cached_binary(variant, architecture, str(nvrtc.getVersion()), run_nvrtc)
    return cupy.RawModule(path=str(path)).get_function(name)


@contextmanager
def on_stream(device: int, handle: int) -> Iterator[None]:
    """Makes another library's stream the current one."""
    with cupy.cuda.Device(device), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # its successor is only in CuPy 14
        stream = cupy.cuda.ExternalStream(handle, device)
    with cupy.cuda.Device(device), stream:
        yield


class CupyDriver(Driver):
    array_type = cupy.ndarray

    def view(self, foreign: Any) -> Array:
        return cupy.from_dlpack(foreign) if hasattr(foreign, "__dlpack__") else cupy.asarray(foreign)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return cupy.empty(shape, dtype)

    def upload(self, array: NDArray[Any]) -> Array:
        return cupy.asarray(array)

    def share(self, array: Array) -> Callable[[], Array]:
        pending = [cupy.cuda.get_current_stream().record()]

        def ready() -> Array:
            for event in pending[:]:
                if event.done:
                    pending.clear()
                else:
                    cupy.cuda.get_current_stream().wait_event(event)
            return array

        return ready

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def may_overlap(self, a: Array, b: Array) -> bool:
        # By address: CuPy's own test misses two views that came separately from another library.
        (a_low, a_high), (b_low, b_high) = (self.bounds(array) for array in (a, b))
        return a_low < b_high and b_low < a_high

    def bounds(self, array: Array) -> tuple[int, int]:
        return byte_bounds(self.address(array), array.shape, array.strides, array.itemsize)

    def device_of(self, array: Array) -> int:
        return int(array.device.id)

    def using(self, device: int) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(device)  # type: ignore[no-any-return]

    def launch(
        self, variant: Variant, name: str, blocks: int, threads: int, arguments: tuple[Any, ...], shared_bytes: int = 0
    ) -> None:
        _kernel(variant, name, cupy.cuda.runtime.getDevice())((blocks,), (threads,), arguments, shared_mem=shared_bytes)

    def is_capturing(self) -> bool:
        return bool(cupy.cuda.get_current_stream().is_capturing())

    def seconds(self, work: Callable[[], None]) -> float:
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000


def describe() -> str:
    """The devices, or the first thing that is missing."""
    steps: list[tuple[str, Callable[[], Any]]] = [
        ("a CUDA driver or device", lambda: cupy.cuda.runtime.getDeviceProperties(0)),
        ("NVRTC (install CuPy's extra `ctk`)", nvrtc.getVersion),
        ("the CUDA headers for its own kernels (install CuPy's extra `ctk`)", lambda: cupy.arange(2)[::-1].copy()),
    ]
    for needed, probe in steps:
        try:
            probe()
        except Exception as error:  # each layer of CUDA has its own kinds
            return f"CuPy {cupy.__version__} lacks {needed}: {str(error).strip().partition(chr(10))[0]}"
    devices = range(cupy.cuda.runtime.getDeviceCount())
    names = (cupy.cuda.runtime.getDeviceProperties(device)["name"].decode() for device in devices)
    return f"{', '.join(names)} (CuPy {cupy.__version__})"
