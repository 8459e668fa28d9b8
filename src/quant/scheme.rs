//! The formats, and the shape of their scales.

use super::swizzle::Padding;
use crate::dtype::DType;
use crate::error::{Error, List, Result};
use crate::layout::{Layout, element_count, shape_error};
use crate::program::{Over, Placement};
use crate::tensor::Raw;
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
    /// Divides by its scale. The floor is the bits of an `f32`.
    Symmetric {
        floor: u32,
        is_power_of_two: bool,
    },
    Asymmetric,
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
    /// Of swizzled scales.
    pub(super) padding: Option<Padding>,
    /// The type of the scales, where it is not the family's.
    narrow_scales: Option<DType>,
    pub(super) is_least_squares: bool,
    /// Why an option that was given does not apply.
    flaw: Option<&'static str>,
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
        Self {
            family,
            element,
            group,
            axis: None,
            padding: None,
            narrow_scales: None,
            is_least_squares: false,
            flaw: None,
        }
    }

    /// Blocks of 32 `f8e4m3`, `f8e5m2`, `f6e2m3`, `f6e3m2` or `f4e2m1`, with an `f8e8m0` scale each.
    pub const fn mx(element: DType, rule: ScaleRule) -> Self {
        Self::new(Family::Mx(rule), element, Group::Block(32))
    }

    /// `f8e4m3`, `f8e5m2` or their `fnuz` kin, with `f32` scales that take each group's largest magnitude to the type's.
    /// Elements are multiplied by the scale's reciprocal, as TransformerEngine does it.
    pub const fn fp8(element: DType, group: Group) -> Self {
        Self::new(Family::Fp8, element, group)
    }

    /// The same types, with elements that are divided by their scale, as vLLM does it.
    pub const fn fp8_by_division(element: DType, group: Group) -> Self {
        let flaw =
            if element.is_float() { None } else { Some("its elements must be fp8; for integers use `Scheme::int`") };
        Self { flaw, ..Self::new(Family::Symmetric { floor: 0, is_power_of_two: false }, element, group) }
    }

    /// `i8` or `i4` with `f32` scales, which take each group's largest magnitude to 127 or 7.
    pub const fn int(element: DType, group: Group) -> Self {
        let flaw = if element.is_float() { Some("its elements must be i8 or i4") } else { None };
        Self { flaw, ..Self::fp8_by_division(element, group) }
    }

    /// `i8`, `u8`, `i4` or `u4` with `f32` scales and zero points, which spread each group's range, widened to hold
    /// zero, over the type's.
    pub const fn int_with_zero_points(element: DType, group: Group) -> Self {
        Self::new(Family::Asymmetric, element, group)
    }

    /// For [`int`](Self::int) and [`fp8_by_division`](Self::fp8_by_division): takes a group's largest magnitude to be at
    /// least this.
    #[must_use]
    pub const fn with_floor(self, floor: f32) -> Self {
        match self.family {
            _ if !(floor >= 0.0 && floor.is_finite()) => {
                Self { flaw: Some("its floor must be finite and not negative"), ..self }
            }
            Family::Symmetric { is_power_of_two, .. } => {
                Self { family: Family::Symmetric { floor: floor.abs().to_bits(), is_power_of_two }, ..self }
            }
            _ => Self { flaw: Some("only `int` and `fp8_by_division` have a floor"), ..self },
        }
    }

    /// For [`int`](Self::int) and [`fp8_by_division`](Self::fp8_by_division): rounds each scale up to a power of two.
    #[must_use]
    pub const fn with_power_of_two_scales(self) -> Self {
        match self.family {
            Family::Symmetric { floor, .. } => {
                Self { family: Family::Symmetric { floor, is_power_of_two: true }, ..self }
            }
            _ => Self { flaw: Some("only `int` and `fp8_by_division` can round their scales up"), ..self },
        }
    }

    /// For [`int`](Self::int) and [`fp8_by_division`](Self::fp8_by_division): rounds each scale up to `bf16` or `f16`
    /// before it divides, and stores it so, as a checkpoint of that type needs it.
    #[must_use]
    pub const fn with_scale_dtype(self, dtype: DType) -> Self {
        match (self.family, dtype) {
            (Family::Symmetric { .. }, DType::F32) => Self { narrow_scales: None, ..self },
            (Family::Symmetric { .. }, DType::BF16 | DType::F16) => Self { narrow_scales: Some(dtype), ..self },
            _ => Self {
                flaw: Some("only `int` and `fp8_by_division` choose their scales' type: f32, bf16 or f16"),
                ..self
            },
        }
    }

    /// For MX, NVFP4 and [`int`](Self::int): tries a few neighbouring scales for each group, and keeps the one with
    /// the least squared error. The format stays the same, so whatever reads the plain scheme reads this one.
    ///
    /// ```
    /// # use castiron::{Tensor, quant::Scheme};
    /// let x = Tensor::from_vec(vec![7.9f32; 32], [32])?;
    /// assert_eq!(x.quantize(Scheme::MXFP4)?.dequantize::<f32>()?.to_vec()?[0], 6.0);
    /// assert_eq!(x.quantize(Scheme::MXFP4.with_least_squares())?.dequantize::<f32>()?.to_vec()?[0], 8.0);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    #[must_use]
    pub const fn with_least_squares(self) -> Self {
        Self { is_least_squares: true, ..self }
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
        Self { padding: Some(Padding::Tensor), ..self }
    }

    /// [`swizzled`](Self::swizzled) for a batched GEMM: each matrix of the last two axes, one of which must be the
    /// scheme's, is padded by itself. The matrices follow one another along the first axis of the scales.
    #[must_use]
    pub const fn swizzled_per_matrix(self) -> Self {
        Self { padding: Some(Padding::Matrix), ..self }
    }

    /// The type of the elements.
    pub const fn element(self) -> DType {
        self.element
    }

    /// The elements that share a scale.
    pub const fn group(self) -> Group {
        self.group
    }

    /// The type of the scales. Where it is `f32`, those that you give may also be narrower floats.
    pub const fn scale_dtype(self) -> DType {
        match (self.family, self.narrow_scales) {
            (Family::Mx(_), _) => DType::F8E8M0,
            (Family::Nvfp4, _) => DType::F8E4M3,
            (_, Some(dtype)) => dtype,
            _ => DType::F32,
        }
    }

    /// Whether every element depends on the whole tensor's largest magnitude, as in NVFP4 and per-tensor fp8.
    /// To quantise such a tensor in pieces, see [`Expr::record_peak`](crate::Expr::record_peak).
    pub const fn needs_peak(self) -> bool {
        matches!(
            (self.family, self.group),
            (Family::Nvfp4, _) | (Family::Fp8 | Family::Symmetric { .. }, Group::Tensor)
        )
    }

    /// The shape of the scales, and of the zero points, for elements of this shape.
    pub fn scale_shape(self, shape: &[usize]) -> Result<Vec<usize>> {
        let (counts, axis) = (self.plain_scale_shape(shape)?, self.over(shape)?.least_rank() - 1);
        Ok(if let Some(padding) = self.padding { padding.stored_shape(&counts, axis) } else { counts })
    }

    /// If the scheme is swizzled: where each group's scale lies in `scales`, for elements of this shape.
    pub(super) fn swizzled_placement(self, shape: &[usize], scales: &Raw<'_>) -> Result<Option<Placement>> {
        self.swizzled_within(shape, scales.dtype, &scales.layout)
    }

    pub(super) fn swizzled_within(self, shape: &[usize], dtype: DType, scales: &Layout) -> Result<Option<Placement>> {
        let Some(padding) = self.padding else { return Ok(None) };
        padding.placement(&self.plain_scale_shape(shape)?, self.over(shape)?.least_rank() - 1, dtype, scales).map(Some)
    }

    /// Before any swizzle.
    fn plain_scale_shape(self, shape: &[usize]) -> Result<Vec<usize>> {
        let (mut counts, axis) = (shape.to_vec(), self.over(shape)?.least_rank() - 1);
        match self.group {
            Group::Tensor => counts.clear(),
            Group::Channel => counts = vec![shape[axis]],
            Group::Row => counts[axis] = shape[axis].min(1),
            Group::Block(len) => counts[axis] = shape[axis].div_ceil(len),
            Group::Tile(height, width) => {
                (counts[axis - 1], counts[axis]) = (shape[axis - 1].div_ceil(height), shape[axis].div_ceil(width));
            }
        }
        Ok(counts)
    }

    /// Checks the scheme against a shape, and gives its groups. Their last axis is the scheme's.
    pub(super) fn over(self, shape: &[usize]) -> Result<Over> {
        self.check()?;
        element_count(shape)?;
        if self.group == Group::Tensor {
            return Ok((..).into());
        }
        let refusal = |reason: &str| shape_error("quantise", shape, format!("{self} needs {reason}"));
        let axis = self.axis.or(shape.len().checked_sub(1)).filter(|&axis| axis < shape.len());
        let axis = axis.ok_or_else(|| refusal("an axis that it lacks"))?;
        match (self.padding, self.group) {
            (Some(Padding::Tensor), _) if axis != 0 && axis + 1 != shape.len() => {
                Err(refusal("the first or the last axis; permute the tensor"))
            }
            (Some(Padding::Matrix), _) if axis + 2 < shape.len() => {
                Err(refusal("one of the last two axes; permute the tensor"))
            }
            (_, Group::Tile(_, _)) if axis == 0 => Err(refusal("an axis before its own, for the rows of a tile")),
            (_, Group::Tile(height, width)) => Ok(Over::tiles(axis - 1, [height, width])),
            (_, Group::Block(len)) => Ok(Over::blocks(axis, len)),
            (_, Group::Channel) => Ok(Over::blocks(axis, 1)),
            (_, Group::Row | Group::Tensor) => Ok(axis.into()),
        }
    }

    /// The fewest axes that a tensor needs, if it is not cut into tiles.
    pub(super) fn least_rank(self) -> usize {
        self.axis.map_or(1, |axis| axis.saturating_add(1))
    }

    pub(super) fn check(self) -> Result<()> {
        use DType::*;
        let elements: &[DType] = match self.family {
            Family::Mx(_) | Family::Nvfp4 => &[F8E4M3, F8E5M2, F6E2M3, F6E3M2, F4E2M1],
            Family::Symmetric { .. } if !self.element.is_float() => &[I8, I4],
            Family::Fp8 | Family::Symmetric { .. } => &[F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz],
            Family::Asymmetric | Family::Affine => &[I8, U8, I4, U4],
        };
        let has_byte_scales = matches!(self.family, Family::Mx(_) | Family::Nvfp4);
        let is_plain_int =
            matches!(self.family, Family::Symmetric { is_power_of_two: false, .. }) && !self.element.is_float();
        let can_search = has_byte_scales || (is_plain_int && self.group != Group::Tensor);
        let reason = match (self.flaw, self.group) {
            (Some(flaw), _) => flaw.into(),
            _ if !elements.contains(&self.element) => format!("its elements must be one of {}", List(elements)),
            (_, Group::Block(0) | Group::Tile(0, _) | Group::Tile(_, 0)) => "a group cannot be empty".into(),
            (_, Group::Channel) if self.family != Family::Affine => {
                "only affine schemes go by channel; use `Group::Row`".into()
            }
            _ if self.padding.is_some() && !has_byte_scales => "only MX and NVFP4 scales are swizzled".into(),
            _ if self.is_least_squares && !can_search => {
                "only MX, NVFP4, and `int` with several scales of any size, search for the least squares".into()
            }
            _ => return Ok(()),
        };
        Err(self.refusal(reason))
    }

    pub(super) fn refusal(self, reason: impl Into<String>) -> Error {
        Error::Scheme { scheme: self.to_string(), reason: reason.into() }
    }

    pub(super) fn check_finds_scales(self) -> Result<()> {
        self.check()?;
        match self.family {
            Family::Affine => Err(self.refusal("it needs scales from you; use `quantize_affine`, or `Scheme::int`")),
            _ => Ok(()),
        }
    }

    pub(super) fn check_needs_peak(self) -> Result<()> {
        self.check()?;
        match self.needs_peak() {
            true => Ok(()),
            false => Err(self.refusal("it has no scale that depends on the whole tensor's peak alone; use `quantize`")),
        }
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
            Family::Symmetric { floor, is_power_of_two } => {
                let floor = if floor == 0 { String::new() } else { format!(", floor {}", f32::from_bits(floor)) };
                let rounding = if is_power_of_two { ", powers of two" } else { "" };
                format!("symmetric {} {group}{floor}{rounding}", self.element)
            }
            Family::Asymmetric => format!("{} with zero points {group}", self.element),
            Family::Affine => format!("affine {} {group}", self.element),
        };
        text.extend(self.narrow_scales.map(|dtype| format!(", {dtype} scales")));
        text.extend(self.is_least_squares.then_some(", least squares"));
        text.extend(self.axis.map(|axis| format!(" along axis {axis}")));
        text.extend(self.padding.map(|padding| match padding {
            Padding::Tensor => ", swizzled",
            Padding::Matrix => ", swizzled per matrix",
        }));
        f.pad(&text)
    }
}
