// Sums over a sliding window, by additions alone: subtracting what leaves a window would lose
// the small values after a large one. Rows that are written here have a vector of slack at their end.
#pragma once

#include "simd.hpp"

namespace fastnn {

constexpr int MOST_TAPS = 16;

// Sums that have yet to be made. Sum i adds first[i + k * stride], or their squares, for k < taps.
// They come in rows of `length`, whose first taps are `pitch` apart.
struct Windows {
    const void* first;
    int64_t stride, length, pitch;
    int taps;
    bool square;
};

template <bool SQUARE, class T, class At> INLINE Vec<T> sum_at(At at, const T* row, int64_t stride, int taps) {
    Vec<T> sum = SQUARE ? at(row) * at(row) : at(row);
    for (int k = 1; k < taps; k++) {
        const Vec<T> v = at(row + k * stride);
        sum = SQUARE ? mul_add(v, v, sum) : sum + v;
    }
    return sum;
}

constexpr int AHEAD = 1024;  // bytes between a prefetch and its use
constexpr int GROUP = 4;  // vectors that are worked on together, to overlap their long chains

template <bool SQUARE, class T> INLINE void sum_group(Vec<T>* sums, const T* tap, const Windows& w) {
    unrolled(GROUP, [&](int v) INLINED { sums[v] = sum_at<SQUARE>(Whole{v * lanes<T>}, tap, 0, 1); });
    for (int k = w.taps; --k;) {
        tap += w.stride;
        unrolled(GROUP, [&](int v) INLINED {
            const Vec<T> value = load(tap + v * lanes<T>);
            sums[v] = SQUARE ? mul_add(value, value, sums[v]) : sums[v] + value;
        });
    }
}

// Calls use(at, make(sums)) for `count` sums, and prefetches as much of `input` and, a little ahead, of `output`.
// Groups overlap, at the end of a row and to align with `output`, so `use` must not write what the windows read.
template <class T, class Make, class Use>
INLINE void for_each_sum(const Windows w, int64_t count, const void* input, const T* output, Make make, Use use) {
    constexpr int WIDTH = GROUP * lanes<T>;
    const T* row = (const T*)w.first;
    for (int64_t start = 0; start < count; start += w.length, row += w.pitch) {
        if (__builtin_expect(w.length < WIDTH, 0)) {
            for (int64_t i = 0; i < w.length; i += lanes<T>) {
                const int n = std::min<int64_t>(lanes<T>, w.length - i);
                const Vec<T> sum = w.square ? sum_at<true>(part<T>(i, n), row, w.stride, w.taps)
                                            : sum_at<false>(part<T>(i, n), row, w.stride, w.taps);
                use(part<T>(start + i, n), make(sum));
            }
            continue;
        }
        int64_t overlap = w.length >= 16 * WIDTH ? uintptr_t(output + start) % sizeof(Vec<T>) / sizeof(T) : 0;
        for (int64_t i = 0;; i = std::min(i + WIDTH - std::exchange(overlap, 0), w.length - WIDTH)) {
            for (size_t line = 0; line < WIDTH * sizeof(T); line += 64) {
                prefetch(input, (start + i) * sizeof(T) + line);
                prefetch(output + start + i, AHEAD + line);
            }
            Vec<T> sums[GROUP];
            if (w.square) sum_group<true>(sums, row + i, w);
            else sum_group<false>(sums, row + i, w);
            decltype(make(sums[0])) made[GROUP];
            unrolled(GROUP, [&](int v) INLINED { made[v] = make(sums[v]); });
            unrolled(GROUP, [&](int v) INLINED { use(Whole{start + i + v * lanes<T>}, made[v]); });
            if (i == w.length - WIDTH) break;
        }
    }
}

// to[i] = the sum of from[i + k * stride], or of their squares, for k < taps. `to` may be `from`.
template <class T> void sum_taps(T* to, const T* from, int64_t count, int64_t stride, int taps, bool square) {
    const int64_t whole = count - count % lanes<T>;
    with_constant<MOST_TAPS>(taps, [&](auto constant) INLINED {
        if (square)
            for (int64_t i = 0; i < whole; i += lanes<T>) store(to + i, sum_at<true>(Whole{i}, from, stride, constant));
        else
            for (int64_t i = 0; i < whole; i += lanes<T>)
                store(to + i, sum_at<false>(Whole{i}, from, stride, constant));
    });
    if constexpr (lanes<T> > 1) {
        const Part rest{whole, int(count - whole)};
        if (rest.count)
            store(to + whole,
                  square ? sum_at<true>(rest, from, stride, taps) : sum_at<false>(rest, from, stride, taps));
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
            for (int64_t i = 0; i < count; i += lanes<T>)
                store(to + i, sum_at<false>(Whole{i}, from, stride, constant));
    });
}

}  // namespace fastnn
