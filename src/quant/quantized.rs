//! Elements with their scales.

use super::scheme::{Family, Group, Scheme};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::{Layout, shape_error};
use crate::tensor::kind::Kind;
use crate::tensor::{Device, Dyn, Raw, Tensor, TensorView};

/// The tensors that make up a [`Quantized`], in any layout.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parts<'a> {
    /// Of the scheme's element type, in the shape of the original tensor.
    pub elements: TensorView<'a, Dyn>,
    /// In the shape of [`Scheme::scale_shape`]. Dequantising multiplies by them.
    pub scales: TensorView<'a, Dyn>,
    /// NVFP4's one scale for the whole tensor. Dequantising multiplies by it too.
    pub tensor_scale: Option<TensorView<'a, f32>>,
    /// Of the elements' type and the scales' shape. For an affine scheme, `None` means zeros.
    pub zero_points: Option<TensorView<'a, Dyn>>,
}

impl<'a> Parts<'a> {
    /// The two parts that every scheme has.
    pub fn new(elements: TensorView<'a, impl Kind>, scales: TensorView<'a, impl Kind>) -> Self {
        Self { elements: elements.into_dyn(), scales: scales.into_dyn(), tensor_scale: None, zero_points: None }
    }

    /// Adds NVFP4's tensor scale.
    #[must_use]
    pub fn with_tensor_scale(self, tensor_scale: TensorView<'a, f32>) -> Self {
        Self { tensor_scale: Some(tensor_scale), ..self }
    }

    /// Adds the zero points.
    #[must_use]
    pub fn with_zero_points(self, zero_points: TensorView<'a, impl Kind>) -> Self {
        Self { zero_points: Some(zero_points.into_dyn()), ..self }
    }
}

/// A quantised tensor: elements, scales and their scheme, on one device. Clones share the buffers.
///
/// What the quantisers allocate is row-major, with 4-bit elements two to a byte and 6-bit ones one to a byte.
///
/// ```
/// # use castiron::{DType, DynTensor, quant::{Parts, Quantized, Scheme}};
/// let elements = DynTensor::from_bytes(DType::F4E2M1, &[0x21, 0xf7], [4])?;
/// let scales = DynTensor::from_bytes(DType::F8E8M0, &[128], [1])?;
/// let q = Quantized::from_parts(Scheme::MXFP4, Parts::new(elements, scales))?;
/// assert_eq!(q.dequantize::<f32>()?.to_vec()?, [1.0, 2.0, 12.0, -12.0]);
/// # Ok::<(), castiron::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Quantized<'a> {
    scheme: Scheme,
    pub(super) parts: Parts<'a>,
    /// Where a scheme that needs the tensor's peak keeps it between its two passes.
    pub(super) peak: Option<Tensor<f32>>,
    /// It began as [`Quantized::zeros`]. So the padding of swizzled scales is zero, and an affine scheme has no scales.
    pub(super) is_blank: bool,
}

impl Quantized<'static> {
    /// All zeros, as a destination for [`quantize_into`](crate::Expr::quantize_into).
    /// An affine scheme's cannot be one, because it has no scales to divide by.
    pub fn zeros(scheme: Scheme, shape: impl AsRef<[usize]>, device: &Device) -> Result<Self> {
        let new = Self::allocate(scheme, shape.as_ref(), device)?;
        // SAFETY: the buffers are new.
        new.parts.raws().try_for_each(|raw| unsafe { raw.clear_buffer() })?;
        Ok(Self { is_blank: true, ..new })
    }

    /// With arbitrary contents.
    pub(super) fn allocate(scheme: Scheme, shape: &[usize], device: &Device) -> Result<Self> {
        let scale_shape = scheme.scale_shape(shape)?;
        let scales = allocate::<Dyn>(device, scheme.scale_dtype(), &scale_shape)?;
        let mut parts = Parts::new(allocate::<Dyn>(device, scheme.element(), shape)?, scales);
        parts.tensor_scale = (scheme.family == Family::Nvfp4).then(|| allocate(device, DType::F32, &[])).transpose()?;
        let zero_points =
            (scheme.family == Family::Asymmetric).then(|| allocate(device, scheme.element(), &scale_shape));
        Self::from_parts(scheme, Parts { zero_points: zero_points.transpose()?, ..parts })
    }
}

pub(super) fn allocate<T: Kind>(device: &Device, dtype: DType, shape: &[usize]) -> Result<Tensor<T>> {
    Raw::allocate(device, dtype, Layout::row_major(shape)?).map(Tensor::from_raw)
}

