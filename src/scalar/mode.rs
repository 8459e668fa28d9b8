//! The choices that a cast offers.

use crate::dtype::is_spelling_of;
use crate::error::{Error, Excerpt};
use core::{fmt, str::FromStr};

macro_rules! named_choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $name {
            /// Every choice.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let found = Self::ALL.iter().find(|choice| is_spelling_of(text, choice.name()));
                found.copied().ok_or(Error::Parse { text: Excerpt::new(text), expected: concat!("one of" $(, " `", $text, "`")*) })
            }
        }
    };
}

named_choice! {
    /// Which neighbour a value between two of the target's values becomes. Prints and parses in snake case.
    Round {
        /// Toward zero for an integer target, nearest-even for a float.
        #[default]
        Default = "default",
        /// The nearer one; on a tie, the even one.
        NearestEven = "nearest_even",
        /// The nearer one; on a tie, the one further from zero.
        NearestAway = "nearest_away",
        /// The one of smaller magnitude.
        TowardZero = "toward_zero",
        /// The lower one.
        Down = "down",
        /// The higher one.
        Up = "up",
    }
}

named_choice! {
    /// What a value beyond the target's range becomes, judged after rounding. Prints and parses in snake case.
    ///
    /// A float always clamps on its way to an integer.
    Overflow {
        /// Infinity where the target has one, and otherwise its largest value. Between integers, wrap.
        #[default]
        Default = "default",
        /// The largest finite value of that sign.
        Saturate = "saturate",
        /// Infinity, or else NaN, or else the largest value. Between integers, wrap.
        NonFinite = "non_finite",
    }
}

/// How a cast rounds and overflows.
///
/// ```
/// # use castiron::{F8E4M3, Mode, Overflow, Round};
/// let mode = Mode::new().round(Round::Up).overflow(Overflow::NonFinite);
/// assert_eq!(castiron::cast_with::<F8E4M3>(1.01f32, mode).to_bits(), 0x39);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Mode {
    pub(crate) round: Round,
    pub(crate) overflow: Overflow,
    /// Present for stochastic rounding, which overrides `round`.
    pub(crate) seed: Option<u64>,
    pub(crate) offset: u64,
}

impl Mode {
    /// Default rounding, clamped to the target's finite range.
    pub const SATURATE: Self = Self::new().overflow(Overflow::Saturate);

    /// [`Round::Default`] and [`Overflow::Default`].
    pub const fn new() -> Self {
        Self { round: Round::Default, overflow: Overflow::Default, seed: None, offset: 0 }
    }

    /// Picks the upper neighbour with a probability equal to the distance from the lower one, to within 2^−16.
    ///
    /// The choice depends only on the seed and on the [`offset`](Self::offset) plus the element's row-major index,
    /// so the CPU and CUDA agree. A representable value never changes.
    pub const fn stochastic(seed: u64) -> Self {
        Self { seed: Some(seed), ..Self::new() }
    }

    /// Where in its random sequence a stochastic cast starts. Advance it by the element count to draw fresh noise.
    pub const fn offset(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// Sets the rounding, in place of any stochastic rounding.
    pub const fn round(self, round: Round) -> Self {
        Self { round, seed: None, ..self }
    }

    /// Sets what overflow gives.
    pub const fn overflow(self, overflow: Overflow) -> Self {
        Self { overflow, ..self }
    }

    /// The noise of element 0.
    #[inline(always)]
    pub(super) const fn first_noise(self) -> u16 {
        match self.seed {
            Some(seed) => super::noise(seed, self.offset),
            None => 0,
        }
    }
}
