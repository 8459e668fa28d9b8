//! Fits the grouped loop to one job: which form its sizes and alignment allow, and the grid and parameters for that.

use super::forms::Work;
use super::variant::{COLUMN_UNROLL, Form, Move, Variant, Walk};
use crate::backend::cuda::loops::params::{self, Divisor, Reciprocal};
use crate::backend::cuda::loops::{Arguments, WARP, element_address};
use crate::backend::{Job, Memory};
use crate::layout::Dims;
use crate::plan::{Level, WHOLE};
use crate::program::Step;
use bytemuck::Zeroable;
use std::cmp::Reverse;

pub const GROUPED_AXES: usize = params::GROUPED_AXES as usize;
/// With fewer groups side by side, most lanes of a column's team would be idle.
const FEWEST_ABREAST: usize = 8;
/// The rows of a unit that only transposes. As bytes, they are a cache line.
const TRANSPOSED_ROWS: usize = 128;
/// A warp that takes single elements has room for 256, and would mostly idle on a shorter row than this.
const SHORTEST_SINGLY: usize = 65;
/// In `Groups::nibbles`.
const ATOMICALLY: u32 = 2;

impl Work<'_> {
    /// The plan's last two axes: its rows and its columns.
    fn matrix_axes(&self) -> [usize; 2] {
        [self.plan.shape.len() - 2, self.plan.shape.len() - 1]
    }

    /// Whether a track's address changes along an axis.
    fn moves(&self, track: usize, axis: usize) -> bool {
        let by = self.groups.maps[track].indexed.map_or(track, |indexed| indexed.by);
        (self.plan.tracks[track].strides[axis] | self.plan.tracks[by].strides[axis]) != 0
    }

    /// Whether groups lie side by side in memory, each along a slower axis.
    pub fn lies_across(&self) -> bool {
        let (plan, [rows, columns]) = (self.plan, self.matrix_axes());
        let moves = |&track: &usize| Reverse((0..=columns).filter(|&axis| self.moves(track, axis)).count());
        let lead = (0..plan.operands().len()).filter(|&track| self.is_dense(track)).min_by_key(moves);
        let step = |track: usize, axis: usize| match self.groups.maps[track].indexed {
            Some(indexed) if plan.tracks[indexed.by].strides[axis] != 0 => indexed.stride.unsigned_abs(),
            _ => plan.tracks[track].strides[axis].unsigned_abs(),
        };
        self.groups.group.map_or(self.groups.block.is_some(), |[height, _]| height == 1 && self.groups.block.is_none())
            && plan.shape[rows] >= FEWEST_ABREAST
            && lead.is_some_and(|lead| (1..step(lead, columns)).contains(&step(lead, rows)))
    }

    fn has_input_repeating_down(&self) -> bool {
        let [rows, columns] = self.matrix_axes();
        let mut maps = self.groups.maps.iter().enumerate();
        self.plan.shape[rows] >= TRANSPOSED_ROWS / 2
            && maps.any(|(track, map)| self.repeats_down(track, [map.blocks[columns], map.blocks[rows]]))
    }

    /// See `Backend::segment_len`.
    pub fn segment_len(&self) -> Option<usize> {
        let [height, width] = self.plan.group_shape()?;
        let (size, policy) = (height * width, self.policy);
        let (form, segment) = match self.lies_across() {
            true => (self.across(true)[0], self.across(true)[0].reach()),
            false => {
                let even_share = (self.plan.len() / (4 * policy.plenty_of_units as usize)).next_power_of_two();
                (
                    self.along(true, true, false)[0],
                    even_share.clamp(policy.min_segment as usize, policy.max_segment.max(policy.min_segment) as usize),
                )
            }
        };
        let abreast = if form.walk == Walk::Column { (form.abreast() * form.elements) as usize } else { 1 };
        let is_few = self.plan.len() / size / abreast < policy.plenty_of_units as usize;
        // An unaligned form must hold the tree of a group that stays whole.
        let is_long = size > form.reach() * if form.walk == Walk::Column { 16 } else { 64 };
        (size > form.reach().max(segment) && (is_few || is_long)).then_some(segment)
    }
}

pub struct Geometry<'a> {
    work: Work<'a>,
    job: &'a Job<'a>,
    pub variant: Variant,
    /// The plan's axis for each of the loop's. Any that is left out has length 1.
    axes: Dims<usize>,
    /// Of the boxes that teams work on, along axes 0 and 1.
    sides: [usize; 2],
    /// The elements that each box numbers, with any padding, and how many of those a team takes.
    size: usize,
    segment: usize,
}

