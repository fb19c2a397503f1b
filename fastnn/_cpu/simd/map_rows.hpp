// A formula along a row. Integers are unsigned lanes, which wrap; a complex number is two lanes.
#pragma once

#include <string_view>

#include "elementwise.hpp"

namespace fastnn {

// `count` elements in runs that each lie in one channel. The first run has `first` of them, and the others `length`.
struct Runs {
    int64_t count, first, length;

    // Calls body(number, start, length) for each.
    template <class Body> INLINE void each(Body body) const {
        for (int64_t number = 0, start = 0, n = first; start < count; number++, start += n, n = length)
            body(number, start, std::min(n, count - start));
    }
};

template <class T, int PARTS> INLINE Vec<T> splat_element(const T* parts) {
    return build<T>([&](int i) { return parts[i % PARTS]; });
}

// Writes each value out for its run. `to` has a vector of slack.
inline void repeat_values(void* to, const void* values, Runs runs, int itemsize) {
    with_constant<4, 0>(__builtin_ctz(itemsize), [&](auto shift) {
        using T = UInt<char[1 << shift]>;
        constexpr int PARTS = (1 << shift) / sizeof(T);
        runs.each([&](int64_t number, int64_t start, int64_t length) INLINED {
            const Vec<T> value = splat_element<T, PARTS>((const T*)values + number * PARTS);
            for (int64_t i = 0; i < length * PARTS; i += lanes<T>) store((T*)to + start * PARTS + i, value);
        });
    });
}

// Memory delivers several streams about a third faster than it does one.
constexpr int STREAMS = 4;

// The inputs are rows: x's, perhaps another array's, and those of the channels' values, which have one for each run.
// Unless `apart` is 0, the result and the arrays have STREAMS rows, so many elements apart, with the same channels.
template <template <class> class Of, class T, int PARTS = 1>
void map_row(void* result, const void* x, const void* other, const void* const* values, Runs runs, int64_t apart,
             double parameter) {
    using F = Of<T>;
    const F formula{{T(parameter)}};
    const void* const inputs[] = {x, F::ARRAYS > 1 ? other : values[0], values[2 - F::ARRAYS]};
    const auto map_run = [=](auto rows, int64_t number, int64_t start, int64_t length) INLINED {
        T* const to = (T*)result + start * PARTS;
        const T* from[F::INPUTS];
        Vec<T> fixed[F::INPUTS];
        unrolled(F::INPUTS, [&](int i) INLINED {
            from[i] = (const T*)inputs[i] + (i < rows ? start : number) * PARTS;
            if (i >= rows) fixed[i] = splat_element<T, PARTS>(from[i]);
        });
        const auto map_streams = [&](auto streams) INLINED {
            stream_vectors<T, PARTS>(to, from[F::ARRAYS - 1], length * PARTS, [&](auto at) INLINED {
                Vec<T> results[STREAMS];
                unrolled(streams, [&](int s) INLINED {
                    results[s] = evaluate(formula, [&](int i) INLINED {
                        return i < F::ARRAYS ? at(from[i] + s * apart * PARTS) : i < rows ? at(from[i]) : fixed[i];
                    });
                });
                unrolled(streams, [&](int s) INLINED { at.put(to + s * apart * PARTS, results[s]); });
            });
        };
        if (apart) map_streams(Constant<STREAMS>{});
        else map_streams(Constant<1>{});
    };
    if (F::ARRAYS == F::INPUTS || runs.length == 1) map_run(Constant<F::INPUTS>{}, 0, 0, runs.count);
    else runs.each([=](auto... run) INLINED { map_run(Constant<F::ARRAYS>{}, run...); });
}

using MapRow = decltype(&map_row<Copy, float>);

inline MapRow find_map_row(std::string_view formula, ElementType type) {
    MapRow row = nullptr;
    with_type(type, [&](auto element) {
        using E = decltype(element);
        if constexpr (std::is_floating_point_v<E>) {
            if (formula == "Copy") row = map_row<Copy, E>;
            if (formula == "Bias") row = map_row<Bias, E>;
            if (formula == "BiasScale") row = map_row<BiasScale, E>;
            if (formula == "BiasFactor") row = map_row<BiasFactor, E>;
            if (formula == "Relu") row = map_row<Relu, E>;
            if (formula == "ReluGrad") row = map_row<ReluGrad, E>;
            if (formula == "BiasRelu") row = map_row<BiasRelu, E>;
            if (formula == "BiasReluGrad") row = map_row<BiasReluGrad, E>;
        } else if (formula == "Bias") {
            if constexpr (is_complex<E>) row = map_row<Bias, decltype(element.real), 2>;
            if constexpr (std::is_integral_v<E>) row = map_row<Bias, UInt<E>>;
        }
    });
    return row;
}

}  // namespace fastnn
