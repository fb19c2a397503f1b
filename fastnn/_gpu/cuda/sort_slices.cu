// Quantiles of short slices. A block holds COLUMNS neighbouring ones in shared memory, padded to ROWS, and sorts them
// there. Both are powers of two.
#include "network.hpp"
#include "slices.cuh"

constexpr int RESIDENT_BLOCKS = 1;

// By their PITCH, neighbouring slices meet different banks; and so do neighbouring tasks of one, if a warp has several.
INLINE auto keys_of(int column) {
    Key* const keys = (Key*)dynamic_shared_memory() + column * PITCH;
    return [=](int row) -> Key& { return keys[row + (COLUMNS < 32 ? row >> 3 : 0)]; };
}

KERNEL sort_slices(const void* x, const void* mask, void* out, BY_VALUE Slices p) {
    const Index first = Index(blockIdx.x) * COLUMNS;
    const unsigned thread = threadIdx.x, own = thread % COLUMNS;
    const int rows = p.rows, place = thread / COLUMNS;
    constexpr int STEP = THREADS / COLUMNS, TURNS = ROWS / STEP, AT_ONCE = lesser(TURNS, IN_FLIGHT);

    const auto column_of = [&](int turn) { return WIDE ? own : (thread + turn * THREADS) / ROWS; };
    const auto row_of = [&](int turn) { return WIDE ? place + turn * STEP : (thread + turn * THREADS) % ROWS; };
#pragma unroll 1
    for (int turn = 0; turn < TURNS; turn += AT_ONCE) {
        Pack<Key, AT_ONCE> keys;
        unrolled(AT_ONCE, [&](int k) { keys[k] = p.key(x, mask, first + column_of(turn + k), row_of(turn + k)); });
        unrolled(AT_ONCE, [&](int k) { keys_of(column_of(turn + k))(row_of(turn + k)) = keys[k]; });
    }
    __syncthreads();

    const auto keys = keys_of(own);
    sort_rows<Key>(ROWS, [&](int tasks, auto body) {
#pragma unroll 1
        for (int task = place; task < tasks; task += STEP) body(keys, task);
        __syncthreads();
    });

    for (int number = place; number < p.q_count; number += STEP) {
        const int last = last_up_to(Pack<Key, 1>{highest<Key>() - 1}, rows, keys)[0];
        const int values = keys(0) == lowest<Key>() || keys(0) == highest<Key>() ? 0 : last + 1;
        const Position position = p.position(number, values);
        p.put(out, number, first + own, values, keys(int(position.lower)), keys(int(position.upper)));
    }
}
