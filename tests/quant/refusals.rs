//! Bad input gets a typed error that says what is wrong.

use crate::{devices, tensor};
use castiron::quant::{Group, Parts, Quantized, ScaleRule, Scheme};
use castiron::{DType, DType::*, Device, DynTensor, Error, Expr, F8E4M3 as Fp8};

macro_rules! assert_refused {
    ($result:expr, $variant:ident, $words:expr) => {
        match $result {
            Err(error @ Error::$variant { .. }) => assert!(error.to_string().contains($words), "{error}"),
            other => panic!("{other:?} is not Error::{} with `{}`", stringify!($variant), $words),
        }
    };
}

fn zeros(dtype: DType, shape: &[usize]) -> DynTensor {
    DynTensor::zeros_of(dtype, shape, &castiron::Device::cpu()).unwrap()
}

#[test]
fn schemes_that_do_not_exist_or_do_not_fit() {
    let x = zeros(F32, &[2, 3, 32]);
    let fp8 = |group| Scheme::fp8(F8E4M3, group);
    assert_refused!(x.quantize(Scheme::mx(I8, ScaleRule::Floor)), Scheme, "must be one of f8e4m3");
    assert_refused!(x.quantize(Scheme::fp8(F4E2M1, Group::Row)), Scheme, "must be one of f8e4m3, f8e5m2");
    assert_refused!(x.quantize(fp8(Group::Block(0))), Scheme, "cannot be empty");
    assert_refused!(x.quantize(fp8(Group::Channel)), Scheme, "Group::Row");
    assert_refused!(x.quantize(fp8(Group::Row).swizzled()), Scheme, "only MX and NVFP4");
    assert_refused!(x.quantize(Scheme::affine(I8, Group::Tensor)), Scheme, "quantize_affine");
    assert_refused!(x.lazy().quantize_affine(Scheme::MXFP8, &x, None), Scheme, "finds its own");
    assert_refused!(x.quantize(Scheme::MXFP8.along(3)), Shape, "an axis that it lacks");
    assert_refused!(zeros(F32, &[]).quantize(Scheme::MXFP8), Shape, "an axis that it lacks");
    assert_refused!(x.quantize(fp8(Group::Tile(2, 2)).along(0)), Shape, "an axis before");
    assert_refused!(x.quantize(Scheme::MXFP8.along(1).swizzled()), Shape, "the first or the last");
    assert_refused!(Quantized::zeros(Scheme::MXFP8, [usize::MAX, 2], &Device::cpu()), Shape, "overflows");
    assert_refused!(x.quantize(Scheme::MXFP8.along(0).swizzled_per_matrix()), Shape, "last two axes");
    assert_refused!(x.quantize(Scheme::int(U8, Group::Row)), Scheme, "must be one of i8, i4");
    assert_refused!(x.quantize(Scheme::int(F8E4M3, Group::Row)), Scheme, "i8 or i4");
    assert_refused!(x.quantize(Scheme::fp8_by_division(I8, Group::Row)), Scheme, "Scheme::int");
    assert_refused!(x.quantize(Scheme::int(I8, Group::Row).with_floor(f32::NAN)), Scheme, "finite");
    assert_refused!(x.quantize(Scheme::MXFP8.with_floor(1.0)), Scheme, "have a floor");
    assert_refused!(x.quantize(fp8(Group::Row).with_power_of_two_scales()), Scheme, "round their scales");
    let peak = tensor(&[1.0, 2.0], &[2], &Device::cpu());
    assert_refused!(x.lazy().quantize_with_peak(Scheme::MXFP8, &peak), Scheme, "whole tensor");
    assert_refused!(x.lazy().quantize_with_peak(Scheme::NVFP4, &peak), Shape, "one element");
}

