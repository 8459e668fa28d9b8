//! 4-bit elements, between two to a byte and one to a byte.

use super::simd::{Block, Simd, map};

/// # Safety
/// `from` must hold that many `pairs`, and `to` have room for twice as many bytes elsewhere.
pub(super) unsafe fn unpack(simd: Simd, from: *const u8, to: *mut u8, pairs: usize) {
    // SAFETY: passed on from the caller.
    unsafe {
        map!(Block::unary(simd, from, to, pairs), |pair: u8| {
            let pair = u16::from(pair);
            Pair(((pair | pair << 4) & 0x0f0f).to_le())
        });
    }
}

/// # Safety
/// As for [`unpack`], the other way round. The bytes must be canonical.
pub(super) unsafe fn pack(simd: Simd, from: *const u8, to: *mut u8, pairs: usize) {
    // SAFETY: passed on from the caller.
    unsafe {
        map!(Block::unary(simd, from, to, pairs), |pair: Pair| {
            let both = u16::from_le(pair.0);
            (both | both >> 4) as u8
        });
    }
}

/// Two bytes at any address.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Pair(u16);
