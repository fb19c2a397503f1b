"""Regions on a device: for each pooled axis, its boundaries and the last cell that holds each position."""

import numpy as np

from fastnn._core.backend import Array
from fastnn._core.plans import PoolPlan
from fastnn._gpu.driver import Driver

_IN_GRAPHS: dict[int, Array] = {}  # kept for good, since nothing says when a graph is gone


class Tables:
    """The copies stay with the regions. Each stream has its own, so no stream waits for another, and CuPy's pool
    cannot hand one out while a kernel still reads it."""

    def __init__(self, driver: Driver, plan: PoolPlan) -> None:
        pooled = [boundaries for place in plan.index_order if (boundaries := plan.axes[place][1]) is not None]
        # Mixed negative and positive axes can change places with the rank, so the key says which is which.
        key = (driver, driver.current_device(), *(id(boundaries.base) for boundaries in pooled))
        self.driver, self.copies = driver, plan.uploads.setdefault(key, {})
        self.boundaries = [np.arange(2)] * (3 - len(pooled)) + pooled  # of three axes, in index order
        self.axes, start = [], 0
        for boundaries in self.boundaries:
            sizes = {"length": int(boundaries[-1]), "cells": len(boundaries) - 1, "overlap": int(plan.overlapping)}
            self.axes.append({**sizes, "starts": start, "last_cells": start + len(boundaries)})
            start += len(boundaries) + sizes["length"]

    def __call__(self) -> Array:
        """For the current stream."""
        driver, stream = self.driver, self.driver.current_stream()
        if self.copies and driver.is_capturing():
            copy = next(iter(self.copies.values()))
            return _IN_GRAPHS.setdefault(id(copy), copy)
        if stream not in self.copies:
            tables: list[Array] = []
            for boundaries in self.boundaries:
                tables += [boundaries, np.arange(len(boundaries) - 1, dtype=np.int32).repeat(np.diff(boundaries))]
            self.copies.setdefault(stream, driver.upload(np.concatenate(tables, dtype=np.int32)))
        return self.copies[stream]
