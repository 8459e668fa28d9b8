//! Whether the arrays of a call share memory, which Python's may and the library's operands may not.

use crate::operand::{Input, Operand, Output, View};
use crate::process::Queue;
use castiron::dlpack::may_overlap;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use smallvec::SmallVec;

/// For each input: the destination whose very elements it is.
pub type Updates = SmallVec<[Option<usize>; 8]>;

/// Copies the inputs that overlap a destination in any other way, and refuses destinations that overlap each other.
pub fn separate(py: Python<'_>, queue: &Queue, inputs: &mut [Input], outputs: &[Output]) -> PyResult<Updates> {
    // Lists have hundreds of arrays, so the destinations are sorted, each with the furthest end up to it.
    let mut spans: SmallVec<[_; 4]> = outputs.iter().map(Operand::ends).zip(0..).collect();
    spans.sort_unstable();
    (1..spans.len()).for_each(|index| spans[index].0.1 = spans[index].0.1.max(spans[index - 1].0.1));
    let near = |(start, end): (i128, i128)| {
        let below = &spans[..spans.partition_point(|&((their_start, _), _)| their_start < end)];
        below
            .iter()
            .rev()
            .take_while(move |&&((_, furthest), _)| furthest > start)
            .map(|&(_, index): &(_, usize)| index)
    };
    for (index, output) in outputs.iter().enumerate().skip(1) {
        if let Some(other) = near(output.ends())
            .find(|&other| other < index && may_overlap(&output.view.view(), &outputs[other].view.view()))
        {
            return Err(PyValueError::new_err(format!("the destinations {other} and {index} overlap")));
        }
    }
    let update = |input: &mut Input| {
        let mut near = near(input.ends());
        let updated = near.clone().find(|&output| is_same(input, &outputs[output]));
        if updated.is_none() && near.any(|output| may_overlap(&input.view, &outputs[output].view.view())) {
            input.copy(py, queue)?;
        }
        Ok(updated)
    };
    inputs.iter_mut().map(update).collect()
}

fn is_same(input: &Input, output: &Output) -> bool {
    let ((dtype, shape, strides), (their_dtype, their_shape, theirs)) = (input.view.layout(), output.view.layout());
    (input.address, input.bits, dtype, shape) == (output.address, output.bits, their_dtype, their_shape)
        && (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == theirs[axis])
}

impl<V: View> Operand<V> {
    /// The lowest bit, and the one after the highest.
    fn ends(&self) -> (i128, i128) {
        let ((_, shape, strides), bits, first) = (self.view.layout(), self.bits as i128, 8 * self.address as i128);
        let reaches = shape.iter().zip(strides).map(|(&len, &stride)| len.saturating_sub(1) as i128 * stride as i128);
        reaches
            .fold((first, first + bits), |(start, end), reach| (start + reach.min(0) * bits, end + reach.max(0) * bits))
    }
}
