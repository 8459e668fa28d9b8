//! The shape of a value that may hold one element for each block of an axis.

use crate::layout::{Dim, Dims};
use crate::plan::{Grouping, WHOLE, common_divisor};
use std::fmt;

/// An axis of `len` indices, of which each `block` neighbours share an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub len: Dim,
    pub block: usize,
}

pub(crate) type Extents = Dims<Extent>;

impl<T: Into<Dim>> From<T> for Extent {
    fn from(len: T) -> Self {
        Self { len: len.into(), block: 1 }
    }
}

impl Extent {
    /// How many elements are stored.
    pub fn stored(self) -> Dim {
        match self.block {
            1 => self.len,
            block => (self.len.min().div_ceil(block)..=self.len.max().div_ceil(block)).into(),
        }
    }

    /// The most elements that are stored.
    pub fn count(self) -> usize {
        self.stored().max()
    }

    /// Whether the two store their elements for the same indices.
    pub fn matches(self, other: Self) -> bool {
        self.count() == other.count() && (self.block == other.block || self.count() <= 1)
    }

    fn broadcast(self, other: Self) -> Option<Self> {
        let block = match (self.count() == 1, other.count() == 1) {
            (true, true) => self.block.max(other.block),
            (true, false) => other.block,
            (false, true) => self.block,
            (false, false) => common_divisor(self.block, other.block),
        };
        Some(Self { len: self.len.broadcast(other.len)?, block })
    }
}

/// By NumPy's rule, on the indices.
pub(super) fn broadcast(a: &[Extent], b: &[Extent]) -> Option<Extents> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let (leading, shared) = long.split_at(long.len() - short.len());
    leading.iter().map(|&axis| Some(axis)).chain(shared.iter().zip(short).map(|(a, &b)| a.broadcast(b))).collect()
}

/// One element for each group of the stored ones.
pub(super) fn reduced(extents: &[Extent], grouping: &Grouping) -> Extents {
    let reduce = |(axis, &Extent { len, block }): (usize, &Extent)| match grouping.sides {
        None if grouping.axes.contains(&axis) => 1.into(),
        _ => Extent { len, block: block.saturating_mul(grouping.side(axis)).min(WHOLE) },
    };
    extents.iter().enumerate().map(reduce).collect()
}

/// The elements of one group of whole axes.
pub(super) fn one_group(extents: &[Extent], grouping: &Grouping) -> Extents {
    (0..).zip(extents).map(|(axis, &extent)| if grouping.axes.contains(&axis) { extent } else { 1.into() }).collect()
}

/// Each element stands for a group, of which the last may be short. `None` if an axis that is one group has more.
pub(super) fn repeated(extents: &[Extent], grouping: &Grouping) -> Option<Extents> {
    let repeat = |(axis, &extent): (usize, &Extent)| match (grouping.sides, grouping.side(axis)) {
        (_, 1) => Some(extent),
        (None, block) => extent.len.allows(1).then_some(Extent { len: 1.into(), block }),
        (Some(_), block) => {
            let least =
                extent.len.min().checked_sub(1).map_or(Some(0), |whole| whole.checked_mul(block)?.checked_add(1))?;
            Some(Extent { len: (least..=extent.len.max().saturating_mul(block)).into(), block })
        }
    };
    extents.iter().enumerate().map(repeat).collect()
}

/// The axes of the indices take the place of the one that they index.
pub(super) fn indexed<T: Copy>(table: &[T], axis: usize, indices: &[T]) -> Dims<T> {
    table[..axis].iter().chain(indices).chain(&table[axis + 1..]).copied().collect()
}

/// The shape in which it is stored, at its largest.
pub(crate) fn counts(extents: &[Extent]) -> Dims<usize> {
    extents.iter().map(|extent| extent.count()).collect()
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.block {
            1 | WHOLE => write!(f, "{}", self.stored()),
            block => write!(f, "{} blocks of {block}", self.stored()),
        }
    }
}
