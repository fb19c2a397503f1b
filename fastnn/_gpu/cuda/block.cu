// A bias, an activation, LRN and max pooling, in one pass. It writes the MAXIMA, or SEARCHES for winners, or both.
//
// A line is one run of channels of one image. A block takes some lines, and a band of cells that is some columns wide.
// Each thread walks down one column of one line, so that it normalises every pixel once, and keeps the largest since
// the last row of cells. At the end of such a row, the columns meet in shared memory, and a thread joins each cell's.
#include "block.cuh"

constexpr int RESIDENT_BLOCKS = IS_USUAL ? 4 : 1;
constexpr int PIECE = ADJACENT ? RUN / 2 : 2, HALO = (REACH + PIECE - 1) / PIECE * PIECE;  // which is read in pieces

struct Parameters {
    Steps steps;
    Layout out, winners;
    PooledAxis rows, columns;
    Index first_line, end_line;
    int band;
    Divisor runs, tile_lines, tile_columns, tile_cells, tiles, bands;
};

struct Arrays {
    Input input;
    Pixels<ELEMENT> out;
    Pixels<WINNERS> winners;
    Cells rows, columns;
};

// A thread's line, and its place among the tile's columns or cells. Neighbouring threads touch neighbouring bytes.
struct Post {
    int line, place, channel;
    Index image;
    bool has_line;

    INLINE Post(const Parameters& p, Index first_line, const Divisor& places) : line(threadIdx.x), place(threadIdx.x) {
        if (ADJACENT) line = p.tile_lines.peel(place);
        else place = places.peel(line);
        has_line = line < int(p.tile_lines.value) && first_line + line < p.end_line;
        image = has_line ? first_line + line : first_line;
        channel = p.runs.peel(image) * RUN;
    }
};

// A run and its halo, as they are loaded.
struct Span {
    Pack<ELEMENT, RUN> own;
    Pack<ELEMENT, PIECE> sides[2][greater(HALO / PIECE, 1)];

    template <class Array> INLINE void load(const Array& array, Index pixel, int channel, int end) {
        own = array.template load<ELEMENT, RUN>(pixel, channel, end);
        unrolled(HALO / PIECE, [&](int n) {
            const int before = channel - HALO + n * PIECE, after = channel + RUN + n * PIECE;
            if (before >= 0) sides[0][n] = array.template load<ELEMENT, PIECE>(pixel, before, end);
            if (after < end) sides[1][n] = array.template load<ELEMENT, PIECE>(pixel, after, end);
        });
    }
    INLINE Pack<Real, RUN + 2 * HALO> values() const {
        Pack<Real, RUN + 2 * HALO> all;
        const auto put = [&](int at, auto pack) { memcpy(&all[at], &pack, sizeof pack); };
        put(HALO, convert_pack<Real>(own));
        unrolled(HALO / PIECE, [&](int n) {
            put(n * PIECE, convert_pack<Real>(sides[0][n]));
            put(HALO + RUN + n * PIECE, convert_pack<Real>(sides[1][n]));
        });
        return all;
    }
};

// The search compares integers that rise with the values, which takes half the instructions.
using Key = Either<SEARCHES, Int<Real>, Real>;

INLINE Key key_of(Real value) {
    if (!SEARCHES) return same_bits<Key>(&value);
    const UInt<Real> first_quiet_nan = bits_of(infinity<Real>()) | bits_of(Real(1.5));
    if (RELU) return lesser<UInt<Real>>(bits_of(value), first_quiet_nan);  // so that all NaNs are alike
    return rank_of<Real, true>(value);
}
INLINE Real value_of(Key key) {
    const Real value = same_bits<Real>(&key);
    return SEARCHES && !RELU && key < 0 ? from_bits<Real>(bits_of(value) ^ highest<Int<Real>>()) : value;
}

// The rows that hold a run's maxima. Where winners are bytes, four share a register.
struct Rows {
    static constexpr bool ARE_BYTES = same<WINNERS, u8>;
    Aligned<unsigned, ARE_BYTES ? RUN / 4 : RUN> words;

