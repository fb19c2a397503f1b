// Adding a bias, as one flat stream of packs. WORK is the type that the addition is made in.
#include "elements.cuh"

KERNEL bias_add(INPUT(x), INPUT(bias), OUTPUT(out), i64 size, BY_VALUE Divisor inner, BY_VALUE Divisor channels) {
    ARRAY(ELEMENT, x);
    ARRAY(ELEMENT, bias);
    ARRAY(ELEMENT, out);
    const auto bias_of = [&](i64 channel) {
        const WORK value = bias.get<WORK>(channel);
        return same<ELEMENT, Any> ? rounded_to(out_format.type, value) : value;
    };
    for (i64 at = thread_number() * PACK; at < size; at += thread_count() * PACK) {
        const int count = lesser<i64>(PACK, size - at);
        Pack<WORK> values = x.load<WORK>(at, count);

        // Only a pack's first element needs a division. The biases are few, and come from the first-level cache.
        i64 rest = at, within = inner.peel(rest), channel = channels.peel(rest);
        for_each_item([&](int i) {
            values[i] = values[i] + bias_of(channel);
            if (++within < inner.value) return;
            within = 0;
            if (++channel == channels.value) channel = 0;
        });
        out.store(at, values, count);
    }
}
