//! The library's errors as Python's.

use castiron::{DType, Error};
use pyo3::exceptions::{PyException, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for castiron::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(raised)
    }
}

#[cold]
pub fn raised(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::DTypeMismatch { .. } => PyTypeError::new_err(message),
        Error::Unavailable { .. }
        | Error::Unsupported { .. }
        | Error::OutOfMemory { .. }
        | Error::Compile { .. }
        | Error::NotPrepared { .. }
        | Error::Driver { .. } => PyRuntimeError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

/// For a program that has no shapes yet. If the reason names no type, it is about a value.
#[cold]
pub fn of_types(error: Error) -> PyErr {
    let is_type = |word: &str| DType::ALL.iter().any(|dtype| dtype.name() == word);
    match error {
        Error::Program { ref reason, .. } if reason.split(|it: char| !it.is_alphanumeric()).any(is_type) => {
            PyTypeError::new_err(error.to_string())
        }
        other => raised(other),
    }
}

#[cold]
pub fn of_outputs(result: DType, destination: DType) -> PyErr {
    PyTypeError::new_err(format!("the result is {result} but `out` is {destination}; cast it first"))
}

/// For a description of an array, in which whatever is not supported is the array's fault and not the device's.
#[cold]
pub fn of_description(error: Error) -> PyErr {
    match error {
        Error::Unsupported { .. } => PyTypeError::new_err(error.to_string()),
        other => raised(other),
    }
}

/// For a producer that would not give an array's memory, whatever it raised.
#[cold]
pub fn not_given(array: &Bound<'_, PyAny>, cause: PyErr) -> PyErr {
    let py = array.py();
    if !cause.is_instance_of::<PyException>(py) {
        return cause;
    }
    // PyTorch follows its reason with a C++ stack.
    let reason = cause.value(py).to_string();
    let error =
        PyTypeError::new_err(format!("cannot use this {}: {}", name_of(array), reason.lines().next().unwrap_or("")));
    error.set_cause(py, Some(cause));
    error
}

pub fn name_of(object: &Bound<'_, PyAny>) -> String {
    object.get_type().name().map_or_else(|_| "object".into(), |name| name.to_string())
}
