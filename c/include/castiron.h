// castiron: correctly rounded casts, quantisation and fused programs, on the CPU and CUDA. See docs/c.md.
// Generated from c/src by scripts/generate-c-header. Do not edit.
//
// For every function:
// - A pointer is NULL or valid for the call. A tensor's `shape`, and its `strides` unless NULL, have `ndim` entries, and
//   its memory holds every element that they reach. Nothing is kept of the DLTensors themselves.
// - All tensors are on one device. On the CPU the work is done when the call returns, and the stream is ignored. On CUDA
//   it is queued on the stream, where the tensors must be ready, and they must stay allocated until it is done.
// - Meanwhile nothing else writes an input, or uses an output.
// - Any thread may call it.

#ifndef CASTIRON_H
#define CASTIRON_H

#include <stddef.h>
#include <stdint.h>
#include "castiron/dltensor.h"

// `CUstream` and `cudaStream_t` both point to this.
typedef struct CUstream_st *castiron_stream;

// Toward zero for an integer target, and nearest-even for a float.
#define CASTIRON_ROUND_DEFAULT 0

#define CASTIRON_ROUND_NEAREST_EVEN 1

#define CASTIRON_ROUND_NEAREST_AWAY 2

#define CASTIRON_ROUND_TOWARD_ZERO 3

#define CASTIRON_ROUND_DOWN 4

#define CASTIRON_ROUND_UP 5

#define CASTIRON_ROUND_STOCHASTIC 6

// Infinity where the target has one, and otherwise its largest value. Between integers, wrap.
#define CASTIRON_OVERFLOW_DEFAULT 0

// The largest finite value of that sign.
#define CASTIRON_OVERFLOW_SATURATE 1

// Infinity, or else NaN, or else the largest value. Between integers, wrap.
#define CASTIRON_OVERFLOW_NON_FINITE 2

// Kernels use programmatic dependent launch, on sm_90 and later. The results are the same.
#define CASTIRON_BIND_DEPENDENT_LAUNCH 1

// Lets the program's custom operations run. They are CUDA code that nothing checks.
#define CASTIRON_BIND_TRUST_DEVICE_CODE 2

// OCP's MX: blocks of 32 fp8, fp6 or fp4, with an f8e8m0 scale each.
#define CASTIRON_FORMAT_MX 1

// The same with cuBLAS's scales, which are rounded up so that nothing saturates.
#define CASTIRON_FORMAT_MX_RCEIL 2

// Blocks of 16 fp4, with an f8e4m3 scale each and an f32 scale for the tensor.
#define CASTIRON_FORMAT_NVFP4 3

// fp8 with f32 scales. Elements are multiplied by the scale's reciprocal, as in TransformerEngine.
#define CASTIRON_FORMAT_FP8 4

// fp8 with f32, bf16 or f16 scales. Elements are divided by the scale, as in vLLM.
#define CASTIRON_FORMAT_FP8_BY_DIVISION 5

// i8 or i4 with f32, bf16 or f16 scales.
#define CASTIRON_FORMAT_INT 6

// i8, u8, i4 or u4 with f32 scales and zero points.
#define CASTIRON_FORMAT_INT_WITH_ZERO_POINTS 7

// The same types with scales, and any zero points, that you give: ONNX's QuantizeLinear.
#define CASTIRON_FORMAT_AFFINE 8

// One scale for all the elements. MX and NVFP4 have their own groups, and leave this zero.
#define CASTIRON_GROUP_TENSOR 0

// A scale for each run along the last axis.
#define CASTIRON_GROUP_ROW 1

// A scale for each `columns` elements along the last axis. The last block may be short.
#define CASTIRON_GROUP_BLOCK 2

// A scale for each `rows` by `columns` elements of the last two axes.
#define CASTIRON_GROUP_TILE 3

// For `CASTIRON_FORMAT_AFFINE`: a scale for each index on the last axis.
#define CASTIRON_GROUP_CHANNEL 4

// MX and NVFP4 scales lie in the order that cuBLASLt reads.
#define CASTIRON_SCHEME_SWIZZLED 1

// The same for a batched product: each matrix is padded by itself.
#define CASTIRON_SCHEME_SWIZZLED_PER_MATRIX 2

// MX, NVFP4 and `CASTIRON_FORMAT_INT` try a few scales for each group, and keep the one with the least squared error.
#define CASTIRON_SCHEME_LEAST_SQUARES 4

// `CASTIRON_FORMAT_INT` and `CASTIRON_FORMAT_FP8_BY_DIVISION` round each scale up to a power of two.
#define CASTIRON_SCHEME_POWER_OF_TWO_SCALES 8

// After any but `CASTIRON_STATUS_OK`, `castiron_last_error` says what went wrong.
typedef enum {
    CASTIRON_STATUS_OK = 0,
    // A pointer, type, shape, option or program was refused. Nothing was written.
    CASTIRON_STATUS_INVALID_ARGUMENT = 1,
    // The device cannot do this work, or castiron has no such type or device.
    CASTIRON_STATUS_UNSUPPORTED = 2,
    // The driver, the GPU or NVRTC is missing.
    CASTIRON_STATUS_UNAVAILABLE = 3,
    CASTIRON_STATUS_OUT_OF_MEMORY = 4,
    // The driver or the kernel compiler failed.
    CASTIRON_STATUS_DEVICE_ERROR = 5,
    // A bug in castiron.
    CASTIRON_STATUS_INTERNAL_ERROR = 6,
} castiron_status;

// A program that is compiled for its operands, with its own workspace. One thread may use it at a time.
typedef struct castiron_launch castiron_launch;

