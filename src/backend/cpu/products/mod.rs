//! Sums of a matrix's rows times a vector, with AVX2: the products of a model that takes one token at a time.
//!
//! The grouped worker would store the widened matrix and the products on their way to the sum. Here they stay in
//! registers, which brings the job to the speed of memory. What the kernel does with the sums is left to that worker.

mod formats;
mod pattern;
mod rows;

use super::memory::address;
use super::{Engine, groups};
use crate::backend::{Job, Memory, Place};
use crate::dtype::DType;
use crate::error::Result;
use crate::layout::{Dims, Layout};
use crate::plan::{Access, Groups, Level, Map, Plan, Track};
use crate::program::{Kernel, Step};
use formats::widen_scales;
use pattern::{Product, Source, Stored};
use rows::{FRONTS, Multiplier, Row};
use smallvec::SmallVec;
use std::ops::Range;

/// A grouped job in which nothing is done with single elements but to sum products.
pub(super) struct Products {
    products: SmallVec<[Product; 2]>,
    /// The job's kernel, with each sum as an input in place of its matrix.
    rest: Kernel,
}

impl Products {
    pub fn find(engine: &Engine, kernel: &Kernel, plan: &Plan) -> Option<Self> {
        engine.simd.has_avx2().then(|| pattern::find(kernel, plan)).flatten()
    }

    /// # Safety
    /// The job must keep its promises, and have the kernel and the plan in which these were found by this engine.
    pub unsafe fn run(&self, engine: &Engine, job: &Job<'_>, groups: &Groups) -> Result<()> {
        log::trace!("{} sums of products stay in registers", self.products.len());
        let (plan, output) = (job.plan, job.plan.inputs().len());
        let operand = |track: usize| -> Result<_> {
            Ok(Operand { track: &plan.tracks[track], map: &groups.maps[track], base: address(&job.memory[track])? })
        };
        let operands = (0..plan.operands().len()).map(operand).collect::<Result<SmallVec<[_; 6]>>>()?;
        let work =
            |product, sums| Work { product, operands: &operands, scalars: job.scalars, shape: &plan.shape, sums };
        if let ([product], &[result]) = (&self.products[..], &self.rest.outputs[..])
            && self.rest.node(result).step == Step::Input(product.matrix.track)
            && pattern::is_plain(&groups.maps[output])
        {
            // SAFETY: the output holds one `f32` for each row, and is none of the operands that run along the rows.
            return unsafe { work(product, operands[output]).run(engine) };
        }

        let mut plan = plan.clone();
        *plan.shape.last_mut().expect("a grouped plan has two axes") = 1;
        let (layout, mut groups) = (Layout::row_major(&plan.shape)?, groups.clone());
        let strides = layout.axes().map(|(len, stride)| if len == 1 { 0 } else { stride }).collect();
        let track = Track { bits: 32, offset: 0, strides, access: Access::Broadcast };
        let map = Map { level: Level::Group, blocks: Dims::from_elem(1, plan.shape.len()), ..Map::default() };
        let mut scratch = vec![0f32; self.products.len() * layout.len()];
        let mut memory: SmallVec<[Memory<'_>; 6]> = job.memory.into();
        for (product, sums) in self.products.iter().zip(scratch.chunks_mut(layout.len())) {
            let (base, bytes, slot) = (sums.as_mut_ptr().cast(), size_of_val(sums), product.matrix.track);
            // SAFETY: the new track stays within `sums`, which nothing else uses.
            unsafe { work(product, Operand { track: &track, map: &map, base }).run(engine)? };
            memory[slot] = Memory { place: Place::Host(base, None), bytes };
            (plan.tracks[slot], groups.maps[slot]) = (track.clone(), map.clone());
        }
        plan.groups = Some(Box::new(groups.clone()));
        // SAFETY: each track is the caller's, cut to its first column, or else lies within `scratch`.
        unsafe { groups::run(engine, &Job { kernel: &self.rest, plan: &plan, memory: &memory, ..*job }, &groups) }
    }
}

#[derive(Clone, Copy)]
struct Operand<'a> {
    track: &'a Track,
    map: &'a Map,
    base: *mut u8,
}

impl Operand<'_> {
    /// Its part in the matrix whose rows `axis` counts, given the index of the first on each axis but the columns.
    fn rows(&self, corner: &[usize], axis: usize) -> Rows {
        let (&Track { bits, offset, ref strides, .. }, blocks) = (self.track, &self.map.blocks);
        let steps = corner.iter().zip(strides).zip(blocks).map(|((at, stride), block)| stride * (at / block) as isize);
        let bytes = |elements: isize| elements * bits as isize / 8;
        Rows {
            first: self.base.wrapping_offset(bytes(offset.wrapping_add_signed(steps.sum()) as isize)),
            stride: bytes(strides[axis]),
            block: if strides[axis] == 0 { 1 } else { blocks[axis] },
            column_stride: bytes(strides[corner.len()]),
        }
    }
}

