# PyTorch's max pooling, whose windows have one size but are placed anew in every plane: see _ops/plane_pool.py.
# An array is dense, as (samples, depth, height, width, channels). With channels first, each plane counts as a sample.

cdef extern from "plane_pool_rows.hpp" namespace "fastnn" nogil:
    cdef struct Windows:
        int64_t extent[3]
        int64_t stride[3]
        int64_t channels
    void pool_windows(void* maxima, int64_t* indices, const void* x, ElementType, int32_t* corners, int64_t n, Windows)

cdef enum:
    BAND = 1 << 10  # windows in a task, unless one row has more


@cython.final
cdef class PlanePooling(Job):
    """A task is a band of rows of a sample's windows; or for the gradient, a sample."""

    cdef Operand input, indices, starts, out  # the gradient has no starts
    cdef ElementType type
    cdef Windows windows
    cdef int64_t[3] lengths, counts
    cdef int64_t channels, positions, outputs  # the last two in a sample
    cdef int64_t rows, band_rows, bands

    def __cinit__(self, plan, Operand input, Operand indices, *others):
        self.input, self.indices, self.out = input, indices, others[len(others) - 1]
        self.type, self.channels = plan.work, plan.channels
        self.positions = prod(plan.lengths) * self.channels
        self.outputs, self.rows = prod(plan.counts) * self.channels, prod(plan.counts[:2])
        if plan.kernel == "plane_max":
            self.starts, self.lengths, self.counts = others[0], plan.lengths, plan.counts
            self.windows.extent, self.windows.channels = plan.window, plan.channels
            self.windows.stride = [prod(plan.lengths[axis + 1:]) for axis in range(3)]
            self.band_rows = even_extent(self.rows, BAND * self.rows // self.outputs)
            self.bands = ceil_div(self.rows, self.band_rows)
            self.scratch_bytes = padded_bytes(self.outputs // self.rows * self.band_rows * sizeof(int32_t))
            self.scratch_bytes += padded_bytes(sum(plan.counts) * self.channels * sizeof(int32_t))
        elif self.type != input.type:
            self.scratch_bytes = (self.positions + self.outputs) * size_of(self.type)

    cdef bint compute(self) noexcept nogil:
        cdef int64_t samples = self.indices.size // self.outputs, terms
        if self.starts is None:
            return self.run_on(samples, samples, 8 * self.out.size, self.scratch_bytes)
        terms = self.windows.extent[0] * self.windows.extent[1] * self.windows.extent[2]
        return self.run(samples * self.bands, 16 * terms * self.out.size, self.scratch_bytes, 0)

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        if self.starts is not None:
            self.pool_bands(first, last, scratch)
        elif self.type == FLOAT32:
            scatter_samples(self, first, last, <float*>scratch.next)
        else:
            scatter_samples(self, first, last, <double*>scratch.next)

    cdef void pool_bands(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        cdef int64_t length = self.outputs // self.rows, listed = self.counts[0] + self.counts[1] + self.counts[2]
        cdef int32_t[::1] offsets = take(&scratch, <int32_t*>NULL, listed * self.channels)
        cdef int32_t[::1] corners = take(&scratch, <int32_t*>NULL, self.band_rows * length)
        cdef int64_t[::1] indices = run_at(<int64_t*>self.indices.origin, self.indices.size)
        cdef int64_t task, sample, top, count, at
        for task in range(first, last):
            sample, top = task // self.bands, task % self.bands * self.band_rows
            at, count = sample * self.outputs + top * length, min(self.band_rows, self.rows - top) * length
            if task == first or top == 0:
                self.list_offsets(offsets, sample)
            self.list_corners(corners[:count], offsets, top)
            pool_windows(
                self.out.address(at), &indices[at], self.input.address(sample * self.positions), self.input.type,
                &corners[0], count, self.windows)

    cdef void list_offsets(self, int32_t[::1] offsets, int64_t sample) noexcept nogil:
        """What each start adds to a corner, as [start, channel]. Rounding in bfloat16 can put a start too far."""
        cdef int64_t channels = self.channels, listed = offsets.shape[0] // channels, done = 0, channel, i
        cdef int32_t* first = <int32_t*>self.starts.origin + sample * offsets.shape[0]
        cdef int32_t[:, ::1] starts = rows_at(first, channels, listed, listed * sizeof(int32_t))
        cdef int32_t axis, room, stride
        for axis in range(3):
            room, stride = self.lengths[axis] - self.windows.extent[axis], self.windows.stride[axis]
            for channel in range(channels):
                for i in range(done, done + self.counts[axis]):
                    offsets[i * channels + channel] = min(max(starts[channel, i], 0), room) * stride
            done += self.counts[axis]

    cdef void list_corners(self, int32_t[::1] corners, int32_t[::1] offsets, int64_t top) noexcept nogil:
        cdef int64_t channels = self.channels, length = self.counts[2] * channels, row, column, layer, line, at, i
        cdef int64_t columns = offsets.shape[0] - length
        for row in range(corners.shape[0] // length):
            layer = (top + row) // self.counts[1] * channels
            line = (self.counts[0] + (top + row) % self.counts[1]) * channels
            if channels == 1:  # the same, with a long inner loop
                for i in range(length):
                    corners[row * length + i] = offsets[layer] + offsets[line] + offsets[columns + i]
                continue
            for column in range(self.counts[2]):
                at = column * channels
                for i in range(channels):
                    corners[row * length + at + i] = offsets[layer + i] + offsets[line + i] + offsets[columns + at + i]


plane_max = plane_max_grad = PlanePooling


cdef void scatter_samples(PlanePooling job, int64_t first, int64_t last, real* scratch) noexcept nogil:
    """Only half types need the scratch."""
    cdef int64_t[::1] indices = run_at(<int64_t*>job.indices.origin, job.indices.size)
    cdef int64_t channels = job.channels, plane = job.positions // channels, channel = 0, sample, index, i
    cdef real[::1] totals, grads
    for sample in range(first, last):
        totals = target(job.out, sample * job.positions, run_at(scratch, job.positions), job.type)
        grads = fetch(job.input, sample * job.outputs, run_at(scratch + job.positions, job.outputs), job.type)
        for i in range(totals.shape[0]):
            totals[i] = 0
        for i in range(grads.shape[0]):
            index = indices[sample * grads.shape[0] + i]
            if 0 <= index < plane:
                totals[index * channels + channel] += grads[i]
            channel = channel + 1 if channel + 1 < channels else 0
        write(job.out, sample * job.positions, totals, job.type)
