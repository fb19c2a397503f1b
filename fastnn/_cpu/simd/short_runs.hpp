// Where joins are costly, short runs are turned into columns, so that each lane has a run of its own.
#pragma once

#include "reduce_rows.hpp"
#include "transpose.hpp"

namespace fastnn {

constexpr int LONGEST_TURNED = 32;

// Calls fold(first run, columns) for a vector of runs at a time.
template <class T, class Fold> INLINE void for_turned_runs(const Bands& s, Fold fold) {
    constexpr int L = lanes<T>, BLOCK = 16 / sizeof(T);
    const i64 count = s.count, length = s.length, pitch = s.pitches[0] / i64(sizeof(T)), ahead = s.ahead;
    i64 lines[L];
    for (int i = 0; i < L; i++) lines[i] = i * pitch;
    for (i64 run = 0; run < count; run += L) {
        T* const first = (T*)s.rows[0][0] + run * pitch;
        if (count - run < L) std::fill(lines + (count - run), lines + L, 0);
        Vec<T> columns[LONGEST_TURNED];
        for (i64 i = 0; i < length; i += BLOCK) {
            const i64 position = std::max<i64>(std::min(i, length - BLOCK), 0);
            transpose<true>((T*)(columns + position), L, lines, first + position);
            for (int byte = 0; byte < L * 16; byte += 64) prefetch(first, ahead + i * VECTOR_BYTES + byte);
        }
        fold(run, columns);
    }
}

// The tops are found first, so that no sum has to be scaled.
template <class T> void fold_log_sum_runs(Table totals, const Bands& s) {
    using Loops = Folds<T, Exponentials<Sum<T>>, LogSumExp<T>, false, false, true>;
    if (s.length > LONGEST_TURNED) return Loops::fold_runs(totals, s);
    for_turned_runs<T>(s, [&](i64 run, const Vec<T>* columns) INLINED {
        Vec<T> top = -infinity<T>(), lower{}, other_ties = splat<T>(s.length - 1);
        for (i64 i = 0; i < s.length; i++) top = extreme<true>(columns[i], top);
        for (i64 i = 0; i < s.length; i++) {
            lower += zero_unless(columns[i] != top, Exponential<T>(columns[i] - top).lifted());
            other_ties -= zero_unless(columns[i] != top, splat<T>(1));
        }
        const auto others = Compensated<T>::of(lower * Exponential<T>::DROP + other_ties);
        join_to(totals, run, LogSumExp<T>{top, others}, s.places.are_first);
    });
}

// The place is the last at which the extreme's bits changed: neither a tie nor a second NaN changes them.
template <class T, bool LARGEST> void fold_place_runs(Table totals, const Bands& s) {
    using Chain = FirstExtreme<T, LARGEST>;
    using Loops = Folds<T, Chain, FirstHighest<i64>, false, false, false>;
    if (s.length > LONGEST_TURNED) return Loops::fold_runs(totals, s);
    for_turned_runs<T>(s, [totals, length = s.length, places = s.places](i64 run, const Vec<T>* columns) INLINED {
        Vec<T> best = Extreme<T, LARGEST>::identity().value;
        Vec<int> place{}, position{};
        for (i64 i = 0; i < length; i++, position += 1) {
            const Vec<T> next = extreme<LARGEST>(columns[i], best);
            place = select(bits_of(next) == bits_of(best), place, position), best = next;
        }
        Loops::join_chain(totals, run, moved(Chain::of(best), place), places);
    });
}

}  // namespace fastnn
