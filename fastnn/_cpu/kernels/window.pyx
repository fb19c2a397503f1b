"""The window engine: an accumulator over a moving box, and then a pointwise step.

_core/windows.py plans the tiles and the passes. A pass computes a box on demand, from boxes of the pass before it.
A gradient has two rounds of passes. The step between them gives what the second joins, and an `own` term for the last.

The work starts in the narrowest precision. Where finite values take that out of its range, the results are marked as
NaN, and a job in the next wider one replaces them.
"""

cimport cython
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cython.parallel cimport prange
from libc.math cimport isfinite
from libc.stdint cimport int64_t, uint8_t

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div, round_up
from fastnn._cpu.tiles.boxes cimport (
    Box, copy_box, count_tiles, find_tile, locate, read_box, stride_of, volume, write_box,
)
from fastnn._cpu.tiles.operand cimport EXTENDED, MAX_RANK, ElementType, Operand, size_of
from fastnn._cpu.tiles.window_tiles cimport (
    NARROW, Extended, Span, View, between, copy_part, holding, in_place, is_slice, packed, real, slice_of, typed,
)

from math import prod

from fastnn._core.windows import tilings
from fastnn._math.lrn import constants


cdef extern from "window_rows.hpp" namespace "fastnn" nogil:
    cdef struct Window:
        int64_t first, taps
        bint of_elements
    cdef enum Step:
        STORE, JOIN_INTO, BETWEEN_ROUNDS, FINISH
    cdef struct BoxAxis:
        int64_t length, before, after, start, extent
    cdef struct Target:
        Step step
        bint is_marking
        View to, x, grad, own
        const void* upcoming[2]
        const BoxAxis* axes
        int rank, axis
    cdef cppclass RowLoops:
        int fields, swapped_halo
        bint joins_in_turn, rows_collide
        ElementType lane, stored
        int64_t strip_size(int64_t lines, int64_t positions, int64_t columns, int64_t taps)
        void slide(const Target&, const View& source, Window, const View& strips)
        bint has_left_range()
    Target storing(View to)
    bint collide(int64_t bytes_apart)

cdef extern from "lrn_rows.hpp" namespace "fastnn":
    cdef struct LrnConstants "fastnn::Lrn<double>":
        double scale, bias, beta, head, tail, lowest, highest, weight
    RowLoops* new_lrn_loops(ElementType precision, ElementType type, const LrnConstants&, bint is_gradient) except +

cdef extern from "moving_rows.hpp" namespace "fastnn":
    cdef struct MovingOptions:
        double min_count, ddof
        bint is_mean, is_root
    RowLoops* new_moving_loops(const char*, ElementType, const MovingOptions&, bint has_gaps, bint is_wider) except +

LEAST_TILE = 16384  # elements, which make up for a tile's thousand cycles of bookkeeping
ROW, GRADIENT_ROW = 4096, 2048  # side by side in a tile: a gradient must leave room for an epilogue
MOVING_HALO = 1 << 15  # elements in front of a tile, from which a moving statistic takes shorter rows
SCRATCH_BYTES = 5900 << 10  # for each thread, so that the promised bound allows two
TABLE_BYTES = 3 << 20  # plus a 50th of the input

cdef enum:
    RESULT = -1  # in place of a pass whose table is filled

cdef struct Pass:
    int axis
    int64_t before, after, block
    bint is_long
    int64_t piece  # the most positions of a long pass's source that there is room for
    Span source, results, ends, table

# What a thread knows about its present tile.
cdef struct State:
    Box x_box, own_box  # that their buffers hold
    View out, strips
    BoxAxis axes[MAX_RANK]
    bint is_marking, keeps_own


def lrn(plan, Operand x, Operand out, Operand grad=None):
    """The narrowest precision's job, which holds the next wider one's."""
    job, are_alike = None, x.type == out.type and (grad is None or grad.type == x.type)
    for precision in reversed(plan.precisions):
        lrn = constants(plan, precision)._asdict()
        loops = new_lrn_loops(precision, x.type if are_alike else precision, lrn, grad is not None)
        loops.joins_in_turn = plan.joins_in_turn
        job = WindowJob(job, x, out, grad).of(loops, plan.axes, ROW if grad is None else GRADIENT_ROW, LEAST_TILE)
    return job


def lrn_grad(plan, x, grad, out):
    return lrn(plan, x, out, grad)


