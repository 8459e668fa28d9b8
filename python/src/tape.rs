//! A traced function, replayed as expressions. `_tape.py` has the format. A replay needs no GIL.

use crate::number::Scalar;
use crate::operations;
use crate::scheme::{self, Described};
use crate::value::{Constant, Expression, Numbers, Value};
use castiron::{DType, DynTensor, Mode, Over};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use smallvec::SmallVec;

/// A step, and one of its results.
type Reference = (usize, usize);

enum Step {
    Constant(Constant),
    Array(usize),
    Number(usize),
    Apply(String, Vec<Reference>),
    /// One value of all the items of a list, which launches of its own find before the rest runs.
    OverList(String, Reference),
}

/// What a function returns: one array, or all the parts of a quantised value.
pub struct Product {
    reference: Reference,
    /// The number of arrays.
    pub parts: usize,
    pub is_list: bool,
}

#[pyclass(frozen, module = "castiron._native")]
pub struct Tape {
    steps: Vec<Step>,
    pub products: Vec<Product>,
    /// The array arguments that the library takes only as tensors, and so cannot update in place.
    pub held_arrays: Vec<usize>,
}

#[pymethods]
impl Tape {
    #[new]
    fn new(
        steps: Vec<(String, Bound<'_, PyAny>)>,
        products: Vec<(Reference, usize, bool)>,
        held_arrays: Vec<usize>,
    ) -> PyResult<Self> {
        let step = |(name, detail): (String, Bound<'_, PyAny>)| {
            Ok(match &*name {
                "none" => Step::Constant(Constant::None),
                "literal" => Step::Constant(Constant::Number(Scalar::of(&detail)?)),
                "text" => Step::Constant(Constant::Text(detail.extract()?)),
                "over" => Step::Constant(Constant::Over(over(&detail)?)),
                "scheme" => Step::Constant(Constant::Scheme(Described::read(&detail)?)),
                "array" => Step::Array(detail.extract()?),
                "number" => Step::Number(detail.extract()?),
                "stack" | "list_sum" | "list_max" | "list_min" | "list_amax" => {
                    Step::OverList(name, detail.extract::<[Reference; 1]>()?[0])
                }
                _ => Step::Apply(name, detail.extract()?),
            })
        };
        let products =
            products.into_iter().map(|(reference, parts, is_list)| Product { reference, parts, is_list }).collect();
        Ok(Self { steps: steps.into_iter().map(step).collect::<PyResult<_>>()?, products, held_arrays })
    }
}

/// See `_expr.groups`.
fn over(groups: &Bound<'_, PyAny>) -> PyResult<Over> {
    let (axes, sides) = groups.extract::<(Option<Vec<Bound<'_, PyAny>>>, Bound<'_, PyAny>)>()?;
    let Some(axes) = axes else { return Ok((..).into()) };
    let mut axes = axes.iter().map(scheme::axis).collect::<PyResult<Vec<_>>>()?;
    axes.sort_unstable();
    let lens = sides.extract::<Vec<usize>>();
    let lens = lens.map_err(|_| PyValueError::new_err(format!("a group cannot have the sides {sides}")))?;
    let are_neighbours = axes.windows(2).all(|pair| pair[0].abs_diff(pair[1]) == 1 && pair[0] != -1);
    match (&axes[..], &lens[..]) {
        (&[axis], &[len]) => Ok(Over::blocks(axis, len)),
        (&[axis], &[height, width]) => Ok(Over::tiles(axis, [height, width])),
        (&[first, ..], []) if are_neighbours => Ok((first..=axes[axes.len() - 1]).into()),
        _ => Err(PyValueError::new_err(format!(
            "a reduction takes one or more neighbouring axes, all counted from the same end, not {axes:?}"
        ))),
    }
}

pub fn misfit() -> PyErr {
    PyValueError::new_err("the arguments are not those that the function was traced with")
}

impl Tape {
    pub fn reduces_lists(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::OverList(..)))
    }

    /// A value for each product. `array` gives what stands for an argument, and `over_list` the result of such a step.
    pub fn replay<'a>(
        &'a self,
        numbers: &'a Numbers<'a>,
        mut array: impl FnMut(usize) -> Option<Value<'a>>,
        mut over_list: impl FnMut(&str, &Expression<'a>) -> PyResult<DynTensor>,
    ) -> PyResult<Vec<Value<'a>>> {
        // All results in a row, and where each step's start.
        let (mut values, mut starts) = (Vec::with_capacity(self.steps.len()), Vec::with_capacity(self.steps.len()));
        for step in &self.steps {
            let find = |reference| find(&values, &starts, reference);
            let results = match step {
                Step::Constant(constant) => [Value::Constant(constant)].into(),
                Step::Array(index) => [array(*index).ok_or_else(misfit)?].into(),
                Step::Number(index) => [numbers.get(*index).ok_or_else(misfit)?].into(),
                Step::Apply(name, references) => {
                    operations::apply(name, &references.iter().map(find).collect::<PyResult<SmallVec<[_; 8]>>>()?)?
                }
                Step::OverList(name, reference) => {
                    let result = over_list(name, &find(reference)?.expr()?)?;
                    [Value::Expr(result.lazy(), result.shape().len())].into()
                }
            };
            starts.push(values.len());
            values.extend::<SmallVec<[_; 1]>>(results);
        }
        self.products.iter().map(|product| find(&values, &starts, &product.reference).cloned()).collect()
    }
}

fn find<'v, 'a>(values: &'v [Value<'a>], starts: &[usize], &(step, index): &Reference) -> PyResult<&'v Value<'a>> {
    starts.get(step).and_then(|start| values.get(start.checked_add(index)?)).ok_or_else(misfit)
}

/// Runs a step of the kind `OverList`.
pub fn over_list(name: &str, x: &Expression<'_>) -> castiron::Result<DynTensor> {
    match name {
        "list_sum" => x.list_sum(),
        "list_max" => x.list_max(),
        "list_min" => x.list_min(),
        "list_amax" => x.list_amax(),
        _ => x.stack(),
    }
}

/// Has the type and the shape of [`over_list`]'s result, for a list of this length.
pub fn stand_in(name: &str, dtype: DType, len: usize) -> castiron::Result<DynTensor> {
    let one = castiron::Expr::scalar(0u8).cast_to(dtype, Mode::new()).eval()?;
    if name == "stack" { one.broadcast([len]) } else { Ok(one) }
}
