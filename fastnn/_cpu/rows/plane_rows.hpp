// Finding the maxima of windows that lie anywhere in their planes.
#pragma once

#include "simd.hpp"

namespace fastnn {

struct Window {
    int64_t depth, height, width;
    int64_t layer, row;  // strides, in a plane's positions
    int64_t lanes;       // elements between two positions
};

// For `count` windows, the first maximum or the last NaN, and its position. Window i starts at position corners[i] of
// the plane that starts at x + planes[i]; both lists have a vector of valid slack. Floats come as their bits, of type
// B, and are compared as integers, so that half floats need no conversion.
template <class B, class T = std::conditional_t<sizeof(B) == 8, int64_t, int32_t>>
void find_window_maxima(B* values, int64_t* indices, const B* x, const int64_t* corners, const int64_t* planes,
                        int64_t count, Window w, B infinity) {
    constexpr int L = lanes<T>;
    for (int64_t first = 0; first < count; first += L) {
        const B* from[L];
        unrolled(L, [&](int i) INLINED { from[i] = x + planes[first + i] + corners[first + i] * w.lanes; });
        Vec<T> best = splat<T>(-T(infinity) - 1), best_bits{}, best_step{};
        for (int64_t t = 0; t < w.depth; t++)
            for (int64_t h = 0; h < w.height; h++)
                for (int64_t step = t * w.layer + h * w.row, end = step + w.width; step < end; step++) {
                    const int64_t offset = step * w.lanes;
                    const Vec<T> bits = build<T>([&](int i) INLINED { return from[i][offset]; });
                    const Vec<T> size = bits & std::numeric_limits<B>::max(), is_nan = size > infinity;
                    const Vec<T> rank = is_nan     ? splat<T>(infinity)
                                        : bits < 0 ? -size
                                                   : size,
                                 wins = (rank > best) | is_nan;
                    best = wins ? rank : best, best_bits = wins ? bits : best_bits,
                    best_step = wins ? splat<T>(step) : best_step;
                }
        T bits[L], steps[L];
        store(bits, best_bits), store(steps, best_step);
        const auto put = [&](int i) INLINED {
            values[first + i] = bits[i], indices[first + i] = corners[first + i] + steps[i];
        };
        if (first + L <= count) unrolled(L, put);
        else for (int i = 0; first + i < count; i++) put(i);
    }
}

}  // namespace fastnn
