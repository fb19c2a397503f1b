// FORMULA of _math/moving.hpp. With GAPS, its states count their values.
#pragma once

#include "moving.hpp"

using Value = FORMULA::Input;
using Lane = FORMULA::Total::Lane;

// For long_window.cu, which neither knows where the array ends nor computes anything again.
struct LongMoving {
    using Formula = Either<same<FORMULA::Wider, void>, FORMULA, FORMULA::Wider>;
    using Input = Value;
    using State = Formula::Total;
    using Watch = int;
    MovingOptions options;
    bool skipna;

    INLINE State of(Value x) const {
        return widened<State>(added(Formula::Chain::identity(), Lane(x), !skipna || x == x));
    }
    template <class A> INLINE Lane result(Value, const A& state, Watch) const {
        static_assert(sizeof(A) == STATE_BYTES, "moving.py has the wrong size for these states");
        if constexpr (!is_floating<Lane>) return state.result();
        else return Tally<Formula>(count_of(state), options).result(state, options);
    }
};
