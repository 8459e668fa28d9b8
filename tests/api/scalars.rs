//! The scalar definition, against an independent reference and against Rust's own casts.

use crate::{assert_refused, reference};
use castiron::{DType, F4E2M1, F8E4M3, Mode, Number, Overflow, Round, Tensor, bf16, cast, clip, f16};

fn check(from: DType, to: DType, code: u64, round: Round, overflow: Overflow) {
    let bits = Number::from_bits(from, code).to_bits(to, Mode::new().round(round).overflow(overflow));
    let got = (!Number::from_bits(to, bits).is_nan()).then_some(bits);
    assert_eq!(got, reference::cast(from, to, code, round, overflow), "{from} {code:#x} to {to}, {round}, {overflow}");
}

fn modes() -> impl Iterator<Item = (Round, Overflow)> + Clone {
    Round::ALL.iter().flat_map(|&round| Overflow::ALL.iter().map(move |&overflow| (round, overflow)))
}

fn pairs(is_wanted: fn(u32) -> bool) -> impl Iterator<Item = (DType, DType)> {
    let sources = DType::ALL.iter().filter(move |from| is_wanted(from.bits()));
    sources.flat_map(|&from| DType::ALL.iter().map(move |&to| (from, to)))
}

#[test]
fn every_source_of_up_to_8_bits_in_every_mode() {
    for (from, to) in pairs(|bits| bits <= 8) {
        for code in 0..1 << from.bits() {
            modes().for_each(|(round, overflow)| check(from, to, code, round, overflow));
        }
    }
}

#[test]
fn every_16_bit_source_in_the_default_mode_and_one_other() {
    let mut others = modes().skip(1).cycle();
    for (from, to) in pairs(|bits| bits == 16) {
        for (code, (round, overflow)) in (0..1 << 16).zip(&mut others) {
            check(from, to, code, Round::Default, Overflow::Default);
            check(from, to, code, round, overflow);
        }
    }
}

#[test]
#[ignore = "takes a minute"]
fn every_16_bit_source_in_every_mode() {
    for (from, to) in pairs(|bits| bits == 16) {
        for code in 0..1 << 16 {
            modes().for_each(|(round, overflow)| check(from, to, code, round, overflow));
        }
    }
}

#[test]
fn wide_sources_near_the_targets_values_and_ties() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (from, to) in pairs(|bits| bits > 16) {
        let as_f64 = |code| f64::from_bits(Number::from_bits(to, code).to_bits(DType::F64, Mode::new()));
        for _ in 0..150 {
            let near = if from.is_integer() {
                Number::from(rng.i64(..) >> rng.u32(..64)).to_bits(to, Mode::SATURATE)
            } else {
                rng.u64(..)
            };
            let tie = as_f64(near) / 2.0 + as_f64(near.wrapping_add(1)) / 2.0;
            let centres = [Number::from(as_f64(near)), Number::from(tie), Number::from_bits(from, rng.u64(..))];
            for code in centres
                .into_iter()
                .flat_map(|centre| [-1, 0, 1].map(|step| centre.to_bits(from, Mode::new()).wrapping_add_signed(step)))
            {
                modes().for_each(|(round, overflow)| {
                    check(from, to, code & u64::MAX >> (64 - from.bits()), round, overflow)
                });
            }
        }
    }
}

#[test]
fn the_default_is_rusts_as() {
    macro_rules! agree {
        ($value:expr => $($to:ty),*) => {$(
            let (ours, theirs) = (cast::<$to>($value), $value as $to);
            assert!(Number::from(ours) == Number::from(theirs) || Number::from(theirs).is_nan(), "{:?}: {ours} is not {theirs}", $value);
        )*};
    }
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..20_000 {
        let (integer, single) = (rng.i64(..) >> rng.u32(..64), f32::from_bits(rng.u32(..)));
        let double = f64::from(single) * (1.0 + rng.f64());
        agree!(integer => i8, u8, i16, u16, i32, u32, u64, f32, f64);
        agree!(single => i8, u8, i16, u16, i32, u32, i64, u64, f64);
        agree!(double => i8, u8, i16, u16, i32, u32, i64, u64, f32);
    }
}

