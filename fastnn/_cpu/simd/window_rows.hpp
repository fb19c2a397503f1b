// Sums over a short sliding window, by additions alone: subtracting what leaves a window would lose the small values
// after a large one.
#pragma once

#include "elements.hpp"

namespace fastnn {

constexpr int MOST_TAPS = 16;  // of a short window
constexpr int GROUP = 4;       // vectors that are worked on together

// A tile's rows in an array or a buffer. One that is shorter than a vector is read or written to the vector's end.
struct Plane {
    void* data;
    int64_t pitch;  // in bytes
    int64_t ahead;  // bytes to the place that is prefetched
    template <class S> INLINE S* row(int64_t number) const { return (S*)((char*)data + number * pitch); }
};

// Calls body(count, i) for `count` adjacent vectors from element i on. The last one starts early, to end with the row.
template <class T, class Body> INLINE void for_each_group(int64_t length, Body body) {
    constexpr int L = lanes<T>;
    int64_t i = 0;
    for (; i + GROUP * L <= length; i += GROUP * L) body(Constant<GROUP>{}, i);
#pragma GCC unroll 1
    for (; i < length; i += L) body(Constant<1>{}, std::max<int64_t>(std::min(i, length - L), 0));
}

template <class T, class S> void square(void* squares, const Plane x, int64_t rows, int64_t length) {
    if (x.pitch == length * int64_t(sizeof(S))) length *= std::exchange(rows, 1);
    for (int64_t row = 0; row < rows; row++)
        for_each_group<T>(length,
                          [to = (T*)squares + row * length, from = x.row<S>(row)](auto count, int64_t i) INLINED {
                              unrolled(count, [&](int v) INLINED {
                                  const Vec<T> value = load_as<T>(from + i + v * lanes<T>);
                                  store(to + i + v * lanes<T>, value * value);
                              });
                          });
}

// In each slab, row i of the `kept` adds the `taps` rows from first + i on, of the `rows` that exist.
struct Across {
    Plane values;
    int64_t slabs, rows, length, first, kept;
    int taps;
    const void* zeros;  // a row of them
};

// The windows of GROUP adjacent rows share most of their rows, which are read and added once.
template <class V, class Term> INLINE void sum_group(V (&sums)[GROUP], int taps, Term term) {
    const V t0 = term(0), t1 = term(1), t2 = term(2), u1 = term(taps + 1), u2 = term(taps + 2);
    if (taps == 2) return void((sums[0] = t0 + t1, sums[1] = t1 + t2, sums[2] = t2 + u1, sums[3] = u1 + u2));
    const V u0 = term(taps);
    V upper = t1 + t2, lower = u0 + u1;
    if (taps > 3) {
        V common = term(3);
        if (taps > 4) common = common + term(4);
#pragma GCC unroll 1
        for (int k = 5; k < taps; k++) common = common + term(k);
        upper = upper + common, lower = lower + common;
    }
    sums[0] = upper + t0, sums[1] = upper + u0, sums[2] = lower + t2, sums[3] = lower + u2;
}

// A group's vectors stand side by side in a row, or else in a stack of rows. Where those have run out, the last stands
// in for the others, so stores must go backwards.
template <int LANES> struct Row {
    int64_t number;
};
struct Stack {
    int64_t rows[GROUP];
};

// Where they are in a plane. A prefetch is wanted for every EVERY of them.
template <class S, int EVERY> struct Places {
    S* starts[GROUP];
    int64_t ahead;
    INLINE S* operator()(int v, int64_t i) const { return starts[v] + i; }
    INLINE void prefetch_at(int64_t i) const {
        unrolled(GROUP / EVERY, [&](int v) INLINED { prefetch(starts[v * EVERY] + i, ahead); });
    }
};
template <class S, int LANES> INLINE auto places_of(Row<LANES> row, const Plane& plane) {
    Places<S, std::min<int>(64 / (LANES * sizeof(S)), GROUP)> places{{}, plane.ahead};
    unrolled(GROUP, [&](int v) INLINED { places.starts[v] = plane.row<S>(row.number) + v * LANES; });
    return places;
}
template <class S> INLINE auto places_of(const Stack& stack, const Plane& plane) {
    Places<S, 1> places{{}, plane.ahead};
    unrolled(GROUP, [&](int v) INLINED { places.starts[v] = plane.row<S>(stack.rows[v]); });
    return places;
}

// start(group) gives a function use(sums, i) for the vectors at i. Rows are a vector or more.
template <class T, class S, bool SQUARE, class Start> INLINE void for_each_sum_across(const Across a, Start start) {
    for (int64_t slab = 0; slab < a.slabs; slab++)
        for (int64_t top = 0; top < a.kept; top += GROUP) {
            const S* rows[MOST_TAPS + GROUP - 1];
            for (int64_t k = 0, row = a.first + top; k < a.taps + GROUP - 1; k++, row++)
                rows[k] = uint64_t(row) < uint64_t(a.rows) ? a.values.row<S>(slab * a.rows + row) : (const S*)a.zeros;
            Stack group;
            unrolled(GROUP, [&](int v) INLINED { group.rows[v] = slab * a.kept + std::min(top + v, a.kept - 1); });
            const auto use = start(group);
            for (int64_t next = 0; next < a.length; next += lanes<T>) {
                const int64_t i = std::min(next, a.length - lanes<T>);
                Vec<T> sums[GROUP];
                sum_group(sums, a.taps, [&](int k) INLINED {
                    const Vec<T> value = load_as<T>(rows[k] + i);
                    return SQUARE ? value * value : value;
                });
                use(sums, i);
            }
        }
}

template <class To, class V, int N> INLINE void store_group(const To& to, int64_t i, const V (&vectors)[N]) {
    unrolled(N, [&](int v) INLINED { store_as(to(N - 1 - v, i), vectors[N - 1 - v]); });
}

// Of values or their squares, into a packed buffer.
template <class T, class S, bool SQUARE> void sum_across(void* packed, const Across a) {
    for_each_sum_across<T, S, SQUARE>(a, [&](const Stack& group) INLINED {
        const auto to = places_of<T>(group, Plane{packed, a.length * int64_t(sizeof(T))});
        return [=](auto& sums, int64_t i) INLINED { store_group(to, i, sums); };
    });
}

template <int N, class Term> INLINE auto sum_in_pairs(Term term, int first = 0) {
    if constexpr (N == 1) return term(first);
    else return sum_in_pairs<N / 2>(term, first) + sum_in_pairs<N - N / 2>(term, first + N / 2);
}

// Adds TAPS values, `stride` apart, and those of `more` unless it is null. `to` may be either of the others.
// All have a vector of slack.
template <int TAPS, class T> void add_taps(T* to, const T* from, int64_t stride, const T* more, int64_t count) {
    const auto sum = [&](int64_t i) INLINED {
        return sum_in_pairs<TAPS>([&](int k) INLINED { return load(from + i + k * stride); });
    };
    if (more) {
        for (int64_t i = 0; i < count; i += lanes<T>) store(to + i, sum(i) + load(more + i));
    } else {
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; i += lanes<T>) store(to + i, sum(i));
    }
}

