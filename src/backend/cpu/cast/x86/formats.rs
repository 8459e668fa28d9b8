//! `f32`, the 16-bit floats and the integers of up to 16 bits.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, FMA and a whole group")]

use super::group::*;
use crate::backend::cpu::cast::{NarrowClip, Truncator};
use core::arch::x86_64::*;

/// A copy. The C library's uses `rep movsb`, which on some processors crawls between nearly congruent addresses.
#[derive(Clone, Copy)]
pub(crate) struct Verbatim;

impl Kernel for Verbatim {
    const SIZES: [usize; 2] = [1, 1];

    #[inline(always)]
    unsafe fn apply(&self, from: *const __m256i, to: &mut Results) {
        to[0] = _mm256_loadu_si256(from);
    }
}

/// `f32`.
#[derive(Clone, Copy)]
pub(crate) struct Single;

impl Decode for Single {
    const SIZE: usize = 4;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        each!(i in [0, 1, 2, 3] => _mm256_loadu_ps(from.add(i).cast()))
    }
}

impl Encode for Single {
    const SIZE: usize = 4;

    #[inline(always)]
    unsafe fn encode(&self, x: Floats, to: &mut Results) {
        [to[0], to[1], to[2], to[3]] = each!(i in [0, 1, 2, 3] => _mm256_castps_si256(x[i]));
    }
}

/// `f16`.
#[derive(Clone, Copy)]
pub(crate) struct Half;

impl Decode for Half {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        each!(i in [0, 1, 2, 3] => _mm256_cvtph_ps(_mm_loadu_si128(from.cast::<__m128i>().add(i))))
    }
}

impl Encode for Half {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn encode(&self, x: Floats, to: &mut Results) {
        let codes = each!(i in [0, 1, 2, 3] => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x[i]));
        [to[0], to[1]] = each!(i in [0, 2] => _mm256_set_m128i(codes[i + 1], codes[i]));
    }
}

/// `bf16`.
#[derive(Clone, Copy)]
pub(crate) struct Bf16;

impl Decode for Bf16 {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        // A broadcast is only a load, and then no byte has to cross between lanes.
        let upward = _mm256_add_epi32(
            _mm256_setr_epi32(
                0,
                0x202 << 16,
                0x404 << 16,
                0x606 << 16,
                0x808 << 16,
                0xa0a << 16,
                0xc0c << 16,
                0xe0e << 16,
            ),
            words(0x0100_8080),
        );
        each!(i in [0, 1, 2, 3] => {
            let codes = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast::<__m128i>().add(i)));
            _mm256_castsi256_ps(_mm256_shuffle_epi8(codes, upward))
        })
    }
}

impl Encode for Bf16 {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn encode(&self, mut x: Floats, to: &mut Results) {
        if let Some(nans) = find_nans(x) {
            x = each!(i in [0, 1, 2, 3] => _mm256_blendv_ps(x[i], _mm256_castsi256_ps(words(0x7fc0_0000)), nans[i]));
        }
        let lower_then_upper =
            opaque(_mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)));
        let sorted = each!(i in [0, 1, 2, 3] => _mm256_shuffle_epi8(_mm256_castps_si256(x[i]), lower_then_upper));
        [to[0], to[1]] = each!(i in [0, 2] => {
            let (dropped, kept) = (_mm256_unpacklo_epi64(sorted[i], sorted[i + 1]), _mm256_unpackhi_epi64(sorted[i], sorted[i + 1]));
            // An odd code lifts a tie over the half.
            let dropped = _mm256_or_si256(dropped, _mm256_and_si256(kept, halves(1)));
            swap_middle(_mm256_add_epi16(kept, _mm256_srli_epi16::<15>(_mm256_subs_epu16(dropped, halves(1)))))
        });
    }
}

/// `i8` or `u8`.
#[derive(Clone, Copy)]
pub(crate) struct Byte<const SIGNED: bool>;

impl<const SIGNED: bool> Decode for Byte<SIGNED> {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        each!(i in [0, 1, 2, 3] => {
            let codes = _mm_loadl_epi64(from.cast::<u64>().add(i).cast());
            _mm256_cvtepi32_ps(if SIGNED { _mm256_cvtepi8_epi32(codes) } else { _mm256_cvtepu8_epi32(codes) })
        })
    }
}

/// To an integer of that many bytes.
#[derive(Clone, Copy)]
pub(crate) struct Truncated<const SIZE: usize>(pub Truncator);