#[test]
fn parts_that_do_not_match() {
    let parts = |element, scale, shape: &[usize]| Parts::new(zeros(element, &[2, 40]), zeros(scale, shape));
    let (from, one) = (Quantized::from_parts, || tensor(&[1.0], &[], &Device::cpu()));
    assert_refused!(from(Scheme::MXFP8, parts(F8E4M3, F8E8M0, &[2, 1])), Shape, "needs [2, 2]");
    assert_refused!(from(Scheme::MXFP8, parts(F8E4M3, F8E8M0, &[4])), Shape, "needs [2, 2]");
    assert_refused!(from(Scheme::MXFP8.swizzled(), parts(F8E4M3, F8E8M0, &[2, 2])), Shape, "needs [1, 1, 32, 4, 4]");
    assert_refused!(from(Scheme::MXFP8, parts(F8E5M2, F8E8M0, &[2, 2])), DTypeMismatch, "expected f8e4m3");
    assert_refused!(from(Scheme::MXFP8, parts(F8E4M3, U8, &[2, 2])), DTypeMismatch, "expected f8e8m0");
    assert_refused!(from(Scheme::MXFP8, parts(F8E4M3, F8E8M0, &[2, 2]).with_tensor_scale(one())), Scheme, "only NVFP4");
    assert_refused!(from(Scheme::NVFP4, parts(F4E2M1, F8E4M3, &[2, 3])), Scheme, "needs a tensor scale");
    let two = one().broadcast([2]).unwrap();
    assert_refused!(from(Scheme::NVFP4, parts(F4E2M1, F8E4M3, &[2, 3]).with_tensor_scale(two)), Shape, "one element");

    let affine = Scheme::affine(U4, Group::Channel).along(0);
    let with_points = |dtype, len| parts(U4, F32, &[2]).with_zero_points(zeros(dtype, &[len]));
    assert_refused!(from(affine, parts(U4, I32, &[2])), DTypeMismatch, "expected f32");
    assert_refused!(from(affine, with_points(U4, 3)), Shape, "zero points");
    assert_refused!(from(affine, with_points(U8, 2)), DTypeMismatch, "expected u4");
    let stray_points = parts(F8E4M3, F8E8M0, &[2, 2]).with_zero_points(zeros(F8E4M3, &[2, 2]));
    assert_refused!(from(Scheme::MXFP8, stray_points), Scheme, "only affine");
}

#[test]
fn destinations_that_cannot_be_written() {
    let x = zeros(F32, &[2, 32]);
    let mut q = x.quantize(Scheme::MXFP8).unwrap();
    assert_refused!(x.slice(0, ..1).unwrap().quantize_into(&mut q), Shape, "the result has shape [1, 32]");
    assert_refused!(q.dequantize_into(&mut zeros(F32, &[64]).view_mut().unwrap()), Shape, "[2, 32]");
    assert_refused!(q.elements().lazy().quantize_into(&mut q), Storage, "still holds its buffer");
    assert_refused!(Expr::<f32>::input(0).quantize_into(&mut q), Program, "inputs");

    let repeating = Parts::new(zeros(F8E4M3, &[32]).broadcast([2, 32]).unwrap(), zeros(F8E8M0, &[2, 1]));
    assert_refused!(x.quantize_into(&mut Quantized::from_parts(Scheme::MXFP8, repeating).unwrap()), View, "overlap");
    let narrow_scales = Parts::new(zeros(F8E4M3, &[2, 32]), zeros(BF16, &[2, 1]));
    let mut q = Quantized::from_parts(Scheme::fp8(F8E4M3, Group::Row), narrow_scales).unwrap();
    assert_refused!(x.quantize_into(&mut q), DTypeMismatch, "expected f32");

    let cast = |mut y: DynTensor, mut yt: DynTensor| {
        let [multiplier, mut peak] = [1.0, 0.0].map(|value| tensor(&[value], &[], &Device::cpu()));
        x.lazy().cast_scaled_into(&multiplier, &mut peak.view_mut()?, &mut y.view_mut()?, Some(&mut yt.view_mut()?))
    };
    assert_refused!(cast(zeros(F8E4M3, &[2, 32]), zeros(F8E4M3, &[2, 32])), Shape, "[32, 2]");
    assert_refused!(cast(zeros(F8E4M3, &[2, 32]), zeros(F8E5M2, &[32, 2])), DTypeMismatch, "expected f8e4m3");
    assert_refused!(cast(zeros(F16, &[2, 32]), zeros(F16, &[32, 2])), Scheme, "must be one of");
    assert_refused!(cast(zeros(F8E4M3, &[64]), zeros(F8E4M3, &[64])), Shape, "fewer than two axes");
}

#[test]
fn zeros_of_an_affine_scheme_have_no_scales_to_quantise_by() {
    for device in devices() {
        let blank = Quantized::zeros(Scheme::affine(I8, Group::Tensor), [2], &Device::cpu()).unwrap();
        let mut q = blank.to_device(device).unwrap();
        drop(blank);
        assert_refused!(tensor(&[1.0, -2.0], &[2], device).quantize_into(&mut q), Scheme, "no scales to divide by");
    }
}

#[test]
fn operands_on_different_devices() {
    let x = zeros(F32, &[32]);
    for device in devices().filter(|device| !device.is_cpu()) {
        let mut q = Quantized::zeros(Scheme::MXFP8, [32], device).unwrap();
        assert_refused!(x.quantize_into(&mut q), DeviceMismatch, "to_device");
        assert_refused!(
            q.dequantize_into(&mut x.cast::<Fp8>().unwrap().view_mut().unwrap()),
            DeviceMismatch,
            "to_device"
        );
        let split = Parts::new(q.elements().clone(), zeros(F8E8M0, &[1]));
        assert_refused!(Quantized::from_parts(Scheme::MXFP8, split), DeviceMismatch, "to_device");
    }
}
