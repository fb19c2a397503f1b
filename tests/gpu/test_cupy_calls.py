"""Holds the one file that touches CuPy to the installed CuPy's signatures. This needs no GPU."""

import ast
import contextlib
import ctypes
import inspect
import re
import types
import weakref
from pathlib import Path

import numpy as np
import pytest

from fastnn._gpu import GpuBackend, owners, variants
from fastnn._gpu.declarations import pack
from gpu.emulator import DeviceArray, Emulator

cupy = pytest.importorskip("cupy")
from fastnn._gpu import cupy_driver  # noqa: E402

TREE = ast.parse(inspect.getsource(cupy_driver))

# What the file calls on objects that it got from CuPy, by the method's name.
METHODS = {
    "get_function": cupy.RawModule.get_function,
    "record": cupy.cuda.Stream.record,
    "is_capturing": cupy.cuda.Stream.is_capturing,
    "wait_event": cupy.cuda.Stream.wait_event,
    "use": cupy.cuda.Stream.use,
}


def signature(function):
    """Cython leaves it in the docstring's first line, with C types."""
    try:
        return inspect.signature(function)
    except ValueError:
        declared = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1]
        parameters = [
            re.sub(r"^(\w+ )+(?=\w)", "", part.strip()) for part in re.sub(r"=[^,]*", "=0", declared).split(",")
        ]
        return inspect.signature(eval(f"lambda {', '.join(parameters)}: 0"))


def calls():
    for node in ast.walk(TREE):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            name, counts = ast.unparse(node.func), (len(node.args), [keyword.arg for keyword in node.keywords])
            if re.fullmatch(r"(cupy|nvrtc)(\.\w+)+", name):
                yield pytest.param(eval(name, vars(cupy_driver)), *counts, id=name)
            elif node.func.attr in METHODS:
                yield pytest.param(METHODS[node.func.attr], counts[0] + 1, counts[1], id=name)


@pytest.mark.parametrize(("function", "positional", "keywords"), list(calls()))
def test_each_call_fits_cupys_signature(function, positional, keywords):
    assert signature(function).bind(*range(positional), **dict.fromkeys(keywords)) is not None


# The type of each expression in the file that holds an object of CuPy's.
TYPES = {
    r"array|a|b|allocate\(size\)": cupy.ndarray,
    r"stream|before|_stream\(\w+\)|cupy.cuda.get_current_stream\(\w*\)": cupy.cuda.Stream.null,
    r"cupy.RawModule\(.*\)": cupy.RawModule,
}
NOT_CUPYS = r"self.*|_[A-Z_]+|pack\(.*|kernel.*|threading|variants|'; '|str\(error\).*|.*\['name'\]"


def test_each_attribute_exists_on_its_own_owner():
    for node in ast.walk(TREE):
        if isinstance(node, ast.Attribute) and not re.fullmatch(NOT_CUPYS, owner := ast.unparse(node.value)):
            known = [kind for pattern, kind in TYPES.items() if re.fullmatch(pattern, owner)]
            assert hasattr(known[0] if known else eval(owner, vars(cupy_driver)), node.attr), ast.unparse(node)
    assert {"done", "synchronize"} <= set(dir(cupy.cuda.Event))


def test_the_emulator_has_all_that_the_driver_has():
    emulator = Emulator()
    for name, member in vars(cupy_driver.CupyDriver).items():
        assert name.startswith("_") or hasattr(emulator, name)
        if inspect.isfunction(member):
            assert list(signature(member).parameters)[1:] == list(signature(getattr(emulator, name)).parameters)


def test_a_launch_loads_the_compiled_file(tmp_path, monkeypatch):
    seen, launch_kernel = {}, signature(cupy.cuda.driver.launchKernel)

    def module(path):
        seen["start"] = np.fromfile(path, "S4", 1)[0]
        function = types.SimpleNamespace(kernel=types.SimpleNamespace(ptr=42))
        return types.SimpleNamespace(get_function={"map": function}.get)

    def launch(*given):
        seen.update(launch_kernel.bind(*given).arguments)
        *arrays, struct = (ctypes.c_void_p * 4).from_address(seen.pop("kernel_params"))
        seen["arrays"] = [ctypes.c_int64.from_address(one).value for one in arrays]
        seen["struct"] = ctypes.string_at(struct, len(expected))

    assert hasattr(cupy.RawKernel, "kernel") and hasattr(cupy.cuda.Function, "ptr")
    monkeypatch.setattr(cupy.cuda.driver, "launchKernel", launch)
    monkeypatch.setattr(cupy.cuda.driver, "ctxGetCurrent", lambda: 0)
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", lambda device: seen.update(device=device))
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda device: Stream())
    monkeypatch.setenv("FASTNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cupy, "RawModule", module)
    monkeypatch.setattr(cupy_driver.CupyDriver, "current_device", lambda _: 99)
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", lambda _: {"major": 8, "minor": 0})
    build = variants.variant(
        "map.cu", variants.Storage(), FORMULA="Bias", WORK="float", PARAMETER="float", SOURCE="float"
    )
    fields = dict.fromkeys(["arrays", "out", "per_channel", "parameter"]) | {"size": 1000}
    expected, x = pack(build, "map", fields).tobytes(), Foreign().__dlpack__()
    cupy_driver.CupyDriver().bind(build, "map", 5, fields, 16, takes=(-1, 0, 2))(x, x[1:], -5, x[2:])
    shape = {f"{name}_dim_{axis}": 1 for name in ("grid", "block") for axis in "yz"}
    shape |= {"grid_dim_x": 5, "block_dim_x": 256, "shared_mem_bytes": 16}
    given = {"f": 42, "device": 99, "stream": Stream.ptr, "arrays": [4104, 4096, -5], "struct": expected, "extra": 0}
    assert seen == {"start": b"\x7fELF", **shape, **given}


class Stream:
    ptr, capturing = 7, False

    def __init__(self):
        self.used = []

    def use(self):
        self.used.append(self)

    def is_capturing(self):
        return self.capturing


class Foreign:
    def __dlpack__(self):
        return cupy.ndarray((4,), "f4", cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, 16, self, 0), 0))


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: stream)
    monkeypatch.setattr(cupy.cuda.Stream, "use", lambda self: stream.used.append(self))
    return stream


