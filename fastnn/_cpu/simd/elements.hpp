// Loads and stores that convert between an array's element type and a vector's lanes.
#pragma once

#include "simd.hpp"

namespace fastnn {

template <class T> constexpr bool is_whole = same<T, Bool> || std::is_integral_v<T>;

template <class T> ElementType type_of() {
    for (int type = 0;; type++) {
        bool is_it = false;
        with_type(ElementType(type), [&](auto element) { is_it = same<decltype(element), T>; });
        if (is_it || type == EXTENDED) return ElementType(type);
    }
}

// What body gives for a value of the one of these types that `type` names; else zeros.
template <class... Types, class Body> auto for_type(ElementType type, Body body) {
    std::common_type_t<decltype(body(Types{}))...> found{};
    ((type == type_of<Types>() ? void(found = body(Types{})) : void()), ...);
    return found;
}

template <int N> INLINE Vec<float, N> decode(const BFloat* from) {
    return (Vec<float, N>)(cast<uint32_t>(load<uint16_t, N>(&from->bits)) << 16);
}

template <int N> INLINE Vec<float, N> decode(const Half* from) {
    const Vec<uint16_t, N> half = load<uint16_t, N>(&from->bits);
#ifdef FASTNN_AVX
    if constexpr (N == 16) return _mm512_cvtph_ps((__m256i)half);
    else if constexpr (N == 8) return _mm256_cvtph_ps((__m128i)half);
    else return reinterpret<Vec<float, N>>(_mm_cvtph_ps(reinterpret<__m128i>(half)));
#elif defined(__aarch64__)
    return reinterpret<Vec<float, N>>(vcvt_f32_f16(reinterpret<float16x4_t>(half)));
#else
    const auto bits = (Mask<float>)cast<uint32_t>(reinterpret<Vec<uint16_t, 4>>(half));
    const Mask<float> size = bits & 0x7fff;
    const Mask<float> normal = ((size << 13) + ((127 - 15) << 23)) | ((size >= 0x7c00) & 0x7f800000);
    const auto subnormal = (Mask<float>)(cast<float>(size) * 0x1p-24f);
    const auto sign = (Bits<float>)(bits ^ size) << 16;
    return reinterpret<Vec<float, N>>((Bits<float>)(size < 0x400 ? subnormal : normal) | sign);
#endif
}

// The low halves of the lanes, whose high halves are zero.
INLINE Vec<uint16_t, lanes<float>> pack(Bits<float> v) {
#ifdef FASTNN_AVX512
    return (Vec<uint16_t, 16>)_mm512_cvtepi32_epi16((__m512i)v);
#elif defined(FASTNN_AVX2)
    return (Vec<uint16_t, 8>)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                                              _mm256_extracti128_si256((__m256i)v, 1));
#else
    return cast<uint16_t>(v);
#endif
}

// Both encoders round to nearest, ties to even.
INLINE Vec<uint16_t, lanes<float>> encode(BFloat, Vec<float> v) {
    const auto bits = (Bits<float>)v;
    return pack((v == v ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16);
}

INLINE Vec<uint16_t, lanes<float>> encode(Half, Vec<float> v) {
#ifdef FASTNN_AVX
    return (Vec<uint16_t, lanes<float>>)X86(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return (Vec<uint16_t, 4>)vcvt_f16_f32((float32x4_t)v);
#else
    const Vec<float> size = magnitude(v);
    const auto bits = (Bits<float>)size;
    const Bits<float> normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    // The spacing of floats next to 0.5 is that of subnormal halves, so the addition rounds.
    const Bits<float> subnormal = (Bits<float>)(size + 0.5f) - (Bits<float>)splat(0.5f);
    const Bits<float> special = 0x7c00 | ((Bits<float>)(v != v) & 0x200);
    return pack((size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : special) | ((Bits<float>)v ^ bits) >> 16);
#endif
}

// One vector of T from as many elements of type S.
template <class T, class S> INLINE Vec<T> load_as(const S* from) {
    constexpr int N = lanes<T>;
    if constexpr (same<S, T>) return load(from);
    else if constexpr (same<S, Bool>) return load_as<T>(&from->byte) != 0 ? splat<T>(1) : Vec<T>{};
    else if constexpr (is_half<S>) return cast<T>(decode<N>(from));
    else if constexpr (is_floating<T> && sizeof(S) < 4) return cast<T>(cast<int32_t>(load<S, N>(from)));
    else return cast<T>(load<S, N>(from));
}

template <class D, class V> INLINE void store_as(D* to, V v) {
    if constexpr (same<D, Extended>) {
        *to = v;
    } else if constexpr (same<D, Bool>) {
        store(to, cast<uint8_t>((v != 0) & 1));
    } else if constexpr (is_half<D> && same<V, Vec<double>>) {
        // Round to odd on the way through float, so that the value is rounded only once.
        constexpr uint64_t lost = (1 << (MANTISSA_BITS<double> - MANTISSA_BITS<float>)) - 1;
        const auto bits = (Bits<double>)v;
        const auto odd = (Vec<double>)((bits | ((bits & lost) + lost)) & ~lost);
        store(to, reinterpret<Vec<uint16_t, lanes<double>>>(encode(D{}, reinterpret<Vec<float>>(cast<float>(odd)))));
    } else if constexpr (is_half<D>) {
        store(to, encode(D{}, v));
    } else if constexpr (sizeof(D) < 4 && is_floating<LaneOf<V>>) {
        store(to, cast<D>(cast<int32_t>(v)));
    } else {
        store(to, cast<D>(v));
    }
}

}  // namespace fastnn
