//! One element between integers and floats, in forms that need no 64-bit conversion instruction.

use super::float::sticky;
use super::round::Bias;
use crate::dtype::IntFormat;

const SIGN: u64 = 1 << 63;

/// Truncates and clamps to an integer of up to 16 bits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Truncator {
    pub least: f32,
    pub greatest: f32,
    pub mask: i32,
}

impl Truncator {
    pub fn new(int: IntFormat) -> Self {
        Self { least: -(int.min_magnitude() as f32), greatest: int.max() as f32, mask: int.mask() as i32 }
    }

    #[inline(always)]
    pub fn truncate(self, x: f32) -> i32 {
        let x = if x.is_nan() { 0.0 } else { x };
        let x = if x > self.least { x } else { self.least };
        let x = if x < self.greatest { x } else { self.greatest };
        // SAFETY: `x` lies between the limits of a format that `i32` holds.
        (unsafe { x.to_int_unchecked::<i32>() }) & self.mask
    }
}

/// Rust's `as`, which the compiler does not vectorise.
macro_rules! saturating {
    ($name:ident, $float:ty, $int:ty) => {
        #[inline(always)]
        pub(crate) fn $name(x: $float) -> $int {
            const END: $float = (<$int>::MAX as u64 + 1) as $float;
            let raised = if x < <$int>::MIN as $float { <$int>::MIN as $float } else { x };
            // SAFETY: the value is zero, or lies from the type's least value to just short of its end.
            let truncated = unsafe { (if raised < END { raised } else { 0.0 }).to_int_unchecked() };
            if x >= END { <$int>::MAX } else { truncated }
        }
    };
}
saturating!(f32_to_i32, f32, i32);
saturating!(f32_to_u32, f32, u32);
saturating!(f64_to_i32, f64, i32);
saturating!(f64_to_u32, f64, u32);

/// Exact, or rounded to odd with 16 digits or more.
#[inline(always)]
pub(crate) fn i32_to_odd_f32(bits: u32) -> f32 {
    odd_beyond_24_bits(bits, bits.wrapping_add(1 << 23)) as i32 as f32
}

/// As above.
#[inline(always)]
pub(crate) fn u32_to_odd_f32(bits: u32) -> f32 {
    odd_beyond_24_bits(bits, bits) as f32
}

#[inline(always)]
fn odd_beyond_24_bits(bits: u32, range: u32) -> u32 {
    if range >> 24 == 0 { bits } else { (bits | ((bits & 0xff) + 0xff)) & !0xff }
}

/// `i64` or `u64`. The two share their loops.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Long {
    /// The magnitude of the least value, which is also the sign bit.
    pub sign: u64,
}

impl Long {
    /// Floats whose last places are worth 1 and 2^32.
    pub const LOW_UNIT: f64 = (1u64 << 52) as f64;
    pub const HIGH_UNIT: f64 = (1u128 << 84) as f64;

    pub fn new(int: IntFormat) -> Self {
        Self { sign: int.min_magnitude() }
    }

    /// What the two halves' floats hold beyond the integer's value.
    #[inline(always)]
    pub fn offset(self) -> f64 {
        Self::HIGH_UNIT + Self::LOW_UNIT + self.sign as f64
    }

    /// To nearest-even: each half becomes the mantissa of an exact `f64`, and adding them rounds once.
    #[inline(always)]
    pub fn to_f64(self, bits: u64) -> f64 {
        let high = f64::from_bits((Self::HIGH_UNIT.to_bits() | self.sign >> 32) ^ bits >> 32);
        let low = f64::from_bits(Self::LOW_UNIT.to_bits() | bits & 0xffff_ffff);
        (high - self.offset()) + low
    }

    /// Exact, or rounded to odd with 41 digits above the odd one: those of `f32`, and more than stochastic rounding reads.
    #[inline(always)]
    pub fn to_odd_f64(self, bits: u64) -> f64 {
        let is_small = bits.wrapping_add(self.sign >> 11) >> 53 == 0;
        self.to_f64(sticky(bits, if is_small { 0 } else { 0x7ff }))
    }

    /// The nearest `i32`.
    #[inline(always)]
    pub fn capped(self, bits: u64) -> i32 {
        let signed = if self.sign == 0 { bits.min(SIGN - 1) } else { bits } as i64;
        signed.clamp(i32::MIN.into(), i32::MAX.into()) as i32
    }

    /// With any rounding.
    #[inline(always)]
    pub fn round_to_f64(self, bits: u64, bias: Bias, noise: u16) -> f64 {
        let negative = bits & self.sign != 0;
        let magnitude = if negative { bits.wrapping_neg() } else { bits };
        // The exponent of the 11 leading bits, as a float, is the count of digits that do not fit.
        let leading = f64::from((magnitude >> 53) as i32).to_bits() >> 52;
        let dropped = leading.saturating_sub(1022) & 63;
        let (whole, fraction) = (magnitude >> dropped, magnitude << 1 << (63 - dropped));
        let steps = whole + u64::from(bias.raises_u64(negative, whole, fraction, noise));
        let step = f64::from_bits(u64::from(negative) << 63 | (1023 + dropped) << 52);
        Self { sign: 0 }.to_f64(steps) * step
    }

    /// Truncates and clamps an `f64`.
    #[inline(always)]
    pub fn truncate(self, bits: u64) -> u64 {
        let (negative, x) = (bits >= SIGN, f64::from_bits(bits).abs());
        let shift = (1023 + 63u64).wrapping_sub(x.to_bits() >> 52);
        let whole = if shift < 64 { (bits << 11 | SIGN) >> shift } else { 0 };
        let (end, limit) = if negative { (self.sign as f64, self.sign) } else { (!self.sign as f64, !self.sign) };
        let magnitude = if x >= end { limit } else { whole };
        if negative { magnitude.wrapping_neg() } else { magnitude }
    }
}
