//! What all the crate's own one-byte numbers implement.

use super::{Element, F4E2M1, F6E2M3, F6E3M2, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, I4, U4};
use crate::{Mode, cast, cast_with};
use core::{cmp::Ordering, fmt};
use num_traits::{AsPrimitive, Bounded, FromPrimitive, NumCast, ToPrimitive};

/// As for the built-in types: a float takes the nearest value, and an integer must fit.
fn checked<T: Element>(value: f64) -> Option<T> {
    let result = cast_with::<T>(value, Mode::SATURATE);
    if T::DTYPE.is_float() {
        return Some(cast(value));
    }
    ((cast::<f64>(result) - value).abs() < 1.0).then_some(result)
}

/// `$wide` is the built-in type that holds every value and lends its order and formatting.
macro_rules! number_traits {
    ($($name:ident as $wide:ty),*) => {$(
        impl $name {
            /// The value with this bit pattern. Bits beyond the type's width are ignored.
            pub const fn from_bits(bits: u8) -> Self {
                Self(Self::DTYPE.canonical(bits as u64) as u8)
            }

            /// The bit pattern. Bits beyond the type's width are zero.
            pub const fn to_bits(self) -> u8 {
                Self::DTYPE.canonical(self.0 as u64) as u8
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                cast::<$wide>(*self) == cast::<$wide>(*other)
            }
        }

        #[allow(clippy::non_canonical_partial_ord_impl, reason = "the floats that share this have no `Ord`")]
        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                cast::<$wide>(*self).partial_cmp(&cast(*other))
            }
        }

        number_traits!(@format $name, $wide: Debug, Display, LowerExp, UpperExp);
        number_traits!(@as $name: i8, u8, i16, u16, i32, u32, i64, u64, f32, f64);

        impl From<$name> for f32 {
            fn from(value: $name) -> Self {
                cast(value)
            }
        }

        impl From<$name> for f64 {
            fn from(value: $name) -> Self {
                cast(value)
            }
        }

        impl Bounded for $name {
            fn min_value() -> Self {
                Self::MIN
            }

            fn max_value() -> Self {
                Self::MAX
            }
        }

        impl ToPrimitive for $name {
            fn to_i64(&self) -> Option<i64> {
                cast::<f64>(*self).to_i64()
            }

            fn to_u64(&self) -> Option<u64> {
                cast::<f64>(*self).to_u64()
            }

            fn to_f64(&self) -> Option<f64> {
                Some(cast(*self))
            }
        }

        impl FromPrimitive for $name {
            fn from_i64(value: i64) -> Option<Self> {
                checked::<Self>(value as f64).map(|_| cast(value))
            }

            fn from_u64(value: u64) -> Option<Self> {
                checked::<Self>(value as f64).map(|_| cast(value))
            }

            fn from_f64(value: f64) -> Option<Self> {
                checked(value)
            }
        }

        impl NumCast for $name {
            fn from<N: ToPrimitive>(value: N) -> Option<Self> {
                let float = value.to_f64()?;
                // Past 2^53 an integer would round twice on its way through `f64`.
                match value.to_u64().or(value.to_i64().map(i64::unsigned_abs)) {
                    Some(whole) if whole > 1 << 53 && float > 0.0 => Self::from_u64(whole),
                    Some(whole) if whole > 1 << 53 => Self::from_i64((whole as i64).wrapping_neg()),
                    _ => checked(float),
                }
            }
        }

        // SAFETY: a transparent `u8`, and every byte is a value.
        unsafe impl bytemuck::Zeroable for $name {}
        // SAFETY: as above.
        unsafe impl bytemuck::Pod for $name {}
        #[cfg(feature = "cuda")]
        // SAFETY: as above.
        unsafe impl cudarc::driver::DeviceRepr for $name {}
        #[cfg(feature = "cuda")]
        // SAFETY: as above.
        unsafe impl cudarc::driver::ValidAsZeroBits for $name {}
    )*};
    (@format $name:ident, $wide:ty: $($style:ident),*) => {$(
        impl fmt::$style for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::$style::fmt(&cast::<$wide>(*self), f)
            }
        }
    )*};
    (@as $name:ident: $($other:ty),*) => {$(
        impl AsPrimitive<$other> for $name {
            fn as_(self) -> $other {
                cast(self)
            }
        }

        impl AsPrimitive<$name> for $other {
            fn as_(self) -> $name {
                cast(self)
            }
        }
    )*};
}

number_traits!(
    I4 as i8,
    U4 as u8,
    F8E4M3 as f32,
    F8E5M2 as f32,
    F8E4M3Fnuz as f32,
    F8E5M2Fnuz as f32,
    F8E8M0 as f32,
    F6E2M3 as f32,
    F6E3M2 as f32,
    F4E2M1 as f32
);
