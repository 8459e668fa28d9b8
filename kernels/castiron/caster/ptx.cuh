// All NVIDIA-only code: thin wrappers of PTX instructions, on bit patterns. Inline PTX, unlike C++ arithmetic, is
// beyond the reach of --fmad, --ftz and --use_fast_math.
//
// Every float has a register of its own type, and its bits leave that by a `mov`. If a float instruction writes an
// integer register and the caller stores part of it, ptxas 13.0 stores the number converted to an integer instead.

// CASTIRON_ISA is the newest architecture whose conversions both the GPU and the compiler have, or 0 for portable code.
// Toolchains that imitate CUDA also define __CUDA_ARCH__, so the guard asks for NVIDIA's own compilers.
#if defined(CASTIRON_PORTABLE) || !(defined(__NVCC__) || defined(__CUDACC_RTC__)) || !defined(__CUDA_ARCH__) || \
    defined(__HIP__) || defined(__ILUVATAR__) || defined(__MACACC__) || defined(__MUSACC__)
#define CASTIRON_ISA 0
#elif __CUDA_ARCH__ >= 1000 && (defined(__CUDA_ARCH_FAMILY_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || \
                                defined(__CUDA_ARCH_FEAT_SM101_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL))
#define CASTIRON_ISA 100
#elif __CUDA_ARCH__ >= 900
#define CASTIRON_ISA 90
#elif __CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
#define CASTIRON_ISA 89
#elif __CUDA_ARCH__ >= 800
#define CASTIRON_ISA 80
#elif __CUDA_ARCH__ >= 750
#define CASTIRON_ISA 75
#else
#define CASTIRON_ISA 0
#endif

// Portable code names these functions only in discarded branches, and an inline function would have to be defined.
#if CASTIRON_ISA
#define CASTIRON_PTX_FN CASTIRON_FN
#else
#define CASTIRON_PTX_FN CASTIRON_HOST_DEVICE
#endif

