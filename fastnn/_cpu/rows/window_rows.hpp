// The orders in which a run of windows is visited, and the choice between them.
#pragma once

#include <iterator>

#include "window_sums.hpp"

namespace fastnn {

constexpr int GROUP = 4;         // vectors that are worked on together, to overlap their long chains
constexpr int COMMON_REACH = 2;  // up to which symmetric float32 windows have loops of their own, which know the taps

// Two places in memory that will be wanted soon. As much is prefetched from each as is summed.
struct Next {
    const void *first, *second;
};

// Whether little of a row is computed twice, if its last step starts early so as to end with it.
constexpr bool is_thrifty(int64_t length, int step) { return length >= step && 4 * (-length & (step - 1)) <= length; }

// The sums come in rows of `length`, which no group leaves.
template <bool SQUARE, int REACH, int EDGES, class T, class Use>
NOT_INLINED void for_each_group(Windows w, int64_t count, int64_t length, Next next, const T* output, Use use) {
    constexpr int WIDTH = GROUP * lanes<T>;
    constexpr bool ADJACENT = EDGES == OUTER_VECTORS && REACH;
    if (ADJACENT) w.stride = 1;  // as it is, but now the compiler knows
    const Places<T, GROUP> places(EDGES == ANY_LANES ? w.period : std::max<int64_t>(w.period, WIDTH));
    const int64_t step = WIDTH % w.period, last_place = (w.place + length - WIDTH) % w.period;
    for (int64_t row = 0; row < count; row += length) {
        const int64_t last = row + length - WIDTH;
        // The second group of a long row starts early, to align all the loads or else the stores.
        // So does the last, to end with the row.
        const auto aligned = uintptr_t(w.stride % lanes<T> ? output : w.centre);
        int64_t early = EDGES == NO_LANES && length >= 16 * WIDTH ? aligned % VECTOR_BYTES / sizeof(T) : 0;
        for (int64_t i = row, place = w.place;;) {
            for (size_t line = 0; line < WIDTH * sizeof(T); line += 64) {
                prefetch(next.first, i * sizeof(T) + line);
                prefetch(next.second, i * sizeof(T) + line);
            }
            Vec<T> sums[GROUP];
            sum_group<SQUARE, REACH, EDGES, ADJACENT>(sums, w, places, place, [&](int v, int64_t offset) INLINED {
                return load((const T*)w.centre + i + offset + v * lanes<T>);
            });
            use(sums, [&](int v) INLINED { return Whole{i + v * lanes<T>}; });
            if (i == last) break;
            i += WIDTH - std::exchange(early, 0);
            place = EDGES == ANY_LANES ? std::min<uint64_t>(place + step, place + step - w.period) : place + WIDTH;
            if (i > last) i = last, place = last_place;
        }
    }
}

// Whether planes of this shape are quicker to sum as `boxed` than in two passes.
inline bool suits_boxes(int64_t rows, int64_t width, int64_t reach) {
    return reach <= COMMON_REACH && rows >= 3 * GROUP && is_thrifty(width, lanes<float>);
}

// Goes down each plane a vector wide, with the last rows' sums in registers, so that both axes take one pass.
template <bool SQUARE, int REACH, class T, class Use>
NOT_INLINED void for_each_column(Windows w, int64_t count, Next next, Use use) {
    constexpr int L = lanes<T>, KEPT = 2 * REACH;
    const int64_t width = w.stride, length = std::min(count, w.period - w.place);
    const Windows along_row{nullptr, 1, REACH, REACH, SQUARE, width, 0, false};
    const Places<T, 1> places(width);
    Lookahead first(next.first, 0), second(next.second, 0);

    const auto walk = [&](auto edges, int64_t top, int64_t column) INLINED {
        const auto row_sum = [&](int64_t i) INLINED {
            Vec<T> sum[1];
            sum_group<SQUARE, REACH, edges, true>(sum, along_row, places, column, [&](int, int64_t offset) INLINED {
                return load((const T*)w.centre + i + offset);
            });
            return sum[0];
        };
        const int64_t plane = top - w.place, end = top + length;
        const auto row_sum_or_zero = [&](int64_t i) INLINED {
            return uint64_t(i - plane) < uint64_t(w.period) ? row_sum(i) : Vec<T>{};
        };

        int64_t i = top + column;
        Vec<T> rows[KEPT + GROUP];
        unrolled(KEPT, [&](int r) INLINED { rows[r] = row_sum_or_zero(i + (r - REACH) * width); });
        const auto descend = [&](auto steps, auto sum_row) INLINED {
            first.advance(steps * VECTOR_BYTES), second.advance(steps * VECTOR_BYTES);
            Vec<T> sums[steps];
            unrolled(steps, [&](int v) INLINED { rows[KEPT + v] = sum_row(i + (v + REACH) * width); });
            // Two neighbours share all rows but one.
            unrolled(steps,
                     [&](int v) INLINED { sums[v] = sum_in_pairs<KEPT>(rows + (v | 1)) + rows[v + v % 2 * KEPT]; });
            use(sums, [&](int v) INLINED { return Whole{i + v * width}; });
            unrolled(KEPT, [&](int r) INLINED { rows[r] = rows[r + steps]; });
            i += steps * width;
        };
        const int64_t clear = std::min(end, plane + w.period - REACH * width);
        while (i + (GROUP - 1) * width < clear) descend(Constant<GROUP>{}, row_sum);
        if (i + (GROUP - 1) * width < end) descend(Constant<GROUP>{}, row_sum_or_zero);
        while (i < end) descend(Constant<1>{}, row_sum_or_zero);
    };
    for (int64_t top = 0; top < count; top += length)
        for (int64_t step = 0; step < width; step += L) {
            const int64_t column = std::min(step, width - L);
            if (column < REACH || column > width - L - REACH) walk(Constant<OUTER_VECTORS>{}, top, column);
            else walk(Constant<NO_LANES>{}, top, column);
        }
}

// Calls use(sums, at) for `count` sums, a group of vectors at a time; at(v) says where vector v belongs. Groups may
// overlap, so `use` must not write what the windows read. `output` is where it writes.
template <bool SQUARE, class T, class Use>
INLINE void for_each_sum(const Windows& w, int64_t count, Next next, const T* output, Use use) {
    constexpr int L = lanes<T>, WIDTH = GROUP * L;
    if constexpr (same<T, float>)
        if (w.boxed)
            return with_constant<COMMON_REACH>(
                w.before, [&](auto reach) INLINED { for_each_column<SQUARE, reach, T>(w, count, next, use); });
    if (count < WIDTH) {
        const Places<T, 1> places(w.period);
        for (int64_t i = 0; i < count; i += L) {
            const auto at = part<T>(i, std::min<int64_t>(L, count - i));
            const auto read = [&](int, int64_t offset) INLINED { return at((const T*)w.centre + offset); };
            Vec<T> sum[1];
            sum_group<SQUARE, 0, ANY_LANES, false>(sum, w, places, (w.place + i) % w.period, read);
            use(sum, [&](int) INLINED { return at; });
        }
        return;
    }

    const auto run = [&](auto edges, auto most, int64_t length, bool may_know) INLINED {
        const int reach = may_know && w.before == w.after && w.before <= most ? w.before : 0;
        with_constant<same<T, float> ? most : 0, 0>(reach, [&](auto known) INLINED {
            for_each_group<SQUARE, known, edges>(w, count, length, next, output, use);
        });
    };
    const Constant<COMMON_REACH> common;
    if (w.period == ENDLESS) return run(Constant<NO_LANES>{}, common, count, true);

    // Slab by slab, if little of the last group is computed twice.
    const int64_t length = std::min(count, w.period - w.place);
    const bool has_equal_rows = length == count || (w.place == 0 && count % length == 0);
    if (is_thrifty(length, WIDTH) && has_equal_rows && std::max(w.before, w.after) * w.stride <= L)
        return run(Constant<OUTER_VECTORS>{}, Constant<(L > 4 ? 5 : common)>{}, length, w.stride == 1);
    run(Constant<ANY_LANES>{}, common, count, true);
}

// The same for values that are squared if the windows say so.
template <class T, class Use>
INLINE void for_each_sum(const Windows& w, int64_t count, Next next, const T* output, Use use) {
    if (w.square) for_each_sum<true>(w, count, next, output, use);
    else for_each_sum<false>(w, count, next, output, use);
}

// Makes a `use` of one that takes a vector at a time: use(at, sum).
template <class Use> INLINE auto by_vector(Use use) {
    return [use](auto& sums, auto at)
               INLINED { unrolled(std::size(sums), [&](int v) INLINED { use(at(v), sums[v]); }); };
}

template <class T> void store_sums(T* to, const Windows& w, int64_t count) {
    for_each_sum(w, count, Next{(const T*)w.centre + w.after * w.stride + 256, to + 256}, to,
                 by_vector([=](auto at, Vec<T> sum) INLINED { at.put(to, sum); }));
}

}  // namespace fastnn
