//! A window as four vectors of AVX-512, with its `bf16` conversions and byte permutes.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: `avx512bf16` and a whole window")]

use super::step::{Minifloat, Reading, Step, Stretch, for_each_window};
use super::window::*;
use crate::backend::cpu::cast::Truncator;
use crate::backend::cpu::cast::x86::function::Sequence;
use crate::backend::cpu::cast::x86::group::each;
use crate::backend::cpu::cast::x86::minifloat::Narrower;
use crate::backend::cpu::chain::port::SHORTEST_RUN;
use crate::backend::cpu::simd::Ahead;
use crate::dtype::DType;
use crate::scalar::{Conversion, cast_bits};
use core::{arch::x86_64::*, mem::transmute};

#[derive(Clone, Copy)]
pub(super) struct Avx512([__m512; 4]);

/// A vector whose lanes of type `$lane` are `$body` of their numbers.
macro_rules! pattern {
    ($lane:ty, |$index:ident| $body:expr) => {
        const {
            let (mut lanes, mut $index) = ([0; 64 / size_of::<$lane>()], 0);
            while $index < lanes.len() {
                lanes[$index] = $body as $lane;
                $index += 1;
            }
            transmute::<[$lane; 64 / size_of::<$lane>()], __m512i>(lanes)
        }
    };
}

impl Window for Avx512 {
    type Vector = __m512;
    const IS_AVX512: bool = true;

    threaded_code!("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16", Avx512([a, b, c, d]):
        a "zmm0", b "zmm1", c "zmm2", d "zmm3": __m512);

    #[inline(always)]
    unsafe fn from_fn(vector: impl Fn(usize) -> __m512) -> Self {
        Self(each!(i in [0, 1, 2, 3] => vector(i)))
    }

    #[inline(always)]
    fn vector(&self, number: usize) -> __m512 {
        self.0[number]
    }

    #[inline(always)]
    unsafe fn read<const READING: u8>(step: &Step, first: usize) -> Self {
        let halves = step.elements(first, 2).cast::<__m256i>();
        Self(match const { Reading::ALL[READING as usize] } {
            Reading::F32 => step.elements(first, 4).cast::<[__m512; 4]>().read_unaligned(),
            Reading::F16 => each!(i in [0, 1, 2, 3] => _mm512_cvtph_ps(_mm256_loadu_si256(halves.add(i)))),
            Reading::Bf16 | Reading::Pairs => widened(halves.cast::<[__m512i; 2]>().read_unaligned()),
            Reading::Shared => [_mm512_set1_ps(*step.shared(first)); 4],
            Reading::Runs => each!(run in [0, 1, 2, 3] => _mm512_set1_ps(*step.shared(first + run * SHORTEST_RUN))),
        })
    }

    #[inline(always)]
    unsafe fn load_minifloat(format: &Minifloat, step: &Step, first: usize) -> Self {
        let codes = load_bytes(step, first);
        let is_upper = _mm512_movepi8_mask(codes);
        let [low, high] = each!(i in [0, 1] => {
            let table = format.table.0[i].as_ptr().cast::<__m512i>();
            let [lower, upper] = each!(at in [0, 2] => _mm512_permutex2var_epi8(*table.add(at), codes, *table.add(at + 1)));
            _mm512_mask_blend_epi8(is_upper, lower, upper)
        });
        let to_upper_halves = pattern!(u8, |byte| byte / 4 + byte % 2 * 64);
        Self(each!(i in [0, 1, 2, 3] => {
            let places = _mm512_add_epi8(to_upper_halves, _mm512_set1_epi8(16 * i));
            _mm512_castsi512_ps(_mm512_maskz_permutex2var_epi8(0xcccc_cccc_cccc_cccc, low, places, high))
        }))
    }

    #[inline(always)]
    unsafe fn load_integer(Integer { mask, sign }: Integer, step: &Step, first: usize) -> Self {
        let codes = _mm512_and_si512(load_bytes(step, first), _mm512_set1_epi8(mask as i8));
        let raised = _mm512_xor_si512(codes, _mm512_set1_epi8(sign as i8));
        Self(each!(i in [0, 1, 2, 3] => {
            let places = _mm512_add_epi8(pattern!(u8, |byte| byte / 4), _mm512_set1_epi8(16 * i));
            let words = _mm512_maskz_permutexvar_epi8(0x1111_1111_1111_1111, places, raised);
            _mm512_sub_ps(_mm512_cvtepi32_ps(words), _mm512_set1_ps(sign.into()))
        }))
    }

