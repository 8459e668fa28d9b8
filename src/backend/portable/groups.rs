//! Cuts a grouped plan into dispatches of whole groups or segments, each of which a team of threads takes.

use super::piece::{Piece, window};
use super::policy::{LEAST_SEGMENT, MOST_TURNS, Policy};
use super::source::{loop_turns, walks_per_element};
use super::variant::Variant;
use crate::layout::Dims;
use crate::plan::{Groups, Level, Map, Plan, Swizzle, Track};
use crate::program::{Kernel, Step};
use smallvec::SmallVec;
use std::ops::{Range, RangeInclusive};

/// Shaders count elements along an axis, and in a group, in 32 bits.
const MOST_ELEMENTS: usize = 1 << 31;

/// The turns that `put.wgsl` may take: one for each of the lanes that run together on a software driver.
const PUT_TURNS: usize = 17;

/// For each axis a range of groups, and then one of the segments in each.
type Region = SmallVec<[Range<usize>; 6]>;

pub(super) struct GroupCutter<'a> {
    plan: &'a Plan,
    maps: &'a [Map],
    policy: &'a Policy,
    /// How far a group reaches along each axis. Without groups it is a block, or a run of any elements in a row.
    sides: Dims<usize>,
    /// A power of two. Without segments it covers a group.
    segment: usize,
    /// The elements that a thread takes.
    run: usize,
    block: usize,
}

/// The most elements that a team can take without running out of turns.
fn longest_group(kernel: &Kernel, plan: &Plan, policy: &Policy) -> usize {
    // Besides its nodes' turns, a walk has its own, and a share of those that end it and the loop over blocks.
    let turns = |walk: Vec<usize>| 2 + walk.into_iter().map(|id| loop_turns(&kernel.nodes[id])).sum::<usize>();
    let joins = kernel.nodes.iter().filter(|node| matches!(node.step, Step::Reduce(_, Level::Group))).count();
    let spare = MOST_TURNS.saturating_sub(joins * (policy.threads.ilog2() as usize + 1));
    let maps = plan.groups.iter().flat_map(|groups| &groups.maps[plan.inputs().len()..]);
    let retries = PUT_TURNS * maps.filter(|map| map.indexed.is_some()).count();
    (spare / (retries + walks_per_element(kernel).map(turns).sum::<usize>()))
        .checked_ilog2()
        .map_or(0, |log| policy.threads << log)
}

/// See `Backend::segment_len`. A segment must also lie within one binding of each operand.
pub(super) fn segment_len(kernel: &Kernel, plan: &Plan, policy: &Policy) -> Option<usize> {
    let ([height, width], maps) = (plan.group_shape()?, &plan.groups.as_ref()?.maps);
    let fits = |len: usize| {
        // A segment that starts inside a row may touch both ends of one.
        let reach = [len.div_ceil(width).min(height - 1), if height > 1 { width } else { len.min(width) } - 1];
        plan.operands().iter().zip(maps).all(|(track, map)| {
            let axes = track.strides.iter().zip(&map.blocks).rev().zip(reach.into_iter().rev());
            let span: usize = axes.map(|((stride, &block), reach)| reach / block * stride.unsigned_abs()).sum();
            map.swizzle.is_some() || span / 8 * track.bits as usize <= policy.window_bytes / 2
        })
    };
    let mut len = policy.segment.min(longest_group(kernel, plan, policy)).max(LEAST_SEGMENT);
    while len > LEAST_SEGMENT && !fits(len) {
        len /= 2;
    }
    (len < height * width).then_some(len)
}

impl<'a> GroupCutter<'a> {
    /// This and `pieces` fail with what the device does not support.
    pub fn new(kernel: &Kernel, plan: &'a Plan, groups: &'a Groups, policy: &'a Policy) -> Result<Self, String> {
        let maps = &groups.maps[..plan.operands().len()];
        // Inputs find their own addresses, so groups that only they have need not be kept together.
        let needs_groups = maps[plan.inputs().len()..].iter().any(|map| map.level == Level::Group)
            || kernel
                .nodes
                .iter()
                .any(|node| matches!(node.step, Step::Reduce(_, Level::Group) | Step::Index(Level::Group)));
        let longest = longest_group(kernel, plan, policy);
        let least_run = policy.least_run.min(longest / policy.threads).max(groups.block.unwrap_or(1));
        let group = plan.group_shape().filter(|_| needs_groups);
        let [height, width] = group.unwrap_or([1, least_run]);
        let longest_axis = plan.shape.iter().fold(height * width, |most, &len| most.max(len));
        if longest_axis > MOST_ELEMENTS {
            return Err(format!(
                "{longest_axis} elements in a row or a group, since it counts at most {MOST_ELEMENTS}"
            ));
        }
        let segment = group.and(groups.segment).unwrap_or((height * width).next_power_of_two());
        let run = least_run.min(segment).max(segment / policy.threads);
        if run > longest / policy.threads {
            let len = segment.min(height * width);
            return Err(format!(
                "groups of {len} elements in {kernel}, since a shader would run for too long; use smaller groups, or \
                 evaluate a part first"
            ));
        }
        let sides = std::iter::repeat_n(1, plan.shape.len() - 2).chain([height, width]).collect();
        Ok(Self { plan, maps, policy, sides, segment, run, block: groups.block.unwrap_or(run) })
    }

