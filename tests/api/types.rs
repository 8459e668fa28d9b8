//! Type names, and the small types as Rust numbers.

use crate::assert_refused;
use castiron::num_traits::{AsPrimitive, Bounded, FromPrimitive, NumCast, ToPrimitive};
use castiron::*;
use std::num::FpCategory;

#[test]
fn names_of_other_libraries_parse() {
    assert_eq!(DType::ALL.len(), 23);
    for &dtype in DType::ALL {
        assert_eq!(dtype.to_string().to_uppercase().parse(), Ok(dtype));
    }
    for (name, dtype) in [
        ("float32", DType::F32),
        ("torch.bfloat16", DType::BF16),
        ("half", DType::F16),
        ("fp16", DType::F16),
        ("DOUBLE", DType::F64),
        ("bool_", DType::Bool),
        ("float8_e4m3fn", DType::F8E4M3),
        ("F8_E4M3", DType::F8E4M3),
        ("FLOAT8E5M2FNUZ", DType::F8E5M2Fnuz),
        ("float8_e8m0fnu", DType::F8E8M0),
        ("F6_E2M3", DType::F6E2M3),
        ("F4", DType::F4E2M1),
        ("UINT4", DType::U4),
    ] {
        assert_eq!(name.parse(), Ok(dtype), "{name}");
    }
}

#[test]
fn unclear_names_list_the_candidates() {
    assert_refused("fp8".parse::<DType>(), &["f8e4m3", "f8e5m2"]);
    assert_refused("float".parse::<DType>(), &["f32", "f64"]);
    assert_refused("float8_e4m3".parse::<DType>(), &["several", "f8e4m3"]);
    assert_refused("é".repeat(40).parse::<DType>(), &["éé…", "bf16"]);
    assert_refused("nearest".parse::<Round>(), &["nearest_even", "nearest_away"]);
    assert_eq!("Non-Finite".parse(), Ok(Overflow::NonFinite));
}

#[test]
fn devices_parse_and_never_fall_back_by_name() {
    assert!("CPU".parse::<Device>().unwrap().is_cpu());
    for text in ["gpu", "cuda:", "cuda:-1", "cpu:1", "auto:0"] {
        assert_refused(text.parse::<Device>(), &[text, "cuda[:N]"]);
    }
    assert!(matches!("cuda:99".parse::<Device>(), Err(Error::Unavailable { .. })));
    let auto = Device::auto();
    assert_eq!(auto.fallback_reason().is_some(), auto.is_cpu());
}

#[test]
fn small_floats_have_their_published_limits() {
    macro_rules! limits {
        ($($name:ident: $max:expr, $min_positive:expr, $epsilon:expr;)*) => {$(
            let constants = [$name::MAX, $name::MIN, $name::MIN_POSITIVE, $name::EPSILON, $name::ONE].map(cast::<f64>);
            assert_eq!(constants, [$max, -$max, $min_positive, $epsilon, 1.0], stringify!($name));
            assert_eq!($name::MIN_POSITIVE_SUBNORMAL.classify(), FpCategory::Subnormal);
            assert!($name::MIN_POSITIVE.is_normal() && $name::MAX.is_finite() && $name::MIN.is_sign_negative());
            for value in (0..=255).map($name::from_bits).filter(|value| !value.is_nan()) {
                assert_eq!(value.to_string().parse::<$name>().unwrap().to_bits(), value.to_bits());
                assert_eq!([-value, value.abs()].map(cast::<f32>), [-cast::<f32>(value), cast::<f32>(value).abs()]);
            }
        )*};
    }
    limits! {
        F8E4M3: 448.0, 0.015625, 0.125;
        F8E5M2: 57344.0, 2f64.powi(-14), 0.25;
        F8E4M3Fnuz: 240.0, 2f64.powi(-7), 0.125;
        F8E5M2Fnuz: 57344.0, 2f64.powi(-15), 0.25;
        F6E2M3: 7.5, 1.0, 0.125;
        F6E3M2: 28.0, 0.25, 0.25;
        F4E2M1: 6.0, 1.0, 0.5;
    }
    assert_eq!([F8E8M0::MIN, F8E8M0::MAX].map(cast::<f64>), [2f64.powi(-127), 2f64.powi(127)]);
}

#[test]
fn small_types_compare_by_value_and_ignore_unused_bits() {
    assert_eq!(F8E4M3::NAN.partial_cmp(&F8E4M3::NAN), None);
    assert!(F8E5M2::NEG_INFINITY < F8E5M2::MIN && -F8E4M3::ZERO == F8E4M3::ZERO);
    assert!((-F8E4M3::ZERO).total_cmp(&F8E4M3::ZERO).is_lt() && (-F8E4M3Fnuz::NAN).is_nan());
    let dirty: [F4E2M1; 2] = bytemuck::cast([0xf2u8, 0x02]);
    assert!(dirty[0] == dirty[1] && dirty[0].to_bits() == 2);
    assert_eq!((I4::MIN.get(), I4::MAX.get(), U4::MAX.get(), I4::new(8)), (-8, 7, 15, None));
    assert!(I4::MIN < I4::ZERO);
    assert_refused("16".parse::<U4>(), &["16", "0 to 15"]);
}

#[test]
fn small_types_have_the_num_traits() {
    assert_eq!(
        (I4::from_i64(-8), I4::from_i64(8), U4::from_f64(-1.0), U4::from_f64(f64::NAN)),
        (I4::new(-8), None, None, None)
    );
    assert_eq!(<U4 as NumCast>::from(15.9f32), U4::new(15));
    assert_eq!(<F8E8M0 as NumCast>::from((3u64 << 60) - 1).map(cast::<u64>), Some(1 << 61));
    assert_eq!(
        (F8E4M3::max_value().to_u8(), F8E4M3::max_value().to_i16(), F8E4M3::NAN.to_i64()),
        (None, Some(448), None)
    );
    assert_eq!(AsPrimitive::<F6E2M3>::as_(100u8), F6E2M3::MAX);
}

/// A private field could take these away unnoticed, and programs depend on them.
#[test]
fn values_can_be_shared_between_threads() {
    use castiron::{Device, Dyn, Error, Expr, Plan, Program, TensorSpec, TensorView, TensorViewMut, quant::Quantized};
    fn is_shareable<T: Send + Sync + Unpin + std::fmt::Debug>() {}
    is_shareable::<(Device, Error, Plan, Program, TensorSpec, Quantized<'_>)>();
    is_shareable::<(Expr<'_, f32>, TensorView<'_, Dyn>, TensorViewMut<'_, f32>)>();

    let x = castiron::Tensor::from_vec(vec![1.5f32], [1]).unwrap();
    let doubled = x.lazy() * 2.0;
    assert_eq!(std::thread::spawn(move || doubled.eval()?.to_vec()).join().unwrap(), Ok(vec![3.0]));
}
