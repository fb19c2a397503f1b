// Moving statistics in one launch. A block copies a tile and its halo to shared memory, joins the windows there in one
// pass for each of their axes, and copies the results out. A pass finds its own axis contiguous, and beyond the array
// terms that change nothing. So it reads at constant offsets, and tests no bounds.
//
// A thread joins a run of windows at once. They all hold one middle, and each adds a suffix of what lies before that
// and a prefix of what follows (van Herk; Gil and Werman). A long middle is made of the runs' totals in the same way.
// An odd RUN, and odd steps between lines, spread a warp over all the banks.
#include "moving.cuh"
#include "teams.cuh"
#include "window.cuh"

using Chain = Held<GAPS, FORMULA::Chain>;
using Total = Held<GAPS, FORMULA::Total>;
static_assert(sizeof(Total) == STATE_BYTES, "moving.py has the wrong size for these states");
constexpr int RUN = 7, BATCH = sizeof(Value) > 4 ? 4 : 8;
constexpr bool HAS_UNITS = !same<FORMULA::Wider, void>, IS_VARIANCE = FIELDS<Total> > 2;
constexpr bool IS_USUAL = !STRIDED && sizeof(Index) == 4 && RANK == 3 && !(BOX && GAPS && sizeof(Value) > 4);
constexpr int RESIDENT_BLOCKS = !IS_USUAL                      ? 1
                                : IS_VARIANCE                  ? (HAS_UNITS || BOX ? 2 : 3)
                                : STATE_BYTES > 8 || HAS_UNITS ? 4
                                                               : 6;

struct MovingAxis {
    i64 length, stride;  // in the array
    int tile, before, after;
    Divisor tiles;

    INLINE int count_at(Index position) const {
        return lesser<Index>(before, position) + 1 + lesser<Index>(after, Index(length) - 1 - position);
    }
};

using Corner = Pack<Index, RANK>;  // of the block's tile
using Place = Pack<int, RANK>;

// Turns a task's place into an offset.
struct Steps {
    int of[RANK];
    INLINE int operator()(const Place& place) const {
        int offset = 0;
        unrolled(RANK, [&](int a) { offset += place[a] * of[a]; });
        return offset;
    }
};

// A box of tasks.
struct Tasks {
    int count;
    Divisor extents[RANK];
    INLINE Place place_of(int task) const {
        Place place{task};
        UNROLL for (int a = RANK - 1; a > 0; a--) place[a] = extents[a].peel(place[0]);
        return place;
    }
    template <class Body> INLINE void operator()(Body body) const {
#pragma unroll 1
        for (int task = threadIdx.x; task < count; task += THREADS) body(place_of(task));
        __syncthreads();
    }
};

// So many tasks take the positions of each line along the main axis by turns.
struct Copy {
    i64 stride;                              // from one of a task's positions to the next, as `step` is in the buffer
    int axis, extent, sharers, step, start;  // the last is the buffer's, in bytes
    Tasks tasks;
    Steps slots;
};

// On its own axis, a task's place is its run; or for a scan, twice its period and its direction.
struct Pass {
    MovingAxis axis;
    int taps, source, target, target_step, totals_step;
    int period, runs;  // the totals that a middle holds, or 0; and how many there are
    Divisor team;      // of one scan
    int piece;         // the totals of a member
    Tasks folds, scans, windows;
    Steps run, terms, results, totals;
};

struct Parameters {
    Format x, out;
    MovingOptions options;
    bool skipna, has_three;  // passes
    int suffixes, prefixes;  // where the totals' buffers start
    MovingAxis axes[RANK];
    Copy copy_in, copy_out;
    Pass first, second, last;
};

template <class T> INLINE T* shared(int start) { return (T*)(dynamic_shared_memory() + start); }

// Fills each slot with body(value, is_held); or else calls body(cursor, is_held, slot).
template <bool READING, class Body>
INLINE void copy(const Parameters& p, const Corner& corner, const Copy& copy, Array<ELEMENT> array, Body body) {
    copy.tasks([&](const Place& place) {
        i64 number = 0;
        int turn = 0, begin = 0, held = 0;  // the last two are of the line's positions
        bool is_outside = false;
        unrolled(RANK, [&](int a) {
            const Index first = corner[a] - (READING ? p.axes[a].before : 0), length = p.axes[a].length;
            number += i64(first + place[a]) * Index(p.axes[a].stride);
            if (a == copy.axis) {
                turn = place[a], begin = greater<Index>(-first, 0);
                held = lesser<Index>(length - first, copy.extent) - begin;
            } else {
                is_outside |= !is_below(first + place[a], length);
            }
        });
        Cursor cursor{array, number, Index(copy.stride)};
        Value* slot = shared<Value>(copy.start) + copy.slots(place);
#pragma unroll 1
        for (; turn < copy.extent; turn += BATCH * copy.sharers) {
            const auto move = [&](bool is_whole) {
                const auto is_held = [&](int k) {
                    return !is_outside && (is_whole || is_below(turn - begin + k * copy.sharers, held));
                };
                Pack<Value, BATCH> values;
                if (READING) unrolled(BATCH, [&](int k) { values[k] = cursor.next<Value>(is_held(k)); });
                unrolled(BATCH, [&](int k) {
                    if constexpr (!READING) body(cursor, is_held(k), is_held(k) ? *slot : 0);
                    else if (is_whole || turn + k * copy.sharers < copy.extent) *slot = body(values[k], is_held(k));
                    slot += copy.step;
                });
            };
            if (turn >= begin && turn - begin + (BATCH - 1) * copy.sharers < held) move(true);
            else move(false);
        }
    });
}

