//! The work that reduces: norms, softmax and sums of a `bf16` matrix. Each as an expression, and by its definition.

use crate::check::{float, rounded};
use crate::data::Pattern;
use crate::work::Work;
use castiron::{DType, Dyn, Expr, F8E4M3, bf16, nn};
use std::collections::HashMap;

pub const EPSILON: f32 = 1e-5;
pub const LARGEST_FP8: f32 = 448.0;

/// From a head's width to a vocabulary's.
pub const WIDTHS: [usize; 5] = [128, 1024, 4096, 16_384, 128_256];

#[derive(Clone, Copy, PartialEq)]
pub enum Reduction {
    /// Of `x` and a weight.
    RmsNorm,
    /// Of `x`, a residual and a weight. It writes fp8, the sum that is the next residual, and a scale for each row.
    AddRmsNormFp8,
    /// Of `x`, a weight and a bias.
    LayerNorm,
    Softmax,
    RowSum,
    ColumnSum,
    /// The Euclidean norm of all elements.
    TensorNorm,
}

use Reduction::*;

impl Reduction {
    /// Those whose speed depends on the width.
    pub const OF_MATRICES: [Self; 6] = [RmsNorm, AddRmsNormFp8, LayerNorm, Softmax, RowSum, ColumnSum];

    pub fn name(self) -> &'static str {
        match self {
            RmsNorm => "rms_norm",
            AddRmsNormFp8 => "add_rms_norm_fp8",
            LayerNorm => "layer_norm",
            Softmax => "softmax",
            RowSum => "row_sum",
            ColumnSum => "column_sum",
            TensorNorm => "tensor_norm",
        }
    }

    pub fn result_dtype(self) -> DType {
        if self == AddRmsNormFp8 { DType::F8E4M3 } else { DType::BF16 }
    }

    /// How many inputs are matrices, and how many after those are one row.
    pub fn inputs(self) -> [usize; 2] {
        match self {
            RmsNorm => [1, 1],
            AddRmsNormFp8 => [2, 1],
            LayerNorm => [1, 2],
            _ => [1, 0],
        }
    }

    pub fn result_shape(self, shape: &[usize]) -> Vec<usize> {
        match self {
            RowSum => vec![shape[0], 1],
            ColumnSum => vec![1, shape[1]],
            TensorNorm => vec![1, 1],
            _ => shape.into(),
        }
    }

    /// The type and shape of each output after the first.
    pub fn side_outputs(self, shape: &[usize]) -> Vec<(DType, Vec<usize>)> {
        match self {
            AddRmsNormFp8 => vec![(DType::BF16, shape.into()), (DType::F32, vec![shape[0], 1])],
            _ => Vec::new(),
        }
    }

    pub fn outputs(self) -> Vec<Expr<'static, Dyn>> {
        let input = Expr::<bf16>::input;
        let wide = |index| input(index).cast::<f32>();
        let result = match self {
            RmsNorm => nn::rms_norm(wide(0), input(1), EPSILON.into()),
            AddRmsNormFp8 => {
                let sum = input(0) + input(1);
                let y = nn::rms_norm(sum.cast::<f32>(), input(2), EPSILON.into());
                let scale = y.amax(1) / LARGEST_FP8;
                let fp8 = (y * (Expr::scalar(1.0) / &scale)).cast::<F8E4M3>();
                return vec![fp8.into_dyn(), sum.into_dyn(), scale.into_dyn()];
            }
            LayerNorm => nn::layer_norm(wide(0), input(1), input(2), EPSILON.into()),
            Softmax => nn::softmax(wide(0), 1),
            RowSum => wide(0).sum(1),
            ColumnSum => wide(0).sum(0),
            TensorNorm => (wide(0) * wide(0)).sum(..).sqrt(),
        };
        vec![result.cast::<bf16>().into_dyn()]
    }
}

