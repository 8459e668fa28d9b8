//! All that calls with the same types, layouts and other arguments share.

use crate::call::{Arguments, Leaf, Operands};
use crate::error::OrRaise;
use crate::kind::Framework;
use crate::number::{Scalar, Scalars, scalars_of};
use crate::operand::Array;
use crate::prepared::Prepared;
use crate::process::Queue;
use crate::shapes::{self, Argument};
use crate::tape::{Tape, misfit};
use crate::work::{Source, Work};
use castiron::Error;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smallvec::SmallVec;
use std::{ops::Range, sync::Mutex};

/// On the CPU, work on fewer elements takes less time than another thread would need to make use of the GIL.
const ELEMENTS_WORTH_THE_GIL: usize = 1 << 15;

/// See `_trace.Traced`.
#[derive(FromPyObject)]
struct Traced {
    tape: Py<Tape>,
    pinned: Vec<usize>,
    derive: Option<Py<PyAny>>,
    rebuild: Option<Py<PyAny>>,
}

pub struct Plan {
    statics: Vec<Py<PyAny>>,
    /// The numbers that the function looked at, with their places.
    pinned: Vec<(usize, Scalar)>,
    derive: Option<Py<PyAny>>,
    rebuild: Option<Py<PyAny>>,
    work: Work,
    /// For each array of the results: the leaf of `out` that it is, unless it is new; and whether it is a list.
    results: Vec<(Option<usize>, bool)>,
    /// For each destination that was not given.
    allocators: Vec<Py<PyAny>>,
    /// The inputs that are destinations too, but that the library cannot update in place.
    copied: Vec<usize>,
    is_long: bool,
    prepared: Mutex<Prepared>,
}

/// The arrays that each leaf has, if any.
fn ranges(leaves: &[Leaf]) -> impl Iterator<Item = Option<Range<usize>>> {
    leaves.iter().scan(0, |next, leaf| {
        let len = match *leaf {
            Leaf::Array => 1,
            Leaf::List(len) => len,
            Leaf::Number | Leaf::Static => return Some(None),
        };
        *next += len;
        Some(Some(*next - len..*next))
    })
}

