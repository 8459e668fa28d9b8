//! Widens a chunk of each stored type to `f32`, in the order in which the sum's tree wants it.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C and a whole chunk")]

use crate::backend::cpu::cast::{Widener, each};
use crate::dtype::DType::{self, *};
use crate::scalar::{Conversion, cast_bits};
use core::arch::x86_64::*;

/// The elements that are widened at once.
pub(super) const CHUNK: usize = 64;
/// The neighbours that end up in one lane of a chunk's sums.
pub(super) const RUN: usize = 8;

/// Entry `i` has element `i` of each run. So a run is summed without a shuffle, and a scale for each run is one vector.
/// The elements are moved while they are narrow, when a shuffle moves the most.
pub(super) type Chunk = [__m256; RUN];

pub(super) fn is_element(dtype: DType) -> bool {
    matches!(dtype, F32 | F16 | BF16 | F8E4M3 | F8E5M2 | F8E4M3Fnuz | F8E5M2Fnuz | F6E2M3 | F6E3M2 | F4E2M1 | I4 | U4)
}

pub(super) fn is_scale(dtype: DType) -> bool {
    matches!(dtype, F32 | F16 | BF16 | F8E4M3 | F8E8M0)
}

pub(super) trait Format {
    const BITS: usize;

    /// # Safety
    /// The processor must have AVX2 and F16C, and a whole chunk must be readable.
    unsafe fn widen(&self, from: *const u8) -> Chunk;
}

/// Sixteen bytes from the chunk's first half, and those at the same place in its second.
#[inline(always)]
unsafe fn from_both_halves<F: Format>(from: *const u8, piece: usize) -> __m256i {
    _mm256_loadu2_m128i(from.add(16 * piece + CHUNK / 16 * F::BITS).cast(), from.add(16 * piece).cast())
}

#[inline(always)]
unsafe fn split_bf16(pairs: __m256i) -> [__m256; 2] {
    let odd = _mm256_and_si256(pairs, _mm256_set1_epi32(-1 << 16));
    [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs)), _mm256_castsi256_ps(odd)]
}

/// In each half, the even lanes of `a` and then of `b`, and likewise the odd ones.
#[inline(always)]
unsafe fn evens_and_odds(a: __m256i, b: __m256i) -> [__m256i; 2] {
    let (a, b) = (_mm256_castsi256_ps(a), _mm256_castsi256_ps(b));
    let (evens, odds) = (_mm256_shuffle_ps::<0b10_00_10_00>(a, b), _mm256_shuffle_ps::<0b11_01_11_01>(a, b));
    [_mm256_castps_si256(evens), _mm256_castps_si256(odds)]
}

/// Transposes the four by four lanes in each half.
#[inline(always)]
unsafe fn transposed([a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    let ([even_ab, odd_ab], [even_cd, odd_cd]) = (evens_and_odds(a, b), evens_and_odds(c, d));
    let ([first, third], [second, fourth]) = (evens_and_odds(even_ab, even_cd), evens_and_odds(odd_ab, odd_cd));
    [first, second, third, fourth]
}

/// In each half, the first two bytes of each lane, and then the other two.
#[inline(always)]
unsafe fn low_words_first(lanes: __m256i) -> __m256i {
    let order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    _mm256_shuffle_epi8(lanes, _mm256_broadcastsi128_si256(order))
}

#[inline(always)]
fn joined([[a, b], [c, d], [e, f], [g, h]]: [[__m256; 2]; 4]) -> Chunk {
    [a, b, c, d, e, f, g, h]
}

pub(super) struct Singles;

impl Format for Singles {
    const BITS: usize = 32;

    #[inline(always)]
    unsafe fn widen(&self, from: *const u8) -> Chunk {
        let [[a, b, c, d], [e, f, g, h]] = each!(side in [0, 1] => {
            transposed(each!(run in [0, 1, 2, 3] => from_both_halves::<Self>(from, 2 * run + side)))
        });
        each!(elements in [a, b, c, d, e, f, g, h] => _mm256_castsi256_ps(elements))
    }
}

pub(super) struct Bf16s;

impl Format for Bf16s {
    const BITS: usize = 16;

    #[inline(always)]
    unsafe fn widen(&self, from: *const u8) -> Chunk {
        let pairs = transposed(each!(run in [0, 1, 2, 3] => from_both_halves::<Self>(from, run)));
        joined(each!(pair in [0, 1, 2, 3] => split_bf16(pairs[pair])))
    }
}

pub(super) struct Halves;

impl Format for Halves {
    const BITS: usize = 16;

    #[inline(always)]
    unsafe fn widen(&self, from: *const u8) -> Chunk {
        let pairs = transposed(each!(run in [0, 1, 2, 3] => from_both_halves::<Self>(from, run)));
        joined(each!(pair in [0, 1, 2, 3] => {
            let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(low_words_first(pairs[pair]));
            [_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(sorted))]
        }))
    }
}

