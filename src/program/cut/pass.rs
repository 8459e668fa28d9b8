//! From a draft to a kernel and its plan.

use super::draft::Draft;
use super::graph::{Kind, Rows};
use super::{Cutter, Placement, Planned, Root, Slot};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::{Dims, Layout, MAX_RANK};
use crate::plan::{Access, Indexed, Level, Map, Plan, Request, Track, WHOLE};
use crate::program::extent::{Extent, counts, indexed};
use crate::program::lower::Builder;
use crate::program::{Args, Kernel, MAX_INPUTS, NodeId, Reduction, Step};
use smallvec::SmallVec;

/// A program's own inputs, and as many stored values.
const MAX_PASS_INPUTS: usize = 2 * MAX_INPUTS;

impl Cutter<'_> {
    /// `None` if the axes of its groups do not merge.
    pub(super) fn plan(&self, draft: &Draft, roots: &[Root]) -> Result<Option<Planned>> {
        let used = || self.values.iter().enumerate().filter(|&(id, _)| draft.is_used[id]);
        let levels = self.promoted(draft, roots);
        let mut operands = SmallVec::<[_; 6]>::new();
        for (id, value) in used() {
            if let Kind::Stored { slot, rows, .. } = value.kind {
                operands.push((slot, rows, value.extents.clone(), levels[id]));
            }
        }
        let values = operands.len();
        for &(index, level) in &draft.members {
            let Root { slot, ref extents, raises, rows, .. } = roots[index];
            let extents = match level {
                _ if raises => super::padded(&[], extents.len()),
                Level::Element => draft.domain.clone(),
                _ => extents.clone(),
            };
            operands.push((slot, rows, extents, level));
        }
        let (mut tracks, mut slots, mut index_inputs) = (SmallVec::<[_; 6]>::new(), SmallVec::new(), Vec::new());
        for (slot, rows, extents, level) in operands {
            let Some(rows) = rows else {
                tracks.push(track(&self.schedule.placements[slot], &extents, level, draft));
                slots.push(slot);
                continue;
            };
            let by = values + index_inputs.len();
            let (index_slot, [table, indices], indexed) = self.indexed(slot, rows, by)?;
            let [mut own, mut of_indices] = [&table, &indices].map(|it| track(it, &extents, level, draft));
            (own.1.indexed, of_indices.1.is_index) = (Some(indexed), true);
            tracks.push(own);
            slots.push(slot);
            index_inputs.push((index_slot, indices.dtype, of_indices));
        }
        let inputs = values + index_inputs.len();
        if inputs > MAX_PASS_INPUTS {
            return Err(Error::Limit { what: "inputs and stored reductions in one pass", limit: MAX_PASS_INPUTS });
        }
        slots.insert_many(values, index_inputs.iter().map(|&(slot, ..)| slot));
        let kernel = self.kernel(draft, roots, index_inputs.iter().map(|&(_, dtype, _)| dtype));
        tracks.insert_many(values, index_inputs.into_iter().map(|(.., track)| track));
        for (id, value) in used().filter(|(_, value)| matches!(value.kind, Kind::Position)) {
            let layout = Layout::row_major(&counts(&value.extents))?;
            let placement = Placement { dtype: DType::U64, bits: 0, layout, swizzle: None };
            tracks.push(track(&placement, &value.extents, levels[id], draft));
        }

        let (shape, outputs) = (counts(&draft.domain), draft.members.len());
        let is_strided = |(_, map): &(Track, Map)| {
            map.swizzle.is_none() && map.indexed.is_none() && map.blocks.iter().all(|&block| block == 1)
        };
        let is_elementwise = draft.group.is_none()
            && draft.block.is_none()
            && tracks.iter().all(is_strided)
            // So that the loop does not depend on the size.
            && !used().any(|(_, value)| matches!(value.kind, Kind::Stored { repeats: Some(Level::Element), .. }))
            && draft.members.iter().all(|&(index, level)| level == Level::Element && !roots[index].raises);
        if is_elementwise {
            let layouts =
                tracks.iter().map(|(track, _)| Layout::strided(&shape, &track.strides, track.offset, usize::MAX));
            let layouts = layouts.collect::<Result<Vec<_>>>()?;
            let operands: Vec<_> =
                layouts.iter().zip(&tracks).map(|(layout, (track, _))| (layout, track.bits)).collect();
            let plan = Plan::new(&operands[..inputs], &operands[inputs..][..outputs], &layouts[inputs + outputs..]);
            if plan.suits_stores_of(self.options.store_bits) {
                return Ok(Some(Planned { kernel, plan, slots }));
            }
        }
        let is_ordered = kernel.is_ordered();
        let (group, block, segment) = (draft.group.as_ref(), draft.block.as_ref(), draft.segment);
        let request = Request { shape: &shape, group, block, segment, is_ordered, tracks: &tracks, inputs, outputs };
        Ok(Plan::grouped(&request).map(|plan| Planned { kernel, plan, slots }))
    }

    /// The slot of the indices; a tensor and its indices, both in the shape of the rows; and the step between them.
    fn indexed(&self, slot: Slot, rows: Rows, by: usize) -> Result<(Slot, [Placement; 2], Indexed)> {
        let Kind::Stored { slot: index_slot, .. } = self.value(rows.indices).kind else {
            unreachable!("indices are stored first")
        };
        let [table, indices] = [slot, index_slot].map(|slot| &self.schedule.placements[slot]);
        let (axis, added, zeros) = (rows.axis, indices.layout.rank() - rows.rank, [0; MAX_RANK]);
        let shape = indexed(table.layout.shape(), axis, &indices.layout.shape()[added..]);
        let view = |of: &Placement, strides: Dims<isize>| {
            Layout::strided(&shape, &strides, of.layout.offset(), usize::MAX).map(|layout| Placement { layout, ..*of })
        };
        let views = [
            view(table, indexed(table.layout.strides(), axis, &zeros[..rows.rank]))?,
            view(indices, indexed(&zeros[..table.layout.rank()], axis, &indices.layout.strides()[added..]))?,
        ];
        let (len, stride) = (table.layout.shape()[axis], table.layout.strides()[axis]);
        let limit = (len as u64 - 1).min(indices.dtype.format().extremes().1) + 1;
        Ok((index_slot, views, Indexed { by, limit, stride: if len > 1 { stride } else { 0 } }))
    }

    /// Each value's level, with those that go straight into a coarse output raised to its level.
    fn promoted(&self, draft: &Draft, roots: &[Root]) -> Vec<Level> {
        let mut levels = draft.levels(&self.values);
        let mut pending: Vec<_> = draft
            .members
            .iter()
            .filter(|member| !roots[member.0].raises)
            .map(|&(index, level)| (roots[index].value, level))
            .collect();
        while let Some((id, level)) = pending.pop() {
            if levels[id as usize] < level && !matches!(self.value(id).kind, Kind::Reduce(_)) {
                levels[id as usize] = level;
                pending.extend(self.value(id).args.iter().map(|&arg| (arg, level)));
            }
        }
        levels
    }

    fn kernel(&self, draft: &Draft, roots: &[Root], indices: impl Iterator<Item = DType>) -> Kernel {
        let used = || self.values.iter().enumerate().filter(|&(id, _)| draft.is_used[id]);
        let (mut builder, mut nodes) = (Builder::default(), vec![0; self.values.len()]);
        let stored = used().filter(|(_, value)| matches!(value.kind, Kind::Stored { .. }));
        let inputs = stored.map(|(id, value)| (Some(id), value.dtype)).chain(indices.map(|dtype| (None, dtype)));
        for (index, (id, dtype)) in inputs.enumerate() {
            let node = builder.node(dtype, Step::Input(index), &[]);
            id.inspect(|&id| nodes[id] = node);
        }
        let mut positions = 0..;
        for (id, value) in used() {
            let args: Args = value.args.iter().map(|&arg| nodes[arg as usize]).collect();
            nodes[id] = match &value.kind {
                Kind::Stored { .. } => continue,
                Kind::Position => builder.node(value.dtype, Step::Position(positions.next().unwrap_or_default()), &[]),
                Kind::Elementwise(step) => builder.node(value.dtype, step.clone(), &args),
                Kind::Copy => args[0],
                Kind::Reduce(reduce) => builder.reduce_at(reduce.how, draft.level_of(reduce), &args),
            };
        }
        let mut output = |root: &Root| -> NodeId {
            let node = nodes[root.value as usize];
            if root.raises { builder.reduce_at(Reduction::Amax, Level::Uniform, &[node]) } else { node }
        };
        let outputs = draft.members.iter().map(|&(index, _)| output(&roots[index])).collect();
        builder.finish(outputs).kernel
    }
}

