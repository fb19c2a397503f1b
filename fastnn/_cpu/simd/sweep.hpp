// The windows of a bundle of lines, at three joins an element whatever their size (van Herk; Gil and Werman).
//
// A line is cut into periods as long as the window, so a window is the end of one period and the start of the next.
// A long period is cut again, into runs. With 9 taps in runs of 3, the window from 4 to 12 is the suffix 4 and 5, the
// totals of the runs from 6 and from 9, and the prefix 12. So only totals leave the cache, and no chain is long.
#pragma once

#include "bundles.hpp"
#include "moving.hpp"

namespace fastnn {

// An accumulator for each vector of a bundle. Their joins do not wait for each other.
template <class A, int VECTORS> struct Abreast {
    A of[VECTORS];

    template <class Each> static INLINE Abreast each(Each each) {
        if constexpr (VECTORS == 1) return {{each(0)}};
        else return {{each(0), each(1)}};
    }
    static INLINE Abreast identity() {
        return each([](int) INLINED { return A::identity(); });
    }
    template <class B> static INLINE Abreast from(const B& b) {
        return each([&](int v) INLINED { return widened<A>(b.of[v]); });
    }
    INLINE Abreast join(const Abreast& b) const {
        return each([&](int v) INLINED { return of[v].join(b.of[v]); });
    }
};

// Differences from a pivot that all the windows of a run hold. So neither a term nor a join has to look for one.
struct SharedPivot {
    using Lane = double;
    Doubles pivot, sum, squares;

