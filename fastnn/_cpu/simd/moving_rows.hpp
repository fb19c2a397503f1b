// Moving statistics for the window engine, at three joins an element whatever the size (van Herk; Gil and Werman).
//
// A line is cut into periods as long as the window, so a window is the end of one period and the start of the next.
// A long period is cut again, into runs. With 9 taps in runs of 3, the window from 4 to 12 is the suffix 4 and 5, the
// totals of the runs from 6 and from 9, and the prefix 12. So only totals leave the cache, and no chain is long.
#pragma once

#include <numeric>

#include "bundles.hpp"
#include "moving.hpp"

namespace fastnn {

template <class F> struct MovingLoops : RowLoops {
    using S = typename F::Input;
    using Chain = typename F::Chain;
    using Total = typename F::Total;
    using T = typename Total::Lane;
    template <class A> using Two = Both<A, A>;  // whose joins do not wait for each other
    static constexpr int L = lanes<T>, W = 2 * L, RUN = 32;
    MovingOptions options;

    MovingLoops(MovingOptions options) : options(options) { fields = FIELDS<Total>, lane = type_of<T>(), stored = type_of<S>(); }

    i64 strip_size(i64, i64, i64, i64 taps) const override { return (taps / RUN + 4) / 3 * W; }

    bool has_left_range() const override {
        return !same<typename F::Wider, void> && fastnn::has_left_range(FE_OVERFLOW | (F::LEAST ? FE_UNDERFLOW : 0));
    }

    // Where a tile has too few lines and columns to fill the lanes, its lines are cut into segments.
    void slide(const Target& t, const View& source, Window w, const View& strips) const override {
        const i64 columns = source.columns, positions = t.to.positions, lines = source.lines;
        const i64 wanted = columns >= W ? 1 : W / std::gcd<i64>(lines * columns, W);
        const bool is_worth_it = lines * columns < W || positions > 8 * wanted * w.taps;
        const i64 length = is_worth_it ? (positions + wanted - 1) / wanted : positions;
        const i64 segments = (positions + length - 1) / length, in_line = segments * columns;
        // A last bundle starts early, unless it would join a term twice. Then it repeats its last lane.
        const bool is_wide = columns >= W && t.step != JOIN_INTO;
        const i64 pitch = is_wide ? (columns + W - 1) / W * W : in_line;
        for (i64 first = 0; first < lines * pitch; first += W) {
            std::array<i64, 3> lanes[W];
            i64 line = first / pitch, column = is_wide ? std::min(first % pitch, columns - W) : first % columns;
            i64 position = first % pitch / columns * length;
            for (int i = 0; i < W; i++) {
                lanes[i] = line < lines ? std::array{line, position, column} : lanes[i - 1];
                if (++column == columns) column = 0, position += length;
                if (position >= positions) position = 0, line++;
            }
            const auto lane = [&](int i) INLINED { return lanes[i]; };
            const Pass pass{{source, w.first, INT32_MAX, lane}, {t.to, 0, length, lane}, w.taps, length, source.data, t, (Two<Total>*)strips.data};
            if (!F::COUNTS && t.step != JOIN_INTO) sweep<true, true>(pass);  // its states are its values
            else if (t.step == FINISH) w.of_elements ? sweep<true, true>(pass) : sweep<!F::COUNTS, true>(pass);
            else w.of_elements && F::COUNTS ? sweep<F::COUNTS, false>(pass) : sweep<false, false>(pass);
        }
    }

    struct Pass {
        Bundle<W> from, to;
        i64 taps, length;
        void* source;
        const Target& target;
        Two<Total>* totals;  // of a period's runs
    };

    template <bool OF_ELEMENTS, bool FINISHES> NOT_INLINED void sweep(const Pass& pass) const {
        using A = Either<OF_ELEMENTS, Chain, Total>;
        using Reader = Cursor<Either<OF_ELEMENTS, S, T>, OF_ELEMENTS ? 1 : FIELDS<Total>, W>;
        const MovingOptions options = this->options;
        const i64 taps = pass.taps, length = pass.length, runs = (taps + RUN - 1) / RUN, run = (taps + runs - 1) / runs;
        const Doubles least = splat(pass.target.is_marking ? F::LEAST : 0);
        Reader tail(pass.from, pass.source), far(pass.from, pass.source), &head = runs > 1 ? far : tail;
        Cursor<Either<FINISHES, S, T>, FINISHES ? 1 : FIELDS<Total>, W> out(pass.to, pass.target.to.data);
        const Mask<T> keeps_nan = splat<Int<T>>(options.skipna ? 0 : -1);
        Mask<T> begins[2], ends[2];
        for (int i = 0; i < W; i++) begins[i / L][i % L] = pass.from.begin[i], ends[i / L][i % L] = pass.from.end[i];

        // Calls body(term), where term(k) is the state of position first + k.
        const auto with_terms = [&](Reader& cursor, i64 first, i64 count, auto body) INLINED {
            const auto rows = cursor.read(first, count, length + 2 * taps);
            const auto terms = [&](auto is_cut) INLINED {
                body([&](i64 k) INLINED {
                    return both([&](int half) INLINED {
                        A state;
                        if constexpr (!OF_ELEMENTS) state = read_state<A>(Whole{half * L}, rows[k], rows.field_step);
                        else {
                            const Vec<T> value = load_as<T>(rows[k] + half * L);
                            state = A::of(value);
                            if constexpr (F::COUNTS) state = only_where(~is_nan(value) | keeps_nan, state);
                        }
                        const Mask<T> position = splat<Int<T>>(first + k);
                        return is_cut ? only_where(~exceeds(begins[half], position) & exceeds(ends[half], position), state) : state;
                    });
                });
            };
            pass.from.has(first, count) ? terms(std::false_type{}) : terms(std::true_type{});
        };
        const auto put = [&](auto rows, i64 k, int half, const A& state) INLINED {
            if constexpr (FINISHES) {
                auto result = F::result(state, options);
                if constexpr (F::LEAST > 0) result = nan_where(result < least, result);
                store_as(rows[k] + half * L, result);
            } else {
                write_state(Whole{half * L}, rows[k], rows.field_step, widened<Total>(state));
            }
        };

        Two<Total>*const totals = pass.totals, earlier;
        totals[runs] = Two<Total>::identity();
        for (i64 number = 1; number < runs; number++) {
            const i64 first = number * run, count = std::min(run, taps - first);
            auto total = Two<A>::identity();
            if (first + count > pass.from.any_begin && first < pass.from.any_end)
                with_terms(head, first, count, [&](auto term) INLINED {
                    for (i64 k = 0; k < count; k++) head.look_ahead(first + k), total = total.join(term(k));
                });
            totals[number] = widened<Two<Total>>(total);
        }
        for (i64 first = 0, number = 0, count; first < length; first += count, number = number + 1 < runs ? number + 1 : 0) {
            count = std::min(run, taps - number * run);
            auto state = Two<A>::identity();
            if (runs > 1) {
                if (number == 0) earlier = Two<Total>::identity();
                for (i64 later = number ? 0 : runs - 2; later > 0; later--) totals[later] = totals[later].join(totals[later + 1]);
                state = widened<Two<A>>(totals[number + 1].join(earlier));
            }
            Two<A> suffixes[RUN];
            with_terms(tail, first, count, [&](auto term) INLINED {
                for (i64 k = count - 1; k >= 0; k--) suffixes[k] = state = state.join(term(k));
            });
            const i64 outputs = std::min(count, length - first);
            if (!FINISHES && pass.target.step == JOIN_INTO) {  // of one position
                const auto rows = out.read(0, 1, 1);
                const auto before = both([&](int half) INLINED { return read_state<Total>(Whole{half * L}, (T*)rows[0], rows.field_step); });
                suffixes[0] = widened<Two<A>>(before.join(widened<Two<Total>>(suffixes[0]))), out.held = 0;
            }
            const auto rows = out.write(first, outputs);
            auto prefix = Two<A>::identity();
            with_terms(head, first + taps, outputs, [&](auto term) INLINED {
                for (i64 k = 0; k < outputs; k++) {
                    head.look_ahead(first + taps + k), out.look_ahead(first + k);
                    const Two<A> window = suffixes[k].join(prefix);
                    put(rows, k, 0, window.first), put(rows, k, 1, window.second);
                    prefix = prefix.join(term(k));
                }
            });
            if (runs > 1) totals[number] = widened<Two<Total>>(prefix), earlier = earlier.join(totals[number]);
        }
        out.flush();
    }

    template <class Half> static INLINE auto both(Half half) { return Two<decltype(half(0))>{half(0), half(1)}; }
};

template <class F> RowLoops* new_loops(const MovingOptions& options, bool is_wider) {
    if (!is_wider) return new MovingLoops<F>(options);
    if constexpr (same<typename F::Wider, void>) return nullptr;
    else return new MovingLoops<typename F::Wider>(options);
}

template <template <class> class F, class... Types>
RowLoops* new_loops(ElementType type, const MovingOptions& options, bool is_wider) {
    RowLoops* found = nullptr;
    ((type == type_of<Types>() ? found = new_loops<F<Types>>(options, is_wider) : 0), ...);
    return found;
}

// Null if there are none.
inline RowLoops* new_moving_loops(const char* formula, ElementType type, const MovingOptions& options, bool is_wider) {
#define FIND(F, ...) \
    if (!std::strcmp(formula, #F)) return new_loops<F, __VA_ARGS__>(type, options, is_wider);
    FOR_EACH_MOVING(FIND)
#undef FIND
    return nullptr;
}

}  // namespace fastnn
