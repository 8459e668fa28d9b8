//! The arguments of one call, and the key that finds their plan.

use crate::kind::{Framework, Kind};
use crate::number::{Scalar, Scalars};
use crate::operand::{Array, Input, Operand, Output, Reader, View};
use crate::overlap::{self, Updates};
use crate::process::Queue;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smallvec::SmallVec;

/// All that a plan depends on, but that other arguments are there only by their hashes.
pub type Key = SmallVec<[usize; 48]>;

/// What one leaf of the arguments or of `out` is.
#[derive(Clone, Copy)]
pub enum Leaf {
    Array,
    List(usize),
    Number,
    Static,
}

#[derive(Default)]
pub struct Arguments<'py> {
    /// Those of the arguments, and then those of `out`.
    pub leaves: SmallVec<[Leaf; 8]>,
    /// In the same order.
    pub arrays: SmallVec<[Array<'py>; 4]>,
    pub numbers: Scalars,
    pub statics: SmallVec<[Bound<'py, PyAny>; 6]>,
    pub key: Key,
}

impl<'py> Arguments<'py> {
    /// Gives `false` if the Python half must take the leaf apart, unless it has.
    #[inline]
    pub fn add(&mut self, leaf: Bound<'py, PyAny>, is_flat: bool) -> PyResult<bool> {
        let (kind, word) = match Kind::of(&leaf)? {
            Kind::Nested if !is_flat => return Ok(false),
            Kind::Nested => {
                let items = leaf.cast::<PyList>()?.to_tuple();
                if items.is_empty() {
                    return Err(PyValueError::new_err("a list of arrays cannot be empty"));
                }
                items.iter().try_for_each(|item| Array::of(&item).map(|array| self.arrays.push(array)))?;
                (Leaf::List(items.len()), 4 + items.len())
            }
            Kind::Number => {
                let number = Scalar::of(&leaf)?;
                self.numbers.push(number);
                (Leaf::Number, number.is_integer().into())
            }
            Kind::Static => {
                self.add_static(leaf)?;
                (Leaf::Static, 2)
            }
            kind => {
                self.arrays.push(Array::of_kind(leaf, kind)?);
                (Leaf::Array, 3)
            }
        };
        self.leaves.push(kind);
        self.key.push(word);
        Ok(true)
    }

    pub fn add_static(&mut self, value: Bound<'py, PyAny>) -> PyResult<()> {
        let hash = value.hash().map_err(|cause| {
            PyTypeError::new_err(format!(
                "an argument must be an array, a number, or something that can be hashed ({cause})"
            ))
        })?;
        self.key.push(hash.cast_unsigned());
        self.statics.push(value);
        Ok(())
    }
}

/// The arrays of a call, as views.
pub struct Operands {
    pub inputs: SmallVec<[Input; 3]>,
    /// Those that were given. The new ones follow.
    pub outputs: SmallVec<[Output; 2]>,
    pub updates: Updates,
    pub reader: Reader,
}

impl Operands {
    pub fn new() -> Self {
        Self { inputs: SmallVec::new(), outputs: SmallVec::new(), updates: Updates::new(), reader: Reader::default() }
    }

    /// Reads the arrays, of which so many are inputs, and completes the key. Gives the results' framework and the queue.
    pub fn read(
        &mut self,
        arguments: &mut Arguments<'_>,
        inputs: usize,
    ) -> PyResult<(&'static Framework, &'static Queue)> {
        let Arguments { arrays, key, leaves, .. } = arguments;
        let has_lists = leaves.iter().any(|leaf| matches!(leaf, Leaf::List(_)));
        let first =
            arrays[..inputs].first().ok_or_else(|| PyTypeError::new_err("expected an array among the arguments"))?;
        self.reader = Reader::led_by(arrays.iter())?;
        for array in &arrays[..inputs] {
            self.inputs.push(self.reader.read(array)?);
        }
        for array in &arrays[inputs..] {
            let is_input = self.inputs[0].is_of(array);
            self.outputs.push(if is_input { self.reader.read_again(array) } else { self.reader.read(array) }?);
        }
        let queue = self.reader.queue_found();
        if !self.outputs.is_empty() {
            self.updates = overlap::separate(first.object.py(), queue, &mut self.inputs, &self.outputs)?;
        }
        key.extend([inputs, std::ptr::from_ref(first.framework).addr(), std::ptr::from_ref(queue).addr()]);
        for (index, input) in self.inputs.iter().enumerate() {
            // The library reads a tensor once, however often it is given. With lists, no launch is kept.
            let earlier = &self.inputs[..if has_lists || input.is_copy { 0 } else { index }];
            let twin = earlier.iter().position(|other| other.address == input.address && !other.is_copy);
            let update = self.updates.get(index).copied().flatten();
            key.extend([twin, update].map(|place| place.unwrap_or(usize::MAX)));
            describe(input, key);
        }
        self.outputs.iter().for_each(|output| describe(output, key));
        Ok((first.framework, queue))
    }
}

fn describe(operand: &Operand<impl View>, key: &mut Key) {
    let (dtype, shape, strides) = operand.view.layout();
    key.push(dtype as usize | operand.bits << 8 | shape.len() << 16);
    key.extend_from_slice(shape);
    key.extend(strides.iter().map(|stride| stride.cast_unsigned()));
}

/// `out` as its leaves, if it is one array or `None`.
pub fn leaves_of<'py>(out: &Bound<'py, PyAny>, is_flat: bool) -> PyResult<SmallVec<[Bound<'py, PyAny>; 2]>> {
    Ok(match is_flat {
        true => out.cast::<PyTuple>()?.iter().collect(),
        false => (!out.is_none()).then(|| out.clone()).into_iter().collect(),
    })
}
