//! The link from a Rust type to its [`DType`].

use super::{DType, dtype_table};
use core::fmt::Debug;

mod sealed {
    /// Implementors have the size of `DType::size`, no padding, and (`bool` aside) no invalid bit pattern.
    pub trait Sealed {}

    #[cfg(feature = "cuda")]
    pub trait OnDevice: cudarc::driver::DeviceRepr + cudarc::driver::ValidAsZeroBits {}
    #[cfg(feature = "cuda")]
    impl<T: cudarc::driver::DeviceRepr + cudarc::driver::ValidAsZeroBits> OnDevice for T {}

    #[cfg(not(feature = "cuda"))]
    pub trait OnDevice {}
    #[cfg(not(feature = "cuda"))]
    impl<T> OnDevice for T {}
}

/// A Rust type that holds one element. Sealed.
///
/// A value or a slice spends at least a byte on each element, whatever its width.
pub trait Element: sealed::Sealed + sealed::OnDevice + Copy + Debug + Send + Sync + 'static {
    /// The same type, as a run-time value.
    const DTYPE: DType;
}

macro_rules! implement_element {
    ($($variant:ident, $rust:ty $(, $name:literal, $format:expr, $doc:literal)?;)*) => {$(
        impl sealed::Sealed for $rust {}

        impl Element for $rust {
            const DTYPE: DType = DType::$variant;
        }

        const _: () = assert!(size_of::<$rust>() == DType::$variant.size());
    )*};
}
dtype_table!(implement_element);

// Other crates' types are transparent bytes, taken as bit patterns only: none of their arithmetic is used.
#[cfg(feature = "float8")]
implement_element! {
    F8E4M3, float8::F8E4M3;
    F8E5M2, float8::F8E5M2;
}
#[cfg(feature = "float4")]
implement_element! {
    F4E2M1, float4::F4E2M1;
    F8E8M0, float4::E8M0;
}

/// The bit pattern of an element.
#[inline(always)]
pub(crate) const fn to_raw<T: Element>(value: T) -> u64 {
    // SAFETY: each arm reads exactly the bytes of `T`, which has no padding.
    unsafe {
        match size_of::<T>() {
            1 => core::mem::transmute_copy::<T, u8>(&value) as u64,
            2 => core::mem::transmute_copy::<T, u16>(&value) as u64,
            4 => core::mem::transmute_copy::<T, u32>(&value) as u64,
            _ => core::mem::transmute_copy::<T, u64>(&value),
        }
    }
}

/// The element with a bit pattern.
#[inline(always)]
pub(crate) const fn from_raw<T: Element>(bits: u64) -> T {
    let bits = T::DTYPE.canonical(bits);
    // SAFETY: each arm supplies exactly the bytes of `T`, and every canonical pattern is a valid `T`.
    unsafe {
        match size_of::<T>() {
            1 => core::mem::transmute_copy(&(bits as u8)),
            2 => core::mem::transmute_copy(&(bits as u16)),
            4 => core::mem::transmute_copy(&(bits as u32)),
            _ => core::mem::transmute_copy(&bits),
        }
    }
}
