// Folding rows of an array into totals, with any terms of reducers.hpp.
#pragma once

#include "reducers.hpp"

namespace fastnn {

constexpr int BAND = 8;  // rows that are read at a time

// One total for each output. Field f of total i is lane f * pitch + i; the pitch has a vector of terms of slack.
struct States {
    void* data;
    int64_t pitch;
};

// `count` slabs, `step` bytes apart, each of `length` adjacent elements in every row.
struct Slabs {
    int64_t count, step, length;
    int64_t ahead;  // bytes between a prefetch and its use
    Places places;  // of the rows, or of a run's elements
    const Selection* selection;
};

// Lane i of the result is lane i ^ (BYTES / the lane's size) of v.
template <int BYTES, class V> INLINE V swap_neighbours(V v) {
    if constexpr (BYTES < 4) {
        const auto pairs = (Vec<std::conditional_t<BYTES == 1, uint16_t, uint32_t>>)v;
        return (V)(pairs << 8 * BYTES | pairs >> 8 * BYTES);
    } else {
        return (V)permute((Vec<float>)v, lane_numbers<int32_t>() ^ BYTES / 4);
    }
}

template <class State, class M> INLINE State blend(M mask, State a, State b) {
    return State::of([&](int f) INLINED { return mask ? a[f] : b[f]; });
}

// With `fresh`, totals are overwritten and need no initial value.
template <class Total> struct Totals {
    using T = typename Total::Lane;
    using State = typename Total::State;
    static constexpr int L = lanes<T>;

    static INLINE State read(States states, int64_t i) {
        return State::of([&](int f) INLINED { return load((const T*)states.data + f * states.pitch + i); });
    }
    static INLINE void add(States states, int64_t i, State state, bool fresh) {
        if (!fresh) state = Total::combine(read(states, i), state);
        unrolled(State::COUNT, [&](int f) INLINED { store((T*)states.data + f * states.pitch + i, state[f]); });
    }
    // The values of the others come `later` by so many places.
    static void merge(States states, States others, int64_t first, int64_t count, int64_t later, bool fresh) {
        const auto other = [&](int64_t i) INLINED { return Total::moved(read(others, first + i), later); };
        int64_t i = 0;
        for (; i + L <= count; i += L) add(states, i, other(i), fresh);
        if (i < count) add(states, i, blend(first_lanes<T>(count - i), other(i), Total::identity()), fresh);
    }
};

template <class Reading, class D> void finish(void* results, States states, int64_t count, const Ending* given) {
    const Ending ending = *given;
    using Of = Totals<typename Reading::Total>;
    const auto put = [&](D* to, int64_t i) INLINED {
        const auto values = Reading::read(Of::read(states, i), ending);
        if constexpr (is_complex<D>) unrolled(Of::L, [&](int l) INLINED { to[l] = {values[0][l], values[1][l]}; });
        else store_as(to, values);
    };
    int64_t i = 0;
    for (D* to = (D*)results; i + Of::L <= count; i += Of::L) prefetch(to + i, 2048), put(to + i, i);
    if (i == count) return;
    D last[std::max<int>(Of::L, 64 / sizeof(D))];
    put(last, i);
    copy_short((D*)results + i, last, (count - i) * sizeof(D));
}

template <class Terms> struct Folds {
    using S = typename Terms::Source;
    using Chain = typename Terms::Chain;
    using Total = typename Terms::Total;
    using T = typename Chain::Lane;
    using State = typename Chain::State;
    static constexpr int L = lanes<T>;
    static constexpr int WAYS = State::COUNT > 4   ? 1
                                : State::COUNT > 2 ? 2
                                                   : 4;  // independent chains, to hide their latency
    static constexpr int SIDE = std::min(L, WAYS);       // runs that are read at a time

    static INLINE void add_chain(States states, int64_t i, State chain, Places places, bool fresh) {
        using U = typename Total::Lane;
        T spilled[State::COUNT][L];
        unrolled(State::COUNT, [&](int f) INLINED { store(spilled[f], chain[f]); });
        unrolled(L / lanes<U>, [&](int part) INLINED {
            const auto field = [&](int f) INLINED {
                if constexpr (same<T, U>) return chain[f];
                else return load_as<U>(spilled[f] + part * lanes<U>);
            };
            const auto total = Terms::total(Fields<U, State::COUNT>::of(field), places);
            Totals<Total>::add(states, i + part * lanes<U>, total, fresh);
        });
    }

    // The contiguous axis is kept, so lanes are outputs. A row may be read to the end of its last vector.
    static void fold_rows(States states, const void* const* rows, int count, const Slabs s, bool fresh) {
        const Selection selection = *s.selection;
        const auto fold = [&](auto ways, int64_t output, int64_t bytes, auto clip) INLINED {
            State sums[ways];
            const auto for_row = [&](int r, auto body) INLINED {
                const S* from = (const S*)((const char*)rows[r] + bytes);
                for (size_t line = 0; line < ways * L * sizeof(S); line += 64) prefetch(from, s.ahead + line);
                unrolled(ways, [&](int v) INLINED { sums[v] = body(v, Terms::lift(from + v * L, selection)); });
            };
            for_row(0, [](int, State term) INLINED { return term; });
#pragma GCC unroll 1
            for (int r = 1; r < count; r++) {
                if (r == 4) unrolled(ways, [&](int v) INLINED { sums[v] = Chain::settle(sums[v]); });
                for_row(r, [&](int v, State term) INLINED { return Chain::combine(sums[v], Chain::moved(term, r)); });
            }
            unrolled(ways, [&](int v) INLINED { add_chain(states, output + v * L, clip(sums[v]), s.places, fresh); });
        };
        for (int64_t slab = 0, output = 0; slab < s.count; slab++, output += s.length) {
            int64_t i = 0;
            for (; i + WAYS * L <= s.length; i += WAYS * L)
                fold(Constant<WAYS>{}, output + i, slab * s.step + i * sizeof(S),
                     [](State sum) INLINED { return sum; });
            for (; i < s.length; i += L)
                fold(Constant<1>{}, output + i, slab * s.step + i * sizeof(S), [&](State sum) INLINED {
                    return blend(first_lanes<T>(std::min<int64_t>(s.length - i, L)), sum, Chain::identity());
                });
        }
    }

    // Turns N states into one whose lane i is the fold of all the lanes of state i.
    template <int N> static INLINE State fold_lanes(State* runs) {
        if constexpr (N == 1) {
            return runs[0];
        } else {
            const Mask<T> upper = (lane_numbers<Int<T>>() & N / 2) != 0;
#pragma GCC unroll 4
            for (int i = 0; i < N / 2; i++) {
                const State a = runs[i], b = runs[i + N / 2], crossed = blend(upper, a, b);
                const auto swapped = [&](int f) INLINED { return swap_neighbours<N / 2 * sizeof(T)>(crossed[f]); };
                runs[i] = Chain::combine(blend(upper, b, a), State::of(swapped));
            }
            return fold_lanes<N / 2>(runs);
        }
    }

    // A chain's worth of each run. Its last vector starts at `last`, and counts where `is_new`.
    template <class Count>
    static INLINE void fold_segment(States states, const char* data, const Slabs& s, Count whole, int64_t last,
                                    Mask<T> is_new, int64_t count, Places places, bool fresh) {
        const auto lift = [selection = *s.selection](const S* from) INLINED { return Terms::lift(from, selection); };
        State runs[L];
#pragma GCC unroll 1
        for (int side = 0; side < L; side += SIDE) {
            const S* from[SIDE];  // beyond the last run, that run again
            State sums[SIDE];
            const auto each = [&](auto body) INLINED { unrolled(SIDE, body); };
            each([&](int r) INLINED {
                from[r] = (const S*)(data + std::min<int64_t>(side + r, count - 1) * s.step);
                sums[r] = blend(is_new, Chain::moved(lift(from[r] + last), last), Chain::identity());
                if (whole || r * L * sizeof(S) % 64 == 0) prefetch(from[r] + last, s.ahead);
            });
            int64_t i = side < count ? 0 : int64_t(whole);
            for (; i + 4 * L <= whole; i += 4 * L)
                each([&](int r) INLINED {
                    const auto pair = [&](const S* at)
                                          INLINED { return Chain::combine(lift(at), Chain::moved(lift(at + L), L)); };
                    for (size_t line = 0; line < 4 * L * sizeof(S); line += 64) prefetch(from[r] + i, s.ahead + line);
                    const State four =
                        Chain::combine(pair(from[r] + i), Chain::moved(pair(from[r] + i + 2 * L), 2 * L));
                    sums[r] = Chain::settle(Chain::combine(sums[r], Chain::moved(four, i)));
                });
#pragma GCC unroll 1
            for (const int64_t end = whole; i < end; i += L)
                each([&](int r) INLINED {
                    prefetch(from[r] + i, s.ahead);  // a line that is left out stalls the whole stream
                    sums[r] = Chain::combine(sums[r], Chain::moved(lift(from[r] + i), i));
                });
            if (4 * L > Chain::UNSETTLED) each([&](int r) INLINED { sums[r] = Chain::settle(sums[r]); });
            each([&](int r) INLINED { runs[side + r] = Chain::moved(sums[r], lane_numbers<T>()); });
        }
        add_chain(states, 0, fold_lanes<L>(runs), places, fresh);
    }

    // The contiguous axis is reduced: each run folds to a vector, and L of those to one vector of outputs.
    // A run that is shorter than a vector is read to the vector's end.
    static void fold_runs(States states, const void* data, const Slabs s, bool fresh) {
        const auto for_each_group = [&](auto body) INLINED {
            for (int64_t first = 0; first < s.count; first += L)
                body(States{(typename Total::Lane*)states.data + first, states.pitch},
                     (const char*)data + first * s.step, s.count - first);
        };
        if (s.length <= L)
            return for_each_group([&](States outputs, const char* runs, int64_t count) INLINED {
                fold_segment(outputs, runs, s, Constant<0>{}, 0, first_lanes<T>(s.length), count, s.places, fresh);
            });
        const Mask<T> is_new = ~first_lanes<T>(-s.length & (L - 1));
        for_each_group([&](States outputs, const char* runs, int64_t count) INLINED {
            for (int64_t start = 0; start < s.length; start += Chain::LONGEST * L) {
                const int64_t n = std::min<int64_t>(Chain::LONGEST * L, s.length - start);
                fold_segment(outputs, runs + start * sizeof(S), s, (n - 1) & -L, n - L, n % L ? is_new : ~Mask<T>{},
                             count, {s.places.first + start * s.places.step, s.places.step}, fresh && !start);
            }
        });
    }
};

}  // namespace fastnn