impl<const SIZE: usize> Encode for Truncated<SIZE> {
    const SIZE: usize = SIZE;

    #[inline(always)]
    unsafe fn encode(&self, x: Floats, to: &mut Results) {
        let (least, greatest, mask) =
            (_mm256_set1_ps(self.0.least), _mm256_set1_ps(self.0.greatest), self.0.mask as u32);
        // NaN survives the clamp and converts to `i32::MIN`, whose low bits are zero.
        let whole =
            each!(i in [0, 1, 2, 3] => _mm256_cvttps_epi32(_mm256_min_ps(greatest, _mm256_max_ps(least, x[i]))));
        if SIZE == 1 {
            let [low, high] =
                each!(i in [0, 2] => _mm256_and_si256(_mm256_packs_epi32(whole[i], whole[i + 1]), halves(mask)));
            to[0] = order_bytes(_mm256_packus_epi16(low, high));
        } else {
            let codes = each!(i in [0, 1, 2, 3] => _mm256_and_si256(whole[i], words(mask)));
            [to[0], to[1]] = each!(i in [0, 2] => swap_middle(_mm256_packus_epi32(codes[i], codes[i + 1])));
        }
    }
}

/// To `i32` if this is true, and otherwise to `u32`.
#[derive(Clone, Copy)]
pub(crate) struct Word(pub bool);

impl Encode for Word {
    const SIZE: usize = 4;

    #[inline(always)]
    unsafe fn encode(&self, x: Floats, to: &mut Results) {
        let sign_bit = _mm256_set1_ps((1u32 << 31) as f32);
        // NaN, and what does not fit, converts to `i32::MIN`.
        [to[0], to[1], to[2], to[3]] = if self.0 {
            each!(i in [0, 1, 2, 3] => {
                let number = _mm256_and_ps(x[i], _mm256_cmp_ps::<_CMP_ORD_Q>(x[i], x[i]));
                let is_beyond = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_GE_OQ>(number, sign_bit));
                _mm256_xor_si256(_mm256_cvttps_epi32(number), is_beyond)
            })
        } else {
            each!(i in [0, 1, 2, 3] => {
                let number = _mm256_max_ps(x[i], _mm256_setzero_ps());
                let (low, high) = (_mm256_cvttps_epi32(number), _mm256_cvttps_epi32(_mm256_sub_ps(number, sign_bit)));
                let excess = _mm256_or_si256(high, _mm256_srai_epi32::<31>(high));
                _mm256_or_si256(low, _mm256_and_si256(excess, _mm256_srai_epi32::<31>(low)))
            })
        };
    }
}

/// Packs a kernel's 4-bit results. Its elements are pairs of that kernel's.
#[derive(Clone, Copy)]
pub(crate) struct Packed<K>(pub K);

impl<K: Kernel> Kernel for Packed<K> {
    const SIZES: [usize; 2] = [2 * K::SIZES[0], 1];

    #[inline(always)]
    unsafe fn apply(&self, from: *const __m256i, to: &mut Results) {
        let [low, high] = each!(i in [0, 1] => {
            self.0.apply(from.add(i * K::SIZES[0]), to);
            _mm256_maddubs_epi16(to[0], halves(0x1001))
        });
        to[0] = swap_middle(_mm256_packus_epi16(low, high));
    }
}

/// Of `f16` or `bf16`.
impl Kernel for NarrowClip {
    const SIZES: [usize; 2] = [2, 2];

    #[inline(always)]
    unsafe fn apply(&self, from: *const __m256i, to: &mut Results) {
        let [min, max] = each!(i in [0, 1] => _mm256_set1_epi16(self.ranks[i]));
        let [below, above] = each!(i in [0, 1] => halves(self.replacements[i].into()));
        [to[0], to[1]] = each!(i in [0, 1] => {
            let codes = _mm256_loadu_si256(from.add(i));
            let magnitudes = _mm256_and_si256(codes, halves(0x7fff));
            let (ranks, nans) = (_mm256_sign_epi16(magnitudes, codes), _mm256_cmpgt_epi16(magnitudes, halves(self.greatest.into())));
            let lowered = _mm256_blendv_epi8(codes, above, _mm256_andnot_si256(nans, _mm256_cmpgt_epi16(ranks, max)));
            _mm256_blendv_epi8(lowered, below, _mm256_andnot_si256(nans, _mm256_cmpgt_epi16(min, ranks)))
        });
    }
}
