//! Plans whose elements form groups: for reductions, and for operands that hold one value for each group.

use super::{Access, Loop, Plan, Track};
use crate::layout::Dims;
use smallvec::SmallVec;
use std::{cmp::Reverse, ops::Range};

/// A side of a group, or a block, that covers its axis at any length. It is a power of two.
pub(crate) const WHOLE: usize = 1 << (usize::BITS - 2);

/// The elements that share a value, from the fewest to the most. Each level's sets lie within the next one's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Level {
    #[default]
    Element,
    /// [`Groups::block`] neighbours in a row.
    Block,
    /// A [`Groups::group`], or a [`Groups::segment`] of one.
    Group,
    /// The whole plan.
    Uniform,
}

/// What a grouped plan has besides its shape and tracks. It has at least two axes, which may have length 1 and which
/// keep their direction. The last is the *columns*, the one before it the *rows*, and any others count matrices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Groups {
    /// The height and width of the boxes into which each matrix is cut, from its first element on. Those at its edges
    /// are smaller. A group's elements are numbered row-major, by the width that it really has.
    pub group: Option<[usize; 2]>,
    /// Whether a group of this program has a height above 1 in any layout.
    pub may_be_tall: bool,
    /// Cuts each group, which is then a whole row or matrix, into runs of this many elements that reduce apart.
    /// It is a power of two of at least 128, and less than the size of a group.
    pub segment: Option<usize>,
    /// A power of two from 8 to 128. The last block of a row may be short. If there is also a group, it is either one
    /// row high or as wide as the matrix and a whole number of blocks, so a block is an aligned run of its elements.
    pub block: Option<usize>,
    /// One for each track.
    pub maps: Vec<Map>,
}

/// How a track of a grouped plan finds its addresses: the element at index `i` is at
/// `offset + Σ strides[axis] × (i[axis] / blocks[axis])`, and then through the swizzle if there is one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Map {
    /// The address is the same for all elements of a set at this level. An output is written once for each.
    pub level: Level,
    pub blocks: Dims<usize>,
    /// Whether it has blocks above 1, be it on an axis that the plan has dropped.
    pub is_blocked: bool,
    /// For an output at `Level::Group`: from one segment's address to the next.
    pub segment_stride: isize,
    pub swizzle: Option<Swizzle>,
    pub indexed: Option<Indexed>,
    /// It is some `Indexed::by`. The kernel has an input for it, but does not use that.
    pub is_index: bool,
}

/// Adds `index × stride` to an element's address, where the index is that element's on another track. If the index's
/// bits, as an unsigned number, are not below `limit`, an input reads as zero bits and an output is not written.
///
/// Along each axis at most one of the two tracks moves, and they have the same level and blocks. Each indexed track
/// has its own track of indices, and those are the last inputs, in the same order. The indices of an output may
/// repeat, and the CPU then writes the element whose index has the highest address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Indexed {
    pub by: usize,
    /// At least 1.
    pub limit: u64,
    pub stride: isize,
}

/// cuBLASLt's order for a matrix of scales. It takes `row << shift | column` to an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Swizzle {
    pub shift: u32,
    pub offset: usize,
    /// For `row / 128`, `column / 4`, `row % 32`, `row % 128 / 32` and `column % 4`.
    pub strides: [isize; 5],
}

impl Swizzle {
    /// The rows and columns of a tile.
    pub const TILE: [usize; 2] = [128, 4];

    pub fn address(&self, place: usize) -> usize {
        let (row, column) = (place >> self.shift, place & ((1 << self.shift) - 1));
        let digits = [row / 128, column / 4, row % 32, row % 128 / 32, column % 4];
        let distances = digits.into_iter().zip(self.strides).map(|(digit, stride)| stride.wrapping_mul(digit as isize));
        distances.fold(self.offset, usize::wrapping_add_signed)
    }
}

/// The neighbouring axes that a reduction takes, and how far a group reaches along the last two of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Grouping {
    pub axes: Range<usize>,
    /// `None` for the whole of each axis. A block has a height of 1, and one axis.
    pub sides: Option<[usize; 2]>,
}

impl Grouping {
    /// How far a group reaches along an axis.
    pub fn side(&self, axis: usize) -> usize {
        match self.sides {
            _ if !self.axes.contains(&axis) => 1,
            Some(sides) => sides[axis + 2 - self.axes.end],
            None => WHOLE,
        }
    }

    /// The length of its groups, if they can be at `Level::Block`.
    pub fn as_block(&self) -> Option<usize> {
        let [_, len] = self.sides.filter(|_| self.axes.len() == 1)?;
        (len.is_power_of_two() && (8..=128).contains(&len)).then_some(len)
    }

