//! Prefetching a box of memory a little at a time. Hardware does not follow runs as short as a tile's.

use super::{LINE, Native, Simd};

/// A cursor asks for one line at each of this many places. Memory answers that 40% faster than requests in order.
const FRONTS: usize = 4;

/// A cursor through evenly spaced runs of bytes. The default has none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lookahead {
    /// The next line to ask for at the first front, and the end of its run.
    line: usize,
    end: usize,
    /// From one front to the next.
    apart: isize,
    pitch: isize,
    run_bytes: usize,
    runs_left: usize,
    /// The bits of the runs that one line at each front stands for, and those that are due and have not been asked for.
    burst_bits: isize,
    owed: isize,
    /// How much to ask for with each element that is written.
    bits_per_element: usize,
    /// How much of what it reads a transposition asks for.
    quarters_while_turning: usize,
}

impl Lookahead {
    pub fn new(start: *const u8, run_bytes: usize, pitch: isize, runs: usize) -> Self {
        let round_bits = 8 * run_bytes * if runs < FRONTS { 1 } else { FRONTS };
        let (apart, pitch, run_bytes, runs_left) = if runs < FRONTS {
            // An odd number of lines keeps the fronts out of each other's cache sets.
            let part = (run_bytes.div_ceil(FRONTS * LINE) | 1) * LINE;
            (part as isize, pitch, part, runs)
        } else {
            // The neighbouring runs may start later in their lines.
            let margin = if pitch % LINE as isize == 0 { 0 } else { LINE - 1 };
            (pitch, pitch.wrapping_mul(FRONTS as isize), run_bytes + margin, runs.div_ceil(FRONTS))
        };
        let end = start.addr().wrapping_add(run_bytes).wrapping_sub(pitch as usize);
        let burst_bits = (round_bits / (start.addr() % LINE + run_bytes).div_ceil(LINE).max(1)).max(1) as isize;
        Self { line: usize::MAX, end, apart, pitch, run_bytes, runs_left, burst_bits, ..Self::default() }
    }

    /// For elements of this many bits. A transposition asks for some quarters of them, and what follows it for the rest.
    pub fn paced(self, bits: usize, quarters_while_turning: usize) -> Self {
        Self { bits_per_element: bits * (4 - quarters_while_turning) / 4, quarters_while_turning, ..self }
    }

    pub fn is_done(&self) -> bool {
        self.runs_left == 0 && self.line >= self.end
    }

    /// Asks for what goes with writing `len` elements.
    #[inline(always)]
    pub fn keep_pace(&mut self, len: usize) {
        self.ask(len * self.bits_per_element);
    }

    /// Asks for what goes with turning that many bytes.
    #[inline(always)]
    pub fn turn(&mut self, bytes: usize) {
        self.ask(2 * bytes * self.quarters_while_turning);
    }

    #[inline(always)]
    fn ask(&mut self, bits: usize) {
        self.owed += bits as isize;
        while self.owed > 0 {
            self.owed = if self.burst() { self.owed - self.burst_bits } else { 0 };
        }
    }

    /// Asks for a line at each front, or returns `false` if it has run out.
    #[inline(always)]
    fn burst(&mut self) -> bool {
        if self.line >= self.end && !self.start_run() {
            return false;
        }
        for front in 0..FRONTS as isize {
            // Prefetching is part of every target's baseline.
            let address = self.line.wrapping_add_signed(front.wrapping_mul(self.apart));
            Simd::PORTABLE.prefetch(core::ptr::without_provenance(address));
        }
        self.line = self.line.wrapping_add(LINE);
        true
    }

    /// Moves on to the next run, if there is one.
    #[inline(always)]
    fn start_run(&mut self) -> bool {
        let Some(runs_left) = self.runs_left.checked_sub(1) else { return false };
        (self.runs_left, self.end) = (runs_left, self.end.wrapping_add_signed(self.pitch));
        self.line = self.end.wrapping_sub(self.run_bytes) / LINE * LINE;
        true
    }
}

/// Cursors, and the share of their pace that falls to one loop. The default has none.
#[derive(Default)]
pub(crate) struct Ahead<'a> {
    cursors: &'a mut [Lookahead],
    /// The bits to ask for with each [`Self::PER`] elements.
    bits: usize,
    owed: isize,
}

impl<'a> Ahead<'a> {
    const PER: usize = 64;

    pub fn new(cursors: &'a mut [Lookahead], [part, whole]: [usize; 2]) -> Self {
        let bits: usize = cursors.iter().map(|cursor| cursor.bits_per_element).sum();
        Self { bits: if bits == 0 { 0 } else { (bits * Self::PER * part).div_ceil(whole) }, cursors, owed: 0 }
    }

    /// For cursors through parts of one operand, whose elements have this many bits.
    pub fn in_turn(cursors: &'a mut [Lookahead], bits: usize) -> Self {
        Self { cursors, bits: bits * Self::PER, owed: 0 }
    }

    pub fn reborrow(&mut self) -> Ahead<'_> {
        Ahead { cursors: self.cursors, bits: self.bits, owed: 0 }
    }

    /// For a loop that takes `len` elements at a time.
    #[inline(always)]
    pub fn pacer(&mut self, len: usize) -> Pacer<'_, 'a> {
        Pacer { owed: self.owed, rate: (self.bits * len).div_ceil(Self::PER) as isize, ahead: self }
    }
}

/// Asks for a few lines every few turns of a loop, from one cursor after another. Memory then works all the time,
/// whereas a long burst of requests stalls the core. It takes few of the loop's registers.
pub(crate) struct Pacer<'a, 'b> {
    /// In bits.
    owed: isize,
    rate: isize,
    ahead: &'a mut Ahead<'b>,
}

impl Pacer<'_, '_> {
    #[inline(always)]
    pub fn tick(&mut self) {
        self.owed += self.rate;
        while self.owed > 0 {
            let Some(cursor) = self.ahead.cursors.first_mut() else { return self.owed = isize::MIN };
            if cursor.burst() {
                self.owed -= cursor.burst_bits;
            } else {
                self.ahead.cursors = &mut core::mem::take(&mut self.ahead.cursors)[1..];
            }
        }
    }
}

impl Drop for Pacer<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.ahead.owed = self.owed;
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
