//! Cuts a kernel that reduces into the fewest passes, once its operands' shapes and layouts are known.
//!
//! A pass has one *domain*, the shape that it loops over, and at most two groupings of it, one inside the other.
//! Whatever needs another domain or grouping is stored by an earlier pass, and read back as an input.

mod draft;
mod graph;
mod in_place;
mod pass;

use super::extent::{Extent, Extents, counts, indexed};
use super::{Kernel, NodeId, Operation, Origin, Program, Reduction};
use crate::dtype::DType;
use crate::error::Result;
use crate::layout::{Dims, Layout, element_count, shape_error};
use crate::plan::{Plan, Swizzle};
use draft::Draft;
use graph::{Kind, Reduce, Rows, Value};
use smallvec::{SmallVec, smallvec};

/// Where an operand's elements lie. With a swizzle, the layout gives what goes into that.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Placement {
    pub dtype: DType,
    pub bits: u32,
    pub layout: Layout,
    pub swizzle: Option<Swizzle>,
}

impl Placement {
    pub fn packed(dtype: DType, layout: Layout) -> Self {
        Self { dtype, bits: dtype.packed_bits(), layout, swizzle: None }
    }
}

/// How a program is to be cut, beyond what its operands decide.
#[derive(Clone, Copy)]
pub(crate) struct Options<'a> {
    /// `Backend::segment_len`.
    pub segment_len: &'a dyn Fn(&Kernel, &Plan) -> Option<usize>,
    /// `Backend::store_bits`.
    pub store_bits: u32,
    /// An output that is an `f32` `amax(..)`, and is to raise the one element of its destination. See `Step::Reduce`.
    pub raised: Option<usize>,
}

impl Options<'_> {
    /// Keeps every group in one piece.
    pub const WHOLE_GROUPS: Self = Self { segment_len: &|_, _| None, store_bits: 8, raised: None };
}

/// Numbers a buffer: the program's inputs come first, then its outputs, and then the scratch buffers.
type Slot = usize;

/// Passes to run in turn.
pub(crate) struct Schedule {
    pub passes: Vec<Planned>,
    /// For all the passes.
    pub scalars: Vec<u64>,
    /// For each slot.
    pub placements: Vec<Placement>,
}

pub(crate) struct Planned {
    pub kernel: Kernel,
    pub plan: Plan,
    /// For each of `Plan::operands`.
    pub slots: SmallVec<[Slot; 6]>,
}

/// A value that has yet to be written somewhere.
#[derive(Clone)]
struct Root {
    value: NodeId,
    slot: Slot,
    /// Of the destination, to which the value broadcasts; or of the value itself, if it raises the destination.
    extents: Extents,
    raises: bool,
    rows: Option<Rows>,
}

struct Cutter<'a> {
    /// Each follows its arguments, except for those that are stored.
    values: Vec<Value>,
    schedule: Schedule,
    options: Options<'a>,
    /// The slots of destinations whose old values are read where they lie, and those of them that must not be.
    updated: SmallVec<[Slot; 4]>,
    overwritten: SmallVec<[Slot; 4]>,
}

impl Program {
    /// The passes that compute `outputs`, which have the program's types. Every address in them is one of a layout's.
    /// They read old values from the outputs' slots, or from copies where a write would come too early.
    pub(crate) fn cut(&self, inputs: Vec<Placement>, outputs: &[Placement], options: Options<'_>) -> Result<Schedule> {
        let describe = |input: &Placement| (input.dtype, exact(input.layout.shape()));
        let terms = self.extents(self.with_olds(&inputs, Some(outputs))?.iter().map(describe))?;
        let mut copied = SmallVec::<[Slot; 4]>::new();
        loop {
            let cutter = self.cut_with_copies(&terms, [&inputs, outputs], &copied, options)?;
            if cutter.overwritten.is_empty() {
                return Ok(cutter.schedule);
            }
            copied.extend(cutter.overwritten);
        }
    }

