// The reduce engine's row loops, for any accumulator. They fold rows into chains, and join the chains to totals.
#pragma once

#include "reduce_steps.hpp"

namespace fastnn {

constexpr int BAND = 8;                            // rows that are read at a time; their chains settle halfway
constexpr int TINY_BYTES = IS_AVX512 ? 512 : 256;  // of a run, below which streams cost more than they gain

// One total for each output. Field f of total i is lane f * pitch + i; the pitch has a vector of slack.
struct Table {
    void* data;
    int64_t pitch;
};

// Where some values stand among all that are reduced.
struct Places {
    int64_t first, step;  // the index of their first row or element, and the step to each next
    bool are_first;       // so the totals are overwritten, and need no initial value
};

constexpr int INPUTS = 3;  // at most: x, then any mask, and then any weights

// What a call of a row loop folds: in each of `count` slabs, a band of rows of `length` elements.
struct Bands {
    const void* rows[INPUTS][BAND];  // in the first slab
    int band;
    int64_t count, length;
    int64_t pitches[INPUTS];  // bytes from slab to slab
    int64_t ahead;            // bytes between a prefetch and its use
    Places places;
    bool skips_nan, has_mask;  // which only a loop for gaps looks at

    // Unless `in_slab` is 0, they are successive bands of one slab, which has so many. `places` are those of its first.
    int64_t in_slab, first_band, places_between;
    void* paused;  // a row of plain sums that go on in the next band
};

template <class Total> INLINE Total total_at(Table totals, int64_t i) {
    using T = typename Total::Lane;
    return from_fields<Total>([&](int f) INLINED { return load((const T*)totals.data + f * totals.pitch + i); });
}

template <class Total> INLINE void join_to(Table totals, int64_t i, Total more, bool is_first) {
    using T = typename Total::Lane;
    if (!is_first) more = total_at<Total>(totals, i).join(more);
    unrolled(FIELDS<Total>, [&](int f) INLINED { store((T*)totals.data + f * totals.pitch + i, field_of(more, f)); });
}

// The values of the others come `later` by so many places.
template <class Total> void join_totals(Table totals, Table others, int64_t count, int64_t later, bool is_first) {
    using T = typename Total::Lane;
    const auto other = [&](int64_t i) INLINED {
        Total total = total_at<Total>(others, i);
        if constexpr (same<Total, FirstHighest<i64>>) total.place += later;
        return total;
    };
    int64_t i = 0;
    for (; i + lanes<T> <= count; i += lanes<T>) join_to(totals, i, other(i), is_first);
    if (i < count) join_to(totals, i, blend(first_lanes<T>(count - i), other(i), Total::identity()), is_first);
}

// Lane i of the result is lane i ^ (BYTES / the lane's size) of v.
template <int BYTES, class V> INLINE V swap_neighbours(V v) {
    if constexpr (BYTES < 4) {
        const auto pairs = (Vec<Either<BYTES == 1, uint16_t, uint32_t>>)v;
        return (V)(pairs << 8 * BYTES | pairs >> 8 * BYTES);
    } else {
        return (V)shuffle((Vec<float>)v, (Vec<float>)v, [](int lane) INLINED { return lane ^ BYTES / 4; });
    }
}

// Turns N chains into one whose lane i joins all the lanes of chain i.
template <int N, class Chain> INLINE Chain join_lanes(Chain* runs) {
    using T = typename Chain::Lane;
    if constexpr (N == 1) {
        return runs[0];
    } else {
        const Mask<T> upper = (lane_numbers<Int<T>>() & N / 2) != 0;
#pragma GCC unroll 8
        for (int i = 0; i < N / 2; i++) {
            const Chain a = runs[i], b = runs[i + N / 2], crossed = blend(upper, a, b);
            const auto swapped = [&](int f)
                                     INLINED { return swap_neighbours<N / 2 * sizeof(T)>(field_of(crossed, f)); };
            runs[i] = join_terms(blend(upper, b, a), from_fields<Chain>(swapped));
        }
        return join_lanes<N / 2>(runs);
    }
}

// A chain's worth of each of a batch of runs. Only the `head` of its first vector counts; `whole` elements follow.
struct Segment {
    int64_t first_run, start, whole;
    int runs, head;
};

// For elements of type E. Where `is_doubtful(chain)`, the same values are folded again into a chain of type Careful.
template <class E, class Careful, class Total, bool HAS_GAPS, bool HAS_WEIGHTS, bool IS_SHORT,
          class Chain = decltype(quicker(Careful{}))>
struct Folds {
    using T = typename Chain::Lane;
    using Again = Folds<E, Careful, Total, HAS_GAPS, HAS_WEIGHTS, IS_SHORT, Careful>;
    static constexpr int L = lanes<T>;
    // Independent chains hide their latency. Integers with gaps are too rare to be worth the code.
    static constexpr bool IS_BULKY = FIELDS<Chain> > 5 || (HAS_GAPS && is_whole<E>);
    static constexpr int WAYS = IS_BULKY ? 1 : FIELDS<Chain> > 2 ? 2 : 4;
    static constexpr int SIDE = std::min(L, WAYS);  // runs that are read at a time
    static constexpr int PREFETCHED = IS_AVX512 ? AHEAD / 2 : SIDE > 2 ? AHEAD / 4 : AHEAD;  // bytes ahead in each
    static constexpr int MOST_CHAINS = std::max<int>(256 / FIELDS<Chain> / L, 1) * L;        // of a batch
    static constexpr int LONGEST = [] {  // chain along a run, in vectors
        if (same<Chain, Total> || finds_place<Chain>) return 1 << 20;
        if (IS_SHORT || (WAYS == 1 && is_floating<T>)) return 16;   // the second adds term by term, and not in fours
        if (same<Chain, Sum<double>> && sizeof(E) < 8) return 224;  // 56 fours, which err by under 32 eps
        return sizeof(T) == 2 ? 256 / L : 128;                      // 16 bits hold the sum of 256 bytes
    }();
    static constexpr bool IS_PLAIN = same<Chain, Sum<double>> || same<Chain, Sum<float>>;
    // The bands in one chain. Joining it to a compensated or a wider total costs as much as three rows.
    static constexpr int CHAINED = IS_PLAIN && !same<Total, Chain> ? 8 : 1;

