// LRN as a custom operator of ONNX Runtime. It has the standard operator's name and domain, and so takes its place.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "host_pool.h"
#include "ort_api.h"
#include "python_gate.hpp"

// A node's attributes, which are all that its kernel holds, and an input's type and shape.
struct Work {
    int64_t size = 0;
    float alpha = 1e-4f, beta = 0.75f, bias = 1;
    int32_t type = 0;
    int64_t samples = 0, channels = 0, positions = 1;
    bool operator==(const Work& other) const { return !std::memcmp(this, &other, sizeof(Work)); }  // it has no padding
};

// From _operator.pyx. The first two take the GIL, so they are called through the gate.
static void* (*prepare_job)(const Work&);
static void (*release_job)(void* job);
static bool (*run_job)(void* job, void* x, void* y, const HostPool*);

// Options keep an operator for good. So that they still serve a plain session, it has another name unless this is set.
static thread_local bool is_wanted;
static thread_local bool has_refused;  // a node's attributes

static const ort::Api* api;
constexpr int FAILURE = 1, INVALID_ARGUMENT = 2;
constexpr int FLOAT32 = 1;

#define TRY(call) \
    if (const ort::Status status = (call)) return status

// The jobs that no thread is running, the latest first.
class IdleJobs {
    static constexpr size_t MOST = 256;
    std::list<std::pair<Work, void*>> jobs;
    std::mutex mutex;

  public:
    void* take(const Work& work) {
        const std::lock_guard lock(mutex);
        const auto found = std::find_if(jobs.begin(), jobs.end(), [&](auto& one) { return one.first == work; });
        if (found == jobs.end()) return nullptr;
        void* const job = found->second;
        jobs.erase(found);
        return job;
    }
    // Returns one that there is no room for.
    void* put(const Work& work, void* job) {
        const std::lock_guard lock(mutex);
        jobs.emplace_front(work, job);
        if (jobs.size() <= MOST) return nullptr;
        void* const oldest = jobs.back().second;
        jobs.pop_back();
        return oldest;
    }
};

static ort::Status create_kernel(const ort::CustomOp*, const ort::Api*, const OrtKernelInfo* node, void** kernel) {
    Work a;
    api->ReleaseStatus(api->KernelInfoGetAttribute_int64(node, "size", &a.size));  // one that is missing stays as it is
    for (auto [name, value] : {std::pair{"alpha", &a.alpha}, {"beta", &a.beta}, {"bias", &a.bias}})
        api->ReleaseStatus(api->KernelInfoGetAttribute_float(node, name, value));
    const bool is_finite = std::isfinite(a.alpha) && std::isfinite(a.beta) && std::isfinite(a.bias);
    if (a.size < 1 || !is_finite || a.alpha < 0 || a.bias < 0 || (a.alpha == 0 && a.bias == 0)) {
        has_refused = true;
        return api->CreateStatus(INVALID_ARGUMENT, "fastnn leaves this model's LRN to ONNX Runtime");
    }
    *kernel = new Work(a);
    return nullptr;
}

// By the definition, for a shape that Python can no longer plan. ONNX Runtime's own LRN has only float32 too.
static ort::Status compute_without_a_plan(const Work& work, const float* x, float* y) {
    if (work.type != FLOAT32) return api->CreateStatus(FAILURE, "fastnn cannot plan this LRN");
    for (int64_t i = 0; i < work.samples * work.channels * work.positions; i++) {
        const int64_t channel = i / work.positions % work.channels;
        const int64_t before = std::min((work.size - 1) / 2, channel);
        const int64_t after = std::min(work.size / 2, work.channels - 1 - channel);
        double squares = 0;
        for (int64_t tap = -before; tap <= after; tap++) squares += std::pow(x[i + tap * work.positions], 2);
        const double norm = work.bias + double(work.alpha) / work.size * squares;
        y[i] = norm == 0 ? 0 : x[i] * std::pow(norm, -work.beta);
    }
    return nullptr;
}

