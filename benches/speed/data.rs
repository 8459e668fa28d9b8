//! The input: seeded random values that repeat along the source buffer, so that any size fills at the speed of a copy.

use crate::Result;
use crate::check::float;
use castiron::{DType, Mode, Number, TensorView, TensorViewMut};

/// Twice a prime: no stride in the catalogue divides it, and 4-bit types fill whole bytes.
pub const PERIOD: usize = 2 * 131_071;

pub struct Pattern {
    pub dtype: DType,
    bits: Vec<u64>,
    values: Vec<f32>,
}

impl Pattern {
    /// That of the source buffer.
    pub fn new(dtype: DType) -> Self {
        Self::random(dtype, 0, PERIOD)
    }

    /// Floats are normal with deviation 2, and one in 256 is an outlier that may overflow `i8` and fp8.
    /// Integers have random bits up to a random width.
    pub fn random(dtype: DType, seed: u64, period: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(0x00c4_5714 + seed);
        let draw = |_| {
            if dtype.is_float() {
                let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
                Number::from(normal * if rng.u8(..) == 0 { 512.0 } else { 2.0 })
            } else if dtype == DType::Bool {
                Number::from(rng.bool())
            } else {
                Number::from(rng.i64(..) >> rng.u32(64 - dtype.bits()..60.max(65 - dtype.bits())))
            }
        };
        Self::of(dtype, (0..period).map(draw))
    }

    pub fn of(dtype: DType, period: impl Iterator<Item = Number>) -> Self {
        let bits: Vec<_> = period.map(|number| number.to_bits(dtype, Mode::new())).collect();
        let values = bits.iter().map(|&bits| float(Number::from_bits(dtype, bits)) as f32).collect();
        Self { dtype, bits, values }
    }

    /// The element at a position in the buffer.
    pub fn at(&self, position: usize) -> Number {
        Number::from_bits(self.dtype, self.bits[position % self.bits.len()])
    }

    /// The same as an `f32`.
    pub fn value(&self, position: usize) -> f32 {
        self.values[position % self.values.len()]
    }

    /// One of the rows of a dense matrix.
    pub fn row(&self, row: usize, width: usize) -> impl Iterator<Item = f32> {
        (row * width..(row + 1) * width).map(|position| self.value(position))
    }

    /// The Euclidean norm of the first `len` elements.
    pub fn norm(&self, len: usize) -> f32 {
        let squares = |len| self.values.iter().take(len).map(|&value| f64::from(value).powi(2)).sum::<f64>();
        let period = self.values.len();
        (squares(period) * (len / period) as f64 + squares(len % period)).sqrt() as f32
    }

    /// The largest magnitude among the first `len` elements.
    pub fn peak(&self, len: usize) -> f32 {
        self.values.iter().take(len).fold(0.0, |peak, value| peak.max(value.abs()))
    }

    /// One period, as it lies in memory.
    pub fn bytes(&self) -> Vec<u8> {
        match self.dtype.bits() {
            4 => self.bits.chunks(2).map(|pair| (pair[0] | pair[1] << 4) as u8).collect(),
            bits => self
                .bits
                .iter()
                .flat_map(|value| value.to_le_bytes().into_iter().take(bits.div_ceil(8) as usize))
                .collect(),
        }
    }
}

/// Fills a buffer with copies of `period`.
pub fn repeat(period: &[u8], mut buffer: TensorViewMut<'_, u8>) -> Result<()> {
    let period = TensorView::from_slice(period, [period.len()])?.to_device(buffer.device())?;
    let (copies, rest) = (buffer.len() / period.len(), buffer.len() % period.len());
    let whole = buffer.view_mut().slice(0, ..copies * period.len())?;
    period.lazy().eval_into(&mut whole.reshape_view([copies, period.len()])?)?;
    Ok(period.slice(0, ..rest)?.lazy().eval_into(&mut buffer.slice(0, copies * period.len()..)?)?)
}

/// The bit pattern of each element.
pub fn unpack(dtype: DType, bytes: &[u8]) -> Vec<u64> {
    let little_endian = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match dtype.bits() {
        4 => bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).map(u64::from).collect(),
        bits => bytes.chunks(bits.div_ceil(8) as usize).map(little_endian).collect(),
    }
}
