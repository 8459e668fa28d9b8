//! What each Python type is as an argument. The Python half decides, once for each.

use crate::exchange::Exchange;
use crate::process::lock;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use pyo3::{ffi, intern};
use rustc_hash::FxHashMap;
use std::sync::{LazyLock, Mutex};

pub static CLASSIFY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

#[derive(Clone, Copy)]
pub enum Kind {
    Array(&'static Framework),
    /// A `castiron.Array`, which holds an array of bytes.
    Bytes,
    Number,
    /// The Python half must take it apart first.
    Nested,
    Static,
}

/// How an array's memory is found.
#[derive(Clone, Copy)]
pub enum Protocol {
    Exchange(&'static Exchange),
    NumPy,
    CuPy,
    /// Only this one orders the array with the stream that it is asked for on.
    Capsule,
}

/// See `_frameworks.Framework`.
pub struct Framework {
    pub adapter: Py<PyAny>,
    pub protocol: Protocol,
    pub autograd: Option<Autograd>,
    pub finish: Option<Py<PyAny>>,
}

#[derive(FromPyObject)]
pub struct Autograd(pub Py<PyAny>, pub Py<PyAny>);

impl Kind {
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        /// Each type is held, so that no other can take its address.
        type Held = (Kind, Py<PyType>);
        static KINDS: LazyLock<Mutex<FxHashMap<usize, Held>>> = LazyLock::new(Mutex::default);
        // SAFETY: the object is alive, and the GIL is held.
        let address = unsafe { ffi::Py_TYPE(object.as_ptr()) }.addr();
        if let Some(&(kind, _)) = lock(&KINDS).get(&address) {
            return Ok(kind);
        }
        let class = object.get_type();
        let kind = Self::classify(&class)?;
        Ok(lock(&KINDS).entry(address).or_insert((kind, class.unbind())).0)
    }

    #[cold]
    fn classify(class: &Bound<'_, PyType>) -> PyResult<Self> {
        let classify = CLASSIFY.get(class.py()).ok_or_else(|| PyRuntimeError::new_err("import castiron first"))?;
        let adapter = classify.bind(class.py()).call1((class,))?;
        Ok(match adapter.extract::<&str>() {
            Ok("bytes") => Self::Bytes,
            Ok("number") => Self::Number,
            Ok("nested") => Self::Nested,
            Ok(_) => Self::Static,
            Err(_) => {
                let protocol = match adapter.getattr("protocol")?.extract::<&str>()? {
                    "numpy" => Protocol::NumPy,
                    "cupy" => Protocol::CuPy,
                    _ => Exchange::of(class)?.map_or(Protocol::Capsule, Protocol::Exchange),
                };
                let (autograd, finish) = (adapter.getattr("autograd")?.extract()?, adapter.getattr("finish")?);
                let finish = (!finish.is_none()).then(|| finish.unbind());
                Self::Array(Box::leak(Box::new(Framework { adapter: adapter.unbind(), protocol, autograd, finish })))
            }
        })
    }
}

impl Framework {
    pub fn stream(&self, py: Python<'_>, gpu: usize) -> PyResult<usize> {
        match self.protocol {
            Protocol::Exchange(exchange) => exchange.stream(py, gpu),
            _ => self.adapter.bind(py).call_method1(intern!(py, "stream"), (gpu,))?.extract(),
        }
    }
}
