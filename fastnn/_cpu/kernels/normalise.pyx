"""The slices engine's jobs for normalisation and softmax: all of a formula's steps on a tile, while that is in cache.

x is (slabs, lines, length), and a tile is a box in one slab. It has whole slices, unless their statistics are given.
A task takes neighbouring tiles in the direction of the table's sums, and so has one part of each of those to itself.
"""

cimport cython
from cpython.ref cimport PyObject
from cython.parallel cimport prange
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div, padded_bytes, round_up
from fastnn._cpu.tiles.operand cimport FLOAT64, ElementType, Operand, Rows
from fastnn._cpu.tiles.views cimport take_table


cdef extern from "normalise_rows.hpp" namespace "fastnn" nogil:
    enum: VECTOR_BYTES, SHORTEST_LINE, VALUES, OTHER, SCALE, BIAS, RESULTS, ROLES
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


def normalise(plan, *operands):
    return NormaliseJob(plan, dict(zip([*plan.shapes, "table"], operands)))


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
        self.slab_step, self.line_step, self.step = lines * length, length, 1
        if name in ("scale", "bias"):
            self.slab_step, self.line_step, self.step = (
                step if n > 1 else 0 for step, n in ((lines * length, slabs), (length, lines), (1, length)))
        tile_lines, tile_length = tile_lines if self.line_step else 1, tile_length if self.step else 1
        size = padded_bytes(tile_lines * tile_length * self.itemsize)
        self.spare_at = size if is_turned or not self.step else 0
        if self.spare_at:
            size = max(tile_lines, tile_length) * VECTOR_BYTES + tile_length * round_up(tile_lines, 16) * self.itemsize
        self.room = self.spare_at + size

    cdef inline int64_t offset(self, Box box) noexcept nogil:
        return box.slab * self.slab_step + box.top * self.line_step + box.left * self.step

    cdef Lines find(self, Box box, const HeldTile* tile, uint8_t* buffer, bint may_stay, bint reads) noexcept nogil:
        """Where the lines lie if they can be used there, and else in the buffer."""
        cdef int64_t lines = tile.lines if self.line_step else 1, length = tile.length if self.step else 1, line
        cdef int64_t offset = self.offset(box), beyond = -length * self.itemsize & (VECTOR_BYTES - 1)
        cdef Rows rows = Rows(NULL, 0, 0)
        if may_stay and self.step and self.via == self.type:
            rows = self.array.rows(offset, length, self.line_step, lines, self.type, beyond if reads else 0)
        if rows.count < lines:
            rows = Rows(buffer, length * self.itemsize, lines)
            if length == self.line_step:
                lines, length = 1, lines * length
            for line in range(lines if reads else 0):
                self.array.read_via(
                    self.via, offset + line * self.line_step, length, buffer + line * rows.pitch, self.type)
        return Lines(rows.first, rows.pitch if self.line_step else 0, self.step * self.itemsize)

    cdef void write(self, Box box, const HeldTile* tile, const uint8_t* buffer) noexcept nogil:
        cdef int64_t lines = 1 if tile.length == self.line_step else tile.lines, line
        cdef int64_t length = tile.lines // lines * tile.length
        for line in range(lines):
            self.array.write(
                self.offset(box) + line * self.line_step, length, buffer + line * length * self.itemsize, self.type)

    cdef Lines memory(self, int64_t offset, int64_t pitch) noexcept nogil:
        cdef uint8_t* first = <uint8_t*>self.array.address(offset)
        return Lines(first, <uint8_t*>self.array.address(offset + pitch) - first, 0)


