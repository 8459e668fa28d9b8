//! Python's numbers.

use crate::error::name_of;
use castiron::Number;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};
use smallvec::SmallVec;

pub type Scalars = SmallVec<[Scalar; 4]>;

/// Equal only if the bits are.
#[derive(Clone, Copy, PartialEq)]
pub enum Scalar {
    Signed(i64),
    /// Above the signed range.
    Unsigned(u64),
    /// Beyond 64 bits, as the nearest `f64`'s. No integer type has it, but it may be a bound.
    Huge(u64),
    Float(u64),
}

impl Scalar {
    /// Of an `int`, a `float` or a scalar of NumPy's.
    #[inline]
    pub fn of(number: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Some(scalar) = Self::of_builtin(number)? {
            return Ok(scalar);
        }
        let item = number.call_method0(intern!(number.py(), "item")).ok();
        let scalar = item.map(|item| Self::of_builtin(&item)).transpose()?.flatten();
        scalar.ok_or_else(|| PyTypeError::new_err(format!("expected a real number, not a {}", name_of(number))))
    }

    #[inline]
    fn of_builtin(number: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        if let Ok(float) = number.cast::<PyFloat>() {
            return Ok(Some(Self::Float(float.value().to_bits())));
        }
        if !number.is_instance_of::<PyInt>() {
            return Ok(None);
        }
        let exact = number.extract().map(Self::Signed).or_else(|_| number.extract().map(Self::Unsigned));
        let scalar = exact.or_else(|_| number.extract::<f64>().map(|wide| Self::Huge(wide.to_bits())));
        scalar.map(Some).map_err(|_| PyValueError::new_err("an integer is beyond the range of every type"))
    }

    pub fn is_integer(self) -> bool {
        !matches!(self, Self::Float(_))
    }
}

impl From<Scalar> for Number {
    #[inline]
    fn from(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Signed(value) => value.into(),
            Scalar::Unsigned(value) => value.into(),
            Scalar::Huge(bits) | Scalar::Float(bits) => f64::from_bits(bits).into(),
        }
    }
}

pub fn scalars_of(numbers: &Bound<'_, PyAny>) -> PyResult<Scalars> {
    numbers.try_iter()?.map(|number| Scalar::of(&number?)).collect()
}