/// The floats that take a byte, by way of `bf16`.
pub(super) struct Bytes(Widener);

impl Bytes {
    pub fn new(dtype: DType) -> Self {
        Self(*Widener::get(dtype, BF16))
    }
}

impl Format for Bytes {
    const BITS: usize = 8;

    #[inline(always)]
    unsafe fn widen(&self, from: *const u8) -> Chunk {
        let fours = evens_and_odds(from_both_halves::<Self>(from, 0), from_both_halves::<Self>(from, 1));
        let [[a, b], [c, d]] = each!(side in [0, 1] => self.0.widen(low_words_first(fours[side])));
        joined(each!(pairs in [a, b, c, d] => split_bf16(pairs)))
    }
}

/// Packed 4-bit elements, with the low and the high byte of each one's `bf16`.
pub(super) struct Nibbles([[u8; 16]; 2]);

impl Nibbles {
    pub fn new(dtype: DType) -> Self {
        let values = match dtype {
            I4 => const { widened::<16>(I4) },
            U4 => const { widened::<16>(U4) },
            _ => const { widened::<16>(F4E2M1) },
        };
        Self([2, 3].map(|byte| values.map(|value| value.to_le_bytes()[byte])))
    }
}

impl Format for Nibbles {
    const BITS: usize = 4;

    #[inline(always)]
    unsafe fn widen(&self, from: *const u8) -> Chunk {
        let tables = each!(table in [&self.0[0], &self.0[1]] => _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())));
        let (packed, mask) = (low_words_first(_mm256_loadu_si256(from.cast())), _mm256_set1_epi8(0xf));
        let (even, odd) = (_mm256_and_si256(packed, mask), _mm256_and_si256(_mm256_srli_epi16::<4>(packed), mask));
        let [[[a, c], [e, g]], [[b, d], [f, h]]] = each!(codes in [even, odd] => {
            let [low, high] = each!(table in [tables[0], tables[1]] => _mm256_shuffle_epi8(table, codes));
            [split_bf16(_mm256_unpacklo_epi8(low, high)), split_bf16(_mm256_unpackhi_epi8(low, high))]
        });
        [a, b, c, d, e, f, g, h]
    }
}

/// The value of each code.
const fn widened<const CODES: usize>(dtype: DType) -> [f32; CODES] {
    let (mut values, mut code) = ([0.0; CODES], 0);
    while code < CODES {
        values[code] = f32::from_bits(cast_bits(code as u64, dtype, F32, Conversion::default_for(F32), 0) as u32);
        code += 1;
    }
    values
}

/// # Safety
/// The processor must have AVX2 and F16C, and `into.len()` scales of a type that [`is_scale`] must be readable from
/// `from` on, `step` bytes apart.
#[inline(always)]
pub(super) unsafe fn widen_scales(dtype: DType, from: *const u8, step: isize, into: &mut [f32]) {
    #[inline(always)]
    unsafe fn each_of<T>(from: *const u8, step: isize, into: &mut [f32], widen: impl Fn(T) -> f32) {
        (0..).zip(into).for_each(|(index, to)| *to = widen(from.offset(index * step).cast::<T>().read()));
    }
    match dtype {
        F32 => each_of(from, step, into, |scale: f32| scale),
        F16 => each_of(from, step, into, half::f16::to_f32),
        BF16 => each_of(from, step, into, half::bf16::to_f32),
        // NVFP4 has one of these for every 16 elements. The last eight may overlap those before them.
        F8E4M3 if step == 1 && into.len() >= 8 => {
            for vector in 0..into.len().div_ceil(8) {
                let first = (8 * vector).min(into.len() - 8);
                _mm256_storeu_ps(into.as_mut_ptr().add(first), widen_e4m3(from.add(first)));
            }
        }
        _ => {
            let values = if dtype == F8E8M0 { &const { widened::<256>(F8E8M0) } } else { &const { widened(F8E4M3) } };
            each_of(from, step, into, |code: u8| values[usize::from(code)]);
        }
    }
}

/// Eight `f8e4m3`, whose bits are those of an `f16` 256 times smaller, but for NaN.
#[inline(always)]
unsafe fn widen_e4m3(from: *const u8) -> __m256 {
    let shifted = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
    let is_nan = _mm_cmpeq_epi16(_mm_and_si128(shifted, _mm_set1_epi16(0x3f80)), _mm_set1_epi16(0x3f80));
    let halves = _mm_or_si128(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted), is_nan);
    _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(256.0))
}
