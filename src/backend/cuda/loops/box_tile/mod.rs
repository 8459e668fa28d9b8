//! Fits the loop of `box.cuh` to a job: the box's columns and lines, and `BoxParameters`.

mod extents;
mod lanes;
mod stage;

use super::arguments::Arguments;
use super::geometry::{Geometry, Grid, MAX_SHARED_BYTES};
use super::params::{self, Divisor};
use super::policy::{CACHE_LINE_BITS, VECTOR_BITS};
use super::variant::{Access, Variant};
use crate::plan;
use bytemuck::Zeroable;
use extents::{Axes, MAX_AXES, MAX_TRACKS, Order, PerAxis, common_power_of_two};
use lanes::Lanes;
use stage::Stage;

/// With its halo a column then has 16 bits, and `Leg::reciprocal` is exact.
const MAX_VOLUME: u32 = 48 << 10;
/// A smaller box would mostly set itself up.
const MIN_VOLUME: u32 = 128;
/// Where a box's halo would be more than this part of it, its lines stay where they are.
const HALO_SHARE: u32 = 4;
/// The legs that come before those of the columns' further axes.
const FIXED_LEGS: u32 = 2;

/// Whether the planner's arrays and a kernel's parameters can hold a box of this variant.
pub fn has_room(variant: &Variant, operands: usize, scalars: usize) -> bool {
    let pitches = |count: usize| 4 * count.next_multiple_of(2);
    let leg = |count| size_of::<params::Leg>() + pitches(count);
    let stages = (0..operands).filter(|&k| variant.has_stage(k)).count().max(1);
    let bytes = size_of::<params::Box>()
        + Arguments::common_size(variant, scalars)
        + variant.axes * size_of::<params::Extent>()
        + (variant.axes + 1) * leg(variant.tracks)
        + pitches(variant.tracks)
        + stages * (size_of::<params::Stage>() + variant.axes * leg(2));
    variant.axes <= MAX_AXES && variant.tracks <= MAX_TRACKS && Arguments::check_size(bytes).is_ok()
}

pub struct BoxTile<'a> {
    geometry: Geometry<'a>,
    axes: Axes<'a>,
    pub variant: Variant,
    extents: PerAxis<u32>,
    /// The slowest axis of the columns.
    top: usize,
    /// The first output that is not staged.
    lead: Option<usize>,
    /// Lines start at multiples of this many of its elements.
    line_alignment: u32,
    /// Chunks are counted from a multiple of this many.
    sector: u32,
    /// The furthest that a line starts from the sector before it.
    worst_phase: u32,
    /// In indices of the top axis.
    halo: u32,
    /// The operand with the largest stage, whose banks matter most.
    largest: usize,
    /// Their axes, the fastest first.
    lines: Order,
    lanes: Lanes,
    shared_bytes: u32,
}

impl<'a> BoxTile<'a> {
    /// The largest box that the policy and shared memory allow, if the job can go in boxes.
    pub fn new(geometry: Geometry<'a>) -> Option<Self> {
        let (plan, policy) = (geometry.job.plan, geometry.variants.policy);
        if plan.len() < policy.min_box as usize {
            return None;
        }
        let variant = geometry.variants.box_tile(false)?;
        let moving = plan.operands().iter().filter(|track| track.access != plan::Access::Broadcast);
        // Doubling may end anywhere above half of its limit.
        let usual = 3 * 8 * policy.box_bytes / moving.map(|track| track.bits).sum::<u32>();
        let share = (plan.len() as u32 / policy.min_boxes).max(3 * variant.threads * variant.elements);
        let mut most = MAX_VOLUME.min(share);
        loop {
            let tile = Self::with_extents(geometry, variant, Axes(plan).extents(usual, most))?;
            if tile.shared_bytes <= MAX_SHARED_BYTES && tile.is_within_reach() {
                return Some(Self { lanes: Lanes::new(&tile), ..tile });
            }
            most = tile.extents.iter().product::<u32>() * 3 / 4;
            if most < MIN_VOLUME {
                return None;
            }
        }
    }

