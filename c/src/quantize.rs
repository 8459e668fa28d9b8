//! Scaled casts, in both directions.

use crate::operand::{Operand, check_apart, chosen, flags, required};
use crate::status::{Failure, Result, Status, guarded, invalid};
use castiron::cudarc::driver::sys::CUstream;
use castiron::dlpack::Description;
use castiron::quant::{self, Group, PartsMut, Quantized, QuantizedMut, ScaleRule};
use castiron::{DType, Dyn, TensorView, TensorViewMut};
use smallvec::SmallVec;
use std::slice;

/// OCP's MX: blocks of 32 fp8, fp6 or fp4, with an f8e8m0 scale each.
pub const CASTIRON_FORMAT_MX: u32 = 1;
/// The same with cuBLAS's scales, which are rounded up so that nothing saturates.
pub const CASTIRON_FORMAT_MX_RCEIL: u32 = 2;
/// Blocks of 16 fp4, with an f8e4m3 scale each and an f32 scale for the tensor.
pub const CASTIRON_FORMAT_NVFP4: u32 = 3;
/// fp8 with f32 scales. Elements are multiplied by the scale's reciprocal, as in TransformerEngine.
pub const CASTIRON_FORMAT_FP8: u32 = 4;
/// fp8 with f32, bf16 or f16 scales. Elements are divided by the scale, as in vLLM.
pub const CASTIRON_FORMAT_FP8_BY_DIVISION: u32 = 5;
/// i8 or i4 with f32, bf16 or f16 scales.
pub const CASTIRON_FORMAT_INT: u32 = 6;
/// i8, u8, i4 or u4 with f32 scales and zero points.
pub const CASTIRON_FORMAT_INT_WITH_ZERO_POINTS: u32 = 7;
/// The same types with scales, and any zero points, that you give: ONNX's QuantizeLinear.
pub const CASTIRON_FORMAT_AFFINE: u32 = 8;

/// One scale for all the elements. MX and NVFP4 have their own groups, and leave this zero.
pub const CASTIRON_GROUP_TENSOR: u32 = 0;
/// A scale for each run along the last axis.
pub const CASTIRON_GROUP_ROW: u32 = 1;
/// A scale for each `columns` elements along the last axis. The last block may be short.
pub const CASTIRON_GROUP_BLOCK: u32 = 2;
/// A scale for each `rows` by `columns` elements of the last two axes.
pub const CASTIRON_GROUP_TILE: u32 = 3;
/// For `CASTIRON_FORMAT_AFFINE`: a scale for each index on the last axis.
pub const CASTIRON_GROUP_CHANNEL: u32 = 4;

/// MX and NVFP4 scales lie in the order that cuBLASLt reads.
pub const CASTIRON_SCHEME_SWIZZLED: u32 = 1;
/// The same for a batched product: each matrix is padded by itself.
pub const CASTIRON_SCHEME_SWIZZLED_PER_MATRIX: u32 = 2;
/// MX, NVFP4 and `CASTIRON_FORMAT_INT` try a few scales for each group, and keep the one with the least squared error.
pub const CASTIRON_SCHEME_LEAST_SQUARES: u32 = 4;
/// `CASTIRON_FORMAT_INT` and `CASTIRON_FORMAT_FP8_BY_DIVISION` round each scale up to a power of two.
pub const CASTIRON_SCHEME_POWER_OF_TWO_SCALES: u32 = 8;

/// A quantised format. The tensors give its types. Leave zero what does not apply.
#[repr(C)]
pub struct Scheme {
    /// A `CASTIRON_FORMAT_` constant.
    pub format: u32,
    /// A `CASTIRON_GROUP_` constant.
    pub group: u32,
    pub rows: u32,
    pub columns: u32,
    /// `CASTIRON_SCHEME_` constants, joined by `|`.
    pub flags: u32,
    /// For `CASTIRON_FORMAT_INT` and `CASTIRON_FORMAT_FP8_BY_DIVISION`: a group's largest magnitude counts as at least this.
    pub amax_floor: f32,
}

/// The tensors of a quantised value.
#[repr(C)]
pub struct Parts {
    pub elements: *const Description,
    /// In the shape that `castiron_scale_shape` gives.
    pub scales: *const Description,
    /// One f32 for NVFP4, and otherwise NULL.
    pub tensor_scale: *const Description,
    /// With the elements' type and the scales' shape, or NULL for a format without them.
    pub zero_points: *const Description,
}

