// Adding a bias to a row. Integers add as unsigned, which wraps; a complex number is a pair of reals.
#pragma once

#include "elements.hpp"
#include "strided.hpp"

namespace fastnn {

// Calls body with the lane type that adds elements of `type`, and the number of lanes to an element.
template <class Body> INLINE void with_addition(ElementType type, Body body) {
    with_type(type, [&](auto element) INLINED {
        using E = decltype(element);
        if constexpr (is_complex<E>) body(element.real, Constant<2>{});
        else if constexpr (std::is_integral_v<E>) body(UInt<E>{}, Constant<1>{});
        else if constexpr (std::is_floating_point_v<E>) body(element, Constant<1>{});
    });
}

// Calls body(start, length, vector) for the runs into which `count` elements fall, the vector filled with that run's
// bias. The first run has `first` elements and the others `repeats`. Start and length count lanes.
template <class T, int PARTS, class Body>
INLINE void for_each_run(const T* biases, int64_t first, int64_t repeats, int64_t count, Body body) {
    for (int64_t start = 0, length = first; start < count; start += length, length = repeats, biases += PARTS)
        body(start * PARTS, std::min(length, count - start) * PARTS,
             build<T>([&](int i) { return biases[i % PARTS]; }));
}

// Writes out the bias of each element. `to` has a vector of slack.
inline void repeat_biases(void* to, const void* biases, int64_t first, int64_t repeats, int64_t count,
                          ElementType type) {
    with_addition(type, [&](auto lane, auto parts) {
        using T = decltype(lane);
        for_each_run<T, parts>((const T*)biases, first, repeats, count,
                               [&](int64_t start, int64_t length, Vec<T> bias) INLINED {
                                   for (int64_t i = 0; i < length; i += lanes<T>) store((T*)to + start + i, bias);
                               });
    });
}

constexpr int STREAMS = 4;

// Adds bias(at) to a row; and, unless `apart` is zero, to the other STREAMS rows that are so many lanes apart.
// Memory delivers several streams about a fifth faster than it does one.
template <int PARTS, class T, class Bias>
INLINE void add_row(T* to, const T* x, int64_t count, int64_t apart, Bias bias) {
    if (!apart) return stream_vectors<T, PARTS>(to, x, count, [=](auto at) INLINED { at.put(to, at(x) + bias(at)); });
    stream_vectors<T, PARTS>(to, x, count, [=](auto at) INLINED {
        Vec<T> sums[STREAMS];
        unrolled(STREAMS, [&](int s) INLINED { sums[s] = at(x + s * apart) + bias(at); });
        unrolled(STREAMS, [&](int s) INLINED { at.put(to + s * apart, sums[s]); });
    });
}

inline void add_runs(void* to, const void* x, const void* biases, int64_t first, int64_t repeats, int64_t count,
                     int64_t apart, ElementType type) {
    with_addition(type, [&](auto lane, auto parts) {
        using T = decltype(lane);
        const auto add_run = [&](int64_t start, int64_t length, Vec<T> bias) INLINED {
            add_row<parts>((T*)to + start, (const T*)x + start, length, apart * parts,
                           [=](auto) INLINED { return bias; });
        };
        for_each_run<T, parts>((const T*)biases, first, repeats, count, add_run);
    });
}

inline void add_rows(void* to, const void* x, const void* biases, int64_t count, int64_t apart, ElementType type) {
    with_addition(type, [&](auto lane, auto parts) {
        using T = decltype(lane);
        add_row<1>((T*)to, (const T*)x, count * parts, apart * parts,
                   [=](auto at) INLINED { return at((const T*)biases); });
    });
}

// Multiplies floats in place, by one scale for each run as in add_runs, or for each element if `repeats` is 1.
template <class T> void scale_typed(T* row, const T* scales, int64_t first, int64_t repeats, int64_t count) {
    if (repeats == 1) return for_each_vector<T>(count, [=](auto at) INLINED { at.put(row, at(row) * at(scales)); });
    for_each_run<T, 1>(scales, first, repeats, count, [=](int64_t start, int64_t length, Vec<T> scale) INLINED {
        for_each_vector<T>(length, [=](auto at) INLINED { at.put(row + start, at(row + start) * scale); });
    });
}

inline void scale_row(void* row, const void* scales, int64_t first, int64_t repeats, int64_t count, ElementType type) {
    if (type == FLOAT32) scale_typed((float*)row, (const float*)scales, first, repeats, count);
    else scale_typed((double*)row, (const double*)scales, first, repeats, count);
}

// The same as add_rows, between packed elements and those of a view whose rows are contiguous, which is the input if
// `packing`.
inline void add_view(void* packed, void* origin, const Strides& s, int64_t offset, const void* biases, int64_t count,
                     bool packing, ElementType type) {
    const int64_t ahead = (2048 / (s.length[0] * s.step[0]) + 1) * s.step[1];
    with_addition(type, [&](auto lane, auto parts) {
        using T = decltype(lane);
        int64_t done = 0;
        for_each_row(s, offset, count, [&](int64_t position, int64_t n) INLINED {
            T *const row = (T*)((char*)origin + position), *const run = (T*)packed + done;
            for_each_vector<T>(n * parts, [&, to = packing ? run : row, x = packing ? row : run](auto at) INLINED {
                prefetch(row + at.offset, ahead), prefetch(run + at.offset, 2048);
                at.put(to, at(x) + at((const T*)biases + done));
            });
            done += n * parts;
        });
    });
}

}  // namespace fastnn
