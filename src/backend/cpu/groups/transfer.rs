//! Between an operand's memory and the arrays of a strip.

use super::geometry::{Geometry, Span, Strip};
use super::indexed::Indices;
use super::view::{Shape, View};
use crate::backend::cpu::loops::{Window, copy, copy_looking_ahead};
use crate::backend::cpu::simd::{Lookahead, Simd};
use crate::backend::cpu::words::splat;
use crate::plan::{Level, Map, Swizzle, Track};
use smallvec::SmallVec;

/// A track and its memory. A position has none.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    pub track: &'a Track,
    pub map: &'a Map,
    pub base: *mut u8,
    pub indices: Option<&'a Indices<'a>>,
}

/// A box of a strip's values. Its axes are those of the array: two count the lines, and two the values in each.
#[derive(Clone, Copy)]
pub(super) struct Region<'a> {
    strip: &'a Strip<'a>,
    spans: [Span; 4],
    /// The rows and columns from the panel's corner to the first value.
    skipped: [usize; 2],
    /// The first value's line and its index there, and what each axis adds to one or the other.
    first: [usize; 2],
    steps: [usize; 4],
}

impl<'a> Region<'a> {
    /// The boxes that make up an array: the rest of a group's row, whole rows, and the start of one.
    pub fn all(geometry: &Geometry, level: Level, strip: &'a Strip<'a>) -> SmallVec<[Self; 3]> {
        let (panel, values, mut regions) = (strip.panel, geometry.values(level, &strip.elements), SmallVec::new());
        let (width, rank) = (geometry.values(level, &(0..panel.width)).end, panel.corner.len());
        let step = if level == Level::Block { geometry.block } else { 1 };
        let mut next = values.start;
        while next < values.end {
            let ([row, column], left) =
                (if next < width { [0, next] } else { [next / width, next % width] }, values.end - next);
            let [rows, columns] =
                if column == 0 && left > width { [left / width, width] } else { [1, left.min(width - column)] };
            let mut region = Self {
                strip,
                spans: [
                    panel.spans[0],
                    panel.spans[1],
                    Span { axis: rank - 2, len: rows, step: 1 },
                    Span { axis: rank - 1, len: columns, step },
                ],
                skipped: [row, column * step],
                first: [0, next - values.start],
                steps: [panel.spans[1].len, 1, width, 1],
            };
            if geometry.is_across {
                region.spans.rotate_left(2);
                region.steps.rotate_left(2);
                region.first.reverse();
            }
            regions.push(region);
            next += rows * columns;
        }
        regions
    }

    /// The index, on an axis of the plan, of the value that lies so many steps into the region.
    #[inline]
    fn index(&self, axis: usize, steps: [usize; 4]) -> usize {
        let corner = &self.strip.panel.corner;
        let skipped = (axis + 2).checked_sub(corner.len()).map_or(0, |side| self.skipped[side]);
        let moved =
            self.spans.iter().zip(steps).filter(|(span, _)| span.axis == axis).map(|(span, steps)| steps * span.step);
        corner[axis] + skipped + moved.sum::<usize>()
    }

    fn in_array(&self, view: View) -> Placement {
        let strides = [0, 1, 2, 3].map(|axis| self.steps[axis] as isize * if axis < 2 { view.pitch } else { 1 });
        let start = (self.first[0] as isize * view.pitch + self.first[1] as isize) as usize;
        Placement { start, strides, lens: self.spans.map(|span| span.len) }
    }
}

/// A box whose addresses are evenly spaced along each axis.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Placement {
    start: usize,
    strides: [isize; 4],
    lens: [usize; 4],
}

impl Placement {
    pub fn is_broadcast(&self) -> bool {
        self.strides.into_iter().zip(self.lens).any(|(stride, len)| stride == 0 && len > 1)
    }

    pub fn is_transposed(&self) -> bool {
        self.strides.into_iter().zip(self.lens).rfind(|&(_, len)| len > 1).is_some_and(|(stride, _)| stride != 1)
    }

    /// The stride of two neighbouring axes as one.
    fn merged(&self, slower: usize) -> Option<isize> {
        let ([outer, inner], len) = ([self.strides[slower], self.strides[slower + 1]], self.lens[slower + 1]);
        if len == 1 { Some(outer) } else { (self.lens[slower] == 1 || outer == inner * len as isize).then_some(inner) }
    }

