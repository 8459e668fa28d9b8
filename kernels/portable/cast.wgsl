// A cast is a `decode_` function and then an `encode_` one, as in src/scalar/exact.rs. N is 64 if either type needs it.

// NaN, or else an infinity, or else ±significand × 2^exponent.
struct Exact_N {
    is_nan: bool,
    is_infinite: bool,
    negative: bool,
    significand: Word_N,
    exponent: i32,
}

// A magnitude goes up when its fraction, scaled to fill a word, is above the threshold for its sign.
struct Rounding_N {
    if_positive: Word_N,
    if_negative: Word_N,
    // 1 adds an odd whole part's last bit to the fraction, which sends ties to even.
    parity: Word_N,
}

struct Float_N {
    // The code of the largest finite value.
    largest: Word_N,
    mantissa_bits: u32,
    // The smallest subnormal is 2^−depth.
    depth: u32,
}

// The target's sign bit, and what these values become in it.
struct Specials_N {
    sign_bit: Word_N,
    not_a_number: Word_N,
    overflow: Word_N,
    negative_zero: Word_N,
}

// Also for `bool`.
fn decode_int_N(x: Word_N, sign_bit: Word_N) -> Exact_N {
    let negative: bool = !is_zero_N(x & sign_bit);
    return Exact_N(false, false, negative, select(x, sub_N(shl_N(sign_bit, 1u), x), negative), 0);
}

fn decode_float_N(x: Word_N, kind: Kind_N, form: Float_N) -> Exact_N {
    let magnitude: Word_N = x & ~kind.sign_bit;
    let binade: u32 = max(low_N(shr_N(magnitude, form.mantissa_bits)), 1u) - 1u;
    let significand: Word_N = sub_N(magnitude, shl_N(word_N(binade), form.mantissa_bits));
    let is_infinite: bool = less_N(form.largest, magnitude);
    return Exact_N(is_nan_N(x, kind), is_infinite, is_negative_N(x, kind), significand, i32(binade) - i32(form.depth));
}

fn decode_scale_N(x: Word_N) -> Exact_N {
    return Exact_N(low_N(x) == 255u, false, false, word_N(1u), i32(low_N(x)) - 127);
}

// For a value other than zero.
fn floor_log2_N(x: Exact_N) -> i32 { return x.exponent + i32(N - 1u) - i32(leading_zeros_N(x.significand)); }

fn threshold_N(x: Exact_N, rounding: Rounding_N) -> Word_N {
    return select(rounding.if_positive, rounding.if_negative, x.negative);
}

// Whether a value beyond the target's range becomes the largest finite one, whatever the overflow rule.
fn stops_short_N(x: Exact_N, rounding: Rounding_N) -> bool {
    return !x.is_infinite & equal_N(threshold_N(x, rounding), all_ones_N());
}

// The magnitude, rounded to a count of 2^unit. The result is arbitrary if it does not fit.
fn in_units_N(x: Exact_N, unit: i32, rounding: Rounding_N) -> Word_N {
    let shift: i32 = unit - x.exponent;
    let down: u32 = u32(shift) % N;
    let up: u32 = u32(-shift) % N;
    let whole: Word_N = select(shr_N(x.significand, down), word_N(0u), shift >= i32(N));
    let sticky: Word_N = word_N(u32(!is_zero_N(x.significand)));
    let raised: Word_N = shl_N(x.significand, up);
    let fraction: Word_N = select(raised, sticky, shift > i32(N));
    let goes_up: bool = less_N(threshold_N(x, rounding), fraction | (whole & rounding.parity));
    return select(raised, add_N(whole, word_N(u32(goes_up))), shift > 0);
}

fn encode_bool_N(x: Exact_N) -> Word_N { return word_N(u32(x.is_nan | !is_zero_N(x.significand))); }

// `most` and `least` are the greatest magnitudes of each sign: all ones, if the value is to wrap.
fn encode_int_N(x: Exact_N, mask: Word_N, most: Word_N, least: Word_N, rounding: Rounding_N) -> Word_N {
    let limit: Word_N = select(most, least, x.negative);
    let rounded: Word_N = in_units_N(x, 0, rounding);
    let overflows: bool = x.is_infinite | (floor_log2_N(x) >= i32(N)) | less_N(limit, rounded);
    return select(negate_if_N(select(rounded, limit, overflows), x.negative) & mask, word_N(0u), x.is_nan);
}

// `rounded` is the code that the magnitude would have if the exponent had no upper limit.
fn finish_float_N(x: Exact_N, rounded: Word_N, form: Float_N, specials: Specials_N, rounding: Rounding_N) -> Word_N {
    let beyond: Word_N = select(specials.overflow, form.largest, stops_short_N(x, rounding));
    let code: Word_N = select(rounded, beyond, x.is_infinite | less_N(form.largest, rounded));
    let negated: Word_N = select(code | specials.sign_bit, specials.negative_zero, is_zero_N(code));
    return select(select(code, negated, x.negative), specials.not_a_number, x.is_nan);
}

fn encode_float_N(x: Exact_N, form: Float_N, specials: Specials_N, rounding: Rounding_N) -> Word_N {
    let binade: i32 = max(floor_log2_N(x) - i32(form.mantissa_bits) + i32(form.depth), 0);
    let base: Word_N = select(shl_N(word_N(u32(binade)), form.mantissa_bits), word_N(0u), is_zero_N(x.significand));
    let steps: Word_N = in_units_N(x, binade - i32(form.depth), rounding);
    return finish_float_N(x, add_N(base, steps), form, specials, rounding);
}

// Between floats with one bias, such as `f32` and `bf16`, this pair takes a third of the work: it treats the code as a
// fixed-point number whose whole part is the exponent field.
fn decode_code_N(x: Word_N, kind: Kind_N, form: Float_N) -> Exact_N {
    let value: Exact_N = decode_float_N(x, kind, form);
    return Exact_N(value.is_nan, value.is_infinite, value.negative, x & ~kind.sign_bit, -i32(form.mantissa_bits));
}

fn encode_code_N(x: Exact_N, form: Float_N, specials: Specials_N, rounding: Rounding_N) -> Word_N {
    return finish_float_N(x, in_units_N(x, -i32(form.mantissa_bits), rounding), form, specials, rounding);
}

fn encode_scale_N(value: Exact_N, overflow: u32, rounding: Rounding_N) -> Word_N {
    let x: Exact_N = Exact_N(value.is_nan, value.is_infinite, false, value.significand, value.exponent);
    let power: i32 = floor_log2_N(x);
    // The count of units is 1 or 2, so a tie to even goes up.
    let rounded: u32 = u32(power + 126) + low_N(in_units_N(x, power, rounding));
    let finite: u32 = select(rounded, 0u, is_zero_N(x.significand) | (power < -127));
    let beyond: u32 = select(overflow, 254u, stops_short_N(x, rounding));
    return word_N(select(select(finite, beyond, x.is_infinite | (finite > 254u)), 255u, x.is_nan));
}
