// The steps of a long window's sums, on slabs with zeros round them. Rows have a vector of slack at their end.
#pragma once

#include "window_rows.hpp"

namespace fastnn {

template <class T> INLINE Vec<T> sum_at(const T* first, int64_t stride, int taps) {
    Vec<T> sum = load(first);
    for (int k = 1; k < taps; k++) sum += load(first + k * stride);
    return sum;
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
    const auto copy = [&](auto value_of) INLINED {
        clear(to, lead);
        for (to += lead; slabs--; to += pitch, from += count) {
            for_each_vector<T>(count, [&](auto at) INLINED { store(to + at.offset, value_of(at(from))); });
            const int64_t done = (count + lanes<T> - 1) / lanes<T> * lanes<T>;  // the last vector ends in zeros
            clear(to + done, (slabs ? pitch : pitch - lead) - done);
        }
    };
    if (square) copy([](Vec<T> v) INLINED { return v * v; });
    else copy([](Vec<T> v) INLINED { return v; });
}

// For each slab, the sums of from[i + k * stride] for k < taps: packed into `to`, or added to what it holds.
// With one slab, `to` may be `from`.
template <class T>
void sum_slabs(T* to, int64_t count, const T* from, int64_t pitch, int64_t slabs, int64_t stride, int taps, bool add) {
    if (add) {
        for (; slabs--; to += count, from += pitch)
            for_each_vector<T>(count,
                               [&](auto at) INLINED { at.put(to, at(to) + sum_at(from + at.offset, stride, taps)); });
        return;
    }
    with_constant<MOST_TAPS>(taps, [&](auto constant) INLINED {
        for (; slabs--; to += count, from += pitch)
            for (int64_t i = 0; i < count; i += lanes<T>) store(to + i, sum_at(from + i, stride, constant));
    });
}

}  // namespace fastnn
