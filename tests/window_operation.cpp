// An operation for the window engine that has nothing in common with LRN: a window's maximum minus its mean.
#include "extremes.hpp"
#include "sums.hpp"
#include "window_rows.hpp"

using namespace fastnn;

struct Loops : RowLoopsOf<Both<Extreme<float, true>, Counted<Sum<float>>>> {
    void compute_windows(const Target& t, const View& source, const Window& w) const override {
        if (t.step == STORE) return RowLoopsOf::compute_windows(t, source, w);
        for_each_window<2>(t, source, w, [](auto& states, auto& rows, auto at) {
            finish(states, rows, at,
                   [&](int v) { return states[v].first.value - states[v].second.values.sum / states[v].second.count; });
        });
    }
};

extern "C" RowLoops* new_loops() { return new Loops; }
