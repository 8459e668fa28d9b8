//! Views and destinations, against ndarray.

use crate::common::{devices, patterns_of, random_patterns, tensor_of, without_nan_payloads};
use crate::{assert_refused, vector};
use castiron::{DType, Expr, INFER, Mode, Number, Order, Tensor, TensorView, TensorViewMut, U4};
use fastrand::Rng;
use ndarray::{ArrayD, ArrayViewMutD, Axis, Slice};

/// A view that ndarray and both kinds of tensor can take.
#[derive(Debug)]
pub enum Step {
    Permute(Vec<usize>),
    Slice { axis: usize, start: usize, end: usize, step: isize },
    Unsqueeze(usize),
    Squeeze(usize),
}

macro_rules! apply {
    ($tensor:expr, $steps:expr) => {
        $steps.iter().fold($tensor, |tensor, step| {
            match *step {
                Step::Permute(ref axes) => tensor.permute(axes),
                Step::Slice { axis, start, end, step } => tensor.slice_step(axis, start..end, step),
                Step::Unsqueeze(axis) => tensor.unsqueeze(axis),
                Step::Squeeze(axis) => tensor.squeeze(axis),
            }
            .unwrap()
        })
    };
}

/// Takes random views of an array, and says which.
fn random_view<'a>(rng: &mut Rng, mut array: ArrayViewMutD<'a, u64>) -> (ArrayViewMutD<'a, u64>, Vec<Step>) {
    let mut steps = Vec::new();
    for _ in 0..rng.usize(..5) {
        let (rank, axis) = (array.ndim(), rng.usize(..array.ndim().max(1)));
        steps.push(match rng.u8(..6) {
            0 | 1 => {
                let mut axes: Vec<_> = (0..rank).collect();
                rng.shuffle(&mut axes);
                array = array.permuted_axes(axes.clone());
                Step::Permute(axes)
            }
            2..5 if rank > 0 => {
                let len = array.shape()[axis];
                let (start, step) = (rng.usize(..=len / 3), [1, 1, -1, 2, -3][rng.usize(..5)]);
                let end = len - rng.usize(..=len / 4);
                array.slice_axis_inplace(Axis(axis), Slice::from(start..end).step_by(step));
                Step::Slice { axis, start, end, step }
            }
            _ if array.shape().get(axis) == Some(&1) => {
                array = array.remove_axis(Axis(axis));
                Step::Squeeze(axis)
            }
            _ => {
                array = array.insert_axis(Axis(axis));
                Step::Unsqueeze(axis)
            }
        });
    }
    (array, steps)
}

fn random_array(rng: &mut Rng, dtype: DType) -> ArrayD<u64> {
    let rank = rng.usize(..5);
    let lens: &[usize] = if rank > 2 { &[1, 2, 3, 4, 9] } else { &[1, 3, 16, 37, 64, 130] };
    let shape: Vec<usize> = (0..rank).map(|_| lens[rng.usize(..lens.len())]).collect();
    ArrayD::from_shape_vec(&shape[..], random_patterns(rng, dtype, shape.iter().product())).unwrap()
}

fn upload(array: &ArrayD<u64>, dtype: DType, device: &castiron::Device) -> castiron::DynTensor {
    tensor_of(dtype, array.as_slice().unwrap()).reshape(array.shape()).unwrap().to_device(device).unwrap()
}

/// One pair for each width on either side, so that a GPU compiles few kernels.
const PAIRS: [(DType, DType); 5] = [
    (DType::I4, DType::I4),
    (DType::F32, DType::F4E2M1),
    (DType::U8, DType::F64),
    (DType::I64, DType::BF16),
    (DType::F16, DType::I8),
];

