// One pass of pooling: an accumulator along the middle axis of a packed (outer, length, inner) tile.
#pragma once

#include "sums.hpp"
#include "winners.hpp"

namespace fastnn {

constexpr int UNROLLED_TERMS = 4;
constexpr int PLAIN_TERMS = 5;                  // the most that are added without compensation
constexpr int SHORT_INNER = 3;                  // elements, up to which lanes run across outputs
constexpr int LIST_SLACK = 128 + lanes<float>;  // see fold_across_outputs

struct Pass {
    int64_t outer, length, inner, outputs;
    int64_t widest;         // the most terms of an output
    int32_t *first, *last;  // output i joins these, and those between
    const void* upcoming;   // memory that will be wanted soon, to prefetch meanwhile; or null
};

// A pass reads values, or with FROM_STATES the fields of accumulators. Those lie so many elements apart.
template <class T> struct Buffers {
    T* to;
    const T* from;
    int64_t to_pitch, from_pitch;
};

// A pass hands on the result of most accumulators, but all the fields of a winner.
template <class A> constexpr int KEPT = same<A, CountedWinner<typename A::Lane>> ? FIELDS<A> : 1;

template <class A, bool FROM_STATES, class Field> INLINE A term_of(Field field) {
    if constexpr (FROM_STATES) return from_fields<A>(field);
    else return A::of(field(0));
}

template <class T> NOT_INLINED void store_first(T* to, Vec<T> v, int count) { Part{0, count}.put(to, v); }

// Stores a vector of results, or as many as there is room for.
template <class A, class T> INLINE void store_results(Buffers<T> b, int64_t at, A state, int64_t room = lanes<T>) {
    for (int field = 1; field < KEPT<A>; field++) store(b.to + field * b.to_pitch + at, field_of(state, field));
    if (room >= lanes<T>) store(b.to + at, state.result());
    else store_first(b.to + at, state.result(), room);
}

// Lanes run along `inner`. If that is shorter than a vector, the other lanes are idle.
template <class A, bool FROM_STATES, class T> void fold_along_inner(const Buffers<T> b, const Pass p) {
    constexpr int L = lanes<T>;
    const int64_t end = p.outer * p.outputs * p.inner, last_vector = std::max<int64_t>(p.inner - L, 0);
    for (int64_t row = 0, at = 0; row < p.outer; row++) {
        for (int64_t output = 0; output < p.outputs; output++, at += p.inner) {
            if (p.upcoming)
                for (int64_t i = 0; i < p.inner; i += 64 / sizeof(T)) prefetch(p.upcoming, (at + i) * sizeof(T));
            const int64_t start = (row * p.length + p.first[output]) * p.inner;
            with_taps<UNROLLED_TERMS>(p.last[output] - p.first[output] + 1, [&](auto terms) INLINED {
                const auto fold = [&](int64_t offset) INLINED {
                    const auto term = [&](int64_t step) INLINED {
                        const T* from = b.from + offset + step;
                        return term_of<A, FROM_STATES>([&](int f) INLINED { return load(from + f * b.from_pitch); });
                    };
                    A state = term(0);
                    for (int k = 1; k < terms; k++) state = state.join(term(k * p.inner));
                    return state;
                };
                int64_t i = 0;
                for (; i + 4 * L <= p.inner; i += 4 * L) {
                    prefetch(b.to + at + i, 1024);
                    prefetch(b.to + at + i, 1088);
                    unrolled(4, [&](int v) INLINED { store_results(b, at + i + v * L, fold(start + i + v * L)); });
                }
                for (; i < p.inner; i += L) {
                    const int64_t next = std::min(i, last_vector);  // which overlaps the one before
                    store_results(b, at + next, fold(start + next), end - at - next);
                }
            });
        }
    }
}

// Shuffles are quick only within 16 bytes.
template <class T> constexpr int quad = 16 / sizeof(T);

// Within each 16 bytes, interleaves the low or the high halves of a and b.
template <bool HIGH, class V, size_t... I> INLINE V zip(V a, V b, std::index_sequence<I...>) {
    using T = LaneOf<V>;
    constexpr auto lane = [](int i) { return i % 2 * lanes<T> + i - i % quad<T> + (i % quad<T> + HIGH * quad<T>) / 2; };
#ifdef __clang__
    return __builtin_shufflevector(a, b, lane(I)...);
#else
    return __builtin_shuffle(a, b, Mask<T>{lane(I)...});
#endif
}

// Reads `quad` adjacent elements for each lane, from its offset(lane) on. Column i has the i-th of each.
template <class T, class Offset> INLINE void load_columns(Vec<T> (&columns)[quad<T>], const T* from, Offset offset) {
    constexpr int Q = quad<T>;
    constexpr auto all = std::make_index_sequence<lanes<T>>{};
    unrolled(Q, [&](int i) INLINED {
#ifdef FASTNN_AVX2
        const auto low = (__m128)load<T, Q>(from + offset(i)), high = (__m128)load<T, Q>(from + offset(Q + i));
        columns[i] = (Vec<T>)_mm256_insertf128_ps(_mm256_castps128_ps256(low), high, 1);
#else
        columns[i] = load(from + offset(i));
#endif
    });
    unrolled(Q / 2, [&](int) INLINED {
        Vec<T> zipped[Q];
        unrolled(Q / 2, [&](int i) INLINED {
            zipped[2 * i] = zip<false>(columns[i], columns[i + Q / 2], all);
            zipped[2 * i + 1] = zip<true>(columns[i], columns[i + Q / 2], all);
        });
        unrolled(Q, [&](int i) INLINED { columns[i] = zipped[i]; });
    });
}

template <class A, class M> INLINE A only_where(M mask, A term) {
    return from_fields<A>([&](int f) INLINED { return select(mask, field_of(term, f), field_of(A::identity(), f)); });
}

// For a very short `inner`, where the lanes take neighbouring outputs. One read gives READ terms of each.
template <class A, bool FROM_STATES, int INNER, class T> void fold_across_outputs(const Buffers<T> b, const Pass p) {
    constexpr int L = lanes<T>, READ = (quad<T> - 1) / INNER + 1;
    const int length = p.length * INNER, outputs = p.outputs * INNER;
    // The lists grow to have an offset for each lane. To fill the lanes, they cover several rows if those are short.
    const int rows = std::clamp<int64_t>((LIST_SLACK - L) / outputs, 1, p.outer), count = rows * outputs;
    for (int32_t* list : {p.first, p.last}) {
        for (int output = p.outputs - 1; output >= 0 && INNER > 1; output--)
            for (int i = INNER - 1; i >= 0; i--) list[output * INNER + i] = list[output] * INNER + i;
        for (int i = outputs; i < count + L; i++) list[i] = i < count ? list[i - outputs] + length : 0;
    }

    const void* upcoming = p.upcoming ? p.upcoming : b.to;
    with_taps<UNROLLED_TERMS>(p.widest, [&](auto terms) INLINED {
        const bool are_few = terms <= UNROLLED_TERMS;
        const auto fold = [&](int64_t start, const int32_t* first, const int32_t* last) INLINED {
            const auto last_step = load_as<Int<T>>(last) - load_as<Int<T>>(first);
            A state = A::identity();
            for (int k = 0; are_few ? k < terms : any(last_step >= k * INNER); k += READ) {
                // A lane that runs out of terms must not read far beyond its last.
                const auto offset = [&](int lane) INLINED {
                    return are_few ? first[lane] + k * INNER : std::min(first[lane] + k * INNER, last[lane]);
                };
                Vec<T> columns[KEPT<A>][quad<T>];
                unrolled(FROM_STATES ? KEPT<A> : 1,
                         [&](int f) INLINED { load_columns(columns[f], b.from + f * b.from_pitch + start, offset); });
                unrolled(are_few ? std::min<int>(READ, terms - k) : READ, [&](int j) INLINED {
                    const A term = term_of<A, FROM_STATES>([&](int f) INLINED { return columns[f][j * INNER]; });
                    state = k + j == 0 ? term : state.join(only_where(last_step >= (k + j) * INNER, term));
                });
            }
            return state;
        };
        for (int64_t next = 0; next < p.outer; next += rows) {
            const int64_t row = std::min(next, p.outer - rows);  // the last rows overlap those before them
            for (int64_t i = 0, at = row * outputs; i < count; i += L, at += L) {
                prefetch(upcoming, 2 * at * sizeof(T));
                store_results(b, at, fold(row * length, p.first + i, p.last + i), p.outer * outputs - at);
            }
        }
    });
}

// If `inner` is shorter than a vector, this reads up to two vectors beyond the tile.
template <class A, bool FROM_STATES = false, class T> void fold_cells(const Buffers<T>& b, const Pass& p) {
    constexpr int SHORT = std::min(lanes<T> / 2, SHORT_INNER);
    if (p.inner > SHORT || p.outer * p.outputs == 1) fold_along_inner<A, FROM_STATES>(b, p);
    else with_constant<SHORT>(p.inner, [&](auto inner) { fold_across_outputs<A, FROM_STATES, inner.value>(b, p); });
}

template <class T> void pool_maxima(T* to, const T* from, const Pass& p) {
    fold_cells<Extreme<T, true>>(Buffers<T>{to, from}, p);
}

template <class T> void pool_sums(T* to, const T* from, const Pass& p) {
    if (p.widest > PLAIN_TERMS) fold_cells<Compensated<T>>(Buffers<T>{to, from}, p);
    else fold_cells<Sum<T>>(Buffers<T>{to, from}, p);
}

template <class T> void pool_winners(T* to, int64_t to_pitch, const T* from, int64_t from_pitch, const Pass& p) {
    if (from_pitch) fold_cells<CountedWinner<T>, true>(Buffers<T>{to, from, to_pitch, from_pitch}, p);
    else fold_cells<CountedWinner<T>>(Buffers<T>{to, from, to_pitch}, p);
}

}  // namespace fastnn
