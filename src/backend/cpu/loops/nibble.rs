//! Rows of 4-bit elements, between two to a byte and one to a byte.
//!
//! The other half of a byte may be another thread's, at the edge of a tile or all along a strided row. So a nibble
//! that is moved alone is moved atomically, and plain accesses touch only bytes whose both halves are in the row.

use super::Window;
use crate::backend::cpu::cast::Stage;
use crate::backend::cpu::simd::{Block, Simd};
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// The byte that holds a row's element, and the element's shift within it.
unsafe fn locate<'a>(row: Window, column: usize) -> (&'a AtomicU8, usize) {
    let element = row.moved([0, 0, column]);
    // SAFETY: the caller names an element, and nobody accesses a shared byte plainly meanwhile.
    (unsafe { AtomicU8::from_ptr(element.address()) }, element.start % 2 * 4)
}

/// The columns that fill whole bytes of the packed row, if both rows are contiguous.
fn paired_columns(packed: Window, bytes: Window, len: usize) -> Range<usize> {
    let head = packed.start % 2;
    if packed.strides[2] == 1 && bytes.strides[2] == 1 { head..len - (len - head) % 2 } else { 0..0 }
}

/// # Safety
/// Both rows must hold `len` elements, at least one.
pub(super) unsafe fn unpack(simd: Simd, from: Window, to: Window, len: usize) {
    let paired = paired_columns(from, to, len);
    // SAFETY: every access is to a column below `len`.
    unsafe {
        if !paired.is_empty() {
            let [pairs, bytes] = [from, to].map(|row| row.moved([0, 0, paired.start]).address());
            Stage::Unpack.run(&Block::unary(simd, pairs, bytes, paired.len() / 2));
        }
        for column in (0..paired.start).chain(paired.end..len) {
            let (byte, shift) = locate(from, column);
            to.moved([0, 0, column]).address().write(byte.load(Relaxed) >> shift & 0xf);
        }
    }
}

/// # Safety
/// As for [`unpack`]. The bytes must be canonical.
pub(super) unsafe fn pack(simd: Simd, from: Window, to: Window, len: usize) {
    let paired = paired_columns(to, from, len);
    // SAFETY: every access is to a column below `len`.
    unsafe {
        if !paired.is_empty() {
            let [bytes, pairs] = [from, to].map(|row| row.moved([0, 0, paired.start]).address());
            Stage::Pack.run(&Block::unary(simd, bytes, pairs, paired.len() / 2));
        }
        for column in (0..paired.start).chain(paired.end..len) {
            let ((byte, shift), value) = (locate(to, column), from.moved([0, 0, column]).address().read());
            byte.fetch_xor((byte.load(Relaxed) ^ value << shift) & 0xf << shift, Relaxed);
        }
    }
}
