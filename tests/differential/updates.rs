//! Passes that update several tensors in place and write others. Every expression sees the old values.

use crate::chains::{Binary, E, chain, has_arithmetic};
use crate::placed::Placed;
use crate::reductions::{normalised, reduced};
use crate::trial::{self, Trial};
use crate::values::Values;
use castiron::DType::*;
use castiron::{Error, Pass, Result};

/// A value of the same type and shape, made of any of these.
fn mixed(trial: &mut Trial, known: &[(E, Values)]) -> Result<(E, Values)> {
    let [first, second] = [(); 2].map(|()| trial.rng.usize(..known.len()));
    let (mut x, (y, others)) = (known[first].clone(), &known[second]);
    let dtype = others.dtype;
    trial.note(format_args!("value {}: from value {first}", known.len()));
    if has_arithmetic(dtype) && trial.rng.bool() {
        let op = trial.pick(&[Binary::Add, Binary::Sub, Binary::Mul]);
        trial.note(format_args!("{op:?} value {second}"));
        x = (op.apply(x.0, y.clone()), x.1.map(dtype, |index, code| op.define(dtype, code, others.codes[index])));
    }
    match trial.rng.u8(..3) {
        0 if has_arithmetic(dtype) => Ok(normalised(trial, x)),
        1 => chain(trial, x, false),
        _ => Ok(x),
    }
}

#[test]
fn several_tensors_in_place() {
    trial::run(|trial| {
        let dtype = if trial.one_in(4) { trial.dtype() } else { trial.pick(&[F32, BF16]) };
        let (shape, count) = (trial.shape(1), trial.rng.usize(1..4));
        let draw = if dtype.is_float() { Values::natural } else { Values::random };
        let olds = Vec::from_iter((0..count).map(|_| draw(trial, dtype, &shape)));
        let mut placed = Vec::from_iter(olds.iter().map(|old| Placed::holding(trial, "updated", old)));

        let mut known = Vec::from_iter((0..count).map(|output| E::old_of(dtype, output)).zip(olds));
        for _ in 0..count {
            known.push(mixed(trial, &known)?);
        }
        let mut results = known[count..].to_vec();
        if trial.rng.bool() {
            let other = mixed(trial, &known)?;
            let other = if trial.rng.bool() { reduced(trial, &other) } else { chain(trial, other, true)? };
            placed.push(Placed::anywhere(trial, "other", other.1.dtype, &other.1.shape));
            results.push(other);
        }

        let mut buffers = placed.iter().map(Placed::upload).collect::<Result<Vec<_>>>()?;
        let mut pass = Pass::new();
        for ((placed, buffer), (value, _)) in placed.iter().zip(&mut buffers).zip(&results) {
            pass.write(placed.view_mut(buffer)?, value);
        }
        match pass.run() {
            // Values that use each other can hold more operands than one program takes.
            Err(Error::Limit { .. }) => return Ok(()),
            outcome => outcome?,
        }
        (0..results.len()).try_for_each(|index| placed[index].assert_holds(&buffers[index], &results[index].1))
    });
}

/// As in RoPE: the two parts are interleaved in memory, and each is made of both.
#[test]
fn the_two_parts_of_one_tensor() {
    trial::run(|trial| {
        let (dtype, mut shape) = (trial.pick(&[F32, BF16, BF16, F16, I8, I64]), trial.shape(1));
        if trial.one_in(3) {
            shape.push(1);
        }
        let axis = if trial.one_in(4) { trial.rng.usize(..shape.len()) } else { shape.len() - 1 };
        let half = shape[axis];
        shape[axis] *= 2;
        trial.note(format_args!("split on axis {axis}"));
        let old = Values::random(trial, dtype, &shape);
        let placed = Placed::holding(trial, "updated", &old);
        let mut uploaded = placed.upload()?;

        let mut pass = Pass::new();
        pass.update(placed.view_mut(&mut uploaded)?.split_at(axis, half)?, |(low, high)| (&low - &high, high * low));
        pass.run()?;

        let apart = half * shape[axis + 1..].iter().product::<usize>();
        let want = old.map(dtype, |index, code| match index / apart % 2 {
            0 => Binary::Sub.define(dtype, code, old.codes[index + apart]),
            _ => Binary::Mul.define(dtype, code, old.codes[index - apart]),
        });
        placed.assert_holds(&uploaded, &want)
    });
}
