//! Runs any kernel on one cache-sized block, an instruction at a time.

mod bf16;
mod chained;
mod compile;
mod math;
pub(super) mod ops;

use super::cast::{Register, Route};
use super::chain::{Chain, Port, Sweep, Writing};
use super::memory::try_vec;
use super::noise;
use super::simd::{Ahead, Block, Simd};
use super::words::splat;
use crate::dtype::DType;
use crate::error::Result;
use crate::program::Primitive;
use smallvec::SmallVec;

/// Names a block of values: the sources come first, then each instruction's result.
type Slot = usize;

/// A kernel and its scalars as instructions, with all that is the same for every element worked out. Threads share it.
#[derive(Default)]
pub(crate) struct Schedule {
    sources: usize,
    instructions: SmallVec<[Instruction; 2]>,
    /// While compiling: a result that only one later node uses.
    unshared: Option<Slot>,
    outputs: SmallVec<[Slot; 4]>,
    pub(super) registers: usize,
}

impl Schedule {
    /// Whether the sole output is the first source as it is.
    pub fn is_identity(&self) -> bool {
        self.outputs[..] == [0]
    }

    pub fn chains(&self) -> usize {
        self.instructions.iter().filter(|instruction| matches!(instruction.action, Action::Chain(..))).count()
    }

    /// The chain, if the whole schedule is one from sources to distinct outputs. Each of its ports is then one of the
    /// outputs, by its number, or after those one of the sources.
    pub(super) fn as_chain(&self) -> Option<(&Chain, SmallVec<[usize; 8]>)> {
        let (Instruction { action: Action::Chain(chain, ports), .. }, results) = self.instructions.split_last()? else {
            return None;
        };
        let (targets, sources) = ports.split_at_checked(self.outputs.len())?;
        let targets = targets.iter().map(|&(slot, _)| self.outputs.iter().position(|&output| output == slot));
        let sources = sources.iter().map(|&(slot, _)| Some(slot).filter(|&slot| slot < self.sources));
        let numbers = targets.chain(sources).collect::<Option<_>>()?;
        let are_results = results.iter().all(|result| matches!(result.action, Action::Result));
        (are_results && results.len() == self.outputs.len()).then_some((chain, numbers))
    }

    /// The route, if the whole schedule is one from the first source to a sole output. A stochastic one comes with
    /// its seed and its offset, to which the second source's positions are to be added.
    pub fn as_route(&self) -> Option<(&Route, Option<[u64; 2]>)> {
        let (Instruction { action: Action::Route(route), args: [0, noise, _], .. }, earlier) =
            self.instructions.split_last()?
        else {
            return None;
        };
        let action_of = |slot: Slot| Some(&earlier.get(slot.checked_sub(self.sources)?)?.action);
        let uniform = |slot| if let Action::Splat(bits, _) = *action_of(slot)? { Some(bits) } else { None };
        let noise = match earlier.last() {
            None => None,
            Some(&Instruction { action: Action::Noise, args: [seed, offset, 1], .. }) if *noise != 0 => {
                Some([uniform(seed)?, uniform(offset)?])
            }
            _ => return None,
        };
        (self.outputs[..] == [self.sources + earlier.len()]).then_some((route, noise))
    }
}

struct Instruction {
    action: Action,
    /// Unused ones are 0.
    args: [Slot; 3],
    register: usize,
}

enum Action {
    /// A pattern and its size. The register is filled once.
    Splat(u64, usize),
    Route(Route),
    Op(Primitive, DType),
    Bf16(Primitive),
    Noise,
    /// It has no result of its own. Each port is a slot, whose values have that size.
    Chain(Chain, SmallVec<[(Slot, usize); 6]>),
    /// Room for one of the next chain's targets.
    Result,
}

impl Instruction {
    /// The slots that it reads, or that a chain writes.
    fn slots(&self) -> SmallVec<[Slot; 8]> {
        match &self.action {
            Action::Chain(_, ports) => ports.iter().map(|&(slot, _)| slot).collect(),
            _ => SmallVec::from_slice(&self.args),
        }
    }
}

