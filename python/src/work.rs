//! A tape with its operands, as the library's passes.

use crate::error::{OrRaise, of_outputs};
use crate::number::Scalar;
use crate::operand::{Input, Output};
use crate::scheme::axis_in;
use crate::tape::{self, Tape, misfit};
use crate::value::{Expression, Numbers, Value};
use castiron::quant::{PartsMut, QuantizedMut};
use castiron::{DType, Dyn, DynTensor, Expr, ListMut, Pass, TensorViewMut};
use pyo3::prelude::*;
use std::ops::Range;

/// Where a tape's arrays are among the operands of a call.
pub struct Work {
    pub tape: Py<Tape>,
    /// For each array argument.
    pub sources: Vec<Source>,
    /// For each array that the tape gives: its destination, or those of its list.
    pub targets: Vec<Range<usize>>,
}

pub struct Source {
    pub inputs: Range<usize>,
    pub is_list: bool,
    /// The product whose destination it is.
    pub updated: Option<usize>,
}

impl Work {
    pub fn has_lists(&self) -> bool {
        self.sources.iter().any(|source| source.is_list)
    }

    /// Each product's number, and the destinations of each of its parts.
    pub fn products(&self) -> impl Iterator<Item = (usize, &[Range<usize>])> + Clone {
        self.tape.get().products.iter().enumerate().scan(0, |next, (index, product)| {
            *next += product.parts;
            Some((index, self.targets.get(*next - product.parts..*next)?))
        })
    }

    /// Builds the expressions anew, and runs them.
    pub fn run(&self, inputs: &[Input], outputs: &mut [Output], numbers: &[Scalar]) -> PyResult<()> {
        let (tape, numbers, mut reduced) = (self.tape.get(), Numbers::new(numbers), Vec::new());
        if tape.reduces_lists() {
            let over_list = |name: &str, x: &Expression<'_>| {
                tape::over_list(name, x).inspect(|result| reduced.push(result.clone())).or_raise()
            };
            tape.replay(&numbers, |index| self.read(index, inputs), over_list)?;
        }
        let has = |of_lists| tape.products.iter().any(|product| product.is_list == of_lists);
        if has(true) && has(false) {
            // A refused call must have written nothing.
            self.with_pass(false, inputs, outputs, &numbers, &reduced, |pass| pass.check().or_raise())?;
        }
        // The lists go first, since they may read an array that the other pass updates.
        [true, false].into_iter().filter(|&of_lists| has(of_lists)).try_for_each(|of_lists| {
            self.with_pass(of_lists, inputs, outputs, &numbers, &reduced, |pass| pass.run().or_raise())
        })
    }

    fn read<'a>(&self, index: usize, inputs: &'a [Input]) -> Option<Value<'a>> {
        let source = self.sources.get(index)?;
        let views = || inputs[source.inputs.clone()].iter().map(|input| &input.view);
        Some(if source.is_list { Value::Expr(Expr::list(views()), 0) } else { Value::Array(views().next()?) })
    }

    /// The destinations of a pass without lists, in its order: the plain ones, and then the parts of the quantised.
    pub fn order(&self) -> Vec<usize> {
        let (plain, quantized): (Vec<_>, Vec<_>) = self.products().partition(|(_, parts)| parts.len() == 1);
        plain.iter().chain(&quantized).flat_map(|(_, parts)| *parts).map(|part| part.start).collect()
    }

    /// Gives `then` the pass that writes the lists, or the one that writes the rest.
    pub fn with_pass<R>(
        &self,
        of_lists: bool,
        inputs: &[Input],
        outputs: &mut [Output],
        numbers: &Numbers<'_>,
        reduced: &[DynTensor],
        then: impl FnOnce(Pass<'_>) -> PyResult<R>,
    ) -> PyResult<R> {
        let tape = self.tape.get();
        let chosen = self.products().filter(|&(index, _)| tape.products[index].is_list == of_lists);
        let (plain, quantized): (Vec<_>, Vec<_>) = chosen.partition(|(_, parts)| parts.len() == 1);
        let kinds: Vec<_> = outputs.iter().map(|output| (output.view.dtype(), output.view.shape().len())).collect();
        let mut views: Vec<_> = outputs.iter_mut().map(|output| Some(output.view.view_mut())).collect();
        let mut lend = |output: usize| views[output].take().expect("each destination is one part's");

        // The pass borrows these, so it must be dropped first.
        let mut holders;
        let (mut pass, mut replayed) = (Pass::new(), Err(misfit()));
        let replay = |olds: Vec<_>| {
            let array = |index: usize| {
                let source = self.sources.get(index)?;
                match plain.iter().position(|&(product, _)| Some(product) == source.updated) {
                    Some(old) => Some(Value::Expr(Expr::clone(&olds[old]), kinds[plain[old].1[0].start].1)),
                    None => self.read(index, inputs),
                }
            };
            let mut reduced = reduced.iter().cloned();
            let values = tape.replay(numbers, array, |_, _| reduced.next().ok_or_else(misfit));
            let new = values.as_ref().map_err(|_| misfit()).and_then(|values| {
                plain.iter().map(|&(product, parts)| written(&values[product], &kinds[parts[0].clone()])).collect()
            });
            // After a mistake the pass is not run.
            match new {
                Ok(new) => (replayed = values, new).1,
                Err(error) => (replayed = values.and(Err(error)), olds).1,
            }
        };
        let destinations = plain.iter().map(|(_, parts)| parts[0].clone());
        match of_lists {
            true => {
                pass.update(destinations.map(|items| ListMut::new(items.map(&mut lend))).collect::<Vec<_>>(), replay)
            }
            false => pass.update(destinations.map(|one| lend(one.start)).collect::<Vec<_>>(), replay),
        };

        let values = replayed?;
        let hold = |&(product, parts): &(usize, &[Range<usize>])| {
            let Value::Part(quantizing, _) = &values[product] else { return Err(misfit()) };
            let parts = parts_of(parts.iter().map(|part| lend(part.start)), quantizing.scheme.needs_peak())?;
            Ok((QuantizedMut::from_parts(quantizing.scheme, parts).or_raise()?, quantizing))
        };
        holders = quantized.iter().map(hold).collect::<PyResult<Vec<_>>>()?;
        for (destination, quantizing) in &mut holders {
            match &quantizing.peak {
                Some(peak) => pass.quantize_with_peak(destination, &quantizing.x, peak),
                None => pass.quantize(destination, &quantizing.x),
            }
        }
        then(pass)
    }
}

/// What goes to destinations of these types and ranks.
fn written<'a>(value: &Value<'a>, destinations: &[(DType, usize)]) -> PyResult<Expression<'a>> {
    let expr = match value {
        Value::Put(x, axis, indices) => x.put(axis_in(*axis, destinations[0].1)?, indices),
        _ => value.expr()?,
    };
    match destinations.iter().find(|(dtype, _)| *dtype != expr.dtype()) {
        Some(&(found, _)) => Err(of_outputs(expr.dtype(), found)),
        None => Ok(expr),
    }
}

fn parts_of<'a>(mut views: impl Iterator<Item = TensorViewMut<'a, Dyn>>, needs_peak: bool) -> PyResult<PartsMut<'a>> {
    let parts = PartsMut::new(views.next().ok_or_else(misfit)?, views.next().ok_or_else(misfit)?);
    Ok(match views.next() {
        Some(tensor_scale) if needs_peak => parts.with_tensor_scale(tensor_scale.typed().or_raise()?),
        Some(zero_points) => parts.with_zero_points(zero_points),
        None => parts,
    })
}
