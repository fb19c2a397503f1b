// The largest of values that come in order, and its place. In `a.join(b)`, b's values come after a's. So it needs far
// fewer instructions than FirstExtreme, which joins in any order.
#pragma once

#include "extremes.hpp"

namespace fastnn {

// The first maximum, unless there is a NaN: then the first NaN, or as in PyTorch the last.
// A value's own place is 0 until it is moved.
template <class T, class Place = T, bool LAST_NAN = false> struct Winner {
    using Lane = T;
    using Input = T;
    Vec<T> value;
    Vec<Place> place;

    static INLINE Winner identity() { return of(lowest<T>()); }
    // The compiler knows that adding -0.0 changes nothing.
    static INLINE Winner of(Vec<T> value) { return {value, splat<Place>(-0.0)}; }
    INLINE Winner join(Winner later) const {
        if constexpr (LAST_NAN) return choose((later.value > value) | (later.value != later.value), later, *this);
        else return choose((later.value <= value) | (value != value), *this, later);
    }
    INLINE Vec<T> result() const { return value; }

    template <class M> static INLINE Winner choose(M mask, Winner a, Winner b) {
        return {select(mask, a.value, b.value), select(mask, a.place, b.place)};
    }
};
template <class T, class Place, bool LAST_NAN> constexpr bool finds_place<Winner<T, Place, LAST_NAN>> = true;

}  // namespace fastnn