def moving(plan, Operand x, Operand out):
    """A tile's first windows cost a halo's worth of joins in each lane, so tiles are long rather than wide."""
    job, halos = None, [max(before + after, 1) for _, before, after in plan.axes]
    row = min(max(MOVING_HALO // prod(halos[:len(halos) - 1]), 32), ROW)
    least_tile = LEAST_TILE
    if max(halos) == prod(halos):  # no second pass needs the tile to stay in the cache
        least_tile = min(max(prod([length for length, _, _ in plan.axes]) // 64, LEAST_TILE), 8 * LEAST_TILE)
    for is_wider in (True, False):
        loops = new_moving_loops(plan.formula.encode(), plan.value_type, plan.options._asdict(), plan.skipna, is_wider)
        if loops:
            job = WindowJob(job, x, out).of(loops, plan.axes, row, least_tile)
    if job is None:
        raise KeyError(f"there are no row loops for {plan.formula} of {plan.value_type.name}")
    return job


cdef inline Span take(int64_t* used, int64_t length, int64_t fields) noexcept:
    cdef Span buffer = Span(used[0], round_up(length, 16) + 16, fields)  # a row's last vector may overshoot
    used[0] += buffer.length * fields
    return buffer


@cython.final
cdef class WindowJob(Job):
    """The work in one precision."""

    cdef RowLoops* loops
    cdef Operand x, grad, out
    cdef WindowJob wider
    cdef tuple ample  # its tiling, if room was no concern: a narrower precision then needs no other
    cdef bint is_repair  # it replaces only what `out` holds as inf or NaN
    cdef bint has_marked, starts_marking  # any thread may set the first; the second, once a table has left the range
    cdef bint has_long_pass
    cdef Box whole, tile
    cdef BoxAxis axes[MAX_RANK]
    cdef Pass passes[2 * MAX_RANK]
    cdef int between, last  # the passes that end in a pointwise step
    cdef int filling  # what the threads are computing: a pass's table, or the RESULT
    cdef Span x_buffer, grad_buffer, own_buffer, strips
    cdef Scratch tables
    cdef int64_t table_bytes

    def __cinit__(self, WindowJob wider, Operand x, Operand out, Operand grad=None):
        self.wider, self.x, self.out, self.grad = wider, x, out, grad
        if wider is not None:
            wider.is_repair, self.ample = True, wider.ample

    def __dealloc__(self):
        del self.loops

    cdef WindowJob of(self, RowLoops* loops, axes, row, least_tile):
        """Takes over the row loops, and takes the first tiling that fits."""
        self.loops, size, lane_bytes = loops, prod([length for length, _, _ in axes]), size_of(loops.lane)
        table_room = (TABLE_BYTES + size * self.x.itemsize // 50) // (loops.fields * lane_bytes)
        candidates = tilings(axes, 1 if self.grad is None else 2, row, least_tile, table_room, loops.swapped_halo)
        is_first = True
        for tiling in self.ample or candidates:
            if prod(tiling.box) * lane_bytes <= SCRATCH_BYTES:
                self.lay_out(tiling, axes, size)
                if self.scratch_bytes <= SCRATCH_BYTES:
                    break
            is_first = False
        self.ample = (tiling,) if is_first and not self.has_long_pass else None
        self.whole.rank = self.tile.rank = len(axes)
        for axis, (length, before, after) in enumerate(axes):
            self.whole.extent[axis], self.tile.extent[axis] = length, tiling.tile[axis]
            self.axes[axis] = BoxAxis(length, before, after, 0, 0)
        for one in tiling.passes:
            loops.rows_collide |= collide(stride_of(&self.whole, one.axis) * size_of(loops.stored))
        return self

    cdef lay_out(self, tiling, axes, int64_t size):
        """Passes write to two buffers by turns. Their boxes only shrink, so the first two set the sizes."""
        cdef int64_t used = 0, in_tables = 0, strip = 0, fields = self.loops.fields, length, taps
        self.last, self.has_long_pass = len(tiling.passes) - 1, False
        self.between = -1 if self.grad is None else self.last // 2
        sizes = [prod(one.box) for one in tiling.passes]
        holds_states = self.last > 0 or tiling.passes[0].is_long
        cdef Span even = take(&used, sizes[0], fields if holds_states else 1)
        cdef Span odd = take(&used, sizes[0 if tiling.passes[0].is_long else min(self.last, 1)], even.fields)
        self.x_buffer = take(&used, prod(tiling.box), 1)
        if self.grad is not None:
            self.grad_buffer = take(&used, sizes[self.between], fields)
            self.own_buffer = take(&used, sizes[self.between], fields)
        cdef Pass* p
        for number, planned in enumerate(tiling.passes):
            p = &self.passes[number]
            p.axis, p.before, p.after, box, p.is_long, p.block = planned
            p.source, p.results = (even, odd) if number % 2 else (odd, even)
            p.piece, length = box[p.axis], axes[p.axis][0]
            taps = p.piece if p.is_long else p.before + 1 + p.after
            lines, columns = prod(box[:p.axis]), prod(box[p.axis + 1:])
            columns *= NARROW if p.is_long and columns < NARROW else 1
            strip = max(strip, self.loops.strip_size(lines, p.piece + taps, columns, taps))
            if p.is_long:
                p.ends, self.has_long_pass = take(&used, 2 * sizes[number], fields), True
            if p.block:
                p.table = take(&in_tables, size // length * ceil_div(length, p.block), fields)
        self.strips = take(&used, 3 * strip, fields)
        self.scratch_bytes, self.table_bytes = used * size_of(self.loops.lane), in_tables * size_of(self.loops.lane)

    cdef bint compute(self) noexcept nogil:
        cdef uint8_t* memory = <uint8_t*>PyMem_RawMalloc(self.table_bytes) if self.table_bytes else NULL
        cdef bint has_run = memory != NULL or not self.table_bytes
        self.tables, self.has_marked = Scratch(memory, memory + self.table_bytes), False
        for number in range(self.last + 1):
            if self.passes[number].block:
                has_run = has_run and self.run_tiles(number)
        has_run = has_run and self.run_tiles(RESULT)
        PyMem_RawFree(memory)
        return has_run and (not self.has_marked or self.wider.compute())

    cdef bint run_tiles(self, int what) noexcept nogil:
        cdef Box whole, tile
        self.filling, self.starts_marking = what, self.has_marked
        self.find_extents(what, &whole, &tile)
        cdef int64_t size = volume(&self.whole), input_bytes = size * self.x.itemsize
        if self.table_bytes:  # which take a part of the input's allowance
            input_bytes = input_bytes * 3 // 5
        return self.run(count_tiles(&whole, &tile), 12 * (self.last + 1) * size, self.scratch_bytes, input_bytes)

    cdef void find_extents(self, int what, Box* whole, Box* tile) noexcept nogil:
        """Of the result or a pass's table, and of its tiles."""
        copy_box(whole, &self.whole)
        copy_box(tile, &self.tile)
        if what != RESULT:
            axis = self.passes[what].axis
            whole.extent[axis], tile.extent[axis] = ceil_div(whole.extent[axis], self.passes[what].block), 1

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        """Integers are only moved here, so floats of their size stand for them."""
        if self.loops.lane == EXTENDED:
            self.compute_tiles(first, last, typed(scratch, <Extended*>NULL))
        elif size_of(self.loops.lane) == 8:
            self.compute_tiles(first, last, typed(scratch, <double*>NULL))
        else:
            self.compute_tiles(first, last, typed(scratch, <float*>NULL))

    cdef void compute_tiles(self, int64_t first, int64_t last, real[::1] scratch) noexcept nogil:
        cdef Box whole, extents, tile
        cdef State state
        cdef int64_t strip = (self.strips.length - 16) // 3
        self.find_extents(self.filling, &whole, &extents)
        state.strips = View(&scratch[self.strips.start], 0, 3, 1, strip, self.strips.length, strip, strip)
        state.x_box.start[0] = state.x_box.extent[0] = 0
        for number in range(first, last):
            find_tile(&tile, &whole, &extents, number)
            if self.is_repair and self.filling == RESULT and not self.keep_finite(&tile, scratch, False):
                continue
            state.is_marking = self.starts_marking
            if not self.compute_tile(&tile, &whole, scratch, &state):
                state.is_marking = self.has_marked = True
                self.compute_tile(&tile, &whole, scratch, &state)

    cdef bint compute_tile(self, const Box* tile, const Box* whole, real[::1] scratch, State* state) noexcept nogil:
        """Returns False if values have left the range unmarked."""
        self.loops.has_left_range()
        state.keeps_own = True
        if self.filling != RESULT:
            self.fill_table(tile, whole, scratch, state)
            return state.is_marking or not self.loops.has_left_range()
        if self.grad is not None and self.has_long_pass:  # whose pieces do not cover the tile
            self.evaluate(self.between, tile, scratch, state)
            state.keeps_own = False

        cdef const Pass* p = &self.passes[self.last]
        state.out = in_place(self.out, whole, tile, p.axis, self.loops.stored)
        cdef bint is_buffered = self.is_repair or state.out.data == NULL
        if is_buffered:
            state.out = packed(scratch, p.results, tile, p.axis)
        for axis in range(tile.rank):
            state.axes[axis] = self.axes[axis]
            state.axes[axis].start, state.axes[axis].extent = tile.start[axis], tile.extent[axis]
        self.evaluate(self.last, tile, scratch, state)
        if self.loops.has_left_range() and not state.is_marking:
            return False
        if self.is_repair:
            self.keep_finite(tile, scratch, True)
        if is_buffered:
            write_box(self.out, whole, tile, state.out.data, self.loops.stored)
        return True

    cdef bint keep_finite(self, const Box* tile, real[::1] scratch, bint has_results) noexcept nogil:
        """Puts the finite values of `out` in place of any new results. Returns whether it has others."""
        cdef const Pass* p = &self.passes[self.last]
        cdef real[::1] earlier = scratch[p.source.start:]
        cdef bint has_others = False
        cdef int64_t i
        read_box(self.out, &self.whole, tile, holding(scratch, p.source, tile), self.out.type, self.loops.stored)
        for i in range(volume(tile)):
            if not isfinite(earlier[i].mantissa if real is Extended else earlier[i]):
                has_others = True
            elif has_results:
                scratch[p.results.start + i] = earlier[i]
        return has_others

    cdef void evaluate(self, int number, const Box* box, real[::1] scratch, State* state) noexcept nogil:
        """Takes a box through a pass, and through the pointwise step if one follows."""
        cdef const Pass* p = &self.passes[number]
        cdef int axis = p.axis
        cdef int64_t first = box.start[axis] - p.before, offset = locate(box, 0, &self.whole)
        cdef Window window
        cdef Box with_halo
        if p.is_long:
            source = self.shortened_source(number, box, &window, scratch, state)
        else:
            self.clip(&with_halo, box, axis, first, box.start[axis] + box.extent[axis] + p.after)
            source = self.source(number, &with_halo, scratch, state)
            window = Window(first - with_halo.start[axis], p.before + 1 + p.after, number == 0)

        cdef Target target = storing(state.out if number == self.last else packed(scratch, p.results, box, axis))
        if number == self.between:
            target.step, target.grad = BETWEEN_ROUNDS, self.fetch_grad(box, axis, scratch)
            target.upcoming[0] = self.grad.address(offset)
            if state.keeps_own:
                target.own = packed(scratch, self.own_buffer, box, axis)
                copy_box(&state.own_box, box)
        elif number == self.last:
            target.step, target.upcoming[0] = FINISH, self.out.address(offset)
            target.axes, target.rank, target.axis = state.axes, box.rank, axis
            if self.grad is not None:
                target.own = self.fetch_own(box, axis, scratch, state)
        if target.step != STORE:
            target.x, target.is_marking = self.fetch_x(box, axis, scratch, state), state.is_marking
            target.upcoming[1] = self.x.address(offset)
        self.loops.slide(target, source, window, state.strips)

    cdef View source(self, int number, const Box* box, real[::1] scratch, State* state) noexcept nogil:
        """What a pass joins."""
        if number == 0:
            return self.fetch_x(box, self.passes[0].axis, scratch, state)
        self.evaluate(number - 1, box, scratch, state)
        return packed(scratch, self.passes[number].source, box, self.passes[number].axis)

    cdef void clip(self, Box* to, const Box* box, int axis, int64_t start, int64_t stop) noexcept nogil:
        """The box with other positions along one axis, as far as the array has them."""
        copy_box(to, box)
        to.start[axis] = max(start, 0)
        to.extent[axis] = max(min(stop, self.whole.extent[axis]) - to.start[axis], 0)

    cdef View fetch_x(self, const Box* box, int axis, real[::1] scratch, State* state) noexcept nogil:
        cdef View x = in_place(self.x, &self.whole, box, axis, self.loops.stored)
        if x.data:
            return x
        if not is_slice(box, &state.x_box, axis):
            read_box(self.x, &self.whole, box, holding(scratch, self.x_buffer, box), self.x.type, self.loops.stored)
            copy_box(&state.x_box, box)
        return slice_of(scratch, self.x_buffer, box, &state.x_box, axis)

    cdef View fetch_grad(self, const Box* box, int axis, real[::1] scratch) noexcept nogil:
        """It is rounded to the result's type first."""
        cdef View grad = in_place(self.grad, &self.whole, box, axis, self.loops.stored)
        if grad.data == NULL or self.out.type != self.loops.stored:
            grad = packed(scratch, self.grad_buffer, box, axis)
            read_box(self.grad, &self.whole, box, grad.data, self.out.type, self.loops.stored)
        return grad

    cdef View fetch_own(self, const Box* box, int axis, real[::1] scratch, State* state) noexcept nogil:
        if is_slice(box, &state.own_box, axis):
            return slice_of(scratch, self.own_buffer, box, &state.own_box, axis)
        copy_part(box, scratch, self.grad_buffer, box, scratch, self.own_buffer, &state.own_box)
        return packed(scratch, self.grad_buffer, box, axis)

    cdef View shortened_source(
        self, int number, const Box* box, Window* window, real[::1] scratch, State* state
    ) noexcept nogil:
        """For a long pass. The positions that all the windows of a box hold become one, between those that some hold.

        So for the windows 10..99, 11..100 and 12..101, the source is 10, 11, (12..99), 100, 101, with three taps.
        """
        cdef const Pass* p = &self.passes[number]
        cdef int axis = p.axis
        cdef int64_t extent = box.extent[axis], first = box.start[axis] - p.before, last = box.start[axis] + p.after
        cdef Box head, tail, shortened = box[0]
        self.clip(&head, box, axis, first, first + extent - 1)
        self.clip(&tail, box, axis, last + 1, last + extent)
        cdef int64_t middle = head.extent[axis]
        shortened.extent[axis] = middle + 1 + tail.extent[axis]
        cdef View ends = packed(scratch, p.ends, &shortened, axis)
        cdef Window copy = Window(0, 1, number == 0)
        if head.extent[axis]:
            source = self.source(number, &head, scratch, state)
            self.loops.slide(storing(between(ends, 0, middle)), source, copy, state.strips)
        if tail.extent[axis]:
            source = self.source(number, &tail, scratch, state)
            self.loops.slide(storing(between(ends, middle + 1, ends.positions)), source, copy, state.strips)

        cdef Target total = storing(between(ends, middle, middle + 1))
        cdef int64_t start = max(first + extent - 1, 0), stop = min(last + 1, self.whole.extent[axis])
        cdef int64_t low = 0, high = 0  # the middle's whole blocks
        if p.block:  # the array's last block may be short
            low = ceil_div(start, p.block)
            high = ceil_div(stop, p.block) if stop == self.whole.extent[axis] else stop // p.block
        if low < high:
            self.join_pieces(&total, number, box, start, low * p.block, False, scratch, state)
            self.join_pieces(&total, number, box, low, high, True, scratch, state)
            start = high * p.block
        self.join_pieces(&total, number, box, start, stop, False, scratch, state)
        window[0] = Window(middle + 1 - extent, extent, False)
        return ends

    cdef void join_pieces(
        self, Target* total, int number, const Box* box, int64_t start, int64_t stop, bint from_table,
        real[::1] scratch, State* state,
    ) noexcept nogil:
        """Joins the positions from start to stop of a pass's source, or of its table, into one."""
        cdef const Pass* p = &self.passes[number]
        cdef Box piece, table, unused
        cdef int64_t rows
        while start < stop:
            self.clip(&piece, box, p.axis, start, min(start + p.piece, stop))
            if from_table:
                self.find_extents(number, &table, &unused)
                copy_part(&piece, scratch, p.source, &piece, typed(self.tables, &scratch[0]), p.table, &table)
                source = packed(scratch, p.source, &piece, p.axis)
            else:
                source = self.source(number, &piece, scratch, state)
            # Narrow rows are taken several as one, to fill the lanes.
            rows = NARROW if source.columns == stride_of(&self.whole, p.axis) < NARROW <= source.positions else 1
            piece.extent[p.axis] = rows
            parts = as_one = packed(scratch, p.results, &piece, p.axis)
            as_one.positions, source.positions = 1, source.positions // rows
            as_one.columns = as_one.position_step = source.columns = rows * source.columns
            source.position_step *= rows
            everything = Window(0, source.positions, number == 0 and not from_table)
            self.loops.slide(storing(as_one), source, everything, state.strips)
            self.loops.slide(total[0], parts, Window(0, rows, False), state.strips)
            start += rows * source.positions
            total.step = JOIN_INTO

    cdef void fill_table(self, const Box* tile, const Box* table, real[::1] scratch, State* state) noexcept nogil:
        cdef const Pass* p = &self.passes[self.filling]
        cdef Target total = storing(packed(scratch, p.ends, tile, p.axis))
        cdef int64_t start = tile.start[p.axis] * p.block, stop = min(start + p.block, self.whole.extent[p.axis])
        self.join_pieces(&total, self.filling, tile, start, stop, False, scratch, state)
        copy_part(tile, typed(self.tables, &scratch[0]), p.table, table, scratch, p.ends, tile)
