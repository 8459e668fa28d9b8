//! AArch64. NEON is part of the target, so both levels share the compiler's loops.

use super::{Block, GROUP, Native, Simd, Streaming, in_groups};
use crate::backend::cpu::cast::Stage;
use core::arch::{aarch64::*, asm};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// The `f16` intrinsics are newer than the oldest supported Rust, hence the assembly.
///
/// # Safety
/// Both must hold `len` elements, a multiple of 8.
unsafe fn f16_to_f32(from: *const u16, to: *mut f32, len: usize) {
    for at in (0..len).step_by(8) {
        // SAFETY: the eight lie below `len`, and the assembly only converts registers.
        unsafe {
            let (low, high);
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) vld1q_u16(from.add(at)),
                low = out(vreg) low,
                high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
            vst1q_f32_x2(to.add(at), float32x4x2_t(low, high));
        }
    }
}

/// # Safety
/// As above.
unsafe fn f32_to_f16(from: *const f32, to: *mut u16, len: usize) {
    for at in (0..len).step_by(8) {
        // SAFETY: as above.
        unsafe {
            let halves;
            asm!(
                "fcvtn {halves:v}.4h, {low:v}.4s",
                "fcvtn2 {halves:v}.8h, {high:v}.4s",
                low = in(vreg) vld1q_f32(from.add(at)),
                high = in(vreg) vld1q_f32(from.add(at + 4)),
                halves = out(vreg) halves,
                options(pure, nomem, nostack),
            );
            vst1q_u16(to.add(at), halves);
        }
    }
}

impl Native for Simd {
    #[inline]
    unsafe fn convert(self, stages: &[Stage], block: &Block, _: Option<Streaming>) -> bool {
        // SAFETY: the caller vouches for the block, and `in_groups` gives whole groups.
        unsafe {
            match (self.0, stages) {
                (Level::Neon, [Stage::F16ToF32]) => {
                    in_groups(block, [2, 4], None, &|from, to, groups, _| {
                        f16_to_f32(from.cast(), to.cast(), groups * GROUP)
                    });
                }
                (Level::Neon, [Stage::F32ToF16]) => {
                    in_groups(block, [4, 2], None, &|from, to, groups, _| {
                        f32_to_f16(from.cast(), to.cast(), groups * GROUP)
                    });
                }
                _ => return false,
            }
        }
        true
    }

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
