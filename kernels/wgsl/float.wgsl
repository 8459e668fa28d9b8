// `f32` arithmetic. WGSL leaves results undefined for NaN and infinity, so special cases are told apart by their bits.

fn float_32(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn bits_32(x: f32) -> u32 { return bitcast<u32>(x); }

fn magnitude_of(x: f32) -> u32 { return bits_32(x) & 0x7fffffffu; }
fn sign_of(x: f32) -> u32 { return bits_32(x) & 0x80000000u; }
fn with_sign_of(x: f32, signer: f32) -> f32 { return float_32(magnitude_of(x) | sign_of(signer)); }
fn keep_nan(x: f32, result: f32) -> f32 { return select(result, x, magnitude_of(x) > 0x7f800000u); }

fn float_add(a: f32, b: f32) -> f32 { return a + b; }
fn float_sub(a: f32, b: f32) -> f32 { return a - b; }
fn float_mul(a: f32, b: f32) -> f32 { return a * b; }
fn float_div(a: f32, b: f32) -> f32 { return a / b; }
fn float_mul_add(a: f32, b: f32, c: f32) -> f32 { return fma(a, b, c); }
fn float_floor(x: f32) -> f32 { return floor(x); }
fn float_ceil(x: f32) -> f32 { return ceil(x); }
fn float_round(x: f32) -> f32 { return round(x); }
fn float_trunc(x: f32) -> f32 { return trunc(x); }
fn float_sqrt(x: f32) -> f32 { return sqrt(x); }
fn float_sin(x: f32) -> f32 { return select(sin(x), float_32(0x7fc00000u), magnitude_of(x) >= 0x7f800000u); }
fn float_cos(x: f32) -> f32 { return select(cos(x), float_32(0x7fc00000u), magnitude_of(x) >= 0x7f800000u); }

fn float_exp(x: f32) -> f32 {
    return keep_nan(x, select(select(exp(x), 0.0, x < -104.0), float_32(0x7f800000u), x > 88.72283));
}

fn float_log(x: f32) -> f32 {
    let bits = bits_32(x);
    if (magnitude_of(x) == 0u) { return float_32(0xff800000u); }
    if (bits >= 0x7f800000u) { return float_32(select(0x7fc00000u, bits, bits == 0x7f800000u)); }
    // A subnormal is its bits × 2^−149, and the device might read it as 0.
    return select(log(x), log(f32(bits)) - 103.27893, bits < 0x800000u);
}

// Exact, unlike `%`: long division of the significands, eight bits at a time.
fn float_rem(a: f32, b: f32) -> f32 {
    let x = magnitude_of(a);
    let y = magnitude_of(b);
    if ((x >= 0x7f800000u) | (y > 0x7f800000u) | (y == 0u)) { return float_32(0x7fc00000u); }
    if (x < y) { return a; }
    let binades = max(vec2(x, y) >> vec2(23u), vec2(1u)) - 1u;
    let divisor = y - (binades.y << 23u);
    var rest = (x - (binades.x << 23u)) % divisor;
    for (var left = binades.x - binades.y; left > 0u; left -= min(left, 8u)) {
        rest = (rest << min(left, 8u)) % divisor;
    }
    let shift = min(countLeadingZeros(rest) - 8u, binades.y);
    return float_32(sign_of(a) | select(((binades.y - shift) << 23u) + (rest << shift), 0u, rest == 0u));
}

fn float_pow(x: f32, y: f32) -> f32 {
    let base = magnitude_of(x);
    let power = magnitude_of(y);
    if ((power == 0u) | (bits_32(x) == 0x3f800000u) | ((base == 0x3f800000u) & (power == 0x7f800000u))) { return 1.0; }
    let is_whole = bits_32(trunc(y)) == bits_32(y);
    let is_odd = is_whole & (power < 0x4b800000u) & ((u32(abs(y)) & 1u) == 1u);
    let is_extreme = (base == 0u) | (base == 0x7f800000u) | (power == 0x7f800000u);
    if ((max(base, power) > 0x7f800000u) | ((sign_of(x) != 0u) & !is_whole & !is_extreme)) {
        return float_32(0x7fc00000u);
    }
    let limit = select(0u, 0x7f800000u, (base > 0x3f800000u) == (sign_of(y) == 0u));
    let size = select(bits_32(float_exp(y * float_log(float_32(base)))), limit, is_extreme);
    return float_32(size | select(0u, sign_of(x), is_odd));
}

// The built-in loses small arguments to cancellation, and on some devices overflows for large ones.
fn float_tanh(x: f32) -> f32 {
    let s = x * x;
    let series = x * (1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0)))));
    let large = 1.0 - 2.0 / (exp(2.0 * min(abs(x), 10.0)) + 1.0);
    return keep_nan(x, with_sign_of(select(large, series, abs(x) < 0.25), x));
}

// The Taylor series, for |x| < 1/2.
fn erf_near_zero(x: f32) -> f32 {
    let s = x * x;
    let tail = -1.0 / 42.0 + s * (1.0 / 216.0 + s * (-1.0 / 1320.0));
    return x * 1.1283791671 * (1.0 + s * (-1.0 / 3.0 + s * (0.1 + s * tail)));
}

// For x from 1/2 up: exp(−x²) × t × p(t) with t = 2 / (2 + x), where p is a Chebyshev fit on x from 1/2 to 10.5.
fn erfc_tail(argument: f32) -> f32 {
    let x = min(argument, 10.5);
    let t = 2.0 / (2.0 + x);
    let u = t - 0.5;
    let high = -0.171330642 + u * (-0.105656568 + u * (0.0850957275 + u * 0.0650773209));
    let p = 0.51079139 + u * (0.687159685 + u * (0.558930763 + u * (0.145859594 + u * high)));
    // The square of the leading 12 bits is exact.
    let leading = float_32(bits_32(x) & 0xfffff000u);
    return t * p * exp((leading - x) * (leading + x)) * float_exp(-leading * leading);
}

fn float_erf(x: f32) -> f32 {
    return keep_nan(x, with_sign_of(select(1.0 - erfc_tail(abs(x)), erf_near_zero(x), abs(x) < 0.5), x));
}

fn float_erfc(x: f32) -> f32 {
    let tail = erfc_tail(abs(x));
    return keep_nan(x, select(select(tail, 2.0 - tail, x < 0.0), 1.0 - erf_near_zero(x), abs(x) < 0.5));
}