    INLINE int operator[](int k) const { return ARE_BYTES ? __byte_perm(words[k / 4], 0, 0x4440 + k % 4) : words[k]; }
    INLINE void set(int k, int row) {
        if (ARE_BYTES) words[k / 4] = __byte_perm(words[k / 4], row, 0x3210 + ((4 - k % 4) << k % 4 * 4));
        else words[k] = row;
    }
};

// The maxima of the columns in one row of cells. They are in fours, which spreads them over the banks.
struct Columns {
    Aligned<Key, 4> maxima[RUN / 4][THREADS];
    Rows rows[SEARCHES ? THREADS : 1];
};

// Joins the columns of one cell in each row of cells, if this thread has one.
struct Joiner {
    int first, width, channel;  // the first is the thread that has the cell's first column
    Index out, winners;

    INLINE void locate(const Parameters& p, const Arrays& arrays, Index first_line, int first_cell) {
        const Post post(p, first_line, p.tile_cells);
        const int cell = lesser(first_cell + post.place, p.columns.cells - 1);
        const int column = arrays.columns.start(cell) - arrays.columns.start(first_cell);
        const Index number = post.image * p.rows.cells * p.columns.cells + cell;
        const bool is_busy = post.has_line && post.place < int(p.tile_cells.value) && cell == first_cell + post.place;
        first = ADJACENT ? column * step(p) + post.line : post.line * int(p.tile_columns.value) + column;
        width = is_busy ? arrays.columns.width(cell) : 0, channel = post.channel;
        if (MAXIMA) out = p.out.offset(number);
        if (SEARCHES) winners = p.winners.offset(number);
    }
    static INLINE int step(const Parameters& p) { return ADJACENT ? p.tile_lines.value : 1; }

    INLINE void join(const Parameters& p, const Arrays& arrays, const Columns& columns, int row) const {
        if (!width) return;
        unrolled(RUN / 4, [&](int n) {
            if (WHOLE || channel + 4 * n < p.steps.channels) join_four(p, arrays, columns, row, n);
        });
    }

    INLINE void join_four(const Parameters& p, const Arrays& arrays, const Columns& columns, int row, int n) const {
        const auto state = [&](int column, int i) {
            const int thread = first + column * step(p);
            const auto keys = columns.maxima[n][thread];
#if SEARCHES
            return FirstHighest<Key>{keys[i], Key(columns.rows[thread][4 * n + i]) * width + column};
#else
            return Extreme<Key, true>{keys[i]};
#endif
        };
        Pack<decltype(state(0, 0)), 4> best;
        unrolled(4, [&](int i) { best[i] = state(0, i); });
#pragma unroll 1
        for (int column = 1; column < width; column++)
            unrolled(4, [&](int i) { best[i] = best[i].join(state(column, i)); });
        Pack<Real, 4> maxima;
        Pack<Key, 4> places;
        unrolled(4, [&](int i) {
            maxima[i] = value_of(field_of(best[i], 0));
            if (SEARCHES) places[i] = field_of(best[i], 1);
        });
        if (MAXIMA) arrays.out.store(out + row * p.out.row, channel + 4 * n, p.steps.channels, maxima);
        if (SEARCHES) arrays.winners.store(winners + row * p.winners.row, channel + 4 * n, p.steps.channels, places);
    }
};