def test_overlap_goes_by_address():
    first, again = Foreign().__dlpack__(), Foreign().__dlpack__()
    pairs = [(first[:2], again[2:]), (first[:3], again[2:]), (first[:1:-1], again[:2]), (first[:0:-1], again[:2])]
    backend = GpuBackend(cupy_driver.CupyDriver())
    for order in (1, -1):
        assert [backend.may_overlap(*pair[::order]) for pair in pairs] == [False, True, False, True]


@pytest.mark.filterwarnings("error")
def test_another_librarys_stream_is_used_without_a_warning_and_then_left(stream, monkeypatch):
    monkeypatch.delattr("warnings.catch_warnings")  # which is not safe in threads
    with contextlib.suppress(KeyError), cupy_driver.CupyDriver().on_stream(1234):
        assert [one.ptr for one in stream.used] == [1234]
        raise KeyError
    monkeypatch.undo()
    assert stream.used[1:] == [stream]


def test_one_stream_waits_for_an_event_of_another(monkeypatch):
    def note(name):
        monkeypatch.setattr(cupy.cuda.Stream, name, lambda self, event: seen.append((name, self.ptr, event)) or event)

    seen, driver = [], cupy_driver.CupyDriver()
    note("record"), note("wait_event")
    monkeypatch.setattr(cupy.cuda, "Event", lambda **_: "event")
    monkeypatch.setattr(cupy.cuda.Stream, "is_capturing", lambda self: {5: False, 6: True}[self.ptr])
    for first, then in (5, 0), (5, 6), (6, 0):
        owners.order(driver, first, then)
    assert seen == [("record", 5, "event"), ("wait_event", 0, "event")]


def test_a_new_array_lies_in_another_librarys_memory_and_keeps_it():
    driver, alive = cupy_driver.CupyDriver(), weakref.WeakSet()

    def allocate(size):
        alive.add(owner := Foreign())
        return owner.__dlpack__()

    with driver.allocating(allocate):
        array = driver.empty((2, 2), np.dtype("f4"))
    assert (driver.address(array), len(alive)) == (4096, 1)
    del array
    assert not alive


def test_pytorch_declares_the_quick_query_of_its_stream():
    """Its builds for the CPU lack the function itself."""
    declarations = Path(pytest.importorskip("torch").__file__).with_name("_C") / "__init__.pyi"
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in declarations.read_text("utf-8")


def test_the_default_stream_is_not_asked_whether_it_captures(stream):
    stream.ptr, stream.capturing = 0, True
    assert not cupy_driver.CupyDriver().is_capturing()


def test_views_of_a_captured_result_are_known_as_such():
    array = Foreign().__dlpack__().view(cupy_driver.CupyDriver.captured_type)
    assert {type(view) for view in (array, array[1:], array.reshape(2, 2).T, array[0][()])} == {type(array)}
    assert type(array) is not cupy.ndarray


def test_cupy_takes_a_capsule():
    """It gets as far as asking where the memory is."""
    with pytest.raises(RuntimeError, match="CuPy is built against CUDA"):
        cupy_driver.CupyDriver().view(np.ones(3).__dlpack__())


@pytest.mark.parametrize("library", ["tensorflow", "jax", "torch"])
def test_the_real_libraries_hand_their_arrays_over(library, monkeypatch):
    """On the host, where each has the same rules for DLPack's stream as on a GPU, or stricter ones."""
    module, driver = pytest.importorskip(library), Emulator()

    def view(exported):
        capsule = exported.__dlpack__(stream=1) if hasattr(exported, "__dlpack__") else exported
        holder = types.SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0))
        return np.from_dlpack(holder).view(DeviceArray)

    monkeypatch.setattr(driver, "view", view)
    if library == "torch":
        monkeypatch.setattr(module.cuda, "current_stream", lambda device: types.SimpleNamespace(cuda_stream=9))
    owner, array = owners.borrow(driver, (module.numpy if library == "jax" else module).ones(3))
    assert owner == (owners.PYTORCH if library == "torch" else owners.Owner(may_write=False))
    assert owner.stream(0) == (9 if library == "torch" else None)
    assert array.tolist() == [1, 1, 1]


def test_a_capture_takes_graph_memory_and_refuses_uploads(stream):
    driver, stream.capturing = cupy_driver.CupyDriver(), True
    with driver.graph_memory():
        assert cupy.cuda.get_allocator() is cupy.cuda.malloc_async
    with pytest.raises(RuntimeError, match="use each Regions once"):
        driver.upload(np.ones(3))
