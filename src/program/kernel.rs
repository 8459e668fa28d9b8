//! What a back end runs: a program lowered to a few primitives on a few types.

use super::op::Primitive;
use super::reduce::{Over, Reduction};
use crate::dtype::DType;
use crate::error::List;
use crate::plan::Level;
use crate::scalar::Conversion;
use smallvec::{SmallVec, smallvec};
use std::{fmt, sync::Arc};

/// The index of an earlier node.
pub(crate) type NodeId = u32;
pub(crate) type Args = SmallVec<[NodeId; 4]>;

/// A function of one element from each input, and of reductions over groups of them. It holds no size, stride or scalar value, so it is a cache key.
///
/// The first nodes are `Step::Input` 0, 1 and so on. Every other node is used, and follows its arguments.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub nodes: SmallVec<[Node; 6]>,
    /// Any node may be an output, and may be so more than once.
    pub outputs: Args,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub dtype: DType,
    pub step: Step,
    pub args: Args,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Step {
    /// An element of this input, made canonical: unused bits cleared, and a `bool` 0 or 1.
    Input(usize),
    /// The canonical bit pattern at this index of the job's scalars. One that bounds a clip is never NaN.
    Scalar(usize),
    /// A bit pattern that belongs to an operation's definition.
    Constant(u64),
    /// The `u64` address on this one of the plan's position tracks.
    Position(usize),
    /// `scalar::noise(seed, offset + position)` as a `u16`. Of its three `u64` arguments, the first two are the same
    /// for all elements and the third is a `Position`.
    Noise,
    /// A cast that is not a copy, by a simplified conversion. A stochastic one takes `Noise` as its second argument.
    Cast(Conversion),
    /// The same bits as another type of that width.
    Reinterpret,
    Op(Primitive),
    /// A user's CUDA expression of the arguments `x0`, `x1` and so on.
    Custom(Arc<str>),
    /// Of its argument at every element of each block or group, as `i32`, `u32`, `i64`, `u64`, `f32` or `f64`.
    ///
    /// At `Level::Uniform` it is an `f32` `Amax`, and only an output, which it raises and does not replace: the greater
    /// of the two bit patterns, as `i32`, is kept.
    ///
    /// Any other node is at the finest level of its arguments or its track, and no output is finer than its track.
    Reduce(Reducer, Level),
    /// The `u64` number of the element in its block or group, which goes on counting from one segment to the next.
    Index(Level),
    /// A step whose meaning depends on shapes. Cutting a kernel into passes replaces it, so no back end sees one.
    Shaped(Shaped, Over),
}

/// How two values of a group become one. Only a float sum depends on their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reducer {
    /// The balanced tree of `Add` over the group's elements in order, padded with −0 to a power of two.
    Sum,
    /// By `Maximum`.
    Max,
    /// By `Minimum`.
    Min,
    /// By `Maximum`, of the magnitudes of floats. A NaN result has no sign.
    Amax,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shaped {
    /// Any but a mean, in a type that back ends calculate in.
    Reduce(Reduction),
    /// The number of elements in each of its argument's groups.
    Count,
    /// An input that holds one value for each group.
    Repeat,
    /// The `u64` number of each element in its group, on the group's axes alone.
    Index,
    /// The rows of an input that the second argument names, which is an integer of a byte or more.
    Take,
    /// An output that goes to such rows.
    Put,
}

impl Kernel {
    pub fn copy(dtype: DType) -> Self {
        Self { nodes: smallvec![Node { dtype, step: Step::Input(0), args: Args::new() }], outputs: smallvec![0] }
    }

    pub fn zero(dtype: DType) -> Self {
        Self { nodes: smallvec![Node { dtype, step: Step::Constant(0), args: Args::new() }], outputs: smallvec![0] }
    }

