//! Finds the peaks of consecutive groups of `f32`, and multiplies each group by its factor.

use super::scale::{INFINITY, MAGNITUDE, SPOILED};
use crate::backend::cpu::simd::Simd;

/// `count` groups of `len` values, one after another.
#[derive(Clone, Copy)]
pub(super) struct Groups {
    pub simd: Simd,
    pub values: *const f32,
    pub count: usize,
    pub len: usize,
}

/// Evaluates `$fixed` with `$name` as a constant for the usual lengths, which the compiler then unrolls.
macro_rules! with_len {
    ($len:expr, $name:ident => $fixed:expr, _ => $other:expr) => {
        with_len!($len, [16 32 128], $name => $fixed, $other)
    };
    ($len:expr, [$($usual:literal)*], $name:ident => $fixed:expr, $other:expr) => {
        match $len {
            $($usual => {
                const $name: usize = $usual;
                $fixed
            })*
            _ => $other,
        }
    };
}

/// # Safety
/// `values` must hold `len` elements.
#[inline(always)]
unsafe fn peak<const FINITE: bool>(values: *const f32, len: usize) -> u32 {
    // SAFETY: passed on from the caller.
    let values = unsafe { std::slice::from_raw_parts(values, len) };
    let magnitudes = values.iter().map(|value| (value.to_bits() & MAGNITUDE) as i32);
    let shift = if FINITE { std::hint::black_box(31) } else { 0 };
    // A mask that the compiler cannot see through, because it would merge a comparison into the maximum and then not vectorise it.
    let counted = |magnitude: i32| if FINITE { magnitude & (magnitude - INFINITY as i32) >> shift } else { magnitude };
    magnitudes.map(counted).fold(0, i32::max) as u32
}

#[inline(always)]
fn scaled(value: f32, factor: f32) -> f32 {
    if factor == SPOILED { 0.0 } else { value * factor }
}

impl Groups {
    /// # Safety
    /// `values` must hold the groups, and `peaks` have room for one each elsewhere.
    pub unsafe fn find_peaks<const FINITE: bool>(self, peaks: *mut u32) {
        let Self { simd, values, count, len } = self;
        // SAFETY: each closure reads one of the groups.
        unsafe {
            with_len!(len,
                LEN => simd.fill(peaks, count, #[inline(always)] move |group| peak::<FINITE>(values.add(group * LEN), LEN)),
                _ => simd.fill(peaks, count, #[inline(always)] move |group| peak::<FINITE>(values.add(group * len), len))
            )
        }
    }

    /// Spoiled groups become zeros.
    ///
    /// # Safety
    /// `values` must hold the groups, `factors` one for each, and `out` have room for the groups elsewhere.
    pub unsafe fn multiply(self, factors: *const f32, out: *mut f32) {
        let Self { simd, values, count, len } = self;
        // SAFETY: every index is within a group.
        unsafe {
            with_len!(len,
                LEN => simd.fill_groups::<f32, LEN>(out, count, #[inline(always)] move |group, index| {
                    scaled(values.add(group * LEN + index).read(), factors.add(group).read())
                }),
                _ => for group in 0..count {
                    let (values, factor) = (values.add(group * len), factors.add(group).read());
                    simd.fill(out.add(group * len), len, #[inline(always)] move |index| scaled(values.add(index).read(), factor));
                }
            )
        }
    }
}