impl<'a> Geometry<'a> {
    /// The fastest form that is correct for the job, unless a group's sum is too long for every form.
    ///
    /// A job of a list takes a form that holds groups of any length, so that tensors of all sizes share a launch.
    pub fn new(work: Work<'a>, job: &'a Job<'a>, is_listed: bool) -> Option<Self> {
        let has_groups = work.groups.group.is_some() || work.groups.block.is_some();
        let (is_tall, is_ordered) = (work.groups.group.is_some_and(|[height, _]| height > 1), work.kernel.is_ordered());
        let across = work.lies_across().then(|| [work.across_few(), work.across(true), work.across(false)]);
        let transposing = work.across(true).into_iter().filter(|_| !has_groups);
        let forms = (across.into_iter().flatten().flatten())
            .chain(transposing.clone().filter(|_| work.has_input_repeating_down()))
            .chain(work.along(true, is_tall, work.is_small() && !is_listed))
            .chain(transposing)
            .chain(work.along_singly(is_tall))
            .chain(work.along(false, is_tall, false))
            .filter(|form| form.has_rounds || !is_listed || work.groups.group.is_none());
        forms.map(|form| Self::of_form(work, job, form)).find(|this| {
            let form = this.variant.form;
            this.segment.div_ceil(form.reach()) <= form.max_rounds(is_ordered)
                && (!form.walk.is_lean() || this.suits_lean_form())
                && (!form.is_aligned || (this.is_aligned() && this.has_short_distances()))
        })
    }

    /// The form must be correct for the job.
    pub fn of_form(work: Work<'a>, job: &'a Job<'a>, form: Form) -> Self {
        let (Work { plan, groups, .. }, [rows, columns]) = (work, work.matrix_axes());
        let (n, [height, width]) = (form.elements as usize, plan.group_shape().unwrap_or(plan.matrix()));
        let strip = form.abreast() as usize * n;
        let (first, sides) = match (form.walk, groups.group, groups.block) {
            (Walk::Column, None, None) => ([columns, rows], [strip, TRANSPOSED_ROWS]),
            (Walk::Column, _, block) => ([rows, columns], [strip, block.unwrap_or(width).min(width)]),
            (Walk::Run, ..) => ([columns, rows], [WARP as usize * form.share(), 1]),
            _ => ([columns, rows], [width, height]),
        };
        let outer = (0..rows).rev().filter(|&axis| plan.shape[axis] > 1);
        let axes: Dims<usize> = first.into_iter().chain(outer).collect();
        let variant = work.variant(form, |track| first.map(|axis| groups.maps[track].blocks[axis]));
        let mut this = Self { work, job, variant, axes, sides, size: 0, segment: 0 };
        this.size = if form.walk == Walk::Column { sides[1] } else { this.numbered(sides[0]).saturating_mul(sides[1]) };
        this.segment = match groups.group {
            None if form.walk != Walk::Column => WARP as usize * form.share(),
            _ => groups.segment.unwrap_or(this.size),
        };
        this
    }

    /// A box's width with the padding that starts each row on a chunk, and on a block.
    fn numbered(&self, width: usize) -> usize {
        match self.variant.form {
            Form { walk: Walk::Matrix | Walk::Box, elements, .. } => {
                width.next_multiple_of((elements * self.variant.block_lanes) as usize)
            }
            _ => width,
        }
    }

    fn len(&self, axis: usize) -> usize {
        self.work.plan.shape[self.axes[axis]]
    }

    fn is_aligned(&self) -> bool {
        let Form { walk, elements, .. } = self.variant.form;
        let suits = |(k, track): (usize, &super::variant::Track)| match track.how {
            Move::Chunk if walk == Walk::Column && self.is_output(k) => self.is_chunked(k, 0) || self.is_chunked(k, 1),
            Move::Chunk => self.is_chunked(k, 0),
            Move::ChunkOrOne => self.is_chunked(k, 0) || !self.work.moves(k, self.axes[0]),
            Move::One if self.work.is_dense(k) => !self.work.moves(k, self.axes[0]),
            Move::One | Move::Each => true,
        };
        (self.len(0) | self.sides[0]).is_multiple_of(elements as usize)
            && self.variant.tracks.iter().enumerate().all(suits)
    }

