// Fractional pooling and its gradients. Each output is gathered by one thread or team, so nothing needs atomics.
// FOLD is what a cell's values go through, and GRAD is the type that a gradient adds up in.
// With ACTIVATES, the largest value is that of a bias and an activation, which keeps the order of the sums.
#include "channels.cuh"
#include "reducers.cuh"

constexpr int RESIDENT_BLOCKS = 1;

// Keeps the first maximum or NaN, in the order that ranks give.
template <class T> struct FirstMaximum {
    using Input = T;
    T value;
    i64 rank, offset;
    static INLINE FirstMaximum identity() { return {Maximum<T>::identity().value, i64(~u64(0) >> 1), 0}; }
    INLINE void add(FirstMaximum other) {
        const bool tie = other.value == value || (other.value != other.value && value != value);
        if (tie ? other.rank < rank : other.value > value || other.value != other.value) *this = other;
    }
};

// A box of the array that a kernel writes, and how its axes lie in the two arrays.
struct Geometry {
    i64 rank, overlap;
    i64 packs, lanes;  // in the box; and the elements of a pack, which is 1 if the contiguous axis is pooled
    i64 width;         // the box's extent along that axis
    struct Axis {
        i64 start;
        Divisor extent;  // in packs, for the contiguous axis
        i64 pooled;      // its place among the pooled axes in index order, or -1
        i64 full_stride, cell_stride;
        i64 argmax_start, argmax_stride;  // of the box of cells whose argmax is stored
    } axis[7];                            // innermost first
    struct {
        i64 length, full_stride, cell_stride, argmax_stride;
        i64 boundaries, cell_of;  // where these start in the tables
    } pooled[3];                  // in index order; with fewer axes, the first ones have length 1
};

struct Parameters {
    Format source, out;
    i64 team;
    Geometry geometry;
    Either<ACTIVATES, Activation, NoActivation> activation;
};

// A pack of the box: its index on each pooled axis, and what the other axes add to its offsets.
struct Place {
    int index[3] = {}, count;
    i64 full = 0, cell = 0, stored = 0;

    INLINE Place(const Geometry& g, i64 pack) {
        for (int a = 0; a < g.rank; a++) {
            const auto& axis = g.axis[a];
            const i64 step = axis.extent.peel(pack) * (a ? 1 : g.lanes), i = axis.start + step;
            if (a == 0) count = lesser(g.lanes, g.width - step);
            for_each_item<3>([&](int p) {
                if (axis.pooled == p) index[p] = i;
            });
            stored -= axis.argmax_start * axis.argmax_stride;
            if (axis.pooled < 0)
                full += i * axis.full_stride, cell += i * axis.cell_stride, stored += i * axis.argmax_stride;
        }
    }
};

struct Regions {
    const Geometry& g;
    const int* tables;
    INLINE int start(int p, int cell) const { return tables[g.pooled[p].boundaries + cell]; }
    INLINE int width(int p, int cell) const {
        return lesser<int>(start(p, cell + 1) + g.overlap, g.pooled[p].length) - start(p, cell);
    }
    INLINE int last_cell(int p, int position) const { return tables[g.pooled[p].cell_of + position]; }
};

template <class State, class T> INLINE void take(State& state, T value, i64, i64) { state.merge(State::of(value)); }
template <class T> INLINE void take(FirstMaximum<T>& state, T value, i64 rank, i64 offset) {
    state.add({value, rank, offset});
}

// Calls done(place, states, count of elements) for each pack of cells. A team of lanes shares a large cell.
template <class State, class Done>
INLINE void fold_cells(const Array<ELEMENT>& x, const void* bias, const int* tables, const Parameters& p, Done done) {
    using T = typename State::Input;
    const Geometry& g = p.geometry;
    const Regions regions{g, tables};
    const int team = p.team;
    const int member = threadIdx.x % team, seat = threadIdx.x % 32 / team, teams = 32 / team;
    for (i64 first = thread_number() / 32 * teams; first < g.packs; first += thread_count() / 32 * teams) {
        Place place(g, lesser(first + seat, g.packs - 1));
        int width[3];
        for_each_item<3>([&](int p) {
            width[p] = regions.width(p, place.index[p]);
            place.full += regions.start(p, place.index[p]) * g.pooled[p].full_stride;
            place.cell += place.index[p] * g.pooled[p].cell_stride;
            place.stored += place.index[p] * g.pooled[p].argmax_stride;
        });
        const i64 volume = i64(width[0]) * width[1] * width[2];

        Pack<State, PACK> states;
        for_each_item([&](int i) { states[i] = State::identity(); });
        Pack<T, PACK> biases;
        for_each_item<PACK * ACTIVATES>([&](int i) { biases[i] = p.activation.bias_at<T>(bias, place.full + i); });
        int a = 0, b = 0, c = member;
        for (i64 rank = member; rank < volume; rank += team, c += team) {
            for (; c >= width[2]; c -= width[2])
                if (++b == width[1]) b = 0, a++;
            const i64 offset =
                place.full + a * g.pooled[0].full_stride + b * g.pooled[1].full_stride + c * g.pooled[2].full_stride;
            const auto values = x.template load<T>(offset, place.count);
            for_each_item([&](int i) {
                if (i < g.lanes) take(states[i], ACTIVATES ? values[i] + biases[i] : values[i], rank, offset + i);
            });
        }
        for_each_item([&](int i) {
            if (i < g.lanes) join_team(states[i], team, 1);
        });
        if (member == 0 && first + seat < g.packs) done(place, states, volume);
    }
}

