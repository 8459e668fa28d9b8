//! What the steps of a tape pass to one another.

use crate::error::OrRaise;
use crate::number::Scalar;
use crate::scheme::Described;
use castiron::quant::Scheme;
use castiron::{Dyn, Element, Expr, Mode, Number, Over, TensorView};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use std::cell::{Cell, OnceCell};
use std::{rc::Rc, str::FromStr};

pub type Expression<'a> = Expr<'a, Dyn>;

pub enum Constant {
    None,
    Number(Scalar),
    Text(String),
    Over(Over),
    Scheme(Described),
}

/// The numbers of one call.
pub struct Numbers<'a> {
    values: &'a [Scalar],
    /// Those that were used in some other way than as a kernel argument: the library calculated with them, or judged them.
    pub are_fixed: Vec<Cell<bool>>,
    /// If there is one, the kernel arguments are 0, but for this number's, which are 1.
    probe: Option<usize>,
}

impl<'a> Numbers<'a> {
    pub fn new(values: &'a [Scalar]) -> Self {
        Self { values, are_fixed: vec![Cell::new(false); values.len()], probe: None }
    }

    /// Shows which of a program's scalars a number becomes. Every operand of every type can be 0 or 1.
    pub fn probing(values: &'a [Scalar], raised: Option<usize>) -> Self {
        Self { probe: Some(raised.unwrap_or(usize::MAX)), ..Self::new(values) }
    }

    pub fn get(&'a self, index: usize) -> Option<Value<'a>> {
        (index < self.values.len()).then_some(Value::Number(self, index))
    }
}

/// A call of `quantize`.
pub struct Quantizing<'a> {
    pub x: Expression<'a>,
    pub rank: usize,
    pub scheme: Scheme,
    pub peak: Option<TensorView<'a, f32>>,
    pub parts: OnceCell<castiron::Result<Vec<Expression<'a>>>>,
}

impl<'a> Quantizing<'a> {
    /// For parts that are used apart. Those that are returned together go through `Pass::quantize`, which can do more.
    pub fn parts(&self) -> PyResult<&[Expression<'a>]> {
        if self.peak.is_some() {
            return Err(PyValueError::new_err(
                "a value that is quantised with a given peak can only be returned whole",
            ));
        }
        self.parts.get_or_init(|| self.x.encode(self.scheme, self.rank)).as_deref().map_err(Clone::clone).or_raise()
    }
}

