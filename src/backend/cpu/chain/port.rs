//! The memory that a chain works on.

/// The fewest elements that can share an operand's value, if any do.
pub(crate) const SHORTEST_RUN: usize = 16;

/// Lines of values. Element `i` of line `j` has value `i >> shift` of those at `start + (j >> line_shift) * pitch`.
/// Elements share values only in an `f32` operand, in runs of [`SHORTEST_RUN`] or more, and in a reduced target.
/// A source or target of 4 bits has a shift of 1 if it lies two to a byte.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Port {
    pub start: *mut u8,
    /// The bytes in a value, and from one line to the next.
    pub size: usize,
    pub pitch: isize,
    pub shift: u32,
    pub line_shift: u32,
}

impl Port {
    /// The shift by which all share one value.
    pub const STILL: u32 = usize::BITS - 1;

    /// One line with a value for each element.
    pub fn plain(start: *const u8, size: usize) -> Self {
        Self { start: start.cast_mut(), size, ..Self::default() }
    }

    #[inline(always)]
    pub fn line(&self, line: usize) -> *mut u8 {
        self.start.wrapping_offset((line >> self.line_shift) as isize * self.pitch)
    }

    /// One of its lines, of `len` elements, as lines of `width`.
    pub fn folded(&self, line: usize, len: usize, width: usize) -> Self {
        let (values, shift) = if len <= 1 << self.shift { (0, Self::STILL) } else { (width >> self.shift, self.shift) };
        Self { start: self.line(line), pitch: (values * self.size) as isize, shift, line_shift: 0, size: self.size }
    }

    /// Whether its values run on from one line of that length to the next.
    fn is_seamless(&self, len: usize) -> bool {
        let values = len >> self.shift;
        let is_constant = (self.shift, self.pitch) == (Self::STILL, 0);
        let adjoins = self.line_shift == 0 && self.pitch == (values * self.size) as isize;
        is_constant || (adjoins && values << self.shift == len)
    }

    /// The values for the elements of a line from `first` to `len`: where they start, and their size in bytes.
    pub fn rest(&self, line: usize, first: usize, len: usize) -> (*mut u8, usize) {
        let count = ((len - 1) >> self.shift) - (first >> self.shift) + 1;
        (self.line(line).wrapping_add((first >> self.shift) * self.size), count * self.size)
    }
}

/// Lines of elements, and where each of a chain's ports has its values for them.
#[derive(Clone, Copy)]
pub(crate) struct Sweep<'a> {
    pub ports: &'a [Port],
    pub lines: usize,
    pub len: usize,
    pub writing: Writing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writing {
    Cached,
    /// Past the caches, where a target's alignment allows. The caller must fence.
    Streamed,
    /// A target may be the same memory as a source, which the chain must then read first.
    InPlace,
}

impl Sweep<'_> {
    /// As one line, if no port has a gap.
    pub fn joined(self) -> Self {
        let is_one_line = self.lines > 1 && self.ports.iter().all(|port| port.is_seamless(self.len));
        if is_one_line { Self { lines: 1, len: self.lines * self.len, ..self } } else { self }
    }
}
