//! Running a program once for each tensor of some lists. Such a run is a *turn*.
//!
//! Turns with the same layouts share a schedule. The first passes of all turns go to the back end together, then the
//! second ones, and so on.

use super::run::check_operands;
use super::{Device, Operand, Raw};
use crate::backend::{Job, Memory};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::plan::Plan;
use crate::program::{Kernel, Placement, Program, Schedule, counts};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::rc::Rc;

/// Of each scratch buffer within the one allocation, so that it is as well aligned as one of its own.
const SCRATCH_ALIGNMENT: usize = 128;

#[derive(Clone, Copy)]
pub(crate) enum Each<'a> {
    /// The same in every turn.
    Shared(Operand<'a>),
    List(&'a [Raw<'a>]),
}

/// The scalar that holds how many elements a stochastic cast, by its term's number, has had in earlier turns.
pub(crate) struct RunningOffset {
    pub scalar: usize,
    pub cast: usize,
}

pub(crate) struct Listed<'a> {
    pub program: Program,
    pub inputs: Vec<Each<'a>>,
    pub running: Vec<RunningOffset>,
}

/// What turns with the same layouts share.
struct Cut {
    schedule: Schedule,
    /// The elements of each of `Listed::running`.
    noise_lens: SmallVec<[u64; 2]>,
}

struct Turn<'a> {
    cut: Rc<Cut>,
    scalars: Vec<u64>,
    operands: Vec<Operand<'a>>,
    /// For each slot: how many elements later its tracks start than the schedule has them.
    shifts: SmallVec<[usize; 8]>,
}

impl<'a> Listed<'a> {
    /// The length that all lists have.
    pub fn turns(&self, outputs: &[&[Raw<'_>]]) -> Result<usize> {
        let inputs =
            self.inputs.iter().filter_map(|input| if let Each::List(raws) = input { Some(raws.len()) } else { None });
        let lens: Vec<_> = inputs.chain(outputs.iter().map(|raws| raws.len())).collect();
        let reason = match lens[..] {
            [] => "it holds no list; start from `Expr::list`, or use `eval`".into(),
            [len, ..] if lens.iter().all(|&other| other == len) => return Ok(len),
            _ => format!("its lists have the lengths {lens:?}, which must be equal"),
        };
        Err(Error::Program { node: "the expression".into(), reason })
    }

    pub fn inputs_at(&self, turn: usize) -> impl Iterator<Item = Operand<'a>> {
        self.inputs.iter().map(move |input| match *input {
            Each::Shared(operand) => operand,
            Each::List(raws) => (&raws[turn]).into(),
        })
    }

    /// Where the inputs are.
    pub fn device(&self) -> Device {
        let first = self.inputs.iter().find_map(|input| match *input {
            Each::Shared(operand) => Some(operand.raw),
            Each::List(raws) => raws.first(),
        });
        first.map_or_else(Device::cpu, |raw| raw.device.clone())
    }

    /// Queues every turn on the device of the first destination. Nothing is written unless all pass their checks.
    ///
    /// # Safety
    /// There is at least one list of outputs. They must be writable, and nothing else may use their bytes.
    pub unsafe fn write(&self, outputs: &[&'a [Raw<'a>]]) -> Result<()> {
        let count = self.turns(outputs)?;
        let Some(Raw { device, .. }) = outputs[0].first() else { return Ok(()) };
        let (mut cuts, mut scratch_bytes) = (FxHashMap::default(), 0usize);
        let mut drawn = vec![0u64; self.running.len()];
        let mut turns = Vec::with_capacity(count);
        for turn in 0..count {
            let operands: Vec<_> =
                self.inputs_at(turn).chain(outputs.iter().map(|raws| (&raws[turn]).into())).collect();
            let (sources, targets) = operands.split_at(self.inputs.len());
            device.check_same(&targets[0].raw.device)?;
            check_operands(sources, targets)?;
            let (placements, mut shifts): (Vec<_>, SmallVec<_>) = operands.iter().map(rebased).unzip();
            let cut = match cuts.get(&placements) {
                Some(cut) => Rc::clone(cut),
                None => {
                    let cut = Rc::new(self.cut(device, &operands, &placements)?);
                    cuts.entry(placements).or_insert(cut).clone()
                }
            };
            for Placement { bits, layout, .. } in &cut.schedule.placements[operands.len()..] {
                shifts.push(scratch_bytes.saturating_mul(8) / *bits as usize);
                let lines = layout.len().div_ceil(8 * SCRATCH_ALIGNMENT / *bits as usize);
                scratch_bytes = scratch_bytes.saturating_add(lines.saturating_mul(SCRATCH_ALIGNMENT));
            }
            let mut scalars = cut.schedule.scalars.clone();
            for ((offset, drawn), len) in self.running.iter().zip(&mut drawn).zip(&cut.noise_lens) {
                scalars[offset.scalar] = std::mem::replace(drawn, drawn.wrapping_add(*len));
            }
            turns.push(Turn { cut, scalars, operands, shifts });
        }
        let allocate = || Raw::allocate(device, DType::U64, Layout::flat(scratch_bytes / 8));
        let scratch = (scratch_bytes > 0).then(allocate).transpose()?;
        let steps = turns.iter().map(|turn| turn.cut.schedule.passes.len()).max().unwrap_or(0);
        (0..steps).try_for_each(|step| {
            let placed: Vec<_> = turns.iter().filter_map(|turn| turn.placed(step, scratch.as_ref())).collect();
            let jobs: Vec<_> =
                (placed.iter()).map(|(kernel, scalars, plan, memory)| Job { kernel, scalars, plan, memory }).collect();
            // SAFETY: each job is a pass of a schedule that was cut for its turn's layouts, moved to where they lie.
            // Each turn has its own part of the scratch, and the caller vouches for the outputs.
            unsafe { device.backend.launch_all(&jobs) }
        })
    }

