//! Casts and clips of many bit patterns, against the CPU.

use crate::support::{agree, devices, patterns};
use castiron::{DType, Device, Error, Mode, Overflow, Round};

fn check_every_mode(device: &Device, from: DType, to: DType) {
    let inputs = [&Device::cpu(), device].map(|device| patterns(from, device).unwrap());
    for (&round, &overflow) in
        Round::ALL.iter().flat_map(|round| Overflow::ALL.iter().map(move |overflow| (round, overflow)))
    {
        let mode = Mode::new().round(round).overflow(overflow);
        let what = format!("{from} to {to}, {round}, {overflow}");
        agree(device, &what, |device| inputs[usize::from(!device.is_cpu())].cast_to(to, mode));
    }
}

#[test]
fn each_decoder_and_encoder_is_exact_in_every_mode() {
    use DType::*;
    let pairs = [
        (F64, F16),
        (F64, I64),
        (U64, F64),
        (I32, BF16),
        (F16, F8E4M3Fnuz),
        (BF16, F8E8M0),
        (F8E8M0, I4),
        (F16, Bool),
        (F32, BF16),
    ];
    for device in devices() {
        pairs.into_iter().for_each(|(from, to)| check_every_mode(device, from, to));
    }
}

#[test]
#[ignore = "compiles some 300 shaders for each device"]
fn every_pair_is_exact_in_every_mode() {
    for device in devices() {
        for &from in DType::ALL {
            DType::ALL.iter().for_each(|&to| check_every_mode(device, from, to));
        }
    }
}

#[test]
fn clips_take_any_bounds() {
    for device in devices() {
        for dtype in [DType::F64, DType::F8E5M2Fnuz, DType::F8E8M0, DType::I4] {
            agree(device, &format!("clip of {dtype}"), |device| {
                let x = patterns(dtype, device)?.slice(0, ..200)?;
                x.unsqueeze(1)?.unsqueeze(1)?.clip(&x.slice_step(0, .., 3)?.unsqueeze(1)?, &x.slice_step(0, .., -4)?)
            });
        }
    }
}

#[test]
fn stochastic_rounding_is_refused() {
    for device in devices() {
        let error = patterns(DType::F32, device).unwrap().cast_to(DType::BF16, Mode::stochastic(1)).unwrap_err();
        assert!(matches!(&error, Error::Unsupported { what, .. } if what.contains("stochastic")), "{error}");
    }
}
