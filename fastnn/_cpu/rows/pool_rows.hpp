// Pooling along one axis of a packed (outer, length, inner) block: output i folds items first[i] to last[i].
// Blocks that are written here have a vector of slack at their end.
#pragma once

#include "simd.hpp"

namespace fastnn {

struct Pass {
    int64_t outer, length, inner, outputs;
    const int32_t *first, *last;
};

// A tap is one item of each lane's cell. It reads a block, knows its offsets there, and can blank
// the lanes whose cells have run out of items (those repeat their last item).

// Lanes run along `inner`.
template <class T> struct AdjacentTap {
    int64_t offset;
    template <class U> INLINE Vec<U> operator()(const U* block) const { return load(block + offset); }
    INLINE Mask<T> offsets() const { return lane_numbers<Int<T>>() + Int<T>(offset); }
    INLINE Vec<T> live(Vec<T> v) const { return v; }
};

// Lanes run across cells, because `inner` is shorter than a vector.
template <class T> struct GatheredTap {
    int64_t row;
    Mask<T> index, alive;
    template <class U> INLINE Vec<U> operator()(const U* block) const {
        return build<U>([&](int i) INLINED { return block[row + index[i]]; });
    }
    INLINE Mask<T> offsets() const { return index + Int<T>(row); }
    INLINE Vec<T> live(Vec<T> v) const { return (Vec<T>)((Mask<T>)v & alive); }
};

#ifdef __AVX2__
// The same from two loads and two permutes, where each half of the lanes reads within eight elements.
template <class T> struct PermutedTap : GatheredTap<T> {
    int32_t low, high;
    Mask<T> order;

    bool prepare() {
        const Mask<T> index = this->index;
        low = std::min({index[0], index[1], index[2], index[3]});
        high = std::min({index[4], index[5], index[6], index[7]});
        order = index - (first_lanes<T>(4) ? splat(low) : splat(high));
        return !_mm256_movemask_epi8((__m256i)(order > 7));
    }
    template <class U> INLINE Vec<U> operator()(const U* block) const {
        const auto pick = [&](int32_t start) INLINED {
            return _mm256_permutevar8x32_ps((__m256)load(block + this->row + start), (__m256i)order);
        };
        return (Vec<U>)_mm256_blend_ps(pick(low), pick(high), 0xf0);
    }
};
#endif

// Each fold turns tap(0) to tap(taps - 1) into one vector of output.

template <class T> struct Maximum {
    T* to;
    const T* from;
    template <class Taps> INLINE void operator()(int64_t at, int taps, Taps tap) const {
        Vec<T> best = tap(0)(from);
        for (int k = 1; k < taps; k++) best = extreme<true>(tap(k)(from), best);
        store(to + at, best);
    }
};

// Keeps the first maximum or NaN and where it came from: its offset, or what an earlier pass noted for it.
template <class T, bool NOTED> struct FirstMaximum {
    T* to;
    const T* from;
    Int<T>* origins_to;
    const Int<T>* origins_from;
    template <class Taps> INLINE void operator()(int64_t at, int taps, Taps tap) const {
        const auto origin_of = [&](int k) INLINED { return NOTED ? tap(k)(origins_from) : tap(k).offsets(); };
        Vec<T> best = tap(0)(from);
        Mask<T> origin = origin_of(0);
        for (int k = 1; k < taps; k++) {
            const Vec<T> v = tap(k)(from);
            const auto better = ~(v <= best) & (best == best);
            best = better ? v : best;
            origin = better ? origin_of(k) : origin;
        }
        store(to + at, best);
        store(origins_to + at, origin);
    }
};

// A long cell carries each addition's rounding error into the next (Kahan's method).
template <class T, bool COMPENSATED> struct Total {
    T* to;
    const T* from;
    template <class Taps> INLINE void operator()(int64_t at, int taps, Taps tap) const {
        Vec<T> sum = tap(0)(from), error{};
        for (int k = 1; k < taps; k++) {
            const Vec<T> term = tap(k).live(tap(k)(from)) - error, next = sum + term;
            if constexpr (COMPENSATED) error = is_finite(next) ? (next - sum) - term : Vec<T>{};
            sum = next;
        }
        store(to + at, sum);
    }
};

constexpr int UNROLLED_TAPS = 4;

// Calls body with the number of taps, as a constant if it is small.
template <class Body> INLINE void with_taps(int taps, Body body) {
    if (taps > UNROLLED_TAPS) body(taps);
    else with_constant<UNROLLED_TAPS>(taps, body);
}

template <class T, class Fold> void fold_long_inner(const Pass p, const Fold fold) {
    for (int64_t row = 0, at = 0; row < p.outer; row++) {
        for (int64_t cell = 0; cell < p.outputs; cell++, at += p.inner) {
            const int64_t start = (row * p.length + p.first[cell]) * p.inner;
            with_taps(p.last[cell] - p.first[cell] + 1, [&](auto taps) INLINED {
                for (int64_t next = 0; next < p.inner; next += lanes<T>) {
                    const int64_t i = std::min(next, p.inner - lanes<T>);  // the last vector overlaps the one before
                    fold(at + i, taps, [&](int k) INLINED { return AdjacentTap<T>{start + k * p.inner + i}; });
                }
            });
        }
    }
}

// Works out one vector's indices, then uses them on every row.
template <class T, class Fold> void fold_short_inner(const Pass p, const Fold fold) {
    const int64_t line = p.outputs * p.inner, pitch = p.length * p.inner;
    for (int64_t next = 0; next < line; next += lanes<T>) {
        const int64_t at = std::max<int64_t>(0, std::min(next, line - lanes<T>));
        Int<T> firsts[lanes<T>], lasts[lanes<T>];
        int taps = 1;
        for (int i = 0, cell = int(at) / int(p.inner), within = at - cell * p.inner; i < lanes<T>; i++) {
            firsts[i] = p.first[cell] * p.inner + within;
            lasts[i] = p.last[cell] * p.inner + within;
            taps = std::max(taps, p.last[cell] - p.first[cell] + 1);
            if (at + i + 1 < line && ++within == p.inner) within = 0, cell++;
        }
        const Mask<T> first = load(firsts), last = load(lasts);
        const auto gathered = [&](int64_t row, int k) INLINED {
            const Mask<T> index = first + Int<T>(k * p.inner), alive = index <= last;
            return GatheredTap<T>{row * pitch, alive ? index : last, alive};
        };

        int64_t row = 0;
#ifdef __AVX2__
        if constexpr (sizeof(T) == 4) {
            PermutedTap<T> permuted[UNROLLED_TAPS];
            bool near = taps <= UNROLLED_TAPS && p.outer > 2;
            int64_t reach = 0;
            for (int k = 0; near && k < taps; k++) {
                static_cast<GatheredTap<T>&>(permuted[k]) = gathered(0, k);
                near = permuted[k].prepare();
                reach = std::max<int64_t>({reach, permuted[k].low + 8, permuted[k].high + 8});
            }
            if (near) with_constant<UNROLLED_TAPS>(taps, [&](auto constant) INLINED {
                for (; row < p.outer && row * pitch + reach <= p.outer * pitch; row++)
                    fold(row * line + at, constant, [&](int k) INLINED {
                        PermutedTap<T> tap = permuted[k];
                        tap.row = row * pitch;
                        return tap;
                    });
            });
        }
#endif
        for (; row < p.outer; row++) fold(row * line + at, taps, [&](int k) INLINED { return gathered(row, k); });
    }
}

template <class T, class Fold> void fold_cells(const Pass& p, Fold fold) {
    if (p.inner >= lanes<T>) fold_long_inner<T>(p, fold);
    else fold_short_inner<T>(p, fold);
}

template <class T> void pool_maximum(T* to, const T* from, const Pass& p) { fold_cells<T>(p, Maximum<T>{to, from}); }

// Origins are integers as wide as T. `origins_from` is null in the first pass.
template <class T> void pool_first_maximum(T* to, const T* from, void* origins_to, const void* origins_from, const Pass& p) {
    if (origins_from) fold_cells<T>(p, FirstMaximum<T, true>{to, from, (Int<T>*)origins_to, (const Int<T>*)origins_from});
    else fold_cells<T>(p, FirstMaximum<T, false>{to, from, (Int<T>*)origins_to, nullptr});
}

template <class T> void pool_total(T* to, const T* from, const Pass& p, bool compensated) {
    if (compensated) fold_cells<T>(p, Total<T, true>{to, from});
    else fold_cells<T>(p, Total<T, false>{to, from});
}

template <class T> void multiply_row(T* to, const T* from, T factor, int64_t count) {
    for_each_vector<T>(count, [&](auto at) INLINED { at.put(to, at(from) * factor); });
}

// Returns whether every quotient is finite.
template <class T> bool divide_rows(T* to, const T* from, const T* divisors, int64_t count) {
    FiniteCheck<T> check;
    for_each_vector<T>(count, [&](auto at) INLINED {
        const Vec<T> quotient = at(from) / at(divisors);
        check.see(at.live(quotient));
        at.put(to, quotient);
    });
    return check.passed();
}

// Adds each share to the total that its origin (of 64 bits if `wide`, else 32) names, counted from `start`.
// Origins outside the `size` totals go to one more that nobody reads, which saves a branch.
template <class T>
void add_shares(T* totals, int64_t start, int64_t size, const void* origins, bool wide, const T* shares, int64_t first, int64_t count, int64_t step) {
    const auto add = [=](auto* typed) INLINED {
        for (int64_t i = first; i < first + count * step; i += step) totals[std::min<uint64_t>(typed[i] - start, size)] += shares[i];
    };
    if (wide) add((const int64_t*)origins);
    else add((const int32_t*)origins);
}

}  // namespace fastnn
