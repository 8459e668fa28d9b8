//! Reductions against the fixed tree. The definition knows no device, layout, alignment, thread count or tuning, and a
//! group's result knows no other group, so matching it gives equal bits across all of those and across batch sizes.

#[path = "../cases/reduction.rs"]
mod reduction;

use crate::chains::{Binary, E, has_arithmetic};
use crate::placed::{Placed, check};
use crate::trial::{self, Trial};
use crate::values::{Values, convert, float, group_numbers, rounded};
use castiron::DType::{self, *};
use castiron::{Mode, Number, Over};
use reduction::Reduction;

/// What is reduced over, and how many indices of each axis a group spans.
struct Groups {
    over: Over,
    spans: Vec<usize>,
}

impl Groups {
    fn random(trial: &mut Trial, shape: &[usize]) -> Self {
        let (rank, mut spans) = (shape.len(), vec![1; shape.len()]);
        let axis = if trial.rng.bool() { rank - 1 } else { trial.rng.usize(..rank) };
        let mut whole = |axes: std::ops::Range<usize>| spans[axes.clone()].copy_from_slice(&shape[axes]);
        let over = match trial.rng.u8(..8) {
            0 => {
                whole(0..rank);
                Over::from(..)
            }
            1 => {
                let axes = trial.rng.usize(..=axis)..axis + 1;
                whole(axes.clone());
                Over::from(axes)
            }
            2 | 3 => {
                spans[axis] = trial.len(300);
                Over::blocks(axis, spans[axis])
            }
            4 if axis > 0 => {
                [spans[axis - 1], spans[axis]] = [trial.len(140), trial.len(140)];
                Over::tiles(axis - 1, [spans[axis - 1], spans[axis]])
            }
            _ => {
                whole(axis..axis + 1);
                Over::from(axis)
            }
        };
        trial.note(format_args!("over {over:?}"));
        Self { over, spans }
    }
}

/// Neighbours pair up first: the first part is the largest power of two below the count.
pub fn tree_sum(dtype: DType, codes: &[u64]) -> u64 {
    if let [only] = *codes {
        return only;
    }
    let (first, rest) = codes.split_at(1 << (codes.len() - 1).ilog2());
    Binary::Add.define(dtype, tree_sum(dtype, first), tree_sum(dtype, rest))
}

impl Reduction {
    fn random(trial: &mut Trial, dtype: DType, gives_values: bool) -> Self {
        use Reduction::*;
        loop {
            match trial.pick(&[Sum, Sum, Sum, Mean, Max, Min, Amax, Argmax, Argmin]) {
                Sum | Mean if !has_arithmetic(dtype) => {}
                Mean | Amax if !dtype.is_float() => {}
                Argmax | Argmin if gives_values => {}
                how => return how,
            }
        }
    }

    fn of_group(self, dtype: DType, codes: &[u64]) -> u64 {
        let extreme = |op: Binary| codes.iter().copied().reduce(|a, b| op.define(dtype, a, b)).unwrap();
        let is_nan = |code| Number::from_bits(dtype, code).is_nan();
        let first = |best| codes.iter().position(|&code| code == best || is_nan(code)).unwrap() as u64;
        match self {
            Self::Sum | Self::Mean => {
                let wide = if matches!(dtype, F16 | BF16) { F32 } else { dtype };
                let sum = tree_sum(wide, &Vec::from_iter(codes.iter().map(|&code| convert(code, dtype, wide))));
                let count = rounded(codes.len() as u64, wide);
                convert(if self == Self::Mean { Binary::Div.define(wide, sum, count) } else { sum }, wide, dtype)
            }
            Self::Max => extreme(Binary::Maximum),
            Self::Min => extreme(Binary::Minimum),
            Self::Amax => {
                let magnitudes = codes.iter().map(|&code| rounded(float(dtype, code).abs(), dtype));
                Self::Max.of_group(dtype, &Vec::from_iter(magnitudes))
            }
            Self::Argmax => first(extreme(Binary::Maximum)),
            Self::Argmin => first(extreme(Binary::Minimum)),
        }
    }

    /// One value for each group.
    fn define(self, values: &Values, groups: &Groups) -> Values {
        let shape = Vec::from_iter(values.shape.iter().zip(&groups.spans).map(|(len, &span)| len.div_ceil(span)));
        let mut members = vec![Vec::new(); shape.iter().product()];
        for (number, &code) in group_numbers(&values.shape, &groups.spans).into_iter().zip(&values.codes) {
            members[number].push(code);
        }
        let dtype = if matches!(self, Self::Argmax | Self::Argmin) { I64 } else { values.dtype };
        Values { dtype, shape, codes: members.iter().map(|codes| self.of_group(values.dtype, codes)).collect() }
    }
}

