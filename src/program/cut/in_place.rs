//! Keeps a pass from reading an old value that has been overwritten.

use super::{Cutter, Placement, Planned, Schedule, Slot};
use crate::error::Result;
use crate::layout::Layout;
use crate::plan::{Level, Plan};
use crate::program::{Kernel, Step, live_nodes};
use smallvec::smallvec;

impl Schedule {
    /// Adds a pass that copies a slot to scratch, and gives the slot of that.
    pub(super) fn copy(&mut self, slot: Slot) -> Result<Slot> {
        let (from, to) = (&self.placements[slot], self.placements.len());
        let copy = Placement::packed(from.dtype, Layout::row_major(from.layout.shape())?);
        if !copy.layout.is_empty() {
            let plan = Plan::new(&[(&from.layout, from.bits)], &[(&copy.layout, copy.bits)], &[]);
            self.passes.push(Planned { kernel: Kernel::copy(from.dtype), plan, slots: smallvec![slot, to] });
        }
        self.placements.push(copy);
        Ok(to)
    }
}

impl Planned {
    fn written(&self) -> &[Slot] {
        &self.slots[self.plan.inputs().len()..]
    }

    /// Whether a job may have this input in the memory of this output. See [`Job`](crate::backend::Job).
    fn updates_safely(&self, input: usize, output: usize) -> bool {
        let (Self { kernel, plan, .. }, track) = (self, self.plan.inputs().len() + output);
        let keeps_order = plan.groups.as_ref().is_none_or(|groups| {
            let (map, nodes) = (&groups.maps[track], kernel.nodes.iter());
            let is_read_first = !nodes.clone().any(|node| matches!(node.step, Step::Reduce(..)))
                || kernel.outputs.len() == 1
                || live_nodes(nodes.map(|node| &node.args), &kernel.outputs[output..=output])[input];
            let is_plain = map.level == Level::Element && !map.is_blocked && map.indexed.is_none();
            is_read_first && is_plain && *map == groups.maps[input] && plan.tracks[track].bits > 4
        });
        keeps_order && plan.tracks[input] == plan.tracks[track]
    }
}

impl Cutter<'_> {
    /// Notes the old values that the next pass would find overwritten.
    pub(super) fn note_overwritten(&mut self, pass: &Planned) {
        let inputs = pass.slots[..pass.plan.inputs().len()].iter().enumerate();
        for (input, slot) in inputs.filter(|(_, slot)| self.updated.contains(slot)) {
            let output = pass.written().iter().position(|written| written == slot);
            if self.schedule.passes.iter().any(|earlier| earlier.written().contains(slot))
                || output.is_some_and(|output| !pass.updates_safely(input, output))
            {
                self.overwritten.push(*slot);
            }
        }
    }
}
