// The row loops of kernels/window.pyx, for any accumulator. They only join: subtracting what leaves a window would lose
// the small values after a large one. The order of joining never depends on where a tile lies in memory.
#pragma once

#include <array>

#include "accumulator.hpp"

namespace fastnn {

constexpr i64 MOST_TAPS = 16;      // that are joined one by one
constexpr i64 NARROW = 16;         // fewer adjacent elements than this are not worth a row of their own
constexpr i64 STRIP = 1280;        // elements, which stay in the first-level cache from their join to their step
constexpr i64 STRIP_COLUMNS = 32;  // the fewest that a strip is cut to
constexpr int STACK = 4;           // adjacent positions whose windows are joined together

// A view of [field, line, position, column]. Its start and its steps are in elements.
struct View {
    void* data;
    i64 start, lines, positions, columns, field_step, line_step, position_step;
    template <class E> INLINE E* row(i64 line, i64 position) const {
        return (E*)data + start + line * line_step + position * position_step;
    }
};

// The window of position i holds the `taps` positions of the source from first + i on, as far as they exist.
struct Window {
    i64 first, taps;
    bool of_elements;  // the source holds those, and not yet accumulators
};

// One axis of the array, and a tile's part of it.
struct BoxAxis {
    i64 length, before, after, start, extent;
};

// What becomes of a window's accumulator. The last two are the operation's pointwise steps.
enum Step { STORE, JOIN_INTO, BETWEEN_ROUNDS, FINISH };
struct Target {
    Step step;
    bool is_marking;  // a result that may have left the range is to be NaN
    View to, x, grad, own;
    const void* upcoming[2];  // to prefetch: the array that the step is the first to use, and x, where the box starts
    const BoxAxis* axes;      // at FINISH
    int rank, axis;

    bool is_box() const {
        return std::count_if(axes, axes + rank, [](auto& one) { return one.before + one.after; }) > 1;
    }

