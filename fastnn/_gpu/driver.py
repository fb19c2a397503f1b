"""What the launch code needs from CUDA. CuPy provides it; so does the emulator of the tests."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array, Kernel
from fastnn._core.dtypes import DType
from fastnn._gpu.arguments import Words
from fastnn._gpu.variants import Variant

THREADS = 256  # in every block
_BYTE = np.dtype(np.uint8)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def blocks_for(threads: int) -> int:
    return ceil_div(threads, THREADS)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def team_for(items: int) -> int:
    """The fewest lanes of a warp, a power of two, that have at most one item each; or all 32."""
    return min(power_of_two(items), 32)


class Driver(ABC):
    """Everything acts on the current device and its current stream, and nothing waits for them."""

    array_type: type[Any]
    _in_graphs: ClassVar[dict[int, Array]] = {}

    @abstractmethod
    def view(self, foreign: Any) -> Array:
        """Another library's CUDA array, without a copy, and ordered after that library's pending work.

        Its memory stays in use until the work that was queued while the view lived has run.
        """

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array: ...

    def scratch(self, size: int) -> Array:
        return self.empty((max(size, 1),), _BYTE)

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Array: ...

    @abstractmethod
    def graph_memory(self) -> AbstractContextManager[Any]:
        """Within it, a capturing stream's allocations belong to its graph. The pool would hand them out again."""

    def keep_for_graphs(self, array: Array) -> Array:
        """For good, since nothing says when a graph is gone."""
        return self._in_graphs.setdefault(id(array), array)

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def may_overlap(self, a: Array, b: Array) -> bool: ...

    @abstractmethod
    def device_of(self, array: Array) -> int: ...

    @abstractmethod
    def using(self, device: int) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def current_stream(self) -> Hashable: ...

    @abstractmethod
    def bind(self, variant: Variant, name: str, blocks: int, parameters: Words, shared_bytes: int = 0) -> Kernel:
        """A launch that lacks only its arrays."""

    @abstractmethod
    def is_capturing(self) -> bool: ...
