//! The ready-made operations, on every device in use.

#[path = "../common/mod.rs"]
mod common;

mod pytorch;

use castiron::nn::{self, AdamW, Pairing};
use castiron::{
    Device, Element, Expr, ListMut, Mode, Over, Pass, Result, Tensor, TensorView, bf16, eval_all, traits::Kind,
};
use common::{assert_refused, devices};

fn values<T: Kind>(tensor: &TensorView<'_, T>) -> Vec<f64> {
    tensor.to_device(&Device::cpu()).unwrap().cast::<f64>().unwrap().to_vec().unwrap()
}

fn tensor<T: Element>(elements: &[T], shape: &[usize], device: &Device) -> Tensor<T> {
    Tensor::from_vec(elements.to_vec(), shape).unwrap().to_device(device).unwrap()
}

fn random(shape: &[usize], seed: u64, device: &Device) -> Tensor<bf16> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let elements: Vec<_> = (0..shape.iter().product()).map(|_| bf16::from_f32(rng.f32() * 8.0 - 4.0)).collect();
    tensor(&elements, shape, device)
}

/// Those that have `index` and stochastic rounding.
fn main_devices() -> impl Iterator<Item = &'static Device> {
    devices().iter().filter(|device| device.is_cpu() || device.is_cuda())
}

#[test]
fn every_device_gives_the_bits_of_the_cpu() {
    let results = |device: &Device| -> Result<Vec<Vec<u8>>> {
        let (x, y, weight) = (random(&[5, 200], 1, device), random(&[5, 200], 2, device), random(&[200], 3, device));
        let targets = tensor(&[0, 199, -1, 200, 77], &[5, 1], device);
        let adamw = AdamW { rounding: Mode::stochastic(7), ..AdamW::new(1e-3, 3) };
        let (w, m, v) = eval_all(adamw.apply((&x, &y, y.lazy().abs()), &weight))?;
        let (a, b) = eval_all(nn::rope((&x, &y), weight.lazy().cast::<f32>(), 0.5))?;
        let (loss, gradient) =
            eval_all((nn::cross_entropy(&x, &targets), nn::cross_entropy_gradient(&x, &targets, 0.2)))?;
        let (norm, shares) = (nn::layer_norm(&x, &weight, 0.0f32, 1e-5).eval()?, nn::softmax(&x, -1).eval()?);
        [w, m, v, a, b, gradient, norm, shares].iter().map(|it| it.to_bytes()).chain([loss.to_bytes()]).collect()
    };
    let expected = results(&Device::cpu()).unwrap();
    main_devices().for_each(|device| assert!(results(device).unwrap() == expected, "on {device}"));
}

#[test]
fn in_place_and_over_a_list_each_has_the_bits_of_one_new_tensor() {
    type Operation = for<'a> fn(Expr<'a, bf16>, Expr<'a, bf16>, Expr<'a, i32>) -> Expr<'a, bf16>;
    let operations: [Operation; 9] = [
        |x, y, _| nn::rms_norm(x, y, 1e-5),
        |x, y, _| nn::llama_rms_norm(x, y, 1e-5),
        |x, y, _| nn::layer_norm(x, &y, &y, 1e-5),
        |x, _, _| nn::softmax(x, -1),
        |x, _, _| nn::log_softmax(x, 0),
        |x, _, targets| nn::cross_entropy_gradient(x, targets, 0.5),
        |x, y, _| nn::swiglu(x, y),
        |x, y, _| nn::rope((x, y), 0.6f32, 0.8f32).1,
        |x, y, _| AdamW::new(0.1, 2).apply((x, &y, y.abs()), &y).0,
    ];
    let shapes: [&[usize]; 3] = [&[5, 200], &[33], &[2, 3, 64]];
    let list = |seed, device| shapes.map(|shape| random(shape, seed, device));
    let (cpu, target) = (Device::cpu(), |device: &Device| tensor(&[2], &[1], device));
    for device in main_devices() {
        for (number, operation) in operations.into_iter().enumerate() {
            let alone = |(x, y): (Tensor<_>, Tensor<_>)| {
                values(&operation(x.lazy(), y.lazy(), target(&cpu).lazy()).eval().unwrap())
            };
            let expected = Vec::from_iter(list(1, &cpu).into_iter().zip(list(2, &cpu)).map(alone));
            let (mut xs, ys, mut pass) = (list(1, device), list(2, device), Pass::new());
            pass.update(ListMut::new(&mut xs), |x| operation(x, Expr::list(&ys), target(device).lazy()));
            pass.run().unwrap();
            assert!(xs.iter().map(values).eq(expected), "operation {number} on {device}");
        }
    }
}