#[test]
fn random_views_read_as_in_ndarray() {
    for device in devices() {
        let mut rng = Rng::with_seed(5);
        for (from, to) in PAIRS.into_iter().cycle().take(300) {
            let mut array = random_array(&mut rng, from);
            let whole = upload(&array, from, device);
            let (view, steps) = random_view(&mut rng, array.view_mut());
            let mut shape: Vec<_> =
                view.shape().iter().map(|&len| if len == 1 { rng.usize(1..4) } else { len }).collect();
            shape.splice(..0, rng.bool().then_some(2));
            let (view, tensor) = (view.broadcast(&shape[..]).unwrap(), apply!(whole, steps).broadcast(&shape).unwrap());

            let mut axes: Vec<_> = (0..shape.len()).collect();
            rng.shuffle(&mut axes);
            let order = [Order::Keep, Order::RowMajor, Order::ColumnMajor, Order::Axes(&axes)][rng.usize(..4)];
            let result = tensor.lazy().cast_to(to, Mode::new()).eval_ordered(order).unwrap();
            let want: Vec<_> =
                view.iter().map(|&bits| Number::from_bits(from, bits).to_bits(to, Mode::new())).collect();
            let got = patterns_of(&result).unwrap();
            assert_eq!(
                without_nan_payloads(to, &got),
                without_nan_payloads(to, &want),
                "{tensor:?} to {to}, {order:?}"
            );
            assert_eq!(result.contiguous(order).unwrap().strides(), result.strides());
        }
    }
}

#[test]
fn random_destinations_keep_their_gaps() {
    for device in devices() {
        let mut rng = Rng::with_seed(6);
        for (from, to) in PAIRS.into_iter().cycle().take(200) {
            let mut array = random_array(&mut rng, to);
            let mut whole = upload(&array, to, device);
            let (mut view, steps) = random_view(&mut rng, array.view_mut());
            let source = ArrayD::from_shape_vec(view.shape(), random_patterns(&mut rng, from, view.len())).unwrap();
            view.zip_mut_with(&source, |old, &bits| *old = Number::from_bits(from, bits).to_bits(to, Mode::new()));

            let mut destination = apply!(whole.view_mut().unwrap(), steps);
            upload(&source, from, device).lazy().cast_to(to, Mode::new()).eval_into(&mut destination).unwrap();
            let (got, want) = (patterns_of(&whole).unwrap(), array.as_slice().unwrap());
            assert_eq!(without_nan_payloads(to, &got), without_nan_payloads(to, want), "{whole:?} through {steps:?}");
        }
    }
}

#[test]
fn reshape_copies_exactly_when_ndarray_does() {
    let mut rng = Rng::with_seed(7);
    for _ in 0..3000 {
        let mut array = random_array(&mut rng, DType::U64);
        let whole = upload(&array, DType::U64, &castiron::Device::cpu());
        let (view, steps) = random_view(&mut rng, array.view_mut());
        let (tensor, mut left, mut shape) = (apply!(whole, steps), view.len(), Vec::new());
        while rng.u8(..3) > 0 {
            shape.push(rng.choice((1..=9).filter(|len| left % len == 0).collect::<Vec<_>>()).unwrap());
            left /= shape[shape.len() - 1];
        }
        let inferred = rng.usize(..=shape.len());
        shape.insert(inferred, left);
        let (ours, theirs) =
            [(Order::RowMajor, ndarray::Order::RowMajor), (Order::ColumnMajor, ndarray::Order::ColumnMajor)]
                [rng.usize(..2)];
        let want = view.to_shape((shape.clone(), theirs)).unwrap();
        shape[inferred] = INFER;
        let got = tensor.reshape_ordered(&shape, ours).unwrap();
        assert_eq!(
            (got.shape(), patterns_of(&got).unwrap()),
            (want.shape(), want.iter().copied().collect()),
            "{tensor:?}"
        );
        assert!(
            tensor.reshape_view_ordered(&shape, ours).is_ok() || !want.is_view(),
            "{tensor:?} to {shape:?} needs no copy"
        );
    }
}

#[test]
fn a_result_keeps_its_sources_axis_order() {
    let x = Tensor::from_vec(vec![0f32; 24], [2, 3, 4]).unwrap().permute([2, 0, 1]).unwrap();
    assert_eq!(x.cast::<u8>().unwrap().strides(), x.strides());
    assert_eq!(x.slice_step(0, .., -2).unwrap().cast::<u8>().unwrap().strides(), [1, 6, 2]);
    let plan = |x: &Tensor<f32>, order| x.lazy().plan(order).unwrap().to_string();
    assert!(plan(&x, Order::Keep).starts_with("flat loop over [24]"));
    assert!(plan(&x, Order::RowMajor).starts_with("loop tiled on axes 0 and 1 over [4, 6]"));
    assert!(plan(&x.slice(0, 1..).unwrap(), Order::Keep).starts_with("row loop over [6, 3]"));
    assert!(plan(&x.slice_step(0, .., 2).unwrap(), Order::Keep).starts_with("gather loop over [12]"));
}

