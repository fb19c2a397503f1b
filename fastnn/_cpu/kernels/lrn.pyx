"""Local response normalisation and its gradient, tile by tile.

A tile's sums of squares take one pass for each window axis, all in cache; the last is fused with the power.
A small square window on the last two axes takes one pass for both.
Tiles are computed in the narrowest precision that the dtypes allow. Where that gives an inf or a NaN,
perhaps only because a square overflowed, those elements are computed again in the next wider one.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t

from fastnn._cpu.boxes cimport (
    Box, Run, copy_box, count_tiles, even_extent, fetch_box, find_tile, locate, next_run, read_box, stride_of, volume,
    volume_between,
)
from fastnn._cpu.operand cimport FLOAT32, FLOAT64, MAX_RANK, ElementType, Operand, size_of
from fastnn._cpu.team cimport Job, padded_bytes
from fastnn._cpu.windows cimport (
    PADDED_BATCH, WIDE_ROW, Slide, Windows, extended, is_short, margin_for, real, slide, store_sums, suits_boxes,
    take,
)

from fastnn._plans import NoRoom


cdef extern from "lrn_rows.hpp" namespace "fastnn" nogil:
    cdef cppclass Series:
        Series(double scale, double bias, double beta)
    cdef struct Norm:
        double scale, bias, beta, limit, boost
        Series series
    cdef struct Next:
        const void* first
        const void* second
    bint normalise[T](T* y, const T* x, const Windows& squares, int64_t count, const Norm& n, Next next)
    bint split_gradient[T](
        T* own, T* shared, const T* grad, const T* x, const Windows& squares, int64_t count, const Norm& n,
        Next next)
    bint join_gradient[T](
        T* dx, const T* own, const Windows& shared, const T* x, int64_t count, const Norm& n, Next next)
    bint screen[T](T* results, const T* x, const T* sums, int64_t count, const Norm& n)
    void keep_finite[T](T* second, const T* first, int64_t count)

cdef enum:
    TILE = 1 << 13  # elements of a tile whose halo asks for no more
    ROOMY_TILE = 3 << 15  # and of one with its halo, if the window allows
    AHEAD = 1 << 10  # elements between a prefetch and its use
    WORTH_A_CALL = 32  # elements
    RUN = 1 << 15  # elements that are converted at a time

# From the best to the smallest: a tile's extent in halos, and the length of its runs.
cdef tuple TILINGS = ((8, 16384), (4, 4096), (4, 1024), (2, 1024), (4, 256), (2, 64), (1, 16))

# A thread's scratch.
cdef enum:
    X, SUMS, SPARE, PADDED, OWN, SHARED, IN_RUN, OUT_RUN, BUFFERS

# Values that cover a box.
cdef struct Held:
    const void* values
    const Box* box


def lrn(plan, Operand x, Operand out):
    Lrn(plan, x, None, out).compute(plan.attempts, plan.scratch_limit)


def lrn_grad(plan, Operand x, Operand grad, Operand out):
    Lrn(plan, x, grad, out).compute(plan.attempts, plan.scratch_limit)


@cython.final
cdef class Lrn(Job):
    cdef Operand x, grad, out
    cdef Box whole, shape  # the array, and the extents of a tile
    cdef int64_t before[MAX_RANK]
    cdef int64_t after[MAX_RANK]
    cdef int first_axis, axes  # the first with a window, and how many have one
    cdef bint one_pass  # no sums are stored
    cdef bint x_in_place  # the one window axis has wide rows, which need no packing
    cdef bint boxed  # the last two axes take one pass, in float32
    cdef int64_t lookahead, stream_ahead  # in elements, to what is prefetched of the next tile and of this one
    cdef int64_t margin  # in elements
    cdef Norm norm
    cdef ElementType precision
    cdef bint repairing
    cdef uint8_t* unsettled  # for each tile, whether it has yet to be computed or has values to repair
    cdef int64_t buffer_start[BUFFERS]

    def __cinit__(self, plan, Operand x, Operand grad, Operand out):
        self.x, self.grad, self.out = x, grad, out
        self.norm.scale, self.norm.bias, self.norm.beta = plan.scale, plan.bias, plan.beta
        self.norm.series = Series(self.norm.scale, self.norm.bias, self.norm.beta)
        cdef int axis = 0
        for self.whole.extent[axis], self.before[axis], self.after[axis] in plan.axes:
            if self.halo(axis):
                self.first_axis = self.first_axis if self.axes else axis
                self.axes += 1
            axis += 1
        self.whole.rank = self.shape.rank = axis
        if not self.axes:
            self.axes = 1  # a window of one element still needs its square
        self.one_pass = self.axes == 1 and is_short(self.halo(self.first_axis))

    cdef inline int64_t halo(self, int axis) noexcept nogil:
        return self.before[axis] + self.after[axis]

    cdef int compute(self, tuple attempts, double scratch_limit) except -1:
        self.choose_tiles()
        self.precision = attempts[len(attempts) - 1].work
        if self.lay_out_scratch() > scratch_limit:
            raise NoRoom
        cdef int64_t tiles = count_tiles(&self.whole, &self.shape)
        cdef bytearray flags = bytearray(b"\1") * tiles
        self.unsettled = flags
        for self.precision, self.norm.limit, self.norm.boost in attempts:
            self.run(tiles, 16 * self.x.size, self.lay_out_scratch(), self.x.size * self.x.itemsize)
            if 1 not in flags:
                break
            self.repairing = True
        return 0

    cdef void choose_tiles(self) noexcept:
        """Long runs and a small share of halo if the cache has room, and less of both until it has."""
        cdef Box* shape = &self.shape
        cdef Box haloed
        cdef int axis, last = self.whole.rank - 1
        cdef int64_t room, halos, least
        cdef int64_t width = stride_of(&self.whole, self.first_axis)
        # Reading a row again costs nothing extra, but converting or normalising it again does.
        cdef bint halo_is_free = self.one_pass and self.grad is None and self.x.type == FLOAT32
        for halos, room in TILINGS:
            for axis in range(last + 1):
                least = 1 if halo_is_free else halos * self.halo(axis)
                shape.extent[axis] = even_extent(self.whole.extent[axis], least)
            if halo_is_free:
                room = TILE
            for axis in reversed(range(last + 1)):
                self.widen_tile(axis, room)
                room = room // shape.extent[axis] if shape.extent[axis] == self.whole.extent[axis] else 1
            for axis in reversed(range(last + 1)):
                self.widen_tile(axis, (4 * TILE if halo_is_free else TILE) * shape.extent[axis] // volume(shape))
            self.largest_reach(&haloed, 1 if self.grad is None else 2)
            if volume(&haloed) <= ROOMY_TILE:
                break
        # The narrowest tile is the last of a row.
        self.x_in_place = self.one_pass and width >= WIDE_ROW and (width - 1) % shape.extent[last] + 1 >= WORTH_A_CALL
        self.margin = 0 if self.x_in_place else margin_for(width)
        self.boxed = self.has_boxes()
        self.choose_lookahead(halo_is_free)

    cdef void choose_lookahead(self, bint halo_is_free) noexcept:
        """While a tile is computed, what the next one will read first is prefetched."""
        cdef Box* shape = &self.shape
        cdef int axis, last = self.whole.rank - 1
        self.lookahead, self.stream_ahead = 0, AHEAD
        for axis in range(last + 1):
            if not axis or shape.extent[axis] < self.whole.extent[axis]:
                self.lookahead = shape.extent[axis] * stride_of(&self.whole, axis)
        if halo_is_free:
            self.lookahead = self.after[self.first_axis] * stride_of(&self.whole, self.first_axis) + AHEAD
        elif self.boxed:  # columns need all their rows at once
            self.lookahead = self.stream_ahead = max(volume_between(shape, last - 1, last + 1), <int64_t>AHEAD)

    cdef bint has_boxes(self) noexcept:
        cdef int last = self.whole.rank - 1
        cdef int64_t reach = self.before[last], width = self.whole.extent[last]
        return (
            last > 0 and 0 < reach == self.after[last] == self.before[last - 1] == self.after[last - 1]
            and self.shape.extent[last] == width < WIDE_ROW and suits_boxes(self.shape.extent[last - 1], width, reach)
        )

    cdef void widen_tile(self, int axis, int64_t extent) noexcept:
        self.shape.extent[axis] = max(self.shape.extent[axis], even_extent(self.whole.extent[axis], extent))

    cdef void largest_reach(self, Box* box, int halos) noexcept:
        cdef int axis
        box.rank = self.whole.rank
        for axis in range(box.rank):
            box.extent[axis] = min(self.shape.extent[axis] + halos * self.halo(axis), self.whole.extent[axis])

    cdef int64_t lay_out_scratch(self) noexcept:
        cdef Box sums, values
        self.largest_reach(&sums, 0 if self.grad is None else 1)
        self.largest_reach(&values, 1 if self.grad is None else 2)
        cdef int64_t sizes[BUFFERS]
        sizes[X] = 0 if self.x_in_place and self.x.holds(self.precision) else volume(&values)
        sizes[SUMS] = volume(&values) if self.axes > 1 else 0 if self.one_pass else volume(&sums)
        sizes[SPARE] = volume(&values) if self.axes > 1 else 0
        sizes[OWN] = sizes[SHARED] = 0 if self.grad is None else volume(&sums)
        sizes[IN_RUN] = sizes[OUT_RUN] = min(<int64_t>RUN, self.x.size)
        sizes[PADDED] = 0
        cdef int axis, buffer
        cdef int64_t slab
        for axis in range(values.rank):
            if not is_short(self.halo(axis)):
                slab = (sums.extent[axis] + self.halo(axis)) * stride_of(&values, axis)
                sizes[PADDED] = max(sizes[PADDED], slab, <int64_t>PADDED_BATCH)
        cdef int64_t margin = padded_bytes(self.margin * size_of(self.precision)), total = margin
        for buffer in range(BUFFERS):
            self.buffer_start[buffer] = total
            total += padded_bytes(sizes[buffer] * size_of(self.precision))
        return total + margin

    cdef inline Next after_run(self, const Run* run, Operand for_next_tile, Operand streamed) noexcept nogil:
        return Next(for_next_tile.hint(run.offset + self.lookahead), streamed.hint(run.offset + self.stream_ahead))

    cdef inline bint slides_along(self, int axis) noexcept nogil:
        return self.halo(axis) or axis == self.first_axis

    cdef void grow(self, Box* to, const Box* box, bint mirrored) noexcept nogil:
        """The elements that the windows of a box hold; or, mirrored, those whose windows hold one of it."""
        cdef int axis
        cdef int64_t before, end
        to.rank = box.rank
        for axis in range(box.rank):
            before = self.after[axis] if mirrored else self.before[axis]
            to.start[axis] = max(box.start[axis] - before, 0)
            end = box.start[axis] + box.extent[axis] + self.halo(axis) - before
            to.extent[axis] = min(end, self.whole.extent[axis]) - to.start[axis]

    cdef void work(self, int64_t first, int64_t last, uint8_t* scratch) noexcept nogil:
        cdef Box tile
        cdef void* buffers[BUFFERS]
        cdef int64_t number
        for number in range(BUFFERS):
            buffers[number] = scratch + self.buffer_start[number]
        for number in range(first, last):
            if not self.unsettled[number]:
                continue
            find_tile(&tile, &self.whole, &self.shape, number)
            if self.precision == FLOAT32:
                self.unsettled[number] = not compute_tile[float](self, &tile, <float**>buffers)
            elif self.precision == FLOAT64:
                self.unsettled[number] = not compute_tile[double](self, &tile, <double**>buffers)
            else:
                compute_tile[extended](self, &tile, <extended**>buffers)


cdef bint compute_tile(Lrn job, const Box* tile, real** buffers) noexcept nogil:
    """Returns whether all results can be trusted."""
    cdef Box members, reach  # the elements whose windows hold one of the tile, and what those windows hold
    cdef const Box* normalised = tile
    if job.grad is not None:
        job.grow(&members, tile, True)
        normalised = &members
    job.grow(&reach, normalised, False)
    cdef Held x = Held(NULL, &job.whole)
    cdef int64_t start = locate(&reach, 0, &job.whole)
    if job.x_in_place and job.x.holds(job.precision):
        x.values = job.x.address(0)
    elif start < job.margin or start + volume(&reach) + job.margin > job.x.size:
        x = Held(read_box(job.x, &job.whole, &reach, buffers[X], job.precision), &reach)
    else:
        x = Held(fetch_box(job.x, &job.whole, &reach, buffers[X], job.precision), &reach)

    cdef Slide sums
    sum_windows(job, &sums, normalised, x, &reach, False, buffers)
    if job.grad is not None:
        split_terms(job, &members, x, &sums, buffers)
        sum_windows(job, &sums, tile, Held(buffers[SHARED], &members), &members, True, buffers)

    cdef Run run = Run(0, 0, 0)
    cdef Windows windows
    cdef const real* xs
    cdef real* result
    cdef bint trusted = True
    while next_run(&run, tile, &job.whole, RUN):
        run.count = take(&windows, &sums, run.packed, run.count, sizeof(real))
        xs = <const real*>x.values + (run.offset if x.box == &job.whole else locate(tile, run.packed, x.box))
        result = <real*>job.out.target(run.offset, buffers[OUT_RUN], job.precision)
        if job.grad is None:
            if not normalise(result, xs, windows, run.count, job.norm, job.after_run(&run, job.x, job.out)):
                store_sums(buffers[IN_RUN], windows, run.count)
                trusted &= screen(result, xs, <const real*>buffers[IN_RUN], run.count, job.norm)
        else:
            trusted &= join_gradient(
                result, buffers[OWN] + locate(tile, run.packed, &members), windows, xs, run.count, job.norm,
                job.after_run(&run, job.grad, job.out))
        if job.repairing:
            xs = <const real*>job.out.fetch(run.offset, run.count, buffers[IN_RUN], job.precision)
            keep_finite(result, xs, run.count)
        job.out.write(run.offset, run.count, result, job.precision)
    return trusted


cdef void split_terms(Lrn job, const Box* box, Held x, const Slide* squares, real** buffers) noexcept nogil:
    """Puts each element's own term of the gradient in OWN, and the term that it shares in SHARED."""
    cdef Run run = Run(0, 0, 0)
    cdef Windows windows
    cdef const real* xs
    cdef const real* grad
    cdef real* own
    cdef real* shared
    while next_run(&run, box, &job.whole, RUN):
        run.count = take(&windows, squares, run.packed, run.count, sizeof(real))
        xs = <const real*>x.values + (run.offset if x.box == &job.whole else locate(box, run.packed, x.box))
        grad = <const real*>job.grad.fetch_via(job.out.type, run.offset, run.count, buffers[IN_RUN], job.precision)
        own, shared = buffers[OWN] + run.packed, buffers[SHARED] + run.packed
        if not split_gradient(
            own, shared, grad, xs, windows, run.count, job.norm, job.after_run(&run, job.x, job.grad)
        ):
            store_sums(buffers[IN_RUN], windows, run.count)
            screen(own, xs, <const real*>buffers[IN_RUN], run.count, job.norm)
            screen(shared, xs, <const real*>buffers[IN_RUN], run.count, job.norm)