    #[inline(always)]
    unsafe fn apply<S: Sequence>(self, _: *mut Self) -> Self {
        Self(S::apply(self.0))
    }

    #[inline(always)]
    unsafe fn shortened(self) -> Self {
        Self(widened(narrowed(self.0)))
    }

    #[inline(always)]
    unsafe fn tree<const IS_PAIRED: bool>(self, op: impl Fn(__m512, __m512) -> __m512) -> __m512 {
        macro_rules! neighbours {
            ($a:expr, $b:expr) => {
                op(_mm512_shuffle_ps::<0b10_00_10_00>($a, $b), _mm512_shuffle_ps::<0b11_01_11_01>($a, $b))
            };
        }
        let pairs = each!(i in [0, 2] => neighbours!(self.0[i], self.0[i + 1]));
        // Each quarter now has one lane for that quarter of each vector.
        let fours = neighbours!(pairs[0], pairs[1]);
        let earlier = pattern!(u32, |lane| lane % 2 * 8 + lane / 2 % 4);
        let later = pattern!(u32, |lane| lane % 2 * 8 + lane / 2 % 4 + 4);
        op(_mm512_permutexvar_ps(earlier, fours), _mm512_permutexvar_ps(later, fours))
    }

    #[inline(always)]
    unsafe fn store_f32(self, step: &Step, first: usize) {
        put_wide(each!(i in [0, 1, 2, 3] => _mm512_castps_si512(self.0[i])), step.elements(first, 4), step.manner);
    }

    #[inline(always)]
    unsafe fn store_f16(self, step: &Step, first: usize) {
        let codes = each!(i in [0, 1, 2, 3] => _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0[i]));
        put(codes, step.elements(first, 2), step.manner);
    }

    #[inline(always)]
    unsafe fn store_bf16<const IS_PAIRED: bool>(self, step: &Step, first: usize) {
        put_wide(narrowed(self.0), step.elements(first, 2), step.manner);
    }

    #[inline(always)]
    unsafe fn store_minifloat(self, format: &Narrower, step: &Step, first: usize) {
        let Self(x) = self;
        let scaled = each!(i in [0, 1, 2, 3] => _mm512_castps_si512(format.scaled::<_, true>(x[i])));
        let [low, high] = each!(i in [0, 2] => {
            _mm512_srl_epi16(_mm512_packs_epi32(scaled[i], scaled[i + 1]), _mm_cvtsi32_si128(format.spare as i32))
        });
        let magnitudes = _mm512_min_epu8(_mm512_packus_epi16(low, high), _mm512_set1_epi32(format.overflowed as i32));
        let [low, high] =
            each!(i in [0, 2] => _mm512_packs_epi32(_mm512_castps_si512(x[i]), _mm512_castps_si512(x[i + 1])));
        let mut is_negative = _mm512_movepi8_mask(_mm512_packs_epi16(low, high));
        if !format.has_negative_zero {
            is_negative &= _mm512_test_epi8_mask(magnitudes, magnitudes);
        }
        let signs = _mm512_maskz_mov_epi8(is_negative, _mm512_set1_epi32(format.sign_bit as i32));
        let mut codes = order_bytes(_mm512_or_si512(magnitudes, signs));
        if _mm512_cmpunord_ps_mask(x[0], x[1]) | _mm512_cmpunord_ps_mask(x[2], x[3]) != 0 {
            let [a, b, c, d] = each!(i in [0, 1, 2, 3] => u64::from(_mm512_cmpunord_ps_mask(x[i], x[i])) << (16 * i));
            codes = _mm512_mask_set1_epi8(codes, a | b | c | d, format.nan_code as i8);
        }
        store_bytes(codes, step, first);
    }

    #[inline(always)]
    unsafe fn store_integer(self, format: Truncator, step: &Step, first: usize) {
        let (least, greatest) = (_mm512_set1_ps(format.least), _mm512_set1_ps(format.greatest));
        // NaN survives the clamp and converts to `i32::MIN`, whose low bits are zero.
        let whole =
            each!(i in [0, 1, 2, 3] => _mm512_cvttps_epi32(_mm512_min_ps(greatest, _mm512_max_ps(least, self.0[i]))));
        let [low, high] =
            each!(i in [0, 2] => _mm512_permutex2var_epi8(whole[i], pattern!(u8, |byte| 4 * byte), whole[i + 1]));
        let codes = _mm512_mask_blend_epi64(0xf0, low, high);
        store_bytes(_mm512_and_si512(codes, _mm512_set1_epi8(format.mask as i8)), step, first);
    }
}

