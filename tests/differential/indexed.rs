//! Reads and writes of the rows that a tensor of indices names.

use crate::chains::{E, chain, has_arithmetic};
use crate::placed::{Placed, check};
use crate::reductions::{normalised, reduced};
use crate::trial::{self, Trial};
use crate::values::{Values, convert};
use castiron::DType::{self, *};
use castiron::{Mode, Number, Result};

/// Indices into one axis of a table.
struct Rows {
    axis: usize,
    indices: E,
    /// The table's shape with that of the indices in place of the axis.
    shape: Vec<usize>,
    /// For each element of that shape, the table's element, if its index names one.
    places: Vec<Option<usize>>,
}

impl Rows {
    fn random(trial: &mut Trial, table: &[usize], may_repeat: bool) -> Result<Self> {
        let axis = if trial.rng.bool() { 0 } else { trial.rng.usize(..table.len()) };
        let (len, dtype) = (table[axis], trial.pick(&[I32, I32, I64, I64, U32, U64, I16, U8, I4]));
        let count = trial.len(2 * len);
        let own = match trial.rng.u8(..8) {
            0 => vec![],
            1 | 2 => vec![count.div_ceil(3), trial.rng.usize(1..5)],
            _ => vec![count],
        };
        let mut unused = Vec::from_iter(0..len as i64);
        trial.rng.shuffle(&mut unused);
        let mut draw = |_| match trial.rng.u8(..12) {
            0 => -1,
            // The last two would name a row if their high bits were dropped.
            1 => trial.pick(&[-2, len as i64, i64::MAX, i64::MIN, 1 << 32, 1 << 31]),
            _ if may_repeat => trial.rng.i64(..).rem_euclid(len as i64),
            _ => unused.pop().unwrap_or(-1),
        };
        let codes =
            (0..own.iter().product()).map(|index: usize| Number::from(draw(index)).to_bits(dtype, Mode::SATURATE));
        let values = Values { dtype, codes: codes.collect(), shape: own.clone() };

        let row = |&code: &u64| usize::try_from(convert(code, dtype, I64) as i64).ok().filter(|&row| row < len);
        let (outer, inner): (usize, usize) = (table[..axis].iter().product(), table[axis + 1..].iter().product());
        let starts =
            (0..outer).flat_map(|outer| values.codes.iter().map(move |code| Some((outer * len + row(code)?) * inner)));
        let places = starts.flat_map(|start| (0..inner).map(move |index| Some(start? + index))).collect();
        trial.note(format_args!("along axis {axis}"));
        let indices = Placed::source(trial, "indices", &values)?.lazy();
        Ok(Self { axis, indices, shape: [&table[..axis], &own, &table[axis + 1..]].concat(), places })
    }
}

fn taken(trial: &mut Trial, dtype: DType) -> Result<(E, Values)> {
    let shape = trial.shape(1);
    let draw = if dtype.is_float() && trial.rng.bool() { Values::natural } else { Values::random };
    let (table, rows) = (draw(trial, dtype, &shape), Rows::random(trial, &shape, true)?);
    let codes = rows.places.iter().map(|place| place.map_or(0, |place| table.codes[place])).collect();
    let expression = Placed::source(trial, "table", &table)?.take(rows.axis, rows.indices);
    Ok((expression, Values { dtype, shape: rows.shape, codes }))
}

/// Fuses some work, or none, after an expression.
fn followed(trial: &mut Trial, x: (E, Values)) -> Result<(E, Values)> {
    match trial.rng.u8(..4) {
        0 if has_arithmetic(x.1.dtype) && !x.1.shape.is_empty() => Ok(normalised(trial, x)),
        0 | 1 => chain(trial, x, true),
        _ => Ok(x),
    }
}

#[test]
fn rows_that_are_taken() {
    trial::run(|trial| {
        let dtype = trial.dtype();
        let x = taken(trial, dtype)?;
        let (x, want) = if trial.one_in(4) && !x.1.shape.is_empty() { reduced(trial, &x) } else { followed(trial, x)? };
        check(trial, &x, &want)
    });
}

#[test]
fn rows_that_are_put() {
    trial::run(|trial| {
        let (dtype, shape, may_repeat) = (trial.dtype(), trial.shape(1), trial.one_in(3));
        let rows = Rows::random(trial, &shape, may_repeat)?;
        let values = Values::random(trial, dtype, &rows.shape);
        let source = Placed::source(trial, "source", &values)?.lazy();
        let (x, values) = followed(trial, (source, values))?;

        let mut want = Values::random(trial, values.dtype, &shape);
        let table = Placed::holding(trial, "table", &want);
        let mut uploaded = table.upload()?;
        x.put_into(table.view_mut(&mut uploaded)?, rows.axis, rows.indices)?;

        // The last writer wins, unless the device has chosen another.
        let got = Values::of(&table.view_mut(&mut uploaded)?.view());
        let mut is_settled = vec![false; want.codes.len()];
        for (place, &code) in rows.places.iter().zip(&values.codes) {
            let Some(place) = place.filter(|&place| !is_settled[place]) else { continue };
            want.codes[place] = code;
            is_settled[place] = !trial.device.is_cpu() && Values::are_same(want.dtype, got.codes[place], code);
        }
        table.assert_holds(&uploaded, &want)
    });
}
