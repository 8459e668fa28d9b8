//! The floats of 8 bits or fewer.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, FMA and a whole group")]

use super::group::*;
use super::vector::Vector;
use crate::backend::cpu::cast::Encoder;
use crate::dtype::{DType, Specials};
use crate::scalar::{Conversion, cast_bits};
use core::arch::x86_64::*;

/// Evaluates `$body` with the constant `$name` equal to `$dtype`, which is a signed minifloat.
macro_rules! with_minifloat {
    ($dtype:expr, $name:ident => $body:expr) => {
        with_minifloat!($dtype, $name => $body; F8E4M3 F8E5M2 F8E4M3Fnuz F8E5M2Fnuz F6E2M3 F6E3M2 F4E2M1)
    };
    ($dtype:expr, $name:ident => $body:expr; $($variant:ident)+) => {
        match $dtype {
            $(DType::$variant => {
                const $name: DType = DType::$variant;
                $body
            })+
            other => unreachable!("{other} is no signed minifloat"),
        }
    };
}
#[cfg(feature = "std")]
pub(crate) use with_minifloat;

/// An [`Encoder`]'s constants, each as a word that a load can broadcast.
#[derive(Clone, Copy)]
pub(crate) struct Narrower {
    least_normal: u32,
    magic: u32,
    weights: u32,
    pub spare: u32,
    pub overflowed: u32,
    pub sign_bit: u32,
    pub nan_code: u8,
    pub has_negative_zero: bool,
}

impl Narrower {
    #[inline]
    pub fn new(encoder: Encoder) -> Self {
        const IN_EACH_BYTE: u32 = 0x0101_0101;
        let Encoder { dropped, least_normal, .. } = encoder;
        // The sum's upper half holds its exponent, and its lower half the count of steps. Starting that count below
        // zero takes the bias off, so one multiply-add of the halves gives the code, scaled by 2^`spare`.
        let (bias, spare) = ((least_normal + (dropped << 23)) >> dropped, dropped - 16);
        Self {
            least_normal,
            magic: ((127 + dropped) << 23) + 0x1_0000 - bias,
            weights: 1 << 16 | 1 << spare,
            spare,
            overflowed: encoder.overflowed * IN_EACH_BYTE,
            sign_bit: encoder.sign_bit * IN_EACH_BYTE,
            nan_code: encoder.nan_code as u8,
            has_negative_zero: encoder.least_signed == 0,
        }
    }

    /// The codes of the magnitudes, as if the format had no end, times 2^`spare`. Unless the values may be `SIGNED`, only a
    /// NaN may have a sign.
    #[inline(always)]
    pub unsafe fn scaled<V: Vector, const SIGNED: bool>(&self, x: V) -> V {
        let binade = V::max_words(V::and(x, V::splat(0x7f80_0000)), V::splat(self.least_normal));
        let sum = V::mul_add(binade, V::splat(self.magic), if SIGNED { V::abs(x) } else { x });
        V::dot_halves(sum, V::splat(self.weights))
    }

    /// Those codes up to 255, after two steps of packing. A NaN whose lower half is zero gives 255.
    #[inline(always)]
    pub unsafe fn count<const SIGNED: bool>(&self, x: Floats) -> __m256i {
        let scaled = each!(i in [0, 1, 2, 3] => _mm256_castps_si256(self.scaled::<_, SIGNED>(x[i])));
        let [low, high] = each!(i in [0, 2] => _mm256_srl_epi16(_mm256_packs_epi32(scaled[i], scaled[i + 1]), _mm_cvtsi32_si128(self.spare as i32)));
        _mm256_packus_epi16(low, high)
    }
}

impl Encode for Narrower {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn encode(&self, x: Floats, to: &mut Results) {
        #[expect(clippy::manual_map, reason = "a closure would hide the intrinsics behind a call")]
        let nans = if let Some(nans) = find_nans(x) { Some(pack_signs(nans)) } else { None };
        let signs = pack_signs(x);
        let magnitudes = _mm256_min_epu8(self.count::<true>(x), words(self.overflowed));
        let sign_bits = _mm256_and_si256(_mm256_cmpgt_epi8(words(0), signs), words(self.sign_bit));
        let mut codes = _mm256_or_si256(magnitudes, sign_bits);
        if !self.has_negative_zero {
            // This clears the sign of a zero.
            codes = _mm256_or_si256(magnitudes, _mm256_sign_epi8(sign_bits, magnitudes));
        }
        if let Some(nans) = nans {
            codes = _mm256_blendv_epi8(codes, bytes(self.nan_code.into()), nans);
        }
        to[0] = order_bytes(codes);
    }
}

/// To `f8e8m0`, with this code for values beyond the largest.
#[derive(Clone, Copy)]
pub(crate) struct PowerOfTwo(pub u32);

impl Encode for PowerOfTwo {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn encode(&self, x: Floats, to: &mut Results) {
        let upper = each!(i in [0, 1, 2, 3] => _mm256_srai_epi32::<16>(_mm256_castps_si256(x[i])));
        let [low, high] = each!(i in [0, 2] => {
            let magnitudes = _mm256_and_si256(_mm256_packs_epi32(upper[i], upper[i + 1]), halves(0x7fff));
            let codes = _mm256_srli_epi16::<7>(_mm256_add_epi16(magnitudes, halves(0x40)));
            _mm256_and_si256(codes, _mm256_cmpgt_epi16(magnitudes, halves(0x5f)))
        });
        let mut codes = _mm256_min_epu8(_mm256_packus_epi16(low, high), bytes(self.0));
        if let Some(nans) = find_nans(x) {
            codes = _mm256_or_si256(codes, pack_signs(nans));
        }
        to[0] = order_bytes(codes);
    }
}

