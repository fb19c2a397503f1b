// One pass of pooling over a packed tile: an accumulator along one axis, or along all.
#pragma once

#include "sums.hpp"
#include "transpose.hpp"
#include "winners.hpp"

namespace fastnn {

constexpr int UNROLLED_TERMS = 4;
constexpr int PLAIN_TERMS = 5;  // the most that are added without compensation, in a pass of one axis
constexpr int SHORT_INNER = 3;  // elements, up to which lanes run across cells

// A table lists the first `run` of a tile's `count` cells, each of which stands for `inner` adjacent ones. Each later
// run is the same, but lies `step` inputs further on. The table's rows have the cells' corners, and then their widths
// along each of the axes, from the last to the first. A row ends in a vector of cells of one element.
struct Pass {
    int64_t count, run, step, inner, pitch;
    int64_t axes, strides[3];
    int64_t widest;          // along the first of the axes
    int64_t pairs, overlap;  // the first is the cells in a row if they are for fold_pairs, and else 0
    const int32_t* table;
    const char* upcoming;  // memory that will be wanted next, so many bytes of which to ask for with each vector
    int64_t pace;

    // Calls body(number of the first cell, its input) for each run. The last overlaps the one before it.
    template <class Body> INLINE void for_each_run(Body body) const {
        const int64_t last = count - run, last_input = last * step / run;
        for (int64_t next = 0, input = 0; next < last + run; next += run, input += step)
            body(std::min(next, last), std::min(input, last_input));
    }

