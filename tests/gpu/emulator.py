"""A driver that runs the real CUDA sources on the host, under the real launch code."""

import contextlib
import ctypes
import functools
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
from sampling import is_sampled

from fastnn._core.layout import byte_bounds
from fastnn._gpu import variants
from fastnn._gpu.declarations import pack
from fastnn._gpu.driver import THREADS
from gpu import limits
from gpu.builds import INCLUDE_PATH, built_once, texts_of
from gpu.streams import Streams

HEADER = Path(__file__).with_name("emulator.hpp")
COMPILE = [os.environ.get("CXX", "g++"), "-xc++", "-std=c++17", "-Og", "-fPIC", "-fvisibility=hidden", "-w"]
COMPILE += ["-ffp-contract=off", "-fno-strict-aliasing", "-fno-exceptions", "-U_FORTIFY_SOURCE", "-fsanitize=alignment"]
GUARD = 4096


class KernelFault(Exception):
    pass


class DeviceArray(np.ndarray):
    """Stands for cupy.ndarray."""

    ordinal = 0

    def __array_finalize__(self, parent):
        self.ordinal = getattr(parent, "ordinal", 0)

    def __getitem__(self, index):
        """CuPy has no scalars."""
        item = super().__getitem__(index)
        return item if isinstance(item, np.ndarray) else super().__getitem__((*np.index_exp[index], ...))

    def __array_function__(self, function, types, arguments, keywords):
        """CuPy takes NumPy's functions over, so their results stay on the device."""
        result = super().__array_function__(function, types, arguments, keywords)
        if function in (np.broadcast_to, np.stack, np.where, np.concatenate):
            result = result.view(DeviceArray)
            result.ordinal = self.ordinal
        return result


class CapturedArray(DeviceArray):
    pass


def bounds(array):
    return byte_bounds(array.ctypes.data, array.shape, array.strides, array.itemsize)


def memory_at(low, high):
    return np.frombuffer((ctypes.c_uint8 * (high - low)).from_address(low), np.uint8)


@functools.cache
def precompiled_header():
    """Parsing it takes longer than compiling most kernels. GCC finds `name.gch` where `name` is included."""
    settings = (COMPILE, HEADER.read_text("utf-8"))
    command = [*COMPILE, "-xc++-header", "-c", HEADER, "-o"]
    built_once(settings, ".hpp.gch", lambda path: subprocess.run([*command, path], check=True))
    return built_once(settings, ".hpp", lambda path: shutil.copy(HEADER, path))


@functools.cache
def library(source, macros):
    """The kernels of a source file, built by the host's compiler."""
    text = source.read_text("utf-8")
    exports = re.sub(r"(?m)^KERNEL (\w+)\(.*$|^(#(?:if|elif|else|endif).*)$|^.*$", export_line, text)
    program = f'#include "{precompiled_header()}"\n#include "{source}"\n{exports}'

    def build(path):
        command = [*COMPILE, *macros, *(f"-I{folder}" for folder in INCLUDE_PATH), "-c", "-", "-o", f"{path}.o"]
        subprocess.run(command, input=program, text=True, check=True)
        subprocess.run([COMPILE[0], "-shared", f"{path}.o", "-o", path], check=True)

    inputs = precompiled_header().name, texts_of(source), macros
    return ctypes.CDLL(str(built_once(inputs, ".so", build)))


def export_line(match):
    return f"EXPORT({match[1]})" if match[1] else match[2] or ""


def type_name(argument):
    if isinstance(argument, DeviceArray):
        return "pointer"
    if isinstance(argument, np.generic) or (type(argument) is np.ndarray and argument.size == 1):
        return f"{argument.dtype.kind}{argument.itemsize}"
    return type(argument).__name__


class Region:
    """Adjacent memory that a launch may touch. Kernels run on a copy, between guard bands."""

    def __init__(self, low, high, writable):
        self.low, self.high, self.writable = low, high, writable

    def stage(self, poison):
        self.staged = np.empty(self.high - self.low + 2 * GUARD + 256, np.uint8)
        self.start = GUARD + (self.low - self.staged.ctypes.data) % 256  # so alignment is kept
        self.end = self.start + self.high - self.low
        self.staged[: self.start] = self.staged[self.end :] = poison
        self.staged[self.start : self.end] = memory_at(self.low, self.high)

    def translate(self, address):
        return self.staged.ctypes.data + self.start + address - self.low

    def outcome(self, poison):
        if (self.staged[: self.start] != poison).any() or (self.staged[self.end :] != poison).any():
            raise KernelFault("a write outside an array")
        content = self.staged[self.start : self.end]
        if not self.writable and not np.array_equal(content, memory_at(self.low, self.high)):
            raise KernelFault("a write to an input")
        return content


def regions_of(arguments, parameters):
    pointers = [(*bounds(a), p == "output") for a, p in zip(arguments, parameters, strict=True) if p.endswith("put")]
    regions = []
    for low, high, writable in sorted(pointers):
        if regions and low < regions[-1].high:
            regions[-1].high, regions[-1].writable = max(high, regions[-1].high), writable or regions[-1].writable
        else:
            regions.append(Region(low, high, writable))
    return regions


