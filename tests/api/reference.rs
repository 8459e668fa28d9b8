//! A slow cast that shares nothing with the crate's: it searches the target's ordered codes for the two neighbours.

use castiron::{DType, Overflow, Round};
use std::cmp::Ordering;

/// `high + low` exactly, where `low` is what a 64-bit integer loses in an `f64`.
#[derive(Clone, Copy)]
struct Value {
    high: f64,
    low: f64,
}

impl Value {
    fn compare(self, other: f64) -> Ordering {
        (self.high, self.low).partial_cmp(&(other, 0.0)).unwrap()
    }
}

struct Float {
    mantissa: u32,
    bias: i32,
    /// The code of the largest finite value.
    largest: u64,
    has_infinity: bool,
    nan: Nan,
}

#[derive(PartialEq)]
enum Nan {
    AboveLargest,
    NegativeZero,
    None,
}

fn float(dtype: DType) -> Option<Float> {
    let (mantissa, bias, largest, has_infinity, nan) = match dtype {
        DType::F64 => (52, 1023, f64::MAX.to_bits(), true, Nan::AboveLargest),
        DType::F32 => (23, 127, f32::MAX.to_bits().into(), true, Nan::AboveLargest),
        DType::F16 => (10, 15, 0x7bff, true, Nan::AboveLargest),
        DType::BF16 => (7, 127, 0x7f7f, true, Nan::AboveLargest),
        DType::F8E5M2 => (2, 15, 0x7b, true, Nan::AboveLargest),
        DType::F8E4M3 => (3, 7, 0x7e, false, Nan::AboveLargest),
        DType::F8E4M3Fnuz => (3, 8, 0x7f, false, Nan::NegativeZero),
        DType::F8E5M2Fnuz => (2, 16, 0x7f, false, Nan::NegativeZero),
        DType::F6E2M3 => (3, 1, 0x1f, false, Nan::None),
        DType::F6E3M2 => (2, 3, 0x1f, false, Nan::None),
        DType::F4E2M1 => (1, 1, 0x7, false, Nan::None),
        _ => return None,
    };
    Some(Float { mantissa, bias, largest, has_infinity, nan })
}

impl Float {
    /// The code past the largest has the value that it would have if the format went on.
    fn magnitude(&self, code: u64) -> f64 {
        let (exponent, fraction) = ((code >> self.mantissa) as i32, (code & ((1 << self.mantissa) - 1)) as f64);
        let leading = if exponent == 0 { 0.0 } else { (1u64 << self.mantissa) as f64 };
        libm::ldexp(leading + fraction, exponent.max(1) - self.bias - self.mantissa as i32)
    }
}

fn integer_range(dtype: DType) -> (i128, i128) {
    let count = 1i128 << dtype.bits();
    if dtype.name().starts_with('i') { (-count / 2, count / 2 - 1) } else { (0, count - 1) }
}

fn integer(dtype: DType, code: u64) -> i128 {
    match i128::from(code) {
        value if dtype == DType::Bool => (value != 0).into(),
        value if value > integer_range(dtype).1 => value - (1 << dtype.bits()),
        value => value,
    }
}

fn decode(dtype: DType, code: u64) -> Value {
    let sign_bit = 1 << (dtype.bits() - 1);
    let high = match float(dtype) {
        Some(format) => {
            let magnitude = match code & (sign_bit - 1) {
                0 if code == sign_bit && format.nan == Nan::NegativeZero => f64::NAN,
                code if code <= format.largest => format.magnitude(code),
                code if code == format.largest + 1 && format.has_infinity => f64::INFINITY,
                _ => f64::NAN,
            };
            if code >= sign_bit { -magnitude } else { magnitude }
        }
        None if dtype == DType::F8E8M0 && code == 255 => f64::NAN,
        None if dtype == DType::F8E8M0 => libm::ldexp(1.0, code as i32 - 127),
        None => {
            let exact = integer(dtype, code);
            return Value { high: exact as f64, low: (exact - exact as f64 as i128) as f64 };
        }
    };
    Value { high, low: 0.0 }
}

/// The code, up to `largest + 1`, that a finite magnitude rounds to. `away` is the direction, if there is one.
fn round_magnitude(
    x: Value,
    value_of: impl Fn(u64) -> f64,
    largest: u64,
    away: Option<bool>,
    tie_goes_up: impl Fn(u64) -> bool,
) -> u64 {
    let (mut below, mut above) = (0, largest + 1);
    while above - below > 1 {
        let middle = below + (above - below) / 2;
        if x.compare(value_of(middle)).is_ge() { below = middle } else { above = middle }
    }
    // Both differences are exact, because the neighbours are within a factor of two, or the lower one is zero.
    let (past, gap) = ((x.high - value_of(below)) + x.low, value_of(above) - value_of(below));
    let goes_up = match away {
        _ if past <= 0.0 => false,
        Some(away) => away,
        None if gap > 1e3 && x.low != 0.0 && x.high - value_of(below) == gap / 2.0 => x.low > 0.0,
        None => 2.0 * past > gap || (2.0 * past == gap && tie_goes_up(below)),
    };
    below + u64::from(goes_up)
}

/// `None` stands for NaN.
pub fn cast(from: DType, to: DType, code: u64, round: Round, overflow: Overflow) -> Option<u64> {
    let value = decode(from, code);
    if to == DType::Bool {
        return Some((value.high != 0.0).into());
    }
    if to.is_integer() {
        let whole = match round {
            _ if !from.is_float() => integer(from, code),
            Round::NearestEven => value.high.round_ties_even() as i128,
            Round::NearestAway => value.high.round() as i128,
            Round::Down => value.high.floor() as i128,
            Round::Up => value.high.ceil() as i128,
            _ => value.high as i128,
        };
        let (min, max) = integer_range(to);
        let kept = if from.is_integer() && overflow != Overflow::Saturate { whole } else { whole.clamp(min, max) };
        return Some(kept.rem_euclid(1 << to.bits()) as u64);
    }
    let format = float(to);
    let negative = value.high.is_sign_negative() && format.is_some();
    let x = Value { high: value.high.abs(), low: value.low * value.high.signum() };
    let away = match round {
        Round::TowardZero => Some(false),
        Round::Down => Some(negative),
        Round::Up => Some(!negative),
        _ => None,
    };
    let Some(format) = format else {
        let code = match x.high {
            high if high.is_nan() => return None,
            f64::INFINITY => 255,
            _ => round_magnitude(x, |code| libm::ldexp(1.0, code as i32 - 127), 254, away, |_| true),
        };
        return if code == 255 && overflow == Overflow::NonFinite { None } else { Some(code.min(254)) };
    };
    let mut code = match x.high {
        high if high.is_nan() => return (format.nan == Nan::None).then_some(format.largest),
        f64::INFINITY => format.largest + 1,
        _ => round_magnitude(
            x,
            |code| format.magnitude(code),
            format.largest,
            away,
            |below| round == Round::NearestAway || below % 2 == 1,
        ),
    };
    if code > format.largest && (!format.has_infinity || overflow == Overflow::Saturate) {
        if overflow == Overflow::NonFinite && format.nan != Nan::None {
            return None;
        }
        code = format.largest;
    }
    Some(code | u64::from(negative && (code != 0 || format.nan != Nan::NegativeZero)) << (to.bits() - 1))
}
