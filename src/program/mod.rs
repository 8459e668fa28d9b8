//! What to compute, with run-time types and no device.

mod kernel;
mod op;

pub(crate) use kernel::{Kernel, Node, NodeId, Step};
pub(crate) use op::{Domain, Primitive};

pub(crate) const MAX_INPUTS: usize = 24;
pub(crate) const MAX_OUTPUTS: usize = 8;
pub(crate) const MAX_SCALARS: usize = 256;
pub(crate) const MAX_NODES: usize = 1024;
/// Stochastic casts in one program. Each adds a position track to the plan.
pub(crate) const MAX_POSITIONS: usize = 8;
