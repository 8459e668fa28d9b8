//! A user can wrap one buffer in several tensors, so the borrow checker cannot keep a destination apart from the other
//! operands. This does.

use super::{Driver, memory::Allocation};
use crate::error::{Error, Result};
use crate::plan::Plan;
use std::ops::Range;

/// From a track's lowest bit to just past its highest.
fn span(plan: &Plan, operand: usize) -> Range<i128> {
    let track = &plan.tracks[operand];
    let reaches = plan.shape.iter().zip(&track.strides).map(|(&len, &stride)| (len as i128 - 1) * stride as i128);
    let (below, above) = reaches.fold((0, 0), |(below, above), reach| (below + reach.min(0), above + reach.max(0)));
    let indexed = plan.groups.as_ref().and_then(|groups| groups.maps[operand].indexed);
    let rows = indexed.map_or(0, |indexed| i128::from(indexed.limit - 1) * indexed.stride as i128);
    let (below, above) = (below + rows.min(0), above + rows.max(0));
    let bit_of = |element: i128| (track.offset as i128 + element) * i128::from(track.bits);
    bit_of(below)..bit_of(above + 1)
}

/// Refuses an output whose span meets that of an operand in another tensor. `buffers` has one for each operand.
pub(super) fn check<D: Driver>(driver: &D, plan: &Plan, buffers: &[&Allocation<D::Buffer>]) -> Result<()> {
    let tracks = plan.operands();
    for output in plan.inputs().len()..tracks.len() {
        for other in (0..output).filter(|&other| !std::ptr::eq(buffers[other], buffers[output])) {
            let Some(bytes) = driver.distance(buffers[output].buffer(), buffers[other].buffer())? else { continue };
            let (written, used) = (span(plan, output), span(plan, other));
            if written.start < used.end + 8 * bytes && used.start + 8 * bytes < written.end {
                let reason = "it shares memory with another operand; use `update`, or write to another buffer";
                return Err(Error::Storage { action: "write to the destination", reason });
            }
        }
    }
    Ok(())
}

/// Whether any two lie in one allocation of the driver's.
pub(super) fn share_memory<D: Driver>(driver: &D, buffers: &[&Allocation<D::Buffer>]) -> Result<bool> {
    for (index, &later) in buffers.iter().enumerate() {
        for &earlier in &buffers[..index] {
            if std::ptr::eq(earlier, later) || driver.distance(later.buffer(), earlier.buffer())?.is_some() {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