/// The fixed tree over `len` terms from `first` on. Its first part is the largest power of two below the count.
fn tree_sum(first: usize, len: usize, term: &(impl Fn(usize) -> f32 + Sync)) -> f32 {
    if len <= 2 {
        return if len == 1 { term(first) } else { term(first) + term(first + 1) };
    }
    let half = 1 << (len - 1).ilog2();
    let (left, right) = (|| tree_sum(first, half, term), || tree_sum(first + half, len - half, term));
    let (left, right) = if len > 1 << 16 { rayon::join(left, right) } else { (left(), right()) };
    left + right
}

pub fn sum(terms: &[f32]) -> f32 {
    tree_sum(0, terms.len(), &|index| terms[index])
}

pub fn normalized(x: Vec<f32>) -> impl Iterator<Item = f32> {
    let factor = 1.0 / (tree_sum(0, x.len(), &|index| x[index] * x[index]) / x.len() as f32 + EPSILON).sqrt();
    x.into_iter().map(move |x| x * factor)
}

/// Each output before its last rounding. Only the exponential is not castiron's own, to the bit.
pub struct Definition<'a> {
    reduction: Reduction,
    work: &'a Work,
    pattern: &'a Pattern,
    rows: HashMap<usize, Vec<Vec<f32>>>,
}

impl<'a> Definition<'a> {
    pub fn new(reduction: Reduction, work: &'a Work, pattern: &'a Pattern) -> Self {
        Self { reduction, work, pattern, rows: HashMap::new() }
    }

    /// An output's element, by its row-major index.
    pub fn at(&mut self, output: usize, index: usize) -> f32 {
        let (rows, width) = (self.work.shape()[0], self.work.shape()[1]);
        let pattern = self.pattern;
        let x = |position: usize| pattern.value(position);
        match self.reduction {
            RowSum => tree_sum(index * width, width, &x),
            ColumnSum => tree_sum(0, rows, &|row| x(row * width + index)),
            TensorNorm => tree_sum(0, rows * width, &|position| x(position) * x(position)).sqrt(),
            _ => {
                let is_scale = output == 2;
                let (row, column) = if is_scale { (index, 0) } else { (index / width, index % width) };
                if !self.rows.contains_key(&row) {
                    self.rows.insert(row, self.row(row));
                }
                self.rows[&row][output][column]
            }
        }
    }

    /// One row of each output.
    fn row(&self, row: usize) -> Vec<Vec<f32>> {
        let width = self.work.shape()[1];
        let input = |which: usize| {
            let start = self.work.inputs[which].position(row * width);
            (start..start + width).map(|position| self.pattern.value(position))
        };
        let x = Vec::from_iter(input(0));
        vec![match self.reduction {
            AddRmsNormFp8 => {
                let add = |(x, residual): (f32, f32)| float(rounded(x + residual, DType::BF16)) as f32;
                let sum = Vec::from_iter(input(0).zip(input(1)).map(add));
                let y = Vec::from_iter(normalized(sum.clone()).zip(input(2)).map(|(x, weight)| x * weight));
                let scale = y.iter().fold(0f32, |peak, y| peak.max(y.abs())) / LARGEST_FP8;
                return vec![y.iter().map(|y| y * (1.0 / scale)).collect(), sum, vec![scale]];
            }
            LayerNorm => {
                let mean = sum(&x) / width as f32;
                let centred = normalized(x.iter().map(|x| x - mean).collect());
                centred.zip(input(1)).zip(input(2)).map(|((x, weight), bias)| x * weight + bias).collect()
            }
            Softmax => {
                let greatest = x.iter().copied().fold(f32::MIN, f32::max);
                let powers = Vec::from_iter(x.iter().map(|x| (x - greatest).exp()));
                let total = sum(&powers);
                powers.iter().map(|power| power / total).collect()
            }
            _ => normalized(x).zip(input(1)).map(|(x, weight)| x * weight).collect(),
        }]
    }
}
