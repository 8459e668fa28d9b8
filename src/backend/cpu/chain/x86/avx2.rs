//! A window as eight vectors of AVX2.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, FMA and a whole window")]

use super::step::{Minifloat, Reading, Step, Stretch, for_each_window};
use super::window::*;
use crate::backend::cpu::cast::Truncator;
use crate::backend::cpu::cast::x86::formats::{Bf16, Byte, Half, Single, Truncated};
use crate::backend::cpu::cast::x86::function::Sequence;
use crate::backend::cpu::cast::x86::group::*;
use crate::backend::cpu::cast::x86::minifloat::Narrower;
use crate::backend::cpu::chain::port::SHORTEST_RUN;
use crate::backend::cpu::simd::Ahead;
use core::arch::x86_64::*;

#[derive(Clone, Copy)]
pub(super) struct Avx2([Floats; 2]);

impl Window for Avx2 {
    type Vector = __m256;
    const IS_AVX512: bool = false;

    threaded_code!("avx2,f16c,fma", Avx2([[a, b, c, d], [e, f, g, h]]):
        a "ymm0", b "ymm1", c "ymm2", d "ymm3", e "ymm4", f "ymm5", g "ymm6", h "ymm7": __m256);

    #[inline(always)]
    unsafe fn from_fn(vector: impl Fn(usize) -> __m256) -> Self {
        Self(each!(group in [0, 4] => each!(i in [0, 1, 2, 3] => vector(group + i))))
    }

    #[inline(always)]
    fn vector(&self, number: usize) -> __m256 {
        self.0[number / 4][number % 4]
    }

    #[inline(always)]
    unsafe fn read<const READING: u8>(step: &Step, first: usize) -> Self {
        match const { Reading::ALL[READING as usize] } {
            Reading::F32 => load(&Single, step.elements(first, 4)),
            Reading::F16 => load(&Half, step.elements(first, 2)),
            Reading::Bf16 => load(&Bf16, step.elements(first, 2)),
            Reading::Pairs => load(&Pairs, step.elements(first, 2)),
            Reading::Shared => Self([[_mm256_set1_ps(*step.shared(first)); 4]; 2]),
            Reading::Runs => {
                let [a, b, c, d] =
                    each!(run in [0, 1, 2, 3] => _mm256_set1_ps(*step.shared(first + run * SHORTEST_RUN)));
                Self([[a, a, b, b], [c, c, d, d]])
            }
        }
    }

    #[inline(always)]
    unsafe fn load_minifloat(format: &Minifloat, step: &Step, first: usize) -> Self {
        load_bytes(format.widener, step, first)
    }

    #[inline(always)]
    unsafe fn load_integer(format: Integer, step: &Step, first: usize) -> Self {
        match format {
            Integer { mask: 0xff, sign: 0 } => load(&Byte::<false>, step.elements(first, 1)),
            Integer { mask: 0xff, .. } => load(&Byte::<true>, step.elements(first, 1)),
            _ => load_bytes(&format, step, first),
        }
    }

    /// A sequence needs all the registers for itself.
    #[inline(always)]
    unsafe fn apply<S: Sequence>(self, spare: *mut Self) -> Self {
        #[target_feature(enable = "avx2,f16c,fma")]
        #[inline(never)]
        unsafe fn apply<S: Sequence>(window: &mut Avx2) {
            for group in &mut window.0 {
                *group = S::apply(*group);
            }
        }
        spare.write(self);
        apply::<S>(&mut *spare);
        spare.read()
    }

    /// Each lane stays where it is, so the order does not matter.
    #[inline(always)]
    unsafe fn shortened(self) -> Self {
        Self(each!(x in [self.0[0], self.0[1]] => split_pairs(each!(i in [0, 2] => join_pairs(x[i], x[i + 1])))))
    }

    #[inline(always)]
    unsafe fn tree<const IS_PAIRED: bool>(self, op: impl Fn(__m256, __m256) -> __m256) -> __m256 {
        let [low, high] = each!(x in [self.0[0], self.0[1]] => {
            let pairs = each!(i in [0, 2] => {
                let [a, b] = if IS_PAIRED { [x[i], x[i + 1]] } else { neighbours(x[i], x[i + 1]) };
                op(a, b)
            });
            let [a, b] = neighbours(pairs[0], pairs[1]);
            op(a, b)
        });
        if IS_PAIRED {
            let [a, b] = neighbours(low, high);
            _mm256_castsi256_ps(order_bytes(opaque(_mm256_castps_si256(op(a, b)))))
        } else {
            op(_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high))
        }
    }

    #[inline(always)]
    unsafe fn store_f32(self, step: &Step, first: usize) {
        let vectors = each!(at in [0, 1, 2, 3, 4, 5, 6, 7] => _mm256_castps_si256(self.vector(at)));
        put(vectors, step.elements(first, 4), step.manner);
    }

    #[inline(always)]
    unsafe fn store_f16(self, step: &Step, first: usize) {
        let [low, high] = encoded(&Half, self);
        put([low[0], low[1], high[0], high[1]], step.elements(first, 2), step.manner);
    }

    #[inline(always)]
    unsafe fn store_bf16<const IS_PAIRED: bool>(self, step: &Step, first: usize) {
        let codes = each!(at in [0, 2, 4, 6] => match IS_PAIRED {
            true => join_pairs(self.vector(at), self.vector(at + 1)),
            false => join_in_order(self.vector(at), self.vector(at + 1)),
        });
        put(codes, step.elements(first, 2), step.manner);
    }

    #[inline(always)]
    unsafe fn store_minifloat(self, format: &Narrower, step: &Step, first: usize) {
        store_bytes(format, self, step, first);
    }

    #[inline(always)]
    unsafe fn store_integer(self, format: Truncator, step: &Step, first: usize) {
        store_bytes(&Truncated::<1>(format), self, step, first);
    }
}