/// For each byte as a minifloat, the low byte of its `bf16`; and then the high ones.
#[repr(align(64))]
pub(super) struct ByteTable([[u8; 256]; 2]);

impl ByteTable {
    pub const fn new(from: DType) -> Self {
        let (mut bytes, mut code) = ([[0; 256]; 2], 0);
        while code < 256 {
            let wide =
                cast_bits(from.canonical(code as u64), from, DType::BF16, Conversion::default_for(DType::BF16), 0);
            [bytes[0][code], bytes[1][code]] = (wide as u16).to_le_bytes();
            code += 1;
        }
        Self(bytes)
    }
}

#[inline(always)]
unsafe fn widened(codes: [__m512i; 2]) -> [__m512; 4] {
    let places = [pattern!(u16, |half| half / 2), pattern!(u16, |half| 16 + half / 2)];
    each!(i in [0, 1, 2, 3] => _mm512_castsi512_ps(_mm512_maskz_permutexvar_epi16(0xaaaa_aaaa, places[i % 2], codes[i / 2])))
}

/// The `bf16` codes. The conversion takes a subnormal for zero, so a window that has one is rounded as integers.
#[inline(always)]
unsafe fn narrowed(x: [__m512; 4]) -> [__m512i; 2] {
    const SUBNORMAL: i32 = 0x20;
    let subnormals = each!(i in [0, 1, 2, 3] => _mm512_fpclass_ps_mask::<SUBNORMAL>(x[i]));
    if (subnormals[0] | subnormals[1]) | (subnormals[2] | subnormals[3]) == 0 {
        return each!(i in [0, 2] => transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(x[i + 1], x[i])));
    }
    seldom();
    let rounded = each!(i in [0, 1, 2, 3] => {
        let bits = _mm512_castps_si512(x[i]);
        let bias = _mm512_add_epi32(_mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1)), _mm512_set1_epi32(0x7fff));
        _mm512_mask_add_epi32(bits, _mm512_cmpord_ps_mask(x[i], x[i]), bits, bias)
    });
    each!(i in [0, 2] => _mm512_permutex2var_epi16(rounded[i], pattern!(u16, |half| 2 * half + 1), rounded[i + 1]))
}

/// Puts bytes in order after two steps of packing.
#[inline(always)]
unsafe fn order_bytes(codes: __m512i) -> __m512i {
    _mm512_permutexvar_epi32(pattern!(u32, |word| word % 4 * 4 + word / 4), codes)
}

/// A byte for each element. Above the bits of one that was packed, it has any.
#[inline(always)]
unsafe fn load_bytes(step: &Step, first: usize) -> __m512i {
    let Some(from) = step.packed(first) else { return _mm512_loadu_si512(step.elements(first, 1).cast()) };
    let pairs = _mm512_cvtepu8_epi16(_mm256_loadu_si256(from.cast()));
    _mm512_or_si512(pairs, _mm512_slli_epi16::<4>(pairs))
}

#[inline(always)]
unsafe fn store_bytes(codes: __m512i, step: &Step, first: usize) {
    match step.packed(first) {
        Some(to) => {
            put([_mm512_cvtepi16_epi8(_mm512_maddubs_epi16(codes, _mm512_set1_epi16(0x1001)))], to, step.manner)
        }
        None => put_wide([codes], step.elements(first, 1), step.manner),
    }
}

#[inline(always)]
unsafe fn put_wide<const N: usize>(vectors: [__m512i; N], to: *mut u8, manner: Manner) {
    if manner == Manner::Cached {
        return to.cast::<[__m512i; N]>().write_unaligned(vectors);
    }
    for (index, &vector) in vectors.iter().enumerate() {
        put([_mm512_castsi512_si256(vector), _mm512_extracti64x4_epi64::<1>(vector)], to.add(64 * index), manner);
    }
}
