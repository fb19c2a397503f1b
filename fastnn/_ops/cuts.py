"""Cutting an axis into parts that can be computed alone: Dask's chunks, and the epilogue's tiles."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnn._regions import Boundaries, Cells


class Cut(NamedTuple):
    positions: range  # that the part reads of the large array
    cells: range  # that those give; the same, unless the axis is pooled
    kept: range  # of what is computed from them
    boundaries: bytes | None = None  # of those cells, from the first position


def spans(chunks: Sequence[int]) -> list[range]:
    """Of the chunks along an axis, by number."""
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(chunks, initial=0))))


def with_halo(chunks: Sequence[int], before: int = 0, after: int = 0) -> list[Cut]:
    cuts, length = [], sum(chunks)
    for span in filter(None, spans(chunks)):
        read = range(max(span.start - before, 0), min(span.stop + after, length))
        cuts.append(Cut(read, read, range(span.start - read.start, span.stop - read.start)))
    return cuts


def by_cells(
    chunks: Sequence[int], boundaries: Boundaries, overlapping: bool, is_gradient: bool, are_cells: bool = False
) -> list[Cut]:
    """Each chunk of positions takes the cells that start in it."""
    edges, cuts = np.cumsum([0, *chunks]), []
    for first, end in itertools.pairwise(
        np.unique(edges if are_cells else np.searchsorted(boundaries[:-1], edges)).tolist()
    ):
        # With overlap, the cell before adds to this part's gradient, and the one after lends its first position.
        low = max(first - (overlapping and is_gradient), 0)
        start, lends = int(boundaries[low]), overlapping and end < len(boundaries) - 1
        own = np.concatenate([boundaries[low : end + 1], boundaries[end : end + lends] + 1]) - start
        kept = range(int(own[first - low]), int(own[end - low])) if is_gradient else range(end - first)
        cuts.append(Cut(range(start, start + int(own[-1])), range(low, end + lends), kept, own.tobytes()))
    return cuts


def cells_within(boundaries: Sequence[bytes | None], overlapping: bool) -> Cells | None:
    """Of a part of an array, from its cut along each axis."""
    pooled = {axis: one for axis, one in enumerate(boundaries) if one is not None}
    return Cells(tuple(pooled), tuple(pooled.values()), overlapping) if pooled else None