// For each pack of positions, adds up term(cell offset, argmax offset, cell's count, place) over the cells that hold
// it, in index order.
template <class T, class Term>
INLINE void gather_gradients(const Array<ELEMENT>& dx, const Regions& regions, Term term) {
    const Geometry& g = regions.g;
    for (i64 pack = thread_number(); pack < g.packs; pack += thread_count()) {
        Place place(g, pack);
        int first[3], last[3];
        for_each_item<3>([&](int p) {
            const int position = place.index[p];
            last[p] = regions.last_cell(p, position);
            first[p] = last[p] - (g.overlap && position && regions.start(p, last[p]) == position);
            place.full += position * g.pooled[p].full_stride;
        });
        Pack<T, PACK> totals{};
        for (int a = first[0]; a <= last[0]; a++)
            for (int b = first[1]; b <= last[1]; b++)
                for (int c = first[2]; c <= last[2]; c++) {
                    const Pack<T, PACK> terms =
                        term(place.cell + a * g.pooled[0].cell_stride + b * g.pooled[1].cell_stride +
                                 c * g.pooled[2].cell_stride,
                             place.stored + a * g.pooled[0].argmax_stride + b * g.pooled[1].argmax_stride +
                                 c * g.pooled[2].argmax_stride,
                             i64(regions.width(0, a)) * regions.width(1, b) * regions.width(2, c), place);
                    for_each_item([&](int i) { totals[i] += terms[i]; });
                }
        dx.store(place.full, totals, place.count);
    }
}

#if defined(FOLD)
KERNEL pool(const void* source_data, const void* bias, void* out_data, const int* tables, BY_VALUE Parameters p) {
    ARRAY(source);
    ARRAY(out);
    fold_cells<FOLD>(source, bias, tables, p, [&](const Place& place, const auto& states, i64 count) {
        Pack<decltype(states[0].result({})), PACK> results;
        for_each_item([&](int i) { results[i] = p.activation(states[i].result({double(count)})); });
        out.store(place.cell, results, place.count);
    });
}
#elif defined(WORK)
// Stores the offset of each cell's first maximum.
KERNEL find_argmax(const void* source_data, i64* argmax, const int* tables, BY_VALUE Parameters p) {
    ARRAY(source);
    fold_cells<FirstMaximum<WORK> >(source, nullptr, tables, p, [&](const Place& place, const auto& states, i64) {
        for_each_item([&](int i) {
            if (i < place.count) argmax[place.stored + i] = states[i].offset;
        });
    });
}
#else
KERNEL max_gradient(const void* source_data, void* out_data, const int* tables, const i64* argmax,
                    BY_VALUE Parameters p) {
    ARRAY(source);
    ARRAY(out);
    gather_gradients<GRAD>(out, {p.geometry, tables}, [&](i64 cell, i64 stored, i64, const Place& place) {
        auto terms = source.load<GRAD>(cell, place.count);
        for_each_item([&](int i) {
            if (i >= place.count || argmax[stored + i] != place.full + i) terms[i] = 0;
        });
        return terms;
    });
}

KERNEL average_gradient(const void* source_data, void* out_data, const int* tables, BY_VALUE Parameters p) {
    ARRAY(source);
    ARRAY(out);
    gather_gradients<GRAD>(out, {p.geometry, tables}, [&](i64 cell, i64, i64 count, const Place& place) {
        auto terms = source.load<GRAD>(cell, place.count);
        for_each_item([&](int i) { terms[i] /= GRAD(count); });
        return terms;
    });
}
#endif
