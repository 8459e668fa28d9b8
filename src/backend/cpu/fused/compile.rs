//! From a kernel to instructions on blocks.

use super::{Action, Instruction, Schedule, Slot, bf16, chained};
use crate::backend::cpu::cast::{Register, Route};
use crate::backend::cpu::chain::Chain;
use crate::backend::cpu::simd::{Block, Simd};
use crate::backend::cpu::words::{read_word, splat};
use crate::dtype::DType;
use crate::program::{Kernel, NodeId, Primitive, Step};
use crate::scalar::{Conversion, is_nan};
use smallvec::SmallVec;

/// What is known of a node when the job starts.
#[derive(Clone, Copy)]
pub(super) enum Value {
    /// The same pattern for every element.
    Uniform(u64, DType),
    Varying(Slot),
    /// The value of this node, which waits for the next chain.
    Linked(NodeId),
}

impl Schedule {
    /// `uniform(i)` gives the pattern of input `i` if all its elements are one. The kernel must have no custom step.
    ///
    /// The sources of the result are the kernel's inputs and then its `positions`.
    pub fn new(
        kernel: &Kernel,
        scalars: &[u64],
        positions: usize,
        uniform: &dyn Fn(usize) -> Option<u64>,
        simd: Simd,
    ) -> Self {
        Self::compile(kernel, scalars, positions, uniform, simd, chained::gains(kernel, uniform, simd))
    }

    /// [`Self::new`] with chains wherever there can be any, for a loop that has no use for routes.
    pub fn chained(
        kernel: &Kernel,
        scalars: &[u64],
        positions: usize,
        uniform: &dyn Fn(usize) -> Option<u64>,
        simd: Simd,
    ) -> Self {
        Self::compile(kernel, scalars, positions, uniform, simd, Chain::can_serve(simd, kernel))
    }

    fn compile(
        kernel: &Kernel,
        scalars: &[u64],
        positions: usize,
        uniform: &dyn Fn(usize) -> Option<u64>,
        simd: Simd,
        has_chains: bool,
    ) -> Self {
        let inputs = kernel.input_dtypes().count();
        let mut schedule = Self { sources: inputs + positions, ..Self::default() };
        let mut values = SmallVec::<[Value; 16]>::with_capacity(kernel.nodes.len());
        let mut uses = SmallVec::<[u32; 16]>::from_elem(0, kernel.nodes.len());
        kernel.nodes.iter().flat_map(|node| &node.args).chain(&kernel.outputs).for_each(|&id| uses[id as usize] += 1);
        let absorb = |id| if has_chains { None } else { bf16::absorb(kernel, &mut uses, id) };
        let in_bf16: SmallVec<[_; 16]> = (0..kernel.nodes.len() as NodeId).map(absorb).collect();
        for (id, (node, uses)) in (0..).zip(kernel.nodes.iter().zip(uses)) {
            if has_chains
                && uses > 0
                && let Some(value) = schedule.link(kernel, &mut values, id, simd)
            {
                values.push(value);
                continue;
            }
            let first_new = schedule.next_slot();
            let args: SmallVec<[Value; 3]> = node.args.iter().map(|&id| values[id as usize]).collect();
            let dtype_of = |arg: usize| kernel.node(node.args[arg]).dtype;
            let value = match node.step {
                // Nothing reads this value.
                _ if uses == 0 => Value::Uniform(0, node.dtype),
                Step::Input(input) => {
                    let raw = uniform(input).map_or(Value::Varying(input), |bits| Value::Uniform(bits, node.dtype));
                    schedule.route(Route::copy(node.dtype), node.dtype, &[raw])
                }
                Step::Scalar(index) => Value::Uniform(scalars[index], node.dtype),
                Step::Constant(bits) => Value::Uniform(bits, node.dtype),
                Step::Position(track) => Value::Varying(inputs + track),
                Step::Noise => schedule.emit(Action::Noise, node.dtype, &args),
                Step::Cast(conversion) => match in_bf16[id as usize] {
                    Some((op, operands)) => {
                        schedule.emit(Action::Bf16(op), node.dtype, &operands.map(|id| values[id as usize]))
                    }
                    None => schedule.route(Route::cast(dtype_of(0), node.dtype, conversion), node.dtype, &args),
                },
                Step::Reinterpret => args[0],
                Step::Op(Primitive::Select) if matches!(args[0], Value::Uniform(..)) => {
                    args[if matches!(args[0], Value::Uniform(0, _)) { 2 } else { 1 }]
                }
                Step::Op(Primitive::Clip) => schedule.clip(node.dtype, &args),
                Step::Op(Primitive::Mul) if node.dtype == DType::F32 => schedule.multiply_f32(&args),
                Step::Op(op) if op.is_sequence() => schedule.route(Route::function(op), node.dtype, &args),
                Step::Op(op) => schedule.emit(Action::Op(op, dtype_of(args.len() - 1)), node.dtype, &args),
                Step::Custom(_) | Step::Reduce(..) | Step::Index(_) | Step::Shaped(..) => {
                    unreachable!("an elementwise CPU job has none")
                }
            };
            if let Value::Varying(slot) = value
                && (slot >= first_new || schedule.unshared == Some(slot))
            {
                schedule.unshared = (uses == 1).then_some(slot);
            }
            values.push(value);
        }
        if has_chains {
            schedule.end_chain(kernel, &mut values, &kernel.outputs);
        }
        schedule.outputs = kernel.outputs.iter().map(|&id| schedule.slot(values[id as usize])).collect();
        schedule.assign_registers();
        schedule
    }