#[test]
fn a_type_holds_another_exactly_when_every_value_survives() {
    let mut rng = fastrand::Rng::with_seed(3);
    for (from, to) in pairs(|_| true) {
        let survives = |code: u64| {
            let code = Number::from_bits(from, code).to_bits(from, Mode::new());
            let (before, after) = (
                Number::from_bits(from, code),
                Number::from_bits(to, Number::from_bits(from, code).to_bits(to, Mode::new())),
            );
            (before.is_nan() && after.is_nan()) || (before == after && after.to_bits(from, Mode::new()) == code)
        };
        let all_survive = if from.bits() <= 16 {
            (0..1 << from.bits()).all(survives)
        } else {
            (0..2000).map(|_| rng.u64(..)).all(survives)
        };
        assert_eq!(to.holds(from), all_survive, "{to} holds {from}");
    }
}

#[test]
fn the_same_type_keeps_a_nan_payload() {
    assert_eq!(cast::<f16>(f16::from_bits(0xfd23)).to_bits(), 0xfd23);
}

#[test]
fn clip_follows_onnx() {
    assert!(clip(f32::NAN, 0.0, 1.0).unwrap().is_nan());
    assert!(clip(-0.0f32, 0.0, 1.0).unwrap().is_sign_negative());
    assert_eq!(clip(0, 2, 1), Ok(1));
    assert_eq!(clip(f32::NEG_INFINITY, None, 1.0), Ok(f32::NEG_INFINITY));
    assert_eq!(clip(u64::MAX, None, u64::MAX - 1), Ok(u64::MAX - 1));
    assert_refused(clip(0.0f32, None, f32::NAN), &["max", "NaN", "f32"]);
}

#[test]
fn text_is_rounded_once() {
    // Through `f64` both would land on the tie and go to even.
    assert_eq!("1.0625000000000000000000001".parse::<F8E4M3>().unwrap().to_bits(), 0x39);
    assert_eq!("3.4999999999999999999999999".parse::<F4E2M1>().unwrap().to_string(), "3");
    let mut rng = fastrand::Rng::with_seed(4);
    let edges = [
        "1e999999999999999999999",
        "-1e-999999999999999999999",
        "0e99",
        "-0",
        ".5",
        "5.",
        "+INF",
        "4.9e-324",
        "2.4703282292062327e-324",
    ];
    let long = format!("0.{}{}", "0".repeat(300), "7".repeat(2000));
    let random = (0..300).map(|_| format!("{}.{}e{}", rng.i64(..), rng.u64(..), rng.i32(-345..300)));
    for text in random.chain(edges.map(String::from)).chain([long]) {
        assert_eq!(
            text.parse::<Number>().unwrap().to_bits(DType::F64, Mode::new()),
            text.parse::<f64>().unwrap().to_bits(),
            "{text}"
        );
    }
    for text in ["", "1,5", "0x10", "--1", "é"] {
        assert_refused(text.parse::<Number>(), &[text, "a number"]);
    }
}

#[test]
fn run_time_bounds_are_dropped_or_rounded_inward() {
    fn clipped<T: castiron::Element>(elements: &[T], min: &str, max: &str) -> Vec<T> {
        let tensor = Tensor::from_vec(elements.to_vec(), [elements.len()]).unwrap().into_dyn();
        tensor.clip(min.parse::<Number>().ok(), max.parse::<Number>().ok()).unwrap().typed().unwrap().to_vec().unwrap()
    }
    assert_eq!(clipped(&[0u8, 255], "0.5", "254.5"), [1, 254]);
    assert_eq!(clipped(&[0u8, 255], "-7", "1e30"), [0, 255]);
    assert_eq!(clipped(&[0u8, 255], "300", ""), [255, 255]);
    assert_eq!(clipped(&[0, u64::MAX], "9007199254740992.5", "18446744073709551614.5"), [(1 << 53) + 1, u64::MAX - 1]);
    assert_eq!(clipped(&[bf16::ZERO, bf16::ONE], "0.1", "0.3"), [0x3dcd, 0x3e99].map(bf16::from_bits));
    assert_eq!(clipped(&[f16::NEG_INFINITY, f16::INFINITY], "-1e9", "inf"), [f16::MIN, f16::INFINITY]);
    assert_eq!(clipped(&[f16::NEG_INFINITY, f16::INFINITY], "-inf", "1e9"), [f16::NEG_INFINITY, f16::MAX]);
    assert_eq!(clipped(&[false, true], "-1", "0.5"), [false, false]);
    assert_eq!(clipped(&[castiron::F8E8M0::MIN], "-4", ""), [castiron::F8E8M0::MIN]);
}
