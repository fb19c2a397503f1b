# LRN in strips. The array is (slabs, rows, length), with a short window across the rows, along them, or both.
# A tile is some whole slabs or a part of one, and is finished while it is in cache, the gradient too.

cdef enum:
    SHORT_TILE = 4096  # elements, where rows need no neighbours
    TALL_TILE = 16384
    WIDEST_HALO = 2048  # elements along a row
    LEAST_WIDTH = 32  # of rows that a window goes across; narrower ones are parts of a row that it goes along
    PREFETCH_BYTES = 1024  # at least

# A thread's scratch.
cdef enum:
    ZEROS, SUMS, OTHER_SUMS, SHARED, OWN, STAGED_X, STAGED_GRAD, STAGED_OUT, STRIP_BUFFERS

cdef struct Reach:
    int64_t before, after

cdef struct Extents:
    int64_t slabs, rows, length

cdef struct Span:
    int64_t start, count

cdef struct Strip:
    Span slabs, rows, columns


cdef strip_layout(axes):
    """The slabs, the axis that is gone across, and the axis that is gone along with its stride; or None."""
    places = [place for place, (_, before, after) in enumerate(axes) if before or after] or [len(axes) - 1]
    first, last = places[0], places[len(places) - 1]
    if last - first > 1 or max([before + after for _, before, after in axes]) >= MOST_TAPS:
        return None
    slabs, stride = axes[0][0] if first else 1, axes[last + 1][0] if last + 1 < len(axes) else 1
    if first < last:
        return (slabs, axes[first], axes[last], stride) if sum(axes[last][1:]) * stride <= WIDEST_HALO else None
    if stride >= LEAST_WIDTH:
        return slabs, axes[first], (stride, 0, 0), 1
    return 1, (slabs, 0, 0), axes[first], stride


cdef inline Span grown(Span span, int64_t before, int64_t after, int64_t length) noexcept nogil:
    cdef int64_t start = max(span.start - before, 0)
    return Span(start, min(span.start + span.count + after, length) - start)


cdef inline Span piece(int64_t number, int64_t extent, int64_t length) noexcept nogil:
    return Span(number * extent, min(extent, length - number * extent))


cdef inline Span even_piece(int64_t number, int64_t pieces, int64_t length) noexcept nogil:
    """So that the last is no shorter than a vector."""
    cdef int64_t least = length // pieces, longer = length % pieces
    return Span(number * least + min(number, longer), least + (number < longer))


