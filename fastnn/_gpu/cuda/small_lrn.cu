// LRN, or with GRADIENT its gradient, for a window on one axis that reaches at most REACH elements to either side.
//
// A thread holds a run of that axis and its halo in registers, and works in float32. The rare values that leave its
// range raise a flag, and the thread then mends its own results in float64.
// With ACTIVATES, x first goes through a bias, which stands in the gradient's place, and an activation.
#include "channels.cuh"
#include "power.cuh"

constexpr int RUN = ADJACENT ? PACK : GRADIENT || REACH > 2 ? 8 : 12;  // ADJACENT: the axis is the contiguous one
constexpr int SHARED_HALO = GRADIENT * REACH;                          // of the elements whose norms are needed
constexpr int HALO = SHARED_HALO + REACH;
constexpr int GRADIENT_BLOCKS = 4 - (REACH > 2) - (ADJACENT && PACK > 4);  // more slots need more registers
constexpr int RESIDENT_BLOCKS = STRIDED || sizeof(Index) > 4 ? 1 : GRADIENT ? GRADIENT_BLOCKS : 6;

constexpr float HIGHEST_NORM = 0x1p40f, HIGHEST_TERM = 0x1p120f;
constexpr float BOOST = 0x1p64f;  // keeps the gradient's shared terms from underflowing where they matter

struct Parameters {
    Format x, grad, out;
    i64 size, threads, before, after;
    Divisor length, inner, runs;  // of the axis, of all that follows it, and along it
    i64 wrapped_halo;             // -SHARED_HALO modulo the length
    double scale, bias, beta;
    float narrow_scale, narrow_bias, weight, unused;  // the weight is -2 * beta * scale / BOOST
    POWER power;
    Either<ACTIVATES, Activation, NoActivation> activation;
};

// Slot 0 is a run's first element.
template <int MARGIN> struct Slots {
    float values[RUN + 2 * MARGIN];
    INLINE float& operator[](int k) { return values[k + MARGIN]; }
    template <class Body> static INLINE void for_each(Body body) {
        for_each_item<RUN + 2 * MARGIN>([&](int i) { body(i - MARGIN); });
    }
};

// One pack of the flat array. Lines of any length may end within it, so each slot knows its place in its own.
struct AdjacentRun {
    const Parameters& p;
    Index start, places[RUN + 2 * SHARED_HALO];

    INLINE AdjacentRun(const Parameters& p, Index thread) : p(p), start(thread * RUN) {
        Index rest = start + p.wrapped_halo, place = p.length.peel(rest);
        for_each_item<RUN + 2 * SHARED_HALO>([&](int i) {
            places[i] = place;
            if (++place == Index(p.length.value)) place = 0;
        });
    }
    INLINE Index step() const { return 1; }
    INLINE bool holds(int) const { return true; }
    INLINE bool joins(int k, int distance) const {
        const Index place = places[k + SHARED_HALO];
        return distance < 0 ? place >= -distance : place < Index(p.length.value) - distance;
    }
    INLINE int count() const { return lesser<Index>(p.size - start, RUN); }

    template <int MARGIN> INLINE Slots<MARGIN> load(const Array<ELEMENT>& array) const {
        constexpr int SIDE = (MARGIN + RUN - 1) / RUN * RUN;
        Slots<MARGIN> slots;
        const auto read = [&](auto pack_at) {
            for_each_item<1 + 2 * SIDE / RUN>([&](int n) {
                const auto pack = pack_at(start + n * RUN - SIDE);
                for_each_item([&](int i) {
                    const int k = n * RUN - SIDE + i;
                    if (-MARGIN <= k && k < RUN + MARGIN) slots[k] = pack[i];
                });
            });
        };
        const auto read_part = [&](Index at) {
            return array.load<float>(greater<Index>(at, 0), at < 0 ? 0 : clamped<Index>(p.size - at, 0, RUN));
        };
        if (STRIDED || start < SIDE || start > Index(p.size) - RUN - SIDE) read(read_part);
        else read([&](Index at) { return array.load_whole<float>(at); });
        return slots;
    }
    INLINE void store(const Array<ELEMENT>& array, const Pack<float, RUN>& results) const {
        if (count() == RUN) array.store_whole(start, results);
        else array.store(start, results, count());
    }
};

// A piece of one line. Neighbouring threads have neighbouring lines, and slots beyond the ends hold zero.
struct SpacedRun {
    const Parameters& p;
    Index start, place;

    INLINE SpacedRun(const Parameters& p, Index thread) : p(p) {
        const Index line = p.inner.peel(thread);
        place = p.runs.peel(thread) * RUN;
        start = (thread * Index(p.length.value) + place) * step() + line;
    }
    INLINE Index step() const { return p.inner.value; }
    INLINE bool holds(int k) const { return k < 0 ? place >= -k : place < Index(p.length.value) - k; }
    INLINE bool joins(int, int) const { return true; }
    INLINE int count() const { return lesser<Index>(p.length.value - place, RUN); }

