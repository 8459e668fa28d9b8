//! The shared nodes behind expressions, and their flattening into a program. Nothing here recurses.

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::program::{Args, MAX_INPUTS, MAX_NODES, NodeId, Operation, Placement, Primitive, Program, Term};
use crate::tensor::{Call, Each, Listed, Operand, Raw, RunningOffset};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::{marker::PhantomData, sync::Arc};

/// Bounds the work of flattening an expression whose many nodes might still merge into few.
const MAX_UNMERGED_NODES: usize = 64 * MAX_NODES;
/// Room for so many spares a norm the growing of its tables.
const USUAL_NODES: usize = 14;
const TOO_MANY_NODES: Error = Error::Limit { what: "nodes in one program", limit: MAX_NODES };

/// The lifetime is kept out of `Link`, whose destructor would otherwise hold every borrow to the end of its scope.
#[derive(Clone)]
pub struct Tree<'a>(Arc<Link>, PhantomData<&'a ()>);

struct Link {
    dtype: DType,
    source: Source,
    args: Vec<Arc<Link>>,
    depth: usize,
    /// It has a value for each tensor of a list.
    is_listed: bool,
}

pub(super) enum Source {
    /// Borrowed for the lifetime of the trees that hold it, and no longer. See `Operand::swizzled`.
    Tensor(Raw<'static>, Option<Box<Placement>>),
    /// Each in turn, borrowed as a `Tensor` is.
    List(Vec<Raw<'static>>),
    /// The old elements, within the call to `update` or the `Pass` that made this node.
    Destination {
        is_listed: bool,
    },
    Operation(Operation),
    Failed(Error),
}

impl Drop for Link {
    fn drop(&mut self) {
        let mut pending = std::mem::take(&mut self.args);
        while let Some(arg) = pending.pop() {
            if let Some(mut orphan) = Arc::into_inner(arg) {
                pending.append(&mut orphan.args);
            }
        }
    }
}

impl<'a> Tree<'a> {
    pub(super) fn leaf(dtype: DType, source: Source) -> Self {
        let is_listed = matches!(source, Source::List(_) | Source::Destination { is_listed: true });
        Self(Arc::new(Link { dtype, source, args: Vec::new(), depth: 1, is_listed }), PhantomData)
    }

    /// The tensors must be of this type.
    pub(super) fn list(dtype: DType, raws: Vec<Raw<'a>>) -> Self {
        // SAFETY: the tensors are read only through a `Tree<'a>`, and dropping them does not touch what they borrow.
        Self::leaf(dtype, Source::List(unsafe { std::mem::transmute::<Vec<Raw<'a>>, Vec<Raw<'static>>>(raws) }))
    }

    pub(super) fn tensor(raw: Raw<'a>, swizzled: Option<Box<Placement>>) -> Self {
        // SAFETY: the tensor is read only through a `Tree<'a>`, and dropping it does not touch what it borrows.
        let raw = unsafe { std::mem::transmute::<Raw<'a>, Raw<'static>>(raw) };
        Self::leaf(raw.dtype, Source::Tensor(raw, swizzled))
    }

    pub(super) fn scalar(dtype: DType, bits: u64) -> Self {
        Self::leaf(dtype, Source::Operation(Operation::Scalar(dtype.canonical(bits))))
    }

    pub(super) fn failed(dtype: DType, error: Error) -> Self {
        Self::leaf(dtype, Source::Failed(error))
    }

    pub(super) fn apply(dtype: DType, operation: Operation, args: impl IntoIterator<Item = Self>) -> Self {
        let args: Vec<_> = args.into_iter().map(|arg| arg.0).collect();
        let depth = 1 + args.iter().map(|arg| arg.depth).max().unwrap_or(0);
        if depth > MAX_NODES {
            return Self::failed(dtype, TOO_MANY_NODES);
        }
        let is_listed = args.iter().any(|arg| arg.is_listed);
        Self(Arc::new(Link { dtype, source: Source::Operation(operation), args, depth, is_listed }), PhantomData)
    }

    pub(super) fn dtype(&self) -> DType {
        self.0.dtype
    }
}

/// A program, and the tensors that its last inputs came from.
pub(crate) struct Flattened<'t> {
    pub program: Program,
    pub tensors: Vec<Operand<'t>>,
}

#[derive(Default)]
struct Flattener<'t> {
    terms: Vec<Term>,
    merged: FxHashMap<Term, NodeId>,
    visited: FxHashMap<*const Link, NodeId>,
    tensors: Vec<(Each<'t>, NodeId)>,
    running: Vec<RunningOffset>,
}

/// The `Source::Destination` of each output that has one.
pub(super) type Olds<'o> = &'o [Option<&'o Tree<'o>>];

/// Numbered inputs keep their numbers, and tensors follow in the order of their first use.
pub(super) fn flatten<'t>(roots: &[&'t Tree<'t>], olds: Olds<'_>) -> Result<Flattened<'t>> {
    flatten_from(roots, 0, olds)
}

