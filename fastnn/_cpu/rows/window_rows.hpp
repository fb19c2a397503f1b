// Sums over a sliding window, by additions alone: subtracting what leaves a window would lose
// the small values after a large one. Rows that are written here have a vector of slack at their end.
#pragma once

#include "simd.hpp"

namespace fastnn {

constexpr int MOST_TAPS = 16;

template <bool SQUARE, class T, class At> INLINE Vec<T> sum_at(At at, const T* row, int64_t stride, int taps) {
    Vec<T> sum = SQUARE ? at(row) * at(row) : at(row);
#pragma GCC unroll 16
    for (int k = 1; k < taps; k++) {
        const Vec<T> v = at(row + k * stride);
        sum = SQUARE ? mul_add(v, v, sum) : sum + v;
    }
    return sum;
}

// to[i] = the sum of from[i + k * stride], or of their squares, for k < taps. `to` may be `from`.
template <class T> void sum_taps(T* to, const T* from, int64_t count, int64_t stride, int taps, bool square) {
    const int64_t whole = count - count % lanes<T>;
    with_constant<MOST_TAPS>(taps, [&](auto constant) INLINED {
        if (square)
            for (int64_t i = 0; i < whole; i += lanes<T>) store(to + i, sum_at<true>(Whole{i}, from, stride, constant));
        else
            for (int64_t i = 0; i < whole; i += lanes<T>) store(to + i, sum_at<false>(Whole{i}, from, stride, constant));
    });
    if constexpr (lanes<T> > 1) {
        const Part rest{whole, int(count - whole)};
        if (rest.count) store(to + whole, square ? sum_at<true>(rest, from, stride, taps) : sum_at<false>(rest, from, stride, taps));
    }
}

// Lays `slabs` runs of `count` values, or their squares, `pitch` apart, each after `lead` zeros.
template <class T>
void pad_slabs(T* to, int64_t pitch, int64_t lead, const T* from, int64_t count, int64_t slabs, bool square) {
    const auto clear = [](T* start, int64_t n) INLINED {
        for (int64_t i = 0; i < n; i += lanes<T>) {
            store(start + i, Vec<T>{});
            asm volatile("");  // a gap is a vector or two: too short for the call to memset that this would become
        }
    };
    clear(to, lead);
    for (to += lead; slabs--; to += pitch, from += count) {
        for_each_vector<T>(count, [&](auto at) INLINED { store(to + at.offset, square ? at(from) * at(from) : at(from)); });
        clear(to + count, slabs ? pitch - count : pitch - count - lead);
    }
}

// sum_taps for each of the padded slabs, packed into `to` or added to what it holds.
template <class T>
void sum_slabs(T* to, int64_t count, const T* from, int64_t pitch, int64_t slabs, int64_t stride, int taps, bool add) {
    if (add) {
        for (; slabs--; to += count, from += pitch)
            for_each_vector<T>(count, [&](auto at) INLINED {
                at.put(to, at(to) + sum_at<false>(Whole{at.offset}, from, stride, taps));
            });
        return;
    }
    with_constant<MOST_TAPS>(taps, [&](auto constant) INLINED {
        for (; slabs--; to += count, from += pitch)
            for (int64_t i = 0; i < count; i += lanes<T>) store(to + i, sum_at<false>(Whole{i}, from, stride, constant));
    });
}

}  // namespace fastnn
