"""Choosing among launches that give the same bits, by timing them once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

from fastnn._gpu.driver import Driver

Candidate = TypeVar("Candidate")


class Tuner:
    """Remembers the winners for the keys that were used last."""

    def __init__(self, capacity: int = 256) -> None:
        self.capacity = capacity
        self.winners: OrderedDict[Hashable, Any] = OrderedDict()
        self.lock = threading.Lock()  # held while timing too, so that two timings never disturb each other

    def best(
        self, driver: Driver, key: Hashable, candidates: Sequence[Candidate], launch: Callable[[Candidate], None]
    ) -> Candidate:
        """Launching must be repeatable. A capturing stream cannot be timed, and gets the first candidate."""
        with self.lock:
            if key not in self.winners:
                if driver.is_capturing():
                    return candidates[0]
                launch(candidates[0])  # which compiles the kernel, and warms the cache for all alike
                self.winners[key] = min(candidates, key=lambda candidate: driver.seconds(partial(launch, candidate)))
                if len(self.winners) > self.capacity:
                    self.winners.popitem(last=False)
            self.winners.move_to_end(key)
            winner: Candidate = self.winners[key]
            return winner
