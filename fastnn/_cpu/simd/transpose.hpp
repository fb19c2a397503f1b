// Turning lines into lanes.
#pragma once

#include "simd.hpp"

namespace fastnn {

// Moves 16 bytes of each of a vector's worth of lines to as many rows as they have elements, or back.
// Either the lines are addresses and the position an offset, or the other way round.
template <bool READING, class E, class Line, class Position>
INLINE void transpose(E* rows, i64 pitch, const Line* lines, Position position) {
    constexpr int L = lanes<E>, BLOCK = 16 / sizeof(E);
    Vec<E> vectors[BLOCK], zipped[BLOCK];
    const auto move_lines = [&](int i) INLINED {  // each 16 bytes of a vector have a line of their own
#ifdef FASTNN_AVX512
        const auto at = [&](int block) INLINED { return (float*)(lines[block * BLOCK + i] + position); };
        if (READING) {
            __m512 v = _mm512_broadcast_f32x4(load<float, 4>(at(0)));
            unrolled(3, [&](int b)
                            INLINED { v = _mm512_mask_broadcast_f32x4(v, 0xf0 << 4 * b, load<float, 4>(at(b + 1))); });
            vectors[i] = (Vec<E>)v;
        } else {
            const auto v = (__m512)vectors[i];
            store(at(0), _mm512_castps512_ps128(v)), store(at(1), _mm512_extractf32x4_ps(v, 1));
            store(at(2), _mm512_extractf32x4_ps(v, 2)), store(at(3), _mm512_extractf32x4_ps(v, 3));
        }
#elif defined(FASTNN_AVX2)
        float *const low = (float*)(lines[i] + position), *const high = (float*)(lines[BLOCK + i] + position);
        if (READING) vectors[i] = (Vec<E>)_mm256_set_m128(_mm_loadu_ps(high), _mm_loadu_ps(low));
        if (!READING) _mm_storeu_ps(low, _mm256_castps256_ps128((__m256)vectors[i]));
        if (!READING) _mm_storeu_ps(high, _mm256_extractf128_ps((__m256)vectors[i], 1));
#else
        if (READING) vectors[i] = load(lines[i] + position);
        else store(lines[i] + position, vectors[i]);
#endif
    };
    if (READING) unrolled(BLOCK, move_lines);
    else unrolled(BLOCK, [&](int i) INLINED { vectors[i] = load(rows + i * pitch); });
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
