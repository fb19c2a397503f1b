"""What a task makes of its chunks. A Dask array declares a type and a dtype for them, but holds them to neither."""

from typing import Any, NamedTuple

import numpy as np

from fastnn._core.backend import Array
from fastnn._core.dtypes import DType, Kind, element_of, floating, native
from fastnn._core.meaning import gap_of, is_masked, plain, refuse_own_arithmetic
from fastnn._devices import BACKENDS, adopt, run, viewed
from fastnn._ops.call import Call, Operation, Options
from fastnn._ops.execution import CACHE, Cache


class Recipe(NamedTuple):
    operation: Operation
    options: Options
    dtypes: dict[str, DType]  # of the inputs, as they are declared

    @classmethod
    def of(cls, call: Call) -> "Recipe":
        return cls(call.alone or type(call), call.chunk_options, {name: one.dtype for name, one in call.inputs.items()})

    def run(self, *chunks: Array, cache: Cache = CACHE) -> Any:
        """A NumPy operand that was mixed in joins chunks that are on a GPU."""
        resident = next((chunk for chunk in chunks if type(chunk) is not np.ndarray), chunks[0])
        inputs = [adopt("x", resident)[0].beside(resident, one) if type(one) is np.ndarray else one for one in chunks]
        return run(self.operation, dict(zip(self.dtypes, inputs, strict=True)), self.options, None, cache)


def check(name: str, chunk: Array, may_be_masked: bool) -> None:
    """What `plain` refuses of an array's `meta`, with advice that stays lazy."""
    if type(chunk) in BACKENDS:
        return
    dtype = f"{name}.dtype" if hasattr(chunk, "todense") else "float"  # which Dask cannot always find out
    refuse_own_arithmetic("chunk", chunk, f"pass {name}.map_blocks(lambda chunk: {{}}, dtype={dtype})")
    if is_masked(chunk) and not may_be_masked:
        floats = ".astype(float)" * (chunk.dtype.kind in "biu" and gap_of(name) == "np.nan")
        filled = f"{name}{floats}, {gap_of(name)}"
        raise TypeError(f"{name} has masked chunks, but only a reduction's x may; pass da.ma.filled({filled})")


def as_declared(name: str, dtype: DType, chunk: Array, may_be_masked: bool = False, may_float: bool = False) -> Array:
    """Values may be rounded to a floating dtype, but must fit any other.

    With `may_float`, floats that are declared as integers stay floats, as in a packed netCDF variable.
    """
    if type(chunk) not in BACKENDS:
        check(name, chunk, may_be_masked)
        chunk = plain(f"a chunk of {name}", chunk, may_be_masked=may_be_masked)
    chunk = viewed(name, chunk)
    if native(chunk.dtype) == native(dtype):
        return chunk
    own = element_of(f"a chunk of {name}", chunk.dtype).kind
    dtype = floating(dtype) if may_float and own == Kind.FLOATING else dtype
    kind = element_of(name, dtype).kind
    converted = (chunk if kind == Kind.COMPLEX else chunk.real).astype(dtype, copy=False)
    if (kind < Kind.FLOATING or kind < own) and (converted != chunk).any():
        raise TypeError(
            f"{name} is declared as {dtype}, but has a chunk of {chunk.dtype} whose values do not fit that; "
            f"pass {name}.astype({'complex' if own == Kind.COMPLEX else 'float'})"
        )
    return converted