    /// A simplified conversion. If it is stochastic, it takes the seed and the offset as scalars, and one position.
    #[cfg(any(feature = "cuda", test))]
    pub fn cast(from: DType, to: DType, conversion: Conversion) -> Self {
        let mut kernel = Self::copy(from);
        if conversion.rounding == crate::scalar::Rounding::Stochastic {
            let args =
                [Step::Scalar(0), Step::Scalar(1), Step::Position(0)].map(|step| kernel.push(DType::U64, step, &[]));
            let noise = kernel.push(DType::U16, Step::Noise, &args);
            kernel.outputs[0] = kernel.push(to, Step::Cast(conversion), &[0, noise]);
        } else if !conversion.is_copy(from, to) {
            kernel.outputs[0] = kernel.push(to, Step::Cast(conversion), &[0]);
        }
        kernel
    }

    /// Takes the two bounds as scalars.
    #[cfg(any(feature = "cuda", test))]
    pub fn clip(dtype: DType) -> Self {
        let mut kernel = Self::copy(dtype);
        let [min, max] = [0, 1].map(|index| kernel.push(dtype, Step::Scalar(index), &[]));
        kernel.outputs[0] = kernel.push(dtype, Step::Op(Primitive::Clip), &[0, min, max]);
        kernel
    }

    pub fn push(&mut self, dtype: DType, step: Step, args: &[NodeId]) -> NodeId {
        self.nodes.push(Node { dtype, step, args: Args::from_slice(args) });
        self.nodes.len() as NodeId - 1
    }

    /// The part that computes one of the outputs. It takes the same inputs, scalars and positions.
    pub fn only_output(&self, index: usize) -> Self {
        let mut kernel = Self { nodes: self.nodes.clone(), outputs: smallvec![self.outputs[index]] };
        kernel.drop_unused();
        kernel
    }

    pub fn drop_unused(&mut self) {
        let is_live = super::live_nodes(self.nodes.iter().map(|node| &node.args), &self.outputs);
        let mut renumbered = Vec::with_capacity(is_live.len());
        for (mut node, is_live) in std::mem::take(&mut self.nodes).into_iter().zip(is_live) {
            renumbered.push(self.nodes.len() as NodeId);
            // Inputs stay, because operands are matched to them by place.
            if is_live || matches!(node.step, Step::Input(_)) {
                node.args.iter_mut().for_each(|arg| *arg = renumbered[*arg as usize]);
                self.nodes.push(node);
            }
        }
        self.outputs.iter_mut().for_each(|output| *output = renumbered[*output as usize]);
    }

    /// Whether every back end can run this, to the same bits.
    pub fn only_casts_and_clips(&self) -> bool {
        self.nodes.iter().all(|node| {
            matches!(node.step, Step::Input(_) | Step::Scalar(_) | Step::Cast(_) | Step::Op(Primitive::Clip))
        })
    }

    /// Whether any result depends on how a group's elements are numbered.
    pub fn is_ordered(&self) -> bool {
        self.nodes.iter().any(|node| match node.step {
            Step::Reduce(Reducer::Sum, _) => node.dtype.is_float(),
            ref step => matches!(step, Step::Index(_)),
        })
    }

    /// Whether it must be cut into passes before it runs.
    pub fn is_shaped(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.step, Step::Shaped(..)))
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    pub fn input_dtypes(&self) -> impl Iterator<Item = DType> + Clone {
        self.nodes.iter().take_while(|node| matches!(node.step, Step::Input(_))).map(|node| node.dtype)
    }

    pub fn output_dtypes(&self) -> impl Iterator<Item = DType> + Clone {
        self.outputs.iter().map(|&id| self.node(id).dtype)
    }
}

/// A short name for messages, such as `the kernel (f32) -> (bf16) [mul, cast]`.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let steps = self.nodes.iter().filter_map(|node| match node.step {
            Step::Cast(_) => Some("cast"),
            Step::Reinterpret => Some("reinterpret"),
            Step::Op(op) => Some(op.name()),
            Step::Custom(_) => Some("custom"),
            Step::Reduce(..) | Step::Shaped(Shaped::Reduce(_), _) => Some("reduce"),
            _ => None,
        });
        let more = if steps.clone().count() > SHOWN { ", …" } else { "" };
        let (inputs, outputs) = (List(self.input_dtypes()), List(self.output_dtypes()));
        write!(f, "the kernel ({inputs}) -> ({outputs}) [{}{more}]", List(steps.take(SHOWN)))
    }
}
