//! Runs programs by the schedules that each thread made lately.
//!
//! Checking, lowering and planning take several times as long as a launch, and do not depend on the scalars' values.

use super::{Device, Operand, Raw};
use crate::error::Result;
use crate::layout::Order;
use crate::program::{Args, Operation, Placement, Program, Schedule, Term};
use crate::recent::Recent;
use crate::scalar::is_nan;
use rustc_hash::FxHasher;
use smallvec::SmallVec;
use std::any::{Any, TypeId};
use std::hash::{Hash, Hasher};
use std::{borrow::Cow, rc::Rc};

/// A program with zeros for its scalars, but for NaN. Lowering refuses some of those, and looks at no other value.
#[derive(PartialEq, Hash)]
struct Form {
    terms: Vec<Term>,
    outputs: Args,
    /// The terms do not tell a tensor from an `Expr::input` that has none.
    inputs: usize,
}

#[derive(PartialEq, Hash)]
struct Destinations {
    /// The kind of back end, and its `store_bits`.
    backend: (TypeId, u32),
    /// Those to which no result may broadcast. `None` if all are new tensors.
    exact: Option<SmallVec<[usize; 2]>>,
}

impl Destinations {
    fn new(device: &Device, exact: Option<&[usize]>) -> Self {
        let backend = ((&*device.backend as &dyn Any).type_id(), device.backend.store_bits());
        Self { backend, exact: exact.map(SmallVec::from_slice) }
    }
}

/// A schedule, with all that it depends on besides its placements.
struct Entry {
    form: Form,
    destinations: Destinations,
    schedule: Schedule,
}

thread_local! {
    static RECENT: Recent<Entry> = const { Recent::new() };
}

fn scalars_of(terms: &mut [Term]) -> impl Iterator<Item = (crate::DType, &mut u64)> {
    terms.iter_mut().filter_map(|Term { dtype, operation, .. }| match operation {
        Operation::Scalar(bits) => Some((*dtype, bits)),
        _ => None,
    })
}

fn has_placement(Operand { raw, swizzled }: &Operand<'_>, placement: &Placement) -> bool {
    let Placement { dtype, bits, layout, swizzle } = placement;
    swizzled.map_or_else(
        || swizzle.is_none() && (raw.dtype, raw.bits, &raw.layout) == (*dtype, *bits, layout),
        |own| own == placement,
    )
}

/// A program and its inputs, taken apart into what a schedule depends on and what it does not.
pub(crate) struct Call<'t> {
    form: Form,
    inputs: SmallVec<[Operand<'t>; 8]>,
    scalars: SmallVec<[u64; 8]>,
    /// If it is already lowered.
    program: Option<&'t Program>,
}

impl<'t> Call<'t> {
    /// The terms have yet to be checked.
    pub fn new(mut terms: Vec<Term>, outputs: Args, inputs: SmallVec<[Operand<'t>; 8]>) -> Self {
        let take = |(dtype, bits): (_, &mut u64)| if is_nan(*bits, dtype) { *bits } else { std::mem::take(bits) };
        let scalars = scalars_of(&mut terms).map(take).collect();
        Self { form: Form { terms, outputs, inputs: inputs.len() }, inputs, scalars, program: None }
    }

    pub fn of(program: &'t Program, inputs: SmallVec<[Operand<'t>; 8]>) -> Result<Self> {
        program.check_trusted()?;
        let (terms, outputs) = program.to_terms();
        Ok(Self { program: Some(program), ..Self::new(terms, outputs, inputs) })
    }

