//! From terms to a kernel: widens narrow arithmetic, shares what repeats, and drops casts that change nothing.

use super::term::narrowest;
use super::{Args, Domain, Kernel, Node, NodeId, Op, Operation, Primitive, Shaped, Step, Term};
use crate::dtype::{DType, Format};
use crate::error::{Error, Result};
use crate::scalar::{self, Conversion, Mode, Number, Overflow, Rounding};
use rustc_hash::FxHashMap;

#[derive(Clone, Default)]
pub(crate) struct Lowered {
    pub kernel: Kernel,
    pub scalars: Vec<u64>,
    /// For each `Step::Position`, the term whose row-major index it is.
    pub positions: Vec<NodeId>,
}

/// The terms must have passed their checks. `sources` has the term for each of the kernel's inputs.
pub(super) fn lower(terms: &[Term], outputs: &[NodeId], sources: &[NodeId]) -> Result<Lowered> {
    let (mut builder, mut nodes) = (Builder::default(), vec![0; terms.len()]);
    for (index, &id) in sources.iter().enumerate() {
        nodes[id as usize] = builder.node(terms[id as usize].dtype, Step::Input(index), &[]);
    }
    for (id, term) in (0..).zip(terms).filter(|(_, term)| !term.operation.is_stored()) {
        let args: Args = term.args.iter().map(|&arg| nodes[arg as usize]).collect();
        nodes[id as usize] = builder.term(id, term, &args)?;
    }
    Ok(builder.finish(outputs.iter().map(|&id| nodes[id as usize]).collect()))
}

/// The type in which back ends calculate with values of this one.
pub(super) fn working_type(dtype: DType) -> DType {
    match dtype.format() {
        _ if dtype.bits() >= 32 => dtype,
        Format::Float(_) | Format::Scale => DType::F32,
        Format::Int(int) if int.signed => DType::I32,
        _ => DType::U32,
    }
}

#[derive(Default)]
pub(super) struct Builder {
    lowered: Lowered,
    known: FxHashMap<Node, NodeId>,
}

impl Builder {
    pub fn finish(mut self, outputs: Args) -> Lowered {
        self.lowered.kernel.outputs = outputs;
        self.lowered.kernel.drop_unused();
        self.lowered
    }

    fn term(&mut self, id: NodeId, term: &Term, args: &[NodeId]) -> Result<NodeId> {
        let dtype = term.dtype;
        Ok(match term.operation {
            Operation::Input(_) | Operation::Old(_) => unreachable!("the inputs are lowered first"),
            Operation::Scalar(bits) => {
                self.lowered.scalars.push(bits);
                self.node(dtype, Step::Scalar(self.lowered.scalars.len() - 1), &[])
            }
            Operation::Cast(round, overflow) => {
                self.cast(args[0], dtype, Conversion::literal(dtype, Mode::new().round(round).overflow(overflow)))
            }
            Operation::StochasticCast(overflow) => {
                let conversion = Conversion { rounding: Rounding::Stochastic, overflow };
                let conversion = conversion.simplified(self.dtype(args[0]), dtype);
                if conversion.rounding != Rounding::Stochastic {
                    return Ok(self.cast(args[0], dtype, conversion));
                }
                self.lowered.positions.push(id);
                let position = self.node(DType::U64, Step::Position(self.lowered.positions.len() - 1), &[]);
                let noise = self.node(DType::U16, Step::Noise, &[args[1], args[2], position]);
                self.node(dtype, Step::Cast(conversion), &[args[0], noise])
            }
            Operation::Reinterpret if dtype == self.dtype(args[0]) => args[0],
            Operation::Reinterpret => self.node(dtype, Step::Reinterpret, args),
            Operation::Op(op) => {
                if op == Primitive::Clip.into() {
                    self.check_bound(args[1], "min")?;
                    self.check_bound(args[2], "max")?;
                }
                // So that `a + b` and `b + a` are one kernel.
                let commutes = matches!(op, Op::Primitive(Primitive::Add | Primitive::Mul));
                match *args {
                    [a, b] if commutes && a > b && matches!(self.lowered.kernel.node(a).step, Step::Input(_)) => {
                        self.op(op, &[b, a])
                    }
                    _ => self.op(op, args),
                }
            }
            Operation::Custom(ref code) => self.node(dtype, Step::Custom(code.clone()), args),
            Operation::Reduce(how, over) => self.reduce(how, over, args[0]),
            Operation::Index(over) => {
                let index = self.node(DType::U64, Step::Shaped(Shaped::Index, over), args);
                self.node(dtype, Step::Reinterpret, &[index])
            }
            Operation::Repeat(over) => self.node(dtype, Step::Shaped(Shaped::Repeat, over), args),
            Operation::Take(axis) => self.indexed(Shaped::Take, axis, args),
            Operation::Put(axis) => self.indexed(Shaped::Put, axis, args),
        })
    }

