//! The cudarc buffers that operations accept. The traits are sealed because safe code can implement cudarc's own
//! `DevicePtr` with any address.

use crate::dtype::Element;
use cudarc::driver::{CudaSlice, CudaView, CudaViewMut};

pub(super) mod sealed {
    use super::*;

    pub trait Read<T> {
        fn whole(&self) -> CudaView<'_, T>;
    }

    pub trait Write<T> {
        fn whole_mut(&mut self) -> CudaViewMut<'_, T>;
    }
}

/// A `CudaSlice`, `CudaView` or `CudaViewMut` of elements. Sealed.
pub trait DeviceData: sealed::Read<Self::Element> {
    /// What it holds.
    type Element: Element;
}

/// A `CudaSlice` or `CudaViewMut` of elements. Sealed.
pub trait DeviceDataMut: DeviceData + sealed::Write<Self::Element> {}

macro_rules! device_data {
    ($($buffer:ty),*; $($mutable:ty),*) => {
        $(impl<T: Element> DeviceData for $buffer {
            type Element = T;
        }

        impl<T> sealed::Read<T> for $buffer {
            fn whole(&self) -> CudaView<'_, T> {
                self.slice(..)
            }
        })*

        $(impl<T: Element> DeviceDataMut for $mutable {}

        impl<T> sealed::Write<T> for $mutable {
            fn whole_mut(&mut self) -> CudaViewMut<'_, T> {
                self.slice_mut(..)
            }
        })*
    };
}

device_data!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>; CudaSlice<T>, CudaViewMut<'_, T>);
