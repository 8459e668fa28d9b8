//! Where one operand's part of a box lies in shared memory: `BoxStage` in `box_stage.cuh`.

use super::extents::{MAX_AXES, Order, PerAxis, common_power_of_two};
use super::{BoxTile, FIXED_LEGS};
use crate::backend::cuda::loops::params::{self, Divisor};
use crate::backend::cuda::loops::policy::VECTOR_BITS;
use crate::backend::cuda::loops::{Access, Arguments, WARP};
use smallvec::SmallVec;

/// All banks. The swizzle stays within so many bytes.
const BANK_BYTES: u64 = 128;
/// The bits of a byte's address that choose its chunk's banks.
const CHUNK_MASK: u32 = 0x70;
/// How far above those lie the bits that a swizzle may add to them.
const SWIZZLE_SHIFTS: std::ops::Range<u32> = 3..12;

/// An operand's rows, in elements.
struct Rows {
    /// What a lane moves at once.
    run: u32,
    /// From the box's corner.
    lowest: i64,
    span: u64,
    /// The slowest axis within a row, if it ascends.
    top: Option<usize>,
    /// With the most that aligned chunks can add to it.
    padded_span: u64,
    /// Those that count the rows, fastest first.
    axes: Order,
    pitches: PerAxis<i64>,
    room: u64,
}

impl Rows {
    fn new(tile: &BoxTile<'_>, k: usize) -> Self {
        let (axes, is_input) = (tile.axes, k < tile.axes.0.inputs().len());
        let run = if tile.variant.access(k) == Access::Strided { 1 } else { VECTOR_BITS / axes.0.tracks[k].bits };
        let (mut lowest, mut span, mut top, mut pitches) = (0, 1, None, [0; MAX_AXES]);
        // An input's row may run backwards, and take in gaps that are shorter than a chunk.
        for axis in axes.order_of(k).iter().filter(|&axis| tile.with_halo(axis) > 1) {
            let (stride, steps) = (axes.stride(k, axis), i64::from(tile.with_halo(axis) - 1));
            let continues =
                if is_input { stride.unsigned_abs() < span + u64::from(run) } else { stride == span as i64 };
            if !continues {
                break;
            }
            lowest += stride.min(0) * steps;
            span += (stride * steps).unsigned_abs();
            (top, pitches[axis]) = ((stride > 0).then_some(axis), stride);
        }

        // Every row starts at this offset from a multiple of `step`.
        let mut steps = 0;
        for (axis, &pitch) in pitches.iter().enumerate().take(axes.rank()) {
            let stride = axes.stride(k, axis) as u64;
            steps |= if pitch == 0 { stride } else { 0 };
            steps |= if tile.boxes_along(axis) > 1 { stride.wrapping_mul(tile.extents[axis].into()) } else { 0 };
        }
        let early = i64::from(tile.with_halo(tile.top) - tile.extents[tile.top]) * axes.stride(k, tile.top);
        let step = u64::from(common_power_of_two(run, steps));
        let offset = tile.geometry.origin(k).wrapping_add_signed(lowest - early) % step;
        // So much from one row to the next keeps their chunks apart.
        let padded_span = (offset + span).next_multiple_of(step) + u64::from(run) - step;

        // In the order of the output, so that neighbouring lanes are evenly far apart.
        let counts_rows = |&axis: &usize| tile.with_halo(axis) > 1 && axes.stride(k, axis) != 0 && pitches[axis] == 0;
        let (row_axes, mut room): (Order, _) = ((0..axes.rank()).filter(counts_rows).collect(), padded_span);
        for axis in row_axes.iter() {
            let pitch = room + (axes.stride(k, axis) as u64).wrapping_sub(room) % u64::from(run);
            (pitches[axis], room) = (pitch as i64, pitch * u64::from(tile.with_halo(axis)));
        }
        Self { run, lowest, span, top, padded_span, axes: row_axes, pitches, room }
    }

    /// With the chunk in which the first row may start late.
    fn bytes(&self, bits: u32) -> u32 {
        let bytes = ((self.room + u64::from(self.run)) * u64::from(bits)).div_ceil(8).next_multiple_of(BANK_BYTES);
        bytes.try_into().unwrap_or(u32::MAX)
    }
}

pub struct Stage {
    operand: usize,
    rows: Order,
    params: params::Stage,
    /// In slots.
    pub pitches: PerAxis<i32>,
    pub bytes: u32,
}

impl Stage {
    pub fn bytes(tile: &BoxTile<'_>, k: usize) -> u32 {
        Rows::new(tile, k).bytes(tile.axes.0.tracks[k].bits)
    }

