// The CPU's own flags tell when finite values have taken a step out of its range. NaN and inf raise neither.
#pragma once

#include <cfenv>

namespace fastnn {

// Since the last look.
inline bool has_left_range(int flags = FE_OVERFLOW | FE_UNDERFLOW) {
    const bool left = std::fetestexcept(flags);
    if (left) std::feclearexcept(FE_OVERFLOW | FE_UNDERFLOW);
    return left;
}

}  // namespace fastnn
