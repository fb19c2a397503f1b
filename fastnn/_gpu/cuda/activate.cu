// A bias and a leaky ReLU, or with GRADIENT their gradient, as one flat stream of packs of WORK.
#include "channels.cuh"

constexpr int RESIDENT_BLOCKS = 1;

struct Parameters {
    Format x, grad, out;
    i64 size;
    Activation activation;
};

KERNEL activate(const void* x_data, const void* grad_data, const void* bias, void* out_data, BY_VALUE Parameters p) {
    ARRAY(x);
    ARRAY(grad);
    ARRAY(out);
    const Index at = thread_number() * PACK;
    if (at >= Index(p.size)) return;
    const int count = lesser<Index>(PACK, p.size - at);
    Pack<WORK, PACK> sums = x.load<WORK>(at, count), terms;
    if (GRADIENT) terms = grad.load<WORK>(at, count);
    if (p.activation.has_bias) {
        const auto biases = p.activation.bias.pack_at<WORK>(bias, at);
        for_each_item([&](int i) { sums[i] += biases[i]; });
    }
    for_each_item([&](int i) { terms[i] = p.activation.gated(sums[i], GRADIENT ? terms[i] : sums[i]); });
    out.store(at, terms, count);
}