fn source(trial: &mut Trial, dtypes: &[DType]) -> castiron::Result<(E, Values)> {
    let (dtype, shape) = (trial.pick(dtypes), trial.shape(1));
    // A repeated element counts each time.
    let repeats = trial.one_in(8);
    let stored = Vec::from_iter(shape.iter().map(|&len| if repeats && trial.rng.bool() { 1 } else { len }));
    let draw = if dtype.is_float() { Values::natural } else { Values::random };
    let values = draw(trial, dtype, &stored);
    Ok((Placed::source(trial, "source", &values)?.broadcast(&shape)?.lazy(), values.broadcast(&shape)))
}

/// Any reduction of an expression that has an axis, with its definition.
pub fn reduced(trial: &mut Trial, (x, values): &(E, Values)) -> (E, Values) {
    let (groups, how) = (Groups::random(trial, &values.shape), Reduction::random(trial, values.dtype, false));
    trial.note(format_args!("{how:?}"));
    (how.apply(x, groups.over), how.define(values, &groups))
}

/// As in a norm, a softmax or a quantiser: up to three reductions, each used by the elements that feed the next.
pub fn normalised(trial: &mut Trial, (mut x, mut values): (E, Values)) -> (E, Values) {
    let (dtype, mut groups) = (values.dtype, Groups::random(trial, &values.shape));
    for stage in 0..trial.pick(&[1, 1, 2, 3]) {
        // Other groups may nest in these, or cross them and take another pass.
        if stage > 0 && trial.one_in(3) {
            groups = Groups::random(trial, &values.shape);
        }
        let (how, then) = (Reduction::random(trial, dtype, true), trial.pick(&[Binary::Sub, Binary::Mul, Binary::Div]));
        trial.note(format_args!("{then:?} by {how:?}"));
        let results = how.define(&values, &groups).spread(&values.shape, &groups.spans);
        x = then.apply(x.clone(), how.apply(&x, groups.over));
        values = values.map(dtype, |index, code| then.define(dtype, code, results.codes[index]));
    }
    (x, values)
}

#[test]
fn one_value_for_each_group() {
    trial::run(|trial| {
        let x = source(
            trial,
            &[F32, F32, F32, BF16, BF16, BF16, F16, F64, F8E4M3, F8E5M2Fnuz, F4E2M1, I4, U8, I16, I32, U64, I64],
        )?;
        let (x, values) = reduced(trial, &x);
        check(trial, &x, &values)
    });
}

#[test]
fn results_that_broadcast_back() {
    trial::run(|trial| {
        let (mut x, mut values) = source(trial, &[F32, F32, BF16, BF16, F16, F64, I32])?;
        if values.dtype == BF16 && trial.rng.bool() {
            trial.note("to f32");
            (x, values) = (x.cast_to(F32, Mode::new()), values.cast(F32, (Mode::new(), None)));
        }
        let (x, values) = normalised(trial, (x, values));
        check(trial, &x, &values)
    });
}

/// Rows as long as those of models, where one row spreads over many threads and many rows do not.
#[test]
fn a_row_is_the_same_in_any_batch() {
    trial::run(|trial| {
        let dtype = trial.pick(&[F32, BF16]);
        let any = trial.len(40_000);
        let width = trial.pick(&[128, 1024, 2880, 4096, 14_336, 16_384, 128_256, any, any, any]);
        let rows = trial.len((150_000 / width).clamp(2, 300));
        let values = Values::natural(trial, dtype, &[rows, width]);
        let x = Placed::source(trial, "source", &values)?;
        let want = Reduction::Sum.define(&values, &Groups { over: Over::from(1), spans: vec![1, width] });
        let row = trial.rng.usize(..rows);
        for batch in [0..rows, row..rows, row..row + 1] {
            let part = Values { dtype, shape: vec![batch.len(), 1], codes: want.codes[batch.clone()].into() };
            let got = x.slice(0, batch.clone())?.lazy().sum(1).eval()?;
            Values::of(&got).assert_equals(&part, &format!("the sums of rows {batch:?}"));
        }
        Ok(())
    });
}
