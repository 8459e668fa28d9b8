//! MX from `bf16` in 16-bit lanes, where scaling is a subtraction from the exponent. It takes a third of the
//! instructions of the way through `f32`, and only AVX2 has it.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused_variables))]

use crate::backend::cpu::simd::{Block, Simd};
use crate::backend::quant::{Recipe, Rule};
use crate::dtype::{DType, FloatFormat, Format};
#[cfg(target_arch = "x86_64")]
use {crate::backend::cpu::simd::Native, std::arch::x86_64::*};

pub(super) const BLOCK_LEN: usize = 32;

/// It exists only if the processor has AVX2.
#[derive(Clone, Copy)]
pub(super) struct Mx(FloatFormat);

impl Mx {
    pub fn new(simd: Simd, from: DType, recipe: Recipe) -> Option<Self> {
        let has_avx2 = cfg!(target_arch = "x86_64") && simd != Simd::PORTABLE;
        match (from, recipe.rule, recipe.element.format()) {
            (DType::BF16, Rule::MxFloor | Rule::MxRceil, Format::Float(format)) if has_avx2 => Some(Self(format)),
            _ => None,
        }
    }

    /// Writes each block's peak as `f32` bits.
    ///
    /// # Safety
    /// `values` must hold the blocks, and `peaks` have room for one each.
    pub unsafe fn find_peaks(self, values: *const u16, blocks: usize, peaks: *mut u32) {
        // SAFETY: passed on from the caller, and `self` vouches for the instructions.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            find_peaks(values.cast(), blocks, peaks)
        }
    }

    /// Whether [`Self::encode`] can do a block: it is finite, and not so small that `bf16`'s subnormals count.
    #[inline]
    pub fn suits(self, peak: u32, scale: u8) -> bool {
        (scale >= self.least_scale()) & (scale != 255) | (peak == 0)
    }

    fn least_scale(self) -> u8 {
        (self.0.bias as u32 + self.0.mantissa_bits + 1) as u8
    }

    /// Also asks for the values that lie `ahead` bytes further on. If it `streams`, the caller must fence.
    ///
    /// # Safety
    /// The block's arguments must hold its `len` values and their scales, and `out` have room for as many codes.
    pub unsafe fn encode(self, block: Block, ahead: usize, streams: bool) {
        // SAFETY: passed on from the caller, and `self` vouches for the instructions.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            encode(self, block, ahead, streams && block.out.addr().is_multiple_of(size_of::<__m256i>()))
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn find_peaks(values: *const [__m256i; 2], blocks: usize, peaks: *mut u32) {
    for block in 0..blocks {
        // SAFETY: the caller gives that many blocks.
        let [a, b] = unsafe { values.add(block).read_unaligned() };
        // The only reduction across lanes is a minimum, so it is taken of the inverted magnitudes.
        let inverted = |x| _mm256_andnot_si256(x, _mm256_set1_epi16(0x7fff));
        let least = _mm256_min_epu16(inverted(a), inverted(b));
        let least = _mm_min_epu16(_mm256_castsi256_si128(least), _mm256_extracti128_si256::<1>(least));
        let peak = (_mm_cvtsi128_si32(_mm_minpos_epu16(least)) as u32 ^ 0x7fff) << 16;
        // SAFETY: as above.
        unsafe { peaks.add(block).write(peak) };
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn encode(kernel @ Mx(format): Mx, Block { simd, args, out, len }: Block, ahead: usize, streams: bool) {
    let (values, scales, codes) = (args[0].cast::<[__m256i; 2]>(), args[1], out.cast::<__m256i>());
    let (halves, bytes) = (|value: u32| _mm256_set1_epi16(value as i16), |value: u32| _mm256_set1_epi8(value as i8));
    let (sign_bit, max_code) = (bytes(format.sign_bit() as u32), bytes(format.max_code() as u32));
    // Lowered by the scale less this, an exponent is 0 for what rounds to zero, and `least_normal` where normals start.
    let (least_scale, least_normal) = (u32::from(kernel.least_scale()), format.mantissa_bits + 2);
    let powers = _mm256_set1_epi64x(i64::from_le_bytes([0, 1, 2, 4, 8, 16, 0, 0]));
    for block in 0..len / BLOCK_LEN {
        // SAFETY: the caller gives that many blocks.
        let ([a, b], scale) = unsafe { (values.add(block).read_unaligned(), u32::from(scales.add(block).read())) };
        simd.prefetch(values.wrapping_add(block).wrapping_byte_add(ahead).cast());
        let lowering = halves(scale.saturating_sub(least_scale) << 7);
        let lowered = [
            _mm256_subs_epu16(_mm256_and_si256(a, halves(0x7fff)), lowering),
            _mm256_subs_epu16(_mm256_and_si256(b, halves(0x7fff)), lowering),
        ];
        // The multiplication rounds ties up, so an even code first loses one.
        let rounded = |fixed, unit: u32| {
            let is_even = _mm256_cmpeq_epi16(_mm256_and_si256(fixed, halves(unit)), halves(0));
            _mm256_mulhrs_epi16(_mm256_add_epi16(fixed, is_even), halves((1 << 15) / unit))
        };
        let any_code = |lowered| {
            let exponent = _mm256_min_epu16(_mm256_and_si256(lowered, halves(0x7f80)), halves(least_normal << 7));
            // What is left of the exponent stands above the mantissa, with the hidden bit. Shifted by the part that
            // was taken, that is the code with 8 bits of fraction.
            let rest = _mm256_add_epi16(_mm256_sub_epi16(lowered, exponent), halves(1 << 7));
            rounded(_mm256_mullo_epi16(rest, _mm256_shuffle_epi8(powers, _mm256_srli_epi16::<7>(exponent))), 1 << 8)
        };
        // A block of fp8 seldom has a subnormal, and the rest take half the work.
        let without_subnormals = || {
            let (unit, binade) = (1 << 7 >> format.mantissa_bits, 1 << format.mantissa_bits);
            let raised = _mm256_packus_epi16(rounded(lowered[0], unit), rounded(lowered[1], unit));
            let span = (least_normal - 1) * binade;
            let is_subnormal = _mm256_cmpgt_epi8(bytes(0x80 + span), _mm256_add_epi8(raised, bytes(0x80 - binade)));
            (_mm256_movemask_epi8(is_subnormal) == 0).then(|| _mm256_subs_epu8(raised, bytes(span)))
        };
        let magnitudes = if format.exponent_bits >= 4 { without_subnormals() } else { None };
        let magnitudes = magnitudes.unwrap_or_else(|| _mm256_packus_epi16(any_code(lowered[0]), any_code(lowered[1])));
        let magnitudes = _mm256_min_epu8(magnitudes, max_code);
        let signs = _mm256_and_si256(_mm256_cmpgt_epi8(halves(0), _mm256_packs_epi16(a, b)), sign_bit);
        // Packing works within 128-bit halves; this puts the quarters back in order.
        let ordered = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_or_si256(magnitudes, signs));
        // SAFETY: as above, and it streams only to an aligned address.
        unsafe {
            if streams {
                _mm256_stream_si256(codes.add(block), ordered)
            } else {
                codes.add(block).write_unaligned(ordered)
            }
        }
    }
}