@cython.final
@cython.no_gc
cdef class NormaliseJob(Job):
    cdef list tiled
    cdef PyObject* arrays[ROLES]  # the same, for use without the GIL
    cdef Operand states, sums, table
    cdef NormaliseTile formula
    cdef HeldTile common
    cdef int64_t slabs, lines, length, tile_lines, tile_length, summed, others, parts
    cdef int64_t pitch, positions  # the room for a tile's slices, and for its sums

    def __cinit__(self, plan, dict operands):
        self.slabs, self.lines, self.length = plan.shapes["x"]
        self.tile_lines, self.tile_length, self.summed, self.others, self.parts = tiling(plan)
        self.formula = find_normalisation(plan.formula.encode(), plan.work)
        self.states, self.sums, self.table = map(operands.get, ("states", "sums", "table"))
        self.common.slices, self.common.phase = <Slices><int>plan.slices, <Phase><int>plan.phase
        self.common.options, self.common.sums_down = plan.options._asdict(), plan.sums_down
        self.common.is_turned = plan.slices == LINES and self.length < SHORTEST_LINE
        self.tiled = [
            Tiled(plan, name, operands.get(name), self.tile_lines, self.tile_length, self.common.is_turned)
            for name in ("x", "other", "scale", "bias", "out")
        ]
        self.pitch = round_up(self.tile_length if plan.slices == COLUMNS else self.tile_lines, 16)
        self.positions = round_up(self.tile_length if plan.sums_down else self.tile_lines, 16) * plan.has_table
        self.scratch_bytes = 3 * padded_bytes(MOST_FIELDS * self.pitch * 8) + padded_bytes(2 * self.positions * 8)
        for role, tiled in enumerate(self.tiled):
            self.arrays[role] = <PyObject*>tiled
            if role < RESULTS:
                self.scratch_bytes += padded_bytes(self.room_for(role))

    cdef inline int64_t room_for(self, int role) noexcept nogil:
        return (<Tiled>self.arrays[role]).room if role != OTHER or self.has(role) else 0

    cdef inline bint has(self, int role) noexcept nogil:
        return (<Tiled>self.arrays[role]).array is not None

    cdef bint compute(self) noexcept nogil:
        cdef int64_t size = self.slabs * self.lines * self.length
        cdef int64_t input_bytes = size * (<Tiled>self.arrays[<int>VALUES]).array.itemsize
        if self.table is not None:  # which is scratch too
            input_bytes -= 20 * 8 * self.table.size
        return self.run(self.slabs * self.others * self.parts, 16 * size, self.scratch_bytes, input_bytes)

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        cdef HeldTile tile = self.common
        cdef uint8_t[:, :, ::1] sums = take_table(&scratch, 2, self.positions, 8)
        cdef uint8_t* buffers[ROLES]
        cdef int role
        for role in range(RESULTS):
            buffers[role], scratch.next = scratch.next, scratch.next + padded_bytes(self.room_for(role))
        buffers[<int>RESULTS] = buffers[<int>VALUES]
        tile.known = Table(&take_table(&scratch, MOST_FIELDS, self.pitch, 8)[0, 0, 0], self.pitch)
        tile.states = Table(&take_table(&scratch, MOST_FIELDS, self.pitch, 8)[0, 0, 0], self.pitch)
        tile.sums = Table(&take_table(&scratch, MOST_FIELDS, self.pitch, 8)[0, 0, 0], self.pitch)
        cdef int64_t task, part, number
        cdef Box box, following
        for task in range(first, last):
            part = task % self.parts
            if self.table is not None:
                tile.table = Table(memset(&sums[0, 0, 0], 0, 2 * self.positions * 8), self.positions)
            for number in range(self.summed * part // self.parts, self.summed * (part + 1) // self.parts):
                box = self.box(task // self.parts, number)
                following = self.box(task // self.parts + (number + 1) // self.summed, number + 1)
                self.do_tile(&tile, box, following, buffers)
            if self.table is not None:
                self.write_sums(sums, &tile, box, part)

    cdef inline Box box(self, int64_t row, int64_t number) noexcept nogil:
        """Tiles are numbered in the direction of the sums, within rows of them."""
        cdef int64_t summed = number % self.summed, other = row % self.others
        if self.common.sums_down:
            return Box(row // self.others, summed * self.tile_lines, other * self.tile_length)
        return Box(row // self.others, other * self.tile_lines, summed * self.tile_length)

    cdef void do_tile(self, HeldTile* tile, Box box, Box following, uint8_t** buffers) noexcept nogil:
        tile.lines = min(self.tile_lines, self.lines - box.top)
        tile.length = min(self.tile_length, self.length - box.left)
        # A walk down lines that lie far apart may meet one set of the cache alone.
        cdef bint is_walked = tile.slices == COLUMNS and tile.phase != GIVEN and tile.length < self.length
        cdef int64_t spare_length = round_up(tile.lines, 16) if tile.is_turned else tile.length
        cdef int role
        cdef PyObject* own
        for role in range(ROLES):
            own = self.arrays[role]
            if role < RESULTS:
                tile.spare[role] = Lines(
                    buffers[role] + (<Tiled>own).spare_at, spare_length * (<Tiled>own).itemsize, (<Tiled>own).itemsize)
            if self.has(role):
                tile.arrays[role] = (<Tiled>own).find(
                    box, tile, buffers[role], role >= SCALE or not is_walked, role < RESULTS)
        own = self.arrays[<int>VALUES]
        tile.next = (<Tiled>own).memory((<Tiled>own).offset(following), tile.lines if tile.is_turned else self.length)
        if self.states is not None:
            self.read_words(self.states, tile.states, tile, box)
        if self.sums is not None:
            self.read_words(self.sums, tile.sums, tile, box)
        self.formula(tile[0])
        if tile.arrays[<int>RESULTS].first == buffers[<int>RESULTS]:
            (<Tiled>self.arrays[<int>RESULTS]).write(box, tile, buffers[<int>RESULTS])

    cdef void read_words(self, Operand words, Table to, const HeldTile* tile, Box box) noexcept nogil:
        """They are (words, slabs, slices)."""
        cdef bint are_lines = tile.slices == LINES
        cdef int64_t slices = self.lines if are_lines else self.length, word
        cdef int64_t first = box.slab * slices + (box.top if are_lines else box.left)
        for word in range(words.size // (self.slabs * slices)):
            words.read(
                word * self.slabs * slices + first, tile.lines if are_lines else tile.length,
                <double*>to.data + word * to.pitch, words.type)

    cdef void write_sums(self, uint8_t[:, :, ::1] sums, const HeldTile* tile, Box box, int64_t part) noexcept nogil:
        cdef int64_t positions = self.length if tile.sums_down else self.lines, which
        cdef int64_t first = (box.slab * self.parts + part) * positions + (box.left if tile.sums_down else box.top)
        for which in range(2):
            self.table.write(
                which * self.table.size // 2 + first, tile.length if tile.sums_down else tile.lines, &sums[which, 0, 0],
                FLOAT64)
