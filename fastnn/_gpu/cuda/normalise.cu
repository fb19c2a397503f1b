// The steps of a FORMULA of _math/normalise.hpp on slices in registers, in the precision WORK.
//
// A TEAM of threads holds a slice, or a piece of a long one. Each member has TURNS packs of LANES adjacent items.
// Neighbouring threads are members of one team, or with ACROSS of neighbouring teams. All that follows from the shape.
#include "normalise.hpp"
#include "teams.cuh"

using T = WORK;
constexpr int TEAMS = THREADS / TEAM;
constexpr int STATE_BYTES = 48;  // of shared memory, for each thread; and then any SHARED_SUMS

enum Access { ABSENT, SAME, ADJACENT, APART };  // of a pack's items
// With BY_ITEM a team takes several slices in rounds, and has a sum for each item. With BY_SLICE it takes several
// pieces, and has one sum.
enum Summing { NO_SUMS, BY_ITEM, BY_SLICE };

// The usual builds fit 40 registers or 48, and their gradients 64.
constexpr bool IS_USUAL = same<T, float> && sizeof(Index) == 4 && RANK <= 2 && KEPT_RANK <= 2 && TURNS <= 12 &&
                          (ACROSS || X_ACCESS == ADJACENT) && !same<FORMULA<T>, NanLayerNorm<T>>;
constexpr bool IS_NORM = same<FORMULA<T>, LayerNorm<T>> || same<FORMULA<T>, RmsNorm<T>>;
constexpr bool IS_CROWDED = TURNS * LANES > 16 || OTHER_ACCESS != ABSENT || (IS_NORM && PHASE && TURNS > 4);
constexpr bool TAKES_48 = LANES == 8 || (same<FORMULA<T>, LayerNorm<T>> && !PHASE && TURNS * LANES > 12);
constexpr int FORWARD_BLOCKS = IS_CROWDED ? 1 : TAKES_48 ? 5 : 6;
constexpr int GRADIENT_BLOCKS = TURNS * LANES > 8 || (PHASE && SUMMING == BY_ITEM) ? 1 : 4;
constexpr int RESIDENT_BLOCKS = !IS_USUAL ? 1 : IS_GRADIENT ? GRADIENT_BLOCKS : FORWARD_BLOCKS;

struct Parameters {
    SplitAxes<KEPT_RANK, RANK> x, other, scale, bias, out;
    Axes<PHASE ? MOST_STRIDES : 1> states, sums;
    i64 state_step, sum_step;  // from word to word
    NormaliseOptions options;
    i64 teams, slices, items, rounds, table_half;  // the second counts those of a slab
    Divisor abreast, pieces;                       // the teams of one piece of a slab, and the pieces
};

template <class E, int ACCESS, class VIA = RESULT> struct Strided {
    const E* data;
    const SplitAxes<KEPT_RANK, RANK>& layout;

    INLINE E* address(Index slice, Index item) const { return (E*)data + layout.offset(slice, item); }
    INLINE Pack<T, LANES> load(Index slice, Index item, T neutral = 0) const {
        Aligned<E, LANES> given;
        if constexpr (ACCESS == ADJACENT) given = *(const Aligned<E, LANES>*)address(slice, item);
        else unrolled(ACCESS ? LANES : 0, [&](int i) { given[i] = *address(slice, item + (ACCESS == APART) * i); });
        Pack<T, LANES> values;
        if constexpr (ACCESS == ABSENT) unrolled(LANES, [&](int i) { values[i] = neutral; });
        else values = convert_pack<T>(convert_pack<VIA>(given));
        return values;
    }
    INLINE void store(Index slice, Index item, Pack<T, LANES> values) const {
        const Aligned<E, LANES> results{convert_pack<E>(values)};
        if constexpr (ACCESS == ADJACENT) *(Aligned<E, LANES>*)address(slice, item) = results;
        else unrolled(LANES, [&](int i) { *address(slice, item + i) = results[i]; });
    }
};

