// Pooling along one axis of a packed (outer, length, inner) block: output i folds items first[i] to last[i].
// Blocks that are written here have a vector of slack at their end.
#pragma once

#include "simd.hpp"

namespace fastnn {

// Memory that will be wanted soon. Passes that work in cache prefetch a line of it for each vector.
struct Backlog {
    uintptr_t next, end;
    INLINE void work_off() {
        if (next < end) prefetch((const void*)next), next += 64;
    }
};

struct Pass {
    int64_t outer, length, inner, outputs;
    const int32_t *first, *last;
    Backlog* backlog;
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

    INLINE bool prepare(GatheredTap<T> tap) {
        static_cast<GatheredTap<T>&>(*this) = tap;
        Mask<T> least = extreme<false>(tap.index, (Mask<T>)_mm256_shuffle_epi32((__m256i)tap.index, 0x4e));
        least = extreme<false>(least, (Mask<T>)_mm256_shuffle_epi32((__m256i)least, 0xb1));  // of each half
        low = least[0], high = least[4], order = tap.index - least;
        return !_mm256_movemask_epi8((__m256i)(order > 7));
    }
    INLINE PermutedTap in_row(int64_t start) const { return {{start, this->index, this->alive}, low, high, order}; }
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
    Backlog backlog = *p.backlog;
    for (int64_t row = 0, at = 0; row < p.outer; row++) {
        for (int64_t cell = 0; cell < p.outputs; cell++, at += p.inner) {
            const int64_t start = (row * p.length + p.first[cell]) * p.inner;
            with_taps(p.last[cell] - p.first[cell] + 1, [&](auto taps) INLINED {
                const auto fold_at = [&](int64_t i) INLINED {
                    fold(at + i, taps, [&](int k) INLINED { return AdjacentTap<T>{start + k * p.inner + i}; });
                };
                int64_t i = 0;
                for (; i + 2 * lanes<T> <= p.inner; i += 2 * lanes<T>) {
                    backlog.work_off();
                    prefetch(fold.to + at + i, 1024);
                    fold_at(i), fold_at(i + lanes<T>);
                }
                for (; i < p.inner; i += lanes<T>) fold_at(std::min(i, p.inner - lanes<T>));  // the last one overlaps
            });
        }
    }
    *p.backlog = backlog;
}

// Works out one vector's indices, then uses them on every row.
template <class T, class Fold> void fold_short_inner(const Pass p, const Fold fold) {
    const int64_t line = p.outputs * p.inner, pitch = p.length * p.inner;
    Backlog backlog = *p.backlog;
    for (int64_t next = 0; next < line; next += lanes<T>) {
        const int64_t at = std::max<int64_t>(0, std::min(next, line - lanes<T>));
        // Lane i has element at + i of the line. The division is exact in float32, for numbers this small.
        const Mask<T> element = extreme<false>(lane_numbers<Int<T>>() + Int<T>(at), splat<Int<T>>(line - 1));
        const Mask<T> cell = cast<Int<T>>((cast<float>(element) + 0.5f) / float(p.inner)),
                      within = element - cell * Int<T>(p.inner);
        const auto look_up = [&](const int32_t* items) INLINED {
            return build<Int<T>>([&](int i) INLINED { return items[cell[i]]; }) * Int<T>(p.inner) + within;
        };
        const Mask<T> first = look_up(p.first), last = look_up(p.last);
        int taps = 1;
        for (int64_t c = cell[0]; c <= cell[lanes<T> - 1]; c++) taps = std::max(taps, p.last[c] - p.first[c] + 1);
        const auto gathered = [&](int64_t row, int k) INLINED {
            const Mask<T> index = first + Int<T>(k * p.inner), alive = index <= last;
            return GatheredTap<T>{row * pitch, alive ? index : last, alive};
        };

        int64_t row = 0;
#ifdef __AVX2__
        if constexpr (sizeof(T) == 4) {
            if (taps <= UNROLLED_TAPS) with_constant<UNROLLED_TAPS>(taps, [&](auto constant) INLINED {
                PermutedTap<T> permuted[constant];
                bool near = true;
                unrolled(constant, [&](int k) INLINED { near &= permuted[k].prepare(gathered(0, k)); });
                if (!near) return;
                // Rows at the end of the block go the slow way if a whole load would pass that end.
                const int64_t reach = std::max(permuted[constant - 1].low, permuted[constant - 1].high) + lanes<T>;
                for (; row < p.outer && row * pitch + reach <= p.outer * pitch; row++) {
                    backlog.work_off(), backlog.work_off();
                    fold(row * line + at, constant, [&](int k) INLINED { return permuted[k].in_row(row * pitch); });
                }
            });
        }
#endif
        for (; row < p.outer; row++) fold(row * line + at, taps, [&](int k) INLINED { return gathered(row, k); });
    }
    *p.backlog = backlog;
}

template <class T, class Fold> void fold_cells(const Pass& p, Fold fold) {
    if (p.inner >= lanes<T>) fold_long_inner<T>(p, fold);
    else fold_short_inner<T>(p, fold);
}

template <class T> void pool_maximum(T* to, const T* from, const Pass& p) { fold_cells<T>(p, Maximum<T>{to, from}); }

// Origins are integers as wide as T. `origins_from` is null in the first pass.
template <class T>
void pool_first_maximum(T* to, const T* from, void* origins_to, const void* origins_from, const Pass& p) {
    if (origins_from)
        fold_cells<T>(p, FirstMaximum<T, true>{to, from, (Int<T>*)origins_to, (const Int<T>*)origins_from});
    else fold_cells<T>(p, FirstMaximum<T, false>{to, from, (Int<T>*)origins_to, nullptr});
}

template <class T> void pool_total(T* to, const T* from, const Pass& p, bool compensated) {
    if (compensated) fold_cells<T>(p, Total<T, true>{to, from});
    else fold_cells<T>(p, Total<T, false>{to, from});
}

template <class T> void multiply_row(T* to, const T* from, T factor, int64_t count) {
    for_each_vector<T>(count, [&](auto at) INLINED { at.put(to, at(from) * factor); });
}

// Divides `rows` rows of `count` values, each by its row's factor times its column's.
// Returns whether every quotient is finite.
template <class T>
bool divide_rows(T* to, const T* from, const T* row_factors, int64_t rows, const T* factors, int64_t count) {
    FiniteCheck<T> check;
    for (int64_t row = 0; row < rows; row++, to += count, from += count) {
        const auto divide = [&, row_factor = row_factors[row]](auto at) INLINED {
            const Vec<T> quotient = at(from) / (at(factors) * row_factor);
            check.see(at.live(quotient));
            prefetch(from + at.offset, 1024), prefetch(to + at.offset, 1024);
            at.put(to, quotient);
        };
        if (count < lanes<T>) divide(Part{0, int(count)});
        else for (int64_t i = 0; i < count; i += lanes<T>) divide(Whole{std::min(i, count - lanes<T>)});
    }
    return check.passed();
}

// Adds each share to the total that its origin (of 64 bits if `wide`, else 32) names, counted from `start`.
// Origins outside the `size` totals go to one more that nobody reads, which saves a branch.
template <class T>
void add_shares(T* totals, int64_t start, int64_t size, const void* origins, bool wide, const T* shares, int64_t first,
                int64_t count, int64_t step) {
    const auto add = [=](auto* typed) INLINED {
        for (int64_t i = first; i < first + count * step; i += step)
            totals[std::min<uint64_t>(typed[i] - start, size)] += shares[i];
    };
    if (wide) add((const int64_t*)origins);
    else add((const int32_t*)origins);
}

}  // namespace fastnn
