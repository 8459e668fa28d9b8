//! The CUDA back end.

mod address;

pub(crate) use address::Address;
