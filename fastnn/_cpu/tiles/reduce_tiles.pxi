# How a reduction is cut into tasks. It follows from the shape alone, and so does the order in which values are joined.
#
# The three innermost axes are a block of (slabs, rows, width), whose rows are reduced; `width` is 1 if the contiguous
# axis is. The outputs are cut into tiles whose totals stay in cache, and a tile folds one block for each index of the
# outer reduced axes. If there are too few tiles to share out, each tile's rows are cut into slices too.
#
# So the sum over axis 0 of float32 (4096, 8192) has 1 slab, 4096 rows and a width of 8192. The totals of 4096 outputs
# take 64 KiB, which gives 2 tiles; and 32 slices of 128 rows make that 64 tasks.

cdef enum:
    TOTALS_BYTES = 1 << 14  # of a tile, or four times that if it has many rows
    TASK_BYTES = 1 << 17  # of input, at least
    STREAM_BYTES = 1 << 18  # of adjacent input, for the CPU to prefetch it well
    ENOUGH_TASKS = 64
    ROWS_PER_SLICE = 256  # at least, so that joining slices is a small part of the work
    SHORT_ROW_BYTES = 512  # rows shorter than this are interleaved, and folded as fewer long ones
    LONG_RUN = 1 << 14  # elements; such a run is cut into pieces, which are folded as runs of their own
    PIECE_VECTORS = 128  # of a usual piece; a run of this length is cut too, if there are few
    MOST_PIECES = 256  # at a time

cdef struct Tile:
    int64_t offset, output  # of its first element and its first result
    int64_t slabs, width


cdef class TiledReduction(Job):
    cdef int64_t slabs, rows, width, place_step  # of the block; the last is from row to row
    cdef Strides kept, reduced, places  # the axes outside it; the last are the reduced ones again
    cdef int64_t size, blocks  # of x; and those that a tile folds
    cdef int64_t tile_slabs, tile_width, tiles_down, tiles_across, tiles, slices
    cdef int64_t interleaved  # rows that are folded side by side, as one long row
    cdef int64_t piece  # of a long run, or 1

    cdef cut(self, plan, int64_t itemsize, int64_t lanes, int64_t total_bytes):
        axes, self.size = [(1, 1, 0)] if plan.ends_reduced else [], 1  # innermost first, from a kept one
        for length, place_step in reversed(plan.axes):
            axes.append((length, self.size, place_step))
            self.size *= length
        axes += [(1, 0, 0)] * (3 - len(axes))
        (self.width, _, _), (self.rows, _, self.place_step), (self.slabs, _, _) = axes[:3]
        for length, stride, _ in axes[4::2]:
            self.kept.add_outer(length, stride)
        for length, stride, place_step in axes[3::2]:
            self.reduced.add_outer(length, stride)
            self.places.add_outer(length, place_step)
        self.blocks = plan.items // self.rows
        self.piece = self.choose_piece(plan.last_length, lanes)
        self.choose_tiles(itemsize, lanes, TOTALS_BYTES // total_bytes)
        self.choose_interleaving(itemsize, lanes)

    cdef int64_t choose_piece(self, int64_t last_length, int64_t lanes) noexcept:
        """If they are long enough, pieces are the rows of x, which a view has no gaps in."""
        cdef int64_t usual = PIECE_VECTORS * lanes, longest = self.rows // max(lanes, 4)
        if self.width > 1 or self.rows < (usual if self.slabs < 4 else LONG_RUN):
            return 1
        if usual // 4 <= last_length <= min(longest // 4, <int64_t>LONG_RUN):
            return last_length
        return min(usual, longest // lanes * lanes)

    cdef void choose_tiles(self, int64_t itemsize, int64_t lanes, int64_t most_outputs) noexcept:
        cdef int64_t widest = 4 * most_outputs if self.rows >= 4 * BAND else most_outputs
        cdef int64_t even_width = ceil_div(self.width, ceil_div(self.width, widest))
        self.tile_width = min(round_up(even_width, 4 * lanes), self.width)

        cdef int64_t slab = self.rows * self.width, slab_bytes = slab * itemsize
        cdef int64_t task_bytes = max(<int64_t>TASK_BYTES, self.size * itemsize // (2 * ENOUGH_TASKS))
        self.tile_slabs = max(task_bytes // (slab_bytes * self.blocks), STREAM_BYTES // slab_bytes, 1)
        if self.width == self.piece == 1:
            self.tile_slabs = round_up(self.tile_slabs, lanes)
        self.tile_slabs = max(min(self.tile_slabs, most_outputs // self.tile_width, self.slabs), 1)
        self.tiles_down = ceil_div(self.slabs, self.tile_slabs)
        self.tiles_across = ceil_div(self.width, self.tile_width)
        self.tiles = self.size // (self.blocks * self.slabs * slab) * self.tiles_down * self.tiles_across

        cdef int64_t all_rows = self.blocks * self.rows
        cdef int64_t least_rows = max(<int64_t>ROWS_PER_SLICE, 16 * self.piece)
        if self.width > most_outputs:  # wide tiles are few, and take shorter slices until there are half enough tasks
            least_rows = min(max(2 * all_rows * self.tiles // ENOUGH_TASKS, least_rows // 4), least_rows)
        cdef int64_t tile_bytes = all_rows * self.tile_slabs * self.tile_width * itemsize
        self.slices = max(min(ENOUGH_TASKS // self.tiles, all_rows // least_rows, tile_bytes // TASK_BYTES), 1)
        if self.width == 1 and self.slices < self.blocks < 2 * self.slices:  # whole blocks are longer streams
            self.slices = self.blocks

    cdef void choose_interleaving(self, int64_t itemsize, int64_t lanes) noexcept:
        """Doubles a row until it is long and a multiple of the lanes, as long as a few bands of such rows are left."""
        cdef int64_t row = self.width, longest = min(self.rows // (4 * BAND) * self.width, <int64_t>SHORT_ROW_BYTES)
        if self.tiles_across == 1 and self.width > 1:
            while (row * itemsize < SHORT_ROW_BYTES or row % lanes) and row <= longest:
                row *= 2
        self.interleaved = row // self.width

    cdef Tile tile(self, int64_t number) noexcept nogil:
        if number == 0:  # the divisions are much of a small call
            return Tile(0, 0, self.tile_slabs, self.tile_width)
        cdef int64_t column = number % self.tiles_across * self.tile_width
        cdef int64_t slab = number // self.tiles_across % self.tiles_down * self.tile_slabs
        cdef int64_t outer = number // self.tiles_across // self.tiles_down
        return Tile(
            self.kept.position_of(outer) + slab * self.rows * self.width + column,
            (outer * self.slabs + slab) * self.width + column,
            min(self.tile_slabs, self.slabs - slab),
            min(self.tile_width, self.width - column),
        )
