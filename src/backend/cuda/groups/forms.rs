//! The forms that a grouped kernel can take, whatever its sizes and layout, and how each moves its tracks.

use super::variant::{COLUMN_UNROLL, Form, Move, Track, Variant, Walk};
use crate::backend::cuda::loops::Policy;
use crate::plan::{Groups, Level, Map, Plan, WHOLE};
use crate::program::Kernel;
use smallvec::SmallVec;
use std::ops::Range;

/// `Loop::finish` in `loop.cuh` has room for a column's team of this size, or for twice that in aligned rounds.
const COLUMN_THREADS: u32 = 256;
const SMALL_TEAM: u32 = 256;
/// The most in a block on any GPU.
const MAX_THREADS: u32 = 1024;

pub type Forms = SmallVec<[Form; 6]>;

/// A grouped kernel, as far as it is the same for all layouts.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub policy: &'a Policy,
    pub kernel: &'a Kernel,
    pub plan: &'a Plan,
    pub groups: &'a Groups,
}

impl Work<'_> {
    /// Whether a track has a value of its own for every element.
    pub fn is_dense(&self, track: usize) -> bool {
        matches!(
            self.groups.maps[track],
            Map { level: Level::Element, is_blocked: false, swizzle: None, is_index: false, .. }
        )
    }

    /// A bit for each operand that has two elements to a byte.
    pub fn packed(&self) -> u64 {
        self.plan.operands().iter().enumerate().map(|(k, track)| u64::from(track.bits == 4) << k).sum()
    }

    fn dense_bits(&self, tracks: Range<usize>) -> impl Iterator<Item = u32> {
        tracks.filter(|&track| self.is_dense(track)).map(|track| self.plan.tracks[track].bits)
    }

    /// In an aligned chunk: 16 bytes of the widest operand. From 4 to 8 keeps a block within a warp's chunks.
    ///
    /// An `f32` input among narrower operands is mostly a table or a weight, which a cache serves in two parts.
    pub fn chunk_len(&self) -> u32 {
        let (inputs, all) = (self.plan.inputs().len(), self.plan.operands().len());
        let widest_input = if self.dense_bits(0..inputs).any(|bits| bits <= 16) { 32 } else { 16 };
        let are_narrow = self.dense_bits(0..inputs).all(|bits| bits <= widest_input);
        if are_narrow && self.dense_bits(inputs..all).all(|bits| bits <= 16) { 8 } else { 4 }
    }

    /// Whether the job is so small that it takes as long as one thread does, which should then have little to do.
    pub fn is_small(&self) -> bool {
        self.plan.len() / (self.chunk_len() as usize) < self.policy.few_chunks as usize
    }

    fn are_whole_rows(&self, is_tall: bool) -> bool {
        !is_tall && self.groups.segment.is_none() && self.groups.group.is_some_and(|[_, width]| width == WHOLE)
    }

    /// The forms whose chunks run along a group, of which a job takes the first that suits it.
    pub fn along(&self, is_aligned: bool, is_tall: bool, is_small: bool) -> Forms {
        let (policy, elements) = (self.policy, if is_aligned { self.chunk_len() } else { 4 });
        let walk = match self.groups.group {
            Some(_) if !is_tall => Walk::Row,
            Some(_) if !is_aligned && (self.kernel.is_ordered() || self.groups.segment.is_some()) => Walk::Dense,
            _ => Walk::Box,
        };
        let form = |walk, unroll, threads, has_rounds| Form {
            is_aligned,
            has_rounds,
            ..Form::new(walk, elements, unroll, threads)
        };
        if self.groups.group.is_none() {
            let loaded = elements * self.dense_bits(0..self.plan.inputs().len()).sum::<u32>().max(1);
            let wanted = (policy.grouped_bytes * 8).div_ceil(loaded).next_power_of_two().min(policy.block_unroll);
            let unroll = if is_small && is_aligned { 1 } else { wanted };
            let lean = (unroll > 1).then_some(Walk::Run).into_iter().chain([Walk::Matrix]).filter(|_| is_aligned);
            return lean.chain([walk]).map(|walk| form(walk, unroll, policy.threads, false)).collect();
        }
        let mut forms = Forms::new();
        if is_aligned && self.are_whole_rows(is_tall) {
            forms.push(form(Walk::ShortRow, policy.short_row_unroll, policy.team_block, false));
            let unrolls = is_small.then_some(1).into_iter().chain([policy.short_row_unroll, 4]);
            forms.extend(unrolls.map(|unroll| form(Walk::WholeRow, unroll, MAX_THREADS, false)));
        }
        // An address for each element takes more registers than the largest team leaves a thread.
        forms.extend((!is_aligned).then(|| form(walk, 4, SMALL_TEAM, false)));
        forms.extend([form(walk, 4, MAX_THREADS, false), form(walk, 4, policy.long_row_threads, true)]);
        forms
    }

    /// For contiguous rows that are not made of aligned chunks. A chunk of one element is always aligned, and
    /// neighbouring lanes then share their sectors.
    pub fn along_singly(&self, is_tall: bool) -> Forms {
        let form = |(unroll, threads, has_rounds)| Form { has_rounds, ..Form::new(Walk::WholeRow, 1, unroll, threads) };
        let suits = self.are_whole_rows(is_tall) && self.groups.block.is_none() && self.packed() == 0;
        let forms = [(8, SMALL_TEAM, false), (16, MAX_THREADS / 2, false), (16, self.policy.long_row_threads, true)];
        forms.into_iter().filter(|_| suits).map(form).collect()
    }

    /// The same for chunks that run across groups. A pass that has both blocks and groups has none.
    pub fn across(&self, is_aligned: bool) -> Forms {
        let inputs = self.plan.inputs().len();
        let elements = match self.dense_bits(0..inputs).count() {
            _ if !is_aligned => 1,
            // Eight rows of several inputs' whole chunks are more than a thread's registers hold.
            2.. => 4,
            _ => self.chunk_len(),
        };
        let form = |has_rounds| {
            let threads = COLUMN_THREADS << u32::from(is_aligned && has_rounds);
            Form { is_aligned, has_rounds, ..Form::new(Walk::Column, elements, COLUMN_UNROLL, threads) }
        };
        let rounds: &[bool] = match (self.groups.group, self.groups.block, is_aligned) {
            (Some(_), Some(_), _) | (None, None, false) => &[],
            (Some(_), _, true) => &[false, true],
            (None, _, true) => &[false],
            (.., false) => &[true],
        };
        rounds.iter().copied().map(form).collect()
    }

    /// For adding up a few rows, such as those of a token's experts.
    pub fn across_few(&self) -> Forms {
        let Groups { group, block, segment, maps, .. } = self.groups;
        let suits = group.is_some() && block.is_none() && segment.is_none() && !self.has_dense_outputs();
        let has_weights = (0..self.plan.inputs().len()).any(|k| self.is_dense(k) && maps[k].indexed.is_some());
        let form = |unroll| Form { has_weights, ..Form::new(Walk::Column, self.chunk_len(), unroll, COLUMN_THREADS) };
        [2, 4].into_iter().chain(has_weights.then_some(COLUMN_UNROLL)).filter(|_| suits).map(form).collect()
    }

    pub fn has_dense_outputs(&self) -> bool {
        self.dense_bits(self.plan.inputs().len()..self.plan.operands().len()).next().is_some()
    }

    /// Whether an input has a value for each column and run of rows, as the scales of blocks down the columns do. A
    /// column's thread then reads it once, like a group's. `blocks` are the track's, along axes 0 and 1.
    pub fn repeats_down(&self, track: usize, blocks: [usize; 2]) -> bool {
        let (Groups { group, block, maps, .. }, is_input) = (self.groups, track < self.plan.inputs().len());
        let is_plain = matches!(maps[track], Map { level: Level::Element, indexed: None, is_index: false, .. });
        let suits = is_input && is_plain && group.is_none() && block.is_none();
        suits && blocks[0] == 1 && blocks[1].is_multiple_of(COLUMN_UNROLL as usize)
    }

    /// `blocks_of(track)` are the track's blocks along axes 0 and 1.
    pub fn variant(&self, form: Form, blocks_of: impl Fn(usize) -> [usize; 2]) -> Variant {
        let (inputs, is_column) = (self.plan.inputs().len(), form.walk == Walk::Column);
        let dense_inputs = self.dense_bits(0..inputs).count();
        let track = |(index, map): (usize, &Map)| {
            let is_per_column = is_column && (map.level == Level::Block || self.repeats_down(index, blocks_of(index)));
            let level = if is_per_column { Level::Group } else { map.level };
            let how = match level {
                Level::Uniform => Move::One,
                Level::Block | Level::Group if !is_column => Move::One,
                Level::Element if form.has_weights && self.is_dense(index) => {
                    if map.indexed.is_some() {
                        Move::Chunk
                    } else {
                        Move::One
                    }
                }
                Level::Element if form.is_aligned && self.is_dense(index) => {
                    if index < inputs && dense_inputs > 1 && !form.walk.is_lean() {
                        Move::ChunkOrOne
                    } else {
                        Move::Chunk
                    }
                }
                Level::Element
                    if index < inputs && form.walk != Walk::Dense && self.shares_chunks(form, blocks_of(index)[0]) =>
                {
                    Move::One
                }
                _ => Move::Each,
            };
            let is_blocked =
                level != Level::Uniform && (map.is_blocked || (level != Level::Element && !form.walk.is_lean()));
            Track { level, how, is_blocked, is_swizzled: map.swizzle.is_some(), by: map.indexed.map(|it| it.by as u8) }
        };
        let block_lanes = self.groups.block.filter(|_| !is_column).map_or(1, |block| block as u32 / form.elements);
        Variant { form, block_lanes, tracks: self.groups.maps.iter().enumerate().map(track).collect() }
    }

    /// Whether every chunk lies within one block of this length. Chunks start at their group's corner.
    fn shares_chunks(&self, form: Form, block: usize) -> bool {
        let group_width = self.groups.group.filter(|_| form.walk != Walk::Column).map_or(0, |[_, width]| width);
        form.elements > 1 && (block | group_width).is_multiple_of(form.elements as usize)
    }

    /// Every variant that a job can select.
    pub fn possible_variants(&self) -> Vec<Variant> {
        let Groups { group, may_be_tall, ref maps, .. } = *self.groups;
        let [height, width] = group.unwrap_or([1, 1]);
        let is_tile = height > 1 && height != WHOLE;
        let mut ladders = Vec::new();
        for is_tall in [false, true].into_iter().filter(|&is_tall| if is_tall { may_be_tall } else { !is_tile }) {
            let kinds = [(true, false), (true, true), (false, false)];
            ladders.extend(kinds.map(|(is_aligned, is_small)| self.along(is_aligned, is_tall, is_small)));
            ladders.push(self.along_singly(is_tall));
        }
        if !is_tile && (group.is_some() || self.groups.block.is_some() || self.has_dense_outputs()) {
            ladders.extend([self.across(true), self.across(false), self.across_few()]);
        }
        let size = if is_tile { height.saturating_mul(width.next_multiple_of(4)) } else { width };
        let mut forms: Vec<Form> = Vec::new();
        for ladder in ladders {
            let enough = ladder.iter().position(|form| !form.walk.is_lean() && form.reach() >= size);
            forms.extend(&ladder[..enough.map_or(ladder.len(), |last| last + 1)]);
        }
        // Any axis may come to be axis 0 or 1, also one that this plan lacks.
        let rank = self.plan.shape.len();
        let block = |axis: usize, track: usize| match maps[track].blocks.get(axis) {
            Some(&block) => block,
            None if axis == rank && maps[track].is_blocked => WHOLE,
            None => 1,
        };
        let mut variants = Vec::new();
        let pairs = (0..rank + 2).flat_map(|first| (0..rank + 2).map(move |second| [first, second]));
        for (form, axes) in forms.into_iter().flat_map(|form| pairs.clone().map(move |axes| (form, axes))) {
            let variant = self.variant(form, |track| axes.map(|axis| block(axis, track)));
            if !variants.contains(&variant) {
                variants.push(variant);
            }
        }
        variants
    }
}