#[inline(always)]
unsafe fn load<D: Decode>(format: &D, from: *const u8) -> Avx2 {
    Avx2(each!(group in [0, 1] => format.decode(from.cast::<__m256i>().add(group * D::SIZE))))
}

#[inline(always)]
unsafe fn load_bytes(format: &impl Decode, step: &Step, first: usize) -> Avx2 {
    let Some(from) = step.packed(first) else { return load(format, step.elements(first, 1)) };
    Avx2(each!(group in [0, 1] => {
        let pairs = _mm256_cvtepu8_epi16(_mm_loadu_si128(from.cast::<__m128i>().add(group)));
        format.decode(&_mm256_and_si256(_mm256_or_si256(pairs, _mm256_slli_epi16::<4>(pairs)), bytes(0xf)))
    }))
}

#[inline(always)]
unsafe fn encoded(format: &impl Encode, x: Avx2) -> [Results; 2] {
    let mut results = [[words(0); 8]; 2];
    each!(group in [0, 1] => format.encode(x.0[group], &mut results[group]));
    results
}

#[inline(always)]
unsafe fn store_bytes(format: &impl Encode, x: Avx2, step: &Step, first: usize) {
    let [[low, ..], [high, ..]] = encoded(format, x);
    if let Some(to) = step.packed(first) {
        let [low, high] = each!(codes in [low, high] => _mm256_maddubs_epi16(codes, halves(0x1001)));
        put([swap_middle(_mm256_packus_epi16(low, high))], to, step.manner);
    } else {
        put([low, high], step.elements(first, 1), step.manner);
    }
}

impl Decode for Integer {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        let codes = _mm256_and_si256(_mm256_loadu_si256(from), bytes(self.mask.into()));
        let raised = Byte::<false>.decode(&_mm256_xor_si256(codes, bytes(self.sign.into())));
        each!(i in [0, 1, 2, 3] => _mm256_sub_ps(raised[i], _mm256_set1_ps(self.sign.into())))
    }
}

/// `bf16` for a *paired* window, which has the even ones of each 16 elements in one vector and the odd ones in the next.
/// That needs no shuffle, and neither does the first round of a reduction.
#[derive(Clone, Copy)]
struct Pairs;

#[inline(always)]
unsafe fn split_pairs([a, b]: [__m256i; 2]) -> Floats {
    let [even, odd] = [
        each!(x in [a, b] => _mm256_slli_epi32::<16>(x)),
        each!(x in [a, b] => _mm256_and_si256(x, words(0xffff_0000))),
    ];
    each!(x in [even[0], odd[0], even[1], odd[1]] => _mm256_castsi256_ps(x))
}

impl Decode for Pairs {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        split_pairs(each!(i in [0, 1] => _mm256_loadu_si256(from.add(i))))
    }
}

/// Rounds to `bf16`, given the halves of each `f32`. A NaN must be one in the `kept` half.
#[inline(always)]
unsafe fn round_halves(kept: __m256i, dropped: __m256i) -> __m256i {
    // An even code takes a tie back below the half.
    let carry = _mm256_srli_epi16::<15>(_mm256_subs_epu16(dropped, _mm256_andnot_si256(kept, halves(1))));
    // Saturating, without and then with a sign, keeps the carry from leaving the last NaN of either sign.
    _mm256_max_epi16(_mm256_adds_epu16(kept, carry), kept)
}

/// The `bf16` codes of both vectors' lanes, in turns. See [`round_halves`].
#[inline(always)]
pub(super) unsafe fn join_pairs(even: __m256, odd: __m256) -> __m256i {
    let (even, odd) = (_mm256_castps_si256(even), _mm256_castps_si256(odd));
    let kept = _mm256_blend_epi16::<0b1010_1010>(opaque(_mm256_srli_epi32::<16>(even)), odd);
    round_halves(kept, _mm256_blend_epi16::<0b1010_1010>(even, opaque(_mm256_slli_epi32::<16>(odd))))
}

/// The `bf16` codes of one vector and then the other. See [`round_halves`].
#[inline(always)]
unsafe fn join_in_order(first: __m256, second: __m256) -> __m256i {
    let lower_then_upper =
        opaque(_mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)));
    let [a, b] = each!(x in [first, second] => _mm256_shuffle_epi8(_mm256_castps_si256(x), lower_then_upper));
    swap_middle(round_halves(_mm256_unpackhi_epi64(a, b), _mm256_unpacklo_epi64(a, b)))
}

/// The even lanes of each half of both vectors, and the odd ones.
#[inline(always)]
unsafe fn neighbours(a: __m256, b: __m256) -> [__m256; 2] {
    // The compiler would make horizontal additions of these, which take longer.
    let even = _mm256_castsi256_ps(opaque(_mm256_castps_si256(_mm256_shuffle_ps::<0b10_00_10_00>(a, b))));
    [even, _mm256_shuffle_ps::<0b11_01_11_01>(a, b)]
}
