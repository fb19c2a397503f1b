"""The only file that imports CuPy."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

import cupy
from cupy_backends.cuda.libs import nvrtc
from numpy.lib import NumpyVersion
from numpy.typing import NDArray

from fastnn._core.backend import Array, Kernel
from fastnn._gpu import variants
from fastnn._gpu.declarations import Fields, Variant, pack
from fastnn._gpu.driver import SHARED_BYTES, THREADS
from fastnn._gpu.launch import Launch

_OLDEST_CUPY = "14.1.0"
_LOADING = threading.Lock()  # CuPy's first use of NVRTC fails in two threads at once


def run_nvrtc(source: str, name: str, options: list[str]) -> tuple[bytes, str]:
    """The binary, or PTX for a virtual architecture, and the log. CuPy's own compiler would flush subnormals."""
    program = nvrtc.createProgram(source, name, [], [])
    try:
        nvrtc.compileProgram(program, options)
        is_virtual = any("=compute_" in option for option in options)
        # CuPy drops a binary's last byte, a zero, as if it ended a string. One too many does no harm.
        return nvrtc.getPTX(program) if is_virtual else nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC cannot compile {name}:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def _architecture(device: int) -> str:
    properties = cupy.cuda.runtime.getDeviceProperties(device)
    return variants.architecture_for(10 * properties["major"] + properties["minor"], nvrtc.getSupportedArchs())


@cache
def _kernel(variant: Variant, name: str, device: int) -> Any:
    path = variants.cached_binary(variant, _architecture(device), str(nvrtc.getVersion()), run_nvrtc)
    return cupy.RawModule(path=str(path)).get_function(name)


class _Handle(NamedTuple):
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


@lru_cache(256)
def _stream(handle: int) -> Any:
    return cupy.cuda.Stream.from_external(_Handle(handle))


class CapturedArray(cupy.ndarray):  # type: ignore[misc]
    """A result that lies in a graph of PyTorch's. fastnn works on it in PyTorch's current stream."""


