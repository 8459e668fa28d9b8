//! `gelu` is common enough, and its five primitives slow enough apart, to get loops of its own. The bits are the same.

use super::math;
use crate::backend::cpu::cast::Register;
use crate::backend::cpu::simd::{Block, map};
use crate::dtype::DType;
use crate::program::{Kernel, NodeId, Primitive, Step};

/// `(y × outer) × erfc(y × inner)`, where `y = maximum(x, floor)`, in `f32`.
#[derive(Clone, Copy)]
pub(super) struct Gelu {
    floor: f32,
    outer: f32,
    inner: f32,
}

impl Gelu {
    /// If the node is such a product, gives it with `x` and the nodes in between, which nothing else uses.
    pub fn find(kernel: &Kernel, uses: &[u32], product: NodeId) -> Option<(Self, NodeId, [NodeId; 4])> {
        let args_of = |id, op| {
            let node = kernel.node(id);
            (node.dtype == DType::F32 && node.step == Step::Op(op)).then_some(&node.args[..])
        };
        let with_constant = |id, op| {
            let &[x, constant] = args_of(id, op)? else { return None };
            let Step::Constant(bits) = kernel.node(constant).step else { return None };
            Some((x, f32::from_bits(bits as u32)))
        };
        let &[factor, tail] = args_of(product, Primitive::Mul)? else { return None };
        let argument = args_of(tail, Primitive::Erfc)?[0];
        let ((y, outer), (same, inner)) =
            (with_constant(factor, Primitive::Mul)?, with_constant(argument, Primitive::Mul)?);
        let (x, floor) = with_constant(y, Primitive::Maximum)?;
        let between = [y, factor, argument, tail];
        // Below zero, the floor needs none of the care that `Maximum` takes over NaN and −0.
        let matches = y == same && floor < 0.0 && between.map(|id| uses[id as usize]) == [2, 1, 1, 1];
        matches.then_some((Self { floor, outer, inner }, x, between))
    }

    /// Two short chains of dependent steps run faster than one long one, of which few fit in a core's window.
    ///
    /// # Safety
    /// The promises of [`Block`], for `f32`, and the block must fit a register.
    pub unsafe fn run(self, block: &Block, spare: &mut Register) {
        let (source, gaussians) = (block.args[0], spare.as_mut_ptr());
        let raise = move |x: f32| if x < self.floor { self.floor } else { x };
        // SAFETY: passed on from the caller.
        unsafe {
            map!(Block::unary(block.simd, source, gaussians, block.len), |x: f32| math::gaussian(
                raise(x) * self.inner
            ));
            map!(Block { args: [source, gaussians, source], ..*block }, |x: f32, gaussian: f32| {
                (raise(x) * self.outer) * math::erfc_from(raise(x) * self.inner, gaussian)
            });
        }
    }
}
