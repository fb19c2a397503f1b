// The row loops of kernels/window.pyx, for any accumulator. They only join: subtracting what leaves a window would lose
// the small values after a large one. The order of joining never depends on where a tile lies in memory.
#pragma once

#include <array>

#include "accumulator.hpp"

namespace fastnn {

constexpr i64 MOST_TAPS = 16;  // that are joined one by one
constexpr i64 NARROW = 16;     // fewer adjacent elements than this are not worth a row of their own
constexpr i64 STRIP = 4096,
              STRIP_COLUMNS = 32;  // the elements of a strip, which stays in cache, and its fewest columns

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

// What becomes of a window's accumulator. The last two are the operation's pointwise steps.
enum Step { STORE, JOIN_INTO, BETWEEN_ROUNDS, FINISH };
struct Target {
    Step step;
    bool is_marking;  // a result that may have left the range is to be NaN
    View to, x, grad, own;
    const void* in_arrays[3];  // where the box starts in x, the result and the gradient; what follows is prefetched
};
inline Target storing(View to) { return {STORE, false, to, to, to, to, {}}; }

// The room for each of three strips, with lines of so many positions, their halo included.
inline i64 strip_size(i64 lines, i64 positions, i64 columns) {
    const i64 all = lines * (positions * columns + NARROW),
              one_band = positions * std::min(columns, STRIP_COLUMNS) + NARROW;
    return std::max(std::min(all, STRIP), one_band) / NARROW * NARROW + 4 * NARROW;
}

// An operation in one precision.
struct RowLoops {
    int fields;
    RowLoops* of_halves = nullptr;  // perhaps the same for tiles of a half type
    virtual ~RowLoops() { delete of_halves; }
    virtual void slide(const Target&, const View& source, Window, const View& strips) const = 0;
    virtual bool has_left_range() const { return false; }  // since the last look
};

// A is the accumulator, and S the type of the elements in the arrays' tiles. An operation overrides `compute_windows`.
template <class A, class S = typename A::Lane> struct RowLoopsOf : RowLoops {
    using T = typename A::Lane;
    static constexpr int L = lanes<T>, GROUP = L > 1 ? 4 : 1;  // vectors that are worked on together
    struct Row {
        T *to, *own;
        S *x, *grad, *out;
    };

    RowLoopsOf() { fields = FIELDS<A>; }

    // Short windows across wide rows are joined where they lie. The others go through strips, a few lines at a time.
    void slide(const Target& t, const View& source, Window w, const View& strips) const override {
        const bool has_step = t.step >= BETWEEN_ROUNDS;
        if (w.taps == 1 && !has_step) return copy(t.to, source, w.of_elements, t.step);
        if (w.taps <= MOST_TAPS && source.columns >= NARROW && t.step != JOIN_INTO) {
            const i64 positions_ahead = w.first + w.taps + GROUP - 1 + STRIP / 2 / t.x.position_step;
            return compute_windows(t, source, w, positions_ahead * t.x.position_step);
        }
        const i64 positions = t.to.positions,
                  next_tile = t.x.lines > 1 ? t.x.lines * t.x.line_step : positions * t.x.position_step;
        const bool is_narrow = L > 1 && positions == source.positions && positions * source.columns < NARROW;
        const i64 padded = is_narrow ? positions : positions + w.taps - 1, unit = is_narrow ? 1 : L;
        const i64 band = std::min(source.columns, std::max<i64>(STRIP / padded / STRIP_COLUMNS, 1) * STRIP_COLUMNS);
        const i64 pitch = (padded * band + unit - 1) / unit * unit, batch = std::max<i64>(STRIP / pitch, 1);
        for (i64 line = 0; line < source.lines; line += batch)
            for (i64 column = 0; column < source.columns; column += band) {
                const i64 lines = std::min(batch, source.lines - line), width = std::min(band, source.columns - column);
                Target target = t;
                View part = source;
                for (View* one : {&part, &target.to, &target.x, &target.grad, &target.own})
                    one->start += line * one->line_step + column, one->lines = lines, one->columns = width;
                // Each line's own elements start on a whole vector.
                const i64 start = NARROW + w.first * width % unit, step = strips.field_step;
                const View strip{strips.data, start, lines, padded, width, step, pitch, width};
                const View joined{strips.data, strips.line_step,  lines, positions, width,
                                  step,        positions * width, width};
                if (is_narrow) join_narrow(joined, strip, part, w);
                else join_padded(joined, strip, part, w, strips.row<T>(2, 0));
                if (has_step) compute_windows(target, joined, {0, 1, false}, next_tile);
                else copy(target.to, joined, false, t.step);
            }
    }

    virtual void compute_windows(const Target& t, const View& source, Window w, i64 ahead) const {
        for_each_window<0>(t, source, w, ahead, [step = t.to.field_step](auto& states, auto& rows, auto at) INLINED {
            unrolled(std::size(states), [&](int v) INLINED { write(at, rows[v].to, step, states[v]); });
        });
    }

    // Joins each window tap by tap, and calls use(states, rows, at) for a few vectors of them: the elements of vector v
    // are at(rows[v].x). A row's last vector starts early, to end with the row. So many ARRAYS are prefetched.
    template <int ARRAYS, class Use>
    static INLINE void for_each_window(const Target t, const View source, const Window w, i64 ahead, Use use) {
        const auto [lines, positions, length] = longest_rows(t, source, w.taps == 1);
        const i64 step = source.position_step, pace = t.x.position_step == length ? GROUP * L : 0;
        for (i64 line = 0; line < lines; line++)
            for (i64 position = 0; position < positions; position++) {
                const i64 first = std::max<i64>(w.first + position, 0);
                const i64 taps = std::min(w.first + position + w.taps, source.positions) - first;
                const Row row{t.to.row<T>(line, position), t.own.row<T>(line, position), t.x.row<S>(line, position),
                              t.grad.row<S>(line, position), t.to.row<S>(line, position)};
                const S* const elements = source.row<S>(line, first);
                const T* const stored = source.row<T>(line, first);
                i64 upcoming = row.x - (S*)t.x.data + ahead;  // this, `ahead` and `pace` only steer the prefetch
                // The vectors stand side by side, or else in a stack of positions.
                const auto compute = [&](auto count, auto is_stack, auto at) INLINED {
                    A states[count];
                    const auto join_taps = [&](auto tap) INLINED {
                        if constexpr (is_stack) return join_stack(states, taps, step, tap);
                        unrolled(count, [&](int v) INLINED { states[v] = tap(v * L); });
                        for (i64 k = 1; k < taps; k++)
                            unrolled(count, [&](int v) INLINED { states[v] = states[v].join(tap(k * step + v * L)); });
                    };
                    if (w.of_elements) join_taps([&](i64 i) INLINED { return A::of(element(at, elements + i)); });
                    else join_taps([&](i64 i) INLINED { return read(at, stored + i, source.field_step); });
                    Row rows[count];
                    unrolled(count, [&](int v) INLINED {
                        const auto in = [&](const View& tile)
                                            INLINED { return v * (is_stack ? tile.position_step : L); };
                        rows[v] = {row.to + in(t.to), row.own + in(t.own), row.x + in(t.x), row.grad + in(t.grad),
                                   row.out + in(t.to)};
                        if (v * L * sizeof(S) % 64 == 0)
                            unrolled(ARRAYS, [&](int a) INLINED { prefetch((S*)t.in_arrays[a] + upcoming + v * L); });
                    });
                    upcoming += is_stack ? pace : count * L;
                    use(states, rows, at);
                };
                const std::false_type in_row;
                const bool is_inside = w.first + position >= 0 && first + w.taps + GROUP - 1 <= source.positions;
                i64 i = 0;
                if (L > 1 && taps >= 3 && is_inside && position + GROUP <= positions) {
                    for (; i < length; i += L) compute(Constant<4>{}, std::true_type{}, Whole{std::min(i, length - L)});
                    position += GROUP - 1;
                } else if (L > 1 && length < L) {
                    compute(Constant<1>{}, in_row, Part{0, int(length)});
                } else {
                    for (; i + GROUP * L <= length; i += GROUP * L) compute(Constant<GROUP>{}, in_row, Whole{i});
                    for (; i < length; i += L) compute(Constant<1>{}, in_row, Whole{std::min(i, length - L)});
                }
            }
    }

    // The windows of four adjacent positions have most of their taps in common, which are read and joined once.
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
                    write(at, row, to.field_step, step == JOIN_INTO ? read(at, row, to.field_step).join(state) : state);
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
                write(Whole{0}, to, strip.field_step, A::identity());
                asm volatile("");  // often one vector: too short for the call of memset that this would become
            }
            to = end;
        };
        for (i64 line = 0; line < source.lines; line++) {
            fill_up_to(strip.row<T>(line, -w.first));
            for (i64 run = 0; run < runs; run++, to += length) {
                const auto move = [&](auto at) INLINED {
                    write(Whole{at.offset}, to, strip.field_step, term(at, source, line, run, w.of_elements));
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
#ifdef FASTNN_AVX2
        if constexpr (sizeof(T) == 4)
            if (stride == 1 && 4 <= taps && taps <= MOST_TAPS)
                return with_constant<MOST_TAPS, 4>(taps, [&](auto n) { join_adjacent<n>(joined, strip); });
#endif
        const i64 count = strip.lines * strip.line_step - (taps - 1) * stride, step = strip.field_step;
        T *const values = strip.row<T>(0, 0), *later = nullptr;
        const auto join_taps = [&](auto n, T* to, const T* from, const T* more, i64 length) INLINED {
            for (Whole at{0}; at.offset < length; at.offset += L) {
                A state = read(at, from, step);
                unrolled(n - 1, [&](int k) INLINED { state = state.join(read(at, from + (k + 1) * stride, step)); });
                write(at, to, step, more ? state.join(read(at, more, step)) : state);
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

#ifdef FASTNN_AVX2
    // An unaligned vector often takes two loads, so this reads every fourth tap, and shifts.
    template <int TAPS> static void join_adjacent(const View joined, const View strip) {
        for (i64 line = 0; line < strip.lines; line++)
#pragma GCC unroll 2
            for (Whole at{0}; at.offset < joined.positions; at.offset += L) {
                const auto tap = [&](int k) INLINED { return read(at, strip.row<T>(line, 0) + k, strip.field_step); };
                const auto every_fourth = [&](auto first) INLINED {
                    A low = tap(0), high = tap(4);
                    for (int k = 4; first + k < TAPS; k += 4) low = low.join(tap(k)), high = high.join(tap(k + 4));
                    if (first == 0) return low;
                    return from_fields<A>([&](int f) INLINED {
                        return _mm256_alignr_epi8((__m256i)field_of(high, f), (__m256i)field_of(low, f), 4 * first);
                    });
                };
                const A even = every_fourth(Constant<0>{}).join(every_fourth(Constant<2>{}));
                const A odd = every_fourth(Constant<1>{}).join(every_fourth(Constant<3>{}));
                write(at, joined.row<T>(line, 0), joined.field_step, even.join(odd));
            }
    }
#endif

    // Several lines share a vector, so masks cut the windows. Vectors that are `length` vectors apart have the same.
    static NOT_INLINED void join_narrow(const View joined, const View strip, const View& source, const Window w) {
        const int length = strip.line_step, count = strip.lines * length, stride = strip.columns;
        copy(strip, source, w.of_elements, STORE);
        for (int i = 0; i < 2 * NARROW; i += L)
            write(Whole{count + i}, strip.row<T>(0, 0), strip.field_step, A::identity());
        if constexpr (L > 1)
            with_taps<5>(w.taps, [&](auto taps) INLINED {
                for (int first = 0; first < std::min(L * length, count); first += L) {
                    const Mask<T> in_line = build<Int<T>>([&](int lane) { return (first + lane) % length; });
                    Mask<T> holds[2 * NARROW];
                    for (int k = 0; k < taps; k++)
                        holds[k] = (Bits<T>)(in_line + int(w.first + k) * stride) < UInt<T>(length);
                    for (Whole at{first}; at.offset < count; at.offset += L * length) {
                        A state = A::identity();
                        for (int k = 0; k < taps; k++) {
                            const A tap = read(at, strip.row<T>(0, w.first + k), strip.field_step),
                                    none = A::identity();
                            const auto field = [&](int f) INLINED {
                                return select(holds[k], field_of(tap, f), field_of(none, f));
                            };
                            state = state.join(from_fields<A>(field));
                        }
                        write(at, joined.row<T>(0, 0), joined.field_step, state);
                    }
                }
            });
    }

    // Accumulators in a buffer, and elements in an array.
    template <class At> static INLINE A read(At at, const T* row, i64 field_step) {
        return from_fields<A>([&](int field) INLINED { return at(row + field * field_step); });
    }
    template <class At> static INLINE void write(At at, T* row, i64 field_step, A state) {
        unrolled(FIELDS<A>, [&](int field) INLINED { at.put(row + field * field_step, field_of(state, field)); });
    }
    template <class At> static INLINE A term(At at, const View& tile, i64 line, i64 position, bool of_elements) {
        if (of_elements) return A::of(element(at, tile.row<S>(line, position)));
        return read(at, tile.row<T>(line, position), tile.field_step);
    }
    static INLINE Vec<T> element(Whole at, const S* row) { return load_as<T>(row + at.offset); }
    static INLINE Vec<T> element(Part at, const S* row) {
        if constexpr (same<S, T>) return at(row);
        S whole[64 / sizeof(S)] = {};
        copy_short(whole, row + at.offset, at.count * sizeof(S));
        return load_as<T>(whole);
    }
    // All are computed before any is stored: a load could not pass a store, so each would wait for the one before.
    template <int N, class At, class Result> static INLINE void finish(const Row (&rows)[N], At at, Result result) {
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
