// Adding a bias to a row. Integers add as unsigned, which wraps; a complex number is a pair of reals.
#pragma once

#include "elements.hpp"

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

}  // namespace fastnn