#[derive(Clone)]
pub enum Value<'a> {
    Constant(&'a Constant),
    Number(&'a Numbers<'a>, usize),
    Array(&'a TensorView<'a, Dyn>),
    /// With its rank, which a negative axis needs.
    Expr(Expression<'a>, usize),
    Part(Rc<Quantizing<'a>>, usize),
    /// A value, and the axis and the indices of the rows that it goes to.
    Put(Expression<'a>, isize, Expression<'a>),
}

impl<'a> Value<'a> {
    pub fn rank(&self) -> usize {
        match self {
            Self::Array(tensor) => tensor.shape().len(),
            Self::Expr(_, rank) => *rank,
            Self::Part(quantizing, _) => quantizing.rank,
            _ => 0,
        }
    }

    pub fn optional(&self) -> Option<&Self> {
        (!matches!(self, Self::Constant(Constant::None))).then_some(self)
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Number(..) | Self::Constant(Constant::Number(_)))
    }

    fn is_not(&self, wanted: &str) -> PyErr {
        let found = match self {
            Self::Constant(Constant::None) => "None",
            Self::Constant(Constant::Number(_)) | Self::Number(..) => "a number",
            Self::Constant(_) => "a name",
            Self::Array(_) => "an array",
            Self::Expr(..) | Self::Part(..) => "an expression",
            Self::Put(..) => "the result of `put`, which can only be returned",
        };
        PyTypeError::new_err(format!("expected {wanted}, not {found}"))
    }

    pub fn expr(&self) -> PyResult<Expression<'a>> {
        match self {
            Self::Array(tensor) => Ok(tensor.lazy()),
            Self::Expr(expr, _) => Ok(expr.clone()),
            Self::Part(quantizing, index) => quantizing.parts()?.get(*index).cloned().ok_or_else(crate::tape::misfit),
            _ => Err(self.is_not("an array or an expression")),
        }
    }

    pub fn tensor(&self) -> PyResult<&'a TensorView<'a, Dyn>> {
        if let Self::Array(tensor) = self { Ok(tensor) } else { Err(self.is_not("one of the function's own arrays")) }
    }

    /// A number that must become one of the program's scalars as it is, so that a launch can be given another.
    pub fn argument(&self) -> PyResult<Number> {
        match *self {
            Self::Constant(&Constant::Number(scalar)) => Ok(scalar.into()),
            Self::Number(Numbers { probe: Some(raised), .. }, index) => Ok(i64::from(*raised == index).into()),
            Self::Number(numbers, index) => Ok(numbers.values[index].into()),
            _ => Err(self.is_not("a number")),
        }
    }

    /// A number for any other use.
    pub fn fixed<T: Held>(&self) -> PyResult<T> {
        let Self::Number(numbers, index) = *self else { return T::holding(self.argument()?) };
        numbers.are_fixed[index].set(true);
        T::holding(numbers.values[index].into())
    }

    /// An expression of this type, or a number as a scalar of it.
    pub fn typed<T: Held>(&self) -> PyResult<Expr<'a, T>> {
        Ok(if self.is_number() { Expr::scalar(T::holding(self.argument()?)?) } else { self.expr()?.typed() })
    }

    /// A weight of any float type, or a number.
    pub fn float(&self) -> PyResult<Expression<'a>> {
        if self.is_number() { Ok(self.typed::<f64>()?.into_dyn()) } else { self.expr() }
    }

    /// Frameworks do little with `u64`, so an array of any type serves.
    pub fn count(&self) -> PyResult<Expr<'a, u64>> {
        if self.is_number() { self.typed() } else { Ok(self.expr()?.cast()) }
    }

    pub fn text(&self) -> PyResult<&'a str> {
        if let Self::Constant(Constant::Text(text)) = self { Ok(text) } else { Err(self.is_not("a name")) }
    }

    pub fn parse<T: FromStr<Err = castiron::Error>>(&self) -> PyResult<T> {
        self.text()?.parse().or_raise()
    }

    pub fn over(&self) -> PyResult<Over> {
        if let Self::Constant(Constant::Over(over)) = self { Ok(*over) } else { Err(self.is_not("axes")) }
    }

    pub fn scheme(&self, rank: usize) -> PyResult<Scheme> {
        if let Self::Constant(Constant::Scheme(it)) = self { it.at_rank(rank) } else { Err(self.is_not("a scheme")) }
    }
}

/// A type in which the library takes some number.
pub trait Held: Element {
    fn of_bits(bits: u64) -> Self;

    /// The nearest value of a float type, or exactly a value of another.
    fn holding(number: Number) -> PyResult<Self> {
        let value = Self::of_bits(number.to_bits(Self::DTYPE, Mode::new()));
        if Self::DTYPE.is_float() || Number::from(value) == number {
            return Ok(value);
        }
        Err(PyValueError::new_err(format!("{number} is not a value of {}", Self::DTYPE)))
    }
}

macro_rules! held {
    ($($type:ty: $of_bits:expr;)*) => {$(
        impl Held for $type {
            fn of_bits(bits: u64) -> Self {
                $of_bits(bits)
            }
        }
    )*};
}

held! {
    bool: |bits| bits != 0;
    u64: u64::from;
    i64: u64::cast_signed;
    f32: |bits| f32::from_bits(bits as u32);
    f64: f64::from_bits;
}