    /// No result may broadcast to one of the `exact` outputs.
    ///
    /// # Safety
    /// There is an output for each of the program's, and at least one. Nothing else may use them, and they must be writable.
    pub unsafe fn write(self, outputs: &[Operand<'_>], exact: &[usize]) -> Result<()> {
        let destinations = Destinations::new(&outputs[0].raw.device, Some(exact));
        let (hash, known) = self.find(&destinations, outputs);
        if let Some(entry) = known {
            // SAFETY: it was found for these outputs, for which the caller vouches.
            return unsafe { self.run(&entry, outputs) };
        }
        let program = self.lowered()?;
        program.check_exact(&self.inputs, outputs, exact)?;
        // SAFETY: passed on to the caller.
        unsafe { self.run_and_keep(&program, (hash, destinations), outputs) }
    }

    /// Runs into new tensors beside the inputs, in `Order::Keep`.
    pub fn evaluate(self) -> Result<Vec<Raw<'static>>> {
        let device = self.inputs.first().map_or_else(Device::cpu, |input| input.raw.device.clone());
        let destinations = Destinations::new(&device, None);
        let (hash, known) = self.find(&destinations, &[]);
        if let Some(entry) = known {
            let outputs =
                device.allocate_all(&entry.schedule.placements[self.inputs.len()..][..self.form.outputs.len()])?;
            // SAFETY: the outputs are new, and as the entry says.
            unsafe { self.run(&entry, &operands(&outputs))? };
            return Ok(outputs);
        }
        let program = self.lowered()?;
        let outputs = program.allocate_outputs(&self.inputs, Order::Keep)?;
        // SAFETY: the outputs are new.
        unsafe { self.run_and_keep(&program, (hash, destinations), &operands(&outputs))? };
        Ok(outputs)
    }

    /// The hash, and the entry that fits if there is one.
    fn find(&self, destinations: &Destinations, given: &[Operand<'_>]) -> (u64, Option<Rc<Entry>>) {
        let (mut hasher, operands) = (FxHasher::default(), || self.inputs.iter().chain(given));
        (&self.form, destinations).hash(&mut hasher);
        operands().for_each(|operand| (operand.raw.dtype, operand.layout()).hash(&mut hasher));
        let known = Recent::find(&RECENT, hasher.finish()).filter(|known| {
            (&known.form, &known.destinations) == (&self.form, destinations)
                && operands().zip(&known.schedule.placements).all(|(operand, known)| has_placement(operand, known))
        });
        (hasher.finish(), known)
    }

    fn lowered(&self) -> Result<Cow<'t, Program>> {
        if let Some(program) = self.program {
            return Ok(Cow::Borrowed(program));
        }
        let mut terms = self.form.terms.clone();
        scalars_of(&mut terms).zip(&self.scalars).for_each(|((_, bits), &value)| *bits = value);
        Program::from_terms(terms, self.form.outputs.clone()).map(Cow::Owned)
    }

    /// # Safety
    /// As for `write`, and the outputs have the entry's placements.
    unsafe fn run(mut self, Entry { schedule, .. }: &Entry, outputs: &[Operand<'_>]) -> Result<()> {
        self.scalars.extend_from_slice(&schedule.scalars[self.scalars.len()..]);
        // SAFETY: it was made for these terms and placements on such a device, and the caller vouches for the outputs.
        unsafe { schedule.run_with(&self.scalars, &self.inputs, outputs) }
    }

    /// # Safety
    /// As for `write`.
    unsafe fn run_and_keep(
        self,
        program: &Program,
        (hash, destinations): (u64, Destinations),
        outputs: &[Operand<'_>],
    ) -> Result<()> {
        let Some(schedule) = program.writing_schedule(&self.inputs, outputs)? else {
            // SAFETY: passed on to the caller.
            return unsafe { program.write(&self.inputs, outputs) };
        };
        let entry = Recent::keep(&RECENT, hash, Entry { form: self.form, destinations, schedule });
        // SAFETY: it was made for these operands, and the caller vouches for the outputs.
        unsafe { entry.schedule.run(&self.inputs, outputs) }
    }
}

fn operands<'a>(raws: &'a [Raw<'a>]) -> SmallVec<[Operand<'a>; 2]> {
    raws.iter().map(Operand::from).collect()
}
