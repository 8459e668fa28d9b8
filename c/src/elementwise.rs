//! Cast, clip and copy.

use crate::operand::{Operand, check_apart, chosen};
use crate::status::{Result, Status, guarded, invalid};
use castiron::cudarc::driver::sys::CUstream;
use castiron::dlpack::Description;
use castiron::{DType, Dyn, Expr, Overflow, Round};
use std::slice;

/// Toward zero for an integer target, and nearest-even for a float.
pub const CASTIRON_ROUND_DEFAULT: u32 = 0;
pub const CASTIRON_ROUND_NEAREST_EVEN: u32 = 1;
pub const CASTIRON_ROUND_NEAREST_AWAY: u32 = 2;
pub const CASTIRON_ROUND_TOWARD_ZERO: u32 = 3;
pub const CASTIRON_ROUND_DOWN: u32 = 4;
pub const CASTIRON_ROUND_UP: u32 = 5;
pub const CASTIRON_ROUND_STOCHASTIC: u32 = 6;

/// Infinity where the target has one, and otherwise its largest value. Between integers, wrap.
pub const CASTIRON_OVERFLOW_DEFAULT: u32 = 0;
/// The largest finite value of that sign.
pub const CASTIRON_OVERFLOW_SATURATE: u32 = 1;
/// Infinity, or else NaN, or else the largest value. Between integers, wrap.
pub const CASTIRON_OVERFLOW_NON_FINITE: u32 = 2;

/// How a cast rounds and overflows. All zeros is the default.
#[repr(C)]
pub struct Mode {
    /// A `CASTIRON_ROUND_` constant.
    pub round: u32,
    /// A `CASTIRON_OVERFLOW_` constant.
    pub overflow: u32,
    /// Stochastic rounding depends only on the seed, and on the offset plus an element's row-major index in the source.
    pub seed: u64,
    pub offset: u64,
}

impl Mode {
    fn checked(&self) -> Result<castiron::Mode> {
        let rounding = |round| castiron::Mode::new().round(round);
        let roundings = [
            (CASTIRON_ROUND_DEFAULT, rounding(Round::Default)),
            (CASTIRON_ROUND_NEAREST_EVEN, rounding(Round::NearestEven)),
            (CASTIRON_ROUND_NEAREST_AWAY, rounding(Round::NearestAway)),
            (CASTIRON_ROUND_TOWARD_ZERO, rounding(Round::TowardZero)),
            (CASTIRON_ROUND_DOWN, rounding(Round::Down)),
            (CASTIRON_ROUND_UP, rounding(Round::Up)),
            (CASTIRON_ROUND_STOCHASTIC, castiron::Mode::stochastic(self.seed).offset(self.offset)),
        ];
        let overflows = [
            (CASTIRON_OVERFLOW_DEFAULT, Overflow::Default),
            (CASTIRON_OVERFLOW_SATURATE, Overflow::Saturate),
            (CASTIRON_OVERFLOW_NON_FINITE, Overflow::NonFinite),
        ];
        let overflow = chosen("the mode's overflow", self.overflow, &overflows)?;
        Ok(chosen("the mode's round", self.round, &roundings)?.overflow(overflow))
    }
}

/// Writes an expression of the source to the destination, whose type `expression` is given.
///
/// # Safety
/// The arguments must keep the header's conditions.
unsafe fn write(
    [source, destination]: [*const Description; 2],
    stream: CUstream,
    expression: impl for<'a> FnOnce(Expr<'a, Dyn>, DType) -> Expr<'a, Dyn>,
    keeps_type: bool,
) -> Result {
    // SAFETY: passed on to the caller.
    let (source, destination) =
        unsafe { (Operand::required("source", source)?, Operand::required("destination", destination)?) };
    // SAFETY: the device ends with the call.
    let device = unsafe { destination.device(stream) }?;
    // SAFETY: if the views overlap, only the second is used.
    let (input, mut output) = unsafe { (source.view(&device)?, destination.view_mut(&device)?) };
    let (from, to) = (input.dtype(), output.dtype());
    if keeps_type && from != to {
        return Err(invalid(format!("the source is {from} but the destination is {to}; use castiron_cast")));
    }
    let steps_alike =
        || (0..input.shape().len()).all(|i| input.shape()[i] == 1 || input.strides()[i] == output.strides()[i]);
    if source.starts_with(&destination) && (from, input.shape()) == (to, output.shape()) && steps_alike() {
        return Ok(output.update(|old| expression(old, to))?);
    }
    check_apart(slice::from_ref(&input), slice::from_ref(&output), |index| ["the source", "the destination"][index])?;
    Ok(expression(input.lazy(), to).eval_into(&mut output)?)
}

/// Rounds each element once to the destination's type. `mode` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_cast(
    source: *const Description,
    destination: *const Description,
    mode: *const Mode,
    stream: CUstream,
) -> Status {
    // SAFETY: the caller keeps the header's conditions.
    guarded(|| unsafe {
        let mode = mode.as_ref().map_or(Ok(castiron::Mode::new()), Mode::checked)?;
        write([source, destination], stream, |x, dtype| x.cast_to(dtype, mode), false)
    })
}

/// Limits each element to a range. A bound that the type lacks is rounded inward, and -INFINITY or INFINITY leaves that
/// side open. NaN elements stay NaN. Both tensors have one type, and may be one tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_clip(
    source: *const Description,
    destination: *const Description,
    min: f64,
    max: f64,
    stream: CUstream,
) -> Status {
    guarded(|| {
        if min.is_nan() || max.is_nan() {
            return Err(invalid(format!("the bounds are {min} and {max}; an infinity leaves a side open")));
        }
        // SAFETY: the caller keeps the header's conditions.
        unsafe { write([source, destination], stream, |x, _| x.clip(min, max), true) }
    })
}

/// Copies elements between two layouts of one type: a transpose, a permutation, a slice or a broadcast.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_copy(
    source: *const Description,
    destination: *const Description,
    stream: CUstream,
) -> Status {
    // SAFETY: the caller keeps the header's conditions.
    guarded(|| unsafe { write([source, destination], stream, |x, _| x, true) })
}
