//! The slice and array functions, as a user calls them. This also runs without default features.

mod allocation;

use castiron::{DType, Element, Error, F4E2M1, F8E4M3, I4, Mode, Round, bf16, f16};

/// Long enough for threads and streaming stores, and odd.
const LARGE: usize = 6_000_001;

fn ramp(len: usize) -> Vec<f32> {
    (0..len).map(|index| (index % 4099) as f32 * 0.173 - 300.0).collect()
}

fn one_by_one<D: Element>(source: &[f32], mode: Mode) -> impl Iterator<Item = D> {
    source.iter().zip(0..).map(move |(&value, index)| castiron::cast_with(value, mode.offset(index)))
}

#[test]
fn slices_of_any_length_equal_scalars() {
    fn check<D: Element + PartialEq>(len: usize, mode: Mode) {
        let mut source = ramp(len);
        let mut target = vec![castiron::cast::<D>(1u8); len];
        castiron::cast_into_with(&source, &mut target, mode).unwrap();
        assert!(target.iter().copied().eq(one_by_one(&source, mode)), "{len} to {}", D::DTYPE);
        assert!(
            *castiron::cast_in_place_with::<D>(&mut source, mode).unwrap() == target,
            "{len} to {} in place",
            D::DTYPE
        );
    }
    for len in [0, 1, 31, 33, 1025, 5000] {
        for mode in [Mode::new(), Mode::SATURATE.round(Round::Up), Mode::stochastic(9)] {
            check::<f16>(len, mode);
            check::<F8E4M3>(len, mode);
            check::<F4E2M1>(len, mode);
            check::<i32>(len, mode);
            check::<bool>(len, mode);
        }
    }
    check::<bf16>(LARGE, Mode::new());
    check::<i8>(LARGE, Mode::stochastic(9));
}

#[test]
fn a_stochastic_cast_continues_at_an_offset() {
    let (source, mode) = (ramp(1000), Mode::stochastic(4));
    let (mut whole, mut rest) = ([0i16; 1000], [0i16; 997]);
    castiron::cast_into_with(&source, &mut whole, mode).unwrap();
    castiron::cast_into_with(&source[3..], &mut rest, mode.offset(3)).unwrap();
    assert_eq!(whole[3..], rest);
}

#[test]
fn clips_equal_scalars() {
    for len in [0, 1, 77, LARGE] {
        let mut source = ramp(len);
        let mut target = vec![0.0; len];
        castiron::clip_into(&source, &mut target, -5.0, 6.0).unwrap();
        assert!(source.iter().zip(&target).all(|(value, &clipped)| value.clamp(-5.0, 6.0) == clipped));
        castiron::clip_in_place(&mut source, -5.0, 6.0).unwrap();
        assert!(source == target);
    }
    let [nan, zero, crossed] = castiron::clip_array([f32::NAN, -0.0, -1.0], 0.0, None).unwrap();
    assert!(nan.is_nan() && zero.is_sign_negative() && crossed.to_bits() == 0);
    assert_eq!(castiron::clip_array([0u8, 9], 7, 3), Ok([3, 3]));
}

#[test]
fn arrays_cast_like_slices() {
    assert_eq!(castiron::cast_array::<I4, 3>([-9.5f64, 2.9, 99.0]).map(I4::get), [-8, 2, 7]);
    assert_eq!(castiron::cast_array_with::<u8, 2>([-1i64, 256], Mode::SATURATE), [0, 255]);
    assert_eq!(castiron::cast_array::<f32, 0>([0u8; 0]), []);
}

#[test]
fn bad_arguments_are_refused_and_nothing_is_written() {
    let mut target = [7.0f32; 2];
    assert_eq!(castiron::cast_into(&[1u8; 3], &mut target), Err(Error::LengthMismatch { src: 3, dst: 2 }));
    assert_eq!(castiron::clip_into(&[1.0], &mut target, None, None), Err(Error::LengthMismatch { src: 1, dst: 2 }));
    assert_eq!(
        castiron::clip_in_place(&mut target, 0.0, f32::NAN),
        Err(Error::NanBound { side: "max", dtype: DType::F32 })
    );
    assert!(matches!(castiron::cast_in_place::<f64>(&mut target), Err(Error::NotInPlace { .. })));
    assert_eq!(target, [7.0; 2]);

    // Even a result of 0 and 1 would let the caller write other bytes into the `bool` slice.
    let mut flags = [true, false];
    assert!(matches!(castiron::cast_in_place::<u8>(&mut flags), Err(Error::NotInPlace { .. })));
    assert_eq!(castiron::cast_in_place::<bool>(&mut flags).unwrap(), [true, false]);
}
