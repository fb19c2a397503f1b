// Pooling over two neighbouring axes with small cells, or with GRADIENT its gradient. It takes the largest value, or
// with AVERAGE the mean. With OVERLAP, cells share their edges.
// With ACTIVATES, the largest value is that of a bias and an activation, which keeps the order of the sums.
// With WINNERS, those are written too, or in the gradient are read in place of x.
// With STAGED, a block first copies its rows to shared memory. Otherwise threads share them through the cache.
#include "strips.cuh"
#include "winners.hpp"

// As many as do not spill.
constexpr int FLOAT_BLOCKS = ACTIVATES ? 4 : AVERAGE && !ADJACENT ? 5 : 6;
constexpr int FORWARD_BLOCKS = !is_half<ELEMENT> ? FLOAT_BLOCKS : WINNERS && !ADJACENT && !STAGED ? 3 : 4;
constexpr int RESIDENT_BLOCKS = STRIDED || sizeof(Index) > 4 ? 1 : GRADIENT ? 4 : FORWARD_BLOCKS;

// 1 / count, by a Newton step. A true division is a call, which takes many registers.
INLINE float inverse_of(float count) {
    const float rough = quick_reciprocal(count);
    return fmaf(fmaf(-rough, count, 1), rough, rough);
}

// A scaled sum serves where the plain one overflows: `WideSum` would need float64. A half type needs only one of them.
struct Mean {
    static constexpr float DOWN = 1.f / 64;
    float sum, scaled;

    static INLINE Mean of(float value) { return {value, value * DOWN}; }
    INLINE Mean join(Mean other) const { return {sum + other.sum, scaled + other.scaled}; }
    INLINE float over(float count) const {
        const bool is_scaled = same<ELEMENT, float> ? !is_finite(sum) : same<ELEMENT, BFloat>;
        const float total = is_scaled ? scaled : sum, inverse = inverse_of(count), rough = total * inverse;
        const float rounded = fmaf(fmaf(-rough, count, total), inverse, rough);  // as by a division
        return (same<ELEMENT, float> && is_finite(total) ? rounded : rough) * (is_scaled ? 1 / DOWN : 1);
    }
};

using Values = Pack<float, PACK>;
using State = Either<AVERAGE, Mean, Either<GRADIENT || WINNERS, Winner<float, unsigned>, Extreme<float, true>>>;
using States = Pack<State, PACK>;

struct Parameters {
    Format x, grad, out, winners;
    Strips strips;
    Activation activation;
};

INLINE States joined(States earlier, States later, unsigned distance = 0) {
    unrolled(PACK, [&](int i) { later[i] = earlier[i].join(moved(later[i], distance)); });
    return later;
}

template <class S> INLINE Lanes<u8> places_of(const Pack<S, PACK>& states) {
    Lanes<u8> places;
    unrolled(PACK, [&](int i) { places[i] = states[i].place; });
    return places;
}

// From the right, since the thread to the left has often fetched the other end. Two columns are read at once, or one
// twice, which spares a branch between them. But across planes in memory, the first brings the others into the cache.
template <class Read> INLINE States fold_row(Read read, Index start, Index step, int width) {
    constexpr bool READS_TWO = ADJACENT || STAGED;
    const auto states_at = [&](int column) {
        const Values values = read(start + column * step);
        States states;
        unrolled(PACK, [&](int i) { states[i] = moved(State::of(values[i]), column); });
        return states;
    };
    int column = greater(width - 1 - READS_TWO, 0);
    States states = states_at(column);
    if (const States last = states_at(width - 1); READS_TWO && (!AVERAGE || width > 1)) states = joined(states, last);
#pragma unroll 1
    while (column > 0) states = joined(states_at(--column), states);
    return states;
}

// Calls finish(cell, its states, its size) for a site's cells from `first` on. read(offset) gives their values.
template <class Read, class Finish>
INLINE void fold(const Site& site, const int* tables, int first, Read read, Finish finish) {
    const Strips& strips = site.strips;
    const Cells rows{strips.rows, tables}, columns{strips.columns, tables};
    const int width = columns.width(site.column);
    Index offset = site.offset(strips.full, rows.start(first), columns.start(site.column));
    const auto next_row = [&] {
        const States states = fold_row(read, offset, strips.inner, width);
        offset += Index(strips.full.row_size);
        return states;
    };
    States row;
    if (OVERLAP) row = next_row();  // after which each cell starts with the last row of the one above
#pragma unroll 1
    for (int cell = first; cell < site.end_cell; cell++) {
        const int size = rows.width(cell) * width;
        States total = OVERLAP ? row : next_row();
#pragma unroll 1
        for (int place = width; place < size; place += width) row = next_row(), total = joined(total, row, place);
        finish(cell, total, size);
    }
}

