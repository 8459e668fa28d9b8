//! MX, NVFP4 and scaled fp8 at every kind of shape and layout.

use crate::common::process::{Child, is_child};
use crate::model::{Model, Scales};
use crate::{assert_same, devices, fetched, random_tensor, scrambled, tensor};
use castiron::quant::{Group, Parts, Quantized, ScaleRule, Scheme};
use castiron::{DType::*, Device, DynTensor, Expr, Mode, bf16};
use fastrand::Rng;

pub const SCHEMES: [Scheme; 9] = [
    Scheme::MXFP8,
    Scheme::mx(F4E2M1, ScaleRule::Rceil),
    Scheme::NVFP4,
    Scheme::fp8(F8E4M3, Group::Tensor),
    Scheme::fp8(F8E4M3, Group::Row),
    Scheme::fp8(F8E4M3, Group::Block(128)),
    Scheme::fp8(F8E4M3, Group::Tile(128, 128)),
    Scheme::fp8(F8E4M3, Group::Block(7)),
    Scheme::fp8(F8E4M3, Group::Tile(3, 24)),
];

/// Every axis that the scheme can take, swizzled and not.
pub fn models(scheme: Scheme, shape: &[usize]) -> Vec<Model> {
    let plain = (0..shape.len()).map(|axis| Model::new(scheme, axis));
    let swizzled =
        |model: Model| [Scales::Plain, Scales::Swizzled, Scales::SwizzledPerMatrix].map(|scales| model.with(scales));
    plain.flat_map(swizzled).filter(|model| model.scheme().scale_shape(shape).is_ok()).collect()
}

fn check(model: Model, x: &DynTensor) -> Quantized<'static> {
    let q = x.quantize(model.scheme()).unwrap();
    model.check(&q, &fetched(x), &format!("{x:?}"));
    q
}

#[test]
fn contiguous_tensors_of_any_shape_along_any_axis() {
    let shapes: [&[usize]; 12] = [
        &[1],
        &[33],
        &[256],
        &[5, 70],
        &[7, 33],
        &[3, 72],
        &[130, 136],
        &[256, 128],
        &[2, 17_000],
        &[2, 1001],
        &[3, 40, 16],
        &[1, 2, 1, 64],
    ];
    let mut rng = Rng::with_seed(1);
    for shape in shapes {
        for model in SCHEMES.into_iter().flat_map(|scheme| models(scheme, shape)) {
            let is_wild = rng.bool();
            let x = random_tensor(&mut rng, BF16, shape, is_wild);
            devices().for_each(|device| _ = check(model, &x.to_device(device).unwrap()));
        }
    }
}

#[test]
fn every_input_and_element_type() {
    let mut rng = Rng::with_seed(2);
    let elements = [F8E4M3, F8E5M2, F6E2M3, F6E3M2, F4E2M1];
    let mx = elements
        .into_iter()
        .flat_map(|element| [ScaleRule::Floor, ScaleRule::Rceil].map(|rule| Scheme::mx(element, rule)));
    let others = [
        Scheme::NVFP4,
        Scheme::fp8(F8E5M2, Group::Tensor),
        Scheme::fp8(F8E5M2, Group::Row),
        Scheme::fp8(F8E4M3Fnuz, Group::Block(128)),
    ];
    let common = mx.chain(others).flat_map(|scheme| [F32, F16, BF16].map(|dtype| (scheme, dtype)));
    for (scheme, dtype) in common.chain([F64, F8E5M2, I32, F4E2M1, Bool].map(|dtype| (Scheme::MXFP8, dtype))) {
        let x = random_tensor(&mut rng, dtype, &[24, 320], true);
        devices().for_each(|device| _ = check(Model::new(scheme, 1), &x.to_device(device).unwrap()));
    }
}

