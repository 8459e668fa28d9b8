//! The quantised formats that are measured, and their scalar definition for a matrix.

use crate::Result;
use crate::check::{float, rounded};
use crate::data::{PERIOD, Pattern};
use crate::work::{Work, bytes_of};
use castiron::quant::{Group, Quantized, Scheme};
use castiron::{DType, Device, Dyn, DynTensor, Expr, Mode, Number, Tensor, TensorView, bf16};
use std::collections::HashMap;

#[derive(Clone, Copy, PartialEq)]
pub struct Quantizer {
    scheme: Scheme,
    runs_down: bool,
    /// It quantises `silu(a) × b`.
    pub is_gated: bool,
}

pub const MXFP8: Quantizer = Quantizer::new(Scheme::MXFP8);
pub const MXFP4: Quantizer = Quantizer::new(Scheme::MXFP4);
pub const NVFP4: Quantizer = Quantizer::new(Scheme::NVFP4);
pub const FP8_ROWS: Quantizer = fp8(Group::Row);
pub const FP8_BLOCKS: Quantizer = fp8(Group::Block(128));
pub const FP8_TILES: Quantizer = fp8(Group::Tile(128, 128));
pub const FP8_TENSOR: Quantizer = fp8(Group::Tensor);
/// Its scales are given, in `bf16`.
pub const INT4: Quantizer = Quantizer::new(Scheme::affine(DType::I4, Group::Block(128)));

const fn fp8(group: Group) -> Quantizer {
    Quantizer::new(Scheme::fp8(DType::F8E4M3, group))
}

fn given_scale(index: usize) -> f32 {
    0.5 + (index % 7) as f32 / 8.0
}

impl Quantizer {
    const fn new(scheme: Scheme) -> Self {
        Self { scheme, runs_down: false, is_gated: false }
    }

    pub const fn down_the_columns(self) -> Self {
        Self { scheme: self.scheme.along(0), runs_down: true, ..self }
    }

    pub const fn swizzled(self) -> Self {
        Self { scheme: self.scheme.swizzled(), ..self }
    }

    pub const fn of_swiglu(self) -> Self {
        Self { is_gated: true, ..self }
    }

    pub fn element(self) -> DType {
        self.scheme.element()
    }

    pub fn runs_down(self) -> bool {
        self.runs_down
    }

    /// What the peers call it.
    pub fn name(self) -> &'static str {
        let known = [
            (MXFP8, "quantize_mx"),
            (MXFP4, "quantize_mx"),
            (FP8_ROWS, "fp8_rows"),
            (FP8_BLOCKS, "fp8_blocks"),
            (FP8_ROWS.of_swiglu(), "silu_mul_fp8_rows"),
            (FP8_BLOCKS.of_swiglu(), "silu_mul_fp8_blocks"),
        ];
        known.into_iter().find(|known| known.0 == self).map_or("quantize", |known| known.1)
    }

    /// A scale for the whole tensor, or for a whole column, takes a pass of its own.
    pub fn passes(self) -> usize {
        1 + usize::from(self.scheme.needs_peak() || self == FP8_ROWS.down_the_columns())
    }

    pub fn stored_bytes(self, shape: &[usize]) -> usize {
        let scales = self.scheme.scale_shape(shape).map_or(0, |shape| shape.iter().product());
        let scale_dtype = if self == INT4 { DType::BF16 } else { self.scheme.scale_dtype() };
        bytes_of(self.element(), shape.iter().product()) + bytes_of(scale_dtype, scales)
    }

    /// What is quantised.
    pub fn source<'a>(self, inputs: &[TensorView<'a, Dyn>]) -> Expr<'a, Dyn> {
        if self.is_gated { inputs[0].lazy().silu() * &inputs[1] } else { inputs[0].lazy() }
    }

    pub fn zeros(self, shape: &[usize], device: &Device) -> Result<Quantized<'static>> {
        if self != INT4 {
            return Ok(Quantized::zeros(self.scheme, shape, device)?);
        }
        let scale_shape = self.scheme.scale_shape(shape)?;
        let scales = (0..scale_shape.iter().product()).map(|index| bf16::from_f32(given_scale(index)));
        let scales = Tensor::from_vec(scales.collect(), scale_shape)?.to_device(device)?;
        let zero = Tensor::from_vec(vec![bf16::ZERO], [])?.to_device(device)?;
        Ok(zero.broadcast(shape)?.lazy().quantize_affine(self.scheme, &scales, None)?)
    }
}

