//! How a block's lanes share a box. They cover a part of it in each round, and all move on by one distance, so that each
//! works out only once where the elements of its chunk lie.

use super::BoxTile;
use super::extents::common_power_of_two;
use crate::backend::cuda::loops::policy::{LANES_PER_LINE, WARP};
use std::cmp::min_by_key;

/// What a lane's set-up costs, in rounds.
const SET_UP_ROUNDS: u32 = 2;
const LINES_IN_WARP: u32 = WARP / LANES_PER_LINE;
/// More than any box has.
const ALL_LINES: u32 = 1 << 30;

/// One round. See `Box` in `params.h`.
#[derive(Clone, Copy, Default)]
pub struct Lanes {
    /// The next round is `step` indices further along `axis`.
    pub axis: usize,
    pub step: u32,
    pub lines_in_round: u32,
    pub columns_in_round: u32,
    pub line_exchange: u32,
    pub abreast: u32,
    pub chunks: u32,
    /// Along their fastest axis.
    pub lines: u32,
    pub count: u32,
    rounds: u32,
}

impl Lanes {
    /// Rounds go along the columns or along the fastest axis of the lines, whichever keeps a thread busy for less time.
    pub fn new(tile: &BoxTile<'_>) -> Self {
        let (n, slice, threads) = (tile.variant.elements, tile.columns_below(tile.top), tile.variant.threads);
        let (line_axis, all_chunks) = (tile.lines.iter().next(), tile.chunks());
        let all_lines = line_axis.map_or(1, |axis| tile.extents[axis]);
        let planes: u32 = tile.lines.iter().skip(1).map(|axis| tile.extents[axis]).product();
        let covering = |chunks: u32, lines: u32| {
            // Eight lanes fill a cache line, and near lines read the banks between theirs. Few must stand idle for that.
            let is_even = 8 * (chunks.next_multiple_of(LANES_PER_LINE) - chunks) <= chunks;
            let abreast =
                if is_even && line_axis.is_some_and(|axis| tile.is_near(axis)) { LANES_PER_LINE } else { chunks };
            let count = chunks.next_multiple_of(abreast) * lines * planes;
            Self { lines_in_round: ALL_LINES, abreast, chunks, lines, count, rounds: 1, ..Self::default() }
        };
        // A step is a multiple of `unit`, and each round has about as many lanes as a block has threads.
        let step_along = |len: u32, unit: u32, lanes_of: &dyn Fn(u32) -> u32| {
            let rounds = len.div_ceil(unit * (threads / lanes_of(unit)).max(1));
            (rounds > 1).then(|| (len.div_ceil(rounds).next_multiple_of(unit), rounds))
        };

        // So many lines on, a line starts at the same place in its sector again.
        let stride = tile.lead.zip(line_axis).map_or(0, |(lead, axis)| tile.axes.stride(lead, axis) as u64);
        let period = tile.sector / common_power_of_two(tile.sector, stride);
        let down = line_axis.and_then(|axis| {
            let lanes_of = |lines| covering(all_chunks, lines).count;
            let (step, rounds) = step_along(all_lines, period.max(LINES_IN_WARP), &lanes_of)?;
            Some(Self { axis, step, lines_in_round: step, rounds, ..covering(all_chunks, step) })
        });
        let lanes_of = |step| covering(step * slice / n, all_lines).count;
        let least = (LANES_PER_LINE * n).max(tile.sector).div_ceil(slice);
        let unit = least.next_multiple_of(n / common_power_of_two(n, slice.into()));
        let across = step_along((all_chunks * n).div_ceil(slice), unit, &lanes_of).map(|(step, rounds)| {
            let (axis, columns_in_round) = (tile.top, step * slice);
            Self {
                axis,
                step,
                lines_in_round: 0,
                columns_in_round,
                rounds,
                ..covering(columns_in_round / n, all_lines)
            }
        });
        let time = |lanes: &Self| lanes.count.div_ceil(threads) * (SET_UP_ROUNDS + lanes.rounds);
        let at_once = covering(all_chunks, all_lines);
        let best = [down, across].into_iter().flatten().fold(at_once, |best, other| min_by_key(best, other, time));

        // Lines that start at different columns read different rows. If they read them an odd number of narrow elements
        // apart, neighbours share a bank, and lines that are a word's elements apart do not.
        let (k, stride_of) = (tile.largest, |axis| tile.axes.stride(tile.largest, axis) as u64);
        let in_word = 32 / tile.axes.0.tracks[k].bits.clamp(8, 32);
        let apart = line_axis.map_or(0, |axis| stride_of(axis).wrapping_sub(stride.wrapping_mul(stride_of(0))));
        let exchanges = period > 1 && apart % 2 == 1 && best.lines % (LINES_IN_WARP * in_word) == 0;
        Self { line_exchange: if exchanges { in_word - 1 } else { 0 }, ..best }
    }

    /// The chunk and the line of each lane of the first warp.
    pub fn first_warp(&self) -> impl Iterator<Item = (u32, u32)> {
        (0..WARP.min(self.count)).map(|lane| {
            let (group, in_group) = (lane / self.abreast, lane % self.abreast);
            let line = group % self.lines;
            (group / self.lines * self.abreast + in_group, line ^ (((line ^ line >> 2) & self.line_exchange) * 5))
        })
    }
}