namespace castiron::detail::ptx {

// What holds one element in a register.
template <class T>
using Register = Select<sizeof(T) == 8, u64, u32>;

// One `cvt` between 16-, 32- and 64-bit floats and 32- and 64-bit integers.
template <class Dst, Round R, class Src> CASTIRON_PTX_FN Register<Dst> cvt(Register<Src> x);
// Two f32 to f16x2 or bf16x2, nearest-even or toward zero.
template <class Dst, Round R, bool Saturate> CASTIRON_PTX_FN u32 narrow_two(u32 low, u32 high);
// Four f32, or two f16x2, to a byte each of a small float: nearest-even, saturating.
template <class Dst> CASTIRON_PTX_FN u32 narrow_four(u32 a, u32 b, u32 c, u32 d);
template <class Dst> CASTIRON_PTX_FN u32 narrow_four_halves(u32 low, u32 high);
// Two bytes of a small float to f16x2.
template <class Src> CASTIRON_PTX_FN u32 widen_two(u16 pair);
// Two i32, saturated to 16 bits each, or to 8 bits each below the low half of `above`.
template <class Dst> CASTIRON_PTX_FN u32 pack_saturated(u32 low, u32 high, u32 above);
// a < b. For f16x2 and bf16x2, all ones in each half where it holds.
template <class T> CASTIRON_PTX_FN u32 less(Register<T> a, Register<T> b);
// f32 arithmetic, subnormals included. Of a number and NaN, the minimum is the number.
CASTIRON_PTX_FN u32 absolute(u32 a);
CASTIRON_PTX_FN u32 minimum(u32 a, u32 b);
template <Round R> CASTIRON_PTX_FN u32 multiply_add(u32 a, u32 b, u32 c);
// NaN stays NaN. From sm_80 on.
CASTIRON_PTX_FN u32 clamp(u32 x, f32 least, f32 most);
// On each half: as bf16, from sm_80 on; and as u16, from sm_90 on.
CASTIRON_PTX_FN u32 multiply_add_bf16x2(u32 a, u32 b, u32 c);
CASTIRON_PTX_FN u32 minimum_u16x2(u32 a, u32 b);
// The low 16 bits of two f32.
CASTIRON_PTX_FN u32 low_halves(u32 low, u32 high);
// Multiplies an f32 by `down`, toward zero. Then adds each half of `noise`, times one of the two low bytes of `factors`,
// to its bits, keeps those in `mask`, and multiplies by `up`. Last it adds the first product, so that NaN stays NaN.
CASTIRON_PTX_FN u32 truncate_with_noise(u32 x, u32 down, u32 noise, u32 factors, u32 mask, u32 up);
// Tells the compiler that these bits are clear, which it cannot see through inline PTX.
CASTIRON_PTX_FN u32 known_clear(u32 x, u32 bits);
// The bits of `a` where the mask is set, and elsewhere those of `b`. With a constant mask C++ takes two instructions.
CASTIRON_FN u32 blend(u32 mask, u32 a, u32 b);
// One instruction, in PTX as in machine code.
CASTIRON_FN u32 exclusive_or(u32 a, u32 b, u32 c);
// The two halves of a product. From C++, ptxas adds a zero to each high half.
struct Product {
    u32 low, high;
};
CASTIRON_FN Product multiply_wide(u32 a, u32 b);
// Each of four selector nibbles picks a byte of high:low. With 8 added it gives that byte's top bit, eight times.
CASTIRON_FN u32 permute(u32 low, u32 high, u32 selector);

#if CASTIRON_ISA

// `.satfinite` came to the 16-bit floats in PTX 8.1.
[[maybe_unused]] constexpr bool narrow_two_saturates = __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201;

// What C++ gives an `asm` statement for a T. It has no constraint for the 16-bit floats, so those are bits.
template <class T>
using Operand = Select<is_same<T, f32> || is_same<T, f64>, T, Bits<T>>;

CASTIRON_FN f32 as_f32(u32 bits) { return from_bits<f32>(bits); }

// An `asm` statement with the rounding R between its two parts.
#define CASTIRON_ROUNDED(name, ...)                                     \
    if constexpr (R == Round::NearestEven) asm(name ".rn" __VA_ARGS__); \
    if constexpr (R == Round::TowardZero) asm(name ".rz" __VA_ARGS__);  \
    if constexpr (R == Round::Down) asm(name ".rm" __VA_ARGS__);        \
    if constexpr (R == Round::Up) asm(name ".rp" __VA_ARGS__);

// Each form is named by its types, what follows the rounding in PTX, and its operands' constraints.
#define CASTIRON_CVT(To, From, form, out, in)                          \
    if constexpr (is_same<Dst, To> && is_same<Src, From>) {            \
        CASTIRON_ROUNDED("cvt", form " %0, %1;" : out(y) : in(source)) \
    }
// A 16-bit result goes through a register of type `held`.
#define CASTIRON_CVT_16(To, held, From, form, in)                                                                 \
    if constexpr (is_same<Dst, To> && is_same<Src, From>) {                                                       \
        CASTIRON_ROUNDED("{ .reg " held " t; cvt", "." #To form " t, %1; mov.b16 %0, t; }" : "=h"(y) : in(source)) \
    }
#define CASTIRON_CVT_HALVES(From, form, in) \
    CASTIRON_CVT_16(f16, ".f16", From, form, in) CASTIRON_CVT_16(bf16, ".b16", From, form, in)
#define CASTIRON_CVT_INTEGER(Int, type, out, in)      \
    CASTIRON_CVT(Int, f32, "i" type ".f32", out, "f") \
    CASTIRON_CVT(Int, f64, "i" type ".f64", out, "d") \
    CASTIRON_CVT(f32, Int, ".f32" type, "=f", in)     \
    CASTIRON_CVT(f64, Int, ".f64" type, "=d", in)     \
    CASTIRON_CVT_HALVES(Int, type, in)

template <class Dst, Round R, class Src>
CASTIRON_FN Register<Dst> cvt(Register<Src> x) {
    const Operand<Src> source = from_bits<Operand<Src>>(Bits<Src>(x));
    Operand<Dst> y;
    CASTIRON_CVT_INTEGER(i32, ".s32", "=r", "r")
    CASTIRON_CVT_INTEGER(u32, ".u32", "=r", "r")
    CASTIRON_CVT_INTEGER(i64, ".s64", "=l", "l")
    CASTIRON_CVT_INTEGER(u64, ".u64", "=l", "l")
    CASTIRON_CVT(f32, f64, ".f32.f64", "=f", "d")
    CASTIRON_CVT_HALVES(f64, ".f64", "d")
    CASTIRON_CVT_HALVES(f32, ".f32", "f")
    CASTIRON_CVT_16(f16, ".f16", bf16, ".bf16", "h")
    CASTIRON_CVT_16(bf16, ".b16", f16, ".f16", "h")
    if constexpr (is_same<Dst, f32> && is_same<Src, f16>) asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(source));
    if constexpr (is_same<Dst, f64> && is_same<Src, f16>) asm("cvt.f64.f16 %0, %1;" : "=d"(y) : "h"(source));
    if constexpr (is_same<Dst, f64> && is_same<Src, f32>) asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(source));
    // From f64, or to 64 bits, NaN gives 1 << (bits - 1) and not 0.
    if constexpr (!is_float<Dst> && (sizeof(Src) == 8 || sizeof(Dst) == 8)) y = is_nan(from_bits<Src>(x)) ? 0 : y;
    return to_bits(y);
}

