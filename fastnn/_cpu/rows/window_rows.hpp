// Sums over a short sliding window, by additions alone: subtracting what leaves a window would lose
// the small values after a large one.
#pragma once

#include <iterator>

#include "simd.hpp"

namespace fastnn {

constexpr int MOST_TAPS = 16;
constexpr int GROUP = 4;                       // vectors that are worked on together, to overlap their long chains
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
};

// Two places in memory that will be wanted soon. As much is prefetched from each as is summed.
struct Next {
    const void *first, *second;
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

// The ways to sum N vectors of windows. tap(side, v, offset) gives the values that far from those of vector v.
// REACH is that of a symmetric window, or zero for any window.
template <bool SQUARE, int REACH, class V, int N, class Tap>
INLINE void sum_tap_by_tap(V (&sums)[N], const Windows& w, Tap tap) {
    const auto add = [&](auto side, int taps) INLINED {
        for (int64_t offset = side * w.stride; taps--; offset += side * w.stride)
            unrolled(N, [&](int v) INLINED {
                const V value = tap(side, v, offset);
                sums[v] = SQUARE ? mul_add(value, value, sums[v]) : sums[v] + value;
            });
    };
    unrolled(N, [&](int v) INLINED {
        const V value = tap(Constant<0>{}, v, 0);
        sums[v] = SQUARE ? value * value : value;
    });
    add(Constant<-1>{}, REACH ? REACH : w.before);
    add(Constant<1>{}, REACH ? REACH : w.after);
}

// Half of all unaligned AVX vectors lie across two cache lines, and take two loads. So this reads only every fourth
// tap, and shifts their sums into place. The lanes must share their slab.
template <bool SQUARE, int REACH, int N, class Tap> INLINE void sum_by_shifts(Vec<float> (&sums)[N], Tap tap) {
    unrolled(N, [&](int v) INLINED {
        const auto block = [&](int m) INLINED {
            const Vec<float> value = m < 0 ? tap(Constant<-1>{}, v, 4 * m)
                                     : m   ? tap(Constant<1>{}, v, 4 * m)
                                           : tap(Constant<0>{}, v, 0);
            return SQUARE ? value * value : value;
        };
        const auto blocks = [&](int first, int last) INLINED {
            Vec<float> sum = block(first);
            unrolled(last - first, [&](int m) INLINED { sum += block(first + 1 + m); });
            return sum;
        };
        const auto taps = [&](auto shift) INLINED {  // those that are `shift` beyond a multiple of four
            constexpr int FIRST = -((REACH + shift) / 4), LAST = (REACH + 4 - shift) / 4 - 1;
            return shift_fours<shift>(blocks(FIRST, LAST), blocks(FIRST + 1, LAST + 1));
        };
        sums[v] = (blocks(-(REACH / 4), REACH / 4) + taps(Constant<1>{})) + (taps(Constant<2>{}) + taps(Constant<3>{}));
    });
}

constexpr int MOST_DIRECT_REACH = 2;

// EDGES: which part of a group may have taps outside their slab.
enum { NO_LANES, OUTER_VECTORS, ANY_LANES };

// The sums of N vectors from `place` on. read(v, offset) loads the values that far from vector v.
template <bool SQUARE, int REACH, int EDGES, class T, int N, class Read>
INLINE void sum_group(Vec<T> (&sums)[N], const Windows& w, const Places<T, N>& places, int64_t place, Read read) {
    const auto sum = [&](auto tap) INLINED {
        if constexpr (REACH > MOST_DIRECT_REACH) sum_by_shifts<SQUARE, REACH>(sums, tap);
        else sum_tap_by_tap<SQUARE, REACH>(sums, w, tap);
    };
    const bool is_inside = place >= w.before * w.stride && place <= w.period - w.after * w.stride - N * lanes<T>;
    if (EDGES == NO_LANES || (EDGES == ANY_LANES && is_inside))
        return sum([&](auto, int v, int64_t offset) INLINED { return read(v, offset); });
    sum([&](auto side, int v, int64_t offset) INLINED {
        if (side == 0 || (EDGES == OUTER_VECTORS && v != (side < 0 ? 0 : N - 1))) return read(v, offset);
        const Vec<int32_t> unwrapped = places.steps[v] + int32_t(place);
        return places.template clip<side>(read(v, offset),
                                          EDGES == ANY_LANES ? places.wrapped(unwrapped, w.period) : unwrapped, offset);
    });
}

// The sums come in rows of `length`, which no group leaves.
template <bool SQUARE, int REACH, int EDGES, class T, class Use>
NOT_INLINED void for_each_group(Windows w, int64_t count, int64_t length, Next next, const T* output, Use use) {
    constexpr int WIDTH = GROUP * lanes<T>;
    if (EDGES == OUTER_VECTORS && REACH) w.stride = 1;  // as it is, but now the compiler knows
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
            sum_group<SQUARE, REACH, EDGES>(sums, w, places, place, [&](int v, int64_t offset) INLINED {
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

// Calls use(sums, at) for `count` sums, a group of vectors at a time; at(v) says where vector v belongs. Groups may
// overlap, so `use` must not write what the windows read. `output` is where it writes.
template <bool SQUARE, class T, class Use>
INLINE void for_each_sum(const Windows& w, int64_t count, Next next, const T* output, Use use) {
    constexpr int L = lanes<T>, WIDTH = GROUP * L;
    if (count < WIDTH) {
        const Places<T, 1> places(w.period);
        for (int64_t i = 0; i < count; i += L) {
            const auto at = part<T>(i, std::min<int64_t>(L, count - i));
            const auto read = [&](int, int64_t offset) INLINED { return at((const T*)w.centre + offset); };
            Vec<T> sum[1];
            sum_group<SQUARE, 0, ANY_LANES>(sum, w, places, (w.place + i) % w.period, read);
            use(sum, [&](int) INLINED { return at; });
        }
        return;
    }

    // In float32, common windows have loops of their own, which know the taps.
    const auto run = [&](auto edges, auto most, int64_t length, bool may_know) INLINED {
        const int reach = may_know && w.before == w.after && w.before <= most ? w.before : 0;
        with_constant<same<T, float> ? most : 0, 0>(reach, [&](auto known) INLINED {
            for_each_group<SQUARE, known, edges>(w, count, length, next, output, use);
        });
    };
    const Constant<MOST_DIRECT_REACH> direct;
    if (w.period == ENDLESS) return run(Constant<NO_LANES>{}, direct, count, true);

    // Slab by slab, if little of the last group is computed twice.
    const int64_t length = std::min(count, w.period - w.place);
    const bool is_thrifty = length >= WIDTH && 4 * (-length & (WIDTH - 1)) <= length;
    const bool has_equal_rows = length == count || (w.place == 0 && count % length == 0);
    if (is_thrifty && has_equal_rows && std::max(w.before, w.after) * w.stride <= L)
        return run(Constant<OUTER_VECTORS>{}, Constant<(L > 4 ? 5 : direct)>{}, length, w.stride == 1);
    run(Constant<ANY_LANES>{}, direct, count, true);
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
