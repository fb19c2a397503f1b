// Values that there is one of for each channel, and the activation that starts with them.
#pragma once

#include "elementwise.hpp"

// They are few, and come from the first-level cache.
struct PerChannel {
    Format format;
    ElementType rounding;     // the type that they are converted to
    Divisor inner, channels;  // `inner` adjacent elements share one

    // That conversion must be their only rounding.
    template <class T> using Given = Either<same<ELEMENT, Any> && same<T, float>, double, T>;
    template <class T> INLINE T rounded(Given<T> value) const {
        return convert<T>(same<ELEMENT, Any> ? rounded_to(rounding, value) : value);
    }

    // For the element with this number.
    template <class T> INLINE T at(const void* data, Index number) const {
        number = inner.quotient(number);
        return rounded<T>(Array<ELEMENT>{data, format}.get<Given<T>>(channels.peel(number)));
    }

    // Only a pack's first element needs a division.
    template <class T> INLINE Pack<T, PACK> pack_at(const void* data, Index number) const {
        const Array<ELEMENT> array{data, format};
        const Index run = inner.value, count = channels.value;
        Index within = inner.peel(number), channel = channels.peel(number);
        Pack<Given<T>, PACK> given;
        if (run == 1 && count % PACK == 0) given = array.load_whole<Given<T>>(channel);
        else
            unrolled(PACK, [&](int i) {
                given[i] = i && within ? given[greater(i - 1, 0)] : array.get<Given<T>>(channel);
                if (++within < run) return;
                within = 0;
                if (++channel == count) channel = 0;
            });
        Pack<T, PACK> values;
        unrolled(PACK, [&](int i) { values[i] = rounded<T>(given[i]); });
        return values;
    }
};

// A bias and a leaky ReLU.
struct Activation {
    PerChannel bias;
    i64 has_bias;
    double wide_slope;
    float narrow_slope;

    template <class T> INLINE T bias_at(const void* data, Index number) const {
        return has_bias ? bias.at<T>(data, number) : T(-0.0);
    }
    template <class T> INLINE T operator()(T sum) const {
        return rectified(sum, sum, same<T, float> ? T(narrow_slope) : T(wide_slope));
    }
};
