//! Some of a kernel's nodes on their way to a formula.

use super::program::{ArrayId, Formula};
use crate::backend::cpu::fused::Schedule;
use crate::backend::cpu::simd::Simd;
use crate::plan::Level;
use crate::program::{Kernel, NodeId, Step};
use smallvec::SmallVec;

pub(super) type Nodes = SmallVec<[NodeId; 8]>;

/// A formula to which later tasks may still add results.
pub(super) struct Draft {
    pub level: Level,
    pub stage: usize,
    pub sources: SmallVec<[(NodeId, ArrayId); 4]>,
    pub nodes: Nodes,
    pub results: SmallVec<[(NodeId, ArrayId); 4]>,
}

impl Draft {
    /// The draft as a kernel of its own, whose inputs are its sources.
    fn kernel(&self, whole: &Kernel) -> Kernel {
        let (mut kernel, mut renumbered) = (Kernel::default(), SmallVec::<[_; 64]>::from_elem(None, whole.nodes.len()));
        kernel.nodes.reserve(self.sources.len() + 2 * self.nodes.len());
        for (input, &(id, _)) in self.sources.iter().enumerate() {
            renumbered[id as usize] = Some(kernel.push(whole.node(id).dtype, Step::Input(input), &[]));
        }
        let add = |kernel: &mut Kernel, id: NodeId, args: &[NodeId]| {
            kernel.push(whole.node(id).dtype, whole.node(id).step.clone(), args)
        };
        for &id in &self.nodes {
            let or_constant = |&arg: &NodeId| renumbered[arg as usize].unwrap_or_else(|| add(&mut kernel, arg, &[]));
            let args: Nodes = whole.node(id).args.iter().map(or_constant).collect();
            renumbered[id as usize] = Some(add(&mut kernel, id, &args));
        }
        let or_constant =
            |&(id, ..): &(NodeId, _)| renumbered[id as usize].unwrap_or_else(|| add(&mut kernel, id, &[]));
        kernel.outputs = self.results.iter().map(or_constant).collect();
        kernel
    }

    pub fn formula(&self, whole: &Kernel, simd: Simd) -> Formula {
        let [sources, results] =
            [&self.sources, &self.results].map(|list| list.iter().map(|&(_, array)| array).collect());
        Formula {
            level: self.level,
            schedule: Schedule::new(&self.kernel(whole), &[], 0, &|_| None, simd),
            sources,
            results,
        }
    }
}
