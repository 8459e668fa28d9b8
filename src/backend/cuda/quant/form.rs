//! The compiled forms of the loops in `kernels/quant`. build.rs shares this file, so it uses nothing from the crate.

/// In a block, unless one group is to have a smaller block to itself.
pub const THREADS: usize = 256;

/// The forms that are not aligned take any strides and lengths, and load an element at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    AlignedBlocks,
    Blocks,
    AlignedGroups,
    Groups,
    Turned,
}

/// What a loop reads.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// The C++ types of the functor and of its output.
    pub functor: &'a str,
    pub value: &'a str,
    /// Of its inputs.
    pub widest_bits: u32,
    /// Whether it only loads a tensor of floats of 32 bits or fewer.
    pub is_plain: bool,
}

impl Form {
    pub const ALL: [Self; 5] = [Self::AlignedBlocks, Self::Blocks, Self::AlignedGroups, Self::Groups, Self::Turned];

    pub fn is_aligned(self) -> bool {
        !matches!(self, Self::Blocks | Self::Groups)
    }

    /// The elements in a chunk: 16 bytes of the widest input, from 4 to 8.
    pub fn elements(self, widest_bits: u32) -> u32 {
        if self.is_aligned() && widest_bits < 32 { 8 } else { 4 }
    }

    /// The chunks that a thread has in flight. 64 bytes hide the latency of memory, as in the elementwise loops, and
    /// 64 values in each thread hold a tile of 128 × 128.
    pub fn unroll(self, widest_bits: u32) -> u32 {
        match self {
            Self::AlignedBlocks | Self::Blocks => 4,
            Self::AlignedGroups => 64 / self.elements(widest_bits),
            Self::Groups | Self::Turned => 8,
        }
    }

    /// The kernel that is built ahead of time. One serves every element type, except where it would then spill.
    #[cfg(feature = "nvcc")]
    pub fn name_ahead(self, value: &str, element: &str) -> String {
        format!("quant_{value}_{self:?}{}", if self == Self::AlignedGroups { element } else { "" })
    }

    /// The source of a kernel that runs this loop. `recipe` is the names of the rule and the element type, unless
    /// the parameters are to say.
    pub fn entry_point(self, name: &str, source: Source<'_>, recipe: Option<[&str; 2]>) -> String {
        let Source { functor, value, widest_bits, is_plain } = source;
        let function = match self {
            Self::AlignedBlocks | Self::Blocks => "blocks",
            Self::AlignedGroups | Self::Groups => "groups",
            Self::Turned => "turned",
        };
        let fixed = |[rule, element]: [&str; 2]| format!("int(Rule::{rule}), int(DType::{element})");
        let recipe = recipe.map_or("at_run_time, at_run_time".into(), fixed);
        let (elements, unroll) = (self.elements(widest_bits), self.unroll(widest_bits));
        // Limits registers so that a multiprocessor has 64 KiB in flight. An expression might have to spill for that.
        let blocks = match self {
            Self::AlignedBlocks | Self::Turned if is_plain => 4,
            Self::AlignedGroups if is_plain => 2,
            _ => 1,
        };
        let is_aligned = self.is_aligned();
        format!(
            "\nnamespace castiron::quant {{\n\
             using {name}_parameters = Parameters<Variant<{functor}, {value}, {elements}, {is_aligned}, {recipe}>>;\n\
             }}\n\
             extern \"C\" __global__ void __launch_bounds__({THREADS}, {blocks}) {name}(const castiron::quant::{name}_parameters p) {{\n    \
                 castiron::quant::{function}<{unroll}>(p);\n\
             }}\n"
        )
    }
}
