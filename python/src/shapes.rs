//! The results that a tape has for some arguments, as the library infers them. No element is read.

use crate::error::{OrRaise, of_types};
use crate::number::{Scalar, scalars_of};
use crate::tape::{self, Tape, misfit};
use crate::value::{Expression, Numbers, Value};
use castiron::dlpack::{self, Description, PADDED};
use castiron::{DType, Device, Dyn, Program, TensorSpec, TensorView};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// A type's name, a shape, and strides.
pub type Shape = (&'static str, Vec<usize>, Vec<isize>);

/// An array argument's tensors: one, or those of a list.
pub struct Argument<'a> {
    pub tensors: Vec<&'a TensorView<'a, Dyn>>,
    pub is_list: bool,
}

/// For each of the tape's arrays that `is_new`: its shape, or that of each item of its list. It checks the types of all.
pub fn infer(
    tape: &Tape,
    arguments: &[Argument<'_>],
    numbers: &[Scalar],
    is_new: &[bool],
) -> PyResult<Vec<Vec<Shape>>> {
    let lens: Vec<_> = arguments.iter().filter(|it| it.is_list).map(|list| list.tensors.len()).collect();
    let len = lens.first().copied().unwrap_or(1);
    if lens.iter().any(|&other| other != len) {
        return Err(PyValueError::new_err(format!("the lists have the lengths {lens:?}, which must be equal")));
    }
    let (numbers, mut shapes) = (Numbers::probing(numbers, None), vec![Vec::new(); is_new.len()]);
    for item in 0..if is_new.contains(&true) { len } else { 1 } {
        let array = |index: usize| {
            let Argument { tensors, is_list } = arguments.get(index)?;
            tensors.get(if *is_list { item } else { 0 }).copied().map(Value::Array)
        };
        let over_list = |name: &str, x: &Expression<'_>| {
            check_types(x)?;
            tape::stand_in(name, x.dtype(), len).or_raise()
        };
        let mut places = shapes.iter_mut().zip(is_new);
        for (product, value) in tape.products.iter().zip(tape.replay(&numbers, array, over_list)?) {
            let places: Vec<_> = places.by_ref().take(product.parts).collect();
            let is_wanted = places.iter().any(|(_, is_new)| **is_new);
            if item == 0 || (is_wanted && product.is_list) {
                let specs = specs_of(&value, product.parts, is_wanted)?;
                places.into_iter().zip(specs).for_each(|((shapes, _), spec)| shapes.push(shape_of(&spec)));
            }
        }
    }
    Ok(shapes)
}

fn check_types(x: &Expression<'_>) -> PyResult<()> {
    Program::new([x.clone()]).map(drop).map_err(of_types)
}

fn specs_of(value: &Value<'_>, parts: usize, is_wanted: bool) -> PyResult<Vec<TensorSpec>> {
    let x = match value {
        Value::Part(quantizing, _) if parts > 1 => quantizing.x.clone(),
        Value::Put(..) if is_wanted => {
            return Err(PyValueError::new_err("`put` needs a destination; give one in `out`"));
        }
        Value::Put(x, _, indices) => x.put(0, indices),
        _ => value.expr()?,
    };
    check_types(&x)?;
    if !is_wanted {
        return Ok(Vec::new());
    }
    let spec = x.spec().or_raise()?;
    let (Value::Part(quantizing, _), 2..) = (value, parts) else { return Ok(vec![spec]) };
    let (scheme, shape) = (quantizing.scheme, shape_of(&spec).1);
    let by_group = scheme.scale_shape(&shape).or_raise()?;
    // Of the schemes with a third part, only the one with a tensor scale needs the peak.
    let third = if scheme.needs_peak() { (DType::F32, &[][..]) } else { (scheme.element(), &by_group[..]) };
    let all = [(scheme.element(), &shape[..]), (scheme.scale_dtype(), &by_group[..]), third];
    all.iter().take(parts).map(|&(dtype, shape)| TensorSpec::new(dtype, shape.iter().copied()).or_raise()).collect()
}

fn shape_of(spec: &TensorSpec) -> Shape {
    (spec.dtype().name(), spec.dims().iter().map(|dim| dim.max()).collect(), spec.strides().into())
}

/// A [`Shape`] in the types of DLPack.
type Phantom = (String, Vec<i64>, Vec<i64>);

/// [`infer`] for arrays that are only described, as torch.compile's are.
#[pyfunction]
pub fn results(
    tape: &Tape,
    arrays: Vec<(Vec<Phantom>, bool)>,
    numbers: &Bound<'_, PyAny>,
    is_new: Vec<bool>,
) -> PyResult<Vec<Vec<Shape>>> {
    let host = Device::cpu();
    let phantom = |(dtype, shape, strides): &Phantom| {
        let rank = i32::try_from(shape.len()).ok().filter(|_| strides.len() == shape.len()).ok_or_else(misfit)?;
        let element = Description::new(std::ptr::dangling_mut::<u64>().cast(), None, dtype.parse().or_raise()?);
        let description = Description { rank, shape: shape.as_ptr(), strides: strides.as_ptr(), ..element };
        // SAFETY: the description is whole, and inference reads no element.
        unsafe { dlpack::borrow(&description, PADDED, &host) }.or_raise()
    };
    let lists = arrays.iter().map(|(items, _)| items.iter().map(phantom).collect());
    let lists = lists.collect::<PyResult<Vec<Vec<_>>>>()?;
    let arguments =
        lists.iter().zip(&arrays).map(|(list, it)| Argument { tensors: list.iter().collect(), is_list: it.1 });
    infer(tape, &arguments.collect::<Vec<_>>(), &scalars_of(numbers)?, &is_new)
}
