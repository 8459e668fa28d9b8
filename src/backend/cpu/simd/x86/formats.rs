//! Each format of the direct loops, 32 elements at a time. Every function here mirrors one in `cast`.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, and a whole group")]

use crate::backend::cpu::cast::{Decoder, Encoder, Long, NarrowClip, Truncator};
use core::arch::x86_64::*;

pub(super) type Floats = [__m256; 4];

/// `array::map` would hide the closure, and the intrinsics in it, behind a call.
macro_rules! each {
    ($index:ident in [$($value:expr),+] => $body:expr) => { [$({ let $index = $value; $body }),+] };
}
pub(super) use each;

/// Converts one group.
pub(super) trait Kernel: Copy {
    /// The bytes in a source element and in a result.
    const SIZES: [usize; 2];

    /// Fills as many vectors as a result has bytes.
    unsafe fn apply(&self, from: *const __m256i, to: &mut [__m256i; 4]);
}

pub(super) trait Decode: Copy {
    const SIZE: usize;
    unsafe fn decode(&self, from: *const __m256i) -> Floats;
}

pub(super) trait Encode: Copy {
    const SIZE: usize;
    unsafe fn encode(&self, floats: Floats, to: &mut [__m256i; 4]);
}

#[inline(always)]
unsafe fn words(value: u32) -> __m256i {
    _mm256_set1_epi32(value as i32)
}

#[inline(always)]
unsafe fn halves(value: u32) -> __m256i {
    _mm256_set1_epi16(value as i16)
}

#[inline(always)]
unsafe fn bytes(value: u32) -> __m256i {
    _mm256_set1_epi8(value as i8)
}

/// Packing and unpacking work within 128-bit lanes. Swapping the middle quarters makes up for one step of either.
#[inline(always)]
unsafe fn swap_middle(vector: __m256i) -> __m256i {
    _mm256_permute4x64_epi64::<0b11_01_10_00>(vector)
}

#[inline(always)]
unsafe fn unpack_bytes(low: __m256i, high: __m256i) -> [__m256i; 2] {
    [_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)]
}

/// Puts bytes in order after two steps of packing.
#[inline(always)]
unsafe fn order_bytes(vector: __m256i) -> __m256i {
    _mm256_permutevar8x32_epi32(vector, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
}

/// Keeps each lane's sign, in the order that [`order_bytes`] undoes.
#[inline(always)]
unsafe fn pack_signs(x: Floats) -> __m256i {
    let [low, high] =
        each!(i in [0, 2] => _mm256_packs_epi32(_mm256_castps_si256(x[i]), _mm256_castps_si256(x[i + 1])));
    _mm256_packs_epi16(low, high)
}

/// NaN is rare, so one test of the group is cheaper than treating each lane.
#[inline(always)]
unsafe fn find_nans(x: Floats) -> Option<Floats> {
    let any = _mm256_or_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(x[0], x[1]), _mm256_cmp_ps::<_CMP_UNORD_Q>(x[2], x[3]));
    if _mm256_movemask_ps(any) == 0 {
        None
    } else {
        Some(each!(i in [0, 1, 2, 3] => _mm256_cmp_ps::<_CMP_UNORD_Q>(x[i], x[i])))
    }
}

/// A copy. The C library's uses `rep movsb`, which on some processors crawls between nearly congruent addresses.
#[derive(Clone, Copy)]
pub(super) struct Verbatim;

impl Kernel for Verbatim {
    const SIZES: [usize; 2] = [1, 1];

    #[inline(always)]
    unsafe fn apply(&self, from: *const __m256i, to: &mut [__m256i; 4]) {
        to[0] = _mm256_loadu_si256(from);
    }
}

/// `f32`.
#[derive(Clone, Copy)]
pub(super) struct Single;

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
    unsafe fn encode(&self, x: Floats, to: &mut [__m256i; 4]) {
        *to = each!(i in [0, 1, 2, 3] => _mm256_castps_si256(x[i]));
    }
}

/// `f16`.
#[derive(Clone, Copy)]
pub(super) struct Half;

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
    unsafe fn encode(&self, x: Floats, to: &mut [__m256i; 4]) {
        let codes = each!(i in [0, 1, 2, 3] => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x[i]));
        [to[0], to[1]] = each!(i in [0, 2] => _mm256_set_m128i(codes[i + 1], codes[i]));
    }
}

/// `bf16`.
#[derive(Clone, Copy)]
pub(super) struct Brain;

impl Brain {
    #[inline(always)]
    unsafe fn widen(codes: [__m256i; 2]) -> Floats {
        let ([a, b], zero) = (each!(i in [0, 1] => swap_middle(codes[i])), _mm256_setzero_si256());
        let (low, high) = (
            each!(x in [a, b] => _mm256_unpacklo_epi16(zero, x)),
            each!(x in [a, b] => _mm256_unpackhi_epi16(zero, x)),
        );
        each!(x in [low[0], high[0], low[1], high[1]] => _mm256_castsi256_ps(x))
    }
}