/// A 16-entry table for the low bytes of results, and one for their high bytes.
type Table = [[u8; 16]; 2];

/// Widens to `f16` or `bf16` by adding look-ups. A normal code's result is linear in its two nibbles.
///
/// It is copied for each block. Unaligned, one of those stores can straddle two lines, which halves the speed of a
/// loop that streams.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub(crate) struct Widener {
    by_low_nibble: Table,
    /// This part has no low byte.
    by_high_nibble: [u8; 16],
    /// What the first eight magnitudes need besides, from index 8 on.
    subnormal: Table,
    magnitude_mask: u8,
    max_code: u8,
    /// The code of −0 where that is NaN, and otherwise one that `special_fill` cannot harm.
    lone_nan: u8,
    /// The bits to set in a result that is not finite.
    special_fill: u16,
}

impl Widener {
    /// `to` is `f16` or `bf16`.
    pub fn get(from: DType, to: DType) -> &'static Self {
        let both =
            with_minifloat!(from, FROM => const { &[Self::new(FROM, DType::F16), Self::new(FROM, DType::BF16)] });
        &both[usize::from(to == DType::BF16)]
    }

    const fn new(from: DType, to: DType) -> Self {
        let (narrow, wide) = (from.float_format(), to.float_format());
        let (shift, sign_bit) = (wide.mantissa_bits - narrow.mantissa_bits, narrow.sign_bit() as usize);
        let rebias = ((wide.bias - narrow.bias) << wide.mantissa_bits) as u16;
        let (mut by_low_nibble, mut by_high_nibble, mut subnormal) = ([[0; 16]; 2], [0; 16], [[0; 16]; 2]);
        let mut nibble = 0;
        while nibble < 16 {
            let exact = (cast_bits(nibble as u64, from, to, Conversion::default_for(to), 0) as u16).to_le_bytes();
            let normal = ((nibble << shift) as u16).wrapping_add(rebias).to_le_bytes();
            let [low, high] = if from.bits() == 4 { exact } else { normal };
            [by_low_nibble[0][nibble], by_low_nibble[1][nibble]] = [low, high];
            if nibble < 8 {
                subnormal[0][nibble + 8] = exact[0].wrapping_sub(low);
                subnormal[1][nibble + 8] = exact[1].wrapping_sub(high);
            }
            let sign = if nibble << 4 & sign_bit == 0 { 0 } else { 0x80 };
            by_high_nibble[nibble] = ((nibble << 4 & (sign_bit - 1)) << shift >> 8) as u8 | sign;
            nibble += 1;
        }
        Self {
            by_low_nibble,
            by_high_nibble,
            subnormal,
            magnitude_mask: (sign_bit - 1) as u8 | 0xf,
            max_code: if from.format().has_nan() { narrow.max_code() as u8 } else { 0x7f },
            lone_nan: if narrow.has_negative_zero() { 0xff } else { 0x80 },
            special_fill: match narrow.specials {
                Specials::Ieee => wide.max_code() as u16 + 1,
                Specials::NanOnly | Specials::NanForNegativeZero => wide.nan_code() as u16,
                Specials::None => 0,
            },
        }
    }

    /// Gives the first and the second half of each 128-bit lane.
    #[inline(always)]
    pub unsafe fn widen(&self, codes: __m256i) -> [__m256i; 2] {
        #[inline(always)]
        unsafe fn look_up(table: &[u8; 16], index: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), index)
        }
        let magnitudes = _mm256_and_si256(codes, bytes(self.magnitude_mask.into()));
        // From 8 up, this index has its top bit set and looks up zero.
        let small = _mm256_add_epi8(magnitudes, bytes(0x78));
        let [low, high] = each!(i in [0, 1] => _mm256_add_epi8(look_up(&self.by_low_nibble[i], magnitudes), look_up(&self.subnormal[i], small)));
        let high_nibbles = _mm256_and_si256(_mm256_srli_epi16::<4>(codes), bytes(0xf));
        let [mut low, mut high] = [low, _mm256_add_epi8(high, look_up(&self.by_high_nibble, high_nibbles))];
        let is_lone_nan = _mm256_cmpeq_epi8(codes, bytes(self.lone_nan.into()));
        let is_special = _mm256_or_si256(_mm256_cmpgt_epi8(magnitudes, bytes(self.max_code.into())), is_lone_nan);
        if _mm256_movemask_epi8(is_special) != 0 {
            let fill = u32::from(self.special_fill);
            low = _mm256_blendv_epi8(low, _mm256_or_si256(low, bytes(fill)), is_special);
            high = _mm256_blendv_epi8(high, _mm256_or_si256(high, bytes(fill >> 8)), is_special);
        }
        [_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)]
    }
}

impl Kernel for Widener {
    const SIZES: [usize; 2] = [1, 2];

    #[inline(always)]
    unsafe fn apply(&self, from: *const __m256i, to: &mut Results) {
        [to[0], to[1]] = self.widen(swap_middle(_mm256_loadu_si256(from)));
    }
}

/// With the tables for `bf16`.
impl Decode for Widener {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        let codes = _mm256_permutevar8x32_epi32(_mm256_loadu_si256(from), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
        let ([a, b], zero) = (self.widen(codes), _mm256_setzero_si256());
        let (low, high) = (
            each!(x in [a, b] => _mm256_unpacklo_epi16(zero, x)),
            each!(x in [a, b] => _mm256_unpackhi_epi16(zero, x)),
        );
        each!(x in [low[0], high[0], low[1], high[1]] => _mm256_castsi256_ps(x))
    }
}
