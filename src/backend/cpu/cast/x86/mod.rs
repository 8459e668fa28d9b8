//! The common casts and clips as single AVX2 loops, which decode 32 elements to `f32`, adjust them and encode them.
//!
//! The compiler narrows lanes one vector at a time, and cannot prefetch or stream from within its loops. That costs
//! these pairs a third to a half of the speed of memory.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, FMA and a whole group")]

pub(crate) mod formats;
#[cfg(feature = "std")]
pub(crate) mod function;
pub(crate) mod group;
pub(crate) mod minifloat;
pub(crate) mod vector;
mod wide;

use super::Stage;
use super::groups::{GROUP, in_groups};
use crate::backend::cpu::simd::{Block, LINE, Streaming};
use crate::dtype::DType;
use core::{arch::x86_64::*, hint::black_box, mem::MaybeUninit};
use formats::{Bf16, Byte, Half, Packed, Single, Truncated, Verbatim, Word};
use group::{Decode, Encode, Floats, Kernel, Results, each};
use minifloat::{Narrower, PowerOfTwo, Widener};
use wide::{ALL_DIGITS, Capped, Double, DoubleToLong, DoubleToWord, FEW_DIGITS, Narrowed, UPPER_WORD};

/// # Safety
/// The promises of [`Block`], for these stages' types.
#[inline]
pub(super) unsafe fn convert(stages: &[Stage], block: &Block, streaming: Option<Streaming>) -> bool {
    #[cfg(feature = "std")]
    if let [Stage::Function(op)] = *stages {
        // With AVX-512 the compiler's loop is twice as wide, and a sequence is limited by arithmetic.
        return block.simd.is_avx2() && function::run_block(op, block, streaming);
    }
    block.simd.has_avx2() && decode_any(stages, block, streaming)
}

unsafe fn decode_any(stages: &[Stage], block: &Block, streaming: Option<Streaming>) -> bool {
    match *stages {
        [] => run(&Verbatim, block, streaming),
        [Stage::Pack] => run(&Packed(Verbatim), block, streaming),
        [Stage::NarrowClip { size: 2, ref clip }] => run(clip, block, streaming),
        [Stage::MinifloatToF32(dtype), Stage::F32ToF16] => run(Widener::get(dtype, DType::F16), block, streaming),
        [Stage::MinifloatToBf16(dtype)] => run(Widener::get(dtype, DType::BF16), block, streaming),
        [Stage::MinifloatToF32(dtype), ref rest @ ..] => {
            then_encode(*Widener::get(dtype, DType::BF16), rest, block, streaming)
        }
        [Stage::F16ToF32, ref rest @ ..] => then_encode(Half, rest, block, streaming),
        [Stage::Bf16ToF32, ref rest @ ..] => then_encode(Bf16, rest, block, streaming),
        [Stage::IntToF32(DType::I8), ref rest @ ..] => then_encode(Byte::<true>, rest, block, streaming),
        [Stage::IntToF32(DType::U8), ref rest @ ..] => then_encode(Byte::<false>, rest, block, streaming),
        [Stage::F64ToF32] => run(&Through(Narrowed::<_, ALL_DIGITS>(Double), Single), block, streaming),
        [Stage::F64ToInt { signed }] => run(&DoubleToWord(signed), block, streaming),
        [Stage::F64ToLong(long)] => run(&DoubleToLong(long), block, streaming),
        [Stage::F64ToOddF32, ref rest @ ..] => encode_any(Narrowed::<_, UPPER_WORD>(Double), rest, block, streaming),
        [Stage::F64ToCoarseF32, ref rest @ ..] => {
            encode_in_range(Narrowed::<_, FEW_DIGITS>(Double), rest, block, streaming)
        }
        // In the cache, the scalar instruction for `i64` is faster.
        [Stage::LongToF32(long)] if long.sign == 0 || streaming.is_some() => {
            run(&Through(Narrowed::<_, ALL_DIGITS>(long), Single), block, streaming)
        }
        [Stage::LongToCappedF32(long), ref rest @ ..] => encode_small(Capped(long), rest, block, streaming),
        [Stage::LongToOddF32(long), ref rest @ ..] => {
            encode_in_range(Narrowed::<_, UPPER_WORD>(long), rest, block, streaming)
        }
        _ => then_encode(Single, stages, block, streaming),
    }
}

#[inline(always)]
unsafe fn then_encode(decode: impl Decode, mut stages: &[Stage], block: &Block, streaming: Option<Streaming>) -> bool {
    let (mut scale, mut bounds) = (None, None);
    if let [Stage::Scale(factor), ref rest @ ..] = *stages {
        (scale, stages) = (Some(factor), rest);
    }
    if let [Stage::Clip { dtype: DType::F32, bounds: bits }, ref rest @ ..] = *stages {
        (bounds, stages) = (Some(bits.map(|bound| f32::from_bits(bound as u32))), rest);
    }
    // A plain cast gets a loop of its own: branching around the adjustments takes as long as its work.
    if scale.is_none() && bounds.is_none() {
        encode_any(decode, stages, block, streaming)
    } else {
        encode_common(Adjusted { decode, scale, bounds }, stages, block, streaming)
    }
}

#[inline(always)]
unsafe fn encode_any(decode: impl Decode, stages: &[Stage], block: &Block, streaming: Option<Streaming>) -> bool {
    match *stages {
        [Stage::F32ToF64] => run(&Through(decode, Double), block, streaming),
        [Stage::F32ToInt { signed }] => run(&Through(decode, Word(signed)), block, streaming),
        [Stage::F32ToLong(long)] => run(&Through(decode, long), block, streaming),
        [Stage::F32ToNarrowInt { size: 2, truncator }] => {
            run(&Through(decode, Truncated::<2>(truncator)), block, streaming)
        }
        [Stage::F32ToScale { overflowed }] => run(&Through(decode, PowerOfTwo(overflowed)), block, streaming),
        _ => encode_small(decode, stages, block, streaming),
    }
}

