//! Blocks of stochastic rounding's noise.

use super::cast::Register;
use super::simd::Simd;
use crate::scalar::noise_group;

/// The noise at `len` positions from `start` on, which may wrap around. Returns where in the register it begins.
///
/// # Safety
/// `out` must point to a [`Register`], and `len` be at most `MAX_BLOCK_LEN`.
pub(crate) unsafe fn consecutive(simd: Simd, seed: u64, start: u64, len: usize, out: *mut Register) -> *const u8 {
    let (first, skipped) = (start / 8, start as usize % 8);
    // SAFETY: a register has room for far more than `len` and two partial groups.
    unsafe {
        simd.fill(
            out.cast::<[u64; 2]>(),
            (skipped + len).div_ceil(8),
            #[inline(always)]
            move |index| {
                let [low, high] = halves(seed, first.wrapping_add(index as u64) & u64::MAX >> 3);
                [in_memory_order(low), in_memory_order(high)]
            },
        );
        out.cast::<u16>().add(skipped).cast()
    }
}

/// The noise at `offset` plus each of `len` positions. Returns where in the register it begins.
///
/// # Safety
/// As above, and `positions` must lie outside the register.
#[cfg(feature = "std")]
pub(crate) unsafe fn at(simd: Simd, seed: u64, offset: u64, positions: &[u64], out: *mut Register) -> *const u8 {
    let first = positions.first().copied().unwrap_or(0);
    let mut strays = [0];
    simd.vectorise(
        &mut strays,
        #[inline(always)]
        move |strays| {
            strays[0] =
                positions.iter().enumerate().fold(0, |any, (index, at)| any | at ^ first.wrapping_add(index as u64));
        },
    );
    // SAFETY: passed on from the caller.
    unsafe {
        if strays == [0] {
            return consecutive(simd, seed, offset.wrapping_add(first), positions.len(), out);
        }
        let block = super::simd::Block::unary(simd, positions.as_ptr().cast(), out.cast(), positions.len());
        super::simd::map!(block, |position: u64| {
            let position = position.wrapping_add(offset);
            let [low, high] = halves(seed, position / 8);
            ((if position & 4 == 0 { low } else { high }) >> (position % 4 * 16)) as u16
        });
    }
    out.cast()
}

/// Four positions to a word, the first in its low bits.
#[inline(always)]
fn halves(seed: u64, group: u64) -> [u64; 2] {
    let [a, b, c, d] = noise_group(seed, group);
    [u64::from(a) | u64::from(b) << 32, u64::from(c) | u64::from(d) << 32]
}

#[inline(always)]
fn in_memory_order(word: u64) -> u64 {
    let quarters = [word as u16, (word >> 16) as u16, (word >> 32) as u16, (word >> 48) as u16];
    if cfg!(target_endian = "little") { word } else { bytemuck::cast(quarters) }
}
