//! Integers with given scales and zero points.

use crate::common::{self, tensor_of};
use crate::model::Model;
use crate::{assert_same, devices, fetched, floats, random_tensor, scrambled, tensor};
use castiron::quant::{Group, Scheme};
use castiron::{DType::*, DynTensor, Mode, Tensor};
use fastrand::Rng;
use serde::Deserialize;

#[test]
fn every_group_axis_and_element_type() {
    let (mut rng, shape) = (Rng::with_seed(1), [3, 10, 13]);
    let groups = [Group::Tensor, Group::Channel, Group::Row, Group::Block(4), Group::Block(5), Group::Tile(2, 4)];
    let models = groups.into_iter().flat_map(|group| [I8, U8, I4, U4].map(|element| Scheme::affine(element, group)));
    for model in models.flat_map(|scheme| (0..3).map(move |axis| Model::new(scheme, axis))) {
        let (scheme, x) = (model.scheme(), random_tensor(&mut rng, F32, &shape, true));
        let Ok(scale_shape) = scheme.scale_shape(&shape) else { continue };
        let count = scale_shape.iter().product();
        let scales = Tensor::from_vec((0..count).map(|_| 0.01 + rng.f32()).collect(), &scale_shape).unwrap().into_dyn();
        let points = tensor_of(scheme.element(), &common::random_patterns(&mut rng, scheme.element(), count));
        let points = rng.bool().then(|| points.reshape(&scale_shape).unwrap());

        let (by, plus) = (floats(&scales), points.as_ref().map_or(vec![0.0; count], floats));
        let steps = floats(&x).into_iter().zip(model.scale_indices(&shape));
        let steps = steps.map(|(x, index)| (x / by[index]).round_ties_even() + plus[index]).collect();
        let want = Tensor::from_vec(steps, shape).unwrap().cast_to(scheme.element(), Mode::SATURATE).unwrap();
        // On a GPU nearly every case is several kernels to compile.
        let is_sampled = rng.usize(..12) == 0;
        for device in devices().filter(|device| device.is_cpu() || is_sampled) {
            let [x, scales] = [&x, &scales].map(|part| scrambled(&mut rng, part, device));
            let points = points.as_ref().map(|points| scrambled(&mut rng, points, device));
            let q = x.lazy().quantize_affine(scheme, &scales, points.as_ref()).unwrap();
            assert_same(&fetched(q.elements()), &want, &format!("{q:?}"));
            assert_same(&q.dequantize::<f32>().unwrap(), &model.dequantize(&q.clone().into_parts()), &format!("{q:?}"));
        }
    }
}

#[test]
fn ties_go_to_even_before_the_zero_point_is_added() {
    for device in devices() {
        let x = tensor(&[1.0, 3.0, -1.0, 1e30, f32::NEG_INFINITY, f32::NAN], &[6], device);
        let (scale, point) = (tensor(&[2.0], &[1], device), tensor_of(I8, &[1]).to_device(device).unwrap());
        let mut q = x.lazy().quantize_affine(Scheme::affine(I8, Group::Tensor), &scale, Some(&point)).unwrap();
        assert_eq!(floats(q.elements()), [1.0, 3.0, 1.0, 127.0, -128.0, 0.0]);
        (x.lazy() * &scale).quantize_into(&mut q).unwrap();
        assert_eq!(floats(q.elements()), [2.0, 4.0, 0.0, 127.0, -128.0, 0.0]);
    }
}

/// Bit patterns, row-major.
#[derive(Deserialize)]
struct Array {
    dtype: String,
    shape: Vec<usize>,
    data: Vec<u64>,
}

impl Array {
    fn tensor(&self) -> DynTensor {
        tensor_of(self.dtype.parse().unwrap(), &self.data).reshape(&self.shape).unwrap()
    }
}

#[derive(Deserialize)]
struct Case {
    axis: usize,
    block_size: usize,
    x: Array,
    scales: Array,
    zero_points: Option<Array>,
    quantized: Array,
    dequantized: Array,
}

#[test]
#[ignore = "scripts/check-onnx.py runs it, with cases from ONNX's reference implementation"]
fn agrees_with_onnx() {
    let Some(path) = std::env::var_os("CASTIRON_ONNX_CASES") else {
        return common::skip("CASTIRON_ONNX_CASES names no file");
    };
    let cases: Vec<Case> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert!(!cases.is_empty() && devices().count() > 0);
    for (case, device) in cases.iter().flat_map(|case| devices().map(move |device| (case, device))) {
        let group = match (case.block_size, case.scales.shape.len()) {
            (0, 0) => Group::Tensor,
            (0, _) => Group::Channel,
            (len, _) => Group::Block(len),
        };
        let (want, values) = (case.quantized.tensor(), case.dequantized.tensor());
        let upload = |array: &Array| array.tensor().to_device(device).unwrap();
        let (scheme, points) =
            (Scheme::affine(want.dtype(), group).along(case.axis), case.zero_points.as_ref().map(upload));
        let q = upload(&case.x).lazy().quantize_affine(scheme, &upload(&case.scales), points.as_ref()).unwrap();
        assert_same(&fetched(q.elements()), &want, &format!("quantising to {q:?}"));
        assert_same(&q.dequantize_to(values.dtype(), Mode::new()).unwrap(), &values, &format!("dequantising {q:?}"));
    }
    println!("{} cases agree with ONNX on {:?}", cases.len(), Vec::from_iter(devices()));
}
