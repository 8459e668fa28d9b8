//! The sequences of `program::function` on a group.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, FMA and a whole group")]

use super::formats::Single;
use super::group::*;
use super::{Through, run};
use crate::backend::cpu::simd::{Block, Streaming};
use crate::dtype::DType;
use crate::program::Primitive::{self, *};
use crate::program::function::{Machine, Real, half, single, with_sequence};
use core::arch::x86_64::*;

/// Evaluates `$then!` of a decoder that reads `f32` and applies the sequence of `$op`.
macro_rules! with_function {
    ($op:expr, $then:ident) => {
        match $op {
            ExpSingle => $then!(Vanishing(with_function!(@ single::exp))),
            ExpHalf => $then!(Vanishing(with_function!(@ half::exp))),
            op => with_sequence!(op, sequence => $then!(with_function!(@ sequence))),
        }
    };
    (@ $sequence:path) => { Applied(#[inline(always)] |x| $sequence(Real(x)).0) };
}

/// Applies a sequence to a block of `f32`.
pub(super) unsafe fn run_block(op: Primitive, block: &Block, streaming: Option<Streaming>) -> bool {
    macro_rules! looped {
        ($function:expr) => {
            run(&Through($function, Single), block, streaming)
        };
    }
    with_function!(op, looped)
}

/// A function that applies a sequence to two groups where they lie.
pub(crate) fn in_place(op: Primitive) -> unsafe fn(&mut [Floats; 2]) {
    #[target_feature(enable = "avx2,f16c,fma")]
    unsafe fn apply(function: impl Decode, groups: &mut [Floats; 2]) {
        for group in groups {
            *group = function.decode(group.as_ptr().cast());
        }
    }
    macro_rules! pointer {
        ($function:expr) => {
            // SAFETY: whoever calls the pointer vouches for the processor.
            |groups| unsafe { apply($function, groups) }
        };
    }
    with_function!(op, pointer)
}

#[derive(Clone, Copy)]
struct Applied<F>(F);

impl<F: Fn(Group) -> Group + Copy> Decode for Applied<F> {
    const SIZE: usize = 4;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        self.0(Group(Single.decode(from))).0
    }
}

/// An exponential that gives its zeros without a multiplication that underflows. Those are slow, and a masked softmax is
/// full of them.
#[derive(Clone, Copy)]
struct Vanishing<D>(D);

impl<D: Decode> Decode for Vanishing<D> {
    const SIZE: usize = 4;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        /// Below this, e^x is less than half the least subnormal.
        const FLOOR: f32 = -104.0;
        let x = Single.decode(from);
        let vanishes = each!(i in [0, 1, 2, 3] => _mm256_cmp_ps::<_CMP_LT_OQ>(x[i], _mm256_set1_ps(FLOOR)));
        let powers = self.0.decode(each!(i in [0, 1, 2, 3] => _mm256_andnot_ps(vanishes[i], x[i])).as_ptr().cast());
        each!(i in [0, 1, 2, 3] => _mm256_andnot_ps(vanishes[i], powers[i]))
    }
}

/// Only decoding makes one, so the processor has AVX2 and FMA.
#[derive(Clone, Copy)]
struct Group(Floats);

impl Machine for Group {
    #[inline(always)]
    fn constant(bits: u32) -> Self {
        // SAFETY: constants are made only beside a decoded group, which shows that the processor has AVX.
        Self([unsafe { _mm256_castsi256_ps(words(bits)) }; 4])
    }

    #[inline(always)]
    fn apply(op: Primitive, dtype: DType, [a, b, c]: [Self; 3]) -> Self {
        // SAFETY: a group shows that the processor has AVX2 and FMA.
        Self(each!(i in [0, 1, 2, 3] => unsafe { step(op, dtype, a.0[i], b.0[i], c.0[i]) }))
    }
}

#[inline(always)]
unsafe fn step(op: Primitive, dtype: DType, x: __m256, y: __m256, z: __m256) -> __m256 {
    let (a, b, sign) = (_mm256_castps_si256(x), _mm256_castps_si256(y), _mm256_set1_ps(-0.0));
    match (op, dtype) {
        (Add, DType::U32) => _mm256_castsi256_ps(_mm256_add_epi32(a, b)),
        (Sub, DType::U32) => _mm256_castsi256_ps(_mm256_sub_epi32(a, b)),
        (Shl, _) => _mm256_castsi256_ps(_mm256_sllv_epi32(a, b)),
        (Shr, _) => _mm256_castsi256_ps(_mm256_srlv_epi32(a, b)),
        (And, _) => _mm256_and_ps(x, y),
        (Or, _) => _mm256_or_ps(x, y),
        (Lt, _) => _mm256_cmp_ps::<_CMP_LT_OQ>(x, y),
        (Add, _) => _mm256_add_ps(x, y),
        (Sub, _) => _mm256_sub_ps(x, y),
        (Mul, _) => _mm256_mul_ps(x, y),
        (MulAdd, _) => in_turn(_mm256_fmadd_ps(x, y, z)),
        (Neg, _) => _mm256_xor_ps(sign, x),
        (Abs, _) => _mm256_andnot_ps(sign, x),
        // These give their second operand unless the first is strictly beyond it.
        (Maximum, _) => _mm256_max_ps(y, x),
        (Minimum, _) => _mm256_min_ps(y, x),
        (Select, _) => _mm256_blendv_ps(z, y, x),
        _ => unreachable!("no sequence has this step"),
    }
}

/// Keeps the four vectors' steps interleaved. To save registers the compiler would finish one vector before it starts
/// the next, and a core cannot look far enough ahead to overlap chains that long.
#[target_feature(enable = "avx")]
#[inline]
unsafe fn in_turn(mut x: __m256) -> __m256 {
    core::arch::asm!("/* {0} */", inout(ymm_reg) x, options(nomem, nostack, preserves_flags));
    x
}
