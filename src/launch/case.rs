//! The work of a launch at one set of shapes and alignments.

use super::operand::Expected;
use super::pass::Reading;
#[cfg(feature = "cuda")]
use crate::backend::cuda::{Cuda, Recording, Room};
use crate::backend::{Job, Memory};
use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::program::{Kernel, Placement, Planned, Program, Schedule};
use crate::tensor::Device;
use smallvec::{SmallVec, smallvec};

pub(super) struct Case {
    work: Work,
    /// How many of the workspace's buffers it uses.
    pub scratch: usize,
}

enum Work {
    Passes(Box<Schedule>),
    #[cfg(feature = "cuda")]
    Calls(Recording),
}

/// A program with its operands.
pub(super) struct Signature {
    pub program: Program,
    /// The inputs, and then the outputs.
    pub operands: Box<[Expected]>,
    pub readings: Box<[Reading]>,
    pub inputs: usize,
}

fn bytes_of(placement: &Placement) -> u128 {
    (placement.layout.span().end as u128 * u128::from(placement.bits)).div_ceil(8)
}

impl Signature {
    /// Cuts the program for the operands that a key stands for. The schedule's placements are those of whole buffers.
    pub fn cut(&self, device: &Device, key: &[usize]) -> Result<Schedule> {
        let (mut plain, mut seen) = (Vec::new(), Vec::new());
        for (operand, reading) in self.operands.iter().zip(&self.readings) {
            let (dtype, bits, phase) = (operand.spec.dtype(), operand.spec.stored_bits(), operand.phase_in(key));
            // On CUDA the memory starts at the byte that the phase is of.
            let offset = if device.is_cuda() { phase % 2 } else { phase * 4 / bits as usize };
            let placement = Placement { dtype, bits, layout: operand.layout_in(key, offset)?, swizzle: None };
            plain.push(placement.clone());
            seen.push(reading.of_last(&plain)?.unwrap_or(placement));
        }
        plain[self.inputs..].iter().try_for_each(|output| output.layout.check_writable())?;
        let outputs = seen.split_off(self.inputs);
        let mut schedule = device.with_options(|options| self.program.cut(seen, &outputs, options))?;
        for (slot, whole) in plain.into_iter().enumerate() {
            if slot >= self.inputs && schedule.placements[slot].layout.len() < whole.layout.len() {
                schedule.passes.insert(0, zeroing(slot, &whole));
            }
            schedule.placements[slot] = whole;
        }
        Ok(schedule)
    }

    /// Compiles a schedule that was cut for this key, and raises `scratch` to the bytes that it needs of each buffer.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn case(&self, device: &Device, key: &[usize], schedule: Schedule, scratch: &mut Vec<usize>) -> Result<Case> {
        let own = &schedule.placements[self.operands.len()..];
        scratch.resize(scratch.len().max(own.len()), 0);
        for (most, bytes) in scratch.iter_mut().zip(own.iter().map(bytes_of)) {
            let fitting =
                isize::try_from(bytes).map_err(|_| Error::OutOfMemory { device: device.to_string(), bytes })?;
            *most = fitting.unsigned_abs().max(*most);
        }
        let scratch = own.len();
        #[cfg(feature = "cuda")]
        if let Some(cuda) = device.backend_as::<Cuda>() {
            let room = |(slot, placement): (usize, &Placement)| {
                let phase = self.operands.get(slot).map_or(0, |operand| operand.phase_in(key) / 2);
                Room { phase, bytes: bytes_of(placement) as usize }
            };
            let rooms: SmallVec<[_; 8]> = schedule.placements.iter().enumerate().map(room).collect();
            let work = cuda.record(&schedule, &rooms, self.program.lowered.scalars.len())?.map(Work::Calls);
            let work = work.unwrap_or_else(|| {
                log::info!("a launch on {device} cannot be recorded, and will be laid out at each run");
                Work::Passes(Box::new(schedule))
            });
            return Ok(Case { work, scratch });
        }
        schedule.passes.iter().try_for_each(|pass| device.backend.prepare(&pass.kernel, &pass.plan))?;
        Ok(Case { work: Work::Passes(Box::new(schedule)), scratch })
    }
}

/// For the padding of swizzled scales.
fn zeroing(slot: usize, placement: &Placement) -> Planned {
    let plan = Plan::new(&[], &[(&placement.layout, placement.bits)], &[]);
    Planned { kernel: Kernel::zero(placement.dtype), plan, slots: smallvec![slot] }
}

impl Case {
    #[cfg(feature = "cuda")]
    #[inline]
    pub fn recording(&self) -> Option<&Recording> {
        if let Work::Calls(recording) = &self.work { Some(recording) } else { None }
    }

    /// # Safety
    /// The device must share memory with the one that the case was made for. The buffers must be the operands, as
    /// `Expected::admit` gave them with the case's key, and then its scratch. Nothing else may use an output or scratch.
    /// A CUDA device's context must be current.
    #[inline]
    pub unsafe fn run(&mut self, device: &Device, buffers: &[Memory<'_>], scalars: &[u64]) -> Result<()> {
        match &mut self.work {
            #[cfg(feature = "cuda")]
            Work::Calls(recording) => {
                let cuda = device.backend_as::<Cuda>().expect("only CUDA devices share memory with one");
                // SAFETY: the key holds each buffer's phase and shape, and the caller vouches for the rest.
                unsafe { recording.replay(&cuda.stream, buffers, scalars) }
            }
            // SAFETY: passed on to the caller.
            Work::Passes(schedule) => unsafe { run_passes(schedule, device, buffers, scalars) },
        }
    }
}

/// # Safety
/// As for `Case::run`.
unsafe fn run_passes(schedule: &mut Schedule, device: &Device, buffers: &[Memory<'_>], scalars: &[u64]) -> Result<()> {
    schedule.scalars[..scalars.len()].copy_from_slice(scalars);
    schedule.passes.iter().try_for_each(|pass| {
        let memory: SmallVec<[_; 16]> = pass.slots.iter().map(|&slot| buffers[slot]).collect();
        let job = Job { kernel: &pass.kernel, scalars: &schedule.scalars, plan: &pass.plan, memory: &memory };
        // SAFETY: the cut keeps each track within its layout, and so within its buffer. No output overlaps itself, and
        // the caller vouches for the rest.
        unsafe { device.backend.launch(&job) }
    })
}
