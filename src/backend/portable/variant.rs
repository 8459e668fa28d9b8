//! Which of the four loops runs a plan, and all else that changes a shader's text.

use super::{Dialect, policy::Policy};
use crate::dtype::DType;
use crate::plan::{Access, Groups, Level, Loop, Plan};
use crate::program::{Kernel, MAX_OUTPUTS};

/// With a kernel, this is the key to a pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub form: Form,
    pub rank: usize,
    /// A bit for each input that is broadcast in a vector loop or staged in a tiled one, or each swizzled operand.
    pub special: u64,
    /// The input that is read through the sole output's binding.
    pub in_place: Option<usize>,
}

/// A template in `kernels/portable/loops`, with the count of consecutive elements that a thread takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Form {
    Vector {
        chunk: usize,
    },
    Gather {
        run: usize,
    },
    Tiled {
        axis: usize,
        run: usize,
    },
    /// With the level of each output, and a bit for each indexed operand.
    Grouped {
        levels: [Level; MAX_OUTPUTS],
        indexed: u64,
    },
}

impl Variant {
    /// The axes of the grouped loop, whatever the plan's, so that one shader serves every layout.
    pub const GROUPED_RANK: usize = 5;

    fn grouped(plan: &Plan, groups: &Groups, in_place: Option<usize>) -> Self {
        let maps = &groups.maps[..plan.operands().len()];
        let outputs = &maps[plan.inputs().len()..];
        let levels = std::array::from_fn(|output| outputs.get(output).map_or(Level::Uniform, |map| map.level));
        let special = maps.iter().enumerate().map(|(i, map)| u64::from(map.swizzle.is_some()) << i).sum();
        let indexed = maps.iter().enumerate().map(|(i, map)| u64::from(map.indexed.is_some()) << i).sum();
        Self { form: Form::Grouped { levels, indexed }, rank: Self::GROUPED_RANK, special, in_place }
    }

    /// The loop that is correct for any plan without groups.
    pub fn gather(plan: &Plan, in_place: Option<usize>, policy: &Policy) -> Self {
        Self { form: Form::Gather { run: run(plan, policy) }, rank: plan.shape.len(), special: 0, in_place }
    }

    /// The loop for a plan whose lengths and alignment turn out to suit it.
    pub fn fastest(kernel: &Kernel, plan: &Plan, in_place: Option<usize>, policy: &Policy) -> Self {
        if let Some(groups) = &plan.groups {
            return Self::grouped(plan, groups, in_place);
        }
        let gather = Self::gather(plan, in_place, policy);
        let inputs_that_are =
            |access| plan.inputs().iter().enumerate().filter(move |(_, track)| track.access == access);
        match plan.kind {
            Loop::Flat | Loop::Rows => {
                let special = inputs_that_are(Access::Broadcast).map(|(i, _)| 1 << i).sum();
                let moving = plan.operands().iter().filter(|track| track.access != Access::Broadcast);
                let (narrowest, widest) = moving.fold((64, 4), |(least, most), track| {
                    ((track.bits as usize).min(least), (track.bits as usize).max(most))
                });
                let lanes = if is_bit_copy(kernel) && special == 0 { usize::MAX } else { policy.lanes };
                let chunk = (128 / widest).min(lanes).max(32usize.div_ceil(narrowest));
                let unrolls = chunk * kernel.nodes.len() <= policy.unrolled_nodes;
                if unrolls { Self { form: Form::Vector { chunk }, special, ..gather } } else { gather }
            }
            Loop::Tiled { axis } => {
                let mut bytes = 0;
                let staged = inputs_that_are(Access::Transposed).take_while(|(_, track)| {
                    bytes += policy.tile_slots() * track.bits.max(32) as usize / 8 + 16;
                    bytes <= policy.limits.workgroup_bytes
                });
                match staged.map(|(i, _)| 1 << i).sum() {
                    0 => gather,
                    special => Self { form: Form::Tiled { axis, run: run(plan, policy) }, special, ..gather },
                }
            }
            Loop::Gather => gather,
        }
    }

    /// An operand's `Indexed::by`, in a kernel with so many inputs.
    pub fn indices_of(self, operand: usize, inputs: usize) -> Option<usize> {
        let Form::Grouped { indexed, .. } = self.form else { return None };
        (indexed >> operand & 1 == 1).then(|| inputs - (indexed >> operand).count_ones() as usize)
    }

    pub fn is_special(self, operand: usize) -> bool {
        self.special >> operand & 1 == 1
    }

    /// The elements in a chunk, if this operand moves in chunks.
    pub fn chunk_of(self, operand: usize) -> Option<usize> {
        match self.form {
            Form::Vector { chunk } if !self.is_special(operand) => Some(chunk),
            _ => None,
        }
    }

    /// The size of the aligned blocks in which an operand is read or written.
    pub fn access_bits(self, operand: usize, bits: u32, dialect: Dialect) -> u32 {
        match self.chunk_of(operand) {
            Some(chunk) => chunk as u32 * bits,
            None if dialect.packs(bits) => 32,
            None => bits,
        }
    }
}

/// The elements in a word of the narrowest output that is stored by words.
fn run(plan: &Plan, policy: &Policy) -> usize {
    let packed = plan.outputs().iter().filter(|track| policy.limits.dialect.packs(track.bits));
    packed.map(|track| 32 / track.bits as usize).max().unwrap_or(1)
}

/// Each operand's `Track::bits`.
pub(super) fn operand_bits(kernel: &Kernel) -> impl Iterator<Item = u32> {
    kernel.input_dtypes().chain(kernel.output_dtypes()).map(|dtype| dtype.packed_bits())
}

/// Whether a kernel only moves bits, so that it can do so a word at a time.
pub(super) fn is_bit_copy(kernel: &Kernel) -> bool {
    let dtype = kernel.node(0).dtype;
    dtype != DType::Bool && dtype.bits().is_power_of_two() && *kernel == Kernel::copy(dtype)
}
