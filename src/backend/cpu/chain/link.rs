//! What a chain is made of.

use crate::backend::cpu::cast::{Encoder, Truncator};
use crate::dtype::{DType, Format};
use crate::program::{Primitive, Reducer};
use crate::scalar::{Conversion, Overflow, Rounding};
use smallvec::SmallVec;

/// The elements that a chain takes at a time.
pub(crate) const WINDOW: usize = 64;
/// A chain that reduces leaves one value for this many elements.
pub(crate) const REDUCED: usize = 8;

/// Operations on one `f32` for each element, which is *carried* from each to the next.
#[derive(Clone, Debug, Default)]
pub(crate) struct Chain {
    pub(super) links: SmallVec<[Link; 6]>,
    /// How many of its ports are targets. They come first.
    pub(super) targets: usize,
    pub(super) temporaries: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Link {
    Unary(Unary),
    /// Only `Load` takes a source of one byte.
    Binary(Binary, Source, Place),
    /// The factor and the addend.
    MulAdd([(Source, Place); 2]),
    Store(Target, Place),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unary {
    Square,
    Sqrt,
    Neg,
    Abs,
    /// To an integer, with ties to even.
    Round,
    /// To `bf16` and back. Like a store of that type, it needs a NaN to be one in its upper half.
    Shorten,
    /// One of the sequences.
    Function(Primitive),
}

/// Of the carried value and an operand, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Binary {
    Load,
    Add,
    Sub,
    SubFrom,
    Mul,
    Div,
    DivInto,
    Minimum,
    Maximum,
    /// The halves of a clip, whose bounds are not NaN.
    AtLeast,
    AtMost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Place {
    Port(usize),
    /// Room for one window.
    Temporary(usize),
    Constant(f32),
}

/// How values lie in memory that a chain reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    F32,
    Bf16,
    F16,
    Minifloat(DType),
    /// The bits under `mask`, of which `sign`, if any, counts as negative.
    Byte {
        mask: u8,
        sign: u8,
    },
}

impl Source {
    pub fn of(dtype: DType) -> Option<Self> {
        match (dtype, dtype.format()) {
            (DType::F32, _) => Some(Self::F32),
            (DType::BF16, _) => Some(Self::Bf16),
            (DType::F16, _) => Some(Self::F16),
            _ if dtype.size() > 1 => None,
            (_, Format::Float(_)) => Some(Self::Minifloat(dtype)),
            (_, Format::Int(int)) => Some(Self::Byte { mask: int.mask() as u8, sign: int.min_magnitude() as u8 }),
            _ => None,
        }
    }

    pub(super) fn is_byte(self) -> bool {
        matches!(self, Self::Minifloat(_) | Self::Byte { .. })
    }
}

/// What a chain writes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    F32,
    Bf16,
    F16,
    Minifloat(Encoder),
    /// If it `rounds`, that is to nearest-even.
    Byte {
        truncator: Truncator,
        rounds: bool,
    },
    /// An `f32` for each [`REDUCED`] elements. If it `skips_non_finite` ones, those count as +0.
    /// No link may follow.
    Reduced {
        reducer: Reducer,
        skips_non_finite: bool,
    },
}

impl Target {
    /// For a cast from `f32`.
    pub fn of(dtype: DType, Conversion { rounding, overflow }: Conversion) -> Option<Self> {
        let rounds = rounding == Rounding::NearestEven;
        match (dtype, dtype.format()) {
            _ if !rounds && rounding != Rounding::default_for(dtype) => None,
            (DType::BF16, _) if overflow != Overflow::Saturate => Some(Self::Bf16),
            (DType::F16, _) if overflow != Overflow::Saturate => Some(Self::F16),
            _ if dtype.size() > 1 => None,
            (_, Format::Float(float)) => Some(Self::Minifloat(Encoder::new(float, overflow))),
            (_, Format::Int(int)) => Some(Self::Byte { truncator: Truncator::new(int), rounds }),
            _ => None,
        }
    }
}

impl Link {
    /// Its operands.
    pub fn reads(&self) -> impl Iterator<Item = (Source, Place)> {
        let operands = match *self {
            Self::Binary(_, source, place) => [Some((source, place)), None],
            Self::MulAdd(both) => both.map(Some),
            Self::Unary(_) | Self::Store(..) => [None; 2],
        };
        operands.into_iter().flatten()
    }

    /// About the time that it takes, where a multiplication takes 1.
    pub fn cost(&self) -> usize {
        match self {
            Self::Unary(Unary::Function(_)) => 16,
            Self::Unary(Unary::Sqrt) | Self::Binary(Binary::Div | Binary::DivInto, ..) => 6,
            Self::Store(Target::Minifloat(_), _) => 6,
            Self::Unary(Unary::Shorten) | Self::Store(..) => 3,
            _ => 1,
        }
    }
}

impl Chain {
    /// Reduces the `f32` values on its second port to its first.
    pub fn reducing(reducer: Reducer) -> Self {
        let store = Link::Store(Target::Reduced { reducer, skips_non_finite: false }, Place::Port(0));
        let links = SmallVec::from_slice(&[Link::Binary(Binary::Load, Source::F32, Place::Port(1)), store]);
        Self { links, targets: 1, temporaries: 0 }
    }

    /// See [`Link::cost`].
    pub fn cost(&self) -> usize {
        self.links.iter().map(Link::cost).sum()
    }

    /// Whether it has read all that it needs from a port when it writes to one that `is_same` memory.
    pub fn reads_before_writing(&self, is_same: impl Fn(usize, usize) -> bool) -> bool {
        self.links.iter().enumerate().all(|(index, link)| {
            let &Link::Store(_, Place::Port(target)) = link else { return true };
            let mut read = self.links[index..].iter().flat_map(Link::reads);
            !read.any(|(_, place)| matches!(place, Place::Port(port) if is_same(port, target)))
        })
    }
}
