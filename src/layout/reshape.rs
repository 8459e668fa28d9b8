//! The same elements under another shape.

use super::{Dims, Layout, Order, element_count, shape_error};
use crate::error::Result;

/// Stands for the one dimension of a new shape that `reshape` works out from the others.
pub const INFER: usize = usize::MAX;

impl Layout {
    /// Fills in `INFER` and checks the element count.
    pub fn resolve_shape(&self, wanted: &[usize]) -> Result<Dims<usize>> {
        let refusal = |reason: &str| {
            let names = wanted.iter().map(|&len| if len == INFER { "INFER".into() } else { len.to_string() });
            shape_error("reshape", &self.shape, format!("[{}] {reason}", crate::error::List(names)))
        };
        let mut shape: Dims<usize> = wanted.iter().map(|&len| if len == INFER { 1 } else { len }).collect();
        let known = element_count(&shape)?;
        match (wanted.iter().position(|&len| len == INFER), wanted.iter().rposition(|&len| len == INFER)) {
            (first, last) if first != last => return Err(refusal("has more than one dimension to infer")),
            (Some(_), _) if known == 0 => return Err(refusal("has no elements, so nothing can be inferred")),
            (Some(axis), _) => shape[axis] = self.len() / known,
            (None, _) => {}
        }
        if element_count(&shape)? != self.len() {
            return Err(refusal(&format!("cannot hold exactly its {} elements", self.len())));
        }
        Ok(shape)
    }

    /// The view with a resolved `shape`, if the strides allow one. `order` is the order in which elements are counted.
    pub fn reshaped(&self, shape: &[usize], order: Order<'_>) -> Result<Option<Self>> {
        let reversed = |layout: &Self| Self {
            shape: layout.shape.iter().rev().copied().collect(),
            strides: layout.strides.iter().rev().copied().collect(),
            offset: layout.offset,
        };
        let dense = Self { offset: self.offset, ..Self::dense(shape, order)? };
        match order {
            Order::RowMajor | Order::ColumnMajor if self.len() <= 1 => Ok(Some(dense)),
            Order::RowMajor => Ok(self.regrouped(shape)),
            Order::ColumnMajor => Ok(reversed(self).regrouped(&reversed(&dense).shape).as_ref().map(reversed)),
            _ => Err(shape_error("reshape", &self.shape, "elements are counted row-major or column-major")),
        }
    }

    /// Carves the new axes, fastest first, out of runs of old axes that step evenly.
    fn regrouped(&self, shape: &[usize]) -> Option<Self> {
        let mut old = self.axes().rev().filter(|&(len, _)| len > 1);
        let mut strides = Dims::from_elem(0, shape.len());
        let (mut run, mut stride) = (1usize, 1isize);
        for (axis, &wanted) in shape.iter().enumerate().rev() {
            while !run.is_multiple_of(wanted) {
                let (len, next) = old.next()?;
                if run == 1 {
                    stride = next;
                } else if stride.checked_mul(run as isize) != Some(next) {
                    return None;
                }
                run *= len;
            }
            strides[axis] = stride;
            (run, stride) = (run / wanted, stride.saturating_mul(wanted as isize));
        }
        Some(Self { shape: shape.into(), strides, offset: self.offset })
    }
}
