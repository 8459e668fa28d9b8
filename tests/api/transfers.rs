//! Moving views between devices, with casts and new layouts on the way.

use crate::common::{devices, patterns_of, random_patterns, tensor_of};
use crate::{assert_refused, vector};
use castiron::{DType, Device, DynTensor, Mode, Order, Tensor};

type View = fn(&DynTensor) -> castiron::Result<DynTensor>;

const VIEWS: [View; 5] = [
    |x| Ok(x.clone()),
    |x| x.permute([2, 0, 1]),
    |x| x.slice(0, 1..),
    |x| x.slice_step(2, 1.., -2),
    |x| x.slice(1, 2..3)?.broadcast([2, x.shape()[0], 5, x.shape()[2]]),
];

fn check(source: &Device, target: &Device, shape: [usize; 3], (from, to): (DType, DType), views: &[View]) {
    let patterns = random_patterns(&mut fastrand::Rng::with_seed(8), from, 10_007);
    let patterns: Vec<_> = patterns.into_iter().cycle().take(shape.iter().product()).collect();
    let host = tensor_of(from, &patterns).reshape(shape).unwrap();
    let placed = host.to_device(source).unwrap();
    for (view, order) in views.iter().flat_map(|view| [(view, Order::Keep), (view, Order::ColumnMajor)]) {
        let want = view(&host).unwrap().lazy().cast_to(to, Mode::new()).eval_ordered(order).unwrap();
        let got = view(&placed).unwrap().lazy().cast_to(to, Mode::new()).eval_on(target, order).unwrap();
        assert_eq!((got.device(), got.strides()), (target, want.strides()));
        assert!(
            got.to_bytes().unwrap() == want.to_bytes().unwrap(),
            "{:?} to {to} on {target}, {order:?}",
            view(&placed)
        );
    }
}

fn routes() -> impl Iterator<Item = (Device, Device)> {
    let all = || devices().iter().filter(|device| !device.is_cpu()).cloned().chain([Device::cpu()]);
    all().flat_map(move |source| all().map(move |target| (source.clone(), target)))
}

#[test]
fn any_view_goes_anywhere_narrowed_widened_or_as_it_is() {
    for (source, target) in routes() {
        for pair in [(DType::I4, DType::I4), (DType::I4, DType::F32), (DType::I32, DType::U4)] {
            check(&source, &target, [5, 7, 9], pair, &VIEWS);
        }
    }
}

#[test]
fn large_transfers_survive_being_cut_into_pieces() {
    for (source, target) in routes().filter(|(source, target)| source.is_cpu() != target.is_cpu()) {
        check(&source, &target, [3, 601, 607], (DType::I64, DType::I64), &VIEWS[..2]);
        check(&source, &target, [3, 601, 607], (DType::I32, DType::I64), &VIEWS[2..3]);
    }
}

#[test]
fn changing_or_dropping_a_source_does_not_reach_the_copy() {
    for device in devices() {
        let mut source = vector(&Device::cpu(), &[1u32; 1000]);
        let copies = [0; 12].map(|_| {
            let copy = source.lazy().eval_on(device, Order::Keep).unwrap();
            source.view_mut().unwrap().update(|x| x + 1).unwrap();
            copy
        });
        drop(source);
        for (copy, value) in copies.iter().zip(1..) {
            assert_eq!(copy.to_vec().unwrap(), [value; 1000]);
        }
    }
}

#[test]
fn downloads_are_canonical() {
    for device in devices() {
        let bytes = vector(device, &[0u8, 2, 0xc1]);
        let as_type = |dtype| bytes.view_as(dtype, [3]).unwrap();
        assert_eq!(as_type(DType::Bool).typed::<bool>().unwrap().to_vec().unwrap(), [false, true, true]);
        assert_eq!(as_type(DType::Bool).typed::<bool>().unwrap().as_slice(), None);
        assert_eq!(patterns_of(&as_type(DType::F6E2M3)).unwrap(), [0, 2, 1]);
    }
}

#[test]
fn one_pass_does_not_mix_devices() {
    for device in devices().iter().filter(|device| !device.is_cpu()) {
        let (mut here, there) = (vector(&Device::cpu(), &[1]), vector(device, &[2]));
        assert_refused((here.lazy() + &there).eval(), &["cpu", &device.to_string(), "to_device"]);
        assert_refused(there.lazy().eval_into(&mut here.view_mut().unwrap()), &["cpu", &device.to_string()]);
        assert_eq!(here.to_vec().unwrap(), [1]);
    }
}

#[test]
fn zeros_are_made_on_the_device_in_every_type() {
    for device in devices() {
        for &dtype in DType::ALL {
            // Freed memory is used again, so this leaves it dirty.
            drop(vector(device, &[0xffu8; 15]));
            let zeros = DynTensor::zeros_of(dtype, [3, 5], device).unwrap();
            assert_eq!((zeros.shape(), zeros.device().to_string()), (&[3, 5][..], device.to_string()));
            assert_eq!(zeros.to_bytes().unwrap(), vec![0; dtype.bytes_for(15).unwrap()], "{dtype} on {device}");
        }
        assert!(Tensor::<f32>::zeros([0, 5], device).unwrap().is_empty());
        assert!(Tensor::<f32>::zeros([usize::MAX, 2], device).is_err());
    }
}
