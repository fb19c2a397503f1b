// Folding a block of an array into accumulators, with any operator of reducers.hpp.
#pragma once

#include "reducers.hpp"

namespace fastnn {

// `count` slabs, `step` apart, of `rows` rows, `pitch` apart, of `width` elements. The rows are reduced.
struct Block {
    const void* data;
    const void* end;  // of the array: whole vectors may be read up to here
    int64_t count, step, rows, pitch, width;
};

// One accumulator for each output. Field f of accumulator i is lane f * pitch + i; the pitch has a vector of slack.
struct States {
    void* data;
    int64_t pitch;
};

// Lane i of the result is lane i ^ (BYTES / the lane's size) of v.
template <int BYTES, class V> INLINE V swap_neighbours(V v) {
    if constexpr (BYTES < 4) {
        const auto pairs = (Vec<std::conditional_t<BYTES == 1, uint16_t, uint32_t>>)v;
        return (V)(pairs << 8 * BYTES | pairs >> 8 * BYTES);
    } else {
        const auto words = (Vec<float>)v;
#ifdef __clang__
        return (V)build<float>([&](int i) INLINED { return words[i ^ BYTES / 4]; });
#else
        return (V)__builtin_shuffle(words, lane_numbers<int32_t>() ^ BYTES / 4);
#endif
    }
}

template <class R> struct Folds {
    using S = typename R::Source;
    using T = typename R::Lane;
    using State = typename R::State;
    static constexpr int L = lanes<T>;
    static constexpr int WAYS = State::COUNT > 2     ? 2
                                : L * sizeof(S) < 16 ? 8
                                                     : 4;  // independent chains, to hide their latency
    static constexpr int DEPTH = 64;                       // vectors of a run between merges, combined in pairs
    static constexpr int SHORT_RUN = 20;                   // vectors
    static constexpr int SIDE = std::min(L, 4);            // runs that are read at a time
    static constexpr int STREAMS = 8;
    static constexpr int BANDS_PER_MERGE = 8;  // a power of two
    static constexpr int PENDING_BYTES = 8192;
    static constexpr int64_t AHEAD = 2048;  // bytes between a prefetch and its use, at least

    static INLINE State read(States states, int64_t i) {
        return State::of([&](int f) INLINED { return load((const T*)states.data + f * states.pitch + i); });
    }
    static INLINE void write(States states, int64_t i, State state, bool fresh) {
        if (!fresh) state = R::merge(read(states, i), state);
        for (int f = 0; f < State::COUNT; f++) store((T*)states.data + f * states.pitch + i, state[f]);
    }
    static INLINE State blend(Mask<T> mask, State a, State b) {
        return State::of([&](int f) INLINED { return mask ? a[f] : b[f]; });
    }

    static NOT_INLINED __attribute__((cold)) void copy_end(S* to, const S* from, const void* end) {
        std::memset((void*)to, 0, L * sizeof(S));
        std::copy(from, (const S*)end, to);
    }
    // lift() for the lanes of the mask; the others hold the identity.
    static INLINE State lift_some(const S* from, Mask<T> mask, const void* end) {
        S padded[L];
        if (__builtin_expect((const S*)end - from < L, 0)) copy_end(padded, from, end), from = padded;
        return blend(mask, R::lift(from), R::identity());
    }

    // Where a band's sums go. A merge that keeps its errors costs as much as several rows, so bands share one:
    // until then, their sums are only combined, in `pending`.
    struct Sink {
        static constexpr int SUMS = State::COUNT - R::ERRORS, ROOM = PENDING_BYTES / (SUMS * sizeof(T));
        States totals;
        T* pending;
        bool fresh, resumes, merges;

        template <int N> INLINE void put(int64_t i, State (&sums)[N]) const {
            const auto field = [&](int v, int f) INLINED { return pending + (i + v * L) * SUMS + f * L; };
            if (R::ERRORS && resumes)
                unrolled(N, [&](int v) INLINED {
                    const auto earlier = [&](int f) INLINED { return f < SUMS ? load(field(v, f)) : Vec<T>{}; };
                    sums[v] = R::combine(sums[v], State::of(earlier));
                });
            if (!R::ERRORS || merges) unrolled(N, [&](int v) INLINED { write(totals, i + v * L, sums[v], fresh); });
            else unrolled(N * SUMS, [&](int n) INLINED { store(field(n / SUMS, n % SUMS), sums[n / SUMS][n % SUMS]); });
        }
    };

    // Folds `rows` rows of N adjacent vectors, from column `i` on.
    template <int N>
    static INLINE void fold_band(const Sink& sink, int64_t i, const S* from, int64_t rows, int64_t pitch,
                                 int64_t ahead) {
        State sums[N];
        prefetch(from += i, ahead);
        unrolled(N, [&](int v) INLINED { sums[v] = R::lift(from + v * L); });
        while (--rows) {
            from += pitch;
            prefetch(from, ahead);
            unrolled(N, [&](int v) INLINED { sums[v] = R::combine(sums[v], R::lift(from + v * L)); });
        }
        sink.put(i, sums);
    }

    // The contiguous axis is kept: lanes are outputs. A band takes its rows from far apart, and the next band
    // takes the ones that follow them. Memory delivers several such streams faster than it does one.
    static void fold_columns(States states, const Block b, bool fresh) {
        // Long rows are streams already, and there neighbours are quicker.
        // An odd number of bands keeps the streams from falling into one set of the cache.
        const bool spread = b.pitch * sizeof(S) <= AHEAD;
        const int64_t bands = (b.rows + STREAMS - 1) / STREAMS | spread, pitch = (spread ? bands : 1) * b.pitch;
        const int64_t short_rows = b.rows / bands, long_bands = b.rows % bands;
        const int64_t ahead = !spread ? 0 : pitch * sizeof(S) > AHEAD ? AHEAD / 4 : STREAMS * AHEAD;
        const Mask<T> rest = first_lanes<T>(b.width % L);
        const int64_t unmerged = R::ERRORS && b.width <= Sink::ROOM ? BANDS_PER_MERGE - 1 : 0;  // a mask
        alignas(VECTOR_BYTES) T pending[R::ERRORS ? (Sink::ROOM + L) * Sink::SUMS : 1];
        for (int64_t slab = 0; slab < b.count; slab++) {
            const States totals{(T*)states.data + slab * b.width, states.pitch};
            for (int64_t band = 0; band < bands; band++) {
                const int64_t row = spread ? band : band * short_rows + std::min(band, long_bands);
                const S* from = (const S*)b.data + slab * b.step + row * b.pitch;
                const int64_t rows = short_rows + (band < long_bands), turn = band & unmerged;
                const Sink sink{totals, pending, fresh && band == turn, turn > 0,
                                turn == unmerged || band == bands - 1};
                int64_t i = 0;
                for (; i + WAYS * L <= b.width; i += WAYS * L) fold_band<WAYS>(sink, i, from, rows, pitch, ahead);
                for (; i + L <= b.width; i += L) fold_band<1>(sink, i, from, rows, pitch, ahead);
                if (i == b.width) continue;
                State sum[1] = {lift_some(from + i, rest, b.end)};
                for (int64_t r = 1; r < rows; r++)
                    sum[0] = R::combine(sum[0], lift_some(from + r * pitch + i, rest, b.end));
                sink.put(i, sum);
            }
        }
    }

    // Turns N states into one whose lane i is the fold of all the lanes of state i.
    template <int N> static INLINE State fold_lanes(State* runs) {
        if constexpr (N == 1) {
            return runs[0];
        } else {
            const Mask<T> upper = (lane_numbers<Int<T>>() & N / 2) != 0;
            for (int i = 0; i < N / 2; i++) {
                const State a = runs[i], b = runs[i + N / 2], crossed = blend(upper, a, b);
                runs[i] = R::combine(blend(upper, b, a), State::of([&](int f) INLINED {
                                         return swap_neighbours<N / 2 * sizeof(T)>(crossed[f]);
                                     }));
            }
            return fold_lanes<N / 2>(runs);
        }
    }

    // fold_runs without its bookkeeping, for short runs that are clear of the array's end. Returns how many it folded.
    template <class Count>
    static NOT_INLINED int64_t fold_short_runs(States states, const Block b, Count whole, bool fresh) {
        const int64_t clear = std::min(b.count, ((const S*)b.end - (const S*)b.data - whole - L) / b.step);
        const Mask<T> rest = first_lanes<T>(b.rows % L);
        int64_t slab = 0;
        for (const S* from = (const S*)b.data; slab + L <= clear; slab += L) {
            State runs[L];
#pragma GCC unroll 2
            for (int group = 0; group < L; group += SIDE, from += SIDE * b.step) {
                State sums[SIDE];
                Lookahead next(from, AHEAD);
                next.advance(SIDE * L * sizeof(S));
                unrolled(SIDE, [&](int r) INLINED {
                    sums[r] = blend(rest, R::lift(from + r * b.step + whole), R::identity());
                });
                for (int64_t i = 0; i < whole; i += L) {
                    next.advance(SIDE * L * sizeof(S));
                    unrolled(SIDE,
                             [&](int r) INLINED { sums[r] = R::combine(sums[r], R::lift(from + r * b.step + i)); });
                }
                unrolled(SIDE, [&](int r) INLINED { runs[group + r] = sums[r]; });
            }
            write(states, slab, fold_lanes<L>(runs), fresh);
        }
        return slab;
    }

    // Folds SIDE runs side by side, to a vector each.
    template <class Ahead>
    static INLINE void fold_side(State* totals, const S* const* from, const Block& b, Ahead next) {
        const int64_t whole = b.rows - b.rows % L;
        const Mask<T> rest = first_lanes<T>(b.rows % L);
        for (int64_t i = 0; i < whole;) {
            const int64_t start = i, stop = std::min(start + DEPTH * L, whole);
            State sums[SIDE];
            unrolled(SIDE, [&](int r) INLINED {
                sums[r] = stop == whole && whole < b.rows ? lift_some(from[r] + whole, rest, b.end) : R::identity();
            });
            next.advance(SIDE * L * sizeof(S));
            for (; i + L < stop; i += 2 * L) {
                next.advance(2 * SIDE * L * sizeof(S));
                unrolled(SIDE, [&](int r) INLINED {
                    sums[r] = R::combine(sums[r], R::combine(R::lift(from[r] + i), R::lift(from[r] + i + L)));
                });
            }
            unrolled(SIDE, [&](int r) INLINED {
                if (i < stop) sums[r] = R::combine(sums[r], R::lift(from[r] + i));
                totals[r] = start ? R::merge(totals[r], sums[r]) : sums[r];
            });
            i = stop;
        }
        if (!whole) unrolled(SIDE, [&](int r) INLINED { totals[r] = lift_some(from[r], rest, b.end); });
    }

    // The contiguous axis is reduced: each run folds to a vector, and L of those to one vector of outputs.
    static void fold_runs(States states, const Block b, bool fresh) {
        constexpr int BATCH = 32;
        int64_t slab = 0;
        if (b.rows < L) slab = fold_short_runs(states, b, Constant<0>{}, fresh);
        else if (b.rows < SHORT_RUN * L) slab = fold_short_runs(states, b, b.rows - b.rows % L, fresh);

        // Long runs are taken from far apart, so that each of the streams goes on with the next.
        const bool spread = b.step * sizeof(S) > 2 * AHEAD;
        for (; slab < b.count; slab += BATCH) {
            const int count = std::min<int64_t>(BATCH, b.count - slab), turns = (count + SIDE - 1) / SIDE;
            State runs[BATCH];
            for (int turn = 0; turn < turns; turn++) {
                const auto number = [&](int r) INLINED { return spread ? r * turns + turn : turn * SIDE + r; };
                const S* from[SIDE];  // beyond the block's last run, that run again
                State totals[SIDE]{};
                for (int r = 0; r < SIDE; r++)
                    from[r] = (const S*)b.data + (slab + std::min(number(r), count - 1)) * b.step;
                const int64_t ahead = std::max<int64_t>(SIDE * b.step * sizeof(S), 3 * AHEAD);
                if (spread) fold_side(totals, from, b, NoLookahead{});
                else fold_side(totals, from, b, Lookahead(from[0], ahead));
                unrolled(SIDE, [&](int r) INLINED { runs[number(r)] = totals[r]; });
            }
            for (int r = turns * SIDE; r % L; r++) runs[r] = R::identity();
            for (int r = 0; r < count; r += L) write(states, slab + r, fold_lanes<L>(runs + r), fresh);
        }
    }

    static void fold(States states, const Block& b, bool fresh) {
        if (b.pitch == 1) fold_runs(states, b, fresh);
        else fold_columns(states, b, fresh);
    }

    static void merge(States states, States others, int64_t first, int64_t count, bool fresh) {
        for (int64_t i = 0; i < count; i += L)
            write(states, i,
                  blend(first_lanes<T>(std::min<int64_t>(L, count - i)), read(others, first + i), R::identity()),
                  fresh);
    }

    // D is R::Result, or float for an operator that gives double.
    template <class D> static void finish(void* results, States states, int64_t count, double divisor) {
        const auto put = [&](D* to, int64_t i) INLINED {
            if constexpr (same<D, typename R::Result>) {
                R::finish(to, read(states, i), divisor);
            } else {
                double wide[L];
                R::finish(wide, read(states, i), divisor);
                for (int v = 0; v < L; v += lanes<double>) store_as(to + v, load(wide + v));
            }
        };
        int64_t i = 0;
        for (D* to = (D*)results; i + L <= count; i += L) prefetch(to + i, AHEAD), put(to + i, i);
        if (i == count) return;
        D last[64 / sizeof(D)];
        put(last, i);
        copy_short((D*)results + i, last, (count - i) * sizeof(D));
    }

    static bool all_found(States states, int64_t count) {
        return std::none_of((const T*)states.data, (const T*)states.data + count, [](T lane) { return lane == 0; });
    }
};

// The folds of one operator on one element type, for code that knows neither.
struct Reducer {
    int lanes, lane_bytes, fields;
    ElementType result;
    // With `fresh`, the accumulators are overwritten and need no initial value.
    void (*fold)(States, const Block&, bool fresh);
    void (*merge)(States, States others, int64_t first, int64_t count, bool fresh);
    void (*finish)(void* results, States, int64_t count, double divisor);
    bool (*settled)(States, int64_t count);  // null unless further values can leave the results as they are
};

// Its results are of type `own`, or rounded to float32 at once if that is `wanted`.
template <class R> Reducer reducer(ElementType own, ElementType wanted = FLOAT64) {
    using F = Folds<R>;
    using Result = typename R::Result;
    const auto finish = F::template finish<Result>;
    Reducer table{F::L, sizeof(typename R::Lane), R::State::COUNT, own, F::fold, F::merge, finish, nullptr};
    if constexpr (same<Result, Bool>) table.settled = F::all_found;
    if constexpr (same<Result, double>)
        if (wanted == FLOAT32) table.result = FLOAT32, table.finish = F::template finish<float>;
    return table;
}

// Numbered as in fastnn/_plans.py.
enum Operator { SUM, MEAN, PROD, NORM, MIN, MAX, ALL, ANY };

// Complex sums, means and norms arrive as real ones.
template <class S> Reducer reducer_of(Operator op, ElementType source, ElementType result) {
    using Truth = std::conditional_t<is_whole<S>, UInt<S>, std::conditional_t<is_half<S>, Half, S>>;
    if (op == ANY || (op == MAX && same<S, Bool>)) return reducer<Search<Truth, true>>(BOOL);
    if (op == ALL || (op == MIN && same<S, Bool>)) return reducer<Search<Truth, false>>(BOOL);
    if constexpr (is_complex<S>) {
        return reducer<Product<S>>(COMPLEX128);
    } else {
        if constexpr (!same<S, Bool>) {
            if (op == MIN) return reducer<Extreme<S, false>>(is_half<S> ? FLOAT32 : source);
            if (op == MAX) return reducer<Extreme<S, true>>(is_half<S> ? FLOAT32 : source);
        }
        if constexpr (is_whole<S>) {
            using Wrapped = std::conditional_t<sizeof(S) == 8, uint64_t, S>;
            if (result <= UINT64)
                return op == SUM ? reducer<WrappingSum<Wrapped>>(UINT64) : reducer<WrappingProduct<Wrapped>>(UINT64);
        }
        if (op == PROD) return reducer<Product<S>>(FLOAT64, result);
        if (op == NORM) return reducer<EuclideanNorm<S>>(FLOAT64, result);
        if (same<S, Half> && result == FLOAT16) return reducer<Float16Sum>(FLOAT64);
        if (op == MEAN && same<S, double>) return reducer<Float64Mean>(FLOAT64, result);
        return reducer<Sum<S>>(FLOAT64, result);
    }
}

inline Reducer find_reducer(Operator op, ElementType source, ElementType result) {
    Reducer found{};
    with_type(source, [&](auto element) { found = reducer_of<decltype(element)>(op, source, result); });
    return found;
}

}  // namespace fastnn
