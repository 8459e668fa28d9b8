//! Dense layouts, and the axis order that a result takes.

use super::{Dims, Layout, element_count, shape_error};
use crate::error::Result;
use std::cmp::Reverse;

/// The order in which a dense tensor's axes lie in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order<'a> {
    /// The source's own order, which makes the cheapest loop.
    #[default]
    Keep,
    /// The last axis is the fastest.
    RowMajor,
    /// The first axis is the fastest.
    ColumnMajor,
    /// These axes, from slowest to fastest. `[0, 2, 3, 1]` stores an NCHW tensor channels-last.
    Axes(&'a [usize]),
}

impl Layout {
    pub fn row_major(shape: &[usize]) -> Result<Self> {
        Self::dense(shape, Order::RowMajor)
    }

    /// The row-major layout that covers a buffer of `len` elements exactly.
    pub fn filling(shape: &[usize], len: usize) -> Result<Self> {
        match element_count(shape)? {
            count if count == len => Self::row_major(shape),
            count => {
                Err(shape_error("make a tensor of", shape, format!("it has {count} elements but the buffer has {len}")))
            }
        }
    }

    /// With no source to follow, `Order::Keep` is row-major.
    pub fn dense(shape: &[usize], order: Order<'_>) -> Result<Self> {
        element_count(shape)?;
        let axes: Dims<usize> = match order {
            Order::Keep | Order::RowMajor => (0..shape.len()).collect(),
            Order::ColumnMajor => (0..shape.len()).rev().collect(),
            Order::Axes(axes) => check_permutation("order the axes of", shape, axes)?.into(),
        };
        let (mut strides, mut stride) = (Dims::from_elem(0, shape.len()), 1);
        for &axis in axes.iter().rev() {
            strides[axis] = stride as isize;
            stride *= shape[axis].max(1);
        }
        Ok(Self { shape: shape.into(), strides, offset: 0 })
    }

    /// The dense layout of a result whose `sources` are already broadcast to its shape.
    ///
    /// `Order::Keep` follows the first of the sources that vary along the most axes.
    pub fn of_result(shape: &[usize], order: Order<'_>, sources: &[Self]) -> Result<Self> {
        match sources.iter().min_by_key(|source| Reverse(source.varying_axes().count())) {
            Some(source) if order == Order::Keep && source.is_dense() && !source.is_empty() => {
                Ok(source.rebased(source.offset))
            }
            Some(source) if order == Order::Keep => Self::dense(shape, Order::Axes(&source.axis_order())),
            _ => Self::dense(shape, order),
        }
    }

    fn varying_axes(&self) -> impl Iterator<Item = usize> {
        (0..self.rank()).filter(|&axis| self.shape[axis] > 1 && self.strides[axis] != 0)
    }

    /// The axes from slowest to fastest. Those that address nothing keep their place.
    pub fn axis_order(&self) -> Dims<usize> {
        let mut sorted: Dims<usize> = self.varying_axes().collect();
        sorted.sort_by_key(|&axis| Reverse(self.strides[axis].unsigned_abs()));
        let mut order: Dims<usize> = (0..self.rank()).collect();
        for (place, axis) in self.varying_axes().zip(sorted) {
            order[place] = axis;
        }
        order
    }

    /// Whether the elements fill their span in this order; in any order, for `Order::Keep`.
    pub fn is_in(&self, order: Order<'_>) -> Result<bool> {
        Ok(if order == Order::Keep { self.is_dense() } else { self.steps_like(&Self::dense(&self.shape, order)?) })
    }
}

pub(super) fn check_permutation<'a>(action: &'static str, shape: &[usize], axes: &'a [usize]) -> Result<&'a [usize]> {
    if axes.len() == shape.len() && (0..shape.len()).all(|axis| axes.contains(&axis)) {
        return Ok(axes);
    }
    Err(shape_error(action, shape, format!("{axes:?} does not name each of its {} axes once", shape.len())))
}
