//! Cuts a plan into tiles, which are the work of one thread, those into strips, which are turned at a time, and
//! those into blocks.

use super::{Extent, Window};
use crate::backend::cpu::policy::Policy;
use crate::backend::cpu::simd::LINE;
use crate::layout::Dims;
use crate::plan::{Access, Loop, Plan, Track};

/// Blocks in a tile that has no transposed operand: enough to hide the cost of finding it.
const BLOCKS_PER_TILE: usize = 32;

/// A tile spans three axes. Its columns are the plan's last axis, and its rows the tiled axis if there is one.
#[derive(Clone)]
pub(super) struct Tiling {
    /// The plan's other axes, slowest first, with their lengths.
    outer: Dims<(usize, usize)>,
    /// A plan of low rank lacks the first ones.
    pub axes: [Option<usize>; 3],
    pub lengths: Extent,
    counts: Extent,
    /// The order in which the three advance, fastest first.
    order: [usize; 3],
    tile: Extent,
    pub strip: Extent,
    pub block: Extent,
}

/// One tile's place in the plan.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    outer: usize,
    pub corner: Extent,
    pub extent: Extent,
}

impl Tiling {
    pub fn new(plan: &Plan, policy: &Policy, block_len: usize) -> Self {
        let last = plan.shape.len() - 1;
        let tiled_axis = if let Loop::Tiled { axis } = plan.kind { Some(axis) } else { None };
        let mut outer: Dims<_> =
            plan.shape[..last].iter().copied().enumerate().filter(|&(axis, _)| Some(axis) != tiled_axis).collect();
        let mut innermost = || outer.pop().map(|(axis, _)| axis);
        let row_axis = tiled_axis.or_else(&mut innermost);
        let axes = [innermost(), row_axis, Some(last)];
        let lengths = axes.map(|axis| axis.map_or(1, |axis| plan.shape[axis]));

        let transposed = plan.operands().iter().filter(|track| track.access == Access::Transposed);
        let (tile, strip, order) = match transposed.map(|track| track.bits as usize).max() {
            Some(bits) => {
                let rows = policy.tile_read_bytes * 8 / bits.max(8);
                let columns = policy.tile_write_bytes * 8 / plan.outputs()[0].bits.max(8) as usize;
                // A short side lengthens the other one. Following the rows reads each run of the source in order.
                let tile = fit(lengths, rows * (columns / lengths[2]).max(1), rows * columns);
                // A strip reads whole lines, and writes the tile's whole runs.
                let line = LINE * 8 / bits;
                let room = (line * columns).max(policy.strip_bytes * 8 / bits.max(8));
                let mut strip = fit(tile, (room / tile[2] / line).max(1) * line, room);
                if (LINE..tile[2]).contains(&strip[2]) {
                    strip[2] -= strip[2] % LINE;
                }
                (tile, strip, [1, 2, 0])
            }
            None => {
                let room = block_len * BLOCKS_PER_TILE;
                let tile = fit(lengths, room / lengths[2], room);
                (tile, tile, [2, 1, 0])
            }
        };
        let joins_rows = tiled_axis.is_some() || strip[2] < policy.join_rows_below;
        // Sixteen rows of `f32` fill whole cache lines however short they are, and only whole lines are streamed.
        let rows = block_len / strip[2];
        let rows = if rows > 32 { rows / 16 * 16 } else { rows };
        let block = if joins_rows { fit(strip, rows, block_len) } else { [1, 1, strip[2].min(block_len)] };
        let counts = [0, 1, 2].map(|axis| lengths[axis].div_ceil(tile[axis]));
        Self { outer, axes, lengths, counts, order, tile, strip, block }
    }

    /// With tiles of one plane, for a loop that has no use for strips and blocks.
    pub fn with_tiles(&self, rows: usize, columns: usize) -> Self {
        let tile = [1, rows, columns];
        Self { counts: [0, 1, 2].map(|axis| self.lengths[axis].div_ceil(tile[axis])), tile, ..self.clone() }
    }

    pub fn len(&self) -> usize {
        self.outer.iter().map(|&(_, len)| len).chain(self.counts).product()
    }

    pub fn tile(&self, mut index: usize) -> Tile {
        let mut corner = [0; 3];
        for axis in self.order {
            corner[axis] = index % self.counts[axis] * self.tile[axis];
            index /= self.counts[axis];
        }
        Tile { outer: index, corner, extent: clipped(self.tile, corner, self.lengths) }
    }

    pub fn window(&self, tile: &Tile, track: &Track, base: *mut u8) -> Window {
        let (mut start, mut rest) = (track.offset, tile.outer);
        for &(axis, len) in self.outer.iter().rev() {
            start = start.wrapping_add_signed((rest % len) as isize * track.strides[axis]);
            rest /= len;
        }
        let strides = self.axes.map(|axis| axis.map_or(0, |axis| track.strides[axis]));
        Window { base, bits: track.bits, start, strides }.moved(tile.corner)
    }
}

/// A box within `lengths` of at most `room` elements, with about `rows` rows, and then as many columns and planes as fit.
fn fit(lengths: Extent, rows: usize, room: usize) -> Extent {
    let rows = rows.clamp(1, lengths[1].min(room));
    let columns = lengths[2].min(room / rows);
    [lengths[0].min(room / (rows * columns)), rows, columns]
}

/// The part of a box at `corner` that lies within `lengths`.
#[inline(always)]
pub(super) fn clipped(extent: Extent, corner: Extent, lengths: Extent) -> Extent {
    [
        extent[0].min(lengths[0] - corner[0]),
        extent[1].min(lengths[1] - corner[1]),
        extent[2].min(lengths[2] - corner[2]),
    ]
}

/// The corner of the next such box within `lengths`, in row-major order.
#[inline(always)]
pub(super) fn following(extent: Extent, mut corner: Extent, lengths: Extent) -> Option<Extent> {
    for axis in [2, 1, 0] {
        corner[axis] += extent[axis];
        if corner[axis] < lengths[axis] {
            return Some(corner);
        }
        corner[axis] = 0;
    }
    None
}
