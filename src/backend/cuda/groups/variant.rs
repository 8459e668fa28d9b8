//! One compiled form of the grouped loop, and its entry point.

use crate::plan::Level;
use smallvec::SmallVec;
use std::fmt;

/// A thread's rows in a column. As bytes, they are the shortest store of a transposed output.
pub const COLUMN_UNROLL: u32 = 8;

/// How a team's threads cover a unit. A chunk always runs along axis 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Walk {
    /// As `WholeRow`, for a team that is a warp or part of one.
    ShortRow,
    /// As `Row`, where there is one matrix, each row is a group, and a team is whole warps.
    WholeRow,
    /// A group is part of one row, along which lanes take neighbouring chunks.
    Row,
    /// As `Matrix`, where each warp's chunks lie in one row.
    Run,
    /// As `Box`, where there is one matrix and no group.
    Matrix,
    /// As `Row` over several rows, each of which starts a new chunk.
    Box,
    /// The same, where a chunk runs on from one row into the next. It keeps the order of a box of any width.
    Dense,
    /// Groups run down the columns. A chunk has an element of several, and a thread has neighbouring rows.
    Column,
}

impl Walk {
    /// Whether it is for the commonest work, and leaves out what that does not need. All dense inputs are then chunks.
    pub fn is_lean(self) -> bool {
        matches!(self, Self::ShortRow | Self::WholeRow | Self::Run | Self::Matrix)
    }
}

/// How a track's values for a chunk go to or from memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Move {
    /// There is one for the whole chunk.
    One,
    /// As an aligned chunk. In `Walk::Column`, the parameters may say that an output's chunks run down the rows.
    Chunk,
    /// As a chunk or as one value, as the parameters say.
    ChunkOrOne,
    /// One by one, unless the form is aligned and the parameters say that they are a chunk.
    Each,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Track {
    /// In `Walk::Column`, a plan's blocks are the groups.
    pub level: Level,
    pub how: Move,
    pub is_blocked: bool,
    pub is_swizzled: bool,
    /// `Indexed::by`.
    pub by: Option<u8>,
}

/// What a job's sizes and alignment choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub walk: Walk,
    /// In a chunk.
    pub elements: u32,
    /// Chunks for each thread.
    pub unroll: u32,
    /// Whether every chunk is whole, those of `Move::Chunk` are aligned, and distances in a matrix fit 32 bits.
    pub is_aligned: bool,
    pub has_rounds: bool,
    /// Whether each input without indices has one value for a whole chunk, as the weights of indexed rows do.
    pub has_weights: bool,
    /// The most in a block, which limits each one's registers.
    pub threads: u32,
}

impl Form {
    /// Aligned, and without rounds or weights.
    pub fn new(walk: Walk, elements: u32, unroll: u32, threads: u32) -> Self {
        Self { walk, elements, unroll, is_aligned: true, has_rounds: false, has_weights: false, threads }
    }

    /// `Variant::abreast` in `team.cuh`.
    pub fn abreast(self) -> u32 {
        match self.walk {
            Walk::Column if self.is_aligned => 8,
            Walk::Column => 32,
            _ => 1,
        }
    }

    /// `Loop::Partial` in `loop.cuh` has room for the tree of this many.
    pub fn max_rounds(self, is_ordered: bool) -> usize {
        match self {
            Self { has_rounds: false, .. } => 1,
            _ if !is_ordered => usize::MAX,
            Self { walk: Walk::Column, is_aligned: true, .. } => 1 << 4,
            _ => 1 << 10,
        }
    }

    /// The elements of one group that a thread has at a time.
    pub fn share(self) -> usize {
        (self.unroll * if self.walk == Walk::Column { 1 } else { self.elements }) as usize
    }

    /// The elements of one group that the largest team has at a time.
    pub fn reach(self) -> usize {
        let threads = match self.walk {
            Walk::ShortRow => 32,
            // `Variant::is_short_column` in `team.cuh`.
            Walk::Column if self.unroll < COLUMN_UNROLL => 1,
            _ => self.threads / self.abreast(),
        };
        threads as usize * self.share()
    }
}

/// With the kernel, all that selects machine code. It holds no size, stride or address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub form: Form,
    /// The lanes that hold a block.
    pub block_lanes: u32,
    pub tracks: SmallVec<[Track; 8]>,
}

impl Variant {
    /// `Variant` in `team.cuh`.
    pub fn device_type(&self, functor: &str) -> String {
        let (Form { walk, elements, unroll, is_aligned, has_rounds, .. }, lanes) = (self.form, self.block_lanes);
        let track = |Track { level, how, is_blocked, is_swizzled, by }: &Track| {
            let by = by.map_or(String::new(), |by| format!(", {by}"));
            format!(",\n    Track<Level::{level:?}, Move::{how:?}, {is_blocked}, {is_swizzled}{by}>")
        };
        let tracks: String = self.tracks.iter().map(track).collect();
        format!("Variant<{functor}, Walk::{walk:?}, {elements}, {unroll}, {is_aligned}, {has_rounds}, {lanes}{tracks}>")
    }

    /// The source of a kernel that runs this loop over a functor.
    pub fn entry_point(&self, name: &str, functor: &str) -> String {
        let (device_type, threads) = (self.device_type(functor), self.form.threads);
        format!(
            "\nnamespace castiron::groups {{\n\
             // {self}\n\
             using {name}_variant = {device_type};\n\
             }}\n\
             extern \"C\" __global__ void __launch_bounds__({threads}) \
             {name}(const castiron::groups::Parameters<castiron::groups::{name}_variant> p) {{\n    \
                 castiron::groups::run(p);\n\
             }}\n"
        )
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Form { walk, elements, unroll, is_aligned, has_rounds, .. } = self.form;
        let (alignment, rounds) =
            (if is_aligned { "aligned" } else { "unaligned" }, if has_rounds { ", in rounds" } else { "" });
        write!(f, "grouped {walk:?} loop: each thread with {unroll} {alignment} chunks of {elements} elements{rounds}")
    }
}
