// Cast and clip between formats chosen at run time, in integer arithmetic alone: decode the exact value, round it once.
// With constant formats the same code builds the look-up tables and serves the cases that have no faster way.

namespace castiron {

// In place of 16 bits of noise: round as the Round says.
[[maybe_unused]] constexpr int no_noise = -1;

namespace detail {

// ±significand × 2^exponent, unless infinite or nan.
struct Value {
    bool negative;
    bool infinite;
    bool nan;
    u64 significand;
    int exponent;
    int top_bit;  // of the significand
};

struct Rounding {
    Round round;  // not Default
    int noise;

    CASTIRON_FN constexpr bool truncates(bool negative) const {
        return noise < 0 && (round == Round::TowardZero || round == (negative ? Round::Up : Round::Down));
    }

    // Every rounding is a truncation after adding this to a magnitude with `fraction_bits` below its point.
    // Noise needs at least 16 of them.
    CASTIRON_FN constexpr u32 increment(int fraction_bits, bool negative, bool odd) const {
        const u32 half = 1u << (fraction_bits - 1);
        if (noise >= 0) return u32(noise) << (fraction_bits - 16);
        if (round == Round::NearestEven) return half - 1 + odd;
        if (round == Round::NearestAway) return half;
        return truncates(negative) ? 0 : 2 * half - 1;
    }
};

CASTIRON_FN constexpr Round resolve(Round round, Format to) {
    return round != Round::Default ? round : to.is_float() ? Round::NearestEven : Round::TowardZero;
}

// Whether overflow gives the largest value, rather than infinity, NaN or the low bits.
CASTIRON_FN constexpr bool saturates(Format from, Format to, Overflow overflow) {
    if (!to.is_float()) return from.is_float() || overflow == Overflow::Saturate;
    if (to.kind == Kind::Ieee) return overflow == Overflow::Saturate;
    return to.kind == Kind::Finite || overflow != Overflow::NonFinite;
}

CASTIRON_FN constexpr bool is_copy(DType from, DType to, Overflow overflow) {
    const Kind kind = format(to).kind;
    return from == to && kind != Kind::Boolean && !(kind == Kind::Ieee && overflow == Overflow::Saturate);
}

// A search, because no count-leading-zeros intrinsic is constexpr under every compiler.
CASTIRON_FN constexpr int top_bit(u64 x) {
    int top = x >> 32 ? 32 : 0;
    const u32 word = u32(x >> top);
    for (int step = 16; step; step /= 2) top += word >> ((top & 31) + step) ? step : 0;
    return top;
}

CASTIRON_FN constexpr Value decode(Format f, u64 bits) {
    bits &= f.mask();
    if (f.kind == Kind::Boolean) return {false, false, false, bits != 0, 0, 0};
    if (f.kind == Kind::Scale) return {false, false, f.is_nan(bits), 1, int(bits) - f.bias, 0};
    const bool negative = (bits & f.sign()) != 0;
    if (!f.is_float()) {
        const u64 magnitude = negative ? (0 - bits) & f.mask() : bits;
        return {negative, false, false, magnitude, 0, top_bit(magnitude)};
    }
    const u64 magnitude = bits & ~f.sign();
    const int field = int(magnitude >> f.mantissa), binade = greater(field, 1) - 1;
    return {negative,
            f.kind == Kind::Ieee && magnitude == f.largest() + 1,
            f.is_nan(bits),
            magnitude - (u64(binade) << f.mantissa),
            binade + 1 - f.bias - f.mantissa,
            field ? f.mantissa : top_bit(magnitude)};
}

// The magnitude in units of 2^unit, rounded. The caller knows that it fits.
CASTIRON_FN constexpr u64 count_units(Value x, int unit, Rounding rounding) {
    const int shift = unit - x.exponent;
    if (shift <= 0) return x.significand << -shift;
    const u64 kept = shift < 64 ? x.significand >> shift : 0;
    const u64 rest = shift <= 64 ? x.significand << (64 - shift) : x.significand >> lesser(shift - 64, 63);
    const u32 fraction = u32(rest >> 40) | ((shift <= 64 ? rest << 24 : x.significand) != 0);
    return kept + ((fraction + rounding.increment(24, x.negative, kept & 1)) >> 24);
}

// Limits a rounded magnitude code and gives it its sign.
template <class Code>
CASTIRON_FN constexpr Code finish_float(Format to, Code code, bool negative, bool stops_at_largest) {
    code = lesser(code, Code(to.largest() + !stops_at_largest));
    return code | (negative && (code != 0 || to.kind != Kind::Fnuz) ? Code(to.sign()) : 0);
}

CASTIRON_FN constexpr u64 encode_float(Format to, Value x, Rounding rounding, bool saturate) {
    if (x.nan) return to.nan();
    const bool is_scale = to.kind == Kind::Scale;
    x.negative = x.negative && !is_scale;
    const int least = is_scale ? -to.bias : 1 - to.bias, top = x.exponent + x.top_bit, binade = greater(top, least);
    u64 code = 0;
    if (x.infinite) {
        code = to.largest() + 1;
    } else if (x.significand != 0 && !(is_scale && top < least)) {
        code = (u64(binade - 1 + to.bias) << to.mantissa) + count_units(x, binade - to.mantissa, rounding);
    }
    return finish_float(to, code, x.negative, saturate || (rounding.truncates(x.negative) && !x.infinite));
}

CASTIRON_FN constexpr u64 encode_integer(Format to, Value x, Rounding rounding, bool saturate) {
    if (x.nan || x.significand == 0) return 0;
    u64 magnitude = x.infinite || x.exponent + x.top_bit > 63 ? ~0ull : count_units(x, 0, rounding);
    if (saturate) magnitude = lesser(magnitude, x.negative ? to.sign() : to.largest());
    return (x.negative ? 0 - magnitude : magnitude) & to.mask();
}

CASTIRON_FN constexpr u64 recode(u64 bits, Format from, Format to, Rounding rounding, bool saturate) {
    const Value x = decode(from, bits);
    if (to.kind == Kind::Boolean) return x.nan || x.significand != 0;
    return to.is_float() ? encode_float(to, x, rounding, saturate) : encode_integer(to, x, rounding, saturate);
}

// A number that is ordered as the values are, with -0 equal to +0.
CASTIRON_FN constexpr u64 rank(Format f, u64 bits) {
    if (!f.is_float() || !(bits & f.sign())) return bits ^ f.sign();
    return f.sign() - (bits ^ f.sign());
}

CASTIRON_FN constexpr bool is_less(Format f, u64 a, u64 b) {
    return !f.is_nan(a) && !f.is_nan(b) && rank(f, a) < rank(f, b);
}

CASTIRON_FN constexpr u64 canonical(Format f, u64 bits) {
    return f.kind == Kind::Boolean ? (bits & f.mask()) != 0 : bits & f.mask();
}

}  // namespace detail

// `cast` on bit patterns. Noise from 0 to 65535 makes it `cast_stochastic`, and `round` is then ignored.
CASTIRON_FN constexpr u64 cast_bits(u64 bits, DType from, DType to, Round round = Round::Default,
                                    Overflow overflow = Overflow::Default, int noise = no_noise) {
    const detail::Format source = detail::format(from), target = detail::format(to);
    if (detail::is_copy(from, to, overflow)) return bits & target.mask();
    const detail::Rounding rounding{detail::resolve(round, target), noise};
    return detail::recode(bits, source, target, rounding, detail::saturates(source, target, overflow));
}

// `clip` on bit patterns.
CASTIRON_FN constexpr u64 clip_bits(u64 bits, DType dtype, u64 min, u64 max) {
    const detail::Format f = detail::format(dtype);
    bits = detail::canonical(f, bits), min = detail::canonical(f, min), max = detail::canonical(f, max);
    if (f.is_nan(min) || detail::is_less(f, bits, min)) bits = min;
    return f.is_nan(max) || detail::is_less(f, max, bits) ? max : bits;
}

// The bounds that exclude nothing: the infinities, where the type has them.
CASTIRON_FN constexpr u64 highest_bits(DType dtype) {
    const detail::Format f = detail::format(dtype);
    return f.largest() + (f.kind == detail::Kind::Ieee);
}

CASTIRON_FN constexpr u64 lowest_bits(DType dtype) {
    const detail::Format f = detail::format(dtype);
    return f.is_float() && f.is_signed() ? f.sign() | highest_bits(dtype) : f.sign();
}

}  // namespace castiron