#define CASTIRON_NARROW_TWO(To, round, saturate, form) \
    if constexpr (is_same<Dst, To> && R == Round::round && Saturate == saturate) \
        asm("cvt" form ".f32 %0, %2, %1;" : "=r"(y) : "f"(as_f32(low)), "f"(as_f32(high)));

template <class Dst, Round R, bool Saturate>
CASTIRON_FN u32 narrow_two(u32 low, u32 high) {
    u32 y;
    CASTIRON_NARROW_TWO(f16, NearestEven, false, ".rn.f16x2")
    CASTIRON_NARROW_TWO(f16, NearestEven, true, ".rn.satfinite.f16x2")
    CASTIRON_NARROW_TWO(f16, TowardZero, false, ".rz.f16x2")
    CASTIRON_NARROW_TWO(f16, TowardZero, true, ".rz.satfinite.f16x2")
    CASTIRON_NARROW_TWO(bf16, NearestEven, false, ".rn.bf16x2")
    CASTIRON_NARROW_TWO(bf16, NearestEven, true, ".rn.satfinite.bf16x2")
    CASTIRON_NARROW_TWO(bf16, TowardZero, false, ".rz.bf16x2")
    CASTIRON_NARROW_TWO(bf16, TowardZero, true, ".rz.satfinite.bf16x2")
    return y;
}

#define CASTIRON_NARROW_FOUR(form, first, second)                                                     \
    "{ .reg .b16 l, h; cvt.rn.satfinite" form " l, " first "; cvt.rn.satfinite" form " h, " second ";" \
    " mov.b32 %0, {l, h}; }"
#define CASTIRON_FOUR_F32 "f"(as_f32(a)), "f"(as_f32(b)), "f"(as_f32(c)), "f"(as_f32(d))
#define CASTIRON_NARROW_FOUR_F32(To, form) \
    if constexpr (is_same<Dst, To>)        \
        asm(CASTIRON_NARROW_FOUR(form ".f32", "%2, %1", "%4, %3") : "=r"(y) : CASTIRON_FOUR_F32);

template <class Dst>
CASTIRON_FN u32 narrow_four(u32 a, u32 b, u32 c, u32 d) {
    u32 y;
    CASTIRON_NARROW_FOUR_F32(f8e4m3, ".e4m3x2")
    CASTIRON_NARROW_FOUR_F32(f8e5m2, ".e5m2x2")
    CASTIRON_NARROW_FOUR_F32(f6e2m3, ".e2m3x2")
    CASTIRON_NARROW_FOUR_F32(f6e3m2, ".e3m2x2")
    if constexpr (is_same<Dst, f4e2m1>) {
        asm("{ .reg .b8 l, h; cvt.rn.satfinite.e2m1x2.f32 l, %2, %1; cvt.rn.satfinite.e2m1x2.f32 h, %4, %3;"
            " mov.b32 %0, {l, l, h, h}; }"
            : "=r"(y)
            : CASTIRON_FOUR_F32);
        y = (y & 0x00ff00ff) | (y >> 4 & 0xff00ff00);
    }
    return y;
}

