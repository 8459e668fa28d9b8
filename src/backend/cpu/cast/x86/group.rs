//! What the hand-written loops are made of: steps on a group of 32 elements. Each mirrors a function in `cast`.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, FMA and a whole group")]

use core::arch::x86_64::*;

pub(crate) type Floats = [__m256; 4];
/// A group's results take as many of these as one result has bytes.
pub(crate) type Results = [__m256i; 8];

/// `array::map` would hide the closure, and the intrinsics in it, behind a call.
macro_rules! each {
    ($index:ident in [$($value:expr),+] => $body:expr) => { [$({ let $index = $value; $body }),+] };
}
pub(crate) use each;

/// Converts one group.
pub(crate) trait Kernel: Copy {
    /// The bytes in a source element and in a result.
    const SIZES: [usize; 2];

    unsafe fn apply(&self, from: *const __m256i, to: &mut Results);
}

pub(crate) trait Decode: Copy {
    const SIZE: usize;
    unsafe fn decode(&self, from: *const __m256i) -> Floats;
}

pub(crate) trait Encode: Copy {
    const SIZE: usize;
    unsafe fn encode(&self, floats: Floats, to: &mut Results);
}

#[inline(always)]
pub(crate) unsafe fn words(value: u32) -> __m256i {
    _mm256_set1_epi32(value as i32)
}

#[inline(always)]
pub(crate) unsafe fn halves(value: u32) -> __m256i {
    _mm256_set1_epi16(value as i16)
}

#[inline(always)]
pub(crate) unsafe fn bytes(value: u32) -> __m256i {
    _mm256_set1_epi8(value as i8)
}

/// Hides a shuffle's pattern from the compiler, which would merge it with the next shuffles into more of them.
#[target_feature(enable = "avx")]
#[inline]
pub(crate) unsafe fn opaque(mut pattern: __m256i) -> __m256i {
    core::arch::asm!("/* {0} */", inout(ymm_reg) pattern, options(pure, nomem, nostack, preserves_flags));
    pattern
}

/// Packing and unpacking work within 128-bit lanes. Swapping the middle quarters makes up for one step of either.
#[inline(always)]
pub(crate) unsafe fn swap_middle(vector: __m256i) -> __m256i {
    _mm256_permute4x64_epi64::<0b11_01_10_00>(vector)
}

/// Puts bytes in order after two steps of packing.
#[inline(always)]
pub(crate) unsafe fn order_bytes(vector: __m256i) -> __m256i {
    _mm256_permutevar8x32_epi32(vector, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
}

/// Keeps each lane's sign, in the order that [`order_bytes`] undoes.
#[inline(always)]
pub(crate) unsafe fn pack_signs(x: Floats) -> __m256i {
    let [low, high] =
        each!(i in [0, 2] => _mm256_packs_epi32(_mm256_castps_si256(x[i]), _mm256_castps_si256(x[i + 1])));
    _mm256_packs_epi16(low, high)
}

/// NaN is rare, so one test of the group is cheaper than treating each lane.
#[inline(always)]
pub(crate) unsafe fn find_nans(x: Floats) -> Option<Floats> {
    let any = _mm256_or_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(x[0], x[1]), _mm256_cmp_ps::<_CMP_UNORD_Q>(x[2], x[3]));
    if _mm256_movemask_ps(any) == 0 {
        None
    } else {
        Some(each!(i in [0, 1, 2, 3] => _mm256_cmp_ps::<_CMP_UNORD_Q>(x[i], x[i])))
    }
}
