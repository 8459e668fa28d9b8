//! Stochastic rounding.

use crate::common::{devices, patterns_of, random_patterns, tensor_of, without_nan_payloads};
use crate::{assert_refused, vector};
use castiron::{DType, Device, F8E4M3, Mode, Number, Order, Round, bf16};

fn supporting() -> impl Iterator<Item = &'static Device> {
    devices().iter().filter(|device| device.is_cpu() || device.is_cuda())
}

#[test]
fn the_result_is_a_neighbour_and_the_same_everywhere() {
    let mut rng = fastrand::Rng::with_seed(10);
    let pairs = DType::ALL.iter().flat_map(|&from| DType::ALL.iter().map(move |&to| (from, to)));
    for (index, (from, to)) in pairs.filter(|(from, to)| from.is_float() && !to.holds(*from)).enumerate() {
        let (patterns, seed, offset) = (random_patterns(&mut rng, from, 333), rng.u64(..), u64::MAX - rng.u64(..200));
        let cast = |bits: u64, mode: Mode| Number::from_bits(from, bits).to_bits(to, mode);
        let noisy = |(&bits, index): (&u64, u64)| cast(bits, Mode::stochastic(seed).offset(offset.wrapping_add(index)));
        let want: Vec<u64> = patterns.iter().zip(0..).map(noisy).collect();
        for (&bits, rounded) in patterns.iter().zip(&want) {
            // Far past the largest value both neighbours overflow, as they do for nearest.
            assert!(
                [Round::Down, Round::Up, Round::NearestEven]
                    .map(|round| cast(bits, Mode::new().round(round)))
                    .contains(rounded)
            );
        }
        for device in supporting().filter(|device| device.is_cpu() || index % 17 == 0) {
            let got = tensor_of(from, &patterns)
                .to_device(device)
                .unwrap()
                .cast_to(to, Mode::stochastic(seed).offset(offset))
                .unwrap();
            assert_eq!(
                without_nan_payloads(to, &patterns_of(&got).unwrap()),
                without_nan_payloads(to, &want),
                "{from} to {to} on {device}"
            );
        }
    }
}

#[test]
fn it_is_unbiased() {
    const COUNT: usize = 1 << 18;
    for device in supporting() {
        // Each with the gap between its neighbours: normal, negative, subnormal, and representable.
        for (value, gap) in [(1.0375f32, 0.125), (-300.0, 32.0), (0.0001, 0.001953125), (1.25, 0.0)] {
            let rounded =
                vector(device, &[value]).broadcast([COUNT]).unwrap().cast_with::<F8E4M3>(Mode::stochastic(1)).unwrap();
            let mean = rounded.to_vec().unwrap().into_iter().map(f64::from).sum::<f64>() / COUNT as f64;
            let five_sigma = 5.0 * gap / 2.0 / (COUNT as f64).sqrt();
            assert!((mean - f64::from(value)).abs() <= five_sigma, "{value} averages {mean} on {device}");
        }
    }
}

#[test]
fn noise_follows_the_row_major_index_whatever_the_layout() {
    let values: Vec<f32> = (0..48 * 40).map(|index| 1.0 + index as f32 / 4096.0).collect();
    let mode = Mode::stochastic(5).offset(11);
    for device in supporting() {
        let x = vector(device, &values).reshape([48, 40]).unwrap().transpose(0, 1).unwrap();
        let mut want = vec![bf16::ZERO; values.len()];
        castiron::cast_into_with(&x.to_vec().unwrap(), &mut want, mode).unwrap();
        let noisy = x.lazy().cast_with::<bf16>(mode);
        for order in [Order::Keep, Order::RowMajor] {
            assert_eq!(noisy.eval_ordered(order).unwrap().to_vec().unwrap(), want);
        }
        let sent = x.to_host().unwrap().lazy().cast_with::<bf16>(mode).eval_on(device, Order::Keep).unwrap();
        assert_eq!(sent.to_vec().unwrap(), want);

        // Broadcasting a result repeats its noise, as it would step by step.
        let zeros = vector(device, &[bf16::ZERO; 2]).reshape([2, 1, 1]).unwrap();
        assert_eq!((&noisy + &zeros).eval().unwrap().to_vec().unwrap(), want.repeat(2));

        let counted = x.lazy().cast_with_counter::<bf16>(mode.offset(4), &vector(device, &[7]));
        assert_eq!(counted.eval().unwrap().to_vec().unwrap(), want);
        assert_refused(x.lazy().cast_with_counter::<bf16>(mode, &vector(device, &[7, 8])).eval(), &["[2]"]);
    }
}

#[test]
fn other_back_ends_refuse_it() {
    let others: Vec<_> = devices().iter().filter(|device| !device.is_cpu() && !device.is_cuda()).collect();
    if others.is_empty() {
        crate::common::skip("only the CPU and CUDA are in use");
    }
    for device in others {
        assert_refused(vector(device, &[0.3f32]).cast_with::<bf16>(Mode::stochastic(0)), &["stochastic"]);
    }
}
