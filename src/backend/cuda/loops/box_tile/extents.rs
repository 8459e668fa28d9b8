//! The extents of a box: as few rows as can be in every operand. Here axis 0 is a plan's last, as in the kernels.

use crate::plan::Plan;

pub const MAX_AXES: usize = 16;
pub const MAX_TRACKS: usize = 16;
const SECTOR_BITS: u32 = 256;
/// With this many rows, those that start between sectors waste enough to call for a larger box.
const MANY_ROWS: u32 = 32;

pub type PerAxis<T> = [T; MAX_AXES];

/// A plan's axes, fastest first.
#[derive(Clone, Copy)]
pub struct Axes<'a>(pub &'a Plan);

/// Some axes in an order.
#[derive(Clone, Copy, Default)]
pub struct Order {
    axes: PerAxis<u8>,
    len: usize,
}

impl Order {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = usize> + Clone {
        self.axes[..self.len].iter().map(|&axis| axis.into())
    }

    /// Equal ones come in the order of their numbers.
    pub fn sorted_by(mut self, key: impl Fn(usize) -> u64) -> Self {
        self.axes[..self.len].sort_unstable_by_key(|&axis| (key(axis.into()), axis));
        self
    }
}

impl FromIterator<usize> for Order {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Self {
        let mut order = Self::default();
        for axis in axes {
            order.axes[order.len] = axis as u8;
            order.len += 1;
        }
        order
    }
}

impl Axes<'_> {
    pub fn rank(self) -> usize {
        self.0.shape.len()
    }

    pub fn len(self, axis: usize) -> u32 {
        self.0.shape[self.rank() - 1 - axis] as u32
    }

    pub fn stride(self, k: usize, axis: usize) -> i64 {
        self.0.tracks[k].strides[self.rank() - 1 - axis] as i64
    }

    /// Those along which a track moves, fastest first.
    pub fn order_of(self, k: usize) -> Order {
        let moving: Order = (0..self.rank()).filter(|&axis| self.stride(k, axis) != 0).collect();
        moving.sorted_by(|axis| self.stride(k, axis).unsigned_abs())
    }

    /// The fewest steps along an axis that move a track by whole sectors.
    fn steps_in_sector(self, k: usize, axis: usize) -> u32 {
        let sector = SECTOR_BITS / self.0.tracks[k].bits;
        sector / common_power_of_two(sector, self.stride(k, axis) as u64)
    }

    /// Doubles a box, each time along the operand that has the most rows in it, while it has at most `usual` elements,
    /// or twice that if its rows start between sectors. It never has more than `most`.
    pub fn extents(self, usual: u32, most: u32) -> PerAxis<u32> {
        let (operands, mut orders) = (self.0.operands().len(), [Order::default(); MAX_TRACKS]);
        (0..operands).for_each(|k| orders[k] = self.order_of(k));
        let (inputs, mut extents, mut volume) = (self.0.inputs().len(), [1; MAX_AXES], 1);
        loop {
            // An operand's runs go through its first axis that is not whole. Among equals the last wins, an output.
            let rows_of = |k: usize| {
                let mut axes = orders[k].iter().skip_while(|&axis| extents[axis] == self.len(axis));
                let top = axes.next()?;
                let is_odd = axes.clone().any(|axis| extents[axis] > 1 && self.steps_in_sector(k, axis) > 1);
                Some((axes.map(|axis| extents[axis]).product::<u32>(), top, is_odd))
            };
            let (mut next, mut limit) = (None::<(u32, usize, bool)>, usual);
            for (k, (rows, top, is_odd)) in (0..operands).filter_map(|k| Some((k, rows_of(k)?))) {
                next = next.filter(|&(most_rows, ..)| most_rows > rows).or(Some((rows, top, is_odd && k >= inputs)));
                limit = if is_odd && rows >= MANY_ROWS { 2 * usual } else { limit };
            }
            let Some((_, axis, splits_sectors)) = next else { break };
            let (len, extent) = (self.len(axis), extents[axis]);
            let slice = volume / extent;
            // The whole of an axis is worth a longer step and a larger box, since its runs then go on into the next.
            let is_near = len <= extent * if splits_sectors { 8 } else { 3 };
            let is_whole = is_near && slice * len <= most.min(limit + limit / 3);
            let grown = if is_whole { len } else { len.min(2 * extent) };
            if !is_whole && slice * grown > most.min(limit) {
                break;
            }
            (extents[axis], volume) = (grown, slice * grown);
        }
        // The boxes along an axis share it evenly, as far as whole sectors allow.
        for (axis, extent) in extents.iter_mut().enumerate().take(self.rank()) {
            let len = self.len(axis);
            if *extent < len {
                let unit = (0..operands).map(|k| self.steps_in_sector(k, axis)).fold(1, u32::max).min(*extent);
                *extent = len.div_ceil(len.div_ceil(*extent)).next_multiple_of(unit);
            }
        }
        extents
    }
}

/// The greatest that divides both.
pub fn common_power_of_two(power_of_two: u32, value: u64) -> u32 {
    1 << (u64::from(power_of_two) | value).trailing_zeros()
}
