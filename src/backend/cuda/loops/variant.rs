//! One compiled form of a loop, and its entry point. build.rs shares this file, so it uses nothing from the crate.

use std::fmt;

/// A loop in `kernels/loops`, as far as it is chosen at compile time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// One axis, with all operands aligned alike.
    Flat,
    /// One axis, with an input that is misaligned against the outputs.
    Shifted,
    /// Rows of whole, aligned chunks.
    Rows,
    /// Rows of any length and alignment.
    Ragged,
    /// A tile of aligned chunks, computed along the outputs' fastest axis.
    WideTile,
    /// The same, computed along the other axis, because the first is short.
    TurnedTile,
    /// A box over several axes, for any layouts at any alignment.
    BoxTile,
    /// An element to a lane.
    Gather,
}

impl Form {
    /// The loop's function, and the type of its argument up to the variant.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Flat => ("flat", "Parameters<params::Flat, "),
            Self::Shifted => ("shifted", "Parameters<params::Flat, "),
            Self::Rows => ("rows", "Parameters<params::Rows, "),
            Self::Ragged => ("ragged", "Parameters<params::Rows, "),
            Self::WideTile | Self::TurnedTile => ("tiled", "Parameters<params::Tiled, "),
            Self::BoxTile => ("box", "BoxParameters<"),
            Self::Gather => ("gather", "Parameters<params::Gather, "),
        }
    }
}

/// `Access` in `variant.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Contiguous,
    Broadcast,
    Strided,
    Staged,
}

/// With the functor, all that selects machine code. It holds no size, stride or address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub form: Form,
    pub threads: u32,
    /// In a chunk, which one lane moves at once.
    pub elements: u32,
    /// Chunks for each thread. In a box it has one at a time.
    pub unroll: u32,
    /// How many axes the parameters have room for.
    pub axes: usize,
    pub tracks: usize,
    /// Two bits for each track.
    pub accesses: u128,
    /// A bit for each track that has two elements to a byte. In a caller's buffer a 4-bit type has one.
    pub packed: u64,
}

impl Variant {
    pub fn access(&self, track: usize) -> Access {
        [Access::Contiguous, Access::Broadcast, Access::Strided, Access::Staged]
            [(self.accesses >> (2 * track)) as usize % 4]
    }

    /// Whether an operand of a box passes through shared memory.
    pub fn has_stage(&self, operand: usize) -> bool {
        matches!(self.access(operand), Access::Staged | Access::Strided)
    }

    /// The chunks that one block does.
    pub fn tile(&self) -> u32 {
        self.threads * self.unroll
    }

    /// The source of a kernel that runs this loop over a functor.
    pub fn entry_point(&self, name: &str, functor: &str) -> String {
        let Self { threads, elements, unroll, axes, .. } = self;
        let (function, parameters) = self.form.names();
        let accesses: String = (0..self.tracks).map(|track| format!(", {:?}", self.access(track))).collect();
        format!(
            "\nnamespace castiron::loops {{\n\
             // {self}\n\
             using {name}_variant = Variant<{functor}, {threads}, {elements}, {unroll}, {axes}{accesses}>;\n\
             using {name}_parameters = {parameters}{name}_variant>;\n\
             }}\n\
             extern \"C\" __global__ void __launch_bounds__({threads}) \
             {name}(const castiron::loops::{name}_parameters p) {{\n    \
                 castiron::loops::{function}(p);\n\
             }}\n"
        )
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { form, threads, elements, unroll, .. } = self;
        write!(f, "{form:?} loop: {threads} threads, each with {unroll} chunks of {elements} elements")
    }
}