#[test]
fn views_and_same_type_casts_share_the_buffer() {
    let mut x = Tensor::from_vec(vec![1f32; 6], [2, 3]).unwrap();
    let address = x.as_slice().unwrap().as_ptr();
    for shared in [x.cast::<f32>(), x.reshape([6]), x.contiguous(Order::RowMajor), x.to_host()] {
        assert_eq!(shared.unwrap().as_slice().unwrap().as_ptr(), address);
    }
    let view = x.flip(0).unwrap();
    assert_refused(x.view_mut(), &["still holds its buffer"]);
    assert_eq!(view.as_slice(), None);
    drop(view);
    assert!(x.view_mut().is_ok());
}

#[test]
fn bad_views_are_refused_with_their_shapes() {
    let mut x = Tensor::from_vec(vec![7u8; 6], [2, 3]).unwrap();
    assert_refused(Tensor::from_vec(vec![0u8; 5], [2, 3]), &["[2, 3]", "6", "5"]);
    assert_refused(x.transpose(0, 2), &["[2, 3]", "axis 2"]);
    assert_refused(x.permute([1, 1]), &["[1, 1]", "once"]);
    assert_refused(x.contiguous(Order::Axes(&[0])), &["[0]", "once"]);
    assert_refused(x.slice(1, 2..=usize::MAX), &["[2, 3]", "axis 1"]);
    assert_refused(x.slice_step(1, .., 0), &["step"]);
    assert_refused(x.squeeze(0), &["length 1"]);
    assert_refused(x.unsqueeze(3), &["axis 3"]);
    assert_refused(x.broadcast([3, 3]), &["[2, 3]", "[3, 3]"]);
    assert_refused(x.reshape([4, INFER]), &["[4, INFER]", "6 elements"]);
    assert_refused(x.reshape([INFER, INFER]), &["more than one"]);
    assert_refused(x.transpose(0, 1).unwrap().reshape_view([6]), &["needs a copy"]);
    assert_refused(x.as_strided([2, 3], [3, 1], 1), &["[2, 3]", "[3, 1]", "1 to 6", "buffer of 6"]);
    assert_refused(x.as_strided([2], [1, 1], 0), &["1 axes", "2 strides"]);
    assert_refused(x.as_strided([3, 3], [isize::MIN, isize::MAX], usize::MAX), &["reaches"]);
    assert_refused(x.as_strided([1; 33], [0; 33], 0), &["32 axes"]);
    assert_refused(x.view_as(DType::F32, [2]), &["6 bytes"]);
    assert_refused(x.reshape([6]).unwrap().slice(0, 1..5).unwrap().view_as(DType::U16, [2]), &["aligned"]);
    assert_refused(x.typed::<f32>(), &["f32", "u8"]);

    let mut overlapping = x.view_mut().unwrap().as_strided([2, 3], [2, 1], 0).unwrap();
    assert_refused(Expr::scalar(0).eval_into(&mut overlapping), &["[2, 1]", "overlap"]);
    let other = Tensor::from_vec(vec![0u8; 12], [2, 2, 3]).unwrap();
    assert_refused(other.lazy().eval_into(&mut x.view_mut().unwrap()), &["[2, 3]", "[2, 2, 3]"]);
    assert_eq!(x.to_vec().unwrap(), [7; 6]);
}

