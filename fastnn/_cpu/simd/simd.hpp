// One vector type for every instruction set, on the vector extensions of GCC and Clang.
#pragma once

#include <algorithm>
#include <array>
#include <cfenv>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "extended.hpp"

#if defined(__SSE2__)
// GCC 12 warns of the undefined vectors in its own AVX-512 header (its bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define NOT_INLINED __attribute__((noinline))

namespace fastnn {

// The build says which width it means, so that no instruction set can fall back to another's code unnoticed.
#if FASTNN_VECTOR_BYTES == 64 && defined(__AVX512BW__)
#define FASTNN_AVX512
#define FASTNN_AVX  // either of the two
#define X86(intrinsic) _mm512_##intrinsic
#elif FASTNN_VECTOR_BYTES == 32 && defined(__AVX2__)
#define FASTNN_AVX2
#define FASTNN_AVX
#define X86(intrinsic) _mm256_##intrinsic
#elif FASTNN_VECTOR_BYTES != 16
#error "there is no code for this vector width, or the compiler's flags do not allow it"
#elif defined(__SSE2__)
#define X86(intrinsic) _mm_##intrinsic
#endif
constexpr int VECTOR_BYTES = FASTNN_VECTOR_BYTES;
constexpr bool IS_AVX512 = VECTOR_BYTES == 64;
static_assert(VECTOR_BYTES <= 64, "buffers have a cache line of slack, and copy_short moves less than one");

using Index = int32_t;  // of an element within a tile

template <class T> constexpr int lanes = same<T, Extended> ? 1 : VECTOR_BYTES / sizeof(T);

template <class T, int N> struct VectorOf {
    typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <> struct VectorOf<Extended, 1> {
    using type = Extended;
};
template <class T, int N = lanes<T>> using Vec = typename VectorOf<T, N>::type;

template <class V> using LaneOf = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V> constexpr int width_of = sizeof(V) / sizeof(LaneOf<V>);

// A comparison gives a Mask: all ones in the lanes where it holds.
template <class T> using Mask = Vec<Int<T>>;
template <class T> using Bits = Vec<UInt<T>>;

// The same bits as another type, cut short or padded with zeros.
template <class To, class From> INLINE To reinterpret(From from) {
#if defined(__x86_64__)
    if constexpr (sizeof(To) == 16 && sizeof(From) < 16)  // GCC would go through the stack, and stall there
        return (To)_mm_cvtsi64_si128(reinterpret<int64_t>(from));
#endif
    To to{};
    std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
    return to;
}

template <class V> INLINE auto bits_of(V v) { return (Bits<LaneOf<V>>)v; }
template <class T> INLINE Vec<T> from_bits(Bits<T> bits) { return (Vec<T>)bits; }

template <class T> INLINE Vec<T> splat(T value) { return value - Vec<T>{}; }

template <class T, class Lane, size_t... I> INLINE auto build(Lane lane, std::index_sequence<I...>) {
    return Vec<T, sizeof...(I)>{T(lane(int(I)))...};
}
// The vector whose lane i is lane(i).
template <class T, int N = lanes<T>, class Lane> INLINE Vec<T, N> build(Lane lane) {
    return build<T>(lane, std::make_index_sequence<N>{});
}
template <class T> INLINE Vec<T> lane_numbers() {
    return build<T>([](int i) { return i; });
}
template <class T> INLINE Mask<T> first_lanes(int count) { return lane_numbers<Int<T>>() < Int<T>(count); }

// Not by memcpy, after which GCC takes a vector for a wide integer, and moves it through the stack.
template <class V> struct __attribute__((packed, may_alias)) Unaligned {
    V value;
};
template <class T, int N = lanes<T>> INLINE Vec<T, N> load(const T* from) {
    return ((const Unaligned<Vec<T, N>>*)from)->value;
}
template <class T, class V> INLINE void store(T* to, V v) { ((Unaligned<V>*)to)->value = v; }

// Bytes between a prefetch and its use, which a few streams share. The CPUs with AVX-512 have more of them in flight.
constexpr int AHEAD = IS_AVX512 ? 8192 : 2048;

// Asks for the cache line `bytes` beyond an address. It need not exist.
INLINE void prefetch(const void* address, int64_t bytes = 0) {
    __builtin_prefetch((const void*)(uintptr_t(address) + bytes));
}
// The same for each line of so many elements. One that is left out stalls the whole stream.
template <class T> INLINE void prefetch_all(const T* first, int count, int64_t bytes = 0) {
    unrolled((count * sizeof(T) + 63) / 64, [&](int line) INLINED { prefetch(first, bytes + 64 * line); });
}

INLINE uint64_t first_bytes(size_t count) { return (uint64_t(1) << count) - 1; }  // as a mask, for fewer than 64

// Copies fewer than 64 bytes without a call to the C library.
INLINE void copy_short(void* to, const void* from, size_t bytes) {
    size_t done = 0;
#pragma GCC unroll 6
    for (size_t piece = 32; piece; piece /= 2) {
        if (!(bytes & piece)) continue;
        std::memcpy((char*)to + done, (const char*)from + done, piece);
        done += piece;
    }
}

// Where a row primitive reads and writes: a whole vector, or the part that ends the row.
struct Whole {
    int64_t offset;
    template <class T> INLINE Vec<T> operator()(const T* row) const { return load(row + offset); }
    template <class T> INLINE void put(T* row, Vec<T> v) const { store(row + offset, v); }
};
struct Part {
    int64_t offset;
    int count;
    // It reads no further than `count` elements, and the other lanes are zero.
    template <class T> INLINE Vec<T> operator()(const T* row) const {
#ifdef FASTNN_AVX512
        if constexpr (lanes<T> > 1)
            return (Vec<T>)_mm512_maskz_loadu_epi8(first_bytes(count * sizeof(T)), row + offset);
#elif defined(FASTNN_AVX2)
        if constexpr (sizeof(T) == 4 || sizeof(T) == 8)
            return (Vec<T>)_mm256_maskload_ps((const float*)(row + offset), (__m256i)first_lanes<T>(count));
#endif
        T padded[64 / sizeof(T)] = {};
        copy_short(padded, row + offset, count * sizeof(T));
        return load(padded);
    }
    template <class T> INLINE void put(T* row, Vec<T> v) const {
#ifdef FASTNN_AVX512
        if constexpr (lanes<T> > 1)
            return _mm512_mask_storeu_epi8(row + offset, first_bytes(count * sizeof(T)), (__m512i)v);
#endif
        T spilled[64 / sizeof(T)];
        store(spilled, v);
        copy_short(row + offset, spilled, count * sizeof(T));
    }
};

template <class T, class Body> INLINE void for_each_vector(int64_t count, Body body) {
    int64_t i = 0;
    for (; i + 2 * lanes<T> <= count; i += 2 * lanes<T>) body(Whole{i}), body(Whole{i + lanes<T>});
    if (i + lanes<T> <= count) body(Whole{i}), i += lanes<T>;
    if (i < count) body(Part{i, int(count - i)});
}

// The same for a long row that streams from `input` to `output`, after a head that aligns the stores.
// The head is a multiple of STEP.
template <class T, int STEP = 1, class Body>
INLINE void stream_vectors(const T* output, const void* input, int64_t count, Body body) {
    constexpr int LINE = 64 / sizeof(T);
    int64_t i = std::min<int64_t>(-uintptr_t(output) % sizeof(Vec<T>) / sizeof(T) / STEP * STEP, count);
    if (i) body(Part{0, int(i)});
    for (; i + LINE <= count; i += LINE) {
        prefetch(input, i * sizeof(T) + AHEAD / 2);
        if (!IS_AVX512) prefetch(output + i, AHEAD / 2);  // Zen 5 is quicker without
        unrolled(LINE / lanes<T>, [&](int v) INLINED { body(Whole{i + v * lanes<T>}); });
    }
    for (; i + lanes<T> <= count; i += lanes<T>) body(Whole{i});
    if (i < count) body(Part{i, int(count - i)});
}

template <int N> using Constant = std::integral_constant<int, N>;

// Calls body with `value`, from N to MOST, as a compile-time constant.
template <int MOST, int N = 1, class Body> INLINE void with_constant(int64_t value, Body body) {
    if constexpr (N == MOST) body(Constant<N>{});
    else if (value == N) body(Constant<N>{});
    else with_constant<MOST, N + 1>(value, body);
}

// The same for a number of taps, which stays a variable if it is larger.
template <int MOST, class Body> INLINE void with_taps(int taps, Body body) {
    if (taps > MOST) body(taps);
    else with_constant<MOST>(taps, body);
}

// Converts each lane. GCC widens by halves unless it is given the instruction.
template <class To, class V> INLINE Vec<To, width_of<V>> cast(V v) {
    using From [[maybe_unused]] = LaneOf<V>;
    using Result = Vec<To, width_of<V>>;
#ifdef FASTNN_AVX
    if constexpr (sizeof(Result) >= 16 && sizeof(From) < sizeof(To)) {
        const auto narrow = reinterpret<Vec<long long, std::max<int>(sizeof v / 8, 2)>>(v);
        if constexpr (same<From, float> && same<To, double>) return (Result)X86(cvtps_pd)((Vec<float, lanes<double>>)v);
        if constexpr (same<From, int32_t> && same<To, double>) return (Result)X86(cvtepi32_pd)(narrow);
        if constexpr (std::is_integral_v<From> && std::is_integral_v<To>) {
#define WIDEN(prefix, bytes, from, to)                                                         \
    if constexpr (sizeof(Result) == bytes && 8 * sizeof(From) == from && 8 * sizeof(To) == to) \
        return (Result)(std::is_signed_v<From> ? prefix##_cvtepi##from##_epi##to(narrow)       \
                                               : prefix##_cvtepu##from##_epi##to(narrow));
#define WIDEN_TO(from, to) WIDEN(_mm, 16, from, to) WIDEN(_mm256, 32, from, to) WIDEN(_mm512, 64, from, to)
            WIDEN_TO(8, 16) WIDEN_TO(8, 32) WIDEN_TO(8, 64) WIDEN_TO(16, 32) WIDEN_TO(16, 64) WIDEN_TO(32, 64)
#undef WIDEN_TO
#undef WIDEN
        }
    }
#elif defined(__SSE2__)
    if constexpr (same<From, float> && same<Result, Vec<double>>) return _mm_cvtps_pd(reinterpret<__m128>(v));
    if constexpr (std::is_integral_v<From> && std::is_integral_v<To> && sizeof(From) < sizeof(To) &&
                  sizeof(Result) <= 16) {
        // Interleave with the sign until the lanes are wide enough.
        __m128i wide = reinterpret<__m128i>(v);
        const __m128i zero{};
        constexpr bool sign = std::is_signed_v<From>;
        if (sizeof(From) == 1) wide = _mm_unpacklo_epi8(wide, sign ? _mm_cmplt_epi8(wide, zero) : zero);
        if (sizeof(From) <= 2 && sizeof(To) > 2)
            wide = _mm_unpacklo_epi16(wide, sign ? _mm_cmplt_epi16(wide, zero) : zero);
        if (sizeof(To) > 4) wide = _mm_unpacklo_epi32(wide, sign ? _mm_cmplt_epi32(wide, zero) : zero);
        return reinterpret<Result>(wide);
    }
#endif
    return __builtin_convertvector(v, Result);
}

// a * b + c. The build turns contraction off, so that every copy of a loop rounds alike.
template <class V> INLINE V mul_add(V a, V b, V c) {
#ifdef FASTNN_AVX
    if constexpr (same<V, Vec<float>>) return X86(fmadd_ps)(a, b, c);
    if constexpr (same<V, Vec<double>>) return X86(fmadd_pd)(a, b, c);
#elif defined(__aarch64__)
    if constexpr (same<V, Vec<float>>) return (V)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
    if constexpr (same<V, Vec<double>>) return (V)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
#endif
    return a * b + c;
}

template <class V> INLINE V square_root(V v) {
#ifdef X86
    if constexpr (same<V, Vec<float>>) return X86(sqrt_ps)(v);
    else return X86(sqrt_pd)(v);
#elif defined(__aarch64__)
    if constexpr (same<V, Vec<float>>) return (V)vsqrtq_f32((float32x4_t)v);
    else return (V)vsqrtq_f64((float64x2_t)v);
#else
    return build<LaneOf<V>>([&](int i) { return __builtin_sqrt(v[i]); });
#endif
}

// A GPU has quicker forms of these. The rough ones need only 36 bits.
INLINE Vec<double> quotient(Vec<double> a, Vec<double> b) { return a / b; }
INLINE Vec<double> rough_inverse(Vec<double> v) { return 1 / v; }
INLINE Vec<double> rough_root(Vec<double> v) { return square_root(v); }

// 1 / sqrt(v) to 11 bits or better.
INLINE Vec<float> estimate_inverse_root(Vec<float> v) {
#ifdef FASTNN_AVX512
    return _mm512_rsqrt14_ps(v);
#elif defined(X86)
    return X86(rsqrt_ps)(v);
#elif defined(__aarch64__)
    const float32x4_t rough = vrsqrteq_f32((float32x4_t)v);
    return (Vec<float>)(rough * vrsqrtsq_f32((float32x4_t)v * rough, rough));
#else
    return 1 / square_root(v);
#endif
}

// Whether the top bit of any lane is set.
template <class M> INLINE bool any(M mask) {
#ifdef FASTNN_AVX512
    return sizeof(LaneOf<M>) == 4 ? _mm512_movepi32_mask((__m512i)mask) : _mm512_movepi64_mask((__m512i)mask);
#elif defined(X86)
    return sizeof(LaneOf<M>) == 4 ? X86(movemask_ps)((Vec<float>)mask) : X86(movemask_pd)((Vec<double>)mask);
#else
    const auto halves = (Vec<uint64_t>)(mask < 0);
    return halves[0] | halves[1];
#endif
}

template <class M> INLINE M opposite(M mask) { return ~mask; }

// mask ? a : b, where GCC would first compare a combined mask with zero.
template <class M, class V> INLINE V select(M mask, V a, V b) {
#ifdef FASTNN_AVX512
    return (V)(mask ? (M)a : (M)b);
#elif defined(FASTNN_AVX2)
    asm("vblendvps %3, %1, %2, %0" : "=x"(a) : "xm"(a), "x"(b), "x"(mask));
    return a;
#else
    return (V)(((M)a & mask) | ((M)b & ~mask));
#endif
}

// a > b, for signed integers. SSE2 cannot compare 64 bits, and GCC would branch on each lane. So would a `?:` on the
// result, which `select` does not.
template <class V> INLINE V exceeds(V a, V b) {
#if defined(__SSE2__) && !defined(__SSE4_2__)
    if constexpr (sizeof(LaneOf<V>) == 8) {
        const auto difference = (V)((Bits<double>)b - (Bits<double>)a);
        return (difference ^ ((a ^ b) & (difference ^ b))) >> 63;
    }
#endif
    return a > b;
}

// A NaN. With AVX-512, GCC would make it anew each time, by an instruction that waits for its register's last result.
template <class V> INLINE V all_ones() {
    auto ones = ~Mask<LaneOf<V>>{};
#ifdef FASTNN_AVX512
    asm("" : "+v"(ones));
#endif
    return (V)ones;
}

// v, with NaN in the lanes of the mask.
template <class V, class M> INLINE V nan_where(M mask, V v) {
    return IS_AVX512 ? select(mask, all_ones<V>(), v) : (V)((M)v | mask);
}

template <class V, class M> INLINE V zero_unless(M mask, V v) {
    return IS_AVX512 ? select(mask, v, V{}) : (V)((M)v & mask);
}

// The larger (or smaller) of each pair of lanes, and b where either is NaN, as x86 has it.
template <bool LARGER, class V> INLINE V bound(V a, V b) {
#ifdef X86
    if constexpr (same<V, Vec<float>>) return LARGER ? X86(max_ps)(a, b) : X86(min_ps)(a, b);
    if constexpr (same<V, Vec<double>>) return LARGER ? X86(max_pd)(a, b) : X86(min_pd)(a, b);
#endif
    return LARGER ? (a > b ? a : b) : (a < b ? a : b);
}

// The same, but NaN where either is.
template <bool LARGER, class V> INLINE V extreme(V a, V b) {
#ifdef FASTNN_AVX512
    if constexpr (same<V, Vec<float>>) {
        const __mmask16 is_number = _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q);
        const V nan = all_ones<V>();
        return LARGER ? _mm512_mask_max_ps(nan, is_number, a, b) : _mm512_mask_min_ps(nan, is_number, a, b);
    }
#endif
    if constexpr (std::is_integral_v<LaneOf<V>>) return bound<LARGER>(a, b);
    else return nan_where(a != a, bound<LARGER>(a, b));
}

// Lane i is lane order(i) of a and then b.
template <class V, class Order> INLINE V shuffle(V a, V b, Order order) {
    constexpr int N = width_of<V>;
#ifdef __clang__
    return build<LaneOf<V>, N>([&](int i) INLINED { return (order(i) < N ? a : b)[order(i) % N]; });
#else
    return __builtin_shuffle(a, b, build<Int<LaneOf<V>>, N>(order));
#endif
}

// Lane i is lane order[i] of v, for lanes of 32 bits.
template <class V> INLINE V permuted(V v, Vec<int> order) {
#ifdef FASTNN_AVX512
    return (V)_mm512_permutexvar_ps((__m512i)order, (__m512)v);
#elif defined(FASTNN_AVX2)
    return (V)_mm256_permutevar8x32_ps((__m256)v, (__m256i)order);
#else
    return build<LaneOf<V>>([&](int i) INLINED { return v[order[i]]; });
#endif
}

// Packs the lanes of the mask, of 32 or 64 bits, and returns their number. It may write a whole vector.
template <class T> INLINE int store_where(T* to, Vec<T> v, Mask<T> mask) {
#ifdef FASTNN_AVX512
    const unsigned bits = _mm512_movepi32_mask((__m512i)mask);
    store(to, _mm512_mask_compress_epi32((__m512i)v, bits, (__m512i)v));
    return __builtin_popcount(bits) / (sizeof(T) / 4);
#elif defined(FASTNN_AVX2)
    static constexpr auto ORDERS = [] {
        std::array<std::array<uint8_t, 8>, 256> orders{};
        for (int bits = 0; bits < 256; bits++)
            for (int lane = 0, count = 0; lane < 8; lane++)
                if (bits >> lane & 1) orders[bits][count++] = lane;
        return orders;
    }();
    const unsigned bits = _mm256_movemask_ps((__m256)mask);
    store(to, permuted((Vec<int>)v, cast<int>(load<uint8_t, 8>(ORDERS[bits].data()))));
    return __builtin_popcount(bits) / (sizeof(T) / 4);
#else
    int count = 0;
    unrolled(lanes<T>, [&](int lane) INLINED { to[count] = v[lane], count -= mask[lane]; });
    return count;
#endif
}

template <class V> INLINE V magnitude(V v) { return (V)((Bits<LaneOf<V>>)v << 1 >> 1); }
template <class V> INLINE auto is_finite(V v) { return v - v == 0; }

// The CPU's own flags tell whether finite values have taken a step out of its range, since the last look. NaN and inf
// raise neither FE_OVERFLOW nor FE_UNDERFLOW.
inline bool has_left_range(int flags) {
    const bool left = std::fetestexcept(flags);
    if (left) std::feclearexcept(FE_OVERFLOW | FE_UNDERFLOW);
    return left;
}

}  // namespace fastnn