class CupyDriver:
    """Everything acts on the current device, and on its current stream unless another's handle is given."""

    array_type, captured_type = cupy.ndarray, CapturedArray
    held: ClassVar[dict[Any, list[Array]]] = {}  # other libraries' arrays, by the event that ends their use
    # With no Python in between, since every call needs them.
    empty = staticmethod(cupy.ndarray)
    address: Callable[[Array], int] = staticmethod(attrgetter("data.ptr"))
    device_of: Callable[[Array], int] = staticmethod(attrgetter("data.device_id"))
    current_device: Callable[[], int] = staticmethod(cupy.cuda.runtime.getDevice)

    def scratch(self, size: int) -> Array:
        return cupy.ndarray((max(size, 1),), cupy.uint8)

    def view(self, exported: Any) -> Array:
        """Of a DLPack capsule, an object that exports one for the current stream, or a CUDA array interface."""
        is_interface = not hasattr(exported, "__dlpack__") and hasattr(exported, "__cuda_array_interface__")
        return cupy.asarray(exported) if is_interface else cupy.from_dlpack(exported)

    def upload(self, array: NDArray[Any]) -> Array:
        if self.is_capturing():
            raise RuntimeError(
                "a graph cannot capture a copy from the host: pass CuPy arrays, and use each Regions once beforehand"
            )
        return cupy.asarray(array)

    def graph_memory(self) -> Any:
        """Within it, a capturing stream's allocations belong to its graph. The pool would hand them out again."""
        return cupy.cuda.using_allocator(cupy.cuda.malloc_async)

    def allocating(self, allocate: Callable[[int], Array]) -> Any:
        """Within it, new arrays lie in what `allocate` gives for their size in bytes."""
        return cupy.cuda.using_allocator(lambda size: allocate(size).data)

    def using(self, device: int) -> Any:
        return cupy.cuda.Device(device)

    def current_stream(self) -> Hashable:
        """Unlike a handle, it tells the threads' own default streams apart."""
        handle = cupy.cuda.get_current_stream().ptr
        return (handle, threading.get_ident() if handle == cupy.cuda.runtime.streamPerThread else 0)

    def stream_handle(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        """Makes another library's stream the current one in this thread, for work on that library's arrays."""
        # Before CuPy 14.3, the end of a stream's `with` block forgets a stream that the caller chose by `use`.
        before = cupy.cuda.get_current_stream()
        try:
            _stream(stream).use()
            yield
        finally:
            before.use()

    def record(self, stream: int) -> Any:
        return _stream(stream).record(cupy.cuda.Event(disable_timing=True))

    def make_wait(self, stream: int, event: Any) -> None:
        _stream(stream).wait_event(event)

    def wait_for_device(self) -> None:
        cupy.cuda.runtime.deviceSynchronize()

    def most_shared_bytes(self) -> int:
        """For a kernel that has no static tables."""
        attribute = cupy.cuda.runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin
        return int(cupy.cuda.runtime.deviceGetAttribute(attribute, self.current_device()))

    def bind(
        self, variant: Variant, name: str, blocks: int, fields: Fields, shared_bytes: int = 0, takes: Sequence[int] = ()
    ) -> Kernel:
        """A call of the RawKernel itself would take half as long again, to convert its arguments."""
        with _LOADING:
            kernel = _kernel(variant, name, device := self.current_device())
        if shared_bytes > SHARED_BYTES:
            kernel.max_dynamic_shared_size_bytes = self.most_shared_bytes()
        struct = pack(variant, name, fields).tobytes()
        return Launch(cupy.cuda, device, kernel.kernel.ptr, blocks, THREADS, shared_bytes, struct, takes)

    def is_capturing(self) -> bool:
        stream = cupy.cuda.get_current_stream()
        return stream.ptr != 0 and bool(stream.is_capturing())

    def captures(self, stream: int | None) -> bool:
        # The default stream, 0, never does, and to ask it is an error while a blocking stream captures.
        return stream not in (None, 0) and bool(_stream(stream).is_capturing())


def _check_build() -> None:
    if cupy.cuda.runtime.is_hip:
        raise RuntimeError("it is built for ROCm")
    if NumpyVersion(cupy.__version__) < _OLDEST_CUPY:
        raise RuntimeError(f"it is older than {_OLDEST_CUPY}")


def _check_compiler(device: int) -> None:
    compiler, driver = nvrtc.getVersion()[0], cupy.cuda.runtime.driverGetVersion() // 1000
    if compiler > driver:
        raise RuntimeError(f"NVRTC is of CUDA {compiler}, and the driver of CUDA {driver}")
    run_nvrtc("", "empty.cu", [f"--gpu-architecture={_architecture(device)}"])


def _check_headers() -> None:
    from cuda.pathfinder import find_nvidia_header_directory  # which CuPy brings, and asks in the same way

    if find_nvidia_header_directory("cudart") is None:
        raise RuntimeError("none were found")


def lack(device: int) -> str | None:
    """The first thing that is missing. Nothing is allocated, loaded or launched, since a graph may be capturing."""
    steps: list[tuple[str, Callable[[], Any]]] = [
        ("features that fastnn needs", _check_build),
        ("a CUDA driver or device", lambda: cupy.cuda.runtime.getDeviceProperties(device)),
        ("NVRTC (which fastnn's GPU extras bring)", nvrtc.getVersion),
        ("a recent GPU", lambda: _architecture(device)),
        ("an NVRTC that serves this driver", lambda: _check_compiler(device)),
        ("the CUDA headers for its own kernels (which fastnn's GPU extras bring)", _check_headers),
    ]
    for needed, probe in steps:
        try:
            with _LOADING:
                probe()
        except Exception as error:  # each layer of CUDA has its own kinds
            return f"CuPy {cupy.__version__} lacks {needed}: {str(error).strip().partition(chr(10))[0]}"
    return None


def describe() -> str:
    """Each device, or what it lacks."""
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError:
        count = 0
    return "; ".join(lack(device) or _name(device) for device in range(max(count, 1)))


def _name(device: int) -> str:
    return f"{cupy.cuda.runtime.getDeviceProperties(device)['name'].decode()} (CuPy {cupy.__version__})"
