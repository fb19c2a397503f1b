// Python ends a thread that asks for the GIL while it exits, and ONNX Runtime's threads abort the process if ended so.
#pragma once

#include <atomic>

static std::atomic<bool> is_gate_closed;
static std::atomic<int> threads_in_gate;
static thread_local bool has_closed_gate;  // the thread that ends Python may use it to the last

template <class Call> static void unless_python_exits(Call call) {
    threads_in_gate++;
    if (!is_gate_closed || has_closed_gate) call();
    threads_in_gate--;
}

// Returns whether every thread has left.
static bool close_gate() {
    is_gate_closed = has_closed_gate = true;
    return threads_in_gate == 0;
}
