//! The floats of eight bits or fewer. They store and compare; to calculate, cast to a wider type.

use super::{Element, FloatFormat};
use crate::{Error, Mode, Number, cast};
use core::{cmp::Ordering, num::FpCategory, ops::Neg, str::FromStr};

macro_rules! minifloat {
    ($(#[$doc:meta])* $name:ident: $($part:ident),*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(pub(super) u8);

        impl $name {
            /// One.
            pub const ONE: Self = cast(1u8);

            /// Whether this is NaN.
            pub const fn is_nan(self) -> bool {
                cast::<f32>(self).is_nan()
            }

            /// Whether this is an infinity.
            pub const fn is_infinite(self) -> bool {
                cast::<f32>(self).is_infinite()
            }

            /// Whether this is neither NaN nor an infinity.
            pub const fn is_finite(self) -> bool {
                cast::<f32>(self).is_finite()
            }

            /// Whether this is finite, and neither zero nor subnormal.
            pub const fn is_normal(self) -> bool {
                matches!(self.classify(), FpCategory::Normal)
            }

            /// Which kind of value this is.
            pub const fn classify(self) -> FpCategory {
                let wide = cast::<f64>(self);
                match wide.classify() {
                    FpCategory::Normal if wide.abs() < cast(Self::MIN_POSITIVE) => FpCategory::Subnormal,
                    category => category,
                }
            }

            /// A total order, in which −0 is below +0 and NaN is above everything.
            pub fn total_cmp(&self, other: &Self) -> Ordering {
                cast::<f32>(*self).total_cmp(&cast(*other))
            }
        }

        /// Rounds the decimal number once, as a default [`cast`] would.
        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                Ok(Self(text.parse::<Number>()?.to_bits(Self::DTYPE, Mode::new()) as u8))
            }
        }

        $(minifloat!(@$part $name);)*
    };
    (@signed $name:ident) => {
        impl $name {
            const FORMAT: FloatFormat = Self::DTYPE.float_format();
            const SIGN: u8 = Self::FORMAT.sign_bit() as u8;

            /// Positive zero.
            pub const ZERO: Self = Self(0);
            /// The largest finite value.
            pub const MAX: Self = Self(Self::FORMAT.max_code() as u8);
            /// The most negative finite value.
            pub const MIN: Self = Self(Self::MAX.0 | Self::SIGN);
            /// The smallest positive normal value.
            pub const MIN_POSITIVE: Self = Self(1 << Self::FORMAT.mantissa_bits);
            /// The smallest positive value.
            pub const MIN_POSITIVE_SUBNORMAL: Self = Self(1);
            /// The distance from 1 to the next larger value.
            pub const EPSILON: Self = cast(1.0 / (1 << Self::FORMAT.mantissa_bits) as f32);
            /// The number of significant binary digits.
            pub const MANTISSA_DIGITS: u32 = Self::FORMAT.mantissa_bits + 1;

            /// Whether the sign bit is set.
            pub const fn is_sign_negative(self) -> bool {
                self.0 & Self::SIGN != 0
            }

            /// Whether the sign bit is clear.
            pub const fn is_sign_positive(self) -> bool {
                !self.is_sign_negative()
            }

            /// The magnitude.
            pub const fn abs(self) -> Self {
                self.with_sign(false)
            }

            const fn with_sign(self, negative: bool) -> Self {
                let magnitude = self.0 & (Self::SIGN - 1);
                if magnitude == 0 && !Self::FORMAT.has_negative_zero() {
                    // Here the sign bit tells zero from NaN.
                    return self;
                }
                Self(if negative { magnitude | Self::SIGN } else { magnitude })
            }
        }

        impl Neg for $name {
            type Output = Self;

            fn neg(self) -> Self {
                self.with_sign(self.is_sign_positive())
            }
        }
    };
    (@nan $name:ident) => {
        impl $name {
            /// Not a number.
            pub const NAN: Self = cast(f32::NAN);
        }
    };
    (@infinity $name:ident) => {
        impl $name {
            /// Positive infinity.
            pub const INFINITY: Self = cast(f32::INFINITY);
            /// Negative infinity.
            pub const NEG_INFINITY: Self = cast(f32::NEG_INFINITY);
        }
    };
}

minifloat! {
    /// OCP fp8 with 4 exponent and 3 mantissa bits (`float8_e4m3fn`). It has NaN but no infinity.
    ///
    /// ```
    /// assert_eq!(castiron::cast::<castiron::F8E4M3>(1e9f32).to_string(), "448");
    /// ```
    F8E4M3: signed, nan
}

minifloat! {
    /// OCP fp8 with 5 exponent and 2 mantissa bits: the upper byte of an `f16`.
    ///
    /// ```
    /// assert!(castiron::cast::<castiron::F8E5M2>(1e9f32).is_infinite());
    /// ```
    F8E5M2: signed, nan, infinity
}

minifloat! {
    /// fp8 with 4 exponent and 3 mantissa bits and a bias of 8. NaN takes the place of −0; there is no infinity.
    ///
    /// ```
    /// assert_eq!(f32::from(castiron::F8E4M3Fnuz::MAX), 240.0);
    /// ```
    F8E4M3Fnuz: signed, nan
}

minifloat! {
    /// fp8 with 5 exponent and 2 mantissa bits and a bias of 16. NaN takes the place of −0; there is no infinity.
    ///
    /// ```
    /// assert!(castiron::F8E5M2Fnuz::from_bits(0x80).is_nan());
    /// ```
    F8E5M2Fnuz: signed, nan
}

minifloat! {
    /// OCP fp6 with 2 exponent and 3 mantissa bits, in the low bits of a byte. Every code is finite.
    ///
    /// ```
    /// assert_eq!(f32::from(castiron::F6E2M3::MAX), 7.5);
    /// ```
    F6E2M3: signed
}

minifloat! {
    /// OCP fp6 with 3 exponent and 2 mantissa bits, in the low bits of a byte. Every code is finite.
    ///
    /// ```
    /// assert_eq!(f32::from(castiron::F6E3M2::MIN), -28.0);
    /// ```
    F6E3M2: signed
}

minifloat! {
    /// OCP fp4, in the low bits of a byte: ± 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    ///
    /// ```
    /// assert_eq!("2.5".parse::<castiron::F4E2M1>()?.to_string(), "2");
    /// # Ok::<(), castiron::Error>(())
    /// ```
    F4E2M1: signed
}

minifloat! {
    /// The power of two 2^(code − 127), which scales an MX block. It has no sign and no zero; code 255 is NaN.
    ///
    /// ```
    /// assert_eq!(castiron::cast::<castiron::F8E8M0>(3.0f32).to_string(), "4");
    /// ```
    F8E8M0: nan
}

impl F8E8M0 {
    /// 2^127.
    pub const MAX: Self = Self(254);
    /// 2^−127.
    pub const MIN: Self = Self(0);
    /// 2^−127.
    pub const MIN_POSITIVE: Self = Self::MIN;
}
