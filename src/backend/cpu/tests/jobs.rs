//! Random kernels on random layouts, against the interpreter in `reference`.

use super::*;
use crate::backend::{Backend, Job, Memory, Place, cpu::Cpu, cpu::loops};
use crate::layout::Layout;
use crate::plan::{Loop, Plan};
use crate::program::{Domain, Kernel, MAX_NODES, NodeId, Primitive, Step};
use crate::scalar::{Conversion, Mode, Overflow, Round, Rounding};
use crate::{
    Error,
    backend::cpu::fused::{Evaluator, Schedule},
};
use std::collections::HashSet;

const ARITHMETIC: [DType; 6] = [DType::I32, DType::U32, DType::I64, DType::U64, DType::F32, DType::F64];

/// A view with random contents, and gaps that must survive.
#[derive(Clone)]
struct Operand {
    dtype: DType,
    layout: Layout,
    bits: u32,
    data: Elements,
}

impl Operand {
    fn new(rng: &mut Rng, dtype: DType, shape: &[usize], may_broadcast: bool) -> Self {
        let mut order: Vec<_> = (0..shape.len()).rev().collect();
        if rng.bool() {
            rng.shuffle(&mut order);
        }
        let (is_irregular, mut strides, mut span, mut offset) = (rng.bool(), vec![0; shape.len()], 1, rng.usize(..3));
        for axis in order {
            let mut sometimes = || is_irregular && rng.u8(..4) == 0;
            let (is_broadcast, is_flipped, has_gaps, is_padded) = (sometimes(), sometimes(), sometimes(), sometimes());
            if is_broadcast && may_broadcast {
                continue;
            }
            let stride = span * if has_gaps { rng.usize(2..6) } else { 1 };
            strides[axis] = stride as isize * if is_flipped { -1 } else { 1 };
            offset += if is_flipped { (shape[axis] - 1) * stride } else { 0 };
            span = stride * shape[axis] + usize::from(is_padded);
        }
        let bits = if dtype.bits() == 4 && rng.u8(..4) != 0 { 4 } else { 8 * dtype.size() as u32 };
        Self::with_layout(rng, dtype, bits, Layout::strided(shape, &strides, offset, span + 2).unwrap())
    }

    fn with_layout(rng: &mut Rng, dtype: DType, bits: u32, layout: Layout) -> Self {
        let stored = if bits == 4 { layout.span().end.div_ceil(2) } else { layout.span().end };
        let patterns: Vec<_> = (0..stored.min(1009)).map(|_| pattern(rng, dtype)).collect();
        let data = Elements::new(dtype, &patterns.into_iter().cycle().take(stored).collect::<Vec<_>>());
        Self { dtype, layout, bits, data }
    }

    fn memory(&mut self) -> Memory<'static> {
        Memory { place: Place::Host(self.data.at(0), None), bytes: self.data.words.len() * 8 }
    }

    fn first_difference(&self, other: &Self) -> Option<usize> {
        let differs = |index: usize| {
            let (a, b) = (self.data.get(index), other.data.get(index));
            if self.bits == 4 { a != b } else { !agree(self.dtype, a, b) }
        };
        (0..self.data.words.len() * 8 / self.data.size).find(|&index| differs(index))
    }
}

/// Runs a kernel both ways on random operands. Returns the kind of loop.
fn compare(rng: &mut Rng, kernel: &Kernel, scalars: &[u64], shape: &[usize]) -> Loop {
    let inputs = kernel.input_dtypes().count();
    let dtypes = kernel.input_dtypes().chain(kernel.output_dtypes()).enumerate();
    let mut operands: Vec<_> = dtypes.map(|(index, dtype)| Operand::new(rng, dtype, shape, index < inputs)).collect();
    let in_place =
        kernel.outputs.len() == 1 && operands[0].dtype.bits() == operands[inputs].dtype.bits() && rng.u8(..4) == 0;
    if in_place {
        operands[0] = operands[inputs].clone();
    }
    let (position, engine) = (Operand::new(rng, DType::U8, shape, true).layout, random_engine(rng));
    compare_on(&engine, kernel, scalars, &operands, position, in_place)
}