/// Where an operand's values for one matrix lie. The strides are in bytes.
#[derive(Clone, Copy)]
struct Rows {
    first: *mut u8,
    stride: isize,
    /// The rows that share their values.
    block: usize,
    column_stride: isize,
}

impl Rows {
    #[inline]
    fn start(&self, row: usize) -> *mut u8 {
        self.first.wrapping_offset(self.stride * if self.block == 1 { row } else { row / self.block } as isize)
    }
}

/// One product, and where its sums go.
struct Work<'a> {
    product: &'a Product,
    operands: &'a [Operand<'a>],
    scalars: &'a [u64],
    shape: &'a [usize],
    sums: Operand<'a>,
}

// SAFETY: only the operands' addresses are not `Sync`. Threads write the sums of different rows through them.
unsafe impl Sync for Work<'_> {}

impl Work<'_> {
    /// # Safety
    /// The processor must have AVX2, each operand's memory must hold its track, and nothing else may use the sums.
    unsafe fn run(&self, engine: &Engine) -> Result<()> {
        let (&columns, outer) = self.shape.split_last().expect("a grouped plan has two axes");
        let (count, height): (usize, _) = (outer.iter().product(), outer[self.product.axis]);
        let bytes = (count * columns).saturating_mul(self.product.matrix.dtype.bits().max(16) as usize) / 8;
        let mut engine = *engine;
        // A model runs hundreds of these in a row, so the pool's other threads are still awake for a caller inside it.
        if rayon::current_thread_index().is_some() {
            engine.policy.parallel_from_bytes /= engine.policy.pooled_product_gain;
        }
        engine.share(count, bytes, &|rows| {
            for matrix in rows.start / height..rows.end.div_ceil(height) {
                let first = matrix * height;
                let rows = rows.start.max(first) - first..rows.end.min(first + height) - first;
                // SAFETY: the caller vouches for the memory, and each range of rows goes to one thread.
                unsafe { self.multiply(&engine, &self.corner(matrix), rows, columns) };
            }
            Ok(())
        })
    }

    /// The index of a matrix's first row.
    fn corner(&self, mut matrix: usize) -> Dims<usize> {
        let mut index = Dims::from_elem(0, self.shape.len() - 1);
        for axis in (0..index.len()).rev().filter(|&axis| axis != self.product.axis) {
            (matrix, index[axis]) = (matrix / self.shape[axis], matrix % self.shape[axis]);
        }
        index
    }

    /// Takes the rows from `FRONTS` far-apart places at once, each of which the processor prefetches by itself.
    ///
    /// # Safety
    /// As for `run`, and these must be rows of the matrix.
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn multiply(&self, engine: &Engine, corner: &[usize], rows: Range<usize>, columns: usize) {
        let Product { matrix, vector, ref scales, block, axis } = *self.product;
        let rows_of = |stored: Stored| self.operands[stored.track].rows(corner, axis);
        let (elements, sums) = (rows_of(matrix), self.sums.rows(corner, axis));
        let vector = (vector.dtype, rows_of(vector).first.cast_const());
        // SAFETY: the vector is a contiguous run of `columns` elements, and the caller vouches for AVX2.
        let multiplier = unsafe { Multiplier::new(matrix.dtype, scales.len(), block, vector, columns, &engine.policy) };
        let locate = |scale: &Source| match *scale {
            Source::Stored(stored) => (stored.dtype, rows_of(stored)),
            // x86 has the low half of a scalar's word first.
            Source::Scalar(number) => {
                let first = (&raw const self.scalars[number]).cast_mut().cast();
                (DType::F32, Rows { first, stride: 0, block: 1, column_stride: 0 })
            }
        };
        let scales: SmallVec<[_; 2]> = scales.iter().map(locate).collect();
        let mut fronts: [Row; FRONTS] = std::array::from_fn(|_| multiplier.new_row());
        let apart = rows.len().div_ceil(FRONTS);
        for first in rows.start..rows.start + apart {
            // Spare fronts repeat the first.
            let numbers: [usize; FRONTS] =
                std::array::from_fn(|front| Some(first + front * apart).filter(|&row| row < rows.end).unwrap_or(first));
            for (row, number) in fronts.iter_mut().zip(numbers) {
                row.elements = elements.start(number);
                for (index, (dtype, scales)) in scales.iter().enumerate() {
                    // SAFETY: the row has a scale for each of its blocks, and takes no more than that.
                    unsafe { widen_scales(*dtype, scales.start(number), scales.column_stride, row.scales_mut(index)) };
                }
            }
            // SAFETY: each front is a contiguous row of the matrix.
            for (number, sum) in numbers.into_iter().zip(unsafe { multiplier.sums(&fronts) }) {
                // SAFETY: the place of this row's sum is this thread's to write.
                unsafe { sums.start(number).cast::<f32>().write(sum) };
            }
        }
    }
}