    /// `start` counts bytes.
    pub fn new(tile: &BoxTile<'_>, k: usize, start: u32) -> Self {
        let (rows, bits) = (Rows::new(tile, k), tile.axes.0.tracks[k].bits);
        let (slots_each, slots_in_byte) = (bits.div_ceil(8), 1 + u32::from(bits == 4));
        let (bytes, chunks) = (rows.bytes(bits), (rows.padded_span as u32).div_ceil(rows.run));
        let (top, top_stride) = rows.top.map_or((0, 0), |axis| (axis, rows.pitches[axis] as u32));
        let params = params::Stage {
            chunks: Divisor::new(chunks),
            chunks_in_slice: rows.axes.iter().rev().skip(1).fold(chunks, |all, axis| all * tile.with_halo(axis)),
            row_legs: rows.axes.iter().count() as u32,
            lowest: rows.lowest as i32,
            span: rows.span as i32 - (top_stride * tile.with_halo(top)) as i32,
            top: top as u32,
            top_stride,
            start: start * slots_in_byte,
            size: bytes * slots_in_byte,
            ..bytemuck::Zeroable::zeroed()
        };
        let pitches = rows.pitches.map(|pitch| pitch as i32 * slots_each as i32);
        let mut stage = Self { operand: k, rows: rows.axes, params, pitches, bytes };

        let n = tile.variant.elements;
        let is_linear = (1..=tile.top).all(|axis| stage.pitch_on_wrapping(tile, axis) == 0);
        let column_axes = if is_linear { 0 } else { tile.top };
        let wraps_in_chunk = |&axis: &usize| !(tile.columns_below(axis) | tile.line_alignment).is_multiple_of(n);
        stage.params.wrapping_legs = FIXED_LEGS + (1..=column_axes).take_while(wraps_in_chunk).count() as u32;
        stage.params.column_legs = FIXED_LEGS + column_axes as u32;
        stage.params.grain = stage.grain(tile, is_linear);
        let ahead = (tile.lanes.columns_in_round / tile.columns_below(tile.top)) as i32 * pitches[tile.top];
        stage.params.corner = params.start.wrapping_add_signed(-params.lowest * slots_each as i32 - ahead);
        if let Some(shift) = stage.swizzle(tile, slots_in_byte) {
            (stage.params.swizzle_shift, stage.params.swizzle_mask) = (shift, CHUNK_MASK * slots_in_byte);
        }
        stage
    }

    /// The shift with which the first warp's reads take the fewest passes, if that is worth two instructions each.
    fn swizzle(&self, tile: &BoxTile<'_>, slots_in_byte: u32) -> Option<u32> {
        let line_pitch = tile.lines.iter().next().map_or(0, |axis| self.pitches[axis]);
        let piece_bits = (self.params.grain * tile.axes.0.tracks[self.operand].bits).clamp(32, VECTOR_BITS);
        let lanes = tile.lanes.first_warp().take((WARP * 32 / piece_bits) as usize);
        let slot =
            |(chunk, line): (u32, u32)| self.slot_of(tile, chunk * tile.variant.elements) + line as i32 * line_pitch;
        let mut words: SmallVec<[u32; WARP as usize]> =
            lanes.map(|lane| slot(lane) as u32 / slots_in_byte / 4).collect();
        words.sort_unstable();
        words.dedup();
        let passes = |shift: u32, mask: u32| {
            let mut banks = [0u8; WARP as usize];
            words.iter().for_each(|word| banks[((word ^ ((word >> shift) & (mask / 4))) % WARP) as usize] += 1);
            banks.into_iter().fold(0, u8::max)
        };
        let plain = Some(passes(0, 0)).filter(|&passes| passes > 2)?;
        let (fewest, shift) = SWIZZLE_SHIFTS.map(|shift| (passes(shift, CHUNK_MASK), shift)).min()?;
        (fewest + 2 <= plain).then_some(shift)
    }

    /// What a slot gains, beyond the pitch of the axis before, when that wraps around.
    pub fn pitch_on_wrapping(&self, tile: &BoxTile<'_>, axis: usize) -> i32 {
        self.pitches[axis] - self.pitches[axis - 1] * tile.extents[axis - 1] as i32
    }

    fn slot_of(&self, tile: &BoxTile<'_>, column: u32) -> i32 {
        let wrapped = |axis| (column / tile.columns_below(axis)) as i32 * self.pitch_on_wrapping(tile, axis);
        column as i32 * self.pitches[0] + (1..=tile.top).map(wrapped).sum::<i32>()
    }

    /// Chunks are aligned in the leading output. So are their pieces here, if this operand is aligned like it, and no
    /// piece straddles the end of axis 0 where that matters.
    fn grain(&self, tile: &BoxTile<'_>, is_linear: bool) -> u32 {
        let Some(lead) = tile.lead.filter(|_| tile.axes.stride(self.operand, 0) == 1) else { return 1 };
        let ends = if is_linear { 0 } else { tile.extents[0] | tile.line_alignment };
        let mut grain = common_power_of_two(tile.variant.elements, ends.into());
        while !tile.geometry.is_aligned_like(self.operand, lead, grain) {
            grain /= 2;
        }
        grain
    }

    pub fn push(&self, tile: &BoxTile<'_>, arguments: &mut Arguments) {
        arguments.push(self.params);
        let mut rows = self.rows.iter();
        let slowest = rows.next_back();
        for axis in [slowest].into_iter().chain(rows.map(Some)).chain(std::iter::repeat(None)).take(tile.variant.axes) {
            let pitches = axis.map_or([0; 2], |axis| [tile.axes.stride(self.operand, axis) as i32, self.pitches[axis]]);
            Self::push_row(tile.leg(axis), pitches, arguments);
        }
    }

    pub fn push_row(leg: params::Leg, pitches: [i32; 2], arguments: &mut Arguments) {
        arguments.push(leg);
        arguments.push_pair(pitches);
    }
}
