//! Fused kernels: each primitive, random programs, and the chains that have a loop of their own.

use super::jobs::{bound, compare, random_conversion, random_shape};
use super::*;
use crate::backend::cpu::fused::Schedule;
use crate::backend::{Backend, cpu::Cpu};
use crate::program::{Domain, Kernel, MAX_NODES, NodeId, Primitive, Step};
use crate::scalar::{Conversion, Mode, Rounding};
use crate::{Error, layout::Layout, plan::Plan};

const ARITHMETIC: [DType; 6] = [DType::I32, DType::U32, DType::I64, DType::U64, DType::F32, DType::F64];

/// The types on which a back end meets a primitive. `pow`, `sin` and `cos` of `f32` have a test of their own.
fn operand_types(op: Primitive) -> Vec<DType> {
    use Primitive::*;
    let domain = op.signature().domain;
    match (op, domain) {
        (Exp | Log | Pow | Sin | Cos | Tanh | Erf | Erfc, _) => vec![DType::F64],
        (_, Domain::Stored) => DType::ALL.to_vec(),
        (_, Domain::Bits) => [&ARITHMETIC[..4], &[DType::Bool]].concat(),
        _ => ARITHMETIC.into_iter().filter(|&dtype| domain.contains(dtype)).collect(),
    }
}

/// Adds a primitive, asking `argument` for a node of each type that it takes.
fn push_op(
    kernel: &mut Kernel,
    op: Primitive,
    dtype: DType,
    mut argument: impl FnMut(&mut Kernel, DType) -> NodeId,
) -> NodeId {
    let signature = op.signature();
    let type_of = |arg| if op == Primitive::Select && arg == 0 { DType::Bool } else { dtype };
    let args: Vec<_> = (0..signature.arity).map(|arg| argument(kernel, type_of(arg))).collect();
    kernel.push(if signature.is_predicate { DType::Bool } else { dtype }, Step::Op(op), &args)
}

#[test]
fn every_primitive_equals_the_definition() {
    let rng = &mut Rng::with_seed(5);
    for &op in Primitive::ALL {
        for dtype in operand_types(op) {
            let mut kernel = Kernel::default();
            let result = push_op(&mut kernel, op, dtype, |kernel, dtype| {
                kernel.push(dtype, Step::Input(kernel.nodes.len()), &[])
            });
            kernel.outputs.push(result);
            (0..24usize.div_ceil(stride())).for_each(|_| _ = compare(rng, &kernel, &[], &[777]));
        }
    }
}

/// Has several inputs and outputs, constants, shared values and stochastic casts.
fn random_kernel(rng: &mut Rng, nodes: usize) -> Kernel {
    let mut kernel = Kernel::default();
    for input in 0..rng.usize(1..5) {
        kernel.push(*rng.choice(DType::ALL).unwrap(), Step::Input(input), &[]);
    }
    while kernel.nodes.len() < nodes {
        let op = *rng.choice(Primitive::ALL).unwrap();
        let dtype = rng.choice(operand_types(op)).unwrap();
        push_op(&mut kernel, op, dtype, |kernel, to| {
            let source = rng.u32(..kernel.nodes.len() as u32);
            let from = kernel.node(source).dtype;
            let conversion = random_conversion(rng, from, to);
            if rng.u8(..6) == 0 || matches!(kernel.node(source).step, Step::Noise | Step::Position(_)) {
                kernel.push(to, Step::Constant(to.canonical(pattern(rng, to))), &[])
            } else if from == to {
                source
            } else if from.is_integer() && to != DType::Bool && from.bits() == to.bits() {
                kernel.push(to, Step::Reinterpret, &[source])
            } else if conversion.rounding == Rounding::Stochastic {
                let args = [Step::Scalar(0), Step::Scalar(1), Step::Position(0)]
                    .map(|step| kernel.push(DType::U64, step, &[]));
                let noise = kernel.push(DType::U16, Step::Noise, &args);
                kernel.push(to, Step::Cast(conversion), &[source, noise])
            } else {
                kernel.push(to, Step::Cast(conversion), &[source])
            }
        });
    }
    let is_value = |&id: &NodeId| !matches!(kernel.node(id).step, Step::Noise | Step::Position(_));
    let values: Vec<_> = (0..kernel.nodes.len() as NodeId).filter(is_value).collect();
    kernel.outputs = (0..rng.usize(..4)).map(|_| *rng.choice(&values).unwrap()).chain(values.last().copied()).collect();
    kernel
}

