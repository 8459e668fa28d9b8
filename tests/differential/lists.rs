//! One expression over a list of tensors, against the definition for each of them alone.

use crate::chains::Binary;
use crate::placed::Placed;
use crate::reductions::tree_sum;
use crate::trial::{self, Trial};
use crate::values::{Values, convert};
use castiron::DType::{self, *};
use castiron::{DynTensor, Expr, ListMut, Pass, Result};

/// Mostly a few shapes, some of which recur; now and then more small ones than one CUDA launch takes.
fn shapes(trial: &mut Trial) -> Vec<Vec<usize>> {
    if trial.one_in(6) {
        return (0..trial.rng.usize(60..200)).map(|_| vec![trial.len(300)]).collect();
    }
    let kinds = Vec::from_iter((0..trial.rng.usize(1..4)).map(|_| trial.shape(1)));
    (0..trial.rng.usize(1..6)).map(|_| kinds[trial.rng.usize(..kinds.len())].clone()).collect()
}

fn sources(trial: &mut Trial, dtype: DType, shapes: &[Vec<usize>]) -> Result<(Vec<DynTensor>, Vec<Values>)> {
    let draw = if dtype.is_float() { Values::natural } else { Values::random };
    let source = |shape: &Vec<usize>| {
        let values = draw(trial, dtype, shape);
        Ok((Placed::source(trial, "source", &values)?, values))
    };
    shapes.iter().map(source).collect()
}

#[test]
fn casts_whose_noise_runs_on() {
    trial::run(|trial| {
        let (from, to, (mode, mut first), shapes) = (trial.dtype(), trial.dtype(), trial.mode(), shapes(trial));
        let (tensors, values) = sources(trial, from, &shapes)?;
        trial.note(format_args!("to {to}, {mode:?}"));
        let results = Expr::list(&tensors).cast_to(to, mode).eval_list()?;
        assert_eq!(results.len(), values.len());
        for (turn, (result, values)) in results.iter().zip(&values).enumerate() {
            Values::of(result).assert_equals(&values.cast(to, (mode, first)), &format!("result {turn}"));
            first = first.map(|first| first + values.codes.len() as u64);
        }
        Ok(())
    });
}

#[test]
fn updates_by_a_sum_of_the_whole_list() {
    trial::run(|trial| {
        let (dtype, shapes) = (trial.pick(&[F32, F32, BF16, BF16, F16, F64, I32]), shapes(trial));
        let (steps, step_values) = sources(trial, dtype, &shapes)?;
        let wide = if matches!(dtype, F16 | BF16) { F32 } else { dtype };
        let sum_of = |values: &Values| {
            tree_sum(wide, &Vec::from_iter(values.codes.iter().map(|&code| convert(code, dtype, wide))))
        };
        let want = convert(tree_sum(wide, &Vec::from_iter(step_values.iter().map(sum_of))), wide, dtype);
        let total = Expr::list(&steps).list_sum()?;
        Values::of(&total).assert_equals(&Values { dtype, shape: vec![], codes: vec![want] }, "the sum");

        let olds = Vec::from_iter(shapes.iter().map(|shape| Values::random(trial, dtype, shape)));
        let placed = Vec::from_iter(olds.iter().map(|old| Placed::holding(trial, "updated", old)));
        let mut buffers = placed.iter().map(Placed::upload).collect::<Result<Vec<_>>>()?;
        let views = placed.iter().zip(&mut buffers).map(|(placed, buffer)| placed.view_mut(buffer));
        let mut pass = Pass::new();
        pass.update(ListMut::new(views.collect::<Result<Vec<_>>>()?), |old| old - Expr::list(&steps) / &total);
        pass.run()?;
        (0..shapes.len()).try_for_each(|turn| {
            let step = |index: usize| Binary::Div.define(dtype, step_values[turn].codes[index], want);
            let new = olds[turn].map(dtype, |index, code| Binary::Sub.define(dtype, code, step(index)));
            placed[turn].assert_holds(&buffers[turn], &new)
        })
    });
}