    fn with_extents(geometry: Geometry<'a>, variant: Variant, extents: PerAxis<u32>) -> Option<Self> {
        let (plan, axes, n) = (geometry.job.plan, Axes(geometry.job.plan), variant.elements);
        let (inputs, operands) = (0..plan.inputs().len(), plan.operands().len());
        let direct = (inputs.end..operands).filter(|&k| !variant.has_stage(k));
        let lead = direct.clone().next();

        // The columns go on while the direct outputs and the positions do, until they are whole chunks for all threads.
        let is_continued = |axis: usize| {
            let columns: u32 = extents[..=axis].iter().product();
            let are_whole = |k: usize| (geometry.origin(k) as u32 | columns).is_multiple_of(2 * n);
            let continues =
                |k: usize| axes.stride(k, axis + 1) == axes.stride(k, axis).wrapping_mul(axes.len(axis).into());
            extents[axis] == axes.len(axis)
                && extents[axis + 1] > 1
                && !(columns >= variant.threads * n && direct.clone().all(are_whole))
                && direct.clone().chain(operands..variant.tracks).all(continues)
        };
        let top = (0..axes.rank() - 1).take_while(|&axis| is_continued(axis)).count();
        let varies =
            |k: usize| variant.access(k) == Access::Broadcast && (0..=top).any(|axis| axes.stride(k, axis) != 0);
        // Its chunks may be shorter, since it collects more inputs.
        let variant = if inputs.clone().any(varies) { geometry.variants.box_tile(true)? } else { variant };
        let (n, columns) = (n.min(variant.elements), extents[..=top].iter().product::<u32>());

        let narrowest = direct.clone().map(|k| plan.tracks[k].bits).min();
        let (mut sector, mut line_alignment, mut worst_phase) = (n, n, 0);
        if let Some((lead, narrowest)) = lead.zip(narrowest) {
            // No loop may look at more of an address than its place in a cache line.
            let wanted = 8 * geometry.variants.policy.box_alignment / narrowest;
            sector = wanted.min(CACHE_LINE_BITS / plan.tracks[lead].bits).max(n);
            let next_box = if extents[top] < axes.len(top) { columns.into() } else { 0 };
            let steps = (top + 1..axes.rank()).fold(next_box, |all, axis| all | axes.stride(lead, axis) as u64);
            let (step, origin) = (common_power_of_two(sector, steps), geometry.origin(lead));
            (line_alignment, worst_phase) = (common_power_of_two(step, origin), sector - step + origin as u32 % step);
            // The outputs must be cut into chunks at the same columns, and no two lines may share a byte.
            if !direct.clone().all(|k| geometry.is_aligned_like(k, lead, n)) || (narrowest == 4 && line_alignment < 2) {
                return None;
            }
        }
        // Most of a lane would stand idle.
        if columns < n {
            return None;
        }
        // A staged output leaves in rows of its own, which know nothing of where the lines were moved.
        let halo = worst_phase.div_ceil(columns / extents[top]);
        let moves_lines = extents[top] < axes.len(top)
            && columns % sector == 0
            && halo * HALO_SHARE <= extents[top]
            && direct.count() == plan.outputs().len();
        let halo = if moves_lines { halo } else { 0 };

        let (largest, lines, lanes, shared_bytes) = Default::default();
        let mut tile = Self {
            geometry,
            axes,
            variant,
            extents,
            top,
            lead,
            line_alignment,
            sector,
            worst_phase,
            halo,
            largest,
            lines,
            lanes,
            shared_bytes,
        };
        let (mut largest, mut shared_bytes) = ((0, inputs.end), 0u32);
        for k in tile.staged() {
            let bytes = Stage::bytes(&tile, k);
            (largest, shared_bytes) = (largest.max((bytes, k)), shared_bytes.saturating_add(bytes));
        }
        (tile.largest, tile.shared_bytes) = (largest.1, shared_bytes);
        // Neighbouring lanes should read neighbouring slots, along an axis that is long enough for several rounds.
        let lines: Order = (top + 1..axes.rank()).filter(|&axis| extents[axis] > 1).collect();
        tile.lines = lines.sorted_by(|axis| match tile.is_near(axis) {
            true => (MAX_VOLUME - extents[axis]).into(),
            false => u64::from(MAX_VOLUME) + axes.stride(tile.largest, axis).unsigned_abs(),
        });
        Some(tile)
    }

    fn staged(&self) -> impl Iterator<Item = usize> {
        (0..self.axes.0.operands().len()).filter(|&k| self.variant.has_stage(k))
    }

    /// Whether a step along this axis stays within a chunk of the largest stage.
    fn is_near(&self, axis: usize) -> bool {
        let bits = self.axes.0.tracks[self.largest].bits;
        self.axes.stride(self.largest, axis).unsigned_abs() < (VECTOR_BITS / bits).into()
    }

    fn is_within_reach(&self) -> bool {
        let reach =
            |k: usize, axis: usize| self.axes.stride(k, axis).unsigned_abs() * u64::from(self.with_halo(axis) - 1);
        (0..self.variant.tracks).all(|k| (0..self.axes.rank()).map(|axis| reach(k, axis)).sum::<u64>() < 1 << 30)
    }

    fn halo_along(&self, axis: usize) -> u32 {
        if axis == self.top { self.halo } else { 0 }
    }

    fn with_halo(&self, axis: usize) -> u32 {
        self.extents[axis] + self.halo_along(axis)
    }

