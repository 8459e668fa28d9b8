//! Prefetching a box of memory a little at a time. Hardware does not follow runs as short as a tile's.

use super::{LINE, Native, Simd};

/// A cursor through evenly spaced runs of bytes. The default has none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lookahead {
    /// The next line to ask for, and the end of its run.
    line: usize,
    end: usize,
    pitch: isize,
    run_bytes: usize,
    runs_left: usize,
    /// How much to ask for with each element that is written.
    pub bits_per_element: usize,
}

impl Lookahead {
    /// A transposition asks for this much of what it reads, as that is its share of the time.
    pub const QUARTERS_WHILE_TURNING: usize = 3;

    pub fn new(start: *const u8, run_bytes: usize, pitch: isize, runs: usize) -> Self {
        let end = start.addr().wrapping_add(run_bytes).wrapping_sub(pitch as usize);
        Self { line: usize::MAX, end, pitch, run_bytes, runs_left: runs, bits_per_element: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.runs_left == 0
    }

    /// Asks for what goes with writing `len` elements.
    #[inline(always)]
    pub fn keep_pace(&mut self, len: usize) {
        self.advance((len * self.bits_per_element).div_ceil(8 * LINE));
    }

    /// Asks for that many more lines, if there are any.
    #[inline(always)]
    pub fn advance(&mut self, lines: usize) {
        for _ in 0..lines {
            if self.line >= self.end {
                let Some(runs_left) = self.runs_left.checked_sub(1) else { return };
                (self.runs_left, self.end) = (runs_left, self.end.wrapping_add_signed(self.pitch));
                self.line = self.end.wrapping_sub(self.run_bytes) / LINE * LINE;
            }
            // Prefetching is part of every target's baseline.
            Simd::PORTABLE.prefetch(core::ptr::without_provenance(self.line));
            self.line = self.line.wrapping_add(LINE);
        }
    }
}

/// A copy of `count` rows of `len` elements of `size` bytes. Pitches are in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub from: *const u8,
    pub from_pitch: isize,
    pub to: *mut u8,
    pub to_pitch: isize,
    pub count: usize,
    pub len: usize,
    pub size: usize,
}

impl Rows {
    /// The first cursor stays in registers, because any other store takes a streamed one's place in the core's queue.
    #[inline(always)]
    pub(super) fn for_each(mut self, ahead: &mut [Lookahead], copy: impl Fn(*const u8, *mut u8, usize)) {
        let mut none = Lookahead::default();
        let (first, others) = ahead.split_first_mut().unwrap_or((&mut none, &mut []));
        let mut cursor = *first;
        for _ in 0..self.count {
            cursor.keep_pace(self.len);
            others.iter_mut().for_each(|other| other.keep_pace(self.len));
            copy(self.from, self.to, self.len * self.size);
            (self.from, self.to) = (self.from.wrapping_offset(self.from_pitch), self.to.wrapping_offset(self.to_pitch));
        }
        *first = cursor;
    }
}
