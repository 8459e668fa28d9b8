//! The nodes of a program as its author wrote them, and their typing rules.

use super::{Args, Op, Over, Primitive, Reduction};
use crate::dtype::DType;
use crate::error::{Error, List};
use crate::scalar::{Number, Overflow, Round};
use std::{fmt, sync::Arc};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Term {
    pub dtype: DType,
    pub operation: Operation,
    pub args: Args,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    Input(usize),
    /// What the destination of this output held.
    Old(usize),
    Scalar(u64),
    Cast(Round, Overflow),
    /// Takes the value, then a seed and an offset, which are `u64` and of rank 0.
    StochasticCast(Overflow),
    Reinterpret,
    Op(Op),
    Custom(Arc<str>),
    Reduce(Reduction, Over),
    /// Of an input.
    Repeat(Over),
    /// Each element's number in its group. It reads only its argument's shape.
    Index(Over),
    /// The rows of an input that its second argument names, along this axis.
    Take(usize),
    /// An output that goes to such rows of its destination.
    Put(usize),
}

impl Operation {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input(_) => "input",
            Self::Old(_) => "old",
            Self::Scalar(_) => "scalar",
            Self::Cast(..) => "cast",
            Self::StochasticCast(_) => "stochastic_cast",
            Self::Reinterpret => "reinterpret",
            Self::Op(op) => op.signature().name,
            Self::Custom(_) => "custom",
            Self::Reduce(how, _) => how.name(),
            Self::Repeat(_) => "repeat",
            Self::Index(_) => "index",
            Self::Take(_) => "take",
            Self::Put(_) => "put",
        }
    }

    /// Whether its elements are a tensor's.
    pub fn is_stored(&self) -> bool {
        matches!(self, Self::Input(_) | Self::Old(_))
    }
}

impl Term {
    /// Checks the term against those before it.
    pub(super) fn check(&self, earlier: &[Self]) -> Result<(), String> {
        let dtype_of = |&id: &u32| {
            earlier.get(id as usize).map(|term| term.dtype).ok_or_else(|| format!("%{id} is not an earlier node"))
        };
        let args = self.args.iter().map(dtype_of).collect::<Result<smallvec::SmallVec<[DType; 8]>, _>>()?;
        let operation_of = |arg: usize| &earlier[self.args[arg] as usize].operation;
        match (&self.operation, &args[..]) {
            _ if (0..args.len()).any(|arg| matches!(operation_of(arg), Operation::Put(_))) => {
                Err("`put` must be the last step of an output".into())
            }
            (&Operation::Scalar(bits), []) if bits != self.dtype.canonical(bits) => {
                Err(format!("{bits:#x} is not a {} bit pattern", self.dtype))
            }
            (Operation::Reinterpret, [_]) if self.dtype == DType::Bool => Err("nothing reinterprets as bool".into()),
            (Operation::Reinterpret, [from]) if from.bits() != self.dtype.bits() => {
                Err(format!("{from} has {} bits but {} has {}", from.bits(), self.dtype, self.dtype.bits()))
            }
            (Operation::Custom(code), _) if code.contains('\0') => Err("the code holds a NUL".into()),
            (&Operation::Reduce(how, over), &[from]) => match how.result(from) {
                None => Err(format!("{from} has no {}; cast it to a type that has", how.name())),
                Some(result) if result != self.dtype => Err(format!("the result is {result}, not {}", self.dtype)),
                Some(_) => over.check(),
            },
            (Operation::Index(over), [_]) if over.has_sides() => Err("only whole axes have an index".into()),
            (Operation::Index(over), [_]) if self.dtype == DType::I64 => over.check(),
            (Operation::Repeat(_) | Operation::Take(_) | Operation::Put(_), &[from, ..]) if from != self.dtype => {
                Err(format!("the result is {from}, not {}", self.dtype))
            }
            (&Operation::Repeat(over), [_]) => match operation_of(0) {
                source if source.is_stored() || matches!(source, Operation::Take(_)) => over.check(),
                _ => Err("only a tensor or an input repeats; repeat it first, and compute after".into()),
            },
            (Operation::Take(_) | Operation::Put(_), [_, indices]) if !indices.is_integer() => {
                Err(format!("the indices are {indices}; cast them to an integer type"))
            }
            (Operation::Take(_), [_, _]) if !operation_of(0).is_stored() => {
                Err("rows are taken from a tensor or an input; take them first, and compute after".into())
            }
            (Operation::Input(_) | Operation::Old(_) | Operation::Scalar(_), [])
            | (Operation::Take(_) | Operation::Put(_), [_, _])
            | (Operation::Cast(..) | Operation::Reinterpret, [_])
            | (Operation::StochasticCast(_), [_, DType::U64, DType::U64])
            | (Operation::Custom(_), _) => Ok(()),
            (&Operation::Op(op), _) if args.len() == op.signature().arity => self.check_op(op, &args, earlier),
            _ => Err(format!("{} cannot take the arguments ({})", self.operation.name(), List(&args))),
        }
    }

    fn check_op(&self, op: Op, args: &[DType], earlier: &[Self]) -> Result<(), String> {
        let operands = match args {
            [DType::Bool, values @ ..] if op == Primitive::Select.into() => values,
            [condition, ..] if op == Primitive::Select.into() => {
                return Err(format!("the condition is {condition}, not bool"));
            }
            _ => args,
        };
        let (signature, dtype) = (op.signature(), narrowest(operands.iter().copied()));
        let is_number =
            |term: &Self| matches!(term.operation, Operation::Scalar(_)) && term.dtype == op.number_type(dtype);
        let mut terms = self.args[args.len() - operands.len()..].iter().map(|&id| &earlier[id as usize]);
        if terms.any(|term| term.dtype != dtype && !is_number(term)) {
            Err(format!("the operands are {}; cast them to one type", List(operands)))
        } else if !signature.domain.contains(dtype) {
            Err(format!("{dtype} has no {}; cast it to a type that has", signature.name))
        } else if self.dtype != op.result(dtype) {
            Err(format!("the result is {}, not {}", op.result(dtype), self.dtype))
        } else {
            Ok(())
        }
    }

    pub(super) fn error(&self, id: usize, reason: String) -> Error {
        Error::Program { node: format!("`%{id}: {self}`"), reason }
    }
}

/// The type of an operation's operands, among which a number may be wider.
pub(super) fn narrowest(operands: impl Iterator<Item = DType>) -> DType {
    operands.min_by_key(|dtype| dtype.bits()).expect("every operation has an operand")
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = ", self.dtype)?;
        let mut details: Vec<_> = self.args.iter().map(|id| format!("%{id}")).collect();
        let (round, overflow) = match self.operation {
            Operation::Input(index) => return write!(f, "input {index}"),
            Operation::Old(index) => return write!(f, "old {index}"),
            Operation::Scalar(bits) => return write!(f, "{}", Number::from_bits(self.dtype, bits)),
            Operation::Cast(round, overflow) => (round, overflow),
            Operation::StochasticCast(overflow) => (Round::Default, overflow),
            _ => Default::default(),
        };
        details.extend((round != Round::Default).then(|| format!("round {round}")));
        details.extend((overflow != Overflow::Default).then(|| format!("overflow {overflow}")));
        match &self.operation {
            Operation::Custom(code) => details.push(format!("{code:?}")),
            Operation::Reduce(_, over) | Operation::Repeat(over) | Operation::Index(over) => {
                details.push(format!("over {over}"))
            }
            Operation::Take(axis) | Operation::Put(axis) => details.push(format!("axis {axis}")),
            _ => {}
        }
        write!(f, "{}({})", self.operation.name(), List(&details))
    }
}
