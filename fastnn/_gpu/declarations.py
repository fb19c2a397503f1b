"""Reading the CUDA sources' declarations, so that no struct or constant is written a second time in Python.

A kernel takes its arrays' addresses, and then one struct by value. The launch code fills that by name:

    struct Parameters {              {
        i64 size;                        "size": 1000,
        Divisor length, runs;            "length": 96, "runs": None,
        float weights[3];                "weights": [0.5, 2],
        ElementType rounding;            "rounding": Element.FLOAT16,
    };                               }

Every field must be named. None, for one that this launch does not read, and the rest of an array are zeros. An enum
takes the Python member of the same name, a Divisor its value, and a small struct a tuple. A struct may be a
template, but has no base class and no `#if`. A type or a length may be a macro of the build, a `using` or a
`constexpr` that is a plain name or number, or `a ? b : c` of those.
"""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastnn._core.dtypes import DType

SOURCES = Path(__file__).with_name("cuda")
INCLUDE_PATH = (SOURCES, SOURCES.parents[1] / "_math")

Fields = Mapping[str, Any]
_SCALARS = {"bool": "?", "int": "i4", "unsigned": "u4", "i64": "i8", "u64": "u8", "float": "f4", "double": "f8"}
_search = cache(re.search)  # all the builds of a source look for the same structs in its text


class Variant(NamedTuple):
    file: str
    macros: tuple[str, ...]


@cache
def source_text(file: str) -> str:
    """Without comments, and followed by what it includes."""
    text = ""
    for name in (names := [file]):
        for path in (folder / name for folder in INCLUDE_PATH if (folder / name).exists()):
            own = re.sub("//.*", "", path.read_text("utf-8"))
            names += [header for header in re.findall('#include "(.+)"', own) if header not in names]
            text += own
    return text


def constant(file: str, name: str) -> int:
    return int(_resolved(name, _definitions(file)))


def pack(build: Variant, kernel: str, fields: Fields) -> NDArray[np.void]:
    """The struct that a kernel takes, as an array of one element."""
    struct = np.zeros(1, _struct_of(*build, kernel))
    _fill(struct.reshape(()), fields, kernel)
    return struct


def _fill(target: NDArray[Any], value: Any, path: str) -> None:
    if value is None:
        return
    if target.ndim:
        if len(value) > len(target):
            raise ValueError(f"the GPU's kernels take at most {len(target)} of {path}, not {len(value)}")
        for index, item in enumerate(value):
            _fill(target[index, ...], item, path)
    elif names := target.dtype.names:
        value = _by_name(value, names)
        if wrong := value.keys() ^ names:
            raise TypeError(f"missing or unknown fields of {path}: {sorted(wrong)}")
        for name in names:
            _fill(target[name], value[name], f"{path}.{name}")
    elif enum := target.dtype.metadata:
        target[...] = enum[value.name]
    else:
        target[...] = value


def _by_name(value: Any, names: tuple[str, ...]) -> Any:
    if "magic" in names:
        shift = (value - 1).bit_length()
        magic, short_magic = (-(-(1 << bits + shift) // value) for bits in (63, 31))
        return {"value": value, "magic": magic, "shift": shift, "short_magic": short_magic}
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", names), value, strict=True))
    return value


@cache
def _definitions(file: str) -> dict[str, str]:
    lines = re.findall(r"(?m)^(?:using|constexpr \w+) (.*);", source_text(file))
    return dict(pair for line in lines for pair in re.findall(r"(\w+) = ([^,]+)", line))


def _resolved(text: str, names: Mapping[str, str]) -> str:
    if choice := re.fullmatch(r"(\w+) \? (\w+) : (\w+)", text):
        text = choice[2] if int(_resolved(choice[1], names)) else choice[3]
    return _resolved(names[text], names) if names.get(text, text) != text else text


@cache
def _struct_of(file: str, macros: tuple[str, ...], kernel: str) -> DType:
    text = source_text(file)
    names = _definitions(file) | dict(macro.removeprefix("-D").split("=") for macro in macros)
    names = {name: meaning for name, meaning in names.items() if name not in _SCALARS}
    return _dtype(re.findall(rf"\b{kernel}\([^)]*BY_VALUE (.+?) \w+\)", text)[0], text, names)


def _dtype(type: str, text: str, names: dict[str, str]) -> DType:
    name, _, arguments = _resolved(type, names).removesuffix(">").partition("<")
    if name in _SCALARS:
        return np.dtype(_SCALARS[name])
    if enum := _search(rf"enum (?:class )?{name} : i64 {{([\w\s,]*)}}", text):
        return np.dtype("i8", metadata={member: i for i, member in enumerate(re.findall(r"\w+", enum[1]))})
    struct = _search(rf"(?ms)^(?:template <([^\n]*)> )?struct {name} {{$(.*?)^}};", text)
    if struct is None:
        raise TypeError(f"a kernel's parameter cannot be a {type}")
    parameters = zip(re.findall(r"\w+ (\w+)", struct[1] or ""), arguments.split(", "), strict=False)
    names = names | {parameter: _resolved(argument, names) for parameter, argument in parameters}
    fields: list[Any] = []
    # A field's line is indented once. A method's has a bracket, and a constant's or an alias's has `=`.
    for own_type, declared in re.findall(r"(?m)^    (\w+(?:<.*>)?) ([^(=\n]+);\s*$", struct[2]):
        for field, length in re.findall(r"(\w+)(?:\[(.*?)\])?", declared):
            shape = (int(_resolved(length, names)),) if length else ()
            fields.append((field, _dtype(own_type, text, names), shape))
    return np.dtype(fields, align=True)