// A computation, apart from any data or device. Threads may share one.
typedef struct castiron_program castiron_program;

// How a cast rounds and overflows. All zeros is the default.
typedef struct {
    // A `CASTIRON_ROUND_` constant.
    uint32_t round;
    // A `CASTIRON_OVERFLOW_` constant.
    uint32_t overflow;
    // Stochastic rounding depends only on the seed, and on the offset plus an element's row-major index in the source.
    uint64_t seed;
    uint64_t offset;
} castiron_mode;

// An operand of a launch, without its data.
typedef struct {
    // Its device, its type and its largest shape. With NULL strides it is row-major at every shape. Other strides hold
    // at every shape.
    DLTensor largest;
    // The least length of each axis, or NULL if the shape is fixed.
    const int64_t *min_shape;
} castiron_spec;

// A quantised format. The tensors give its types. Leave zero what does not apply.
typedef struct {
    // A `CASTIRON_FORMAT_` constant.
    uint32_t format;
    // A `CASTIRON_GROUP_` constant.
    uint32_t group;
    uint32_t rows;
    uint32_t columns;
    // `CASTIRON_SCHEME_` constants, joined by `|`.
    uint32_t flags;
    // For `CASTIRON_FORMAT_INT` and `CASTIRON_FORMAT_FP8_BY_DIVISION`: a group's largest magnitude counts as at least this.
    float amax_floor;
} castiron_scheme;

// The tensors of a quantised value.
typedef struct {
    const DLTensor *elements;
    // In the shape that `castiron_scale_shape` gives.
    const DLTensor *scales;
    // One f32 for NVFP4, and otherwise NULL.
    const DLTensor *tensor_scale;
    // With the elements' type and the scales' shape, or NULL for a format without them.
    const DLTensor *zero_points;
} castiron_parts;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Rounds each element once to the destination's type. `mode` may be NULL.
castiron_status castiron_cast(const DLTensor *source,
                              const DLTensor *destination,
                              const castiron_mode *mode,
                              castiron_stream stream);

// Limits each element to a range. A bound that the type lacks is rounded inward, and -INFINITY or INFINITY leaves that
// side open. NaN elements stay NaN. Both tensors have one type, and may be one tensor.
castiron_status castiron_clip(const DLTensor *source,
                              const DLTensor *destination,
                              double min,
                              double max,
                              castiron_stream stream);

// Copies elements between two layouts of one type: a transpose, a permutation, a slice or a broadcast.
castiron_status castiron_copy(const DLTensor *source, const DLTensor *destination, castiron_stream stream);

// Reads and checks a stored program: `length` bytes of JSON, in UTF-8. On failure `*program` is NULL.
castiron_status castiron_program_load(const char *json, size_t length, castiron_program **program);

// Frees a program, or nothing for NULL. Its launches keep working.
void castiron_program_free(castiron_program *program);

// Compiles a program for operands so described, and allocates the workspace that the largest need. The stream must
// outlive the launch. `flags` is `CASTIRON_BIND_` constants, joined by `|`. On failure `*launch` is NULL.
castiron_status castiron_program_bind(const castiron_program *program,
                                      const castiron_spec *inputs,
                                      size_t input_count,
                                      const castiron_spec *outputs,
                                      size_t output_count,
                                      uint32_t flags,
                                      castiron_stream stream,
                                      castiron_launch **launch);

// Queues the program on any stream of the context that it was bound in. `inputs` and `outputs` are arrays of tensors.
castiron_status castiron_launch_run(castiron_launch *launch,
                                    const DLTensor *inputs,
                                    size_t input_count,
                                    const DLTensor *outputs,
                                    size_t output_count,
                                    castiron_stream stream);

// Changes a scalar for the runs that follow. `index` counts the program's "scalar" nodes. A float type takes its nearest
// value, and an integer type must hold the number.
castiron_status castiron_launch_set_double(castiron_launch *launch,
                                           size_t index,
                                           double value);

// `castiron_launch_set_double` for any signed integer.
castiron_status castiron_launch_set_int64(castiron_launch *launch, size_t index, int64_t value);

// `castiron_launch_set_double` for any unsigned integer, such as a seed.
castiron_status castiron_launch_set_uint64(castiron_launch *launch, size_t index, uint64_t value);

// Frees a launch, or nothing for NULL. Work that is queued, and graphs that captured it, are not affected.
void castiron_launch_free(castiron_launch *launch);

// Writes the shape of the scales, and of the zero points, for these elements, whose data may be NULL. `shape` needs room
// for as many axes as the elements have, or for 5 if the scales are swizzled.
castiron_status castiron_scale_shape(const castiron_scheme *scheme,
                                     const DLTensor *elements,
                                     int32_t *ndim,
                                     int64_t *shape);

// Finds the scales and casts the elements. `CASTIRON_FORMAT_AFFINE` reads its scales and zero points instead.
castiron_status castiron_quantize(const DLTensor *source,
                                  const castiron_scheme *scheme,
                                  const castiron_parts *parts,
                                  castiron_stream stream);

// Computes (element - zero point) * scale * tensor scale in f32, and casts that to the destination's type.
castiron_status castiron_dequantize(const castiron_parts *parts,
                                    const castiron_scheme *scheme,
                                    const DLTensor *destination,
                                    castiron_stream stream);

// The UTF-8 message of this thread's last failed call, or "". It is valid until the next one fails, or the thread ends.
const char *castiron_last_error(void);

// The library's version, such as "0.1.0".
const char *castiron_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CASTIRON_H */
