//! Sampling contenders in turn, so that a machine's changes of pace fall on all alike.

use crate::Result;
use crate::record::Row;
use serde::{Deserialize, Serialize};

/// Long enough that the clock, and the wait for a GPU's first launch, cost under 0.3%.
const SAMPLE_SECONDS: f64 = 0.004;
const LEAST_ROUNDS: usize = 7;
const MOST_ROUNDS: usize = 301;

/// The quartiles of some samples.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
    pub samples: usize,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| {
            let at = share * (values.len() - 1) as f64;
            values[at as usize] * (1.0 - at.fract()) + values[at.ceil() as usize] * at.fract()
        });
        Self { low, median, high, samples: values.len() }
    }

    /// How many times as fast `ours` is as `other`, round by round.
    pub fn speedup(ours: &[f64], other: &[f64]) -> Self {
        Self::of(ours.iter().zip(other).map(|(ours, other)| other / ours))
    }

    /// Half the distance between the outer quartiles, as a share of the median.
    pub fn noise(&self) -> f64 {
        (self.high - self.low) / (2.0 * self.median)
    }
}

/// Times castiron, the baseline and the row's peers, numbered in that order. `run(contender, calls)` gives the seconds
/// that so many calls took. With no `seconds` to sample for, it only proves that each can be run.
pub fn measure(row: &mut Row, seconds: Option<f64>, mut run: impl FnMut(usize, usize) -> Result<f64>) -> Result<()> {
    let contenders = 2 + row.peers.len();
    match seconds {
        Some(seconds) => interleave(contenders, seconds, run).map(|samples| row.record(&samples)),
        None => (0..contenders).try_for_each(|who| run(who, 2).map(drop)),
    }
}

/// How many calls make a sample, and the seconds that they took. Finding out also warms caches and clocks.
fn calibrate(mut run: impl FnMut(usize) -> Result<f64>) -> Result<(usize, f64)> {
    let mut calls = 1;
    loop {
        let mut seconds = run(calls)?;
        // A pause, or something loaded on first use, may have made it long.
        if (SAMPLE_SECONDS..0.1).contains(&seconds) {
            seconds = seconds.min(run(calls)?);
        }
        if seconds >= SAMPLE_SECONDS {
            return Ok((calls, seconds));
        }
        calls = (calls as f64 * (1.1 * SAMPLE_SECONDS / seconds).min(16.0)).ceil() as usize;
    }
}

/// Seconds per call, for each contender and round. A peer that is far slower than castiron drops out early, as more
/// samples of it would decide nothing.
fn interleave(
    contenders: usize,
    seconds: f64,
    mut run: impl FnMut(usize, usize) -> Result<f64>,
) -> Result<Vec<Vec<f64>>> {
    let trials: Vec<_> = (0..contenders).map(|who| calibrate(|calls| run(who, calls))).collect::<Result<_>>()?;
    let per_call = |who: usize| trials[who].1 / trials[who].0 as f64;
    let affordable = |who: usize| (seconds / trials[who].1) as usize;
    let rounds = affordable(0).clamp(LEAST_ROUNDS, MOST_ROUNDS);
    let turns = |who| if who >= 2 && per_call(who) > 2.5 * per_call(0) { affordable(who) } else { rounds };
    let mut samples: Vec<_> =
        (0..contenders).map(|who| Vec::from_iter((turns(who) == 0).then(|| per_call(who)))).collect();
    for round in 0..rounds {
        for who in (0..contenders).filter(|&who| round < turns(who)) {
            samples[who].push(run(who, trials[who].0)? / trials[who].0 as f64);
        }
    }
    Ok(samples)
}
