//! What can stand for `T` in a tensor or an expression, and which operations it has.

use crate::{Element, I4, U4, bf16, f16};

/// In place of an element type: the type is known only at run time.
#[derive(Clone, Copy, Debug)]
pub enum Dyn {}

mod sealed {
    use crate::DType;

    pub trait Sealed {
        /// The type, if it is known at compile time.
        const KNOWN: Option<DType>;
    }
    impl<T: crate::Element> Sealed for T {
        const KNOWN: Option<DType> = Some(T::DTYPE);
    }
    impl Sealed for super::Dyn {
        const KNOWN: Option<DType> = None;
    }
}

/// An [`Element`], or [`Dyn`].
pub trait Kind: sealed::Sealed + Send + Sync + 'static {}
impl<T: Element> Kind for T {}
impl Kind for Dyn {}

macro_rules! family {
    ($(#[$doc:meta])* $name:ident $(in $wider:ident)?: $($member:ty),*) => {
        $(#[$doc])*
        ///
        /// For [`Dyn`] the check happens when the expression is evaluated.
        pub trait $name: Kind $(+ $wider)? {}
        impl $name for Dyn {}
        $(impl $name for $member {})*
    };
}

family! {
    /// The types that add and multiply: integers, and floats of 16 bits or more.
    Arithmetic: I4, U4, i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64
}
family! {
    /// The floats of 16 bits or more.
    Float in Arithmetic: f16, bf16, f32, f64
}
family! {
    /// The integers.
    Integer: I4, U4, i8, u8, i16, u16, i32, u32, i64, u64
}
family! {
    /// The integers and `bool`.
    Bitwise: bool, I4, U4, i8, u8, i16, u16, i32, u32, i64, u64
}
