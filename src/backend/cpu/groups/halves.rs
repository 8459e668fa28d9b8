//! The extremes of runs of 16-bit floats, with AVX2. The compiler would finish each run by itself.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2 and whole runs")]

use crate::backend::cpu::cast::x86::group::{each, halves};
use crate::backend::cpu::simd::Ahead;
use crate::dtype::DType;
use crate::program::Reducer;
use std::arch::x86_64::*;

/// The values in a vector.
pub(super) const LANES: usize = 16;

/// `count` neighbouring runs of `len` values, at least [`LANES`], and room for a result for each.
#[derive(Clone, Copy)]
pub(super) struct Runs {
    pub from: *const u16,
    pub len: usize,
    pub count: usize,
    pub to: *mut u16,
}

/// # Safety
/// The processor must have AVX2, and the memory hold the runs and their results.
pub(super) unsafe fn reduce(reducer: Reducer, dtype: DType, runs: Runs, ahead: &mut Ahead<'_>) {
    let nans = (1 << dtype.float_format().mantissa_bits) - 1;
    let run = match (reducer, runs.len) {
        (Reducer::Max, _) => greatest::<{ Reducer::Max as u8 }, 0>,
        (Reducer::Min, _) => greatest::<{ Reducer::Min as u8 }, 0>,
        // The blocks of NVFP4 and MX are too short for a loop.
        (_, 16) => greatest::<{ Reducer::Amax as u8 }, 16>,
        (_, 32) => greatest::<{ Reducer::Amax as u8 }, 32>,
        _ => greatest::<{ Reducer::Amax as u8 }, 0>,
    };
    run(runs, nans, ahead);
}

/// Between floats and the integers of the same order, both ways.
#[inline(always)]
unsafe fn ordered(x: __m256i) -> __m256i {
    _mm256_xor_si256(x, _mm256_srli_epi16::<1>(_mm256_srai_epi16::<15>(x)))
}

/// Works on the ranks of `reduce::Half`. There are `nans` NaNs of each sign. `LEN` is that of the runs, or 0.
#[target_feature(enable = "avx2")]
unsafe fn greatest<const REDUCER: u8, const LEN: usize>(runs: Runs, nans: u32, ahead: &mut Ahead<'_>) {
    let (Runs { from, count, to, .. }, len) = (runs, if LEN == 0 { runs.len } else { LEN });
    let (is_max, is_min) = (REDUCER == Reducer::Max as u8, REDUCER == Reducer::Min as u8);
    let ranks = |index: usize| match _mm256_loadu_si256(from.add(index).cast()) {
        x if is_max => _mm256_sub_epi16(ordered(x), halves(nans)),
        x if is_min => _mm256_sub_epi16(halves(!nans), ordered(x)),
        x => _mm256_and_si256(x, halves(0x7fff)),
    };
    macro_rules! merged {
        ($low:ident, $high:ident, $a:expr, $b:expr) => {
            _mm256_max_epi16($low($a, $b), $high($a, $b))
        };
    }
    // The last vector of a run may overlap the one before it, which changes no extreme.
    let (last, mut pacer) = (len - LANES, ahead.pacer(8 * LANES));
    for first in (0..count).step_by(8) {
        let taken = (count - first).min(8);
        let x = if taken == 8 && len < 8 * LANES {
            pacer.tick();
            let mut x = each!(run in [0, 1, 2, 3, 4, 5, 6, 7] => ranks((first + run) * len + last));
            for at in (0..last).step_by(LANES) {
                pacer.tick();
                x = each!(run in [0, 1, 2, 3, 4, 5, 6, 7] => _mm256_max_epi16(x[run], ranks((first + run) * len + at)));
            }
            x
        } else {
            let mut x = [halves(0); 8];
            for (run, x) in (first..count).zip(&mut x) {
                let (mut at, end, mut best) = (run * len, (run + 1) * len, halves(0x8000));
                while at + 8 * LANES <= end {
                    pacer.tick();
                    let [a, b, c, d] = each!(i in [0, 2, 4, 6] => _mm256_max_epi16(ranks(at + i * LANES), ranks(at + (i + 1) * LANES)));
                    best = _mm256_max_epi16(best, _mm256_max_epi16(_mm256_max_epi16(a, b), _mm256_max_epi16(c, d)));
                    at += 8 * LANES;
                }
                while at < end {
                    best = _mm256_max_epi16(best, ranks(at.min(end - LANES)));
                    at += LANES;
                }
                *x = best;
            }
            x
        };
        // A transposition that halves its vectors at each step.
        let pairs =
            each!(at in [0, 2, 4, 6] => merged!(_mm256_unpacklo_epi16, _mm256_unpackhi_epi16, x[at], x[at + 1]));
        let fours =
            each!(at in [0, 2] => merged!(_mm256_unpacklo_epi32, _mm256_unpackhi_epi32, pairs[at], pairs[at + 1]));
        let eight = merged!(_mm256_unpacklo_epi64, _mm256_unpackhi_epi64, fours[0], fours[1]);
        let results =
            _mm256_castsi256_si128(match _mm256_max_epi16(eight, _mm256_permute2x128_si256::<1>(eight, eight)) {
                best if is_max => ordered(_mm256_add_epi16(best, halves(nans))),
                best if is_min => ordered(_mm256_sub_epi16(halves(!nans), best)),
                best => best,
            });
        if taken == 8 {
            _mm_storeu_si128(to.add(first).cast(), results);
        } else {
            to.add(first).copy_from_nonoverlapping(std::ptr::from_ref(&{ results }).cast(), taken);
        }
    }
}
