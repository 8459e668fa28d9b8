//! A value free of any format, and the one rounding that puts it into one.

use super::{Conversion, Overflow, Rounding};
use crate::dtype::{DType, FloatFormat, Format, IntFormat, Specials};
use core::cmp::Ordering;

#[derive(Clone, Copy, Debug)]
pub(super) enum Exact {
    Nan,
    Infinite { negative: bool },
    Finite(Finite),
}

/// ±`significand` × 2^`exponent`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Finite {
    pub negative: bool,
    pub significand: u64,
    pub exponent: i32,
    /// The magnitude is larger by less than 2^`exponent`. Only decimal text needs this.
    pub truncated: bool,
}

impl Exact {
    #[inline(always)]
    const fn finite(negative: bool, significand: u64, exponent: i32) -> Self {
        Self::Finite(Finite { negative, significand, exponent, truncated: false })
    }

    #[inline(always)]
    pub const fn decode(bits: u64, dtype: DType) -> Self {
        let bits = dtype.canonical(bits);
        match dtype.format() {
            Format::Scale if bits == 255 => Self::Nan,
            Format::Scale => Self::finite(false, 1, bits as i32 - 127),
            Format::Int(int) if bits > int.max() => Self::finite(true, bits.wrapping_neg() & int.mask(), 0),
            Format::Int(_) | Format::Bool => Self::finite(false, bits, 0),
            Format::Float(float) => {
                let (negative, magnitude) = (bits >= float.sign_bit(), bits & (float.sign_bit() - 1));
                if matches!(float.specials, Specials::Ieee) && magnitude == float.max_code() + 1 {
                    Self::Infinite { negative }
                } else if magnitude > float.max_code() || (bits == float.sign_bit() && !float.has_negative_zero()) {
                    Self::Nan
                } else {
                    let binade = (magnitude >> float.mantissa_bits).saturating_sub(1);
                    let significand = magnitude - (binade << float.mantissa_bits);
                    Self::finite(negative, significand, float.min_exponent() + binade as i32)
                }
            }
        }
    }

    /// `wraps` says that an integer target takes the value modulo its range.
    #[inline(always)]
    pub const fn encode(self, dtype: DType, conversion: Conversion, noise: u16, wraps: bool) -> u64 {
        match dtype.format() {
            Format::Bool => !matches!(self, Self::Finite(Finite { significand: 0, .. })) as u64,
            Format::Int(int) => self.to_int(int, conversion.rounding, noise, wraps),
            Format::Float(float) => self.to_float(float, conversion, noise),
            Format::Scale => self.to_scale(conversion, noise),
        }
    }

    #[inline(always)]
    const fn to_int(self, int: IntFormat, rounding: Rounding, noise: u16, wraps: bool) -> u64 {
        let (negative, magnitude) = match self {
            Self::Nan => return 0,
            Self::Infinite { negative } => (negative, u64::MAX),
            Self::Finite(value) if value.significand == 0 => return 0,
            Self::Finite(value) if value.floor_log2() >= 64 => (value.negative, u64::MAX),
            Self::Finite(value) => (value.negative, value.in_units_of(0, rounding, noise)),
        };
        let limit = if negative { int.min_magnitude() } else { int.max() };
        let magnitude = if wraps || magnitude < limit { magnitude } else { limit };
        (if negative { magnitude.wrapping_neg() } else { magnitude }) & int.mask()
    }

