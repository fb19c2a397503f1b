"""The builds of the CUDA sources, and their cache on disk.

A build is a file and some macros. Their values come from the tables here and in the launch code, never from a caller.
"""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fastnn._core.dtypes import Element
from fastnn._gpu.declarations import INCLUDE_PATH, SOURCES, Variant, constant
from fastnn._system import cache_folder

# Without contraction, every build of an algorithm rounds alike.
OPTIONS = ["--std=c++17", "--ftz=false", "--fmad=false", "--device-as-default-execution-space"]
OLDEST_CAPABILITY = 70
PACK_BYTES, _ANY_PACK = constant("elements.cuh", "PACK_BYTES"), constant("elements.cuh", "ANY_PACK")

# The element types that get builds of their own. Calls on any other, or on a mixture, share the build for Any.
# Reductions have one for every type.
_OWN_BUILDS = (Element.UINT8, Element.BOOL, Element.FLOAT16, Element.BFLOAT16, Element.FLOAT32, Element.FLOAT64)
NARROW_FLOATS = (Element.FLOAT16, Element.BFLOAT16, Element.FLOAT32)  # which have kernels for small windows and cells
WORK_TYPES = {
    Element.INT32: "int",
    Element.INT64: "i64",
    Element.UINT64: "u64",
    Element.FLOAT32: "float",
    Element.FLOAT64: "double",
    Element.COMPLEX64: "Complex64",
    Element.COMPLEX128: "Complex128",
}
ELEMENT_TYPES = WORK_TYPES | {
    None: "Any",
    Element.BOOL: "Bool",
    Element.INT8: "Int<u8>",
    Element.INT16: "short",
    Element.UINT8: "u8",
    Element.UINT16: "UInt<short>",
    Element.UINT32: "unsigned",
    Element.FLOAT16: "Half",
    Element.BFLOAT16: "BFloat",
}


class Storage(NamedTuple):
    """What a build knows of its arrays. The default serves any."""

    element: Element | None = None
    is_strided: bool = True  # or else dense, from the start of a pack
    is_narrow: bool = False  # so offsets have 32 bits

    @property
    def pack(self) -> int:
        """PACK in elements.cuh."""
        return _ANY_PACK if self.element is None else PACK_BYTES // self.element.size


def variant(file: str, storage: Storage, **macros: str | int) -> Variant:
    element, index = ELEMENT_TYPES[storage.element], "int" if storage.is_narrow else "i64"
    macros |= {"ELEMENT": element, "STRIDED": storage.is_strided, "INDEX": index}
    values = {name: value if isinstance(value, str) else int(value) for name, value in sorted(macros.items())}
    return Variant(file, tuple(f"-D{name}={value}" for name, value in values.items()))


def type_name(element: Element) -> str:
    return ELEMENT_TYPES[own_build(element)]


def own_build(*types: Element) -> Element | None:
    """The type of some arrays, if they have only one and it has a build; None stands for Any."""
    return types[0] if len(set(types)) == 1 and types[0] in _OWN_BUILDS else None


def architecture_for(capability: int, known: Sequence[int]) -> str:
    """For a GPU that NVRTC does not know, the driver compiles the PTX of an older one."""
    oldest = max(OLDEST_CAPABILITY, min(known))
    if capability < oldest:
        raise RuntimeError(
            f"this GPU has compute capability {capability / 10}, but fastnn here needs {oldest / 10} or later"
        )
    return f"sm_{capability}" if capability in known else f"compute_{max(one for one in known if one < capability)}"


def options_for(variant: Variant, architecture: str) -> list[str]:
    folders = [f"--include-path={folder}" for folder in INCLUDE_PATH]
    return [*OPTIONS, *variant.macros, f"--gpu-architecture={architecture}", *folders]


@cache
def source_digest() -> str:
    paths = sorted(path for folder in INCLUDE_PATH for pattern in ("*.cu*", "*.hpp") for path in folder.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@cache
def _fallback_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="fastnn-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def cached_binary(
    variant: Variant, architecture: str, compiler: str, run: Callable[[str, str, list[str]], tuple[bytes, str]]
) -> Path:
    """The file of a build, which `run` compiles unless an earlier process has."""
    facts = source_digest(), variant, OPTIONS, architecture, compiler
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    name = f"{key}.{'cubin' if architecture.startswith('sm_') else 'ptx'}"
    path = cache_folder() / name
    if os.path.isfile(path) and path.stat().st_size:
        return path
    binary, _ = run((SOURCES / variant.file).read_text("utf-8"), variant.file, options_for(variant, architecture))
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