// A thread's way down its column. With REPAIRS, it keeps nothing from row to row, which leaves those the registers.
template <bool REPAIRS> struct Descent {
    static constexpr bool PREFETCHES = !REPAIRS && !SEARCHES;  // as the registers allow
    const Input& input;
    Index pixel;
    int channel;
    Span next;
    Pack<Real, RUN + 2 * HALO> biases;
    QUICK::Watch watch;

    INLINE void fetch() { next.load(input.x, pixel, channel, input.steps.channels); }
    INLINE void begin() {
        next = {};
        if (input.steps.biases) next.load(input.bias, 0, channel, input.steps.channels);
        biases = next.values();
        if (PREFETCHES) fetch();
    }

    INLINE Reals normalise_row(bool is_last) {
        if (REPAIRS) begin();
        if (!PREFETCHES) fetch();
        const auto values = input.activated(next.values(), biases);
        const Index own = pixel;
        if (!is_last) pixel += input.steps.x.row;
        if (PREFETCHES) fetch();
        Reals results;
        unrolled(RUN, [&](int k) {
            results[k] = values[HALO + k];
            if (REACH) results[k] = input.steps.quick.result(results[k], input.window(values, HALO + k), watch);
        });
        const auto wide_result = [&](int c, QUICK::Watch& watch) {
            return input.steps.wide.result(input.activated(own, c), input.wide_window(own, c), watch);
        };
        if (REPAIRS) input.repair(results, channel, wide_result);
        return results;
    }
};

// Returns whether this thread has met a value that QUICK cannot be trusted with.
template <bool REPAIRS>
INLINE bool pool_tile(const Parameters& p, const Arrays& arrays, Columns* columns, Joiner& joiner) {
    const Cells &down = arrays.rows, &across = arrays.columns;
    Index tile = blockIdx.x;
    const int first_cell = p.tiles.peel(tile) * int(p.tile_cells.value);
    const int top = p.bands.peel(tile) * p.band, bottom = lesser(top + p.band, p.rows.cells);
    const Index first_line = p.first_line + tile * int(p.tile_lines.value);
    joiner.locate(p, arrays, first_line, first_cell);

    const Post post(p, first_line, p.tile_columns);
    const bool has_column = post.has_line && post.place < int(p.tile_columns.value);
    const int column = lesser(across.start(first_cell) + post.place, p.columns.length - 1);
    const int last_row = down.start(bottom - 1) + down.width(bottom - 1) - 1;
    int row = down.start(top);
    const Index number = (post.image * p.rows.length + row) * p.columns.length + column;
    Descent<REPAIRS> descent{arrays.input, p.steps.x.offset(number), post.channel};
    descent.begin();

    Pack<Key, RUN> best;
    unrolled(RUN, [&](int k) { best[k] = lowest<Key>(); });
#pragma unroll 1
    for (int cell = top; cell < bottom; cell++) {
        Columns& own = columns[cell & 1];
        if (has_column) {
            const int start = down.start(cell), end = start + down.width(cell);
            Rows rows{};
            Pack<Key, RUN> keys{};
#pragma unroll 1
            for (; row < end; row++) {
                const Reals results = descent.normalise_row(row >= last_row);
                unrolled(RUN, [&](int k) {
                    keys[k] = key_of(results[k]);
                    if (SEARCHES && keys[k] > best[k]) rows.set(k, row - start);
                    best[k] = extreme<true>(best[k], keys[k]);
                });
            }
            unrolled(RUN / 4, [&](int n) { own.maxima[n][threadIdx.x] = same_bits<Aligned<Key, 4>>(&best[4 * n]); });
            if (SEARCHES) own.rows[threadIdx.x] = rows;
            unrolled(RUN, [&](int k) { best[k] = OVERLAPS ? keys[k] : lowest<Key>(); });  // the next cell's first row
        }
        __syncthreads();
        joiner.join(p, arrays, own, cell);
    }
    return !arrays.input.trusts(descent.watch);
}

KERNEL block(const void* x, const void* bias, void* out, void* winners, const int* tables, BY_VALUE Parameters p) {
    const Input input{p.steps, {x, p.steps.x}, {bias, p.steps.bias}};
    const Arrays arrays{input, {out, p.out}, {winners, p.winners}, {p.rows, tables}, {p.columns, tables}};
    __shared__ Columns columns[2];       // so that one barrier is enough
    __shared__ Joiner joiners[THREADS];  // which frees the registers
    const bool is_suspect = pool_tile<false>(p, arrays, columns, joiners[threadIdx.x]);
    if (REACH && __syncthreads_or(is_suspect)) pool_tile<true>(p, arrays, columns, joiners[threadIdx.x]);
}
