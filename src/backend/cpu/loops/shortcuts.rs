//! Jobs with one input and one output that need no evaluator.

use super::{Extent, Task, Window};
use crate::backend::cpu::cast::Route;
use crate::backend::cpu::simd::{Block, LINE, Lookahead, Native, Rows, Streaming, Transposition};

/// Transposes a tile of a large job. What a strip costs besides its two loops shows in the speed, as the core asks
/// memory for nothing meanwhile. Returns `false`, having written nothing, if the tile is not of the usual kind.
///
/// # Safety
/// Both boxes must be valid and apart, and `staging` hold a strip.
pub(super) unsafe fn stream_transposed(
    task: &Task<'_>,
    [from, to]: [Window; 2],
    extent: Extent,
    staging: *mut u8,
    ahead: &mut [Lookahead],
) -> bool {
    let (simd, size, strip @ [_, count, len]) = (task.engine.simd, from.size(), task.tiling.strip);
    let has_whole_strips = extent[1].is_multiple_of(count) && extent[2] == len && len * size >= 4 * LINE;
    if !has_whole_strips || from.bits < 8 || from.strides[1] != 1 || !to.has_long_rows(extent) {
        return false;
    }
    let [from_pitch, pitch, to_pitch] =
        [from.strides[2], task.staged(strip, size)[2] as isize, to.strides[1]].map(|stride| stride * size as isize);
    (0..extent[1]).step_by(count).all(|row| {
        let (from, to) = (from.moved([0, row, 0]).address(), to.moved([0, row, 0]));
        let matrix = Transposition { size, from, from_pitch, to: staging, to_pitch: pitch, runs: len, run_len: count };
        to.prefetch_shared_lines(simd, [1, count, len]);
        // SAFETY: the strip is part of both boxes. All strips have one shape, so only the first can be declined.
        unsafe {
            let is_turned = simd.transpose(&matrix, &mut ahead[0]);
            if is_turned {
                simd.stream_rows(
                    &Rows { from: staging, from_pitch: pitch, to: to.address(), to_pitch, count, len, size },
                    ahead,
                );
            }
            is_turned
        }
    })
}

/// Runs a hand-written loop straight from each row to its result, if the rows are long enough to pay for starting it.
///
/// # Safety
/// Both boxes must be valid and apart, and the route must have such a loop.
pub(super) unsafe fn run_long_rows(
    task: &Task<'_>,
    route: &Route,
    from: Window,
    to: Window,
    mut extent: Extent,
    ahead: &mut [Lookahead],
) -> bool {
    let (simd, policy) = (task.engine.simd, &task.engine.policy);
    if from.as_block(extent).is_some() && to.as_block(extent).is_some() {
        extent = [1, 1, extent.iter().product()];
    } else if from.strides[2] != 1 || to.strides[2] != 1 {
        return false;
    }
    let [planes, rows, len] = extent;
    if len < policy.long_row_len {
        return false;
    }
    let streaming = task.streams.then(|| Streaming { fronts: 1, ..Streaming::new(policy) });
    // The next tile's lines must be asked for a few at a time.
    let piece_len = if ahead.iter().all(Lookahead::is_done) { len } else { policy.long_row_len };
    for corner in (0..planes).flat_map(|plane| (0..rows).map(move |row| [plane, row, 0])) {
        let (from, to) = (from.moved(corner).address(), to.moved(corner).address());
        for start in (0..len).step_by(piece_len) {
            let len = piece_len.min(len - start);
            ahead.iter_mut().for_each(|ahead| ahead.keep_pace(len));
            // SAFETY: the piece is part of a row.
            unsafe {
                let block = Block::unary(simd, from.add(start * route.sizes[0]), to.add(start * route.sizes[1]), len);
                route.run_natively(&block, streaming);
            }
        }
    }
    true
}
