//! From `bf16` to a minifloat, times a scale that runs of elements share. That is quantising.
//!
//! The signs go round the arithmetic, in 16-bit lanes, and NaN is left to the interpreter.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, FMA and a whole window")]

use super::exponents::Rescaler;
use super::step::{Action, Reading, Step, Stretch, for_each_line, for_each_window};
use super::window::{Window, put};
use crate::backend::cpu::cast::Encoder;
use crate::backend::cpu::cast::x86::group::*;
use crate::backend::cpu::cast::x86::minifloat::Narrower;
use crate::backend::cpu::chain::link::{Binary, Chain, Link, Place, Source, Target, WINDOW};
use crate::backend::cpu::chain::port::Sweep;
use crate::backend::cpu::simd::Ahead;
use core::arch::x86_64::*;

/// A window's codes without their signs, as packing its four vectors of 16-bit lanes in pairs leaves them.
pub(super) type Magnitudes = [__m256i; 2];

pub(super) unsafe fn try_run<W: Window>(
    chain: &Chain,
    steps: &mut [Step],
    sweep: &Sweep<'_>,
    ahead: &mut Ahead<'_>,
) -> bool {
    let [
        Link::Binary(Binary::Load, Source::Bf16, Place::Port(_)),
        Link::Binary(Binary::Mul, Source::F32, _),
        Link::Store(Target::Minifloat(encoder), Place::Port(_)),
    ] = chain.links[..]
    else {
        return false;
    };
    let scales = steps[1].port;
    let run_len = match steps[1].action {
        // Without −0, a sign depends on its magnitude.
        _ if encoder.least_signed != 0 => return false,
        Action::Binary(_, Reading::Shared) => WINDOW,
        Action::Binary(_, Reading::Runs) if scales.shift <= 5 => 1 << scales.shift,
        _ => return false,
    };
    // The first scale stands for all.
    let rescaler = Rescaler::new(encoder).filter(|it| run_len >= 32 && it.suits(*scales.start.cast()));
    macro_rules! with_bits {
        ($run:ident, $run_len:literal) => {
            match encoder.sign_bit {
                0x80 => $run::<8, $run_len>,
                0x20 => $run::<6, $run_len>,
                _ => $run::<4, $run_len>,
            }
        };
    }
    let run = match (rescaler.is_some(), run_len) {
        (true, 32) => with_bits!(by_exponents, 32),
        (true, _) => with_bits!(by_exponents, 64),
        (false, 16) => with_bits!(by_products, 16),
        (false, 32) => with_bits!(by_products, 32),
        (false, _) => with_bits!(by_products, 64),
    };
    for_each_line::<W>(steps, sweep, |steps, stretch| run(encoder, steps, stretch, ahead));
    true
}

/// The scales of a window, which has runs of `RUN` elements.
#[inline(always)]
unsafe fn scales<const RUN: usize>(step: &Step, first: usize) -> *const u32 {
    if RUN == WINDOW { step.shared(first).cast() } else { step.line.cast::<u32>().add(first / RUN) }
}

#[inline(always)]
unsafe fn read(source: &Step, first: usize) -> [__m256i; 4] {
    each!(i in [0, 1, 2, 3] => _mm256_loadu_si256(source.line.add(2 * first).cast::<__m256i>().add(i)))
}

#[inline(always)]
unsafe fn write<const BITS: u32>(target: &Step, first: usize, codes: Magnitudes, values: [__m256i; 4]) {
    let codes = each!(i in [0, 1] => {
        let signs = _mm256_packs_epi16(values[2 * i], values[2 * i + 1]);
        let signs = if BITS == 8 { signs } else { _mm256_cmpgt_epi8(words(0), signs) };
        _mm256_or_si256(codes[i], _mm256_and_si256(signs, bytes(1 << (BITS - 1))))
    });
    if BITS == 4
        && let Some(to) = target.packed(first)
    {
        let [low, high] = each!(i in [0, 1] => _mm256_maddubs_epi16(codes[i], halves(0x1001)));
        put([order_bytes(_mm256_packus_epi16(low, high))], to, target.manner);
    } else {
        put([swap_middle(codes[0]), swap_middle(codes[1])], target.line.add(first), target.manner);
    }
}

#[target_feature(enable = "avx2,f16c,fma")]
unsafe fn by_exponents<const BITS: u32, const RUN: usize>(
    encoder: Encoder,
    steps: &[Step],
    stretch: Stretch,
    ahead: &mut Ahead<'_>,
) -> Option<usize> {
    let ([source, factor, target], rescaler) =
        ([steps[0], steps[1], steps[2]], Rescaler::new(encoder).unwrap_unchecked());
    for_each_window!(stretch, ahead, |first| {
        let (scales, values) = (scales::<RUN>(&factor, first), read(&source, first));
        let Some(codes) = rescaler.encode::<BITS>(values, [scales, scales.add(32 / RUN)]) else { return Some(first) };
        write::<BITS>(&target, first, codes, values);
    })
}

#[target_feature(enable = "avx2,f16c,fma")]
unsafe fn by_products<const BITS: u32, const RUN: usize>(
    encoder: Encoder,
    steps: &[Step],
    stretch: Stretch,
    ahead: &mut Ahead<'_>,
) -> Option<usize> {
    let ([source, factor, target], narrower) = ([steps[0], steps[1], steps[2]], Narrower::new(encoder));
    for_each_window!(stretch, ahead, |first| {
        let (scales, values) = (scales::<RUN>(&factor, first), read(&source, first));
        let scales = each!(at in [0, 16, 32, 48] => scales.add(at / RUN));
        // As integers, the negative scales lie above those that are not finite.
        let greatest = (*scales[0]).max(*scales[1]).max((*scales[2]).max(*scales[3]));
        let products = each!(i in [0, 1, 2, 3] => {
            let (magnitudes, scale) = (_mm256_and_si256(values[i], halves(0x7fff)), _mm256_set1_ps(*scales[i].cast()));
            let wide = [_mm256_unpacklo_epi16(words(0), magnitudes), _mm256_unpackhi_epi16(words(0), magnitudes)];
            each!(x in [wide[0], wide[1]] => _mm256_mul_ps(_mm256_castsi256_ps(x), scale))
        });
        let [low, high] = each!(i in [0, 2] => narrower.count::<false>([products[i][0], products[i][1], products[i + 1][0], products[i + 1][1]]));
        // A NaN fills its byte.
        let is_full = _mm256_cmpeq_epi8(_mm256_max_epu8(low, high), bytes(0xff));
        if greatest >= f32::INFINITY.to_bits() || _mm256_movemask_epi8(is_full) != 0 {
            return Some(first);
        }
        write::<BITS>(&target, first, each!(x in [low, high] => _mm256_min_epu8(x, bytes(encoder.overflowed))), values);
    })
}
