"""What the launch code needs from CUDA. CuPy provides it; so does the emulator of the tests."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastnn._arguments import Shape
from fastnn._backend import Array
from fastnn._dtypes import DType
from fastnn._gpu.variants import Variant

THREADS = 256  # the most that a kernel is compiled for
_MOST_BLOCKS = 1 << 20  # every kernel strides over its work, so any grid is right


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def blocks_for(threads: int, per_block: int = THREADS) -> int:
    return min(ceil_div(threads, per_block), _MOST_BLOCKS)


def team_for(items: int) -> int:
    """The fewest lanes of a warp, a power of two, that have at most one item each; or all 32."""
    return min(1 << (items - 1).bit_length(), 32)


class Driver(ABC):
    """Everything acts on the current device and its current stream, and only `seconds` waits for them."""

    array_type: type[Any]

    @abstractmethod
    def view(self, foreign: Any) -> Array:
        """Another library's CUDA array, without a copy, and ordered after that library's pending work."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array: ...

    def scratch(self, size: int) -> Array:
        return self.empty((max(size, 1),), np.dtype(np.uint8))

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Array: ...

    @abstractmethod
    def share(self, array: Array) -> Callable[[], Array]:
        """For an array that this stream is still writing: a function that makes it safe to use on any stream."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def may_overlap(self, a: Array, b: Array) -> bool: ...

    @abstractmethod
    def device_of(self, array: Array) -> int: ...

    @abstractmethod
    def using(self, device: int) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def launch(
        self, variant: Variant, name: str, blocks: int, threads: int, arguments: tuple[Any, ...], shared_bytes: int = 0
    ) -> None: ...

    @abstractmethod
    def is_capturing(self) -> bool: ...

    @abstractmethod
    def seconds(self, work: Callable[[], None]) -> float: ...
