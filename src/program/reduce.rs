//! Reductions: which there are, over which elements, and what each is made of.

use super::lower::{Builder, working_type};
use super::{NodeId, Primitive, Reducer, Shaped, Step};
use crate::dtype::DType;
use crate::plan::{Grouping, Level, WHOLE};
use crate::scalar::Conversion;
use std::fmt;
use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reduction {
    Sum,
    Mean,
    Max,
    Min,
    Amax,
    ArgMax,
    ArgMin,
}

impl Reduction {
    #[cfg(feature = "serde")]
    pub const ALL: [Self; 7] = [Self::Sum, Self::Mean, Self::Max, Self::Min, Self::Amax, Self::ArgMax, Self::ArgMin];

    /// Part of the stored format.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Max => "max",
            Self::Min => "min",
            Self::Amax => "amax",
            Self::ArgMax => "argmax",
            Self::ArgMin => "argmin",
        }
    }

    /// The type of its result, if it takes this one.
    pub fn result(self, dtype: DType) -> Option<DType> {
        match self {
            Self::Sum => super::Domain::Arithmetic.contains(dtype).then_some(dtype),
            Self::Mean => super::Domain::Float.contains(dtype).then_some(dtype),
            Self::Max | Self::Min | Self::Amax => Some(dtype),
            Self::ArgMax | Self::ArgMin => Some(DType::I64),
        }
    }

    /// Whether a group without elements has a result.
    pub fn takes_nothing(self) -> bool {
        matches!(self, Self::Sum | Self::Mean | Self::Amax)
    }
}

impl Builder {
    /// Reduces in a type that back ends calculate in, and casts the result back.
    pub fn reduce(&mut self, how: Reduction, over: Over, x: NodeId) -> NodeId {
        let (dtype, working) = (self.dtype(x), working_type(self.dtype(x)));
        let x = self.cast(x, working, Conversion::default_for(working));
        let shaped = |builder: &mut Self, dtype, shaped, x| builder.node(dtype, Step::Shaped(shaped, over), &[x]);
        let result = match how {
            Reduction::ArgMax | Reduction::ArgMin => {
                let index = shaped(self, DType::U64, Shaped::Reduce(how), x);
                return self.node(DType::I64, Step::Reinterpret, &[index]);
            }
            Reduction::Mean => {
                let parts = [Shaped::Reduce(Reduction::Sum), Shaped::Count].map(|part| shaped(self, working, part, x));
                self.op(Primitive::Div, &parts)
            }
            // The least signed integer is its own `abs`, and is the largest only as an unsigned one.
            Reduction::Amax if !working.is_float() => {
                let magnitude = self.op(Primitive::Abs, &[x]);
                let unsigned = self.bits_of(magnitude);
                shaped(self, self.dtype(unsigned), Shaped::Reduce(Reduction::Max), unsigned)
            }
            _ => shaped(self, working, Shaped::Reduce(how), x),
        };
        self.cast(result, dtype, Conversion::default_for(dtype))
    }

    /// A `Shaped::Reduce` at its level in a pass. A second argument gives the indices for `ArgMax` and `ArgMin`.
    pub fn reduce_at(&mut self, how: Reduction, level: Level, args: &[NodeId]) -> NodeId {
        let (x, dtype) = (args[0], self.dtype(args[0]));
        let reducer = match how {
            Reduction::Sum | Reduction::Mean => Reducer::Sum,
            Reduction::Max | Reduction::ArgMax => Reducer::Max,
            Reduction::Min | Reduction::ArgMin => Reducer::Min,
            Reduction::Amax => Reducer::Amax,
        };
        let result = self.node(dtype, Step::Reduce(reducer, level), &[x]);
        if !matches!(how, Reduction::ArgMax | Reduction::ArgMin) {
            return result;
        }
        // Bits tell −0 from +0. If any element is NaN, so is the extreme, and no number equals it.
        let both = [x, result].map(|value| self.bits_of(value));
        let mut is_extreme = self.op(Primitive::Eq, &both);
        if dtype.is_float() {
            let is_nan = self.op(Primitive::Ne, &[x, x]);
            is_extreme = self.op(Primitive::Or, &[is_extreme, is_nan]);
        }
        let index = args.get(1).copied().unwrap_or_else(|| self.node(DType::U64, Step::Index(level), &[]));
        let none = self.node(DType::U64, Step::Constant(u64::MAX), &[]);
        let candidate = self.op(Primitive::Select, &[is_extreme, index, none]);
        self.node(DType::U64, Step::Reduce(Reducer::Min, level), &[candidate])
    }

    fn bits_of(&mut self, x: NodeId) -> NodeId {
        let unsigned = if self.dtype(x).bits() == 64 { DType::U64 } else { DType::U32 };
        if self.dtype(x) == unsigned { x } else { self.node(unsigned, Step::Reinterpret, &[x]) }
    }
}

/// The groups of elements that a reduction takes: an axis such as `1`, neighbouring axes such as `1..3`, all axes
/// (`..`), or [blocks](Self::blocks) or [tiles](Self::tiles). A negative axis counts from the end, so `-1` is the last.
///
/// A group's elements are numbered row-major by their indices, wherever they lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Over {
    start: isize,
    /// `None` runs to the last axis.
    end: Option<isize>,
    sides: Option<[usize; 2]>,
}