impl<'a> Quantized<'a> {
    /// Checks that the parts, from a checkpoint for example, fit the scheme and one another. Nothing is copied.
    ///
    /// A scale for the whole tensor may have any shape with one element.
    pub fn from_parts(scheme: Scheme, parts: Parts<'a>) -> Result<Self> {
        let device = parts.elements.device();
        parts.raws().try_for_each(|raw| device.check_same(&raw.device))?;
        scheme.check_by_group(parts.elements.shape(), &parts.scales, parts.zero_points.as_ref())?;
        check_dtype(scheme.element(), parts.elements.dtype())?;
        match (&parts.tensor_scale, scheme.family == Family::Nvfp4) {
            (Some(scale), true) => check_single("use a tensor scale of", &scale.raw)?,
            (None, true) => return Err(scheme.refusal("it needs a tensor scale; add one with `with_tensor_scale`")),
            (Some(_), false) => return Err(scheme.refusal("only NVFP4 has a tensor scale")),
            (None, false) => {}
        }
        let peak = scheme.needs_peak().then(|| allocate(device, DType::F32, &[])).transpose()?;
        Ok(Self { scheme, parts, peak, is_blank: false })
    }

    /// Gives up the tensors.
    pub fn into_parts(self) -> Parts<'a> {
        self.parts
    }

    /// The format.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The shape of the original tensor, and of the elements.
    pub fn shape(&self) -> &[usize] {
        self.parts.elements.shape()
    }

    /// Where all the parts are.
    pub fn device(&self) -> &Device {
        self.parts.elements.device()
    }

    /// See [`Parts::elements`].
    pub fn elements(&self) -> &TensorView<'a, Dyn> {
        &self.parts.elements
    }

    /// See [`Parts::scales`].
    pub fn scales(&self) -> &TensorView<'a, Dyn> {
        &self.parts.scales
    }

    /// See [`Parts::tensor_scale`].
    pub fn tensor_scale(&self) -> Option<&TensorView<'a, f32>> {
        self.parts.tensor_scale.as_ref()
    }

    /// See [`Parts::zero_points`].
    pub fn zero_points(&self) -> Option<&TensorView<'a, Dyn>> {
        self.parts.zero_points.as_ref()
    }

    /// The same value on `device`. Shares the buffers if they are already there.
    pub fn to_device(&self, device: &Device) -> Result<Quantized<'static>> {
        let parts = Parts {
            elements: self.elements().to_device(device)?,
            scales: self.scales().to_device(device)?,
            tensor_scale: self.tensor_scale().map(|scale| scale.to_device(device)).transpose()?,
            zero_points: self.zero_points().map(|points| points.to_device(device)).transpose()?,
        };
        Ok(Quantized { is_blank: self.is_blank, ..Quantized::from_parts(self.scheme, parts)? })
    }
}

impl Scheme {
    /// Checks the scales and the zero points of elements of this shape.
    pub(super) fn check_by_group(
        self,
        shape: &[usize],
        scales: &TensorView<'_, Dyn>,
        zero_points: Option<&TensorView<'_, Dyn>>,
    ) -> Result<()> {
        let wanted = self.scale_shape(shape)?;
        let check_shape = |action, part: &TensorView<'_, Dyn>| {
            if part.shape() == wanted || (self.group() == Group::Tensor && part.len() == 1) {
                return Ok(());
            }
            Err(shape_error(action, part.shape(), format!("{self} needs {wanted:?} for elements of shape {shape:?}")))
        };
        check_shape("use scales of", scales)?;
        let (widened, found) = (self.scale_dtype() == DType::F32, scales.dtype());
        if !(widened && found.is_float() && found.bits() < 32) {
            check_dtype(self.scale_dtype(), found)?;
        }
        match (zero_points, self.family) {
            (Some(zero_points), Family::Affine | Family::Asymmetric) => {
                check_dtype(self.element(), zero_points.dtype())?;
                check_shape("use zero points of", zero_points)
            }
            (Some(_), _) => Err(self.refusal("only affine schemes and `int_with_zero_points` have zero points")),
            (None, Family::Asymmetric) => Err(self.refusal("it needs zero points; add them with `with_zero_points`")),
            (None, _) => Ok(()),
        }
    }
}

impl<'a> Parts<'a> {
    fn raws(&self) -> impl Iterator<Item = &Raw<'a>> {
        let tensor_scale = self.tensor_scale.as_ref().map(|scale| &scale.raw);
        let others = [&self.elements, &self.scales].into_iter().chain(&self.zero_points);
        others.map(|part| &part.raw).chain(tensor_scale)
    }
}

pub(super) fn check_dtype(expected: DType, found: DType) -> Result<()> {
    if expected == found { Ok(()) } else { Err(Error::DTypeMismatch { expected, found }) }
}

pub(super) fn check_single(action: &'static str, raw: &Raw<'_>) -> Result<()> {
    if raw.layout.len() == 1 {
        Ok(())
    } else {
        Err(shape_error(action, raw.layout.shape(), "it must have one element"))
    }
}

pub(super) fn check_destination(result: &[usize], destination: &[usize]) -> Result<()> {
    if result == destination {
        return Ok(());
    }
    Err(shape_error("write to", destination, format!("the result has shape {result:?}")))
}
