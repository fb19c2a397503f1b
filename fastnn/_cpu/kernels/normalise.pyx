"""The slices engine's jobs for normalisation and softmax: all of a formula's steps on a tile, while that is in cache.

x is (slabs, lines, length), and a tile is a box in one slab. It has whole slices, unless their statistics are given.
A task takes neighbouring tiles in the direction of the table's sums, and so has one part of each of those to itself.
"""

cimport cython
from cython.parallel cimport prange
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div, padded_bytes, round_up
from fastnn._cpu.tiles.operand cimport FLOAT64, ElementType, Operand, Rows
from fastnn._cpu.tiles.views cimport Bytes, item_of, take_table


cdef extern from "normalise_rows.hpp" namespace "fastnn" nogil:
    enum: VECTOR_BYTES, SHORTEST_LINE, SCALE, RESULTS, ROLES
    cdef enum Slices:
        LINES, COLUMNS, SLABS
    cdef enum Phase:
        WHOLE, SUMS, GIVEN
    cdef struct Table:
        void* data
        int64_t pitch
    cdef struct Lines:
        uint8_t* first
        int64_t pitch, step
    cdef struct NormaliseOptions:
        double slice_size, share, root_eps, flat_gain
    cdef struct HeldTile:
        Lines arrays[ROLES]
        Lines spare[RESULTS]
        Lines next
        int64_t lines, length
        Slices slices
        Phase phase
        NormaliseOptions options
        bint is_turned, sums_down
        Table states, sums, table, known
    ctypedef void (*NormaliseTile)(const HeldTile&) noexcept nogil
    NormaliseTile find_normalisation(const char* formula, ElementType type)

cdef enum:
    TILE_BYTES = 1 << 16
    ROW_BYTES = 1 << 10  # that a tile of columns takes from each line
    MOST_FIELDS = 8  # of a state, or of all that is known of a slice
    TABLE_BYTES = 8 << 20  # besides a 40th of the input
    ENOUGH_TASKS = 64
    MOST_TILES = 128  # in one part of a sum, whose error grows with them

cdef struct Box:
    int64_t slab, top, left


