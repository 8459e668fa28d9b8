//! One cast or copy, which has the most loops of its own.

use crate::placed::{Placed, check};
use crate::trial;
use crate::values::Values;
use castiron::{Mode, Order};

#[test]
fn casts_and_copies() {
    trial::run(|trial| {
        let (from, shape) = (trial.dtype(), trial.shape(0));
        let (to, mode) = if trial.one_in(3) { (from, (Mode::new(), None)) } else { (trial.dtype(), trial.mode()) };
        trial.note(format_args!("to {to}, {:?}", mode.0));
        let repeats = trial.one_in(6);
        let stored = Vec::from_iter(shape.iter().map(|&len| if repeats && trial.rng.bool() { 1 } else { len }));
        let values = Values::random(trial, from, &stored);
        let x = Placed::source(trial, "source", &values)?.broadcast(&shape)?;
        check(trial, &x.lazy().cast_to(to, mode.0), &values.broadcast(&shape).cast(to, mode))
    });
}

/// Whole and ragged tiles in both directions, and the few channels of an image.
#[test]
fn dense_transposes() {
    trial::run(|trial| {
        let (from, other) = (trial.dtype(), trial.dtype());
        let to = trial.pick(&[from, from, from, other]);
        let mut shape = [trial.pick(&[1, 1, 1, 3]), trial.len(600), trial.len(140)];
        trial.rng.shuffle(&mut shape[1..]);
        trial.note(format_args!("{from}{shape:?}, its last two axes swapped in memory, to {to}"));
        let values = Values::random(trial, from, &shape);
        let x = values.tensor().to_device(trial.device)?;
        let result = x.lazy().cast_to(to, Mode::new()).eval_ordered(Order::Axes(&[0, 2, 1]))?;
        Values::of(&result).assert_equals(&values.cast(to, (Mode::new(), None)), "the result");
        Ok(())
    });
}

/// Patches, shuffled pixels and small matrices, whose runs go over several axes, from and to any alignment.
#[test]
fn dense_permutations() {
    trial::run(|trial| {
        let (from, other) = (trial.dtype(), trial.dtype());
        let to = trial.pick(&[from, from, from, other]);
        let mut shape = Vec::from_iter((0..trial.rng.usize(1..5)).map(|_| trial.len(16)));
        shape.push(trial.rng.usize(50_000..150_000).div_ceil(shape.iter().product()));
        trial.rng.shuffle(&mut shape);
        let mut axes = Vec::from_iter(0..shape.len());
        trial.rng.shuffle(&mut axes);
        trial.note(format_args!("{from}{shape:?}, in the order {axes:?}, to {to}"));
        let values = Values::random(trial, from, &shape);
        let x = values.tensor().lazy().eval_on(trial.device, Order::Axes(&axes))?;
        check(trial, &x.lazy().cast_to(to, Mode::new()), &values.cast(to, (Mode::new(), None)))
    });
}
