//! From C's pointers to devices and views.

use crate::status::{Failure, Result, invalid};
use castiron::cudarc::driver::sys::CUstream;
use castiron::dlpack::{self, Description};
use castiron::{Device, Dyn, TensorSpec, TensorView, TensorViewMut};
use std::{fmt::Display, ops::RangeInclusive};

const FP6_CODES: RangeInclusive<u8> = 15..=16;

/// # Safety
/// The pointer must be null or valid for `'a`.
pub(crate) unsafe fn required<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: passed on to the caller.
    unsafe { pointer.as_ref() }.ok_or_else(|| invalid(format!("{name} is NULL")))
}

/// # Safety
/// The pointer must be null, or to `len` values that are valid for `'a`.
pub(crate) unsafe fn array<'a, T>(name: &str, first: *const T, len: usize) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if first.is_null() => Err(invalid(format!("{name} is NULL, but its length is {len}"))),
        _ if len > isize::MAX as usize / size_of::<T>() => Err(invalid(format!("{name} cannot have the length {len}"))),
        // SAFETY: passed on to the caller.
        _ => Ok(unsafe { std::slice::from_raw_parts(first, len) }),
    }
}

/// The entry of a table that a constant stands for.
pub(crate) fn chosen<T: Copy>(name: &str, number: u32, choices: &[(u32, T)]) -> Result<T> {
    let found = choices.iter().find(|&&(constant, _)| constant == number).map(|&(_, choice)| choice);
    found.ok_or_else(|| invalid(format!("{name} is {number}, which is none of its constants")))
}

/// Whether each of these flags is set. Any other is an error.
pub(crate) fn flags<const N: usize>(given: u32, known: [u32; N]) -> Result<[bool; N]> {
    match known.iter().fold(given, |left, flag| left & !flag) {
        0 => Ok(known.map(|flag| given & flag != 0)),
        unknown => Err(invalid(format!("the flags {unknown:#x} do not exist"))),
    }
}

/// A caller's tensor, which keeps the header's conditions for the length of the call.
#[derive(Clone, Copy)]
pub(crate) struct Operand<N = &'static str> {
    pub name: N,
    tensor: Description,
    flags: u64,
}

impl Operand {
    /// # Safety
    /// The pointer must be null, or to a tensor that keeps the header's conditions while the operand is used.
    pub unsafe fn required(name: &'static str, tensor: *const Description) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Ok(Self::new(name, required(name, tensor)?)) }
    }

    /// # Safety
    /// As for `required`.
    pub unsafe fn optional(name: &'static str, tensor: *const Description) -> Option<Self> {
        // SAFETY: passed on to the caller.
        unsafe { tensor.as_ref().map(|tensor| Self::new(name, tensor)) }
    }
}

impl<N: Display> Operand<N> {
    /// # Safety
    /// The tensor must keep the header's conditions while the operand is used. `spec` needs only its shape and strides.
    pub unsafe fn new(name: N, tensor: &Description) -> Self {
        // A `DLTensor` has no flag to say that each fp6 element has a byte.
        match FP6_CODES.contains(&tensor.code) && tensor.bits == 8 {
            true => Self { name, tensor: Description { bits: 6, ..*tensor }, flags: dlpack::PADDED },
            false => Self { name, tensor: *tensor, flags: 0 },
        }
    }

    fn named<T>(&self, result: castiron::Result<T>) -> Result<T> {
        result.map_err(|error| Failure::from(error).about(&self.name))
    }

    pub fn gpu(&self) -> Result<Option<usize>> {
        self.named(self.tensor.gpu())
    }

    /// The CPU, or the stream on this tensor's GPU.
    ///
    /// # Safety
    /// If it is on a GPU, the stream must outlive the device.
    pub unsafe fn device(&self, stream: CUstream) -> Result<Device> {
        // SAFETY: passed on to the caller.
        self.gpu()?.map_or(Ok(Device::cpu()), |gpu| self.named(unsafe { Device::from_raw_stream(gpu, stream) }))
    }

    pub fn spec(&self) -> Result<TensorSpec> {
        // SAFETY: whoever made the operand vouched for its shape and strides.
        self.named(unsafe { self.tensor.spec(self.flags) })
    }

    /// # Safety
    /// Nothing may write the elements while the view is in use. See [`check_apart`].
    pub unsafe fn view<'a>(&self, device: &'a Device) -> Result<TensorView<'a, Dyn>> {
        // SAFETY: whoever made the operand vouched for the tensor, and the caller does for the rest.
        self.named(unsafe { dlpack::borrow(&self.tensor, self.flags, device) })
    }

    /// # Safety
    /// Nothing else may use the elements while the view is in use. See [`check_apart`].
    pub unsafe fn view_mut<'a>(&self, device: &'a Device) -> Result<TensorViewMut<'a, Dyn>> {
        // SAFETY: whoever made the operand vouched for the tensor, and the caller does for the rest.
        self.named(unsafe { dlpack::borrow_mut(&self.tensor, self.flags, device) })
    }

    /// Whether the two start at one byte.
    pub fn starts_with(&self, other: &Self) -> bool {
        let start = |tensor: &Description| tensor.data.wrapping_add(tensor.byte_offset as usize);
        start(&self.tensor) == start(&other.tensor)
    }
}

/// Refuses an output that overlaps an input or another output. `name` takes an index into the inputs and then the outputs.
pub(crate) fn check_apart<N: Display>(
    inputs: &[TensorView<'_, Dyn>],
    outputs: &[TensorViewMut<'_, Dyn>],
    name: impl Fn(usize) -> N,
) -> Result {
    for (index, output) in outputs.iter().enumerate() {
        let output = output.view();
        let overlaps = |other: &TensorView<'_, Dyn>| dlpack::may_overlap(&output, other);
        let earlier = || outputs[..index].iter().position(|other| overlaps(&other.view()));
        if let Some(other) = inputs.iter().position(overlaps).or_else(|| Some(inputs.len() + earlier()?)) {
            let (written, other) = (name(inputs.len() + index), name(other));
            return Err(invalid(format!("{written} overlaps {other}; write to another buffer")));
        }
    }
    Ok(())
}