def tiling(plan):
    """A tile's lines and length; the tiles in the direction of the sums and in the other; and the parts.

    8,192 lines of 768 floats have 512 tiles of 16 lines. If they are summed down, those make 64 parts.
    """
    (slabs, lines, length), size = plan.shapes["x"], plan.work.size
    room, tile_lines, tile_length = TILE_BYTES // size, lines, length
    if plan.slices == COLUMNS:
        if plan.phase != WHOLE:
            tile_lines = min(lines, 2 * room // min(length, ROW_BYTES // size))
        widest = min(max(room // tile_lines, ROW_BYTES // size), 4 * room // tile_lines)
        tile_length = min(length, round_up(ceil_div(length, ceil_div(length, max(widest, 16))), 16))
    elif plan.slices == LINES:
        if plan.phase != WHOLE:
            tile_length = min(length, round_up(ceil_div(length, ceil_div(length, room)), 16))
        tile_lines = max(room // tile_length, 1)
        tile_lines = min(lines, tile_lines // 8 * 8 or tile_lines // 4 * 4 or tile_lines)
    down, across = ceil_div(lines, tile_lines), ceil_div(length, tile_length)
    summed, others = (down, across) if plan.sums_down else (across, down)
    parts = max(min(ceil_div(ENOUGH_TASKS, slabs * others), summed // 4), ceil_div(summed, MOST_TILES))
    affordable = TABLE_BYTES + slabs * lines * length * plan.types[0].size // 40
    parts = min(parts, max(affordable // (16 * slabs * (length if plan.sums_down else lines)), 1))
    return tile_lines, tile_length, summed, others, parts if plan.has_table else summed


@cython.final
@cython.no_gc
cdef class Tiled:
    """An input or the result. It has one value along any of the three axes on which it is constant."""

    cdef Operand array
    cdef ElementType type, via
    cdef int64_t itemsize, slab_step, line_step, step
    cdef int64_t spare_at, room  # in bytes of its buffer

    def __cinit__(self, plan, name, Operand array, int64_t tile_lines, int64_t tile_length, bint is_turned):
        slabs, lines, length = plan.shapes.get(name, (1, 1, 1))
        self.array, self.type, self.itemsize = array, plan.work, plan.work.size
        self.via = plan.work if name in ("x", "out") else plan.rounding
        self.slab_step, self.line_step, self.step = (
            step if n > 1 or name not in ("scale", "bias") else 0
            for step, n in ((lines * length, slabs), (length, lines), (1, length)))
        tile_lines, tile_length = tile_lines if self.line_step else 1, tile_length if self.step else 1
        size = padded_bytes(tile_lines * tile_length * self.itemsize)
        self.spare_at = size if is_turned or not self.step else 0
        if self.spare_at:
            size = max(tile_lines, tile_length) * VECTOR_BYTES + tile_length * round_up(tile_lines, 16) * self.itemsize
        self.room = 0 if name == "out" or (name == "other" and array is None) else padded_bytes(self.spare_at + size)

    cdef inline int64_t offset(self, Box box) noexcept nogil:
        return box.slab * self.slab_step + box.top * self.line_step + box.left * self.step

    cdef Lines find(self, Box box, const HeldTile* tile, uint8_t* buffer, bint may_stay, bint reads) noexcept nogil:
        """Where the lines lie if they can be used there, and else in the buffer."""
        cdef int64_t lines = tile.lines if self.line_step else 1, length = tile.length if self.step else 1
        cdef int64_t beyond = -length * self.itemsize & (VECTOR_BYTES - 1) if reads else 0
        cdef Rows rows = self.array.rows(self.offset(box), length, self.line_step, lines, self.type, beyond)
        if rows.count < lines or not (may_stay and self.step and self.via == self.type):
            rows = Rows(buffer, length * self.itemsize, lines)
            if reads:
                self.copy(box, lines, length, buffer, True)
        return Lines(rows.first, rows.pitch if self.line_step else 0, self.step * self.itemsize)

    cdef void copy(self, Box box, int64_t lines, int64_t length, uint8_t* buffer, bint reads) noexcept nogil:
        cdef int64_t line, offset
        if length == self.line_step:
            lines, length = 1, lines * length
        for line in range(lines):
            offset, packed = self.offset(box) + line * self.line_step, buffer + line * length * self.itemsize
            if reads:
                self.array.read_via(self.via, offset, length, packed, self.type)
            else:
                self.array.write(offset, length, packed, self.type)


@cython.final
@cython.no_gc
cdef class NormaliseJob(Job):
    cdef tuple roles
    cdef Tiled x, out
    cdef Operand states, sums, table
    cdef NormaliseTile formula
    cdef HeldTile common
    cdef int64_t slabs, lines, length, tile_lines, tile_length, summed, others, parts
    cdef int64_t pitch, positions  # the room for a tile's slices, and for its sums

    def __cinit__(self, plan, *given):
        operands = dict(zip([*plan.shapes, "table"], given))
        self.slabs, self.lines, self.length = plan.shapes["x"]
        self.tile_lines, self.tile_length, self.summed, self.others, self.parts = tiling(plan)
        self.formula = find_normalisation(plan.formula.encode(), plan.work)
        self.states, self.sums, self.table = map(operands.get, ("states", "sums", "table"))
        self.common.slices, self.common.phase = <Slices><int>plan.slices, <Phase><int>plan.phase
        self.common.options, self.common.sums_down = plan.options._asdict(), plan.sums_down
        self.common.is_turned = plan.slices == LINES and self.length < SHORTEST_LINE
        self.x, *_, self.out = self.roles = tuple([
            Tiled(plan, name, operands.get(name), self.tile_lines, self.tile_length, self.common.is_turned)
            for name in ("x", "other", "scale", "bias", "out")
        ])
        self.pitch = round_up(self.tile_length if plan.slices == COLUMNS else self.tile_lines, 16)
        self.positions = round_up(self.tile_length if plan.sums_down else self.tile_lines, 16) * plan.has_table
        self.scratch_bytes = padded_bytes(3 * MOST_FIELDS * self.pitch * 8) + padded_bytes(2 * self.positions * 8)
        self.scratch_bytes += sum([(<Tiled>role).room for role in self.roles])

    cdef bint compute(self) noexcept nogil:
        cdef int64_t size = self.x.array.size, input_bytes = size * self.x.array.itemsize
        if self.table is not None:  # which is scratch too
            input_bytes -= 20 * 8 * self.table.size
        return self.run(self.slabs * self.others * self.parts, 16 * size, self.scratch_bytes, input_bytes)

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        cdef HeldTile tile = self.common
        cdef Bytes sums = take_table(&scratch, 2, self.positions, 8)
        cdef Bytes words = take_table(&scratch, 3, MOST_FIELDS * self.pitch, 8)
        tile.known = Table(&words[0, 0, 0], self.pitch)
        tile.states.data, tile.sums.data = &words[1, 0, 0], &words[2, 0, 0]
        cdef int64_t task, part, number
        for task in range(first, last):
            part = task % self.parts
            if self.table is not None:
                tile.table = Table(memset(&sums[0, 0, 0], 0, 2 * self.positions * 8), self.positions)
            for number in range(self.summed * part // self.parts, self.summed * (part + 1) // self.parts):
                box = self.box(task // self.parts, number)
                following = self.box(task // self.parts + (number + 1) // self.summed, number + 1)
                self.do_tile(&tile, box, following, scratch.next)
            if self.table is not None:
                self.write_sums(sums, &tile, box, part)

    cdef inline Box box(self, int64_t row, int64_t number) noexcept nogil:
        """Tiles are numbered in the direction of the sums, within rows of them."""
        cdef int64_t summed = number % self.summed, other = row % self.others
        if self.common.sums_down:
            return Box(row // self.others, summed * self.tile_lines, other * self.tile_length)
        return Box(row // self.others, other * self.tile_lines, summed * self.tile_length)

    cdef void do_tile(self, HeldTile* tile, Box box, Box following, uint8_t* buffers) noexcept nogil:
        """The results share the first buffer with x."""
        tile.lines = min(self.tile_lines, self.lines - box.top)
        tile.length = min(self.tile_length, self.length - box.left)
        # A walk down lines that lie far apart may meet one set of the cache alone.
        cdef bint is_walked = tile.slices == COLUMNS and tile.phase != GIVEN and tile.length < self.length
        cdef int64_t itemsize = self.x.itemsize, offset = self.x.offset(following)
        cdef int64_t spare_length = round_up(tile.lines, 16) if tile.is_turned else tile.length
        cdef uint8_t* buffer = buffers
        for role in range(<int>RESULTS):
            own = item_of(self.roles, role)
            tile.spare[role] = Lines(buffer + (<Tiled>own).spare_at, spare_length * itemsize, itemsize)
            if (<Tiled>own).array is not None:
                tile.arrays[role] = (<Tiled>own).find(box, tile, buffer, role >= SCALE or not is_walked, True)
            buffer += (<Tiled>own).room
        if self.out.array is not None:
            tile.arrays[<int>RESULTS] = self.out.find(box, tile, buffers, True, False)
        tile.next.first = <uint8_t*>self.x.array.address(offset)
        offset += tile.lines if tile.is_turned else self.length
        tile.next.pitch = <uint8_t*>self.x.array.address(offset) - tile.next.first
        if self.states is not None:
            self.read_words(self.states, &tile.states, tile, box)
        if self.sums is not None:
            self.read_words(self.sums, &tile.sums, tile, box)
        self.formula(tile[0])
        if tile.arrays[<int>RESULTS].first == buffers:
            self.out.copy(box, tile.lines, tile.length, buffers, False)

    cdef void read_words(self, Operand words, Table* to, const HeldTile* tile, Box box) noexcept nogil:
        """They are (words, slabs, slices)."""
        cdef int64_t slices = self.length, first = box.left, count = tile.length
        if tile.slices == LINES:
            slices, first, count = self.lines, box.top, tile.lines
        to.pitch, first, slices = count, first + box.slab * slices, self.slabs * slices
        words.read_rows(first, count, slices, words.size // slices, to.data, words.type)

    cdef void write_sums(self, Bytes sums, const HeldTile* tile, Box box, int64_t part) noexcept nogil:
        cdef int64_t positions = self.length if tile.sums_down else self.lines
        cdef int64_t first = (box.slab * self.parts + part) * positions + (box.left if tile.sums_down else box.top)
        cdef int64_t count = tile.length if tile.sums_down else tile.lines
        self.table.write(first, count, &sums[0, 0, 0], FLOAT64)
        self.table.write(first + self.table.size // 2, count, &sums[1, 0, 0], FLOAT64)


normalise = NormaliseJob
