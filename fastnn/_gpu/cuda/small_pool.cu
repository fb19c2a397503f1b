// Pooling over two neighbouring axes whose cells have at most TAPS elements along each, or with GRADIENT its gradient.
// It takes the largest value, or with AVERAGE the mean. An array is (planes, rows, columns, inner).
// With ACTIVATES, the largest value is that of a bias and an activation, which keeps the order of the sums.
// With WINNERS, those are written too, or in the gradient are read in place of x.
//
// A block takes a tile of cells. It reads the box of positions that they cover into shared memory, and folds each
// cell there. For the gradient, the tile has a halo of one cell, and each position then gathers from its cells.
// A thread reads PASSES rows of the box, and works on a slot of four lanes: with ADJACENT, neighbours along `inner`,
// and otherwise four planes.
#include "cells.cuh"

constexpr int LANES = 4;
constexpr int RESIDENT_BLOCKS = STRIDED || sizeof(Index) > 4 ? 1 : GRADIENT ? 4 : 6;

template <class T> using Lanes = Aligned<T, LANES>;

// A tile's slots, in the order (sheet, row, column, depth). Sheets count along the planes, and the depth along `inner`.
// The block's threads stand in the same order, but in only `step` rows.
struct Grid {
    int pitch, sheet_size;
    Divisor step, columns;
};

struct TiledAxis {
    PooledAxis pooled;
    int tile_cells;
    Divisor tiles;
};

struct Parameters {
    Format x, grad, out, winners;
    i64 planes, inner, sheets;  // the sheets are of a tile
    Divisor depth, layers;      // in a tile, and the tiles along `inner`
    TiledAxis rows, columns;
    Grid box, cells, owned;  // the last has the positions whose gradients a tile writes
    Activation activation;
};

// Part of an axis of some length.
struct Range {
    int start, end, length;
};

// A tile along one axis: its cells, the positions that they cover, and those whose gradients it writes.
struct Side : Cells {
    Range cells, box, owned;

    INLINE Side(const TiledAxis& tiled, const int* tables, Index& tile) : Cells{tiled.pooled, tables} {
        const int own = tiled.tiles.peel(tile) * tiled.tile_cells, halo = GRADIENT ? axis.overlap : 0;
        cells = {greater(own - halo, 0), lesser(own + tiled.tile_cells, axis.cells), axis.cells};
        owned = {start(own), start(cells.end), axis.length};
        box = {start(cells.start), lesser(owned.end + axis.overlap, axis.length), axis.length};
    }
};

struct Tile {
    const Parameters& p;
    Index rest, layer;
    Side columns, rows;

    INLINE Tile(const Parameters& p, const int* tables)
        : p(p),
          rest(blockIdx.x),
          layer(p.layers.peel(rest)),
          columns(p.columns, tables, rest),
          rows(p.rows, tables, rest) {}
};

// A thread's way down a grid that covers part of an array. Only its row changes.
struct Walk {
    int sheet, row, column, depth, column_step;
    Index starts[LANES], row_size;
    bool is_busy;

    INLINE Walk(const Tile& tile, const Grid& grid, Range rows, Range columns) : sheet(threadIdx.x) {
        const Parameters& p = tile.p;
        depth = p.depth.peel(sheet), column_step = p.depth.value;
        column = columns.start + grid.columns.peel(sheet), row = rows.start + grid.step.peel(sheet);
        const Index inner = p.inner, within = (tile.layer * column_step + depth) * (ADJACENT ? LANES : 1);
        const Index plane = (tile.rest * int(p.sheets) + sheet) * (ADJACENT ? 1 : LANES), planes = p.planes;
        is_busy = sheet < int(p.sheets) && plane < planes && column < columns.end && within < inner;
        row_size = columns.length * inner;
        unrolled(LANES, [&](int i) {  // beyond the last plane, that one stands in
            starts[i] =
                (i ? lesser(plane + i, planes - 1) : plane) * (rows.length * row_size) + (column * inner + within);
        });
    }

    // Of this sheet and depth.
    INLINE int slot(const Grid& grid, int row, int column) const {
        return row * grid.pitch + (sheet * grid.sheet_size + column * column_step + depth);
    }
    template <class T = float, class E> INLINE Lanes<T> load(const Array<E>& array, int row) const {
        if (ADJACENT) return {array.template load_whole<T, LANES>(starts[0] + row * row_size)};
        Lanes<T> values;
        unrolled(LANES, [&](int i) { values[i] = array.template get<T>(starts[i] + row * row_size); });
        return values;
    }
    template <class T, class E> INLINE void store(const Array<E>& array, const Pack<T, LANES>& values) const {
        if (ADJACENT) array.store_whole(starts[0] + row * row_size, values);
        else unrolled(LANES, [&](int i) { array.set(starts[i] + row * row_size, values[i]); });
    }
};

