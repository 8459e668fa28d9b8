//! The launch that serves a plan's warm calls.
//!
//! A first call builds its expressions and runs them, which is all that a shape that never returns is worth. The second
//! binds them. Whatever the launch then cannot do is done in the first way, which also gives the better message.

use crate::error::OrRaise;
use crate::number::{Scalar, Scalars};
use crate::operand::{Input, Output};
use crate::process::{ForkSafe, Queue};
use crate::tape::misfit;
use crate::value::Numbers;
use crate::work::Work;
use castiron::traits::{Destination, Source};
use castiron::{Dyn, Launch, Mode, Number, Pass, TensorView};
use pyo3::prelude::*;
use smallvec::SmallVec;

/// A plan keeps no more scratch than this. Work that needs more is long enough to hide the cost of building it.
const MAX_WORKSPACE_BYTES: usize = 1 << 16;

#[derive(Default)]
pub enum Prepared {
    #[default]
    NeverRun,
    RunOnce,
    Bound(Box<ForkSafe<Binding>>),
    Unbindable,
}

pub struct Binding {
    launch: Launch,
    /// For each of the launch's inputs: the call's, with the shape that it is seen in if that is not its own.
    inputs: Vec<(usize, Option<Vec<usize>>)>,
    outputs: Vec<usize>,
    /// Those that the launch holds, and for each the scalars that it is, unless it is fixed.
    numbers: Scalars,
    scalars: Vec<Option<Vec<usize>>>,
    /// The numbers of the last call, if its fixed ones were others.
    missed: Option<Scalars>,
}

impl Prepared {
    /// Gives `false` if it has run nothing.
    pub fn run(
        &mut self,
        work: &Work,
        queue: &Queue,
        (inputs, outputs): (&[Input], &mut [Output]),
        numbers: &[Scalar],
    ) -> PyResult<bool> {
        let should_bind = match self {
            Self::NeverRun => {
                *self = if work.has_lists() { Self::Unbindable } else { Self::RunOnce };
                false
            }
            Self::RunOnce => true,
            Self::Bound(binding) if binding.fixes(&binding.numbers, numbers) => {
                return binding.run(inputs, outputs, numbers);
            }
            // Fixed numbers that change at every call are not worth a launch.
            Self::Bound(binding) => {
                binding.missed.replace(numbers.into()).is_some_and(|last| binding.fixes(&last, numbers))
            }
            Self::Unbindable => false,
        };
        if !should_bind || queue.is_capturing() {
            return Ok(false);
        }
        let Ok(binding) = Binding::new(work, inputs, outputs, numbers) else { return Ok(false) };
        // A workspace is freed on its stream, which a framework may have destroyed by then, and a graph that captured
        // it would share it with later calls.
        let most = if queue.is_borrowed() { 0 } else { MAX_WORKSPACE_BYTES };
        if binding.launch.workspace_bytes() > most {
            *self = Self::Unbindable;
            return Ok(false);
        }
        *self = Self::Bound(Box::new(ForkSafe::new(binding)));
        self.run(work, queue, (inputs, outputs), numbers)
    }
}

impl Binding {
    fn new(work: &Work, inputs: &[Input], outputs: &mut [Output], values: &[Scalar]) -> PyResult<Self> {
        let mut scalars_with = |raised| {
            let scalars = |pass: Pass<'_>| Ok(pass.program().or_raise()?.0.scalars());
            work.with_pass(false, inputs, outputs, &Numbers::probing(values, raised), &[], scalars)
        };
        let bits = |number: &Number| number.to_bits(castiron::DType::F64, Mode::new());
        let (lowered, mut scalars) = (scalars_with(None)?, Vec::new());
        for number in 0..values.len() {
            let raised = scalars_with(Some(number))?;
            let changed = (0..).zip(lowered.iter().zip(&raised)).filter(|(_, (low, high))| bits(low) != bits(high));
            scalars.push(Some(changed.map(|(index, _)| index).collect()));
        }

        let (numbers, order) = (Numbers::new(values), work.order());
        let specs: Vec<_> = order.iter().map(|&output| outputs[output].view.spec()).collect();
        let (launch, places) = work.with_pass(false, inputs, outputs, &numbers, &[], |pass| {
            let tensors = pass.program().or_raise()?.1;
            let places = tensors.iter().map(|tensor| place_of(tensor, inputs).ok_or_else(misfit));
            let (places, sources) = (places.collect::<PyResult<_>>()?, tensors.iter().map(TensorView::spec));
            let sources: Vec<_> = sources.collect();
            Ok((pass.bind(&sources, &specs).or_raise()?, places))
        })?;
        scalars.iter_mut().zip(&numbers.are_fixed).filter(|(_, is_fixed)| is_fixed.get()).for_each(|it| *it.0 = None);
        Ok(Self { launch, inputs: places, outputs: order, numbers: values.into(), scalars, missed: None })
    }

    /// Whether the two agree in the fixed numbers.
    fn fixes(&self, these: &[Scalar], those: &[Scalar]) -> bool {
        self.scalars
            .iter()
            .zip(these.iter().zip(those))
            .all(|(scalars, (this, that))| scalars.is_some() || this == that)
    }

    fn run(&mut self, inputs: &[Input], outputs: &mut [Output], numbers: &[Scalar]) -> PyResult<bool> {
        self.missed = None;
        for ((held, &number), scalars) in self.numbers.iter_mut().zip(numbers).zip(&self.scalars) {
            if *held == number {
                continue;
            }
            let launch = &mut self.launch;
            let mut set =
                |value: Scalar| scalars.iter().flatten().try_for_each(|&index| launch.set_scalar(index, value));
            if set(number).is_err() {
                return set(*held).or_raise().map(|()| false);
            }
            *held = number;
        }
        let mut reshaped = Vec::new();
        for (input, shape) in &self.inputs {
            reshaped
                .extend(shape.as_ref().map(|shape| inputs[*input].view.reshape_view(shape)).transpose().or_raise()?);
        }
        let mut reshaped = reshaped.iter();
        let source = |(input, shape): &(usize, Option<_>)| -> &dyn Source {
            shape.as_ref().and_then(|_| reshaped.next()).unwrap_or(&inputs[*input].view)
        };
        let sources: SmallVec<[_; 8]> = self.inputs.iter().map(source).collect();
        let mut views: SmallVec<[_; 8]> = outputs.iter_mut().map(|output| Some(&mut output.view)).collect();
        let lend = |&output: &usize| views[output].take().map(|view| view as &mut dyn Destination);
        let mut destinations: SmallVec<[_; 8]> = self.outputs.iter().filter_map(lend).collect();
        self.launch.run(&sources, &mut destinations).or_raise().map(|()| true)
    }
}

/// The input that one of a pass's tensors is. A quantised value sees some of its parts in another shape.
fn place_of(tensor: &TensorView<'_, Dyn>, inputs: &[Input]) -> Option<(usize, Option<Vec<usize>>)> {
    let is_reshaped =
        |input: &Input| input.view.reshape_view(tensor.shape()).is_ok_and(|view| view.is_same_view(tensor));
    let same = inputs.iter().position(|input| input.view.is_same_view(tensor)).map(|input| (input, None));
    same.or_else(|| Some((inputs.iter().position(is_reshaped)?, Some(tensor.shape().into()))))
}
