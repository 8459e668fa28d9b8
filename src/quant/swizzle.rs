//! Scales in cuBLASLt's order: a matrix with a column for each block, padded to whole tiles.

use crate::dtype::DType;
use crate::error::Result;
use crate::layout::{Dims, Layout};
use crate::plan::Swizzle;
use crate::program::Placement;

/// What is padded to whole tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Padding {
    Tensor,
    /// Each matrix of the last two axes.
    Matrix,
}

impl Padding {
    /// For scales of this plain shape, with columns along `axis`: each axis's step in rows, and the rows in all.
    fn rows(self, counts: &[usize], axis: usize) -> (Dims<usize>, usize) {
        let (mut steps, mut rows) = (Dims::from_elem(0, counts.len()), 1usize);
        for other in (0..counts.len()).rev().filter(|&other| other != axis) {
            steps[other] = rows;
            rows = rows.saturating_mul(counts[other]);
            if self == Self::Matrix && other + 2 >= counts.len() {
                rows = rows.next_multiple_of(Swizzle::TILE[0]);
            }
        }
        (steps, rows)
    }

    /// The shape in which scales of this plain shape are stored.
    pub fn stored_shape(self, counts: &[usize], axis: usize) -> Vec<usize> {
        let [height, width] = Swizzle::TILE;
        vec![self.rows(counts, axis).1.div_ceil(height), counts[axis].div_ceil(width), 32, 4, 4]
    }

    /// Where each scale of this plain shape lies in `scales`, which has the stored one.
    pub fn placement(self, counts: &[usize], axis: usize, dtype: DType, scales: &Layout) -> Result<Placement> {
        let pitch = counts[axis].next_power_of_two();
        let step = |rows: &usize| rows.saturating_mul(pitch).min(isize::MAX as usize) as isize;
        let mut steps: Dims<_> = self.rows(counts, axis).0.iter().map(step).collect();
        steps[axis] = 1;
        let strides = std::array::from_fn(|axis| scales.strides()[axis]);
        let swizzle = Swizzle { shift: pitch.ilog2(), offset: scales.offset(), strides };
        let layout = Layout::strided(counts, &steps, 0, usize::MAX)?;
        Ok(Placement { swizzle: Some(swizzle), ..Placement::packed(dtype, layout) })
    }
}
