//! The quantisers that the `nvcc` feature builds ahead of time, from `kernels/groups/quantizers.cuh`.
//!
//! Each kernel there is named by a digest of its source, so one that is out of date is never found.

#[cfg(feature = "nvcc")]
pub(super) mod built;
#[cfg(test)]
mod catalog;

use super::forms::Work;
use super::source;
use super::variant::{Form, Variant, Walk};
use crate::backend::cuda::functor::scalar_count;
use crate::dtype::DType;
use crate::plan::{Level, Plan, Swizzle};
use crate::program::{Kernel, NodeId, Step};
use crate::scalar::Conversion;
use sha2::{Digest, Sha256};

/// Stands for a functor's name in its text.
const FUNCTOR: &str = "Quantizer";

/// The type of a kernel's first input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Input {
    /// One of the others, as the last scalar says.
    AnyFloat,
    F32,
    BF16,
    F16,
}

impl Input {
    #[cfg(test)]
    fn name(self) -> &'static str {
        ["any_float", "f32", "bf16", "f16"][self as usize]
    }
}

/// All that selects a kernel's machine code.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Entry {
    /// With `Input::AnyFloat` its first input is `f32`, whatever is in memory.
    kernel: Kernel,
    input: Input,
    variant: Variant,
    packed: u64,
}

impl Entry {
    /// `None` unless the first input is a float.
    fn new(work: Work<'_>, variant: &Variant) -> Option<Self> {
        let input = match work.kernel.input_dtypes().next()? {
            DType::F32 => Input::F32,
            DType::BF16 if work.is_dense(0) => Input::BF16,
            DType::F16 if work.is_dense(0) => Input::F16,
            _ => return None,
        };
        Some(Self { kernel: work.kernel.clone(), input, variant: variant.clone(), packed: work.packed() })
    }

    fn functor(&self) -> String {
        source::functor(&self.kernel, &self.variant, self.packed, FUNCTOR)
    }

    /// What `CASTIRON_KERNEL` takes after the name.
    fn arguments(&self, functor: &str) -> String {
        let functor = if self.input == Input::AnyFloat { &format!("FromAnyFloat<{functor}>") } else { functor };
        format!("{}, {}", self.variant.form.threads, self.variant.device_type(functor))
    }

    fn name(&self) -> String {
        let digest = Sha256::new().chain_update(self.functor()).chain_update(self.arguments(FUNCTOR)).finalize();
        digest[..8].iter().fold("quantize_".into(), |name, byte| format!("{name}{byte:02x}"))
    }
}

/// The kernel without the cast of its first input to `f32`, if nothing else uses that input.
fn widened(kernel: &Kernel) -> Option<Kernel> {
    let mut users = (0..).zip(&kernel.nodes).filter(|(_, node)| node.args.contains(&0));
    let (cast, node): (NodeId, _) = users.next()?;
    let exact = Step::Cast(Conversion::default_for(DType::F32).simplified(kernel.node(0).dtype, DType::F32));
    if node.dtype != DType::F32 || node.step != exact || users.next().is_some() || kernel.outputs.contains(&0) {
        return None;
    }
    let mut kernel = kernel.clone();
    kernel.nodes[0].dtype = DType::F32;
    let uses = kernel.nodes.iter_mut().flat_map(|node| &mut node.args).chain(&mut kernel.outputs);
    uses.filter(|id| **id == cast).for_each(|id| *id = 0);
    kernel.drop_unused();
    Some(kernel)
}

/// A job, fitted to the one variant of its kernel that takes every size, layout and type of input.
pub(super) struct General<'a> {
    original: Work<'a>,
    plan: Plan,
    pub variant: Variant,
}

impl<'a> General<'a> {
    /// `None` if the job depends on the order of its elements, cuts its groups or has indices, as no quantiser does.
    fn new(original: Work<'a>) -> Option<Self> {
        let is_indexed = original.groups.maps.iter().any(|map| map.is_index);
        if original.kernel.is_ordered() || original.groups.segment.is_some() || is_indexed {
            return None;
        }
        // Scales that could be swizzled always are, if need be by a swizzle that moves nothing.
        const SHIFT: u32 = 16;
        let identity = Swizzle { shift: SHIFT, offset: 0, strides: [128 << SHIFT, 4, 1 << SHIFT, 32 << SHIFT, 1] };
        let mut plan = original.plan.clone();
        for (map, track) in plan.groups.as_mut()?.maps.iter_mut().zip(&original.plan.tracks) {
            if map.level == Level::Block && track.bits == 8 {
                map.swizzle.get_or_insert(identity);
            }
        }
        let (groups, has_rounds) = (plan.groups.as_deref()?, original.groups.group.is_some());
        // Short, so that it compiles quickly.
        let form = Form { is_aligned: false, has_rounds, ..Form::new(Walk::Box, 4, 2, 256) };
        let columns = plan.shape.len() - 1;
        let variant = Work { plan: &plan, groups, ..original }.variant(form, |k| [groups.maps[k].blocks[columns], 1]);
        Some(Self { original, plan, variant })
    }

    pub fn work(&self) -> Work<'_> {
        Work { plan: &self.plan, groups: self.plan.groups.as_ref().expect("`new` found them"), ..self.original }
    }

    fn entry(&self) -> Option<Entry> {
        let entry = Entry::new(self.work(), &self.variant)?;
        let kernel = if entry.input == Input::F32 { entry.kernel } else { widened(&entry.kernel)? };
        Some(Entry { input: Input::AnyFloat, kernel, ..entry })
    }

    /// Those of the job that the kernel reads, and then the type of its first input.
    #[cfg_attr(not(feature = "nvcc"), allow(dead_code))]
    pub fn scalars(&self, of_job: &[u64]) -> Vec<u64> {
        let kernel = self.original.kernel;
        [&of_job[..scalar_count(kernel)], &[kernel.node(0).dtype as u64]].concat()
    }
}
