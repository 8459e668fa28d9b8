//! What to compute, with run-time types and no device.

mod composite;
mod cut;
mod extent;
pub(crate) mod function;
mod infer;
mod kernel;
mod lower;
mod op;
mod reduce;
mod scalars;
#[cfg(feature = "serde")]
mod stored;
mod term;

pub(crate) use cut::{Options, Placement, Planned, Schedule};
pub(crate) use extent::{Extents, counts};
pub(crate) use kernel::{Args, Kernel, Node, NodeId, Reducer, Shaped, Step};
pub(crate) use op::{Composite, Domain, Op, Primitive};
pub use reduce::Over;
pub(crate) use reduce::Reduction;
pub(crate) use scalars::ScalarRule;
pub(crate) use term::{Operation, Term};

use crate::dtype::DType;
use crate::error::{Error, List, Result};
use crate::scalar::Number;
use std::{borrow::Cow, fmt};

pub(crate) const MAX_INPUTS: usize = 24;
pub(crate) const MAX_OUTPUTS: usize = 8;
pub(crate) const MAX_SCALARS: usize = 256;
pub(crate) const MAX_NODES: usize = 1024;
/// Stochastic casts in one program. Each adds a position track to the plan.
pub(crate) const MAX_POSITIONS: usize = 8;
/// Cutting a program goes a call deeper for each reduction that waits for another.
pub(crate) const MAX_REDUCTIONS: usize = 64;

/// A computation as a value, apart from any data or device.
///
/// A program has at most 24 inputs and old values, 8 outputs, 256 scalars, 8 stochastic casts, 64 reductions and 1024 nodes in all.
///
/// ```
/// # use castiron::{Expr, F8E4M3, Program, Tensor};
/// let scaled = (Expr::<f32>::input(0) * 0.5).cast::<F8E4M3>();
/// let program = Program::new([scaled.into_dyn()])?;
/// assert_eq!(program.to_string(), "%0: f32 = input 0\n%1: f32 = 0.5\n%2: f32 = mul(%0, %1)\n%3: f8e4m3 = cast(%2)\nreturn %3");
///
/// let x = Tensor::from_vec(vec![2.0f32, 4.0], [2])?;
/// assert_eq!(program.run(&[x.into_dyn()])?[0].to_bytes()?, [0x38, 0x40]);
/// # Ok::<(), castiron::Error>(())
/// ```
#[derive(Clone)]
pub struct Program {
    terms: Vec<Term>,
    outputs: Args,
    /// The term for each of the kernel's inputs: the program's own, with the old values among them.
    sources: Args,
    pub(crate) lowered: lower::Lowered,
    /// False while it holds device code that was read from storage and that nobody has vouched for.
    is_trusted: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Input(usize),
    /// The destination of this output.
    Old(usize),
}

impl Program {
    /// Checks everything about the terms, which may come from a file.
    pub(crate) fn from_terms(terms: Vec<Term>, outputs: Args) -> Result<Self> {
        let count = |wanted: fn(&Operation) -> bool| terms.iter().filter(|term| wanted(&term.operation)).count();
        let inputs = count(|operation| matches!(operation, Operation::Input(_)));
        for (what, count, limit) in [
            ("nodes in one program", terms.len(), MAX_NODES),
            ("inputs to one program", count(Operation::is_stored), MAX_INPUTS),
            ("outputs from one program", outputs.len(), MAX_OUTPUTS),
            ("scalars in one program", count(|operation| matches!(operation, Operation::Scalar(_))), MAX_SCALARS),
            (
                "stochastic casts and indices in one program",
                count(|operation| matches!(operation, Operation::StochasticCast(_) | Operation::Index(_))),
                MAX_POSITIONS,
            ),
            (
                "reductions in one program",
                count(|operation| matches!(operation, Operation::Reduce(..))),
                MAX_REDUCTIONS,
            ),
        ] {
            if count > limit {
                return Err(Error::Limit { what, limit });
            }
        }
        if outputs.is_empty() || outputs.iter().any(|&id| id as usize >= terms.len()) {
            let reason = format!("{outputs:?} must name one or more of the {} nodes", terms.len());
            return Err(Error::Program { node: "the outputs".into(), reason });
        }
        let (mut numbered, mut has_old) = (Args::from_elem(NodeId::MAX, inputs), [false; MAX_OUTPUTS]);
        for (id, term) in terms.iter().enumerate() {
            term.check(&terms[..id]).map_err(|reason| term.error(id, reason))?;
            let reason = match term.operation {
                Operation::Input(index)
                    if numbered
                        .get_mut(index)
                        .is_none_or(|slot| std::mem::replace(slot, id as NodeId) != NodeId::MAX) =>
                {
                    format!("the {inputs} inputs must be numbered from 0, each with one type")
                }
                Operation::Old(index)
                    if outputs.get(index).is_none_or(|&output| terms[output as usize].dtype != term.dtype)
                        || std::mem::replace(&mut has_old[index], true) =>
                {
                    format!("it must be the only old value of one of the {} outputs, in its type", outputs.len())
                }
                _ => continue,
            };
            return Err(term.error(id, reason));
        }
        if let Some(id) = live_nodes(terms.iter().map(|term| &term.args), &outputs).iter().position(|is_live| !is_live)
        {
            return Err(terms[id].error(id, "no output depends on it".into()));
        }
        // An old value stands where a tensor in its place would, so that working in place needs no other kernel.
        let mut sources = numbered;
        for id in (0..terms.len() as NodeId).filter(|&id| matches!(terms[id as usize].operation, Operation::Old(_))) {
            sources.insert(sources.iter().position(|&source| source > id).unwrap_or(sources.len()), id);
        }
        let lowered = lower::lower(&terms, &outputs, &sources)?;
        Ok(Self { terms, outputs, sources, lowered, is_trusted: true })
    }

