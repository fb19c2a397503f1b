// Quantiles of long slices. A target is one rank of one slice, and each pass over the slice finds a byte of its key,
// from a histogram of the keys that begin as it does. The time does not depend on the data.
//
// A block has some neighbouring slices, and makes all their passes. If slices are cut into parts, each pass is a launch
// instead: the parts add their histograms to a table, from which later launches find the earlier bytes again.
#include "slices.cuh"

using Prefix = UInt<Key>;
using Count = UInt<Index>;
constexpr int RESIDENT_BLOCKS = 1, PASSES = sizeof(Key), MOST_TARGETS = 32;
constexpr int BINS = 257;  // the last is for NaNs that count

struct Parameters {
    Slices slices;
    Divisor columns, tiles;  // the first is a power of two
    i64 part_rows;
    int pass;  // of this launch, if there are parts; -1 clears the tables
};

// The bin that holds a rank, which then counts from the start of that bin.
template <class C> INLINE int bin_of(Count& rank, const C* bins) {
    Count total = 0, below = 0;
    int bin = 0;
#pragma unroll 15
    for (int i = 0; i < 255; i++)
        if ((total += bins[i]) <= rank) bin++, below = total;
    rank -= below;
    return bin;
}

template <class C> INLINE Count values_in(const C* bins) {
    Count total = 0;
#pragma unroll 16
    for (int i = 0; i < 256; i++) total += bins[i];
    return bins[256] ? 0 : total;
}

KERNEL search_slices(const void* x, const void* mask, void* tables, void* out, BY_VALUE Parameters p) {
    __shared__ Prefix prefixes[MOST_TARGETS];  // the bytes found so far; those of a slice rise
    unsigned* const histograms = (unsigned*)dynamic_shared_memory();
    const int columns = p.columns.value, targets = 2 * p.slices.q_count, size = columns * targets * BINS;
    const bool has_parts = p.part_rows < p.slices.rows;
    Index part = blockIdx.x;
    int place = threadIdx.x;  // its first row of a part, and its target if there is one so far on
    const int column = p.columns.peel(place), step = p.columns.quotient(THREADS), first_target = column * targets;
    const Index tile = p.tiles.peel(part), slice = tile * columns + column;
    const auto table = [&](int pass) { return (Count*)tables + (tile * PASSES + pass) * size; };
    if (p.pass < 0) {
        for (int i = threadIdx.x; i < PASSES * size; i += THREADS) table(0)[i] = 0;
        return;
    }

    // Targets with one prefix share the histogram of the first.
    Prefix* const own = prefixes + first_target;
    const auto target_of = [&](Prefix prefix) {
        return count_below(prefix, targets - 1, [&](int i) { return own[i]; });
    };
    const auto tally = [&](int shift) {
        for (int i = threadIdx.x; i < size; i += THREADS) histograms[i] = 0;
        __syncthreads();
        const Index end = lesser<i64>((part + 1) * p.part_rows, p.slices.rows);
        for (Index row = part * p.part_rows + place; row < end; row += IN_FLIGHT * step) {
            Pack<Key, IN_FLIGHT> keys;
            unrolled(IN_FLIGHT, [&](int k) { keys[k] = p.slices.key(x, mask, slice, row + k * step); });
            unrolled(IN_FLIGHT, [&](int k) {
                const Prefix bytes = Prefix(keys[k] ^ lowest<Key>()) >> shift;
                const int target = target_of(bytes >> 8), bin = keys[k] == lowest<Key>() ? 256 : bytes & 255;
                if (own[target] == bytes >> 8 && keys[k] != highest<Key>())
                    atomicAdd(histograms + (first_target + target) * BINS + bin, 1u);
            });
        }
    };
    // Two quantiles may lie between the same values. The second's lower rank is then raised, so that ranks rise.
    const auto rank_among = [&](Count values) {
        const Position position = p.slices.position(place / 2, values);
        const double before = place < 2 ? 0 : p.slices.position(place / 2 - 1, values).upper;
        return Count(place % 2 ? position.upper : greater(position.lower, before));
    };

    Count values = 0, rank = 0;
    Prefix prefix = 0;
    for (int pass = 0;; pass++) {
        if (place < targets) own[place] = prefix;
        __syncthreads();
        if (pass == PASSES) break;
        if (!has_parts || pass == p.pass) tally(8 * (PASSES - 1 - pass));
        __syncthreads();
        if (has_parts && pass == p.pass) {
            for (int i = threadIdx.x; i < size; i += THREADS)
                if (histograms[i]) atomicAdd(table(pass) + i, Count(histograms[i]));
            return;
        }
        const auto pick = [&](const auto* all) {
            const auto* const bins = all + (first_target + target_of(prefix)) * BINS;
            if (pass == 0) rank = rank_among(values = values_in(bins));
            prefix = prefix << 8 | bin_of(rank, bins);
        };
        if (place < targets) has_parts ? pick(table(pass)) : pick(histograms);
        __syncthreads();
    }

    if (place >= targets || place % 2) return;
    int first = place / 2;
    while (first && p.slices.position(first, values).lower < p.slices.position(first - 1, values).upper) first--;
    p.slices.put(out, place / 2, slice, values, own[2 * first] ^ lowest<Key>(), own[place + 1] ^ lowest<Key>());
}
