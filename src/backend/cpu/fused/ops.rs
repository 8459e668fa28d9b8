//! Each primitive on one block.

use super::math;
use crate::backend::cpu::cast::clip;
use crate::backend::cpu::simd::{Block, Simd, map, with_type, with_word};
use crate::dtype::DType;
use crate::program::Primitive::{self, *};

/// `dtype` is that of the last operand. A clip's is one of the six arithmetic types, and its bounds may be NaN.
///
/// # Safety
/// The promises of [`Block`], for the primitive's types.
pub(crate) unsafe fn run(op: Primitive, dtype: DType, block: &Block) {
    // SAFETY: each arm reads and writes the primitive's types, or others of the same size.
    unsafe {
        match (op, dtype) {
            // Given an `if`, the compiler would choose between the addresses, and gather.
            (Select, _) => with_word!(dtype.size(), T => {
                map!(block, |condition: u8, a: T, b: T| b ^ (a ^ b) & T::from(condition != 0).wrapping_neg())
            }),
            (And, DType::Bool) => map!(block, |a: u8, b: u8| a & b),
            (Or, DType::Bool) => map!(block, |a: u8, b: u8| a | b),
            (Xor, DType::Bool) => map!(block, |a: u8, b: u8| a ^ b),
            (Not, DType::Bool) => map!(block, |a: u8| a ^ 1),
            (MulAddOdd, _) => map!(block, |a: f32, b: f32, c: f32| math::mul_add_odd(a, b, c)),
            (Pow | Sin | Cos, DType::F32) => transcendental_f32(op, block),
            (Exp | Log | Pow | Sin | Cos | Tanh | Erf | Erfc, _) => transcendental_f64(op, block),
            (_, DType::F32 | DType::F64) => float(op, dtype, block),
            _ => integer(op, dtype, block),
        }
    }
}

/// `Minimum` and `Maximum`.
pub(crate) trait Extremes {
    fn lesser(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
}

macro_rules! extremes {
    ($($type:ty),+: |$a:ident, $b:ident| $lesser:expr, $greater:expr) => {$(
        impl Extremes for $type {
            #[inline(always)]
            fn lesser(self, $b: Self) -> Self {
                let $a = self;
                $lesser
            }

            #[inline(always)]
            fn greater(self, $b: Self) -> Self {
                let $a = self;
                $greater
            }
        }
    )+};
}
extremes!(i32, u32, i64, u64: |a, b| a.min(b), a.max(b));
// Where neither is less, the union of their bits prefers −0 and keeps a NaN.
extremes!(f32, f64: |a, b|
    Self::from_bits((if a < b { a } else { b }).to_bits() | (if b < a { b } else { a }).to_bits()), -(-a).lesser(-b));

/// For operations that no instruction set vectorises, so that they are compiled once.
#[inline(always)]
fn scalar(block: &Block) -> Block {
    Block { simd: Simd::PORTABLE, ..*block }
}

unsafe fn integer(op: Primitive, dtype: DType, block: &Block) {
    // SAFETY: passed on from the caller. Where the sign makes no difference, one loop serves both types of a size.
    unsafe {
        match op {
            Div | Rem | Minimum | Maximum | Lt | Le | Shr | Clip => {
                with_type!(dtype, T: [DType::I32 => i32, DType::U32 => u32, DType::I64 => i64, _ => u64] match op {
                    Div => map!(scalar(block), |a: T, b: T| if b == 0 { 0 } else { a.wrapping_div(b) }),
                    Rem => map!(scalar(block), |a: T, b: T| if b == 0 { 0 } else { a.wrapping_rem(b) }),
                    Minimum => map!(block, |a: T, b: T| a.min(b)),
                    Maximum => map!(block, |a: T, b: T| a.max(b)),
                    Lt => map!(block, |a: T, b: T| a < b),
                    Le => map!(block, |a: T, b: T| a <= b),
                    Shr => map!(block, |a: T, b: T| a.wrapping_shr(b as _)),
                    _ => map!(block, |x: T, min: T, max: T| clip(x, min, max)),
                });
            }
            Abs if matches!(dtype, DType::U32 | DType::U64) => {
                block.out.copy_from_nonoverlapping(block.args[0], block.len * dtype.size());
            }
            _ => with_type!(dtype.size(), T: [4 => i32, _ => i64] match op {
                Add => map!(block, |a: T, b: T| a.wrapping_add(b)),
                Sub => map!(block, |a: T, b: T| a.wrapping_sub(b)),
                Mul => map!(block, |a: T, b: T| a.wrapping_mul(b)),
                MulAdd => map!(block, |a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c)),
                Neg => map!(block, |a: T| a.wrapping_neg()),
                Abs => map!(block, |a: T| a.wrapping_abs()),
                Eq => map!(block, |a: T, b: T| a == b),
                Ne => map!(block, |a: T, b: T| a != b),
                And => map!(block, |a: T, b: T| a & b),
                Or => map!(block, |a: T, b: T| a | b),
                Xor => map!(block, |a: T, b: T| a ^ b),
                Not => map!(block, |a: T| !a),
                Shl => map!(block, |a: T, b: T| a.wrapping_shl(b as u32)),
                _ => unreachable!("the domain of {op:?} has no integers"),
            }),
        }
    }
}