cdef void sum_windows(
    Lrn job, Slide* s, const Box* box, Held held, const Box* reach, bint mirrored, real** buffers,
) noexcept nogil:
    """The sums of the squares of held values over each window of `box`; or of the values over its mirrored windows.

    The windows cover `reach`. So do the values, unless the one window axis has wide rows.
    """
    s.values, s.square = <const real*>held.values + locate(reach, 0, held.box), not mirrored
    cdef Box current
    copy_box(&current, reach)
    cdef bint boxed = job.boxed and real is float
    cdef int axis, passes_left = job.axes - boxed
    for axis in range(box.rank - boxed):
        if not job.slides_along(axis):
            continue
        s.slabs, s.rows, s.width = volume_between(&current, 0, axis), current.extent[axis], stride_of(&current, axis)
        s.pitch = s.width if held.box == reach else stride_of(held.box, axis)
        s.first, s.kept = box.start[axis] - reach.start[axis], box.extent[axis]
        s.before = job.after[axis] if mirrored else job.before[axis]
        s.after = job.halo(axis) - s.before
        current.extent[axis] = s.kept
        passes_left -= 1
        s.boxed = boxed and not passes_left
        if passes_left or not is_short(job.halo(axis)):  # else the additions are left to whatever uses the sums
            slide(buffers[SPARE if passes_left % 2 else SUMS], s, buffers[PADDED])
