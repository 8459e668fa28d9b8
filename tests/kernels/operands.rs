//! Views for the tests, and a comparison of a program's results on them with the CPU's.

use crate::common::{patterns_of, random_patterns, tensor_of, without_nan_payloads};
use castiron::{DType, Device, DynTensor, Program};
use fastrand::Rng;

/// A view of a buffer that ends with the view's last element, so that any overrun is out of bounds.
#[derive(Clone, Debug)]
pub struct View {
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    pub offset: usize,
}

impl View {
    /// `order` has the slowest axis first.
    pub fn dense(shape: &[usize], order: &[usize]) -> Self {
        Self::padded(shape, order, 0)
    }

    pub fn row_major(shape: &[usize]) -> Self {
        Self::dense(shape, &Vec::from_iter(0..shape.len()))
    }

    /// The axes of a row-major tensor, in another order.
    pub fn permuted(shape: &[usize], axes: &[usize]) -> Self {
        let Self { shape, strides, offset } = Self::row_major(shape);
        let (shape, strides) = axes.iter().map(|&axis| (shape[axis], strides[axis])).unzip();
        Self { shape, strides, offset }
    }

    /// With a gap after each run along the fastest axis.
    pub fn padded(shape: &[usize], order: &[usize], gap: usize) -> Self {
        let (mut strides, mut stride) = (vec![0; shape.len()], 1);
        for (depth, &axis) in order.iter().rev().enumerate() {
            strides[axis] = stride as isize;
            stride = stride * shape[axis] + if depth == 0 { gap } else { 0 };
        }
        Self { shape: shape.into(), strides, offset: 0 }
    }

    pub fn starting_at(mut self, offset: usize) -> Self {
        self.offset += offset;
        self
    }

    pub fn spread(mut self, step: isize) -> Self {
        self.strides.iter_mut().for_each(|stride| *stride *= step);
        self
    }

