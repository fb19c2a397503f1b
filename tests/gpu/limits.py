"""What NVRTC's real binary of a kernel takes, and whether a GPU would accept a launch of it."""

import functools
import json
import os
import re
import struct
from importlib.util import find_spec
from typing import NamedTuple

from fastnn._gpu import variants
from fastnn._gpu.driver import THREADS, ceil_div
from gpu.builds import INCLUDE_OPTION, built_once, texts_of

HAS_NVRTC = find_spec("cupy") is not None and not os.environ.get("FASTNN_TEST_NO_NVRTC")
# Of a block, on every GPU that we support.
SHARED_BYTES, REGISTERS, PARAMETER_BYTES = 48 << 10, 64 << 10, 4096
# The attributes in a kernel's section `.nv.info`, and the format of those whose size is given.
MAX_THREADS, PARAMETER_SIZE, SIZED = 0x05, 0x19, 4


class RefusedLaunch(Exception):
    pass


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    parameter_bytes: int
    most_threads: int


def sections_of(elf):
    (start,) = struct.unpack_from("<Q", elf, 0x28)
    header_size, count, of_names = struct.unpack_from("<HHH", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, start + number * header_size) for number in range(count)]
    contents = [(name, elf[offset : offset + size]) for name, offset, size in headers]
    names = contents[of_names][1]
    return {names[name : names.index(0, name)].decode(): content for name, content in contents}


def attributes_of(section):
    """The first number of each."""
    attributes, at = {}, 0
    while at < len(section):
        form, attribute, value = struct.unpack_from("<BBH", section, at)
        attributes[attribute] = struct.unpack_from("<I", section, at + 4)[0] if form == SIZED else value
        at += 4 + value * (form == SIZED)
    return attributes


def read_usages(binary, log):
    sections, usages = sections_of(binary), {}
    for report in log.split("Compiling entry function '")[1:]:
        name = report.partition("'")[0]
        attributes = attributes_of(sections[f".nv.info.{name}"])
        usages[name] = Usage(
            registers=int(re.search(r"Used (\d+) registers", report)[1]),
            spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill", report))),
            shared_bytes=sum(map(int, re.findall(r"(\d+) bytes smem", report))),
            parameter_bytes=attributes[PARAMETER_SIZE],
            most_threads=attributes[MAX_THREADS],
        )
    return usages


@functools.cache
def usages(build, capability=90):
    """Of each kernel in the build, by its name."""
    from fastnn._gpu.cupy_driver import nvrtc, run_nvrtc

    source = variants.SOURCES / build.file
    options = [*variants.options_for(build, f"sm_{capability}"), "--ptxas-options=--verbose"]

    def compile_to(path):
        path.write_text(json.dumps(read_usages(*run_nvrtc(source.read_text("utf-8"), build.file, options))))

    settings = [option for option in options if not option.startswith(INCLUDE_OPTION)]
    path = built_once((texts_of(source), settings, nvrtc.getVersion(), Usage._fields), ".json", compile_to)
    return {name: Usage(*numbers) for name, numbers in json.loads(path.read_text("utf-8")).items()}


def rounded_up(value, unit):
    return ceil_div(value, unit) * unit


def check(usage, blocks, parameter_bytes, dynamic_bytes, granted=SHARED_BYTES):
    static_bytes = rounded_up(usage.shared_bytes, 16)  # where the dynamic part starts
    if static_bytes + dynamic_bytes > granted:
        raise RefusedLaunch(f"{static_bytes} static and {dynamic_bytes} dynamic bytes of shared memory")
    if usage.most_threads < THREADS or rounded_up(usage.registers, 8) * THREADS > REGISTERS:
        raise RefusedLaunch(f"{THREADS} threads of {usage.registers} registers, for at most {usage.most_threads}")
    if not parameter_bytes == usage.parameter_bytes <= PARAMETER_BYTES:
        raise RefusedLaunch(f"{parameter_bytes} bytes of parameters, where the kernel takes {usage.parameter_bytes}")
    if not 1 <= blocks < 2**31:
        raise RefusedLaunch(f"a grid of {blocks} blocks")
