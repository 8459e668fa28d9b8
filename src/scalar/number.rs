//! One value whose type is known only at run time.

use super::exact::Exact;
use super::{Conversion, Mode, cast_bits, decimal};
use crate::dtype::{DType, Element, from_raw, to_raw, with_element};
use crate::error::{Error, Excerpt, Result};
use core::{cmp::Ordering, fmt, str::FromStr};

/// A number of any type, or one read from decimal text, held without rounding.
///
/// It serves as a bound or a scalar for a tensor whose type is known only at run time. Numbers compare by value.
///
/// ```
/// # use castiron::{DType, Mode, Number, Round};
/// let tenth: Number = "0.1".parse()?;
/// assert!(tenth < Number::from(0.1f64));
/// assert_eq!(tenth.to_bits(DType::BF16, Mode::new().round(Round::Down)), 0x3dcc);
/// # Ok::<(), castiron::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Number(Repr);

#[derive(Clone, Copy)]
enum Repr {
    Typed(DType, u64),
    Decimal(Exact),
}

impl Number {
    /// The value that a bit pattern has in a type. Bits beyond the type's width are ignored.
    pub const fn from_bits(dtype: DType, bits: u64) -> Self {
        Self(Repr::Typed(dtype, dtype.canonical(bits)))
    }

    /// Casts to a type and gives the bit pattern. Text casts as a float of unlimited precision would.
    pub const fn to_bits(self, dtype: DType, mode: Mode) -> u64 {
        let (conversion, noise) = (Conversion::literal(dtype, mode), mode.first_noise());
        match self.0 {
            Repr::Typed(from, bits) => cast_bits(bits, from, dtype, conversion, noise),
            Repr::Decimal(exact) => exact.encode(dtype, conversion, noise, false),
        }
    }

    /// Whether this is NaN.
    pub const fn is_nan(self) -> bool {
        matches!(self.exact(), Exact::Nan)
    }

    /// `None` for a number read from text.
    #[cfg(feature = "std")]
    pub(crate) const fn dtype(self) -> Option<DType> {
        if let Repr::Typed(dtype, _) = self.0 { Some(dtype) } else { None }
    }

    /// The bit pattern, if the number has this very type.
    #[cfg(feature = "std")]
    #[inline]
    pub(crate) fn bits_if(self, dtype: DType) -> Option<u64> {
        if let Repr::Typed(own, bits) = self.0 { (own == dtype).then_some(bits) } else { None }
    }

    const fn exact(self) -> Exact {
        match self.0 {
            Repr::Typed(dtype, bits) => Exact::decode(bits, dtype),
            Repr::Decimal(exact) => exact,
        }
    }

    /// This number as a clip's lower or upper bound: the type's extreme if it excludes nothing, or else rounded inward.
    #[cfg(feature = "std")]
    pub(crate) fn to_bound(self, dtype: DType, is_min: bool) -> Result<u64> {
        let (least, greatest) = dtype.format().extremes();
        if self.is_nan() {
            return Err(Error::NanBound { side: if is_min { "min" } else { "max" }, dtype });
        }
        Ok(match self.0 {
            Repr::Typed(own, bits) if own == dtype => bits,
            // Rounding would mishandle a bound below the range of `bool` or `f8e8m0`, which ignore signs.
            _ if self <= Self::from_bits(dtype, least) && (is_min || !dtype.format().has_infinity()) => least,
            _ if self >= Self::from_bits(dtype, greatest) && (!is_min || !dtype.format().has_infinity()) => greatest,
            _ => {
                let inward = Mode::SATURATE.round(if is_min { super::Round::Up } else { super::Round::Down });
                self.to_bits(if dtype == DType::Bool { DType::U8 } else { dtype }, inward)
            }
        })
    }

    /// This number as an operand: the nearest value of a float type, or exactly a value of another.
    #[cfg(feature = "std")]
    pub(crate) fn to_operand(self, dtype: DType) -> Option<u64> {
        let bits = self.to_bits(dtype, Mode::new());
        (dtype.is_float() || Self::from_bits(dtype, bits) == self).then_some(bits)
    }

    /// This number in a comparison with the float `dtype`, as a pattern of the float `held`, which holds that type.
    ///
    /// It takes the nearest value of `dtype`, unless it is NaN, is out of range or would become zero. If `held` then
    /// lacks it, its neighbour on the side `toward` compares alike; with no side, NaN does, which equals nothing.
    #[cfg(feature = "std")]
    pub(crate) fn to_comparand(self, dtype: DType, held: DType, toward: Option<super::Round>) -> u64 {
        let rounded = |dtype, mode| Self::from_bits(dtype, self.to_bits(dtype, mode));
        let [least, greatest] =
            [f64::NEG_INFINITY, f64::INFINITY].map(|end| Self::from(end).to_bits(dtype, Mode::SATURATE));
        // `f8e8m0` drops the sign of −∞.
        let least = if dtype == DType::F8E8M0 { 0 } else { least };
        let range = Self::from_bits(dtype, least)..=Self::from_bits(dtype, greatest);
        // The range is judged in `held`, so that the largest `f32` equals the digits that it prints as.
        let (nearest, wide) = (rounded(dtype, Mode::new()), rounded(held, Mode::new()));
        let number = match toward {
            _ if range.contains(&wide) && nearest != Self::from(0) => nearest,
            _ if wide == self => wide,
            Some(side) => rounded(held, Mode::new().round(side)),
            None => Self::from(f64::NAN),
        };
        number.to_bits(held, Mode::new())
    }
}

impl<T: Element> From<T> for Number {
    fn from(value: T) -> Self {
        Self::from_bits(T::DTYPE, to_raw(value))
    }
}

impl FromStr for Number {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let expected = "a number such as `-3`, `0.25`, `1e-5` or `inf`";
        let exact = decimal::parse(text).ok_or(Error::Parse { text: Excerpt::new(text), expected })?;
        Ok(Self(Repr::Decimal(exact)))
    }
}

impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        self.exact() == other.exact()
    }
}

impl PartialOrd for Number {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.exact().partial_cmp(&other.exact())
    }
}

/// A number read from text prints as the nearest `f64`.
impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Repr::Typed(dtype, bits) => with_element!(dtype, T => fmt::Display::fmt(&from_raw::<T>(bits), f)),
            Repr::Decimal(_) => fmt::Display::fmt(&f64::from_bits(self.to_bits(DType::F64, Mode::new())), f),
        }
    }
}

impl fmt::Debug for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
