//! A kernel's nodes with their shapes, as the cutter works on them.

use super::{Schedule, Slot, exact, padded, size};
use crate::dtype::DType;
use crate::plan::{Grouping, Level};
use crate::program::extent::{Extents, broadcast, indexed, one_group, reduced, repeated};
use crate::program::lower::Lowered;
use crate::program::{Args, Node, NodeId, Reduction, Shaped, Step};
use crate::scalar::{Conversion, Mode, Number};
use smallvec::smallvec;

#[derive(Clone)]
pub(super) struct Value {
    pub dtype: DType,
    pub kind: Kind,
    pub args: Args,
    /// All values of one program have the same rank.
    pub extents: Extents,
}

#[derive(Clone)]
pub(super) enum Kind {
    /// With its level, if the program repeats it.
    Stored {
        slot: Slot,
        repeats: Option<Level>,
        rows: Option<Rows>,
    },
    /// The row-major index in its own shape.
    Position,
    Elementwise(Step),
    /// Its argument, as a value that can be stored apart.
    Copy,
    Reduce(Reduce),
}

/// Which rows of a tensor are taken or put.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    /// Of the tensor.
    pub axis: usize,
    /// The value that names them, and its rank before padding.
    pub indices: NodeId,
    pub rank: usize,
}

/// An output's value, and the rows to which it goes if not to all.
pub(super) type Output = (NodeId, Option<Rows>);

/// An `ArgMax` or `ArgMin` may have a second argument, which then gives the elements' indices.
#[derive(Clone)]
pub(super) struct Reduce {
    pub how: Reduction,
    pub grouping: Grouping,
    pub segment: Option<usize>,
    /// The shape that it loops over.
    pub domain: Extents,
}

/// The values, and the outputs. `terms` are the extents of the program's terms, which have passed their checks, and
/// `sources` the slots of the kernel's inputs.
pub(super) fn build(
    lowered: &Lowered,
    terms: &[Extents],
    sources: &[Slot],
    rank: usize,
    schedule: &mut Schedule,
) -> (Vec<Value>, Vec<Output>) {
    const CHECKED: &str = "a kernel's shapes are those of its terms";
    let nodes = &lowered.kernel.nodes;
    let mut values: Vec<Value> = Vec::with_capacity(nodes.len());
    // For each node: its value, and its rank before padding.
    let mut known: Vec<(NodeId, usize)> = Vec::with_capacity(nodes.len());
    let rows_of = |node: &Node, known: &[(NodeId, usize)]| {
        let Step::Shaped(Shaped::Take | Shaped::Put, over) = node.step else { return None };
        let (indices, rank) = known[node.args[1] as usize];
        Some(Rows { axis: over.least_rank() - 1, indices, rank })
    };
    for node in nodes {
        if let Some(rows) = rows_of(node, &known) {
            let (first, first_rank) = known[node.args[0] as usize];
            known.push(match (&node.step, &values[first as usize].kind) {
                (Step::Shaped(Shaped::Take, _), &Kind::Stored { slot, .. }) => {
                    let table = exact(schedule.placements[slot].layout.shape());
                    let shape = indexed(&table, rows.axis, &values[rows.indices as usize].extents[rank - rows.rank..]);
                    let kind = match size(&table) {
                        0 => Kind::Elementwise(Step::Constant(0)),
                        _ => Kind::Stored { slot, repeats: None, rows: Some(rows) },
                    };
                    values.push(Value { dtype: node.dtype, kind, args: Args::new(), extents: padded(&shape, rank) });
                    (values.len() as NodeId - 1, shape.len())
                }
                _ => (first, first_rank),
            });
            continue;
        }
        let mut args: Args = node.args.iter().map(|&arg| known[arg as usize].0).collect();
        let mut own_rank = node.args.iter().map(|&arg| known[arg as usize].1).max().unwrap_or(0);
        let mut of_args = args.iter().map(|&arg| &values[arg as usize].extents);
        let first = of_args.next().cloned().unwrap_or_else(|| padded(&[], rank));
        let mut extents = of_args.fold(first, |so_far, next| broadcast(&so_far, next).expect(CHECKED));
        let kind = match node.step {
            Step::Input(index) => {
                let slot = sources[index];
                let shape = schedule.placements[slot].layout.shape();
                (extents, own_rank) = (padded(&exact(shape), rank), shape.len());
                Kind::Stored { slot, repeats: None, rows: None }
            }
            Step::Position(index) => {
                extents = padded(&terms[lowered.positions[index] as usize], rank);
                Kind::Position
            }
            Step::Shaped(shaped, over) => {
                let (grouping, domain) = (over.within(own_rank, rank).expect(CHECKED), extents);
                extents = reduced(&domain, &grouping);
                let reduce = |how| {
                    Kind::Reduce(Reduce { how, grouping: grouping.clone(), segment: None, domain: domain.clone() })
                };
                match shaped {
                    Shaped::Repeat => {
                        extents = repeated(&domain, &grouping).expect(CHECKED);
                        let is_uniform = grouping.sides.is_none() && grouping.axes.is_empty();
                        let mut kind = values[args.remove(0) as usize].kind.clone();
                        if let Kind::Stored { repeats, .. } = &mut kind {
                            *repeats = Some(if is_uniform { Level::Uniform } else { Level::Element });
                        }
                        kind
                    }
                    Shaped::Index => {
                        extents = one_group(&domain, &grouping);
                        args.clear();
                        Kind::Position
                    }
                    Shaped::Take | Shaped::Put => unreachable!("they are done above"),
                    _ if size(&domain) == 0 => {
                        args.clear();
                        Kind::Elementwise(Step::Constant(0))
                    }
                    Shaped::Reduce(how) => reduce(how),
                    Shaped::Count if grouping.sides.is_none() => {
                        let count = Number::from((size(&domain) / size(&extents)) as u64);
                        schedule.scalars.push(count.to_bits(node.dtype, Mode::new()));
                        args.clear();
                        Kind::Elementwise(Step::Scalar(schedule.scalars.len() - 1))
                    }
                    // Groups at the edges are smaller, so each counts its own elements.
                    Shaped::Count => {
                        let (dtype, one) = (DType::U64, values.len() as NodeId);
                        let kind = Kind::Elementwise(Step::Constant(1));
                        values.push(Value { dtype, kind, args: Args::new(), extents: domain.clone() });
                        let kind = reduce(Reduction::Sum);
                        values.push(Value { dtype, kind, args: smallvec![one], extents: extents.clone() });
                        args = smallvec![one + 1];
                        Kind::Elementwise(Step::Cast(Conversion::default_for(node.dtype)))
                    }
                }
            }
            ref step => Kind::Elementwise(step.clone()),
        };
        known.push((values.len() as NodeId, own_rank));
        values.push(Value { dtype: node.dtype, kind, args, extents });
    }
    let output = |&id: &NodeId| {
        let node = lowered.kernel.node(id);
        (known[id as usize].0, rows_of(node, &known).filter(|_| matches!(node.step, Step::Shaped(Shaped::Put, _))))
    };
    (values, lowered.kernel.outputs.iter().map(output).collect())
}
