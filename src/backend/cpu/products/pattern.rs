//! Finds the sums of products in a kernel, and whether their layouts suit the loop.

use super::Products;
use super::formats::{CHUNK, RUN, is_element, is_scale};
use super::rows::{FRONTS, MOST_COLUMNS};
use crate::dtype::DType;
use crate::plan::{Groups, Level, Map, Plan, WHOLE};
use crate::program::{Args, Kernel, Node, NodeId, Primitive, Reducer, Step};
use crate::scalar::Conversion;
use smallvec::SmallVec;

/// An input that is widened to `f32`.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub track: usize,
    pub dtype: DType,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    Stored(Stored),
    Scalar(usize),
}

/// For each row, the sum of `matrix × scales[0] × scales[1] × vector`, multiplied from the left.
pub(super) struct Product {
    pub matrix: Stored,
    /// The first has a value for each block, and the second one for the row.
    pub scales: SmallVec<[Source; 2]>,
    /// A power of two, of at least [`RUN`].
    pub block: usize,
    pub vector: Stored,
    /// The axis that counts the rows which share a vector.
    pub axis: usize,
}

/// Whether its addresses follow from strides and blocks alone.
pub(super) fn is_plain(map: &Map) -> bool {
    *map == Map { level: map.level, blocks: map.blocks.clone(), is_blocked: map.is_blocked, ..Map::default() }
}

pub(super) fn find(kernel: &Kernel, plan: &Plan) -> Option<Products> {
    let (groups, inputs) = (plan.groups.as_deref()?, plan.inputs().len());
    let columns = plan.matrix()[1];
    let suits = groups.group == Some([1, WHOLE])
        && (groups.segment, groups.block) == (None, None)
        && (CHUNK / 2..=MOST_COLUMNS).contains(&columns)
        && columns.is_multiple_of(RUN)
        && groups.maps[inputs..].iter().all(|map| map.level >= Level::Group);
    if !suits {
        return None;
    }
    let (finder, mut found) = (Finder { kernel, plan, groups }, SmallVec::<[(NodeId, Product); 2]>::new());
    for (id, node) in (0..).zip(&kernel.nodes) {
        match node.step {
            Step::Reduce(Reducer::Sum, Level::Group) => found.push((id, finder.product(node.args[0])?)),
            Step::Reduce(..) | Step::Index(_) => return None,
            _ => {}
        }
    }

    // The sums take over their matrices' tracks, so nothing else may read those, nor anything that varies along a row.
    let mut is_free: SmallVec<[bool; 8]> = groups.maps[..inputs].iter().map(|map| map.level < Level::Group).collect();
    let (mut rest, mut renumbered) = (kernel.clone(), Args::from_iter(0..kernel.nodes.len() as NodeId));
    found.iter().for_each(|&(id, _)| rest.nodes[id as usize].args.clear());
    let mut without_sums = rest.clone();
    without_sums.drop_unused();
    let mut used = without_sums.nodes.iter().flat_map(|node| &node.args).chain(&without_sums.outputs);
    if found.is_empty() || used.any(|&id| is_free.get(id as usize) == Some(&true)) {
        return None;
    }
    for &(id, Product { matrix, .. }) in &found {
        std::mem::take(&mut is_free[matrix.track]).then_some(())?;
        (rest.nodes[matrix.track].dtype, renumbered[id as usize]) = (DType::F32, matrix.track as NodeId);
    }
    let uses = rest.nodes.iter_mut().flat_map(|node| &mut node.args).chain(&mut rest.outputs);
    uses.for_each(|id| *id = renumbered[*id as usize]);
    rest.drop_unused();
    Some(Products { products: found.into_iter().map(|(_, product)| product).collect(), rest })
}

struct Finder<'a> {
    kernel: &'a Kernel,
    plan: &'a Plan,
    groups: &'a Groups,
}

impl Finder<'_> {
    /// The factors of an `f32` multiplication, in both orders.
    fn factors(&self, id: NodeId) -> impl Iterator<Item = [NodeId; 2]> {
        let Node { dtype, step, args } = self.kernel.node(id);
        let is_product = *dtype == DType::F32 && *step == Step::Op(Primitive::Mul);
        is_product.then(|| [[args[0], args[1]], [args[1], args[0]]]).into_iter().flatten()
    }

    fn stored(&self, id: NodeId) -> Option<Stored> {
        let node = self.kernel.node(id);
        let is_widening = node.step == Step::Cast(Conversion::default_for(DType::F32));
        let narrow = if is_widening { self.kernel.node(node.args[0]) } else { node };
        let &Node { step: Step::Input(track), dtype, .. } = narrow else { return None };
        is_plain(&self.groups.maps[track]).then_some(Stored { track, dtype })
    }

    /// A track's stride and block along the rows.
    fn along(&self, track: usize) -> (isize, usize) {
        let columns = self.plan.shape.len() - 1;
        (self.plan.tracks[track].strides[columns], self.groups.maps[track].blocks[columns])
    }

    /// An input whose rows are contiguous, and start on a byte.
    fn contiguous(&self, id: NodeId) -> Option<Stored> {
        self.stored(id).filter(|&Stored { track, dtype }| {
            let (own, outer) = (&self.plan.tracks[track], self.plan.shape.len() - 1);
            let is_even = || own.offset.is_multiple_of(2) && own.strides[..outer].iter().all(|stride| stride % 2 == 0);
            is_element(dtype)
                && own.bits == dtype.packed_bits()
                && self.along(track) == (1, 1)
                && (own.bits > 4 || is_even())
        })
    }

    /// With the length of the blocks that share one.
    fn scale(&self, id: NodeId) -> Option<(Source, usize)> {
        if let Step::Scalar(number) = self.kernel.node(id).step {
            return Some((Source::Scalar(number), WHOLE));
        }
        let stored = self.stored(id).filter(|stored| is_scale(stored.dtype))?;
        let (stride, block) = self.along(stored.track);
        let block = if stride == 0 || block >= self.plan.matrix()[1] { WHOLE } else { block };
        (block.is_power_of_two() && block >= RUN).then_some((Source::Stored(stored), block))
    }

    /// A matrix times at most so many scales, with those and their block.
    fn scaled(&self, id: NodeId, most: usize) -> Option<(Stored, SmallVec<[Source; 2]>, usize)> {
        if let Some(matrix) = self.contiguous(id) {
            return Some((matrix, SmallVec::new(), WHOLE));
        }
        self.factors(id).find_map(|[values, scale]| {
            let (scale, block) = self.scale(scale)?;
            let (matrix, mut scales, first_block) = self.scaled(values, most.checked_sub(1)?)?;
            let fits = matrix.dtype.bits() <= 8 && (scales.is_empty() || block == WHOLE);
            scales.push(scale);
            fits.then_some((matrix, scales, block.min(first_block)))
        })
    }

    /// Where either factor could be the vector, it is the one that serves more rows.
    fn product(&self, id: NodeId) -> Option<Product> {
        let shape = &self.plan.shape;
        let candidates = self.factors(id).filter_map(|[matrix, vector]| {
            let vector = self.contiguous(vector).filter(|vector| vector.dtype.bits() >= 16)?;
            let shared = (0..shape.len() - 1).filter(|&axis| self.plan.tracks[vector.track].strides[axis] == 0);
            let axis = shared.max_by_key(|&axis| shape[axis]).filter(|&axis| shape[axis] >= FRONTS)?;
            let (matrix, scales, block) = self.scaled(matrix, 2)?;
            Some(Product { matrix, scales, block, vector, axis })
        });
        candidates.max_by_key(|product| shape[product.axis])
    }
}