    INLINE SharedPivot join(SharedPivot other) const { return {pivot, sum + other.sum, squares + other.squares}; }
};
template <class M> INLINE SharedPivot added(SharedPivot state, Doubles value, M) {
    const Doubles difference = value - state.pivot;
    return {state.pivot, state.sum + difference, mul_add(difference, difference, state.squares)};
}
template <> INLINE Differences widened(SharedPivot state) { return {Doubles{}, state.pivot, state.sum, state.squares}; }

// F is a formula of moving.hpp. With gaps, NaNs are left out and the accumulators count the rest.
template <class F, bool HAS_GAPS, bool OF_ELEMENTS> struct Sweep {
    using Total = Held<HAS_GAPS, typename F::Total>;
    using Chain = Either<OF_ELEMENTS, Held<HAS_GAPS, typename F::Chain>, Total>;
    using S = typename F::Input;
    using T = typename Total::Lane;
    using Term = Either<OF_ELEMENTS, S, T>;
    // A bundle is at most a cache line wide: a wider one would take more tables through the buffer.
    static constexpr int VECTORS = IS_AVX512 || (FIELDS<Total> > 2 && same<S, double>) ? 1 : 2;
    static constexpr int L = lanes<T>, W = VECTORS * L;
    static constexpr int RUN = same<Total, Held<HAS_GAPS, typename F::Chain>> ? 64 : 32;
    static constexpr int TERM_FIELDS = OF_ELEMENTS ? 1 : FIELDS<Total>;
    static constexpr bool HAS_FILLER = HAS_GAPS || !OF_ELEMENTS || FIELDS<Chain> == 1;  // a term that changes nothing
    using Chains = Abreast<Chain, VECTORS>;
    using Totals = Abreast<Total, VECTORS>;
    using Terms = BundleRows<Term>;

    const Target& target;
    const MovingOptions options;
    const i64 taps, length, runs = (taps + RUN - 1) / RUN, run = (taps + runs - 1) / runs;
    const Bundle<W> from, to;
    Cursor<Term, TERM_FIELDS, W> tail{from}, far{from}, &head = runs > 1 ? far : tail;
    Cursor<S, 1, W> results{to};
    Cursor<T, FIELDS<Total>, W> states{to};
    Chains run_suffixes[RUN];
    Mask<T> begins[VECTORS], ends[VECTORS];
    // Without gaps, a window's count follows from where it is.
    T before = 0, after = 0;
    Vec<T> to_start[VECTORS], to_end[VECTORS];    // from each lane's first window to the array's ends
    Vec<T> across[VECTORS];                       // the elements that it holds at each position
    i64 first_whole = 0, last_whole = INT64_MAX;  // of the windows that those ends cut in no lane

    Sweep(const Target& t, const View& source, Window w, const Place* places, i64 length, MovingOptions options)
        : target(t),
          options(options),
          taps(w.taps),
          length(length),
          from(source, places, w.first, INT32_MAX),
          to(t.to, places, 0, length) {
        for (int f = 0; f < TERM_FIELDS; f++)
            tail.fillers[f] = far.fillers[f] = HAS_GAPS && OF_ELEMENTS ? T(NAN) : field_of(Chain::identity(), f)[0];
        for (int i = 0; i < W; i++) {
            begins[i / L][i % L] = from.begin[i], ends[i / L][i % L] = from.end[i], across[i / L][i % L] = 1;
            if (HAS_GAPS || t.step != FINISH) continue;
            const BoxAxis& axis = t.axes[t.axis];
            const i64 position = axis.start + places[i].position, room = axis.length - 1 - position;
            before = axis.before, after = axis.after, to_start[i / L][i % L] = position, to_end[i / L][i % L] = room;
            first_whole = std::max(first_whole, axis.before - position);
            last_whole = std::min(last_whole, room - axis.after);
        }
    }

    // The states with the term at first + k. Where the run IS_CUT, some lanes may lack that.
    template <bool IS_CUT, class Each>
    INLINE Each with_term(const Each& so_far, const Terms& rows, i64 first, i64 k) const {
        return Each::each([&](int v) INLINED {
            const auto& state = so_far.of[v];
            if constexpr (!OF_ELEMENTS) {
                return state.join(read_state<Chain>(Whole{v * L}, rows[k], rows.field_step));
            } else {
                const Vec<T> value = load_as<T>(rows[k] + v * L);
                const Mask<T> position = splat<Int<T>>(first + k);
                if constexpr (HAS_GAPS) return added(state, value, value == value);
                else if constexpr (HAS_FILLER) return state.join(Chain::of(value));
                else if constexpr (!IS_CUT) return added(state, value, ~Mask<T>{});
                else return added(state, value, ~exceeds(begins[v], position) & exceeds(ends[v], position));
            }
        });
    }

    // Joins a run's terms to a state, from the last on, and keeps each step.
    template <class Each>
    INLINE void find_suffixes(Each* suffixes, Each state, const Terms rows, i64 first, i64 count) const {
        const auto scan = [&](auto is_cut) INLINED {
            for (i64 k = count - 1; k >= 0; k--) suffixes[k] = state = with_term<is_cut>(state, rows, first, k);
        };
        HAS_FILLER || from.has(first, count) ? scan(std::false_type{}) : scan(std::true_type{});
    }

    // Gives so many windows their prefixes, and returns the last of those.
    template <bool FINISHES, bool IS_CUT, class Each, class Out>
    INLINE Each end_windows(const Each* suffixes, Each prefix, Out& cursor, i64 first, i64 count) {
        const Terms rows = head.read(first + taps, count, length + taps);
        const auto out = cursor.write(first, count);
        const MovingOptions options = this->options;  // which no result can then alias
        const Doubles least = splat(target.is_marking ? F::LEAST : 0);
        const T size = before + 1 + after;
        const Tally<F> whole[] = {{size * across[0], options}, {size * across[VECTORS - 1], options}};
        const auto tally = [&](const auto& window, int v, T position) INLINED {
            if constexpr (HAS_GAPS) return Tally<F>(count_of(window), options);
            const Vec<T> earlier = bound<false>(splat(before), to_start[v] + position);
            const Vec<T> later = bound<false>(splat(after), to_end[v] - position);
            return IS_CUT ? Tally<F>((earlier + 1 + later) * across[v], options) : whole[v];
        };
        for (i64 k = 0; k < count; k++) {
            rows.look_ahead(k), out.look_ahead(k);
            const Each windows = suffixes[k].join(prefix);
            unrolled(VECTORS, [&](int v) INLINED {
                if constexpr (FINISHES) {
                    Vec<T> result = tally(windows.of[v], v, first + k).result(windows.of[v], options);
                    if constexpr (F::LEAST > 0) result = nan_where(result < least, result);
                    store_as(out[k] + v * L, result);
                } else {
                    write_state(Whole{v * L}, out[k], out.field_step, widened<Total>(windows.of[v]));
                }
            });
            prefix = with_term<IS_CUT>(prefix, rows, first + taps, k);
        }
        return prefix;
    }

    // Of the windows that start in a run. Returns the total of the run a period later, if there are several in each.
    INLINE Chains compute_run(Chains middle, i64 first, i64 count) {
        const Terms rows = tail.read(first, count, length + taps);
        const i64 windows = std::min(count, length - first);
        const bool lacks_terms = !HAS_FILLER && !from.has(first, taps + windows);
        const bool is_cut = !HAS_GAPS && (lacks_terms || first < first_whole || first + windows - 1 > last_whole);
        if constexpr (!HAS_FILLER && same<Chain, Differences>)
            if (runs == 1 && target.step == FINISH && !is_cut) {
                using Pivots = Abreast<SharedPivot, VECTORS>;
                Pivots *const suffixes = (Pivots*)run_suffixes,
                              none = Pivots::each(
                                  [&](int v) INLINED { return SharedPivot{load_as<T>(rows[count - 1] + v * L)}; });
                find_suffixes(suffixes, none, rows, first, count);
                end_windows<true, false>(suffixes, none, results, first, windows);
                return middle;
            }
        Chains *const suffixes = run_suffixes, none = Chains::identity();
        find_suffixes(suffixes, middle, rows, first, count);
        if (target.step != FINISH || !is_floating<T>)
            return end_windows<false, !HAS_FILLER>(suffixes, none, states, first, windows);
        if (is_cut) return end_windows<true, true>(suffixes, none, results, first, windows);
        return end_windows<true, false>(suffixes, none, results, first, windows);
    }

    // It is too large for a small stack. The totals of a period's runs follow it, and one more.
    static i64 bytes(i64 taps) { return sizeof(Sweep) + (taps / RUN + 2) * sizeof(Totals); }

    // Of the bundle that starts at these offsets.
    NOT_INLINED void compute(void* source, i64 source_offset, i64 offset) {
        Totals* const totals = (Totals*)(this + 1);
        tail.start_at((Term*)source + source_offset), far.start_at((Term*)source + source_offset);
        results.start_at((S*)target.to.data + offset), states.start_at((T*)target.to.data + offset);
        for (i64 number = 1; number < runs; number++) {
            const i64 first = number * run, count = std::min(run, taps - first);
            find_suffixes(run_suffixes, Chains::identity(), head.read(first, count, length + taps), first, count);
            totals[number] = widened<Totals>(run_suffixes[0]);
        }
        Totals earlier = totals[runs] = Totals::identity();  // the runs of the next period that these windows all hold
        for (i64 first = 0, number = 0; first < length;) {
            if (number == 0)
                for (i64 later = runs - 2; later > 0; later--) totals[later] = totals[later].join(totals[later + 1]);
            const i64 count = std::min(run, taps - number * run);
            const Chains middle = runs > 1 ? widened<Chains>(totals[number + 1].join(earlier)) : Chains::identity();
            const Chains next_total = compute_run(middle, first, count);
            first += count;
            if (runs == 1) continue;
            totals[number] = widened<Totals>(next_total), earlier = earlier.join(totals[number]);
            if (++number == runs) number = 0, earlier = Totals::identity();
        }
        results.flush(), states.flush();
    }
};

}  // namespace fastnn
