//! Cast and clip of one value: the definition that every kernel must equal.

mod conversion;
mod decimal;
mod exact;
mod mode;
mod noise;
mod number;

pub(crate) use conversion::{Conversion, Rounding};
pub use mode::{Mode, Overflow, Round};
pub(crate) use noise::{noise, noise_group};
pub use number::Number;

use crate::dtype::{DType, Element, from_raw, to_raw};
use crate::error::{Error, Result};
use exact::Exact;

/// Rounds a value once to `D`. Equals Rust's `as` wherever `as` exists.
///
/// ```
/// # use castiron::f16;
/// assert_eq!(castiron::cast::<f16>(1.5f64).to_bits(), 0x3e00);
/// assert_eq!(castiron::cast::<u8>(-3.9f32), 0);
/// ```
#[inline(always)]
pub const fn cast<D: Element>(value: impl Element) -> D {
    cast_with(value, Mode::new())
}

/// [`cast`] with a choice of rounding and overflow.
///
/// ```
/// # use castiron::Mode;
/// assert_eq!(castiron::cast_with::<i8>(300i32, Mode::SATURATE), 127);
/// ```
#[inline(always)]
pub const fn cast_with<D: Element>(value: impl Element, mode: Mode) -> D {
    #[inline(always)]
    const fn typed<S: Element, D: Element>(value: S, mode: Mode) -> D {
        let conversion = Conversion::literal(D::DTYPE, mode);
        from_raw(cast_bits(to_raw(value), S::DTYPE, D::DTYPE, conversion, mode.first_noise()))
    }
    typed(value, mode)
}

/// Limits a value to a range. `None` leaves that side open.
///
/// NaN passes through, −0 stays −0 under `min = 0`, and crossed bounds give `max`. A NaN bound is an error.
///
/// ```
/// assert_eq!(castiron::clip(7.5f32, None, 6.0)?, 6.0);
/// # Ok::<(), castiron::Error>(())
/// ```
pub fn clip<T: Element>(value: T, min: impl Into<Option<T>>, max: impl Into<Option<T>>) -> Result<T> {
    let [min, max] = bounds(min.into(), max.into())?;
    Ok(from_raw(clip_bits(to_raw(value), T::DTYPE, min, max)))
}

/// Checks a clip's bounds and gives their bit patterns. An open side becomes the type's extreme.
pub(crate) fn bounds<T: Element>(min: Option<T>, max: Option<T>) -> Result<[u64; 2]> {
    let (least, greatest) = T::DTYPE.format().extremes();
    let check = |bound: Option<T>, open: u64, side: &'static str| match bound.map(to_raw) {
        Some(bits) if is_nan(bits, T::DTYPE) => Err(Error::NanBound { side, dtype: T::DTYPE }),
        bits => Ok(T::DTYPE.canonical(bits.unwrap_or(open))),
    };
    Ok([check(min, least, "min")?, check(max, greatest, "max")?])
}

/// Casts a bit pattern. Only stochastic rounding reads `noise`.
#[inline(always)]
pub(crate) const fn cast_bits(bits: u64, from: DType, to: DType, conversion: Conversion, noise: u16) -> u64 {
    if conversion.is_copy(from, to) {
        return from.canonical(bits);
    }
    let wraps = from.is_integer() && !matches!(conversion.overflow, Overflow::Saturate);
    Exact::decode(bits, from).encode(to, conversion, noise, wraps)
}

/// Clips a bit pattern. A NaN bound gives NaN.
pub(crate) fn clip_bits(bits: u64, dtype: DType, min: u64, max: u64) -> u64 {
    let exact = |bits| Exact::decode(bits, dtype);
    let raised = if is_nan(min, dtype) || exact(bits) < exact(min) { min } else { bits };
    dtype.canonical(if is_nan(max, dtype) || exact(raised) > exact(max) { max } else { raised })
}

pub(crate) const fn is_nan(bits: u64, dtype: DType) -> bool {
    matches!(Exact::decode(bits, dtype), Exact::Nan)
}