    struct Row {
        const E* values;
        const uint8_t* mask;
        const double* weights;
        INLINE Row operator+(int64_t i) const { return {values + i, mask + i, weights + i}; }
    };
    static INLINE Row row_of(const Bands& s, int64_t slab, int r) {
        const auto of = [&](int input) INLINED { return (const uint8_t*)s.rows[input][r] + slab * s.pitches[input]; };
        return {(const E*)of(0), of(1), (const double*)of(1 + s.has_mask)};
    }

    static INLINE Chain term(Row row, const Bands& s) {
        const auto values = load_values<typename Chain::Input>(row.values);
        Chain own;
        if constexpr (HAS_WEIGHTS) own = Chain::of(values, load(row.weights));
        else own = Chain::of(values);
        if (!HAS_GAPS) return own;
        // In lanes of 32 bits: GCC 12 crashes on those of 64 with SSE2.
        auto is_kept = (Mask<T>)((Vec<int>)is_number(values) | -int(!s.skips_nan));
        if (__builtin_expect(s.has_mask, 0)) is_kept &= load_as<Int<T>>(row.mask) != 0;
        if constexpr (HAS_WEIGHTS) is_kept &= load(row.weights) != 0;
        // In bits, so that the compiler drops what is constant, and does not test the mask again.
        return from_fields<Chain>([&](int f) INLINED {
            return (Vec<T>)(((Mask<T>)field_of(own, f) & is_kept) |
                            ((Mask<T>)field_of(Chain::identity(), f) & ~is_kept));
        });
    }