#[inline(always)]
unsafe fn encode_small(decode: impl Decode, stages: &[Stage], block: &Block, streaming: Option<Streaming>) -> bool {
    match *stages {
        [Stage::F32ToMinifloat(encoder), Stage::Pack] => {
            run(&Packed(Through(decode, Narrower::new(encoder))), block, streaming)
        }
        [Stage::F32ToNarrowInt { size: 1, truncator }, Stage::Pack] => {
            run(&Packed(Through(decode, Truncated::<1>(truncator))), block, streaming)
        }
        _ => encode_common(decode, stages, block, streaming),
    }
}

/// To the narrow floats that have the range of `f32`.
#[inline(always)]
unsafe fn encode_in_range(decode: impl Decode, stages: &[Stage], block: &Block, streaming: Option<Streaming>) -> bool {
    match *stages {
        [Stage::F32ToBf16] => run(&Through(decode, Bf16), block, streaming),
        [Stage::F32ToScale { overflowed }] => run(&Through(decode, PowerOfTwo(overflowed)), block, streaming),
        _ => false,
    }
}

/// Every pair of a decoder and an encoder is a loop to compile, so only these follow a scale or a clip.
#[inline(always)]
unsafe fn encode_common(decode: impl Decode, stages: &[Stage], block: &Block, streaming: Option<Streaming>) -> bool {
    match *stages {
        [] => run(&Through(decode, Single), block, streaming),
        [Stage::F32ToF16] => run(&Through(decode, Half), block, streaming),
        [Stage::F32ToBf16] => run(&Through(decode, Bf16), block, streaming),
        [Stage::F32ToMinifloat(encoder)] => run(&Through(decode, Narrower::new(encoder)), block, streaming),
        [Stage::F32ToNarrowInt { size: 1, truncator }] => {
            run(&Through(decode, Truncated::<1>(truncator)), block, streaming)
        }
        _ => false,
    }
}

#[inline(always)]
unsafe fn run<K: Kernel>(kernel: &K, block: &Block, streaming: Option<Streaming>) -> bool {
    in_groups(block, K::SIZES, streaming, &|from, to, count, streaming| {
        groups(kernel, from, to.cast(), count, streaming)
    });
    true
}

#[target_feature(enable = "avx2,f16c,fma")]
#[inline(never)]
unsafe fn groups<K: Kernel>(
    &kernel: &K,
    from: *const u8,
    to: *mut __m256i,
    count: usize,
    streaming: Option<Streaming>,
) {
    // This aligns the stack. A spilled vector that straddled two pages would cost more than a short block's work.
    black_box(&mut MaybeUninit::<__m256i>::uninit());
    let [from_size, to_size] = K::SIZES;
    let mut vectors = [_mm256_setzero_si256(); 8];
    // A turn at one front moves four lines on the wider side, and at least a whole one on the other.
    let turn = (8 / from_size.max(to_size)).max(2);
    let mut streamed = 0;
    if let Some(Streaming { prefetch_bytes, fronts }) = streaming {
        // An odd distance keeps the fronts out of each other's cache sets.
        let turns = count / turn / fronts;
        let apart = if fronts > 1 && turns.is_multiple_of(2) { turns.saturating_sub(1) } else { turns } * turn;
        for step in (0..apart).step_by(turn) {
            for first in (0..fronts).map(|front| front * apart + step) {
                let (from, to) = (from.add(first * GROUP * from_size), to.add(first * to_size));
                for line in 0..turn * GROUP * from_size / LINE {
                    _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(prefetch_bytes).wrapping_add(line * LINE).cast());
                }
                for group in 0..turn {
                    kernel.apply(from.add(group * GROUP * from_size).cast(), &mut vectors);
                    for (index, &vector) in vectors[..to_size].iter().enumerate() {
                        _mm256_stream_si256(to.add(group * to_size + index), vector);
                    }
                }
            }
        }
        streamed = fronts * apart;
    }
    for group in streamed..count {
        kernel.apply(from.add(group * GROUP * from_size).cast(), &mut vectors);
        for (index, &vector) in vectors[..to_size].iter().enumerate() {
            _mm256_storeu_si256(to.add(group * to_size + index), vector);
        }
    }
}

#[derive(Clone, Copy)]
struct Through<D, E>(D, E);

impl<D: Decode, E: Encode> Kernel for Through<D, E> {
    const SIZES: [usize; 2] = [D::SIZE, E::SIZE];

    #[inline(always)]
    unsafe fn apply(&self, from: *const __m256i, to: &mut Results) {
        self.1.encode(self.0.decode(from), to);
    }
}

/// Decodes, scales and clips.
#[derive(Clone, Copy)]
struct Adjusted<D> {
    decode: D,
    scale: Option<f32>,
    bounds: Option<[f32; 2]>,
}

impl<D: Decode> Decode for Adjusted<D> {
    const SIZE: usize = D::SIZE;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        let mut x = self.decode.decode(from);
        if let Some(factor) = self.scale {
            x = each!(i in [0, 1, 2, 3] => _mm256_mul_ps(x[i], _mm256_set1_ps(factor)));
        }
        if let Some([min, max]) = self.bounds {
            // These give their second operand unless the first is strictly beyond it, as a clip does.
            x = each!(i in [0, 1, 2, 3] => _mm256_min_ps(_mm256_set1_ps(max), _mm256_max_ps(_mm256_set1_ps(min), x[i])));
        }
        x
    }
}