impl Scheme {
    fn group(&self) -> Result<Group> {
        let (rows, columns) = (self.rows as usize, self.columns as usize);
        let groups = [
            (CASTIRON_GROUP_TENSOR, (Group::Tensor, [0, 0])),
            (CASTIRON_GROUP_ROW, (Group::Row, [0, 0])),
            (CASTIRON_GROUP_BLOCK, (Group::Block(columns), [0, columns])),
            (CASTIRON_GROUP_TILE, (Group::Tile(rows, columns), [rows, columns])),
            (CASTIRON_GROUP_CHANNEL, (Group::Channel, [0, 0])),
        ];
        match chosen("the scheme's group", self.group, &groups)? {
            (group, sides) if sides == [rows, columns] => Ok(group),
            _ => Err(invalid(format!(
                "the scheme has {rows} rows and {columns} columns, but a block has only columns, and only a tile has both"
            ))),
        }
    }

    fn checked(&self, element: DType, scales: DType) -> Result<quant::Scheme> {
        use quant::Scheme;
        let group = self.group()?;
        let narrow_scales = if matches!(scales, DType::BF16 | DType::F16) { scales } else { DType::F32 };
        let formats = [
            (CASTIRON_FORMAT_MX, Scheme::mx(element, ScaleRule::Floor)),
            (CASTIRON_FORMAT_MX_RCEIL, Scheme::mx(element, ScaleRule::Rceil)),
            (CASTIRON_FORMAT_NVFP4, Scheme::NVFP4),
            (CASTIRON_FORMAT_FP8, Scheme::fp8(element, group)),
            (CASTIRON_FORMAT_FP8_BY_DIVISION, Scheme::fp8_by_division(element, group).with_scale_dtype(narrow_scales)),
            (CASTIRON_FORMAT_INT, Scheme::int(element, group).with_scale_dtype(narrow_scales)),
            (CASTIRON_FORMAT_INT_WITH_ZERO_POINTS, Scheme::int_with_zero_points(element, group)),
            (CASTIRON_FORMAT_AFFINE, Scheme::affine(element, group)),
        ];
        let mut scheme = chosen("the scheme's format", self.format, &formats)?;
        if group != Group::Tensor && group != scheme.group() {
            return Err(invalid(format!("{scheme} has blocks of its own; leave the scheme's group zero")));
        }
        if self.amax_floor != 0.0 {
            scheme = scheme.with_floor(self.amax_floor);
        }
        let options = [
            (CASTIRON_SCHEME_SWIZZLED, Scheme::swizzled as fn(_) -> _),
            (CASTIRON_SCHEME_SWIZZLED_PER_MATRIX, Scheme::swizzled_per_matrix),
            (CASTIRON_SCHEME_LEAST_SQUARES, Scheme::with_least_squares),
            (CASTIRON_SCHEME_POWER_OF_TWO_SCALES, Scheme::with_power_of_two_scales),
        ];
        let given = options.into_iter().zip(flags(self.flags, options.map(|(flag, _)| flag))?);
        Ok(given.filter(|&(_, is_set)| is_set).fold(scheme, |scheme, ((_, with), _)| with(scheme)))
    }
}

/// The elements, the scales, and then those of the others that are given.
struct Operands {
    all: SmallVec<[Operand; 4]>,
    has_tensor_scale: bool,
    scheme: quant::Scheme,
}

impl Operands {
    /// # Safety
    /// The arguments must keep the header's conditions.
    unsafe fn of(scheme: *const Scheme, parts: *const Parts) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe {
            let (scheme, parts) = (required("scheme", scheme)?, required("parts", parts)?);
            let both = [Operand::required("elements", parts.elements)?, Operand::required("scales", parts.scales)?];
            let others = [("tensor_scale", parts.tensor_scale), ("zero_points", parts.zero_points)];
            let others = others.into_iter().filter_map(|(name, tensor)| Operand::optional(name, tensor));
            let scheme = scheme.checked(both[0].spec()?.dtype(), both[1].spec()?.dtype())?;
            Ok(Self {
                all: both.into_iter().chain(others).collect(),
                has_tensor_scale: !parts.tensor_scale.is_null(),
                scheme,
            })
        }
    }
}

