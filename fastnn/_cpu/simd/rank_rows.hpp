// The slices engine's row loops for quantiles, with the type of the values taken out.
#pragma once

#include "network.hpp"
#include "search.hpp"
#include "transpose.hpp"

namespace fastnn {

// Rows of whole vectors. Both pitches are in bytes.
struct Grid {
    uint8_t* data;
    i64 row_pitch, vector_pitch;
};

// Rows of values, and perhaps of a mask. Each may be read to the end of its last vector.
struct Values {
    const uint8_t *x, *mask;
    i64 x_pitch, mask_pitch, rows, length;
    i64 ahead;  // bytes between a prefetch and its use
    bool counts_nan;
};

struct Ranker {
    bool (*encode)(Grid keys, const Values&);  // returns whether a key may be a gap's or a NaN's
    void (*turn)(Grid to, Grid from, i64 rows, i64 length);

    // Of a vector of slices. Their counts then follow the first power of two of rows.
    void (*sort)(void* keys, int rows, int padded_rows);
    void (*pick)(double* results, Grid sorted, int padded_rows, i64 slices, double q, Method);

    i64 (*search_bytes)(const Question&);
    void (*begin)(void* search, const Question&, const void* sample, int size);
    void (*add)(void* search, const void* keys, int count, bool has_gaps);
    bool (*settle)(void* search, int parts, i64 pitch);
    double (*answer)(const void* search, int number);
};

template <class S> struct RankRows {
    using K = Int<S>;
    using Keys = Vec<K>;
    static constexpr int L = lanes<K>;

    static bool encode(const Grid keys, const Values& given) {
        const Values v = given;  // which no key can then alias
        const auto encode_rows = [&](auto has_mask) INLINED {
            Keys are_nans{};
            for (i64 row = 0; row < v.rows; row++) {
                const S* const values = (const S*)(v.x + row * v.x_pitch);
                uint8_t* to = keys.data + row * keys.row_pitch;
                for (i64 i = 0; i < v.length; i += L, to += keys.vector_pitch) {
                    prefetch(values + i, v.ahead);
                    const Vec<S> value = load(values + i);
                    Keys key = key_of<S>(value, v.counts_nan);
                    if (has_mask) key = select(load_as<K>(v.mask + row * v.mask_pitch + i) == 0, highest<K>(), key);
                    store(to, key), are_nans |= is_nan(value);
                }
            }
            return has_mask || (is_floating<S> && any(are_nans));
        };
        return is_floating<S> && v.mask ? encode_rows(std::true_type{}) : encode_rows(std::false_type{});
    }

    // Swaps rows and columns, in whole squares of L.
    static void turn(const Grid to, const Grid from, i64 rows, i64 length) {
        constexpr int BLOCK = 16 / sizeof(K);
        for (i64 row = 0; row < rows; row += L)
            for (i64 column = 0; column < length; column += L) {
                K* lines[L];
                uint8_t* const corner = from.data + row * from.row_pitch + column / L * from.vector_pitch;
                unrolled(L, [&](int i) INLINED { lines[i] = (K*)(corner + i * from.row_pitch); });
                uint8_t* const turned = to.data + column * to.row_pitch + row / L * to.vector_pitch;
                for (int i = 0; i < L && column + i < length; i += BLOCK)
                    transpose<true>((K*)(turned + i * to.row_pitch), to.row_pitch / sizeof(K), lines, i);
            }
    }

    static void sort(void* memory, int rows, int padded_rows) {
        Keys* const keys = (Keys*)memory;
        std::fill(keys + rows, keys + padded_rows, highest<K>());
        sort_rows<Keys>(rows, [&](int tasks, auto body) INLINED {
            for (int task = 0; task < tasks; task++) body([&](i64 row) INLINED -> Keys& { return keys[row]; }, task);
        });
        Keys count = splat<K>(rows);
        if constexpr (is_floating<S>) {
            for (int row = rows - 1; row >= 0 && any(keys[row] == highest<K>()); row--)
                count += keys[row] == highest<K>();
            count &= keys[0] != lowest<K>();
        }
        keys[padded_rows] = count;
    }

    // Of as many keys as there are lanes of doubles.
    template <class Key> static INLINE Doubles values_of(Key key) {
        const Vec<S> values = value_of<S>(build<K>([&](int i) INLINED { return i < lanes<double> ? key(i) : 0; }));
        return load_as<double>((const S*)&values);
    }

    static void pick(double* results, const Grid sorted, int padded_rows, i64 slices, double q, Method method) {
        for (i64 slice = 0; slice < slices; slice += lanes<double>) {
            const K* const keys = (const K*)(sorted.data + slice / L * sorted.vector_pitch) + slice % L;
            const auto ranked = [&](Doubles ranks) INLINED {
                const auto rows = cast<int>(ranks) * L;
                return values_of([&](int i) INLINED { return keys[rows[i] + i]; });
            };
            const Position position{load_as<double>(keys + padded_rows * L), q, method};
            store(results + slice, position.quantile(ranked(position.lower), ranked(position.upper)));
        }
    }

    static void begin(void* search, const Question& question, const void* sample, int size) {
        new (search) Search<S>(question, (const K*)sample, size);
    }
    static void add(void* search, const void* keys, int count, bool has_gaps) {
        ((Search<S>*)search)->add((const K*)keys, count, has_gaps);
    }
    static bool settle(void* search, int parts, i64 pitch) { return ((Search<S>*)search)->settle(parts, pitch); }
    static double answer(const void* memory, int number) {
        const auto& search = *(const Search<S>*)memory;
        const auto ranked = [&](bool is_upper) { return values_of([&](int) { return search.key(number, is_upper); }); };
        return search.position(number).quantile(ranked(false), ranked(true))[0];
    }

    static Ranker ranker() {
        if constexpr (sizeof(S) < 4) return {encode, turn, sort, pick};
        else return {encode, turn, sort, pick, Search<S>::bytes, begin, add, settle, answer};
    }
};

inline Ranker find_ranker(ElementType type) {
    const auto ranker = [](auto value) { return RankRows<decltype(value)>::ranker(); };
    return for_type<int16_t, uint16_t, int, float, double>(type, ranker);
}

}  // namespace fastnn