    // The elements that a window holds at each of its positions.
    i64 count_across(unsigned line, unsigned column) const {
        i64 count = 1;
        for (int other = rank - 1; other >= 0; other--) {
            const BoxAxis& one = axes[other];
            unsigned& rest = other > axis ? column : line;
            if (other == axis) continue;
            const i64 position = one.start + rest % unsigned(one.extent);
            rest /= unsigned(one.extent);
            count *= std::min(one.before, position) + 1 + std::min(one.after, one.length - 1 - position);
        }
        return count;
    }
};
inline Target storing(View to) { return {STORE, false, to, to, to, to, {}}; }

// Accumulators in a buffer.
template <class A, class At> INLINE A read_state(At at, const typename A::Lane* row, i64 field_step) {
    return from_fields<A>([&](int field) INLINED { return at(row + field * field_step); });
}
template <class A, class At> INLINE void write_state(At at, typename A::Lane* row, i64 field_step, A state) {
    unrolled(FIELDS<A>, [&](int field) INLINED { at.put(row + field * field_step, field_of(state, field)); });
}

// Rows that lie about whole pages apart share their places in the first-level cache, which has too few for a stack.
inline bool collide(i64 bytes_apart) { return bytes_apart > 2048 && (bytes_apart + 48) % 4096 <= 2 * 48; }

// An operation in one precision.
struct RowLoops {
    int fields;
    ElementType lane, stored;    // of those fields, and of the arrays' tiles
    bool joins_in_turn = false;  // a short window's taps, however wide the rows are
    bool rows_collide = false;   // in the arrays, were they dense
    int swapped_halo = 14;       // up to which a box ends with a pass across rows, whose loop takes the step along
    virtual ~RowLoops() {}
    // The room for each of three strips, with lines of so many positions, their halo included.
    virtual i64 strip_size(i64 lines, i64 positions, i64 columns, i64 taps) const = 0;
    virtual void slide(const Target&, const View& source, Window, const View& strips) const = 0;
    virtual bool has_left_range() const { return false; }  // since the last look
};

// A is the accumulator, and S the type of the elements in the arrays' tiles. An operation overrides `compute_windows`.
template <class A, class S = typename A::Lane> struct RowLoopsOf : RowLoops {
    using T = typename A::Lane;
    static constexpr int L = lanes<T>, GROUP = L > 1 ? 4 : 1;                 // vectors that are worked on together
    static constexpr int MOST_SHIFTED = L > 1 ? std::min(2 * L + 1, 15) : 0;  // taps, which three vectors hold
    struct Row {
        T *to, *own;
        S *x, *grad, *out;
        INLINE Row operator+(i64 i) const { return {to + i, own + i, x + i, grad + i, out + i}; }
    };

    RowLoopsOf() { fields = FIELDS<A>, lane = type_of<T>(), stored = type_of<S>(); }

    i64 strip_size(i64 lines, i64 positions, i64 columns, i64) const override {
        const i64 all = lines * (positions * columns + NARROW);
        const i64 one_band = positions * std::min(columns, STRIP_COLUMNS) + NARROW;
        return std::max(std::min(all, STRIP), one_band) / NARROW * NARROW + 4 * NARROW;
    }

    // Short windows across wide rows are joined where they lie, on their way to the step. The others go through strips.
    void slide(const Target& target, const View& source, Window w, const View& strips) const override {
        if (w.taps == 1 && target.step < BETWEEN_ROUNDS) return copy(target.to, source, w.of_elements, target.step);
        const i64 narrowest = joins_in_turn ? 2 : NARROW;
        const bool is_wide = w.taps <= MOST_TAPS && source.columns >= narrowest && target.step != JOIN_INTO;
        // Meanwhile, memory is to deliver the next stack or strip; or the next tile of x, if a pass has read this one.
        Target t = target;
        const i64 row = t.x.position_step, line = t.x.positions * row;
        const i64 soon = is_wide ? (w.taps / 2 + STACK + STRIP / row) * row : std::max(STRIP, line) * 3 / 2;
        const i64 next_tile = t.x.lines > 1 ? t.x.lines * t.x.line_step : line;
        t.upcoming[0] = (S*)t.upcoming[0] + soon;
        t.upcoming[1] = (S*)t.upcoming[1] + (w.of_elements ? soon : next_tile);
        if (is_wide) compute_windows(t, source, w);
        else through_strips(t, source, w, strips);
    }

    // A strip has a `batch` of lines and a `band` of columns. Joined apart from the step, they leave it its registers.
    INLINE void through_strips(const Target& t, const View& source, const Window& w, const View& strips) const {
        const i64 positions = t.to.positions, centre = w.first + w.taps / 2, step = strips.field_step;
        const bool is_short = L > 1 && positions == source.positions && positions * source.columns < NARROW;
        const bool has_centres = centre >= 0 && centre + positions <= source.positions;
        const bool shifts = source.columns == 1 && w.taps >= 3 && w.taps <= MOST_SHIFTED && has_centres;
        const bool pads = !is_short && !shifts;
        const bool stores_at_once = t.step == STORE && shifts && !is_short && positions == source.positions;
        const i64 held = pads ? positions + w.taps - 1 : source.positions, unit = pads ? L : 1;
        const i64 band = std::min(source.columns, std::max<i64>(STRIP / held / STRIP_COLUMNS, 1) * STRIP_COLUMNS);
        const i64 pitch = (held * band + unit - 1) / unit * unit, batch = std::max<i64>(STRIP / pitch, 1);
        Target target = t;
        View part = source;
        for (i64 line = 0; line < source.lines; line += batch)
            for (i64 column = 0; column < source.columns; column += band) {
                const i64 lines = std::min(batch, source.lines - line), width = std::min(band, source.columns - column);
                const auto cut = [&](View& to, const View& whole) INLINED {
                    to.start = whole.start + line * whole.line_step + column, to.lines = lines, to.columns = width;
                };
                cut(part, source), cut(target.to, t.to), cut(target.x, t.x);
                cut(target.grad, t.grad), cut(target.own, t.own);
                const i64 start = NARROW + (pads ? w.first * width % L : 0);  // a line's own terms start a vector
                const View strip{strips.data, start, lines, held, width, step, pitch, width};
                View joined{strips.data, strips.line_step, lines, positions, width, step, positions * width, width};
                if (stores_at_once) joined = target.to;
                if (is_short) join_short_lines(joined, strip, part, w);
                else if (shifts) join_shifted(joined, strip, part, w);
                else join_padded(joined, strip, part, w, strips.row<T>(2, 0));
                if (t.step >= BETWEEN_ROUNDS) compute_windows(target, joined, {0, 1, false});
                else if (!stores_at_once) copy(target.to, joined, false, t.step);
            }
    }

    virtual void compute_windows(const Target& t, const View& source, const Window& w) const {
        for_each_window<0>(t, source, w, [step = t.to.field_step](auto& states, auto& rows, auto at) INLINED {
            unrolled(std::size(states), [&](int v) INLINED { write_state(at, rows[v].to, step, states[v]); });
        });
    }

    // Joins each window tap by tap, and calls use(states, rows, at) for a few vectors of them: the elements of vector v
    // are at(rows[v].x). A row's last vector starts early, to end with the row. So many ARRAYS are prefetched.
    template <int ARRAYS, class Use>
    INLINE void for_each_window(const Target& t, const View& source, const Window w, Use use) const {
        const auto [lines, positions, columns] = longest_rows(t, source, w.taps == 1);
        const i64 step = source.position_step, field_step = source.field_step;
        const i64 pace = t.x.position_step == columns ? STACK * L : 0;  // at which a stack's prefetches cover its rows
        // A stack does not pay for few taps across short rows, which are rather taken as one long row.
        const bool stack_pays = w.taps >= (columns < 128 ? 6 : 3) && !rows_collide && !collide(columns * sizeof(T));
        const bool may_stack = L > 1 && stack_pays && !joins_in_turn;
        const bool may_merge = longest_rows(t, source, true)[1] == 1;
        const bool is_joined = w.taps == 1 && !w.of_elements;
        for (i64 line = 0; line < lines; line++)
            for (i64 position = 0; position < positions; position++) {
                const i64 first = std::max<i64>(w.first + position, 0);
                const i64 taps = std::min(w.first + position + w.taps, source.positions) - first;
                const S* const elements = source.row<S>(line, first);
                const T* const stored = source.row<T>(line, first);
                const i64 offset = t.x.row<S>(line, position) - (S*)t.x.data;
                const S* upcoming[] = {(S*)t.upcoming[0] + offset, (S*)t.upcoming[1] + offset};
                Row rows[STACK];
                // The vectors stand side by side, or else in a stack of positions.
                const auto compute = [&](auto count, auto is_stack, auto at) INLINED {
                    A states[count];
                    const auto join_taps = [&](i64 taps, auto tap) INLINED {
                        if constexpr (is_stack) return join_stack(states, taps, step, tap);
                        unrolled(count, [&](int v) INLINED { states[v] = tap(v * L); });
                        for (i64 k = 1; k < taps; k++)
                            unrolled(count, [&](int v) INLINED { states[v] = states[v].join(tap(k * step + v * L)); });
                    };
                    const auto from_elements = [&](i64 i) INLINED { return A::of(element(at, elements + i)); };
                    const auto from_states = [&](i64 i) INLINED { return read_state<A>(at, stored + i, field_step); };
                    if (!is_stack && __builtin_expect(is_joined, true)) join_taps(1, from_states);
                    else if (w.of_elements) join_taps(taps, from_elements);
                    else join_taps(taps, from_states);
                    unrolled(ARRAYS, [&](int a) INLINED {
                        prefetch_all(upcoming[a], count * L);
                        upcoming[a] += is_stack ? pace : count * L;
                    });
                    use(states, rows, at);
                };
                // So many windows from this one on have all their taps.
                const i64 uncut =
                    taps < w.taps ? 0 : std::min(positions, source.positions - w.first - taps + 1) - position;
                if (may_stack && uncut >= STACK) {
                    unrolled(STACK, [&](int v) INLINED { rows[v] = row_of(t, line, position + v, 0); });
                    for (i64 i = 0; i < columns; i += L)
                        compute(Constant<STACK>{}, std::true_type{}, Whole{std::min(i, columns - L)});
                    position += STACK - 1;
                    continue;
                }
                const i64 merged = may_merge && uncut ? uncut : 1, length = merged * columns;
                const std::false_type in_row;
                const Constant<1> one;
                const Row row = row_of(t, line, position, 0);
                unrolled(GROUP, [&](int v) INLINED { rows[v] = row + v * L; });
                i64 i = 0;
                for (; i + GROUP * L <= length; i += GROUP * L) compute(Constant<GROUP>{}, in_row, Whole{i});
                for (; length >= L && i < length; i += L) compute(one, in_row, Whole{std::min(i, length - L)});
                if (L > 1 && length < L) compute(one, in_row, Part{0, int(length)});
                position += merged - 1;
            }
    }

    static INLINE Row row_of(const Target& t, i64 line, i64 p, i64 column) {
        return {t.to.row<T>(line, p) + column, t.own.row<T>(line, p) + column, t.x.row<S>(line, p) + column,
                t.grad.row<S>(line, p) + column, t.to.row<S>(line, p) + column};
    }

    // The windows of a stack have most of their taps in common, which are read and joined once.
    // With five taps, `upper` is the taps 1 to 4 and `lower` 3 to 6:  0+upper, upper+5, 2+lower, lower+7.
    template <class Term> static INLINE void join_stack(A* states, i64 taps, i64 step, Term term) {
        const auto tap = [&](i64 k) INLINED { return term(k * step); };
        const A third = tap(2), after = tap(taps);
        A upper = tap(1).join(third), lower = after.join(tap(taps + 1));
        if (taps > 3) {
            A common = tap(3);
            for (i64 k = 4; k < taps; k++) common = common.join(tap(k));
            upper = upper.join(common), lower = common.join(lower);
        }
        states[0] = tap(0).join(upper), states[1] = upper.join(after);
        states[2] = third.join(lower), states[3] = lower.join(tap(taps + 2));
    }

    // The lines, the positions and the length of a row, once positions and then lines that are adjacent in all tiles
    // are one.
    static INLINE std::array<i64, 3> longest_rows(const Target& t, const View& source, bool may_merge) {
        const auto all = [&](i64 View::* step, i64 n) {
            return source.*step == n && t.to.*step == n && t.x.*step == n && t.grad.*step == n && t.own.*step == n;
        };
        const i64 line = t.to.positions * source.columns;
        if (!may_merge || !all(&View::position_step, source.columns))
            return {source.lines, t.to.positions, source.columns};
        if (!all(&View::line_step, line)) return {source.lines, 1, line};
        return {1, 1, source.lines * line};
    }

    static NOT_INLINED void copy(const View to, const View source, bool of_elements, Step step) {
        const auto [lines, positions, length] = longest_rows(storing(to), source, true);
        for (i64 line = 0; line < lines; line++)
            for (i64 position = 0; position < positions; position++)
                for_each_vector<T>(length, [&, row = to.row<T>(line, position)](auto at) INLINED {
                    const A state = term(at, source, line, position, of_elements);
                    write_state(at, row, to.field_step,
                                step == JOIN_INTO ? read_state<A>(at, row, to.field_step).join(state) : state);
                });
    }

    // Copies the source's lines, and fills in the positions that the windows lack. Each store may overshoot into the
    // next.
    static NOT_INLINED void pad(const View strip, const View source, const Window w) {
        const i64 runs = source.position_step == source.columns ? 1 : source.positions;
        const i64 length = source.positions / runs * source.columns;
        T* to = strip.row<T>(0, 0);
        const auto fill_up_to = [&](T* end) INLINED {
            for (; to < end; to += L) {
                write_state(Whole{0}, to, strip.field_step, A::identity());
                asm volatile("");  // often one vector: too short for the call of memset that this would become
            }
            to = end;
        };
        for (i64 line = 0; line < source.lines; line++) {
            fill_up_to(strip.row<T>(line, -w.first));
            for (i64 run = 0; run < runs; run++, to += length) {
                const auto move = [&](auto at) INLINED {
                    write_state(Whole{at.offset}, to, strip.field_step, term(at, source, line, run, w.of_elements));
                };
#pragma GCC unroll 2
                for (i64 i = 0; i < length - L; i += L) move(Whole{i});
                if (length >= L) move(Whole{length - L});
                else move(Part{0, int(length)});
            }
        }
        fill_up_to(strip.row<T>(source.lines, 0) + NARROW);
    }

    // A long window is a shorter one over the joins of four taps, and then the rest of its taps. So its time and its
    // rounding error grow with the logarithm of its size.
    static NOT_INLINED void join_padded(const View joined, const View strip, const View& source, Window w, T* rest) {
        pad(strip, source, w);
        i64 taps = w.taps, stride = strip.columns;
        const i64 count = strip.lines * strip.line_step - (taps - 1) * stride, step = strip.field_step;
        T *const values = strip.row<T>(0, 0), *later = nullptr;
        const auto join_taps = [&](auto n, T* to, const T* from, const T* more, i64 length) INLINED {
            for (Whole at{0}; at.offset < length; at.offset += L) {
                A state = read_state<A>(at, from, step);
                unrolled(n - 1,
                         [&](int k) INLINED { state = state.join(read_state<A>(at, from + (k + 1) * stride, step)); });
                write_state(at, to, step, more ? state.join(read_state<A>(at, more, step)) : state);
            }
        };
        for (; taps > 7; taps /= 4, stride *= 4) {
            if (const i64 fours = taps / 4 * 4; fours < taps) {
                const T* const from = values + fours * stride;
                with_constant<3>(taps - fours, [&](auto n) INLINED { join_taps(n, rest, from, later, count); });
                later = rest;
            }
            join_taps(Constant<4>{}, values, values, nullptr, count + (taps / 4 - 1) * 4 * stride);
        }
        with_constant<7>(taps, [&](auto n) INLINED {
            for (i64 line = 0, start = 0; line < strip.lines; line++, start += strip.line_step)
                join_taps(n, joined.row<T>(line, 0), values + start, later ? later + start : later, joined.line_step);
        });
    }

    // The window round each position of a line. A vector is read once, and its two neighbours' lanes are shifted in.
    static NOT_INLINED void join_shifted(View& joined, const View& strip, const View& source, const Window& w) {
        // A part of a vector of halves is slow to read.
        const bool is_copied = source.position_step != 1 || (is_half<S> && w.of_elements && source.positions % L);
        if (is_copied) copy(strip, source, w.of_elements, STORE);
        joined.line_step = source.positions;
        if constexpr (L > 1)
            with_constant<MOST_SHIFTED, 3>(w.taps, [&](auto taps) INLINED {
                if (w.of_elements && !is_copied) join_lines<taps, true>(joined, source);
                else join_lines<taps, false>(joined, is_copied ? strip : source);
            });
        joined.start += w.first + w.taps / 2;
    }

    // A block is the lanes in 16 bytes. AVX-512 has a shift across those, which is quicker while few are needed.
    template <int TAPS, bool OF_ELEMENTS, int BLOCK = IS_AVX512 && TAPS <= 5 ? L : 16 / sizeof(T),
              int BLOCKS = L / BLOCK>
    static NOT_INLINED void join_lines(const View& to, const View& given) {
        const View joined = to, source = given;  // which no result can then alias
        const i64 whole = source.positions / L * L;
        const Part rest{whole, int(source.positions - whole)};
        const Mask<T> in_rest = first_lanes<T>(rest.count);
        const A none = A::identity();
        for (i64 line = 0; line < source.lines; line++) {
            const auto terms = [&](auto at) INLINED { return term(at, source, line, 0, OF_ELEMENTS); };
            const A last = rest.count ? only_where(in_rest, terms(rest)) : none;
            A from[2 * BLOCKS + 1];  // the vectors that start at each block, from a vector before to a vector after
            const auto shift_in = [&](A next) INLINED {
                unrolled(BLOCKS + 1, [&](int b) INLINED { from[b] = from[b + BLOCKS]; });
                unrolled(BLOCKS, [&](int b) INLINED {
                    from[BLOCKS + b + 1] = shifted<L>(from[BLOCKS], next, (b + 1) * BLOCK);
                });
            };
            unrolled(2 * BLOCKS + 1, [&](int b) INLINED { from[b] = none; });
            shift_in(whole ? terms(Whole{0}) : last);
            Whole at{0};
            const auto advance = [&](A next) INLINED {
                shift_in(next);
                if (IS_AVX512) prefetch(source.row<S>(line, 0) + at.offset, AHEAD);  // or memory would idle meanwhile
                write_state(at, joined.row<T>(line, 0), joined.field_step, join_around<TAPS, BLOCK>(from));
                at.offset += L;
            };
#pragma GCC unroll 2
            while (at.offset < whole - L) advance(terms(Whole{at.offset + L}));
            for (A next = whole ? last : none; at.offset < source.positions; next = none) advance(next);
        }
    }

    // Shifts are cheap by whole blocks, and within them. So taps that are whole blocks apart are joined first, and
    // share a shift of the second kind.
    template <int TAPS, int BLOCK> static INLINE A join_around(const A* from) {
        A halves[2];
        unrolled(std::min(BLOCK, TAPS), [&](int k) INLINED {
            const int lane = L - TAPS / 2 + k, within = lane % BLOCK;
            const A *lows = from + lane / BLOCK, *highs = lows + (within > 0);
            A low = lows[0], high = highs[0];
            for (int b = 1; k + b * BLOCK < TAPS; b++) low = low.join(lows[b]), high = high.join(highs[b]);
            const A some = shifted<BLOCK>(low, high, within);
            halves[k % 2] = k < 2 ? some : halves[k % 2].join(some);
        });
        return halves[0].join(halves[1]);
    }

    // In each block of N lanes, those of `low` from lane `by` on, and then those of `high`.
    template <int N> static INLINE A shifted(A low, A high, int by) {
        const auto order = [&](int i) INLINED { return i % N + by < N ? i + by : L + i + by - N; };
        return from_fields<A>([&](int f) INLINED { return shuffle(field_of(low, f), field_of(high, f), order); });
    }

    // Several lines share a vector, so masks cut the windows. Vectors that are `length` vectors apart have the same.
    static NOT_INLINED void join_short_lines(const View joined, const View strip, const View& source, const Window w) {
        const int length = strip.line_step, count = strip.lines * length, stride = strip.columns;
        copy(strip, source, w.of_elements, STORE);
        for (int i = 0; i < 2 * NARROW; i += L)
            write_state(Whole{count + i}, strip.row<T>(0, 0), strip.field_step, A::identity());
        if constexpr (L > 1)
            with_taps<5>(w.taps, [&](auto taps) INLINED {
                for (int first = 0; first < std::min(L * length, count); first += L) {
                    const Mask<T> in_line = build<Int<T>>([&](int lane) { return (first + lane) % length; });
                    Mask<T> holds[2 * NARROW];
                    for (int k = 0; k < taps; k++)
                        holds[k] = (Bits<T>)(in_line + int(w.first + k) * stride) < UInt<T>(length);
                    for (Whole at{first}; at.offset < count; at.offset += L * length) {
                        A state = A::identity();
                        for (int k = 0; k < taps; k++)
                            state = state.join(only_where(holds[k], term(at, strip, 0, w.first + k, false)));
                        write_state(at, joined.row<T>(0, 0), joined.field_step, state);
                    }
                }
            });
    }

    template <class At> static INLINE A term(At at, const View& tile, i64 line, i64 position, bool of_elements) {
        if (of_elements) return A::of(element(at, tile.row<S>(line, position)));
        return read_state<A>(at, tile.row<T>(line, position), tile.field_step);
    }
    static INLINE Vec<T> element(Whole at, const S* row) { return load_as<T>(row + at.offset); }
    static INLINE Vec<T> element(Part at, const S* row) {
        if constexpr (same<S, T>) return at(row);
        S whole[64 / sizeof(S)] = {};
        copy_short(whole, row + at.offset, at.count * sizeof(S));
        return load_as<T>(whole);
    }
    // Stores a group's results. All are computed first: a load could not pass a store, so each would wait for the last.
    template <class Each, int N, class At, class Result>
    static INLINE void finish(Each (&)[N], const Row* rows, At at, Result result) {
        Vec<T> results[N];
        unrolled(N, [&](int v) INLINED { results[v] = result(v); });
        if constexpr (same<At, Whole>) {
            unrolled(N, [&](int v) INLINED { store_as(rows[v].out + at.offset, results[v]); });
        } else {
            S whole[64 / sizeof(S)];
            store_as(whole, results[0]);
            copy_short(rows[0].out + at.offset, whole, at.count * sizeof(S));
        }
    }
};

}  // namespace fastnn
