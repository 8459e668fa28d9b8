//! Work whose operands differ in type and shape, or are updated in place. Each lies in a tensor of its own.

pub mod adamw;
pub mod layers;
pub mod models;

use crate::Result;
use crate::check::{Sample, Tolerance, rounded};
use crate::data::{self, Pattern};
use crate::work::bytes_of;
use castiron::{DType, Device, Dyn, DynTensor, Tensor, TensorViewMut};
use std::cell::RefCell;

/// Twice a prime, and short enough to draw for every operand.
const PERIOD: usize = 2 * 32_749;

/// What an operand holds to begin with.
pub enum Values {
    Random,
    /// The magnitudes of random values.
    Positive,
    /// A function of the row-major index, up to a period.
    Given(usize, Box<dyn Fn(usize) -> f64>),
    /// Poison, in an output that is written and never read.
    None,
}

pub struct Operand {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Values,
}

impl Operand {
    pub fn new(dtype: DType, shape: &[usize], values: Values) -> Self {
        Self { dtype, shape: shape.into(), values }
    }

    pub fn given(dtype: DType, shape: &[usize], value: impl Fn(usize) -> f64 + 'static) -> Self {
        Self::new(dtype, shape, Values::Given(shape.iter().product(), Box::new(value)))
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        bytes_of(self.dtype, self.len())
    }

    fn pattern(&self, seed: u64) -> Pattern {
        let random = || Pattern::random(self.dtype, seed, PERIOD.min(self.len()));
        let of = |period, value: &dyn Fn(usize) -> f64| {
            Pattern::of(self.dtype, (0..period).map(|index| value(index).into()))
        };
        match &self.values {
            Values::Random => random(),
            Values::Positive => {
                let random = random();
                of(PERIOD.min(self.len()), &|index| random.value(index).abs().into())
            }
            Values::Given(period, value) => of(*period, value),
            Values::None => of(PERIOD.min(self.len()), &|_| -85.0),
        }
    }

    fn on(&self, device: &Device, pattern: &Pattern) -> Result<DynTensor> {
        let zero = Tensor::from_vec(vec![0u8], [1])?.to_device(device)?;
        let mut bytes = zero.broadcast([self.bytes()])?.lazy().eval()?;
        data::repeat(&pattern.bytes(), bytes.view_mut()?)?;
        Ok(bytes.view_as(self.dtype, &self.shape)?)
    }
}

fn random(dtype: DType, shape: &[usize]) -> Operand {
    Operand::new(dtype, shape, Values::Random)
}

fn written(dtype: DType, shape: &[usize]) -> Operand {
    Operand::new(dtype, shape, Values::None)
}

/// RoPE's angle for a position and one of a head's pairs.
fn angle(position: usize, pair: usize, pairs: usize) -> f64 {
    position as f64 * 500_000f64.powf(-(pair as f64) / pairs as f64)
}

/// A [`Definition`] from one that gives a whole row of each output. `widths` has the lengths of those.
fn by_rows(
    widths: &'static [usize],
    rows: impl Fn(&[Pattern], usize) -> Vec<Vec<f32>>,
) -> impl Fn(&[Pattern], usize, usize) -> f32 {
    let last = RefCell::new((usize::MAX, Vec::new()));
    move |operands, output, index| {
        let (mut last, row) = (last.borrow_mut(), index / widths[output]);
        if last.0 != row {
            *last = (row, rows(operands, row));
        }
        last.1[output][index % widths[output]]
    }
}

pub type Call = Box<dyn Fn(&[DynTensor], &mut [TensorViewMut<'_, Dyn>]) -> castiron::Result<()>>;
/// Of what the inputs and then the outputs held, an output's number and a row-major index: that element, unrounded.
pub type Definition = Box<dyn Fn(&[Pattern], usize, usize) -> f32>;

pub struct Step {
    /// What the peers call it.
    pub name: &'static str,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Operand>,
    /// The elements that it works on.
    pub len: usize,
    /// The fewest that any implementation reads and writes.
    pub bytes_moved: usize,
    pub call: Call,
    pub definition: Definition,
    pub tolerance: Tolerance,
}

impl Step {
    /// One that is exact, and goes once over all of its operands.
    pub fn new(
        name: &'static str,
        inputs: Vec<Operand>,
        outputs: Vec<Operand>,
        call: impl Fn(&[DynTensor], &mut [TensorViewMut<'_, Dyn>]) -> castiron::Result<()> + 'static,
        definition: impl Fn(&[Pattern], usize, usize) -> f32 + 'static,
    ) -> Self {
        let updated = outputs.iter().filter(|output| !matches!(output.values, Values::None));
        let bytes_moved = inputs.iter().chain(&outputs).chain(updated).map(Operand::bytes).sum();
        let len = inputs.iter().chain(&outputs).map(Operand::len).max().unwrap_or(0);
        let (call, definition) = (Box::new(call), Box::new(definition));
        Self { name, inputs, outputs, len, bytes_moved, call, definition, tolerance: Tolerance::NONE }
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.inputs.iter().chain(&self.outputs)
    }
}

/// castiron's side of a step: a set of operands for each slot.
pub struct StepJob<'a> {
    step: &'a Step,
    pub patterns: Vec<Pattern>,
    slots: Vec<Vec<DynTensor>>,
}

impl<'a> StepJob<'a> {
    pub fn new(device: &Device, step: &'a Step, slots: usize) -> Result<Self> {
        let patterns: Vec<_> = step.operands().zip(1..).map(|(operand, seed)| operand.pattern(seed)).collect();
        let slot = |_| step.operands().zip(&patterns).map(|(operand, pattern)| operand.on(device, pattern)).collect();
        let slots = (0..slots).map(slot).collect::<Result<_>>()?;
        Ok(Self { step, patterns, slots })
    }

    pub fn call(&mut self, slot: usize, repeats: usize) -> Result<()> {
        let (inputs, outputs) = self.slots[slot].split_at_mut(self.step.inputs.len());
        let mut outputs = outputs.iter_mut().map(DynTensor::view_mut).collect::<Result<Vec<_>, _>>()?;
        Ok((0..repeats).try_for_each(|_| (self.step.call)(inputs, &mut outputs))?)
    }

    /// Does the work for the first time, and holds every output to the definition. Gives the first one's sample.
    pub fn check(&mut self) -> Result<Sample> {
        self.call(0, 1)?;
        let mut samples = Vec::new();
        for (output, result) in self.slots[0][self.step.inputs.len()..].iter().enumerate() {
            // Each value of a short output may take a whole row to work out.
            let window = if result.len() < self.step.len / 64 { 2 } else { 1024 };
            let sample = Sample::of(result.dtype(), result.len(), window, self.step.tolerance, |index| {
                let right = (self.step.definition)(&self.patterns, output, index);
                (self.patterns[0].at(index), rounded(right, result.dtype()))
            });
            sample.check(result)?;
            samples.push(sample);
        }
        Ok(samples.swap_remove(0))
    }
}