/// Each 16-bit pattern, in blocks whose peaks put it at every distance below their scale.
#[test]
fn every_bf16_under_a_range_of_scales() {
    let in_turns = (0..20u16).zip([F8E4M3, F8E5M2, F6E2M3, F6E3M2, F4E2M1].into_iter().cycle());
    // These lie around the subnormals, where the CPU changes its method.
    let near_subnormals =
        (13..20).map(|distance| (distance, F8E4M3)).chain((27..34).map(|distance| (distance, F8E5M2)));
    for (distance, element) in in_turns.chain(near_subnormals) {
        let block = |first: u16| {
            let peak = ((first & 0x7fff) + 15).saturating_add(distance * 131).min(0x7f80);
            (0..16).flat_map(move |index| [first + index, peak]).map(bf16::from_bits)
        };
        let values: Vec<_> = (0..=u16::MAX).step_by(16).flat_map(block).collect();
        let x = castiron::Tensor::from_vec(values, [4096, 32]).unwrap().into_dyn();
        let rule = if distance % 2 == 0 { ScaleRule::Floor } else { ScaleRule::Rceil };
        devices().for_each(|device| _ = check(Model::new(Scheme::mx(element, rule), 1), &x.to_device(device).unwrap()));
    }
}

#[test]
fn strided_sources_and_destinations() {
    let mut rng = Rng::with_seed(3);
    for round in 0..180 {
        let (scheme, rank) = (SCHEMES[round % SCHEMES.len()], rng.usize(2..5));
        let lens: &[usize] = if rank == 2 { &[1, 8, 33, 64, 130] } else { &[1, 2, 3, 8, 18] };
        let shape: Vec<usize> = (0..rank).map(|_| *rng.choice(lens).unwrap()).collect();
        let (model, is_wild) = (rng.choice(models(scheme, &shape)).unwrap(), rng.bool());
        let x = random_tensor(&mut rng, F32, &shape, is_wild);
        for device in devices() {
            let (source, mut rng) = (scrambled(&mut rng, &x, device), rng.fork());
            let fresh = source.quantize(model.scheme()).unwrap();
            model.check(&fresh, &x, &format!("{source:?}"));

            let mut parts = Quantized::zeros(model.scheme(), &shape, &Device::cpu()).unwrap().into_parts();
            parts.elements = scrambled(&mut rng, &parts.elements, device);
            // The padding of swizzled scales must become zero.
            let stale = Expr::scalar(9f32).cast_to(parts.scales.dtype(), Mode::new());
            stale.eval_into(&mut parts.scales.view_mut().unwrap()).unwrap();
            parts.scales = scrambled(&mut rng, &parts.scales, device);
            parts.tensor_scale = parts.tensor_scale.map(|scale| scale.to_device(device).unwrap());
            let mut q = Quantized::from_parts(model.scheme(), parts).unwrap();
            source.quantize_into(&mut q).unwrap();
            model.check(&q, &x, &format!("{source:?} into {q:?}"));
        }
    }
}

#[test]
fn the_gaps_in_a_destination_stay_as_they_are() {
    for device in devices() {
        let buffer = DynTensor::from_bytes(F4E2M1, &[0x55; 6], [12]).unwrap().to_device(device).unwrap();
        let scales = DynTensor::from_bytes(F8E8M0, &[0; 2], [2, 1]).unwrap().to_device(device).unwrap();
        let parts = Parts::new(buffer.as_strided([2, 3], [5, 1], 1).unwrap(), scales);
        drop(buffer);
        let mut q = Quantized::from_parts(Scheme::MXFP4, parts).unwrap();
        tensor(&[0.5, 1.0, 6.0, -6.0, 1.5, 2.0], &[2, 3], device).quantize_into(&mut q).unwrap();
        let whole = q.elements().as_strided([12], [1], 0).unwrap();
        assert_eq!(whole.to_bytes().unwrap(), [0x15, 0x72, 0x55, 0x3f, 0x54, 0x55], "on {device}");
    }
}

