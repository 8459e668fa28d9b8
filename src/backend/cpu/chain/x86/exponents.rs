//! From `bf16` to a minifloat in 16-bit lanes, for a scale that is a power of two and so only changes exponents. It takes
//! half the instructions of the way through `f32`.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, FMA and whole groups")]

use super::scaled::Magnitudes;
use crate::backend::cpu::cast::Encoder;
use crate::backend::cpu::cast::x86::group::*;
use core::arch::x86_64::*;

const MANTISSA_BITS: u32 = 7;

/// Its work is on *lowered* magnitudes: the exponent is 0 for what rounds to zero, and `least_normal` where normals start.
#[derive(Clone, Copy)]
pub(super) struct Rescaler {
    encoder: Encoder,
    mantissa_bits: u32,
    least_normal: u32,
    /// The exponent field of the scale that leaves magnitudes lowered as they are. A greater one would make the
    /// subnormals of `bf16` count.
    greatest_scale: u32,
}

impl Rescaler {
    /// `None` unless the encoder saturates.
    #[inline(always)]
    pub fn new(encoder: Encoder) -> Option<Self> {
        let (mantissa_bits, bias) = (23 - encoder.dropped, 128 - (encoder.least_normal >> 23));
        let greatest_scale = 253 - bias - mantissa_bits;
        encoder.saturates.then_some(Self { encoder, mantissa_bits, least_normal: mantissa_bits + 2, greatest_scale })
    }

    /// Whether the bits of an `f32` are those of a positive power of two in range.
    #[inline(always)]
    pub fn suits(&self, scale: u32) -> bool {
        scale.wrapping_sub(1 << 23).rotate_right(23) < self.greatest_scale
    }

    /// The codes of a window, each half times its scale, or `None` if one does not suit or a value is not finite.
    #[inline(always)]
    pub unsafe fn encode<const BITS: u32>(&self, values: [__m256i; 4], scales: [*const u32; 2]) -> Option<Magnitudes> {
        if !(self.suits(*scales[0]) && self.suits(*scales[1])) {
            return None;
        }
        let magnitudes = each!(i in [0, 1, 2, 3] => _mm256_and_si256(values[i], halves(0x7fff)));
        let [a, b] = each!(i in [0, 2] => _mm256_max_epi16(magnitudes[i], magnitudes[i + 1]));
        let is_special = _mm256_cmpgt_epi16(_mm256_max_epi16(a, b), halves(0x7f7f));
        let lowerings = each!(i in [0, 1] => halves((self.greatest_scale << MANTISSA_BITS) - (*scales[i] >> 16)));
        let lowered = each!(i in [0, 1, 2, 3] => _mm256_subs_epu16(magnitudes[i], lowerings[i / 2]));
        let (binade, unit) = (1 << self.mantissa_bits, 1 << (MANTISSA_BITS - self.mantissa_bits));
        // A normal's lowered magnitude, rounded, is its code and this much.
        let (excess, largest) = ((self.least_normal - 1) * binade, self.encoder.overflowed);
        Some('codes: {
            // Codes of 8 bits are seldom subnormal, and the rest take half the work.
            if BITS == 8 {
                let least = _mm256_min_epi16(
                    _mm256_min_epi16(lowered[0], lowered[1]),
                    _mm256_min_epi16(lowered[2], lowered[3]),
                );
                let is_subnormal = _mm256_cmpgt_epi16(halves(self.least_normal << MANTISSA_BITS), least);
                if _mm256_movemask_epi8(_mm256_or_si256(is_special, is_subnormal)) == 0 {
                    break 'codes each!(i in [0, 2] => {
                        let raised = _mm256_packus_epi16(rounded(lowered[i], unit), rounded(lowered[i + 1], unit));
                        _mm256_min_epu8(_mm256_subs_epu8(raised, bytes(excess)), bytes(largest))
                    });
                }
            }
            if _mm256_movemask_epi8(is_special) != 0 {
                return None;
            }
            if BITS == 4 {
                break 'codes each!(i in [0, 1] => nibbles([magnitudes[2 * i], magnitudes[2 * i + 1]], lowerings[i]));
            }
            let powers = _mm256_set1_epi64x(i64::from_le_bytes([0, 1, 2, 4, 8, 16, 0, 0]));
            let codes = each!(i in [0, 1, 2, 3] => {
                let lowered = _mm256_min_epu16(lowered[i], halves((largest + excess) * unit));
                let exponent = _mm256_min_epu16(_mm256_and_si256(lowered, halves(0x7f80)), halves(self.least_normal << MANTISSA_BITS));
                // What is left of the exponent stands above the mantissa, with the hidden bit. Shifted by the part
                // that was taken, that is the code with 8 bits of fraction.
                let rest = _mm256_add_epi16(_mm256_sub_epi16(lowered, exponent), halves(1 << MANTISSA_BITS));
                rounded(_mm256_mullo_epi16(rest, _mm256_shuffle_epi8(powers, _mm256_srli_epi16::<7>(exponent))), 1 << 8)
            });
            each!(i in [0, 2] => _mm256_packus_epi16(codes[i], codes[i + 1]))
        })
    }
}

/// The `f4e2m1` codes of finite magnitudes, packed to bytes. Each of its ties is a whole number of quarter binades above
/// the first, which is ¼, so the count of those looks up the code.
#[inline(always)]
unsafe fn nibbles(magnitudes: [__m256i; 2], lowering: __m256i) -> __m256i {
    let first_tie = _mm256_add_epi16(lowering, halves(1 << MANTISSA_BITS));
    let [a, b] = each!(x in [magnitudes[0], magnitudes[1]] => {
        // The ties that round down are those in the lower half of a binade.
        let rounds_down = _mm256_cmpeq_epi16(_mm256_and_si256(x, halves(0x40)), words(0));
        _mm256_srai_epi16::<5>(_mm256_add_epi16(_mm256_sub_epi16(x, first_tie), rounds_down))
    });
    let quarters = _mm256_packs_epi16(a, b);
    // A negative count looks up zero, and the last tie lies beyond the table.
    let table = _mm256_broadcastsi128_si256(_mm_setr_epi8(1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 5, 6));
    let codes = _mm256_shuffle_epi8(table, _mm256_min_epi8(quarters, bytes(15)));
    _mm256_sub_epi8(codes, _mm256_cmpgt_epi8(quarters, bytes(16)))
}

/// Divides by a power of two. The multiplication rounds ties up, so an even result first loses one.
#[inline(always)]
unsafe fn rounded(fixed: __m256i, unit: u32) -> __m256i {
    let is_even = _mm256_cmpeq_epi16(_mm256_and_si256(fixed, halves(unit)), words(0));
    _mm256_mulhrs_epi16(_mm256_add_epi16(fixed, is_even), halves(1 << 15 >> unit.trailing_zeros()))
}
