//! Views: new layouts over the same elements, or over some of them.

use super::order::check_permutation;
use super::{Dims, Layout, element_count, shape_error};
use crate::error::Result;
use std::ops::{Bound, Range, RangeBounds};

impl Layout {
    fn check_axis(&self, action: &'static str, axis: usize) -> Result<usize> {
        let missing = || shape_error(action, &self.shape, format!("it has no axis {axis}"));
        self.shape.get(axis).copied().ok_or_else(missing)
    }

    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        self.check_axis("transpose", first.max(second))?;
        let mut view = self.clone();
        view.shape.swap(first, second);
        view.strides.swap(first, second);
        Ok(view)
    }

    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        check_permutation("permute", &self.shape, axes)?;
        let (shape, strides) = axes.iter().map(|&axis| (self.shape[axis], self.strides[axis])).unzip();
        Ok(Self { shape, strides, offset: self.offset })
    }

    /// Every `step`th index of `range`; from its end if `step` is negative.
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>, step: isize) -> Result<Self> {
        let len = self.check_axis("slice", axis)?;
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        if start > end || end > len {
            return Err(shape_error("slice", &self.shape, format!("{start}..{end} is not within axis {axis}")));
        }
        if step == 0 {
            return Err(shape_error("slice", &self.shape, "the step is 0"));
        }
        let mut view = self.clone();
        view.shape[axis] = (end - start).div_ceil(step.unsigned_abs());
        if !view.is_empty() {
            let first = if step > 0 { start } else { end - 1 };
            view.offset = view.offset.wrapping_add_signed(first as isize * self.strides[axis]);
            if view.shape[axis] > 1 {
                view.strides[axis] *= step;
            }
        }
        Ok(view)
    }

    /// The block that spans one range of indices on each axis.
    pub fn window(&self, ranges: &[Range<usize>]) -> Result<Self> {
        (0..).zip(ranges).try_fold(self.clone(), |view, (axis, range)| view.slice(axis, range.clone(), 1))
    }

    /// Cuts a range of a dense layout's addresses into windows, at most two for each axis.
    pub fn windows_over(&self, addresses: Range<usize>) -> Vec<Vec<Range<usize>>> {
        let (order, mut windows) = (self.axis_order(), Vec::new());
        let (mut at, end) = (addresses.start - self.offset, addresses.end - self.offset);
        while at < end {
            let mut window: Vec<_> = self.shape.iter().map(|&len| 0..len).collect();
            let mut taken = 1;
            for &axis in order.iter().filter(|&&axis| self.shape[axis] > 1) {
                let (len, stride) = (self.shape[axis], self.strides[axis] as usize);
                let index = at / stride % len;
                let whole_steps = if at.is_multiple_of(stride) { ((end - at) / stride).min(len - index) } else { 0 };
                window[axis] = index..index + whole_steps.max(1);
                if whole_steps > 0 {
                    taken = whole_steps * stride;
                    break;
                }
            }
            windows.push(window);
            at += taken;
        }
        windows
    }

    /// The same view with each repeating axis cut to length 1.
    pub fn without_repeats(&self) -> Self {
        let shape = self.axes().map(|(len, stride)| if stride == 0 { len.min(1) } else { len }).collect();
        Self { shape, ..self.clone() }
    }

    /// NumPy's rule: axes match from the last one, and an axis of length 1 repeats.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        element_count(shape)?;
        let refusal = || shape_error("broadcast", &self.shape, format!("it does not fit {shape:?}"));
        let added = shape.len().checked_sub(self.rank()).ok_or_else(refusal)?;
        let mut strides = Dims::from_elem(0, added);
        for ((len, stride), &wanted) in self.axes().zip(&shape[added..]) {
            strides.push(match len {
                _ if len == wanted => stride,
                1 => 0,
                _ => return Err(refusal()),
            });
        }
        Ok(Self { shape: shape.into(), strides, offset: self.offset })
    }

    pub fn squeeze(&self, axis: usize) -> Result<Self> {
        if self.check_axis("squeeze", axis)? != 1 {
            return Err(shape_error("squeeze", &self.shape, format!("axis {axis} does not have length 1")));
        }
        let mut view = self.clone();
        view.shape.remove(axis);
        view.strides.remove(axis);
        Ok(view)
    }

    pub fn unsqueeze(&self, axis: usize) -> Result<Self> {
        if axis > self.rank() {
            return Err(shape_error("unsqueeze", &self.shape, format!("axis {axis} is past its end")));
        }
        // Any stride would do; this one keeps a row-major tensor's strides row-major.
        let stride = self.axes().nth(axis).map_or(1, |(len, stride)| stride.saturating_mul(len.max(1) as isize));
        let mut view = self.clone();
        view.shape.insert(axis, 1);
        view.strides.insert(axis, stride);
        element_count(&view.shape)?;
        Ok(view)
    }
}
