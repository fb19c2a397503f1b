"""What the launch code needs from CUDA. CuPy provides it; so does the emulator of the tests."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array, Kernel
from fastnn._core.dtypes import DType
from fastnn._gpu.declarations import Fields, constant
from fastnn._gpu.variants import Variant

THREADS = constant("indexing.cuh", "THREADS")  # in every block
DEFAULT_STREAM = 0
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


class Event(Protocol):
    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class Driver(ABC):
    """Everything acts on the current device, and on its current stream unless another's handle is given."""

    array_type: type[Any]
    captured_type: type[Any]  # its subclass for results that lie in a graph of PyTorch's
    _in_graphs: ClassVar[dict[int, Array]] = {}

    def __init__(self) -> None:
        self.kept: dict[Event, list[Array]] = {}

    @abstractmethod
    def view(self, exported: Any) -> Array:
        """Of a DLPack capsule, an object that exports one for the current stream, or a CUDA array interface."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array: ...

    def scratch(self, size: int) -> Array:
        return self.empty((max(size, 1),), _BYTE)

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Array: ...

    @abstractmethod
    def graph_memory(self) -> AbstractContextManager[Any]:
        """Within it, a capturing stream's allocations belong to its graph. The pool would hand them out again."""

    @abstractmethod
    def allocating(self, allocate: Callable[[int], Array]) -> AbstractContextManager[Any]:
        """Within it, new arrays lie in what `allocate` gives for their size in bytes."""

    def keep_until_finished(self, arrays: list[Array], stream: int) -> None:
        self.kept[self.record(stream)] = arrays

    def release_finished(self) -> None:
        for event in list(self.kept):
            if event.done:
                self.kept.pop(event, None)  # another thread may have been first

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
    def current_stream(self) -> Hashable:
        """Unlike a handle, it tells the threads' own default streams apart."""

    @abstractmethod
    def stream_handle(self) -> int: ...

    @abstractmethod
    def on_stream(self, stream: int) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def record(self, stream: int) -> Event: ...

    @abstractmethod
    def make_wait(self, stream: int, event: Event) -> None: ...

    def order(self, first: int, then: int) -> None:
        """No event may cross the edge of a capture, and none need: what is captured does not run now."""
        if first != then and self.captures(first) == self.captures(then):
            self.make_wait(then, self.record(first))

    @abstractmethod
    def wait_for_device(self) -> None: ...

    @abstractmethod
    def bind(
        self, variant: Variant, name: str, blocks: int, fields: Fields | list[int], shared_bytes: int = 0
    ) -> Kernel:
        """A launch that lacks only its arrays."""

    @abstractmethod
    def is_capturing(self) -> bool: ...

    @abstractmethod
    def captures(self, stream: int | None) -> bool:
        """False for None."""
