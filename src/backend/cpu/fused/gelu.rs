//! `gelu` is common enough, and its five primitives slow enough apart, to get one loop. The bits are the same.

use super::math::{Abreast, erfc_abreast};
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

    /// # Safety
    /// The promises of [`Block`], for `f32`.
    pub unsafe fn run(self, block: &Block) {
        // SAFETY: the pairs and the odd element make up the block.
        unsafe {
            map!(Block { len: block.len / 2, ..*block }, |pair: [f32; 2]| self.apply(pair));
            if block.len % 2 == 1 {
                let [last] = self.apply([block.args[0].cast::<f32>().add(block.len - 1).read()]);
                block.out.cast::<f32>().add(block.len - 1).write(last);
            }
        }
    }

    #[inline(always)]
    fn apply<const N: usize>(self, x: [f32; N]) -> [f32; N] {
        let y = Abreast(x).map(|x, _| if x < self.floor { self.floor } else { x });
        erfc_abreast(y.map(|y, _| y * self.inner)).map(|tail, index| y.0[index] * self.outer * tail).0
    }
}
