// Sums over a short sliding window, by additions alone: subtracting what leaves a window would lose
// the small values after a large one.
#pragma once

#include "simd.hpp"

namespace fastnn {

constexpr int MOST_TAPS = 16;
constexpr int64_t ENDLESS = int64_t(1) << 62;  // the period of windows that meet no edge

// Sums that have yet to be made. Sum i adds centre[i + k * stride], or their squares, for k from -before to after.
// The values come in slabs of `period`, and `centre` stands at `place` in one. A tap outside its slab counts as zero,
// but it is read, so MOST_TAPS strides round the values must exist. That is how rows of any length fill whole vectors.
struct Windows {
    const void* centre;
    int64_t stride;
    int before, after;
    bool square;
    int64_t period, place;
    bool boxed;  // a slab is a plane with rows of `stride`, and the window is as wide as it is high
};

// Where the lanes of N adjacent vectors stand in their slabs. A lane wider than 32 bits has its place more than once.
template <class T, int N> struct Places {
    using Ints = Vec<int32_t>;
    Ints steps[N];  // from the first lane
    int32_t period;

    explicit INLINE Places(int64_t slab) : period(slab) {
        unrolled(N, [&](int v) INLINED {
            steps[v] = lane_numbers<int32_t>() / (lanes<int32_t> / lanes<T>)+v * lanes<T>;
            for (int times = N * lanes<T> / 2; slab < N * lanes<T> && times; times /= 2)
                steps[v] = wrapped(steps[v], times * period);
        });
    }
    static INLINE Ints wrapped(Ints places, int32_t period) {
        return (Ints)extreme<false>((Bits<float>)places, (Bits<float>)(places - period));
    }

    // The values that stand `offset` from the places, or zero where that is beyond the slab on the given side.
    template <int SIDE> INLINE Vec<T> clip(Vec<T> values, Ints places, int32_t offset) const {
        const Ints inside = SIDE < 0 ? places > -1 - offset : places < period - offset;
        if constexpr (lanes<T> > 1) return (Vec<T>)((Ints)values & inside);
        else return inside[0] ? values : 0;
    }
};

template <bool SQUARE, class V> INLINE V term(V value) { return SQUARE ? value * value : value; }
template <bool SQUARE, class V> INLINE V add_term(V sum, V value) {
    return SQUARE ? mul_add(value, value, sum) : sum + value;
}

template <int N, class V> INLINE V sum_in_pairs(const V* terms) {
    if constexpr (N == 1) return terms[0];
    else return sum_in_pairs<N / 2>(terms) + sum_in_pairs<N - N / 2>(terms + N / 2);
}

// The ways to sum N vectors of windows. tap(side, v, offset) gives the values that far from those of vector v.
// REACH is that of a symmetric window, or zero for any window.
template <bool SQUARE, int REACH, class V, int N, class Tap>
INLINE void sum_tap_by_tap(V (&sums)[N], const Windows& w, Tap tap) {
    const auto add = [&](auto side, int taps) INLINED {
        for (int64_t offset = side * w.stride; taps--; offset += side * w.stride)
            unrolled(N, [&](int v) INLINED { sums[v] = add_term<SQUARE>(sums[v], tap(side, v, offset)); });
    };
    unrolled(N, [&](int v) INLINED { sums[v] = term<SQUARE>(tap(Constant<0>{}, v, 0)); });
    add(Constant<-1>{}, REACH ? REACH : w.before);
    add(Constant<1>{}, REACH ? REACH : w.after);
}

// Half of all unaligned AVX vectors lie across two cache lines, and take two loads. So this reads only every fourth
// of the adjacent taps, and shifts their sums into place. The lanes must share their slab.
template <bool SQUARE, int REACH, int N, class Tap> INLINE void sum_by_shifts(Vec<float> (&sums)[N], Tap tap) {
    constexpr int READS = (2 * REACH + 3) / 4 + 1;
    unrolled(N, [&](int v) INLINED {
        Vec<float> terms[READS];
        unrolled(READS, [&](int m) INLINED {
            const int offset = 4 * m - REACH;
            terms[m] = term<SQUARE>(offset < 0 ? tap(Constant<-1>{}, v, offset)
                                    : offset   ? tap(Constant<1>{}, v, offset)
                                               : tap(Constant<0>{}, v, 0));
        });
        const auto taps = [&](auto shift) INLINED {  // those that are `shift` beyond one that is read
            constexpr int COUNT = (2 * REACH - shift) / 4 + 1;
            if constexpr (shift == 0) return sum_in_pairs<COUNT>(terms);
            else return shift_fours<shift>(sum_in_pairs<COUNT>(terms), sum_in_pairs<COUNT>(terms + 1));
        };
        sums[v] = (taps(Constant<0>{}) + taps(Constant<1>{})) + (taps(Constant<2>{}) + taps(Constant<3>{}));
    });
}

// EDGES: which part of a group may have taps outside their slab.
enum { NO_LANES, OUTER_VECTORS, ANY_LANES };

// The sums of N vectors from `place` on. read(v, offset) loads the values that far from vector v.
// ADJACENT: the stride is known to be one.
template <bool SQUARE, int REACH, int EDGES, bool ADJACENT, class T, int N, class Read>
INLINE void sum_group(Vec<T> (&sums)[N], const Windows& w, const Places<T, N>& places, int64_t place, Read read) {
    const auto sum = [&](auto tap) INLINED {
        if constexpr (ADJACENT && REACH > 1 && lanes<T> > 4) sum_by_shifts<SQUARE, REACH>(sums, tap);
        else sum_tap_by_tap<SQUARE, REACH>(sums, w, tap);
    };
    const bool is_inside = place >= w.before * w.stride && place <= w.period - w.after * w.stride - N * lanes<T>;
    constexpr bool MANY_MASKS = EDGES == ANY_LANES || REACH > 4;  // which are worth a branch to avoid
    if (EDGES == NO_LANES || (MANY_MASKS && is_inside))
        return sum([&](auto, int v, int64_t offset) INLINED { return read(v, offset); });
    sum([&](auto side, int v, int64_t offset) INLINED {
        if (side == 0 || (EDGES == OUTER_VECTORS && v != (side < 0 ? 0 : N - 1))) return read(v, offset);
        const Vec<int32_t> unwrapped = places.steps[v] + int32_t(place);
        return places.template clip<side>(read(v, offset),
                                          EDGES == ANY_LANES ? places.wrapped(unwrapped, w.period) : unwrapped, offset);
    });
}

}  // namespace fastnn