INLINE Total with_term(const Total& state, const Total& term) { return state.join(term); }
INLINE Chain with_term(const Chain& state, Value term) {
    if constexpr (GAPS) return term == term ? added(state, Lane(term), true) : state;
    else return state.join(Chain::of(term));
}

template <int N, class State, class Term> INLINE State with_terms(State state, const Term* terms) {
    unrolled(N, [&](int k) { state = with_term(state, terms[k]); });
    return state;
}

// The totals of the runs from the second on, as suffixes and prefixes of their periods. A prefix lacks its own.
template <class State, class Term> INLINE void make_totals(const Parameters& p, const Pass& pass) {
    Total *const suffixes = shared<Total>(p.suffixes), *const prefixes = shared<Total>(p.prefixes);
    pass.folds([&](const Place& place) {
        const State chain = with_terms<RUN>(State::identity(), shared<Term>(pass.source) + pass.terms(place) + RUN);
        suffixes[pass.totals(place)] = prefixes[pass.totals(place)] = widened<Total>(chain);
    });
#pragma unroll 1
    for (int round = 0; round < pass.scans.count * int(pass.team.value); round += THREADS) {
        int task = round + threadIdx.x;
        const int member = pass.team.peel(task), skipped = member * pass.piece;
        const Place place = pass.scans.place_of(task);
        const int turn = pass.run(place), first = turn / 2 * pass.period;
        const int all = lesser(pass.period, pass.runs - first);
        const int count = task < pass.scans.count ? lesser(all - skipped, pass.piece) : 0;
        const bool is_suffix = turn % 2;
        const int step = is_suffix ? -pass.totals_step : pass.totals_step;
        Total* const own = (is_suffix ? suffixes : prefixes) + pass.totals(place) +
                           (first + (is_suffix ? all - 1 - skipped : skipped) - turn) * pass.totals_step;
        Total total = Total::identity();
        if (pass.team.value > 1) {
#pragma unroll 1
            for (int run = 0; run < count; run++) total = total.join(own[run * step]);
            total = join_earlier(total, member, pass.team.value);
        }
#pragma unroll 1
        for (int run = 0; run < count; run++) {
            const Total earlier = total;
            total = total.join(own[run * step]);
            own[run * step] = is_suffix ? total : earlier;
        }
    }
    __syncthreads();
}

template <class State, class Term>
INLINE Pack<State, RUN> join_run(const Parameters& p, const Pass& pass, const Place& place) {
    const Term* const terms = shared<Term>(pass.source) + pass.terms(place);
    Pack<State, RUN> windows;
    State state = State::identity();
    if (pass.taps < RUN) {
        unrolled(RUN, [&](int k) { windows[k] = with_term(state, terms[k]); });
        UNROLL for (int tap = 1; tap < RUN - 1 && tap < pass.taps; tap++)
            unrolled(RUN, [&](int k) { windows[k] = with_term(windows[k], terms[tap + k]); });
        return windows;
    }
    if (pass.period) {
        const int own = pass.totals(place), later = own + pass.period * pass.totals_step;
        state = widened<State>(shared<Total>(p.suffixes)[own].join(shared<Total>(p.prefixes)[later]));
    }
    const Term *middle = terms + (pass.period + 1) * RUN, *const end = terms + pass.taps;
#pragma unroll 1
    for (; middle + RUN <= end; middle += RUN) state = with_terms<RUN>(state, middle);
    UNROLL for (int k = 0; k < RUN - 1 && middle + k < end; k++) state = with_term(state, middle[k]);
    UNROLL for (int k = RUN - 1; k >= 0; k--) windows[k] = state = with_term(state, terms[k]);
    state = State::identity();
    UNROLL for (int k = 1; k < RUN; k++) state = with_term(state, end[k - 1]), windows[k] = windows[k].join(state);
    return windows;
}

