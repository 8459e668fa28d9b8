//! DLPack's capsules, in both directions.

use crate::error::{OrRaise, not_given, of_description};
use crate::kind::Framework;
use crate::operand::Array;
use crate::process::{ForkSafe, Queue};
use castiron::dlpack::{self, Description, ManagedTensor, READ_ONLY, UnversionedTensor};
use castiron::{DType, DynTensor};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{ffi, intern};
use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};

const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";

/// A producer's tensor. Dropping it calls the deleter, once the stream's work is over.
pub struct Taken {
    pub tensor: DynTensor,
    pub description: Description,
    pub flags: u64,
}

impl Taken {
    /// On an error the caller still owns the tensor.
    ///
    /// # Safety
    /// As for `dlpack::import`.
    pub unsafe fn new(managed: NonNull<ManagedTensor>, queue: &Queue) -> PyResult<Self> {
        // SAFETY: the caller vouches for it, and the import has checked its version before the rest is read.
        unsafe {
            let tensor = dlpack::import(managed, &queue.device).map_err(of_description)?;
            Ok(Self { tensor, description: managed.as_ref().tensor, flags: managed.as_ref().flags })
        }
    }

    /// Asks an array for its elements, ready on the queue.
    pub fn from(array: &Bound<'_, PyAny>, framework: &Framework, queue: &Queue) -> PyResult<Self> {
        let py = array.py();
        let capsule = framework.adapter.bind(py).call_method1(intern!(py, "capsule"), (array, queue.stream));
        let capsule = capsule.map_err(|cause| not_given(array, cause))?;
        // SAFETY: a capsule of either name holds such a tensor, which its new name makes ours.
        unsafe {
            let (taken, used) = if let Some(managed) = contents(capsule.as_ptr(), VERSIONED) {
                (Self::new(managed.cast(), queue)?, c"used_dltensor_versioned")
            } else if let Some(managed) = contents(capsule.as_ptr(), UNVERSIONED).map(NonNull::cast) {
                let tensor = dlpack::import_unversioned(managed, &queue.device).map_err(of_description)?;
                (Self { tensor, description: managed.as_ref().tensor, flags: READ_ONLY }, c"used_dltensor")
            } else {
                return Err(PyTypeError::new_err(format!("`__dlpack__` gave {capsule}, not an unused DLPack capsule")));
            };
            ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr());
            Ok(taken)
        }
    }
}

/// # Safety
/// The object must be alive, or be being destroyed, and the GIL held.
unsafe fn contents(capsule: *mut ffi::PyObject, name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: passed on to the caller. Checking first leaves no exception set.
    unsafe {
        let is_so_named = ffi::PyCapsule_IsValid(capsule, name.as_ptr()) == 1;
        NonNull::new(if is_so_named { ffi::PyCapsule_GetPointer(capsule, name.as_ptr()) } else { null_mut() })
    }
}

/// # Safety
/// The tensor must be valid, and the caller's.
pub unsafe fn delete(managed: NonNull<ManagedTensor>) {
    // SAFETY: passed on to the caller.
    unsafe { managed.as_ref().deleter.inspect(|delete| delete(managed.as_ptr())) };
}

fn gpu_of((device_type, device_id): (i32, i32)) -> PyResult<Option<usize>> {
    Description { device_type, device_id, ..Description::new(null_mut(), None, DType::U8) }
        .gpu()
        .map_err(of_description)
}

/// The GPU that holds an array, or `None` for the host.
pub fn place_of(array: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    let place = array.call_method0(intern!(array.py(), "__dlpack_device__")).and_then(|place| place.extract());
    gpu_of(place.map_err(|cause| not_given(array, cause))?)
}

