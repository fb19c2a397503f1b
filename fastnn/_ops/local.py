"""Calls whose results depend on nearby inputs only, and so can be cut into tiles: Dask's chunks, and the epilogue's."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastnn._ops.call import Call, Options
from fastnn._regions import Boundaries, Cells


class Segment(NamedTuple):
    """A tile along one axis."""

    positions: range  # that it reads of the large array, with its halo
    cells: range  # that those give; the same, unless the axis is pooled
    kept: range  # its own part of what is computed from them
    boundaries: bytes | None = None  # of those cells, from the first position


Tile = Sequence[Segment]


class LocalCall(Call):
    """A second result is the winners, or else a gradient's sum for each channel, which `chunk_options` leave out."""

    axes: tuple[int, ...] = ()  # of the channels, if an input or a result has one value for each
    halos: Mapping[int, tuple[int, int]] = {}  # before and after a tile, by axis
    boundaries: Mapping[int, Boundaries] = {}
    overlapping = False

    def segments(self, axis: int, chunks: Sequence[int]) -> list[Segment]:
        """How an axis can be cut, given about where the first input's should be."""
        edges = list(itertools.accumulate(chunks, initial=0))
        if axis in self.boundaries:
            return self._by_cells(edges, self.boundaries[axis])
        segments, (before, after) = [], self.halos.get(axis, (0, 0))
        for start, stop in itertools.pairwise(sorted(set(edges))):
            read = range(max(start - before, 0), min(stop + after, edges[-1]))
            segments.append(Segment(read, read, range(start - read.start, stop - read.start)))
        return segments

    def _by_cells(self, edges: list[int], boundaries: Boundaries) -> list[Segment]:
        """Each chunk of x takes the cells that start in it.

        With the overlapping boundaries 0, 2, 4, 6, 9, the chunk 3 to 5 takes cell 2, and so reads the positions 4 to 6.
        Its gradient is that of 4 and 5. Cell 1 adds to the first of those, so it then reads from 2 on.
        """
        segments, first_cells = [], np.searchsorted(boundaries[:-1], edges) if "x" in self.names else edges
        for first, end in itertools.pairwise(np.unique(first_cells).tolist()):
            low = max(first - 1, 0) if self.overlapping and self.is_gradient else first
            start = int(boundaries[low])
            within = boundaries[low : end + 1] - start
            kept = range(within[first - low], within[-1]) if self.is_gradient else range(end - first)
            if self.overlapping and end < len(boundaries) - 1:
                within[-1] += 1
            segments.append(Segment(range(start, start + within[-1]), range(low, end), kept, within.tobytes()))
        return segments

    def reads(self, tile: Tile, order: Sequence[int]) -> list[list[range]]:
        """A box of each input, with its axes in this order."""
        cells, channels = [tile[axis].cells for axis in order], [tile[axis].positions for axis in self.axes]
        boxes = {"x": [tile[axis].positions for axis in order], "grad": cells, "winners": cells}
        return [boxes.get(name, channels[: len(one.shape)]) for name, one in self.inputs.items()]


def with_cells_of(tile: Tile, options: Options) -> Options:
    pooled = {axis: one.boundaries for axis, one in enumerate(tile) if one.boundaries}
    axes, boundaries = tuple(pooled), tuple(pooled.values())
    return tuple(Cells(axes, boundaries, one.overlapping) if isinstance(one, Cells) else one for one in options)