impl Plan {
    /// `trace` takes each leaf's kind, and gives a `Traced` and the leaf of `out` for each array of its results.
    pub fn new<'py>(
        trace: impl FnOnce(Vec<(&'static str, Bound<'py, PyAny>)>) -> PyResult<Bound<'py, PyAny>>,
        (leaves, arguments): (&Bound<'py, PyTuple>, &Arguments<'py>),
        operands: &Operands,
        (framework, queue): (&Framework, &Queue),
    ) -> PyResult<Self> {
        let (py, (own, outs)) = (leaves.py(), arguments.leaves.split_at(leaves.len()));
        let (mut kinds, mut sources) = (Vec::new(), Vec::new());
        for ((leaf, kind), inputs) in leaves.iter().zip(own).zip(ranges(own)) {
            let Some(inputs) = inputs else {
                kinds.push((if matches!(kind, Leaf::Number) { "number" } else { "static" }, leaf));
                continue;
            };
            let (is_list, expected) = (matches!(kind, Leaf::List(_)), operands.inputs[inputs.start].view.dtype());
            let mut dtypes = operands.inputs[inputs.clone()].iter().map(|input| input.view.dtype());
            dtypes
                .find(|&it| it != expected)
                .map_or(Ok(()), |found| Err(Error::DTypeMismatch { expected, found }))
                .or_raise()?;
            kinds.push((if is_list { "list" } else { "array" }, expected.name().into_pyobject(py)?.into_any()));
            sources.push(Source { inputs, is_list, updated: None });
        }
        let (Traced { tape, pinned, derive, rebuild }, given): (_, Vec<Option<usize>>) = trace(kinds)?.extract()?;
        let are_lists = tape.get().products.iter().flat_map(|product| vec![product.is_list; product.parts]);
        let pinned = pinned.into_iter().map(|index| Some((index, *arguments.numbers.get(index)?)));
        let mut plan = Self {
            statics: arguments.statics.iter().map(|value| value.clone().unbind()).collect(),
            pinned: pinned.collect::<Option<_>>().ok_or_else(misfit)?,
            derive,
            rebuild,
            results: given.into_iter().zip(are_lists).collect(),
            work: Work { tape, sources, targets: Vec::new() },
            allocators: Vec::new(),
            copied: Vec::new(),
            is_long: queue.gpu.is_some(),
            prepared: Mutex::default(),
        };
        let derived = plan.derived(leaves, arguments)?;
        plan.place_results(py, outs, derived.as_ref().unwrap_or(&arguments.numbers), operands, (framework, queue))?;
        plan.find_updates(operands);
        Ok(plan)
    }

    fn place_results(
        &mut self,
        py: Python<'_>,
        outs: &[Leaf],
        numbers: &[Scalar],
        Operands { inputs, outputs, .. }: &Operands,
        (framework, queue): (&Framework, &Queue),
    ) -> PyResult<()> {
        let argument = |source: &Source| Argument {
            tensors: inputs[source.inputs.clone()].iter().map(|input| &input.view).collect(),
            is_list: source.is_list,
        };
        let arguments: Vec<_> = self.work.sources.iter().map(argument).collect();
        let is_new: Vec<_> = self.results.iter().map(|(given, _)| given.is_none()).collect();
        let shapes = shapes::infer(self.work.tape.get(), &arguments, numbers, &is_new)?;
        let items = arguments.iter().find(|argument| argument.is_list).map_or(0, |list| list.tensors.len());

        let lens = inputs.iter().map(|input| input.view.len()).chain(outputs.iter().map(|output| output.view.len()));
        let mut elements = lens.fold(0, usize::saturating_add);
        for (&(given, is_list), shapes) in self.results.iter().zip(shapes) {
            let Some(leaf) = given else {
                let first = outputs.len() + self.allocators.len();
                self.work.targets.push(first..first + shapes.len());
                for (dtype, shape, strides) in shapes {
                    elements = elements.saturating_add(shape.iter().product());
                    let described = (queue.gpu, dtype, PyTuple::new(py, shape)?, PyTuple::new(py, strides)?);
                    self.allocators.push(framework.adapter.call_method1(py, "allocator", described)?);
                }
                continue;
            };
            match (outs.get(leaf).zip(ranges(outs).nth(leaf).flatten()), is_list) {
                (Some((&Leaf::List(len), _)), true) if len != items => {
                    return Err(PyValueError::new_err(format!("`out` has a list of {len}, for {items} results")));
                }
                (Some((Leaf::Array, range)), false) | (Some((Leaf::List(_), range)), true) => {
                    self.work.targets.push(range)
                }
                (_, true) => {
                    return Err(PyTypeError::new_err("the result is a list, so `out` must be a list of arrays"));
                }
                (_, false) => return Err(PyTypeError::new_err("the result is one array, so `out` must be one")),
            }
        }
        self.is_long |= elements >= ELEMENTS_WORTH_THE_GIL;
        Ok(())
    }

    fn find_updates(&mut self, operands: &Operands) {
        let (tape, update) = (self.work.tape.get(), |input: usize| operands.updates.get(input).copied().flatten());
        let updated = |(index, source): (usize, &Source)| {
            let is_updated = |&(product, parts): &(usize, &[Range<usize>])| {
                let is_alike = parts.len() == 1 && tape.products[product].is_list == source.is_list;
                is_alike && source.inputs.clone().map(update).eq(parts[0].clone().map(Some))
            };
            self.work.products().find(is_updated).map(|it| it.0).filter(|_| !tape.held_arrays.contains(&index))
        };
        let updated: Vec<_> = self.work.sources.iter().enumerate().map(updated).collect();
        for (source, updated) in self.work.sources.iter_mut().zip(updated) {
            source.updated = updated;
            self.copied.extend(source.inputs.clone().filter(|&input| updated.is_none() && update(input).is_some()));
        }
    }

    /// Whether it is for these arguments, which have its key.
    pub fn suits(&self, arguments: &Arguments<'_>) -> PyResult<bool> {
        for (own, given) in self.statics.iter().zip(&arguments.statics).filter(|(own, given)| !given.is(*own)) {
            let own = own.bind(given.py());
            if !(own.get_type().is(given.get_type()) && own.eq(given)?) {
                return Ok(false);
            }
        }
        Ok(self.pinned.iter().all(|&(index, value)| arguments.numbers[index] == value))
    }

    /// The tape's numbers, if the function calculates with those that it is given.
    fn derived(&self, leaves: &Bound<'_, PyTuple>, arguments: &Arguments<'_>) -> PyResult<Option<Scalars>> {
        let Some(derive) = &self.derive else { return Ok(None) };
        let numbers = leaves.iter().zip(&arguments.leaves).filter(|(_, leaf)| matches!(leaf, Leaf::Number));
        scalars_of(&derive.bind(leaves.py()).call1((numbers.map(|it| it.0).collect::<Vec<_>>(),))?).map(Some)
    }

    pub fn run<'py>(
        &self,
        (leaves, arguments): (&Bound<'py, PyTuple>, &Arguments<'py>),
        outs: &[Bound<'py, PyAny>],
        operands: &mut Operands,
        (framework, queue): (&Framework, &Queue),
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, derived) = (leaves.py(), self.derived(leaves, arguments)?);
        let (numbers, given) = (derived.as_ref().unwrap_or(&arguments.numbers), operands.outputs.len());
        self.copied.iter().try_for_each(|&input| operands.inputs[input].copy(py, queue))?;
        let mut new = SmallVec::<[_; 4]>::new();
        for allocate in &self.allocators {
            let array = allocate.bind(py).call0()?;
            operands.outputs.push(operands.reader.read_new(&Array::of(&array)?)?);
            new.push(array);
        }

        // A thread that finds the launch in use builds the work for itself.
        let (mut guard, Operands { inputs, outputs, .. }) = (self.prepared.try_lock().ok(), operands);
        let mut prepared = guard.as_deref_mut();
        let mut run = || match prepared.as_mut().map(|it| it.run(&self.work, queue, (inputs, outputs), numbers)) {
            Some(Ok(false)) | None => self.work.run(inputs, outputs, numbers),
            Some(outcome) => outcome.map(drop),
        };
        if self.is_long { queue.detach(py, run) } else { run() }?;
        drop(guard);
        arguments.arrays[arguments.arrays.len() - given..].iter().try_for_each(Array::note_write)?;

        if let Some(finish) = &framework.finish {
            new.iter_mut().try_for_each(|array| finish.bind(py).call1((&*array,)).map(|done| *array = done))?;
        }
        let mut results = self.results.iter().zip(&self.work.targets).map(|(result, targets)| match *result {
            (Some(leaf), _) => Ok(outs[leaf].clone()),
            (None, false) => Ok(new[targets.start - given].clone()),
            (None, true) => Ok(PyList::new(py, &new[targets.start - given..targets.end - given])?.into_any()),
        });
        match &self.rebuild {
            Some(rebuild) => rebuild.bind(py).call1((results.collect::<PyResult<Vec<_>>>()?,)),
            None => results.next().unwrap_or_else(|| Err(misfit())),
        }
    }
}