    fn indexed(&mut self, how: Shaped, axis: usize, args: &[NodeId]) -> NodeId {
        let whole_bytes = if self.dtype(args[1]).bits() < 8 { DType::I8 } else { self.dtype(args[1]) };
        let indices = self.cast(args[1], whole_bytes, Conversion::default_for(whole_bytes));
        self.node(self.dtype(args[0]), Step::Shaped(how, axis.into()), &[args[0], indices])
    }

    fn check_bound(&self, bound: NodeId, side: &'static str) -> Result<()> {
        match *self.lowered.kernel.node(bound) {
            Node { step: Step::Scalar(index), dtype, .. } if scalar::is_nan(self.lowered.scalars[index], dtype) => {
                Err(Error::NanBound { side, dtype })
            }
            _ => Ok(()),
        }
    }

    pub fn node(&mut self, dtype: DType, step: Step, args: &[NodeId]) -> NodeId {
        let node = Node { dtype, step, args: args.into() };
        *self.known.entry(node).or_insert_with_key(|node| self.lowered.kernel.push(dtype, node.step.clone(), args))
    }

    pub fn dtype(&self, id: NodeId) -> DType {
        self.lowered.kernel.node(id).dtype
    }

    /// A constant of the same type as the node `like`.
    pub fn constant(&mut self, like: NodeId, value: f64) -> NodeId {
        let dtype = self.dtype(like);
        self.node(dtype, Step::Constant(Number::from(value).to_bits(dtype, Mode::new())), &[])
    }

    pub fn cast(&mut self, mut value: NodeId, to: DType, mut conversion: Conversion) -> NodeId {
        // Look through earlier casts that kept every value.
        loop {
            let Node { dtype: middle, step: Step::Cast(earlier), ref args } = *self.lowered.kernel.node(value) else {
                break;
            };
            let from = self.dtype(args[0]);
            if !middle.holds(from) || earlier != Conversion::default_for(middle) {
                break;
            }
            if from.is_integer() && middle.is_float() && to.is_integer() {
                // From the float it would have clamped, not wrapped.
                conversion.overflow = Overflow::Saturate;
            }
            value = args[0];
        }
        let from = self.dtype(value);
        let conversion = conversion.simplified(from, to);
        if conversion.is_copy(from, to) { value } else { self.node(to, Step::Cast(conversion), &[value]) }
    }

    /// Applies an operation in a type that back ends calculate in, and casts the result back.
    pub fn op(&mut self, op: impl Into<Op>, args: &[NodeId]) -> NodeId {
        let op = op.into();
        let operands = &args[usize::from(op == Primitive::Select.into())..];
        let dtype = narrowest(operands.iter().map(|&arg| self.dtype(arg)));
        let op = op.specialised(dtype);
        let working = match (op.signature().domain, dtype.format()) {
            (Domain::Stored, _) | (Domain::Bits, Format::Bool) => dtype,
            _ => working_type(dtype),
        };
        let mut args = Args::from_slice(args);
        if working != dtype {
            args.iter_mut().for_each(|arg| *arg = self.cast(*arg, working, Conversion::default_for(working)));
            if matches!(op, Op::Primitive(Primitive::Shl | Primitive::Shr)) {
                let mask = self.constant(args[1], f64::from(dtype.bits() - 1));
                args[1] = self.op(Primitive::And, &[args[1], mask]);
            }
        }
        let result = match op {
            Op::Primitive(primitive) => self.node(op.result(working), Step::Op(primitive), &args),
            Op::Composite(composite) => self.expand(composite, &args),
        };
        self.cast(result, op.result(dtype), Conversion::default_for(op.result(dtype)))
    }
}
