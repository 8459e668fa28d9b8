//! Generated from `kernels/params.h` by `scripts/generate-params`. Do not edit.

use std::ffi;

/// Division by multiplying: `n / value` is `(mulhi(n, multiplier) + n) >> shift` for any `n` below 2^31.
#[repr(C)]
#[repr(align(8))]
#[derive(Copy, Clone)]
pub struct Divisor {
    pub value: ffi::c_uint,
    pub multiplier: ffi::c_uint,
    pub shift: ffi::c_uint,
    pub unused: ffi::c_uint,
}
/// An operand, or the noise positions of a stochastic cast.
#[repr(C)]
#[derive(Copy, Clone)]
pub struct Track {
    /// The element address at which every coordinate is zero.
    pub origin: ffi::c_ulonglong,
    /// Ragged rows only: the element address of the buffer's first whole chunk.
    pub first_chunk: ffi::c_ulonglong,
    /// Ragged rows only: the elements in the buffer's whole chunks.
    pub chunked_len: ffi::c_ulonglong,
}
/// The flat loops cover elements `start..end` from the origins, at which the outputs are aligned.
#[repr(C)]
#[derive(Copy, Clone)]
pub struct Flat {
    /// Less than a warp's chunks.
    pub start: ffi::c_ulonglong,
    pub end: ffi::c_ulonglong,
    /// A range of whole chunks, which may be empty. At most two chunks lie before it, and two after.
    pub body_start: ffi::c_ulonglong,
    pub body_end: ffi::c_ulonglong,
    /// The blocks that do the body. If any chunks lie outside it, one more block follows for them.
    pub tiles: ffi::c_ulonglong,
}
/// Axis 0 of the row loops counts the chunks of a row, from the first output's last aligned address before it.
#[repr(C)]
#[repr(align(8))]
#[derive(Copy, Clone)]
pub struct Rows {
    pub rank: ffi::c_uint,
    /// In all rows together.
    pub chunks: ffi::c_uint,
    /// The elements in a row.
    pub len: ffi::c_uint,
    pub unused: ffi::c_uint,
}
/// Axis 0 of the tiled loops counts tiles across the columns, and axis 1 down the lines. Strides are per element,
/// and the addresses within a tile differ by less than 2^31.
#[repr(C)]
#[derive(Copy, Clone)]
pub struct Tiled {
    /// The lines of a tile.
    pub height: Divisor,
    /// How threads share a tile: its height with the idle lines if the loop is wide, and otherwise its width.
    pub walk: Divisor,
    pub rank: ffi::c_uint,
    /// The columns of a tile.
    pub width: ffi::c_uint,
    pub columns: ffi::c_uint,
    pub lines: ffi::c_uint,
    /// If the loop is not wide, the slots from one column to the next in shared memory.
    pub pitch: ffi::c_uint,
    pub unused: ffi::c_uint,
}
/// Every axis of the gather loop counts elements.
#[repr(C)]
#[repr(align(8))]
#[derive(Copy, Clone)]
pub struct Gather {
    pub rank: ffi::c_uint,
    pub len: ffi::c_uint,
}
/// The scalars of the general kernel: a cast and perhaps a clip, on types that are known at run time.
#[repr(C)]
#[derive(Copy, Clone)]
pub struct General {
    pub seed: ffi::c_ulonglong,
    pub offset: ffi::c_ulonglong,
    /// Bit patterns.
    pub min: ffi::c_ulonglong,
    pub max: ffi::c_ulonglong,
    /// The values of `castiron::DType`, `Round` and `Overflow`.
    pub from: ffi::c_uchar,
    pub to: ffi::c_uchar,
    pub round: ffi::c_uchar,
    pub overflow: ffi::c_uchar,
    /// The room that an element takes in memory.
    pub from_bits: ffi::c_uchar,
    pub to_bits: ffi::c_uchar,
    /// 0 or 1.
    pub is_stochastic: ffi::c_uchar,
    /// 1 to clip before the cast, 2 to clip after it, and 0 not to clip.
    pub clip_step: ffi::c_uchar,
}