    pub fn pieces(&self, variant: Variant, capacities: &[usize]) -> Result<SmallVec<[Piece; 1]>, String> {
        let counts = self.plan.shape.iter().zip(&self.sides).map(|(len, &side)| len.div_ceil(side));
        let segments = self.sides.iter().product::<usize>().div_ceil(self.segment);
        let mut waiting = vec![counts.chain([segments]).map(|count| 0..count).collect::<Region>()];
        let mut pieces = SmallVec::new();
        while let Some(region) = waiting.pop() {
            let window_of = |region: &Region, i: usize| self.window(region, variant, i, capacities[i]);
            let windows =
                (0..self.maps.len()).map(|i| window_of(&region, i)).collect::<Result<SmallVec<[_; 4]>, _>>()?;
            let teams: usize = region.iter().map(Range::len).product();
            let groups = teams.div_ceil(self.policy.threads / (self.segment / self.run));
            let mut divisible = (0..region.len()).filter(|&axis| region[axis].len() > 1);

            let axis = if let Some(axis) = divisible.clone().find(|&axis| axis + variant.rank < self.sides.len()) {
                axis
            } else if let Some(i) = windows.iter().position(|window| window.len() > self.policy.window_bytes) {
                if self.maps[i].indexed.is_some_and(|it| {
                    it.limit as usize * it.stride.unsigned_abs() / 8 * self.plan.tracks[i].bits as usize
                        > self.policy.window_bytes
                }) {
                    return Err(format!(
                        "indexed rows that span more than the {} bytes that it binds",
                        self.policy.window_bytes
                    ));
                }
                let bytes = |&axis: &usize| window_of(&halves(&region, axis)[1], i).map(|window| window.len());
                divisible.min_by_key(bytes).ok_or_else(|| {
                    let (bytes, most) = (windows[i].len(), self.policy.window_bytes);
                    format!("a group that spans {bytes} bytes, since it binds at most {most}; make its axes contiguous")
                })?
            } else if let Some(axis) = divisible.next().filter(|_| groups > self.policy.groups) {
                axis
            } else {
                let arguments = self.arguments(&region, &windows, pieces.is_empty());
                pieces.push(Piece { variant, groups, windows, arguments });
                continue;
            };
            waiting.extend(halves(&region, axis));
        }
        Ok(pieces)
    }

    /// The fields of `kernels/portable/loops/grouped_arguments.wgsl`.
    fn arguments(&self, region: &Region, windows: &[Range<usize>], leads: bool) -> Vec<u32> {
        let rank = self.sides.len();
        // The shader lacks the slowest axes of a plan that has more, and starts with some of length 1 if it has fewer.
        let (fixed, added) = (rank.saturating_sub(Variant::GROUPED_RANK), Variant::GROUPED_RANK.saturating_sub(rank));
        let mut words = vec![self.segment / self.run, self.run, self.block, self.segment, leads.into()];
        words.extend([1, 1, 0, 1].repeat(added));
        for (axis, groups) in region.iter().enumerate().take(rank).skip(fixed) {
            words.extend([self.plan.shape[axis], self.sides[axis], groups.start, groups.len()]);
        }
        words.extend([region[rank].start, region[rank].len()]);
        for ((track, map), window) in self.plan.operands().iter().zip(self.maps).zip(windows) {
            let start = (window.start as u128 * 8 / u128::from(track.bits)) as usize;
            let offset = (0..fixed).map(|axis| distance(track, map, axis, region[axis].start));
            let offset = offset.fold(track.offset, usize::wrapping_add_signed);
            words.extend([
                offset.wrapping_sub(if map.swizzle.is_some() { 0 } else { start }),
                map.segment_stride as usize,
            ]);
            words.extend([0, 1].repeat(added));
            words.extend(
                (fixed..rank).flat_map(|axis| [track.strides[axis] as usize, map.blocks[axis].min(MOST_ELEMENTS)]),
            );
            words
                .extend(map.indexed.iter().flat_map(|it| [(it.limit as usize).min(MOST_ELEMENTS), it.stride as usize]));
            if let Some(Swizzle { shift, offset, strides }) = map.swizzle {
                words.extend([shift as usize, offset.wrapping_sub(start)]);
                words.extend(strides.map(|stride| stride as usize));
            }
        }
        words.into_iter().map(|word| word as u32).collect()
    }