    /// The type of each input.
    pub fn input_dtypes(&self) -> Vec<DType> {
        let dtypes = self.lowered.kernel.input_dtypes().zip(self.origins());
        dtypes.filter(|(_, origin)| matches!(origin, Origin::Input(_))).map(|(dtype, _)| dtype).collect()
    }

    /// Where each of the kernel's inputs comes from.
    pub(crate) fn origins(&self) -> impl Iterator<Item = Origin> + Clone {
        self.sources.iter().map(|&id| match self.terms[id as usize].operation {
            Operation::Input(index) => Origin::Input(index),
            Operation::Old(index) => Origin::Old(index),
            _ => unreachable!("no other term is a source"),
        })
    }

    pub(crate) fn has_olds(&self) -> bool {
        self.origins().any(|origin| matches!(origin, Origin::Old(_)))
    }

    /// Something for each of the kernel's inputs, given one for each of the program's and for any destinations.
    pub(crate) fn with_olds<'a, T: Clone>(&self, inputs: &'a [T], outputs: Option<&[T]>) -> Result<Cow<'a, [T]>> {
        let needs_destination = |term: &Term| matches!(term.operation, Operation::Old(_) | Operation::Put(_));
        let Some(outputs) = outputs else {
            let Some(id) = self.terms.iter().position(needs_destination) else { return Ok(inputs.into()) };
            return Err(self.terms[id].error(id, "it needs an existing destination".into()));
        };
        if !self.has_olds() {
            return Ok(inputs.into());
        }
        let (wanted, given) = ([self.input_dtypes().len(), self.outputs.len()], [inputs.len(), outputs.len()]);
        if wanted != given {
            let reason = format!("the program has {wanted:?} inputs and outputs but was given {given:?}");
            return Err(Error::Program { node: "the operands".into(), reason });
        }
        let source = |origin| match origin {
            Origin::Input(index) => inputs[index].clone(),
            Origin::Old(index) => outputs[index].clone(),
        };
        Ok(self.origins().map(source).collect())
    }

    /// The type of each output.
    pub fn output_dtypes(&self) -> Vec<DType> {
        self.lowered.kernel.output_dtypes().collect()
    }

    /// The scalars, in the order in which generated code takes them.
    pub fn scalars(&self) -> Vec<Number> {
        let value = |term: &Term| {
            if let Operation::Scalar(bits) = term.operation { Some(Number::from_bits(term.dtype, bits)) } else { None }
        };
        self.terms.iter().filter_map(value).collect()
    }

    /// Allows the custom operations of a deserialised program to run, which they refuse to do until then.
    ///
    /// # Safety
    /// Each must meet the conditions of [`Expr::custom`](crate::Expr::custom).
    pub unsafe fn trust_device_code(self) -> Self {
        Self { is_trusted: true, ..self }
    }

    /// The same program with all but one output discarded.
    pub(crate) fn only_output(&self, index: usize) -> Self {
        let mut program = self.clone();
        program.outputs = Args::from_elem(self.outputs[index], 1);
        program.lowered.kernel = self.lowered.kernel.only_output(index);
        program
    }

    /// The groups of each reduction.
    pub(crate) fn reductions(&self) -> impl Iterator<Item = Over> {
        self.terms
            .iter()
            .filter_map(|term| if let Operation::Reduce(_, over) = term.operation { Some(over) } else { None })
    }

    /// What `from_terms` took.
    pub(crate) fn to_terms(&self) -> (Vec<Term>, Args) {
        (self.terms.clone(), self.outputs.clone())
    }

    pub(crate) fn check_trusted(&self) -> Result<()> {
        match self.terms.iter().position(|term| matches!(term.operation, Operation::Custom(_))) {
            Some(id) if !self.is_trusted => {
                Err(self.terms[id].error(id, "stored device code runs only after `Program::trust_device_code`".into()))
            }
            _ => Ok(()),
        }
    }
}

/// Which nodes the roots depend on. Each node's arguments come before it.
fn live_nodes<'a>(args: impl DoubleEndedIterator<Item = &'a Args> + ExactSizeIterator, roots: &[NodeId]) -> Vec<bool> {
    let mut is_live = vec![false; args.len()];
    roots.iter().for_each(|&id| is_live[id as usize] = true);
    for (id, args) in args.enumerate().rev() {
        if is_live[id] {
            args.iter().for_each(|&arg| is_live[arg as usize] = true);
        }
    }
    is_live
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        self.terms == other.terms && self.outputs == other.outputs
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, term) in self.terms.iter().enumerate() {
            writeln!(f, "%{id}: {term}")?;
        }
        write!(f, "return {}", List(self.outputs.iter().map(|id| format!("%{id}"))))
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
