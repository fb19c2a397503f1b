// Variances of float64 values whose squared deviations float64 cannot hold. They take three times the work, and so
// are computed only after the plain terms have left a result in doubt.
#pragma once

#include "reduce_rows.hpp"
#include "statistics.hpp"

namespace fastnn {

constexpr double HUGE_UNIT = 0x1p700, TINY_UNIT = 0x1p-700;

INLINE auto is_huge(const Moments& m) { return m.squares > 0x1p900; }

// Beside a larger mean, values that differ at all have larger squares than this.
INLINE auto is_tiny(const Moments& m) { return (m.squares < 0x1p-800) & (magnitude(m.mean) < 0x1p-300); }

template <class Terms> bool has_doubtful_variance(States states, int64_t count, const Ending* ending) {
    using Of = Totals<typename Terms::Total>;
    for (int64_t i = 0; i < count; i += Of::L) {
        const Moments m = Terms::moments(Of::read(states, i), *ending);
        const Mask<double> is_result = first_lanes<double>(std::min<int64_t>(count - i, Of::L)) & (m.count > 0);
        if (any(is_result & (is_huge(m) | is_tiny(m)))) return true;
    }
    return false;
}

struct HugeDeviations : Deviations {
    static INLINE Chain::State lift(const double* from, Selection s) {
        const Vec<double> v = load(from);  // one that cannot matter counts as 0, since underflowing is slow
        return Deviations::of(without(magnitude(v) < 0x1p300, v) / HUGE_UNIT, is_missing<double>(from, s));
    }
};

struct TinyDeviations : Deviations {
    static INLINE Chain::State lift(const double* from, Selection s) {
        return Deviations::of(load(from) / TINY_UNIT, is_missing<double>(from, s));
    }
};

// The deviations in three units. A result that the plain terms get right keeps their bits.
template <class Plain> struct InEveryUnit : Both<Plain, Both<HugeDeviations, TinyDeviations>> {
    using Scaled = Pair<MergeMoments, MergeMoments>;
    using Total = Pair<typename Plain::Total, Scaled>;
    static INLINE Moments moments(typename Total::State s, const Ending& e) {
        const Moments plain = Plain::moments(Total::first(s), e);
        const auto in_unit = [&](auto is_wanted, MergeMoments::State state, double unit, Moments other) INLINED {
            const Moments m = Deviations::moments(state, e);
            const Vec<double> rest = m.mean * unit - plain.mean + m.rest * unit;
            return Moments{plain.count, plain.mean, is_wanted ? m.squares : other.squares,
                           is_wanted ? rest : other.rest, is_wanted ? splat(unit) : other.unit};
        };
        Moments m = in_unit(is_huge(plain), Scaled::first(Total::second(s)), HUGE_UNIT, plain);
        m = in_unit(is_tiny(plain), Scaled::second(Total::second(s)), TINY_UNIT, m);
        m.unit = m.squares == 0 ? splat(TINY_UNIT) : m.unit;  // so that it never sets the unit of a sum
        return m;
    }
};

}  // namespace fastnn
