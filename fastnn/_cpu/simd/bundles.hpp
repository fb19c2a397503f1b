// A bundle is W lines of a tile, which are worked on side by side, one in each lane. Neighbouring columns already lie
// so. Any other lines go through a buffer in the first-level cache, transposed.
#pragma once

#include "transpose.hpp"
#include "window_rows.hpp"

namespace fastnn {

struct Place {
    i64 line, position, column;
};

template <int W> struct Bundle {
    i64 start[W];                                          // of each lane's position 0, in elements
    i64 begin[W], end[W];                                  // the positions that it has
    i64 shared_begin = INT64_MIN, shared_end = INT64_MAX;  // those that all have
    i64 step, field_step;
    bool is_adjacent = true;

    // A lane's position 0 is `first` beyond its place, and it has none from `most` on.
    Bundle(const View& tile, const Place* places, i64 first, i64 most)
        : step(tile.position_step), field_step(tile.field_step) {
        for (int i = 0; i < W; i++) {
            const auto [line, position, column] = places[i];
            start[i] = tile.start + line * tile.line_step + (first + position) * step + column;
            begin[i] = -first - position, end[i] = std::min(begin[i] + tile.positions, most);
            shared_begin = std::max(shared_begin, begin[i]), shared_end = std::min(shared_end, end[i]);
            is_adjacent &= start[i] == start[0] + i && begin[i] == begin[0];
        }
    }
    INLINE bool has(i64 first, i64 count) const { return first >= shared_begin && first + count <= shared_end; }
};

// Copies so many positions of a bundle into rows of W, or back. Those that a lane lacks are read as the filler.
template <bool READING, class E, int W>
NOT_INLINED void copy_bundle(E* rows, E* data, const Bundle<W>& bundle, i64 first, i64 count, E filler) {
    constexpr int L = std::min(lanes<E>, W), BLOCK = 16 / sizeof(E), ACROSS = std::min(W, std::max(L, 4));
    constexpr int TURNS = std::min(ACROSS, 4);  // lanes that share a prefetch, so that each has one in every cache line
    const auto row = [&](i64 position) INLINED { return rows + (position - first) * W; };
    const auto copy = [](auto& in_row, auto& in_line) INLINED { READING ? in_row = in_line : in_line = in_row; };
    // All the lanes have the positions from low to high.
    const i64 step = bundle.step, last = first + count, low = std::clamp(bundle.shared_begin, first, last);
    const i64 high = std::clamp(bundle.shared_end, low, last);
    for (int lane = 0; lane < W; lane += ACROSS) {
        E* lines[ACROSS];
        unrolled(ACROSS, [&](int i) INLINED { lines[i] = data + bundle.start[lane + i]; });
        i64 at = low;
        for (; at < high && bundle.is_adjacent; at++)
            copy(*(Unaligned<Vec<E, ACROSS>>*)(row(at) + lane), *(Unaligned<Vec<E, ACROSS>>*)(lines[0] + at * step));
#pragma GCC unroll 4
        for (const i64 end = step == 1 ? high - BLOCK : low - 1; at <= end; at += BLOCK) {
            unrolled(ACROSS / TURNS, [&](int k) INLINED {
                prefetch(data, (bundle.start[lane + TURNS * k + (at / BLOCK & (TURNS - 1))] + at) * sizeof(E) + 512);
            });
            unrolled(ACROSS / L,
                     [&](int v) INLINED { transpose<READING, L>(row(at) + lane + v * L, W, lines + v * L, at); });
        }
        for (; at < high; at++) unrolled(ACROSS, [&](int i) INLINED { copy(row(at)[lane + i], lines[i][at * step]); });
    }
    for (const auto& [from, to] : {std::pair{first, low}, std::pair{high, last}}) {
        if (READING) std::fill(row(from), row(to), filler);
        for (int lane = 0; lane < W && from < to; lane++)
            for (i64 at = std::max(from, bundle.begin[lane]), end = std::min(to, bundle.end[lane]); at < end; at++)
                copy(row(at)[lane], data[bundle.start[lane] + at * step]);
    }
}

template <class E> struct BundleRows {
    E* first;
    i64 step, field_step;
    i64 ahead, ahead_step;  // addresses to prefetch, one with each row
    INLINE E* operator[](i64 k) const { return first + k * step; }
    INLINE void look_ahead(i64 k) const { prefetch(nullptr, ahead + k * ahead_step); }
};

// Goes along a bundle whose positions have N fields, and hands out their rows: where they lie, or in its buffer.
template <class E, int N, int W> class Cursor {
  public:
    E fillers[N];

    INLINE Cursor(const Bundle<W>& bundle) : bundle(bundle) {}
    INLINE void start_at(E* origin) { data = origin, held = 0; }

    // A new chunk takes as many runs of this length as fit, but none from `end` on.
    INLINE BundleRows<E> read(i64 position, i64 count, i64 end) {
        if (bundle.is_adjacent && bundle.has(position, count)) return in_place(position);
        if (position < first || position + count > first + held) {
            first = position,
            held = bundle.is_adjacent ? count : std::clamp<i64>(end - position, count, CHUNK / int(count) * count);
            copy<true>();
        }
        return in_buffer(position, count);
    }
    INLINE BundleRows<E> write(i64 position, i64 count) {
        if (bundle.is_adjacent) return in_place(position);
        if (held + count > CHUNK) flush();
        first = position - held, held += count;
        return in_buffer(position, count);
    }
    INLINE void flush() { copy<false>(), held = 0; }

  private:
    static constexpr int CHUNK = 64;
    using Word = Either<sizeof(E) == 4, float, double>;
    const Bundle<W>& bundle;
    E* data;
    i64 first = 0, held = 0;  // the positions in the buffer
    unsigned turn = 0;
    alignas(64) E buffer[N][CHUNK][W];

    INLINE i64 address(int lane, i64 position) const {
        return i64(data) + (bundle.start[lane] + position * bundle.step) * i64(sizeof(E));
    }
    // A later bundle's part of these rows is prefetched; or else, by turns, a longer stretch of one lane.
    INLINE BundleRows<E> in_place(i64 position) const {
        const i64 there = address(0, position);
        return {(E*)there, bundle.step, bundle.field_step, there + AHEAD / 16, bundle.step * i64(sizeof(E))};
    }
    INLINE BundleRows<E> in_buffer(i64 position, i64 count) {
        const i64 ahead = address(turn++ % W, position + CHUNK);
        return {buffer[0][position - first], W, CHUNK * W, ahead, W * bundle.step * i64(sizeof(E))};
    }
    template <bool READING> INLINE void copy() {
        for (int f = 0; f < N && held; f++)
            copy_bundle<READING>((Word*)buffer[f], (Word*)data + f * bundle.field_step, bundle, first, held,
                                 reinterpret<Word>(READING ? fillers[f] : 0));
    }
};

}  // namespace fastnn
