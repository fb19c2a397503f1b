// A bitonic sorting network, with one slice in each lane. Its time does not depend on the keys.
// A task takes 8 or 16 rows through several levels in registers, since a level in memory would wait for its stores.
#pragma once

#include "accumulator.hpp"

namespace fastnn {

template <class V> INLINE void put_in_order(V& low, V& high) {
    const V a = low, b = high;
    if constexpr (same<V, Vec<i64>>) {  // no instruction gives the larger of these
        const auto are_swapped = exceeds(a, b);
        low = select(are_swapped, b, a), high = select(are_swapped, a, b);
    } else {
        low = bound<false>(a, b), high = bound<true>(a, b);
    }
}

// Two sorted halves are compared from their ends inwards, which leaves each half bitonic.
template <int N, bool ARE_SORTED, class V> INLINE void merge_halves(V* keys) {
    if constexpr (N > 1) {
        unrolled(N / 2, [&](int k) INLINED { put_in_order(keys[k], keys[ARE_SORTED ? N - 1 - k : N / 2 + k]); });
        merge_halves<N / 2, false>(keys), merge_halves<N / 2, false>(keys + N / 2);
    }
}

template <int N, class V> INLINE void sort_few(V* keys) {
    if constexpr (N > 1) sort_few<N / 2>(keys), sort_few<N / 2>(keys + N / 2), merge_halves<N, true>(keys);
}

template <int N, class V, void STEP(V*), class Row> INLINE void in_registers(Row row) {
    V keys[N];
    unrolled(N, [&](int k) INLINED { keys[k] = row(k); });
    STEP(keys);
    unrolled(N, [&](int k) INLINED { row(k) = keys[k]; });
}

template <int N, class V, class Tasks> INLINE void sort_blocks(int end, Tasks tasks) {
    tasks((end + N - 1) / N, [&](auto rows, int task) INLINED {
        in_registers<N, V, sort_few<N>>([&](int k) INLINED -> V& { return rows(task * N + k); });
    });
}

// The first three levels of merging each block of `size` rows that starts before `end`.
template <bool ARE_SORTED, class V, class Tasks> INLINE void merge_blocks(int size, int end, Tasks tasks) {
    const int step = size / 8;
    tasks(((end + size - 1) & -size) / 8, [&](auto rows, int task) INLINED {
        const int offset = task & (step - 1), start = (task - offset) * 8;
        in_registers<8, V, merge_halves<8, ARE_SORTED>>([&](int k) INLINED -> V& {
            return rows(start + k * step + (ARE_SORTED && k >= 4 ? step - 1 - offset : offset));
        });
    });
}

// The rows after the first `count` hold the highest key, up to a power of two from 4. `tasks(n, body)` calls
// `body(rows, task)` for n independent tasks, and `rows(i)` is a V&.
template <class V, class Tasks> INLINE void sort_rows(int count, Tasks tasks) {
    if (count <= 4) sort_blocks<4, V>(count, tasks);
    else if (count <= 8) sort_blocks<8, V>(count, tasks);
    else sort_blocks<16, V>(count, tasks);
    for (int size = 32; size / 2 < count; size *= 2) {
        const int end = count - size / 2;  // later blocks have nothing in their second half
        merge_blocks<true, V>(size, end, tasks);
        const int merged = (end + size - 1) & -size;
        for (int part = size / 8; part > 1; part /= 8)
            merge_blocks<false, V>(part < 8 ? 8 : part, merged < count ? merged : count, tasks);
    }
}

}  // namespace fastnn