#[test]
fn no_view_reaches_misaligned_elements() {
    let mut words = [0u64; 9];
    for (&dtype, skipped) in DType::ALL.iter().flat_map(|dtype| (0..8).map(move |skipped| (dtype, skipped))) {
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[skipped..][..64];
        let (is_aligned, len) = (skipped % dtype.bytes_for(1).unwrap() == 0, 128 / dtype.bytes_for(2).unwrap());
        let shared = TensorView::from_slice(bytes, [64]).unwrap();
        // No bytes are no elements of any type, wherever they lie.
        let empty = shared.slice(0, ..0).unwrap().view_as(dtype, [0]).unwrap();
        let mut results = vec![empty.as_strided([len], [1], 0).map(drop), shared.view_as(dtype, [len]).map(drop)];
        assert_refused(empty.as_strided([len + 1], [1], 0), &["reaches"]);
        assert!(empty.broadcast([1]).is_err() && empty.reshape([1]).is_err());
        let mutable = TensorViewMut::from_slice(bytes, [64]).unwrap().slice(0, ..0).unwrap();
        results.push(mutable.view_as(dtype, [0]).unwrap().as_strided([len], [1], 0).map(drop));
        for result in results {
            if is_aligned { result.unwrap() } else { assert_refused(result, &["aligned", dtype.name()]) }
        }
    }
}

/// Tiles of 66 columns have no padding in the staging memory, and the last one, of 64, once added its own.
#[test]
fn a_short_last_tile_fits_the_staging_memory() {
    let x = Tensor::from_vec((0..130 * 31).collect::<Vec<u64>>(), [130, 31]).unwrap();
    let want = (0..31).flat_map(|row| (0..130).map(move |column| column * 31 + row));
    assert!(x.transpose(0, 1).unwrap().to_vec().unwrap().into_iter().eq(want));
}

#[test]
fn odd_shapes_work() {
    for device in devices() {
        let x = vector(device, &[1u8, 2, 3, 4]);
        let read = |view: castiron::Result<Tensor<u8>>| view.unwrap().cast::<f64>().unwrap().to_vec().unwrap();
        assert_eq!(read(x.as_strided([0; 0], [0; 0], 2)), [3.0]);
        assert_eq!(read(x.as_strided([1, 2], [isize::MIN, 2], 1).and_then(|x| x.flip(0))), [2.0, 4.0]);
        assert_eq!(read(x.as_strided([3, 0], [isize::MAX, 9], 99).and_then(|x| x.flip(0))), [0.0; 0]);
        assert_eq!(read(x.slice_step(0, .., isize::MIN)), [4.0]);
        assert_refused(x.as_strided([1 << 50], [0], 0).unwrap().cast::<f64>(), &["allocate", "9007199254740992"]);

        // No two of these sixteen axes merge.
        let counted: Vec<u16> = (0..=u16::MAX).collect();
        let reversed =
            vector(device, &counted).reshape([2; 16]).unwrap().permute((0..16).rev().collect::<Vec<_>>()).unwrap();
        assert!(reversed.to_vec().unwrap().into_iter().eq(counted.into_iter().map(u16::reverse_bits)));
    }
}

#[test]
fn a_transpose_with_more_tiles_than_a_grid_is_tall() {
    const ROWS: usize = 2_097_121;
    let elements: Vec<u8> = (0..2 * ROWS).map(|index| (index % 251) as u8).collect();
    for device in devices() {
        let tall = vector(device, &elements).reshape([ROWS, 2]).unwrap();
        let wide = tall.transpose(0, 1).unwrap().contiguous(Order::RowMajor).unwrap();
        assert!(wide.to_vec().unwrap().iter().eq(elements.iter().step_by(2).chain(elements[1..].iter().step_by(2))));
        assert!(wide.transpose(0, 1).unwrap().to_vec().unwrap() == elements);
    }
}

#[test]
fn four_bit_elements_pack_low_nibble_first() {
    for device in devices() {
        let x = vector(device, &[1, 2, 3, 4, 5].map(U4::from_bits));
        assert_eq!(x.to_bytes().unwrap(), [0x21, 0x43, 0x05]);
        assert_eq!(x.slice(0, 1..4).unwrap().to_bytes().unwrap(), [0x32, 0x04]);
        assert_eq!(x.slice(0, ..3).unwrap().to_bytes().unwrap(), [0x21, 0x03]);
        let mut bytes = vector(device, &[0xffu8; 2]);
        let mut middle = bytes.view_mut().unwrap().view_as(DType::U4, [4]).unwrap().slice(0, 1..3).unwrap();
        x.slice(0, 3..).unwrap().into_dyn().lazy().eval_into(&mut middle).unwrap();
        assert_eq!(bytes.to_vec().unwrap(), [0x4f, 0xf5]);
    }
}