// Every member gets the same bits. All of a block's threads must call this.
template <bool COMMUTES, class A> INLINE A join_members(A state) {
    constexpr int NEAREST = ACROSS ? TEAMS : 1, SPAN = NEAREST * TEAM, APART = greater(NEAREST, 32);
    UNROLL for (int distance = NEAREST; distance < lesser(SPAN, 32); distance *= 2) {
        const A other = shuffled(state, [&](int word) { return __shfl_xor_sync(0xffffffff, word, distance); });
        const bool is_later = !COMMUTES && threadIdx.x & distance;
        state = (is_later ? other : state).join(is_later ? state : other);
    }
    if constexpr (SPAN > APART) {
        static_assert(sizeof(A) <= STATE_BYTES);
        A* const states = (A*)dynamic_shared_memory();
        const A* const first = states + (ACROSS ? threadIdx.x % TEAMS : threadIdx.x / TEAM * TEAM);
        states[threadIdx.x] = state;
        __syncthreads();
        state = *first;
#pragma unroll(COMMUTES ? 8 : 1)
        for (int other = APART; other < SPAN; other += APART) state = state.join(first[other]);
        __syncthreads();
    }
    return state;
}

template <template <class> class Known, class U> INLINE Known<T> narrowed(Known<U> known) {
    return from_fields<Known<T>>([&](int f) { return T(field_of(known, f)); });
}

using Sums = TwoSums<Sum<double>>;
constexpr int SUM_COUNT = SUMMING == BY_ITEM ? TURNS * LANES : 1;

struct Registers {
    static constexpr Phase phase = Phase(PHASE);
    static constexpr bool has_other = OTHER_ACCESS != ABSENT, has_table = SUMMING != NO_SUMS;
    const Parameters& p;
    const NormaliseOptions& options;
    Strided<SCALE, SCALE_ACCESS> scale;
    Strided<BIAS, BIAS_ACCESS> bias;
    Strided<RESULT, OUT_ACCESS> out;
    const double *states, *given_totals;
    Index slice, first;  // the second is the thread's first item
    bool exists;         // or else the slice stands in for one beyond the last
    Pack<T, LANES> values[TURNS], others[TURNS];
    Sums own_sums[SUM_COUNT];

    INLINE bool has(int turn) const {
        return (!PHASE && turn < TURNS - 1) || first + turn * TEAM * LANES < Index(p.items);
    }
    // One that exists, so that no branch comes between several loads.
    INLINE Index item(int turn) const { return has(turn) ? first + turn * TEAM * LANES : 0; }
    INLINE Sums& sums(int number) {
        Sums* const shared = (Sums*)(dynamic_shared_memory() + THREADS * STATE_BYTES);
        return SHARED_SUMS ? shared[number * THREADS + threadIdx.x] : own_sums[number];
    }

    // Calls body(lane, element) for a pack.
    template <class U = T, class Body> INLINE void each(int turn, Body body) const {
        const auto scales = scale.load(slice, item(turn), 1), biases = bias.load(slice, item(turn), -0.0);
        unrolled(LANES, [&](int i) { body(i, Element<U>{values[turn][i], others[turn][i], scales[i], biases[i]}); });
    }

    // A chain has digits enough for the whole team, unless it must be short.
    template <class Steps, class Term, class Finish, class... K>
    INLINE auto fold(Steps, Term term, Finish finish, K... known) {
        using Chain = typename Steps::Chain;
        using Total = typename Steps::Total;
        Chain chain = Chain::identity();
        unrolled(TURNS, [&](int turn) {
            if (turn && turn * LANES % 16 == 0) chain = settled(chain);  // or a sum of squares would round
            if (has(turn))
                each(turn, [&](int, Element<T> element) {
                    const auto value = term(element, known...);
                    if constexpr (Steps::SKIPS_NAN) chain = is_nan(value) ? chain : chain.join(Chain::of(value));
                    else chain = chain.join(Chain::of(value));
                });
        });
        if constexpr (same<Total, ScaledDeviations>)
            return narrowed(finish(join_members<false>(widened<Total>(chain))));
        else return narrowed(finish(widened<Total>(join_members<true>(settled(chain)))));
    }

