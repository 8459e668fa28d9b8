//! How to loop over a set of layouts. Every back end runs the same plan.

mod groups;

pub(crate) use groups::{Grouping, Groups, Indexed, Level, Map, Request, Swizzle, WHOLE, common_divisor};

use crate::error::List;
use crate::layout::{Dims, Layout};
use smallvec::SmallVec;
use std::{cmp::Reverse, fmt};

/// The loop that an operation runs: merged axes, and each operand's path through its buffer.
///
/// It is for printing; the text may change between releases.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(crate) kind: Loop,
    /// Slowest axis first, in the order of the first output. There is at least one axis, and if there are several,
    /// none is shorter than 2.
    pub(crate) shape: Dims<usize>,
    /// The inputs, then the outputs, then one track for each `Step::Position`.
    pub(crate) tracks: SmallVec<[Track; 3]>,
    inputs: usize,
    outputs: usize,
    /// With these, the plan keeps their promises about its axes in place of those above, and its kind says nothing.
    pub(crate) groups: Option<Box<Groups>>,
}

/// The fastest loop that the strides allow. `Gather` is correct for every plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Loop {
    /// One axis, on which every operand is contiguous or broadcast.
    Flat,
    /// As `Flat` on the last axis, with more axes outside it.
    Rows,
    /// Some operand is fastest along this other axis.
    Tiled {
        axis: usize,
    },
    Gather,
}

/// How an operand moves as the last axis advances.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    Contiguous,
    Broadcast,
    /// With gaps, or backwards.
    Strided,
    /// Slower than along the axis of `Loop::Tiled`.
    Transposed,
}

/// One operand's addresses, in elements from the start of its buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Track {
    /// The room that an element takes in memory: 4, 8, 16, 32 or 64. A position, which has no memory, has 0.
    pub bits: u32,
    pub offset: usize,
    pub strides: Dims<isize>,
    pub access: Access,
}

impl Plan {
    /// Plans a loop over layouts of one shape, each with its `Track::bits`. There is at least one output.
    pub(crate) fn new(inputs: &[(&Layout, u32)], outputs: &[(&Layout, u32)], positions: &[Layout]) -> Self {
        let lead = outputs[0].0;
        let layouts = || inputs.iter().chain(outputs).copied().chain(positions.iter().map(|layout| (layout, 0)));
        let start = |(layout, bits): (&Layout, u32)| Track {
            bits,
            offset: layout.offset(),
            strides: Dims::new(),
            access: Access::Contiguous,
        };
        let tracks = layouts().map(start).collect();
        let mut plan = Self {
            kind: Loop::Flat,
            shape: Dims::new(),
            tracks,
            inputs: inputs.len(),
            outputs: outputs.len(),
            groups: None,
        };

        let mut axes: Dims<usize> = (0..lead.rank()).filter(|&axis| lead.shape()[axis] > 1).collect();
        axes.sort_unstable_by_key(|&axis| Reverse(lead.strides()[axis].unsigned_abs()));
        if axes.is_empty() || lead.is_empty() {
            plan.shape.push(lead.len());
            plan.tracks.iter_mut().for_each(|track| track.strides.push(1));
            return plan;
        }
        for axis in axes {
            let strides = layouts().map(|(layout, _)| layout.strides()[axis]).collect();
            plan.push_axis(lead.shape()[axis], strides);
        }
        plan.choose_loop();
        plan
    }

    /// What [`Self::new`] gives for one contiguous input and output, without its search.
    #[cfg(feature = "cuda")]
    #[inline]
    pub(crate) fn flat(len: usize, [input_bits, output_bits]: [u32; 2], has_position: bool) -> Self {
        let track =
            |bits| Track { bits, offset: 0, strides: Dims::from_buf_and_len([1; 5], 1), access: Access::Contiguous };
        let tracks = SmallVec::from_buf_and_len(
            [track(input_bits), track(output_bits), track(0)],
            2 + usize::from(has_position),
        );
        Self {
            kind: Loop::Flat,
            shape: Dims::from_buf_and_len([len; 5], 1),
            tracks,
            inputs: 1,
            outputs: 1,
            groups: None,
        }
    }

    /// Adds a faster axis, turned so that the first output ascends, and merges it with the last if all tracks allow.
    fn push_axis(&mut self, len: usize, mut strides: SmallVec<[isize; 8]>) {
        if strides[self.inputs] < 0 {
            for (track, stride) in self.tracks.iter_mut().zip(&mut strides) {
                track.offset = track.offset.wrapping_add_signed((len - 1) as isize * *stride);
                *stride = -*stride;
            }
        }
        let continues = |(track, stride): (&Track, &isize)| {
            track.strides.last().is_some_and(|&outer| stride.checked_mul(len as isize) == Some(outer))
        };
        let merges = self.tracks.iter().zip(&strides).all(continues);
        let outer = if merges { self.shape.pop() } else { None };
        self.shape.push(len * outer.unwrap_or(1));
        for (track, stride) in self.tracks.iter_mut().zip(strides) {
            track.strides.truncate(self.shape.len() - 1);
            track.strides.push(stride);
        }
    }

