//! Cuts a grouped plan into panels, and those into strips.

use super::view::Shape;
use crate::backend::cpu::policy::{FEWEST_SHARES, Policy};
use crate::layout::Dims;
use crate::plan::{Groups, Level, Plan, Track};
use smallvec::SmallVec;
use std::ops::Range;

/// With fewer groups side by side than this, vectors run along each group even if it has to be transposed for that.
const FEWEST_LANES: usize = 32;

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Geometry {
    /// The height and width of a group that is not cut short. A plan without groups is given some.
    sides: [usize; 2],
    /// The length of the blocks within groups, or 1.
    pub block: usize,
    /// Each track's level. An input's may be coarser than the plan says.
    pub levels: SmallVec<[Level; 6]>,
    /// Whether a line of an array holds one value from each group, and not all values of one.
    pub is_across: bool,
    /// The axes in the order in which panels advance. A panel has several groups along the first two at most.
    cuts: Dims<Cut>,
    /// The most elements of a group that a panel has, and that a strip has. Where either cuts, it is a power of two.
    segment_len: usize,
    strip_len: usize,
    /// Whether a panel is small enough to keep values from one stage to the next, which otherwise computes them again.
    pub keeps_values: bool,
    /// Whether some operand is transposed on its way to or from an array.
    pub transposes: bool,
}

/// How an axis of the plan is cut.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Cut {
    axis: usize,
    len: usize,
    /// A group's length on it.
    side: usize,
    /// The most groups that a panel takes. A short group at the end is taken alone.
    take: usize,
}

impl Cut {
    fn whole_groups(&self) -> usize {
        self.len / self.side
    }

    fn panels(&self) -> usize {
        self.whole_groups().div_ceil(self.take) + usize::from(!self.len.is_multiple_of(self.side))
    }
}

/// `len` indices on an axis of the plan, `step` apart.
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    pub axis: usize,
    pub len: usize,
    pub step: usize,
}

/// Some groups of one shape, or one segment of each.
#[derive(Clone, Default)]
pub(super) struct Panel {
    /// The index of the first group's first element.
    pub corner: Dims<usize>,
    /// Where the groups lie, slowest first.
    pub spans: [Span; 2],
    pub width: usize,
    pub segment: usize,
    /// The numbers of the elements that it has of each group.
    pub elements: Range<usize>,
}

impl Panel {
    pub fn as_strip(&self) -> Strip<'_> {
        Strip { panel: self, number: 0, elements: self.elements.clone() }
    }

    pub fn groups(&self) -> usize {
        self.spans[0].len * self.spans[1].len
    }
}

/// The same elements of each of a panel's groups.
#[derive(Clone)]
pub(super) struct Strip<'a> {
    pub panel: &'a Panel,
    /// Its place among the panel's strips.
    pub number: usize,
    pub elements: Range<usize>,
}

/// The least block above 1 that an input has on an axis along which it moves.
fn input_block(plan: &Plan, groups: &Groups, axis: usize) -> Option<usize> {
    let moving = (0..plan.inputs().len()).filter(|&input| moves(plan, groups, input, axis));
    moving.map(|input| groups.maps[input].blocks[axis]).filter(|&block| block > 1).min()
}

fn moves(plan: &Plan, groups: &Groups, track: usize, axis: usize) -> bool {
    let by = groups.maps[track].indexed.map_or(track, |indexed| indexed.by);
    (plan.tracks[track].strides[axis] | plan.tracks[by].strides[axis]) != 0
        && groups.maps[track].blocks[axis] < plan.shape[axis]
}