    #[inline(always)]
    const fn to_float(self, float: FloatFormat, conversion: Conversion, noise: u16) -> u64 {
        let largest = float.max_code();
        let (negative, mut code) = match self {
            Self::Nan => return float.nan_code(),
            Self::Infinite { negative } => (negative, largest + 1),
            Self::Finite(value) if value.significand == 0 => (value.negative, 0),
            Self::Finite(value) => {
                let binade = value.floor_log2() - float.mantissa_bits as i32 - float.min_exponent();
                let binade = if binade < 0 { 0 } else { binade };
                let steps = value.in_units_of(float.min_exponent() + binade, conversion.rounding, noise);
                let code = ((binade as u64) << float.mantissa_bits) + steps;
                (value.negative, if code > largest && value.truncates(conversion.rounding) { largest } else { code })
            }
        };
        if code > largest {
            code = match (float.specials, conversion.overflow) {
                (Specials::Ieee, Overflow::Default | Overflow::NonFinite) => largest + 1,
                (Specials::NanOnly | Specials::NanForNegativeZero, Overflow::NonFinite) => return float.nan_code(),
                _ => largest,
            };
        }
        if negative && (code != 0 || float.has_negative_zero()) { code | float.sign_bit() } else { code }
    }

    #[inline(always)]
    const fn to_scale(self, conversion: Conversion, noise: u16) -> u64 {
        let overflowed = if matches!(conversion.overflow, Overflow::NonFinite) { 255 } else { 254 };
        let value = match self {
            Self::Nan => return 255,
            Self::Infinite { .. } => return overflowed,
            Self::Finite(value) if value.significand == 0 || value.floor_log2() < -127 => return 0,
            Self::Finite(value) => Finite { negative: false, ..value },
        };
        // The count of units is 1 or 2, so a tie to even goes up.
        let code =
            (value.floor_log2() + 127) as u64 + value.in_units_of(value.floor_log2(), conversion.rounding, noise) - 1;
        match code {
            ..255 => code,
            _ if value.truncates(conversion.rounding) => 254,
            _ => overflowed,
        }
    }

    /// A key that orders values as numbers.
    fn rank(self) -> Option<i128> {
        let (negative, magnitude) = match self {
            Self::Nan => return None,
            Self::Infinite { negative } => (negative, i128::MAX),
            Self::Finite(Finite { significand: 0, .. }) => (false, 0),
            Self::Finite(value) => {
                let binade = i128::from(value.floor_log2()) - i128::from(i32::MIN);
                let normalised = value.significand << value.significand.leading_zeros();
                (value.negative, binade << 65 | i128::from(normalised) << 1 | i128::from(value.truncated))
            }
        };
        Some(if negative { -magnitude } else { magnitude })
    }
}

impl PartialEq for Exact {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for Exact {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.rank()?.cmp(&other.rank()?))
    }
}

impl Finite {
    /// For a value other than zero.
    #[inline(always)]
    const fn floor_log2(self) -> i32 {
        self.exponent + 63 - self.significand.leading_zeros() as i32
    }

    /// Whether the rounding never raises this value's magnitude.
    #[inline(always)]
    const fn truncates(self, rounding: Rounding) -> bool {
        matches!((rounding, self.negative), (Rounding::TowardZero, _) | (Rounding::Down, false) | (Rounding::Up, true))
    }

    /// The magnitude, rounded to a count of 2^`unit`. The count before rounding must fit 64 bits.
    #[inline(always)]
    const fn in_units_of(self, unit: i32, rounding: Rounding, noise: u16) -> u64 {
        const HALF: u64 = 1 << 63;
        // Whole units lie in the upper word and the fraction in the lower one.
        let (fixed, shift) = ((self.significand as u128) << 64, unit - self.exponent);
        let (scaled, lost) = match shift {
            ..=0 => (fixed << -shift, false),
            1..128 => (fixed >> shift, fixed << (128 - shift) != 0),
            _ => (0, true),
        };
        let (whole, fraction) = ((scaled >> 64) as u64, scaled as u64 | (lost | self.truncated) as u64);
        let goes_up = match rounding {
            Rounding::NearestEven => fraction > HALF || (fraction == HALF && whole & 1 == 1),
            Rounding::NearestAway => fraction >= HALF,
            Rounding::Stochastic => (fraction >> 48) + noise as u64 >= 1 << 16,
            Rounding::TowardZero | Rounding::Down | Rounding::Up => fraction != 0 && !self.truncates(rounding),
        };
        whole.saturating_add(goes_up as u64)
    }
}
