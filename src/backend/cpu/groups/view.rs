//! Arrays of values, as lines.

use crate::backend::cpu::chain::Port;

/// The size of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub lines: usize,
    pub len: usize,
}

impl Shape {
    /// As one line, if these arrays have no gaps.
    pub fn joined(self, views: impl IntoIterator<Item = View>) -> Self {
        let Self { lines, len } = self;
        if views.into_iter().all(|view| view.pitch == len as isize) {
            Self { lines: 1, len: lines * len }
        } else {
            self
        }
    }
}

/// Where an array is. The values of a line are contiguous, and take a byte or more each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct View {
    pub start: *mut u8,
    pub size: usize,
    /// The values from one line to the next.
    pub pitch: isize,
}

impl View {
    pub fn dense(start: *mut u8, size: usize, len: usize) -> Self {
        Self { start, size, pitch: len as isize }
    }

    /// With a value for each element.
    pub fn port(&self) -> Port {
        Port { pitch: self.pitch * self.size as isize, ..Port::plain(self.start, self.size) }
    }

    #[inline]
    pub fn at(&self, line: usize, index: usize) -> *mut u8 {
        self.start.wrapping_offset((line as isize * self.pitch + index as isize) * self.size as isize)
    }
}
