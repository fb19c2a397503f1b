// Transposing small blocks in registers.
#pragma once

#include "simd.hpp"

namespace fastnn {

// Shuffles are quick only within 16 bytes.
template <class T> constexpr int quad = 16 / sizeof(T);

// Within each 16 bytes, interleaves the low or the high halves of a and b.
template <bool HIGH, class V, size_t... I> INLINE V zip(V a, V b, std::index_sequence<I...>) {
    using T = LaneOf<V>;
    constexpr auto lane = [](int i) { return i % 2 * lanes<T> + i - i % quad<T> + (i % quad<T> + HIGH * quad<T>) / 2; };
#ifdef __clang__
    return __builtin_shufflevector(a, b, lane(I)...);
#else
    return __builtin_shuffle(a, b, Mask<T>{lane(I)...});
#endif
}

// Reads `quad` adjacent elements for each lane, from its offset(lane) on. Column i has the i-th of each.
template <class T, class Offset> INLINE void load_columns(Vec<T> (&columns)[quad<T>], const T* from, Offset offset) {
    constexpr int Q = quad<T>;
    constexpr auto all = std::make_index_sequence<lanes<T>>{};
    unrolled(Q, [&](int i) INLINED {
#ifdef FASTNN_AVX2
        const auto low = (__m128)load<T, Q>(from + offset(i)), high = (__m128)load<T, Q>(from + offset(Q + i));
        columns[i] = (Vec<T>)_mm256_insertf128_ps(_mm256_castps128_ps256(low), high, 1);
#else
        columns[i] = load(from + offset(i));
#endif
    });
    unrolled(Q / 2, [&](int) INLINED {
        Vec<T> zipped[Q];
        unrolled(Q / 2, [&](int i) INLINED {
            zipped[2 * i] = zip<false>(columns[i], columns[i + Q / 2], all);
            zipped[2 * i + 1] = zip<true>(columns[i], columns[i + Q / 2], all);
        });
        unrolled(Q, [&](int i) INLINED { columns[i] = zipped[i]; });
    });
}

}  // namespace fastnn
