//! The native half of the Python package. The Python half traces functions into tapes and knows the frameworks; this
//! one does what every call must: reading arrays, finding the launch for them, and running it.

mod call;
mod capsule;
mod error;
mod exchange;
mod function;
mod kind;
mod number;
mod operand;
mod operations;
mod overlap;
mod plan;
mod prepared;
mod process;
mod scheme;
mod shapes;
mod strided;
mod tape;
mod value;
mod work;

use castiron::DType;
use error::OrRaise;
use pyo3::prelude::*;
use std::ffi::OsString;

/// The room that an element takes in castiron's own tensors.
fn packed_bits(dtype: DType) -> usize {
    dtype.bytes_for(8).expect("eight elements are few")
}

#[pyfunction]
fn dtype_name(text: &str) -> PyResult<&'static str> {
    text.parse().map(DType::name).or_raise()
}

#[pyfunction]
fn stored_bits(dtype: &str) -> PyResult<usize> {
    dtype.parse().map(packed_bits).or_raise()
}

/// Takes the Python half's functions that this one calls.
#[pyfunction]
fn configure(py: Python<'_>, classify: Py<PyAny>, compiler_folders: Py<PyAny>) {
    kind::CLASSIFY.get_or_init(py, || classify);
    process::COMPILER_FOLDERS.get_or_init(py, || compiler_folders);
}

#[pyfunction]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<u8> {
    process::add_compiler_folders(py)?;
    Ok(py.detach(|| castiron_cli::main(arguments)))
}

// The caches' locks are free whenever Python code runs, and so at a fork, only because of the GIL.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    process::watch_for_forks();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("NO_GRADIENTS", operand::NO_GRADIENTS)?;
    module.add_class::<function::Function>()?;
    module.add_class::<tape::Tape>()?;
    module.add_class::<capsule::Memory>()?;
    module.add_function(wrap_pyfunction!(dtype_name, module)?)?;
    module.add_function(wrap_pyfunction!(stored_bits, module)?)?;
    module.add_function(wrap_pyfunction!(configure, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(scheme::part_dtypes, module)?)?;
    module.add_function(wrap_pyfunction!(shapes::results, module)?)?;
    module.add_function(wrap_pyfunction!(exchange::allocate, module)?)?;
    module.add_function(wrap_pyfunction!(capsule::export, module)?)
}