#ifdef FASTNN_AVX2
// The same for adjacent taps. An unaligned vector often takes two loads, so this reads every fourth tap, and shifts.
template <int TAPS> void add_adjacent_taps(float* to, const float* from, int64_t count) {
#pragma GCC unroll 2
    for (int64_t i = 0; i < count; i += lanes<float>) {
        const auto read = [&](int k) INLINED { return load(from + i + 4 * k); };
        const auto taps = [&](auto shift) INLINED {
            constexpr int COUNT = (TAPS - shift + 3) / 4;
            const auto low = (__m256i)sum_in_pairs<COUNT>(read), high = (__m256i)sum_in_pairs<COUNT>(read, 1);
            return (Vec<float>)(shift ? _mm256_alignr_epi8(high, low, 4 * shift) : low);
        };
        store(to + i, (taps(Constant<0>{}) + taps(Constant<1>{})) + (taps(Constant<2>{}) + taps(Constant<3>{})));
    }
}
#endif

// Packed lines of `length` elements, `count` in all, whose taps are `stride` apart.
struct Along {
    int64_t count, length, stride;
    int before, after;
};

// The elements that sum_along may use before and after either of its buffers.
inline int64_t margin_of(const Along& a) { return (a.before + a.after) * a.stride + 64; }

// Lines of any length fill whole vectors: they are summed as one, and then again, with masks, round each end.
template <class T> void sum_along(void* sums, void* values, const Along a) {
    constexpr int L = lanes<T>, MOST = 7;
    const int taps = a.before + a.after + 1;
    const int64_t halo = (taps - 1) * a.stride;
    T *const to = (T*)sums, *const from = (T*)values - a.before * a.stride;
    std::fill_n((T*)values - halo, halo, 0), std::fill_n((T*)values + a.count, halo + 2 * L, 0);

    const bool is_all_ends = a.length <= halo + L;
    int done = is_all_ends ? taps : 0;
#ifdef FASTNN_AVX2
    if constexpr (same<T, float>)
        if (!done && a.stride == 1 && taps >= 4)
            with_constant<MOST_TAPS, 4>(done = taps, [&](auto n) { add_adjacent_taps<n>(to, from, a.count); });
#endif
    for (; done < taps; done += MOST)
        with_constant<MOST>(taps - done, [&](auto n) {
            add_taps<n, T>(to, from + done * a.stride, a.stride, done ? to : nullptr, a.count);
        });

    // Vectors that stand `step` apart have the same masks.
    const int64_t start = is_all_ends ? 0 : -a.after * a.stride, step = is_all_ends ? L * a.length : a.length;
    const int64_t end = is_all_ends ? std::min(step, a.count) : start + halo;
    const auto wrapped = [&](Mask<T> places)
                             INLINED { return places - ((places >= Int<T>(a.length)) & Int<T>(a.length)); };
    Mask<T> places = wrapped(lane_numbers<Int<T>>() + Int<T>(start ? start + a.length : 0));
    for (int64_t rest = a.length; rest < L; rest += a.length) places = wrapped(places);
    const Int<T> advance = a.length > L ? L : L % a.length;
    with_taps<5>(taps, [&](auto taps) INLINED {
        for (int64_t first = start; first < end; first += L, places = wrapped(places + advance)) {
            Mask<T> inside[MOST_TAPS];
            for (int k = 0; k < taps; k++)
                inside[k] = (Bits<T>)(places + Int<T>((k - a.before) * a.stride)) < UInt<T>(a.length);
            for (int64_t i = first; i < a.count; i += step) {
                const auto term = [&](int k)
                                      INLINED { return (Vec<T>)((Mask<T>)load(from + i + k * a.stride) & inside[k]); };
                Vec<T> sum = term(0);
                for (int k = 1; k < taps; k++) sum += term(k);
                store(to + i, sum);
            }
        }
    });
}

}  // namespace fastnn