fn compare_on(
    engine: &Engine,
    kernel: &Kernel,
    scalars: &[u64],
    operands: &[Operand],
    position: Layout,
    in_place: bool,
) -> Loop {
    let inputs = kernel.input_dtypes().count();
    let tracks: Vec<_> = operands.iter().map(|operand| (&operand.layout, operand.bits)).collect();
    let has_position = kernel.nodes.iter().any(|node| node.step == Step::Position(0));
    let plan = Plan::new(&tracks[..inputs], &tracks[inputs..], &[position][..has_position.into()]);

    let run = |run: &dyn Fn(&Job<'_>) -> crate::Result<()>| {
        let mut operands = operands.to_vec();
        let mut memory: Vec<_> = operands.iter_mut().map(Operand::memory).collect();
        if in_place {
            memory[0] = memory[inputs];
        }
        run(&Job { kernel, scalars, plan: &plan, memory: &memory }).unwrap();
        operands
    };
    // SAFETY: each operand has its own memory, which holds its layout, and no output is broadcast.
    let (found, expected) = unsafe { (run(&|job| loops::run(engine, job)), run(&|job| reference::run(job))) };
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        if let Some(at) = found.first_difference(expected) {
            let (found, expected) = (found.data.get(at), expected.data.get(at));
            panic!("{kernel}: operand {index} has {found:#x} at {at}, not {expected:#x}\n{plan}\n{engine:?}");
        }
    }
    plan.kind
}

/// Favours the lengths at which a loop changes its method.
fn random_shape(rng: &mut Rng) -> Vec<usize> {
    loop {
        let rank = rng.usize(1..=5);
        let side = |rng: &mut Rng| {
            [rng.usize(1..=5), rng.usize(1..=40), rng.usize(30..=140), rng.usize(1..=3000)][rng.usize(..4)]
        };
        let shape: Vec<_> = (0..rank).map(|_| side(rng)).collect();
        if shape.iter().map(|&len| len as f64).product::<f64>() <= 6000.0 {
            return shape;
        }
    }
}

fn random_conversion(rng: &mut Rng, from: DType, to: DType) -> Conversion {
    let mode = if rng.u8(..4) == 0 { Mode::stochastic(0) } else { Mode::new().round(*rng.choice(Round::ALL).unwrap()) };
    Conversion::new(from, to, mode.overflow(*rng.choice(Overflow::ALL).unwrap()))
}

fn bound(rng: &mut Rng, dtype: DType) -> u64 {
    std::iter::repeat_with(|| dtype.canonical(pattern(rng, dtype))).find(|&bits| !is_nan(bits, dtype)).unwrap()
}

#[test]
fn copies_casts_and_clips_follow_any_layout() {
    let rng = &mut Rng::with_seed(4);
    let mut kinds = HashSet::new();
    for _ in 0..6000 / stride() {
        let by_width = [DType::I4, DType::U8, DType::BF16, DType::F32, DType::I64];
        let [from, to] =
            [(); 2].map(|()| if rng.bool() { *rng.choice(DType::ALL).unwrap() } else { by_width[rng.usize(..5)] });
        let (kernel, scalars) = match rng.u8(..3) {
            0 => (Kernel::copy(from), vec![]),
            1 => (Kernel::clip(from), vec![bound(rng, from), bound(rng, from)]),
            _ => (Kernel::cast(from, to, random_conversion(rng, from, to)), vec![rng.u64(..), rng.u64(..)]),
        };
        let shape = random_shape(rng);
        kinds.insert(std::mem::discriminant(&compare(rng, &kernel, &scalars, &shape)));
    }
    assert_eq!(kinds.len(), 4, "some kind of loop was never planned");
}