    fn address(&self, index: [usize; 4]) -> usize {
        (0..4).fold(self.start, |at, axis| at.wrapping_add_signed(index[axis] as isize * self.strides[axis]))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Load,
    /// A thread that `streams` must fence.
    Store {
        streams: bool,
    },
}

impl Operand<'_> {
    fn window(&self, start: usize) -> Window {
        Window { base: self.base, bits: self.track.bits, start, strides: [0, 0, 1] }
    }

    fn element(&self, place: usize) -> Window {
        self.window(self.map.swizzle.map_or(place, |swizzle| swizzle.address(place)))
    }

    /// The byte that holds the first element.
    pub fn first_address(&self) -> *mut u8 {
        self.element(self.track.offset).address()
    }

    /// # Safety
    /// The memory must hold the track.
    pub unsafe fn read_first(&self, simd: Simd) -> u64 {
        // SAFETY: passed on from the caller.
        self.first_place().map_or(0, |place| unsafe { self.element(place).read(simd) })
    }

    /// `None` if its index names no row.
    fn first_place(&self) -> Option<usize> {
        let distance = self.indices.map_or(Some(0), |indices| indices.distance(indices.operand.track.offset))?;
        Some(self.track.offset.wrapping_add_signed(distance))
    }

    /// # Safety
    /// The memory must hold the track, and nothing else use it.
    pub unsafe fn write_first(&self, simd: Simd, bits: u64) {
        let Some(place) = self.first_place() else { return };
        let (to, mut word) = (self.element(place), 0u64);
        let from = Window::dense((&raw mut word).cast(), to.size(), [1; 3]);
        // SAFETY: the word holds any element, and the caller vouches for the track.
        unsafe {
            splat(bits, to.size(), from.base, 1);
            copy(simd, from, to, [1; 3], false);
        }
    }

    /// The place of the element that lies `index` steps into a region, before any swizzle.
    fn place(&self, region: &Region<'_>, index: [usize; 4]) -> usize {
        let start =
            self.track.offset.wrapping_add_signed(region.strip.panel.segment as isize * self.map.segment_stride);
        (self.track.strides.iter().zip(&self.map.blocks).enumerate()).fold(start, |place, (axis, (&stride, &block))| {
            let at = region.index(axis, index);
            place.wrapping_add_signed((if block == 1 { at } else { at / block } as isize).wrapping_mul(stride))
        })
    }

    /// `None` if the region crosses from one of the track's blocks to the next between its own steps, or has other
    /// indices than one that names a row.
    pub fn placement(&self, region: &Region<'_>) -> Option<Placement> {
        let Some(indices) = self.indices else { return self.unindexed_placement(region) };
        let index = indices.operand.placement(region).filter(|index| index.strides == [0; 4])?;
        let (own, distance) = (self.unindexed_placement(region)?, indices.distance(index.start)?);
        Some(Placement { start: own.start.wrapping_add_signed(distance), ..own })
    }

    fn unindexed_placement(&self, region: &Region<'_>) -> Option<Placement> {
        let mut strides = [0; 4];
        for (stride, &Span { axis, len, step }) in strides.iter_mut().zip(&region.spans) {
            let (block, distance) = (self.map.blocks[axis], self.track.strides[axis]);
            if len == 1 || distance == 0 {
            } else if block == 1 {
                *stride = distance * step as isize;
            } else if step.is_multiple_of(block) {
                *stride = distance * (step / block) as isize;
            } else {
                let within = region.spans.iter().filter(|span| span.axis == axis && !span.step.is_multiple_of(block));
                if region.index(axis, [0; 4]) % block + within.map(|span| (span.len - 1) * span.step).sum::<usize>()
                    >= block
                {
                    return None;
                }
            }
        }
        Some(Placement { start: self.place(region, [0; 4]), strides, lens: region.spans.map(|span| span.len) })
    }

