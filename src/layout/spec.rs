//! A tensor described without its data.

use super::{Dims, Layout, Order, shape_error};
use crate::dtype::DType;
use crate::error::{List, Result};
use std::{fmt, ops::RangeInclusive};

/// The length of an axis: fixed, or anything from a minimum to a maximum.
///
/// Made from a `usize` or from `min..=max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dim {
    min: usize,
    max: usize,
}

impl Dim {
    /// The shortest length.
    pub fn min(self) -> usize {
        self.min
    }

    /// The longest length.
    pub fn max(self) -> usize {
        self.max
    }

    pub(crate) fn allows(self, len: usize) -> bool {
        (self.min..=self.max).contains(&len)
    }

    /// The smallest range that holds every length to which the two can broadcast.
    pub(crate) fn broadcast(self, other: Self) -> Option<Self> {
        let common = Self { min: self.min.max(other.min), max: self.max.min(other.max) };
        let outcomes = [(common.min <= common.max, common), (self.allows(1), other), (other.allows(1), self)];
        let possible = outcomes.into_iter().filter_map(|(is_possible, dim)| is_possible.then_some(dim));
        possible.reduce(|a, b| Self { min: a.min.min(b.min), max: a.max.max(b.max) })
    }
}

impl From<usize> for Dim {
    fn from(len: usize) -> Self {
        Self { min: len, max: len }
    }
}

impl From<RangeInclusive<usize>> for Dim {
    fn from(range: RangeInclusive<usize>) -> Self {
        Self { min: *range.start(), max: *range.end() }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.min == self.max { write!(f, "{}", self.min) } else { write!(f, "{}..={}", self.min, self.max) }
    }
}

/// A tensor's type, dimensions and strides, without data: what a [`Program`](crate::Program) infers from and prepares for.
///
/// ```
/// # use castiron::{DType, Order, TensorSpec};
/// let spec = TensorSpec::new(DType::F32, [1..=64, 768..=768])?.with_order(Order::ColumnMajor)?;
/// assert_eq!(spec.to_string(), "f32[1..=64, 768] strides [1, 64]");
/// # Ok::<(), castiron::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    dtype: DType,
    /// The room that an element takes, which for a 4-bit type is 8 in a caller's buffer.
    stored_bits: u32,
    dims: Dims<Dim>,
    /// The layout when every axis is at its longest.
    largest: Layout,
    /// The strides hold at every size. Otherwise the tensor is dense at every size.
    has_fixed_strides: bool,
}

impl TensorSpec {
    /// Describes a row-major tensor.
    pub fn new(dtype: DType, dims: impl IntoIterator<Item: Into<Dim>>) -> Result<Self> {
        let dims: Dims<Dim> = dims.into_iter().map(Into::into).collect();
        let longest: Dims<usize> = dims.iter().map(|dim| dim.max).collect();
        if let Some(dim) = dims.iter().find(|dim| dim.min > dim.max) {
            return Err(shape_error("describe", &longest, format!("the range {dim} is empty")));
        }
        Ok(Self::dense(dtype, dims, Layout::row_major(&longest)?))
    }

    pub(crate) fn dense(dtype: DType, dims: Dims<Dim>, largest: Layout) -> Self {
        Self { dtype, stored_bits: dtype.packed_bits(), dims, largest, has_fixed_strides: false }
    }

    pub(crate) fn of(dtype: DType, stored_bits: u32, layout: &Layout) -> Self {
        let dims = layout.shape().iter().map(|&len| len.into()).collect();
        let largest = layout.rebased(if layout.is_empty() { layout.offset() } else { layout.span().start });
        Self { dtype, stored_bits, dims, largest, has_fixed_strides: !layout.is_dense() }
    }

    /// The same tensor, dense in another axis order.
    pub fn with_order(self, order: Order<'_>) -> Result<Self> {
        let largest = Layout::of_result(self.largest.shape(), order, std::slice::from_ref(&self.largest))?;
        Ok(Self { largest, has_fixed_strides: false, ..self })
    }

    /// The same tensor with strides, in elements, that do not change with its size.
    pub fn with_strides(self, strides: impl AsRef<[isize]>) -> Result<Self> {
        let largest = Layout::spanning(self.largest.shape(), strides.as_ref())?;
        Ok(Self { largest, has_fixed_strides: true, ..self })
    }

    /// The same tensor with another length, or a range of them, on one axis. It stays dense, or keeps its strides.
    pub fn with_dim(self, axis: usize, dim: impl Into<Dim>) -> Result<Self> {
        let mut dims = self.dims.clone();
        let missing = || shape_error("describe", self.largest.shape(), format!("it has no axis {axis}"));
        *dims.get_mut(axis).ok_or_else(missing)? = dim.into();
        let Self { dims, largest, .. } = Self::new(self.dtype, dims)?;
        Ok(Self { dims, largest: self.layout_at(largest.shape())?, ..self })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn dims(&self) -> &[Dim] {
        &self.dims
    }

    /// The strides, in elements, when every axis is at its longest.
    pub fn strides(&self) -> &[isize] {
        self.largest.strides()
    }

    pub(crate) fn stored_bits(&self) -> u32 {
        self.stored_bits
    }

    pub(crate) fn has_fixed_strides(&self) -> bool {
        self.has_fixed_strides
    }

    /// From the slowest to the fastest.
    pub(crate) fn axis_order(&self) -> Dims<usize> {
        self.largest.axis_order()
    }

    /// The layout at one of the shapes described.
    pub(crate) fn layout_at(&self, shape: &[usize]) -> Result<Layout> {
        match shape == self.largest.shape() {
            true => Ok(self.largest.clone()),
            false if self.has_fixed_strides => Layout::spanning(shape, self.strides()),
            false => Layout::dense(shape, Order::Axes(&self.largest.axis_order())),
        }
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}] strides {:?}", self.dtype, List(self.dims()), self.strides())
    }
}
