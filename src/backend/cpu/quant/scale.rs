//! From peaks to scales, and to the factors by which elements are multiplied. Nothing here branches.
//!
//! A peak is the bit pattern of a magnitude, so that integer order puts NaN above infinity. The factor of a group that
//! holds either is [`SPOILED`].

use crate::backend::cpu::cast::{Decoder, Encoder};
use crate::backend::cpu::simd::{Block, map};
use crate::backend::quant::{Recipe, Rule};
use crate::dtype::{DType, FloatFormat};
use crate::scalar::Overflow;

pub(super) const INFINITY: u32 = f32::INFINITY.to_bits();
pub(super) const MAGNITUDE: u32 = u32::MAX >> 1;
/// No rule gives this factor to a group of finite values.
pub(super) const SPOILED: f32 = 0.0;

const E4M3: FloatFormat = DType::F8E4M3.float_format();

#[inline(always)]
fn capped_quotient(dividend: f32, divisor: f32) -> f32 {
    let quotient = dividend / divisor;
    if quotient < f32::MAX { quotient } else { f32::MAX }
}

/// What takes `peak` to `largest`.
#[inline(always)]
fn gain(largest: f32, peak: u32) -> f32 {
    if peak == 0 { 1.0 } else { capped_quotient(largest, f32::from_bits(peak)) }
}

#[inline(always)]
fn fp8_factor(largest: f32, peak: u32) -> f32 {
    if peak < INFINITY { gain(largest, peak) } else { SPOILED }
}

#[inline(always)]
fn fp8_scale(factor: f32) -> f32 {
    if factor == SPOILED { f32::NAN } else { capped_quotient(1.0, factor) }
}

/// A recipe, with all that is the same for every group worked out.
#[derive(Clone, Copy)]
pub(super) struct Scaler {
    pub rule: Rule,
    largest: f32,
    /// NVFP4's `G`, or the factor of a rule without groups.
    pub gain: f32,
    /// The scale for the whole tensor, if the rule has one.
    pub tensor_scale: Option<f32>,
}

impl Scaler {
    pub fn new(recipe: Recipe, given: f32) -> Self {
        let (largest, peak) = (recipe.largest(), given.to_bits() & MAGNITUDE);
        let gain = match recipe.rule {
            Rule::Nvfp4 => gain(largest * 448.0, peak.min(INFINITY - 1)),
            Rule::TensorFp8 => fp8_factor(largest, peak),
            _ => given,
        };
        let tensor_scale = matches!(recipe.rule, Rule::Nvfp4 | Rule::TensorFp8).then(|| fp8_scale(gain));
        Self { rule: recipe.rule, largest, gain, tensor_scale }
    }

    /// Writes a scale to the block's `out`, and a factor, for each peak in its first argument.
    ///
    /// # Safety
    /// The promises of [`Block`], which `factors` must keep as `out` does.
    pub unsafe fn run(self, peaks: Block, factors: *mut f32) {
        let Self { largest, gain, .. } = self;
        let (reciprocal, exponent) = (1.0 / largest, (largest.to_bits() >> 23) - 127);
        let from_scales = Block::unary(peaks.simd, peaks.out, factors.cast(), peaks.len);
        // SAFETY: each step reads what the one before it wrote, and the caller vouches for the memory.
        unsafe {
            match self.rule {
                Rule::MxFloor => map!(peaks, |peak: u32| {
                    (if peak < INFINITY { (peak >> 23).saturating_sub(exponent) } else { 255 }) as u8
                }),
                Rule::MxRceil => map!(peaks, |peak: u32| {
                    let exact = (f32::from_bits(peak) * reciprocal).to_bits();
                    // Code 0 is 2^−127, which is subnormal.
                    let code = if exact > 1 << 22 { exact.wrapping_add(0x7f_ffff) >> 23 } else { 0 };
                    (if peak < INFINITY { code } else { 255 }) as u8
                }),
                Rule::Nvfp4 => {
                    const ENCODER: Encoder = Encoder::new(E4M3, Overflow::Saturate);
                    const DECODER: Decoder = Decoder::new(E4M3);
                    let (to_scale, tensor_scale) = (gain * reciprocal, fp8_scale(gain));
                    map!(peaks, |peak: u32| {
                        let exact = if peak < INFINITY { f32::from_bits(peak) * to_scale } else { f32::NAN };
                        ENCODER.encode(exact.to_bits()) as u8
                    });
                    return map!(from_scales, |code: u8| {
                        let scale = f32::from_bits(DECODER.decode(code.into()));
                        if scale.is_nan() { SPOILED } else { capped_quotient(1.0, scale * tensor_scale) }
                    });
                }
                _ => {
                    map!(Block { out: factors.cast(), ..peaks }, |peak: u32| fp8_factor(largest, peak));
                    let from_factors = Block::unary(peaks.simd, factors.cast(), peaks.out, peaks.len);
                    return map!(from_factors, |factor: f32| fp8_scale(factor));
                }
            }
            map!(from_scales, |code: u8| f32::from_bits(u32::from(254u8.saturating_sub(code)) << 23));
        }
    }
}
