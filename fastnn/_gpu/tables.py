"""Regions on a device: for each pooled axis, its boundaries and the last cell that holds each position."""

import numpy as np
from numpy.typing import NDArray

from fastnn._core.backend import Array
from fastnn._core.plans import PoolPlan
from fastnn._gpu.driver import Driver

_UNIT_AXIS = [0, 1, 0]  # the tables of an axis of length 1
_IN_GRAPHS: dict[int, Array] = {}  # kept for good, since nothing says when a graph is gone


class Tables:
    """The copies stay with the regions. Each stream has its own, so no stream waits for another, and CuPy's pool
    cannot hand one out while a kernel still reads it."""

    def __init__(self, driver: Driver, plan: PoolPlan) -> None:
        self.driver = driver
        self.pooled = [boundaries for place in plan.index_order if (boundaries := plan.axes[place][1]) is not None]
        # Mixed negative and positive axes can change places with the rank, so the key says which is which.
        key = (driver, driver.current_device(), *(id(boundaries.base) for boundaries in self.pooled))
        self.copies: dict[object, Array] = plan.uploads.setdefault(key, {})

        self.starts = [(0, 2)] * (3 - len(self.pooled))  # of the two tables of three axes, in index order
        end = len(_UNIT_AXIS)
        for boundaries in self.pooled:
            self.starts.append((end, end + len(boundaries)))
            end += len(boundaries) + int(boundaries[-1])

    def __call__(self) -> Array:
        """For the current stream."""
        driver, stream = self.driver, self.driver.current_stream()
        if self.copies and driver.is_capturing():
            copy = next(iter(self.copies.values()))
            return _IN_GRAPHS.setdefault(id(copy), copy)
        if stream not in self.copies:
            parts: list[NDArray[np.int32]] = [np.array(_UNIT_AXIS, np.int32)]
            for boundaries in self.pooled:
                cells = np.arange(len(boundaries) - 1, dtype=np.int32)
                parts += [boundaries.astype(np.int32), cells.repeat(np.diff(boundaries))]
            self.copies.setdefault(stream, driver.upload(np.concatenate(parts)))
        return self.copies[stream]