#[test]
fn a_head_splits_into_halves_or_pairs() {
    // The first four of each head's five elements.
    let mut heads = tensor(&Vec::from_iter(0..10), &[2, 5], &Device::cpu());
    let cases = [(Pairing::Halves, [[0, 1, 5, 6], [2, 3, 7, 8]]), (Pairing::Pairs, [[0, 2, 5, 7], [1, 3, 6, 8]])];
    for (pairing, expected) in cases {
        let sides = <[_; 2]>::from(pairing.split(&heads.slice(1, ..4).unwrap()).unwrap());
        assert_eq!(sides.map(|side| side.to_vec().unwrap()), expected);
        let sides = <[_; 2]>::from(pairing.split_mut(heads.view_mut().unwrap().slice(1, ..4).unwrap()).unwrap());
        assert!(sides.iter().all(|side| side.shape() == [2, 2]));
        assert_eq!(sides.map(|side| side.view().to_vec().unwrap()), expected);
        assert_refused(pairing.split(&heads), &["[2, 5]", "even length"]);
        assert_refused(pairing.split(&tensor(&[1], &[], &Device::cpu())), &["[]", "last axis"]);
    }
}

#[test]
fn the_two_rms_norms_round_at_different_points() {
    // x·r is √0.4 = 0.63246, and in bf16 0.6328125. Times the weight, those lie on either side of the tie 3.1640625.
    let x = tensor(&[1.0f32, 2.0], &[2], &Device::cpu()).cast::<bf16>().unwrap();
    let norms = [nn::rms_norm(&x, 5.001f32, 0.0), nn::llama_rms_norm(&x, 5.001f32, 0.0)];
    assert_eq!(norms.map(|norm| values(&norm.eval().unwrap())[0]), [3.15625, 3.171875]);
}

#[test]
fn targets_outside_the_classes_are_ignored_or_infinite() {
    for device in main_devices() {
        let logits = tensor(&[0.0, 0.0, f32::NAN, 1.0, 0.0, 0.0], &[3, 2], device);
        let targets = tensor(&[1i64, -100, 2], &[3, 1], device);
        let losses = nn::cross_entropy(&logits, &targets).eval().unwrap().to_vec().unwrap();
        assert_eq!(losses, [std::f32::consts::LN_2, 0.0, f32::INFINITY]);
        let gradient = nn::cross_entropy_gradient(&logits, &targets, 2.0).eval().unwrap();
        assert_eq!(values(&gradient)[..4], [1.0, -1.0, 0.0, 0.0]);
    }
}

#[test]
fn a_skipped_step_keeps_every_bit() {
    for device in main_devices() {
        let [w, m, v] = [1, 2, 3].map(|seed| random(&[100], seed, device));
        let norm = tensor(&[f32::NAN], &[], device).lazy();
        let (gradient_scale, skip) = (Some(nn::clip_factor(&norm, 1.0)), Some(!norm.is_finite()));
        let new = eval_all(AdamW { gradient_scale, skip, ..AdamW::new(0.1, 1) }.apply((&w, &m, &v), &w)).unwrap();
        assert_eq!([new.0, new.1, new.2].map(|it| values(&it)), [w, m, v].map(|it| values(&it)));
    }
}