/// No tensor has an axis that does not fit.
fn signed(axis: impl TryInto<isize>) -> isize {
    axis.try_into().unwrap_or(isize::MAX)
}

impl Over {
    /// Runs of `len` elements along an axis. The last may be short.
    pub fn blocks(axis: impl TryInto<isize>, len: usize) -> Self {
        Self { sides: Some([1, len]), ..signed(axis).into() }
    }

    /// Boxes of `[height, width]` elements on an axis and the next one. Those at the edges may be smaller.
    pub fn tiles(axis: impl TryInto<isize>, sides: [usize; 2]) -> Self {
        let axis = signed(axis);
        Self { sides: Some(sides), ..(axis..=axis.saturating_add(1)).into() }
    }

    /// Why it suits no tensor, if it does not.
    pub(super) fn check(self) -> Result<(), String> {
        match self {
            Self { sides: Some([0, _] | [_, 0]), .. } => Err("a group cannot be empty".into()),
            Self { start: ..0, end: Some(1..), .. } => Err(format!("{self} would run past the last axis")),
            // From the front to a place counted from the end, only the rank can tell.
            Self { start: 0.., end: Some(..0), .. } => Ok(()),
            Self { start, end: Some(end), .. } if end <= start || end == 0 => Err(format!("{self} names no axis")),
            _ => Ok(()),
        }
    }

    /// Its axes among the last `rank` of `all`, or `None` if a tensor of that rank lacks them.
    pub(super) fn within(self, rank: usize, all: usize) -> Option<Grouping> {
        let place = |axis: isize| usize::try_from(axis).ok().or_else(|| rank.checked_add_signed(axis));
        let (start, end, added) = (place(self.start)?, self.end.map_or(Some(rank), place)?, all - rank);
        let sides = self.sides.map(|sides| sides.map(|side| side.min(WHOLE)));
        let has_them = end <= rank && (start < end || self == Self::from(..));
        has_them.then(|| Grouping { axes: start + added..end + added, sides })
    }

    /// The fewest axes that a tensor needs.
    pub(crate) fn least_rank(self) -> usize {
        let start = self.start.unsigned_abs();
        match self.end.unwrap_or(0) {
            _ if self.start < 0 => start,
            end @ 1.. => end.unsigned_abs(),
            end => (start + 1).saturating_add(end.unsigned_abs()),
        }
    }

    pub(super) fn has_sides(self) -> bool {
        self.sides.is_some()
    }

    fn is_one_axis(self) -> bool {
        self.end == Self::from(self.start).end
    }

    /// The first axis, the end of the axes or nothing, and then a block's length or a tile's sides.
    #[cfg(feature = "serde")]
    pub(super) fn to_options(self) -> Vec<String> {
        let sides = self.sides.iter().flatten().skip(usize::from(self.is_one_axis()));
        let axes = [self.start.to_string(), self.end.map_or(String::new(), |end| end.to_string())];
        axes.into_iter().chain(sides.map(usize::to_string)).collect()
    }

    #[cfg(feature = "serde")]
    pub(super) fn from_options(options: &[String]) -> Result<Self, Box<dyn std::error::Error>> {
        let no_groups = || format!("the options {options:?} name no groups").into();
        let [start, end, sides @ ..] = options else { return Err(no_groups()) };
        let (start, end) = (start.parse::<isize>()?, (!end.is_empty()).then(|| end.parse()).transpose()?);
        let over = match sides {
            [] => Self { start, end, sides: None },
            [len] => Self::blocks(start, len.parse()?),
            [height, width] => Self::tiles(start, [height.parse()?, width.parse()?]),
            _ => return Err(no_groups()),
        };
        if over.end != end {
            return Err(format!("the options {options:?} need one side for each axis").into());
        }
        Ok(over)
    }
}

/// `i32` is the type that Rust gives a bare literal.
macro_rules! axes {
    ($($axis:ty),*) => {$(
        impl From<$axis> for Over {
            fn from(axis: $axis) -> Self {
                (axis..=axis).into()
            }
        }

        impl From<Range<$axis>> for Over {
            fn from(axes: Range<$axis>) -> Self {
                Self { start: signed(axes.start), end: Some(signed(axes.end)), sides: None }
            }
        }

        impl From<RangeInclusive<$axis>> for Over {
            fn from(axes: RangeInclusive<$axis>) -> Self {
                let end = signed(*axes.end()).saturating_add(1);
                Self { start: signed(*axes.start()), end: (end != 0).then_some(end), sides: None }
            }
        }

        impl From<RangeFrom<$axis>> for Over {
            fn from(axes: RangeFrom<$axis>) -> Self {
                Self { start: signed(axes.start), end: None, sides: None }
            }
        }
    )*};
}

axes!(usize, isize, i32);

impl From<RangeFull> for Over {
    fn from(_: RangeFull) -> Self {
        (0..).into()
    }
}

impl fmt::Display for Over {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { start, end, sides } = *self;
        let end = end.map_or(String::new(), |end| end.to_string());
        match sides {
            None if *self == Self::from(..) => write!(f, "all axes"),
            None if self.is_one_axis() => write!(f, "axis {start}"),
            None => write!(f, "axes {start}..{end}"),
            Some([_, len]) if self.is_one_axis() => write!(f, "blocks of {len} on axis {start}"),
            Some([height, width]) => write!(f, "tiles of {height}×{width} on axes {start}..{end}"),
        }
    }
}
