//! The shapes that a launch plans for when it is bound. Axes with the same range are taken to have the same length.

use super::case::Signature;
use super::operand::Expected;
use crate::layout::{Dim, Dims};
use crate::program::counts;
use std::cmp::Reverse;

/// Each takes about 10 µs and 1 KiB. At larger sizes than these, a kernel hides the host's time anyway.
pub(super) const MAX_PLANNED: usize = 1 << 14;

/// The ranges that the operands' lengths follow from, the longest first.
pub(super) struct Ranges(Vec<Dim>);

fn count(range: Dim) -> usize {
    (range.max() - range.min()).saturating_add(1)
}

impl Ranges {
    /// The inputs' ranges, or the outputs' if the inputs have none.
    pub fn of(signature: &Signature) -> Self {
        let of = |operands: &[Expected]| -> Vec<Dim> {
            operands.iter().flat_map(|operand| operand.spec.dims()).copied().filter(|&dim| count(dim) > 1).collect()
        };
        let (inputs, outputs) = signature.operands.split_at(signature.inputs);
        let mut ranges = Some(of(inputs)).filter(|ranges| !ranges.is_empty()).unwrap_or_else(|| of(outputs));
        ranges.sort_unstable_by_key(|&range| (Reverse(count(range)), range.min()));
        ranges.dedup();
        Self(ranges)
    }

    /// The longest lengths, and then each half of those down to the shortest.
    pub fn halvings(&self) -> impl Iterator<Item = Dims<usize>> {
        let steps = self.0.iter().map(|range| range.max().ilog2() + 1).max().unwrap_or(1);
        (0..steps).map(|step| self.0.iter().map(|range| (range.max() >> step).max(range.min())).collect())
    }

    /// Every choice of lengths, or [`MAX_PLANNED`] of the shortest.
    pub fn shortest(&self) -> impl Iterator<Item = Dims<usize>> {
        let (mut counts, mut left) = (Dims::from_elem(1, self.0.len()), MAX_PLANNED);
        for (index, &range) in self.0.iter().enumerate().rev() {
            let even_share = (left as f64).powf(1.0 / (index + 1) as f64).round() as usize;
            counts[index] = count(range).min(even_share);
            left = (left / counts[index]).max(1);
        }
        (0..counts.iter().product()).map(move |mut choice: usize| {
            let mut next = |count: usize| {
                let digit = choice % count;
                choice /= count;
                digit
            };
            self.0.iter().zip(&counts).map(|(range, &count)| range.min() + next(count)).collect()
        })
    }

    /// Writes the key of aligned operands at these lengths. An output's axis with another range has the result's length.
    pub fn describe_in(&self, key: &mut [usize], signature: &Signature, lens: &[usize]) {
        let chosen = |dim: &Dim| self.0.iter().position(|range| range == dim).map(|index| lens[index]);
        let (inputs, outputs) = signature.operands.split_at(signature.inputs);
        for operand in &signature.operands {
            let shape: Dims<_> = operand.spec.dims().iter().map(|dim| chosen(dim).unwrap_or(dim.max())).collect();
            operand.describe_in(key, &shape);
        }
        let is_free = |dim: &Dim| count(*dim) > 1 && chosen(dim).is_none();
        if !outputs.iter().flat_map(|output| output.spec.dims()).any(is_free) {
            return;
        }
        let described =
            |input: &Expected| (input.spec.dtype(), input.shape_in(key).iter().map(|&len| len.into()).collect());
        let [sources, targets] = [inputs, outputs].map(|operands| operands.iter().map(described).collect::<Vec<_>>());
        let sources = signature.program.with_olds(&sources, Some(&targets)).unwrap_or_default();
        let results = signature.program.output_extents(sources.iter().cloned()).unwrap_or_default();
        for (output, result) in outputs.iter().zip(results) {
            let mut shape = output.shape_in(key);
            let axes = shape.iter_mut().zip(output.spec.dims()).rev().zip(counts(&result).into_iter().rev());
            axes.filter(|((_, dim), own)| is_free(dim) && dim.allows(*own)).for_each(|((len, _), own)| *len = own);
            output.describe_in(key, &shape);
        }
    }
}