    fn cut_with_copies<'a>(
        &self,
        terms: &[Extents],
        [inputs, outputs]: [&[Placement]; 2],
        copied: &[Slot],
        options: Options<'a>,
    ) -> Result<Cutter<'a>> {
        let shapes = (0..outputs.len()).map(|index| self.written_shape(index, &outputs[index].layout, terms));
        let shapes = shapes.collect::<Result<SmallVec<[_; 4]>>>()?;
        let rank = terms.iter().map(Extents::len).chain(shapes.iter().map(Dims::len)).max().unwrap_or(0);
        let (scalars, placements) = (self.lowered.scalars.clone(), [inputs, outputs].concat());
        let (mut schedule, mut updated) = (Schedule { passes: Vec::new(), scalars, placements }, SmallVec::new());
        let source = |origin| match origin {
            Origin::Input(slot) => Ok(slot),
            Origin::Old(index) if copied.contains(&(inputs.len() + index)) => schedule.copy(inputs.len() + index),
            Origin::Old(index) => {
                updated.push(inputs.len() + index);
                Ok(inputs.len() + index)
            }
        };
        let sources = self.origins().map(source).collect::<Result<SmallVec<[_; 8]>>>()?;
        let (values, results) = graph::build(&self.lowered, terms, &sources, rank, &mut schedule);
        let mut roots = Vec::with_capacity(outputs.len());
        for (index, (mut value, rows)) in results.into_iter().enumerate() {
            let raises = options.raised == Some(index);
            let extents = match values[value as usize].args.first() {
                _ if !raises => fitted(&terms[self.outputs[index] as usize], &shapes[index], rank)?,
                Some(&argument) => {
                    value = argument;
                    values[argument as usize].extents.clone()
                }
                // The amax of nothing is no reduction, and raises nothing.
                None => continue,
            };
            let has_elements = size(&extents) > 0 && !outputs[index].layout.is_empty();
            roots.extend(has_elements.then_some(Root { value, slot: inputs.len() + index, extents, raises, rows }));
        }
        let mut cutter = Cutter { values, schedule, options, updated, overwritten: SmallVec::new() };
        cutter.store_indices(&mut roots)?;
        cutter.emit(roots).map(|()| cutter)
    }

    /// The shape of the part of a destination that an output writes.
    fn written_shape(&self, output: usize, destination: &Layout, terms: &[Extents]) -> Result<Dims<usize>> {
        let (term, shape) = (&self.terms[self.outputs[output] as usize], destination.shape());
        let Operation::Put(axis) = term.operation else { return Ok(shape.into()) };
        if axis >= shape.len() {
            return Err(shape_error("put rows into", shape, format!("it has no axis {axis}")));
        }
        let rows = indexed(shape, axis, &counts(&terms[term.args[1] as usize]));
        element_count(&rows).map(|_| rows)
    }
}

fn exact(shape: &[usize]) -> Extents {
    shape.iter().map(|&len| len.into()).collect()
}

/// With leading axes of length 1.
fn padded(extents: &[Extent], rank: usize) -> Extents {
    std::iter::repeat_n(1.into(), rank - extents.len()).chain(extents.iter().copied()).collect()
}

fn size(extents: &[Extent]) -> usize {
    extents.iter().fold(1, |size, extent| size.saturating_mul(extent.count()))
}

fn matches(a: &[Extent], b: &[Extent]) -> bool {
    a.iter().zip(b).all(|(a, &b)| a.matches(b))
}

/// A destination's extents, if a result can be written to it: as it is stored, or repeated.
fn fitted(result: &[Extent], shape: &[usize], rank: usize) -> Result<Extents> {
    let fit = |(extent, &len): (Extent, &usize)| match extent.count() {
        count if count == len => Some(extent),
        count => (count == 1 || extent.len.allows(len)).then_some(len.into()),
    };
    let extents: Option<Extents> = (result.len() <= shape.len())
        .then(|| padded(result, shape.len()).into_iter().zip(shape).map(fit).collect())
        .flatten();
    let refusal = || shape_error("write to", shape, format!("the result has shape {:?}", counts(result)));
    Ok(padded(&extents.ok_or_else(refusal)?, rank))
}