unsafe fn float(op: Primitive, dtype: DType, block: &Block) {
    // SAFETY: passed on from the caller.
    unsafe {
        with_type!(dtype, T: [DType::F32 => f32, _ => f64] {
            match op {
                Add => map!(block, |a: T, b: T| a + b),
                Sub => map!(block, |a: T, b: T| a - b),
                Mul => map!(block, |a: T, b: T| a * b),
                Div => map!(block, |a: T, b: T| a / b),
                Rem => map!(scalar(block), |a: T, b: T| a % b),
                MulAdd => map!(block, |a: T, b: T, c: T| a.mul_add(b, c)),
                Neg => map!(block, |a: T| -a),
                Abs => map!(block, |a: T| a.abs()),
                Minimum => map!(block, |a: T, b: T| a.lesser(b)),
                Maximum => map!(block, |a: T, b: T| a.greater(b)),
                Floor => map!(block, |a: T| a.floor()),
                Ceil => map!(block, |a: T| a.ceil()),
                Round => map!(block, |a: T| a.round_ties_even()),
                Trunc => map!(block, |a: T| a.trunc()),
                Sqrt => map!(block, |a: T| a.sqrt()),
                Eq => map!(block, |a: T, b: T| a == b),
                Ne => map!(block, |a: T, b: T| a != b),
                Lt => map!(block, |a: T, b: T| a < b),
                Le => map!(block, |a: T, b: T| a <= b),
                Clip => map!(block, |x: T, min: T, max: T| if min.is_nan() | max.is_nan() { T::NAN } else { clip(x, min, max) }),
                _ => unreachable!("the domain of {op:?} has no floats"),
            }
        });
    }
}

unsafe fn transcendental_f32(op: Primitive, block: &Block) {
    // SAFETY: passed on from the caller.
    unsafe {
        match op {
            Pow => map!(block, |x: f32, y: f32| math::pow(x, y)),
            Sin => {
                map!(block, |x: f32| math::sin(x));
                redo_large_angles(block, libm::sinf);
            }
            _ => {
                map!(block, |x: f32| math::cos(x));
                redo_large_angles(block, libm::cosf);
            }
        }
    }
}

/// Reducing a huge angle takes many more digits of π. Such angles are rare, so they go one at a time.
unsafe fn redo_large_angles(block: &Block, function: fn(f32) -> f32) {
    use std::slice::{from_raw_parts, from_raw_parts_mut};
    // SAFETY: the caller has just computed a block of `f32` from another.
    let (angles, results) =
        unsafe { (from_raw_parts(block.args[0].cast(), block.len), from_raw_parts_mut(block.out.cast(), block.len)) };
    let is_large = |angle: &f32| angle.abs() > math::LARGEST_ANGLE;
    // A fold, unlike `any`, vectorises.
    if angles.iter().fold(false, |found, angle| found | is_large(angle)) {
        for (angle, result) in angles.iter().zip(results).filter(|(angle, _)| is_large(angle)) {
            *result = function(*angle);
        }
    }
}

unsafe fn transcendental_f64(op: Primitive, block: &Block) {
    let function: fn(f64) -> f64 = match op {
        // SAFETY: passed on from the caller.
        Pow => return unsafe { map!(scalar(block), |x: f64, y: f64| libm::pow(x, y)) },
        Exp => libm::exp,
        Log => libm::log,
        Sin => libm::sin,
        Cos => libm::cos,
        Tanh => libm::tanh,
        Erf => libm::erf,
        _ => libm::erfc,
    };
    // SAFETY: passed on from the caller.
    unsafe { map!(scalar(block), |x: f64| function(x)) }
}