/// The roots before `first_output` only give the nodes their order. The others must use them.
pub(super) fn flatten_from<'t>(roots: &[&'t Tree<'t>], first_output: usize, olds: Olds<'_>) -> Result<Flattened<'t>> {
    Unchecked::of(roots, first_output, olds)?.flattened()
}

/// [`flatten`] for running at once, which may then need no lowering.
pub(super) fn call<'t>(roots: &[&'t Tree<'t>], olds: Olds<'_>) -> Result<Call<'t>> {
    let unchecked = Unchecked::of(roots, 0, olds)?;
    let inputs = unchecked.single_inputs().collect::<Result<_>>()?;
    Ok(Call::new(unchecked.terms, unchecked.outputs, inputs))
}

/// [`flatten_from`] for expressions that may hold lists.
pub(super) fn flatten_lists<'t>(roots: &[&'t Tree<'t>], first_output: usize, olds: Olds<'_>) -> Result<Listed<'t>> {
    let Unchecked { terms, outputs, inputs, running } = Unchecked::of(roots, first_output, olds)?;
    Ok(Listed { program: Program::from_terms(terms, outputs)?, inputs, running })
}

/// The parts of a [`Listed`], before its program is checked and lowered.
struct Unchecked<'t> {
    terms: Vec<Term>,
    outputs: Args,
    inputs: Vec<Each<'t>>,
    running: Vec<RunningOffset>,
}

impl<'t> Unchecked<'t> {
    fn of(roots: &[&'t Tree<'t>], first_output: usize, olds: Olds<'_>) -> Result<Self> {
        let mut flattener = Flattener::default();
        flattener.terms.reserve(USUAL_NODES);
        flattener.merged.reserve(USUAL_NODES);
        flattener.visited.reserve(USUAL_NODES);
        let mut pending: SmallVec<[(&Link, bool); 32]> = roots.iter().rev().map(|root| (&*root.0, false)).collect();
        while let Some((link, args_are_done)) = pending.pop() {
            if flattener.visited.contains_key(&std::ptr::from_ref(link)) {
                continue;
            }
            if !args_are_done && !link.args.is_empty() {
                pending.push((link, true));
                link.args.iter().rev().for_each(|arg| pending.push((arg, false)));
                continue;
            }
            let id = flattener.term(link, olds)?;
            flattener.visited.insert(link, id);
            if flattener.terms.len() > MAX_NODES || flattener.visited.len() > MAX_UNMERGED_NODES {
                return Err(TOO_MANY_NODES);
            }
        }
        let Flattener { mut terms, visited, tensors, running, .. } = flattener;
        let numbered =
            terms.iter().filter(|term| matches!(term.operation, Operation::Input(_))).count() - tensors.len();
        for (index, &(_, id)) in (numbered..).zip(&tensors) {
            terms[id as usize].operation = Operation::Input(index);
        }
        let outputs = roots[first_output..].iter().map(|root| visited[&Arc::as_ptr(&root.0)]).collect();
        Ok(Self { terms, outputs, inputs: tensors.into_iter().map(|(tensor, _)| tensor).collect(), running })
    }

