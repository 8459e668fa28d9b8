//! The short way through a run on CUDA, for the usual operands: those that have elements, at most one axis with a range
//! and strides that ascend and do not depend on it, and that are ready on the run's stream.
//!
//! It only recognises what `Expected::admit` would admit, and gives the same key. Any other run, and every refusal,
//! goes that way.

use super::operand::{Destination, Expected, Source};
use crate::backend::Memory;
use crate::backend::cuda::{ADDRESS_PERIOD, Address};
use crate::dtype::DType;
use crate::layout::Dims;
use crate::tensor::Raw;
use cudarc::driver::CudaStream;
use std::{iter::zip, num::NonZeroUsize, sync::Arc};

/// Where an operand starts, in half bytes, and the length of its axis that has a range. With no such axis, that is any.
pub type Found = Option<(u64, NonZeroUsize)>;

/// One operand, as the short way expects it.
pub struct Usual {
    dtype: DType,
    bits: u32,
    axes: Box<[Axis]>,
    /// The axis that has a range, or else the first.
    ranged: usize,
    /// The elements for each index on that axis, if a buffer's length can give the shape.
    buffer_row: Option<NonZeroUsize>,
    /// Where the key has the length and then the phase. With no range, they are one place.
    key: [usize; 2],
}

struct Axis {
    min: usize,
    /// How much longer it may be.
    spare: usize,
    stride: isize,
}

impl Axis {
    #[inline(always)]
    fn allows(&self, len: usize) -> bool {
        len.wrapping_sub(self.min) <= self.spare
    }
}

impl Usual {
    /// `None` for an operand that is never usual.
    pub(super) fn of(expected: &Expected) -> Option<Self> {
        let (spec, dims) = (&expected.spec, expected.spec.dims());
        let mut ranges = (0..dims.len()).filter(|&axis| dims[axis].min() < dims[axis].max());
        let (ranged, longest) = (ranges.next(), dims.iter().map(|dim| dim.max()).collect::<Dims<_>>());
        if ranges.next().is_some() || longest.contains(&0) {
            return None;
        }
        let mut shorter = longest.clone();
        ranged.into_iter().for_each(|axis| shorter[axis] = (longest[axis] - 1).max(1));
        let shorter = spec.layout_at(&shorter).ok()?;
        let axis = |number: usize| {
            let (min, max, stride) = (dims[number].min().max(1), longest[number], spec.strides()[number]);
            let is_steady = max == 1 || (stride >= 0 && stride == shorter.strides()[number]);
            is_steady.then_some(Axis { min, spare: max - min, stride })
        };
        let takes_buffers = !spec.has_fixed_strides() && spec.stored_bits() as usize == 8 * spec.dtype().size();
        let buffer_row =
            (0..dims.len()).filter(|&axis| axis != ranged.unwrap_or(0)).map(|axis| longest[axis]).product();
        Some(Self {
            dtype: spec.dtype(),
            bits: spec.stored_bits(),
            axes: (0..dims.len()).map(axis).collect::<Option<_>>()?,
            ranged: ranged.unwrap_or(0),
            buffer_row: NonZeroUsize::new(buffer_row).filter(|_| takes_buffers),
            key: [expected.key + usize::from(ranged.is_some()), expected.key],
        })
    }

    #[inline(always)]
    pub(super) fn tensor(&self, raw: &Raw<'_>, stream: &Arc<CudaStream>) -> Found {
        let start = Address::if_ready(&raw.memory(), stream)?;
        let (shape, strides) = (raw.layout.shape(), raw.layout.strides());
        if raw.dtype != self.dtype || raw.bits != self.bits || shape.len() != self.axes.len() {
            return None;
        }
        for (axis, (&len, &stride)) in zip(&self.axes, zip(shape, strides)) {
            if !axis.allows(len) || (stride != axis.stride && len != 1) {
                return None;
            }
        }
        let len = shape.get(self.ranged).map_or(Some(NonZeroUsize::MIN), |&len| NonZeroUsize::new(len))?;
        Some((2 * start + raw.layout.offset() as u64 * u64::from(self.bits / 4), len))
    }

    /// A cudarc buffer of `len` values, which is ready at `start`.
    #[inline(always)]
    pub(crate) fn buffer(&self, dtype: DType, start: u64, len: usize) -> Found {
        let row = self.buffer_row?;
        let fits = dtype == self.dtype
            && len % row == 0
            && self.axes.get(self.ranged).map_or(len == 1, |axis| axis.allows(len / row));
        Some((2 * start, NonZeroUsize::new(len / row).filter(|_| fits)?))
    }

    /// Writes its part of the key, and gives its first byte.
    #[inline(always)]
    fn note(&self, found: Found, key: &mut [usize]) -> Option<u64> {
        let (halves, len) = found?;
        key[self.key[0]] = len.get();
        key[self.key[1]] = halves as usize % (2 * ADDRESS_PERIOD);
        Some(halves / 2)
    }
}

pub(super) struct ShortWay {
    inputs: Box<[Usual]>,
    outputs: Box<[Usual]>,
    /// The first byte of each operand, and then of each scratch buffer.
    starts: Vec<u64>,
}

impl ShortWay {
    pub fn of(operands: &[Expected], inputs: usize) -> Option<Self> {
        let usual = |operands: &[Expected]| operands.iter().map(Usual::of).collect::<Option<_>>();
        let starts = vec![0; operands.len()];
        Some(Self { inputs: usual(&operands[..inputs])?, outputs: usual(&operands[inputs..])?, starts })
    }

    /// Notes where the scratch buffers start. They are ready on the stream that the launch was bound to.
    pub fn set_scratch<'a>(&mut self, scratch: impl Iterator<Item = Memory<'a>>) {
        self.starts.truncate(self.inputs.len() + self.outputs.len());
        self.starts.extend(scratch.map(|memory| Address::of(&memory).expect("the launch is on a GPU").pointer));
    }

    /// Writes the key and notes where the operands start, if all are usual.
    #[inline(always)]
    pub fn admit(
        &mut self,
        stream: &Arc<CudaStream>,
        inputs: &[&dyn Source],
        outputs: &mut [&mut dyn Destination],
        key: &mut [usize],
    ) -> Option<()> {
        if inputs.len() != self.inputs.len() || outputs.len() != self.outputs.len() {
            return None;
        }
        let (input_starts, output_starts) = self.starts.split_at_mut(inputs.len());
        for ((usual, input), start) in zip(zip(&self.inputs, inputs), input_starts) {
            *start = usual.note(input.find(usual, stream), key)?;
        }
        for ((usual, output), start) in zip(zip(&self.outputs, outputs), output_starts) {
            *start = usual.note(output.find_mut(usual, stream), key)?;
        }
        Some(())
    }

    #[inline]
    pub fn starts(&self) -> &[u64] {
        &self.starts
    }
}
