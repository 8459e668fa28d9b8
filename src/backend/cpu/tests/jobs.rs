//! Runs a job on random operands, and holds it to the interpreter in `reference`.

use super::*;
use crate::backend::{Job, Memory, Place};
use crate::layout::Layout;
use crate::plan::{Loop, Plan};
use crate::program::{Kernel, Node, Primitive, Step};
use crate::scalar::{Conversion, Mode, Overflow, Round};

/// A view with random contents, and gaps that must survive.
#[derive(Clone)]
pub struct Operand {
    dtype: DType,
    pub layout: Layout,
    pub bits: u32,
    data: Elements,
}

impl Operand {
    pub fn new(rng: &mut Rng, dtype: DType, shape: &[usize], may_broadcast: bool) -> Self {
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

    pub fn with_layout(rng: &mut Rng, dtype: DType, bits: u32, layout: Layout) -> Self {
        let stored = if bits == 4 { layout.span().end.div_ceil(2) } else { layout.span().end };
        let patterns: Vec<_> = (0..stored.min(1009)).map(|_| pattern(rng, dtype)).collect();
        let data = Elements::new(dtype, &patterns.into_iter().cycle().take(stored).collect::<Vec<_>>());
        Self { dtype, layout, bits, data }
    }

    pub fn replace_patterns(&mut self, mut replace: impl FnMut(u64) -> u64) {
        let patterns: Vec<_> = (0..self.layout.span().end >> u32::from(self.bits == 4))
            .map(|index| replace(self.data.get(index)))
            .collect();
        self.data = Elements::new(self.dtype, &patterns);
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
pub fn compare(rng: &mut Rng, kernel: &Kernel, scalars: &[u64], shape: &[usize]) -> Loop {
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

pub fn compare_on(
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
    compare_plan(engine, kernel, scalars, &plan, operands, in_place);
    plan.kind
}

pub fn compare_plan(
    engine: &Engine,
    kernel: &Kernel,
    scalars: &[u64],
    plan: &Plan,
    operands: &[Operand],
    in_place: bool,
) {
    let inputs = plan.inputs().len();
    let run = |run: &dyn Fn(&Job<'_>) -> crate::Result<()>| {
        let mut operands = operands.to_vec();
        let mut memory: Vec<_> = operands.iter_mut().map(Operand::memory).collect();
        if in_place {
            memory[0] = memory[inputs];
        }
        run(&Job { kernel, scalars, plan, memory: &memory }).unwrap();
        operands
    };
    // SAFETY: each operand has its own memory, which holds its layout, and no output is broadcast.
    let (found, expected) = unsafe { (run(&|job| engine.run(job)), run(&|job| reference::run(job))) };
    let is_gelu = |node: &Node| matches!(node.step, Step::Op(Primitive::GeluSingle | Primitive::GeluHalf));
    if kernel.nodes.iter().any(is_gelu) && *super::MACHINE_NEGATES_ZERO {
        return;
    }
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        if let Some(at) = found.first_difference(expected) {
            let (found, expected) = (found.data.get(at), expected.data.get(at));
            panic!(
                "{kernel}: operand {index} has {found:#x} at {at}, not {expected:#x}\n{kernel:?}\n{plan:?}\n{engine:?}"
            );
        }
    }
}

/// Favours the lengths at which a loop changes its method.
pub fn random_shape(rng: &mut Rng) -> Vec<usize> {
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

pub fn random_conversion(rng: &mut Rng, from: DType, to: DType) -> Conversion {
    let mode = if rng.u8(..4) == 0 { Mode::stochastic(0) } else { Mode::new().round(*rng.choice(Round::ALL).unwrap()) };
    Conversion::new(from, to, mode.overflow(*rng.choice(Overflow::ALL).unwrap()))
}

pub fn bound(rng: &mut Rng, dtype: DType) -> u64 {
    std::iter::repeat_with(|| dtype.canonical(pattern(rng, dtype))).find(|&bits| !is_nan(bits, dtype)).unwrap()
}
