//! The 64-bit types.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, FMA and a whole group")]

use super::group::*;
use crate::backend::cpu::cast::Long;
use core::arch::x86_64::*;

pub(super) trait Doubles: Copy {
    /// Eight elements, exactly or rounded to odd with more digits than `f32` has.
    unsafe fn doubles(&self, from: *const __m256i) -> [__m256d; 2];
}

/// `f64`.
#[derive(Clone, Copy)]
pub(super) struct Double;

impl Doubles for Double {
    #[inline(always)]
    unsafe fn doubles(&self, from: *const __m256i) -> [__m256d; 2] {
        each!(i in [0, 1] => _mm256_loadu_pd(from.add(i).cast()))
    }
}

impl Encode for Double {
    const SIZE: usize = 8;

    #[inline(always)]
    unsafe fn encode(&self, x: Floats, to: &mut Results) {
        for (index, x) in x.into_iter().enumerate() {
            let lanes = [_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x)];
            [to[2 * index], to[2 * index + 1]] = each!(i in [0, 1] => _mm256_castpd_si256(_mm256_cvtps_pd(lanes[i])));
        }
    }
}

/// The integer work is done on eight upper and eight lower words at a time.
impl Doubles for Long {
    #[inline(always)]
    unsafe fn doubles(&self, from: *const __m256i) -> [__m256d; 2] {
        let (sign, offset) = ((self.sign >> 32) as u32, _mm256_set1_pd(self.offset()));
        let [low_unit, high_unit] = each!(x in [Self::LOW_UNIT, Self::HIGH_UNIT] => words((x.to_bits() >> 32) as u32));
        let [a, b] = each!(i in [0, 1] => _mm256_loadu_ps(from.add(i).cast()));
        let low = _mm256_castps_si256(_mm256_shuffle_ps::<0b10_00_10_00>(a, b));
        let high = _mm256_castps_si256(_mm256_shuffle_ps::<0b11_01_11_01>(a, b));
        // Beyond 53 bits, the last 16 only count as "not zero". The sign bits make the comparison unsigned.
        let is_large = _mm256_cmpgt_epi32(_mm256_add_epi32(high, words(1 << 31 | sign >> 11)), words(0x801f_ffff));
        let odd = _mm256_blend_epi16::<0b0101_0101>(low, _mm256_sign_epi16(halves(1 << 15), low));
        let (low, high) = (_mm256_blendv_epi8(low, odd, is_large), _mm256_xor_si256(high, words(sign)));
        let lows = [_mm256_unpacklo_epi32(low, low_unit), _mm256_unpackhi_epi32(low, low_unit)];
        let highs = [_mm256_unpacklo_epi32(high, high_unit), _mm256_unpackhi_epi32(high, high_unit)];
        let highs = each!(i in [0, 1] => _mm256_sub_pd(_mm256_castsi256_pd(highs[i]), offset));
        each!(i in [0, 1] => _mm256_add_pd(highs[i], _mm256_castsi256_pd(lows[i])))
    }
}

/// The digits that a 64-bit value keeps as an `f32`. All of them means rounding to nearest-even, and fewer to odd.
pub(super) const ALL_DIGITS: u32 = 24;
/// Enough for any narrower float, and the cheapest, but too many for `f32`'s subnormals.
pub(super) const UPPER_WORD: u32 = 22;
/// See `cast::float::f64_to_odd_f32`.
pub(super) const FEW_DIGITS: u32 = 13;

#[derive(Clone, Copy)]
pub(super) struct Narrowed<D, const DIGITS: u32>(pub D);

impl<D: Doubles, const DIGITS: u32> Decode for Narrowed<D, DIGITS> {
    const SIZE: usize = 8;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        each!(i in [0, 2, 4, 6] => {
            let doubles = self.0.doubles(from.add(i));
            let [first, second] = each!(j in [0, 1] => {
                let bits = _mm256_castpd_si256(doubles[j]);
                _mm256_cvtpd_ps(_mm256_castsi256_pd(match DIGITS {
                    ALL_DIGITS => bits,
                    UPPER_WORD => _mm256_blend_epi32::<0b0101_0101>(bits, _mm256_sign_epi32(words(1 << 31), bits)),
                    _ => {
                        let low_mask = _mm256_set1_epi64x((1 << (53 - DIGITS)) - 1);
                        let carried = _mm256_add_epi64(_mm256_and_si256(bits, low_mask), low_mask);
                        _mm256_andnot_si256(low_mask, _mm256_or_si256(bits, carried))
                    }
                }))
            });
            _mm256_set_m128(second, first)
        })
    }
}
