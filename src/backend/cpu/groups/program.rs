//! A kernel as tasks on the arrays of a strip.

use super::geometry::{Geometry, Strip};
use super::reduce::Combiner;
use super::search::Search;
use super::view::Shape;
use crate::backend::cpu::chain::{Chain, REDUCED};
use crate::backend::cpu::fused::Schedule;
use crate::dtype::DType;
use crate::plan::Level;
use smallvec::SmallVec;

/// An index into [`Program::arrays`].
pub(super) type ArrayId = usize;
pub(super) type ArrayIds = SmallVec<[ArrayId; 4]>;

#[derive(Default)]
pub(super) struct Program {
    pub arrays: Vec<Array>,
    pub stages: Vec<Stage>,
    /// For `Task::Evaluate`.
    pub formulas: Vec<Formula>,
    /// Each track's bit pattern.
    pub uniform_outputs: SmallVec<[(usize, u64); 2]>,
}

impl Program {
    /// About the time that a task takes for each element, as `Chain::cost` counts it, if it prefetches meanwhile.
    pub fn cost(&self, task: &Task) -> usize {
        match *task {
            Task::Chain { ref chain, .. } => chain.cost(),
            Task::Evaluate(index) if self.formulas[index].level == Level::Element => 4,
            Task::Reduce { from, .. } if self.arrays[from].size == 2 => 2,
            Task::SumLines { .. } | Task::Raise { .. } => 2,
            _ => 0,
        }
    }
}

pub(super) struct Array {
    pub level: Level,
    /// The bytes in a value.
    pub size: usize,
    /// A later stage reads it, so each strip has a copy of its own.
    pub is_kept: bool,
    /// It is of elements, but holds only the result of each [`REDUCED`] of them.
    pub is_reduced: bool,
    /// Whether a chain fills it, how many tasks read it, and how many of those are chains.
    pub is_chained: bool,
    pub readers: usize,
    pub chained_readers: usize,
    /// How many find each group's extreme among 16-bit floats.
    pub extreme_readers: usize,
    /// The chain that fills it may clear single elements.
    pub is_guarded_by_element: bool,
}

impl Array {
    /// Whether it can be written past the caches, given that a store reads it.
    pub fn may_stream(&self) -> bool {
        self.is_chained && self.readers == 1
    }

    /// Whether its readers can take groups whose rows lie apart.
    pub fn may_be_tiles(&self) -> bool {
        self.level == Level::Element && self.readers == self.chained_readers + self.extreme_readers
    }

    pub fn shape(&self, geometry: &Geometry, strip: &Strip<'_>) -> Shape {
        let Shape { lines, len } = geometry.shape(self.level, strip);
        match (self.is_reduced, geometry.is_across) {
            (false, _) => Shape { lines, len },
            (true, false) => Shape { lines, len: len / REDUCED },
            (true, true) => Shape { lines: lines.div_ceil(REDUCED), len },
        }
    }
}

/// What can be done before the next reduction over groups is known.
#[derive(Default)]
pub(super) struct Stage {
    /// On values of groups. These come first.
    pub for_panel: Vec<Task>,
    pub for_each_strip: Vec<Task>,
}

pub(super) enum Task {
    /// If it `repeats` an earlier stage's load, what that one gathered is still there.
    Load {
        track: usize,
        to: ArrayId,
        repeats: bool,
    },
    /// Numbers the elements of each block or group.
    Index {
        level: Level,
        to: ArrayId,
    },
    /// Repeats each value at a finer level.
    Repeat {
        from: ArrayId,
        to: ArrayId,
    },
    /// Lets the task that fills an array write straight to this output, if the layout allows.
    Offer {
        array: ArrayId,
        track: usize,
    },
    Evaluate(usize),
    /// The results are zero bits where the `guard` is false.
    Chain {
        chain: Box<Chain>,
        sources: ArrayIds,
        guard: Option<ArrayId>,
        to: ArrayId,
    },
    /// The first rounds of an `f32` sum across lines, of `f32` or `bf16`.
    SumLines {
        from: ArrayId,
        to: ArrayId,
    },
    /// An array of groups is complete after the last strip. Until then, `pending` holds the sums of earlier ones.
    Reduce {
        combiner: Combiner,
        from: ArrayId,
        to: ArrayId,
        pending: Option<ArrayId>,
    },
    /// As `Reduce`, with a key for each group.
    Search {
        search: Search,
        combiner: Combiner,
        from: ArrayId,
        keys: ArrayId,
        to: ArrayId,
        pending: Option<ArrayId>,
    },
    /// Raises an output to the greatest magnitude, as an `f32`.
    Raise {
        from: ArrayId,
        dtype: DType,
        skips_non_finite: bool,
        track: usize,
    },
    Store {
        from: ArrayId,
        track: usize,
    },
}

/// A function of one value from each of some arrays, all at one level.
pub(super) struct Formula {
    pub level: Level,
    pub schedule: Schedule,
    pub sources: ArrayIds,
    pub results: ArrayIds,
}