impl Cutter<'_> {
    fn value(&self, id: NodeId) -> &Value {
        &self.values[id as usize]
    }

    fn push(&mut self, value: Value) -> NodeId {
        self.values.push(value);
        self.values.len() as NodeId - 1
    }

    /// Loops find indices in memory, so this stores those that are computed. Those of a `put` must also ascend there.
    fn store_indices(&mut self, roots: &mut [Root]) -> Result<()> {
        for id in 0..self.values.len() {
            if let Kind::Stored { rows: Some(rows), slot, repeats } = self.values[id].kind {
                self.values[id].kind = Kind::Stored { slot, repeats, rows: Some(self.stored(rows, false)?) };
            }
        }
        roots.iter_mut().flat_map(|root| &mut root.rows).try_for_each(|rows| {
            *rows = self.stored(*rows, true)?;
            Ok(())
        })
    }

    fn stored(&mut self, mut rows: Rows, must_ascend: bool) -> Result<Rows> {
        let Value { dtype, ref kind, ref extents, .. } = *self.value(rows.indices);
        if let &Kind::Stored { slot, repeats, rows: taken } = kind {
            let layout = &self.schedule.placements[slot].layout;
            if repeats.is_none() && taken.is_none() && (!must_ascend || layout.ascends()) {
                return Ok(rows);
            }
            let copy = Value { dtype, kind: Kind::Copy, args: smallvec![rows.indices], extents: extents.clone() };
            rows.indices = self.push(copy);
        }
        self.store(&[rows.indices], &mut Vec::new()).map(|()| rows)
    }

    /// Adds the passes that write these roots. Each turn writes one, or stores a value that one needs.
    fn emit(&mut self, mut roots: Vec<Root>) -> Result<()> {
        while !roots.is_empty() {
            let draft = Draft::new(&self.values, &roots);
            if !draft.wanted.is_empty() {
                self.store(&draft.wanted, &mut roots)?;
                continue;
            }
            let Some(pass) = self.plan(&draft, &roots)? else {
                self.isolate(draft.first_reductions(&self.values)[0])?;
                continue;
            };
            let may_spread = draft.group.as_ref().is_some_and(|group| group.sides.is_none()) && draft.segment.is_none();
            if let Some(segment) = may_spread.then(|| (self.options.segment_len)(&pass.kernel, &pass.plan)).flatten() {
                self.spread(&draft.first_reductions(&self.values), segment, size(&draft.domain))?;
                continue;
            }
            self.note_overwritten(&pass);
            self.schedule.passes.push(pass);
            draft.members.iter().rev().for_each(|&(index, _)| _ = roots.remove(index));
        }
        Ok(())
    }

    /// Computes values into memory: a destination that is waiting for one, or else scratch.
    fn store(&mut self, ids: &[NodeId], waiting: &mut Vec<Root>) -> Result<()> {
        let mut roots = Vec::with_capacity(ids.len());
        for &id in ids {
            let Value { dtype, extents, .. } = &self.values[id as usize];
            let holds_it = |root: &Root| {
                let is_plain = !root.raises && root.rows.is_none() && !self.updated.contains(&root.slot);
                root.value == id && is_plain && matches(&root.extents, extents)
            };
            roots.push(match waiting.iter().position(holds_it) {
                Some(index) => waiting.remove(index),
                None => {
                    self.schedule.placements.push(Placement::packed(*dtype, Layout::row_major(&counts(extents))?));
                    Root {
                        value: id,
                        slot: self.schedule.placements.len() - 1,
                        extents: extents.clone(),
                        raises: false,
                        rows: None,
                    }
                }
            });
        }
        self.emit(roots.iter().filter(|root| size(&root.extents) > 0).cloned().collect())?;
        for Root { value, slot, .. } in roots {
            let value = &mut self.values[value as usize];
            (value.kind, value.args) = (Kind::Stored { slot, repeats: None, rows: None }, SmallVec::new());
        }
        Ok(())
    }

    /// For a reduction whose axes do not merge: copies what it reads into row-major order, where they do.
    fn isolate(&mut self, reduction: NodeId) -> Result<()> {
        let arguments = self.value(reduction).args.clone();
        let copies: SmallVec<_> = (arguments.iter())
            .map(|&id| {
                let Value { dtype, ref extents, .. } = *self.value(id);
                self.push(Value { dtype, kind: Kind::Copy, args: smallvec![id], extents: extents.clone() })
            })
            .collect();
        self.store(&copies, &mut Vec::new())?;
        self.values[reduction as usize].args = copies;
        self.store(&[reduction], &mut Vec::new())
    }

    /// Reduces each segment of the groups now, and leaves the reductions to take the segments' results.
    fn spread(&mut self, reductions: &[NodeId], segment: usize, elements: usize) -> Result<()> {
        let mut partials = Vec::new();
        for &id in reductions {
            let whole = self.value(id).clone();
            let Kind::Reduce(reduce) = &whole.kind else { continue };
            let mut extents = whole.extents.clone();
            extents[reduce.grouping.axes.end - 1] = (elements / size(&whole.extents)).div_ceil(segment).into();
            let extreme = match reduce.how {
                Reduction::ArgMax => Some(Reduction::Max),
                Reduction::ArgMin => Some(Reduction::Min),
                _ => None,
            };
            // An index is of use only beside the extreme that it points to.
            let extreme = extreme.map(|how| (how, self.value(whole.args[0]).dtype, &whole.args[..1]));
            let first = partials.len();
            for (how, dtype, args) in extreme.into_iter().chain([(reduce.how, whole.dtype, &whole.args[..])]) {
                let kind = Kind::Reduce(Reduce { how, segment: Some(segment), ..reduce.clone() });
                partials.push(self.push(Value { dtype, kind, args: args.into(), extents: extents.clone() }));
            }
            let value = &mut self.values[id as usize];
            (value.kind, value.args) =
                (Kind::Reduce(Reduce { domain: extents, ..reduce.clone() }), partials[first..].into());
        }
        self.store(&partials, &mut Vec::new())
    }
}