    /// The tensors, with an error for each list.
    fn single_inputs(&self) -> impl Iterator<Item = Result<Operand<'t>>> {
        let reason =
            "it has a result for each tensor; use `eval_list`, `stack`, or run a `Pass` that writes to a `ListMut`";
        self.inputs.iter().map(|input| match *input {
            Each::Shared(tensor) => Ok(tensor),
            Each::List(_) => Err(Error::Program { node: "a list".into(), reason: reason.into() }),
        })
    }

    fn flattened(self) -> Result<Flattened<'t>> {
        let tensors = self.single_inputs().collect::<Result<_>>()?;
        Ok(Flattened { program: Program::from_terms(self.terms, self.outputs)?, tensors })
    }
}

impl<'t> Flattener<'t> {
    fn term(&mut self, link: &'t Link, olds: Olds<'_>) -> Result<NodeId> {
        let operation = match &link.source {
            Source::Failed(error) => return Err(error.clone()),
            Source::Tensor(raw, swizzled) => return self.tensor(Operand { raw, swizzled: swizzled.as_deref() }),
            Source::List(raws) => return self.input(link.dtype, Each::List(raws)),
            Source::Destination { .. } => {
                let output = olds.iter().position(|old| old.is_some_and(|old| std::ptr::eq(link, &*old.0)));
                let (node, reason) = ("the argument of `update`", "it is used outside that call or its `Pass`");
                Operation::Old(output.ok_or_else(|| Error::Program { node: node.into(), reason: reason.into() })?)
            }
            Source::Operation(operation) => operation.clone(),
        };
        let mut args = Args::new();
        link.args.iter().for_each(|arg| args.push(self.visited[&Arc::as_ptr(arg)]));
        let mut term = Term { dtype: link.dtype, operation, args };
        if link.is_listed && matches!(term.operation, Operation::StochasticCast(_)) {
            let scalar = self.terms.iter().filter(|term| matches!(term.operation, Operation::Scalar(_))).count();
            let of_u64 = |operation, args: &[NodeId]| Term { dtype: DType::U64, operation, args: args.into() };
            let before = push(&mut self.terms, of_u64(Operation::Scalar(0), &[]));
            term.args[2] = push(&mut self.terms, of_u64(Operation::Op(Primitive::Add.into()), &[term.args[2], before]));
            self.running.push(RunningOffset { scalar, cast: self.terms.len() });
            return Ok(push(&mut self.terms, term));
        }
        // Equal scalars stay apart: otherwise the kernel would depend on their values.
        if matches!(term.operation, Operation::Scalar(_)) {
            return Ok(push(&mut self.terms, term));
        }
        Ok(*self.merged.entry(term).or_insert_with_key(|term| push(&mut self.terms, term.clone())))
    }

    fn tensor(&mut self, tensor: Operand<'t>) -> Result<NodeId> {
        let is_same = |known: &Each<'_>| matches!(known, Each::Shared(known) if known.raw.is_same_view(tensor.raw) && known.swizzled == tensor.swizzled);
        match self.tensors.iter().find(|(known, _)| is_same(known)) {
            Some(&(_, id)) => Ok(id),
            None => self.input(tensor.raw.dtype, Each::Shared(tensor)),
        }
    }

    fn input(&mut self, dtype: DType, tensor: Each<'t>) -> Result<NodeId> {
        if self.tensors.len() == MAX_INPUTS {
            return Err(Error::Limit { what: "inputs to one program", limit: MAX_INPUTS });
        }
        let id = push(&mut self.terms, Term { dtype, operation: Operation::Input(0), args: Args::new() });
        self.tensors.push((tensor, id));
        Ok(id)
    }
}

fn push(terms: &mut Vec<Term>, term: Term) -> NodeId {
    terms.push(term);
    terms.len() as NodeId - 1
}
