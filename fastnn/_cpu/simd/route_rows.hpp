// Taking the cells' gradients to the positions that their maxima came from, which indices name.
#pragma once

#include "simd.hpp"

namespace fastnn {

// Positions along the innermost pooled axis, each with `inner` elements, a vector or more.
struct Line {
    int64_t count, inner;
    int64_t index;                // of its first element
    const int32_t *first, *last;  // the cells that hold each position
    int64_t back[3];              // for each pooled axis in index order, to the other cell that holds the line; or 0
    int own;                      // the line's axis among those
};

// Each element adds the gradients that name it, in the index order of their cells.
template <class T> void gather_line(T* to, const void* indices, const T* grads, const Line line) {
    for (int64_t position = 0; position < line.count; position++, to += line.inner) {
        int64_t back[4], shared = 0;
        unrolled(3, [&](int axis) INLINED {
            back[shared] =
                axis == line.own ? (line.last[position] - line.first[position]) * line.inner : line.back[axis];
            shared += back[shared] != 0;
        });
        with_constant<3, 0>(shared, [&](auto axes) INLINED {
            const auto gather_at = [&](int64_t i) INLINED {
                const Mask<T> own = lane_numbers<Int<T>>() + Int<T>(line.index + position * line.inner + i);
                Vec<T> total{};
                unrolled(1 << axes, [&](int term) INLINED {
                    int64_t at = line.last[position] * line.inner + i;
                    unrolled(axes, [&](int axis) INLINED { at -= term >> (axes - 1 - axis) & 1 ? 0 : back[axis]; });
                    total += (Vec<T>)((load((const Int<T>*)indices + at) == own) & (Mask<T>)load(grads + at));
                });
                return total;
            };
            int64_t i = 0;
            for (; i + 4 * lanes<T> <= line.inner; i += 4 * lanes<T>) {
                Vec<T> totals[4];
                prefetch(to + i, 2048), prefetch(to + i, 2112);
                unrolled(4, [&](int v) INLINED { totals[v] = gather_at(i + v * lanes<T>); });
                unrolled(4, [&](int v) INLINED { store(to + i + v * lanes<T>, totals[v]); });
            }
#pragma GCC unroll 1
            for (; i < line.inner; i += lanes<T>) {
                const int64_t at = std::min(i, line.inner - lanes<T>);
                store(to + at, gather_at(at));
            }
        });
    }
}

// Totals for `size` of a box's positions from `start` on, and one more that takes all others unless there are none.
struct Totals {
    void* data;
    int64_t start, size;
    bool is_whole;
};

// Adds each gradient to the total that its index (of 64 bits if `is_int64`, else 32) names.
template <class T>
void scatter_add(const Totals totals, const void* indices, bool is_int64, const T* grads, int64_t first, int64_t count,
                 int64_t step) {
    const auto add = [&](auto* typed) INLINED {
        T* const sums = (T*)totals.data;
        int64_t i = first;
        if (totals.is_whole && step == 1)
            for (; count >= 16; count -= 16, i += 16) {
                prefetch(grads + i, 1024);
                unrolled(16, [&](int k) INLINED { sums[typed[i + k]] += grads[i + k]; });
            }
        for (; count; count--, i += step) sums[std::min<uint64_t>(typed[i] - totals.start, totals.size)] += grads[i];
    };
    is_int64 ? add((const int64_t*)indices) : add((const int32_t*)indices);
}

}  // namespace fastnn
