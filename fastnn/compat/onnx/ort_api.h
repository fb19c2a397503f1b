// The part of ONNX Runtime's C interface that fastnn uses. Its tables only ever grow at their ends, so these positions
// hold from version 1.17 on. A test compares them, and the types, with the real header's.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace ort {

constexpr uint32_t VERSION = 17;
struct CustomOp;
using Status = OrtStatus*;  // null is success
using Shape = OrtTensorTypeAndShapeInfo;

struct Api {
    Status (*CreateStatus)(int code, const char* message);
    void* from_1[25];
    Status (*CreateCustomOpDomain)(const char* name, OrtCustomOpDomain**);
    Status (*CustomOpDomain_Add)(OrtCustomOpDomain*, const CustomOp*);
    Status (*AddCustomOpDomain)(OrtSessionOptions*, OrtCustomOpDomain*);
    void* from_29[22];
    Status (*GetTensorMutableData)(OrtValue*, void** data);
    void* from_52[8];
    Status (*GetTensorElementType)(const Shape*, int* type);
    Status (*GetDimensionsCount)(const Shape*, size_t* rank);
    Status (*GetDimensions)(const Shape*, int64_t* lengths, size_t rank);
    void* from_63[2];
    Status (*GetTensorTypeAndShape)(const OrtValue*, Shape**);
    void* from_66[19];
    Status (*KernelInfoGetAttribute_float)(const OrtKernelInfo*, const char* name, float*);
    Status (*KernelInfoGetAttribute_int64)(const OrtKernelInfo*, const char* name, int64_t*);
    void* from_87[3];
    Status (*KernelContext_GetInput)(const OrtKernelContext*, size_t number, const OrtValue**);
    Status (*KernelContext_GetOutput)(OrtKernelContext*, size_t number, const int64_t* lengths, size_t rank,
                                      OrtValue**);
    void* from_92[1];
    void (*ReleaseStatus)(Status);
    void* from_94[5];
    void (*ReleaseTensorTypeAndShapeInfo)(Shape*);
    void* from_100[174];
    Status (*KernelContext_ParallelFor)(const OrtKernelContext*, void (*task)(void*, size_t), size_t tasks,
                                        size_t batches, void* argument);
};

struct ApiBase {
    const Api* (*GetApi)(uint32_t version);
};

struct CustomOp {
    uint32_t version;
    void* from_1[1];
    const char* (*GetName)(const CustomOp*);
    const char* (*GetExecutionProviderType)(const CustomOp*);
    void* from_4[1];
    size_t (*GetInputTypeCount)(const CustomOp*);
    void* from_6[1];
    size_t (*GetOutputTypeCount)(const CustomOp*);
    void* from_8[1];
    void (*KernelDestroy)(void* kernel);
    void* from_10[7];
    Status (*CreateKernelV2)(const CustomOp*, const Api*, const OrtKernelInfo*, void** kernel);
    Status (*KernelComputeV2)(void* kernel, OrtKernelContext*);
    void* from_19[1];
    int (*GetStartVersion)(const CustomOp*);
    int (*GetEndVersion)(const CustomOp*);
};

}  // namespace ort