    pub fn flipped(mut self, axis: usize) -> Self {
        self.offset = self.offset.wrapping_add_signed((self.shape[axis] as isize - 1) * self.strides[axis]);
        self.strides[axis] *= -1;
        self
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn capacity(&self) -> usize {
        let reach = self.shape.iter().zip(&self.strides).map(|(len, &stride)| (len - 1) * stride.max(0) as usize);
        self.offset + reach.sum::<usize>() + 1
    }
}

/// Runs a program on views of these buffers.
pub fn run(program: &Program, views: &[View], inputs: &[DynTensor], outputs: &mut [DynTensor]) -> castiron::Result<()> {
    let (input_views, output_views) = views.split_at(inputs.len());
    let sources =
        inputs.iter().zip(input_views).map(|(buffer, view)| buffer.as_strided(&view.shape, &view.strides, view.offset));
    let targets = outputs.iter_mut().zip(output_views);
    let targets = targets.map(|(buffer, view)| buffer.view_mut()?.as_strided(&view.shape, &view.strides, view.offset));
    program.run_into(&sources.collect::<Result<Vec<_>, _>>()?, &mut targets.collect::<Result<Vec<_>, _>>()?)
}

pub fn operand_dtypes(program: &Program) -> Vec<DType> {
    [program.input_dtypes(), program.output_dtypes()].concat()
}

/// Checks every element of every output buffer, the gaps too. `views` has the inputs, then the outputs.
pub fn compare_with_cpu(gpu: &Device, program: &Program, views: &[View], rng: &mut Rng) {
    let dtypes = operand_dtypes(program);
    // Data that repeats with a prime period is quick to make, and still shows any element that is out of place.
    let mut fill = |(&dtype, view): (&DType, &View)| {
        let period = random_patterns(rng, dtype, 1009);
        Vec::from_iter(period.into_iter().cycle().take(view.capacity()))
    };
    let patterns: Vec<_> = dtypes.iter().zip(views).map(&mut fill).collect();
    let context = format!("{program}\non {views:?}");
    let [want, got] = [&Device::cpu(), gpu].map(|device| {
        let upload = |(&dtype, patterns): (&DType, &Vec<u64>)| tensor_of(dtype, patterns).to_device(device).unwrap();
        let mut inputs: Vec<_> = dtypes.iter().zip(&patterns).map(upload).collect();
        let mut outputs = inputs.split_off(program.input_dtypes().len());
        let results =
            run(program, views, &inputs, &mut outputs).and_then(|()| outputs.iter().map(patterns_of).collect());
        results.unwrap_or_else(|error| panic!("{error}\n{context}"))
    });
    let pairs = Vec::<Vec<u64>>::into_iter(want).zip(got).zip(program.output_dtypes());
    for (output, ((want, got), dtype)) in pairs.enumerate().filter(|(_, ((want, got), _))| want != got) {
        let (want, got) = (without_nan_payloads(dtype, &want), without_nan_payloads(dtype, &got));
        if let Some(at) = (0..want.len()).find(|&at| want[at] != got[at]) {
            panic!("output {output} has {:x?} at {at}, and not {:x?}\n{context}", got[at], want[at]);
        }
    }
}

/// Views of one shape. Each kind of loop, aligned or not, comes up often.
pub fn random_views(rng: &mut Rng, inputs: usize, outputs: usize) -> Vec<View> {
    let is_tidy = rng.bool();
    let lengths: &[usize] =
        if is_tidy { &[2, 3, 4, 32, 64, 96, 160, 288] } else { &[1, 2, 3, 5, 31, 33, 70, 129, 301] };
    let shape = loop {
        let shape: Vec<_> = (0..rng.usize(1..=4)).map(|_| lengths[rng.usize(..lengths.len())]).collect();
        if shape.iter().product::<usize>() < 40_000 {
            break shape;
        }
    };
    let mut order = Vec::from_iter(0..shape.len());
    rng.shuffle(&mut order);
    let unit = if is_tidy { 32 } else { 1 };
    let (has_gaps, common_offset, oddity) = (rng.bool(), unit * rng.usize(..40), rng.usize(..6));
    let odd_one = rng.usize(..inputs + outputs);
    let view = |operand: usize| {
        let (mut order, is_odd) = (order.clone(), operand == odd_one || rng.usize(..8) == 0);
        if is_odd && oddity < 3 {
            rng.shuffle(&mut order);
        }
        let gap = if has_gaps && rng.bool() { unit * rng.usize(1..4) } else { 0 };
        let offset = if rng.bool() { common_offset } else { unit * rng.usize(..40) };
        let mut view = View::padded(&shape, &order, gap).starting_at(offset);
        if operand < inputs && rng.usize(..6) == 0 {
            view.strides.iter_mut().for_each(|stride| *stride *= isize::from(rng.bool()));
        }
        match is_odd && (oddity == 3 || rng.usize(..8) == 0) {
            true if rng.bool() => view.spread(rng.isize(2..4)),
            true => view.flipped(rng.usize(..shape.len())),
            false => view,
        }
    };
    (0..inputs + outputs).map(view).collect()
}

/// Brings the thresholds down, so that small tensors take the loops of large ones, in boxes of full size.
pub const AS_IF_LARGE: &str = "cuda_spread_below=0,cuda_min_box=1,cuda_min_boxes=1";

/// A source and a destination for each form of loop: flat, shifted, rows, ragged, three tiles, and then boxes or gathers.
pub fn views_for_each_loop() -> Vec<[View; 2]> {
    let transposed = |shape: &[usize]| [View::dense(shape, &[0, 2, 1]), View::row_major(shape)];
    vec![
        [View::row_major(&[9001]).starting_at(3), View::row_major(&[9001]).starting_at(3)],
        [View::row_major(&[9001]).starting_at(3), View::row_major(&[9001])],
        [View::padded(&[37, 160], &[0, 1], 32), View::row_major(&[37, 160])],
        [View::padded(&[4, 2171], &[0, 1], 2).starting_at(1), View::padded(&[4, 2171], &[0, 1], 3)],
        transposed(&[2, 160, 288]),
        transposed(&[2, 3, 2080]),
        transposed(&[2, 2080, 3]),
        transposed(&[2, 67, 131]),
        transposed(&[2, 3, 2081]),
        transposed(&[2, 2081, 3]),
        [View::row_major(&[7, 301]).spread(3).flipped(1), View::row_major(&[7, 301]).starting_at(1)],
        [View::row_major(&[7, 301]), View::row_major(&[7, 301]).spread(2)],
    ]
}
