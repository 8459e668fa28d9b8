//! The scalar definition of the quantised formats that the catalogue uses, for a row-major matrix.

use crate::check::{float, rounded};
use crate::data::{PERIOD, Pattern};
use crate::work::Work;
use castiron::quant::{Group, Scheme};
use castiron::{DType, Mode, Number};
use std::collections::HashMap;

pub struct Definition<'a> {
    scheme: Scheme,
    pattern: &'a Pattern,
    shape: [usize; 2],
    /// The rows and columns that share a scale.
    group: [usize; 2],
    tensor_peak: f32,
    peaks: HashMap<[usize; 2], f32>,
}

fn peak(pattern: &Pattern, positions: impl Iterator<Item = usize>) -> f32 {
    positions.map(|position| float(pattern.at(position)).abs() as f32).fold(0.0, f32::max)
}

impl<'a> Definition<'a> {
    pub fn new(scheme: Scheme, work: &Work, pattern: &'a Pattern) -> Self {
        let shape = [work.output.shape[0], work.output.shape[1]];
        let tensor_peak = peak(pattern, 0..work.len().min(PERIOD));
        let (group, peaks) = match scheme.group() {
            Group::Block(len) => ([1, len], HashMap::new()),
            Group::Tile(rows, columns) => ([rows, columns], HashMap::new()),
            Group::Row => ([1, shape[1]], HashMap::new()),
            _ => (shape, HashMap::from([([0, 0], tensor_peak)])),
        };
        Self { scheme, pattern, shape, group, tensor_peak, peaks }
    }

    /// The element at an index, and the value that it stands for.
    pub fn at(&mut self, index: usize) -> (Number, f32) {
        let ([rows, columns], [height, width]) = (self.shape, self.group);
        let [top, left] = [index / columns / height * height, index % columns / width * width];
        let peak = *self.peaks.entry([top, left]).or_insert_with(|| {
            let row = |row| (left..columns.min(left + width)).map(move |column| row * columns + column);
            peak(self.pattern, (top..rows.min(top + height)).flat_map(row))
        });
        let dtype = self.scheme.element();
        let saturated = |value: f32| Number::from_bits(dtype, Number::from(value).to_bits(dtype, Mode::SATURATE));
        let largest = float(saturated(f32::MAX)) as f32;
        let (multiplier, scale, tensor_scale) = match self.scheme.scale_dtype() {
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
        let element = saturated(float(self.pattern.at(index)) as f32 * multiplier);
        (element, float(element) as f32 * scale * tensor_scale)
    }
}
