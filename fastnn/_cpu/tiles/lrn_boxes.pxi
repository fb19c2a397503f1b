# LRN in boxes, for windows of any size on any axes.
#
# The work is a chain of stages: the squares; their sums along each window axis; and for the gradient, the shared terms
# and their sums. A stage computes any box of its values on demand, from boxes of the stage below.
#
# A window that is much longer than a tile has rows that all the tile's windows hold. Those come from a table with the
# totals of chunks of rows, so a tile asks only for the two ends. Time and scratch then hardly depend on the window.

cdef enum:
    SQUARES = -1  # these two stand in place of a stage's axis
    SHARED_TERMS = -2
    MOST_STAGES = 2 * MAX_RANK
    RUN = 2048  # elements that a pointwise step takes at a time
    CACHE_BYTES = 400 << 10
    ARENA_BYTES = 4500 << 10  # for each thread, at most
    TABLE_BYTES = 3 << 20  # plus a 50th of the input

cdef struct Stage:
    int axis
    int64_t before, after
    int64_t chunk  # rows, or 0 if it has no table
    uint8_t* table

# Two stacks that grow towards each other. A stage's input lies on one, and its result on the other.
cdef struct Arena:
    uint8_t* ends[2]
    uint8_t* runs  # three buffers for the pointwise steps
    uint8_t* own  # the gradient's own terms, which cover `members`
    Box members
    Norm norm
    bint has_left_range

cdef struct Estimate:
    double time, arena_bytes, table_bytes, own_bytes


cdef inline uint8_t* push(Arena* arena, int side, int64_t size) noexcept nogil:
    arena.ends[side] += padded_bytes(size) * (1 - 2 * side)
    return arena.ends[side] - padded_bytes(size) * (1 - side)


