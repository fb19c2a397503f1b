// Adding a bias, as one flat stream of packs. WORK is the type that the addition is made in.
// With SCALED, the sum is multiplied by a scale, which lies like the bias.
#include "channels.cuh"

constexpr int RESIDENT_BLOCKS = 1;

struct Parameters {
    Format x, out;
    i64 size;
    PerChannel bias[SCALED ? 2 : 1];
};

#if SCALED
KERNEL bias_add(const void* x_data, const void* bias, const void* scale, void* out_data, BY_VALUE Parameters p) {
#else
KERNEL bias_add(const void* x_data, const void* bias, void* out_data, BY_VALUE Parameters p) {
#endif
    ARRAY(x);
    ARRAY(out);
    const Index at = thread_number() * PACK;
    if (at >= Index(p.size)) return;
    const int count = lesser<Index>(PACK, p.size - at);
    Pack<WORK, PACK> values = x.load<WORK>(at, count);
    const auto biases = p.bias[0].pack_at<WORK>(bias, at);
    for_each_item([&](int i) { values[i] = values[i] + biases[i]; });
#if SCALED
    const auto scales = p.bias[1].pack_at<WORK>(scale, at);
    for_each_item([&](int i) { values[i] *= scales[i]; });
#endif
    out.store(at, values, count);
}
