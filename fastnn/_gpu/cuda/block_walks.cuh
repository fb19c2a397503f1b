// How the threads of the epilogue's gradient walk through the arrays, and with SUMS add up dx for each channel.
//
// Both walks call step(pixel, out, values, grads, writes) with a run's activated values and routed gradients, which are
// zeros beyond the last channel. That gives dx from channel `out` on, LAG channels earlier.
#pragma once

#include "block_routes.cuh"
#include "teams.cuh"

constexpr int LAG = 2 * REACH;
static_assert(LAG % RUN == 0, "dx is written in whole runs");

// The pixels that one search gives the winners for, and their columns in the table of sums. A channel has a row there.
struct Part {
    Index first, last, block;
    double* sums;
    Index pitch, columns;
};

struct PlaneWalk {
    int channels;
    Divisor tiles;
};

constexpr int GATHERED = 64 / sizeof(Real), TEAM = THREADS / GATHERED;

using StagedPlace = Either<RUN == 4, unsigned, u8>;  // wide ones need no unpacking, if they have room

struct PlaneMemory {
    Aligned<Real, RUN> biases[THREADS / RUN];
    Aligned<Real, 4> dx[GATHERED][THREADS / 4];
    Aligned<Real, RUN> grads[2][THREADS];  // in turns, so that one barrier is enough
    Aligned<StagedPlace, RUN> winners[2][THREADS];
};

// A team adds up each channel of dx that has gathered, from `first` on.
INLINE void add_gathered(const PlaneMemory& memory, int first, int end, const Part& part, Index column) {
    const int row = threadIdx.x / TEAM, member = threadIdx.x % TEAM, channel = first + row;
    Sum<double> sum{};
    unrolled(channel < end ? GATHERED / 4 : 0, [&](int n) {
        const auto terms = memory.dx[row][n * TEAM + member];
        unrolled(4, [&](int i) { sum = sum.join({terms[i]}); });
    });
    sum = join_team(sum, TEAM);
    if (channel < end && member == 0) part.sums[channel * part.pitch + column] = sum.sum;
}

// A block has THREADS pixels, and walks along some of their channels. It reads x a step ahead. If their cells are
// so few that a thread can fetch one each, those come a step ahead too, and are STAGED in shared memory.
template <bool STAGED, class Step>
INLINE void walk_planes(const PlaneWalk& walk, const Arrays& arrays, const Part& part, Step step) {
    PlaneMemory& memory = *(PlaneMemory*)dynamic_shared_memory();
    const Routes& routes = arrays.routes;
    Index group = part.block;
    const Index tile = walk.tiles.peel(group), start = part.first + tile * THREADS;
    const int channels = arrays.input.steps.channels;
    const int first = group * walk.channels, end = lesser(first + walk.channels, channels);
    const Pixel pixel(arrays, lesser<Index>(start + threadIdx.x, part.last));
    const bool exists = computed_here(start + threadIdx.x <= part.last);
    ((Real*)memory.biases)[threadIdx.x] = arrays.input.biases<1>(first - LAG + threadIdx.x)[0];
    if (SUMS && !exists) unrolled(GATHERED, [&](int row) { ((Real*)memory.dx[row])[threadIdx.x] = 0; });
    __syncthreads();

    Index first_cell = 0, grad_at, winners_at;
    bool has_cell = false;
    if (STAGED) {  // The last part may be so short that a block starts beyond it.
        first_cell = arrays.row_of_cells(lesser(start, part.last), routes.rows.overlap) * routes.columns.cells;
        const Index cell = first_cell + threadIdx.x;
        const Index last_row = arrays.row_of_cells(lesser(start + THREADS - 1, part.last), 0);
        has_cell = computed_here(cell < (last_row + 1) * routes.columns.cells);
        grad_at = routes.grad.offset(cell), winners_at = routes.winners.offset(cell);
    }
    Pack<ELEMENT, RUN> x{}, grad{};
    Pack<u8, RUN> winners{};
    const auto fetch = [&](int channel) {
        x = arrays.input.x.load<ELEMENT, RUN>(pixel.x, channel, channels);
        if (!has_cell) return;
        grad = arrays.grad.load<ELEMENT, RUN>(grad_at, channel, channels);
        winners = arrays.winners.load<u8, RUN>(winners_at, channel, channels);
    };

    const int read_end = lesser(end + LAG, channels);
    int channel = greater(first - LAG, 0);
    fetch(channel);
#pragma unroll 1
    for (; channel < end + LAG; channel += RUN) {
        auto& staged_grads = memory.grads[unsigned(channel) / RUN % 2];
        auto& staged_winners = memory.winners[unsigned(channel) / RUN % 2];
        const auto staged_cell = [&](int up, int column) {
            const int slot = pixel.cell - first_cell - up * routes.columns.cells + column;
            return Cell<RUN, StagedPlace>{Aligned<Real, RUN>(staged_grads[slot]),
                                          Aligned<StagedPlace, RUN>(staged_winners[slot])};
        };
        Reals values{}, grads{};
        if (channel < read_end) {
            if (has_cell)
                staged_grads[threadIdx.x] = {convert_pack<Real>(grad)},
                staged_winners[threadIdx.x] = {convert_pack<StagedPlace>(winners)};
            const auto biases = memory.biases[unsigned(channel - first + LAG) / RUN];
            values = arrays.input.activated<RUN>(convert_pack<Real>(x), biases);
            fetch(channel + RUN < read_end ? channel + RUN : channel);
            if (STAGED) __syncthreads();
            grads = STAGED ? pixel.routed<RUN>(staged_cell) : pixel.routed<RUN>(arrays, channel);
        }

        const int out = channel - LAG, row = unsigned(out - first) % GATHERED;
        const Reals dx = step(pixel, out, values, grads, exists && out >= first);
        if (!SUMS || out < first) continue;
        if (exists) unrolled(RUN, [&](int k) { ((Real*)memory.dx[row + k])[threadIdx.x] = dx[k]; });
        if (row + RUN < GATHERED && out + RUN < end) continue;
        __syncthreads();
        add_gathered(memory, out - row, end, part, tile);
        __syncthreads();
    }
}