fn about_tensor_scale(error: castiron::Error) -> Failure {
    Failure::from(error).about("tensor_scale")
}

/// Writes the shape of the scales, and of the zero points, for these elements, whose data may be NULL. `shape` needs room
/// for as many axes as the elements have, or for 5 if the scales are swizzled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_scale_shape(
    scheme: *const Scheme,
    elements: *const Description,
    ndim: *mut i32,
    shape: *mut i64,
) -> Status {
    // SAFETY: the caller keeps the header's conditions, and gives `shape` the room.
    guarded(|| unsafe {
        let (scheme, elements) = (required("scheme", scheme)?, Operand::required("elements", elements)?.spec()?);
        if ndim.is_null() || shape.is_null() {
            return Err(invalid("ndim or shape is NULL"));
        }
        let lens: Vec<_> = elements.dims().iter().map(|dim| dim.max()).collect();
        let lens = scheme.checked(elements.dtype(), DType::F32)?.scale_shape(&lens)?;
        lens.iter().enumerate().for_each(|(axis, &len)| shape.add(axis).write(len as i64));
        ndim.write(lens.len() as i32);
        Ok(())
    })
}

/// Finds the scales and casts the elements. `CASTIRON_FORMAT_AFFINE` reads its scales and zero points instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_quantize(
    source: *const Description,
    scheme: *const Scheme,
    parts: *const Parts,
    stream: CUstream,
) -> Status {
    guarded(|| {
        // SAFETY: the caller keeps the header's conditions.
        let (source, parts) = unsafe { (Operand::required("source", source)?, Operands::of(scheme, parts)?) };
        // SAFETY: the device ends with the call.
        let device = unsafe { parts.all[0].device(stream) }?;
        // SAFETY: no view is used unless all are apart.
        let (input, views) = unsafe { (source.view(&device)?, parts.all.iter().map(|part| part.view_mut(&device))) };
        let views = views.collect::<Result<SmallVec<[TensorViewMut<'_, Dyn>; 4]>>>()?;
        let name = |index: usize| index.checked_sub(1).map_or(source, |part| parts.all[part]).name;
        check_apart(slice::from_ref(&input), &views, name)?;

        let mut views = views.into_iter();
        let mut next = || views.next();
        let mut lent = PartsMut::new(next().expect("it is required"), next().expect("it is required"));
        if let Some(scale) = parts.has_tensor_scale.then(&mut next).flatten() {
            lent = lent.with_tensor_scale(scale.typed().map_err(about_tensor_scale)?);
        }
        let lent = next().into_iter().fold(lent, PartsMut::with_zero_points);
        Ok(input.quantize_into(&mut QuantizedMut::from_parts(parts.scheme, lent)?)?)
    })
}

/// Computes (element - zero point) * scale * tensor scale in f32, and casts that to the destination's type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn castiron_dequantize(
    parts: *const Parts,
    scheme: *const Scheme,
    destination: *const Description,
    stream: CUstream,
) -> Status {
    guarded(|| {
        // SAFETY: the caller keeps the header's conditions.
        let (parts, destination) =
            unsafe { (Operands::of(scheme, parts)?, Operand::required("destination", destination)?) };
        // SAFETY: the device ends with the call.
        let device = unsafe { destination.device(stream) }?;
        // SAFETY: no view is used unless the destination is apart from the rest.
        let (views, mut output) =
            unsafe { (parts.all.iter().map(|part| part.view(&device)), destination.view_mut(&device)?) };
        let views = views.collect::<Result<SmallVec<[TensorView<'_, Dyn>; 4]>>>()?;
        check_apart(&views, slice::from_ref(&output), |index| parts.all.get(index).unwrap_or(&destination).name)?;

        let (tensor_scale, zero_points) = views[2..].split_at(parts.has_tensor_scale.into());
        let mut read = quant::Parts::new(views[0].clone(), views[1].clone());
        read.tensor_scale = tensor_scale.first().map(|scale| scale.typed()).transpose().map_err(about_tensor_scale)?;
        read.zero_points = zero_points.first().cloned();
        Ok(Quantized::from_parts(parts.scheme, read)?.dequantize_into(&mut output)?)
    })
}