#if !GRADIENT
template <class Read>
INLINE void pool(const Site& site, const int* tables, Read read, const Activation& activation, const void* bias,
                 Array<ELEMENT> out, Array<u8> winners) {
    const Shape &full = site.strips.full, &pooled = site.strips.pooled;
    Lanes<float> biases;
    const auto read_bias = [&](int i, Index number) { biases[i] = activation.bias_at<float>(bias, number); };
    if (ACTIVATES) full.for_each_lane(site.offset(full, 0, 0), read_bias);
    // Winners are found after the activation, which makes ties. Otherwise only the maxima need it.
    const auto prepared = [&](Index offset) {
        auto values = read(offset);
        if constexpr (ACTIVATES) unrolled(PACK, [&](int i) { values[i] += biases[i]; });
        if constexpr (ACTIVATES && WINNERS) unrolled(PACK, [&](int i) { values[i] = activation(values[i]); });
        return values;
    };
    Index offset = site.offset(pooled, site.first_cell, site.column);
    fold(site, tables, site.first_cell, prepared, [&](int, auto states, int size) {
        Values results;
        unrolled(PACK, [&](int i) {
            if constexpr (AVERAGE) results[i] = states[i].over(size);
            else if constexpr (ACTIVATES && !WINNERS) results[i] = activation(states[i].value);
            else results[i] = states[i].value;
        });
        pooled.store(out, offset, results);
        if constexpr (WINNERS) pooled.store(winners, offset, places_of(states));
        offset += Index(pooled.row_size);
    });
}

// Copies the elements from `start` to `end` in each lane, with many loads in flight.
INLINE void stage(Lanes<ELEMENT>* box, Array<ELEMENT> x, const Shape& shape, Index start, Index end) {
    constexpr int PASSES = PACK > 4 ? 3 : 4;
    const int size = end - start;
#pragma unroll 1
    for (int n = threadIdx.x; n < size; n += PASSES * THREADS) {
        Lanes<ELEMENT> values[PASSES];
        const auto in_each_pass = [&](auto body) {
            unrolled(PASSES, [&](int k) {
                if (n + k * THREADS < size) body(k);
            });
        };
        shape.for_each_lane(start + n, [&](int i, Index at) {
            in_each_pass([&](int k) { values[k][i] = x.get<ELEMENT>(at + k * THREADS); });
        });
        in_each_pass([&](int k) { box[n + k * THREADS] = values[k]; });
    }
    __syncthreads();
}

KERNEL small_pool(const void* x_data, const void* bias, void* out_data, void* winners_data, const int* tables,
                  BY_VALUE Parameters p) {
    ARRAY(x);
    ARRAY(out);
    const Strips& strips = p.strips;
    const Index start = strips.block_start(blockIdx.x), end = strips.block_start(blockIdx.x + 1);
    const auto box = (Lanes<ELEMENT>*)dynamic_shared_memory();
    Index origin = 0;
    if (STAGED) {  // a block then has whole strips
        const Site first(strips, strips.pooled, start), next(strips, strips.pooled, end);
        const Cells rows{strips.rows, tables};
        origin = first.offset(strips.full, rows.start(first.first_cell), 0);
        const int end_row = next.first_cell ? rows.start(next.first_cell) + OVERLAP : 0;
        stage(box, x, strips.full, origin, next.offset(strips.full, end_row, 0));
    }
    const auto read = [&](Index offset) {
        return convert_pack<float>(STAGED ? Lanes<ELEMENT>(box[int(offset - origin)]) : strips.full.load(x, offset));
    };
#pragma unroll 1
    for (Index first = start; first + int(threadIdx.x) < end; first += THREADS) {
        const Site site(strips, strips.pooled, first + int(threadIdx.x));
        pool(site, tables, read, p.activation, bias, out, {winners_data, p.winners});
        if (!STAGED) return;
    }
}
#else
// What the cells of a block give: a column for each thread, from the cell above its strip if they overlap.
struct HeldCells {
    Lanes<ELEMENT> terms[MOST_STRIP_CELLS][THREADS + 1];  // the last column is zero, and stands for no cell
    Lanes<u8> winners[MOST_STRIP_CELLS][AVERAGE ? 1 : THREADS + 1];
};

INLINE int first_held(const Site& site) { return greater(site.first_cell - OVERLAP, 0); }