impl Action {
    /// Returns where the result starts.
    #[inline(always)]
    unsafe fn run(&self, block: Block, spare: &mut [Register; 2]) -> *const u8 {
        // SAFETY: the caller vouches for the block, whose `out` is a whole register for `Noise`.
        unsafe {
            match *self {
                Self::Splat(..) | Self::Result | Self::Chain(..) => {}
                Self::Route(ref route) => route.run(block, spare),
                Self::Op(op, dtype) => ops::run(op, dtype, &block),
                Self::Bf16(op) => bf16::run(op, &block),
                Self::Noise => {
                    let [seed, offset, positions] = block.args.map(<*const u8>::cast::<u64>);
                    let positions = std::slice::from_raw_parts(positions, block.len);
                    return noise::at(block.simd, *seed, *offset, positions, block.out.cast());
                }
            }
        }
        block.out
    }
}

impl Schedule {
    /// Whether an output is a source itself.
    pub fn passes_a_source_on(&self) -> bool {
        self.outputs.iter().any(|&slot| slot < self.sources)
    }
}

/// One thread's registers for a schedule.
pub(crate) struct Evaluator<'a> {
    schedule: &'a Schedule,
    simd: Simd,
    /// The schedule's, then two spare ones.
    registers: Vec<Register>,
    /// Where each slot's block is.
    values: SmallVec<[*const u8; 16]>,
    /// Where each instruction writes, if not to its register.
    targets: SmallVec<[Option<*mut u8>; 16]>,
}

impl<'a> Evaluator<'a> {
    /// For blocks of up to `block_len` elements, which is at most `MAX_BLOCK_LEN`.
    pub fn new(schedule: &'a Schedule, simd: Simd, block_len: usize) -> Result<Self> {
        assert!(block_len <= super::policy::MAX_BLOCK_LEN);
        let mut registers = try_vec(schedule.registers + 2, Register::new)?;
        for instruction in &schedule.instructions {
            if let Action::Splat(bits, size) = instruction.action {
                // SAFETY: a register holds a block of any type.
                unsafe { splat(bits, size, registers[instruction.register].as_mut_ptr(), block_len) };
            }
        }
        let values = SmallVec::from_elem(std::ptr::null(), schedule.sources + schedule.instructions.len());
        Ok(Self { schedule, simd, registers, values, targets: SmallVec::from_elem(None, schedule.instructions.len()) })
    }

    /// Says where the block of an input or a position is: contiguous, a byte or more for each element.
    #[inline]
    pub fn set_source(&mut self, source: usize, block: *const u8) {
        self.values[source] = block;
    }

    /// Offers memory for an output to be computed straight into. [`Self::output`] tells whether it was.
    #[inline]
    pub fn offer_target(&mut self, output: usize, target: Option<*mut u8>) {
        let Schedule { sources, instructions, outputs, .. } = self.schedule;
        if let Some(index) = outputs[output].checked_sub(*sources)
            && !matches!(instructions[index].action, Action::Splat(..) | Action::Noise)
        {
            self.targets[index] = target;
        }
    }

    /// Only chains move the cursors.
    ///
    /// # Safety
    /// `len` must be from 1 to the evaluator's `block_len`. Each source that is not uniform, and each offered target,
    /// must be aligned and hold that many elements. No target may overlap another or a source.
    #[inline]
    pub unsafe fn run(&mut self, len: usize, mut ahead: Ahead<'_>) {
        let (values, registers) = (self.values.as_mut_slice(), self.registers.as_mut_ptr());
        for (index, (instruction, target)) in self.schedule.instructions.iter().zip(&self.targets).enumerate() {
            // SAFETY: the arguments were set or computed before, with the types that the instruction expects. Its
            // register is none of theirs, and neither is one of the spare pair.
            unsafe {
                if let Action::Chain(chain, ports) = &instruction.action {
                    let ports: SmallVec<[_; 8]> =
                        ports.iter().map(|&(slot, size)| Port::plain(values[slot], size)).collect();
                    let sweep = Sweep { ports: &ports, lines: 1, len, writing: Writing::Cached };
                    chain.run(self.simd, sweep, ahead.reborrow());
                    continue;
                }
                let out = target.unwrap_or(registers.add(instruction.register).cast());
                let block = Block { simd: self.simd, args: instruction.args.map(|slot| values[slot]), out, len };
                let spare = &mut *registers.add(self.schedule.registers).cast();
                values[self.schedule.sources + index] = instruction.action.run(block, spare);
            }
        }
    }

    /// Where the last run left an output. It may be a source itself.
    #[inline]
    pub fn output(&self, output: usize) -> *const u8 {
        self.values[self.schedule.outputs[output]]
    }
}
