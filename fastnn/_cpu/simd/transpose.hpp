// Turning lines into lanes.
#pragma once

#include "simd.hpp"

namespace fastnn {

// Moves 16 bytes of each of a vector's worth of lines to as many rows as they have elements, or back.
template <bool READING, class E> INLINE void transpose(E* rows, i64 pitch, E* const* lines, i64 position) {
    constexpr int L = lanes<E>, BLOCK = 16 / sizeof(E);
    Vec<E> vectors[BLOCK], zipped[BLOCK];
    const auto blocks = [&](int i) INLINED { return [=](int b) INLINED { return lines[b * BLOCK + i] + position; }; };
    unrolled(BLOCK, [&](int i) INLINED { vectors[i] = READING ? load_blocks<E>(blocks(i)) : load(rows + i * pitch); });
    unrolled(__builtin_ctz(BLOCK), [&](int) INLINED {
        unrolled(BLOCK, [&](int i) INLINED {
            zipped[i] = shuffle(vectors[i / 2], vectors[i / 2 + BLOCK / 2], [&](int lane) INLINED {
                return lane % 2 * L + lane / BLOCK * BLOCK + i % 2 * BLOCK / 2 + lane % BLOCK / 2;
            });
        });
        unrolled(BLOCK, [&](int i) INLINED { vectors[i] = zipped[i]; });
    });
    unrolled(BLOCK, [&](int i) INLINED {
        READING ? store(rows + i * pitch, vectors[i]) : store_blocks(blocks(i), vectors[i]);
    });
}

}  // namespace fastnn
