//! Binding a [`Pass`], whose quantised values have parts that its program sees otherwise than the caller does.

use super::Launch;
use super::operand::{Expected, Lent, Loan};
use crate::error::{Error, Result};
use crate::expr::{Flattened, Pass, Swizzler};
use crate::layout::{Dims, Layout, TensorSpec, shape_error};
use crate::plan::Swizzle;
use crate::program::Placement;
use crate::tensor::Operand;
use std::sync::Arc;

/// How a program sees an operand.
#[derive(Clone, Default)]
pub(super) enum Reading {
    #[default]
    AsItIs,
    /// Its one element, at this rank.
    Single(usize),
    /// Swizzled scales of one shape, which are read.
    Swizzled(Box<Placement>),
    /// Swizzled scales of the elements that are the operand before it, which are written.
    Scales(Arc<dyn Swizzler>),
}

impl Reading {
    /// What the program sees of the last of these operands, unless that is the operand itself.
    pub fn of_last(&self, operands: &[Placement]) -> Result<Option<Placement>> {
        Ok(match (self, operands) {
            (Self::Single(rank), [.., own]) => {
                let (shape, strides) = (Dims::from_elem(1, *rank), Dims::from_elem(0, *rank));
                Some(Placement { layout: Layout::strided(&shape, &strides, own.layout.offset(), usize::MAX)?, ..*own })
            }
            (Self::Swizzled(seen), [.., own]) => {
                let swizzle = seen.swizzle.map(|swizzle| Swizzle { offset: own.layout.offset(), ..swizzle });
                Some(Placement { swizzle, layout: seen.layout.clone(), ..*own })
            }
            (Self::Scales(swizzler), [.., elements, own]) => {
                let (needed, shape) = (swizzler.stored_shape(elements.layout.shape())?, own.layout.shape());
                // More tiles of rows than these elements need are padding.
                if shape.first() < needed.first() || shape.get(1..) != needed.get(1..) {
                    let reason = format!("elements of shape {:?} need {needed:?}", elements.layout.shape());
                    return Err(shape_error("use scales of", shape, reason));
                }
                Some(swizzler.placement(elements.layout.shape(), own)?)
            }
            _ => None,
        })
    }

    /// Checks that a spec describes one of the pass's own operands, which finds most that are out of order.
    fn of(name: String, operand: Operand<'_>, spec: &TensorSpec) -> Result<Self> {
        let (raw, is_fixed) = (operand.raw, spec.dims().iter().all(|dim| dim.min() == dim.max()));
        if raw.layout.len() == 1
            && is_fixed
            && spec.dims().iter().all(|dim| dim.max() == 1)
            && operand.swizzled.is_none()
        {
            return Ok(Self::Single(raw.layout.rank()));
        }
        let mut key_len = 0;
        let expected = Expected::new(format!("the pass's own {name}"), spec, &mut key_len);
        expected.admit(Loan(Lent::Tensor(raw)), &mut vec![0; key_len])?;
        Ok(Self::AsItIs)
    }
}

impl Pass<'_> {
    /// Binds the work, and runs nothing: [`Program::bind`](crate::Program::bind) on the first destination's device.
    ///
    /// The inputs are any [`Expr::input`](crate::Expr::input)s, and then the tensors in the order of their first use. The
    /// outputs are the destinations as they were added, and a quantised one is its parts: the elements, the scales, and any
    /// tensor scale or zero points. Each spec must describe the pass's own tensor. Swizzled scales may keep their largest
    /// shape at every batch size, and a launch of its own zeroes their padding.
    ///
    /// ```
    /// # use castiron::{Expr, Pass, Tensor};
    /// let mut total = Tensor::from_vec(vec![1; 8], [4, 2])?;
    /// let rows = [total.spec().with_dim(0, 1..=4)?];
    /// let mut pass = Pass::new();
    /// pass.update(&mut total, |old| old + Expr::input(0));
    /// let mut launch = pass.bind(&rows, &rows)?;
    ///
    /// let step = Tensor::from_vec(vec![10, 20], [1, 2])?;
    /// launch.run(&[&step], &mut [&mut total.view_mut()?.slice(0, ..1)?])?;
    /// assert_eq!(total.to_vec()?, [11, 21, 1, 1, 1, 1, 1, 1]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn bind(self, inputs: &[TensorSpec], outputs: &[TensorSpec]) -> Result<Launch> {
        let Some((Flattened { program, tensors }, destinations)) = self.flatten_unchecked()? else {
            return Err(Error::Program { node: "the pass".into(), reason: "it has no destination to bind".into() });
        };
        let counts = [program.input_dtypes().len(), destinations.len()];
        if counts != [inputs.len(), outputs.len()] {
            let reason =
                format!("it has {counts:?} inputs and outputs but was given {:?}", [inputs.len(), outputs.len()]);
            return Err(Error::Program { node: "the pass".into(), reason });
        }
        let mut readings = vec![Reading::AsItIs; inputs.len() - tensors.len()];
        for tensor in tensors {
            let (index, spec) = (readings.len(), &inputs[readings.len()]);
            let reading = Reading::of(format!("input {index}"), tensor, spec)?;
            readings.push(match tensor.swizzled {
                Some(_) if spec.dims().iter().any(|dim| dim.min() < dim.max()) => {
                    let reason = "swizzled scales that are read must have one shape";
                    return Err(shape_error("bind an input of", tensor.raw.layout.shape(), reason));
                }
                Some(seen) => Reading::Swizzled(seen.clone().into()),
                None => reading,
            });
        }
        for (index, (&destination, swizzler)) in destinations.iter().zip(self.swizzlers()).enumerate() {
            let reading = Reading::of(format!("output {index}"), destination, &outputs[index])?;
            readings.push(swizzler.cloned().map_or(reading, Reading::Scales));
        }
        program.bind_with(&destinations[0].raw.device, inputs, outputs, readings)
    }
}