    template <class State> static INLINE State read(const double* words, Index step) {
        return from_fields<State>([&](int f) { return typename State::Lane(words[f * step]); });
    }
    template <class State, class Finish> INLINE auto given(State, Finish finish) const {
        return narrowed(finish(read<State>(states + p.states.offset(slice), p.state_step)));
    }
    INLINE Two<T> given_sums() const { return read<Two<T>>(given_totals + p.sums.offset(slice), p.sum_step); }

    template <class Terms> INLINE void add_up(Terms terms) {
        unrolled(TURNS, [&](int turn) {
            if (exists && has(turn))
                each<double>(turn, [&](int i, Element<double> element) {
                    Sums& own = sums((turn * LANES + i) % SUM_COUNT);
                    own = own.join(Sums::of(terms(element)));
                });
        });
    }

    template <class Value, class... K> INLINE void map_pack(int turn, Value value, K... known) {
        each(turn, [&](int i, Element<T> element) { values[turn][i] = value(element, known...); });
    }
    template <class Value, class... K> INLINE void map(Value value, K... known) {
        unrolled(TURNS, [&](int turn) { map_pack(turn, value, known...); });
    }
    template <class Value, class... K> INLINE void finish(Value value, K... known) {
        unrolled(TURNS, [&](int turn) {
            if (exists && has(turn)) map_pack(turn, value, known...), out.store(slice, item(turn), values[turn]);
        });
    }
};

KERNEL normalise(const ELEMENT* x, const OTHER* other, const SCALE* scale, const BIAS* bias, const double* states,
                 const double* sums, RESULT* out, double* table, BY_VALUE Parameters p) {
    const int member = ACROSS ? threadIdx.x / TEAMS : threadIdx.x % TEAM;
    const Index team = Index(blockIdx.x) * TEAMS + (ACROSS ? threadIdx.x % TEAMS : threadIdx.x / TEAM);
    Index slab = lesser<Index>(team, p.teams - 1);
    const Index place = p.abreast.peel(slab), piece = PHASE ? p.pieces.peel(slab) : 0;
    const int rounds = SUMMING ? p.rounds : 1;
    Registers s{p, p.options, {scale, p.scale}, {bias, p.bias}, {out, p.out}, states, sums};
    unrolled(SUM_COUNT, [&](int i) { s.sums(i) = Sums::identity(); });

#pragma unroll 1
    for (int round = 0; round < rounds; round++) {
        const Index slice = place + (SUMMING == BY_ITEM ? round * Index(p.abreast.value) : 0);
        s.slice = slab * Index(p.slices) + lesser<Index>(slice, p.slices - 1);
        s.first = ((SUMMING == BY_SLICE ? piece * rounds + round : piece) * TURNS * TEAM + member) * LANES;
        s.exists = team < Index(p.teams) && slice < Index(p.slices);
        unrolled(TURNS, [&](int turn) {
            s.values[turn] = Strided<ELEMENT, X_ACCESS, T>{x, p.x}.load(s.slice, s.item(turn));
            s.others[turn] = Strided<OTHER, OTHER_ACCESS>{other, p.other}.load(s.slice, s.item(turn));
        });
        FORMULA<T>::run(s);
    }

    const auto put = [&](Index at, Sums both) {
        table[at] = both.first.sum, table[at + p.table_half] = both.second.sum;
    };
    if constexpr (SUMMING == BY_SLICE) {
        const Sums total = join_members<true>(s.sums(0));
        if (team < p.teams && member == 0) put(team, total);
    } else if constexpr (SUMMING == BY_ITEM) {
        const Index row = (slab * Index(p.abreast.value) + place) * Index(p.items);
        unrolled(TURNS * LANES, [&](int i) {
            if (team < p.teams && s.has(i / LANES)) put(row + s.item(i / LANES) + i % LANES, s.sums(i));
        });
    }
}
