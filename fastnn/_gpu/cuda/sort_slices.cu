// Quantiles of short slices. A block holds some neighbouring ones in shared memory, and sorts them there.
#include "network.hpp"
#include "slices.cuh"

constexpr int RESIDENT_BLOCKS = 1;

struct Parameters {
    Slices slices;
    Divisor columns, padded_rows;  // of a tile; both are powers of two
    int pitch;                     // odd, so that neighbouring slices meet different banks
};

KERNEL sort_slices(const void* x, const void* mask, void* out, BY_VALUE Parameters p) {
    const int columns = p.columns.value, rows = p.slices.rows, size = columns * p.padded_rows.value;
    const Index first = Index(blockIdx.x) * columns;
    // A gap after every 32 rows does the same for neighbouring tasks.
    const auto keys_of = [&](int column) {
        Key* const keys = (Key*)dynamic_shared_memory() + column * p.pitch;
        return [=](int row) -> Key& { return keys[row + (row >> 5)]; };
    };
    const auto column_and_row = [&](int i) {
        if (p.slices.width.value > 1) return Pack<int, 2>{p.columns.peel(i), i};
        const int row = p.padded_rows.peel(i);
        return Pack<int, 2>{i, row};
    };

    for (int start = threadIdx.x; start < size; start += IN_FLIGHT * THREADS) {
        Pack<Key, IN_FLIGHT> keys;
        unrolled(IN_FLIGHT, [&](int k) {
            const auto [column, row] = column_and_row(start + k * THREADS).item;
            keys[k] = p.slices.key(x, mask, first + column, row);
        });
        unrolled(IN_FLIGHT, [&](int k) {
            const auto [column, row] = column_and_row(start + k * THREADS).item;
            if (start + k * THREADS < size) keys_of(column)(row) = keys[k];
        });
    }
    __syncthreads();

    sort_rows<Key>(rows, [&](int tasks, auto body) {
        for (int i = threadIdx.x; i < tasks * columns; i += THREADS) {
            int task = i;
            const int column = p.columns.peel(task);
            body(keys_of(column), task);
        }
        __syncthreads();
    });

    for (int i = threadIdx.x; i < p.slices.q_count * columns; i += THREADS) {
        int number = i;
        const int column = p.columns.peel(number);
        const auto keys = keys_of(column);
        const int values = keys(0) == lowest<Key>() ? 0 : count_below(highest<Key>(), rows, keys);
        const Position position = p.slices.position(number, values);
        p.slices.put(out, number, first + column, values, keys(int(position.lower)), keys(int(position.upper)));
    }
}