    /// The placement of an array that is one region.
    pub fn whole_placement(&self, regions: &[Region<'_>]) -> Option<Placement> {
        if let [region] = regions { self.placement(region) } else { None }
    }

    /// The memory as an array, if its lines are contiguous and either adjoin or have `least_len` values. Packed
    /// lines must be whole bytes, which the view then counts.
    pub fn as_view(&self, placement: &Placement, Shape { lines, len }: Shape, least_len: usize) -> Option<View> {
        let pitch = if lines == 1 { len as isize } else { placement.merged(0)? };
        let (window, is_packed) = (self.window(placement.start), self.track.bits == 4);
        let has_whole_bytes =
            if is_packed { (window.start | len | pitch as usize).is_multiple_of(2) } else { window.bits > 0 };
        let is_plain = has_whole_bytes && self.map.swizzle.is_none() && (len == 1 || placement.merged(2)? == 1);
        let view = View { start: window.address(), size: window.size(), pitch: pitch >> u32::from(is_packed) };
        (is_plain && (pitch == len as isize || len >= least_len.max(2))).then_some(view)
    }

    /// For tiles that lie side by side: the memory as an array of their first rows, and how far apart their rows are.
    pub fn as_tiles(&self, placement: &Placement, least_len: usize) -> Option<(View, isize)> {
        let [.., height, width] = placement.lens;
        let first_rows = Placement { lens: [placement.lens[0], placement.lens[1], 1, width], ..*placement };
        let shape = Shape { lines: placement.lens[0] * placement.lens[1], len: width };
        let suits = self.track.bits >= 8 && height > 1 && width >= least_len && width.is_multiple_of(2);
        Some((
            self.as_view(&first_rows, shape, least_len).filter(|view| suits && view.pitch == width as isize)?,
            placement.strides[2],
        ))
    }

    /// A cursor through a box's runs of contiguous memory, or through as many of them as are evenly spaced.
    pub fn lookahead(&self, placement: &Placement) -> Lookahead {
        let mut axes: SmallVec<[_; 4]> =
            placement.strides.into_iter().zip(placement.lens).filter(|&(stride, len)| stride != 0 && len > 1).collect();
        axes.sort_unstable_by_key(|&(stride, _)| stride.unsigned_abs());
        let (mut run_len, mut pitch, mut runs) = (1, 0, 1);
        for (stride, len) in axes {
            match runs {
                1 if stride == run_len as isize => run_len *= len,
                1 => (pitch, runs) = (stride, len),
                _ if stride == pitch * runs as isize => runs *= len,
                _ => break,
            }
        }
        let (start, bits) = (self.window(placement.start).address(), self.track.bits as usize);
        let runs = if run_len > 1 { runs } else { 0 };
        Lookahead::new(start, (run_len * bits).div_ceil(8), pitch * bits as isize / 8, runs)
    }

    /// Copies a region's values between the operand and an array. A load that transposes advances `ahead`.
    ///
    /// # Safety
    /// The memory must hold the track and the view the strip's array, apart from each other. Nobody else may use the
    /// elements that are written.
    pub unsafe fn transfer(
        &self,
        simd: Simd,
        region: &Region<'_>,
        view: View,
        direction: Direction,
        ahead: &mut Lookahead,
    ) {
        let array = region.in_array(view);
        let in_array = |start: usize| Window::dense(view.at(0, start), view.size, [1; 3]);
        // SAFETY: it is given only parts of the region.
        let mut exchange = |memory, array, extent| unsafe {
            match direction {
                Direction::Load => copy_looking_ahead(simd, memory, array, extent, false, ahead),
                Direction::Store { streams } => copy(simd, array, memory, extent, streams),
            }
        };
        if let Some(by) = self.indices {
            // A box for each index, or an element where blocks leave the addresses uneven.
            let both = self.unindexed_placement(region).zip(by.operand.placement(region));
            let [strides, index_strides] = both.map_or([[0; 4], [1; 4]], |(own, index)| [own.strides, index.strides]);
            let lens = |moves: bool| {
                [0, 1, 2, 3].map(|axis| if (index_strides[axis] != 0) == moves { array.lens[axis] } else { 1 })
            };
            let [row, in_row] =
                simplified([strides, array.strides].map(|strides| Placement { start: 0, strides, lens: lens(false) }));
            let ([count, extent @ ..], [_, strides @ ..], [_, array_strides @ ..]) =
                (row.lens, row.strides, in_row.strides);
            let mut zero = 0u64;
            for at in indices(lens(true)) {
                let (start, index) = match both {
                    Some((own, index)) => (own.address(at), index.address(at)),
                    None => (self.place(region, at), by.operand.place(region, at)),
                };
                for part in indices([count, 1, 1, 1]) {
                    let memory = match by.distance(index) {
                        Some(distance) => Window {
                            strides,
                            ..self.window(start.wrapping_add_signed(distance).wrapping_add(row.address(part)))
                        },
                        None if direction == Direction::Load => {
                            Window { strides: [0; 3], ..Window::dense((&raw mut zero).cast(), view.size, [1; 3]) }
                        }
                        None => break,
                    };
                    exchange(
                        memory,
                        Window {
                            strides: array_strides,
                            ..in_array(array.address(at).wrapping_add(in_row.address(part)))
                        },
                        extent,
                    );
                }
            }
            return;
        }
        let Some(memory) = self.placement(region) else {
            // Along the last axis that moves, a run of evenly spaced addresses at a time.
            let last = array.lens.iter().rposition(|&len| len > 1).unwrap_or(3);
            let (Span { axis, len, step }, mut lens) = (region.spans[last], array.lens);
            let block = self.map.blocks[axis];
            lens[last] = 1;
            for mut index in indices(lens) {
                while index[last] < len {
                    let (run, stride) = match (block, self.map.swizzle) {
                        (1, None) => (len, self.track.strides[axis] * step as isize),
                        _ => ((block - region.index(axis, index) % block).div_ceil(step).min(len - index[last]), 0),
                    };
                    let memory = Window { strides: [0, 0, stride], ..self.element(self.place(region, index)) };
                    let array = Window { strides: [0, 0, array.strides[last]], ..in_array(array.address(index)) };
                    exchange(memory, array, [1, 1, run]);
                    index[last] += run;
                }
            }
            return;
        };
        let [memory, array] = simplified([memory, array]);
        let ([count, planes, rows, len], [_, strides @ ..], [_, array_strides @ ..]) =
            (memory.lens, memory.strides, array.strides);
        let Some(swizzle) = self.map.swizzle else {
            for index in indices([count, 1, 1, 1]) {
                let array = Window { strides: array_strides, ..in_array(array.address(index)) };
                exchange(Window { strides, ..self.window(memory.address(index)) }, array, [planes, rows, len]);
            }
            return;
        };
        for mut index in indices([count, planes, rows, 1]) {
            while index[3] < len {
                // Along a row, each tile has four values.
                let (place, width) = (memory.address(index), Swizzle::TILE[1]);
                let left = (len - index[3]).min((1 << swizzle.shift) - place % (1 << swizzle.shift));
                let tiles = if strides[2] == 1 && place.is_multiple_of(width) { left / width } else { 0 };
                let extent = if tiles > 0 { [1, tiles, width] } else { [1; 3] };
                let memory = Window { strides: [0, swizzle.strides[1], swizzle.strides[4]], ..self.element(place) };
                let strides = [0, array_strides[2] * width as isize, array_strides[2]];
                exchange(memory, Window { strides, ..in_array(array.address(index)) }, extent);
                index[3] += extent[1] * extent[2];
            }
        }
    }
}

/// Those of a box, in row-major order.
fn indices(lens: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    let mut next = [0; 4];
    (0..lens.iter().product()).map(move |_: usize| {
        let index = next;
        for axis in (0..4).rev() {
            next[axis] += 1;
            if next[axis] < lens[axis] {
                break;
            }
            next[axis] = 0;
        }
        index
    })
}

/// Merges the axes of a copy where both sides allow. The array's fastest axis stays last, and the one before it is the
/// memory's fastest among the rest, as a transposition wants, or else the longest.
fn simplified([memory, array]: [Placement; 2]) -> [Placement; 2] {
    let mut axes = SmallVec::<[(usize, [isize; 2]); 4]>::new();
    for axis in (0..4).rev().filter(|&axis| memory.lens[axis] > 1) {
        let strides = [memory.strides[axis], array.strides[axis]];
        match axes.last_mut() {
            Some((len, faster)) if faster.map(|stride| stride * *len as isize) == strides => *len *= memory.lens[axis],
            _ => axes.push((memory.lens[axis], strides)),
        }
    }
    if let [(_, [fastest, _]), slower @ ..] = &mut axes[..] {
        match fastest {
            1 => slower.sort_unstable_by_key(|&(len, _)| std::cmp::Reverse(len)),
            _ => slower.sort_unstable_by_key(|&(_, [stride, _])| stride.unsigned_abs().wrapping_sub(1)),
        }
    }
    axes.resize(4, (1, [0; 2]));
    let [lens, order] = [[3, 2, 1, 0].map(|axis| axes[axis].0), [3, 2, 1, 0]];
    [0, 1].map(|side| Placement {
        start: [memory, array][side].start,
        strides: order.map(|axis| axes[axis].1[side]),
        lens,
    })
}
