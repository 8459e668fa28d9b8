//! x86-64. Both AVX-512 levels widen the compiler's loops and share the hand-written AVX2 kernels. The higher one also
//! has chains of its own.

use super::{LINE, Native, Simd, baseline};
use core::arch::x86_64::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Level {
    Portable,
    Avx2,
    Avx512,
    Avx512Bf16,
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
    pub const ALL: &[Self] = &[Self::Portable, Self::Avx2, Self::Avx512, Self::Avx512Bf16];

    #[inline(always)]
    pub fn is_present(self) -> bool {
        let has_avx2 = || has!("avx2", "f16c", "fma");
        let has_avx512 = || has_avx2() && has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl");
        match self {
            Self::Portable => true,
            Self::Avx2 => has_avx2(),
            Self::Avx512 => has_avx512(),
            Self::Avx512Bf16 => has_avx512() && has!("avx512bf16", "avx512vbmi"),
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
        ["portable", "avx2", "avx512", "avx512bf16"][self as usize]
    }
}

/// # Safety
/// `level` must be present.
#[inline(always)]
pub(super) unsafe fn vectorise<T>(level: Level, out: &mut [T], body: impl FnOnce(&mut [T])) {
    #[target_feature(enable = "avx2,f16c,fma")]
    fn avx2<T>(out: &mut [T], body: impl FnOnce(&mut [T])) {
        body(out);
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl")]
    fn avx512<T>(out: &mut [T], body: impl FnOnce(&mut [T])) {
        body(out);
    }

    // SAFETY: the level has the features that its function enables.
    unsafe {
        match level.fixed() {
            Level::Portable => baseline(out, body),
            Level::Avx2 => avx2(out, body),
            Level::Avx512 | Level::Avx512Bf16 => avx512(out, body),
        }
    }
}

impl Simd {
    /// # Safety
    /// The processor must have AVX2, F16C and FMA.
    pub const unsafe fn avx2() -> Self {
        Self(Level::Avx2)
    }

    /// Whether it has AVX2 and nothing wider.
    #[cfg(feature = "std")]
    pub fn is_avx2(self) -> bool {
        self.0 == Level::Avx2
    }

    /// With the byte permutes of VBMI.
    #[cfg(feature = "std")]
    pub fn has_avx512_bf16(self) -> bool {
        self.0 == Level::Avx512Bf16
    }

    /// With F16C and FMA.
    #[inline(always)]
    pub fn has_avx2(self) -> bool {
        self.0.fixed() != Level::Portable
    }
}

impl Native for Simd {
    fn can_stream(self) -> bool {
        self.has_avx2()
    }

    #[inline]
    unsafe fn stream(self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller vouches for the ranges, and the level for the instructions.
        unsafe { if self.has_avx2() { stream(from, to, bytes) } else { to.copy_from_nonoverlapping(from, bytes) } }
    }

    #[cfg(feature = "std")]
    unsafe fn stream_rows(self, rows: &super::Rows, ahead: &mut [super::Lookahead]) {
        #[target_feature(enable = "avx2")]
        unsafe fn stream_rows(rows: &super::Rows, ahead: &mut [super::Lookahead]) {
            // SAFETY: the caller vouches for the rows.
            rows.for_each(ahead, |from, to, bytes| unsafe { stream(from, to, bytes) });
        }
        // SAFETY: as above, and the level has the instructions.
        unsafe {
            match self.has_avx2() {
                true => stream_rows(rows, ahead),
                false => rows.for_each(ahead, |from, to, bytes| self.stream(from, to, bytes)),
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
    unsafe fn transpose(self, matrix: &super::Transposition, ahead: &mut super::Lookahead) -> bool {
        #[target_feature(enable = "avx2")]
        unsafe fn transpose(matrix: &super::Transposition, ahead: &mut super::Lookahead) -> bool {
            // SAFETY: the caller vouches for the memory.
            unsafe { matrix.run::<__m256i, LINE>(ahead) || matrix.run::<__m128i, 16>(ahead) }
        }
        #[target_feature(enable = "avx2")]
        unsafe fn in_pieces(simd: Simd, matrix: &super::Transposition, ahead: &mut super::Lookahead) -> bool {
            // SAFETY: the caller vouches for the memory.
            unsafe { matrix.run_in_pieces(ahead, |pieces| assert!(simd.transpose_in_cache(pieces))) }
        }
        // SAFETY: as above, and the level has the instructions.
        self.has_avx2() && unsafe { (matrix.is_large() && in_pieces(self, matrix, ahead)) || transpose(matrix, ahead) }
    }

    #[cfg(feature = "std")]
    unsafe fn transpose_in_cache(self, matrix: &super::Transposition) -> bool {
        #[target_feature(enable = "avx2")]
        unsafe fn transpose(matrix: &super::Transposition) -> bool {
            // SAFETY: the caller vouches for the memory.
            unsafe { matrix.run_in_cache::<__m256i>() }
        }
        // SAFETY: as above, and the level has the instructions.
        self.has_avx2() && unsafe { transpose(matrix) }
    }
}

/// Only whole lines are streamed: a part of one would cost more than the read that streaming saves.
#[target_feature(enable = "avx2")]
#[inline]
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
            copy_ends(from, to, head, end..bytes);
        }
    }
}

#[inline(never)]
#[cold]
unsafe fn copy_ends(from: *const u8, to: *mut u8, head: usize, tail: core::ops::Range<usize>) {
    // SAFETY: both are parts of the caller's ranges.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        to.add(tail.start).copy_from_nonoverlapping(from.add(tail.start), tail.len());
    }
}

#[cfg(feature = "std")]
macro_rules! lanes {
    ($vector:ty, $count:literal, |$at:ident, $apart:pat_param, $self:ident| $load:expr, $store:expr, $($size:pat => $low:ident $high:ident),+) => {
        impl super::transpose::Lanes for $vector {
            const COUNT: usize = $count;

            #[inline(always)]
            unsafe fn load($at: *const u8, $apart: isize) -> Self {
                // SAFETY: the caller vouches for the memory and the instruction set.
                unsafe { $load }
            }

            #[inline(always)]
            unsafe fn store($self, $at: *mut u8, $apart: isize) {
                // SAFETY: as above.
                unsafe { $store }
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
lanes!(__m128i, 1, |at, _, self| _mm_loadu_si128(at.cast()), _mm_storeu_si128(at.cast(), self),
    1 => _mm_unpacklo_epi8 _mm_unpackhi_epi8, 2 => _mm_unpacklo_epi16 _mm_unpackhi_epi16,
    4 => _mm_unpacklo_epi32 _mm_unpackhi_epi32, _ => _mm_unpacklo_epi64 _mm_unpackhi_epi64);

#[cfg(feature = "std")]
lanes!(__m256i, 2, |at, apart, self|
    _mm256_loadu2_m128i(at.offset(apart).cast(), at.cast()),
    _mm256_storeu2_m128i(at.offset(apart).cast(), at.cast(), self),
    1 => _mm256_unpacklo_epi8 _mm256_unpackhi_epi8, 2 => _mm256_unpacklo_epi16 _mm256_unpackhi_epi16,
    4 => _mm256_unpacklo_epi32 _mm256_unpackhi_epi32, _ => _mm256_unpacklo_epi64 _mm256_unpackhi_epi64);
