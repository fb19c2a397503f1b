"""What a back end is asked to do. A plan describes checked work on arrays with their axes in memory order.

`engine` names a back end's module, and `kernel` what that is to compute. `types` has the element type of each of the
arrays, the results last.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastnn._core.dtypes import DType, Element


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    engine: ClassVar[str] = ""  # a staged plan has those of its stages
    kernel: str
    types: tuple[Element, ...]
    # A bias and a leaky ReLU, which the first array goes through. The bias, if there is one, is the last input.
    activation: "MapPlan | None" = field(default=None, kw_only=True)
    late_activation: "MapPlan | None" = field(default=None, kw_only=True)  # the same for maxima, to be used instead

    @property
    def results(self) -> int:
        return 1


@dataclass(frozen=True, slots=True, eq=False)
class LrnPlan(Plan):
    engine = "window"
    axes: tuple[tuple[int, int, int], ...]  # each one's length, and the window's reach before and after an index
    scale: float
    bias: float
    beta: float
    precisions: tuple[Element, ...]  # each computes again what the one before cannot be trusted with
    joins_in_turn: bool = False  # so a pixel rounds alike in any tile, at some cost in speed


class MovingOptions(NamedTuple):
    min_count: float  # the fewest values that give a number
    ddof: float
    is_mean: bool  # of a sum
    is_root: bool  # of a variance


@dataclass(frozen=True, slots=True, eq=False)
class MovingPlan(Plan):
    engine = "window"
    axes: tuple[tuple[int, int, int], ...]  # as LRN's
    formula: str  # in _math/moving.hpp
    value_type: Element  # that it takes and gives
    options: MovingOptions
    skipna: bool


@dataclass(frozen=True, slots=True, eq=False)
class MapPlan(Plan):
    engine = "map"
    formula: str  # in _math/elementwise.hpp
    work: Element
    rounding: Element  # the type that the values for each channel are converted to
    per_channel: int = 0  # so many of the inputs, the last ones, have one value for each
    channels: int = 1
    inner: int = 1  # adjacent elements in one channel
    parameter: float = 0


@dataclass(frozen=True, slots=True, eq=False)
class PoolPlan(Plan):
    engine = "pool"
    axes: tuple[tuple[int, NDArray[np.int64] | None], ...]  # each one's length, and its boundaries if it is pooled
    index_order: tuple[int, ...]  # the pooled ones, in the order that they have in the caller's array
    overlapping: bool
    work: Element
    grad_work: Element  # what the cells' gradients add up in
    uploads: dict[Any, Any]  # lives as long as the regions, for a back end to keep its copies of them in
    # An epilogue's activation and LRN, if the engine does them itself. The arrays are then x, the bias and the results;
    # or the first, grad, x, the bias, dx and rows of sums for dbias.
    steps: MapPlan | None = None
    lrn: LrnPlan | None = None

    @property
    def results(self) -> int:
        return 2 if self.kernel == "max_pool_winners" or (self.steps and self.kernel != "max_pool") else 1

    @property
    def winners(self) -> int | None:
        """Their number among the arrays."""
        return {"max_pool_winners": -1, "winners_grad": 0}.get(self.kernel)


@dataclass(frozen=True, slots=True, eq=False)
class BlockPlan(Plan):
    """An epilogue, which a back end may do in one pass."""

    engine = "block"
    names: tuple[str, ...]  # of its arrays: x, grad, winners, bias, result; but dbias, the last, has none
    shape: tuple[int, ...]  # of x
    dtype: DType
    axis: int  # of the channels
    pooled: tuple[int, ...]  # those axes that are longer than 1, in the order that they have in the caller's array
    steps: MapPlan  # the bias and the activation
    lrn: LrnPlan | None  # along the channels alone
    pool: PoolPlan | None

    @property
    def results(self) -> int:
        return len(self.types) - self.names.index("result")


class BlockGradientPlan(BlockPlan):
    engine = "block_gradient"


@dataclass(frozen=True, slots=True, eq=False)
class PlanePoolPlan(Plan):
    """See _ops/plane_pool.py. Its arrays are x, the indices, the starts and the maxima; or grad, the indices and dx."""

    engine = "pool"
    lengths: tuple[int, ...]  # these three are for depth, height and width
    counts: tuple[int, ...]
    window: tuple[int, ...]
    channels: int  # if they are last in memory, else 1
    work: Element


class Buffer(NamedTuple):
    """A box in a packed array in scratch."""

    number: int
    dtype: DType
    shape: tuple[int, ...]
    box: Sequence[range] = ()  # an operation may leave it out for all


class Stage(NamedTuple):
    """One kernel that a tile goes through."""

    plan: Plan
    arrays: tuple[int | Buffer, ...]  # a number stands for the tile's box in that one of the call's arrays


class TileGroup(NamedTuple):
    """Tiles that differ only in where they lie."""

    stages: list[Stage]
    boxes: NDArray[np.int64]  # for each tile, and each axis of each array in turn: a start and a stop


@dataclass(frozen=True, slots=True, eq=False)
class StagedPlan(Plan):
    groups: list[TileGroup]

    def scratch(self) -> tuple[int, int]:
        """How many buffers a tile needs, and the bytes of each."""
        stages = [stage for group in self.groups for stage in group.stages]
        buffers = [one for stage in stages for one in stage.arrays if isinstance(one, Buffer)]
        sizes = (math.prod(one.shape) * one.dtype.itemsize for one in buffers)
        return max((one.number + 1 for one in buffers), default=0), max(sizes, default=0)


class ReduceAxis(NamedTuple):
    """Axis 0 of (64, 512, 512) is reduced as (64, 1), (262144, 0)."""

    length: int
    place_step: int  # what a step along it adds to an element's number among those of its result; 0 if it is kept


class ResultOptions(NamedTuple):
    ddof: float
    lowest: int  # these two are the bits of the ends of the result's dtype, if that is an integer one
    highest: int


@dataclass(frozen=True, slots=True, eq=False)
class ReducePlan(Plan):
    """Its arrays are x, any mask and weights, and one result or two. See _ops/reductions.py for the first fields."""

    engine = "reduce"
    formula: str
    words: int
    finds_place: bool
    gpu_load_bytes: int
    value_type: Element  # the type of the values that the formula takes
    axes: tuple[ReduceAxis, ...]  # kept and reduced in turn
    last_length: int  # of x's innermost axis, at whose ends a view may have gaps
    first_place: int
    count: int  # of the values of each result
    options: ResultOptions
    skipna: bool
    has_mask: bool
    has_weights: bool
    returns_states: bool  # so the result is states, and dense
    joins_states: bool = False  # so x is `count` of those, and dense

    @property
    def results(self) -> int:
        return len(self.types) - 1 - self.has_mask - self.has_weights

    @property
    def has_gaps(self) -> bool:
        return self.skipna or self.has_mask or self.has_weights

    @property
    def outputs(self) -> int:
        return math.prod(axis.length for axis in self.axes if not axis.place_step)

    @property
    def items(self) -> int:
        """Of each output. Unlike `count`, it takes the parts of complex numbers for items if they are."""
        return math.prod(axis.length for axis in self.axes if axis.place_step)

    @property
    def ends_reduced(self) -> bool:
        return self.axes[-1].place_step > 0


class Method(IntEnum):
    """Numbered as in _math/quantiles.hpp."""

    LINEAR, LOWER, HIGHER, NEAREST, MIDPOINT = range(5)


@dataclass(frozen=True, slots=True, eq=False)
class QuantilePlan(Plan):
    """Its arrays are x, any mask, and the result, which is (quantiles, slabs, width)."""

    engine = "slices"
    shape: tuple[int, int, int]  # of x: slabs, rows and width. A slice is one column of a slab
    value_type: Element  # the narrowest that the values can be ranked in
    q: NDArray[np.float64]  # rising
    places: NDArray[np.int64]  # of those in the result
    method: Method
    skipna: bool

    @property
    def has_mask(self) -> bool:
        return len(self.types) == 3

    @property
    def slices(self) -> int:
        return self.shape[0] * self.shape[2]

    def batches(self, size: int) -> list["QuantilePlan"]:
        """Each writes so many of the quantiles."""
        parts = (slice(first, first + size) for first in range(0, len(self.q), size))
        return [replace(self, q=self.q[part], places=self.places[part]) for part in parts]


class Phase(IntEnum):
    """Numbered as in _math/normalise.hpp."""

    WHOLE, SUMS, GIVEN = range(3)


class Slices(IntEnum):
    """What a slice is, of (slabs, lines, length). Numbered as in _cpu/simd/normalise_rows.hpp."""

    LINES, COLUMNS, SLABS = range(3)


class NormaliseOptions(NamedTuple):
    slice_size: float
    share: float
    root_eps: float
    flat_gain: float


@dataclass(frozen=True, slots=True, eq=False)
class NormalisePlan(Plan):
    """Its arrays are (slabs, lines, length). A last one may be a table of sums: (2, slabs, parts, lines or length)."""

    engine = "normalise"
    formula: str  # in _math/normalise.hpp
    phase: Phase
    work: Element
    rounding: Element  # the type that other inputs than x are converted to
    options: NormaliseOptions
    shapes: dict[str, tuple[int, ...]]  # by the arrays' names; 1 where one is constant
    slices: Slices
    sums_down: bool = False  # so the table has sums of columns, and not of lines

    @property
    def has_table(self) -> bool:
        return len(self.types) > len(self.shapes)

    @property
    def results(self) -> int:
        return self.has_table + ("out" in self.shapes)