    // A total with wider lanes takes the chain's fields as they are, a part of their lanes at a time.
    static INLINE void join_chain(Table totals, int64_t i, const Chain& chain, Places places) {
        using U = typename Total::Lane;
        T spilled[FIELDS<Chain>][L];
        unrolled(FIELDS<Chain>, [&](int f) INLINED { store(spilled[f], field_of(chain, f)); });
        unrolled(L / lanes<U>, [&](int part) INLINED {
            const auto field = [&](int f) INLINED { return load_as<U>(spilled[f] + part * lanes<U>); };
            Total total;
            if constexpr (finds_place<Chain>)
                total = Total::renumbered(field(0), field(1), Chain::NOWHERE, places.first, places.step);
            else if constexpr (same<T, U>) total = widened<Total>(chain);
            else total = from_fields<Total>(field);
            join_to(totals, i + part * lanes<U>, total, places.are_first);
        });
    }

    // Where a band's chains go.
    struct Sink {
        int64_t first;  // of the totals
        Places places;
        bool resumes, pauses;
    };
    static INLINE Sink sink_of(const Bands& s, int64_t slab) {
        if (!s.in_slab) return {slab * s.length, s.places, false, false};
        const int64_t band = s.first_band + slab, turn = band & (CHAINED - 1);
        Places places = s.places;
        places.first += band * s.places_between, places.are_first &= band == turn;
        return {0, places, turn > 0, turn + 1 < CHAINED && band + 1 < s.in_slab};
    }

    // N vectors from element i on, of each of a band's rows. Of a single vector, only the first `live` lanes count.
    template <int N>
    static INLINE void fold_band(Table totals, const Bands& s, Sink sink, int64_t slab, int64_t i, int live) {
        Chain chains[N];
        const auto for_row = [&](int r, auto body) INLINED {
            const Row row = row_of(s, slab, r) + i;
            prefetch_all(row.values, N * L, s.ahead);
            unrolled(N, [&](int v) INLINED { chains[v] = body(v, term(row + v * L, s)); });
        };
        for_row(0, [](int, Chain first) INLINED { return first; });
#pragma GCC unroll 1
        for (int r = 1; r < s.band; r++) {
            if (r == BAND / 2) unrolled(N, [&](int v) INLINED { chains[v] = settled(chains[v]); });
            for_row(r, [&](int v, Chain next) INLINED { return join_terms(chains[v], moved(next, T(r))); });
        }
        if (N == 1 && live < L) chains[0] = blend(first_lanes<T>(live), chains[0], Chain::identity());
        if constexpr (CHAINED > 1) {
            T* const paused = (T*)s.paused + i;
            if (sink.resumes)
                unrolled(N, [&](int v) INLINED { chains[v] = join_terms(chains[v], {load(paused + v * L)}); });
            if (sink.pauses) return unrolled(N, [&](int v) INLINED { store(paused + v * L, chains[v].sum); });
        }
        unrolled(N, [&](int v) INLINED {
            if constexpr (!same<Chain, Careful>)
                if (is_doubtful(chains[v])) return Again::refold_band(totals, s, slab, i + v * L, live);
            join_chain(totals, sink.first + i + v * L, chains[v], sink.places);
        });
    }
    static NOT_INLINED void refold_band(Table totals, const Bands& s, int64_t slab, int64_t i, int live) {
        fold_band<1>(totals, s, sink_of(s, slab), slab, i, live);
    }

    // The contiguous axis is kept, so lanes are outputs. A row may be read to the end of its last vector.
    static void fold_columns(Table totals, const Bands& __restrict s) {
        for (int64_t slab = 0; slab < s.count; slab++) {
            const Sink sink = sink_of(s, slab);
            int64_t i = 0;
            if constexpr (IS_PLAIN && !HAS_GAPS)
                for (; i + 8 * L <= s.length; i += 8 * L) fold_band<8>(totals, s, sink, slab, i, L);
            for (; WAYS > 1 && i + WAYS * L <= s.length; i += WAYS * L) fold_band<WAYS>(totals, s, sink, slab, i, L);
            for (; i < s.length; i += L) fold_band<1>(totals, s, sink, slab, i, std::min<int64_t>(s.length - i, L));
        }
    }

