//! AArch64. NEON is part of the target, so both levels share the compiler's loops.

use super::{Native, Simd};
use core::arch::{aarch64::*, asm};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Level {
    Portable,
    Neon,
}

impl Level {
    pub const ALL: &[Self] = &[Self::Portable, Self::Neon];

    pub fn is_present(self) -> bool {
        true
    }

    #[cfg(feature = "std")]
    pub fn name(self) -> &'static str {
        ["portable", "neon"][self as usize]
    }
}

impl Native for Simd {
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch neither faults nor changes anything that a program can see.
        unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }

    #[cfg(feature = "std")]
    unsafe fn transpose(self, matrix: &super::Transposition, ahead: &mut super::Lookahead) -> bool {
        // SAFETY: the caller vouches for the memory, and NEON is part of the target.
        self != Self::PORTABLE
            && unsafe { matrix.run::<uint8x16_t, { super::LINE }>(ahead) || matrix.run::<uint8x16_t, 16>(ahead) }
    }
}

#[cfg(feature = "std")]
impl super::transpose::Lanes for uint8x16_t {
    const COUNT: usize = 1;

    #[inline(always)]
    unsafe fn load(from: *const u8, _: isize) -> Self {
        // SAFETY: the caller gives 16 readable bytes.
        unsafe { vld1q_u8(from) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, _: isize) {
        // SAFETY: the caller gives 16 writable bytes.
        unsafe { vst1q_u8(to, self) }
    }

    #[inline(always)]
    unsafe fn zip<const SIZE: usize>(self, other: Self) -> [Self; 2] {
        macro_rules! zip {
            ($view:ident, $low:ident, $high:ident, $bytes:ident) => {
                [$bytes($low($view(self), $view(other))), $bytes($high($view(self), $view(other)))]
            };
        }
        // SAFETY: NEON is part of the target.
        unsafe {
            match SIZE {
                1 => [vzip1q_u8(self, other), vzip2q_u8(self, other)],
                2 => zip!(vreinterpretq_u16_u8, vzip1q_u16, vzip2q_u16, vreinterpretq_u8_u16),
                4 => zip!(vreinterpretq_u32_u8, vzip1q_u32, vzip2q_u32, vreinterpretq_u8_u32),
                _ => zip!(vreinterpretq_u64_u8, vzip1q_u64, vzip2q_u64, vreinterpretq_u8_u64),
            }
        }
    }
}
