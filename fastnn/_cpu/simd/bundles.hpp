// A bundle is W lines of a tile, which are worked on side by side, one in each lane. Neighbouring columns already lie
// so. Any other lines go through a buffer in the first-level cache, transposed.
#pragma once

#include "window_rows.hpp"

namespace fastnn {

template <int W> struct Bundle {
    i64 start[W];          // of each lane's position 0, in elements
    i64 begin[W], end[W];  // the positions that it has
    i64 shared_begin, shared_end, any_begin, any_end;  // those that all the lanes have, and that any has
    i64 step, field_step;
    bool is_adjacent = true;

    // lane(i) gives a line, the position from which it counts, and a column.
    template <class Lane> INLINE Bundle(const View& tile, i64 first, i64 most, Lane lane)
        : step(tile.position_step), field_step(tile.field_step) {
        for (int i = 0; i < W; i++) {
            const auto [line, position, column] = lane(i);
            start[i] = tile.start + line * tile.line_step + (first + position) * step + column;
            begin[i] = -first - position, end[i] = std::min(begin[i] + tile.positions, most);
            is_adjacent &= start[i] == start[0] + i && begin[i] == begin[0];
        }
        shared_begin = *std::max_element(begin, begin + W), shared_end = *std::min_element(end, end + W);
        any_begin = *std::min_element(begin, begin + W), any_end = *std::max_element(end, end + W);
    }
    INLINE bool has(i64 first, i64 count) const { return first >= shared_begin && first + count <= shared_end; }
};

// Reads 16 bytes from each of a vector's worth of rows, and writes each of their columns as a vector.
template <class E, class From, class To> INLINE void transpose(From from, To to) {
    constexpr int L = lanes<E>, BLOCK = 16 / sizeof(E);
    Vec<E> rows[BLOCK], next[BLOCK];
    unrolled(BLOCK, [&](int i) INLINED { rows[i] = load_blocks<E>([&](int b) INLINED { return from(b * BLOCK + i); }); });
    unrolled(BLOCK / 2, [&](int) INLINED {
        unrolled(BLOCK, [&](int i) INLINED {
            next[i] = shuffle(rows[i / 2], rows[i / 2 + BLOCK / 2], [&](int lane) INLINED {
                return lane % 2 * L + lane / BLOCK * BLOCK + i % 2 * BLOCK / 2 + lane % BLOCK / 2;
            });
        });
        unrolled(BLOCK, [&](int i) INLINED { rows[i] = next[i]; });
    });
    unrolled(BLOCK, [&](int i) INLINED { store(to(i), rows[i]); });
}

// Copies so many positions of a bundle into rows of W, or back. Those that a lane lacks are read as zeros.
template <bool READING, class E, int W>
NOT_INLINED void copy_bundle(E* rows, E* data, const Bundle<W>& bundle, i64 first, i64 count) {
    constexpr int L = lanes<E>, BLOCK = 16 / sizeof(E), ALONG = READING ? BLOCK : L, ACROSS = READING ? L : BLOCK;
    const i64 step = bundle.step, last = first + count;
    i64 low = std::max(first, bundle.shared_begin), high = std::min(last, bundle.shared_end);
    if (!(bundle.is_adjacent ? high > low : step == 1 && high - low >= ALONG)) low = high = last;
    const auto row = [&](i64 position) INLINED { return rows + (position - first) * W; };
    if (bundle.is_adjacent)
        for (i64 position = low; position < high; position++) {
            E* const there = data + bundle.start[0] + position * step;
            std::memcpy(READING ? row(position) : there, READING ? there : row(position), W * sizeof(E));
        }
    else
        for (int lane = 0; lane < W; lane += ACROSS) {
            i64 starts[ACROSS];
            std::copy_n(bundle.start + lane, ACROSS, starts);
            for (i64 next = low; next < high; next += ALONG) {
                const i64 position = std::min(next, high - ALONG);
                const auto in_lines = [&](int i) INLINED { return data + starts[i] + position; };
                const auto in_rows = [&](int i) INLINED { return row(position + i) + lane; };
                READING ? transpose<E>(in_lines, in_rows) : transpose<E>(in_rows, in_lines);
            }
        }
    for (const auto& [from, to] : {std::pair{first, low}, std::pair{high, last}}) {
        if (from == to) continue;
        if (READING && !bundle.has(from, to - from)) std::fill(row(from), row(to), E{});
        if (to <= bundle.any_begin || from >= bundle.any_end) continue;
        for (int lane = 0; lane < W; lane++) {
            E* const line = data + bundle.start[lane];
            for (i64 position = std::max(from, bundle.begin[lane]), end = std::min(to, bundle.end[lane]); position < end; position++)
                (READING ? row(position)[lane] : line[position * step]) = READING ? line[position * step] : row(position)[lane];
        }
    }
}

// Rows of W lanes, with N fields each.
template <class E> struct BundleRows {
    E* first;
    i64 step, field_step;
    INLINE E* operator[](i64 position) const { return first + position * step; }
};

// Goes along a bundle, and hands out rows: where they lie, or from its buffer.
template <class E, int N, int W> struct Cursor {
    static constexpr int CHUNK = N > 2 ? 64 : 128;  // positions
    using Word = Either<sizeof(E) == 4, float, double>;
    const Bundle<W>& bundle;
    E* const data;
    i64 first = INT64_MIN / 2, held = 0;  // the positions in the buffer
    alignas(64) E buffer[N][CHUNK][W];

    INLINE Cursor(const Bundle<W>& bundle, void* data) : bundle(bundle), data((E*)data) {}

    // A new chunk takes as many runs of this length as fit, but none from `end` on.
    INLINE BundleRows<E> read(i64 position, i64 count, i64 end) {
        if (bundle.is_adjacent && bundle.has(position, count)) return in_place(position);
        if (position < first || position + count > first + held) {
            first = position, held = bundle.is_adjacent ? count : std::min<i64>(CHUNK / int(count) * count, end - position);
            copy<true>();
        }
        return {buffer[0][position - first], W, CHUNK * W};
    }
    INLINE BundleRows<E> write(i64 position, i64 count) {
        if (bundle.is_adjacent && bundle.has(position, count)) return in_place(position);
        if (held + count > CHUNK) flush();
        first = position - held, held += count;
        return {buffer[0][position - first], W, CHUNK * W};
    }
    INLINE void flush() { copy<false>(), held = 0; }

    // Called for each position, it has the lines of a later chunk or bundle fetched.
    INLINE void look_ahead(i64 position) const {
        const i64 ahead = bundle.is_adjacent ? 256 / sizeof(E) : CHUNK * bundle.step;
        prefetch(data, (bundle.start[position & (W - 1)] + position * bundle.step + ahead) * sizeof(E));
    }

  private:
    INLINE BundleRows<E> in_place(i64 position) const {
        return {data + bundle.start[0] + position * bundle.step, bundle.step, bundle.field_step};
    }
    template <bool READING> INLINE void copy() {
        for (int f = 0; f < N; f++)
            copy_bundle<READING>((Word*)buffer[f], (Word*)data + f * bundle.field_step, bundle, first, held);
    }
};

}  // namespace fastnn
