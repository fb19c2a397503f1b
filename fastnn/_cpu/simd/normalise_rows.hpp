// The steps of _math/normalise.hpp on a tile of lines that stays in cache.
#pragma once

#include <string_view>

#include "normalise.hpp"
#include "reduce_rows.hpp"
#include "transpose.hpp"

namespace fastnn {

constexpr int SHORTEST_LINE = 48;  // that is not turned

enum Role { VALUES, OTHER, SCALE, BIAS, RESULTS, ROLES };
enum Slices { LINES, COLUMNS, SLABS };  // what a slice is: a line of the tile, a column, or all of it

// A line may be read to the end of its last vector.
struct Lines {
    uint8_t* first;
    i64 pitch, step;  // in bytes, to the next line and along one; either may be 0
    template <class T> INLINE T* start(i64 line) const { return (T*)(first + line * pitch); }
};

struct HeldTile {
    Lines arrays[ROLES];
    Lines spare[RESULTS];  // room for each input, in the form that the loops take
    Lines next;            // the memory of the next tile
    i64 lines, length;
    Slices slices;
    Phase phase;
    NormaliseOptions options;
    bool is_turned;  // so its short lines become columns
    bool sums_down;  // so the table has a sum for each column, and not for each line
    Table states, sums, table, known;
};

INLINE double lanes_added(const Compensated<float>& total) {
    const float *sums = (const float*)&total.sum, *errors = (const float*)&total.error;
    const auto half = [&](int i) INLINED { return load_as<double>(sums + i) + load_as<double>(errors + i); };
    const Doubles halves = half(0) + half(lanes<double>);
    double sum = halves[0];
    unrolled(lanes<double> - 1, [&](int lane) INLINED { sum += halves[lane + 1]; });
    return sum;
}

template <class T> struct HeldSlices : HeldTile {
    using Sums = TwoSums<Sum<double>>;
    static constexpr int L = lanes<T>;
    const bool has_other = arrays[OTHER].first, has_table = table.data;

    template <class K> struct Known {
        Table table;
        INLINE K across(i64 column) const { return total_at<K>(table, column); }
        INLINE K of(i64 slice) const {
            return from_fields<K>([&](int f) INLINED { return splat(((T*)table.data)[f * table.pitch + slice]); });
        }
    };

    // Of one line. Where the step is 0, it holds a vector of its one value.
    struct Line {
        const T* first[RESULTS];
        i64 scale_mask, bias_mask;

        template <class U> INLINE Element<U> at(i64 i) const {
            return {load_as<U>(first[VALUES] + i), load_as<U>(first[OTHER] + i),
                    load_as<U>(first[SCALE] + (i & scale_mask)), load_as<U>(first[BIAS] + (i & bias_mask))};
        }
    };
    INLINE Line line_at(i64 line) const {
        Line found{{}, -i64(arrays[SCALE].step != 0), -i64(arrays[BIAS].step != 0)};
        unrolled(RESULTS, [&](int role) INLINED { found.first[role] = arrays[role].template start<T>(line); });
        return found;
    }
    // What asks for memory, at element i of a line: just ahead in an array, or in a costly step all that comes after.
    template <class Step> INLINE auto fetcher(i64 line, Lines own) const {
        const T* const first = is_costly<Step> ? next.start<T>(line) : own.start<T>(line) + AHEAD / 2 / sizeof(T);
        const T* const results = arrays[RESULTS].template start<T>(line);
        return [=](i64 i) INLINED {
            prefetch(first, i * sizeof(T));
            if (is_costly<Step>) prefetch(results, i * sizeof(T));
        };
    }
    INLINE i64 count() const { return slices == COLUMNS ? length : slices == LINES ? lines : 1; }

    // Terms are joined in fours first, which hides the latency. `term(vector, way)` gives the values.
    template <class Steps, class Chain, class Term> static INLINE Chain fold_block(i64 first, i64 count, Term term) {
        const auto chain_of = [&](i64 i, int way) INLINED {
            const auto value = term(first + i + way, way);
            if constexpr (Steps::SKIPS_NAN) return only_where(value == value, Chain::of(value));
            else return Chain::of(value);
        };
        const auto pair_of = [&](i64 i, int way) INLINED { return join_terms(chain_of(i, way), chain_of(i, way + 1)); };
        Chain chain = Chain::identity();
        const i64 in_fours = count / 4 * 4;
#pragma GCC unroll 2
        for (i64 i = 0; i < in_fours; i += 4) {
            if (i == 16) chain = settled(chain);  // or a sum of squares would round
            chain = join_terms(chain, join_terms(pair_of(i, 0), pair_of(i, 2)));
        }
#pragma GCC unroll 1
        for (i64 i = in_fours; i < count; i++) chain = join_terms(chain, chain_of(i, 0));
        return chain;
    }

    // A chain takes 32 terms at most, which bounds its error.
    template <class Steps, class Term> static INLINE auto fold_vectors(i64 end, Term term) {
        using Total = typename Steps::Total;
        using Chain = typename Steps::Chain;
        const auto block = [&](i64 first, i64 count) INLINED {
            const auto quick = fold_block<Steps, decltype(quicker(Chain{}))>(first, count, term);
            return is_doubtful(quick) ? widened<Total>(fold_block<Steps, Chain>(first, count, term))
                                      : widened<Total>(quick);
        };
        const i64 head = u64(end) % 32;
        Total total = head ? block(0, head) : Total::identity();
        for (i64 first = head; first < end; first += 32) total = total.join(block(first, 32));
        return total;
    }

    // Calls `put(first slice, total)` for a vector of slices at a time.
    template <class Steps, class Term, class Put, class... K>
    NOT_INLINED void fold_each(Slices each, Term term, Put put, Known<K>... known) const {
        using Total = typename Steps::Total;
        using U = typename Total::Lane;
        constexpr int N = lanes<U>;
        for (i64 i = 0; each == COLUMNS && i < length; i += N)
            put(i, fold_vectors<Steps>(lines, [&](i64 line, int) INLINED {
                    return term(line_at(line).template at<U>(i), known.across(i)...);
                }));
        Total totals[N];
        for (i64 line = 0; each != COLUMNS && line < lines; line++) {
            const i64 slice = each == LINES ? line : 0;
            if (line == slice && slice % N == 0) std::fill_n(totals, N, Total::identity());
            totals[slice % N] = totals[slice % N].join(fold_line<Steps>(line, term, known.of(slice)...));
            if (line == lines - 1 || slice % N == N - 1) put(slice / N * N, join_lanes<N>(totals));
        }
    }

    template <class Steps, class Term, class... K>
    INLINE typename Steps::Total fold_line(i64 number, Term term, K... known) const {
        using U = typename Steps::Total::Lane;
        if constexpr (same<typename Steps::Chain, Powers> || same<typename Steps::Chain, SumOfSquares<double>>)
            if (typename Steps::Total total; length >= 256 && fold_roughly(number, total)) return total;
        const Line line = line_at(number);
        const auto fetch = fetcher<Term>(number, arrays[VALUES]);
        const auto term_at = [&](i64 vector, int way) INLINED {
            if (way * lanes<U> * sizeof(T) % 64 == 0) fetch(vector * lanes<U>);
            return term(line.template at<U>(vector * lanes<U>), known...);
        };
        const i64 whole = length / lanes<U>;
        const auto total = fold_vectors<Steps>(whole, term_at);
        if (length % lanes<U> == 0) return total;
        const auto last = widened<typename Steps::Total>(fold_block<Steps, typename Steps::Chain>(whole, 1, term_at));
        return total.join(only_where(first_lanes<U>(length % lanes<U>), last));
    }

    // Sums in float32 are enough if the squares are well within its range, and no mean cancels them.
    template <class Total> INLINE bool fold_roughly(i64 line, Total& total) const {
        constexpr bool IS_CENTRED = same<Total, PowerSums>;
        const auto powers = [](Element<T> e) INLINED { return Two<T>{IS_CENTRED ? e.x : Vec<T>{}, e.x * e.x}; };
        const auto both = fold_line<InPairs<T>>(line, powers);
        const double sum = lanes_added(both.first), size = lanes_added(both.second);
        if constexpr (IS_CENTRED) total = {{{Exact::of(Doubles{sum}), Exact::of(Doubles{size})}}};
        else total = {{Exact::of(Doubles{size})}};
        return size > 0x1p-80 && size < 0x1p128 && 4 * sum * sum <= size * length;
    }

    // A new table of what is known, and what stores a vector of slices to it.
    template <template <class> class K, class U> INLINE auto new_known(K<U>*) {
        const Table own = known;
        known.data = (T*)known.data + FIELDS<K<T>> * known.pitch;
        return std::pair(Known<K<T>>{own}, [own](i64 i, K<U> values) INLINED {
            unrolled(FIELDS<K<T>>,
                     [&](int f) INLINED { store_as((T*)own.data + f * own.pitch + i, field_of(values, f)); });
        });
    }

    template <class Steps, class Term, class Finish, class... K>
    INLINE auto fold(Steps, Term term, Finish finish, Known<K>... known) {
        const auto made = new_known((decltype(finish(typename Steps::Total{}))*)nullptr);
        fold_each<Steps>(slices, term, [&](i64 i, auto total) INLINED { made.second(i, finish(total)); }, known...);
        return made.first;
    }

    template <class State, class Finish> INLINE auto given(State, Finish finish) { return read<State>(states, finish); }
    INLINE auto given_sums() {
        return read<Two<T>>(sums, [](Two<T> both) INLINED { return both; });
    }
    template <class State, class Finish> NOT_INLINED auto read(Table words, Finish finish) {
        using U = typename State::Lane;
        const auto [made, put] = new_known((decltype(finish(State{}))*)nullptr);
        for (i64 i = 0; i < count(); i += lanes<U>)
            put(i, finish(from_fields<State>([&](int f) INLINED {
                    return build<U>([&](int lane)
                                        INLINED { return ((double*)words.data)[f * words.pitch + i + lane]; });
                })));
        return made;
    }

    // N lines, down their columns. Meanwhile it asks for their results' memory and the next tile's.
    template <int N, class Terms> NOT_INLINED void add_band(i64 top, Terms terms) const {
        Line band[N];
        unrolled(N, [&](int k) INLINED { band[k] = line_at(top + k); });
        const T *const values = next.start<T>(top), *const results = arrays[RESULTS].template start<T>(top);
        const Table to = table;
        for (i64 i = 0, end = length; i < end; i += lanes<double>) {
            prefetch(values, i * N * sizeof(T)), prefetch(results, i * N * sizeof(T));
            Sums sums = total_at<Sums>(to, i);
            unrolled(N, [&](int k) INLINED { sums = sums.join(Sums::of(terms(band[k].template at<double>(i)))); });
            join_to(to, i, sums, true);
        }
    }

    template <class Terms> INLINE void add_up(Terms terms) const {
        if (sums_down && same<T, float>) {  // whose sums have digits to spare, and so need no chains
            for (i64 top = 0; top + 4 <= lines; top += 4) add_band<4>(top, terms);
            for (i64 top = lines / 4 * 4; top < lines; top++) add_band<1>(top, terms);
            return;
        }
        const auto add = [&](i64 i, Sums sums) INLINED { join_to(table, i, sums, false); };
        fold_each<Folding<Sums>>(sums_down ? COLUMNS : LINES, terms, add);
    }

    template <class Value, class... K>
    NOT_INLINED void map_to(const Lines to, const Lines needed, Value value, Known<K>... known) const {
        for (i64 number = 0; number < lines; number++) {
            const Line line = line_at(number);
            T* const results = to.start<T>(number);
            const auto fetch = fetcher<Value>(number, needed);
            const auto map_line = [&, end = length](auto value_at) INLINED {
                i64 i = 0;
                for (; i + 4 * L <= end; i += 4 * L) {
                    Vec<T> values[4];  // all before any store, so that their arithmetic can be interleaved
                    unrolled(4, [&](int v) INLINED { values[v] = value_at(i + v * L); });
                    unrolled(4, [&](int v) INLINED { store(results + i + v * L, values[v]); });
                    unrolled(4 * VECTOR_BYTES / 64, [&](int v) INLINED { fetch(i + v * 64 / sizeof(T)); });
                }
#pragma GCC unroll 1
                for (; i + L <= end; i += L) fetch(i), store(results + i, value_at(i));
                if (i < end) Part{i, int(end - i)}.put(results, value_at(i));
            };
            const auto with_own = [&](K... own) INLINED {
                map_line([&](i64 i) INLINED { return value(line.template at<T>(i), own...); });
            };
            if (slices != COLUMNS) with_own(known.of(slices == LINES ? number : 0)...);
            else map_line([&](i64 i) INLINED { return value(line.template at<T>(i), known.across(i)...); });
        }
    }
    template <class Value, class... K> INLINE void map(Value value, Known<K>... known) {
        map_to(spare[VALUES], arrays[OTHER], value, known...);
        arrays[VALUES] = spare[VALUES];
    }
    template <class Value, class... K> INLINE void finish(Value value, Known<K>... known) {
        map_to(arrays[RESULTS], arrays[RESULTS], value, known...);
    }
};

// From short lines to the columns of a buffer, or back.
template <bool READING, class T> void turn(Lines columns, Lines array, i64 lines, i64 length) {
    constexpr int BLOCK = 16 / sizeof(T);
    T nowhere[SHORTEST_LINE] = {};
    for (i64 first = 0; first < lines; first += lanes<T>) {
        T* own[lanes<T>];
        unrolled(lanes<T>, [&](int i) INLINED { own[i] = first + i < lines ? array.start<T>(first + i) : nowhere; });
        for (i64 i = 0; length >= BLOCK && i < length; i += BLOCK) {
            const i64 position = std::min(i, length - BLOCK);
            transpose<READING>(columns.start<T>(position) + first, columns.pitch / sizeof(T), own, position);
        }
        for (i64 i = 0; length < BLOCK && i < length; i++) {
            T* const column = columns.start<T>(i) + first;
            if (READING) store(column, build<T>([&](int lane) INLINED { return own[lane][i]; }));
            else unrolled(lanes<T>, [&](int lane) INLINED { own[lane][i] = column[lane]; });
        }
    }
}

template <template <class> class Formula, class T> void normalise_tile(const HeldTile& tile) {
    HeldSlices<T> s{tile};
    T neutral[] = {1, -0.0};
    if (!s.has_other) s.arrays[OTHER] = s.arrays[VALUES];
    if (tile.is_turned) std::swap(s.lines, s.length), s.slices = COLUMNS, s.sums_down = !s.sums_down;
    for (int role = VALUES; role < RESULTS; role++) {
        Lines &array = s.arrays[role], &spare = s.spare[role];
        if (!array.first) array = {(uint8_t*)&neutral[role - SCALE], 0, 0};
        if (tile.is_turned && role >= SCALE && !(array.pitch && array.step)) {
            std::swap(array.pitch, array.step);
        } else if (tile.is_turned && (role != OTHER || s.has_other)) {
            turn<true, T>(spare, array, tile.lines, tile.length), array = spare;
        }
        if (array.step) continue;
        for (i64 line = 0; line < (array.pitch ? s.lines : 1); line++)
            store((T*)spare.first + line * lanes<T>, splat(*array.start<T>(line)));
        array = {spare.first, array.pitch ? VECTOR_BYTES : 0, 0};
    }
    if (tile.is_turned || tile.phase == SUMS) s.arrays[RESULTS] = s.spare[VALUES];
    Formula<T>::run(s);
    if (tile.is_turned && tile.phase != SUMS)
        turn<false, T>(s.spare[VALUES], tile.arrays[RESULTS], tile.lines, tile.length);
}

using NormaliseTile = void (*)(const HeldTile&);

inline NormaliseTile find_normalisation(std::string_view formula, ElementType type) {
#define TRY(name) \
    if (formula == #name) return type == FLOAT32 ? normalise_tile<name, float> : normalise_tile<name, double>;
    FOR_EACH_NORMALISATION(TRY)
    return nullptr;
}

}  // namespace fastnn
