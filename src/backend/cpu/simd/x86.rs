//! x86-64. The AVX-512 level widens the compiler's loops and shares the hand-written AVX2 kernels.

use super::{Block, LINE, Native, Simd, fill_loop, fill_portable, in_groups};
use crate::backend::cpu::cast::{Decoder, Encoder};
use core::arch::x86_64::*;
use core::mem::MaybeUninit;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Portable,
    Avx2,
    Avx512,
}

#[cfg(feature = "std")]
macro_rules! has {
    ($($feature:tt),+) => { $(std::is_x86_feature_detected!($feature))&&+ };
}
#[cfg(not(feature = "std"))]
macro_rules! has {
    ($($feature:tt),+) => { cfg!(all($(target_feature = $feature),+)) };
}

impl Level {
    pub const ALL: &[Self] = &[Self::Portable, Self::Avx2, Self::Avx512];

    #[inline(always)]
    pub fn is_present(self) -> bool {
        let has_avx2 = || has!("avx2", "f16c", "fma");
        match self {
            Self::Portable => true,
            Self::Avx2 => has_avx2(),
            Self::Avx512 => has_avx2() && has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
        }
    }

    /// Without `std` the level is known when compiling, which lets the other levels' code be dropped.
    #[inline(always)]
    fn fixed(self) -> Self {
        match self {
            _ if cfg!(feature = "std") => self,
            _ if Self::Avx512.is_present() => Self::Avx512,
            _ if Self::Avx2.is_present() => Self::Avx2,
            _ => Self::Portable,
        }
    }

    #[cfg(feature = "std")]
    pub fn name(self) -> &'static str {
        ["portable", "avx2", "avx512"][self as usize]
    }
}

