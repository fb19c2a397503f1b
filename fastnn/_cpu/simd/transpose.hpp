// Turning lines into lanes.
#pragma once

#include "simd.hpp"

namespace fastnn {

// Each 16 bytes of these vectors of floats lie at an address of their own: at(0), at(1) and so on.
template <int BYTES, class At> INLINE auto load_blocks(At at) {
    const auto block = [&](int number) INLINED { return load<float, 4>(at(number)); };
    if constexpr (BYTES == 16) return block(0);
#ifdef FASTNN_AVX
    if constexpr (BYTES == 32) return _mm256_set_m128(block(1), block(0));
    if constexpr (BYTES == 64) {
        auto v = _mm512_broadcast_f32x4(block(0));
        unrolled(3, [&](int b) INLINED { v = _mm512_mask_broadcast_f32x4(v, 0xf0 << 4 * b, block(b + 1)); });
        return v;
    }
#endif
}
template <class At, class V> INLINE void store_blocks(At at, V v) {
    if constexpr (sizeof v == 16) store(at(0), v);
#ifdef FASTNN_AVX
    if constexpr (sizeof v == 32) store(at(0), _mm256_castps256_ps128(v)), store(at(1), _mm256_extractf128_ps(v, 1));
    if constexpr (sizeof v == 64) {
        store(at(0), _mm512_castps512_ps128(v)), store(at(1), _mm512_extractf32x4_ps(v, 1));
        store(at(2), _mm512_extractf32x4_ps(v, 2)), store(at(3), _mm512_extractf32x4_ps(v, 3));
    }
#endif
}

// Moves 16 bytes of each of a vector's worth of lines, or of the MOST, to as many rows as they have elements, or back.
// Either the lines are addresses and the position an offset, or the other way round.
template <bool READING, int MOST = VECTOR_BYTES, class E, class Line, class Position>
INLINE void transpose(E* rows, i64 pitch, const Line* lines, Position position) {
    constexpr int L = std::min(lanes<E>, MOST), BLOCK = 16 / sizeof(E);
    Vec<E, L> vectors[BLOCK], zipped[BLOCK];
    const auto move_lines = [&](int i) INLINED {
        const auto at = [&](int block) INLINED { return (float*)(lines[block * BLOCK + i] + position); };
        if (READING) vectors[i] = (Vec<E, L>)load_blocks<L * sizeof(E)>(at);
        else store_blocks(at, (Vec<float, L * sizeof(E) / 4>)vectors[i]);
    };
    if (READING) unrolled(BLOCK, move_lines);
    else unrolled(BLOCK, [&](int i) INLINED { vectors[i] = load<E, L>(rows + i * pitch); });
    unrolled(__builtin_ctz(BLOCK), [&](int) INLINED {
        unrolled(BLOCK, [&](int i) INLINED {
            zipped[i] = shuffle(vectors[i / 2], vectors[i / 2 + BLOCK / 2], [&](int lane) INLINED {
                return lane % 2 * L + lane / BLOCK * BLOCK + i % 2 * BLOCK / 2 + lane % BLOCK / 2;
            });
        });
        unrolled(BLOCK, [&](int i) INLINED { vectors[i] = zipped[i]; });
    });
    if (READING) unrolled(BLOCK, [&](int i) INLINED { store(rows + i * pitch, vectors[i]); });
    else unrolled(BLOCK, move_lines);
}

}  // namespace fastnn