/// The `stream` of `__dlpack__`: `None` is the default one, and so is -1, which asks for no ordering.
fn consumer(py: Python<'_>, gpu: Option<usize>, stream: Option<isize>) -> PyResult<&'static Queue> {
    Queue::of(py, gpu, |_| Ok(stream.and_then(|stream| stream.try_into().ok()).unwrap_or(0)))
}

fn capsule_of<'py>(
    py: Python<'py>,
    managed: NonNull<ManagedTensor>,
    is_versioned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
        // SAFETY: a consumer renames the capsule, so under these names it still owns its tensor.
        unsafe {
            contents(capsule, VERSIONED).inspect(|managed| delete(managed.cast()));
            if let Some(managed) = contents(capsule, UNVERSIONED).map(NonNull::cast::<UnversionedTensor>) {
                managed.as_ref().deleter.inspect(|delete| delete(managed.as_ptr()));
            }
        }
    }
    // SAFETY: the library has just exported the tensor, and the capsule takes it over.
    unsafe {
        let (pointer, name): (NonNull<c_void>, _) = match is_versioned {
            true => (managed.cast(), VERSIONED),
            false => {
                let older = dlpack::unversioned(managed).inspect_err(|_| delete(managed));
                (older.map_err(|error| PyBufferError::new_err(error.to_string()))?.cast(), UNVERSIONED)
            }
        };
        Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(pointer.as_ptr(), name.as_ptr(), Some(delete_if_unused)))
    }
}

/// `castiron.Array.__dlpack__`.
#[pyfunction]
pub fn export<'py>(
    array: &Bound<'py, PyAny>,
    stream: Option<isize>,
    is_versioned: bool,
    device: Option<(i32, i32)>,
    copy: Option<bool>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, array) = (array.py(), Array::of(array)?);
    let (home, (dtype, shape)) =
        (place_of(&array.object)?, array.held.ok_or_else(|| PyTypeError::new_err("not an Array"))?);
    let wanted = device.map_or(Ok(home), gpu_of)?;
    if wanted != home && copy == Some(false) {
        return Err(PyBufferError::new_err("another device needs a copy"));
    }
    let to = consumer(py, wanted, stream)?;
    let from = if wanted == home { to } else { Queue::of(py, home, |gpu| array.framework.stream(py, gpu))? };
    let bytes = Taken::from(&array.object, array.framework, from)?.tensor;
    let tensor = bytes.typed::<u8>().and_then(|bytes| bytes.view_as(dtype, shape)).or_raise()?;
    let exported = from.detach(py, || {
        let tensor = if copy == Some(true) { tensor.lazy().eval()? } else { tensor.clone() };
        // SAFETY: as with any arrays in Python, whoever has two of the same memory orders their uses.
        unsafe { dlpack::share(&tensor, &to.device) }.map(NonNull::expose_provenance)
    });
    capsule_of(py, NonNull::with_exposed_provenance(exported.or_raise()?), is_versioned)
}

/// Bytes from castiron's own allocator, for the frameworks that lend out none.
#[pyclass(frozen, module = "castiron._native")]
pub struct Memory {
    tensor: ForkSafe<DynTensor>,
    gpu: Option<usize>,
}

#[pymethods]
impl Memory {
    #[new]
    fn new(py: Python<'_>, gpu: Option<usize>, shape: Vec<usize>) -> PyResult<Self> {
        let len = shape.iter().fold(1usize, |count, &len| count.saturating_mul(len));
        let bytes = dlpack::allocate(len, &consumer(py, gpu, None)?.device).and_then(|bytes| bytes.reshape_view(shape));
        Ok(Self { tensor: ForkSafe::new(bytes.or_raise()?.into_dyn()), gpu })
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.shape())
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        let place = Description::new(null_mut(), self.gpu, DType::U8);
        (place.device_type, place.device_id)
    }

    #[pyo3(signature = (*, stream=None, max_version=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: this type never reads the bytes itself.
        let shared = unsafe { dlpack::share(&self.tensor, &consumer(py, self.gpu, stream)?.device) };
        capsule_of(py, shared.or_raise()?, max_version.is_some_and(|version| version.0 >= 1))
    }
}
