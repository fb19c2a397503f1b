// Pooling of any cells and types. One thread or team gathers each output, so nothing needs atomics.
//
// A build either folds each cell with an ACCUMULATOR, or adds up the gradient of the maximum or the AVERAGE in WORK.
// With ACTIVATES, the largest value is that of a bias and an activation, which keeps the order of the sums.
// WINNERS is the type of a dense array of those, or Any.
#include "cells.cuh"
#include "teams.cuh"

constexpr int RESIDENT_BLOCKS = 1, MOST_AXES = 7;

// In the full array, in the pooled one, and among the winners, which in scratch are those of some cells only.
struct Offsets {
    i64 position, cell, winner;

    INLINE Offsets plus(i64 steps, const Offsets& strides) const {
        return {position + steps * strides.position, cell + steps * strides.cell, winner + steps * strides.winner};
    }
};

struct BoxAxis {
    i64 start;
    Divisor extent;  // in packs, on the contiguous axis
    int pooled;      // its place among the pooled axes, or -1
    Offsets strides;
};

// A launch writes one box of its array. A pack has one lane if the contiguous axis is pooled.
struct Parameters {
    Format source, out, winners;
    i64 packs, row;  // in the box; and its extent on the contiguous axis
    int rank, lanes;
    Divisor team;
    BoxAxis box[MOST_AXES];  // innermost first
    PooledAxis pooled[3];    // in index order; with fewer axes, the first ones have length 1
    Offsets origin, pooled_strides[3];
    Activation activation;
};

using Winners = Array<WINNERS, same<WINNERS, Any>>;

// A pack of the box: its index on each pooled axis, and the offsets that the other axes give it.
struct Site {
    int index[3] = {}, lanes;
    Offsets offsets;

    INLINE Site(const Parameters& p, i64 pack) : offsets(p.origin) {
        for (int a = 0; a < p.rank; a++) {
            const i64 step = p.box[a].extent.peel(pack) * (a ? 1 : p.lanes), place = p.box[a].start + step;
            if (a == 0) lanes = lesser<i64>(p.lanes, p.row - step);
            if (p.box[a].pooled < 0) offsets = offsets.plus(place, p.box[a].strides);
            unrolled(3, [&](int n) { index[n] = p.box[a].pooled == n ? place : index[n]; });
        }
    }
    INLINE Offsets at(const Parameters& p, int a, int b, int c) const {
        return offsets.plus(a, p.pooled_strides[0]).plus(b, p.pooled_strides[1]).plus(c, p.pooled_strides[2]);
    }
};

#ifdef ACCUMULATOR
template <class T> using Largest = Extreme<T, true>;
template <class T> using FirstLargest = FirstExtreme<T, true, i64>;
using Exact = Compensated<double>;

template <class T> INLINE T result_of(Largest<T> state, double) { return state.value; }
template <class T> INLINE i64 result_of(FirstLargest<T> state, double) { return state.place; }
INLINE double result_of(Exact state, double count) { return state.result() / count; }
INLINE double result_of(WideSum<Exact> state, double count) { return state.over(count); }

// The members of a team take a cell's elements in turn. A winner is its place among those, in index order.
KERNEL pool(const void* source_data, const void* bias, void* out_data, const int* tables, BY_VALUE Parameters p) {
    using State = ACCUMULATOR;
    using T = State::Input;
    ARRAY(source);
    ARRAY(out);
    i64 pack = thread_number();
    const int team = p.team.value, member = p.team.peel(pack);
    const Site site(p, lesser(pack, p.packs - 1));  // all of a warp's lanes must meet in the join
    int start[3], width[3];
    unrolled(3, [&](int n) {
        const Cells cells{p.pooled[n], tables};
        start[n] = cells.start(site.index[n]), width[n] = cells.width(site.index[n]);
    });
    const i64 volume = i64(width[0]) * width[1] * width[2];

    Pack<State, PACK> states;
    Pack<T, PACK> biases;
    unrolled(PACK, [&](int i) {
        states[i] = State::identity();
        if (ACTIVATES) biases[i] = p.activation.bias_at<T>(bias, site.offsets.position + i);
    });
    int a = 0, b = 0, c = member;
    for (i64 place = member; place < volume; place += team, c += team) {
        for (; c >= width[2]; c -= width[2])
            if (++b == width[1]) b = 0, a++;
        const auto values = source.load<T>(site.at(p, start[0] + a, start[1] + b, start[2] + c).position, site.lanes);
        unrolled(PACK, [&](int i) {
            T value = ACTIVATES ? values[i] + biases[i] : values[i];
            if constexpr (ACTIVATES && finds_place<State>) value = p.activation(value);  // which makes ties
            if (i < p.lanes) states[i] = states[i].join(moved(State::of(value), place));
        });
    }
    Pack<decltype(result_of(states[0], 1)), PACK> results{};
    unrolled(PACK, [&](int i) {
        if (i < p.lanes) results[i] = result_of(join_team(states[i], team), volume);
        if constexpr (ACTIVATES && !finds_place<State>) results[i] = p.activation(results[i]);
    });
    if (member != 0 || pack >= p.packs) return;
    const Offsets own = site.at(p, site.index[0], site.index[1], site.index[2]);
    if constexpr (finds_place<State>) Winners{out_data, p.winners}.store(own.winner, results, site.lanes);
    else out.store(own.cell, results, site.lanes);
}
#else
// Each position adds what its cells give it, in their index order.
KERNEL pool_gradient(const void* source_data, const void* winners, void* out_data, const int* tables,
                     BY_VALUE Parameters p) {
    ARRAY(source);
    ARRAY(out);
    if (thread_number() >= p.packs) return;
    const Site site(p, thread_number());
    const int* const index = site.index;
    const Cells deep{p.pooled[0], tables}, down{p.pooled[1], tables}, across{p.pooled[2], tables};
    Pack<WORK, PACK> totals{};
    for (int a = deep.first_holding(index[0]); a <= deep.last_holding(index[0]); a++)
        for (int b = down.first_holding(index[1]); b <= down.last_holding(index[1]); b++)
            for (int c = across.first_holding(index[2]); c <= across.last_holding(index[2]); c++) {
                const Offsets cell = site.at(p, a, b, c);
                const i64 height = down.width(b), width = across.width(c);
                const i64 row = (index[0] - deep.start(a)) * height + (index[1] - down.start(b));
                const i64 place = row * width + (index[2] - across.start(c));
                const auto terms = source.load<WORK>(cell.cell, site.lanes);
                Pack<i64, PACK> chosen;
                if (!AVERAGE) chosen = Winners{winners, p.winners}.load<i64>(cell.winner, site.lanes);
                unrolled(PACK, [&](int i) {
                    if (AVERAGE) totals[i] += terms[i] / WORK(deep.width(a) * height * width);
                    else if (chosen[i] == place) totals[i] += terms[i];
                });
            }
    out.store(site.at(p, index[0], index[1], index[2]).position, totals, site.lanes);
}
#endif