impl Decode for Brain {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        Self::widen(each!(i in [0, 1] => _mm256_loadu_si256(from.add(i))))
    }
}

impl Encode for Brain {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn encode(&self, mut x: Floats, to: &mut [__m256i; 4]) {
        if let Some(nans) = find_nans(x) {
            x = each!(i in [0, 1, 2, 3] => _mm256_blendv_ps(x[i], _mm256_castsi256_ps(words(0x7fc0_0000)), nans[i]));
        }
        let codes = each!(i in [0, 1, 2, 3] => {
            let bits = _mm256_castps_si256(x[i]);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), words(1));
            _mm256_srli_epi32::<16>(_mm256_add_epi32(_mm256_add_epi32(bits, words(0x7fff)), odd))
        });
        [to[0], to[1]] = each!(i in [0, 2] => swap_middle(_mm256_packus_epi32(codes[i], codes[i + 1])));
    }
}

/// `u8`, or `i8` if it has a sign bit.
#[derive(Clone, Copy)]
pub(super) struct Byte {
    pub sign: u32,
}

impl Decode for Byte {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        each!(i in [0, 1, 2, 3] => {
            let codes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast::<u64>().add(i).cast()));
            _mm256_cvtepi32_ps(_mm256_sub_epi32(_mm256_xor_si256(codes, words(self.sign)), words(self.sign)))
        })
    }
}

/// A 64-bit type.
pub(super) trait Doubles: Copy {
    /// Eight elements, exactly or rounded to odd.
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

/// The integer work is done on eight upper and eight lower words at a time.
impl Doubles for Long {
    #[inline(always)]
    unsafe fn doubles(&self, from: *const __m256i) -> [__m256d; 2] {
        let (sign, offset) = (words((self.sign >> 32) as u32), _mm256_set1_pd(self.offset()));
        let [low_unit, high_unit] = each!(x in [Self::LOW_UNIT, Self::HIGH_UNIT] => words((x.to_bits() >> 32) as u32));
        let [a, b] = each!(i in [0, 1] => _mm256_loadu_ps(from.add(i).cast()));
        let low = _mm256_castps_si256(_mm256_shuffle_ps::<0b10_00_10_00>(a, b));
        let high = _mm256_castps_si256(_mm256_shuffle_ps::<0b11_01_11_01>(a, b));
        let excess = _mm256_srli_epi32::<21>(_mm256_add_epi32(high, _mm256_srli_epi32::<11>(sign)));
        let mask = _mm256_sign_epi32(words(0x7ff), excess);
        let low = _mm256_andnot_si256(mask, _mm256_or_si256(low, _mm256_add_epi32(_mm256_and_si256(low, mask), mask)));
        let high = _mm256_xor_si256(high, sign);
        let lows = [_mm256_unpacklo_epi32(low, low_unit), _mm256_unpackhi_epi32(low, low_unit)];
        let highs = [_mm256_unpacklo_epi32(high, high_unit), _mm256_unpackhi_epi32(high, high_unit)];
        let highs = each!(i in [0, 1] => _mm256_sub_pd(_mm256_castsi256_pd(highs[i]), offset));
        each!(i in [0, 1] => _mm256_add_pd(highs[i], _mm256_castsi256_pd(lows[i])))
    }
}

/// Rounds to nearest-even, or with `ODD` to odd, on the way to a float narrower than `f32`.
#[derive(Clone, Copy)]
pub(super) struct Narrowed<D, const ODD: bool>(pub D);

impl<D: Doubles, const ODD: bool> Decode for Narrowed<D, ODD> {
    const SIZE: usize = 8;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        let low_mask = _mm256_set1_epi64x(if ODD { (1 << 40) - 1 } else { 0 });
        each!(i in [0, 2, 4, 6] => {
            let doubles = self.0.doubles(from.add(i));
            let [first, second] = each!(j in [0, 1] => {
                let bits = _mm256_castpd_si256(doubles[j]);
                let sticky = _mm256_or_si256(bits, _mm256_add_epi64(_mm256_and_si256(bits, low_mask), low_mask));
                _mm256_cvtpd_ps(_mm256_castsi256_pd(_mm256_andnot_si256(low_mask, sticky)))
            });
            _mm256_set_m128(second, first)
        })
    }
}

/// To a byte-sized integer.
impl Encode for Truncator<f32> {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn encode(&self, x: Floats, to: &mut [__m256i; 4]) {
        let (least, greatest) = (_mm256_set1_ps(self.least), _mm256_set1_ps(self.greatest));
        // NaN survives the clamp and converts to `i32::MIN`, whose low byte is zero.
        let whole =
            each!(i in [0, 1, 2, 3] => _mm256_cvttps_epi32(_mm256_min_ps(greatest, _mm256_max_ps(least, x[i]))));
        let [low, high] = each!(i in [0, 2] => _mm256_and_si256(_mm256_packs_epi32(whole[i], whole[i + 1]), halves(self.mask as u32)));
        to[0] = order_bytes(_mm256_packus_epi16(low, high));
    }
}

