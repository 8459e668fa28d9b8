//! From some of a kernel's nodes to a chain.

use super::link::{Binary, Chain, Link, Place, Source, Target, Unary};
use crate::backend::cpu::simd::Simd;
use crate::dtype::DType;
use crate::program::Primitive::*;
use crate::program::{Kernel, NodeId, Step};
use crate::scalar::Conversion;
use smallvec::SmallVec;

/// Building recurses from each node to its arguments, so a longer kernel does without chains.
pub(super) const MOST_NODES: usize = 256;

/// Where a chain gets a node's value. It may be that of another node.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Term {
    Constant(f32),
    /// On a port.
    Given(NodeId),
    /// The chain computes it.
    Linked(NodeId),
}

/// Whether a chain can compute a node. `constant` gives the `f32` nodes that are the same for all elements.
pub(crate) fn can_link(simd: Simd, kernel: &Kernel, id: NodeId, constant: impl Fn(NodeId) -> Option<f32>) -> bool {
    let node = kernel.node(id);
    match (&node.step, node.dtype) {
        (&Step::Cast(conversion), DType::F32) => {
            let from = kernel.node(node.args[0]).dtype;
            conversion == Conversion::default_for(DType::F32) && from != DType::F32 && Source::of(from).is_some()
        }
        (&Step::Cast(conversion), to) => {
            kernel.node(node.args[0]).dtype == DType::F32 && Target::of(to, conversion).is_some()
        }
        (Step::Op(Add | Sub | Mul | Div | MulAdd | Minimum | Maximum | Sqrt | Neg | Abs | Round), DType::F32) => true,
        (Step::Op(Clip), DType::F32) => node.args[1..].iter().all(|&id| constant(id).is_some_and(|x| !x.is_nan())),
        // A sequence is limited by arithmetic, so it gains more from wider vectors.
        (Step::Op(op), _) => op.is_sequence() && Chain::is_as_wide_as(simd),
        _ => false,
    }
}

/// A chain that writes these nodes to its first ports, and the nodes on its other ports. A node is written in its own
/// type, unless it is `f32` and comes with a target.
pub(crate) fn build(
    kernel: &Kernel,
    term: &dyn Fn(NodeId) -> Term,
    wanted: &[(NodeId, Option<Target>)],
) -> (Chain, SmallVec<[NodeId; 6]>) {
    let mut builder = Builder {
        kernel,
        term,
        chain: Chain { targets: wanted.len(), ..Chain::default() },
        given: SmallVec::new(),
        uses: SmallVec::from_elem(0, kernel.nodes.len()),
        held: SmallVec::new(),
        free: SmallVec::new(),
        carried: None,
    };
    wanted.iter().for_each(|&(id, _)| builder.count(id));
    for (port, &(id, target)) in wanted.iter().enumerate() {
        match target {
            None if kernel.node(id).dtype != DType::F32 => builder.narrow(id, Place::Port(port)),
            _ => {
                builder.carry(id);
                builder.push(Link::Store(target.unwrap_or(Target::F32), Place::Port(port)));
            }
        }
    }
    (builder.chain, builder.given)
}

struct Builder<'a> {
    kernel: &'a Kernel,
    term: &'a dyn Fn(NodeId) -> Term,
    chain: Chain,
    given: SmallVec<[NodeId; 6]>,
    /// How often each linked node's value is needed.
    uses: SmallVec<[u16; 64]>,
    /// The nodes that stay in a temporary, and the temporaries that have served their purpose.
    held: SmallVec<[(NodeId, Place); 8]>,
    free: SmallVec<[Place; 4]>,
    carried: Option<Term>,
}