    /// Whether `block` can be at `Level::Block` while this is at `Level::Group`, in a pass over `shape`.
    pub fn holds(&self, block: &Self, shape: &[usize]) -> bool {
        let Some(len) = block.as_block().filter(|_| !self.axes.is_empty() && self.axes.end == block.axes.end) else {
            return false;
        };
        match self.sides {
            Some([_, width]) => self.axes.len() == 1 && width.is_multiple_of(len),
            None => self.axes.len() == 1 || shape[block.axes.start].is_multiple_of(len),
        }
    }
}

/// What a grouped plan is made from. The strides and blocks of each track have one entry for each axis of the shape.
pub(crate) struct Request<'a> {
    pub shape: &'a [usize],
    pub group: Option<&'a Grouping>,
    pub block: Option<&'a Grouping>,
    pub segment: Option<usize>,
    /// Whether any result depends on how a group's elements are numbered.
    pub is_ordered: bool,
    /// The inputs, then the outputs, then the positions.
    pub tracks: &'a [(Track, Map)],
    pub inputs: usize,
    pub outputs: usize,
}

#[derive(Clone)]
struct Axis {
    len: usize,
    /// Each track's stride and block.
    steps: SmallVec<[(isize, usize); 6]>,
}

impl Axis {
    /// Takes in a slower axis if every track runs straight on into it.
    fn absorbs(&mut self, slower: &Self) -> bool {
        let len = self.len;
        let merged = |(&(stride, block), &(next, next_block)): (&(isize, usize), &(isize, usize))| {
            let continues = len.is_multiple_of(block) && stride.checked_mul((len / block) as isize) == Some(next);
            match (stride, next) {
                (0, 0) => Some((0, if block == 1 { 1 } else { WHOLE })),
                _ if next_block == 1 && (len == block || continues) => {
                    Some((if len == block { next } else { stride }, block))
                }
                _ => None,
            }
        };
        let steps: Option<_> = self.steps.iter().zip(&slower.steps).map(merged).collect();
        steps.map(|steps| *self = Self { len: len * slower.len, steps }).is_some()
    }

    /// Orders axes from a track's fastest to its slowest, and then those along which it stays.
    fn slowness(&self, track: usize) -> usize {
        self.steps[track].0.unsigned_abs().wrapping_sub(1)
    }
}

/// The greatest.
pub(crate) fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

/// From the fastest axis on.
fn merge(axes: Vec<Axis>) -> Vec<Axis> {
    let mut merged: Vec<Axis> = Vec::with_capacity(axes.len());
    for axis in axes {
        if !merged.last_mut().is_some_and(|faster| faster.absorbs(&axis)) {
            merged.push(axis);
        }
    }
    merged
}

impl Plan {
    /// `None` if the axes of a group do not merge into two. The shape must have elements.
    pub(crate) fn grouped(request: &Request<'_>) -> Option<Self> {
        let &Request { shape, group, block, segment, is_ordered, tracks, inputs, outputs } = request;
        let axis = |axis: usize| Axis {
            len: shape[axis],
            steps: tracks.iter().map(|(track, map)| (track.strides[axis], map.blocks[axis])).collect(),
        };
        let unit = || Axis { len: 1, steps: SmallVec::from_elem((0, 1), tracks.len()) };
        let moving = |axis: &usize| shape[*axis] > 1;
        // The operand whose order in memory the loop follows, as far as it is free to.
        let moves = |(track, map): &(Track, Map)| {
            track.strides.iter().zip(&map.blocks).filter(|&(&stride, &block)| stride != 0 && block == 1).count()
        };
        let reach = |own: &(Track, Map)| match own.1 {
            Map { is_index: true, .. } => 0,
            Map { indexed, .. } => moves(own) + indexed.map_or(0, |indexed| moves(&tracks[indexed.by])),
        };
        let lead = (0..inputs + outputs).min_by_key(|&track| Reverse(reach(&tracks[track])))?;

        let grouping = group.or(block);
        let taken = grouping.map_or(0..0, |grouping| grouping.axes.clone());
        let mut outer: Vec<_> =
            (0..shape.len()).rev().filter(|axis| moving(axis) && !taken.contains(axis)).map(axis).collect();
        outer.sort_by_key(|axis| axis.slowness(lead));
        let mut outer = merge(outer);

        let mut inner: Vec<_> = taken.clone().rev().map(axis).collect();
        match grouping.map(|grouping| grouping.sides) {
            Some(None) => {
                inner.retain(|axis| axis.len > 1);
                if !is_ordered && block.is_none() {
                    inner.sort_by_key(|axis| axis.slowness(lead));
                }
                inner = merge(inner);
                inner.resize_with(inner.len().max(1), unit);
            }
            Some(Some([_, width])) if inner.len() == 1 => {
                if inner[0].len.is_multiple_of(width) && outer.first().is_some_and(|slower| inner[0].absorbs(slower)) {
                    outer.remove(0);
                }
            }
            Some(Some(_)) => {}
            // An operand that is fastest along another axis gets that one as the rows.
            None => {
                let fastest = |track| (0..outer.len()).min_by_key(|&axis| outer[axis].slowness(track));
                let is_dense = |&track: &usize| reach(&tracks[track]) == reach(&tracks[lead]);
                if let Some(rows) = (0..inputs + outputs).filter(is_dense).filter_map(fastest).find(|&axis| axis > 0) {
                    outer[1..=rows].rotate_right(1);
                }
            }
        }
        let height = match inner.len() {
            0 | 1 => 1,
            2 => WHOLE,
            _ => return None,
        };

        let mut axes = inner;
        axes.append(&mut outer);
        axes.resize_with(axes.len().max(2), unit);
        let steps = |track: usize| axes.iter().rev().map(move |axis| axis.steps[track]);
        let (tracks, maps) = (tracks.iter().enumerate())
            .map(|(index, (track, map))| {
                let access = match axes[0].steps[index] {
                    (0, _) => Access::Broadcast,
                    (1, 1) => Access::Contiguous,
                    _ => Access::Strided,
                };
                let (strides, blocks) = steps(index).unzip();
                (
                    Track { strides, access, ..*track },
                    Map { blocks, is_blocked: map.blocks.iter().any(|&block| block > 1), ..*map },
                )
            })
            .unzip();
        let groups = Groups {
            group: group.map(|group| group.sides.unwrap_or([height, WHOLE])),
            may_be_tall: group.is_some_and(|group| group.axes.len() > 1),
            segment,
            block: block.and_then(Grouping::as_block),
            maps,
        };
        let shape = axes.iter().rev().map(|axis| axis.len).collect();
        Some(Self { kind: Loop::Gather, shape, tracks, inputs, outputs, groups: Some(Box::new(groups)) })
    }