/// To a minifloat.
impl Encode for Encoder {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn encode(&self, x: Floats, to: &mut [__m256i; 4]) {
        // The sum's upper half holds its exponent, and its lower half the count of steps. Starting that count below
        // zero takes the bias off, so one multiply-add of the halves gives the code, scaled by 2^`spare`.
        let bias = (self.least_normal + (self.dropped << 23)) >> self.dropped;
        let (magic, spare) = (words((self.dropped << 23) + 0x1_0000 - bias), self.dropped - 16);
        let scaled = each!(i in [0, 1, 2, 3] => {
            let magnitude = _mm256_min_epi32(_mm256_and_si256(_mm256_castps_si256(x[i]), words(0x7fff_ffff)), words(self.limit));
            let binade = _mm256_max_epi32(_mm256_and_si256(magnitude, words(0x7f80_0000)), words(self.least_normal));
            let sum = _mm256_add_ps(_mm256_castsi256_ps(magnitude), _mm256_castsi256_ps(_mm256_add_epi32(binade, magic)));
            _mm256_madd_epi16(_mm256_castps_si256(sum), words(1 << 16 | 1 << spare))
        });
        let [low, high] = each!(i in [0, 2] => _mm256_srl_epi16(_mm256_packs_epi32(scaled[i], scaled[i + 1]), _mm_cvtsi32_si128(spare as i32)));
        let magnitudes = _mm256_packus_epi16(low, high);
        let signs = _mm256_and_si256(_mm256_cmpgt_epi8(_mm256_setzero_si256(), pack_signs(x)), bytes(self.sign_bit));
        let takes_sign = _mm256_cmpgt_epi8(magnitudes, bytes(self.least_signed.wrapping_sub(1)));
        let mut codes = _mm256_or_si256(magnitudes, _mm256_and_si256(signs, takes_sign));
        if let Some(nans) = find_nans(x) {
            codes = _mm256_blendv_epi8(codes, bytes(self.nan_code), pack_signs(nans));
        }
        to[0] = order_bytes(codes);
    }
}

/// From a minifloat to `bf16`. A normal code takes a shift and an addition, and a table corrects the subnormal ones.
impl Kernel for Decoder {
    const SIZES: [usize; 2] = [1, 2];

    #[inline(always)]
    unsafe fn apply(&self, from: *const __m256i, to: &mut [__m256i; 4]) {
        let codes = swap_middle(_mm256_loadu_si256(from));
        let magnitudes = _mm256_and_si256(codes, bytes(self.sign_bit - 1));
        let sign_shift = _mm_cvtsi32_si128(self.sign_bit.leading_zeros() as i32 - 24);
        let signs = _mm256_and_si256(_mm256_sll_epi16(codes, sign_shift), bytes(0x80));
        // From 8 up, the index has its top bit set and looks up zero.
        let index = _mm256_adds_epu8(magnitudes, bytes(0x78));
        let [low, high] = each!(i in [0, 1] => _mm256_shuffle_epi8(_mm256_set1_epi64x(i64::from_le_bytes(self.bf16_corrections[i])), index));
        let high = _mm256_xor_si256(high, signs);
        // Inverting a byte makes the code of −0 the greatest, so one comparison serves both ways of marking NaN.
        let (tested, inverted, last_finite) =
            if self.lone_nan == self.sign_bit { (0xff, 0xff, 0x7e) } else { (self.sign_bit - 1, 0, self.max_code) };
        let special = _mm256_cmpgt_epi8(
            _mm256_xor_si256(_mm256_and_si256(codes, bytes(tested)), bytes(inverted)),
            bytes(last_finite),
        );
        let (magnitudes, corrections) = (unpack_bytes(magnitudes, _mm256_setzero_si256()), unpack_bytes(low, high));
        [to[0], to[1]] = each!(i in [0, 1] => {
            let shifted = _mm256_sll_epi16(magnitudes[i], _mm_cvtsi32_si128(self.dropped as i32 - 16));
            _mm256_xor_si256(_mm256_add_epi16(shifted, halves(self.rebias >> 16)), corrections[i])
        });
        if _mm256_movemask_epi8(special) != 0 {
            let (special, fill) = (unpack_bytes(special, special), halves(self.special_fill >> 16));
            [to[0], to[1]] = each!(i in [0, 1] => _mm256_or_si256(to[i], _mm256_and_si256(special[i], fill)));
        }
    }
}

impl Decode for Decoder {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        let mut codes = [_mm256_setzero_si256(); 4];
        self.apply(from, &mut codes);
        Brain::widen([codes[0], codes[1]])
    }
}

/// Of `f16` or `bf16`.
impl Kernel for NarrowClip {
    const SIZES: [usize; 2] = [2, 2];

    #[inline(always)]
    unsafe fn apply(&self, from: *const __m256i, to: &mut [__m256i; 4]) {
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
