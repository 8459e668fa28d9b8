//! Runs trials, and draws what all kinds of work need.

use crate::common::{self, process::is_child};
use castiron::{DType, Device, Error, Mode, Overflow, Result, Round};
use fastrand::Rng;
use rayon::ThreadPoolBuilder;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};
use std::{env, fmt::Write, ops::Range};

/// More than this many failures of one test say nothing new.
const MOST_FAILURES: usize = 10;

pub struct Trial {
    pub rng: Rng,
    pub device: &'static Device,
    /// What has been drawn so far, for the report of a failure.
    story: String,
}

impl Trial {
    pub fn note(&mut self, what: impl std::fmt::Display) {
        write!(self.story, "\n  {what}").unwrap();
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    /// Whether the device must do all that it is asked.
    pub fn is_complete(&self) -> bool {
        self.device.is_cpu() || self.device.is_cuda()
    }

    /// The types with hand-written loops come half of the time.
    pub fn dtype(&mut self) -> DType {
        use DType::*;
        if self.rng.bool() { self.pick(&[F32, F32, BF16, BF16, F16, F64, F8E4M3, U8]) } else { self.pick(DType::ALL) }
    }

    /// The second of the pair is the position of the first element, if the mode is stochastic.
    pub fn mode(&mut self) -> (Mode, Option<u64>) {
        let (overflow, round) = (self.pick(Overflow::ALL), self.pick(Round::ALL));
        let (seed, first) = (self.rng.u64(..), self.rng.u64(..) >> self.rng.u32(1..64));
        match self.rng.u8(..8) {
            0 if self.is_complete() => (Mode::stochastic(seed).offset(first).overflow(overflow), Some(first)),
            1..4 => (Mode::new().round(round).overflow(overflow), None),
            _ => (Mode::new(), None),
        }
    }

    /// From 1 to `most`: short, or beside a power of two or a multiple of a vector, where loops change, or anything.
    pub fn len(&mut self, most: usize) -> usize {
        let power = 1 << self.rng.u32(..=most.ilog2());
        let len = match self.rng.u8(..6) {
            0 => self.rng.usize(1..10),
            1 => power,
            2 => (power + self.rng.usize(..5)).saturating_sub(2),
            3 => self.rng.usize(..2 * power).next_multiple_of(self.pick(&[8, 16, 32, 64])),
            _ => self.rng.usize(power..2 * power),
        };
        len.clamp(1, most)
    }

    /// Mostly small, and now and then large enough for threads and for streaming past the caches.
    pub fn shape(&mut self, least_rank: usize) -> Vec<usize> {
        // A tuning brings those thresholds down instead.
        let least = if env::var_os("CASTIRON_TUNE").is_some() { 20 } else { 0 };
        let mut room: usize = match self.rng.u16(least..1000) {
            0..3 => 5 << 20,
            3..20 => 600_000,
            20..400 => 40_000,
            _ => 3000,
        };
        let rank = self.pick(&[0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 6]).max(least_rank);
        let mut shape = Vec::new();
        for left in (0..rank).rev() {
            let fills = left == 0 && (room > 40_000 || self.one_in(3));
            shape.push(if fills {
                room - self.rng.usize(..room.div_ceil(4))
            } else {
                self.len(room >> left.min(room.ilog2() as usize))
            });
            room /= shape[shape.len() - 1];
        }
        self.rng.shuffle(&mut shape);
        shape
    }
}

/// The CPU compiles nothing, so it affords far more than CUDA, and shaders compile slowest. A child process is one of several.
fn seeds(device: &Device) -> Range<u64> {
    let Ok(text) = env::var("CASTIRON_SEEDS") else {
        let (own, as_child) = match device {
            _ if device.is_cpu() => (200, 150),
            _ if device.is_cuda() => (12, 3),
            // A tuning narrows their window, so they refuse some trials, and one at least must run.
            _ => (4, 6),
        };
        return if is_child() { 1000..1000 + as_child } else { 0..own };
    };
    let parse = || text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    parse().unwrap_or_else(|| panic!("CASTIRON_SEEDS is `{text}`, and should be like `0..1000`"))
}

fn replay(test: &str, device: &Device, seed: u64) -> String {
    let inherited = ["CASTIRON_TUNE", "CASTIRON_SIMD"].map(|name| Some(format!("{name}={} ", env::var(name).ok()?)));
    let kind = device.to_string().split(':').next().unwrap().to_owned();
    let features = if device.is_cpu() || device.is_cuda() { String::new() } else { format!(" --features {kind}") };
    let (inherited, end) = (String::from_iter(inherited.into_iter().flatten()), seed + 1);
    format!(
        "{inherited}CASTIRON_DEVICES={device} CASTIRON_SEEDS={seed}..{end} cargo test{features} --test differential {test}"
    )
}

/// Runs a trial for each seed on each device. A trial panics on a wrong result.
pub fn run(work: fn(&mut Trial) -> Result<()>) {
    let test = std::thread::current().name().unwrap().to_owned();
    let seconds = env::var("CASTIRON_SECONDS").map(|text| text.parse().expect("CASTIRON_SECONDS is a whole number"));
    let limit = seconds.map_or(Duration::MAX, Duration::from_secs);
    let pools = [1, 2, 3, 7].map(|threads| ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    let mut failures = Vec::new();
    for device in common::devices() {
        let (started, mut passed, mut refusals) = (Instant::now(), 0, Vec::new());
        for seed in seeds(device).take_while(|_| started.elapsed() < limit) {
            let mut trial = Trial { rng: Rng::with_seed(seed), device, story: String::new() };
            let pool = &pools[trial.rng.usize(..pools.len())];
            let why = match catch_unwind(AssertUnwindSafe(|| pool.install(|| work(&mut trial)))) {
                Ok(Ok(())) => {
                    passed += 1;
                    continue;
                }
                Ok(Err(error @ Error::Unsupported { .. })) if !trial.is_complete() => {
                    refusals.push(error);
                    continue;
                }
                Ok(Err(error)) => error.to_string(),
                Err(panic) => panic.downcast_ref::<String>().cloned().unwrap_or("it panicked".into()),
            };
            failures.push(format!("{why}{}\n  replay: {}", trial.story, replay(&test, device, seed)));
            assert!(failures.len() < MOST_FAILURES, "{}\nand perhaps more", failures.join("\n"));
        }
        println!("{test}: {passed} trials passed on {device}");
        // Only wgpu, for want of exact arithmetic, may refuse a whole kind of work.
        let is_excused = !refusals.is_empty() && device.to_string().starts_with("wgpu");
        assert!(passed + failures.len() > 0 || is_excused, "no trial ran on {device}: {:?}", refusals.first());
        if let Some(first) = refusals.first() {
            common::skip(format!("{} of {} trials, as: {first}", refusals.len(), passed + refusals.len()));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
