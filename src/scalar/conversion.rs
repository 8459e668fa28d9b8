//! A [`Mode`] as it applies to one pair of types.

use super::exact::Exact;
use super::{Mode, Overflow, Round};
use crate::dtype::{DType, Format};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rounding {
    NearestEven,
    NearestAway,
    TowardZero,
    Down,
    Up,
    Stochastic,
}

impl Rounding {
    pub const fn default_for(to: DType) -> Self {
        if to.is_float() { Self::NearestEven } else { Self::TowardZero }
    }
}

/// The part of a mode that selects code. Seeds and offsets are arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Conversion {
    pub rounding: Rounding,
    pub overflow: Overflow,
}

impl Conversion {
    #[inline(always)]
    pub const fn default_for(to: DType) -> Self {
        Self::literal(to, Mode::new())
    }

    /// The mode as it was given.
    #[inline(always)]
    pub const fn literal(to: DType, mode: Mode) -> Self {
        let rounding = match mode.round {
            _ if mode.seed.is_some() => Rounding::Stochastic,
            Round::Default => Rounding::default_for(to),
            Round::NearestEven => Rounding::NearestEven,
            Round::NearestAway => Rounding::NearestAway,
            Round::TowardZero => Rounding::TowardZero,
            Round::Down => Rounding::Down,
            Round::Up => Rounding::Up,
        };
        Self { rounding, overflow: mode.overflow }
    }

    /// The mode with every choice that cannot affect this pair reset, so that equivalent modes share a kernel.
    pub fn new(from: DType, to: DType, mode: Mode) -> Self {
        Self::literal(to, mode).simplified(from, to)
    }

    /// See [`Self::new`].
    pub fn simplified(self, from: DType, to: DType) -> Self {
        if self == Self::default_for(to) {
            return self;
        }
        let (target, exact) = (to.format(), to.holds(from));
        let rounds = !exact && to != DType::Bool && (from.is_float() || to.is_float());
        let overflows = !exact || from.format().has_infinity();
        let overflow_differs = match self.overflow {
            Overflow::Default => false,
            Overflow::Saturate => target.has_infinity() || (from.is_integer() && to.is_integer()),
            Overflow::NonFinite => target.has_nan() && !target.has_infinity(),
        };
        Self {
            rounding: if rounds { self.rounding } else { Rounding::default_for(to) },
            overflow: if overflows && overflow_differs { self.overflow } else { Overflow::Default },
        }
    }

    #[inline(always)]
    pub const fn is_copy(self, from: DType, to: DType) -> bool {
        from as u8 == to as u8 && matches!(self.overflow, Overflow::Default)
    }
}

impl DType {
    /// Whether every value of `other` is a value of this type, counting NaN, the infinities and −0.
    ///
    /// ```
    /// # use castiron::DType;
    /// assert!(DType::F32.holds(DType::BF16) && !DType::F32.holds(DType::I32));
    /// ```
    pub fn holds(self, other: Self) -> bool {
        let (to, from) = (self.format(), other.format());
        let finite_range = |dtype: Self| {
            let ((least, greatest), infinity) = (dtype.format().extremes(), u64::from(dtype.format().has_infinity()));
            (Exact::decode(least - infinity, dtype), Exact::decode(greatest - infinity, dtype))
        };
        let fine_enough = match (to, from) {
            _ if self == other => return true,
            (Format::Int(_) | Format::Float(_), Format::Bool) | (Format::Int(_), Format::Int(_)) => true,
            (Format::Float(to), Format::Int(from)) => from.bits - u32::from(from.signed) <= to.mantissa_bits + 1,
            (Format::Float(to), Format::Scale) => to.min_exponent() <= -127,
            (Format::Float(to), Format::Float(from)) => {
                to.mantissa_bits >= from.mantissa_bits
                    && to.min_exponent() <= from.min_exponent()
                    && to.has_negative_zero() >= from.has_negative_zero()
            }
            _ => false,
        };
        let (outer, inner) = (finite_range(self), finite_range(other));
        fine_enough
            && (outer.0 <= inner.0 && inner.1 <= outer.1)
            && (to.has_nan() >= from.has_nan() && to.has_infinity() >= from.has_infinity())
    }
}
