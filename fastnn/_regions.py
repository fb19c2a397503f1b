"""The cells of fractional pooling, and how they are drawn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastnn._core.arguments import (
    Integers,
    Shape,
    as_tuple,
    axes_of,
    flag,
    for_each_axis,
    integers,
    is_sequence,
    real,
    shown,
)
from fastnn._core.limits import LONGEST_POOLED_AXIS

Boundaries = NDArray[np.int64]


@dataclass(frozen=True)
class Cells:
    """The fields of a Regions, where no subclass overrides them."""

    axis: tuple[int, ...]
    boundaries: tuple[bytes, ...]  # which, unlike an array, nobody can make writable again
    overlapping: bool
    uploads: dict[Any, Any] = field(default_factory=dict, compare=False)  # copies on devices

    def by_axis(self, rank: int) -> dict[int, Boundaries]:
        """For an array of this rank. Kernels index by them, so they are checked whatever anyone has put here."""
        boundaries = (_checked_boundaries(np.frombuffer(one, np.int64)) for one in self.boundaries)
        return dict(zip(axes_of(_pooled_axes(self.axis), rank), boundaries, strict=True))


class Regions:
    """The cells that fractional pooling folds, on one to three axes. Immutable, hashable and picklable.

    Parameters
    ----------
    boundaries : one sequence of integers for each axis
        Each rises strictly from 0 to the axis's length. Cell i covers ``b[i]`` to ``b[i+1] - 1``.
    axis : int or tuple
    overlapping : bool
        Whether a cell also covers ``b[i+1]``, unless that is the end of the axis.

    Examples
    --------
    >>> fastnn.Regions([[0, 2, 5]], axis=0).output_shape((5, 3))
    (2, 3)
    """

    __module__ = "fastnn"  # the name that pickles store
    __slots__ = ("_cache", "_cells")
    _cells: Cells
    _cache: list[Any]  # see _ops/pool.py

    def __new__(cls, boundaries: Sequence[ArrayLike], *, axis: Integers, overlapping: bool = False) -> "Regions":
        axes = _pooled_axes(axis)
        if not is_sequence(boundaries):
            raise TypeError(f"boundaries must hold one sequence for each axis, not {shown(boundaries)}")
        if len(boundaries[:4]) != len(axes):
            raise ValueError(f"boundaries={shown(boundaries)} must hold one sequence for each of the {len(axes)} axes")
        self = super().__new__(cls)
        stored = tuple(_checked_boundaries(one).tobytes() for one in boundaries)
        object.__setattr__(self, "_cells", Cells(axes, stored, flag("overlapping", overlapping)))
        object.__setattr__(self, "_cache", [])
        return self

    @property
    def axis(self) -> tuple[int, ...]:
        """The pooled axes, as they were given."""
        return self._cells.axis

    @property
    def boundaries(self) -> tuple[Boundaries, ...]:
        """One read-only int64 array for each axis."""
        return tuple(np.frombuffer(one, np.int64) for one in self._cells.boundaries)

    @property
    def overlapping(self) -> bool:
        """Whether neighbouring cells share the element between them."""
        return self._cells.overlapping

    def output_shape(self, shape: Sequence[int]) -> Shape:
        """The shape that pooling gives an array of this shape."""
        shape = _checked_shape(shape)
        return resized("shape", shape, self._cells.by_axis(len(shape)), pooling=True)

    def __setattr__(self, name: str, value: Any = None) -> None:
        raise AttributeError("Regions cannot be changed")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return self._cells == other._cells if isinstance(other, Regions) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._cells)

    def __reduce__(self) -> tuple[Callable[..., "Regions"], tuple[list[list[int]]]]:
        # A call of the public constructor on built-in values: every release can open it, and checks it.
        constructor = partial(Regions, axis=self._cells.axis, overlapping=self._cells.overlapping)
        return constructor, ([one.tolist() for one in self.boundaries],)

    def __repr__(self) -> str:
        if not hasattr(self, "_cells"):
            return object.__repr__(self)
        lists = (np.array2string(one, 10**6, separator=", ", formatter={"int": str}) for one in self.boundaries)
        return f"Regions([{', '.join(lists)}], axis={self._cells.axis}, overlapping={self._cells.overlapping})"


def cells_of(regions: Any) -> Cells:
    if not (isinstance(regions, Regions) and hasattr(regions, "_cells")):
        raise TypeError(f"regions is a {type(regions).__name__}, but must be a Regions, as from fractional_regions()")
    return regions._cells


def resized(name: str, shape: Shape, boundaries: dict[int, Boundaries], pooling: bool) -> Shape:
    """The pooled shape for a shape that the regions fit, or the other way round."""
    result = list(shape)
    for axis, one in boundaries.items():
        length, cells = int(one[-1]), len(one) - 1
        needed, result[axis] = (length, cells) if pooling else (cells, length)
        if shape[axis] != needed:
            found = f"{name} has length {shown(shape[axis])} on axis {axis} of {shown(shape)}"
            raise ValueError(f"{found}, but the regions need {needed}")
    return tuple(result)


def fractional_regions(
    shape: Sequence[int],
    ratio: float | Sequence[float] | None = None,
    *,
    axis: Integers,
    output_size: Integers | None = None,
    overlapping: bool = False,
    pseudo_random: bool = False,
    rng: Any = None,
) -> Regions:
    """Draws cells whose widths differ by at most one along each axis.

    Parameters
    ----------
    shape : the shape of the arrays to pool
    ratio : number, or one for each axis
        Input length over output length, from 1 to the input length. Give this or `output_size`.
    axis : int, or a tuple of up to three
    output_size : int, or one for each axis
    overlapping : bool
        Whether neighbouring cells share the element between them.
    pseudo_random : bool
        Whether the wider cells are spread evenly from a random start (Graham's rule), or shuffled.
    rng : whatever `numpy.random.default_rng` takes
        A seed gives the same regions every time; a generator gives new ones.

    Examples
    --------
    >>> fastnn.fractional_regions((8, 10), 1.5, axis=1, rng=0).output_shape((8, 10))
    (8, 6)
    """
    axes, lengths = _axes_and_lengths(shape, axis)
    counts = _cell_counts(lengths, ratio, output_size)
    overlapping = flag("overlapping", overlapping)
    draw = _graham_boundaries if flag("pseudo_random", pseudo_random) else _shuffled_boundaries
    try:
        generator = np.random.default_rng(_finite_seed(rng))
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng={shown(rng)} must be something that numpy.random.default_rng takes: {error}") from None
    boundaries = [draw(length, cells, generator) for length, cells in zip(lengths, counts, strict=True)]
    return Regions(boundaries, axis=axes, overlapping=overlapping)


def regular_regions(
    shape: Sequence[int], stride: Integers, *, axis: Integers, overlapping: bool = False, padding: Integers = 0
) -> Regions:
    """The cells of ordinary pooling: windows of ``stride + overlapping``, as in the frameworks' ceil mode.

    `stride` and `padding` are ints, or one for each axis. The first window starts `padding` before the array, from 0 to
    ``stride - 1``, and holds no values there. For floor mode, slice off what the last window would leave incomplete.

    >>> fastnn.regular_regions((6,), 2, axis=0, overlapping=True)
    Regions([[0, 2, 4, 6]], axis=(0,), overlapping=True)
    >>> fastnn.regular_regions((8,), 2, axis=0, overlapping=True, padding=1)
    Regions([[0, 1, 3, 5, 8]], axis=(0,), overlapping=True)
    """
    (axes, lengths), overlapping = _axes_and_lengths(shape, axis), flag("overlapping", overlapping)
    strides = for_each_axis("stride", integers("stride", stride), len(axes))
    if min(strides) < 1:
        raise ValueError(f"stride={shown(stride)} must be at least 1")
    paddings, boundaries = for_each_axis("padding", integers("padding", padding), len(axes)), []
    for n, step, before in zip(lengths, strides, paddings, strict=True):
        if not 0 <= before < step:
            raise ValueError(f"padding={shown(padding)} must be from 0 to one less than stride={shown(stride)}")
        boundaries.append(np.hstack([0, np.arange(min(step - before, n), n - overlapping, min(step, n)), n]))
    return Regions(boundaries, axis=axes, overlapping=overlapping)


def _axes_and_lengths(shape: Any, axis: Any) -> tuple[tuple[int, ...], list[int]]:
    shape, axes = _checked_shape(shape), _pooled_axes(axis)
    lengths = [shape[one] for one in axes_of(axes, len(shape))]
    if not all(1 <= length <= LONGEST_POOLED_AXIS for length in lengths):
        raise ValueError(f"shape={shown(shape)} must have lengths from 1 to 2**28 on the pooled axes")
    return axes, lengths


def _finite_seed(seed: Any) -> Any:
    """The same seed. NumPy crashes on one that nests without end, as a matrix or a list that holds itself does."""
    if isinstance(seed, np.ndarray) and seed.dtype != object:
        return np.asarray(seed)
    if not is_sequence(seed):
        return seed
    if len(seed[LONGEST_POOLED_AXIS:][:1]):
        raise ValueError("it has no end")
    try:
        return [_finite_seed(one) for one in seed]
    except RecursionError:
        raise ValueError("it has no end") from None


def _cell_counts(lengths: list[int], ratio: Any, output_size: Any) -> list[int]:
    if (ratio is None) == (output_size is None):
        raise ValueError(f"exactly one of ratio={shown(ratio)} and output_size={shown(output_size)} must be given")
    name = "output_size" if ratio is None else "ratio"
    if ratio is None:
        given: Any = integers("output_size", output_size)
    else:
        given = tuple(real("ratio", one) for one in ratio[:4]) if is_sequence(ratio) else real("ratio", ratio)
    counts = []
    for length, one in zip(lengths, for_each_axis(name, given, len(lengths)), strict=True):
        if not 1 <= one <= length:
            raise ValueError(f"{name}={shown(one)} must be from 1 to the length of its axis, {length}")
        # The margin forgives a ratio's own rounding: 33 / 1.1 is a hair under 30.
        counts.append(one if ratio is None else min(length, math.floor(length / one * (1 + 2**-22))))
    return counts


def _shuffled_boundaries(length: int, cells: int, generator: "np.random.Generator") -> Boundaries:
    narrow, wider = divmod(length, cells)
    steps = np.full(cells + 1, narrow, np.int64)
    steps[0] = 0
    steps[1 : wider + 1] += 1
    generator.shuffle(steps[1:])
    return np.cumsum(steps, out=steps)


def _graham_boundaries(length: int, cells: int, generator: "np.random.Generator") -> Boundaries:
    """``ceil(length / cells * (i + u)) - 1`` in exact integers, with u small enough to keep the end cells in size."""
    wider = length % cells
    shift = int(generator.random() * min(2 * cells - wider, cells + wider))
    boundaries = (np.arange(cells + 1, dtype=np.int64) * length + shift) // cells
    boundaries[0], boundaries[-1] = 0, length
    return boundaries


def _pooled_axes(axis: Any) -> tuple[int, ...]:
    axes = as_tuple(integers("axis", axis))
    if not 1 <= len(axes) <= 3 or len(set(axes)) < len(axes):
        raise ValueError(f"axis={shown(axis)} must name one to three different axes")
    return axes


def _checked_shape(shape: Any) -> Shape:
    lengths = as_tuple(integers("shape", shape))
    if any(length < 0 for length in lengths):
        raise ValueError(f"shape={shown(shape)} must not have a negative length")
    return lengths


def _checked_boundaries(given: Any) -> Boundaries:
    rule = "must rise strictly from 0 to the axis's length, which is at most 2**28"
    if not is_sequence(given) and not hasattr(given, "__array__"):
        raise TypeError(f"boundaries must hold one sequence for each axis, not {shown(given)}")
    if isinstance(given, range) and given and max(abs(given[0]), abs(given[-1])) > LONGEST_POOLED_AXIS:
        raise ValueError(f"boundaries {shown(given)} {rule}")
    values = np.asarray(given)
    if values.size and values.dtype.kind not in "iu":
        huge = values.dtype == object and all(type(one) is int for one in values.flat)
        raise (ValueError if huge else TypeError)(f"boundaries {shown(given)} must be integers, and {rule}")
    length = int(values[-1]) if values.ndim == 1 and values.size and values[0] == 0 else 0
    if not (1 <= values.size - 1 <= length <= LONGEST_POOLED_AXIS and (values[1:] > values[:-1]).all()):
        raise ValueError(f"boundaries {shown(given)} {rule}")
    return values.astype(np.int64, copy=False)
