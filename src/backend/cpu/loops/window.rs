//! A box of one operand's elements, and copies between boxes of any strides.

use super::nibble;
use crate::backend::cpu::memory::Line;
use crate::backend::cpu::simd::{LINE, Lookahead, Native, Simd, Transposition, with_word};
use crate::backend::cpu::words::read_word;

/// The lengths of a box: planes, rows and columns.
pub(crate) type Extent = [usize; 3];

/// Where a box lies. Addresses count elements, as in a `Track`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub base: *mut u8,
    /// As `Track::bits`. The elements of a position are their own addresses, as `u64`.
    pub bits: u32,
    pub start: usize,
    pub strides: [isize; 3],
}

impl Window {
    /// Row-major, without gaps.
    #[inline]
    pub fn dense(base: *mut u8, size: usize, [_, rows, columns]: Extent) -> Self {
        Self { base, bits: 8 * size as u32, start: 0, strides: [(rows * columns) as isize, columns as isize, 1] }
    }

    /// The bytes that an element takes in a register.
    #[inline]
    pub fn size(&self) -> usize {
        if self.bits == 0 { 8 } else { self.bits.div_ceil(8) as usize }
    }

    #[inline]
    pub fn moved(&self, by: Extent) -> Self {
        let step = |axis: usize| (by[axis] as isize).wrapping_mul(self.strides[axis]);
        Self { start: self.start.wrapping_add_signed(step(0).wrapping_add(step(1)).wrapping_add(step(2))), ..*self }
    }

    /// The byte that holds the first element.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.base.wrapping_add(if self.bits == 4 { self.start / 2 } else { self.start * (self.bits as usize / 8) })
    }

    /// The first element's pattern.
    ///
    /// # Safety
    /// Its address must be valid.
    pub unsafe fn read(self, simd: Simd) -> u64 {
        let mut word = 0u64;
        let to = Self::dense((&raw mut word).cast(), self.size(), [1; 3]);
        // SAFETY: the caller vouches for the element, and the word holds any.
        unsafe {
            copy(simd, self, to, [1; 3], false);
            read_word(to.base, self.size())
        }
    }

    #[inline]
    fn is_dense(&self, [planes, rows, columns]: Extent) -> bool {
        (columns == 1 || self.strides[2] == 1)
            && (rows == 1 || self.strides[1] == columns as isize)
            && (planes == 1 || self.strides[0] == (rows * columns) as isize)
    }

    /// The box's address, if kernels can use it as it lies.
    #[inline]
    pub fn as_block(&self, extent: Extent) -> Option<*mut u8> {
        (self.bits >= 8 && self.is_dense(extent)).then(|| self.address())
    }

    /// Whether the box is one plane whose rows are worth streaming one by one.
    #[inline]
    pub(super) fn has_long_rows(&self, [planes, _, columns]: Extent) -> bool {
        planes == 1 && self.bits >= 8 && self.strides[2] == 1 && columns * self.size() >= 2 * LINE
    }

    /// Asks for the lines that such rows fill only in part. Those cannot be streamed, and a plain store that has to
    /// wait for memory holds up all the stores behind it.
    #[inline]
    pub(super) fn prefetch_shared_lines(&self, simd: Simd, extent: Extent) {
        let offsets = self.address().addr() | ((extent[2] | self.strides[1] as usize).wrapping_mul(self.size()));
        if offsets.is_multiple_of(LINE) || !self.has_long_rows(extent) || self.is_dense(extent) {
            return;
        }
        for row in 0..extent[1] {
            let ends = [0, extent[2]].map(|column| self.moved([0, row, column]).address());
            ends.into_iter().filter(|end| end.addr() % LINE != 0).for_each(|end| simd.prefetch(end));
        }
    }

    /// A cursor through the first plane's runs, unless the hardware will follow them by itself.
    pub(super) fn lookahead(&self, [_, rows, columns]: Extent) -> Lookahead {
        const PAGE: usize = 4096;
        let (pitch, runs, run_len) = match self.strides {
            [_, pitch, 1] => (pitch, rows, columns),
            [_, 1, pitch] => (pitch, columns, rows),
            _ => return Lookahead::default(),
        };
        let run_bytes = (run_len * self.bits as usize).div_ceil(8);
        let runs = if (1..PAGE).contains(&run_bytes) && pitch.unsigned_abs() > run_len { runs } else { 0 };
        Lookahead::new(self.address(), run_bytes, pitch.wrapping_mul(self.bits as isize) / 8, runs)
    }

    /// From a plane whose columns are contiguous to one whose rows are.
    pub(super) fn transposition(&self, to: Self, rows: usize, columns: usize) -> Transposition {
        let size = self.size();
        let [from_pitch, to_pitch] = [self.strides[2], to.strides[1]].map(|stride| stride * size as isize);
        Transposition {
            size,
            from: self.address(),
            from_pitch,
            to: to.address(),
            to_pitch,
            runs: columns,
            run_len: rows,
        }
    }

    pub(super) fn transposed(&self) -> Self {
        Self { strides: [self.strides[0], self.strides[2], self.strides[1]], ..*self }
    }
}