    /// The one output of a kernel that has no input, scalar or position.
    pub fn fold(kernel: &Kernel) -> u64 {
        match Self::new(kernel, &[], 0, &|_| None, Simd::PORTABLE).instructions[..] {
            [Instruction { action: Action::Splat(bits, _), .. }] => bits,
            _ => unreachable!("{kernel} is not uniform"),
        }
    }

    fn next_slot(&self) -> Slot {
        self.sources + self.instructions.len()
    }

    /// Extends the last instruction where it can, because a whole route may have a loop of its own.
    fn route(&mut self, route: Route, dtype: DType, args: &[Value]) -> Value {
        let follows_last =
            matches!(*args, [Value::Varying(slot)] if self.unshared == Some(slot) && slot + 1 == self.next_slot());
        let is_absorbed = match self.instructions.last_mut() {
            _ if route.is_copy() => true,
            Some(Instruction { action: Action::Route(last), .. }) => follows_last && last.try_append(&route),
            _ => false,
        };
        if is_absorbed { args[0] } else { self.emit(Action::Route(route), dtype, args) }
    }

    fn multiply_f32(&mut self, args: &[Value]) -> Value {
        match *args {
            [x, Value::Uniform(factor, _)] | [Value::Uniform(factor, _), x] => {
                self.route(Route::scale(f32::from_bits(factor as u32)), DType::F32, &[x])
            }
            _ => self.emit(Action::Op(Primitive::Mul, DType::F32), DType::F32, args),
        }
    }

    fn clip(&mut self, dtype: DType, args: &[Value]) -> Value {
        if let [x, Value::Uniform(min, _), Value::Uniform(max, _)] = *args
            && !is_nan(min, dtype)
            && !is_nan(max, dtype)
        {
            return self.route(Route::clip(dtype, [min, max]), dtype, &[x]);
        }
        let wide = match dtype {
            _ if dtype.size() >= 4 => dtype,
            _ if dtype.is_float() => DType::F32,
            _ => DType::I32,
        };
        let cast = |from, to| Route::cast(from, to, Conversion::default_for(to));
        let args = [0, 1, 2].map(|arg| self.route(cast(dtype, wide), wide, &[args[arg]]));
        let clipped = self.emit(Action::Op(Primitive::Clip, wide), wide, &args);
        self.route(cast(wide, dtype), dtype, &[clipped])
    }

    fn emit(&mut self, action: Action, dtype: DType, args: &[Value]) -> Value {
        if let Some(bits) = fold(&action, dtype, args) {
            return Value::Uniform(bits, dtype);
        }
        let mut slots = [0; 3];
        for (slot, &arg) in slots.iter_mut().zip(args) {
            *slot = self.slot(arg);
        }
        Value::Varying(self.push(action, slots))
    }

    /// Gives a uniform value a block of copies.
    fn slot(&mut self, value: Value) -> Slot {
        let wanted = match value {
            Value::Varying(slot) => return slot,
            Value::Uniform(bits, dtype) => (bits, dtype.size()),
            Value::Linked(_) => unreachable!("a chain ends before anything else needs its results"),
        };
        let holds_it = |held: &Instruction| matches!(held.action, Action::Splat(bits, size) if (bits, size) == wanted);
        let held = self.instructions.iter().position(holds_it).map(|index| self.sources + index);
        held.unwrap_or_else(|| self.push(Action::Splat(wanted.0, wanted.1), [0; 3]))
    }

    pub(super) fn push(&mut self, action: Action, args: [Slot; 3]) -> Slot {
        self.instructions.push(Instruction { action, args, register: 0 });
        self.next_slot() - 1
    }

    /// Reuses the register that was freed last, which is still in the cache. No result shares one with its arguments.
    fn assign_registers(&mut self) {
        const NEVER: usize = usize::MAX;
        let mut last_use = SmallVec::<[usize; 16]>::from_elem(0, self.next_slot());
        for (index, instruction) in self.instructions.iter().enumerate() {
            instruction.slots().iter().for_each(|&slot| last_use[slot] = index);
        }
        self.outputs.iter().for_each(|&slot| last_use[slot] = NEVER);
        let mut free = SmallVec::<[usize; 8]>::new();
        for index in 0..self.instructions.len() {
            // A splat is written once for all blocks, so its register is never anyone else's.
            let is_splat = |instruction: &Instruction| matches!(instruction.action, Action::Splat(..));
            if !matches!(self.instructions[index].action, Action::Chain(..)) {
                let reused = if is_splat(&self.instructions[index]) { None } else { free.pop() };
                self.instructions[index].register = reused.unwrap_or(self.registers);
                self.registers += usize::from(reused.is_none());
            }
            for slot in self.instructions[index].slots().into_iter().filter(|&slot| slot >= self.sources) {
                let argument = &self.instructions[slot - self.sources];
                if last_use[slot] == index && !is_splat(argument) {
                    free.push(argument.register);
                    last_use[slot] = NEVER;
                }
            }
        }
    }
}

/// The result of an action whose arguments are all uniform.
fn fold(action: &Action, dtype: DType, args: &[Value]) -> Option<u64> {
    let (mut words, mut result) = ([0u64; 3], Register::new());
    let out = result.as_mut_ptr();
    // SAFETY: each word is aligned and large enough for one element of any type.
    unsafe {
        for (word, &arg) in words.iter_mut().zip(args) {
            let Value::Uniform(bits, dtype) = arg else { return None };
            splat(bits, dtype.size(), std::ptr::from_mut(word).cast(), 1);
        }
        let args = words.each_ref().map(|word| std::ptr::from_ref(word).cast());
        let block = Block { simd: Simd::PORTABLE, args, out, len: 1 };
        Some(read_word(action.run(block, &mut [Register::new(), Register::new()]), dtype.size()))
    }
}