    /// Boxes of elements that together cover a region.
    fn boxes(&self, region: &Region) -> SmallVec<[Region; 3]> {
        let rank = self.sides.len();
        let elements = |axis: usize| {
            region[axis].start * self.sides[axis]..self.plan.shape[axis].min(region[axis].end * self.sides[axis])
        };
        let ([height, width], segments) = ([self.sides[rank - 2], self.sides[rank - 1]], &region[rank]);
        let (first, last) = (segments.start * self.segment, (segments.end * self.segment).min(height * width) - 1);
        if last - first + 1 == height * width {
            return SmallVec::from_iter([(0..rank).map(elements).collect()]);
        }
        // Some segments of whole rows or matrices: the end of one row, whole rows, and the start of another.
        let (top, bottom) = (first / width, last / width);
        let parts = [
            [top..top + 1, first % width..width.min(last + 1 - top * width)],
            [top + 1..bottom, 0..width],
            [bottom.max(top + 1)..bottom + 1, 0..last % width + 1],
        ];
        let parts = parts.into_iter().filter(|[rows, _]| !rows.is_empty());
        let with_others = |[rows, columns]: [Range<usize>; 2]| {
            (0..rank - 2).map(elements).chain([if height == 1 { elements(rank - 2) } else { rows }, columns]).collect()
        };
        parts.map(with_others).collect()
    }

    fn window(&self, region: &Region, variant: Variant, i: usize, capacity: usize) -> Result<Range<usize>, String> {
        let (track, map, segments) = (&self.plan.operands()[i], &self.maps[i], &region[self.sides.len()]);
        let (mut first, mut last) = (usize::MAX, 0);
        for elements in self.boxes(region) {
            let ends = |range: &Range<usize>| [range.start, range.end - 1];
            let along_axes = (elements.iter().enumerate())
                .map(|(axis, range)| ends(range).map(|index| distance(track, map, axis, index)));
            let along_segments = ends(segments).map(|segment| segment as isize * map.segment_stride);
            let any_row = map.indexed.map(|indexed| [0, (indexed.limit - 1) as isize * indexed.stride]);
            let addresses = reach(track.offset, along_axes.chain([along_segments]).chain(any_row));
            (first, last) = (first.min(*addresses.start()), last.max(*addresses.end()));
        }
        let mut addresses = first..=last;
        if let Some(swizzle) = map.swizzle {
            u32::try_from(last).map_err(|_| "more than 2^32 swizzled scales")?;
            let whole = tiles_between(swizzle, first, last);
            addresses = *whole.start()..=(capacity * 8 / track.bits as usize - 1).min(*whole.end());
        }
        Ok(window(addresses, track.bits, variant.access_bits(i, track.bits, self.policy.limits.dialect), self.policy))
    }
}

/// The later half comes first, since regions wait on a stack.
fn halves(region: &Region, axis: usize) -> [Region; 2] {
    let (mut earlier, mut later) = (region.clone(), region.clone());
    let middle = region[axis].start + region[axis].len() / 2;
    (earlier[axis].end, later[axis].start) = (middle, middle);
    [later, earlier]
}

fn distance(track: &Track, map: &Map, axis: usize, index: usize) -> isize {
    (index / map.blocks[axis]) as isize * track.strides[axis]
}

/// The addresses within reach of `offset`, given the two extremes of each term that is added to it.
fn reach(offset: usize, terms: impl Iterator<Item = [isize; 2]>) -> RangeInclusive<usize> {
    let (least, most) = terms.fold((0, 0), |(least, most), [a, b]| (least + a.min(b), most + a.max(b)));
    offset.saturating_add_signed(least)..=offset.saturating_add_signed(most)
}

/// The addresses of all tiles that hold the places from `first` to `last`, and perhaps of some beyond the matrix.
fn tiles_between(swizzle: Swizzle, first: usize, last: usize) -> RangeInclusive<usize> {
    let (rows, mask) = ([first, last].map(|place| place >> swizzle.shift), (1 << swizzle.shift) - 1);
    let columns = if rows[0] == rows[1] { [first & mask, last & mask] } else { [0, mask] };
    let [height, width] = Swizzle::TILE;
    let digits = [rows.map(|row| row / height), columns.map(|column| column / width), [0, 31], [0, 3], [0, 3]];
    let terms = digits.into_iter().zip(swizzle.strides).map(|(ends, stride)| ends.map(|digit| digit as isize * stride));
    reach(swizzle.offset, terms)
}
