//! Finds the steps that a GPU can take on two 16-bit floats at once, with the same bits.

use crate::dtype::DType;
use crate::program::{Args, Kernel, NodeId, Primitive::*, Reducer, Step};
use crate::scalar::Conversion;

/// The kernel with some arithmetic in `f16` or `bf16`, and with reductions that only compare taking those types.
///
/// `f32` has over twice their digits, so a sum or a product that is rounded to it first comes out the same.
pub fn with_packed_steps(original: &Kernel) -> Kernel {
    let mut kernel = original.clone();
    for node in &mut kernel.nodes {
        match node.step {
            Step::Reduce(Reducer::Amax | Reducer::Max | Reducer::Min, _) => {
                node.args[0] = before_widening(original, node.args[0]).unwrap_or(node.args[0]);
            }
            Step::Cast(conversion) if conversion == Conversion::default_for(node.dtype) => {
                let wide = original.node(node.args[0]);
                let narrow = |&arg| before_widening(original, arg).filter(|&id| original.node(id).dtype == node.dtype);
                let is_packed = matches!(wide.step, Step::Op(Add | Sub | Mul | Minimum | Maximum));
                if let Some(args) = wide.args.iter().map(narrow).collect::<Option<Args>>().filter(|_| is_packed) {
                    (node.step, node.args) = (wide.step.clone(), args);
                }
            }
            _ => {}
        }
    }
    kernel.drop_unused();
    kernel
}

/// The `f16` or `bf16` of which a node is the exact `f32`.
pub fn before_widening(kernel: &Kernel, id: NodeId) -> Option<NodeId> {
    let node = kernel.node(id);
    let widens = node.dtype == DType::F32 && node.step == Step::Cast(Conversion::default_for(DType::F32));
    node.args.first().copied().filter(|&arg| widens && matches!(kernel.node(arg).dtype, DType::F16 | DType::BF16))
}