// Each position of a site adds what its cells give it, in their index order. Those of column 0 are held at `origin`.
INLINE void gather(Array<ELEMENT> dx, const Site& site, const int* tables, const HeldCells& held, int origin) {
    constexpr int SIDES = 1 + OVERLAP;  // the cell to the left, if it overlaps here, and the position's own
    const Strips& strips = site.strips;
    const Cells rows{strips.rows, tables}, columns{strips.columns, tables};
    int slots[SIDES], widths[SIDES], places[SIDES];
    unrolled(SIDES, [&](int n) {
        const int cell = n < OVERLAP ? columns.first_holding(site.column) : columns.last_holding(site.column);
        slots[n] = origin + cell * int(strips.depth.value);
        widths[n] = columns.width(cell), places[n] = site.column - columns.start(cell);
    });
    if (OVERLAP && slots[0] == slots[OVERLAP]) slots[0] = THREADS;

    Lanes<float> totals{};
    int row = rows.start(site.first_cell), top = rows.start(first_held(site));
#pragma unroll 1
    for (int cell = first_held(site), k = 0; cell < site.end_cell; cell++, k++) {
        const int next = rows.start(cell + 1);
        Values terms[SIDES];
        unsigned winners[SIDES][PACK / 4];  // four in a word, where one instruction tests each
        unrolled(SIDES, [&](int n) {
            terms[n] = convert_pack<float>(Lanes<ELEMENT>(held.terms[k][slots[n]]));
            if (AVERAGE) unrolled(PACK, [&](int i) { terms[n][i] *= inverse_of(rows.width(cell) * widths[n]); });
            else memcpy(winners[n], &held.winners[k][slots[n]], PACK);
        });
        const auto add_terms = [&](int n) {
            const unsigned place = ((row - top) * widths[n] + places[n]) * 0x01010101u;
            unrolled(PACK, [&](int i) {
                if (AVERAGE || !((winners[n][i / 4] ^ place) & 0xffu << i % 4 * 8)) totals[i] += terms[n][i];
            });
        };
#pragma unroll 1
        for (; row < next; row++, totals = {}) {
            unrolled(SIDES, add_terms);
            strips.full.store(dx, site.offset(strips.full, row, site.column), totals);
        }
        if (OVERLAP && cell + 1 < site.end_cell) unrolled(SIDES, add_terms);  // to the next cell's first row
        top = next;
    }
}

// A block first holds some columns of cells, with the one to their left if they overlap. Then its threads take the
// columns of positions that those cover.
KERNEL small_pool(const void* x_data, const void* grad_data, void* out_data, const void* winners_data,
                  const int* tables, BY_VALUE Parameters p) {
    ARRAY(x);
    ARRAY(grad);
    ARRAY(out);
    const Array<u8> winners{winners_data, p.winners};
    __shared__ HeldCells held;
    const Strips& strips = p.strips;
    const Index start = strips.block_start(blockIdx.x), end = strips.block_start(blockIdx.x + 1);
    const Index depth = strips.depth.value, origin = start - OVERLAP * depth;
    if (OVERLAP && threadIdx.x < MOST_STRIP_CELLS) held.terms[threadIdx.x][THREADS] = {};
    if (const Index number = origin + int(threadIdx.x); 0 <= number && number < end) {
        const Site site(strips, strips.pooled, number);
        const int first = first_held(site);
        // The loads of several rows are in flight at once. Beyond the last row, that one stands in.
        constexpr int PASSES = MOST_STRIP_CELLS / (ADJACENT ? 1 : 2);
#pragma unroll 1
        for (int k = 0; first + k < site.end_cell; k += PASSES)
            unrolled(PASSES, [&](int n) {
                const Index offset = site.offset(strips.pooled, lesser(first + k + n, site.end_cell - 1), site.column);
                held.terms[k + n][threadIdx.x] = strips.pooled.load(grad, offset);
                if (WINNERS) held.winners[k + n][threadIdx.x] = strips.pooled.load(winners, offset);
            });
#if !AVERAGE && !WINNERS
        const auto read = [&](Index offset) { return convert_pack<float>(strips.full.load(x, offset)); };
        const auto keep = [&](int cell, States all, int) { held.winners[cell - first][threadIdx.x] = places_of(all); };
        fold(site, tables, first, read, keep);
#endif
    }
    __syncthreads();

    const auto first_position = [&](Index cell_number) {
        const Site site(strips, strips.pooled, cell_number);
        return (site.band * strips.columns.length + Cells{strips.columns, tables}.start(site.column)) * depth;
    };
    const Index end_position = first_position(end);
#pragma unroll 1
    for (Index number = first_position(start) + int(threadIdx.x); number < end_position; number += THREADS) {
        const Site site(strips, strips.full, number);
        gather(out, site, tables, held, site.band * strips.columns.cells * depth + site.depth - origin);
    }
}
#endif
