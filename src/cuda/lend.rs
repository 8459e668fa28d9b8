//! cudarc's buffers as the operands of a [`Launch`](crate::Launch).

use super::buffers::{DeviceData, DeviceDataMut};
use crate::backend::cuda::Turn;
use crate::dtype::Element;
use crate::error::{Error, Result};
use crate::launch::{Destination, Found, Lend, LendMut, Lent, Loan, Source, Usual};
use crate::tensor::Device;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use std::sync::Arc;

#[inline]
fn turn<'a>(device: &'a Device, buffer: &impl DeviceData) -> Result<Turn<'a>> {
    let mismatch = || Error::DeviceMismatch {
        expected: device.to_string(),
        found: format!("cuda:{}", cudarc::driver::DeviceSlice::stream(&buffer.whole()).context().ordinal()),
    };
    device.cuda_stream().map(Turn::on).ok_or_else(mismatch)
}

#[inline]
fn lend<'a, B: DeviceData>(buffer: &'a B, device: &'a Device) -> Result<Loan<'a>> {
    Ok(Loan(Lent::Buffer(turn(device, buffer)?.borrow(buffer.whole())?, B::Element::DTYPE)))
}

#[inline]
fn lend_mut<'a, B: DeviceDataMut>(buffer: &'a mut B, device: &'a Device) -> Result<Loan<'a>> {
    Ok(Loan(Lent::Buffer(turn(device, buffer)?.borrow_mut(buffer.whole_mut())?, B::Element::DTYPE)))
}

#[inline]
fn find<B: DeviceData>(buffer: &B, usual: &Usual, stream: &Arc<CudaStream>) -> Found {
    let view = buffer.whole();
    usual.buffer(B::Element::DTYPE, Turn::on(stream).pointer_if_ready(&view)?, view.len())
}

macro_rules! operands {
    ($($buffer:ty),*; $($mutable:ty),*) => {
        $(impl<T: Element> Source for $buffer {}

        impl<T: Element> Lend for $buffer {
            fn lend<'a>(&'a self, device: &'a Device) -> Result<Loan<'a>> {
                lend(self, device)
            }

            fn find(&self, usual: &Usual, stream: &Arc<CudaStream>) -> Found {
                find(self, usual, stream)
            }
        })*

        $(impl<T: Element> Destination for $mutable {}

        impl<T: Element> LendMut for $mutable {
            fn lend_mut<'a>(&'a mut self, device: &'a Device) -> Result<Loan<'a>> {
                lend_mut(self, device)
            }

            fn find_mut(&mut self, usual: &Usual, stream: &Arc<CudaStream>) -> Found {
                find(self, usual, stream)
            }
        })*
    };
}

operands!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>; CudaSlice<T>, CudaViewMut<'_, T>);
