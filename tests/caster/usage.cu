// A user's program, for scripts/check-caster: every toolchain compiles the kernels, and those for the host run `main`.

#ifdef VENDOR_TYPES
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

#include "castiron/caster.cuh"

namespace ci = castiron;
using ci::Overflow;
using ci::Round;

static_assert(ci::dtype_of<long long> == ci::DType::i64 && ci::dtype_of<char16_t> == ci::DType::u16);
static_assert(ci::dtype_of<const bool> == ci::DType::boolean && ci::width_of<long> == 8 * sizeof(long));
static_assert(ci::cast_bits(0x3fc00000, ci::DType::f32, ci::DType::f16) == 0x3e00);

namespace user {
struct Brain { unsigned short raw; };
struct alignas(16) Row { Brain values[8]; };
// The caster must not take this for its own function.
CASTIRON_FN unsigned short to_bits(Brain) { return 0; }
}  // namespace user

template <> struct castiron::Contents<user::Brain> : castiron::Holds<castiron::bf16> {};
template <> struct castiron::Contents<user::Row> : castiron::Holds<user::Brain, 8> {};
#ifdef WRONG_SIZE
template <> struct castiron::Contents<long double> : castiron::Holds<float> {};
static_assert(ci::is_float<long double>);
#endif

// Takes each route once, and each way of rounding.
template <class Src, class Dst>
CASTIRON_FN void exercise(ci::u32* words) {
    auto x = ci::Vec<Src, 8>::from_words(words);
    ci::cast<Dst>(ci::clip(x, x.get(0), x.get(1))).to_words(words);
    ci::cast<Dst, Round::Up, Overflow::Saturate>(x).to_words(words + 16);
    ci::cast_stochastic<Dst>(x, ci::noise<8>(words[32], words[33])).to_words(words + 32);
}

#if defined(__NVCC__)
#define KERNEL extern "C" __global__
#elif defined(__HIP__)
#define KERNEL extern "C" __attribute__((global))
#else
#define KERNEL extern "C"
#endif

KERNEL void routes(ci::u32* words, ci::DType from, ci::DType to) {
    exercise<float, ci::bf16>(words);
    exercise<float, ci::f4e2m1>(words + 48);
    exercise<ci::f16, ci::f8e5m2>(words + 96);
    exercise<ci::f8e4m3, ci::i8>(words + 144);
    exercise<ci::i4, ci::f16>(words + 192);
    exercise<long, ci::f8e8m0>(words + 240);
    exercise<double, unsigned>(words + 288);
    exercise<bool, double>(words + 336);
    exercise<short, char>(words + 384);
    exercise<user::Brain, ci::f8e4m3>(words + 440);
    words[432] = ci::u32(ci::cast_bits(ci::clip_bits(words[432], from, words[433], words[434]), from, to));
}

#ifdef VENDOR_TYPES
KERNEL void pairs(const float2* x, __half2* halves, __nv_bfloat162* brains, __nv_fp8x2_e4m3* bytes) {
    *halves = ci::clip(ci::cast<__half2>(*x), halves[1].x, halves[1].y);
    *brains = ci::cast<__nv_bfloat162>(*x);
    *bytes = ci::cast<__nv_fp8x2_e4m3>(*x);
}
#endif

#ifndef __HIP__
#include <cstdio>

static int failures = 0;

#define CHECK(...) \
    if (!(__VA_ARGS__)) std::printf("usage.cu:%d: not so: %s\n", __LINE__, #__VA_ARGS__), ++failures

// Hides a value from the optimiser.
static float f32(ci::u32 bits) {
    volatile ci::u32 hidden = bits;
    return ci::from_bits<float>(hidden);
}

int main() {
    const float nan = f32(0x7fc00000), infinity = f32(0x7f800000);
    const float subnormal = f32(0x00010000), minus_zero = f32(1u << 31);
    CHECK(ci::cast<ci::f16>(1.5).bits == 0x3e00);
    CHECK(ci::cast<signed char, Round::Default, Overflow::Saturate>(300L) == 127);
    CHECK(ci::cast<ci::f8e4m3, Round::Up, Overflow::NonFinite>(1.01f).bits == 0x39);
    CHECK(ci::cast<unsigned long>(-1.0f) == 0 && ci::cast<float>(true) == 1.0f && ci::clip('z', 'a', 'f') == 'f');

    // What fast-math flags would break.
    CHECK(ci::cast<int>(nan) == 0 && ci::cast<bool>(nan) && ci::is_nan(ci::cast<ci::bf16>(nan)));
    CHECK(ci::cast<ci::f16, Round::Default, Overflow::Saturate>(infinity).bits == 0x7bff);
    CHECK(ci::cast<ci::bf16>(subnormal).bits == 1 && ci::cast<int, Round::Up>(subnormal) == 1);
    CHECK(ci::to_bits(ci::cast<double>(subnormal)) == 0x37a0000000000000);
    CHECK(ci::is_nan(ci::clip(nan, 0.0f, 1.0f)) && ci::is_nan(ci::clip(0.5f, nan, 1.0f)));
    CHECK(ci::to_bits(ci::clip(minus_zero, 0.0f, 1.0f)) == 1u << 31 && ci::to_bits(ci::clip_max(subnormal, 0.0f)) == 0);

    const user::Row row = ci::clip(user::Row{{{0x4040}, {0x7fc0}}}, ci::bf16{0x3f80}, ci::cast<user::Brain>(2.0));
    CHECK(ci::cast<float>(ci::Vec<user::Brain, 2>::splat(row.values[0])).get(1) == 2.0f);
    CHECK(row.values[0].raw == 0x4000 && ci::is_nan(row.values[1]) && ci::cast<int>(row.values[7]) == 1);

#ifdef VENDOR_TYPES
    // NVIDIA's own conversions must agree with ours, element order included.
    const float2 pair{1.3f, -500.0f};
    CHECK(ci::to_bits(ci::cast<__half>(pair.x)) == ci::to_bits(__float2half(pair.x)));
    CHECK(ci::cast<float>(__float2bfloat16(pair.x)) == __bfloat162float(__float2bfloat16(pair.x)));
    CHECK(ci::cast<__nv_fp8_e5m2>(__float2half(pair.y)).__x == __nv_fp8_e5m2(pair.y).__x);
    CHECK(ci::to_bits(ci::cast<__half2>(pair)) == ci::to_bits(__float22half2_rn(pair)));
    CHECK(ci::to_bits(ci::cast<__nv_bfloat162>(pair)) == ci::to_bits(__float22bfloat162_rn(pair)));
    CHECK(ci::cast<__nv_fp8x2_e4m3>(pair).__x == __nv_fp8x2_e4m3(pair).__x);
    CHECK(ci::cast<__nv_fp8x4_e5m2>(float4{1, 2, 3, 4}).__x == __nv_fp8x4_e5m2(float4{1, 2, 3, 4}).__x);
    CHECK(ci::cast<float2>(__nv_fp8x2_e4m3(pair)).y == -448.0f && ci::clip(pair, -1.0f, 1.0f).y == -1.0f);
#endif
    return failures != 0;
}
#endif
