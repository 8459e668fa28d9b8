// The 23 number formats and the modes of a cast, as plain values that work at compile time and at run time.

#if defined(__CUDACC_RTC__)
#define CASTIRON_HOST_DEVICE __device__
#define CASTIRON_FN __device__ __forceinline__
#elif defined(__NVCC__)
#define CASTIRON_HOST_DEVICE __host__ __device__
#define CASTIRON_FN __host__ __device__ __forceinline__
#elif defined(__CUDA__) || defined(__HIP__) || defined(__MUSACC__) || defined(__MACACC__)
#define CASTIRON_HOST_DEVICE __attribute__((host, device))
#define CASTIRON_FN __attribute__((host, device, always_inline)) inline
#else
#define CASTIRON_HOST_DEVICE
#define CASTIRON_FN inline
#endif

#if defined(__CUDA_ARCH__) || (defined(__clang__) && !defined(__NVCC__))
#define CASTIRON_UNROLL _Pragma("unroll")
#else
#define CASTIRON_UNROLL
#endif

namespace castiron {

enum class DType : unsigned char {
    boolean, i4, u4, i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64,
    f8e4m3, f8e5m2, f8e4m3fnuz, f8e5m2fnuz, f8e8m0, f6e2m3, f6e3m2, f4e2m1,
};

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// Default is toward zero for an integer target and nearest-even for a float target.
enum class Round { Default, NearestEven, NearestAway, TowardZero, Down, Up };

// Default gives infinity where the target has it, wraps between integers, and otherwise saturates.
// NonFinite differs from it in giving NaN where the target has NaN but no infinity.
enum class Overflow { Default, Saturate, NonFinite };

namespace detail {

enum class Kind {
    Boolean,
    Unsigned,
    Signed,
    Ieee,    // infinities and NaNs in the top exponent
    Fn,      // no infinity; the top code of each sign is NaN
    Fnuz,    // no infinity; NaN in place of -0
    Finite,  // neither infinity nor NaN
    Scale,   // a power of two: no sign, no zero, the top code is NaN
};

struct Format {
    Kind kind;
    int bits;
    int mantissa;
    int bias;

    CASTIRON_FN constexpr bool is_float() const { return kind >= Kind::Ieee; }
    CASTIRON_FN constexpr bool is_signed() const { return kind >= Kind::Signed && kind != Kind::Scale; }
    CASTIRON_FN constexpr u64 mask() const { return ~0ull >> (64 - bits); }
    CASTIRON_FN constexpr u64 sign() const { return is_signed() ? 1ull << (bits - 1) : 0; }

    // The code of the largest finite value. The next code up is what a float overflows to, if it has one.
    CASTIRON_FN constexpr u64 largest() const {
        const u64 reserved = kind == Kind::Ieee ? 1ull << mantissa : kind == Kind::Fn || kind == Kind::Scale;
        return kind == Kind::Boolean ? 1 : mask() - sign() - reserved;
    }

    // What NaN is cast to: a float without one takes its largest value.
    CASTIRON_FN constexpr u64 nan() const { return kind == Kind::Fnuz ? sign() : mask() - sign(); }

    CASTIRON_FN constexpr bool is_nan(u64 code) const {
        if (kind == Kind::Fnuz) return (code & mask()) == sign();
        return is_float() && (code & (mask() - sign())) > largest() + (kind == Kind::Ieee);
    }

    // Every finite value has at most this many significant bits, and is below 2^(max_exponent + 1) in magnitude.
    CASTIRON_FN constexpr int precision() const { return is_float() ? mantissa + 1 : bits - is_signed(); }
    CASTIRON_FN constexpr int max_exponent() const { return is_float() ? int(largest() >> mantissa) - bias : bits - 1; }
};

CASTIRON_FN constexpr Format format(DType dtype) {
    switch (dtype) {
        case DType::boolean: break;
        case DType::i4: return {Kind::Signed, 4, 0, 0};
        case DType::u4: return {Kind::Unsigned, 4, 0, 0};
        case DType::i8: return {Kind::Signed, 8, 0, 0};
        case DType::u8: return {Kind::Unsigned, 8, 0, 0};
        case DType::i16: return {Kind::Signed, 16, 0, 0};
        case DType::u16: return {Kind::Unsigned, 16, 0, 0};
        case DType::i32: return {Kind::Signed, 32, 0, 0};
        case DType::u32: return {Kind::Unsigned, 32, 0, 0};
        case DType::i64: return {Kind::Signed, 64, 0, 0};
        case DType::u64: return {Kind::Unsigned, 64, 0, 0};
        case DType::f16: return {Kind::Ieee, 16, 10, 15};
        case DType::bf16: return {Kind::Ieee, 16, 7, 127};
        case DType::f32: return {Kind::Ieee, 32, 23, 127};
        case DType::f64: return {Kind::Ieee, 64, 52, 1023};
        case DType::f8e4m3: return {Kind::Fn, 8, 3, 7};
        case DType::f8e5m2: return {Kind::Ieee, 8, 2, 15};
        case DType::f8e4m3fnuz: return {Kind::Fnuz, 8, 3, 8};
        case DType::f8e5m2fnuz: return {Kind::Fnuz, 8, 2, 16};
        case DType::f8e8m0: return {Kind::Scale, 8, 0, 127};
        case DType::f6e2m3: return {Kind::Finite, 6, 3, 1};
        case DType::f6e3m2: return {Kind::Finite, 6, 2, 3};
        case DType::f4e2m1: return {Kind::Finite, 4, 1, 1};
    }
    return {Kind::Boolean, 8, 0, 0};
}

template <class T>
CASTIRON_FN constexpr T lesser(T a, T b) {
    return b < a ? b : a;
}

template <class T>
CASTIRON_FN constexpr T greater(T a, T b) {
    return a < b ? b : a;
}

}  // namespace detail
}  // namespace castiron
