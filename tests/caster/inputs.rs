//! The values on which casts go wrong, and the noise at which stochastic rounding changes its mind.

use castiron::{DType, Mode, Number};
use std::sync::LazyLock;

pub const SEED: u64 = 0x0123_4567_89ab_cdef;

pub fn convert(code: u64, from: DType, to: DType, mode: Mode) -> u64 {
    Number::from_bits(from, code).to_bits(to, mode)
}

/// The bits of the C++ type, used or not.
fn mask(dtype: DType) -> u64 {
    u64::MAX >> (64 - dtype.bits().max(8))
}

/// Every byte for the small types. For the others: zeros, extremes, infinities, NaNs, runs of ones and random codes.
pub fn edges(dtype: DType) -> Vec<u64> {
    if dtype.bits() <= 8 {
        return (0..256).collect();
    }
    let (mut random, sign) = (fastrand::Rng::with_seed(SEED), 1 << (dtype.bits() - 1));
    let landmarks = [0.5, 1.0, 2.0, f64::MAX].map(|x| Number::from(x).to_bits(dtype, Mode::SATURATE));
    let mut codes: Vec<u64> = (0..dtype.bits()).flat_map(|bit| [1 << bit, (1 << bit) - 1]).collect();
    codes.extend(landmarks.iter().flat_map(|code| [-1, 0, 1, 2].map(|step| code.wrapping_add_signed(step))));
    codes.extend((0..32).map(|_| random.u64(..) >> random.u32(..64)).collect::<Vec<_>>());
    codes.extend((0..32).map(|_| random.u64(..)));
    let negated = |code: u64| if dtype.is_float() { code ^ sign } else { code.wrapping_neg() };
    distinct(codes.iter().flat_map(|&code| [code, negated(code)]), dtype)
}

fn distinct(codes: impl Iterator<Item = u64>, dtype: DType) -> Vec<u64> {
    let mut codes: Vec<u64> = codes.map(|code| code & mask(dtype)).collect();
    codes.sort_unstable();
    codes.dedup();
    // So that the neighbours in a word are unlike each other.
    fastrand::Rng::with_seed(SEED).shuffle(&mut codes);
    codes
}

/// The source's own edges, and its codes at and beside the target's edge values and the ties on both sides of them.
pub fn for_pair(from: DType, to: DType, exhaustive: bool) -> Vec<u64> {
    if from.bits() <= 8 || (exhaustive && from.bits() == 16) {
        return distinct(0..=mask(from), from);
    }
    let points = edges(to).into_iter().flat_map(|code| {
        let codes = [code, code.wrapping_sub(1)];
        if from.is_float() {
            let [here, below] = codes.map(|code| f64::from_bits(convert(code, to, DType::F64, Mode::new())));
            let half = (here - below) / 2.0;
            [here, here - half, here + half].map(|x| Number::from(x).to_bits(from, Mode::new()))
        } else {
            // In integers, because an f64 cannot hold the ties between its own values.
            let [here, below] = codes.map(|code| convert(code, to, from, Mode::SATURATE));
            let half = here.wrapping_sub(below) as i64 / 2;
            [0, -half, half].map(|step| here.wrapping_add_signed(step))
        }
    });
    distinct(points.flat_map(|code| [code.wrapping_sub(1), code, code.wrapping_add(1)]).chain(edges(from)), from)
}

/// The first of 0 to 65535 for which a rising condition holds, or 65536.
fn first_where(holds: impl Fn(u64) -> bool) -> u64 {
    let last_failing = (0..16).rev().fold(0, |n, bit| if holds(n | 1 << bit) { n } else { n | 1 << bit });
    if holds(0) { 0 } else { last_failing + 1 }
}

/// The definition's noise, which the public API shows only through what it makes round up.
pub fn noise_at(seed: u64, position: u64) -> u64 {
    let mode = Mode::stochastic(seed).offset(position);
    65536 - first_where(|fraction| convert(0x3f80_0000 | fraction, DType::F32, DType::BF16, mode) != 0x3f80)
}

/// The stochastic mode whose first element gets this noise.
pub fn mode_with_noise(noise: u64) -> Mode {
    static POSITIONS: LazyLock<Vec<u64>> = LazyLock::new(|| {
        let (mut positions, mut missing) = (vec![0; 65536], 65536);
        for position in 1.. {
            let slot = &mut positions[noise_at(SEED, position) as usize];
            missing -= usize::from(*slot == 0);
            *slot = position;
            if missing == 0 {
                break;
            }
        }
        positions
    });
    Mode::stochastic(SEED).offset(POSITIONS[noise as usize])
}

/// Each code twice: with the least noise that rounds it up, and with one less.
pub fn with_critical_noise(codes: &[u64], from: DType, to: DType) -> (Vec<u64>, Vec<u64>) {
    let critical = |code| {
        let result = |noise| convert(code, from, to, mode_with_noise(noise).overflow(castiron::Overflow::NonFinite));
        let truncated = result(0);
        let least = if result(65535) == truncated { 0 } else { first_where(|noise| result(noise) != truncated) };
        [(code, least), (code, (least + 65535) % 65536)]
    };
    codes.iter().copied().flat_map(critical).unzip()
}