#[test]
fn random_kernels_equal_the_interpreter() {
    let rng = &mut Rng::with_seed(6);
    for round in 0..800 / stride() {
        let (nodes, shape) =
            if round % 100 == 0 { (3 * MAX_NODES, vec![7, 60]) } else { (rng.usize(2..25), random_shape(rng)) };
        let (kernel, scalars) = (random_kernel(rng, nodes), [rng.u64(..), rng.u64(..)]);
        compare(rng, &kernel, &scalars, &shape);
    }
}

/// These become one route, and often one loop.
#[test]
fn scaled_and_clipped_casts_equal_the_interpreter() {
    use DType::*;
    let rng = &mut Rng::with_seed(8);
    for _ in 0..1500 / stride() {
        let [from, to] =
            [(); 2].map(|()| rng.choice([I8, U8, F16, BF16, F32, F64, I64, F8E4M3, F8E5M2Fnuz, F4E2M1]).unwrap());
        let mut kernel = Kernel::cast(from, F32, Conversion::default_for(F32));
        let mut x = kernel.outputs[0];
        for _ in 0..rng.usize(1..4) {
            let [a, b] = [0, 1].map(|index| kernel.push(F32, Step::Scalar(index), &[]));
            x = if rng.bool() {
                kernel.push(F32, Step::Op(Primitive::Mul), &[x, a])
            } else {
                kernel.push(F32, Step::Op(Primitive::Clip), &[x, a, b])
            };
            if rng.u8(..8) == 0 {
                kernel.outputs.push(x);
            }
        }
        kernel.outputs[0] =
            if to == F32 { x } else { kernel.push(to, Step::Cast(Conversion::new(F32, to, Mode::new())), &[x]) };
        let (scalars, len) = ([bound(rng, F32), bound(rng, F32)], rng.usize(2..700));
        compare(rng, &kernel, &scalars, &[len]);
    }
}

/// These become one route, and often one loop.
#[test]
fn functions_between_casts_equal_the_interpreter() {
    use DType::*;
    let rng = &mut Rng::with_seed(9);
    for &op in Primitive::ALL.iter().filter(|op| op.is_sequence()) {
        for (from, to) in [(F32, F32), (F16, F16), (BF16, BF16), (BF16, F8E4M3), (F32, I8), (U8, F64)] {
            let mut kernel = Kernel::cast(from, F32, Conversion::default_for(F32));
            kernel.outputs[0] = kernel.push(F32, Step::Op(op), &[kernel.outputs[0]]);
            if to != F32 {
                kernel.outputs[0] = kernel.push(to, Step::Cast(Conversion::default_for(to)), &[kernel.outputs[0]]);
            }
            assert!(Schedule::new(&kernel, &[], 0, &|_| None, Simd::PORTABLE).as_route().is_some());
            let len = rng.usize(2..5000 / stride());
            compare(rng, &kernel, &[], &[len]);
        }
    }
}

#[test]
fn a_long_chain_needs_two_registers() {
    let mut kernel = Kernel::copy(DType::F32);
    for _ in 0..MAX_NODES {
        kernel.outputs[0] = kernel.push(DType::F32, Step::Op(Primitive::Add), &[0, kernel.outputs[0]]);
    }
    assert_eq!(Schedule::new(&kernel, &[], 0, &|_| None, Simd::PORTABLE).registers, 2);
}

#[test]
fn custom_code_is_refused() {
    let mut kernel = Kernel::copy(DType::F32);
    kernel.outputs[0] = kernel.push(DType::F32, Step::Custom("x0".into()), &[0]);
    let track = [(&Layout::flat(1), 32)];
    assert!(matches!(Cpu.prepare(&kernel, &Plan::new(&track, &track, &[])), Err(Error::Unsupported { .. })));
}