    fn cut(&self, device: &Device, operands: &[Operand<'_>], placements: &[Placement]) -> Result<Cut> {
        let (Self { program, running, .. }, (inputs, outputs)) = (self, operands.split_at(self.inputs.len()));
        program.check_trusted()?;
        program.check_outputs(outputs.iter().map(|output| output.raw.dtype))?;
        let (sources, targets) = placements.split_at(inputs.len());
        let schedule = device.with_options(|options| program.cut(sources.into(), targets, options))?;
        let terms = program.extents(program.with_olds(inputs, Some(outputs))?.iter().map(Operand::describe))?;
        let len = |offset: &RunningOffset| {
            counts(&terms[offset.cast]).iter().fold(1u64, |all, &len| all.wrapping_mul(len as u64))
        };
        Ok(Cut { schedule, noise_lens: running.iter().map(len).collect() })
    }
}

/// An operand moved to the start of its buffer, by whole bytes, and how far that is.
fn rebased(operand: &Operand<'_>) -> (Placement, usize) {
    let placement = operand.placement();
    let shift = if placement.swizzle.is_some() { 0 } else { placement.layout.span().start & !1 };
    (Placement { layout: placement.layout.rebased(shift), ..placement }, shift)
}

type Placed<'t> = (&'t Kernel, &'t [u64], Plan, SmallVec<[Memory<'t>; 8]>);

impl Turn<'_> {
    /// The parts of the job for one of its passes, if it has that many.
    fn placed<'t>(&'t self, step: usize, scratch: Option<&'t Raw<'t>>) -> Option<Placed<'t>> {
        let pass = self.cut.schedule.passes.get(step)?;
        let mut plan = pass.plan.clone();
        plan.tracks.iter_mut().zip(&pass.slots).for_each(|(track, &slot)| track.offset += self.shifts[slot]);
        let buffer = |&slot: &usize| self.operands.get(slot).map(|operand| operand.raw).or(scratch).map(Raw::memory);
        let memory = pass.slots.iter().map(|slot| buffer(slot).expect("a slot past the operands is scratch"));
        Some((&pass.kernel, &self.scalars, plan, memory.collect()))
    }
}
