//! A tensor as the definition sees it: no device and no layout.

use crate::common::{patterns_of, random_patterns, tensor_of};
use crate::trial::Trial;
use castiron::{DType, DynTensor, Mode, Number, TensorView, traits::Kind};

#[derive(Clone)]
pub struct Values {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Canonical bit patterns, in row-major order.
    pub codes: Vec<u64>,
}

/// For each element of `shape` in row-major order, the sum over its axes of `step(axis, index)`.
pub fn addresses(shape: &[usize], step: impl Fn(usize, usize) -> isize) -> Vec<isize> {
    let (step, axes) = (&step, shape.iter().enumerate());
    axes.fold(vec![0], |outer, (axis, &len)| {
        outer.iter().flat_map(|start| (0..len).map(move |index| start + step(axis, index))).collect()
    })
}

/// For each element of `shape`, the row-major number of its group, which spans `group[axis]` indices on each axis.
pub fn group_numbers(shape: &[usize], group: &[usize]) -> Vec<usize> {
    let count = |axis: usize| shape[axis].div_ceil(group[axis]);
    let strides = Vec::from_iter((0..shape.len()).map(|axis| (axis + 1..shape.len()).map(count).product::<usize>()));
    let numbers = addresses(shape, |axis, index| (index / group[axis] * strides[axis]) as isize);
    numbers.into_iter().map(|number| number as usize).collect()
}

pub fn convert(code: u64, from: DType, to: DType) -> u64 {
    Number::from_bits(from, code).to_bits(to, Mode::new())
}

/// Exact for every float type.
pub fn float(dtype: DType, code: u64) -> f64 {
    f64::from_bits(convert(code, dtype, DType::F64))
}

pub fn rounded(value: impl Into<Number>, dtype: DType) -> u64 {
    value.into().to_bits(dtype, Mode::new())
}

impl Values {
    /// Any bit patterns, and small numbers.
    pub fn random(trial: &mut Trial, dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into(), codes: random_patterns(&mut trial.rng, dtype, shape.iter().product()) }
    }

    /// Finite numbers whose magnitude changes now and then, so that sums round and scales differ. In a quarter of the
    /// tensors it ranges widely, and a few values are not finite.
    pub fn natural(trial: &mut Trial, dtype: DType, shape: &[usize]) -> Self {
        let (len, is_wild, mut spread) = (shape.iter().product::<usize>(), trial.one_in(4), 50.0);
        let mut draw = |_| {
            if trial.one_in(50) {
                let extreme = 2f64.powi(if is_wild { trial.rng.i32(-150..128) } else { -14 });
                spread = trial.pick(&[0.0, 0.02, 1.0, 300.0, extreme]);
            }
            match is_wild && trial.rng.usize(..len) < 2 {
                true => trial.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]),
                false => (trial.rng.f64() - 0.5) * spread,
            }
        };
        Self { dtype, shape: shape.into(), codes: (0..len).map(|index| rounded(draw(index), dtype)).collect() }
    }

    pub fn of(tensor: &TensorView<'_, impl Kind>) -> Self {
        let codes = patterns_of(&tensor.to_host().unwrap()).unwrap();
        Self { dtype: tensor.dtype(), shape: tensor.shape().into(), codes }
    }

    /// Row-major, on the CPU.
    pub fn tensor(&self) -> DynTensor {
        tensor_of(self.dtype, &self.codes).reshape(&self.shape).unwrap()
    }

    /// `code` takes an element's row-major index and its pattern.
    pub fn map(&self, dtype: DType, code: impl Fn(usize, u64) -> u64) -> Self {
        let codes = self.codes.iter().enumerate().map(|(index, &old)| code(index, old)).collect();
        Self { dtype, shape: self.shape.clone(), codes }
    }

    /// `mode` is as [`Trial::mode`] gives it.
    pub fn cast(&self, to: DType, (mode, first): (Mode, Option<u64>)) -> Self {
        let mode_at = |index: usize| first.map_or(mode, |first| mode.offset(first + index as u64));
        self.map(to, |index, code| Number::from_bits(self.dtype, code).to_bits(to, mode_at(index)))
    }

    /// Repeats each value over its group, as in [`group_numbers`].
    pub fn spread(&self, shape: &[usize], group: &[usize]) -> Self {
        let codes = group_numbers(shape, group).into_iter().map(|number| self.codes[number]).collect();
        Self { dtype: self.dtype, shape: shape.into(), codes }
    }

    /// To a shape of the same rank.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        self.spread(shape, &Vec::from_iter(shape.iter().zip(&self.shape).map(|(len, own)| len / own)))
    }

    /// Which NaN a result is may differ.
    pub fn are_same(dtype: DType, a: u64, b: u64) -> bool {
        let is_nan = |code| Number::from_bits(dtype, code).is_nan() && code >> 1 >> (dtype.bits() - 1) == 0;
        a == b || (is_nan(a) && is_nan(b))
    }

    pub fn assert_equals(&self, want: &Self, what: &str) {
        assert_eq!((self.dtype, &self.shape), (want.dtype, &want.shape), "{what}");
        let pairs = self.codes.iter().zip(&want.codes).enumerate();
        let mut wrong = pairs.filter(|&(_, (&got, &want))| !Self::are_same(self.dtype, got, want));
        if let Some((index, (got, want))) = wrong.next() {
            panic!("element {index} of {what} is {got:#x}, not {want:#x}, and {} more are wrong", wrong.count());
        }
    }
}