pub struct Definition<'a> {
    quantizer: Quantizer,
    work: &'a Work,
    pattern: &'a Pattern,
    /// For a gated quantiser, `silu(a) × b` wherever in the pattern `a` may lie.
    gated: Option<Vec<f32>>,
    /// The rows and columns that share a scale.
    group: [usize; 2],
    tensor_peak: f32,
    peaks: HashMap<[usize; 2], f32>,
}

/// castiron's `silu` is one of the two values around the exact one, so this takes the CPU's. Its own rows check it.
fn swiglu(work: &Work, pattern: &Pattern) -> Result<Vec<f32>> {
    let silu = DynTensor::from_bytes(pattern.dtype, &pattern.bytes(), [PERIOD])?.lazy().silu().cast::<f32>();
    let distance = work.inputs[1].offset - work.inputs[0].offset;
    let product = |(position, silu): (usize, f32)| rounded(silu * pattern.value(position + distance), work.from);
    Ok(silu.eval()?.to_vec()?.into_iter().enumerate().map(|pair| float(product(pair)) as f32).collect())
}

impl<'a> Definition<'a> {
    pub fn new(quantizer: Quantizer, work: &'a Work, pattern: &'a Pattern) -> Result<Self> {
        let [rows, columns] = [work.shape()[0], work.shape()[1]];
        let tensor_peak = pattern.peak(work.len());
        let along = |len| if quantizer.runs_down { [len, 1] } else { [1, len] };
        let (group, peaks) = match quantizer.scheme.group() {
            Group::Block(len) => (along(len), HashMap::new()),
            Group::Tile(height, width) => ([height, width], HashMap::new()),
            Group::Row => (along(rows.max(columns)), HashMap::new()),
            _ => ([rows, columns], HashMap::from([([0, 0], tensor_peak)])),
        };
        let gated = quantizer.is_gated.then(|| swiglu(work, pattern)).transpose()?;
        Ok(Self { quantizer, work, pattern, gated, group, tensor_peak, peaks })
    }

    fn input(&self, row: usize, column: usize) -> f32 {
        let view = &self.work.inputs[0];
        let position = view.offset + row * view.strides[0] + column * view.strides[1];
        self.gated.as_ref().map_or_else(|| self.pattern.value(position), |gated| gated[position % PERIOD])
    }

    /// The largest magnitude in an element's group.
    fn peak(&mut self, row: usize, column: usize) -> f32 {
        let (shape, [height, width]) = (self.work.shape(), self.group);
        let [top, left] = [row / height * height, column / width * width];
        if !self.peaks.contains_key(&[top, left]) {
            let row = |row| (left..shape[1].min(left + width)).map(move |column| (row, column));
            let values = (top..shape[0].min(top + height)).flat_map(row).map(|(row, column)| self.input(row, column));
            self.peaks.insert([top, left], values.map(f32::abs).fold(0.0, f32::max));
        }
        self.peaks[&[top, left]]
    }

    /// The element at a row-major index, and the value that it stands for.
    pub fn at(&mut self, index: usize) -> (Number, f32) {
        let (dtype, columns) = (self.quantizer.element(), self.work.shape()[1]);
        let (row, column) = (index / columns, index % columns);
        let saturated = |value: f32| Number::from_bits(dtype, Number::from(value).to_bits(dtype, Mode::SATURATE));
        if self.quantizer == INT4 {
            let scale = given_scale(row * columns.div_ceil(self.group[1]) + column / self.group[1]);
            let quotient = float(rounded(self.input(row, column) / scale, DType::BF16));
            let element = saturated(quotient.round_ties_even() as f32);
            return (element, float(element) as f32 * scale);
        }
        let (peak, largest) = (self.peak(row, column), float(saturated(f32::MAX)) as f32);
        let (multiplier, scale, tensor_scale) = match self.quantizer.scheme.scale_dtype() {
            DType::F8E8M0 => {
                let exponent = |value: f32| (value.to_bits() >> 23) as i32;
                let scale = 2f32.powi(exponent(peak) - exponent(largest));
                (1.0 / scale, scale, 1.0)
            }
            DType::F8E4M3 => {
                let global = 2688.0 / self.tensor_peak;
                let scale = float(rounded(peak * (global * (1.0 / 6.0)), DType::F8E4M3)) as f32;
                ((1.0 / (scale * (1.0 / global))).min(f32::MAX), scale, 1.0 / global)
            }
            _ => (largest / peak, 1.0 / (largest / peak), 1.0),
        };
        let element = saturated(self.input(row, column) * multiplier);
        (element, float(element) as f32 * scale * tensor_scale)
    }
}