    fn suits_lean_form(&self) -> bool {
        let (form, Work { kernel, policy, .. }) = (self.variant.form, self.work);
        let suits = match form.walk {
            Walk::Run => {
                self.len(1) == 1 || self.len(0).next_multiple_of(self.sides[0]) <= self.len(0) + self.len(0) / 8
            }
            Walk::WholeRow if form.elements == 1 => self.len(0) >= SHORTEST_SINGLY,
            Walk::WholeRow if form.unroll < 4 && !self.work.is_small() => {
                // Each reduction costs a thread the same however many chunks it has. So it should have more if there are
                // several, or if it only reads.
                let reductions = kernel.nodes.iter().filter(|node| matches!(node.step, Step::Reduce(..))).count();
                reductions + usize::from(!self.work.has_dense_outputs()) < policy.many_reductions as usize
                    && self.len(0) <= policy.short_row_threads as usize * form.share()
            }
            _ => true,
        };
        self.axes.len() == 2 && suits
    }

    fn has_short_distances(&self) -> bool {
        let Work { plan, groups, .. } = self.work;
        let reach = |k: usize, axes: &[usize]| -> usize {
            let along = |&axis: &usize| {
                (plan.shape[axis] / groups.maps[k].blocks[axis])
                    .saturating_mul(plan.tracks[k].strides[axis].unsigned_abs())
            };
            axes.iter().map(along).fold(0, usize::saturating_add)
        };
        (0..plan.tracks.len()).all(|k| match groups.maps[k].swizzle {
            Some(_) => {
                (reach(k, &self.axes).saturating_add(plan.tracks[k].offset)).max(self.job.memory[k].bytes) < 1 << 31
            }
            None => reach(k, &self.axes[..2]) < 1 << 31,
        })
    }

    fn is_output(&self, k: usize) -> bool {
        (self.work.plan.inputs().len()..self.work.plan.operands().len()).contains(&k)
    }

    /// Whether a track is made of aligned chunks along axis 0, or of a thread's rows along axis 1.
    fn is_chunked(&self, k: usize, axis: usize) -> bool {
        let (track, map, along) = (&self.work.plan.tracks[k], &self.work.groups.maps[k], self.axes[axis]);
        let n = if axis == 0 { self.variant.form.elements } else { COLUMN_UNROLL } as usize;
        let others = self.axes.iter().filter(|&&other| other != along).map(|&other| track.strides[other]);
        let others = others.chain(map.indexed.map(|indexed| indexed.stride));
        let starts = others.fold(map.segment_stride, |all, stride| all | stride) as usize | self.origin(k) as usize;
        (track.strides[along], map.blocks[along], map.swizzle) == (1, 1, None)
            && (self.len(axis) | self.sides[axis]).is_multiple_of(n)
            && (track.bits == 0 || starts.is_multiple_of(n))
    }

    /// The element address of a track's buffer. A position has none.
    fn base(&self, k: usize) -> u64 {
        self.job.memory.get(k).map_or(0, |memory| element_address(memory, self.work.plan.tracks[k].bits))
    }

    fn origin(&self, k: usize) -> u64 {
        self.work.plan.tracks[k].offset as u64
            + if self.work.groups.maps[k].swizzle.is_some() { 0 } else { self.base(k) }
    }

