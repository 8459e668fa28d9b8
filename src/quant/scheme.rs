//! The formats, and the shape of their scales.

use crate::backend::quant::{Recipe, Rule, Swizzle};
use crate::dtype::DType;
use crate::error::{Error, List, Result};
use crate::layout::{Dims, element_count, shape_error};
use std::fmt;

/// How an MX block's scale follows from `peak`, its largest magnitude, and `largest`, the element type's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleRule {
    /// The OCP specification's: 2^(⌊log₂ peak⌋ − ⌊log₂ largest⌋). The top of a block's range may saturate.
    Floor,
    /// cuBLAS's: `peak / largest`, rounded up to a power of two. Nothing saturates.
    Rceil,
}

/// The elements that share a scale. "The axis" is the one of [`Scheme::along`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Group {
    /// All of them. The scale has rank 0.
    Tensor,
    /// All along the axis. The scales have the tensor's shape, with a 1 there.
    Row,
    /// All with one index on the axis: ONNX's "per-axis", for affine schemes. The scales are a vector.
    Channel,
    /// This many along the axis. The last block may be short.
    Block(usize),
    /// This many rows and columns, where the columns are the axis and the rows are the one before it.
    Tile(usize, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Family {
    Mx(ScaleRule),
    Nvfp4,
    Fp8,
    Affine,
}

/// A quantised format: the element type, which elements share a scale, and how scales are found and stored.
///
/// Building one never fails: a combination that does not exist is an [`Error::Scheme`] where it is used.
///
/// ```
/// # use castiron::{DType, quant::{Group, Scheme}};
/// let scheme = Scheme::fp8(DType::F8E4M3, Group::Tile(128, 128));
/// assert_eq!(scheme.scale_shape(&[576, 1536])?, [5, 12]);
/// # Ok::<(), castiron::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    pub(super) family: Family,
    element: DType,
    group: Group,
    axis: Option<usize>,
    pub(super) is_swizzled: bool,
}

impl Scheme {
    /// MX with `f8e4m3` elements and the floor rule.
    pub const MXFP8: Self = Self::mx(DType::F8E4M3, ScaleRule::Floor);
    /// MX with `f6e2m3` elements and the floor rule.
    pub const MXFP6: Self = Self::mx(DType::F6E2M3, ScaleRule::Floor);
    /// MX with `f4e2m1` elements and the floor rule.
    pub const MXFP4: Self = Self::mx(DType::F4E2M1, ScaleRule::Floor);
    /// Blocks of 16 `f4e2m1` with an `f8e4m3` scale each, and one `f32` scale for the tensor.
    pub const NVFP4: Self = Self::new(Family::Nvfp4, DType::F4E2M1, Group::Block(16));

    const fn new(family: Family, element: DType, group: Group) -> Self {
        Self { family, element, group, axis: None, is_swizzled: false }
    }

    /// Blocks of 32 `f8e4m3`, `f8e5m2`, `f6e2m3`, `f6e3m2` or `f4e2m1`, with an `f8e8m0` scale each.
    pub const fn mx(element: DType, rule: ScaleRule) -> Self {
        Self::new(Family::Mx(rule), element, Group::Block(32))
    }

    /// `f8e4m3` or `f8e5m2` with `f32` scales, which take each group's largest magnitude to the type's.
    pub const fn fp8(element: DType, group: Group) -> Self {
        Self::new(Family::Fp8, element, group)
    }

    /// `i8`, `u8`, `i4` or `u4` with scales and zero points that you give, as in ONNX's `QuantizeLinear`.
    /// See [`Expr::quantize_affine`](crate::Expr::quantize_affine).
    pub const fn affine(element: DType, group: Group) -> Self {
        Self::new(Family::Affine, element, group)
    }

    /// Runs the groups along this axis in place of the last.
    #[must_use]
    pub const fn along(self, axis: usize) -> Self {
        Self { axis: Some(axis), ..self }
    }

    /// Stores MX or NVFP4 scales in the order that cuBLASLt reads. The axis must be the first or the last.
    ///
    /// The scales are taken as a matrix with a column for each block along the axis, and the other axes as rows.
    /// It is padded with zeros to tiles of 128 × 4, and stored with the shape `[tiles down, tiles across, 32, 4, 4]`:
    /// row `r` and column `c` are at `[r / 128, c / 4, r % 32, r % 128 / 32, c % 4]`.
    #[must_use]
    pub const fn swizzled(self) -> Self {
        Self { is_swizzled: true, ..self }
    }

    /// The type of the elements.
    pub const fn element(self) -> DType {
        self.element
    }

    /// The elements that share a scale.
    pub const fn group(self) -> Group {
        self.group
    }

    /// The type of the scales. Those that you give for fp8 and affine schemes may also be narrower floats.
    pub const fn scale_dtype(self) -> DType {
        match self.family {
            Family::Mx(_) => DType::F8E8M0,
            Family::Nvfp4 => DType::F8E4M3,
            Family::Fp8 | Family::Affine => DType::F32,
        }
    }

    /// Whether every element depends on the whole tensor's largest magnitude, as in NVFP4 and per-tensor fp8.
    /// To quantise such a tensor in pieces, see [`Expr::record_peak`](crate::Expr::record_peak).
    pub const fn needs_peak(self) -> bool {
        matches!((self.family, self.group), (Family::Nvfp4, _) | (Family::Fp8, Group::Tensor))
    }

