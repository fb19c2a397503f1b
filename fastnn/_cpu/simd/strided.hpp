// Copying between an array with any strides and packed elements.
#pragma once

#include "simd.hpp"
#include "strides.hpp"

namespace fastnn {

// Calls body(byte position, length) for the rows of the innermost axis that `count` elements fall into.
template <class Body> INLINE void for_each_row(const Strides& s, int64_t offset, int64_t count, Body body) {
    int64_t index[MAX_RANK], position = 0;
    for (int axis = 0; axis < s.rank; offset /= s.length[axis++])
        index[axis] = offset % s.length[axis], position += index[axis] * s.step[axis];
    const int64_t length = s.length[0], pitch = s.step[1];
    int64_t n = std::min(count, length - index[0]);
    body(position, n);
    position -= index[0] * s.step[0];
    while (count -= n) {
        int axis = 1;
        for (; ++index[axis] == s.length[axis]; index[axis++] = 0) position -= (s.length[axis] - 1) * s.step[axis];
        position += s.step[axis];
        int64_t left = s.length[1] - index[1] - 1;
        for (; left && count > length; left--, count -= length, position += pitch) body(position, length);
        index[1] = s.length[1] - 1 - left;
        body(position, n = std::min(count, length));
    }
}

INLINE void copy_bytes(uint8_t* to, const uint8_t* from, int64_t bytes) {
    if (bytes < VECTOR_BYTES) return copy_short(to, from, bytes);
    const auto move = [=](int64_t i) INLINED {
        if (IS_AVX512) prefetch(from + i, AHEAD / 2);
        store(to + i, load(from + i));
        asm volatile("");  // or this would become a call of memcpy, which is slow to start
    };
    for (int64_t i = 0; i < bytes - VECTOR_BYTES; i += VECTOR_BYTES) move(i);
    move(bytes - VECTOR_BYTES);
}

// With the step as a constant, the compiler moves whole vectors and shuffles them.
template <int SIZE, int STEP> void pack_row(uint8_t* __restrict to, const uint8_t* __restrict from, int64_t count) {
    for (int64_t i = 0; i < count; i++) std::memcpy(to + i * SIZE, from + i * STEP * SIZE, SIZE);
}

template <int SIZE, bool PACKING>
void copy_items(uint8_t* packed, uint8_t* origin, const Strides& s, int64_t offset, int64_t count) {
    const int64_t step = s.step[0];
    if (step == SIZE && s.length[0] > 3)
        return for_each_row(s, offset, count, [&](int64_t position, int64_t n) INLINED {
            if (PACKING) copy_bytes(packed, origin + position, n * SIZE);
            else copy_bytes(origin + position, packed, n * SIZE);
            packed += n * SIZE;
        });
    // A broadcast, or a reversal; and of narrow types, every other value or one colour.
    if constexpr (PACKING && SIZE <= 8) {
        auto pack = step == 0 ? pack_row<SIZE, 0> : step == -SIZE ? pack_row<SIZE, -1> : nullptr;
        if constexpr (SIZE <= 2)
            pack = step == 2 * SIZE ? pack_row<SIZE, 2> : step == 3 * SIZE ? pack_row<SIZE, 3> : pack;
        if (pack && s.length[0] >= 32)
            return for_each_row(s, offset, count, [&](int64_t position, int64_t n) INLINED {
                pack(packed, origin + position, n), packed += n * SIZE;
            });
    }
    for_each_row(s, offset, count, [&](int64_t position, int64_t n) INLINED {
        const auto copy = [&](int) INLINED {
            std::memcpy(PACKING ? packed : origin + position, PACKING ? origin + position : packed, SIZE);
            packed += SIZE, position += step;
        };
        for (; n >= 4; n -= 4) prefetch(origin, position + AHEAD / 8 * step), unrolled(4, copy);
        unrolled(3, [&](int i) INLINED { i < n ? copy(i) : void(); });
    });
}

template <class T> void swap_bytes(uint8_t* bytes, int64_t count) {
    for (auto* item = (Unaligned<T>*)bytes; count--; item++)
        item->value = sizeof(T) == 2   ? __builtin_bswap16(item->value)
                      : sizeof(T) == 4 ? __builtin_bswap32(item->value)
                                       : __builtin_bswap64(item->value);
}

// Copies elements of `size` bytes, numbered from `offset`, out of the array or into it. The packed ones are in this
// machine's byte order, but those that went into an array with the other are left in that.
inline void copy_strided(void* packed, void* origin, const Strides& s, int64_t offset, int64_t count, int size,
                         int packing) {
    const auto swap = [&] {
        if (s.swapped == 2) swap_bytes<uint16_t>((uint8_t*)packed, count * size / 2);
        if (s.swapped == 4) swap_bytes<uint32_t>((uint8_t*)packed, count * size / 4);
        if (s.swapped == 8) swap_bytes<uint64_t>((uint8_t*)packed, count * size / 8);
    };
    if (!packing) swap();
    with_constant<4, 0>(__builtin_ctz(size), [&](auto shift) {
        constexpr int SIZE = 1 << shift;
        (packing ? copy_items<SIZE, true> : copy_items<SIZE, false>)((uint8_t*)packed, (uint8_t*)origin, s, offset,
                                                                     count);
    });
    if (packing) swap();
}

}  // namespace fastnn