impl Builder<'_> {
    fn count(&mut self, id: NodeId) {
        let Term::Linked(id) = (self.term)(id) else { return };
        self.uses[id as usize] += 1;
        let node = self.kernel.node(id);
        // Each use of a narrow value rounds again.
        if self.uses[id as usize] == 1 || node.dtype != DType::F32 {
            let is_square = node.step == Step::Op(Mul) && node.args[0] == node.args[1];
            node.args[usize::from(is_square)..].iter().for_each(|&arg| self.count(arg));
        }
    }

    fn push(&mut self, link: Link) {
        self.chain.links.push(link);
    }

    fn temporary(&mut self) -> Place {
        self.free.pop().unwrap_or_else(|| {
            self.chain.temporaries += 1;
            Place::Temporary(self.chain.temporaries - 1)
        })
    }

    /// Where an `f32` node can be read without computing anything, and in which format.
    fn find(&mut self, id: NodeId) -> Option<(Source, Place)> {
        let (source, id) = match (self.term)(id) {
            Term::Constant(value) => return Some((Source::F32, Place::Constant(value))),
            Term::Given(id) => (Source::F32, id),
            Term::Linked(id) => {
                if let Some(&(_, place)) = self.held.iter().find(|&&(held, _)| held == id) {
                    return Some((Source::F32, place));
                }
                let node = self.kernel.node(id);
                let (Step::Cast(_), Term::Given(narrow)) = (&node.step, (self.term)(node.args[0])) else { return None };
                (Source::of(self.kernel.node(node.args[0]).dtype)?, narrow)
            }
        };
        let index = self.given.iter().position(|&given| given == id).unwrap_or_else(|| {
            self.given.push(id);
            self.given.len() - 1
        });
        Some((source, Place::Port(self.chain.targets + index)))
    }

    /// As [`Self::find`], for the formats that any link can read.
    fn operand(&mut self, id: NodeId) -> Option<(Source, Place)> {
        self.find(id).filter(|(source, _)| !source.is_byte())
    }

    /// Makes an `f32` node the carried value.
    fn carry(&mut self, id: NodeId) {
        let term = (self.term)(id);
        if self.carried == Some(term) {
            return;
        }
        match (self.find(id), term) {
            (Some((source, place)), _) => self.push(Link::Binary(Binary::Load, source, place)),
            (None, Term::Linked(id)) => {
                self.compute(id);
                if self.uses[id as usize] > 1 {
                    let place = self.temporary();
                    self.push(Link::Store(Target::F32, place));
                    self.held.push((id, place));
                }
            }
            (None, _) => unreachable!("only a linked node has to be computed"),
        }
        self.carried = Some(term);
    }

    fn compute(&mut self, id: NodeId) {
        let node = self.kernel.node(id);
        let (Step::Op(op), args) = (&node.step, &node.args[..]) else { return self.widen(node.args[0]) };
        let unary = match *op {
            Mul if args[0] == args[1] => Unary::Square,
            Add => return self.binary([Binary::Add; 2], args, None),
            Sub => return self.binary([Binary::Sub, Binary::SubFrom], args, None),
            Mul => return self.binary([Binary::Mul; 2], args, None),
            Div => return self.binary([Binary::Div, Binary::DivInto], args, None),
            Minimum => return self.binary([Binary::Minimum; 2], args, None),
            Maximum => return self.binary([Binary::Maximum; 2], args, None),
            MulAdd => return self.binary([Binary::Mul; 2], args, Some(args[2])),
            Clip => {
                self.carry(args[0]);
                for (half, bound) in [(Binary::AtLeast, args[1]), (Binary::AtMost, args[2])] {
                    let Term::Constant(bound) = (self.term)(bound) else { unreachable!("`can_link` has checked") };
                    self.push(Link::Binary(half, Source::F32, Place::Constant(bound)));
                }
                return;
            }
            Sqrt => Unary::Sqrt,
            Neg => Unary::Neg,
            Abs => Unary::Abs,
            Round => Unary::Round,
            op => Unary::Function(op),
        };
        self.carry(args[0]);
        self.push(Link::Unary(unary));
    }

    /// Makes a node an operand. Also tells whether that took a temporary, which the caller frees.
    fn set_aside(&mut self, id: NodeId) -> ((Source, Place), bool) {
        if self.operand(id).is_none() {
            self.carry(id);
        }
        self.operand(id).map(|operand| (operand, false)).unwrap_or_else(|| {
            let place = self.temporary();
            self.push(Link::Store(Target::F32, place));
            ((Source::F32, place), true)
        })
    }

    /// `ops` are the link for carrying the first argument, and that for carrying the second. With an `addend`, the
    /// product is fused with it.
    fn binary(&mut self, ops: [Binary; 2], args: &[NodeId], addend: Option<NodeId>) {
        let mut rank = |id: NodeId| match (self.operand(id), (self.term)(id)) {
            (None, _) => 4,
            (_, term) if self.carried == Some(term) => 3,
            (_, Term::Linked(_)) => 2,
            (_, Term::Given(_)) => 1,
            (_, Term::Constant(_)) => 0,
        };
        let carried = usize::from(rank(args[1]) > rank(args[0]));
        let addend = addend.map(|addend| self.set_aside(addend));
        let operand @ ((source, place), _) = self.set_aside(args[1 - carried]);
        self.carry(args[carried]);
        self.push(match addend {
            Some((addend, _)) => Link::MulAdd([(source, place), addend]),
            None => Link::Binary(ops[carried], source, place),
        });
        let taken = addend.into_iter().chain([operand]).filter(|&(_, is_taken)| is_taken);
        self.free.extend(taken.map(|((_, place), _)| place));
    }

    /// Carries the value of a linked node that is narrower than `f32`.
    fn widen(&mut self, narrow: NodeId) {
        let dtype = self.kernel.node(narrow).dtype;
        if dtype == DType::BF16 {
            self.carry_unrounded(narrow);
            return self.push(Link::Unary(Unary::Shorten));
        }
        let Some(source) = Source::of(dtype) else { unreachable!("`can_link` has checked") };
        let place = self.temporary();
        self.narrow(narrow, place);
        self.push(Link::Binary(Binary::Load, source, place));
        self.free.push(place);
    }

    fn narrow(&mut self, narrow: NodeId, to: Place) {
        let target = self.carry_unrounded(narrow);
        self.push(Link::Store(target, to));
    }

    /// Carries what a linked node narrows.
    fn carry_unrounded(&mut self, narrow: NodeId) -> Target {
        let Term::Linked(narrow) = (self.term)(narrow) else { unreachable!("a given node needs no narrowing") };
        let node = self.kernel.node(narrow);
        let target = if let Step::Cast(conversion) = node.step { Target::of(node.dtype, conversion) } else { None };
        let Some(target) = target else { unreachable!("`can_link` has checked") };
        self.carry(node.args[0]);
        // Arithmetic makes a NaN quiet, and so one in its upper half.
        let is_quiet = matches!(self.carried, Some(Term::Linked(wide)) if match self.kernel.node(wide).step {
            Step::Op(op) => matches!(op, Add | Sub | Mul | Div | MulAdd | Sqrt | Round),
            _ => false,
        });
        if node.dtype == DType::BF16 && !is_quiet {
            self.push(Link::Binary(Binary::Mul, Source::F32, Place::Constant(1.0)));
            self.carried = None;
        }
        target
    }
}