/// The way through a buffer that stores a value of these extents.
fn track(placement: &Placement, extents: &[Extent], level: Level, draft: &Draft) -> (Track, Map) {
    let Placement { bits, ref layout, swizzle, .. } = *placement;
    let mut track = Track { bits, offset: layout.offset(), strides: SmallVec::new(), access: Access::Strided };
    let mut map = Map { level, swizzle, ..Map::default() };
    let axes = std::iter::repeat_n((1, 0), extents.len() - layout.rank()).chain(layout.axes());
    let segments = draft.group.as_ref().filter(|_| draft.segment.is_some() && level == Level::Group);
    for (axis, ((len, stride), (extent, domain))) in axes.zip(extents.iter().zip(&draft.domain)).enumerate() {
        let block = if extent.block == WHOLE { WHOLE } else { (extent.block / domain.block).max(1) };
        let counts_segments = segments.is_some_and(|group| axis + 1 == group.axes.end);
        if counts_segments {
            map.segment_stride = stride;
        }
        let moves = len > 1 && !counts_segments;
        // Back ends trust these addresses, so a mistake in the shapes must not get past here.
        assert!(!moves || (domain.count() - 1) / block < len, "a track leaves its buffer");
        track.strides.push(if moves { stride } else { 0 });
        map.blocks.push(block);
    }
    (track, map)
}