    /// The shape of the scales, and of the zero points, for elements of this shape.
    pub fn scale_shape(self, shape: &[usize]) -> Result<Vec<usize>> {
        let grouped = self.grouped_axes(shape)?;
        let mut counts = shape.to_vec();
        grouped.iter().for_each(|&(axis, group)| counts[axis] = shape[axis].div_ceil(group));
        Ok(match (self.group, &grouped[..]) {
            (Group::Channel, &[(axis, _)]) => vec![shape[axis]],
            (_, &[(axis, _)]) if self.is_swizzled => {
                let columns = counts.remove(axis);
                let [height, width] = Swizzle::TILE;
                vec![counts.iter().product::<usize>().div_ceil(height), columns.div_ceil(width), 32, 4, 4]
            }
            (_, []) => Vec::new(),
            _ => counts,
        })
    }

    /// Checks the scheme against a shape. Gives its axis and then a tile's other one, each with the length of a group.
    pub(super) fn grouped_axes(self, shape: &[usize]) -> Result<Dims<(usize, usize)>> {
        self.check()?;
        element_count(shape)?;
        if self.group == Group::Tensor {
            return Ok(Dims::new());
        }
        let refusal = |reason: &str| shape_error("quantise", shape, format!("{self} needs {reason}"));
        let axis = self.axis.or(shape.len().checked_sub(1)).filter(|&axis| axis < shape.len());
        let axis = axis.ok_or_else(|| refusal("an axis that it lacks"))?;
        if self.is_swizzled && axis != 0 && axis != shape.len() - 1 {
            return Err(refusal("the first or the last axis; permute the tensor"));
        }
        Ok(match self.group {
            Group::Tile(_, _) if axis == 0 => return Err(refusal("an axis before its own, for the rows of a tile")),
            Group::Tile(rows, columns) => Dims::from_slice(&[(axis, columns), (axis - 1, rows)]),
            Group::Block(len) => Dims::from_slice(&[(axis, len)]),
            Group::Channel => Dims::from_slice(&[(axis, 1)]),
            Group::Row | Group::Tensor => Dims::from_slice(&[(axis, shape[axis].max(1))]),
        })
    }

    pub(super) fn check(self) -> Result<()> {
        use DType::*;
        let elements: &[DType] = match self.family {
            Family::Mx(_) | Family::Nvfp4 => &[F8E4M3, F8E5M2, F6E2M3, F6E3M2, F4E2M1],
            Family::Fp8 => &[F8E4M3, F8E5M2],
            Family::Affine => &[I8, U8, I4, U4],
        };
        let reason = match (self.family, self.group) {
            _ if !elements.contains(&self.element) => format!("its elements must be one of {}", List(elements)),
            (_, Group::Block(0) | Group::Tile(0, _) | Group::Tile(_, 0)) => "a group cannot be empty".into(),
            (Family::Fp8, Group::Channel) => "only affine schemes go by channel; use `Group::Row`".into(),
            (Family::Fp8 | Family::Affine, _) if self.is_swizzled => "only MX and NVFP4 scales are swizzled".into(),
            _ => return Ok(()),
        };
        Err(self.refusal(reason))
    }

    pub(super) fn refusal(self, reason: impl Into<String>) -> Error {
        Error::Scheme { scheme: self.to_string(), reason: reason.into() }
    }

    /// The pass that finds the scales and writes the elements.
    pub(super) fn recipe(self) -> Result<Recipe> {
        self.check()?;
        let rule = match (self.family, self.group) {
            (Family::Mx(ScaleRule::Floor), _) => Rule::MxFloor,
            (Family::Mx(ScaleRule::Rceil), _) => Rule::MxRceil,
            (Family::Nvfp4, _) => Rule::Nvfp4,
            (Family::Fp8, Group::Tensor) => Rule::TensorFp8,
            (Family::Fp8, _) => Rule::Fp8,
            (Family::Affine, _) => return Err(self.refusal("it needs scales from you; use `quantize_affine`")),
        };
        Ok(Recipe { rule, element: self.element })
    }

    /// The pass that finds the whole tensor's peak.
    pub(super) fn peak_recipe(self) -> Result<Recipe> {
        self.check()?;
        if !self.needs_peak() {
            return Err(self.refusal("it has no scale that depends on the whole tensor; use `quantize`"));
        }
        let rule = if self.family == Family::Nvfp4 { Rule::FinitePeak } else { Rule::Peak };
        Ok(Recipe { rule, element: DType::F32 })
    }
}

/// For people, such as `MX f8e4m3 (floor rule) along axis 0`.
impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let group = match self.group {
            Group::Tensor => "per tensor".into(),
            Group::Row => "per row".into(),
            Group::Channel => "per channel".into(),
            Group::Block(len) => format!("in blocks of {len}"),
            Group::Tile(rows, columns) => format!("in tiles of {rows}×{columns}"),
        };
        let mut text = match self.family {
            Family::Mx(ScaleRule::Floor) => format!("MX {} (floor rule)", self.element),
            Family::Mx(ScaleRule::Rceil) => format!("MX {} (rceil rule)", self.element),
            Family::Nvfp4 => "NVFP4".into(),
            Family::Fp8 => format!("scaled {} {group}", self.element),
            Family::Affine => format!("affine {} {group}", self.element),
        };
        text.extend(self.axis.map(|axis| format!(" along axis {axis}")));
        text.extend(self.is_swizzled.then_some(", swizzled"));
        f.pad(&text)
    }
}
