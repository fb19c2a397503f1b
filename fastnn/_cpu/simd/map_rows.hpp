// A formula along a row. Integers are unsigned lanes, which wrap; a complex number is two lanes.
#pragma once

#include <string_view>
#include <tuple>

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
        using T = std::tuple_element_t<shift, std::tuple<uint8_t, uint16_t, float, double, double>>;
        constexpr int PARTS = (1 << shift) / sizeof(T);
        runs.each([&](int64_t number, int64_t start, int64_t length) INLINED {
            const Vec<T> value = splat_element<T, PARTS>((const T*)values + number * PARTS);
            for (int64_t i = 0; i < length * PARTS; i += lanes<T>) store((T*)to + start * PARTS + i, value);
        });
    });
}

// Memory delivers several streams about a third faster than it does one.
constexpr int STREAMS = 4;

// The inputs are rows: first those of the arrays, and then the channels' values, one for each run.
// Unless `apart` is 0, the result and the arrays have STREAMS rows, so many elements apart, with the same channels.
template <template <class> class Of, class T, int PARTS = 1>
void map_row(void* result, const void* const* inputs, Runs runs, int64_t apart, double parameter) {
    using F = Of<T>;
    const F formula{{T(parameter)}};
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

using MapRow = void (*)(void*, const void* const*, Runs, int64_t, double);

template <template <class> class F> MapRow for_floats(ElementType type) {
    return type == FLOAT32 ? map_row<F, float> : map_row<F, double>;
}

template <template <class> class F> MapRow for_numbers(ElementType type) {
    MapRow row = for_floats<F>(type);
    with_type(type, [&](auto element) {
        using E = decltype(element);
        if constexpr (is_complex<E>) row = map_row<F, decltype(element.real), 2>;
        if constexpr (std::is_integral_v<E>) row = map_row<F, UInt<E>>;
    });
    return row;
}

inline MapRow find_map_row(std::string_view formula, ElementType type) {
    if (formula == "Copy") return for_floats<Copy>(type);
    if (formula == "Bias") return for_numbers<Bias>(type);
    if (formula == "BiasScale") return for_floats<BiasScale>(type);
    if (formula == "BiasFactor") return for_floats<BiasFactor>(type);
    if (formula == "Relu") return for_floats<Relu>(type);
    if (formula == "ReluGrad") return for_floats<ReluGrad>(type);
    if (formula == "BiasRelu") return for_floats<BiasRelu>(type);
    if (formula == "BiasReluGrad") return for_floats<BiasReluGrad>(type);
    return nullptr;
}

}  // namespace fastnn
