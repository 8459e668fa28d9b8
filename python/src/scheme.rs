//! A `castiron.Scheme`, which is a list of calls to the library's.

use crate::error::OrRaise;
use castiron::quant::{Group, Quantized, ScaleRule, Scheme};
use castiron::{DType, Device};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// A scheme whose axis may count from the end.
#[derive(Clone, Copy)]
pub struct Described {
    scheme: Scheme,
    axis: Option<isize>,
}

impl Described {
    pub fn read(calls: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (mut scheme, mut axis) = (Scheme::NVFP4, None);
        for call in calls.extract::<Vec<Vec<Bound<'_, PyAny>>>>()? {
            let name = call.first().map(|name| name.extract::<&str>()).transpose()?.unwrap_or_default();
            scheme = match (name, call.get(1..).unwrap_or_default()) {
                ("nvfp4", []) => Scheme::NVFP4,
                ("mx", [element, rule]) => Scheme::mx(dtype(element)?, scale_rule(rule)?),
                ("fp8", [element, by]) => Scheme::fp8(dtype(element)?, group(by)?),
                ("fp8_by_division", [element, by]) => Scheme::fp8_by_division(dtype(element)?, group(by)?),
                ("int", [element, by]) => Scheme::int(dtype(element)?, group(by)?),
                ("int_with_zero_points", [element, by]) => Scheme::int_with_zero_points(dtype(element)?, group(by)?),
                ("affine", [element, by]) => Scheme::affine(dtype(element)?, group(by)?),
                ("swizzled", []) => scheme.swizzled(),
                ("swizzled_per_matrix", []) => scheme.swizzled_per_matrix(),
                ("with_least_squares", []) => scheme.with_least_squares(),
                ("with_floor", [floor]) => scheme.with_floor(floor.extract()?),
                ("with_power_of_two_scales", []) => scheme.with_power_of_two_scales(),
                ("with_scale_dtype", [scales]) => scheme.with_scale_dtype(dtype(scales)?),
                ("along", [given]) => {
                    axis = Some(self::axis(given)?);
                    scheme
                }
                _ => return Err(PyValueError::new_err(format!("{calls} is not a scheme"))),
            };
        }
        Ok(Self { scheme, axis })
    }

    pub fn at_rank(self, rank: usize) -> PyResult<Scheme> {
        self.axis.map_or(Ok(self.scheme), |axis| Ok(self.scheme.along(axis_in(axis, rank)?)))
    }
}

/// The types of the elements, the scales, the tensor scale and the zero points, where the quantiser makes them.
#[pyfunction]
pub fn part_dtypes(calls: &Bound<'_, PyAny>) -> PyResult<[Option<&'static str>; 4]> {
    let sample = Quantized::zeros(Described::read(calls)?.scheme, [0, 0], &Device::cpu()).or_raise()?;
    let (tensor_scale, zero_points) = (sample.tensor_scale(), sample.zero_points());
    let optional = [tensor_scale.map(|part| part.dtype()), zero_points.map(|part| part.dtype())];
    let dtypes = [Some(sample.elements().dtype()), Some(sample.scales().dtype()), optional[0], optional[1]];
    Ok(dtypes.map(|dtype| dtype.map(DType::name)))
}

pub fn axis(axis: &Bound<'_, PyAny>) -> PyResult<isize> {
    axis.extract().map_err(|_| PyValueError::new_err(format!("no array has the axis {axis}")))
}

pub fn axis_in(axis: isize, rank: usize) -> PyResult<usize> {
    let found = usize::try_from(axis).ok().or_else(|| rank.checked_add_signed(axis));
    found.ok_or_else(|| PyValueError::new_err(format!("an array of rank {rank} has no axis {axis}")))
}

fn dtype(name: &Bound<'_, PyAny>) -> PyResult<DType> {
    name.extract::<&str>()?.parse().or_raise()
}

fn scale_rule(rule: &Bound<'_, PyAny>) -> PyResult<ScaleRule> {
    match rule.extract::<&str>() {
        Ok("floor") => Ok(ScaleRule::Floor),
        Ok("rceil") => Ok(ScaleRule::Rceil),
        _ => Err(PyValueError::new_err(format!("{rule:?} is not a scale rule; expected 'floor' or 'rceil'"))),
    }
}

fn group(group: &Bound<'_, PyAny>) -> PyResult<Group> {
    match (group.extract::<&str>(), group.extract(), group.extract()) {
        (Ok("tensor"), ..) => Ok(Group::Tensor),
        (Ok("row"), ..) => Ok(Group::Row),
        (Ok("channel"), ..) => Ok(Group::Channel),
        (_, Ok(len), _) => Ok(Group::Block(len)),
        (.., Ok((height, width))) => Ok(Group::Tile(height, width)),
        _ => Err(PyValueError::new_err(format!(
            "{group:?} is not a group; expected 'tensor', 'row', 'channel', a block's length or a tile's two sides"
        ))),
    }
}
