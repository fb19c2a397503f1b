"""The builds of the CUDA sources, and their cache on disk.

A build is a file and some macros. Their values come from the tables here and in the launch code, never from a caller.
"""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fastnn._dtypes import Element

SOURCES = Path(__file__).with_name("cuda")
# Without contraction, every build of an algorithm rounds alike.
OPTIONS = ["--std=c++17", "--ftz=false", "--fmad=false", "--device-as-default-execution-space"]

# The element types that get builds of their own. Calls on any other, or on a mixture, share the build for Any.
ANY = "Any"
_OWN_BUILDS = {
    Element.UINT8: "u8",
    Element.BOOL: "Bool",
    Element.FLOAT16: "Half",
    Element.BFLOAT16: "BFloat",
    Element.FLOAT32: "float",
    Element.FLOAT64: "double",
}
WORK_TYPES = {
    Element.INT64: "i64",
    Element.UINT64: "u64",
    Element.FLOAT32: "float",
    Element.FLOAT64: "double",
    Element.COMPLEX64: "Complex64",
    Element.COMPLEX128: "Complex128",
    Element.EXTENDED: "Extended",
}


class Variant(NamedTuple):
    file: str
    macros: tuple[str, ...]


def variant(file: str, element: Element | None, **macros: str) -> Variant:
    macros["ELEMENT"] = ANY if element is None else _OWN_BUILDS[element]
    return Variant(file, tuple(f"-D{name}={value}" for name, value in sorted(macros.items())))


def own_build(*types: Element) -> Element | None:
    """The type of dense arrays, if they have only one and it has a build; None stands for Any."""
    return types[0] if len(set(types)) == 1 and types[0] in _OWN_BUILDS else None


def pack_of(element: Element | None) -> int:
    """PACK in elements.cuh."""
    return 4 if element is None else 16 // element.size


def options_for(variant: Variant, architecture: str) -> list[str]:
    return [*OPTIONS, *variant.macros, f"--gpu-architecture={architecture}", f"--include-path={SOURCES}"]


@cache
def source_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.cu*")))).hexdigest()


@cache
def _fallback_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="fastnn-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FASTNN_CACHE_DIR") or Path(base, "fastnn"))


def cached_binary(
    variant: Variant, architecture: str, compiler: str, run: Callable[[str, str, list[str]], tuple[bytes, str]]
) -> Path:
    """The file of a build, which `run` compiles unless an earlier process has."""
    key = hashlib.sha256(repr((source_digest(), variant, OPTIONS, architecture, compiler)).encode()).hexdigest()[:32]
    name = f"{key}.{'cubin' if architecture.startswith('sm_') else 'ptx'}"
    path = _cache_folder() / name
    if os.path.isfile(path) and path.stat().st_size:
        return path
    binary, _ = run((SOURCES / variant.file).read_text(), variant.file, options_for(variant, architecture))
    try:
        return _write_whole(path, binary)
    except OSError:  # a read-only or full home
        return _write_whole(_fallback_folder() / name, binary)


def _write_whole(path: Path, content: bytes) -> Path:
    """Other processes see the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, path.name).write_bytes(content)
        Path(folder, path.name).replace(path)
    return path
