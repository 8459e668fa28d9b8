//! Which way a cast goes on a GPU. `kernels/castiron/caster/route.cuh` says the same in C++; a test holds the two equal.

use crate::dtype::{DType, Format};
use crate::scalar::{Conversion, Mode, Overflow, Rounding};
use std::fmt;

/// How a CUDA kernel casts between two types. Every route gives the same bits. See [`route`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// The bits as they are.
    Copy,
    /// One hardware conversion, of two values at a time where it has such a form.
    Direct,
    /// Between integers, or to or from `bool`: nothing is rounded.
    Integer,
    /// Widened to `f32` exactly, then rounded once.
    ThroughF32,
    /// From a source that `f32` cannot hold: rounded to odd first, or in integer arithmetic.
    Wide,
    /// A look-up, for a source of at most 8 bits where that is faster than computing.
    Table,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Copy => "copy",
            Self::Direct => "direct",
            Self::Integer => "integer",
            Self::ThroughF32 => "through f32",
            Self::Wide => "wide",
            Self::Table => "table",
        })
    }
}

/// The route that a cast takes on a GPU of compute capability `arch`: 75 for a T4, 90 for an H100. It needs no GPU.
///
/// The answer for 89 assumes CUDA 12.1 or later; CUDA 12.0 takes the routes of 80 there. Below 75 it is the route of
/// the header's portable code.
///
/// ```
/// use castiron::cuda::{Route, route};
/// use castiron::{DType, Mode};
///
/// assert_eq!(route(DType::F32, DType::F8E4M3, Mode::new(), 90), Route::Direct);
/// assert_eq!(route(DType::F32, DType::F8E4M3, Mode::new(), 80), Route::ThroughF32);
/// assert_eq!(route(DType::I64, DType::F8E4M3, Mode::new(), 90).to_string(), "wide");
/// ```
pub fn route(from: DType, to: DType, mode: Mode, arch: u32) -> Route {
    Route::of(from, to, Conversion::literal(to, mode), arch)
}

impl Route {
    pub(crate) fn of(from: DType, to: DType, conversion: Conversion, arch: u32) -> Self {
        let limits_infinity = to.format().has_infinity() && conversion.overflow == Overflow::Saturate;
        if from == to && to != DType::Bool && !limits_infinity {
            return Self::Copy;
        }
        if from == DType::Bool || to == DType::Bool || !(from.is_float() || to.is_float()) {
            return Self::Integer;
        }
        let rounding = if is_exact(from, to) { Rounding::NearestEven } else { conversion.rounding };
        if is_direct(from, to, rounding, arch) {
            return Self::Direct;
        }
        if from.bits() >= 32 && from != DType::F32 {
            return Self::Wide;
        }
        if from.bits() > 8 || to.bits() > 16 || rounding == Rounding::Stochastic {
            return Self::ThroughF32;
        }
        // A look-up takes about four instructions an element. Only hardware on both sides of f32 beats that.
        let widens = !from.is_float() || is_direct(from, DType::F16, Rounding::NearestEven, arch);
        let narrows = to.bits() > 4 && is_direct(DType::F32, to, rounding, arch);
        if from.bits() > 4 && widens && narrows { Self::ThroughF32 } else { Self::Table }
    }
}

/// Whether the float type `to` holds every finite value of `from`, or clamps it whatever the rounding.
fn is_exact(from: DType, to: DType) -> bool {
    match (from.format(), to.format()) {
        (Format::Int(from), Format::Float(to)) => from.bits - u32::from(from.signed) <= to.mantissa_bits + 1,
        (Format::Float(from), Format::Float(to)) => {
            let [from_top, to_top] = [from, to].map(|f| (f.max_code() >> f.mantissa_bits) as i32 - f.bias);
            from.mantissa_bits <= to.mantissa_bits && from_top <= to_top && from.min_exponent() >= to.min_exponent()
        }
        _ => to.holds(from),
    }
}

/// Whether `cvt` has a packed form between this small float and the wider ones.
fn has_packed_cvt(dtype: DType, arch: u32) -> bool {
    match dtype {
        DType::F8E4M3 | DType::F8E5M2 => arch >= 89,
        DType::F6E2M3 | DType::F6E3M2 | DType::F4E2M1 => arch >= 100,
        _ => false,
    }
}

fn is_direct(from: DType, to: DType, rounding: Rounding, arch: u32) -> bool {
    use DType::{BF16, F8E5M2, F16, F32, F64};
    if arch < 75 || from == to || matches!(rounding, Rounding::NearestAway | Rounding::Stochastic) {
        return false;
    }
    let nearest = rounding == Rounding::NearestEven;
    match (from, to) {
        _ if !to.is_float() => matches!(from, F32 | F64),
        (_, F64) => !from.is_float() || matches!(from, F32 | F16),
        (_, F32) => !from.is_float() || from.bits() >= 16,
        (BF16, F16) => arch >= 90,
        (_, F16) => from.bits() >= 32 || from == F8E5M2 || (from.bits() > 4 && has_packed_cvt(from, arch)),
        (F32, BF16) if nearest || rounding == Rounding::TowardZero => arch >= 80,
        (_, BF16) => arch >= 90 && (from.bits() >= 32 || from == F16),
        _ => nearest && has_packed_cvt(to, arch) && (from == F32 || (from == F16 && to.bits() == 8)),
    }
}
