//! Chains of casts, clips and correctly rounded arithmetic, with broadcast operands, in place and with two results.

use crate::placed::{Placed, check};
use crate::trial::{self, Trial};
use crate::values::{Values, convert, float, rounded};
use castiron::{DType, Dyn, Expr, Number, Result, eval_all_into};

pub type E = Expr<'static, Dyn>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Minimum,
    Maximum,
}

pub fn has_arithmetic(dtype: DType) -> bool {
    dtype.is_integer() || (dtype.is_float() && dtype.bits() >= 16)
}

impl Binary {
    pub fn apply<'a>(self, a: Expr<'a, Dyn>, b: Expr<'a, Dyn>) -> Expr<'a, Dyn> {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Minimum => a.minimum(b),
            Self::Maximum => a.maximum(b),
        }
    }

    pub fn define(self, dtype: DType, a: u64, b: u64) -> u64 {
        if dtype.is_integer() {
            let wide =
                |code| if dtype == DType::U64 { code as i128 } else { convert(code, dtype, DType::I64) as i64 as i128 };
            let (a, b) = (wide(a), wide(b));
            let exact = match self {
                Self::Add => a + b,
                Self::Sub => a - b,
                Self::Mul => a.wrapping_mul(b),
                Self::Div => a.checked_div(b).unwrap_or(0),
                Self::Minimum => a.min(b),
                Self::Maximum => a.max(b),
            };
            return rounded(exact as u64, dtype);
        }
        // f64 has over twice the digits of f32, so rounding to it first changes none of these.
        let (a, b) = (float(dtype, a), float(dtype, b));
        let result = match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            _ if a.is_nan() || b.is_nan() => f64::NAN,
            Self::Minimum => std::cmp::min_by(a, b, f64::total_cmp),
            Self::Maximum => std::cmp::max_by(a, b, f64::total_cmp),
        };
        if dtype == DType::F64 { result.to_bits() } else { rounded(result as f32, dtype) }
    }
}

/// A tensor that broadcasts to `shape`, perhaps of one element.
fn operand(trial: &mut Trial, dtype: DType, shape: &[usize]) -> Result<(E, Values)> {
    let kept = trial.pick(&[0, 2, 4, 4]);
    let stored = Vec::from_iter(shape.iter().map(|&len| if trial.rng.u8(..4) < kept { len } else { 1 }));
    let values = Values::random(trial, dtype, &stored);
    Ok((Placed::source(trial, "operand", &values)?.lazy(), values.broadcast(shape)))
}

/// One more operation, on the expression and on its definition.
pub fn extend(trial: &mut Trial, (x, values): (E, Values), may_cast: bool) -> Result<(E, Values)> {
    use Binary::*;
    let dtype = values.dtype;
    let number = |code| Number::from_bits(dtype, code);
    let small = |trial: &mut Trial| rounded(f64::from(trial.rng.i32(-99..100)) / 8.0, dtype);
    Ok(match trial.rng.u8(..8) {
        0..3 if may_cast => {
            let (to, mode) = (trial.dtype(), trial.mode());
            trial.note(format_args!("to {to}, {:?}", mode.0));
            (x.cast_to(to, mode.0), values.cast(to, mode))
        }
        0..5 if has_arithmetic(dtype) => {
            let op = trial.pick(&[Add, Sub, Mul, Mul, Div, Minimum, Maximum]);
            trial.note(format_args!("{op:?}"));
            let (y, others) = operand(trial, dtype, &values.shape)?;
            (op.apply(x, y), values.map(dtype, |index, code| op.define(dtype, code, others.codes[index])))
        }
        5 if has_arithmetic(dtype) => {
            let factor = small(trial);
            trial.note(format_args!("times {}", number(factor)));
            (x * number(factor), values.map(dtype, |_, code| Mul.define(dtype, code, factor)))
        }
        6 => {
            trial.note("the operand where it is less");
            let (y, others) = operand(trial, dtype, &values.shape)?;
            let less = |index: usize, code| {
                if number(others.codes[index]) < number(code) { others.codes[index] } else { code }
            };
            (y.lt(&x).select(&y, &x), values.map(dtype, less))
        }
        _ => {
            let [min, max] = [(); 2].map(|()| Some(small(trial)).filter(|_| !trial.one_in(4)));
            trial.note(format_args!("clip to {min:x?} and {max:x?}"));
            let clip = |_, code| {
                let raised = min.filter(|&min| number(code) < number(min)).unwrap_or(code);
                max.filter(|&max| number(raised) > number(max)).unwrap_or(raised)
            };
            (x.clip(min.map(number), max.map(number)), values.map(dtype, clip))
        }
    })
}

pub fn chain(trial: &mut Trial, start: (E, Values), may_cast: bool) -> Result<(E, Values)> {
    (0..trial.pick(&[1, 2, 2, 3, 3, 6])).try_fold(start, |last, _| extend(trial, last, may_cast))
}

fn source(trial: &mut Trial) -> Result<(E, Values)> {
    let (dtype, shape) = (trial.dtype(), trial.shape(0));
    let values = Values::random(trial, dtype, &shape);
    Ok((Placed::source(trial, "source", &values)?.lazy(), values))
}

#[test]
fn one_result() {
    trial::run(|trial| {
        let start = source(trial)?;
        let (expression, want) = chain(trial, start, true)?;
        check(trial, &expression, &want)
    });
}

#[test]
fn two_results() {
    trial::run(|trial| {
        let start = source(trial)?;
        let first = if trial.one_in(4) { start } else { chain(trial, start, true)? };
        let second = extend(trial, first.clone(), true)?;
        let [a, b] = [&first.1, &second.1].map(|want| Placed::anywhere(trial, "destination", want.dtype, &want.shape));
        let (mut a_bytes, mut b_bytes) = (a.upload()?, b.upload()?);
        eval_all_into((first.0, second.0), (a.view_mut(&mut a_bytes)?, b.view_mut(&mut b_bytes)?))?;
        a.assert_holds(&a_bytes, &first.1).and(b.assert_holds(&b_bytes, &second.1))
    });
}

#[test]
fn in_place() {
    trial::run(|trial| {
        let (dtype, shape) = (trial.dtype(), trial.shape(0));
        let values = Values::random(trial, dtype, &shape);
        let placed = Placed::holding(trial, "updated", &values);
        let (mut uploaded, mut want) = (placed.upload()?, None);
        placed.view_mut(&mut uploaded)?.update(|old| {
            let (expression, result) = chain(trial, (old, values), false).unwrap();
            want = Some(result);
            expression
        })?;
        placed.assert_holds(&uploaded, &want.unwrap())
    });
}
