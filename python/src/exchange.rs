//! DLPack's C exchange API, through which a producer describes and makes arrays with no Python call.

use crate::error::OrRaise;
use castiron::DType;
use castiron::dlpack::{Description, ManagedTensor};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::PyType;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};

type SetError = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char);

/// `DLPackExchangeAPI`. Only `describe` may be missing.
#[repr(C)]
pub struct Exchange {
    version: [u32; 2],
    older: Option<&'static Self>,
    allocate: unsafe extern "C" fn(*mut Description, *mut *mut ManagedTensor, *mut c_void, SetError) -> c_int,
    export: unsafe extern "C" fn(*mut PyObject, *mut *mut ManagedTensor) -> c_int,
    import: unsafe extern "C" fn(*mut ManagedTensor, *mut *mut PyObject) -> c_int,
    describe: Option<unsafe extern "C" fn(*mut PyObject, *mut Description) -> c_int>,
    stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

pub enum Described {
    /// Valid until the array is changed.
    Borrowed(Description),
    Managed(NonNull<ManagedTensor>),
}

fn checked(py: Python<'_>, status: c_int) -> PyResult<()> {
    if status == 0 { Ok(()) } else { Err(PyErr::fetch(py)) }
}

impl Exchange {
    /// The table for version 1 of the format, if the type has one.
    pub fn of(class: &Bound<'_, PyType>) -> PyResult<Option<&'static Self>> {
        const NAME: &CStr = c"dlpack_exchange_api";
        let Some(capsule) = class.getattr_opt("__dlpack_c_exchange_api__")? else { return Ok(None) };
        // SAFETY: a capsule of this name holds a table that lasts as long as the process. Every version starts alike.
        let newest = unsafe {
            let is_table = ffi::PyCapsule_IsValid(capsule.as_ptr(), NAME.as_ptr()) == 1;
            is_table.then(|| &*ffi::PyCapsule_GetPointer(capsule.as_ptr(), NAME.as_ptr()).cast::<Self>())
        };
        Ok(std::iter::successors(newest, |table| table.older).find(|table| table.version[0] == 1))
    }

    /// # Safety
    /// The array must be of the type that this table came from.
    pub unsafe fn describe(&self, array: &Bound<'_, PyAny>) -> PyResult<Described> {
        let (mut description, mut managed) = (Description::new(null_mut(), None, DType::U8), null_mut());
        // SAFETY: the GIL is held, each call writes one value, and the caller vouches for the array.
        let status = unsafe {
            match self.describe {
                Some(describe) => describe(array.as_ptr(), &mut description),
                None => (self.export)(array.as_ptr(), &mut managed),
            }
        };
        checked(array.py(), status)?;
        Ok(NonNull::new(managed).map_or(Described::Borrowed(description), Described::Managed))
    }

    pub fn stream(&self, py: Python<'_>, gpu: usize) -> PyResult<usize> {
        let (place, mut stream) = (Description::new(null_mut(), Some(gpu), DType::U8), null_mut());
        // SAFETY: the GIL is held, and the call writes one handle.
        checked(py, unsafe { (self.stream)(place.device_type, place.device_id, &mut stream) })?;
        Ok(stream.expose_provenance())
    }
}

/// A new row-major array of a type that has the API.
#[pyfunction]
pub fn allocate<'py>(
    kind: &Bound<'py, PyType>,
    gpu: Option<usize>,
    dtype: &str,
    shape: Vec<i64>,
) -> PyResult<Bound<'py, PyAny>> {
    unsafe extern "C" fn keep(reason: *mut c_void, _: *const c_char, message: *const c_char) {
        // SAFETY: the producer passes on the `String` that it was given below, with a C string.
        unsafe { *reason.cast::<String>() = CStr::from_ptr(message).to_string_lossy().into() }
    }
    let exchange = Exchange::of(kind)?.ok_or_else(|| PyTypeError::new_err(format!("{kind} has no exchange API")))?;
    let element = Description::new(null_mut(), gpu, dtype.parse().or_raise()?);
    let mut prototype = Description { rank: shape.len() as i32, shape: shape.as_ptr(), ..element };
    let (mut managed, mut array, mut reason) = (null_mut(), null_mut(), String::new());
    // SAFETY: the GIL is held, and the prototype is valid. The second call takes over what the first made.
    unsafe {
        if (exchange.allocate)(&mut prototype, &mut managed, (&raw mut reason).cast(), keep) != 0 {
            return Err(PyRuntimeError::new_err(format!("{kind} cannot allocate {dtype}{shape:?}: {reason}")));
        }
        checked(kind.py(), (exchange.import)(managed, &mut array))?;
        Bound::from_owned_ptr_or_err(kind.py(), array)
    }
}