#[test]
fn more_axes_than_one_launch_takes_and_repeating_ones() {
    let x = random_tensor(&mut Rng::with_seed(4), BF16, &[2, 3, 2, 2, 2, 2, 3, 1, 40], false);
    for device in devices() {
        let turned = x.to_device(device).unwrap().permute([6, 5, 4, 3, 2, 1, 0, 7, 8]).unwrap();
        let repeated = turned.broadcast([3, 2, 2, 2, 2, 3, 2, 2, 40]).unwrap();
        for model in [Scheme::MXFP8, Scheme::NVFP4].into_iter().flat_map(|scheme| models(scheme, repeated.shape())) {
            check(model, &repeated);
        }
    }
}

/// With the thresholds lowered, small tensors take the paths of huge ones: threads, streaming and split launches.
#[test]
fn tuning_and_instruction_set_change_no_result() {
    if !is_child() {
        Child::run(&[(
            "CASTIRON_TUNE",
            "cpu_stream_from=0,cpu_parallel_from=1000,cuda_max_launch=500,cuda_few_chunks=0",
        )]);
        Child::run(&[("CASTIRON_TUNE", "cpu_block=24"), ("CASTIRON_SIMD", "portable"), ("CASTIRON_DEVICES", "cpu")]);
        return;
    }
    let mut rng = Rng::with_seed(5);
    for shape in [[2, 2080], [131, 35], [40, 288]] {
        for model in SCHEMES.into_iter().flat_map(|scheme| models(scheme, &shape)) {
            let is_wild = rng.bool();
            let x = random_tensor(&mut rng, BF16, &shape, is_wild);
            devices().for_each(|device| _ = check(model, &x.to_device(device).unwrap()));
        }
    }
}

#[test]
fn dequantising_multiplies_by_each_scale() {
    let mut rng = Rng::with_seed(6);
    for shape in [&[4, 256][..], &[165, 170], &[3, 11, 33]] {
        for model in SCHEMES.into_iter().flat_map(|scheme| models(scheme, shape)) {
            let parts = model.quantize(&random_tensor(&mut rng, F32, shape, true));
            let (want, q) = (model.dequantize(&parts), Quantized::from_parts(model.scheme(), parts).unwrap());
            for device in devices() {
                let q = q.to_device(device).unwrap();
                assert_same(&q.dequantize::<f32>().unwrap(), &want, &format!("{q:?}"));
            }
            let mut narrow =
                scrambled(&mut rng, &want.cast_to(BF16, Mode::new()).unwrap().flip(0).unwrap(), q.device());
            q.dequantize_into(&mut narrow.view_mut().unwrap()).unwrap();
            assert_same(&narrow, &want.cast::<bf16>().unwrap(), &format!("{q:?} into {narrow:?}"));
            let noisy = Mode::stochastic(7);
            assert_same(&q.dequantize_to(F16, noisy).unwrap(), &want.cast_to(F16, noisy).unwrap(), &format!("{q:?}"));
        }
    }
}

#[test]
fn pieces_with_a_recorded_peak_equal_the_whole() {
    let mut rng = Rng::with_seed(7);
    for (scheme, is_wild) in [(Scheme::NVFP4, true), (SCHEMES[3], false), (SCHEMES[3], true)] {
        let x = random_tensor(&mut rng, BF16, &[9, 48], is_wild);
        let want = Model::new(scheme, 1).quantize(&x);
        for device in devices() {
            let (x, mut peak) = (x.to_device(device).unwrap(), tensor(&[-1.0], &[1], device));
            let pieces = [0..2, 2..2, 2..9].map(|rows| (x.slice(0, rows.clone()).unwrap().lazy(), rows));
            for (piece, _) in &pieces {
                piece.record_peak(scheme, &mut peak.view_mut().unwrap()).unwrap();
            }
            for (piece, rows) in pieces {
                let mut q = piece.quantize_with_peak(scheme, &peak).unwrap();
                piece.quantize_with_peak_into(&peak, &mut q).unwrap();
                assert_same(&fetched(q.elements()), &want.elements.slice(0, rows.clone()).unwrap(), "elements");
                assert_same(q.scales(), &want.scales.slice(0, rows).unwrap_or(want.scales.clone()), "scales");
                assert_eq!(q.tensor_scale().map(crate::bits), want.tensor_scale.as_ref().map(crate::bits));
            }
        }
    }
}
