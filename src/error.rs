//! Everything that can go wrong.

use crate::DType;
use core::fmt;
#[cfg(feature = "std")]
use std::{string::String, vec::Vec};

/// The result of a fallible operation.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// Why an operation was refused or failed. A refused operation has written nothing.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum Error {
    /// Text that names no type.
    #[error("`{text}` is not a dtype; expected one of {}", List(DType::ALL))]
    UnknownDType { text: Excerpt },

    /// Text that could name several types.
    #[error("`{text}` could mean several dtypes; write one of {}", List(*candidates))]
    AmbiguousDType { text: Excerpt, candidates: &'static [DType] },

    /// Other text that does not parse.
    #[error("cannot read `{text}`; expected {expected}")]
    Parse { text: Excerpt, expected: &'static str },

    /// A clip bound that is NaN.
    #[error("the {side} bound of a {dtype} clip is NaN; pass `None` to leave that side open")]
    NanBound { side: &'static str, dtype: DType },

    /// A source and a destination of different lengths.
    #[error("the source has {src} elements but the destination has {dst}; slice them to one length")]
    LengthMismatch { src: usize, dst: usize },

    /// A pair of types that cannot share memory.
    #[error("cannot cast {from} to {to} in place: {reason}; cast into another buffer")]
    NotInPlace { from: DType, to: DType, reason: &'static str },

    /// Data of another type than the one asked for.
    #[error("expected {expected} but found {found}; cast it first")]
    DTypeMismatch { expected: DType, found: DType },

    /// A view or a reshape that the shape does not allow.
    #[cfg(feature = "std")]
    #[error("cannot {action} shape {shape:?}: {reason}")]
    Shape { action: &'static str, shape: Vec<usize>, reason: String },

    /// Strides that leave the buffer, overflow, or make a destination overlap itself.
    #[cfg(feature = "std")]
    #[error("the view with shape {shape:?}, strides {strides:?} and offset {offset} {reason}")]
    View { shape: Vec<usize>, strides: Vec<isize>, offset: usize, reason: String },

    /// An expression or a stored program that is ill-formed, ill-typed, or given shapes that do not broadcast.
    #[cfg(feature = "std")]
    #[error("in {node}: {reason}")]
    Program { node: String, reason: String },

    /// A quantisation scheme that does not exist, or does not suit the operation or the parts given.
    #[cfg(feature = "std")]
    #[error("cannot use {scheme}: {reason}")]
    Scheme { scheme: String, reason: String },

    /// More of something than the crate supports.
    #[error("more than {limit} {what}")]
    Limit { what: &'static str, limit: usize },

    /// Storage that cannot be used in the way asked for, such as a write while another tensor shares it.
    #[error("cannot {action}: {reason}")]
    Storage { action: &'static str, reason: &'static str },

    /// Operands on different devices, or in different contexts of one device.
    #[cfg(feature = "std")]
    #[error("an operand is on {found} but the operation runs on {expected}; move it with `to_device`")]
    DeviceMismatch { expected: String, found: String },

    /// A device, driver or compiler that is missing or unusable.
    #[cfg(feature = "std")]
    #[error("{what} is unavailable: {reason}; {remedy}")]
    Unavailable { what: String, reason: String, remedy: String },

    /// Work that this device cannot do.
    #[cfg(feature = "std")]
    #[error("{device} does not support {what}")]
    Unsupported { device: String, what: String },

    /// A failed allocation.
    #[cfg(feature = "std")]
    #[error("{device} cannot allocate {bytes} bytes; free some memory or work in pieces")]
    OutOfMemory { device: String, bytes: u128 },

    /// Device code that did not compile, with the compiler's message.
    #[cfg(feature = "std")]
    #[error("compiling {kernel} failed:\n{log}")]
    Compile { kernel: String, log: String },

    /// A kernel that was needed while compiling is forbidden.
    #[cfg(feature = "std")]
    #[error("{kernel} was not prepared and compiling is forbidden: {difference}; {remedy}")]
    NotPrepared { kernel: String, difference: String, remedy: &'static str },

    /// An operand that differs from what a launch was bound for.
    #[cfg(feature = "std")]
    #[error("{operand} has {found}, but the launch was bound for {bound}")]
    NotAsBound { operand: String, found: String, bound: String },

    /// A failure inside a device's driver.
    #[cfg(feature = "std")]
    #[error("{call} failed on {device}: {message}")]
    Driver { device: String, call: &'static str, message: String },
}

/// The start of the text that an [`Error`] is about, kept without allocating.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Excerpt {
    bytes: [u8; 38],
    len: u8,
    is_cut: bool,
}

impl Excerpt {
    pub(crate) fn new(text: &str) -> Self {
        let mut bytes = [0; 38];
        let len = (0..=text.len().min(bytes.len())).rfind(|&len| text.is_char_boundary(len)).unwrap_or(0);
        bytes[..len].copy_from_slice(&text.as_bytes()[..len]);
        Self { bytes, len: len as u8, is_cut: len < text.len() }
    }
}

impl fmt::Display for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = core::str::from_utf8(&self.bytes[..self.len.into()]).map_err(|_| fmt::Error)?;
        write!(f, "{text}{}", if self.is_cut { "…" } else { "" })
    }
}

impl fmt::Debug for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

/// Prints items with commas between them.
pub(crate) struct List<I>(pub I);

impl<I: IntoIterator<Item: fmt::Display> + Clone> fmt::Display for List<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, item) in self.0.clone().into_iter().enumerate() {
            write!(f, "{}{item}", if index == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}
