//! Gathers a schedule's `f32` arithmetic into chains. A node that can be a link waits until something else needs it.

use super::compile::Value;
use super::{Action, Schedule};
use crate::backend::cpu::chain::{self, Chain, Term};
use crate::backend::cpu::simd::Simd;
use crate::dtype::DType;
use crate::program::{Kernel, NodeId, Primitive, Step};
use smallvec::SmallVec;

/// Whether chains beat routes, which join casts, a scale and a clip in loops with less to decide.
pub(super) fn gains(kernel: &Kernel, uniform: &dyn Fn(usize) -> Option<u64>, simd: Simd) -> bool {
    if !Chain::can_serve(simd, kernel) {
        return false;
    }
    let mut varies = SmallVec::<[bool; 32]>::new();
    (0..).zip(&kernel.nodes).any(|(id, node)| {
        let varying = node.args.iter().filter(|&&arg| varies[arg as usize]).count();
        varies.push(match node.step {
            Step::Input(input) => uniform(input).is_none(),
            ref step => varying > 0 || matches!(step, Step::Position(_)),
        });
        let is_chain_worthy = match node.step {
            _ if varying == 0 => false,
            // Chains dequantise by look-up.
            Step::Op(Primitive::Mul) if varying == 1 => {
                let is_minifloat = |dtype: DType| dtype.is_float() && dtype.size() == 1;
                kernel.input_dtypes().any(is_minifloat) && kernel.output_dtypes().eq([DType::BF16])
            }
            // Only AVX2 has a loop for a lone function.
            Step::Op(op) if op.is_sequence() => kernel.nodes.len() > 2 || Chain::has_avx512(simd),
            ref step => matches!(step, Step::Op(_)),
        };
        is_chain_worthy && chain::can_link(simd, kernel, id, |_| None)
    })
}

fn constant(value: Value) -> Option<f32> {
    if let Value::Uniform(bits, DType::F32) = value { Some(f32::from_bits(bits as u32)) } else { None }
}

impl Schedule {
    /// The value of the next node, if it takes no instruction yet. Otherwise computes the arguments that it needs.
    pub(super) fn link(&mut self, kernel: &Kernel, values: &mut [Value], id: NodeId, simd: Simd) -> Option<Value> {
        let (node, value) = (kernel.node(id), |id: NodeId| values[id as usize]);
        if node.step == Step::Op(Primitive::Select) && matches!(value(node.args[0]), Value::Uniform(..)) {
            // It only names one of its arguments.
            return None;
        }
        // A reinterpreted number keeps its former type.
        let is_readable = |&arg: &NodeId| !matches!(value(arg), Value::Uniform(_, dtype) if dtype != DType::F32);
        let varies = node.args.iter().any(|&arg| !matches!(value(arg), Value::Uniform(..)));
        if varies && node.args.iter().all(is_readable) && chain::can_link(simd, kernel, id, |id| constant(value(id))) {
            return Some(Value::Linked(id));
        }
        if node.args.iter().any(|&arg| matches!(value(arg), Value::Linked(_))) {
            self.end_chain(kernel, values, &node.args);
        }
        None
    }

    /// Adds a chain for those of the `needed` nodes that wait, and for the others that later nodes will need.
    pub(super) fn end_chain(&mut self, kernel: &Kernel, values: &mut [Value], needed: &[NodeId]) {
        let waiting =
            |&id: &NodeId| if let Some(&Value::Linked(id)) = values.get(id as usize) { Some(id) } else { None };
        // The next chain can as well widen again.
        let is_work = |&id: &NodeId| {
            let node = kernel.node(id);
            node.dtype != DType::F32 || matches!(node.step, Step::Op(_)) || waiting(&node.args[0]).is_some()
        };
        let later = kernel.nodes[values.len()..].iter().flat_map(|node| &node.args).chain(&kernel.outputs);
        let wanted = needed.iter().filter_map(waiting).chain(later.filter_map(waiting).filter(is_work));
        let mut wanted: SmallVec<[_; 4]> = wanted.map(|id| (id, None)).collect();
        wanted.sort_unstable_by_key(|&(id, _)| id);
        wanted.dedup_by_key(|&mut (id, _)| id);
        if wanted.is_empty() {
            return;
        }
        let term = |id: NodeId| match values[id as usize] {
            Value::Linked(id) => Term::Linked(id),
            value => constant(value).map_or(Term::Given(id), Term::Constant),
        };
        let (chain, given) = chain::build(kernel, &term, &wanted);
        for &(id, _) in &wanted {
            let result = Value::Varying(self.push(Action::Result, [0; 3]));
            let is_same = |value: &&mut Value| matches!(value, Value::Linked(linked) if *linked == id);
            values.iter_mut().filter(is_same).for_each(|value| *value = result);
        }
        let port = |id: NodeId| match values[id as usize] {
            Value::Varying(slot) => (slot, kernel.node(id).dtype.size()),
            _ => unreachable!("a port varies"),
        };
        let ports = wanted.iter().map(|&(id, _)| id).chain(given).map(port).collect();
        self.push(Action::Chain(chain, ports), [0; 3]);
    }
}
