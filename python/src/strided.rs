//! The arrays of NumPy and CuPy, which DLPack would not give in ml_dtypes' types.

use crate::error::name_of;
use castiron::DType;
use castiron::dlpack::{Description, PADDED, READ_ONLY};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};
use smallvec::SmallVec;
use std::ffi::{c_char, c_int};

type Dims = SmallVec<[i64; 6]>;

/// The start of NumPy's `PyArrayInterface`.
#[repr(C)]
struct ArrayInterface {
    two: c_int,
    rank: c_int,
    type_kind: c_char,
    item_size: c_int,
    flags: c_int,
    shape: *const isize,
    strides: *const isize,
    data: *mut u8,
}

const NOT_SWAPPED: c_int = 0x200;
const WRITEABLE: c_int = 0x400;

pub struct Strided {
    element: Description,
    shape: Dims,
    strides: Dims,
    pub flags: u64,
}

impl Strided {
    /// `None` if the elements are misaligned or in the other byte order.
    pub fn of_numpy(array: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let (dtype, capsule) = (dtype_of(array)?, array.getattr(intern!(array.py(), "__array_struct__"))?);
        // SAFETY: NumPy's capsule has no name, and holds this structure with `rank` lengths and strides.
        unsafe {
            let found = ffi::PyCapsule_GetPointer(capsule.as_ptr(), std::ptr::null()).cast::<ArrayInterface>().as_ref();
            let found = found.ok_or_else(|| PyErr::fetch(array.py()))?;
            let read = |values: *const isize| (0..found.rank as usize).map(|axis| *values.add(axis) as i64).collect();
            let flags = if found.flags & WRITEABLE == 0 { READ_ONLY } else { 0 };
            let strided = Self::new(found.data, None, dtype, read(found.shape), read(found.strides), flags);
            Ok(strided.filter(|_| found.flags & NOT_SWAPPED != 0))
        }
    }

    /// `None` if the elements are misaligned.
    pub fn of_cupy(array: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = array.py();
        let dims = |name| array.getattr(name)?.try_iter()?.map(|len| len?.extract::<i64>()).collect::<PyResult<Dims>>();
        let memory = array.getattr(intern!(py, "data"))?;
        let data = std::ptr::without_provenance_mut(memory.getattr(intern!(py, "ptr"))?.extract()?);
        let gpu = array.getattr(intern!(py, "device"))?.getattr(intern!(py, "id"))?.extract()?;
        let (shape, strides) = (dims(intern!(py, "shape"))?, dims(intern!(py, "strides"))?);
        Ok(Self::new(data, Some(gpu), dtype_of(array)?, shape, strides, 0))
    }

    /// These strides count bytes.
    fn new(data: *mut u8, gpu: Option<usize>, dtype: DType, shape: Dims, strides: Dims, flags: u64) -> Option<Self> {
        let size = crate::packed_bits(dtype).div_ceil(8) as i64;
        let steps_whole = shape.iter().zip(&strides).all(|(&len, stride)| len < 2 || stride % size == 0);
        let strides: Dims = strides.iter().map(|stride| stride / size).collect();
        (steps_whole && strides.len() == shape.len() && data.addr().is_multiple_of(size as usize)).then(|| Self {
            element: Description::new(data, gpu, dtype),
            shape,
            strides,
            flags: flags | PADDED,
        })
    }

    /// It points into `self`.
    pub fn description(&self) -> Description {
        let (shape, strides) = (self.shape.as_ptr(), self.strides.as_ptr());
        Description { rank: self.shape.len() as i32, shape, strides, ..self.element }
    }
}

fn dtype_of(array: &Bound<'_, PyAny>) -> PyResult<DType> {
    static PLACES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let py = array.py();
    let (places, theirs) = (PLACES.get_or_init(py, || PyDict::new(py).unbind()), array.getattr(intern!(py, "dtype"))?);
    if let Some(place) = places.bind(py).get_item(&theirs)? {
        return Ok(DType::ALL[place.extract::<usize>()?]);
    }
    let (name, size) = (theirs.getattr("name")?, theirs.getattr("itemsize")?.extract::<usize>()?);
    let dtype = name.extract::<&str>()?.parse::<DType>().ok().filter(|dtype| dtype.bytes_for(1) == Some(size));
    let dtype = dtype
        .ok_or_else(|| PyTypeError::new_err(format!("castiron has no type for an {} of {theirs}", name_of(array))))?;
    places.bind(py).set_item(theirs, DType::ALL.iter().position(|&known| known == dtype))?;
    Ok(dtype)
}
