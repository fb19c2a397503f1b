// What both kernels of the slices engine share. x is (slabs, rows, width), and a slice is one column of a slab.
// Its values are ranked as the keys of a VALUE, and may be MASKED. The width is 1 unless WIDE.
#pragma once

#include "lanes.cuh"
#include "quantiles.hpp"

using Key = Int<VALUE>;
constexpr int MOST_QUANTILES = 128, IN_FLIGHT = 8;

struct Slices {
    Format x, mask, out;
    i64 count, rows;
    Divisor width;
    double q[MOST_QUANTILES];  // rising
    int places[MOST_QUANTILES];
    Method method;
    int q_count;
    bool counts_nan;

    // It reads a slice and a row that exist, so that no branch comes between several loads.
    INLINE Key key(const void* x_data, const void* mask_data, Index slice, Index row) const {
        Index slab = lesser<Index>(slice, count - 1);
        const Index column = WIDE ? width.peel(slab) : 0, pitch = WIDE ? width.value : 1;
        const Index at = (slab * Index(rows) + lesser<Index>(row, rows - 1)) * pitch + column;
        const bool is_masked = MASKED && !Array<Bool, true>{mask_data, mask}.get<int>(at);
        const Key key = key_of<VALUE>(Array<ELEMENT>{x_data, x}.get<VALUE>(at), counts_nan);
        return is_masked || row >= rows ? highest<Key>() : key;
    }

    INLINE Position position(int number, i64 values) const { return {double(values), q[number], method}; }

    INLINE void put(void* out_data, int number, Index slice, i64 values, Key low, Key high) const {
        const double result = position(number, values).quantile(value_of<VALUE>(low), value_of<VALUE>(high));
        if (slice < count) Array<Any, true>{out_data, out}.set(places[number] * Index(count) + slice, result);
    }
};

// For each of these, the last of `count` rising keys that is not above it, or else the first. The searches go in step,
// so that their loads overlap.
template <class K, int N, class Keys> INLINE Pack<int, N> last_up_to(Pack<K, N> wanted, int count, Keys keys) {
    Pack<int, N> found{};
    for (; count > 1; count -= count / 2)
        unrolled(N, [&](int k) { found[k] += keys(found[k] + count / 2) <= wanted[k] ? count / 2 : 0; });
    return found;
}