// Four places, in 16 bits each.
struct alignas(8) Winners {
    unsigned pairs[2];
    INLINE bool is(int lane, unsigned twice) const { return !((pairs[lane / 2] ^ twice) & 0xffffu << lane % 2 * 16); }
    static INLINE unsigned pair(unsigned low, unsigned high) { return low + (high << 16); }
    static INLINE Winners of(Lanes<int> places) { return {pair(places[0], places[1]), pair(places[2], places[3])}; }
};

// A cell's place in the box.
struct Cell {
    const Lanes<float>* box;
    int corner, height, width, row_step, column_step;

    // Calls body(lane, value, place, is_new) in index order, after the corner. A smaller cell repeats its last
    // row or column.
    template <class Body> INLINE void for_each_other(Body body) const {
        unrolled(TAPS * TAPS - 1, [&](int n) {
            const int row = (n + 1) / TAPS, column = (n + 1) % TAPS;
            const int slot = corner + (row ? lesser(row, height - 1) * row_step : 0) +
                             (column ? lesser(column, width - 1) * column_step : 0);
            const bool is_new = (!row || row < height) && (!column || column < width);
            const Lanes<float> values = box[slot];
            unrolled(LANES, [&](int i) { body(i, values[i], row * width + column, is_new); });
        });
    }

    INLINE Lanes<float> maximum() const {
        using Largest = Extreme<float, true>;
        Lanes<float> best = box[corner];
        for_each_other([&](int i, float value, int, bool) { best[i] = Largest{value}.join({best[i]}).value; });
        return best;
    }

    // The place of the first maximum or NaN. With one zero and one NaN, as the gradient's box has,
    // only a new winner changes the bits.
    INLINE Lanes<int> winners() const {
        Lanes<float> best = box[corner];
        Lanes<int> found;
        unrolled(LANES, [&](int i) { found[i] = 0, best[i] += GRADIENT ? -0.f : 0.f; });
        for_each_other([&](int i, float value, int place, bool) {
            const float larger = larger_or_nan(best[i], GRADIENT ? value : value + 0.f);
            if (__float_as_uint(larger) != __float_as_uint(best[i])) found[i] = place;
            best[i] = larger;
        });
        return found;
    }

    // A scaled sum serves where the plain one overflows: `WideSum` would need float64.
    INLINE Lanes<float> mean() const {
        constexpr float DOWN = 1.f / 16;
        Lanes<float> sums = box[corner], scaled;
        unrolled(LANES, [&](int i) { scaled[i] = sums[i] * DOWN; });
        for_each_other([&](int i, float value, int, bool is_new) {
            if (is_new) sums[i] += value, scaled[i] = mul_add(value, DOWN, scaled[i]);
        });
        unrolled(LANES, [&](int i) {
            sums[i] = share(is_finite(sums[i]) ? sums[i] : scaled[i]) * (is_finite(sums[i]) ? 1 : 1 / DOWN);
        });
        return sums;
    }

    // total / the number of elements, by a Newton step. A true division is a call, which takes many registers.
    INLINE float share(float total) const {
        const float count = height * width, inverse = quick_reciprocal(count), rough = total * inverse;
        return is_finite(total) ? fmaf(fmaf(-rough, count, total), inverse, rough) : total;
    }
};

// All of a thread's loads are in flight before it stores the first. Beyond the last row, that one stands in.
INLINE void read_box(Lanes<float>* box, const Array<ELEMENT>& x, const void* bias, const Tile& tile) {
    const Grid& grid = tile.p.box;
    const Range rows = tile.rows.box, columns = tile.columns.box;
    const Walk walk(tile, grid, rows, columns);
    if (!walk.is_busy) return;
    const int step = grid.step.value;
    Lanes<float> values[PASSES];
    unrolled(PASSES, [&](int n) { values[n] = walk.load(x, lesser(walk.row + n * step, rows.end - 1)); });
    unrolled(ACTIVATES ? LANES : 0, [&](int i) {
        const float own = tile.p.activation.bias_at<float>(bias, ADJACENT ? walk.starts[0] + i : walk.starts[i]);
        unrolled(PASSES, [&](int n) { values[n][i] += own; });
    });
    unrolled(PASSES, [&](int n) {
        // Winners are found after the activation, which makes ties.
        if (ACTIVATES && WINNERS) unrolled(LANES, [&](int i) { values[n][i] = tile.p.activation(values[n][i]); });
        if (GRADIENT) unrolled(LANES, [&](int i) { values[n][i] += 0.f; });  // leaves one zero and one NaN
        box[walk.slot(grid, walk.row - rows.start, walk.column - columns.start) + n * step * grid.pitch] = values[n];
    });
}

