// Arrays as kernels see them: elements numbered in C order, read and written in packs of any type.
//
// Every kernel is compiled with ELEMENT set to the type of its large arrays. A pack is then 16 bytes.
// With ELEMENT set to Any, it takes each array's type from a Format instead.
// With STRIDED it takes the strides from there too; without, every array is dense and starts on a pack.
#pragma once

#include "indexing.cuh"
#include "intrinsics.cuh"

struct Any {};

// Rounds to odd, so that a further rounding to fewer digits gives what a single one would.
INLINE float round_to_odd(double value) {
    constexpr i64 lost = (1 << 29) - 1;
    const i64 bits = __double_as_longlong(value);
    return float(__longlong_as_double((bits | ((bits & lost) + lost)) & ~lost));
}

template <class To, class From> INLINE To convert(From value) {
    if constexpr (same<To, From>) {
        return value;
    } else if constexpr (same<From, Bool>) {
        return convert<To>(int(value.byte != 0));
    } else if constexpr (same<From, Half>) {
        return convert<To>(half_to_float(value.bits));
    } else if constexpr (same<From, BFloat>) {
        return convert<To>(__uint_as_float(unsigned(value.bits) << 16));
    } else if constexpr (is_complex<From>) {
        if constexpr (is_complex<To>) return {decltype(To::real)(value.real), decltype(To::real)(value.imag)};
        else if constexpr (same<To, Bool>) return {value.real != 0 || value.imag != 0};
        else return convert<To>(value.real);
    } else if constexpr (is_complex<To>) {
        return {decltype(To::real)(value), 0};
    } else if constexpr (same<To, Bool>) {
        return {value != 0};
    } else if constexpr (is_half<To> && !same<From, float>) {
        return convert<To>(round_to_odd(double(value)));
    } else if constexpr (is_half<To>) {
        return {same<To, Half> ? float_to_half(value) : float_to_bfloat(value)};
    } else {
        return To(value);
    }
}

// The value after a trip through another type.
template <class T> INLINE T rounded_to(ElementType type, T value) {
    with_type(type, [&](auto element) { value = convert<T>(convert<decltype(element)>(value)); });
    return value;
}

constexpr int PACK_BYTES = 16, ANY_PACK = 4, MOST_STRIDES = 8;
constexpr int PACK = same<ELEMENT, Any> ? ANY_PACK : PACK_BYTES / sizeof(ELEMENT);

// Adjacent elements that move in one access.
template <class S, int N> struct alignas(sizeof(S) * N < 16 ? sizeof(S) * N : 16) Aligned : Pack<S, N> {};

template <class To, class From, int N> INLINE Pack<To, N> convert_pack(const Pack<From, N>& pack) {
    Pack<To, N> converted;
    unrolled(N, [&](int i) { converted[i] = convert<To>(pack[i]); });
    return converted;
}

// Calls body with a value of type E, or for Any, of this type.
template <class E, class Body> INLINE void with_element(ElementType type, Body body) {
    if constexpr (same<E, Any>) with_type(type, body);
    else body(E{});
}

struct Format {
    ElementType type;
    Axes<MOST_STRIDES> strides;  // in elements
};

template <class E, bool HAS_STRIDES = STRIDED> struct Array {
    const void* data;
    const Format& format;

    // Items `first` to `end` - 1 of the pack at `offset`; the others are zero. A whole pack at an aligned
    // address is one access. Any other goes item by item, which changes the time and never the result.
    template <class T, int N = PACK> INLINE Pack<T, N> load(Index offset, int end = N, int first = 0) const {
        Pack<T, N> pack{};
        const auto get = [&](int i, auto& item) { pack[i] = convert<T>(item); };
        access<N>(offset, first, end, get, [&](auto whole) { pack = convert_pack<T>(whole); });
        return pack;
    }

    template <class T, int N>
    INLINE void store(Index offset, const Pack<T, N>& pack, int end = N, int first = 0) const {
        access<N>(
            offset, first, end, [&](int i, auto& item) { assign(item, pack[i]); },
            [&](auto& whole) { assign(whole, pack); });
    }

    // For an offset that is a multiple of N. With no branch, several such loads are in flight at once.
    template <class T, int N = PACK> INLINE Pack<T, N> load_whole(Index offset) const {
        if constexpr (HAS_STRIDES) return load<T, N>(offset);
        else return convert_pack<T>(Aligned<E, N>(*(const Aligned<E, N>*)((const E*)data + offset)));
    }

    template <class T, int N> INLINE void store_whole(Index offset, const Pack<T, N>& pack) const {
        if constexpr (HAS_STRIDES) store(offset, pack);
        else assign(*(Aligned<E, N>*)((E*)data + offset), pack);
    }

    template <class T> INLINE T get(Index offset) const { return load<T, 1>(offset)[0]; }
    template <class T> INLINE void set(Index offset, T value) const { store(offset, Pack<T, 1>{value}); }

  private:
    template <class S, class T> static INLINE void assign(S& item, T value) { item = convert<S>(value); }
    template <class S, class T, int N> static INLINE void assign(Aligned<S, N>& whole, Pack<T, N> pack) {
        whole = Aligned<S, N>{convert_pack<S>(pack)};
    }

    template <int N, class Single, class Whole>
    INLINE void access(Index offset, int first, int end, Single single, Whole whole) const {
        Pack<Index, N> at;
        Index start = offset, step = 1;
        bool in_one_row = true;
        if constexpr (HAS_STRIDES) {
            const auto& row = format.strides.axis[0];
            start = format.strides.offset(offset), step = row.stride;
            in_one_row =
                N == 1 || offset - row.length.quotient(offset) * Index(row.length.value) + N <= row.length.value;
        }
        unrolled(N, [&](int i) { at[i] = start + i * step; });
        if (!in_one_row) at = format.strides.template offsets<N>(offset, 1);
        with_element<E>(format.type, [&](auto element) {
            using S = decltype(element);
            S* items = (S*)data;
            if constexpr (N > 1)
                if (in_one_row && step == 1 && end - first == N && u64(items + start) % alignof(Aligned<S, N>) == 0)
                    return whole(*(Aligned<S, N>*)(items + start));
            unrolled(N, [&](int i) {
                if (first <= i && i < end) single(i, items[at[i]]);
            });
        });
    }
};

// A kernel takes its arrays' addresses, and then one struct, which holds their formats.
#define ARRAY(name) \
    const Array<ELEMENT> name { name##_data, p.name }
