// LRN as a custom operator of ONNX Runtime. It has the standard operator's name and domain, and so takes its place.
#pragma once

#include <algorithm>
#include <cmath>
#include <list>
#include <mutex>
#include <tuple>
#include <vector>

#include "host_pool.h"
#include "ort_api.h"
#include "python_gate.hpp"

struct Attributes {
    int64_t size = 0;
    float alpha = 1e-4f, beta = 0.75f, bias = 1;
};

struct Kernel {
    Attributes attributes;
    OrtKernelInfo* node;
};

struct Work {
    Attributes attributes;
    int type;
    int64_t samples, channels, positions;
    auto fields() const {
        return std::tie(attributes.size, attributes.alpha, attributes.beta, attributes.bias, type, samples, channels,
                        positions);
    }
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
constexpr int INT_ATTRIBUTE = 1, FLOAT_ATTRIBUTE = 3;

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
        const auto found =
            std::find_if(jobs.begin(), jobs.end(), [&](auto& one) { return one.first.fields() == work.fields(); });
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
    Attributes a;
    api->ReleaseStatus(api->KernelInfoGetAttribute_int64(node, "size", &a.size));  // one that is missing stays as it is
    for (auto [name, value] : {std::pair{"alpha", &a.alpha}, {"beta", &a.beta}, {"bias", &a.bias}})
        api->ReleaseStatus(api->KernelInfoGetAttribute_float(node, name, value));
    const bool is_finite = std::isfinite(a.alpha) && std::isfinite(a.beta) && std::isfinite(a.bias);
    if (a.size < 1 || !is_finite || a.alpha < 0 || a.bias < 0 || (a.alpha == 0 && a.bias == 0)) {
        has_refused = true;
        return api->CreateStatus(INVALID_ARGUMENT, "fastnn leaves this model's LRN to ONNX Runtime");
    }
    OrtKernelInfo* copy;
    TRY(api->CopyKernelInfo(node, &copy));
    *kernel = new Kernel{a, copy};
    return nullptr;
}

static void destroy_kernel(void* kernel) {
    api->ReleaseKernelInfo(((Kernel*)kernel)->node);
    delete (Kernel*)kernel;
}

// ONNX Runtime's own LRN, for a shape that Python can no longer plan.
static ort::Status run_built_in(const Kernel& kernel, OrtKernelContext* context, int type, const OrtValue* input,
                                OrtValue* output) {
    const Attributes& a = kernel.attributes;
    const char* type_name = "T";
    OrtOpAttr* attributes[4] = {};
    OrtOp* op = nullptr;
    ort::Status status = api->CreateOpAttr("size", &a.size, 1, INT_ATTRIBUTE, &attributes[0]);
    if (!status) status = api->CreateOpAttr("alpha", &a.alpha, 1, FLOAT_ATTRIBUTE, &attributes[1]);
    if (!status) status = api->CreateOpAttr("beta", &a.beta, 1, FLOAT_ATTRIBUTE, &attributes[2]);
    if (!status) status = api->CreateOpAttr("bias", &a.bias, 1, FLOAT_ATTRIBUTE, &attributes[3]);
    if (!status) status = api->CreateOp(kernel.node, "LRN", "", 13, &type_name, &type, 1, attributes, 4, 1, 1, &op);
    if (!status) status = api->InvokeOp(context, op, &input, 1, &output, 1);
    api->ReleaseOp(op);
    for (OrtOpAttr* attribute : attributes) api->ReleaseOpAttr(attribute);
    return status;
}

static ort::Status describe(const OrtValue* tensor, int* type, std::vector<int64_t>* lengths) {
    ort::Shape* shape;
    TRY(api->GetTensorTypeAndShape(tensor, &shape));
    size_t rank = 0;
    ort::Status status = api->GetDimensionsCount(shape, &rank);
    lengths->resize(rank);
    if (!status) status = api->GetDimensions(shape, lengths->data(), rank);
    if (!status) status = api->GetTensorElementType(shape, type);
    api->ReleaseTensorTypeAndShapeInfo(shape);
    return status;
}

static ort::Status compute(void* kernel, OrtKernelContext* context) {
    static IdleJobs& idle = *new IdleJobs;  // a session may outlive static objects
    Work work{((Kernel*)kernel)->attributes};
    std::vector<int64_t> lengths;
    const OrtValue* input;
    OrtValue* output;
    void *x, *y;
    TRY(api->KernelContext_GetInput(context, 0, &input));
    TRY(describe(input, &work.type, &lengths));
    if (lengths.size() < 2) return api->CreateStatus(INVALID_ARGUMENT, "LRN's input must have rank 2 or more");
    TRY(api->KernelContext_GetOutput(context, 0, lengths.data(), lengths.size(), &output));
    work.samples = lengths[0], work.channels = lengths[1], work.positions = 1;
    for (size_t axis = 2; axis < lengths.size(); axis++) work.positions *= lengths[axis];
    if (!work.samples || !work.channels || !work.positions) return nullptr;
    TRY(api->GetTensorMutableData((OrtValue*)input, &x));
    TRY(api->GetTensorMutableData(output, &y));

    const HostPool pool{
        context, [](void* context, void (*task)(void*, size_t), size_t tasks, void* argument) {
            api->ReleaseStatus(api->KernelContext_ParallelFor((OrtKernelContext*)context, task, tasks, 0, argument));
        }};
    void* job = idle.take(work);
    if (!job) unless_python_exits([&] { job = prepare_job(work); });
    if (!job) return run_built_in(*(Kernel*)kernel, context, work.type, input, output);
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
    op.CreateKernelV2 = create_kernel, op.KernelComputeV2 = compute, op.KernelDestroy = destroy_kernel;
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