/// Copies a box. Both windows have one `size`; at most one is packed, and only `from` can be a position.
/// `streams` lets long rows bypass the caches, and then the caller must fence.
///
/// # Safety
/// Every address in both boxes must be valid, and those of `to` must be distinct and nobody else's.
#[inline]
pub(crate) unsafe fn copy(simd: Simd, from: Window, to: Window, extent: Extent, streams: bool) {
    // SAFETY: passed on from the caller.
    unsafe { copy_looking_ahead(simd, from, to, extent, streams, &mut Lookahead::default()) }
}

/// [`copy`], which advances `ahead` where it transposes.
pub(crate) unsafe fn copy_looking_ahead(
    simd: Simd,
    mut from: Window,
    mut to: Window,
    mut extent: Extent,
    streams: bool,
    ahead: &mut Lookahead,
) {
    if from.is_dense(extent) && to.is_dense(extent) {
        (extent, from.strides[2], to.strides[2]) = ([1, 1, extent.iter().product()], 1, 1);
    } else if to.strides[2] != 1 && to.strides[1] == 1 {
        (extent, from, to) = ([extent[0], extent[2], extent[1]], from.transposed(), to.transposed());
    }
    let [planes, rows, columns] = extent;
    for plane in 0..planes {
        let (from, to) = (from.moved([plane, 0, 0]), to.moved([plane, 0, 0]));
        let each_row = (0..rows).map(|row| (from.moved([0, row, 0]), to.moved([0, row, 0])));
        // SAFETY: each plane and each row is part of the box.
        unsafe {
            match (from.bits, to.bits) {
                (0, _) => each_row.for_each(|(from, to)| count(simd, from, to, columns)),
                (4, _) if from.strides[1] == 1 && from.strides[2] != 1 => {
                    unpack_transposed(simd, from, to, rows, columns)
                }
                (4, _) => each_row.for_each(|(from, to)| nibble::unpack(simd, from, to, columns)),
                (_, bits)
                    if (bits == 4 || streams)
                        && [from.strides[1], to.strides[2]] == [1; 2]
                        && from.strides[2] != 1
                        && rows.min(columns) >= 16 =>
                {
                    store_transposed(simd, from, to, [rows, columns], streams)
                }
                (_, 4) => each_row.for_each(|(from, to)| nibble::pack(simd, from, to, columns)),
                _ => with_word!(from.size(), T => Matrix::<T>::new(from, to, rows, columns).copy(simd, streams, ahead)),
            }
        }
    }
}

