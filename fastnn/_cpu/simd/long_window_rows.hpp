// Sums over a sliding window of any length, along one axis of packed values. Every buffer has a vector of slack.
#pragma once

#include "window_rows.hpp"

namespace fastnn {

// Each of `slabs` slabs is a line of rows of `width`: `lead` rows of zeros, the rows of each piece, and then more
// zeros. It gives `kept` rows of sums, of which row i adds the `taps` rows from i on.
struct Slide {
    int64_t slabs, width, lead, kept, taps;
    const void* pieces[3];
    int64_t rows[3];
};

// Lines are summed in strips that stay in the first-level cache, if they can.
constexpr int64_t STRIP_BYTES = 12 << 10, STRIP_ROW_BYTES = 64;

inline int64_t strip_bytes(int64_t rows, int64_t width_bytes) {
    return (std::max(STRIP_BYTES, rows * std::min(width_bytes, 2 * STRIP_ROW_BYTES)) + 255) & -64;
}

template <class T> INLINE void copy_vectors(T* to, const T* from, int64_t count) {
    for (int64_t i = 0; i < count; i += lanes<T>) {
        store(to + i, from ? load(from + i) : Vec<T>{});
        asm volatile("");  // often a vector or two: too short for the library call that this would become
    }
}

// A long window is a short one over sums of four taps, plus the taps left over. So time and rounding error grow with
// the logarithm of its size.
template <class T> void sum_lines(T* sums, T* lines, int64_t count, int64_t stride, int64_t taps) {
    constexpr int MOST = 7;
    const T* earlier = nullptr;
    for (;; taps /= 4, stride *= 4) {
        if (const int left = taps > MOST ? taps % 4 : taps) {
            const T* from = lines + (taps - left) * stride;
            with_constant<MOST>(left, [&](auto n) { add_taps<n>(sums, from, stride, earlier, count); });
            earlier = sums;
        }
        if (taps <= MOST) return;
        add_taps<4, T>(lines, lines, stride, nullptr, count + (taps / 4 - 1) * 4 * stride);
    }
}

// `scratch` has twice strip_bytes.
template <class T> void slide(void* result, const Slide& s, void* scratch) {
    constexpr int64_t STRIP = STRIP_BYTES / sizeof(T), ROW = STRIP_ROW_BYTES / sizeof(T);
    const int64_t rows = s.kept + s.taps - 1, fitting = std::max(STRIP / rows / ROW, int64_t(1)) * ROW;
    const bool whole = s.width <= std::max(STRIP / rows, 2 * ROW);
    const int64_t strips = (s.width + fitting - 1) / fitting;
    const int64_t width = whole ? s.width : ((s.width + strips - 1) / strips + lanes<T> - 1) / lanes<T> * lanes<T>;
    const int64_t line = rows * width, batch = whole ? std::max(STRIP / line, int64_t(1)) : 1;
    T *const lines = (T*)scratch, *const sums = lines + strip_bytes(rows, s.width * sizeof(T)) / sizeof(T);

    const auto copy_rows = [&](T* to, int64_t to_pitch, const T* from, int64_t pitch, int64_t count) INLINED {
        if (whole) return copy_vectors(to, from, count * width);
        for (int64_t row = 0; row < count; row++) copy_vectors(to + row * to_pitch, from + row * pitch, width);
    };
    for (int64_t first = 0; first < s.slabs; first += batch)
        for (int64_t start = 0; start < s.width; start += width) {
            const int64_t slabs = std::min(batch, s.slabs - first), column = std::min(start, s.width - width);
            for (int64_t slab = 0; slab < slabs; slab++) {
                T *to = lines + slab * line, *const end = to + line;
                copy_vectors<T>(to, nullptr, s.lead * width), to += s.lead * width;
                for (int p = 0; p < 3; to += s.rows[p++] * width)
                    if (s.rows[p])
                        copy_rows(to, width, (const T*)s.pieces[p] + (first + slab) * s.rows[p] * s.width + column,
                                  s.width, s.rows[p]);
                copy_vectors<T>(to, nullptr, end - to + lanes<T>);
            }
            sum_lines(sums, lines, (slabs - 1) * line + s.kept * width, width, s.taps);
            for (int64_t slab = 0; slab < slabs; slab++)
                copy_rows((T*)result + (first + slab) * s.kept * s.width + column, s.width, sums + slab * line, width,
                          s.kept);
        }
}

}  // namespace fastnn
