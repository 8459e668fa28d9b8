//! Reads decimal text without rounding it, so that the rounding to a type is the only one.

use super::exact::{Exact, Finite};

/// An `f64` rounding boundary has at most 768 significant digits; later ones only say "a little more".
const MAX_DIGITS: i64 = 800;
/// Beyond 10^±340 every type overflows or underflows alike.
const MAX_MAGNITUDE: i64 = 340;

/// A natural number below 2^3840, which exceeds 2 × 10^(800 + 340). Most significant limb first, so it derives its order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Natural([u64; 60]);

impl Natural {
    const ZERO: Self = Self([0; 60]);

    fn multiply_add(&mut self, factor: u64, mut carry: u64) {
        for limb in self.0.iter_mut().rev() {
            let wide = u128::from(*limb) * u128::from(factor) + u128::from(carry);
            (*limb, carry) = (wide as u64, (wide >> 64) as u64);
        }
    }

    fn subtract(&mut self, other: &Self) {
        let mut borrow = 0;
        for (limb, &taken) in self.0.iter_mut().zip(&other.0).rev() {
            let wide = i128::from(*limb) - i128::from(taken) + borrow;
            (*limb, borrow) = (wide as u64, wide >> 64);
        }
    }
}

/// Accepts what `f64::from_str` accepts.
pub(super) fn parse(text: &str) -> Option<Exact> {
    let negative = text.parse::<f64>().ok()?.is_sign_negative();
    let unsigned = text.trim_start_matches(['+', '-']);
    match unsigned.as_bytes()[0].to_ascii_lowercase() {
        b'n' => return Some(Exact::Nan),
        b'i' => return Some(Exact::Infinite { negative }),
        _ => {}
    }
    let (digits, power) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let (mut numerator, mut kept, mut truncated) = (Natural::ZERO, 0, false);
    // Through `f64`, an exponent of any length saturates.
    let mut power = i64::from(power.parse::<f64>().ok()? as i32) - fraction.len() as i64;
    for digit in whole.bytes().chain(fraction.bytes()).map(|byte| byte - b'0').skip_while(|&digit| digit == 0) {
        if kept < MAX_DIGITS {
            numerator.multiply_add(10, digit.into());
            kept += 1;
        } else {
            power += 1;
            truncated |= digit != 0;
        }
    }
    if kept == 0 {
        return Some(Exact::Finite(Finite { negative, significand: 0, exponent: 0, truncated }));
    }
    let power = (power + kept).clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE) - kept;
    let mut denominator = Natural::ZERO;
    denominator.multiply_add(1, 1);
    for _ in 0..power.abs() {
        if power > 0 { &mut numerator } else { &mut denominator }.multiply_add(10, 0);
    }
    let (significand, exponent, inexact) = divide(numerator, denominator);
    Some(Exact::Finite(Finite { negative, significand, exponent, truncated: truncated || inexact }))
}

/// The leading 64 bits of a positive quotient, their exponent, and whether anything remains.
fn divide(mut numerator: Natural, mut denominator: Natural) -> (u64, i32, bool) {
    let (mut quotient, mut exponent) = (0u64, 0);
    while numerator >= denominator {
        denominator.multiply_add(2, 0);
        exponent += 1;
    }
    while quotient.leading_zeros() > 0 {
        numerator.multiply_add(2, 0);
        exponent -= 1;
        quotient <<= 1;
        if numerator >= denominator {
            numerator.subtract(&denominator);
            quotient |= 1;
        }
    }
    (quotient, exponent, numerator != Natural::ZERO)
}