    /// The columns for each index of one of their axes.
    fn columns_below(&self, axis: usize) -> u32 {
        self.extents[..axis].iter().product()
    }

    /// Lines that were moved back may leave their ends to one more box.
    pub fn boxes_along(&self, axis: usize) -> u32 {
        (self.axes.len(axis) + self.halo_along(axis)).div_ceil(self.extents[axis])
    }

    pub fn grid(&self) -> Grid {
        Grid {
            blocks: (0..self.axes.rank()).map(|axis| self.boxes_along(axis)).product(),
            shared_bytes: self.shared_bytes,
        }
    }

    /// The plan's axis that has the halo, and its length.
    pub fn early(&self) -> (usize, u64) {
        (self.axes.rank() - 1 - self.top, self.halo.into())
    }

    pub fn shape(&self) -> params::Box {
        let (slice, column_legs) = (self.columns_below(self.top), FIXED_LEGS + self.top as u32);
        let Lanes { abreast, chunks, count, lines_in_round, columns_in_round, line_exchange, .. } = self.lanes;
        params::Box {
            abreast: Divisor::new(abreast),
            chunks,
            lanes: count,
            lines_in_round,
            columns_in_round,
            line_exchange,
            columns: self.chunks() * self.variant.elements,
            rank: self.axes.rank() as u32,
            top: self.top as u32,
            columns_in_slice: slice,
            halo: self.halo * slice,
            sector_mask: self.sector - 1,
            column_legs,
            legs: column_legs + self.lines.iter().skip(1).count() as u32,
            unused: 0,
        }
    }

    /// Those of a line. One that is not moved back may start up to a sector before its first column.
    fn chunks(&self) -> u32 {
        let spare = if self.halo == 0 { self.worst_phase } else { 0 };
        (self.columns_below(self.top + 1) + spare).div_ceil(self.variant.elements)
    }

    /// What `BoxParameters` adds to the parameters of every loop.
    pub fn push_walks(&self, arguments: &mut Arguments) {
        let Self { axes, variant, .. } = self;
        for axis in 0..variant.axes {
            let len = if axis < axes.rank() { axes.len(axis) + self.halo_along(axis) } else { 1 };
            let (step, with_halo) = (self.extents[axis], self.with_halo(axis));
            arguments.push(params::Extent { step, with_halo, len, unused: 0 });
        }

        let (mut stages, mut start) = ([const { None }; MAX_TRACKS], 0);
        for k in self.staged() {
            start += stages[k].insert(Stage::new(self, k, start)).bytes;
        }
        let pitch = |k: usize, axis: usize| match &stages[k] {
            Some(stage) => stage.pitches[axis],
            None => axes.stride(k, axis) as i32,
        };
        let push_pitches = |arguments: &mut Arguments, pitch: &dyn Fn(usize) -> i32| {
            for k in (0..variant.tracks).step_by(2) {
                arguments.push_pair([pitch(k), if k + 1 < variant.tracks { pitch(k + 1) } else { 0 }]);
            }
        };
        let mut lines = self.lines.iter();
        let fixed = [Some(0), lines.next()];
        let legs = fixed.into_iter().chain((1..=self.top).chain(lines).map(Some)).chain(std::iter::repeat(None));
        for (index, axis) in legs.take(variant.axes + 1).enumerate() {
            let leg = self.leg(axis);
            arguments.push(if index == 1 {
                params::Leg { extent: Divisor::new(self.lanes.lines), ..leg }
            } else {
                leg
            });
            push_pitches(arguments, &|k| match (axis, &stages[k]) {
                (None, _) => 0,
                (Some(axis), Some(stage)) if (1..=self.top).contains(&axis) => stage.pitch_on_wrapping(self, axis),
                (Some(axis), _) => pitch(k, axis),
            });
        }
        push_pitches(arguments, &|k| pitch(k, self.lanes.axis).wrapping_mul(self.lanes.step as i32));

        for stage in stages.iter().flatten() {
            stage.push(self, arguments);
        }
        if self.staged().next().is_none() {
            arguments.push(params::Stage::zeroed());
            (0..variant.axes).for_each(|_| Stage::push_row(self.leg(None), [0; 2], arguments));
        }
    }

    /// A leg without an axis has one step.
    fn leg(&self, axis: Option<usize>) -> params::Leg {
        let Some(axis) = axis else { return params::Leg { extent: Divisor::ONE, axis: 0, reciprocal: 0 } };
        let reciprocal = if (1..=self.top).contains(&axis) { u32::MAX / self.columns_below(axis) + 1 } else { 0 };
        params::Leg { extent: Divisor::new(self.with_halo(axis)), axis: axis as u32, reciprocal }
    }
}
