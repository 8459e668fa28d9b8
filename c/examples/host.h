// What an application has of its own: a device, a stream and memory. Define WITH_CUDA for a GPU.

#include <castiron.h>
#include <stdio.h>
#include <stdlib.h>

static inline void fail(const char *file, int line, const char *message) {
    fprintf(stderr, "%s:%d: %s\n", file, line, message);
    exit(1);
}

#define CHECK(call) ((call) == CASTIRON_STATUS_OK ? (void)0 : fail(__FILE__, __LINE__, castiron_last_error()))

#ifdef WITH_CUDA
#include <cuda.h>

#define CHECK_CUDA(call) ((call) == CUDA_SUCCESS ? (void)0 : fail(__FILE__, __LINE__, #call " failed"))

static const DLDevice device = {kDLCUDAManaged, 0};

static inline castiron_stream open_stream(void) {
    CUcontext context;
    CUstream stream;
    CHECK_CUDA(cuInit(0));
    CHECK_CUDA(cuDevicePrimaryCtxRetain(&context, device.device_id));
    CHECK_CUDA(cuCtxSetCurrent(context));
    CHECK_CUDA(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

// Managed memory, which the host reads and writes too.
static inline void *allocate(size_t bytes) {
    CUdeviceptr memory;
    CHECK_CUDA(cuMemAllocManaged(&memory, bytes, CU_MEM_ATTACH_GLOBAL));
    return (void *)(uintptr_t)memory;
}

static inline void release(void *memory) { CHECK_CUDA(cuMemFree((uintptr_t)memory)); }
static inline void synchronize(castiron_stream stream) { CHECK_CUDA(cuStreamSynchronize(stream)); }
#else
static const DLDevice device = {kDLCPU, 0};

static inline castiron_stream open_stream(void) { return NULL; }
static inline void *allocate(size_t bytes) { return malloc(bytes); }
static inline void release(void *memory) { free(memory); }
static inline void synchronize(castiron_stream stream) { (void)stream; }
#endif
