// Replacing the values of a row that a mask or `skipna` leaves out. There is no branch on either.
#pragma once

#include "elements.hpp"

namespace fastnn {

// As bits. `keep` may be null, for all.
struct Replacements {
    uint64_t left_out, imaginary;  // the second is for that part of a complex number
    bool skips_nan;                // or else a NaN becomes the plain one, which no mark is
};

template <class T> void select_reals(T* to, const T* from, const uint8_t* keep, int64_t count, Replacements r) {
    constexpr int L = lanes<T>;
    const Vec<T> gap = (Vec<T>)splat<UInt<T>>(r.left_out);
    const Vec<T> for_nan = r.skips_nan ? gap : splat(std::numeric_limits<T>::quiet_NaN());
    const auto selected = [&](const T* values, const uint8_t* flags) INLINED {
        const Vec<T> v = load(values), own = v == v ? v : for_nan;
        if (!flags) return own;
        if constexpr (sizeof(T) == 8) return select(exceeds(splat<int64_t>(1), load_as<int64_t>(flags)), gap, own);
        else return load_as<UInt<T>>(flags) == 0 ? gap : own;
    };
    int64_t i = 0;
    for (; i + 2 * L <= count; i += 2 * L) {
        prefetch(from + i, 2048);
        unrolled(2, [&](int v)
                        INLINED { store(to + i + v * L, selected(from + i + v * L, keep ? keep + i + v * L : keep)); });
    }
    for (; i < count; i += L) {
        const int n = std::min<int64_t>(count - i, L);
        T values[64 / sizeof(T)] = {};
        uint8_t flags[64] = {};
        copy_short(values, from + i, n * sizeof(T));
        if (keep) copy_short(flags, keep + i, n);
        Part{i, n}.put(to, selected(values, keep ? flags : keep));
    }
}

// A number is NaN if either part is.
template <class T> void select_complex(T* to, const T* from, const uint8_t* keep, int64_t count, Replacements r) {
    using U = UInt<T>;
    for (int64_t i = 0; i < count; i++) {
        const T real = from[2 * i], imag = from[2 * i + 1], nan = std::numeric_limits<T>::quiet_NaN();
        const U counts = -U((!keep || keep[i]) & !(r.skips_nan & std::isunordered(real, imag)));
        const auto part = [&](T v, U gap) INLINED {
            return reinterpret<T>(U((reinterpret<U>(v == v ? v : nan) & counts) | (gap & ~counts)));
        };
        to[2 * i] = part(real, r.left_out), to[2 * i + 1] = part(imag, r.imaginary);
    }
}

inline void select_row(void* to, const void* from, const uint8_t* keep, int64_t count, ElementType type,
                       Replacements r) {
    with_type(type, [&](auto element) {
        using E = decltype(element);
        if constexpr (is_complex<E>) {
            select_complex(&((E*)to)->real, &((const E*)from)->real, keep, count, r);
        } else {
            using T = std::conditional_t<std::is_floating_point_v<E>, E, UInt<E>>;
            select_reals((T*)to, (const T*)from, keep, count, r);
        }
    });
}

// All ones for each value that is left out.
inline void flag_missing(int64_t* to, const uint8_t* keep, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] = -int64_t(!keep[i]);
}

}  // namespace fastnn