    template <class T> INLINE void prefetch_with(size_t result, int vectors) const {
        for (int64_t i = 0; i < vectors * pace; i += 64) prefetch(upcoming, result / lanes<T> * pace + i);
    }
};

// Makes so many copies of a table's row, and adds a part to each.
template <class T> void repeat_row(T* row, int64_t length, const int32_t* parts, int64_t copies, T factor) {
    const T first = row[0];
    for (int64_t copy = 0; copy < copies && length == 1; copy++) row[copy] = first + T(parts[copy]) * factor;
    for (int64_t copy = copies - 1; copy >= 0 && length > 1; copy--) {
        const T part = T(parts[copy]) * factor;
        for (int64_t i = 0; i < length; i++) row[copy * length + i] = row[i] + part;
    }
}

template <class T> struct Buffers {
    T *to, *places;  // the second is in scratch
    const T* from;
};

template <class T> NOT_INLINED void store_first(T* to, Vec<T> v, int count) { Part{0, count}.put(to, v); }

// Stores a vector of results, or as many as there is room for.
template <class A, class T> INLINE void store_results(Buffers<T> b, int64_t at, A state, int64_t room = lanes<T>) {
    if constexpr (finds_place<A>) store(b.places + at, state.place);
    if (room >= lanes<T>) store(b.to + at, state.result());
    else store_first(b.to + at, state.result(), room);
}

// Lanes run along `inner`. If that is shorter than a vector, the other lanes are idle.
template <class A, bool HAS_ROWS, class T> void fold_along_inner(const Buffers<T> b, const Pass p) {
    constexpr int L = lanes<T>;
    const int64_t end = p.count * p.inner, last_vector = std::max<int64_t>(p.inner - L, 0), last_four = p.inner - 4 * L;
    p.for_each_run([&](int64_t first, int64_t input) INLINED {
        for (int64_t cell = 0, at = first * p.inner; cell < p.run; cell++, at += p.inner) {
            const int32_t* const listed = p.table + cell;
            const int height = p.axes > 1 ? listed[2 * p.pitch] : 1, depth = p.axes > 2 ? listed[3 * p.pitch] : 1;
            const T* const corner = b.from + input + listed[0];
            with_taps<UNROLLED_TERMS>(listed[p.pitch], [&](auto terms) INLINED {
                const auto fold = [&](auto vectors, int64_t i) INLINED {
                    A states[vectors];
                    const auto join_row = [&](const T* from, int64_t place, bool is_first) INLINED {
                        for (int k = 0; k < terms; k++, from += p.strides[0]) {
                            unrolled(vectors, [&](int v) INLINED {
                                const A term = moved(A::of(load(from + v * L)), T(place + k));
                                states[v] = is_first && k == 0 ? term : states[v].join(term);
                            });
                        }
                    };
                    join_row(corner + i, 0, true);
                    for (int layer = 0, row = 1, place = terms; HAS_ROWS && layer < depth; layer++, row = 0)
                        for (; row < height; row++, place += terms)
                            join_row(corner + i + layer * p.strides[2] + row * p.strides[1], place, false);
                    p.prefetch_with<T>(at + i, vectors);
                    prefetch_all(b.to + at + i, vectors * L, AHEAD / 2);
                    unrolled(vectors, [&](int v) INLINED {
                        store_results(b, at + i + v * L, states[v], vectors > 1 ? L : end - at - i);
                    });
                };
                int64_t i = 0;  // the last vectors overlap those before them
                for (; last_four >= 0 && i + L < p.inner; i += 4 * L) fold(Constant<4>{}, std::min(i, last_four));
                for (; i < p.inner; i += L) fold(Constant<1>{}, std::min(i, last_vector));
            });
        }
    });
}

// For a very short `inner`, where the lanes take neighbouring cells. Each lane reads 16 bytes at a time, which with a
// short STRIDE hold several terms.
template <class A, bool HAS_ROWS, int STRIDE, class T> void fold_across_cells(const Buffers<T> b, const Pass p) {
    using Count = Either<sizeof(T) == 4, float, double>;  // GCC would make integer constants anew for each vector
    constexpr int L = lanes<T>, READ = (16 / sizeof(T) - 1) / STRIDE + 1;
    const Vec<T> neutral = field_of(A::identity(), 0);
    with_taps<UNROLLED_TERMS>(p.widest, [&](auto terms) INLINED {
        const bool are_few = terms <= UNROLLED_TERMS;
        const auto fold = [&](const T* from, const int32_t* table) INLINED {
            const auto widths = [&](int axis) INLINED { return load_as<Count>(table + (1 + axis) * p.pitch); };
            const Vec<Count> width = widths(0);
            const auto fold_row = [&](const T* row) INLINED {
                A state = A::identity();
                for (int k = 0; are_few ? k < terms : any(width > Count(k)); k += READ) {
                    T columns[16 / sizeof(T)][L];
                    transpose<true>(columns[0], L, table, (T*)row + k * p.strides[0]);
                    unrolled(are_few ? std::min<int>(READ, terms - k) : READ, [&](int j) INLINED {
                        const Vec<T> read = load(columns[j * STRIDE]);
                        const A term = A::of(select(width > Count(k + j), read, neutral));
                        state = k + j == 0 ? A::of(read) : state.join(moved(term, T(k + j)));
                    });
                }
                return state;
            };
            A state = fold_row(from);
            if (!HAS_ROWS || p.axes == 1) return state;
            Vec<Count> layers = p.axes == 3 ? widths(2) : splat<Count>(1), rows = widths(1) - 1;  // that are left
            Vec<T> place{};
            for (const T* row = from + p.strides[1];; row = from += p.strides[2]) {
                for (; any(rows > 0); rows -= 1, row += p.strides[1]) {
                    place += rows > 0 ? cast<T>(width) : Vec<T>{};
                    state = state.join(moved(only_where(rows > 0, fold_row(row)), place));
                }
                if (p.axes == 2 || !any((layers -= 1) > 0)) return state;
                rows = layers > 0 ? widths(1) : Vec<Count>{};
            }
        };
        p.for_each_run([&](int64_t first, int64_t input) INLINED {
            for (int64_t i = 0, at = first; i < p.run; i += L, at += L) {
                p.prefetch_with<T>(at, 1);
                store_results(b, at, fold(b.from + input, p.table + i), p.count - at);
            }
        });
    });
}

// The networks' usual pooling of planes: the table folds rows, and along those a cell starts at every second float.
// It reads up to two vectors beyond the tile. Until they are stored, the lanes are in the order of `pair_in`.
template <class A, int WIDTH> void fold_pairs(const Buffers<float> b, const Pass p) {
    constexpr int L = lanes<float>;
    constexpr auto pair_in = [](int lane) { return IS_AVX512 ? lane : lane % 4 / 2 * L / 2 + lane / 4 * 2 + lane % 2; };
    constexpr auto lane_of = [](int pair) {
        return IS_AVX512 ? pair : pair / (L / 2) * 2 + pair % (L / 2) / 2 * 4 + pair % 2;
    };
    // Where the row ends within the vector, each lane has so many elements `left`.
    const auto fold = [&](const float* corner, auto height, bool ends, Vec<float> left) INLINED {
        const auto fold_row = [&](int row) INLINED {
            const auto term = [&](int k) INLINED {
                const float* const from = corner + row * p.inner + k / 2 * 2;
                const auto read = shuffle(load(from), load(from + L), [=](int i) { return 2 * pair_in(i) + k % 2; });
                return moved(A::of(k && ends ? select(left > float(k), read, lowest<float>()) : read), float(k));
            };
            return WIDTH == 2 ? term(0).join(term(1)) : term(0).join(term(1)).join(term(2));
        };
        const Vec<float> width = ends ? bound<false>(left, splat<float>(WIDTH)) : splat<float>(WIDTH);
        A state = fold_row(0);
        for (int row = 1; row < height; row++) state = state.join(moved(fold_row(row), width * float(row)));
        return from_fields<A>([&](int f) INLINED { return shuffle(field_of(state, f), field_of(state, f), lane_of); });
    };
    const int64_t columns = p.pairs, last = (columns - 1) / L * L;
    const Vec<float> left = float(p.inner - 2 * last) - 2 * build<float>(pair_in);
    p.for_each_run([&](int64_t first, int64_t input) INLINED {
        for (int64_t cell = 0, at = first * columns; cell < p.run; cell++, at += columns) {
            const float* const corner = b.from + input + p.table[cell];
            const auto fold_cells = [&](auto height) INLINED {
                for (int64_t i = 0; i < last; i += L) {
                    p.prefetch_with<float>(at + i, 1), prefetch(b.to + at + i, AHEAD / 2);
                    store_results(b, at + i, fold(corner + 2 * i, height, false, left));
                }
                p.prefetch_with<float>(at + last, 1), prefetch(b.to + at + last, AHEAD / 2);
                store_results(b, at + last, fold(corner + 2 * last, height, true, left), p.count * columns - at - last);
            };
            if (const int height = p.table[p.pitch + cell]; height != WIDTH) fold_cells(height);
            else fold_cells(Constant<WIDTH>{});
        }
    });
}

// If `inner` is shorter than a vector, this reads up to the largest cell and a vector beyond the tile.
template <class A, bool HAS_ROWS = true, class T> void fold_cells(const Buffers<T>& b, const Pass& p) {
    if constexpr (same<T, float> && (finds_place<A> || same<A, Extreme<T, true>>))
        if (p.pairs) return p.overlap ? fold_pairs<A, 3>(b, p) : fold_pairs<A, 2>(b, p);
    if constexpr (HAS_ROWS && !finds_place<A>)
        if (p.axes == 1) return fold_cells<A, false>(b, p);
    if (p.inner > 1 || p.count == 1) return fold_along_inner<A, HAS_ROWS>(b, p);
    constexpr int FAR = std::min<int>(16 / sizeof(T), SHORT_INNER + finds_place<A>);  // only winners start further out
    with_constant<FAR>(p.strides[0], [&](auto stride) { fold_across_cells<A, HAS_ROWS, stride.value>(b, p); });
}

// With `places`, it finds the winners too.
template <class T> void pool_pass(T* to, T* places, const T* from, const Pass& p, bool sums) {
    const Buffers<T> b{to, places, from};
    if (!sums) return places ? fold_cells<Winner<T>>(b, p) : fold_cells<Extreme<T, true>>(b, p);
    if constexpr (is_floating<T>)
        p.widest > PLAIN_TERMS&& p.axes == 1 ? fold_cells<Compensated<T>, false>(b, p) : fold_cells<Sum<T>>(b, p);
}

}  // namespace fastnn
