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
    /// The element address and the length of what may be read around the operand: its whole buffer in a box, and the
    /// buffer's whole chunks in ragged rows. Other loops leave them zero.
    pub readable_start: ffi::c_ulonglong,
    pub readable_len: ffi::c_ulonglong,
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
    /// The same, with the lines at which threads stand idle.
    pub walk: Divisor,
    pub rank: ffi::c_uint,
    /// The columns of a tile.
    pub width: ffi::c_uint,
    pub columns: ffi::c_uint,
    pub lines: ffi::c_uint,
}
/// Every axis of the box tile counts boxes. The addresses within one differ by less than 2^30.
#[repr(C)]
#[derive(Copy, Clone)]
pub struct Box {
    /// The neighbouring lanes that take consecutive chunks of a line. The next take those of the next line.
    pub abreast: Divisor,
    /// In one round: the chunks of a line, and the lanes that all lines take, with the idle ones.
    pub chunks: ffi::c_uint,
    pub lanes: ffi::c_uint,
    /// How far each lane moves from one round to the next: along the fastest axis of the lines, or along the columns.
    pub lines_in_round: ffi::c_uint,
    pub columns_in_round: ffi::c_uint,
    /// These low bits of a lane's line change places with those two above them, which moves a warp's lines apart.
    pub line_exchange: ffi::c_uint,
    /// What a line's chunks cover in all rounds.
    pub columns: ffi::c_uint,
    pub rank: ffi::c_uint,
    /// The slowest axis of the columns, and the columns for each of its indices. The axes before it are whole.
    pub top: ffi::c_uint,
    pub columns_in_slice: ffi::c_uint,
    /// The columns before a box's own. The origins are early by as much.
    pub halo: ffi::c_uint,
    /// The elements in a sector of the outputs, less one.
    pub sector_mask: ffi::c_uint,
    /// Where the legs of the columns end, and those of the lines.
    pub column_legs: ffi::c_uint,
    pub legs: ffi::c_uint,
    pub unused: ffi::c_uint,
}
/// A box along one axis.
#[repr(C)]
#[repr(align(8))]
#[derive(Copy, Clone)]
pub struct Extent {
    /// From one box to the next.
    pub step: ffi::c_uint,
    pub with_halo: ffi::c_uint,
    /// Of the whole axis, with the halo.
    pub len: ffi::c_uint,
    pub unused: ffi::c_uint,
}
/// An axis of a box, as a part of an index.
#[repr(C)]
#[derive(Copy, Clone)]
pub struct Leg {
    pub extent: Divisor,
    pub axis: ffi::c_uint,
    /// Of the columns only: `mulhi(column, reciprocal)` counts how often the axes before this one have wrapped around.
    pub reciprocal: ffi::c_uint,
}
/// An operand's part of a box in shared memory. See `BoxStage` in box_stage.cuh.
#[repr(C)]
#[derive(Copy, Clone)]
pub struct Stage {
    /// The aligned chunks that a row may touch.
    pub chunks: Divisor,
    /// The same of all rows at one index of their slowest axis.
    pub chunks_in_slice: ffi::c_uint,
    pub row_legs: ffi::c_uint,
    /// From the box's corner to the lowest address of its first row, in elements.
    pub lowest: ffi::c_int,
    /// A row is `span + top_stride * the box's extent along axis top` elements long.
    pub span: ffi::c_int,
    pub top: ffi::c_uint,
    pub top_stride: ffi::c_uint,
    /// Its slots.
    pub start: ffi::c_uint,
    pub size: ffi::c_uint,
    /// The slot of the box's corner, less `Box::columns_in_round` columns, if the first row starts on a chunk.
    pub corner: ffi::c_uint,
    pub swizzle_shift: ffi::c_uint,
    pub swizzle_mask: ffi::c_uint,
    /// Every so many columns are contiguous and aligned: a power of two.
    pub grain: ffi::c_uint,
    /// Where the legs of the columns end that may wrap within a chunk, and all that matter to this operand.
    pub wrapping_legs: ffi::c_uint,
    pub column_legs: ffi::c_uint,
}
/// Every axis of the gather loop counts elements.
#[repr(C)]
#[repr(align(8))]
#[derive(Copy, Clone)]
pub struct Gather {
    pub rank: ffi::c_uint,
    pub len: ffi::c_uint,
}
/// The axes that the grouped loop has room for.
pub const GROUPED_AXES: ffi::c_uint = 5;
/// The grouped loop cuts axes 0 and 1 into boxes, and each box into segments. A team of threads takes each of those.
#[repr(C)]
#[derive(Copy, Clone)]
pub struct Groups {
    /// Is added to the number of each element in its group.
    pub first_index: ffi::c_ulonglong,
    /// A bit for each track that is made of aligned chunks along axis 0.
    pub as_chunks: ffi::c_ulonglong,
    /// Its threads: a power of two, or whole warps.
    pub team: Divisor,
    pub segments: Divisor,
    /// The chunks in a row of a box, and of one that is cut short; or their elements, if chunks run on across rows.
    pub across: Divisor,
    pub across_last: Divisor,
    /// The boxes along axes 0 and 1, and the lengths of the others.
    pub counts: [Divisor; 5usize],
    pub rank: ffi::c_uint,
    /// The teams in all, and in a block.
    pub units: ffi::c_uint,
    pub teams: ffi::c_uint,
    /// The threads of a team in one warp.
    pub lanes: ffi::c_uint,
    pub rounds: ffi::c_uint,
    /// In chunks, or in rows if groups run down the columns.
    pub segment_len: ffi::c_uint,
    pub columns: ffi::c_uint,
    pub rows: ffi::c_uint,
    /// Of a box.
    pub width: ffi::c_uint,
    pub height: ffi::c_uint,
    /// How a 4-bit element is stored by itself: if the remainder of its address by 2 is this, or if this is 2, always
    /// and by atomic operations on its word.
    pub nibbles: ffi::c_uint,
    pub unused: ffi::c_uint,
}
/// A `Divisor` that gives only quotients. All zeros divide by 1.
#[repr(C)]
#[repr(align(8))]
#[derive(Copy, Clone)]
pub struct Reciprocal {
    pub multiplier: ffi::c_uint,
    pub shift: ffi::c_uint,
}
/// A track of the grouped loop: `Map` in src/plan/groups.rs.
#[repr(C)]
#[derive(Copy, Clone)]
pub struct Map {
    pub origin: ffi::c_ulonglong,
    pub segment_stride: ffi::c_longlong,
    pub strides: [ffi::c_longlong; 5usize],
    pub blocks: [Reciprocal; 5usize],
}
/// `Swizzle` in src/plan/groups.rs.
#[repr(C)]
#[derive(Copy, Clone)]
pub struct Swizzle {
    pub origin: ffi::c_ulonglong,
    pub strides: [ffi::c_longlong; 5usize],
    pub shift: ffi::c_uint,
    pub column_mask: ffi::c_uint,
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
