//! How a quantiser loops: any tensor as a stack of matrices, each cut into groups that share a scale.

use crate::layout::Dims;
use smallvec::{SmallVec, smallvec};

/// The tracks of the outputs. The kernel's inputs start at `SOURCES`, and its positions follow them.
pub(crate) const ELEMENTS: usize = 0;
pub(crate) const SCALES: usize = 1;
pub(crate) const TRANSPOSED: usize = 2;
pub(crate) const SOURCES: usize = 3;

type PerTrack<T> = SmallVec<[T; 6]>;

/// An operand's addresses, in elements. The scales' strides are from one group to the next.
#[derive(Clone, Copy, Default)]
pub(crate) struct Track<'a> {
    /// 0 if it has no memory.
    pub bits: u32,
    pub offset: usize,
    /// One for each of the tensor's axes, or none if it never moves.
    pub strides: &'a [isize],
}

#[derive(Clone, Debug)]
pub(crate) struct Axis {
    pub len: usize,
    /// How many indices share a scale.
    pub group: usize,
    pub strides: PerTrack<isize>,
}

impl Axis {
    /// How far a track moves over a whole number of groups, which `len` indices make up.
    pub fn distance(&self, track: usize, len: usize) -> isize {
        ((if track == SCALES { len / self.group } else { len }) as isize).wrapping_mul(self.strides[track])
    }

    /// Takes in a slower axis if every track runs straight on into it.
    fn absorbs(&mut self, slower: &Self) -> bool {
        let continues = |track| self.distance(track, self.len) == slower.strides[track];
        let absorbs = self.len.is_multiple_of(self.group) && (0..self.strides.len()).all(continues);
        if absorbs {
            self.len *= slower.len;
        }
        absorbs
    }
}

/// Scales in cuBLASLt's order. Their track then counts the rows of their matrix, and does not move along the columns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Swizzle {
    pub start: usize,
    pub bytes: usize,
    pub tiles_across: usize,
    pub is_padded: bool,
}

impl Swizzle {
    /// The rows and columns of a tile.
    pub const TILE: [usize; 2] = [128, 4];

    pub fn address(&self, row: usize, column: usize) -> usize {
        self.start
            + (row / 128 * self.tiles_across + column / 4) * 512
            + row % 32 * 16
            + row % 128 / 32 * 4
            + column % 4
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Grouping {
    pub columns: Axis,
    pub rows: Axis,
    /// The first source's fastest first. None is shorter than 2, and none has groups.
    pub outer: Vec<Axis>,
    pub bits: PerTrack<u32>,
    pub offsets: PerTrack<usize>,
    pub swizzle: Option<Swizzle>,
}

impl Grouping {
    /// `pinned` names the axes that must be the columns and then the rows, each with its group. The others are merged
    /// where the strides allow, and fill the places that are left.
    pub fn new(shape: &[usize], tracks: &[Track<'_>], pinned: &[(usize, usize)], swizzle: Option<Swizzle>) -> Self {
        let stride = |track: &Track<'_>, axis: usize| track.strides.get(axis).copied().filter(|_| shape[axis] > 1);
        let axis = |(axis, group): (usize, usize)| Axis {
            len: shape[axis],
            group: group.clamp(1, shape[axis].max(1)),
            strides: tracks.iter().map(|track| stride(track, axis).unwrap_or(0)).collect(),
        };
        let still = |len| Axis { len, group: 1, strides: smallvec![0; tracks.len()] };
        let bits = tracks.iter().map(|track| track.bits).collect();
        let offsets = tracks.iter().map(|track| track.offset).collect();
        if shape.contains(&0) {
            return Self { columns: still(0), rows: still(1), outer: Vec::new(), bits, offsets, swizzle };
        }

        let slowness = |track: usize, axis: usize| {
            let stride = tracks.get(track).and_then(|track| stride(track, axis));
            stride.unwrap_or(0).unsigned_abs().wrapping_sub(1)
        };
        let is_free = |&axis: &usize| shape[axis] > 1 && pinned.iter().all(|&(taken, _)| taken != axis);
        let mut free: Dims<usize> = (0..shape.len()).rev().filter(is_free).collect();
        free.sort_by_key(|&axis| slowness(SOURCES, axis));
        if pinned.is_empty()
            && let Some(written_fastest) = (0..free.len()).min_by_key(|&place| slowness(ELEMENTS, free[place]))
        {
            free[..=written_fastest].rotate_right(1);
        }

        let mut axes: Vec<Axis> = pinned.iter().copied().map(axis).collect();
        let fixed = if pinned.len() > 1 || swizzle.is_some() { pinned.len() } else { 0 };
        for slower in free.into_iter().map(|free| axis((free, 1))) {
            if !axes[fixed..].last_mut().is_some_and(|faster| faster.absorbs(&slower)) {
                axes.push(slower);
            }
        }
        let mut axes = axes.into_iter();
        let [columns, rows] = [(); 2].map(|()| axes.next().unwrap_or_else(|| still(1)));
        Self { columns, rows, outer: axes.collect(), bits, offsets, swizzle }
    }

    /// Keeps the start of the columns (axis 0), the rows (axis 1) or an outer axis.
    #[cfg(feature = "cuda")]
    pub fn shorten(&mut self, axis: usize, len: usize) {
        match axis {
            0 => self.columns.len = len,
            1 => self.rows.len = len,
            _ => self.outer[axis - 2].len = len,
        }
        self.outer.retain(|axis| axis.len > 1);
    }

    pub fn matrices(&self) -> usize {
        self.outer.iter().map(|axis| axis.len).product()
    }

    /// Whether the first source is contiguous down the columns and not along the rows.
    pub fn is_read_downward(&self) -> bool {
        let is_contiguous = |axis: &Axis| axis.strides.get(SOURCES).is_some_and(|stride| stride.unsigned_abs() == 1);
        is_contiguous(&self.rows) && !is_contiguous(&self.columns)
    }
}
