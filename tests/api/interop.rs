//! Other libraries' views and element types.

#[test]
#[cfg(feature = "ndarray")]
fn ndarray_views_go_both_ways_and_lend_no_gaps() {
    use castiron::{Tensor, TensorView, TensorViewMut};
    use ndarray::{ArrayViewD, arr2, s};
    let mut array = arr2(&[[1i32, 2, 3, 4], [5, 6, 7, 8]]);
    let (even, odd) = array.multi_slice_mut((s![.., ..;2], s![..;-1, 1..;2]));
    let source = TensorView::try_from(even.view()).unwrap();
    crate::assert_refused(source.as_strided([3], [1], 0), &["gaps"]);
    (source.lazy() * 10).eval_into(&mut TensorViewMut::try_from(odd).unwrap()).unwrap();
    assert_eq!(array, arr2(&[[1, 50, 3, 70], [5, 10, 7, 30]]));

    let tensor = Tensor::from_vec(vec![1, 2, 3, 4, 5, 6], [2, 3]).unwrap().slice_step(1, .., -2).unwrap();
    assert_eq!(ArrayViewD::try_from(&tensor).unwrap(), arr2(&[[3, 1], [6, 4]]).into_dyn());
    let two = castiron::DynTensor::from_bytes(castiron::DType::Bool, &[2], [1]).unwrap().typed::<bool>().unwrap();
    crate::assert_refused(ArrayViewD::try_from(&two), &["0 and 1"]);
}

#[test]
#[cfg(all(feature = "float8", feature = "float4"))]
fn float8_and_float4_types_are_bit_patterns() {
    use castiron::{float4, float8};
    assert_eq!(castiron::cast::<float8::F8E4M3>(1e9f32).to_bits(), 0x7e);
    assert_eq!(castiron::cast::<f32>(float4::F4E2M1::from_bits(0xf)), -6.0);
    for device in crate::common::devices() {
        let x = crate::vector(device, &[float8::F8E5M2::from_bits(0x42)]);
        assert_eq!(x.cast::<float4::E8M0>().unwrap().to_vec().unwrap()[0].to_bits(), 129);
    }
}

#[test]
#[cfg(feature = "dlpack")]
fn dlpack_round_trips_every_type_and_shares_nothing_that_is_still_in_use() {
    use crate::common::{devices, patterns_of, random_patterns, tensor_of};
    use castiron::{DType, Device, dlpack};
    for device in devices().iter().filter(|device| device.is_cpu() || device.is_cuda()) {
        for &dtype in DType::ALL {
            let patterns = random_patterns(&mut fastrand::Rng::with_seed(12), dtype, 16);
            let mut whole = tensor_of(dtype, &patterns).to_device(device).unwrap();
            for (shape, strides) in [([2, 3], [-7, 2]), ([2, 2], [1, 2]), ([1, 4], [-1, 1]), ([0, 2], [2, 1])] {
                let view = whole.as_strided(shape, strides, 9).unwrap();
                let want = patterns_of(&view.lazy().eval().unwrap().to_host().unwrap()).unwrap();
                let exports = [dlpack::export(&view).unwrap(), dlpack::hand_over(view, device).unwrap()];
                assert!(whole.view_mut().is_ok());
                for exported in exports {
                    if !device.is_cpu() {
                        // SAFETY: it was just exported, and stays ours on an error.
                        crate::assert_refused(unsafe { dlpack::import(exported, &Device::cpu()) }, &["cpu"]);
                    }
                    // SAFETY: it was just exported.
                    let mut imported = unsafe { dlpack::import(exported, device) }.unwrap();
                    assert_eq!((imported.dtype(), imported.shape()), (dtype, &shape[..]));
                    assert_eq!(patterns_of(&imported.to_host().unwrap()).unwrap(), want, "{dtype} {strides:?}");
                    assert!(imported.view_mut().is_ok() && imported.strides().iter().all(|&stride| stride >= 0));
                }
            }

            let exported = dlpack::hand_over(whole, device).unwrap();
            // SAFETY: it was just exported, and stays ours on an error.
            let (older, import) = unsafe { (dlpack::unversioned(exported), || dlpack::import(exported, device)) };
            if dtype.bits() == 6 {
                crate::assert_refused(older, &["6-bit", "unversioned"]);
                assert_eq!(import().unwrap().dtype(), dtype);
            } else {
                // SAFETY: it was just made.
                let mut imported = unsafe { dlpack::import_unversioned(older.unwrap(), device) }.unwrap();
                assert_eq!((imported.dtype(), imported.len()), (dtype, 16));
                crate::assert_refused(imported.view_mut(), &["read-only"]);
            }
        }
    }
}

#[test]
#[cfg(feature = "dlpack")]
fn dlpack_borrows_what_a_description_says_and_shares_without_a_copy() {
    use castiron::dlpack::{self, Description};
    use castiron::{DType, Device, Error};
    let (cpu, mut elements) = (Device::cpu(), [0i32, 1, 2, 3, 4]);
    let last = Description::new(elements.as_mut_ptr().wrapping_add(4).cast(), None, DType::I32);
    let evens = Description { rank: 1, shape: &3, strides: &-2, ..last };
    let bytes = dlpack::allocate(4, &cpu).unwrap();
    // SAFETY: the valid descriptions are of `elements`, each view ends before the next, and nothing writes `bytes`.
    unsafe {
        dlpack::borrow_mut(&evens, 0, &cpu).unwrap().update(|x| x * 10).unwrap();
        assert_eq!(dlpack::borrow(&evens, 0, &cpu).unwrap().typed::<i32>().unwrap().to_vec().unwrap(), [40, 20, 0]);
        assert!(matches!(dlpack::borrow_mut(&evens, dlpack::READ_ONLY, &cpu), Err(Error::Storage { .. })));
        for broken in [Description { data: std::ptr::null_mut(), ..evens }, Description { rank: 1, ..last }] {
            assert!(matches!(dlpack::borrow(&broken, 0, &cpu), Err(Error::Unsupported { .. })));
        }
        let shared = dlpack::import(dlpack::share(&bytes, &cpu).unwrap(), &cpu).unwrap().typed::<u8>().unwrap();
        assert_eq!(shared.as_slice().unwrap().as_ptr(), bytes.as_slice().unwrap().as_ptr());
    }
    assert_eq!(elements, [0, 1, 20, 3, 40]);
}

#[test]
#[cfg(feature = "dlpack")]
fn views_that_share_an_element_may_overlap_and_column_slices_do_not() {
    use castiron::{Tensor, dlpack::may_overlap};
    let (places, mut rng) =
        (Tensor::from_vec((0..200).collect::<Vec<i32>>(), [200]).unwrap(), fastrand::Rng::with_seed(5));
    let mut view = || {
        let (shape, strides) = ([rng.usize(0..5), rng.usize(1..5)], [rng.isize(-12..13), rng.isize(-3..4)]);
        places.as_strided(shape, strides, rng.usize(90..110)).unwrap()
    };
    for _ in 0..3000 {
        let (first, second) = (view(), view());
        let (own, others) = (first.to_vec().unwrap(), second.to_vec().unwrap());
        assert!(may_overlap(&first, &second) || own.iter().all(|at| !others.contains(at)), "{first:?} {second:?}");
    }
    let matrix = places.reshape([10, 20]).unwrap();
    for axis in [0, 1] {
        assert!(!may_overlap(&matrix.slice(axis, ..7).unwrap(), &matrix.slice(axis, 7..).unwrap()));
    }
}