    template <int MARGIN> INLINE Slots<MARGIN> load(const Array<ELEMENT>& array) const {
        Slots<MARGIN> slots;
        // Beyond an end, that is read again: with no branch, all the loads are in flight at once.
        slots.for_each([&](int k) {
            const Index inside = k < 0 ? greater<Index>(k, -place)
                                 : k   ? lesser<Index>(k, p.length.value - 1 - place)
                                       : 0;
            const float value = array.get<float>(start + inside * step());
            slots[k] = inside == k ? value : 0;
        });
        return slots;
    }
    INLINE void store(const Array<ELEMENT>& array, const Pack<float, RUN>& results) const {
        for_each_item<RUN>([&](int k) {
            if (holds(k)) array.set(start + k * step(), results[k]);
        });
    }
};

using Run = Either<ADJACENT, AdjacentRun, SpacedRun>;

// Calls add(slot) for the others in slot k's window.
template <class Add> INLINE void for_each_tap(const Run& run, int k, int before, int after, Add add) {
    for_each_item<REACH>([&](int i) {
        if (i < before && run.joins(k, -1 - i)) add(k - 1 - i);
        if (i < after && run.joins(k, 1 + i)) add(k + 1 + i);
    });
}

INLINE float activated(float value, const void* bias, Index number, const Parameters& p) {
    return p.activation(value + p.activation.bias_at<float>(bias, number));
}

// The same results in float64, stored only where float32 cannot be trusted: so a wild value changes no other bits.
INLINE void mend(const Array<ELEMENT>& x, const Array<ELEMENT>& grad, const Array<ELEMENT>& out, const Parameters& p,
                 Index at, Index step) {
    Index rest = p.inner.quotient(at);
    const Index place = p.length.peel(rest), room = p.length.value - 1 - place;
    const int before = p.before, after = p.after;
    const auto x_at = [&](int k) {
        return double(activated(x.get<float>(at + k * step), grad.data, at + k * step, p));
    };
    const float stored = out.get<float>(at);
    bool is_trusted = stored - stored == 0;
    double own = 0, shared = 0;
#pragma unroll 1
    for (int j = -lesser<Index>(GRADIENT * after, place); j <= lesser<Index>(GRADIENT * before, room); j++) {
        double norm = 0;
#pragma unroll 1
        for (int k = greater<Index>(j - before, -place); k <= lesser<Index>(j + after, room); k++) {
            const double value = x_at(k);
            norm += value * value;
        }
        norm = norm * p.scale + p.bias;
        is_trusted &= 1 / HIGHEST_NORM <= norm && norm <= HIGHEST_NORM;
        const double factor = GRADIENT ? grad.get<double>(at + j * step) : x_at(j);
        const double term = factor * (norm == 0 ? 0 : exp2(-p.beta * log2(norm)));
        if (j == 0) own = term;
        if (GRADIENT) shared += term * (x_at(j) / (norm == 0 ? 1 : norm));
    }
    if (!is_trusted) out.set(at, GRADIENT ? own - 2 * p.beta * p.scale * x_at(0) * shared : own);
}

KERNEL small_lrn(const void* x_data, const void* grad_data, void* out_data, BY_VALUE Parameters p) {
    ARRAY(x);
    ARRAY(grad);
    ARRAY(out);
    if (thread_number() >= Index(p.threads)) return;
    const Run run(p, thread_number());
    const int before = p.before, after = p.after;
    auto values = run.load<HALO>(x);
    if (ACTIVATES)
        values.for_each([&](int k) {
            const Index number = run.holds(k) ? greater<Index>(run.start + k * run.step(), 0) : 0;
            values[k] = run.holds(k) ? activated(values[k], grad_data, number, p) : 0;
        });

    // These pass over NaNs, which are ordinary data.
    float lowest_norm = 1, highest_norm = 1, highest_term = 0;
    const auto norm_at = [&](int k) {
        float sum = values[k] * values[k];
        for_each_tap(run, k, before, after, [&](int tap) { sum = fmaf(values[tap], values[tap], sum); });
        const float norm = GRADIENT && !run.holds(k) ? 1 : fmaf(sum, p.narrow_scale, p.narrow_bias);
        lowest_norm = fminf(lowest_norm, norm), highest_norm = fmaxf(highest_norm, norm);
        return norm;
    };
    const auto noted = [&](float term) { return highest_term = fmaxf(highest_term, fabsf(term)), term; };

    Pack<float, RUN> results;
    if constexpr (GRADIENT) {
        auto shared = run.load<SHARED_HALO>(grad);
        shared.for_each([&](int k) {
            const float norm = norm_at(k), own = noted(shared[k] * p.power(norm));
            if (0 <= k && k < RUN) results[k] = own;
            shared[k] = noted(own * (values[k] * (BOOST * quick_reciprocal(norm))));
        });
        for_each_item<RUN>([&](int k) {
            float sum = shared[k];
            for_each_tap(run, k, after, before, [&](int tap) { sum += shared[tap]; });
            results[k] = fmaf(noted(values[k] * sum), p.weight, results[k]);
        });
    } else {
        for_each_item<RUN>([&](int k) { results[k] = values[k] * p.power(norm_at(k)); });
    }
    // A factor of two inside mend's limits, since its norms round differently.
    const bool is_safe =
        lowest_norm > 2 / HIGHEST_NORM && highest_norm < HIGHEST_NORM / 2 && highest_term < HIGHEST_TERM;
    const int suspects = computed_here(is_safe ? 0 : run.count());
    run.store(out, results);
#pragma unroll 1
    for (int k = 0; k < suspects; k++) mend(x, grad, out, p, run.start + k * run.step(), run.step());
}
