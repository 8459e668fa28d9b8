//! A window in registers: how it is read, rounded, reduced and written.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, FMA and a whole window")]

use crate::backend::cpu::cast::x86::formats::Byte;
use crate::backend::cpu::cast::x86::group::*;
use crate::program::Reducer;
use core::arch::x86_64::*;

pub(super) type Window = [Floats; 2];

/// Evaluates `$body` for each vector of a window, and its number.
macro_rules! map {
    ($window:expr, |$x:ident $(, $index:ident)?| $body:expr) => {{
        let window: Window = $window;
        each!(group in [0usize, 1] => each!(vector in [0usize, 1, 2, 3] => {
            let $x = window[group][vector];
            $(let $index = 4 * group + vector;)?
            $body
        }))
    }};
}
pub(super) use map;

#[inline(always)]
pub(super) unsafe fn load<D: Decode>(format: &D, from: *const u8) -> Window {
    each!(group in [0, 1] => format.decode(from.cast::<__m256i>().add(group * D::SIZE)))
}

/// [`load`] of bytes that hold two elements each.
#[inline(always)]
pub(super) unsafe fn load_packed(format: &impl Decode, from: *const u8) -> Window {
    each!(group in [0, 1] => {
        let pairs = _mm256_cvtepu8_epi16(_mm_loadu_si128(from.cast::<__m128i>().add(group)));
        format.decode(&_mm256_and_si256(_mm256_or_si256(pairs, _mm256_slli_epi16::<4>(pairs)), bytes(0xf)))
    })
}

/// See `Source::Byte`.
#[derive(Clone, Copy)]
pub(super) struct Integer {
    pub mask: u8,
    pub sign: u8,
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
pub(super) struct Pairs;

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
pub(super) unsafe fn join_in_order(first: __m256, second: __m256) -> __m256i {
    let lower_then_upper =
        opaque(_mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)));
    let [a, b] = each!(x in [first, second] => _mm256_shuffle_epi8(_mm256_castps_si256(x), lower_then_upper));
    swap_middle(round_halves(_mm256_unpackhi_epi64(a, b), _mm256_unpacklo_epi64(a, b)))
}

/// To `bf16` and back. Each lane stays where it is, so the order does not matter.
#[inline(always)]
pub(super) unsafe fn shortened(x: Floats) -> Floats {
    split_pairs(each!(i in [0, 2] => join_pairs(x[i], x[i + 1])))
}

/// How a target is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    Cached,
    Streamed,
    StreamedInHalves,
}

#[inline(always)]
pub(super) unsafe fn put<const N: usize>(vectors: [__m256i; N], to: *mut u8, manner: Manner) {
    let to = to.cast::<__m256i>();
    if manner == Manner::Cached {
        for (index, &vector) in vectors.iter().enumerate() {
            to.add(index).write_unaligned(vector);
        }
    } else if manner == Manner::Streamed {
        for (index, &vector) in vectors.iter().enumerate() {
            _mm256_stream_si256(to.add(index), vector);
        }
    } else {
        for (index, &vector) in vectors.iter().enumerate() {
            stream_in_halves(to.add(index), vector);
        }
    }
}

/// Allocators align only to half a vector. The intrinsic for those has the encoding from before AVX, and
/// mixing the two stalls some processors.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn stream_in_halves(to: *mut __m256i, vector: __m256i) {
    core::arch::asm!(
        "vmovntdq [{to}], {low}",
        "vmovntdq [{to} + 16], {high}",
        to = in(reg) to,
        low = in(xmm_reg) _mm256_castsi256_si128(vector),
        high = in(xmm_reg) _mm256_extracti128_si256::<1>(vector),
        options(nostack, preserves_flags),
    );
}

#[inline(always)]
pub(super) unsafe fn magnitude(x: __m256) -> __m256 {
    _mm256_andnot_ps(_mm256_set1_ps(-0.0), x)
}

#[inline(always)]
pub(super) unsafe fn negated(x: __m256) -> __m256 {
    _mm256_xor_ps(_mm256_set1_ps(-0.0), x)
}

/// Where neither is less, the union of their bits prefers −0 and keeps a NaN.
#[inline(always)]
pub(super) unsafe fn minimum(a: __m256, b: __m256) -> __m256 {
    _mm256_or_ps(_mm256_min_ps(a, b), _mm256_min_ps(b, a))
}

/// One lane for each eight elements.
#[inline(always)]
pub(super) unsafe fn reduce<const IS_PAIRED: bool>(reducer: Reducer, x: Window) -> __m256 {
    // Each round combines neighbours, which is the order of a sum.
    macro_rules! tree {
        ($window:expr, |$a:ident, $b:ident| $body:expr) => {{
            let window = $window;
            let [low, high] = each!(x in [window[0], window[1]] => {
                let pairs = each!(i in [0, 2] => {
                    let [$a, $b] = if IS_PAIRED { [x[i], x[i + 1]] } else { neighbours(x[i], x[i + 1]) };
                    $body
                });
                let [$a, $b] = neighbours(pairs[0], pairs[1]);
                $body
            });
            if IS_PAIRED {
                let [$a, $b] = neighbours(low, high);
                _mm256_castsi256_ps(order_bytes(opaque(_mm256_castps_si256($body))))
            } else {
                let ($a, $b) = (_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high));
                $body
            }
        }};
    }
    match reducer {
        Reducer::Sum => tree!(x, |a, b| _mm256_add_ps(a, b)),
        Reducer::Min => tree!(x, |a, b| minimum(a, b)),
        Reducer::Max => negated(tree!(map!(x, |x| negated(x)), |a, b| minimum(a, b))),
        Reducer::Amax => tree!(map!(x, |x| magnitude(x)), |a, b| {
            _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)))
        }),
    }
}

/// The even lanes of each half of both vectors, and the odd ones.
#[inline(always)]
unsafe fn neighbours(a: __m256, b: __m256) -> [__m256; 2] {
    // The compiler would make horizontal additions of these, which take longer.
    let even = _mm256_castsi256_ps(opaque(_mm256_castps_si256(_mm256_shuffle_ps::<0b10_00_10_00>(a, b))));
    [even, _mm256_shuffle_ps::<0b11_01_11_01>(a, b)]
}