/// Unpacks along the source's own runs, a square at a time, and transposes the bytes.
#[inline(never)]
unsafe fn unpack_transposed(simd: Simd, from: Window, to: Window, rows: usize, columns: usize) {
    const SIDE: usize = 128;
    let mut square = std::mem::MaybeUninit::<[u8; SIDE * SIDE]>::uninit();
    let runs = Window::dense(square.as_mut_ptr().cast(), 1, [1, SIDE, SIDE]);
    for (row, column) in
        (0..rows).step_by(SIDE).flat_map(|row| (0..columns).step_by(SIDE).map(move |column| (row, column)))
    {
        let (corner, extent) = ([0, row, column], [1, SIDE.min(rows - row), SIDE.min(columns - column)]);
        // SAFETY: the square is part of the caller's plane, and fits the buffer.
        unsafe {
            for run in 0..extent[2] {
                nibble::unpack(
                    simd,
                    from.moved(corner).transposed().moved([0, run, 0]),
                    runs.moved([0, run, 0]),
                    extent[1],
                );
            }
            copy(simd, runs.transposed(), to.moved(corner), extent, false);
        }
    }
}

/// Transposes a few rows at a time in the cache, so that they can then be packed or streamed.
#[inline(never)]
unsafe fn store_transposed(simd: Simd, from: Window, to: Window, [rows, columns]: [usize; 2], streams: bool) {
    const ROW_BYTES: usize = 4 * LINE;
    let mut memory = [const { Line::new() }; ROW_BYTES];
    let [height, width] = [LINE, ROW_BYTES].map(|bytes| bytes / from.size());
    for (row, column) in
        (0..rows).step_by(height).flat_map(|row| (0..columns).step_by(width).map(move |column| (row, column)))
    {
        let (corner, extent) = ([0, row, column], [1, height.min(rows - row), width.min(columns - column)]);
        let turned = Window::dense(memory.as_mut_ptr().cast(), from.size(), extent);
        if to.bits == 4 {
            // Packing writes through the cache, and has these lines by the time that it needs them.
            let lines = (0..extent[1]).flat_map(|row| (0..extent[2]).step_by(2 * LINE).map(move |at| [0, row, at]));
            lines.for_each(|at| simd.prefetch(to.moved(corner).moved(at).address()));
        }
        // SAFETY: the part lies within the caller's plane, and fits the memory.
        unsafe {
            copy(simd, from.moved(corner), turned, extent, false);
            copy(simd, turned, to.moved(corner), extent, streams);
        }
    }
}

unsafe fn count(simd: Simd, position: Window, to: Window, len: usize) {
    let (start, first) = (position.start, to.address().cast::<u64>());
    // SAFETY: the caller gives room for `len` elements.
    unsafe {
        if position.strides[2] == 1 && to.strides[2] == 1 {
            return simd.fill(
                first,
                len,
                #[inline(always)]
                move |index| start.wrapping_add(index) as u64,
            );
        }
        for index in 0..len as isize {
            let next = start.wrapping_add_signed(index.wrapping_mul(position.strides[2]));
            first.offset(index * to.strides[2]).write(next as u64);
        }
    }
}

/// One plane of a copy, under the promises of [`copy`].
#[derive(Clone, Copy)]
struct Matrix<T> {
    from: *const T,
    from_strides: [isize; 2],
    to: *mut T,
    to_strides: [isize; 2],
    rows: usize,
    columns: usize,
}

impl<T: Copy> Matrix<T> {
    fn new(from: Window, to: Window, rows: usize, columns: usize) -> Self {
        let [from_strides, to_strides] = [from, to].map(|window| [window.strides[1], window.strides[2]]);
        Self { from: from.address().cast(), from_strides, to: to.address().cast(), to_strides, rows, columns }
    }

    /// The start of each row, in the source and in the destination.
    #[inline(always)]
    fn each_row(self) -> impl Iterator<Item = (*const T, *mut T)> {
        (0..self.rows as isize).map(move |row| {
            (self.from.wrapping_offset(row * self.from_strides[0]), self.to.wrapping_offset(row * self.to_strides[0]))
        })
    }