@cython.final
cdef class Boxes(Attempt):
    cdef ElementType precision
    cdef Box whole, shape
    cdef Stage stages[MOST_STAGES]
    cdef int last, last_norm  # the last stage, and the one whose values are the sums of squares
    cdef bint is_repair  # only what `out` holds as inf or NaN is replaced
    cdef bint keeps_own  # the shared terms come in one box, which covers the tile
    cdef int tabulated  # the stage whose table is being filled, or 0
    cdef int64_t arena_bytes, own_bytes

    def __init__(self, plan, Lrn call, ElementType precision, bint is_repair):
        self.begin(plan, call, precision, precision)
        self.precision, self.is_repair, self.whole.rank = precision, is_repair, len(plan.axes)
        cdef int axis
        for axis in range(self.whole.rank):
            self.whole.extent[axis] = plan.axes[axis][0]
        windows = [(place, before, after) for place, (_, before, after) in enumerate(plan.axes) if before or after]
        stages = [(SQUARES, 0, 0), *windows]
        if self.grad is not None:
            stages += [(SHARED_TERMS, 0, 0)] + [(place, after, before) for place, before, after in windows]
        self.last, self.last_norm = len(stages) - 1, len(windows)
        for axis in range(self.last + 1):
            self.stages[axis].axis, self.stages[axis].before, self.stages[axis].after = stages[axis]
        self.choose_tiles()
        self.scratch_bytes = 3 * padded_bytes(RUN * self.work_size) + self.own_bytes + self.arena_bytes

    cdef void choose_tiles(self) noexcept:
        """Improves the extent along one axis after another."""
        cdef int axis, _
        cdef int64_t pieces, best_extent
        cdef double best, score
        copy_box(&self.shape, &self.whole)
        for axis in range(self.shape.rank):
            self.shape.extent[axis] = even_extent(self.whole.extent[axis], 16)
        for _ in range(4):
            for axis in reversed(range(self.shape.rank)):
                best, best_extent, pieces = self.score(), self.shape.extent[axis], 1
                while pieces <= self.whole.extent[axis]:
                    self.shape.extent[axis] = ceil_div(self.whole.extent[axis], pieces)
                    score = self.score()
                    if score < best:
                        best, best_extent = score, self.shape.extent[axis]
                    pieces += 1 + pieces // 4
                self.shape.extent[axis] = best_extent
        self.score()

    cdef double score(self) noexcept:
        """Sets the tables and the scratch for the present shape of a tile, and guesses the time that it gives."""
        cdef Box box
        cdef Estimate e = Estimate(0, 0, 0, 0)
        cdef double tiles = count_tiles(&self.whole, &self.shape), calls = tiles, held = 0, size, rows
        cdef int64_t extent, length, halo, chunk, line
        cdef int number, axis
        copy_box(&box, &self.shape)
        self.keeps_own = True
        for number in reversed(range(self.last + 1)):
            axis, size = self.stages[number].axis, volume(&box) * self.work_size
            if number == self.last_norm and not self.keeps_own:
                calls += tiles
            e.time += calls * (4000 + size * (1 if axis != SHARED_TERMS else 3))
            if axis < 0:
                e.time += calls * 2000 * (volume(&box) // run_length(&box, &self.whole))
                e.own_bytes = max(e.own_bytes, size * (axis == SHARED_TERMS))
                e.arena_bytes = max(e.arena_bytes, held + 2 * size)
                continue
            extent, length = box.extent[axis], self.whole.extent[axis]
            halo, chunk = self.stages[number].before + self.stages[number].after, ceil_div(self.shape.extent[axis], 2)
            line, rows = extent + halo, min(extent + halo, length)
            chunk *= extent + 3 * chunk < halo and 2 * (extent + chunk) < length
            self.stages[number].chunk = chunk
            if chunk:
                rows = min(halo, length) // chunk + 1  # of the table
                e.table_bytes += volume(&self.whole) // length * ceil_div(length, chunk) * self.work_size
                e.time += calls * size * 2 * rows / extent
                line = max(2 * (extent + chunk), <int64_t>rows)
                rows += 2 * (extent + chunk) + 1
                self.keeps_own &= number <= self.last_norm
            e.time += calls * size * line / extent * (1 + min(halo, 16) / 8.0)
            e.arena_bytes = max(e.arena_bytes, held + size * (1 + rows / extent) + max(
                2 * strip_bytes(line, stride_of(&box, axis) * self.work_size), stride_of(&box, axis) * self.work_size))
            if chunk:  # one end waits while the other is computed; the table takes one more pass
                held += size * (extent + chunk) / extent
                calls = 2 * calls + tiles / 2
            box.extent[axis] = extent + chunk if chunk else min(extent + halo, length)
        self.own_bytes = padded_bytes(<int64_t>e.own_bytes)
        self.arena_bytes = round_up(<int64_t>e.arena_bytes, 64) + 1024 * (self.last + 2)
        size = e.arena_bytes + e.own_bytes
        e.time *= (1 + 1.0 / tiles) * (1.25 if size > CACHE_BYTES else 1)
        cdef double table_room = TABLE_BYTES + volume(&self.whole) * self.x.itemsize / 50.0
        return e.time * max(size / ARENA_BYTES, e.table_bytes / table_room, 1.0) ** 8

    cdef bint compute(self) noexcept nogil:
        self.norm.marking = False
        return self.compute_from(1)

    cdef bint compute_from(self, int number) noexcept nogil:
        """Fills the tables of this stage and the later ones, and then computes the results."""
        cdef int64_t cost = 8 * self.last * self.x.size
        cdef int64_t input_bytes = self.x.size * self.x.itemsize * 3 // 5  # the tables have the rest of its allowance
        while number <= self.last and not self.stages[number].chunk:
            number += 1
        if number > self.last:
            self.tabulated = 0
            return self.run(count_tiles(&self.whole, &self.shape), cost, self.scratch_bytes, input_bytes)
        cdef Box table, part
        self.shape_of_table(number, &table, &part)
        cdef void* memory = PyMem_RawCalloc(volume(&table), self.work_size)
        self.stages[number].table, self.tabulated = <uint8_t*>memory, number
        cdef bint has_run = memory != NULL and self.run(
            count_tiles(&table, &part), cost, self.scratch_bytes, input_bytes)
        self.norm.marking = self.has_marked  # a total may have overflowed
        has_run = has_run and self.compute_from(number + 1)
        PyMem_RawFree(memory)
        return has_run

    cdef void shape_of_table(self, int number, Box* table, Box* part) noexcept nogil:
        cdef int axis = self.stages[number].axis
        copy_box(table, &self.whole)
        copy_box(part, &self.shape)
        table.extent[axis], part.extent[axis] = ceil_div(self.whole.extent[axis], self.stages[number].chunk), 1

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch memory) noexcept nogil:
        cdef uint8_t* scratch = memory.next
        cdef Arena arena
        cdef Box tile, table, part
        cdef int64_t number
        cdef uint8_t* values
        arena.runs, arena.own = scratch, scratch + 3 * padded_bytes(RUN * self.work_size)
        if self.tabulated:
            self.shape_of_table(self.tabulated, &table, &part)
        for number in range(first, last):
            if self.tabulated:
                find_tile(&tile, &table, &part, number)
            else:
                find_tile(&tile, &self.whole, &self.shape, number)
            if self.is_repair and not self.tabulated and not self.deliver(&tile, NULL, &arena):
                continue
            arena.norm, arena.has_left_range = self.norm, False
            has_left_range(arena.norm)
            while True:
                arena.ends[0] = arena.own + self.own_bytes
                arena.ends[1] = arena.ends[0] + self.arena_bytes
                values = self.total_of_chunk(&tile, &arena) if self.tabulated else self.results(&tile, &arena)
                arena.has_left_range |= has_left_range(arena.norm)
                if self.precision == EXTENDED or arena.norm.marking or not arena.has_left_range:
                    break
                arena.norm.marking = self.has_marked = True
            if self.tabulated:
                self.copy_part(self.stages[self.tabulated].table, &table, values, &tile, True)
            elif values:
                self.deliver(&tile, values, &arena)

    cdef uint8_t* results(self, const Box* tile, Arena* arena) noexcept nogil:
        """Or null, if they have gone straight to `out`."""
        cdef uint8_t* sums = self.evaluate(self.last, tile, 0, arena)
        cdef uint8_t* values
        if self.grad is not None and not self.keeps_own:
            self.evaluate(self.last_norm + 1, tile, 1, arena)
        values = push(arena, 1, volume(tile) * self.work_size) if self.is_repair else NULL
        self.apply(self.steps.normalise if self.grad is None else self.steps.join, tile, sums, values, arena)
        return values

    cdef void apply(self, Step step, const Box* box, uint8_t* sums, uint8_t* to, Arena* arena) noexcept nogil:
        """A pointwise step, run by run. Its results go to `to`, or else to `out`."""
        cdef int64_t size = self.work_size, room = padded_bytes(RUN * size)
        cdef Run run = Run(0, 0, 0)
        cdef Planes p
        memset(&p, 0, sizeof(p))
        while next_run(&run, box, &self.whole, RUN):
            p.x = self.fetch_x(&run, arena)
            if step == self.steps.split:
                p.grad.data = arena.runs + room
                memset(p.grad.data, 0, 64)
                self.grad.read_via(self.out.type, run.offset, run.count, p.grad.data, self.precision)
                p.own.data = arena.own + run.packed * size
            elif self.grad is not None:
                p.own.data = arena.own + locate(box, run.packed, &arena.members) * size
            p.out.data = p.shared.data = to + run.packed * size if to else arena.runs + 2 * room
            if not to and run.count >= self.steps.lanes:
                p.out.data, p.out.ahead = self.out.target(run.offset, run.count, p.out.data, self.precision), 2048
            p.rows, p.length, p.sums.data = 1, run.count, sums + run.packed * size
            step(p, arena.norm)
            if p.out.data == arena.runs + 2 * room:
                arena.has_left_range |= has_left_range(arena.norm)
                self.out.write(run.offset, run.count, p.out.data, self.precision)
                has_left_range(arena.norm)  # as rounding the results may have

    cdef bint deliver(self, const Box* tile, uint8_t* values, Arena* arena) noexcept nogil:
        """Replaces what `out` holds as inf or NaN. Without values, only returns whether there is any."""
        cdef double* held = <double*>arena.runs
        cdef double* new = <double*>(arena.runs + padded_bytes(RUN * self.work_size))
        cdef Run run = Run(0, 0, 0)
        cdef int64_t i, wanting = 0
        while next_run(&run, tile, &self.whole, RUN) and not wanting:
            self.out.read(run.offset, run.count, held, FLOAT64)
            if values == NULL:
                for i in range(run.count):
                    wanting += held[i] - held[i] != 0
                continue
            self.out.convert(new, FLOAT64, values + run.packed * self.work_size, self.precision, run.count)
            for i in range(run.count):
                new[i] = held[i] if held[i] - held[i] == 0 else new[i]
            self.out.write(run.offset, run.count, new, FLOAT64)
        return wanting > 0

    cdef uint8_t* evaluate(self, int number, const Box* box, int side, Arena* arena) noexcept nogil:
        """Pushes a stage's packed values on one side of the arena, with zeros after them."""
        cdef int64_t size = volume(box) * self.work_size
        cdef uint8_t* other_end = arena.ends[1 - side]
        cdef uint8_t* source
        cdef uint8_t* values
        if self.stages[number].axis == SQUARES:
            values = push(arena, side, size)
            self.square(box, values, arena)
        elif self.stages[number].axis == SHARED_TERMS:
            source = self.evaluate(number - 1, box, 1 - side, arena)
            values = push(arena, side, size)
            copy_box(&arena.members, box)
            self.apply(self.steps.split, box, source, values, arena)
            memset(arena.own + size, 0, 64)
        else:
            values = self.sum_windows(number, box, side, arena)
        memset(values + size, 0, 64)
        arena.ends[1 - side] = other_end
        return values

    cdef void square(self, const Box* box, uint8_t* to, Arena* arena) noexcept nogil:
        cdef Run run = Run(0, 0, 0)
        while next_run(&run, box, &self.whole, RUN):
            self.steps.square(to + run.packed * self.work_size, self.fetch_x(&run, arena), 1, run.count)

    cdef inline Plane fetch_x(self, const Run* run, Arena* arena) noexcept nogil:
        cdef void* x = self.x.place(run.offset, run.count, self.precision, 0) if run.count >= self.steps.lanes else NULL
        if x == NULL:
            x = memset(arena.runs, 0, 64)
            self.x.read(run.offset, run.count, x, self.precision)
        return Plane(x, 0, 0)

    cdef uint8_t* sum_windows(self, int number, const Box* box, int side, Arena* arena) noexcept nogil:
        cdef const Stage* stage = &self.stages[number]
        cdef int axis = stage.axis
        cdef int64_t start = box.start[axis] - stage.before, end = box.start[axis] + box.extent[axis] + stage.after
        cdef int64_t low = 0, high = 0  # the chunks that all the windows hold
        cdef Slide s = self.new_slide(box, axis, box.extent[axis], stage.before + stage.after + 1)
        if stage.chunk:
            low = ceil_div(max(start + s.kept - 1, 0), stage.chunk)
            high = min(end - s.kept + 1, round_up(self.whole.extent[axis], stage.chunk)) // stage.chunk
        if low < high:
            s.pieces[0] = self.rows_below(number, box, start, low * stage.chunk, 1 - side, arena, &s.rows[0])
            s.pieces[2] = self.rows_below(number, box, high * stage.chunk, end, 1 - side, arena, &s.rows[2])
            s.pieces[1], s.rows[1] = self.total_of_table(number, box, low, high, 1 - side, arena), 1
            # Windows that start before the array or end after it are as good as shorter ones.
            start, end = max(start, min(1 - s.kept, 0)), min(end, self.whole.extent[axis] + stage.chunk + s.kept - 1)
            s.taps = end - start - (high - low) * stage.chunk + 2 - s.kept
        else:
            s.pieces[0] = self.rows_below(number, box, start, end, 1 - side, arena, &s.rows[0])
        s.lead = max(-start, 0)
        return self.slide(&s, side, arena)

    cdef uint8_t* rows_below(
        self, int number, const Box* box, int64_t start, int64_t end, int side, Arena* arena, int64_t* rows
    ) noexcept nogil:
        """The values of the stage below, in those of the rows that exist."""
        cdef int axis = self.stages[number].axis
        cdef Box part
        copy_box(&part, box)
        part.start[axis] = max(start, 0)
        rows[0] = part.extent[axis] = max(min(end, self.whole.extent[axis]) - part.start[axis], 0)
        return self.evaluate(number - 1, &part, side, arena) if rows[0] else NULL

    cdef uint8_t* total_of_chunk(self, const Box* box, Arena* arena) noexcept nogil:
        cdef const Stage* stage = &self.stages[self.tabulated]
        cdef int64_t start = box.start[stage.axis] * stage.chunk
        cdef Slide s = self.new_slide(box, stage.axis, 1, stage.chunk)
        s.pieces[0] = self.rows_below(self.tabulated, box, start, start + stage.chunk, 1, arena, &s.rows[0])
        return self.slide(&s, 0, arena)

    cdef uint8_t* total_of_table(
        self, int number, const Box* box, int64_t low, int64_t high, int side, Arena* arena
    ) noexcept nogil:
        cdef int axis = self.stages[number].axis
        cdef Box table, part
        self.shape_of_table(number, &table, &part)
        copy_box(&part, box)
        part.start[axis], part.extent[axis] = low, high - low
        cdef Slide s = self.new_slide(box, axis, 1, high - low)
        cdef uint8_t* other_end = arena.ends[1 - side]
        cdef uint8_t* values = push(arena, 1 - side, volume(&part) * self.work_size)
        self.copy_part(self.stages[number].table, &table, values, &part, False)
        s.pieces[0], s.rows[0] = values, high - low
        values = self.slide(&s, side, arena)
        arena.ends[1 - side] = other_end
        return values

    cdef void copy_part(
        self, uint8_t* table, const Box* whole, uint8_t* packed, const Box* part, bint inwards
    ) noexcept nogil:
        cdef Run run = Run(0, 0, 0)
        cdef int64_t size = self.work_size
        while next_run(&run, part, whole, volume(part)):
            if inwards:
                memcpy(table + run.offset * size, packed + run.packed * size, run.count * size)
            else:
                memcpy(packed + run.packed * size, table + run.offset * size, run.count * size)

    cdef inline Slide new_slide(self, const Box* box, int axis, int64_t kept, int64_t taps) noexcept nogil:
        cdef Slide s
        memset(&s, 0, sizeof(s))
        s.slabs, s.width, s.kept, s.taps = volume_between(box, 0, axis), stride_of(box, axis), kept, taps
        return s

    cdef uint8_t* slide(self, const Slide* s, int side, Arena* arena) noexcept nogil:
        cdef uint8_t* sums = push(arena, side, s.slabs * s.kept * s.width * self.work_size)
        cdef int64_t pitch = s.width * self.work_size
        cdef uint8_t* free = arena.ends[0]
        if 1 < s.taps <= MOST_TAPS and s.kept > 1 and not s.rows[1] and s.width >= LEAST_WIDTH:
            self.steps.sum_across(sums, Across(
                Plane(<void*>s.pieces[0], pitch, 0), s.slabs, s.rows[0], s.width, -s.lead, s.kept, s.taps,
                memset(free, 0, pitch)))
        else:
            self.steps.slide(sums, s[0], free)
        return sums
