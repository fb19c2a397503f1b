from collections.abc import Sequence
from types import ModuleType
from typing import Any

class Launch:
    def __init__(
        self,
        cuda: ModuleType,
        device: int,
        function: int,
        blocks: int,
        threads: int,
        shared_bytes: int,
        struct: bytes,
        takes: Sequence[int],
    ) -> None: ...
    def __call__(self, *arguments: Any) -> None: ...
