"""What a chunk may be. A Dask array declares a type and a dtype for its chunks, but holds them to neither."""

import numpy as np

from fastnn._core.backend import Array
from fastnn._core.dtypes import DType, native
from fastnn._core.meaning import is_masked, refuse_own_arithmetic
from fastnn._devices import BACKENDS


def check(name: str, chunk: Array, may_be_masked: bool) -> None:
    if type(chunk) in BACKENDS:
        return
    refuse_own_arithmetic("chunk", chunk, f"pass {name}.map_blocks(lambda chunk: {{}}, dtype={name}.dtype)")
    if is_masked(chunk) and not may_be_masked:
        floats = ".astype(float)" * (chunk.dtype.kind in "biu")
        filled = "where, False" if name == "where" else f"{name}{floats}, np.nan"
        raise TypeError(f"{name} has masked chunks, but only a reduction's x may; pass da.ma.filled({filled})")


def as_declared(name: str, dtype: DType, chunk: Array, may_be_masked: bool = False) -> Array:
    """Floats may be rounded to the declared dtype, but no other value may change."""
    chunk = np.asarray(chunk) if np.isscalar(chunk) else chunk
    check(name, chunk, may_be_masked)
    if native(chunk.dtype) == native(dtype):
        return chunk
    may_round = dtype.kind not in "biu" and (chunk.dtype.kind != "c" or dtype.kind == "c")
    converted = (chunk if dtype.kind == "c" else chunk.real).astype(dtype)
    if not may_round and (converted != chunk).any():
        raise TypeError(f"{name} is declared as {dtype}, but has a chunk of {chunk.dtype} whose values do not fit that")
    return converted
