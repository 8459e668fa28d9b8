//! Where chains fit among a kernel's nodes of elements, and the guards that may follow them.

use super::view::Shape;
use crate::backend::cpu::chain::{Port, Source, Sweep, Target, Writing};
use crate::backend::cpu::simd::{Native, Simd};
use crate::dtype::DType;
use crate::program::Primitive::{self, Abs, Lt, Select};
use crate::program::{Kernel, NodeId, Reducer, Step};
use crate::scalar::Conversion;

pub(super) fn args(kernel: &Kernel, id: NodeId, op: Primitive) -> Option<&[NodeId]> {
    let node = kernel.node(id);
    (node.step == Step::Op(op)).then_some(&node.args[..])
}

fn is_constant(kernel: &Kernel, id: NodeId, bits: u32) -> bool {
    kernel.node(id).step == Step::Constant(bits.into())
}

/// The node that an `f32` one widens if it does, or else that one itself, and its format.
pub(super) fn stored(kernel: &Kernel, id: NodeId) -> (NodeId, Source) {
    let node = kernel.node(id);
    let widens = node.step == Step::Cast(Conversion::default_for(DType::F32));
    let narrow = widens.then(|| Some((node.args[0], Source::of(kernel.node(node.args[0]).dtype)?)));
    narrow.flatten().unwrap_or((id, Source::F32))
}

/// The condition and the value, if a node chooses between that and zero bits.
pub(super) fn guarded(kernel: &Kernel, id: NodeId) -> Option<[NodeId; 2]> {
    let &[condition, value, otherwise] = args(kernel, id, Select)? else { return None };
    is_constant(kernel, otherwise, 0).then_some([condition, value])
}

/// The value, if a node is that where it is finite and zero elsewhere.
pub(super) fn if_finite(kernel: &Kernel, id: NodeId) -> Option<NodeId> {
    let [condition, x] = guarded(kernel, id)?;
    let &[magnitude, limit] = args(kernel, condition, Lt)? else { return None };
    (args(kernel, magnitude, Abs)? == [x] && is_constant(kernel, limit, f32::INFINITY.to_bits())).then_some(x)
}

/// What a chain computes in order to start a reduction of an `f32` node, and where that goes.
pub(super) fn reducing(kernel: &Kernel, id: NodeId, reducer: Reducer) -> (NodeId, Option<Target>) {
    let x = if_finite(kernel, id);
    (x.unwrap_or(id), Some(Target::Reduced { reducer, skips_non_finite: x.is_some() }))
}

/// Clears the results where a *guard*, a condition for each block or group, is false. It seldom is, so this costs less
/// than a choice for each element.
///
/// # Safety
/// Both ports must hold their values for elements of this shape, and a guard's run of results must be whole bytes.
pub(super) unsafe fn clear_where_false(simd: Simd, guard: Port, results: Port, Shape { lines, len }: Shape) {
    let Sweep { lines, len, .. } = Sweep { ports: &[guard, results], lines, len, writing: Writing::Cached }.joined();
    let mut is_fenced = false;
    for line in 0..lines {
        let (start, count) = guard.rest(line, 0, len);
        // SAFETY: the guard has a byte for each run of the line.
        let conditions = unsafe { std::slice::from_raw_parts(start, count) };
        // A fold, unlike `contains`, vectorises.
        if conditions.iter().fold(u8::MAX, |least, &condition| least.min(condition)) != 0 {
            if guard.pitch == 0 {
                return;
            }
            continue;
        }
        // The results may have been streamed.
        if !std::mem::replace(&mut is_fenced, true) {
            simd.fence();
        }
        for first in (0..count).filter(|&run| conditions[run] == 0).map(|run| run << guard.shift) {
            let (start, bytes) = results.rest(line, first, len.min(first + (1 << guard.shift)));
            // SAFETY: the run is part of the line, and consists of whole bytes.
            unsafe { start.write_bytes(0, bytes) };
        }
    }
}