template <class Dst>
CASTIRON_FN u32 narrow_four_halves(u32 low, u32 high) {
    u32 y;
    if constexpr (is_same<Dst, f8e4m3>)
        asm(CASTIRON_NARROW_FOUR(".e4m3x2.f16x2", "%1", "%2") : "=r"(y) : "r"(low), "r"(high));
    if constexpr (is_same<Dst, f8e5m2>)
        asm(CASTIRON_NARROW_FOUR(".e5m2x2.f16x2", "%1", "%2") : "=r"(y) : "r"(low), "r"(high));
    return y;
}

#undef CASTIRON_CVT
#undef CASTIRON_CVT_16
#undef CASTIRON_CVT_HALVES
#undef CASTIRON_CVT_INTEGER
#undef CASTIRON_FOUR_F32
#undef CASTIRON_NARROW_TWO
#undef CASTIRON_NARROW_FOUR
#undef CASTIRON_NARROW_FOUR_F32

template <class Src>
CASTIRON_FN u32 widen_two(u16 pair) {
    u32 y;
    if constexpr (is_same<Src, f8e4m3>) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(y) : "h"(pair));
    if constexpr (is_same<Src, f8e5m2>) asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(y) : "h"(pair));
    if constexpr (is_same<Src, f6e2m3>) asm("cvt.rn.f16x2.e2m3x2 %0, %1;" : "=r"(y) : "h"(pair));
    if constexpr (is_same<Src, f6e3m2>) asm("cvt.rn.f16x2.e3m2x2 %0, %1;" : "=r"(y) : "h"(pair));
    return y;
}

template <class Dst>
CASTIRON_FN u32 pack_saturated(u32 low, u32 high, [[maybe_unused]] u32 above) {
    u32 y;
    if constexpr (is_same<Dst, i16>) asm("cvt.pack.sat.s16.s32 %0, %2, %1;" : "=r"(y) : "r"(low), "r"(high));
    if constexpr (is_same<Dst, u16>) asm("cvt.pack.sat.u16.s32 %0, %2, %1;" : "=r"(y) : "r"(low), "r"(high));
    if constexpr (is_same<Dst, i8>)
        asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, %3;" : "=r"(y) : "r"(low), "r"(high), "r"(above));
    if constexpr (is_same<Dst, u8>)
        asm("cvt.pack.sat.u8.s32.b32 %0, %2, %1, %3;" : "=r"(y) : "r"(low), "r"(high), "r"(above));
    return y;
}

