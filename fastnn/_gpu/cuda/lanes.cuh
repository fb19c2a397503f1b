// What the formulas of _math need from a device. Here a thread is one lane, and a comparison gives a bool.
#pragma once

#include "elements.cuh"

namespace fastnn {

template <class T> using Vec = T;
template <class T> constexpr int lanes = 1;

template <class T> INLINE T splat(T value) { return value; }
template <class To, class T> INLINE To cast(T value) { return To(value); }
template <class T> INLINE T select(bool mask, T a, T b) { return mask ? a : b; }
template <class T> INLINE bool exceeds(T a, T b) { return a > b; }
template <class T> INLINE bool is_finite(T value) { return value - value == 0; }
template <class T> INLINE T magnitude(T value) { return fabs(value); }
template <class T> INLINE T square_root(T value) { return sqrt(value); }
template <class T> INLINE T mul_add(T a, T b, T c) { return fma(a, b, c); }
template <class T> INLINE T zero_unless(bool mask, T value) { return mask ? value : 0; }
INLINE bool any(bool mask) { return mask; }
INLINE bool opposite(bool mask) { return !mask; }

// To 36 bits or better, by a step of Newton's. The value is normal, or for the root 0.
INLINE double rough_inverse(double value) {
    const double guess = quick_reciprocal(value);
    return fma(guess, fma(-value, guess, 1.0), guess);
}
INLINE double rough_root(double value) {
    const double inverse = quick_rsqrt(value + 0x1p-1000), guess = value * inverse;
    return fma(guess, fma(-0.5 * inverse, guess, 0.5), guess);
}

// As a / b, which would call a subroutine and could not share the work on b.
INLINE double quotient(double a, double b) {
    const double inverse = rough_inverse(b), guess = a * inverse;
    return is_finite(guess) ? fma(inverse, fma(-guess, b, a), guess) : guess;
}

// As bytes, since the fields of an accumulator may have other types than its Lane.
template <class To, class From> INLINE To same_bits(const From* from) {
    To value;
    memcpy(&value, from, sizeof value);
    return value;
}
template <class T> INLINE T load(const T* from) { return same_bits<T>(from); }
template <class T> INLINE void store(T* to, T value) { memcpy(to, &value, sizeof value); }
template <class T> INLINE UInt<T> bits_of(T value) { return same_bits<UInt<T>>(&value); }
template <class T> INLINE T from_bits(UInt<T> bits) { return same_bits<T>(&bits); }

template <class T> INLINE T nan_where(bool mask, T value) { return mask ? from_bits<T>(UInt<T>(-1)) : value; }

// The larger or the smaller, and b where either is NaN.
template <bool LARGER, class T> INLINE T bound(T a, T b) { return (LARGER ? a > b : a < b) ? a : b; }

// The same, but NaN where either is.
template <bool LARGER, class T> INLINE T extreme(T a, T b) {
    if constexpr (same<T, float>) return LARGER ? larger_or_nan(a, b) : -larger_or_nan(-a, -b);
    else return (LARGER ? a > b : a < b) || a != a ? a : b;
}

}  // namespace fastnn