/// # Safety
/// `level` must be present.
#[inline(always)]
pub(super) unsafe fn fill<T, const N: usize>(
    level: Level,
    out: &mut [[MaybeUninit<T>; N]],
    element: impl Fn(usize, usize) -> T,
) {
    #[target_feature(enable = "avx2,f16c,fma")]
    fn avx2<T, const N: usize>(out: &mut [[MaybeUninit<T>; N]], element: impl Fn(usize, usize) -> T) {
        fill_loop(out, element);
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl")]
    fn avx512<T, const N: usize>(out: &mut [[MaybeUninit<T>; N]], element: impl Fn(usize, usize) -> T) {
        fill_loop(out, element);
    }

    // SAFETY: the level has the features that its function enables.
    unsafe {
        match level.fixed() {
            Level::Portable => fill_portable(out, element),
            Level::Avx2 => avx2(out, element),
            Level::Avx512 => avx512(out, element),
        }
    }
}

impl Simd {
    #[inline(always)]
    fn with_avx2(self, kernel: impl FnOnce()) -> bool {
        (self.0.fixed() != Level::Portable).then(kernel).is_some()
    }
}

impl Native for Simd {
    unsafe fn f16_to_f32(self, block: Block) -> bool {
        // SAFETY: the caller vouches for the block, and `with_avx2` for the instructions.
        self.with_avx2(|| unsafe { f16_to_f32(block) })
    }

    unsafe fn f32_to_f16(self, block: Block) -> bool {
        // SAFETY: as above.
        self.with_avx2(|| unsafe { f32_to_f16(block) })
    }

    unsafe fn f32_to_minifloat(self, block: Block, encoder: &Encoder) -> bool {
        // SAFETY: as above.
        self.with_avx2(|| unsafe { f32_to_minifloat(block, encoder) })
    }

    unsafe fn minifloat_to_bf16(self, block: Block, decoder: &Decoder) -> bool {
        // SAFETY: as above.
        self.with_avx2(|| unsafe { minifloat_to_bf16(block, decoder) })
    }

    fn can_stream(self) -> bool {
        self.0.fixed() != Level::Portable
    }

    #[inline]
    unsafe fn stream(self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller vouches for the ranges, and `with_avx2` for the instructions.
        unsafe {
            if !self.with_avx2(|| stream(from, to, bytes)) {
                to.copy_from_nonoverlapping(from, bytes);
            }
        }
    }

    fn fence(self) {
        // SAFETY: SSE is part of the target.
        unsafe { _mm_sfence() }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: SSE is part of the target, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[cfg(feature = "std")]
    unsafe fn transpose(self, matrix: super::Transposition) -> bool {
        #[target_feature(enable = "avx2")]
        unsafe fn transpose(matrix: super::Transposition) -> bool {
            // SAFETY: the caller vouches for the memory.
            unsafe { matrix.run::<__m256i>() || matrix.run::<__m128i>() }
        }
        // SAFETY: as above, and every other level has AVX2.
        self != Self::PORTABLE && unsafe { transpose(matrix) }
    }
}

#[target_feature(enable = "avx2,f16c")]
unsafe fn f16_to_f32(block: Block) {
    // SAFETY: the caller vouches for the block, and each call stays within its group.
    unsafe {
        in_groups::<u16, f32, 32>(block, |from, to| {
            for at in [0, 8, 16, 24] {
                _mm256_storeu_ps(to.add(at), _mm256_cvtph_ps(_mm_loadu_si128(from.add(at).cast())));
            }
        });
    }
}

#[target_feature(enable = "avx2,f16c")]
unsafe fn f32_to_f16(block: Block) {
    // SAFETY: the caller vouches for the block, and each call stays within its group.
    unsafe {
        in_groups::<f32, u16, 32>(block, |from, to| {
            for at in [0, 8, 16, 24] {
                let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_loadu_ps(from.add(at)));
                _mm_storeu_si128(to.add(at).cast(), halves);
            }
        });
    }
}

/// [`Encoder::encode`] in half the instructions, by finishing 32 codes at a time in narrower lanes.
#[target_feature(enable = "avx2")]
unsafe fn f32_to_minifloat(block: Block, encoder: &Encoder) {
    let Encoder { dropped, least_normal, limit, sign_bit, least_signed, nan_code } = *encoder;
    let (words, bytes) = (|value: u32| _mm256_set1_epi32(value as i32), |value: u32| _mm256_set1_epi8(value as i8));
    // The sum's upper half holds its exponent, and its lower half the count of steps. Starting that count below zero
    // takes the bias off, so one multiply-add of the halves gives the code, scaled by 2^`spare`.
    let bias = (least_normal + (dropped << 23)) >> dropped;
    let (magic, spare) = (words((dropped << 23) + 0x1_0000 - bias), dropped - 16);
    let (weights, unscale) = (words(1 << 16 | 1 << spare), _mm256_set1_epi16((1u32 << (16 - spare)) as i16));
    let scaled_code = |x| {
        let magnitude = _mm256_min_epi32(_mm256_and_si256(x, words(0x7fff_ffff)), words(limit));
        let binade = _mm256_max_epi32(_mm256_and_si256(magnitude, words(0x7f80_0000)), words(least_normal));
        let sum = _mm256_add_ps(_mm256_castsi256_ps(magnitude), _mm256_castsi256_ps(_mm256_add_epi32(binade, magic)));
        _mm256_madd_epi16(_mm256_castps_si256(sum), weights)
    };
    let code_pair = |a, b| _mm256_mulhi_epu16(_mm256_packs_epi32(scaled_code(a), scaled_code(b)), unscale);
    let signs = |a, b, c, d| _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
    let has_nan =
        |a, b| _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b)));
    let (sign_bit, unsigned_up_to) = (bytes(sign_bit), bytes(least_signed.wrapping_sub(1)));
    // SAFETY: the caller vouches for the block, and each call stays within its group.
    unsafe {
        in_groups::<f32, u8, 32>(
            block,
            #[inline(always)]
            |from, to| {
                let [a, b, c, d] = from.cast::<[__m256i; 4]>().read_unaligned();
                let magnitudes = _mm256_packus_epi16(code_pair(a, b), code_pair(c, d));
                let negative = _mm256_cmpgt_epi8(_mm256_setzero_si256(), signs(a, b, c, d));
                let signed = _mm256_and_si256(negative, _mm256_cmpgt_epi8(magnitudes, unsigned_up_to));
                let mut codes = _mm256_or_si256(magnitudes, _mm256_and_si256(signed, sign_bit));
                if _mm256_movemask_epi8(_mm256_or_si256(has_nan(a, b), has_nan(c, d))) != 0 {
                    let nans = signs(has_nan(a, a), has_nan(b, b), has_nan(c, c), has_nan(d, d));
                    codes = _mm256_blendv_epi8(codes, bytes(nan_code), nans);
                }
                // Packing works within 128-bit halves; this puts the groups of four back in order.
                let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
                _mm256_storeu_si256(to.cast(), _mm256_permutevar8x32_epi32(codes, order));
            },
        );
    }
}