@cython.final
cdef class Strips(Attempt):
    cdef int64_t slabs, rows, length, stride
    cdef Reach across, along  # in rows, and in elements
    cdef int across_taps, along_taps
    cdef bint has_narrow_rows  # which are summed across as one long row
    cdef Extents shape
    cdef int64_t tiles, tiles_down, tiles_along, cost, input_bytes
    cdef int64_t rows_ahead, columns_ahead  # to what is wanted next
    cdef int64_t buffer_start[STRIP_BUFFERS + 1]

    def __init__(self, plan, Lrn call, layout):
        # With a small bias, rounding to float16 can raise the flags that the steps are watched by.
        cdef bint converts = call.x.type == call.out.type and (call.x.type != FLOAT16 or plan.bias >= 1)
        self.begin(plan, call, plan.precisions[0], call.x.type if converts else plan.precisions[0])
        self.slabs, (self.rows, self.across.before, self.across.after), (length, before, after), self.stride = layout
        self.length, self.along = length * self.stride, Reach(before * self.stride, after * self.stride)
        self.across_taps, self.along_taps = self.across.before + self.across.after + 1, before + after + 1
        self.has_narrow_rows = self.across_taps > 1 and self.length < LEAST_WIDTH
        self.choose_tiles()
        self.lay_out_scratch()
        cdef int64_t size = self.slabs * self.rows * self.length
        self.tiles = ceil_div(self.slabs, self.shape.slabs) * self.tiles_down * self.tiles_along
        self.cost, self.input_bytes = (12 if self.grad is None else 24) * size, size * self.x.itemsize

    cdef void choose_tiles(self) noexcept:
        cdef int64_t halo = self.along.before + self.along.after, rows
        if self.across_taps == 1:
            self.shape.length = even_extent(self.length, max(<int64_t>SHORT_TILE, 8 * halo))
            rows = max(SHORT_TILE // self.length, 1)
        else:
            self.shape.length = even_extent(self.length, max(4 * halo, 4096 if self.grad is None else 1024))
            rows = TALL_TILE // self.shape.length
            if self.grad is not None:  # whose halo is normalised twice
                rows = max(rows, (8 if halo else 12) * (self.across_taps - 1))
            rows = round_up(even_extent(self.rows, max(rows, self.across_taps - 1)), GROUP)
        self.shape.rows = min(rows, self.rows)
        self.shape.slabs = even_extent(self.slabs, SHORT_TILE // (self.rows * self.length))
        self.tiles_down, self.tiles_along = ceil_div(self.rows, rows), ceil_div(self.length, self.shape.length)
        if self.tiles_along > 1 and (self.across_taps == 1 or self.along_taps > 1 or self.rows <= GROUP):
            self.columns_ahead = self.shape.length
        elif self.along_taps == 1 and self.across_taps > 1:
            self.rows_ahead = max(<int64_t>GROUP, PREFETCH_BYTES // (self.shape.length * self.stored_size))
        else:
            self.rows_ahead = self.shape.slabs * self.shape.rows

    cdef void lay_out_scratch(self) noexcept:
        cdef int passes = 1 if self.grad is None else 2, buffer
        cdef int64_t rows = self.shape.slabs * min(self.shape.rows + passes * (self.across_taps - 1), self.rows)
        cdef int64_t length = min(self.shape.length + passes * (self.along.before + self.along.after), self.length)
        cdef int64_t margin = margin_of(Along(0, 0, self.stride, self.along_taps, 0))
        if self.has_narrow_rows:
            margin = max(margin, margin_of(Along(0, 0, length, self.across_taps, 0)))
        margin = round_up(margin * self.work_size, 64)  # after a buffer, and before the next
        cdef int64_t sizes[STRIP_BUFFERS]
        sizes[ZEROS] = length * self.work_size * (self.across_taps > 1) + 2 * margin
        sizes[SUMS] = sizes[OTHER_SUMS] = rows * length * self.work_size + 2 * margin
        sizes[SHARED] = sizes[OWN] = sizes[SUMS] * (passes - 1)
        sizes[STAGED_X] = sizes[STAGED_OUT] = rows * length * self.stored_size
        sizes[STAGED_GRAD] = sizes[STAGED_X] * (passes - 1)
        for buffer in range(STRIP_BUFFERS):
            self.buffer_start[buffer + 1] = self.buffer_start[buffer] + padded_bytes(sizes[buffer])
        self.scratch_bytes = self.buffer_start[STRIP_BUFFERS]

    cdef bint compute(self) noexcept nogil:
        return self.run(self.tiles, self.cost, self.scratch_bytes, self.input_bytes)

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch memory) noexcept nogil:
        cdef uint8_t* scratch = memory.next
        cdef Norm norm = self.norm
        cdef int64_t number, rest
        cdef Strip tile
        memset(scratch, 0, self.buffer_start[SUMS] * (self.across_taps > 1))
        has_left_range(norm)
        for number in range(first, last):
            rest = number // self.tiles_along
            tile.columns = even_piece(number % self.tiles_along, self.tiles_along, self.length)
            tile.rows = piece(rest % self.tiles_down, self.shape.rows, self.rows)
            tile.slabs = piece(rest // self.tiles_down, self.shape.slabs, self.slabs)
            if not self.compute_tile(tile, &norm, scratch):
                norm.marking = self.has_marked = True
                self.compute_tile(tile, &norm, scratch)
                norm.marking = False

    cdef bint compute_tile(self, Strip tile, const Norm* norm, uint8_t* scratch) noexcept nogil:
        """Returns whether it can be trusted."""
        cdef Strip members = tile  # the elements whose windows hold one of the tile
        if self.grad is not None:
            members.rows = grown(tile.rows, self.across.after, self.across.before, self.rows)
            members.columns = grown(tile.columns, self.along.after, self.along.before, self.length)
        cdef Strip held = tile
        held.rows = grown(members.rows, self.across.before, self.across.after, self.rows)
        held.columns = grown(members.columns, self.along.before, self.along.after, self.length)
        cdef Plane x = self.fetch(self.x, held, tile, scratch + self.buffer_start[STAGED_X])
        cdef Plane out = self.in_place(self.out, tile, tile, scratch + self.buffer_start[STAGED_OUT])
        cdef Planes p
        memset(&p, 0, sizeof(p))
        p.rows, p.length = tile.slabs.count * members.rows.count, members.columns.count
        p.x = self.part(x, held, members, self.stored_size)
        p.x.ahead += self.across.after * x.pitch
        self.sum_windows(&p, x, held, members, False, scratch)
        if self.grad is None:
            p.out = out
            self.steps.normalise(p, norm[0])
        else:
            p.grad = self.fetch(self.grad, members, tile, scratch + self.buffer_start[STAGED_GRAD])
            p.own, p.shared = self.buffer(OWN, p.length, scratch), self.buffer(SHARED, p.length, scratch)
            self.steps.split(p, norm[0])
            p.rows, p.length = tile.slabs.count * tile.rows.count, tile.columns.count
            p.x, p.own = self.part(x, held, tile, self.stored_size), self.part(p.own, members, tile, self.work_size)
            p.out = out
            self.sum_windows(&p, p.shared, members, tile, True, scratch)
            self.steps.join(p, norm[0])
        cdef bint is_trusted = not has_left_range(norm[0])
        if out.data == scratch + self.buffer_start[STAGED_OUT]:
            self.transfer(self.out, tile, <uint8_t*>out.data)
            has_left_range(norm[0])
        return is_trusted

    cdef inline void sum_windows(
        self, Planes* p, Plane values, Strip held, Strip wanted, bint mirrored, uint8_t* scratch
    ) noexcept nogil:
        """Of the squares of held values; or mirrored, of the values. A cut counts as an edge, but only for the halo."""
        cdef int64_t length = held.columns.count, slabs = held.slabs.count
        cdef int before = self.across.after if mirrored else self.across.before
        cdef Plane sums = self.buffer(SUMS, length, scratch), other = self.buffer(OTHER_SUMS, length, scratch)
        if self.across_taps > 1 and not self.has_narrow_rows:
            p.across = Across(
                values, slabs, held.rows.count, length, wanted.rows.start - held.rows.start - before, wanted.rows.count,
                self.across_taps, scratch)
            if self.along_taps == 1:  # the next step makes the sums on its way
                return
            (self.steps.sum_across if mirrored else self.steps.sum_squares_across)(sums.data, p.across)
            values, held.rows = sums, wanted.rows
        elif not mirrored:
            self.steps.square(sums.data, values, slabs * held.rows.count, length)
            values = sums
        cdef int64_t slab = held.rows.count * length
        if self.has_narrow_rows:
            self.steps.sum_along(other.data, values.data, Along(
                slabs * slab, slab, length, before, self.across_taps - 1 - before))
            values, other = other, sums
        if self.along_taps > 1:
            before = (self.along.after if mirrored else self.along.before) // self.stride
            self.steps.sum_along(other.data, values.data, Along(
                slabs * slab, length, self.stride, before, self.along_taps - 1 - before))
            values = other
        p.sums = self.part(values, held, wanted, self.work_size)

    cdef inline Plane buffer(self, int name, int64_t length, uint8_t* scratch) noexcept nogil:
        return Plane(scratch + self.buffer_start[name], length * self.work_size, 0)

    cdef inline Plane part(self, Plane plane, Strip whole, Strip part, int64_t size) noexcept nogil:
        plane.data = <uint8_t*>plane.data + (part.rows.start - whole.rows.start) * plane.pitch
        plane.data = <uint8_t*>plane.data + (part.columns.start - whole.columns.start) * size
        return plane

    cdef inline int64_t offset_of(self, Strip strip) noexcept nogil:
        return (strip.slabs.start * self.rows + strip.rows.start) * self.length + strip.columns.start

    cdef inline Plane in_place(self, Operand array, Strip strip, Strip tile, uint8_t* otherwise) noexcept nogil:
        """Rows that are shorter than a vector are overshot, which only a buffer allows."""
        cdef int64_t count = strip.slabs.count * strip.rows.count, length = strip.columns.count
        cdef Rows rows = array.rows(self.offset_of(strip), length, self.length, count, self.steps.stored, 0)
        cdef int64_t joined = tile.slabs.count * tile.rows.count if self.tiles_along == 1 and self.is_dense() else 1
        if rows.count < count or joined * tile.columns.count < self.steps.lanes:
            return Plane(otherwise, length * self.stored_size, 0)
        return Plane(rows.first, rows.pitch, self.rows_ahead * rows.pitch + self.columns_ahead * self.stored_size)

    cdef inline bint is_dense(self) noexcept nogil:
        return self.x.dense and self.out.dense and (self.grad is None or self.grad.dense)

    cdef inline Plane fetch(self, Operand array, Strip strip, Strip tile, uint8_t* buffer) noexcept nogil:
        cdef Plane plane = self.in_place(array, strip, tile, buffer)
        cdef int64_t following
        if plane.data == buffer:
            memset(buffer + self.transfer(array, strip, buffer), 0, 64)
            if self.tiles_along == 1 and array.itemsize == self.stored_size:  # the next tile lies as the buffer does
                following = self.offset_of(strip) + tile.slabs.count * tile.rows.count * self.length
                plane.ahead = <size_t>array.address(following) - <size_t>buffer
        return plane

    cdef int64_t transfer(self, Operand array, Strip strip, uint8_t* packed) noexcept nogil:
        """From an input or to the result. Returns the number of bytes."""
        cdef int64_t runs = strip.slabs.count * strip.rows.count, count = strip.columns.count, offset, run
        if count == self.length:
            runs, count = 1, runs * count
        for run in range(runs):
            offset = self.offset_of(strip) + run * self.length
            if array is self.out:
                array.write(offset, count, packed + run * count * self.stored_size, self.steps.stored)
            else:
                array.read_via(
                    array.type if array is self.x else self.out.type, offset, count,
                    packed + run * count * self.stored_size, self.steps.stored)
        return runs * count * self.stored_size