struct PixelWalk {
    Divisor runs;  // of a pixel, with those that bring out its last channels
    Index sweep;   // the pixels that all threads take in one step
    int steps, half_team;
};

// Threads take the runs of one pixel after another, but a warp's first lanes only repeat the last of the warp before.
// A thread keeps its run from step to step, and so its sums. In the end, those that have the same run are a team.
// If a sweep is whole images, it also KEEPS_PLACE in them, and need not look for its cells again.
template <class Step>
INLINE void walk_pixels(const PixelWalk& walk, const Arrays& arrays, const Part& part, Step step) {
    constexpr int REPEATS = 2 * LAG / RUN, LANES = 32 - REPEATS, OWNERS = THREADS / 32 * LANES;
    const bool owns = threadIdx.x % 32 >= REPEATS;
    const int owner = threadIdx.x / 32 * LANES + threadIdx.x % 32 - REPEATS;
    const int channels = arrays.input.steps.channels, runs = walk.runs.value;
    Index place = greater<Index>(part.block * OWNERS + owner, 0);
    const int channel = part.block || owner >= 0 ? walk.runs.peel(place) * RUN : channels, out = channel - LAG;
    Index number = place < walk.sweep ? part.first + place : part.last + 1;

    const Reals biases = arrays.input.biases<RUN>(channel);
    Pixel pixel(arrays, lesser(number, part.last));
    Pack<double, RUN> sums{};
#pragma unroll 1
    for (int n = 0; n < walk.steps; n++) {
        Reals x{}, grads{};
        if (channel < channels) {
            x = arrays.input.x.load<Real, RUN>(pixel.x, channel, channels);
            grads = pixel.routed<RUN>(arrays, channel);
        }
        const bool writes = owns && number <= part.last && out >= 0;
        const Reals dx = step(pixel, out, arrays.input.activated(x, biases), grads, writes);
        if (writes) unrolled(RUN, [&](int k) { sums[k] += dx[k]; });
        number = lesser(number + walk.sweep, part.last + 1);
        if (!KEEPS_PLACE) pixel = Pixel(arrays, lesser(number, part.last));
        else if (number <= part.last) pixel.sweep(arrays);
    }

    const auto others = (double (*)[THREADS])dynamic_shared_memory();
    if (!SUMS) return;
#pragma unroll 1
    for (int distance = walk.half_team; distance >= runs; distance /= 2) {
        if (owns && distance <= owner && owner < 2 * distance)
            unrolled(RUN, [&](int k) { others[k][owner] = sums[k]; });
        __syncthreads();
        if (owns && owner < lesser(distance, OWNERS - distance))
            unrolled(RUN, [&](int k) { sums[k] += others[k][owner + distance]; });
    }
    const Index column = lesser(part.block, place);  // a block's, unless a pixel takes more than one
    if (!owns || owner >= runs || column >= part.columns) return;
    unrolled(RUN, [&](int k) {
        if (unsigned(out + k) < channels) part.sums[(out + k) * part.pitch + column] = sums[k];
    });
}
