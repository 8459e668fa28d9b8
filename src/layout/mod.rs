//! Shapes and strides. Every check on bounds, overflow and overlap is in this file.

mod order;
mod reshape;
mod spec;
mod view;

pub use order::Order;
pub use reshape::INFER;
pub use spec::{Dim, TensorSpec};

use crate::error::{Error, Result};
use smallvec::SmallVec;
use std::ops::Range;

/// The most axes that a tensor can have.
pub(crate) const MAX_RANK: usize = 32;

/// One value per axis, on the stack for usual ranks.
pub(crate) type Dims<T> = SmallVec<[T; 5]>;

/// Where each element of a tensor lies in its buffer, counted in elements.
///
/// The element count fits an `isize`, and so does the address of every element, which is not negative.
/// The stride of an axis of length 1 is arbitrary, as are all strides and the offset when there are no elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    shape: Dims<usize>,
    strides: Dims<isize>,
    offset: usize,
}

impl Layout {
    /// Checks raw strides against a buffer of `capacity` elements.
    pub fn strided(shape: &[usize], strides: &[isize], offset: usize, capacity: usize) -> Result<Self> {
        let layout = Self { shape: shape.into(), strides: strides.into(), offset };
        if shape.len() != strides.len() {
            return Err(layout.invalid(format!("has {} axes but {} strides", shape.len(), strides.len())));
        }
        if element_count(shape)? > 0 {
            let (first, last) = layout.reach();
            if first < 0 || last >= capacity.min(isize::MAX as usize) as i128 {
                return Err(layout.invalid(format!("reaches elements {first} to {last} of a buffer of {capacity}")));
            }
        }
        Ok(layout)
    }

    /// Checks raw strides and places their lowest address at 0.
    pub fn spanning(shape: &[usize], strides: &[isize]) -> Result<Self> {
        let is_empty = element_count(shape)? == 0;
        let lowest =
            if is_empty { 0 } else { Self { shape: shape.into(), strides: strides.into(), offset: 0 }.reach().0 };
        Self::strided(shape, strides, usize::try_from(-lowest).unwrap_or(usize::MAX), usize::MAX)
    }

    /// All of a buffer of `len` elements, as one axis.
    pub fn flat(len: usize) -> Self {
        Self { shape: Dims::from_elem(len, 1), strides: Dims::from_elem(1, 1), offset: 0 }
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The length and stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The lowest and highest address. A checked element count keeps these sums within an `i128`.
    fn reach(&self) -> (i128, i128) {
        self.axes().fold((self.offset as i128, self.offset as i128), |(first, last), (len, stride)| {
            let distance = (len as i128 - 1) * stride as i128;
            (first + distance.min(0), last + distance.max(0))
        })
    }

    /// From the lowest address to just past the highest.
    pub fn span(&self) -> Range<usize> {
        if self.is_empty() {
            return 0..0;
        }
        let (first, last) = self.reach();
        first as usize..last as usize + 1
    }

    /// The same elements in a buffer that starts `distance` elements later.
    pub fn rebased(&self, distance: usize) -> Self {
        Self { offset: self.offset - distance, ..self.clone() }
    }

    /// Whether each axis steps past all that the faster ones span, so that no two elements share an address.
    fn is_nested(&self) -> bool {
        let mut axes: Dims<_> = self.axes().filter(|&(len, _)| len > 1).collect();
        axes.sort_unstable_by_key(|&(_, stride)| stride.unsigned_abs());
        let step = |inner: usize, &(len, stride): &(usize, isize)| {
            (stride.unsigned_abs() > inner).then(|| inner + (len - 1) * stride.unsigned_abs())
        };
        self.is_empty() || axes.iter().try_fold(0, step).is_some()
    }

    /// Whether addresses rise in row-major order.
    pub fn ascends(&self) -> bool {
        let step =
            |inner: isize, (len, stride): (usize, isize)| (stride > inner).then(|| inner + (len as isize - 1) * stride);
        self.is_empty() || self.axes().rev().filter(|&(len, _)| len > 1).try_fold(0, step).is_some()
    }

    /// Whether, as 4-bit elements, they share no byte with any other.
    pub fn has_whole_pairs(&self) -> bool {
        let mut odd = self.axes().filter(|&(len, stride)| len > 1 && stride % 2 != 0);
        let span = self.span();
        match (odd.next(), odd.next()) {
            _ if span.len() == self.len() && self.is_nested() => (span.start | span.end).is_multiple_of(2),
            (Some((len, 1 | -1)), None) => (span.start | len).is_multiple_of(2),
            _ => false,
        }
    }

    /// Refuses a destination that could overlap itself.
    pub fn check_writable(&self) -> Result<()> {
        if self.is_nested() {
            return Ok(());
        }
        Err(self.invalid("cannot be written: its axes overlap or interleave".into()))
    }

    /// Whether the elements fill their span in some axis order, with no negative stride.
    pub fn is_dense(&self) -> bool {
        self.is_nested() && self.span().len() == self.len() && (self.is_empty() || self.span().start == self.offset)
    }

    /// Whether two layouts of one shape give each element the same distance from their offset.
    pub fn steps_like(&self, other: &Self) -> bool {
        self.is_empty() || self.axes().zip(other.strides()).all(|((len, own), &theirs)| len == 1 || own == theirs)
    }

    fn invalid(&self, reason: String) -> Error {
        Error::View { shape: self.shape.to_vec(), strides: self.strides.to_vec(), offset: self.offset, reason }
    }
}

pub(crate) fn shape_error(action: &'static str, shape: &[usize], reason: impl Into<String>) -> Error {
    Error::Shape { action, shape: shape.to_vec(), reason: reason.into() }
}

/// Checks a shape. Axes of length 0 do not excuse the others, whose product becomes a stride.
pub(crate) fn element_count(shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_RANK {
        return Err(shape_error("use", shape, format!("it has more than {MAX_RANK} axes")));
    }
    match shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len.max(1))) {
        Some(count) if count <= isize::MAX as usize => Ok(if shape.contains(&0) { 0 } else { count }),
        _ => Err(shape_error("use", shape, "its element count overflows")),
    }
}
