//! With the `nvcc` feature, casts, clips and copies need no NVRTC.

use crate::operands::{compare_with_cpu, random_views, views_for_each_loop};
use crate::{cast_program, common::process::Child, shared_gpu};
use castiron::{DType, DType::*, Error, Expr, Mode, Overflow, Program, Round, Tensor, bf16};
use fastrand::Rng;
use std::sync::atomic::{AtomicBool, Ordering};

/// Notices the event that says that the general kernel was loaded.
struct Listener(AtomicBool);

impl log::Log for Listener {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        self.0.fetch_or(record.args().to_string().contains("general kernel"), Ordering::Relaxed);
    }

    fn flush(&self) {}
}

fn clip<T: castiron::Element>(min: T, max: T) -> Program {
    Program::new([Expr::<T>::input(0).clip(min, max).into_dyn()]).unwrap()
}

#[test]
fn everything_but_fused_expressions_runs_without_nvrtc() {
    let Some((gpu, _turn)) = shared_gpu() else { return };
    if !std::env::var("CASTIRON_NVRTC").is_ok_and(|setting| setting == "off") {
        return drop(Child::run(&[("CASTIRON_NVRTC", "off"), ("CASTIRON_TUNE", "cuda_min_box=5000")]));
    }
    static USED_GENERAL: Listener = Listener(AtomicBool::new(false));
    log::set_logger(&USED_GENERAL).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    let mut rng = Rng::with_seed(6);

    let common = [(F32, BF16), (F8E4M3, F16), (U8, F32), (F32, I8), (I8, I8), (BF16, BF16), (F32, F32), (F64, F64)];
    let common = common.map(|(from, to)| cast_program(from, to, Mode::new()));
    for program in common.iter().chain(&[clip(-1f32, 2.5), clip(bf16::ZERO, bf16::PI)]) {
        views_for_each_loop().iter().for_each(|views| compare_with_cpu(gpu, program, views, &mut rng));
        assert!(!USED_GENERAL.0.load(Ordering::Relaxed), "{program} has no loop of its own");
    }

    let x = || Expr::<f32>::input(0);
    let chains = [
        x().clip(-3.0, 2.5).cast::<castiron::I4>().into_dyn(),
        x().cast_with::<i8>(Mode::stochastic(5)).clip(-9, None).into_dyn(),
    ];
    for program in chains.map(|chain| Program::new([chain]).unwrap()).iter().chain(&[clip(-5i64, 9)]) {
        views_for_each_loop().iter().for_each(|views| compare_with_cpu(gpu, program, views, &mut rng));
    }
    for (from, to) in DType::ALL.iter().flat_map(|&from| DType::ALL.iter().map(move |&to| (from, to))) {
        let rounding = rng.choice(Round::ALL).filter(|_| rng.usize(..7) > 0);
        let mode = rounding.map_or(Mode::stochastic(rng.u64(..)).offset(11), |&round| Mode::new().round(round));
        let program = cast_program(from, to, mode.overflow(*rng.choice(Overflow::ALL).unwrap()));
        let views =
            std::iter::repeat_with(|| random_views(&mut rng, 1, 1)).find(|views| views[0].len() < 3000).unwrap();
        compare_with_cpu(gpu, &program, &views, &mut rng);
    }
    assert!(USED_GENERAL.0.load(Ordering::Relaxed));

    let x = Tensor::from_vec(vec![1f32], [1]).unwrap().to_device(gpu).unwrap();
    let refusal = (x.lazy() * 2.0).eval().unwrap_err();
    assert!(matches!(refusal, Error::Unavailable { .. }) && refusal.to_string().contains("NVRTC"), "{refusal}");
}
