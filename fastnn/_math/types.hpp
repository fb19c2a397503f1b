// The types of the arrays' elements, and what both compilers need to choose among types. NVRTC has no <type_traits>.
#pragma once

#ifdef FASTNN_VECTOR_BYTES
#include <math.h>
#include <stdint.h>
#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // the same, for a lambda
#define UNROLL _Pragma("GCC unroll 32")
#define ALIGNED_AS_PAIR(T)  // NumPy aligns a complex number only as its parts
#else
#define INLINE __device__ __forceinline__
#define INLINED
#define UNROLL _Pragma("unroll")
#define ALIGNED_AS_PAIR(T) alignas(2 * sizeof(T))
#endif

namespace fastnn {

#ifdef FASTNN_VECTOR_BYTES
using i64 = int64_t;
using u64 = uint64_t;
#else
using i64 = long long;
using u64 = unsigned long long;
#endif
using u8 = unsigned char;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <bool FIRST, class A, class B> struct Choice {
    using type = A;
};
template <class A, class B> struct Choice<false, A, B> {
    using type = B;
};
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::type;

// The integers as wide as T, or as its parts.
template <class T, class Of1, class Of2, class Of4, class Of8>
using AsWide = Either<sizeof(T) == 1, Of1, Either<sizeof(T) == 2, Of2, Either<sizeof(T) == 4, Of4, Of8>>>;
template <class T> using Int = AsWide<T, signed char, short, int, i64>;
template <class T> using UInt = AsWide<T, u8, unsigned short, unsigned, u64>;

struct Bool {
    u8 byte;
};
struct Half {
    unsigned short bits;
};
struct BFloat {
    unsigned short bits;
};
template <class T> struct ALIGNED_AS_PAIR(T) Complex {
    T real, imag;
    INLINE Complex operator+(Complex other) const { return {real + other.real, imag + other.imag}; }
};
using Complex64 = Complex<float>;
using Complex128 = Complex<double>;

template <class T> constexpr bool is_half = same<T, Half> || same<T, BFloat>;
template <class T> constexpr bool is_floating = is_half<T> || same<T, float> || same<T, double>;
template <class T> constexpr int MANTISSA_BITS = sizeof(T) == 4 ? 23 : 52;
template <class T> constexpr bool is_complex = same<T, Complex64> || same<T, Complex128>;

// Numbered as in _core/dtypes.py. Only scratch holds EXTENDED.
// clang-format off
enum ElementType : i64 {
    BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64,
    FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128, EXTENDED
};
// clang-format on

inline int size_of(ElementType type) {
    static constexpr int sizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16, 16};
    return sizes[type];
}

// Calls body with a value of the C++ type that `type` names.
template <class Body> INLINE void with_type(ElementType type, Body body) {
    switch (type) {
        case BOOL: return body(Bool{});
        case INT8: return body((signed char)0);
        case INT16: return body(short{});
        case INT32: return body(int{});
        case INT64: return body(i64{});
        case UINT8: return body(u8{});
        case UINT16: return body((unsigned short)0);
        case UINT32: return body(unsigned{});
        case UINT64: return body(u64{});
        case FLOAT16: return body(Half{});
        case BFLOAT16: return body(BFloat{});
        case FLOAT32: return body(float{});
        case FLOAT64: return body(double{});
        case COMPLEX64: return body(Complex64{});
        case COMPLEX128: return body(Complex128{});
        case EXTENDED: return;
    }
}

template <class Body> INLINE void unrolled(int count, Body body) { UNROLL for (int i = 0; i < count; i++) body(i); }

}  // namespace fastnn
