// Pooling along one axis of a packed (outer, length, inner) block: output i folds items first[i] to last[i].
// Blocks that are written here have a vector of slack at their end.
#pragma once

#include <cfenv>

#include "transpose.hpp"

namespace fastnn {

// Memory that will be wanted soon. Passes that work in cache ask for two lines of it in every round.
struct Prefetcher {
    uintptr_t next, end;
    INLINE void advance() {
        if (next < end) prefetch((const void*)next), prefetch((const void*)next, 64), next += 128;
    }
};

struct Pass {
    int64_t outer, length, inner, outputs;
    const int32_t *first, *last;
    Prefetcher* prefetcher;
    void* spare;  // for transposed rows
    int64_t spare_bytes;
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

// Lanes run across rows, for the same reason, in a transposed copy of them.
template <class T> struct TransposedTap : AdjacentTap<T> {
    Mask<T> origins;
    INLINE Mask<T> offsets() const { return origins; }
};

// What a pass reads and writes. Only some folds have indices.
template <class T> struct Blocks {
    T* to;
    const T* from;
    Int<T>* indices_to;
    const Int<T>* indices_from;
};

// Each fold turns tap(0) to tap(taps - 1) into one vector of output.

struct Plain {
    static constexpr bool READS_INDICES = false, WRITES_INDICES = false;
};

struct Maximum : Plain {
    template <class T, class Taps> static INLINE void fold(const Blocks<T>& b, int64_t at, int taps, Taps tap) {
        Vec<T> best = tap(0)(b.from);
        for (int k = 1; k < taps; k++) best = extreme<true>(tap(k)(b.from), best);
        store(b.to + at, best);
    }
};

// Keeps the first maximum or NaN and where it came from: its offset, or what an earlier pass noted for it.
template <bool INDEXED> struct FirstMaximum {
    static constexpr bool READS_INDICES = INDEXED, WRITES_INDICES = true;
    template <class T, class Taps> static INLINE void fold(const Blocks<T>& b, int64_t at, int taps, Taps tap) {
        const auto index_of = [&](int k) INLINED { return INDEXED ? tap(k)(b.indices_from) : tap(k).offsets(); };
        Vec<T> best = tap(0)(b.from);
        Mask<T> index = index_of(0);
        for (int k = 1; k < taps; k++) {
            const Vec<T> v = tap(k)(b.from);
            const Mask<T> stays = (v <= best) | (best != best);
            best = select(stays, best, v);
            index = select(stays, index, index_of(k));
        }
        store(b.to + at, best);
        store(b.indices_to + at, index);
    }
};

// A long cell carries each addition's rounding error into the next (Kahan's method).
template <bool COMPENSATED> struct Total : Plain {
    template <class T, class Taps> static INLINE void fold(const Blocks<T>& b, int64_t at, int taps, Taps tap) {
        Vec<T> sum = tap(0)(b.from), error{};
        for (int k = 1; k < taps; k++) {
            const Vec<T> term = tap(k).live(tap(k)(b.from)) - error, next = sum + term;
            if constexpr (COMPENSATED) error = is_finite(next) ? (next - sum) - term : Vec<T>{};
            sum = next;
        }
        store(b.to + at, sum);
    }
};

constexpr int UNROLLED_TAPS = 4;

template <class Fold, class T> void fold_adjacent(const Pass p, const Blocks<T> b) {
    Prefetcher prefetcher = *p.prefetcher;
    for (int64_t row = 0, at = 0; row < p.outer; row++) {
        for (int64_t cell = 0; cell < p.outputs; cell++, at += p.inner) {
            const int64_t start = (row * p.length + p.first[cell]) * p.inner;
            with_taps<UNROLLED_TAPS>(p.last[cell] - p.first[cell] + 1, [&](auto taps) INLINED {
                const auto fold_at = [&](int64_t i) INLINED {
                    Fold::fold(b, at + i, taps, [&](int k) INLINED { return AdjacentTap<T>{start + k * p.inner + i}; });
                };
                int64_t i = 0;
                for (; i + 4 * lanes<T> <= p.inner; i += 4 * lanes<T>) {
                    prefetcher.advance();
                    prefetch(b.to + at + i, 1024), prefetch(b.to + at + i, 1088);
                    unrolled(4, [&](int v) INLINED { fold_at(i + v * lanes<T>); });
                }
#pragma GCC unroll 1
                for (; i < p.inner; i += lanes<T>) fold_at(std::min(i, p.inner - lanes<T>));  // the last one overlaps
            });
        }
    }
    *p.prefetcher = prefetcher;
}

// Two vectors' worth of rows at a time. The last rows, and the last elements of a row, overlap those before them.
template <class Fold, class T> void fold_transposed(const Pass p, const Blocks<T> b) {
    constexpr int L = lanes<T>, Q = quad<T>, ROWS = 2 * L;
    const int64_t pitch = p.length * p.inner, line = p.outputs * p.inner, room = ROWS * (pitch + line + L);
    T* const from = (T*)p.spare;
    const Blocks<T> turned{from + ROWS * pitch, from, (Int<T>*)from + room + ROWS * pitch, (Int<T>*)from + room};
    Prefetcher prefetcher = *p.prefetcher;
    for (int64_t top = 0; top < p.outer; top += ROWS) {
        const int64_t tops[2] = {std::min(top, p.outer - L), std::min(top + L, p.outer - L)};
        const auto turn = [&](T* to, const T* rows) INLINED {
            for (int64_t next = 0; next < pitch; next += Q) {
                const int64_t i = std::min(next, pitch - Q);
                prefetcher.advance();
                unrolled(2, [&](int half) INLINED {
                    load_columns(rows + tops[half] * pitch + i, pitch,
                                 [&](int c, Vec<T> v) INLINED { store(to + (i + c) * ROWS + half * L, v); });
                });
            }
        };
        const auto turn_back = [&](T* rows, const T* columns) INLINED {
            for (int first = 0; first < ROWS; first += Q)
                for (int64_t next = 0; next < line; next += L) {
                    const int64_t i = std::max<int64_t>(std::min(next, line - L), 0);
                    T* const to = rows + (tops[first / L] + first % L) * line + i;
                    prefetcher.advance();
                    load_columns(columns + i * ROWS + first, ROWS,
                                 [&](int r, Vec<T> v) INLINED { store(to + r * line, v); });
                }
        };

        turn(from, b.from);
        if (Fold::READS_INDICES) turn((T*)turned.indices_from, (const T*)b.indices_from);
        Mask<T> origins[2];
        unrolled(2, [&](int h) INLINED { origins[h] = (lane_numbers<Int<T>>() + Int<T>(tops[h])) * Int<T>(pitch); });
        for (int64_t cell = 0, at = 0; cell < p.outputs; cell++)
            with_taps<UNROLLED_TAPS>(p.last[cell] - p.first[cell] + 1, [&](auto taps) INLINED {
                int64_t start = p.first[cell] * p.inner;
#pragma GCC unroll 1
                for (const int64_t end = start + p.inner; start < end; start++, at += ROWS) {
                    unrolled(2, [&](int half) INLINED {
                        Fold::fold(turned, at + half * L, taps, [&](int k) INLINED {
                            const int64_t i = start + k * p.inner;
                            return TransposedTap<T>{{i * ROWS + half * L}, origins[half] + Int<T>(i)};
                        });
                    });
                }
            });
        turn_back(b.to, turned.to);
        if (Fold::WRITES_INDICES) turn_back((T*)b.indices_to, (const T*)turned.indices_to);
    }
    *p.prefetcher = prefetcher;
}

// For few rows. Works out one vector's indices, then uses them on every row.
template <class Fold, class T> void fold_gathered(const Pass p, const Blocks<T> b) {
    const int64_t line = p.outputs * p.inner, pitch = p.length * p.inner;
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
        for (int64_t row = 0; row < p.outer; row++)
            Fold::fold(b, row * line + at, taps, [&](int k) INLINED {
                const Mask<T> index = first + Int<T>(k * p.inner), alive = index <= last;
                return GatheredTap<T>{row * pitch, alive ? index : last, alive};
            });
    }
}

template <class Fold, class T> void fold_cells(const Pass& p, const Blocks<T>& b) {
    constexpr int L = lanes<T>;
    const int64_t turned_bytes = 2 * VECTOR_BYTES * ((p.length + p.outputs) * p.inner + L) * (1 + Fold::WRITES_INDICES);
    if (p.inner >= L) fold_adjacent<Fold>(p, b);
    else if (p.outer >= L && p.length * p.inner >= quad<T> && turned_bytes <= p.spare_bytes)
        fold_transposed<Fold>(p, b);
    else fold_gathered<Fold>(p, b);
}

template <class T> void pool_maximum(T* to, const T* from, const Pass& p) { fold_cells<Maximum, T>(p, {to, from}); }

// Indices are integers as wide as T. `indices_from` is null in the first pass.
template <class T>
void pool_first_maximum(T* to, const T* from, void* indices_to, const void* indices_from, const Pass& p) {
    const Blocks<T> b{to, from, (Int<T>*)indices_to, (const Int<T>*)indices_from};
    indices_from ? fold_cells<FirstMaximum<true>>(p, b) : fold_cells<FirstMaximum<false>>(p, b);
}

template <class T> void pool_total(T* to, const T* from, const Pass& p, bool compensated) {
    compensated ? fold_cells<Total<true>, T>(p, {to, from}) : fold_cells<Total<false>, T>(p, {to, from});
}

// Whether finite values have given an infinite result since the last look.
inline bool has_overflowed() { return std::fetestexcept(FE_OVERFLOW) && !std::feclearexcept(FE_OVERFLOW); }

// Puts the finite values of a first attempt back over those of a second.
template <class T> void keep_finite(T* second, const T* first, int64_t count) {
    for_each_vector<T>(count, [&](auto at) INLINED { at.put(second, is_finite(at(first)) ? at(first) : at(second)); });
}

template <class T> void multiply_row(T* to, const T* from, T factor, int64_t count) {
    for_each_vector<T>(count, [&](auto at) INLINED { at.put(to, at(from) * factor); });
}

// Divides `rows` rows of `count` values, each by its row's factor times its column's.
template <class T>
void divide_rows(T* to, const T* from, const T* row_factors, int64_t rows, const T* factors, int64_t count) {
    for (int64_t row = 0; row < rows; row++, to += count, from += count) {
        const auto divide = [&, row_factor = row_factors[row]](auto at)
                                INLINED { at.put(to, at(from) / (at(factors) * row_factor)); };
        int64_t i = 0;
        for (; i + 4 * lanes<T> <= count; i += 4 * lanes<T>) {
            unrolled(
                2, [&](int line) INLINED { prefetch(from + i, 1024 + 64 * line), prefetch(to + i, 1024 + 64 * line); });
            unrolled(4, [&](int v) INLINED { divide(Whole{i + v * lanes<T>}); });
        }
        if (count < lanes<T>) divide(Part{0, int(count)});
        else
            for (; i < count; i += lanes<T>) divide(Whole{std::min(i, count - lanes<T>)});
    }
}

}  // namespace fastnn