template <bool IS_FIRST, bool IS_LAST>
INLINE void join_windows(const Parameters& p, const Corner& corner, const Pass& pass) {
    using State = Either<IS_FIRST, Chain, Total>;
    using Term = Either<IS_FIRST, Value, Total>;
    if (pass.period) make_totals<State, Term>(p, pass);
#pragma unroll 1
    for (int round = 0; round < pass.windows.count; round += THREADS) {
        const bool has_task = round + threadIdx.x < pass.windows.count;
        const Place place = pass.windows.place_of(round + threadIdx.x);
        Pack<State, RUN> windows;
        if (has_task) windows = join_run<State, Term>(p, pass, place);
        if (!BOX) __syncthreads();  // since its results replace terms, which no later round needs
        if (!has_task) continue;
        auto* const results = shared<Either<IS_LAST, Value, Total>>(pass.target) + pass.results(place);
        const auto finish = [&](auto count) {
            if constexpr (IS_LAST)
                unrolled(RUN, [&](int k) {
                    results[k] = Tally<FORMULA>(count(k), p.options).result(windows[k], p.options);
                });
        };
        if constexpr (!IS_LAST) {
            unrolled(RUN, [&](int k) { results[k * pass.target_step] = widened<Total>(windows[k]); });
        } else if constexpr (GAPS) {
            finish([&](int k) { return count_of(windows[k]); });
        } else if (!p.options.is_mean && p.options.min_count <= 1) {
            finish([&](int) { return Lane(1); });
        } else {
            int across = 1;
            Index first = 0;
            unrolled(RANK, [&](int a) {
                if (pass.run.of[a]) first = corner[a] + place[a] * RUN;
                else if (BOX) across *= p.axes[a].count_at(corner[a] + place[a]);
            });
            const MovingAxis& axis = pass.axis;
            if (first >= axis.before && first + RUN + axis.after <= Index(axis.length))
                finish([&](int) { return Lane(across * pass.taps); });
            else finish([&](int k) { return Lane(across * axis.count_at(first + k)); });
        }
    }
    __syncthreads();
}

// Only float64 can leave the range. A tile with huge or tiny values is computed again in two other units, for the
// results that those have spoilt. An exponent says which: 0 at first.
constexpr int UNIT_EXPONENT = 600;

INLINE double power_of_two(int exponent) { return from_bits<double>(u64(1023 + exponent) << 52); }

INLINE bool is_unusual(double value) {
    const unsigned exponent = bits_of(value) >> 52 & 0x7ff;
    return (exponent > 1023 + 400 && exponent < 0x7ff) || (FORMULA::LEAST > 0 && exponent < 1023 - 300 && value != 0);
}

// Returns whether this thread has met an unusual value.
INLINE bool compute(const Parameters& p, const Corner& corner, Array<ELEMENT> x, Array<ELEMENT> out, int exponent) {
    bool has_unusual = false;
    copy<true>(p, corner, p.copy_in, x, [&](Value value, bool is_held) -> Value {
        if constexpr (HAS_UNITS) has_unusual |= is_unusual(value), value *= power_of_two(-exponent);
        // A variance always has gaps, beyond the array. An inf spoils it as a NaN should.
        if constexpr (IS_VARIANCE) value = value != value && !p.skipna ? infinity<Value>() : value;
        if constexpr (GAPS) return is_held ? value : not_a_number<Value>();
        else return is_held ? value : Value(field_of(Chain::identity(), 0));
    });
    join_windows<true, !BOX>(p, corner, p.first);
    if constexpr (BOX) {
        if (p.has_three) join_windows<false, false>(p, corner, p.second);
        join_windows<false, true>(p, corner, p.last);
    }
    copy<false>(p, corner, p.copy_out, out, [&](Cursor& cursor, bool is_wanted, Value result) {
        if constexpr (HAS_UNITS)
            if (exponent) {
                const double earlier = Cursor(cursor).next<double>(is_wanted), unit = power_of_two(exponent);
                const bool has_underflowed = magnitude(earlier) < FORMULA::LEAST && is_finite(result);
                // An inf may also be that of a narrower dtype, and then this unit is too large.
                const bool has_overflowed = !is_finite(earlier) && magnitude(result) >= FORMULA::LEAST;
                is_wanted &= exponent < 0 ? has_underflowed : has_overflowed;
                result = IS_VARIANCE && !p.options.is_root ? result * unit * unit : result * unit;
            }
        cursor.put(is_wanted, result);
    });
    return has_unusual;
}

KERNEL moving(const void* x_data, void* out_data, BY_VALUE Parameters p) {
    ARRAY(x);
    ARRAY(out);
    Corner corner;
    int rest = blockIdx.x;
    UNROLL for (int a = RANK - 1; a >= 0; a--) {
        const int number = a ? p.axes[a].tiles.peel(rest) : rest;
        corner[a] = computed_here(number) * Index(p.axes[a].tile);
    }
#pragma unroll 1
    for (int exponent = 0;; exponent = exponent ? UNIT_EXPONENT : -UNIT_EXPONENT) {
        const bool has_unusual = compute(p, corner, x, out, exponent);
        if (!HAS_UNITS || exponent > 0 || !__syncthreads_or(has_unusual)) return;
    }
}