    unsafe fn copy(self, simd: Simd, streams: bool, ahead: &mut Lookahead) {
        /// Shorter rows cost more to start than to copy.
        const SHORT: usize = 4;
        let (columns, bytes) = (self.columns, self.columns * size_of::<T>());
        let is_interleaved = self.to_strides[0] == columns as isize;
        // SAFETY: every arm visits the matrix's own elements.
        unsafe {
            match (self.from_strides, self.to_strides[1], columns) {
                ([1, _], 1, 2) if is_interleaved => self.interleave::<2>(simd),
                ([1, _], 1, 3) if is_interleaved => self.interleave::<3>(simd),
                ([1, _], 1, 4) if is_interleaved => self.interleave::<4>(simd),
                ([_, 1], 1, SHORT) => self
                    .each_row()
                    .for_each(|(from, to)| to.cast::<[T; SHORT]>().write(from.cast::<[T; SHORT]>().read())),
                (_, _, ..=SHORT) => self.by_element(),
                ([_, 1], 1, _) if streams => {
                    self.each_row().for_each(|(from, to)| simd.stream(from.cast(), to.cast(), bytes))
                }
                ([_, 1], 1, _) => self.each_row().for_each(|(from, to)| to.copy_from_nonoverlapping(from, columns)),
                ([_, 0], 1, _) => self.each_row().for_each(|(from, to)| {
                    let value = from.read();
                    (0..columns).for_each(|column| to.add(column).write(value));
                }),
                ([1, _], 1, _) if simd.transpose(&self.as_transposition(), ahead) => {}
                ([_, -1], 1, _) => self.every_nth::<-1>(simd),
                ([_, 2], 1, _) => self.every_nth::<2>(simd),
                ([_, 3], 1, _) => self.every_nth::<3>(simd),
                ([_, 4], 1, _) => self.every_nth::<4>(simd),
                _ => self.by_element(),
            }
        }
    }

    fn as_transposition(self) -> Transposition {
        let size = size_of::<T>();
        Transposition {
            size,
            from: self.from.cast(),
            from_pitch: self.from_strides[1] * size as isize,
            to: self.to.cast(),
            to_pitch: self.to_strides[0] * size as isize,
            runs: self.columns,
            run_len: self.rows,
        }
    }

    /// From a few contiguous planes to pixels.
    unsafe fn interleave<const CHANNELS: usize>(self, simd: Simd) {
        let (from, plane) = (self.from, self.from_strides[1]);
        // SAFETY: the destination is dense, and the source has `CHANNELS` columns.
        unsafe {
            simd.fill_groups::<T, CHANNELS>(
                self.to,
                self.rows,
                #[inline(always)]
                move |row, channel| from.offset(channel as isize * plane).add(row).read(),
            );
        }
    }

    /// With a constant stride the compiler can shuffle.
    unsafe fn every_nth<const STRIDE: isize>(self, simd: Simd) {
        for (from, to) in self.each_row() {
            // SAFETY: the destination's rows are contiguous, and the source's have this stride.
            unsafe {
                simd.fill(
                    to,
                    self.columns,
                    #[inline(always)]
                    move |column| from.offset(column as isize * STRIDE).read(),
                )
            };
        }
    }

    unsafe fn by_element(mut self) {
        // The longer side goes innermost.
        if self.columns < self.rows {
            (self.rows, self.columns) = (self.columns, self.rows);
            self.from_strides.reverse();
            self.to_strides.reverse();
        }
        for (from, to) in self.each_row() {
            for column in 0..self.columns as isize {
                // SAFETY: both are elements of the matrix.
                unsafe {
                    to.offset(column * self.to_strides[1]).write(from.offset(column * self.from_strides[1]).read())
                };
            }
        }
    }
}