/// Each has a loop of its own, which random shapes are too small or too irregular to reach.
#[test]
fn the_usual_layouts_of_large_jobs_equal_the_interpreter() {
    use DType::*;
    let rng = &mut Rng::with_seed(10);
    let views: [(&[usize], &[isize]); 9] = [
        (&[128, 520], &[1, 128]),
        (&[141, 259], &[1, 143]),
        (&[2, 2, 301], &[602, 1, 2]),
        (&[2, 3, 9001], &[27_003, 1, 3]),
        (&[2, 4, 301], &[1204, 1, 4]),
        (&[2, 3001, 3], &[9003, 1, 3001]),
        (&[700, 64], &[1, 700]),
        (&[5, 1500], &[1601, 1]),
        (&[9000], &[1]),
    ];
    let pairs = [
        [U8, U8],
        [BF16, BF16],
        [F32, F32],
        [F64, F64],
        [U8, F32],
        [F32, BF16],
        [I4, F32],
        [F32, F4E2M1],
        [I64, F4E2M1],
        [F64, I4],
    ];
    let cases = views.into_iter().flat_map(|view| pairs.map(|pair| (view, pair)));
    for ((shape, strides), [from, to]) in cases.step_by(stride()) {
        let kernel = Kernel::cast(from, to, Conversion::default_for(to));
        for (simd, stream_from) in Simd::available().flat_map(|simd| [(simd, 0), (simd, usize::MAX)]) {
            let policy = Policy::new(|name, default| if name == "cpu_stream_from" { stream_from } else { default });
            let (dense, offset) = (Layout::row_major(shape).unwrap(), 2 * rng.usize(..20));
            let layouts = [(from, strides), (to, dense.strides())];
            let operands = layouts.map(|(dtype, strides)| {
                let layout = Layout::strided(shape, strides, offset, usize::MAX / 64).unwrap();
                Operand::with_layout(rng, dtype, dtype.packed_bits(), layout)
            });
            compare_on(&Engine { simd, policy }, &kernel, &[], &operands, dense, false);
        }
    }
}

/// The types on which a back end meets a primitive. `f32` transcendentals have a test of their own.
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

#[test]
fn activations_are_one_instruction_with_the_bits_of_their_steps() {
    let x = crate::Expr::<f32>::input(0);
    for activation in [x.gelu(), x.silu()] {
        let kernel = crate::Program::new([activation.into_dyn()]).unwrap().lowered.kernel;
        check_activation(&kernel);
    }
}

fn check_activation(kernel: &Kernel) {
    // Asking for a value in between keeps the steps apart.
    let last = kernel.outputs[0];
    let stepwise = Kernel { outputs: [last, kernel.node(last).args[1]][..].into(), ..kernel.clone() };
    let schedules = [kernel, &stepwise].map(|kernel| Schedule::new(kernel, &[], 0, &|_| None));
    assert!(schedules[0].registers == 1 && schedules[1].registers > 2);

    let patterns = sources(&mut Rng::with_seed(9), DType::F32);
    for (simd, block) in Simd::available().flat_map(|simd| patterns.chunks(999).map(move |block| (simd, block))) {
        let mut source = Elements::new(DType::F32, block);
        let [fused, stepwise] = schedules.each_ref().map(|schedule| {
            let mut evaluator = Evaluator::new(schedule, simd, block.len()).unwrap();
            evaluator.set_source(0, source.at(0));
            // SAFETY: the source holds the block, and so then does the output.
            unsafe {
                evaluator.run(block.len());
                std::slice::from_raw_parts(evaluator.output(0).cast::<u32>(), block.len()).to_vec()
            }
        });
        assert!(fused.into_iter().zip(stepwise).all(|(a, b)| agree(DType::F32, a.into(), b.into())), "{simd:?}");
    }
}

#[test]
fn a_long_chain_needs_two_registers() {
    let mut kernel = Kernel::copy(DType::F32);
    for _ in 0..MAX_NODES {
        kernel.outputs[0] = kernel.push(DType::F32, Step::Op(Primitive::Add), &[0, kernel.outputs[0]]);
    }
    assert_eq!(Schedule::new(&kernel, &[], 0, &|_| None).registers, 2);
}

#[test]
fn custom_code_is_refused() {
    let mut kernel = Kernel::copy(DType::F32);
    kernel.outputs[0] = kernel.push(DType::F32, Step::Custom("x0".into()), &[0]);
    let track = [(&Layout::flat(1), 32)];
    assert!(matches!(Cpu.prepare(&kernel, &Plan::new(&track, &track, &[])), Err(Error::Unsupported { .. })));
}
