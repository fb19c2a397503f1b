"""The dtypes that operations take, the dtypes that they give, and the precision in between."""

from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np

from fastnn._core.arguments import shown

DType = np.dtype[Any]


class Kind(IntEnum):
    """Each holds the values of those before it."""

    BOOL = 0
    INTEGER = 1
    FLOATING = 2
    COMPLEX = 3


class Element(IntEnum):
    """A dtype: its number in the kernels (a test compares their tables with this one), its kind and its bytes."""

    kind: Kind
    size: int

    BOOL = 0, Kind.BOOL, 1
    INT8 = 1, Kind.INTEGER, 1
    INT16 = 2, Kind.INTEGER, 2
    INT32 = 3, Kind.INTEGER, 4
    INT64 = 4, Kind.INTEGER, 8
    UINT8 = 5, Kind.INTEGER, 1
    UINT16 = 6, Kind.INTEGER, 2
    UINT32 = 7, Kind.INTEGER, 4
    UINT64 = 8, Kind.INTEGER, 8
    FLOAT16 = 9, Kind.FLOATING, 2
    BFLOAT16 = 10, Kind.FLOATING, 2
    FLOAT32 = 11, Kind.FLOATING, 4
    FLOAT64 = 12, Kind.FLOATING, 8
    COMPLEX64 = 13, Kind.COMPLEX, 8
    COMPLEX128 = 14, Kind.COMPLEX, 16
    EXTENDED = 15, Kind.FLOATING, 16  # in scratch only: float64's digits or more, with a far wider range

    def __new__(cls, number: int, kind: Kind, size: int) -> "Element":
        element = int.__new__(cls, number)
        element._value_, element.kind, element.size = number, kind, size
        return element

    @property
    def part(self) -> "Element":
        """The type of a complex number's two parts; any other type itself."""
        return Element[f"FLOAT{4 * self.size}"] if self.kind == Kind.COMPLEX else self

    @property
    def fits_float32(self) -> bool:
        return self.size < 4 or self.part == Element.FLOAT32


Kinds = tuple[Kind, ...]
ANY_KIND = tuple(Kind)
NUMBERS = (Kind.INTEGER, Kind.FLOATING, Kind.COMPLEX)
REALS = (Kind.INTEGER, Kind.FLOATING)
REALS_AND_BOOL = (Kind.BOOL, *REALS)

_KIND_NAMES = {
    Kind.BOOL: "bool",
    Kind.INTEGER: "an integer type",
    Kind.FLOATING: "float16, bfloat16, float32, float64",
    Kind.COMPLEX: "complex64, complex128",
}


@lru_cache(maxsize=128)
def _lookup(dtype: DType) -> Element | None:
    return Element.__members__.get(dtype.name.upper())


def element_of(name: str, dtype: DType, kinds: Kinds = ANY_KIND) -> Element:
    """Raises unless the argument `name` has a dtype of one of the kinds."""
    element = _lookup(dtype)
    if element is None or element.kind not in kinds:
        raise TypeError(f"{name} has dtype {dtype}, but must be one of: {', '.join(_KIND_NAMES[k] for k in kinds)}")
    return element


def native(dtype: DType) -> DType:
    """In this machine's byte order, and without metadata."""
    if dtype.metadata is not None and _lookup(dtype) is not None:
        return np.dtype(dtype.type)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def floating(dtype: DType) -> DType:
    """float64 for integers and bool, and any other dtype itself."""
    return np.dtype(np.float64) if element_of("x", dtype).kind in (Kind.BOOL, Kind.INTEGER) else dtype


def requested(dtype: Any) -> DType | None:
    try:
        return None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError, OverflowError, RecursionError):
        raise TypeError(f"dtype={shown(dtype)} does not name a dtype") from None


def result_dtype(dtype: DType | None, default: DType, lowest: Kind, highest: Kind = Kind.COMPLEX) -> DType:
    """The dtype that the caller asked for, if it is of a kind that the operation can give, or else the default."""
    if dtype is None:
        return native(default)
    element = _lookup(dtype)
    if element is None or not lowest <= element.kind <= highest:
        allowed = ", ".join(_KIND_NAMES[kind] for kind in Kind if lowest <= kind <= highest)
        raise TypeError(f"dtype={dtype} cannot hold this result; it must be one of: {allowed}")
    return native(dtype)


def working_float(*elements: Element) -> Element:
    """The narrowest precision for arithmetic on values of these types."""
    return Element.FLOAT32 if all(element.fits_float32 for element in elements) else Element.FLOAT64


def working_integer(element: Element) -> Element:
    """The narrowest lanes that hold these integers as they are."""
    if element.size < 4 or element == Element.INT32:
        return Element.INT32
    return Element.UINT64 if element == Element.UINT64 else Element.INT64
