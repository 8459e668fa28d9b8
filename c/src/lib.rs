//! The C interface. `scripts/generate-c-header` makes `include/castiron.h` of the public items here and their comments.
//!
//! A number that C chooses from a list is a `u32` here, because a Rust enum may not hold any other value.
//! The conditions that every function sets its caller are at the top of the header, and come from `cbindgen.toml`.

mod elementwise;
mod operand;
mod program;
mod quantize;
mod status;