    static INLINE Segment segment_at(const Bands& s, int64_t run, int runs, int64_t start, int head) {
        return {run, start, std::min<int64_t>((LONGEST - 1) * L, s.length - start - head), runs, head};
    }
    static INLINE Segment next(const Bands& s, const Segment& one) {
        return segment_at(s, one.first_run, one.runs, one.start + one.head + one.whole, L);
    }

    // Folds SIDE runs' segments to a chain each.
    template <bool ARE_TINY>
    static INLINE void fold_side(Chain* chains, const Bands& s, const Row* rows, const Segment& segment, i64 ahead) {
        const auto each_run = [&](auto body) INLINED { unrolled(SIDE, body); };
        const auto term_at = [&](Row row, int64_t i) INLINED { return moved(term(row + i, s), T(i)); };
        const Mask<T> is_head = first_lanes<T>(segment.head);
        const int64_t end = segment.head + segment.whole, bytes = s.length * sizeof(E);
        const int64_t pace = s.pitches[0] == bytes ? std::min<int64_t>(SIDE * L * sizeof(E), 64) : 0;
        each_run([&](int r) INLINED { chains[r] = blend(is_head, term(rows[r], s), Chain::identity()); });
        // A line that is left out stalls the whole stream. Tiny runs are one stream, unless a view has gaps.
        int64_t asked = ahead;
        const auto fetch = [&](int r, int64_t i) INLINED {
            if (!ARE_TINY) prefetch(rows[r].values + i, ahead);
            else if (r * L * sizeof(E) % 64 == 0) prefetch(rows[0].values, asked), asked += pace;
        };
        each_run([&](int r) INLINED { fetch(r, 0); });
        for (int64_t byte = 0; ARE_TINY && !pace && byte < bytes; byte += 64)
            each_run([&](int r) INLINED { prefetch(rows[r].values, ahead + byte); });
        int64_t i = segment.head;
        if constexpr (WAYS > 1 && !ARE_TINY)
            for (; i + 4 * L <= end; i += 4 * L)
                each_run([&](int r) INLINED {
                    const Row row = rows[r] + i;
                    prefetch_all(row.values, 4 * L, ahead);
                    const Chain low = join_terms(term_at(row, 0), term_at(row, L));
                    const Chain high = join_terms(term_at(row, 2 * L), term_at(row, 3 * L));
                    chains[r] = settled(join_terms(chains[r], moved(join_terms(low, high), T(i))));
                });
#pragma GCC unroll 1
        for (; i < end; i += L)
            each_run([&](int r) INLINED {
                fetch(r, i);
                chains[r] = join_terms(chains[r], term_at(rows[r], i));
                if (WAYS == 1 || (ARE_TINY && i / L % 4 == 3)) chains[r] = settled(chains[r]);
            });
        each_run([&](int r) INLINED { chains[r] = moved(settled(chains[r]), lane_numbers<T>()); });
    }

    // So many segments of a batch, from this one on. A CPU prefetches one stream in a page, and the better the longer
    // it is: so unless its runs are tiny, a batch is read as a few streams that lie far apart, each from end to end.
    template <bool ARE_TINY> static INLINE void fold_segments(Table totals, const Bands& s, Segment first, int count) {
        const int64_t bytes = s.length * sizeof(E);
        const int64_t near = bytes > PREFETCHED ? PREFETCHED : PREFETCHED / bytes * s.pitches[0];  // over a view's gaps
        const int steps = (first.runs + SIDE - 1) / SIDE, pitch = (first.runs + L - 1) / L * L;
        Chain runs[ARE_TINY ? L : MOST_CHAINS];
        const auto fold_step = [&](int step, const Segment& segment, Chain* to) INLINED {
            const auto run_of = [&](int r) INLINED {  // some are read twice, if there are too few
                return ARE_TINY ? step * SIDE + r : std::min(r * steps, first.runs - steps) + step;
            };
            Row rows[SIDE];
            Chain chains[SIDE];
            unrolled(SIDE, [&](int r) INLINED {
                const int64_t run = first.first_run + run_of(r);
                rows[r] = row_of(s, ARE_TINY ? std::min(run, s.count - 1) : run, 0) + segment.start;
            });
            fold_side<ARE_TINY>(chains, s, rows, segment, ARE_TINY ? s.ahead : near);
            unrolled(SIDE, [&](int r) INLINED { to[run_of(r)] = chains[r]; });
        };
        const int in_turn = count > 1 ? 1 : steps;  // that share a segment's bookkeeping
        for (int done = 0; done < steps; done += in_turn) {
            Segment segment = first;
            for (int k = 0; k < count; k++, segment = next(s, segment))
#pragma GCC unroll 1
                for (int step = done; step < done + in_turn; step++) fold_step(step, segment, runs + k * pitch);
        }
        for (int k = 0; k < count; k++, first = next(s, first)) join_runs<ARE_TINY>(totals, s, first, runs + k * pitch);
    }