/// A normal code is a shift and an addition away from its `bf16`. A table corrects the subnormal ones.
#[target_feature(enable = "avx2")]
unsafe fn minifloat_to_bf16(block: Block, decoder: &Decoder) {
    let Decoder { dropped, rebias, sign_bit, max_code, lone_nan, special_fill, .. } = *decoder;
    let (halves, bytes) = (|value: u32| _mm256_set1_epi16(value as i16), |value: u32| _mm256_set1_epi8(value as i8));
    let (scale, rebias, special_fill) = (halves(1 << (dropped - 16)), halves(rebias >> 16), halves(special_fill >> 16));
    let corrections = _mm256_set1_epi64x;
    let [low_table, high_table] = decoder.bf16_corrections.map(|table| corrections(i64::from_le_bytes(table)));
    // Inverting a byte makes the code of −0 the greatest, so one comparison serves both ways of marking NaN.
    let [tested, inverted, last_finite] =
        if lone_nan == sign_bit { [0xff, 0xff, 0x7e] } else { [sign_bit - 1, 0, max_code] };
    let (tested, inverted, last_finite) = (bytes(tested), bytes(inverted), bytes(last_finite));
    let (magnitude_mask, sign_shift) = (bytes(sign_bit - 1), _mm_cvtsi32_si128(7 - sign_bit.trailing_zeros() as i32));
    // SAFETY: the caller vouches for the block, and each call stays within its group.
    unsafe {
        in_groups::<u8, u16, 32>(
            block,
            #[inline(always)]
            |from, to| {
                // Unpacking works within 128-bit halves; this order of quarters makes up for that.
                let codes = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_loadu_si256(from.cast()));
                let magnitudes = _mm256_and_si256(codes, magnitude_mask);
                let signs = _mm256_and_si256(_mm256_sll_epi16(codes, sign_shift), bytes(0x80));
                // From 8 up, the index has its top bit set and looks up zero.
                let index = _mm256_adds_epu8(magnitudes, bytes(0x78));
                let low = _mm256_shuffle_epi8(low_table, index);
                let high = _mm256_xor_si256(_mm256_shuffle_epi8(high_table, index), signs);
                let special =
                    _mm256_cmpgt_epi8(_mm256_xor_si256(_mm256_and_si256(codes, tested), inverted), last_finite);
                let widen = |low, high| [_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)];
                let (magnitudes, corrections) = (widen(magnitudes, _mm256_setzero_si256()), widen(low, high));
                for (half, special) in widen(special, special).into_iter().enumerate() {
                    let normal = _mm256_add_epi16(_mm256_mullo_epi16(magnitudes[half], scale), rebias);
                    let finite = _mm256_xor_si256(normal, corrections[half]);
                    let result = _mm256_or_si256(finite, _mm256_and_si256(special, special_fill));
                    _mm256_storeu_si256(to.add(16 * half).cast(), result);
                }
            },
        );
    }
}

/// Only whole lines are streamed: a part of one would cost more than the read that streaming saves.
#[target_feature(enable = "avx2")]
unsafe fn stream(from: *const u8, to: *mut u8, bytes: usize) {
    let head = (to.addr().wrapping_neg() % LINE).min(bytes);
    let lines = (bytes - head) / LINE;
    let end = head + lines * LINE;
    // SAFETY: the caller gives two valid ranges that do not overlap, and the streamed stores are aligned.
    unsafe {
        for line in 0..lines {
            for at in [head + line * LINE, head + line * LINE + 32] {
                _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
            }
        }
        if lines * LINE < bytes {
            to.copy_from_nonoverlapping(from, head);
            to.add(end).copy_from_nonoverlapping(from.add(end), bytes - end);
        }
    }
}

#[cfg(feature = "std")]
macro_rules! lanes {
    ($vector:ty, $count:literal, |$from:ident, $apart:pat_param| $load:expr, $($size:pat => $low:ident $high:ident),+) => {
        impl super::transpose::Lanes for $vector {
            const COUNT: usize = $count;

            #[inline(always)]
            unsafe fn load($from: *const u8, $apart: isize) -> Self {
                // SAFETY: the caller vouches for the memory and the instruction set.
                unsafe { $load }
            }

            #[inline(always)]
            unsafe fn zip<const SIZE: usize>(self, other: Self) -> [Self; 2] {
                // SAFETY: the caller vouches for the instruction set.
                unsafe {
                    match SIZE {
                        $($size => [$low(self, other), $high(self, other)],)+
                    }
                }
            }
        }
    };
}

#[cfg(feature = "std")]
lanes!(__m128i, 1, |from, _| _mm_loadu_si128(from.cast()),
    1 => _mm_unpacklo_epi8 _mm_unpackhi_epi8, 2 => _mm_unpacklo_epi16 _mm_unpackhi_epi16,
    4 => _mm_unpacklo_epi32 _mm_unpackhi_epi32, _ => _mm_unpacklo_epi64 _mm_unpackhi_epi64);

#[cfg(feature = "std")]
lanes!(__m256i, 2, |from, apart| _mm256_loadu2_m128i(from.offset(apart).cast(), from.cast()),
    1 => _mm256_unpacklo_epi8 _mm256_unpackhi_epi8, 2 => _mm256_unpacklo_epi16 _mm256_unpackhi_epi16,
    4 => _mm256_unpacklo_epi32 _mm256_unpackhi_epi32, _ => _mm256_unpacklo_epi64 _mm256_unpackhi_epi64);
