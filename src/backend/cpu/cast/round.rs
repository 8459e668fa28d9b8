//! Every rounding but the default one. A float is moved to a value of the target while it keeps its own type, and
//! the default conversion then has nothing left to round.

use crate::dtype::{DType, Format};
use crate::scalar::{Conversion, Rounding, cast_bits};

/// What to add to a dropped fraction, aligned to the top of a word, so that a carry means "raise the magnitude".
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bias {
    positive: u64,
    negative: u64,
    /// Added if the kept part is odd.
    odd: u64,
}

impl Bias {
    pub fn new(rounding: Rounding) -> Self {
        const HALF: u64 = 1 << 63;
        let (positive, negative, odd) = match rounding {
            Rounding::NearestEven => (HALF - 1, HALF - 1, 1),
            Rounding::NearestAway => (HALF, HALF, 0),
            Rounding::TowardZero | Rounding::Stochastic => (0, 0, 0),
            Rounding::Down => (0, u64::MAX, 0),
            Rounding::Up => (u64::MAX, 0, 0),
        };
        Self { positive, negative, odd }
    }
}

/// The values of a target type, as seen from `f32` or `f64`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    bias: Bias,
    /// The mantissa bits that the target's normal numbers lack.
    dropped: i32,
    /// The base-2 logarithm of the target's finest step.
    min_exponent: i32,
    /// The pattern of the greatest magnitude that a finite value can get, if positive and if negative.
    limits: [u64; 2],
}

impl Grid {
    pub fn new(pivot: DType, to: DType, rounding: Rounding) -> Self {
        let digits = if pivot == DType::F32 { 23 } else { 52 };
        let infinity = pivot.format().extremes().1;
        let widen = |code| cast_bits(code, to, pivot, Conversion::default_for(pivot), 0);
        let mut bias = Bias::new(rounding);
        let (dropped, min_exponent, largest) = match to.format() {
            Format::Float(float) => {
                (digits - float.mantissa_bits as i32, float.min_exponent(), widen(float.max_code()))
            }
            Format::Scale => {
                bias.negative = bias.positive;
                (digits, -127, widen(254))
            }
            Format::Int(_) | Format::Bool => (0, 0, infinity),
        };
        let limit = |bias| if bias == 0 && rounding != Rounding::Stochastic { largest } else { infinity };
        Self { bias, dropped, min_exponent, limits: [limit(bias.positive), limit(bias.negative)] }
    }
}

/// An `if` here would be made to choose between the 64-bit fields, in lanes twice as wide.
macro_rules! by_sign {
    ($is_negative:expr, $positive:expr, $negative:expr, $word:ty) => {
        $positive.wrapping_add($negative.wrapping_sub($positive) & <$word>::from($is_negative).wrapping_neg())
    };
}

macro_rules! rounding {
    ($round:ident, $raises:ident, $float:ty, $word:ty, $signed:ty) => {
        impl Bias {
            #[inline(always)]
            pub fn $raises(self, negative: bool, whole: $word, fraction: $word, noise: u16) -> bool {
                let top = |bias: u64| (bias >> (64 - <$word>::BITS)) as $word;
                let bias = by_sign!(negative, top(self.positive), top(self.negative), $word);
                let noise = <$word>::from(noise) << (<$word>::BITS - 16);
                fraction > !(bias.wrapping_add(whole & self.odd as $word) | noise)
            }
        }

        impl Grid {
            /// `noise` is 0 unless the rounding is stochastic.
            #[inline(always)]
            pub fn $round(self, bits: $word, noise: u16) -> $word {
                const WIDTH: $signed = <$word>::BITS as $signed;
                const DIGITS: $signed = <$float>::MANTISSA_DIGITS as $signed - 1;
                const EXPONENT_BIAS: $signed = <$float>::MAX_EXP as $signed - 1;
                let magnitude = bits & <$word>::MAX >> 1;
                let (negative, field) = ((bits as $signed) < 0, (magnitude >> DIGITS) as $signed);
                let significand = magnitude & ((1 << DIGITS) - 1) | if field == 0 { 0 } else { 1 << DIGITS };

                let finest = <$signed>::from(self.min_exponent) + EXPONENT_BIAS;
                let dropped =
                    if field == 0 { finest + DIGITS - 1 } else { (finest + DIGITS - field).max(self.dropped.into()) };
                let shift = dropped.min(WIDTH - 1) & (WIDTH - 1);
                let far_below = significand >> ((dropped - WIDTH).min(WIDTH - 1) & (WIDTH - 1)) | significand.min(1);
                let fraction = if dropped < WIDTH { significand << 1 << (WIDTH - 1 - shift) } else { far_below };
                let raises = self.bias.$raises(negative, significand >> shift, fraction, noise);

                // Below the finest step, the neighbours are zero and that step.
                let (lower, step) = if dropped > DIGITS {
                    (0, (finest << DIGITS) as $word)
                } else {
                    (magnitude >> shift << shift, 1 << shift)
                };
                let rounded = lower.wrapping_add(if raises { step } else { 0 });
                let limit = by_sign!(negative, self.limits[0] as $word, self.limits[1] as $word, $word);
                let limited = (rounded as $signed).min(limit as $signed) as $word;
                if field > 2 * EXPONENT_BIAS { bits } else { limited | (bits ^ magnitude) }
            }
        }
    };
}
rounding!(round_f32, raises_u32, f32, u32, i32);
rounding!(round_f64, raises_u64, f64, u64, i64);