    fn choose_loop(&mut self) {
        let last = self.shape.len() - 1;
        let mut tile_axis = None;
        for track in &mut self.tracks {
            track.access = match track.strides[last] {
                0 => Access::Broadcast,
                1 => Access::Contiguous,
                _ => {
                    let moving = (0..=last).rev().filter(|&axis| track.strides[axis] != 0);
                    let fastest = moving.min_by_key(|&axis| track.strides[axis].unsigned_abs()).unwrap_or(last);
                    let joins_tile = track.bits != 0 && fastest != last && *tile_axis.get_or_insert(fastest) == fastest;
                    if joins_tile { Access::Transposed } else { Access::Strided }
                }
            };
        }
        self.kind = match tile_axis {
            Some(axis) => Loop::Tiled { axis },
            None if self.operands().iter().any(|track| track.access == Access::Strided) => Loop::Gather,
            None if last == 0 => Loop::Flat,
            None => Loop::Rows,
        };
    }

    /// The number of elements.
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The tracks that address memory: the inputs, then the outputs.
    pub(crate) fn operands(&self) -> &[Track] {
        &self.tracks[..self.inputs + self.outputs]
    }

    pub(crate) fn inputs(&self) -> &[Track] {
        &self.tracks[..self.inputs]
    }

    pub(crate) fn outputs(&self) -> &[Track] {
        &self.operands()[self.inputs..]
    }

    pub(crate) fn positions(&self) -> &[Track] {
        &self.tracks[self.inputs + self.outputs..]
    }

    /// Whether the two differ only in lengths, strides and offsets.
    pub(crate) fn loops_like(&self, other: &Self) -> bool {
        let manner = |track: &Track| (track.bits, track.access);
        (self.kind, self.shape.len()) == (other.kind, other.shape.len())
            && self.groups == other.groups
            && self.tracks.iter().map(manner).eq(other.tracks.iter().map(manner))
    }

    /// Whether every output narrower than a device's smallest store ascends, as a job requires.
    pub(crate) fn suits_stores_of(&self, bits: u32) -> bool {
        self.outputs().iter().all(|track| track.bits >= bits || self.ascends(track))
    }

    /// Whether a track's addresses rise in loop order. The first output's always do.
    pub(crate) fn ascends(&self, track: &Track) -> bool {
        let step = |inner: isize, (&len, &stride): (&usize, &isize)| {
            (stride > inner).then(|| inner + (len as isize - 1) * stride)
        };
        self.shape.iter().zip(&track.strides).rev().try_fold(0, step).is_some()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            _ if self.groups.is_some() => write!(f, "grouped loop")?,
            Loop::Flat => write!(f, "flat loop")?,
            Loop::Rows => write!(f, "row loop")?,
            Loop::Tiled { axis } => write!(f, "loop tiled on axes {axis} and {}", self.shape.len() - 1)?,
            Loop::Gather => write!(f, "gather loop")?,
        }
        write!(f, " over [{}]", List(&self.shape))?;
        if let Some([height, width]) = self.group_shape() {
            write!(f, ", in groups of {height} × {width}")?;
        }
        for (name, len) in
            self.groups.iter().flat_map(|groups| [("segments", groups.segment), ("blocks", groups.block)])
        {
            len.map_or(Ok(()), |len| write!(f, ", in {name} of {len}"))?;
        }
        for (role, tracks) in [("input", self.inputs()), ("output", self.outputs()), ("noise", self.positions())] {
            for (index, Track { strides, offset, access, .. }) in tracks.iter().enumerate() {
                let access = format!("{access:?}").to_lowercase();
                write!(f, "\n  {role} {index}: strides {strides:?}, offset {offset}, {access}")?;
            }
        }
        Ok(())
    }
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use super::*;

    #[test]
    fn the_flat_shortcut_equals_the_planner() {
        for (len, positions) in [(1, 0), (1, 1), (77, 0), (77, 1)] {
            let layouts = [Layout::flat(len)];
            let planned = Plan::new(&[(&layouts[0], 32)], &[(&layouts[0], 8)], &layouts[..positions]);
            assert_eq!(Plan::flat(len, [32, 8], positions == 1), planned);
        }
    }
}
