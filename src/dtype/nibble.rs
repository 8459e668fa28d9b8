//! The 4-bit integers.

use crate::cast;
use crate::error::{Error, Excerpt};
use core::cmp::Ordering;
use core::hash::{Hash, Hasher};
use core::str::FromStr;

macro_rules! nibble {
    ($(#[$doc:meta])* $name:ident, $wide:ty, $min:literal, $max:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(pub(super) u8);

        impl $name {
            /// The least value.
            pub const MIN: Self = cast($min as $wide);
            /// The greatest value.
            pub const MAX: Self = cast($max as $wide);
            /// Zero.
            pub const ZERO: Self = Self(0);
            /// One.
            pub const ONE: Self = Self(1);

            /// `None` if the value does not fit. To wrap or clamp, use [`cast`] or [`cast_with`](crate::cast_with).
            pub const fn new(value: $wide) -> Option<Self> {
                if matches!(value, $min..=$max) { Some(cast(value)) } else { None }
            }

            /// The value as a built-in integer.
            pub const fn get(self) -> $wide {
                cast(self)
            }
        }

        impl Eq for $name {}

        impl Ord for $name {
            fn cmp(&self, other: &Self) -> Ordering {
                self.get().cmp(&other.get())
            }
        }

        impl Hash for $name {
            fn hash<H: Hasher>(&self, state: &mut H) {
                self.get().hash(state);
            }
        }

        impl From<$name> for $wide {
            fn from(value: $name) -> Self {
                value.get()
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let expected = concat!("an integer from ", $min, " to ", $max);
                text.parse().ok().and_then(Self::new).ok_or(Error::Parse { text: Excerpt::new(text), expected })
            }
        }
    };
}

nibble! {
    /// A signed 4-bit integer, in the low bits of a byte.
    ///
    /// ```
    /// # use castiron::I4;
    /// assert_eq!(I4::new(-8), Some(I4::from_bits(0x8)));
    /// ```
    I4, i8, -8, 7
}

nibble! {
    /// An unsigned 4-bit integer, in the low bits of a byte.
    ///
    /// ```
    /// assert_eq!(castiron::cast::<castiron::U4>(99.0f32).get(), 15);
    /// ```
    U4, u8, 0, 15
}
