// Route::ThroughF32 and Route::Wide: into f32 without losing what the one rounding needs, and out of it.

namespace castiron::detail {

[[maybe_unused]] constexpr u32 f32_sign = 0x80000000, f32_infinity = 0x7f800000, f32_least_normal = 0x00800000;

CASTIRON_FN constexpr u32 f32_power_of_two(int exponent) { return u32(exponent + 127) << 23; }

// What turns the code of a normal number, moved up to the place of f32's fields, into its f32 bits.
CASTIRON_FN constexpr u32 f32_rebias(Format f) { return u32(127 - f.bias) << 23; }

// In place of a Vec of noise.
struct NoNoise {
    CASTIRON_FN int lane(int) const { return no_noise; }
};

// The general way, an element at a time.
template <class Dst, Round R, bool Saturate, class Src, int N, class Noise = NoNoise>
CASTIRON_FN Vec<Dst, N> recode_each(Vec<Src, N> v, Noise noise = {}) {
    constexpr Format from = format<Src>(), to = format<Dst>();
    Unpacked<Dst, N> lanes;
    CASTIRON_UNROLL
    for (int i = 0; i < N; ++i) {
        const Rounding rounding{R, int(noise.lane(i))};
        lanes.set_lane(i, Register<Dst>(recode(v.lane(i), from, to, rounding, Saturate)));
    }
    return pack<Dst>(lanes);
}

template <class Src>
CASTIRON_FN u32 widen_small_float(u32 code) {
    constexpr Format from = format<Src>();
    u32 bits;
    if constexpr (from.kind == Kind::Scale) {
        bits = greater(code << 23, f32_least_normal / 2);
    } else {
        // With its fields in f32's places the value is only off by the bias, subnormals included.
        constexpr int exponent_bits = from.bits - 1 - from.mantissa;
        constexpr u32 fields = f32_sign | u32(from.sign() - 1) << (23 - from.mantissa);
        const u32 moved = u32(i32(code << (32 - from.bits)) >> (8 - exponent_bits)) & fields;
        bits = ptx::multiply_add<Round::NearestEven>(moved, f32_power_of_two(127 - from.bias), f32_sign);
    }
    return from.is_nan(code) ? ~f32_sign : bits;
}

// Exact.
template <class Src, int N>
CASTIRON_FN Vec<f32, N> widen(Vec<Src, N> v) {
    constexpr Round nearest = Round::NearestEven;
    if constexpr (is_same<Src, f32>) {
        return v;
    } else if constexpr (is_same<Src, bf16>) {
        return widen_bf16(v);
    } else if constexpr (is_same<Src, f4e2m1>) {
        return widen_bf16(look_up<bf16, nearest, false>(v));
    } else if constexpr (is_direct(dtype_of<Src>, DType::f32, nearest, CASTIRON_ISA)) {
        return direct<f32, nearest, false>(v);
    } else if constexpr (is_direct(dtype_of<Src>, DType::f16, nearest, CASTIRON_ISA)) {
        return widen(widen_packed(v));
    } else if constexpr (!is_float<Src>) {
        const Vec<i32, N> integers = cast_integer<i32, false>(v);
        Vec<f32, N> result;
        CASTIRON_UNROLL
        for (int i = 0; i < N; ++i) result.set(i, f32(integers.get(i)));
        return result;
    } else if constexpr (CASTIRON_ISA || is_same<Src, f8e8m0>) {
        Vec<f32, N> result;
        CASTIRON_UNROLL
        for (int i = 0; i < N; ++i) result.words[i] = widen_small_float<Src>(v.lane(i));
        return result;
    } else {
        return recode_each<f32, nearest, false>(v);
    }
}

// Of the two f32 around each value, the odd one. Rounding that again, to at least two bits fewer, gives what rounding
// the value itself would.
template <class Dst, class Src, int N>
CASTIRON_FN Vec<f32, N> round_to_odd(Vec<Src, N> v) {
    Vec<f32, N> result;
    CASTIRON_UNROLL
    for (int i = 0; i < N; ++i) {
        if constexpr (!is_float<Src> && format<Dst>().max_exponent() < 24) {
            // An integer that f32 cannot hold overflows the target anyway.
            result.words[i] = ptx::cvt<f32, Round::NearestEven, Src>(v.lane(i));
        } else {
            const u32 below = ptx::cvt<f32, Round::Down, Src>(v.lane(i));
            const u32 above = ptx::cvt<f32, Round::Up, Src>(v.lane(i));
            result.words[i] = below & 1 ? below : above;
        }
    }
    return result;
}

// The code of a magnitude in Dst, with `Point` bits of fraction: as exact as the rounding needs.
template <class Dst, Round R, int Point>
CASTIRON_FN u32 code_with_fraction(u32 bits) {
    constexpr Format to = format<Dst>();
    constexpr int dropped = 23 - to.mantissa;
    const u32 magnitude = bits & ~f32_sign;
    if constexpr (to.kind == Kind::Scale) {
        // Code 0 is an f32 subnormal, and all below it is code 0 too.
        const u32 raised = greater(magnitude, f32_least_normal / 2);
        return lesser(raised, 2 * raised - f32_least_normal);
    } else if constexpr (CASTIRON_ISA && Point == dropped && R != Round::NearestEven) {
        // Scaled so that Dst's subnormals fall on f32's, the bits are the code. Rounding twice one way is harmless.
        constexpr Round same_way = R == Round::NearestAway ? Round::TowardZero : R;
        return ptx::multiply_add<same_way>(bits, f32_power_of_two(to.bias - 127), 0) & ~f32_sign;
    } else {
        constexpr u32 overflowing = (u32(to.largest() + 1) << dropped) + f32_rebias(to);
        const u32 normal = (lesser(magnitude, overflowing) - f32_rebias(to)) << (Point - dropped);
        const int below_normal = 128 - to.bias - int(magnitude >> 23), shift = lesser(below_normal, 31) & 31;
        const u32 hidden = magnitude ? f32_least_normal : 0;  // Wrong for f32 subnormals, which are only sticky.
        const u32 significand = ((magnitude & (f32_least_normal - 1)) | hidden) << (Point - dropped);
        const u32 subnormal = significand >> shift | (significand >> shift << shift != significand);
        return below_normal > 0 ? subnormal : normal;
    }
}

// f32, other than NaN, to a float of at most 16 bits, in any mode.
template <class Dst, Round R, bool Saturate>
CASTIRON_FN u32 round_f32(u32 bits, int noise) {
    constexpr Format to = format<Dst>();
    const Rounding rounding{R, noise};
    const bool negative = to.is_signed() && (bits & f32_sign);
    if constexpr (is_same<Dst, bf16>) {
        const u32 code = (bits + rounding.increment(16, negative, bits >> 16 & 1)) >> 16;
        return code - (Saturate && (code & 0x7fff) == to.largest() + 1);
    } else {
        // f16 gets more fraction than f32 has: 16 bits for the noise and a sticky one.
        constexpr int point = greater(23 - to.mantissa, 17);
        const u32 fixed = code_with_fraction<Dst, R, point>(bits);
        const bool odd = to.kind == Kind::Scale || (fixed >> point & 1);
        const u32 code = (fixed + rounding.increment(point, negative, odd)) >> point;
        const bool stops_at_largest = Saturate || (rounding.truncates(negative) && (bits & ~f32_sign) != f32_infinity);
        return finish_float(to, code, negative, stops_at_largest);
    }
}

template <class Dst, Round R, bool Saturate, bool MayBeNan, int N, class Noise>
CASTIRON_FN Vec<Dst, N> round_each_f32(Vec<f32, N> v, Noise noise) {
    constexpr u32 nan = u32(format<Dst>().nan());
    Vec<u32, N> lanes;
    CASTIRON_UNROLL
    for (int i = 0; i < N; ++i) {
        const u32 code = round_f32<Dst, R, Saturate>(v.words[i], int(noise.lane(i)));
        lanes.words[i] = MayBeNan && is_nan(v.get(i)) ? nan : code;
    }
    return pack<Dst>(lanes);
}

// Adds the noise, or else a half, to each magnitude, so that truncating it to an integer is the rounding.
template <int N, class Noise>
CASTIRON_FN Vec<f32, N> nudge(Vec<f32, N> v, Noise noise) {
    CASTIRON_UNROLL
    for (int i = 0; i < N; ++i) {
        const u32 step = to_bits(f32(is_same<Noise, NoNoise> ? 0x8000 : int(noise.lane(i)))) | (v.words[i] & f32_sign);
        v.words[i] = ptx::multiply_add<Round::TowardZero>(step, f32_power_of_two(-16), v.words[i]);
    }
    return v;
}

// f32 to a signed float of at most 8 bits, nearest-even. Adding a number whose last place is the target's last place
// makes the float unit do the rounding; signs are then put on four at a time.
template <class Dst, bool Saturate, bool MayBeNan, int N>
CASTIRON_FN Vec<Dst, N> round_by_adding(Vec<f32, N> v) {
    constexpr Format to = format<Dst>();
    constexpr int dropped = 23 - to.mantissa;
    constexpr u32 limit = (u32(to.largest() + !Saturate) << dropped) + f32_rebias(to);
    constexpr u32 least_normal = f32_power_of_two(1 - to.bias);
    // Its low byte cancels f32's bias in the low byte of the sum.
    constexpr u32 lift = f32_power_of_two(dropped) | ((0 - (least_normal >> dropped)) & 0xff);

    Vec<u32, N> codes, signs;
    CASTIRON_UNROLL
    for (int i = 0; i < N; ++i) {
        // NaN becomes +limit, which is right as it is for a format without NaN.
        signs.words[i] = MayBeNan && to.kind == Kind::Finite ? ptx::minimum(v.words[i], limit) : v.words[i];
        const u32 magnitude = ptx::minimum(ptx::absolute(signs.words[i]), limit);
        const u32 binade = greater(magnitude & f32_infinity, least_normal);
        codes.words[i] = ptx::multiply_add<Round::NearestEven>(binade, lift, magnitude) + (binade >> dropped);
        if constexpr (MayBeNan && (to.kind == Kind::Ieee || (Saturate && to.kind != Kind::Finite))) {
            if (is_nan(v.get(i))) codes.words[i] = u32(to.nan());
        }
    }
    Vec<Dst, N> result = pack<Dst>(codes);
    const Vec<Dst, N> top_bytes = pack<Dst, 3>(signs);
    CASTIRON_UNROLL
    for (int i = 0; i < result.word_count; ++i) {
        u32 negative = top_bytes.words[i] >> (8 - to.bits);
        if constexpr (to.kind == Kind::Fnuz) negative &= result.words[i] + 0x7f7f7f7f;
        result.words[i] |= negative & in_each_lane<Dst>(to.sign());
    }
    return result;
}

// f32 to f4e2m1, nearest-even, two at a time in bf16. Rounding to that is to odd, which hides no tie and makes none.
// A magnitude's code is the least of 2x, x + 2, x / 2 + 4 and 7, and adding 128 rounds each into the low bits.
template <int N>
CASTIRON_FN Vec<f4e2m1, N> round_in_pairs(Vec<f32, N> v) {
    Vec<bf16, N> truncated = direct<bf16, Round::TowardZero, false>(v), codes;
    CASTIRON_UNROLL
    for (int i = 0; i < codes.word_count; ++i) {
        const u32 is_inexact = ptx::minimum_u16x2(ptx::low_halves(v.words[2 * i], v.words[2 * i + 1]), 0x00010001);
        const u32 x = (truncated.words[i] | is_inexact) & 0x7fff7fff;
        const auto line = [x](u32 slope, u32 start) {
            return ptx::multiply_add_bf16x2(x, in_each_lane<bf16>(slope), in_each_lane<bf16>(0x4300 + start));
        };
        const u32 small = ptx::minimum_u16x2(line(0x4000, 0), line(0x3f80, 2));
        codes.words[i] = ptx::minimum_u16x2(small, ptx::minimum_u16x2(line(0x3f00, 4), 0x43074307));
    }
    Vec<f4e2m1, N> result;
    CASTIRON_UNROLL
    for (int i = 0; i < result.word_count; ++i) {
        // The conversion has made any NaN positive.
        const u32 signs = permute(truncated.words[2 * i], truncated.word(2 * i + 1), 0xfdb9);
        const u32 magnitudes = permute(codes.words[2 * i], codes.word(2 * i + 1), 0x6420);
        result.words[i] = ptx::known_clear(magnitudes, 0xf8f8f8f8) | (signs & 0x08080808);
    }
    return result;
}

// Each value rounded stochastically to one of Dst's, or so nearly that a conversion to nearest ends there.
// It may be beyond the largest.
template <class Dst, int N>
CASTIRON_FN Vec<f32, N> round_with_noise(Vec<f32, N> v, Vec<u16, N> noise) {
    constexpr Format to = format<Dst>();
    constexpr int dropped = 23 - to.mantissa;
    // Scaled down, Dst's subnormals fall on f32's, so every value has its last place at the same bit.
    constexpr u32 down = f32_power_of_two(to.bias - 127), up = f32_power_of_two(127 - to.bias);
    CASTIRON_UNROLL
    for (int i = 0; i < N; ++i) {
        const u32 factors = 1u << (dropped - 16 + i % 2 * 8);
        v.words[i] = ptx::truncate_with_noise(v.words[i], down, noise.words[i / 2], factors, ~0u << dropped, up);
    }
    return v;
}

// Stochastic rounding comes here as NearestAway, which is what noise of 0x8000 gives.
template <class Dst, Round R, bool Saturate, bool MayBeNan, int N, class Noise = NoNoise>
CASTIRON_FN Vec<Dst, N> narrow(Vec<f32, N> v, [[maybe_unused]] Noise noise = {}) {
    if constexpr (is_same<Dst, f32>) {
        return limit_infinities<Saturate>(v);
    } else if constexpr (is_direct(DType::f32, dtype_of<Dst>, R, CASTIRON_ISA)) {
        return direct<Dst, R, Saturate>(v);
    } else if constexpr (CASTIRON_ISA && !is_float<Dst>) {
        return direct<Dst, Round::TowardZero, true>(nudge(v, noise));
    } else if constexpr (!is_float<Dst> || is_same<Dst, f64>) {
        return recode_each<Dst, R, Saturate>(v, noise);
    } else if constexpr (!is_same<Noise, NoNoise> && has_packed_cvt(dtype_of<Dst>, CASTIRON_ISA)) {
        v = round_with_noise<Dst>(v, noise);
        if constexpr (is_same<Dst, f8e5m2> && !Saturate) {
            // The conversion to fp8 always saturates. That to f16 does not, and gives the same top byte.
            const Vec<f16, N> halves = direct<f16, Round::NearestEven, false>(v);
            Vec<Dst, N> result;
            CASTIRON_UNROLL
            for (int i = 0; i < result.word_count; ++i) result.words[i] = permute(halves.words[2 * i], halves.word(2 * i + 1), 0x7531);
            return result;
        } else {
            return direct<Dst, Round::NearestEven, Saturate>(v);
        }
    } else if constexpr (CASTIRON_ISA >= 90 && R == Round::NearestEven && is_same<Dst, f4e2m1> && N > 1) {
        return round_in_pairs(v);
    } else if constexpr (CASTIRON_ISA && R == Round::NearestEven && sizeof(Dst) == 1 && !is_same<Dst, f8e8m0>) {
        return round_by_adding<Dst, Saturate, MayBeNan>(v);
    } else {
        return round_each_f32<Dst, R, Saturate, MayBeNan>(v, noise);
    }
}

}  // namespace castiron::detail