template <class T>
CASTIRON_FN u32 less(Register<T> left, Register<T> right) {
    using Whole = Select<sizeof(T) == 2, u32, T>;
    const Whole a = from_bits<Whole>(left), b = from_bits<Whole>(right);
    u32 y;
    if constexpr (is_same<T, f16>) asm("set.lt.u32.f16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
    if constexpr (is_same<T, bf16>) asm("set.lt.u32.bf16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
    if constexpr (is_same<T, f32>)
        asm("{ .reg .pred p; setp.lt.f32 p, %1, %2; selp.b32 %0, 1, 0, p; }" : "=r"(y) : "f"(a), "f"(b));
    if constexpr (is_same<T, f64>)
        asm("{ .reg .pred p; setp.lt.f64 p, %1, %2; selp.b32 %0, 1, 0, p; }" : "=r"(y) : "d"(a), "d"(b));
    return y;
}

CASTIRON_FN u32 absolute(u32 a) {
    f32 y;
    asm("abs.f32 %0, %1;" : "=f"(y) : "f"(as_f32(a)));
    return to_bits(y);
}

CASTIRON_FN u32 minimum(u32 a, u32 b) {
    f32 y;
    asm("min.f32 %0, %1, %2;" : "=f"(y) : "f"(as_f32(a)), "f"(as_f32(b)));
    return to_bits(y);
}

template <Round R>
CASTIRON_FN u32 multiply_add(u32 a, u32 b, u32 c) {
    f32 y;
    CASTIRON_ROUNDED("fma", ".f32 %0, %1, %2, %3;" : "=f"(y) : "f"(as_f32(a)), "f"(as_f32(b)), "f"(as_f32(c)))
    return to_bits(y);
}

#undef CASTIRON_ROUNDED

CASTIRON_FN u32 clamp(u32 x, f32 least, f32 most) {
    f32 y;
    asm("{ .reg .f32 t; max.NaN.f32 t, %1, %2; min.NaN.f32 %0, t, %3; }" : "=f"(y) : "f"(as_f32(x)), "f"(least), "f"(most));
    return to_bits(y);
}

CASTIRON_FN u32 multiply_add_bf16x2(u32 a, u32 b, u32 c) {
    u32 y;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(y) : "r"(a), "r"(b), "r"(c));
    return y;
}

CASTIRON_FN u32 minimum_u16x2(u32 a, u32 b) {
    u32 y;
    asm("min.u16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
    return y;
}

CASTIRON_FN u32 low_halves(u32 low, u32 high) {
    u32 y;
    asm("prmt.b32 %0, %1, %2, 0x5410;" : "=r"(y) : "f"(as_f32(low)), "f"(as_f32(high)));
    return y;
}

CASTIRON_FN u32 truncate_with_noise(u32 x, u32 down, u32 noise, u32 factors, u32 mask, u32 up) {
    f32 y;
    asm("{ .reg .b32 scaled, kept; mul.rz.f32 scaled, %1, %2; dp2a.lo.u32.u32 kept, %3, %4, scaled;"
        " and.b32 kept, kept, %5; fma.rn.f32 %0, kept, %6, scaled; }"
        : "=f"(y)
        : "f"(as_f32(x)), "f"(as_f32(down)), "r"(noise), "r"(factors), "r"(mask), "f"(as_f32(up)));
    return to_bits(y);
}

CASTIRON_FN u32 known_clear(u32 x, u32 bits) {
    __builtin_assume((x & bits) == 0);
    return x;
}

CASTIRON_FN u32 blend(u32 mask, u32 a, u32 b) {
    u32 y;
    asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(y) : "r"(a), "r"(mask), "r"(b));
    return y;
}

CASTIRON_FN u32 exclusive_or(u32 a, u32 b, u32 c) {
    u32 y;
    asm("lop3.b32 %0, %1, %2, %3, 0x96;" : "=r"(y) : "r"(a), "r"(b), "r"(c));
    return y;
}

CASTIRON_FN Product multiply_wide(u32 a, u32 b) {
    Product y;
    asm("{ .reg .b64 t; mul.wide.u32 t, %2, %3; mov.b64 {%0, %1}, t; }" : "=r"(y.low), "=r"(y.high) : "r"(a), "r"(b));
    return y;
}

CASTIRON_FN u32 permute(u32 low, u32 high, u32 selector) {
    u32 y;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(y) : "r"(low), "r"(high), "r"(selector));
    return y;
}

#else  // Portable code calls only these.

[[maybe_unused]] constexpr bool narrow_two_saturates = false;

CASTIRON_FN u32 blend(u32 mask, u32 a, u32 b) { return (a & mask) | (b & ~mask); }
CASTIRON_FN u32 exclusive_or(u32 a, u32 b, u32 c) { return a ^ b ^ c; }
CASTIRON_FN Product multiply_wide(u32 a, u32 b) { return {a * b, u32(u64(a) * b >> 32)}; }

CASTIRON_FN u32 permute(u32 low, u32 high, u32 selector) {
    u32 y = 0;
    CASTIRON_UNROLL
    for (int i = 0; i < 4; ++i, selector >>= 4) {
        const u32 byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 0xff;
        y |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return y;
}

#endif

}  // namespace castiron::detail::ptx
