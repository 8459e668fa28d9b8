// Correctly rounded casts and clips between 23 number types, for host and device code. C++17, no other header.
//
//     castiron::cast<castiron::bf16>(1.5f)
//     castiron::cast<signed char, castiron::Round::NearestEven>(x)
//     castiron::clip(x, -1.0f, 1.0f)
//
// Every function here returns the same bits on every device and under any compiler flags, save for which NaN a NaN is.
// To use __half, __nv_bfloat16 or the __nv_fp8 types, include their headers first. PyTorch's types need no such care,
// and castiron::Contents adds your own. See docs/caster.md.

#ifndef CASTIRON_CASTER_CUH
#define CASTIRON_CASTER_CUH

// Each part builds on those above it and includes nothing, so that joined in this order they are one header for NVRTC.
#include "caster/format.cuh"
#include "caster/types.cuh"
#include "caster/exact.cuh"
#include "caster/ptx.cuh"
#include "caster/route.cuh"
#include "caster/vec.cuh"
#include "caster/integer.cuh"
#include "caster/lookup.cuh"
#include "caster/direct.cuh"
#include "caster/through_f32.cuh"
#include "caster/noise.cuh"
#include "caster/cast.cuh"
#include "caster/clip.cuh"

#endif
