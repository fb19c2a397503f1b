// FORMULA of _math/moving.hpp as this device has it: with no flags to tell of the range, always the widest.
#pragma once

#include "moving.hpp"

using Formula = Either<same<FORMULA::Wider, void>, FORMULA, FORMULA::Wider>;
template <class A> using Held = Either<GAPS, A, Uncounted<A>>;
using Value = Formula::Input;
using Chain = Held<Formula::Chain>;
using Total = Held<Formula::Total>;
using Lane = Total::Lane;
static_assert(sizeof(Total) == STATE_BYTES, "moving.py has the wrong size for these states");

// For long_window.cu, whose states always count, since it does not know where the array ends.
struct LongMoving {
    using Input = Value;
    using State = Total;
    using Watch = int;
    MovingOptions options;
    bool skipna;

    INLINE State of(Value x) const { return widened<State>(added(Chain::identity(), Lane(x), !skipna || x == x)); }
    template <class A> INLINE Lane result(Value, const A& state, Watch) const {
        if constexpr (!is_floating<Lane>) return state.result();
        else return Tally<Formula>(count_of(state), options).result(state, options);
    }
};