    /// The `Groups::nibbles` of each launch.
    pub fn nibble_modes(&self) -> &'static [u32] {
        let is_lone = |&k: &usize| {
            self.is_output(k) && self.work.plan.tracks[k].bits == 4 && self.variant.tracks[k].how != Move::Chunk
        };
        let has_whole_words = |Memory { place, bytes }: Memory<'_>| (place.address() | bytes).is_multiple_of(4);
        // Atomics are too slow for every element.
        // Those of two writers of one row would mix their bits.
        let is_atomic = |k: usize| {
            let track = self.variant.tracks[k];
            track.level != Level::Element && track.by.is_none() && has_whole_words(self.job.memory[k])
        };
        if (0..self.job.memory.len()).filter(is_lone).all(is_atomic) { &[ATOMICALLY] } else { &[0, 1] }
    }

    /// The boxes along each axis.
    fn counts(&self) -> impl Iterator<Item = usize> {
        (0..self.axes.len()).map(|axis| self.len(axis).div_ceil(self.sides.get(axis).copied().unwrap_or(1)))
    }

    /// Whether the parameters hold all its axes.
    pub fn has_room(&self) -> bool {
        self.axes.len() <= GROUPED_AXES
    }

    /// No index of the launch is much above this.
    pub fn indices(&self) -> usize {
        self.work.plan.len().max(self.size)
    }

    /// A team's threads, and its rounds.
    fn team(&self) -> (usize, usize) {
        let (form, warp) = (self.variant.form, WARP as usize);
        let rounds = self.segment.div_ceil(form.reach());
        let rounds = if self.work.kernel.is_ordered() { rounds.next_power_of_two() } else { rounds };
        let mut threads = self.segment.div_ceil(rounds * form.share()) * form.abreast() as usize;
        match form.walk {
            Walk::Column => {}
            Walk::WholeRow => threads = threads.max(warp),
            Walk::Row if form.has_rounds => threads = threads.max(warp),
            _ => threads = threads.max(form.unroll.max(self.variant.block_lanes) as usize),
        }
        (if threads > warp { threads.next_multiple_of(warp) } else { threads.next_power_of_two() }, rounds)
    }

    /// Writes the kernel's argument, and gives its blocks and their threads.
    pub fn lay_out(&self, scalars: &[u64], first_index: u64, nibbles: u32, arguments: &mut Arguments) -> [u32; 2] {
        let (Work { plan, groups, policy, .. }, form, (team, rounds)) = (self.work, self.variant.form, self.team());
        let shares_widely = (form.walk == Walk::Column || groups.group.is_none()) && !self.work.is_small();
        let wanted = if shares_widely { policy.threads } else { policy.team_block };
        let (teams, segments) = ((wanted.min(form.threads) as usize / team).max(1), self.size.div_ceil(self.segment));
        let units = self.counts().product::<usize>() * segments;
        let divisor = |value: usize| Divisor::new(value.clamp(1, 1 << 31) as u32);
        let step = if form.walk == Walk::Dense { 1 } else { form.elements as usize };
        let mut shape = params::Groups {
            first_index,
            as_chunks: (0..self.job.memory.len())
                .map(|k| u64::from(form.is_aligned && self.is_chunked(k, 0)) << k)
                .sum(),
            team: divisor(team),
            segments: divisor(segments),
            across: divisor(self.numbered(self.sides[0]) / step),
            across_last: divisor(self.numbered(self.len(0) % self.sides[0]) / step),
            counts: [Zeroable::zeroed(); GROUPED_AXES],
            rank: self.axes.len() as u32,
            units: units as u32,
            teams: teams as u32,
            lanes: WARP.min(team as u32),
            rounds: rounds as u32,
            segment_len: (self.segment / if form.walk == Walk::Column { 1 } else { form.elements as usize }) as u32,
            columns: self.len(0) as u32,
            rows: self.len(1) as u32,
            width: self.sides[0] as u32,
            height: self.sides[1] as u32,
            nibbles,
            unused: 0,
        };
        shape.counts.iter_mut().zip(self.counts()).for_each(|(slot, count)| *slot = divisor(count));
        arguments.push(shape);

        for (k, (track, map)) in plan.tracks.iter().zip(&groups.maps).enumerate() {
            let mut own =
                params::Map { origin: self.origin(k), segment_stride: map.segment_stride as i64, ..Zeroable::zeroed() };
            for (place, &axis) in self.axes.iter().enumerate() {
                own.strides[place] = track.strides[axis] as i64;
                if map.blocks[axis] > 1 {
                    let Divisor { multiplier, shift, .. } = divisor(map.blocks[axis].min(WHOLE));
                    own.blocks[place] = Reciprocal { multiplier, shift };
                }
            }
            arguments.push(own);
        }
        let mut swizzles = groups.maps.iter().enumerate().filter_map(|(k, map)| Some((k, map.swizzle?))).peekable();
        if swizzles.peek().is_none() {
            arguments.push(params::Swizzle::zeroed());
        }
        for (k, swizzle) in swizzles {
            arguments.push(params::Swizzle {
                origin: self.base(k) + swizzle.offset as u64,
                strides: swizzle.strides.map(|stride| stride as i64),
                shift: swizzle.shift,
                column_mask: ((1u64 << swizzle.shift) - 1) as u32,
            });
        }
        arguments.extend(if scalars.is_empty() { &[0] } else { scalars });
        for indexed in groups.maps.iter().filter_map(|map| map.indexed) {
            arguments.extend(&[indexed.limit, indexed.stride as u64]);
        }
        [units.div_ceil(teams) as u32, (teams * team) as u32]
    }
}
