from typing import Any

from fastnn._core.backend import Array, Backend
from fastnn._ops.call import Operation

class Cache:
    def __init__(self, capacity: int = ...) -> None: ...
    def clear(self) -> None: ...
    def run(
        self,
        backend: Backend,
        operation: Operation,
        inputs: tuple[Array, ...],
        arguments: tuple[Any, ...],
        out: Array | None,
        are_parsed: bool = False,
    ) -> Array: ...
    def compute(
        self, backend: Backend, operation: Operation, inputs: tuple[Array, ...], options: tuple[Any, ...], out: Any
    ) -> Array: ...

CACHE: Cache
