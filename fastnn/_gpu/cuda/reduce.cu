// Every reduction, with REDUCER as the operator.
//
// A team of lanes within one warp folds one slice of a unit, and joins its lanes by shuffles. A unit is one output
// if the contiguous axis is reduced, or a pack of outputs if it is kept. If there are several slices, a second
// pass merges them. Teams and slices depend on the shape alone: the launch only decides which warp takes which.
#include "reducers.cuh"

using State = REDUCER;
constexpr int IN_FLIGHT = 4;  // packs that a lane asks for before it uses the first, to cover the memory's latency

struct Geometry {
    i64 warps, team, units, outputs, slices;
    i64 width;           // of the contiguous axis
    i64 items, stint;    // packs to fold for each unit, and in each slice
    Divisor row_packs;   // along the contiguous axis
    Divisor unit_warps;  // the warps that hold one slice of every unit
    Axes<20> kept, reduced;  // the axes other than the contiguous one
};

template <class S> INLINE bool has_found(const S&) { return false; }
template <bool ANY> INLINE bool has_found(const Search<ANY>& search) { return search.found; }

template <bool COLUMNS>
INLINE void fold(const Array<ELEMENT>& x, const Array<Any>& out, const Geometry& g, double divisor, State* partials) {
    constexpr int OUTPUTS = COLUMNS ? PACK : 1;
    // Either way, neighbouring lanes read neighbouring packs.
    const int lane = threadIdx.x % 32, team = g.team, teams = 32 / team;
    const int member = COLUMNS ? lane / teams : lane % team, seat = COLUMNS ? lane % teams : lane / team;

    for (i64 warp = thread_number() / 32; warp < g.warps; warp += thread_count() / 32) {
        i64 slice = warp;
        const i64 unit = g.unit_warps.peel(slice) * teams + seat;
        i64 outer = unit;
        const i64 column = COLUMNS ? g.row_packs.peel(outer) * PACK : 0, start = g.kept.offset(outer) + column;
        const i64 end = unit < g.units ? lesser((slice + 1) * g.stint, g.items) : 0;

        Pack<State, OUTPUTS> totals;
        for_each_item<OUTPUTS>([&](int i) { totals[i] = State::identity(); });
        for (i64 item = slice * g.stint + member; item < end; item += IN_FLIGHT * team) {
            Pack<typename State::Input> packs[IN_FLIGHT];
            int counts[IN_FLIGHT];
            for_each_item<IN_FLIGHT>([&](int k) {
                i64 row = item + k * team;
                const bool exists = row < end;
                const i64 along = COLUMNS ? 0 : g.row_packs.peel(row) * PACK;
                counts[k] = exists ? lesser<i64>(PACK, g.width - column - along) : 0;
                packs[k] = x.template load<typename State::Input>(start + g.reduced.offset(row) + along, counts[k]);
            });
            bool settled = true;
            for_each_item<OUTPUTS>([&](int output) {
                State sum = State::identity();
                for_each_item<IN_FLIGHT>([&](int k) {
                    for_each_item<PACK / OUTPUTS>([&](int i) {
                        if (output + i < counts[k]) sum.add(State::of(packs[k][output + i]));
                    });
                });
                totals[output].merge(sum);
                settled &= has_found(totals[output]) || output >= counts[0];
            });
            if (settled) break;
        }

        for_each_item<OUTPUTS>([&](int i) { join_team(totals[i], team, COLUMNS ? teams : 1); });
        if (member != 0 || unit >= g.units) continue;
        const i64 first = COLUMNS ? outer * g.width + column : unit;
        const int count = COLUMNS ? lesser<i64>(PACK, g.width - column) : 1;
        if (g.slices > 1) {
            for_each_item<OUTPUTS>([&](int i) {
                if (i < count) partials[(first + i) * g.slices + slice] = totals[i];
            });
        } else {
            Pack<decltype(totals[0].result(1)), OUTPUTS> results;
            for_each_item<OUTPUTS>([&](int i) { results[i] = totals[i].result(divisor); });
            out.store(first, results, count);
        }
    }
}

KERNEL reduce_runs(INPUT(x), OUTPUT(out), BY_VALUE Geometry g, double divisor, State* partials) {
    fold<false>({x_data, x_format}, {out_data, out_format}, g, divisor, partials);
}

KERNEL reduce_columns(INPUT(x), OUTPUT(out), BY_VALUE Geometry g, double divisor, State* partials) {
    fold<true>({x_data, x_format}, {out_data, out_format}, g, divisor, partials);
}

// An output's slices are adjacent, so its team reads them coalesced.
KERNEL merge_slices(const State* partials, OUTPUT(out), i64 outputs, i64 slices, i64 team, double divisor) {
    ARRAY(Any, out);
    const int member = threadIdx.x % team, seat = threadIdx.x % 32 / team, teams = 32 / team;
    for (i64 first = thread_number() / 32 * teams; first < outputs; first += thread_count() / 32 * teams) {
        const i64 output = first + seat;
        State total = State::identity();
        for (i64 slice = member; output < outputs && slice < slices; slice += team)
            total.merge(partials[output * slices + slice]);
        join_team(total, team, 1);
        if (member == 0 && output < outputs) out.set(output, total.result(divisor));
    }
}
