//! Fits a loop to one job: which form its sizes and alignment allow, and the grid and parameters for that form.

use super::arguments::Arguments;
use super::box_tile::BoxTile;
use super::params::{self, Divisor};
use super::policy::{self, CACHE_LINE_BITS, LONGEST_RUN, TileShape, WARP};
use super::variant::{Access, Form, Variant};
use super::variants::Variants;
use crate::backend::{Job, Memory, Place};
use crate::plan::{self, Loop};

/// Leaves room for the functor's tables within the 48 KiB that a block gets without asking.
pub const MAX_SHARED_BYTES: u32 = 44 << 10;

pub struct Grid {
    pub blocks: u32,
    pub shared_bytes: u32,
}

/// A variant that is correct for a job.
pub struct Fit<'a> {
    pub variant: Variant,
    tile: Option<BoxTile<'a>>,
}

impl From<Variant> for Fit<'_> {
    /// Of any form but the box tile.
    #[inline]
    fn from(variant: Variant) -> Self {
        Self { variant, tile: None }
    }
}

#[derive(Clone, Copy)]
pub struct Geometry<'a> {
    pub variants: Variants<'a>,
    pub job: &'a Job<'a>,
}

impl<'a> Geometry<'a> {
    /// The fastest of [`Variants::all`] that is correct for the job.
    #[inline]
    pub fn choose(&self) -> Fit<'a> {
        let fitting = match self.job.plan.kind {
            Loop::Flat => self.choose_flat().map(Fit::from),
            Loop::Rows => self.choose_rows(),
            Loop::Tiled { .. } => self.choose_wide_tile().map(Fit::from).or_else(|| self.choose_box()),
            Loop::Gather => self.choose_box(),
        };
        fitting.unwrap_or_else(|| self.variants.of(Form::Gather).into())
    }

    #[inline]
    fn choose_flat(&self) -> Option<Variant> {
        let variant = self.variants.for_its_size(Form::Flat);
        let lead = self.first_output();
        let is_alike = |k: usize, n: u32| divides(n, self.origin(k).wrapping_sub(self.origin(lead)));
        if self.tracks(&variant, Access::Contiguous).all(|k| is_alike(k, variant.elements)) {
            return Some(variant);
        }
        let shifted = self.variants.of(Form::Shifted);
        (lead..self.job.memory.len()).all(|k| is_alike(k, shifted.elements)).then_some(shifted)
    }

    fn choose_rows(&self) -> Option<Fit<'a>> {
        let (plan, policy, last) = (self.job.plan, self.variants.policy, self.job.plan.shape.len() - 1);
        let (variant, len, lead) = (self.variants.for_its_size(Form::Rows), plan.shape[last], self.first_output());
        let n = variant.elements;
        if divides(n, len as u64) && self.tracks(&variant, Access::Contiguous).all(|k| self.is_aligned(k, n, &[last])) {
            let is_scattered = |track: &plan::Track| {
                let sizes = track.strides.iter().map(|stride| stride.unsigned_abs());
                len * (track.bits as usize) < 8 * policy.min_row_bytes as usize
                    && sizes.clone().all(|size| size != 0)
                    && !sizes.rev().is_sorted()
            };
            let in_boxes = plan.inputs().iter().any(is_scattered).then(|| self.choose_box());
            return in_boxes.flatten().or(Some(variant.into()));
        }
        // The outputs must be cut into chunks at the same columns, and no two rows may share a byte.
        let ragged = self.variants.of(Form::Ragged);
        let suits = |k: usize| {
            self.is_aligned_like(k, lead, ragged.elements)
                && (plan.tracks[k].bits != 4 || self.is_aligned(k, 2, &[last]))
        };
        let is_long = len >= (ragged.elements * policy.min_ragged_chunks) as usize;
        if is_long && (lead..plan.operands().len()).all(suits) { Some(ragged.into()) } else { self.choose_box() }
    }

    fn choose_wide_tile(&self) -> Option<Variant> {
        let (plan, wide) = (self.job.plan, self.variants.of(Form::WideTile));
        let [columns, lines] = self.tile_axes(Form::WideTile).map(|axis| plan.shape[axis]);
        let turns = columns < lines.min(policy::narrowest_tile(&wide) as usize);
        let wide = if turns { self.variants.of(Form::TurnedTile) } else { wide };
        let is_filled = || {
            let (TileShape { width, height, .. }, axes) = (self.tile_shape(&wide), self.tile_axes(wide.form));
            let tiles = plan.shape[axes[0]].div_ceil(width as usize) * plan.shape[axes[1]].div_ceil(height as usize);
            let room = tiles * (wide.tile() * wide.elements) as usize;
            100 * columns * lines >= self.variants.least_tile_fill() as usize * room
        };
        (!self.variants.has_strided_output() && self.suits_wide_tile(&wide) && is_filled() && self.fits(&wide))
            .then_some(wide)
    }

    fn choose_box(&self) -> Option<Fit<'a>> {
        BoxTile::new(*self).map(|tile| Fit { variant: tile.variant, tile: Some(tile) })
    }

    /// Whether a tile fits in shared memory, and the addresses within it in 32 bits.
    fn fits(&self, variant: &Variant) -> bool {
        let (plan, shape) = (self.job.plan, self.tile_shape(variant));
        let sides = self.tile_axes(variant.form).into_iter().zip([shape.width, shape.height]);
        let span = |track: &plan::Track| -> usize {
            sides
                .clone()
                .map(|(axis, side)| (plan.shape[axis].min(side as usize) - 1) * track.strides[axis].unsigned_abs())
                .sum()
        };
        self.shared_bytes(variant, shape) <= MAX_SHARED_BYTES && plan.tracks.iter().all(|track| span(track) < 1 << 31)
    }

    fn suits_wide_tile(&self, variant: &Variant) -> bool {
        let (plan, n) = (self.job.plan, variant.elements);
        let [across, down] = self.tile_axes(variant.form);
        let (columns, lines) = (plan.shape[across] as u64, plan.shape[down] as u64);
        let suits_direct = |k: usize| plan.tracks[k].strides[across] == 1 && self.is_aligned(k, n, &[across]);
        let suits_staged = |k: usize| {
            let (strides, run) = (&plan.tracks[k].strides, run_of(plan.tracks[k].bits));
            let is_dense = strides[across] as u64 == lines && u64::from(self.tile_shape(variant).height) == lines;
            let has_whole_runs = if is_dense {
                divides(run, columns * lines)
            } else {
                divides(run, lines) && divides(run, strides[across] as u64)
            };
            strides[down] == 1 && has_whole_runs && self.is_aligned(k, run, &[across, down])
        };
        divides(n, columns)
            && self.tracks(variant, Access::Contiguous).all(suits_direct)
            && self.tracks(variant, Access::Staged).all(suits_staged)
    }

    /// Writes the kernel's argument, once `Arguments::check_room` has passed. Tracks that the plan lacks are zero.
    #[inline]
    pub fn lay_out(&self, Fit { variant, tile }: &Fit<'_>, scalars: &[u64], arguments: &mut Arguments) -> Grid {
        let plan = self.job.plan;
        let (rank, n) = (plan.shape.len(), variant.elements);
        let last = rank - 1;
        let mut grid = Grid { blocks: 0, shared_bytes: 0 };
        // The fastest axes, with the work items along each; the others follow, each counting its elements or boxes.
        let mut inner = [None; 2];
        // An axis, and how many of its indices early the origins are.
        let mut early = (0, 0);
        match variant.form {
            Form::Flat | Form::Shifted => {
                // Starting early makes each warp's stores whole sectors. Going back by more than a cache line could
                // only take an aligned input off its own sectors.
                let lead = self.first_output();
                let start = self.origin(lead)
                    & u64::from((WARP * n).min(CACHE_LINE_BITS >> plan.tracks[lead].bits.ilog2()) - 1);
                let (end, margin) = (start + plan.shape[0] as u64, u64::from(variant.form == Form::Shifted));
                let chunk_at = |element: u64| element >> n.ilog2();
                let body_start = chunk_at(start + u64::from(n - 1)) + margin;
                let body_end = chunk_at(end).saturating_sub(margin).max(body_start);
                let tiles = if body_start < body_end { body_end.div_ceil(variant.tile().into()) } else { 0 };
                grid.blocks = tiles as u32 + u32::from(margin > 0 || !divides(n, start | end));
                arguments.push(params::Flat { start, end, body_start, body_end, tiles });
                (inner[0], early) = (Some((last, 1)), (0, start));
            }
            Form::Rows | Form::Ragged => {
                let (len, lead) = (plan.shape[last] as u32, self.first_output());
                let phases_differ = plan.tracks[lead].strides[..last].iter().any(|&stride| !divides(n, stride as u64));
                let phase = if phases_differ { n - 1 } else { self.origin(lead) as u32 % n };
                let per_row = (phase + len).div_ceil(n);
                let chunks = plan.len() as u32 / len * per_row;
                grid.blocks = chunks.div_ceil(variant.tile());
                arguments.push(params::Rows { rank: rank as u32, chunks, len, unused: 0 });
                inner[0] = Some((last, per_row));
            }
            Form::WideTile | Form::TurnedTile => {
                let (shape, [across, down]) = (self.tile_shape(variant), self.tile_axes(variant.form));
                let TileShape { width, height, walk } = shape;
                let (columns, lines) = (plan.shape[across] as u32, plan.shape[down] as u32);
                let counts = [columns.div_ceil(width), lines.div_ceil(height)];
                grid.blocks = plan.len() as u32 / (columns * lines) * counts[0] * counts[1];
                grid.shared_bytes = self.shared_bytes(variant, shape);
                let (height, walk, rank) = (Divisor::new(height), Divisor::new(walk), rank as u32);
                arguments.push(params::Tiled { height, walk, rank, width, columns, lines });
                inner = [Some((across, counts[0])), Some((down, counts[1]))];
            }
            Form::BoxTile => {
                let tile = tile.as_ref().expect("a box tile is chosen with its shape");
                (grid, early) = (tile.grid(), tile.early());
                arguments.push(tile.shape());
            }
            Form::Gather => {
                let own_lanes = if plan.outputs().iter().any(|track| track.bits == 4) { WARP - 2 } else { WARP };
                grid.blocks = (plan.len() as u32).div_ceil(variant.tile() / WARP * own_lanes);
                arguments.push(params::Gather { rank: rank as u32, len: plan.len() as u32 });
            }
        }

        for k in 0..variant.tracks {
            arguments.push(if k < plan.tracks.len() {
                self.track(variant, k, early)
            } else {
                bytemuck::Zeroable::zeroed()
            });
        }
        arguments.extend(if scalars.is_empty() { &[0] } else { scalars });
        let is_outer = |axis: &usize| inner.iter().flatten().all(|(taken, _)| taken != axis);
        let count = |axis: usize| tile.as_ref().map_or(plan.shape[axis] as u32, |tile| tile.boxes_along(last - axis));
        let outer = (0..rank).rev().filter(is_outer).map(|axis| (axis, count(axis)));
        let unused = std::iter::repeat((last, 1));
        for (axis, count) in inner.into_iter().flatten().chain(outer).chain(unused).take(variant.axes) {
            arguments.push(Divisor::new(count));
            for k in 0..variant.tracks {
                arguments.push(plan.tracks.get(k).map_or(0, |track| track.strides[axis] as u64));
            }
        }
        if let Some(tile) = tile {
            tile.push_walks(arguments);
        }
        grid
    }

    #[inline]
    fn track(&self, variant: &Variant, k: usize, (axis, early): (usize, u64)) -> params::Track {
        let track = &self.job.plan.tracks[k];
        let origin = self.origin(k).wrapping_sub(early.wrapping_mul(track.strides[axis] as u64));
        let (mut readable_start, mut readable_len) = (0, 0);
        if matches!(variant.form, Form::Ragged | Form::BoxTile) && k < self.first_output() {
            let (base, n) = (self.base(k), if variant.form == Form::Ragged { u64::from(variant.elements) } else { 1 });
            let end = base + self.job.memory[k].bytes as u64 * 8 / u64::from(track.bits);
            readable_start = base.next_multiple_of(n);
            readable_len = (end / n * n).saturating_sub(readable_start);
        }
        params::Track { origin, readable_start, readable_len }
    }

    /// The plan's axes along a tile's columns and down its lines.
    fn tile_axes(&self, form: Form) -> [usize; 2] {
        let Loop::Tiled { axis } = self.job.plan.kind else { unreachable!("only a tiled plan gets a tile") };
        let last = self.job.plan.shape.len() - 1;
        if form == Form::TurnedTile { [axis, last] } else { [last, axis] }
    }

    fn tile_shape(&self, variant: &Variant) -> TileShape {
        let [columns, lines] = self.tile_axes(variant.form).map(|axis| self.job.plan.shape[axis] as u32);
        let staged_bits = self.tracks(variant, Access::Staged).map(|k| self.job.plan.tracks[k].bits).min();
        policy::tile_shape(variant, columns, lines, staged_bits.unwrap_or(8))
    }

    /// The sum of `Stage::bytes` in `tiled.cuh`.
    fn shared_bytes(&self, variant: &Variant, TileShape { width, height, .. }: TileShape) -> u32 {
        let stage = |k: usize| {
            let (size, n) = (self.job.plan.tracks[k].bits.div_ceil(8), variant.elements);
            let period = n.max((128 / size) >> height.trailing_zeros());
            (width * height * size + width / period * 16).next_multiple_of(16)
        };
        self.tracks(variant, Access::Staged).map(stage).sum()
    }

    /// The operands that have this access.
    #[inline]
    fn tracks(&self, variant: &Variant, access: Access) -> impl Iterator<Item = usize> {
        (0..self.job.memory.len()).filter(move |&k| variant.access(k) == access)
    }

    #[inline]
    fn first_output(&self) -> usize {
        self.job.plan.inputs().len()
    }

    /// The element address of a track's buffer. A position has none.
    #[inline]
    fn base(&self, k: usize) -> u64 {
        self.job.memory.get(k).map_or(0, |memory| element_address(memory, self.job.plan.tracks[k].bits))
    }

    #[inline]
    pub fn origin(&self, k: usize) -> u64 {
        self.base(k) + self.job.plan.tracks[k].offset as u64
    }

    /// Whether an operand is at a multiple of `n` wherever it is at the start of the `inner` axes.
    fn is_aligned(&self, k: usize, n: u32, inner: &[usize]) -> bool {
        let mut strides = self.job.plan.tracks[k].strides.iter().enumerate();
        divides(n, self.origin(k)) && strides.all(|(axis, &stride)| inner.contains(&axis) || divides(n, stride as u64))
    }

    /// Whether two tracks' addresses are everywhere equal modulo `n`.
    pub fn is_aligned_like(&self, k: usize, other: usize, n: u32) -> bool {
        let mut strides = self.job.plan.tracks[k].strides.iter().zip(&self.job.plan.tracks[other].strides);
        divides(n, self.origin(k).wrapping_sub(self.origin(other)))
            && strides.all(|(own, others)| divides(n, own.wrapping_sub(*others) as u64))
    }
}

/// Of the start of a buffer whose elements take `bits`. See `params.h`.
#[inline]
pub fn element_address(memory: &Memory<'_>, bits: u32) -> u64 {
    if let Place::Cuda(address) = memory.place { (address.pointer << 1) >> (bits / 4).ilog2() } else { 0 }
}

/// `Stage::run` in `tiled.cuh`.
fn run_of(bits: u32) -> u32 {
    LONGEST_RUN / bits.div_ceil(8)
}

#[inline]
fn divides(power_of_two: u32, value: u64) -> bool {
    value & u64::from(power_of_two - 1) == 0
}
