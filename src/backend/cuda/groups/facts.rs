//! What the grouped loop's generator knows of each node before it writes any.

use super::variant::{Move, Variant, Walk};
use crate::backend::cuda::packed::before_widening;
use crate::dtype::DType;
use crate::plan::Level;
use crate::program::{Kernel, Node, NodeId, Primitive, Step};
use crate::scalar::{Conversion, Rounding};

#[derive(Clone, Copy)]
pub struct Facts {
    pub level: Level,
    /// It has a value for each element of a chunk, and not one for them all.
    pub is_wide: bool,
    /// How many reductions over a group lead to it, one after another.
    pub stage: usize,
}

impl Facts {
    pub fn of_nodes(kernel: &Kernel, variant: &Variant) -> Vec<Self> {
        let is_column = variant.form.walk == Walk::Column;
        let mut facts: Vec<Self> = Vec::with_capacity(kernel.nodes.len());
        for node in &kernel.nodes {
            let args = || node.args.iter().map(|&arg| facts[arg as usize]);
            let stage = args().map(|arg| arg.stage).max().unwrap_or(0);
            facts.push(match (track_of(kernel, node).map(|k| variant.tracks[k]), &node.step) {
                (Some(track), _) => Self { level: track.level, is_wide: track.how != Move::One, stage },
                (_, Step::Index(_)) => Self { level: Level::Element, is_wide: true, stage },
                (_, Step::Reduce(_, Level::Uniform)) => Self { level: Level::Uniform, is_wide: false, stage },
                (_, Step::Reduce(_, Level::Block)) if !is_column => Self { level: Level::Block, is_wide: false, stage },
                (_, Step::Reduce(..)) => Self { level: Level::Group, is_wide: is_column, stage: stage + 1 },
                _ => Self {
                    level: args().map(|arg| arg.level).min().unwrap_or(Level::Uniform),
                    is_wide: args().any(|arg| arg.is_wide),
                    stage,
                },
            });
        }
        facts
    }

    /// It is an array, with an entry for each of a thread's chunks, or for each that it has of its blocks' values.
    pub fn is_array(self) -> bool {
        self.level < Level::Group
    }
}

/// The track that a node reads.
pub fn track_of(kernel: &Kernel, node: &Node) -> Option<usize> {
    match node.step {
        Step::Input(k) => Some(k),
        Step::Position(index) => Some(kernel.input_dtypes().count() + kernel.outputs.len() + index),
        _ => None,
    }
}

pub fn is_reciprocal(kernel: &Kernel, node: &Node) -> bool {
    let is_one = |id: NodeId| kernel.node(id).step == Step::Constant(1f32.to_bits().into());
    (node.dtype, &node.step) == (DType::F32, &Step::Op(Primitive::Div)) && node.args.len() == 2 && is_one(node.args[0])
}

/// Splits each division by a value that many elements share, so that the slow part is done once. A `Div` of one
/// argument is then `inverse` in `steps.cuh`, and a `Div` of three is `divide`.
pub fn with_inverses(original: &Kernel, variant: &Variant) -> Kernel {
    let facts = Facts::of_nodes(original, variant);
    let (mut kernel, mut renumbered) = (Kernel::default(), Vec::<NodeId>::new());
    for (node, own) in original.nodes.iter().zip(&facts) {
        let mut args = node.args.clone();
        args.iter_mut().for_each(|arg| *arg = renumbered[*arg as usize]);
        if (node.dtype, &node.step) == (DType::F32, &Step::Op(Primitive::Div)) && !is_reciprocal(original, node) {
            let divisor = facts[node.args[1] as usize];
            if own.is_wide && (!divisor.is_wide || divisor.level > own.level) {
                let inverse = Node { args: args[1..].into(), ..node.clone() };
                let known = kernel.nodes.iter().position(|other| *other == inverse).map(|id| id as NodeId);
                args.push(known.unwrap_or_else(|| kernel.push(inverse.dtype, inverse.step, &inverse.args)));
            }
        }
        renumbered.push(kernel.push(node.dtype, node.step.clone(), &args));
    }
    kernel.outputs = original.outputs.iter().map(|&id| renumbered[id as usize]).collect();
    kernel
}

/// Whether every use of a float rounds a magnitude below 2^−40 to zero, so that only its sign matters there.
pub fn is_rounded_coarsely(kernel: &Kernel, id: NodeId) -> bool {
    let is_coarse = |(user, node): (NodeId, &Node)| match node.step {
        Step::Op(Primitive::Round) => true,
        Step::Cast(Conversion { rounding: Rounding::NearestEven | Rounding::TowardZero, .. }) => match node.dtype {
            DType::Bool | DType::F8E8M0 => false,
            DType::BF16 | DType::F32 | DType::F64 => is_rounded_coarsely(kernel, user),
            _ => true,
        },
        _ => false,
    };
    is_only_used(kernel, id, is_coarse)
}

/// Whether a division in `f32` stands for one in `bf16`.
pub fn is_of_bf16(kernel: &Kernel, id: NodeId) -> bool {
    let is_widened =
        |&arg: &NodeId| before_widening(kernel, arg).is_some_and(|id| kernel.node(id).dtype == DType::BF16);
    let narrows = (DType::BF16, &Step::Cast(Conversion::default_for(DType::BF16)));
    kernel.node(id).args[..2].iter().all(is_widened)
        && is_only_used(kernel, id, |(_, node)| (node.dtype, &node.step) == narrows)
}

fn is_only_used(kernel: &Kernel, id: NodeId, how: impl Fn((NodeId, &Node)) -> bool) -> bool {
    !kernel.outputs.contains(&id) && (0..).zip(&kernel.nodes).filter(|(_, node)| node.args.contains(&id)).all(how)
}