    template <bool ARE_TINY> static INLINE void join_runs(Table totals, const Bands& s, Segment segment, Chain* runs) {
        for (int run = segment.runs; run % L; run++) runs[run] = Chain::identity();
        Places places = s.places;
        places.first += segment.start * places.step, places.are_first &= !segment.start;
        for (int run = 0; run < segment.runs; run += L) {
            const Chain chain = join_lanes<L>(runs + run);
            if constexpr (!same<Chain, Careful>)
                if (is_doubtful(chain)) {
                    Again::template refold_segment<ARE_TINY>(totals, s, segment, run);
                    continue;
                }
            join_chain(totals, segment.first_run + run, chain, places);
        }
    }
    template <bool ARE_TINY>
    static NOT_INLINED void refold_segment(Table totals, const Bands& s, Segment segment, int run) {
        segment.first_run += run, segment.runs = std::min(L, segment.runs - run);
        fold_segments<ARE_TINY>(totals, s, segment, 1);
    }

    // The first `count` runs, which stay in registers until their lanes are joined.
    static INLINE void fold_single_vectors(Table totals, const Bands& s, int64_t count) {
        const Mask<T> is_live = first_lanes<T>(s.length);
        const int64_t span = L * s.pitches[0], step = std::max<int64_t>(s.pitches[0], 64);
        for (int64_t run = 0; run < count; run += L) {
            for (int64_t byte = 0; byte < span; byte += step) prefetch(row_of(s, run, 0).values, s.ahead + byte);
            Chain runs[L];
            unrolled(L, [&](int r) INLINED {
                const Chain own = blend(is_live, term(row_of(s, run + r, 0), s), Chain::identity());
                runs[r] = moved(settled(own), lane_numbers<T>());
            });
            join_runs<true>(totals, s, {run, 0, 0, L, int(s.length)}, runs);
        }
    }

    // The contiguous axis is reduced, so each slab is one run. It folds to a vector, and L of those to one vector of
    // outputs. A run that is shorter than a vector is read to the vector's end.
    static void fold_runs(Table totals, const Bands& __restrict s) {
        const int head = (s.length - 1) % L + 1;
        if (WAYS > 1 && s.length * sizeof(E) < TINY_BYTES && s.length <= std::min(16, LONGEST) * L) {
            const int64_t singles = s.length <= L ? s.count / L * L : 0;
            fold_single_vectors(totals, s, singles);
            for (int64_t run = singles; run < s.count; run += L)
                fold_segments<true>(totals, s, {run, 0, s.length - head, L, head}, 1);
            return;
        }
        const int64_t segments = (s.length - 1) / (LONGEST * L) + 1;
        const int together = std::min<i64>(segments, MOST_CHAINS / L), batch = MOST_CHAINS / together / L * L;
        for (int64_t run = 0; run < s.count; run += batch)
            for (int64_t k = 0; k < segments; k += together) {
                const int64_t start = k ? k * LONGEST * L + head - L : 0;
                const Segment first = segment_at(s, run, std::min<i64>(batch, s.count - run), start, k ? L : head);
                fold_segments<false>(totals, s, first, std::min<i64>(together, segments - k));
            }
    }
};

}  // namespace fastnn
