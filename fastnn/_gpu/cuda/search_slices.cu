// Quantiles of long slices. A target is one rank of one slice, and each pass over the slice finds a digit of its key,
// from a histogram of the keys that begin as it does. The time does not depend on the data.
//
// A block has some neighbouring slices, and makes all their passes. If slices are cut into parts, each pass is a launch
// instead: the parts add their histograms to a table, from which later launches find the earlier digits again.
#include "slices.cuh"

using Prefix = UInt<Key>;
using Count = UInt<Index>;
constexpr int RESIDENT_BLOCKS = sizeof(Key) == 4 && sizeof(Index) == 4 && !STRIDED ? 4 : 1;
constexpr int MOST_TARGETS = THREADS;
constexpr int PASSES = (8 * sizeof(Key) + DIGIT_BITS - 1) / DIGIT_BITS, DIGITS = 1 << DIGIT_BITS;
constexpr int BINS = DIGITS + 1;  // the last is for NaNs that count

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
    for (int i = 0; i < DIGITS - 1; i++)
        if ((total += bins[i]) <= rank) bin++, below = total;
    rank -= below;
    return bin;
}

template <class C> INLINE Count values_in(const C* bins) {
    Count total = 0;
#pragma unroll 16
    for (int i = 0; i < DIGITS; i++) total += bins[i];
    return bins[DIGITS] ? 0 : total;
}

KERNEL search_slices(const void* x, const void* mask, void* tables, void* out, BY_VALUE Parameters p) {
    __shared__ Prefix prefixes[MOST_TARGETS];  // the digits found so far; those of a slice rise
    __shared__ Prefix distinct_prefixes[MOST_TARGETS];
    __shared__ int distinct_counts[MOST_TARGETS / 2];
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

    // Targets with one prefix share a histogram, which is numbered as the prefix is among the distinct ones.
    Prefix *const own = prefixes + first_target, *const distinct = distinct_prefixes + first_target;
    const auto number_prefixes = [&] {
        int number = 0;
        for (int i = 0; i < place; i++) number += own[i] != own[i + 1];
        if (place == 0 || own[place - 1] != own[place]) distinct[number] = own[place];
        if (place == targets - 1) distinct_counts[column] = number + 1;
        return number;
    };
    const auto tally = [&](int shift) {
        for (int i = threadIdx.x; i < size; i += THREADS) histograms[i] = 0;
        __syncthreads();
        const Index end = lesser<i64>((part + 1) * p.part_rows, p.slices.rows);
        for (Index row = part * p.part_rows + place; row < end; row += IN_FLIGHT * step) {
            Pack<Key, IN_FLIGHT> keys;
            Pack<Prefix, IN_FLIGHT> starts;
            const auto digits = [&](int k) { return Prefix(keys[k] ^ lowest<Key>()) >> shift; };
            unrolled(IN_FLIGHT, [&](int k) { keys[k] = p.slices.key(x, mask, slice, row + k * step); });
            unrolled(IN_FLIGHT, [&](int k) { starts[k] = digits(k) / DIGITS; });
            const auto found = last_up_to(starts, distinct_counts[column], [&](int i) { return distinct[i]; });
            unrolled(IN_FLIGHT, [&](int k) {
                const int bin = keys[k] == lowest<Key>() ? DIGITS : digits(k) % DIGITS;
                if (distinct[found[k]] == starts[k] && keys[k] != highest<Key>())
                    atomicAdd(histograms + (first_target + found[k]) * BINS + bin, 1u);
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
        const int number = place < targets ? number_prefixes() : 0;
        if (!has_parts || pass == p.pass) tally(DIGIT_BITS * (PASSES - 1 - pass));
        __syncthreads();
        if (has_parts && pass == p.pass) {
            for (int i = threadIdx.x; i < size; i += THREADS)
                if (histograms[i]) atomicAdd(table(pass) + i, Count(histograms[i]));
            return;
        }
        const auto pick = [&](const auto* all) {
            const auto* const bins = all + (first_target + number) * BINS;
            if (pass == 0) rank = rank_among(values = values_in(bins));
            prefix = prefix << DIGIT_BITS | bin_of(rank, bins);
        };
        if (place < targets) has_parts ? pick(table(pass)) : pick(histograms);
        __syncthreads();
    }

    if (place >= targets || place % 2) return;
    int first = place / 2;
    while (first && p.slices.position(first, values).lower < p.slices.position(first - 1, values).upper) first--;
    p.slices.put(out, place / 2, slice, values, own[2 * first] ^ lowest<Key>(), own[place + 1] ^ lowest<Key>());
}
