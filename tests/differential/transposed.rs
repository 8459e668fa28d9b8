//! Arithmetic on matrices of which some are transposed, and wide enough for the loops that want long runs both ways.

use crate::chains::Binary;
use crate::trial::{self, Trial};
use crate::values::Values;
use castiron::{DType::*, DynTensor, Mode, Order, Result};

fn stored(trial: &mut Trial, values: &Values, is_transposed: bool) -> Result<DynTensor> {
    let order = Order::Axes(if is_transposed { &[1, 0] } else { &[0, 1] });
    values.tensor().to_device(trial.device)?.lazy().eval_ordered(order)
}

#[test]
fn arithmetic_on_transposed_matrices() {
    trial::run(|trial| {
        let (dtype, to) = (trial.pick(&[BF16, F16, F32]), trial.pick(&[BF16, F32, F8E4M3, I8]));
        let shape = [(); 2].map(|()| 127 + trial.len(80));
        let mut values = Values::natural(trial, dtype, &shape);
        let mut x = stored(trial, &values, true)?.lazy();
        for _ in 0..trial.rng.u8(..3) {
            let (op, is_transposed) = (trial.pick(&[Binary::Add, Binary::Mul, Binary::Maximum]), trial.one_in(3));
            let own_shape = trial.pick(&[shape, shape, [1, shape[1]], [shape[0], 1]]);
            trial.note(format_args!("{op:?} of {own_shape:?}, transposed: {is_transposed}"));
            let operand = Values::natural(trial, dtype, &own_shape);
            x = op.apply(x, stored(trial, &operand, is_transposed)?.lazy());
            let operand = operand.broadcast(&shape);
            values = values.map(dtype, |index, code| op.define(dtype, code, operand.codes[index]));
        }
        trial.note(format_args!("from a transposed {dtype}{shape:?} to {to}"));
        let result = x.cast_to(to, Mode::new()).eval_ordered(Order::Axes(&[0, 1]))?;
        Values::of(&result).assert_equals(&values.cast(to, (Mode::new(), None)), "the result");
        Ok(())
    });
}
