//! `gelu` and `silu` are common enough, and their five primitives slow enough apart, to get loops of their own. The
//! bits are the same.

use super::math;
use crate::backend::cpu::cast::Register;
use crate::backend::cpu::simd::{Block, map};
use crate::dtype::DType;
use crate::program::Primitive::{self, Add, Div, Erfc, Exp, Maximum, Mul, Neg};
use crate::program::{Kernel, NodeId, Step};

/// A function of `y = maximum(x, floor)`, in `f32`.
#[derive(Clone, Copy)]
pub(super) struct Activation {
    floor: f32,
    form: Form,
}

#[derive(Clone, Copy)]
enum Form {
    /// `(y × outer) × erfc(y × inner)`.
    Gelu { outer: f32, inner: f32 },
    /// `y / (exp(−y) + addend)`.
    Silu { addend: f32 },
}

impl Activation {
    /// If the node is the last step of one, gives it with `x` and the nodes in between, which nothing else uses.
    pub fn find(kernel: &Kernel, uses: &[u32], last: NodeId) -> Option<(Self, NodeId, [NodeId; 4])> {
        let args_of = |id, op: Primitive| {
            let node = kernel.node(id);
            (node.dtype == DType::F32 && node.step == Step::Op(op)).then_some(&node.args[..])
        };
        let with_constant = |id, op| {
            let &[x, constant] = args_of(id, op)? else { return None };
            let Step::Constant(bits) = kernel.node(constant).step else { return None };
            Some((x, f32::from_bits(bits as u32)))
        };
        let gelu = || {
            let &[factor, tail] = args_of(last, Mul)? else { return None };
            let argument = args_of(tail, Erfc)?[0];
            let ((y, outer), (same, inner)) = (with_constant(factor, Mul)?, with_constant(argument, Mul)?);
            (y == same).then_some((Form::Gelu { outer, inner }, [y, factor, argument, tail]))
        };
        let silu = || {
            let &[y, sum] = args_of(last, Div)? else { return None };
            let (power, addend) = with_constant(sum, Add)?;
            let negated = args_of(power, Exp)?[0];
            (args_of(negated, Neg)? == [y]).then_some((Form::Silu { addend }, [y, negated, power, sum]))
        };
        let (form, between) = gelu().or_else(silu)?;
        let (x, floor) = with_constant(between[0], Maximum)?;
        // So far down, the floor needs none of the care that `Maximum` takes over −0, and `exp` and `erfc` are constant.
        let slope = if let Form::Gelu { inner, .. } = form { inner.abs() } else { 1.0 };
        let matches = floor * slope < -200.0 && between.map(|id| uses[id as usize]) == [2, 1, 1, 1];
        matches.then_some((Self { floor, form }, x, between))
    }

    /// Several short chains of dependent steps run faster than one long one, of which few fit in a core's window.
    ///
    /// # Safety
    /// The promises of [`Block`], for `f32`, and the block must fit a register.
    pub unsafe fn run(self, block: &Block, spare: &mut [Register; 2]) {
        let (source, result, [first, second]) = (block.args[0], block.out, spare.each_mut().map(Register::as_mut_ptr));
        let step = |from: *const u8, to| Block::unary(block.simd, from, to, block.len);
        let last_step = Block { args: [source, first, second], ..*block };
        let raise = move |x: f32| if x < self.floor { self.floor } else { x };
        // SAFETY: passed on from the caller. No step reads what it writes.
        unsafe {
            match self.form {
                Form::Gelu { outer, inner } => {
                    map!(block, |x: f32| math::erfc_magnitude(x * inner));
                    map!(step(result, first), |a: f32| math::gaussian(a));
                    map!(step(result, second), |a: f32| math::erfc_ratio(a));
                    map!(last_step, |x: f32, gaussian: f32, ratio: f32| {
                        (raise(x) * outer) * math::erfc_from(x * inner, gaussian, ratio)
                    });
                }
                Form::Silu { addend } => {
                    map!(block, |x: f32| math::reduced_exponent(-x).1);
                    map!(step(result, first), |r: f32| math::exp_near_zero(r));
                    map!(last_step, |x: f32, power: f32| {
                        raise(x) / (math::scale(power, math::reduced_exponent(-x).0) + addend)
                    });
                }
            }
        }
    }
}
