// Moving statistics for the window engine: how a tile is cut into bundles, and which row loops there are.
#pragma once

#include <new>

#include "sweep.hpp"

namespace fastnn {

template <class F, bool HAS_GAPS> struct MovingLoops : RowLoops {
    using OfStates = Sweep<F, HAS_GAPS, false>;
    using Total = typename OfStates::Total;
    using T = typename Total::Lane;
    static constexpr int W = OfStates::W;
    static constexpr bool ARE_STATES = FIELDS<Total> == 1 && same<typename F::Input, T>;  // the elements
    using OfElements = Sweep<F, HAS_GAPS, !ARE_STATES>;
    // Short windows of one field are joined tap by tap, unless their counts are needed.
    static constexpr bool HAS_SHORT = FIELDS<Total> == 1 && (is_floating<T> || sizeof(T) == 4);
    Either<HAS_SHORT, RowLoopsOf<Total, typename F::Input>, char> of_short;
    MovingOptions options;
    const bool is_result =
        HAS_SHORT && ARE_STATES && options.min_count <= 1 && !options.is_mean;  // a short one's state

    MovingLoops(MovingOptions options) : options(options) {
        fields = FIELDS<Total>, lane = type_of<T>(), stored = type_of<typename F::Input>();
        if (!is_result) swapped_halo = 0;
    }

    i64 strip_size(i64 lines, i64 positions, i64 columns, i64 taps) const override {
        const i64 bytes = std::max(OfStates::bytes(taps), OfElements::bytes(taps));
        i64 size = (bytes / (3 * FIELDS<Total> * sizeof(T)) / NARROW + 1) * NARROW;
        if constexpr (HAS_SHORT)
            size += of_short.strip_size(lines, taps > MOST_TAPS ? 2 * MOST_TAPS : positions, columns, taps);
        return size;
    }

    bool has_left_range() const override {
        return !same<typename F::Wider, void> && fastnn::has_left_range(FE_OVERFLOW | (F::LEAST ? FE_UNDERFLOW : 0));
    }

    void slide(const Target& t, const View& source, Window w, const View& strips) const override {
        if constexpr (HAS_SHORT)
            if (w.taps <= MOST_TAPS && (t.step != FINISH || is_result)) return of_short.slide(t, source, w, strips);
        if (t.step == JOIN_INTO || (t.step == STORE && w.taps == 1))
            for (View tap = source; w.taps--; tap.start += tap.position_step)
                RowLoopsOf<Single, typename F::Input>::copy(t.to, tap, w.of_elements, t.step);
        else if (w.of_elements) in_bundles<OfElements>(t, source, w, strips);
        else in_bundles<OfStates>(t, source, w, strips);
    }

    // A total that can be made of one element, for windows of one tap.
    struct Single : JoinsAs<Total, Single> {
        using Chain = typename OfElements::Chain;
        static INLINE Single of(Vec<T> value) {
            if constexpr (!HAS_GAPS) return {{widened<Total>(Chain::of(value))}};
            else return {{widened<Total>(added(Chain::identity(), value, value == value))}};
        }
    };

    // A bundle has so many columns of so many lines. Lanes that those leave take further segments of the same lines,
    // and then repeat the last. A last bundle starts early.
    template <class Sweep> void in_bundles(const Target& t, const View& source, Window w, const View& strips) const {
        const i64 positions = t.to.positions, columns = std::min<i64>(source.columns, W);
        const bool are_long = positions > 8 * W * w.taps && source.lines % (W / columns);
        const i64 lines = are_long ? 1 : std::min(source.lines, W / columns), segments = W / (lines * columns);
        i64 length = (positions + segments - 1) / segments;
        if (segments > 1 && length > 256) length |= W;  // or segments could share their places in the cache
        Place places[W];
        for (int i = 0; i < W; i++) {
            const i64 segment = std::min(i / (lines * columns), (positions - 1) / length);
            places[i] = {i / columns % lines, segment * length, i % columns};
        }
        Sweep& sweep = *new (strips.data) Sweep(t, source, w, places, length, options);
        const bool needs_counts = !HAS_GAPS && t.step == FINISH && t.is_box();
        for (i64 next_line = 0; next_line < source.lines; next_line += lines)
            for (i64 next_column = 0; next_column < source.columns; next_column += columns) {
                const i64 line = std::min(next_line, source.lines - lines);
                const i64 column = std::min(next_column, source.columns - columns);
                for (int i = 0; i < W && needs_counts; i++)
                    ((T*)sweep.across)[i] = t.count_across(line + places[i].line, column + places[i].column);
                sweep.compute(source.data, line * source.line_step + column, line * t.to.line_step + column);
            }
    }
};

template <class F> RowLoops* new_loops(const MovingOptions& options, bool has_gaps, bool is_wider) {
    if constexpr (same<F, void>) return nullptr;
    else if (is_wider) return new_loops<typename F::Wider>(options, has_gaps, false);
    else if (has_gaps) return new MovingLoops<F, is_floating<typename F::Input>>(options);
    else return new MovingLoops<F, false>(options);
}

// Null if there are none.
inline RowLoops* new_moving_loops(const char* formula, ElementType type, const MovingOptions& options, bool has_gaps,
                                  bool is_wider) {
#define FIND(F, ...)                       \
    if (!std::strcmp(formula, #F))         \
        return for_type<__VA_ARGS__>(type, \
                                     [&](auto s) { return new_loops<F<decltype(s)>>(options, has_gaps, is_wider); });
    FOR_EACH_MOVING(FIND)
#undef FIND
    return nullptr;
}

}  // namespace fastnn
