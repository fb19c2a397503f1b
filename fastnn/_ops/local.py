"""Calls whose results depend on nearby inputs only, and so can be cut into tiles: Dask's chunks, and the epilogue's."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnn._core.dtypes import Element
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
    """A second result, if it has one, is a gradient's sum for each channel, or else the winners."""

    types: tuple[Element, ...]  # of the inputs and the results, but for those sums
    axis: int  # of the channels, if an input or a result has one value for each

    @property
    def is_gradient(self) -> bool:
        return "grad" in self.names

    def segments(self, axis: int, chunks: Sequence[int]) -> list[Segment]:
        """How an axis can be cut, given about where the first input's should be."""
        return with_halo(chunks, 0, 0)

    def reads(self, tile: Tile, order: Sequence[int]) -> list[list[range]]:
        """A box of each input, with its axes in this order."""
        boxes = {"x": [tile[axis].positions for axis in order], "grad": [tile[axis].cells for axis in order]}
        boxes["winners"] = boxes["grad"]
        return [boxes[name] if name in boxes else [tile[self.axis].positions] for name in self.names]

    @classmethod
    def tile_options(cls, options: Options, tile: Tile) -> Options:
        """With which the operation computes its results, but for the sums, from those boxes."""
        pooled = {axis: one.boundaries for axis, one in enumerate(tile) if one.boundaries}
        axes, boundaries = tuple(pooled), tuple(pooled.values())
        return tuple(Cells(axes, boundaries, one.overlapping) if isinstance(one, Cells) else one for one in options)


def spans(chunks: Sequence[int]) -> list[range]:
    """Of the chunks along an axis, by number."""
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(chunks, initial=0))))


def with_halo(chunks: Sequence[int], before: int, after: int) -> list[Segment]:
    segments, length = [], sum(chunks)
    for span in filter(None, spans(chunks)):
        read = range(max(span.start - before, 0), min(span.stop + after, length))
        segments.append(Segment(read, read, range(span.start - read.start, span.stop - read.start)))
    return segments


def by_cells(
    chunks: Sequence[int], boundaries: Boundaries, overlapping: bool, is_gradient: bool, are_cells: bool = False
) -> list[Segment]:
    """Each chunk of positions takes the cells that start in it.

    With the overlapping boundaries 0, 2, 4, 6, 9, the chunk 3 to 5 takes cell 2, and so reads the positions 4 to 6.
    Its gradient is that of 4 and 5. Cell 1 adds to the first of those, so it then reads from 2 on.
    """
    edges, segments = np.cumsum([0, *chunks]), []
    first_cells = edges if are_cells else np.searchsorted(boundaries[:-1], edges)
    for first, end in itertools.pairwise(np.unique(first_cells).tolist()):
        low = max(first - 1, 0) if overlapping and is_gradient else first
        start = int(boundaries[low])
        within = boundaries[low : end + 1] - start
        kept = range(within[first - low], within[-1]) if is_gradient else range(end - first)
        if overlapping and end < len(boundaries) - 1:
            within[-1] += 1
        segments.append(Segment(range(start, start + within[-1]), range(low, end), kept, within.tobytes()))
    return segments