class Emulator:
    """Has the methods of `CupyDriver`."""

    array_type, captured_type = DeviceArray, CapturedArray
    granted = limits.SHARED_BYTES  # to a block; so little that short windows reach the steps through scratch
    lock = threading.Lock()  # a library has one set of fibers

    def __init__(self):
        self.current, self.uploads, self.stream, self.in_graph = 0, 0, 0, False
        self.streams, self.allocate, self.held = Streams(), None, {}

    def view(self, exported):
        """What stands for a capsule is an array, which also stands for an interface's address."""
        if hasattr(exported, "__cuda_array_interface__") and not hasattr(exported, "__dlpack__"):
            assert exported.__cuda_array_interface__.get("stream") is None, "CuPy would make the host wait"
            exported = exported.__cuda_array_interface__["data"][0]
        elif not isinstance(exported, np.ndarray):
            exported = exported.__dlpack__(stream=self.stream or 1, max_version=(1, 0), copy=None)
        return exported.view(DeviceArray)

    def empty(self, shape, dtype):
        size = int(np.prod(shape, dtype="i8")) * dtype.itemsize
        memory = self.allocate(size + 256) if self.allocate else np.full(size + 256, 0xFF, np.uint8)
        array = memory[-memory.ctypes.data % 256 :][:size].view(dtype).reshape(shape).view(DeviceArray)
        array.ordinal = self.current
        return array

    def scratch(self, size):
        return self.empty((max(size, 1),), np.dtype(np.uint8))

    def upload(self, array):
        self.uploads += 1
        copy = self.empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    @contextlib.contextmanager
    def setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def graph_memory(self):
        return self.setting("in_graph", True)

    def allocating(self, allocate):
        return self.setting("allocate", allocate)

    def address(self, array):
        return array.ctypes.data

    def device_of(self, array):
        return array.ordinal

    def using(self, device):
        return self.setting("current", device)

    def current_device(self):
        return self.current

    def current_stream(self):
        return self.stream

    def stream_handle(self, device):
        return self.stream

    def on_stream(self, stream):
        return self.setting("stream", stream)

    def record(self, stream):
        return self.streams.record(stream)

    def make_wait(self, stream, event):
        self.streams.make_wait(stream, event)

    def wait_for_device(self):
        self.streams.finish()

    def checks_limits(self, variant):
        """NVRTC takes longer over a build than most tests do with it."""
        return limits.HAS_NVRTC and is_sampled(variant, one_in=8)

    def most_shared_bytes(self):
        return self.granted

    def bind(self, variant, name, blocks, fields, shared_bytes=0, takes=()):
        by_value = pack(variant, name, fields)

        def kernel(*arrays):
            arrays = [arrays[number] for number in takes] or arrays
            assert all(type(one) is int or isinstance(one, np.ndarray) for one in arrays), (
                "CuPy's driver takes no other"
            )
            arrays = [np.int64(one) if type(one) is int else one for one in arrays]
            if self.checks_limits(variant):
                with self.lock:
                    usage = limits.usages(variant)[name]
                limits.check(usage, blocks, 8 * len(arrays) + by_value.nbytes, shared_bytes, self.granted)
            self.launch(variant, name, blocks, THREADS, (*arrays, by_value), shared_bytes)

        return kernel

    def is_capturing(self):
        return self.captures(self.stream)

    def captures(self, stream):
        return stream in self.streams.capturing

    def launch(self, variant, name, blocks, threads, arguments, shared_bytes=0):
        kernels = library(variants.SOURCES / variant.file, variant.macros)
        signature, run = getattr(kernels, f"signature_of_{name}"), getattr(kernels, f"run_{name}")
        signature.restype = run.restype = ctypes.c_char_p
        with self.lock:
            parameters = signature().decode().split()
            self.check_launch(blocks, threads, arguments, parameters)
            regions, outcomes = regions_of(arguments, parameters), []
            for backwards, poison in [(False, 0xFF), (True, 0x3C)]:
                for region in regions:
                    region.stage(poison)
                values = [self.value_of(argument, regions) for argument in arguments]
                pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
                if fault := run(pointers, blocks, threads, shared_bytes, backwards, poison):
                    raise KernelFault(fault.decode())
                outcomes.append([region.outcome(poison) for region in regions])
        for region, forwards, backwards in zip(regions, *outcomes, strict=True):
            if not np.array_equal(forwards, backwards):
                raise KernelFault("the result depends on the order of threads, or on memory that was never written")
            if region.writable:
                memory_at(region.low, region.high)[:] = forwards

    def check_launch(self, blocks, threads, arguments, parameters):
        if not (1 <= blocks < 2**31 and 32 <= threads <= THREADS and threads % 32 == 0):
            raise KernelFault(f"a launch of {blocks} blocks of {threads} threads")
        expected = ["pointer" if parameter.endswith("put") else parameter for parameter in parameters]
        if [type_name(argument) for argument in arguments] != expected:
            raise KernelFault(f"arguments of types {[type_name(a) for a in arguments]} for parameters {expected}")
        if any(argument.ordinal != self.current for argument in arguments if isinstance(argument, DeviceArray)):
            raise KernelFault("an array of another device")

    def value_of(self, argument, regions):
        if not isinstance(argument, DeviceArray):
            return np.array(argument)
        address = argument.ctypes.data
        return np.array(next(r.translate(address) for r in regions if r.low <= address < r.high), np.uint64)
