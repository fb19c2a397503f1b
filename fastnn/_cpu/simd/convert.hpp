// Converts a row from any element type to any other of the same or a higher kind,
// and from floats back to the integers that they stand for.
#pragma once

#include "elements.hpp"

namespace fastnn {

template <class D, class S> void convert_real(D* to, const S* from, int64_t count) {
    // The narrowest lanes that round the value at most once.
    constexpr bool fits_float = sizeof(S) < 4 || same<S, float>;
    using Whole = UInt<Either<(sizeof(D) > sizeof(S)), D, S>>;
    using Real = Either<fits_float && !same<D, double>, float, double>;
    using T = Either<is_whole<D> && is_whole<S>, Whole, Real>;

    int64_t i = 0;
    for (; i + 4 * lanes<T> <= count; i += 4 * lanes<T>) {
        prefetch_all(to + i, 4 * lanes<T>, AHEAD / 2);
        unrolled(4, [&](int v) INLINED { store_as(to + i + v * lanes<T>, load_as<T>(from + i + v * lanes<T>)); });
    }
    for (; i + lanes<T> <= count; i += lanes<T>) store_as(to + i, load_as<T>(from + i));
    if (i == count) return;
    S source[64 / sizeof(S)] = {};
    D converted[64 / sizeof(D)];
    copy_short(source, from + i, (count - i) * sizeof(S));
    store_as(converted, load_as<T>(source));
    copy_short(to + i, converted, (count - i) * sizeof(D));
}

template <class D, class S> void convert_typed(D* to, const S* from, int64_t count) {
    constexpr bool is_narrowed = std::is_integral_v<S> && sizeof(D) < sizeof(S);
    if constexpr (is_complex<D> && is_complex<S>) {
        convert_real(&to->real, &from->real, 2 * count);
    } else if constexpr (is_complex<D>) {
        auto* reals = &to->real;
        convert_real(reals, from, count);
        for (int64_t i = count; i--;) to[i] = {reals[i], 0};
    } else if constexpr (std::is_integral_v<D> && (is_narrowed || std::is_floating_point_v<S>)) {
        using Whole = Either<is_narrowed, S, Either<(sizeof(D) < 4), int32_t, int64_t>>;
        for (int64_t i = 0; i < count; i++) to[i] = D(Whole(from[i]));  // the compiler narrows several vectors at once
    } else if constexpr (is_whole<S> || (is_floating<S> && is_floating<D>)) {
        convert_real(to, from, count);
    }
}

inline void convert(void* to, ElementType to_type, const void* from, ElementType from_type, int64_t count) {
    if (to_type == from_type) {
        // Not memcpy, whose string instructions are slow on the short, uncached runs that tiles are made of.
        stream_vectors((uint8_t*)to, from, count * size_of(to_type),
                       [=](auto at) INLINED { at.put((uint8_t*)to, at((const uint8_t*)from)); });
    } else if (to_type == EXTENDED || from_type == EXTENDED) {
        for (int64_t done = 0; done < count; done += 256) {
            double between[256];
            const int64_t n = std::min<int64_t>(256, count - done);
            if (from_type == EXTENDED)
                for (int64_t i = 0; i < n; i++) between[i] = ((const Extended*)from)[done + i].scaled_down(0);
            else convert(between, FLOAT64, (const char*)from + done * size_of(from_type), from_type, n);
            if (to_type == EXTENDED)
                for (int64_t i = 0; i < n; i++) ((Extended*)to)[done + i] = Extended::of(between[i]);
            else convert((char*)to + done * size_of(to_type), to_type, between, FLOAT64, n);
        }
    } else {
        with_type(to_type, [&](auto d) {
            with_type(from_type, [&](auto s) { convert_typed((decltype(d)*)to, (const decltype(s)*)from, count); });
        });
    }
}

}  // namespace fastnn