// Calls body(cell, walk) for this thread's cells.
template <class Body> INLINE void for_each_cell(const Lanes<float>* box, const Tile& tile, Body body) {
    const Parameters& p = tile.p;
    const Side &rows = tile.rows, &columns = tile.columns;
    Walk walk(tile, p.cells, rows.cells, columns.cells);
    if (!walk.is_busy) return;
    const int left = columns.start(walk.column) - columns.box.start, width = columns.width(walk.column);
#pragma unroll 1
    for (; walk.row < rows.cells.end; walk.row += int(p.cells.step.value)) {
        const int corner = walk.slot(p.box, rows.start(walk.row) - rows.box.start, left);
        body(Cell{box, corner, rows.width(walk.row), width, p.box.pitch, walk.column_step}, walk);
    }
}

// Each position adds what its cells give it, in their index order.
INLINE void gather(const Array<ELEMENT>& dx, const Tile& tile, const Lanes<float>* terms, const Winners* winners) {
    const Parameters& p = tile.p;
    const Side &rows = tile.rows, &columns = tile.columns;
    Walk walk(tile, p.owned, rows.owned, columns.owned);
    if (!walk.is_busy) return;
    const int column = columns.last_holding(walk.column) - columns.cells.start;
    const bool has_left = columns.first_holding(walk.column) != columns.last_holding(walk.column);
    const int left_width = columns.width(columns.first_holding(walk.column));
    const int own_width = columns.width(columns.last_holding(walk.column));
    const int own_column = walk.column - columns.start(columns.last_holding(walk.column));
#pragma unroll 1
    for (; walk.row < rows.owned.end; walk.row += int(p.owned.step.value)) {
        const bool has_upper = rows.first_holding(walk.row) != rows.last_holding(walk.row);
        const int upper_row = walk.row - rows.start(rows.first_holding(walk.row)), own_row = has_upper ? 0 : upper_row;
        const int last = walk.slot(p.cells, rows.last_holding(walk.row) - rows.cells.start, column);
        Pack<float, LANES> totals{};
        unrolled(4, [&](int n) {
            const bool is_upper = n < 2, is_left = n % 2 == 0;
            const bool exists = (!is_upper || has_upper) && (!is_left || has_left);
            const int cell = last - (is_upper && has_upper) * p.cells.pitch - (is_left && has_left) * walk.column_step;
            const Lanes<float> term = terms[cell];
            const Winners chosen = AVERAGE ? Winners{} : winners[cell];
            const int row = is_upper ? upper_row : own_row;
            const int place = is_left ? (row + 1) * left_width - 1 : row * own_width + own_column;
            const unsigned wanted = exists ? Winners::pair(place, place) : ~0u;
            unrolled(LANES, [&](int i) {
                if (AVERAGE ? exists : chosen.is(i, wanted)) totals[i] += term[i];
            });
        });
        walk.store(dx, totals);
    }
}

// With ACTIVATES, the bias stands in the gradient's place.
KERNEL small_pool(const void* x_data, const void* grad_data, void* out_data, void* winners_data, const int* tables,
                  BY_VALUE Parameters p) {
    ARRAY(x);
    ARRAY(grad);
    ARRAY(out);
    const Array<u8> places{winners_data, p.winners};
    constexpr bool READS_X = !(GRADIENT && (AVERAGE || WINNERS));
    const Tile tile(p, tables);
    const auto box = (Lanes<float>*)dynamic_shared_memory(), terms = box + (READS_X ? PASSES * THREADS : 0);
    const auto winners = (Winners*)(terms + int(p.sheets) * p.cells.sheet_size);
    if (READS_X) read_box(box, x, grad_data, tile), __syncthreads();

    for_each_cell(box, tile, [&](const Cell& cell, const Walk& walk) {
        if (!GRADIENT) {
            Lanes<float> results = AVERAGE ? cell.mean() : cell.maximum();
            if (WINNERS) walk.store(places, cell.winners());
            else if (ACTIVATES) unrolled(LANES, [&](int i) { results[i] = p.activation(results[i]); });
            return walk.store(out, results);
        }
        const int slot = walk.slot(p.cells, walk.row - tile.rows.cells.start, walk.column - tile.columns.cells.start);
        Lanes<float> term = walk.load(grad, walk.row);
        if (AVERAGE) unrolled(LANES, [&](int i) { term[i] = cell.share(term[i]); });
        else winners[slot] = Winners::of(WINNERS ? walk.load<int>(places, walk.row) : cell.winners());
        terms[slot] = term;
    });
    if (GRADIENT) __syncthreads(), gather(out, tile, terms, winners);
}
