// Finding the maxima of windows that lie anywhere in their planes: the first maximum, or the last NaN.
#pragma once

#include "elements.hpp"

namespace fastnn {

constexpr int MOST_LANES = lanes<int32_t>;  // of a vector of windows

struct Window {
    int64_t depth, height, width;
    int64_t layer, row;  // strides, in a plane's positions
    int64_t lanes;       // elements between two positions
};

// A vector of windows. Values of type E are held as their bits, so that a NaN keeps its own.
template <class E> struct Maxima {
    using Narrow = Int<E>;
    using T = std::conditional_t<sizeof(E) == 8, int64_t, int32_t>;
    static constexpr int L = lanes<T>;
    Vec<T> bits, steps;  // a step is the distance from the window's corner

    static INLINE auto value_of(Vec<T> bits) {
        if constexpr (same<E, BFloat>) return (Vec<float>)((Bits<float>)bits << 16);
        else if constexpr (same<E, Half>) {
            const auto packed = pack((Bits<float>)bits & 0xffff);
            return decode<L>((const Half*)&packed);
        } else return (Vec<E>)bits;
    }

    // read(step) gives the bits of the elements that far from the corners.
    template <class Read> INLINE Maxima(const Window& w, Read read) : bits(read(0)), steps{} {
        const auto see = [&](int64_t step) INLINED {
            const Vec<T> next = read(step);
            const auto wins = (value_of(next) > value_of(bits)) | (value_of(next) != value_of(next));
            bits = wins ? next : bits, steps = wins ? splat<T>(step) : steps;
        };
        if (w.depth == 1 && w.height == 2 && w.width == 2) {
            see(1), see(w.row), see(w.row + 1);
            return;
        }
        for (int64_t t = 0; t < w.depth; t++)
            for (int64_t h = 0; h < w.height; h++)
                for (int64_t step = t * w.layer + h * w.row, end = step + w.width; step < end; step++) see(step);
    }
};

// Window i starts at position corners[i] of the plane that starts at x + i % lanes. The list has a vector of valid
// slack.
template <class E>
void gather_maxima(void* values, int64_t* indices, const void* x, const int32_t* corners, int64_t count,
                   const Window w) {
    using M = Maxima<E>;
    for (int64_t first = 0, lane = 0; first < count; first += M::L) {
        const typename M::Narrow* from[M::L];
        unrolled(M::L, [&](int i) INLINED {
            from[i] = (const typename M::Narrow*)x + lane + corners[first + i] * w.lanes;
            lane = lane + 1 < w.lanes ? lane + 1 : 0;
        });
        const M maxima(w, [&](int64_t step) INLINED {
            return build<typename M::T>([&](int i) INLINED { return from[i][step * w.lanes]; });
        });
        typename M::T bits[M::L], steps[M::L];
        store(bits, maxima.bits), store(steps, maxima.steps);
        const auto put = [&](int i) INLINED {
            ((typename M::Narrow*)values)[first + i] = bits[i], indices[first + i] = corners[first + i] + steps[i];
        };
        if (first + M::L <= count) unrolled(M::L, put);
        else
            for (int i = 0; first + i < count; i++) put(i);
    }
}

// The same for one plane's row of windows, which start `columns` beyond position `corner`. It is quicker to find the
// maxima of all `places` windows that could be meant, a vector of neighbours at a time, and to pick from those.
template <class E>
void pick_maxima(void* values, int64_t* indices, const void* x, int64_t corner, const int32_t* columns, int64_t count,
                 int64_t places, const Window w, void* scratch) {
    using M = Maxima<E>;
    using T = typename M::T;
    T *bits = (T*)scratch, *positions = bits + places;
    for (int64_t i = 0;; i = std::min(i + M::L, places - M::L)) {
        const auto* from = (const typename M::Narrow*)x + corner + i;
        prefetch(from + (w.height - 1) * w.row, 1024);
        const M maxima(w, [&](int64_t step) INLINED { return load_as<T>(from + step); });
        store(bits + i, maxima.bits), store(positions + i, maxima.steps + lane_numbers<T>() + T(corner + i));
        if (i == places - M::L) break;
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; i++) {
        const int32_t column = columns[i];
        ((typename M::Narrow*)values)[i] = bits[column], indices[i] = positions[column];
    }
}

struct PlaneRows {
    decltype(&gather_maxima<float>) gather;
    decltype(&pick_maxima<float>) pick;  // needs a vector of places or more
};

inline PlaneRows plane_rows(ElementType type) {
    PlaneRows rows{};
    with_type(type, [&](auto element) {
        using E = decltype(element);
        if constexpr (is_floating<E>) rows = {gather_maxima<E>, pick_maxima<E>};
    });
    return rows;
}

}  // namespace fastnn