/// The operands with the most addresses, which decide the order of the loops, each with its fastest axis.
fn dense_operands<'a>(plan: &'a Plan, groups: &Groups) -> SmallVec<[(&'a Track, usize); 4]> {
    let (rank, tracks) = (plan.shape.len(), (0..plan.operands().len()).filter(|&track| !groups.maps[track].is_index));
    let moving = |track: usize| (0..rank).rev().filter(move |&axis| moves(plan, groups, track, axis));
    let reach = |track: usize| moving(track).filter(|&axis| groups.maps[track].blocks[axis] == 1).count();
    let fastest = |track: usize| {
        moving(track).min_by_key(|&axis| plan.tracks[track].strides[axis].unsigned_abs().wrapping_sub(1))
    };
    let most = tracks.clone().map(reach).max();
    let dense = tracks.filter(|&track| Some(reach(track)) == most);
    dense.map(|track| (&plan.tracks[track], fastest(track).unwrap_or(rank - 1))).collect()
}

/// The sides of the groups, and the length of their blocks or 1. Where the plan has no groups, they are made about
/// `width` wide. Where it has no blocks, those of an input serve, so that what depends on that alone is done once.
fn sets(plan: &Plan, groups: &Groups, width: usize) -> ([usize; 2], usize) {
    let (rank, [rows, columns]) = (plan.shape.len(), plan.matrix());
    let on_columns = groups.block.or_else(|| input_block(plan, groups, rank - 1));
    let block = on_columns.filter(|block| block.is_power_of_two() && (8..=128).contains(block));
    let [height, width] =
        groups.group.unwrap_or_else(|| match (block, on_columns, input_block(plan, groups, rank - 2)) {
            (Some(block), ..) => [1, width.next_multiple_of(block)],
            (_, Some(width), _) => [1, width],
            (.., Some(height)) => [height, 1],
            _ => [1, width],
        });
    let sides @ [height, width] = [height.min(rows), width.min(columns)];
    let is_aligned = |block: &usize| width.is_multiple_of(*block) || (height == 1 && width == columns);
    (sides, groups.block.or(block.filter(is_aligned)).unwrap_or(1))
}

/// The coarsest level that a track can have among these sets.
fn level(plan: &Plan, groups: &Groups, track: usize, [height, width]: [usize; 2], block: usize) -> Level {
    let (map, columns) = (&groups.maps[track], plan.shape.len() - 1);
    let stays = |axis: usize, len: usize| {
        !moves(plan, groups, track, axis) || (len < plan.shape[axis] && map.blocks[axis].is_multiple_of(len))
    };
    map.level.max(match () {
        () if track >= plan.inputs().len() => Level::Element,
        () if stays(columns - 1, height) && stays(columns, width) => Level::Group,
        () if block > 1 && stays(columns, block) => Level::Block,
        () => Level::Element,
    })
}

impl Geometry {
    pub fn new(plan: &Plan, groups: &Groups, policy: &Policy) -> Self {
        let (rank, dense) = (plan.shape.len(), dense_operands(plan, groups));
        let bits: usize = dense.iter().map(|(track, _)| track.bits as usize).sum();
        let plain_room = 1 << (policy.group_strip_bytes * 8 / bits).max(1).ilog2();
        let transposed_width = policy.transposed_strip_len.div_ceil(policy.transposed_depth);
        let width = match dense.iter().filter(|&&(_, axis)| axis == rank - 1).count() {
            0 => 1,
            along if along < dense.len() => transposed_width,
            _ => plain_room,
        };
        let (sides @ [height, width], block) = sets(plan, groups, width);
        let side = |axis: usize| (axis + 2).checked_sub(rank).map_or(1, |side| sides[side]);
        let inner = if width == 1 && height > 1 { rank - 2 } else { rank - 1 };
        let segment_len = groups.segment.unwrap_or(height * width);
        // Fewer long groups can be kept once they are transposed. Below a quarter of the depth, the runs are too short.
        let keepable = 1 << (policy.kept_len / segment_len).max(1).ilog2();
        let is_shallow =
            dense[0].1 != inner && (policy.transposed_depth / 4..policy.transposed_depth).contains(&keepable);
        let depth = if is_shallow { keepable } else { policy.transposed_depth };
        // An input that cannot be kept would be transposed in every stage, and an output is only once.
        let follows_input =
            segment_len.saturating_mul(depth) > policy.kept_len && dense.iter().all(|(track, _)| track.bits >= 8);
        let &(lead, lead_axis) = dense.iter().find(|&&(_, axis)| axis == inner && !follows_input).unwrap_or(&dense[0]);
        let mut cuts: Dims<_> =
            (0..rank).rev().map(|axis| Cut { axis, len: plan.shape[axis], side: side(axis), take: 1 }).collect();
        cuts.sort_by_key(|cut| (cut.whole_groups() == 1, lead.strides[cut.axis].unsigned_abs().wrapping_sub(1)));
        let lies_across = cuts[0].axis == lead_axis && cuts[0].side == 1 && cuts[0].len >= FEWEST_LANES;
        let is_across = lies_across || (segment_len < FEWEST_LANES && !segment_len.is_multiple_of(8));

        // An operand that is fastest along another axis is transposed, for which a strip needs some depth that way.
        let along = if lies_across { lead_axis } else { inner };
        let transposed = dense.iter().map(|&(_, axis)| axis).find(|&axis| axis != along);
        let room = match transposed {
            Some(_) => policy.transposed_strip_len,
            // Wide tiles are used where they lie. The more lie side by side, the longer are the runs that memory sees.
            None if height > 1 && (policy.join_rows_below..plan.shape[rank - 1]).contains(&width) => {
                plain_room.max(policy.kept_len.min(plan.len() / FEWEST_SHARES))
            }
            None => plain_room,
        };
        if let Some(mut at) = cuts.iter().position(|cut| Some(cut.axis) == transposed) {
            if at > 1 {
                cuts[1..=at].rotate_right(1);
                at = 1;
            }
            cuts[at].take = depth.div_ceil(cuts[at].side).min(cuts[at].whole_groups());
        }
        if is_across {
            cuts[0].take =
                if transposed.is_some() { transposed_width } else { policy.lanes }.min(cuts[0].whole_groups());
        }
        for (this, other) in [(0, 1), (1, 0)] {
            let fitting = room / segment_len / cuts[other].take;
            cuts[this].take = fitting.clamp(cuts[this].take, cuts[this].whole_groups());
        }
        let count = cuts[0].take * cuts[1].take;
        let fitting = (room / count).max(block).max(8);
        Self {
            sides,
            block,
            levels: (0..plan.tracks.len()).map(|track| level(plan, groups, track, sides, block)).collect(),
            is_across,
            transposes: transposed.is_some(),
            cuts,
            segment_len,
            strip_len: if segment_len < 2 * fitting { segment_len } else { 1 << fitting.ilog2() },
            keeps_values: count.saturating_mul(segment_len) <= policy.kept_len,
        }
    }

    /// Whether a line holds the values of one group, and their number is always a multiple of `len`, which divides 8.
    pub fn has_lines_in_steps_of(&self, len: usize) -> bool {
        let columns = self.cuts.iter().find(|cut| cut.axis + 1 == self.cuts.len());
        !self.is_across && columns.is_some_and(|cut| (cut.len | cut.side).is_multiple_of(len))
    }

    /// The elements that share a value of this level in a strip, where no edge cuts them short.
    pub fn run_len(&self, level: Level) -> usize {
        if level == Level::Block { self.block } else { self.strip_len }
    }

    fn segments(&self) -> usize {
        (self.sides[0] * self.sides[1]).div_ceil(self.segment_len)
    }

    pub fn panels(&self) -> usize {
        self.cuts.iter().map(Cut::panels).product::<usize>() * self.segments()
    }

    pub fn panel(&self, mut index: usize) -> Panel {
        let rank = self.cuts.len();
        let (mut corner, mut spans, mut sides) = (Dims::from_elem(0, rank), [Span::default(); 2], self.sides);
        for (place, cut) in self.cuts.iter().enumerate() {
            let (panels, whole) = (cut.panels(), cut.whole_groups());
            let first = (index % panels * cut.take).min(whole);
            index /= panels;
            corner[cut.axis] = first * cut.side;
            if first == whole {
                sides[cut.axis + 2 - rank] = cut.len - corner[cut.axis];
            }
            if place < 2 {
                spans[1 - place] = Span { axis: cut.axis, len: (whole - first).clamp(1, cut.take), step: cut.side };
            }
        }
        let start = index * self.segment_len;
        let elements = start..(start + self.segment_len).min(sides[0] * sides[1]);
        Panel { corner, spans, width: sides[1], segment: index, elements }
    }

    /// The most strips in a panel.
    pub fn strips(&self) -> usize {
        self.segment_len.div_ceil(self.strip_len)
    }

    pub fn strip<'a>(&self, panel: &'a Panel, number: usize) -> Option<Strip<'a>> {
        let start = panel.elements.start + number * self.strip_len;
        let elements = start..(start + self.strip_len).min(panel.elements.end);
        (!elements.is_empty()).then_some(Strip { panel, number, elements })
    }

    /// The numbers, within a group, of the values that these elements have at a level.
    pub fn values(&self, level: Level, elements: &Range<usize>) -> Range<usize> {
        let shift = self.block.trailing_zeros();
        match level {
            Level::Element => elements.clone(),
            Level::Block => elements.start >> shift..(elements.end + self.block - 1) >> shift,
            Level::Group | Level::Uniform => 0..1,
        }
    }

    pub fn shape(&self, level: Level, strip: &Strip<'_>) -> Shape {
        let (groups, values) = (strip.panel.groups(), self.values(level, &strip.elements).len());
        if self.is_across { Shape { lines: values, len: groups } } else { Shape { lines: groups, len: values } }
    }

    /// The most values in an array.
    pub fn capacity(&self, level: Level) -> usize {
        self.cuts[0].take * self.cuts[1].take * self.values(level, &(0..self.strip_len)).len()
    }
}