    /// Cuts a grouped plan between groups, segments and blocks, if it can: along its longest axis, or the shortest
    /// that counts matrices. Each half comes with the number that its groups' first elements had.
    #[cfg(feature = "cuda")]
    pub(crate) fn grouped_halves(&self, drops_an_axis: bool) -> Option<[(Self, usize); 2]> {
        let (groups, [rows, columns]) = (self.groups.as_ref()?, [self.shape.len() - 2, self.shape.len() - 1]);
        let [height, width] = groups.group.unwrap_or([1, groups.block.unwrap_or(1)]);
        let segmented = groups.segment.map(|len| (if height > 1 { rows } else { columns }, len));
        let cut_of = |axis: usize| {
            let side = match segmented {
                Some((along, len)) if along == axis => len,
                _ => [1, height, width][(axis + 1).saturating_sub(rows)],
            };
            let mut moving = self.tracks.iter().zip(&groups.maps).filter(|(track, _)| track.strides[axis] != 0);
            let step = moving.try_fold(side, |step, (_, map)| {
                (step / common_divisor(step, map.blocks[axis])).checked_mul(map.blocks[axis])
            })?;
            let steps = self.shape[axis].div_ceil(step);
            (steps > 1).then(|| (axis, steps.next_power_of_two() / 2 * step))
        };
        let (axis, cut) = match drops_an_axis {
            true => (0..rows).filter_map(cut_of).min_by_key(|&(axis, _)| self.shape[axis])?,
            false => (0..=columns).filter_map(cut_of).max_by_key(|&(axis, _)| self.shape[axis])?,
        };
        let (mut first, mut second) = (self.clone(), self.clone());
        (first.shape[axis], second.shape[axis]) = (cut, self.shape[axis] - cut);
        let segmented = segmented.filter(|&(along, _)| along == axis);
        let skipped = segmented.map_or(0, |_| cut * self.shape[axis + 1..].iter().product::<usize>());
        for (track, map) in second.tracks.iter_mut().zip(&groups.maps) {
            let segments = segmented.map_or(0, |(_, len)| (skipped / len) as isize * map.segment_stride);
            track.offset =
                track.offset.wrapping_add_signed((cut / map.blocks[axis]) as isize * track.strides[axis] + segments);
        }
        Some([(first, 0), (second, skipped)])
    }

    /// The rows and columns of a grouped plan's matrices.
    pub(crate) fn matrix(&self) -> [usize; 2] {
        [self.shape[self.shape.len() - 2], self.shape[self.shape.len() - 1]]
    }

    /// The height and width of a group that is not cut short, if there are groups.
    pub(crate) fn group_shape(&self) -> Option<[usize; 2]> {
        let ([height, width], [rows, columns]) = (self.groups.as_ref()?.group?, self.matrix());
        Some([height.min(rows), width.min(columns)])
    }
}
