//! Holding a result, ours or a peer's, to the scalar definition.

use crate::Result;
use crate::data::{Pattern, unpack};
use crate::formulas::CLIP_BOUNDS;
use crate::quantizers;
use crate::reductions::{self, Reduction};
use crate::work::{Op, STOCHASTIC, Work};
use castiron::{DType, Dyn, Mode, Number, TensorView};
use std::ops::Range;

/// Parts of the output, by row-major index, and what they must hold.
pub struct Sample {
    pub windows: Vec<Range<usize>>,
    pub dtype: DType,
    /// The first input's element, and the right result.
    expected: Vec<(Number, Number)>,
    tolerance: Tolerance,
}

/// The error allowed: a share of the result, or of `floor` if that is more.
#[derive(Clone, Copy)]
pub struct Tolerance {
    pub share: f64,
    pub floor: f64,
}

impl Tolerance {
    /// Asks for the same bits.
    pub const NONE: Self = Self { share: 0.0, floor: 1.0 };

    /// A few steps of a type.
    pub fn of(dtype: DType) -> Self {
        Self { share: if dtype == DType::F32 { 2e-6 } else { 1.0 / 64.0 }, floor: 1.0 }
    }
}

pub fn float(number: Number) -> f64 {
    f64::from_bits(number.to_bits(DType::F64, Mode::new()))
}

pub fn rounded(value: impl Into<Number>, dtype: DType) -> Number {
    Number::from_bits(dtype, value.into().to_bits(dtype, Mode::new()))
}

/// All of a short output; of a long one both ends and 62 random places.
fn windows(len: usize, window: usize) -> Vec<Range<usize>> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    match len / window {
        0..=64 => std::iter::once(0..len).collect(),
        count => {
            let starts = (0..62).map(|_| rng.usize(..count) * window).chain([0]);
            starts.map(|start| start..start + window).chain(std::iter::once((count - 1) * window..len)).collect()
        }
    }
}

fn elementwise(work: &Work, pattern: &Pattern, index: usize) -> Number {
    let input = |which: usize| pattern.at(work.inputs[which].position(index));
    let result = match work.op {
        Op::Cast | Op::CastToNew | Op::Quantize(_) | Op::Dequantize(_) => return rounded(input(0), work.to),
        Op::StochasticCast => {
            return Number::from_bits(work.to, input(0).to_bits(work.to, STOCHASTIC.offset(index as u64)));
        }
        Op::Clip => float(input(0)).clamp(CLIP_BOUNDS[0].into(), CLIP_BOUNDS[1].into()),
        Op::Formula(formula) => {
            let inputs = Vec::from_iter((0..work.inputs.len()).map(input).map(float));
            (formula.definition)(&inputs, &|value| float(rounded(value, work.from)))
        }
        Op::Reduce(_) => unreachable!("it has a definition of its own"),
    };
    rounded(result, work.to)
}

impl Sample {
    pub fn new(work: &Work, pattern: &Pattern) -> Result<Self> {
        Self::of_output(work, pattern, 0)
    }

    pub fn of_output(work: &Work, pattern: &Pattern, output: usize) -> Result<Self> {
        let first = (work.to, work.output.shape.clone());
        let (dtype, shape) = std::iter::once(first).chain(work.side_outputs()).nth(output).expect("the work has it");
        let len = shape.iter().product();
        // Each value of a reduced output takes a whole row or column to work out.
        let window = if len < work.len() { 2 } else { 1024 };
        let mut reduction = match work.op {
            Op::Reduce(reduction) => Some(reductions::Definition::new(reduction, work, pattern)),
            _ => None,
        };
        let mut quantizer = match work.op {
            Op::Quantize(which) | Op::Dequantize(which) => Some(quantizers::Definition::new(which, work, pattern)?),
            _ => None,
        };
        let expect = |index| {
            let right = match (quantizer.as_mut().map(|quantizer| quantizer.at(index)), work.op) {
                (Some((element, _)), Op::Quantize(_)) => element,
                (Some((_, value)), _) => rounded(value, work.to),
                (None, _) => match &mut reduction {
                    Some(reduction) => rounded(reduction.at(output, index), dtype),
                    None => elementwise(work, pattern, index),
                },
            };
            (pattern.at(work.inputs[0].position(index)), right)
        };
        let tolerance = match work.op {
            Op::Formula(formula) if !formula.is_exact => Tolerance::of(dtype),
            Op::Reduce(Reduction::Softmax) => Tolerance { floor: 1e-37, ..Tolerance::of(dtype) },
            _ => Tolerance::NONE,
        };
        Ok(Self::of(dtype, len, window, tolerance, expect))
    }

    /// Of any output. `expect` gives the first input's element and the right result at an index.
    pub fn of(
        dtype: DType,
        len: usize,
        window: usize,
        tolerance: Tolerance,
        expect: impl FnMut(usize) -> (Number, Number),
    ) -> Self {
        let windows = windows(len, window);
        Self { expected: windows.iter().cloned().flatten().map(expect).collect(), windows, dtype, tolerance }
    }

    /// Fails unless castiron's row-major result is right in every window.
    pub fn check(&self, result: &TensorView<'_, Dyn>) -> Result<()> {
        let flat = result.reshape_view([result.len()])?;
        let mut bits = Vec::new();
        for window in &self.windows {
            bits.extend(unpack(self.dtype, &flat.slice(0, window.clone())?.to_bytes()?).into_iter().take(window.len()));
        }
        self.difference(&bits).map_or(Ok(()), |difference| Err(format!("castiron {difference}").into()))
    }

    /// How a result departs from the definition, if it does.
    pub fn difference(&self, found: &[u64]) -> Option<String> {
        if found.len() != self.expected.len() {
            return Some(format!("gave {} values for {}", found.len(), self.expected.len()));
        }
        let Tolerance { share, floor } = self.tolerance;
        let agrees = |right: Number, bits: u64| {
            let value = Number::from_bits(self.dtype, bits);
            bits == right.to_bits(self.dtype, Mode::new())
                || value.is_nan() && right.is_nan()
                || (float(value) - float(right)).abs() < share * float(right).abs().max(floor)
        };
        let mut wrong = self.expected.iter().zip(found).filter(|&(&(_, right), &bits)| !agrees(right, bits));
        let (&(input, right), &bits) = wrong.next()?;
        let value = Number::from_bits(self.dtype, bits);
        let overflowed = self.dtype.is_integer() && float(input).trunc() != float(right);
        let why = if value == right {
            "gives zero another sign"
        } else if overflowed || !float(value).is_finite() {
            "does not saturate"
        } else if (float(value) - float(right)).abs() <= float(right).abs().max(1.0) / 4.0 {
            "rounds differently"
        } else {
            "gives other values"
        };
        let count = 1 + wrong.count();
        Some(format!("{why} in {count} of {} values: {input} gives {value}, not {right}", found.len()))
    }
}