#[test]
fn stochastic_rounding_keeps_small_updates_and_draws_anew_each_step() {
    let ones = tensor(&[bf16::ONE; 4096], &[4096], &Device::cpu());
    // Without memory, a step is the learning rate: an eighth of the distance to the next bf16.
    let stepped = |rounding, step| {
        let adamw = AdamW { betas: [0.0; 2], weight_decay: 0.0, rounding, ..AdamW::new(1.0 / 2048.0, step) };
        values(&adamw.apply((&ones, 0.0f32, 0.0f32), &ones).0.eval().unwrap())
    };
    let moved = |weights: &[f64]| weights.iter().filter(|&&weight| weight < 1.0).count();
    let [first, second] = [1, 2].map(|step| stepped(Mode::stochastic(5), step));
    assert_eq!(moved(&stepped(Mode::new(), 1)), 0);
    assert!([&first, &second].iter().all(|weights| (430..600).contains(&moved(weights))));
    assert_ne!(first, second);
}

#[test]
fn mistakes_are_named() {
    let (x, whole) = (random(&[4, 4], 1, &Device::cpu()), tensor(&[0, 1, 2, 3], &[4], &Device::cpu()));
    assert_refused(nn::rms_norm(whole.lazy().into_dyn(), 1.0f32, 1e-5).eval(), &["not i32"]);
    assert_refused(nn::cross_entropy(&x, &whole).eval(), &["[4]", "more than one element"]);
    assert_refused(nn::cross_entropy(&x, x.lazy().into_dyn()).eval(), &["targets are bf16"]);
    let adamw = AdamW { betas: [0.9, 1.0], ..AdamW::new(0.1, 1) };
    assert_refused(adamw.apply((&x, &x, &x), &x).0.eval(), &["betas", "[0.9, 1.0]"]);
}

#[test]
fn negative_axes_count_from_the_end() {
    for device in devices() {
        // The sum has a lower rank than the program.
        let (x, outer) = (random(&[3, 4, 16], 1, device).lazy(), random(&[2, 1, 1, 1], 2, device));
        let sum = |over: Over| (x.sum(over) + &outer).eval().map(|sum| (sum.shape().to_vec(), values(&sum))).unwrap();
        let (start, end) = (1, -1);
        let same: [(Over, Over); 7] = [
            ((-1).into(), 2.into()),
            ((-3).into(), 0.into()),
            ((-2..).into(), (1..).into()),
            ((-3..=-2).into(), (0..2).into()),
            ((start..end).into(), 1.into()),
            (Over::blocks(-1, 8), Over::blocks(2, 8)),
            (Over::tiles(-2, [2, 8]), Over::tiles(1, [2, 8])),
        ];
        for (negative, positive) in same {
            assert_eq!(sum(negative), sum(positive), "{negative}");
            #[cfg(feature = "serde")]
            {
                let program = castiron::Program::new([x.sum(negative).into_dyn(), x.index(-2).into_dyn()]).unwrap();
                assert!(program == serde_json::from_str(&serde_json::to_string(&program).unwrap()).unwrap());
            }
        }
        assert_refused(x.sum(-4).eval(), &["over axis -4", "lacks"]);
        assert_refused(x.sum(start + 1..end).eval(), &["lacks"]);
        assert_refused(x.sum(Over::tiles(-1, [2, 2])).eval(), &["past the last axis"]);
    }
}

#[test]
fn an_index_numbers_the_elements_of_a_group() {
    for device in main_devices() {
        let x = random(&[3, 2, 5], 1, device).flip(2).unwrap().lazy();
        let index = x.index(1..).eval().unwrap();
        assert_eq!((index.shape(), index.to_vec().unwrap()), (&[1, 2, 5][..], (0..10).collect()));
        assert_eq!(values(&(x.index(0) * 10 + x.index(-2)).eval().unwrap()), [0.0, 1.0, 10.0, 11.0, 20.0, 21.0]);
        // Long enough to be cut into segments.
        let long = random(&[1, 300_000], 2, device).lazy();
        assert_eq!(long.index(-1).sum(-1).eval().unwrap().to_vec().unwrap(), [300_000 * 299_999 / 2]);
        assert_refused(x.index(Over::blocks(2, 2)).eval(), &["whole axes"]);
    }
}