static ort::Status compute(void* kernel, OrtKernelContext* context) {
    static IdleJobs& idle = *new IdleJobs;  // a session may outlive static objects
    Work work = *(Work*)kernel;
    const OrtValue* input;
    OrtValue* output;
    ort::Shape* shape;
    size_t rank;
    void *x, *y;
    TRY(api->KernelContext_GetInput(context, 0, &input));
    TRY(api->GetTensorTypeAndShape(input, &shape));
    const std::shared_ptr<ort::Shape> owner(shape, api->ReleaseTensorTypeAndShapeInfo);
    TRY(api->GetTensorElementType(shape, &work.type));
    TRY(api->GetDimensionsCount(shape, &rank));
    if (rank < 2) return api->CreateStatus(INVALID_ARGUMENT, "LRN's input must have rank 2 or more");
    std::vector<int64_t> lengths(rank);
    TRY(api->GetDimensions(shape, lengths.data(), rank));
    TRY(api->KernelContext_GetOutput(context, 0, lengths.data(), rank, &output));
    work.samples = lengths[0], work.channels = lengths[1];
    for (size_t axis = 2; axis < rank; axis++) work.positions *= lengths[axis];
    if (!work.samples || !work.channels || !work.positions) return nullptr;
    TRY(api->GetTensorMutableData((OrtValue*)input, &x));
    TRY(api->GetTensorMutableData(output, &y));

    const HostPool pool{
        context, [](void* context, void (*task)(void*, size_t), size_t tasks, void* argument) {
            api->ReleaseStatus(api->KernelContext_ParallelFor((OrtKernelContext*)context, task, tasks, 0, argument));
        }};
    void* job = idle.take(work);
    if (!job) unless_python_exits([&] { job = prepare_job(work); });
    if (!job) return compute_without_a_plan(work, (float*)x, (float*)y);
    const bool has_run = run_job(job, x, y, &pool);
    if (void* const surplus = idle.put(work, job)) unless_python_exits([&] { release_job(surplus); });
    return has_run ? nullptr : api->CreateStatus(FAILURE, "fastnn has no memory for this LRN");
}

// It declares no input or output, so ONNX Runtime matches it to a node of any type.
template <int FIRST_OPSET, int LAST_OPSET> static ort::CustomOp operator_for() {
    ort::CustomOp op{ort::VERSION};
    op.GetName = [](const ort::CustomOp*) { return is_wanted ? "LRN" : "FastnnUnusedLRN"; };
    op.GetExecutionProviderType = [](const ort::CustomOp*) { return "CPUExecutionProvider"; };
    op.GetInputTypeCount = op.GetOutputTypeCount = [](const ort::CustomOp*) { return size_t(0); };
    op.GetStartVersion = [](const ort::CustomOp*) { return FIRST_OPSET; };
    op.GetEndVersion = [](const ort::CustomOp*) { return LAST_OPSET; };
    op.CreateKernelV2 = create_kernel, op.KernelComputeV2 = compute;
    op.KernelDestroy = [](void* kernel) { delete (Work*)kernel; };
    return op;
}

// What `SessionOptions.register_custom_ops_library` calls.
extern "C" Py_EXPORTED_SYMBOL ort::Status RegisterCustomOps(OrtSessionOptions* options, const ort::ApiBase* base) {
    // ONNX Runtime makes a schema from the first, which no model's opset reaches. So the standard one stays in force,
    // with its checks and its inference of shapes. The second serves LRN as opsets 1 and 13 define it.
    static const ort::CustomOp operators[] = {operator_for<999, 999>(), operator_for<1, 13>()};
    static OrtCustomOpDomain* domain;
    if (!domain) {
        api = base->GetApi(ort::VERSION);
        TRY(api->CreateCustomOpDomain("", &domain));
        for (const ort::CustomOp& op : operators) TRY(api->CustomOpDomain_Add(domain, &op));
    }
    return api->AddCustomOpDomain(options, domain);
}
