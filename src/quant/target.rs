//! Quantised values that are lent for writing.

use super::quantized::{Parts, Quantized, check_dtype};
use super::scheme::{Family, Group, Scheme};
use super::task::as_single;
use crate::error::Result;
use crate::program::Placement;
use crate::tensor::kind::Kind;
use crate::tensor::{Dyn, Raw, Tensor, TensorView, TensorViewMut};

/// [`Parts`] that are lent for writing.
#[derive(Debug)]
pub struct PartsMut<'a>(Parts<'a>);

fn lent<'a, T: Kind>(view: TensorViewMut<'a, T>) -> TensorView<'a, T> {
    TensorView::from_raw(view.raw)
}

impl<'a> PartsMut<'a> {
    /// The two parts that every scheme has.
    pub fn new(elements: TensorViewMut<'a, impl Kind>, scales: TensorViewMut<'a, impl Kind>) -> Self {
        Self(Parts::new(lent(elements), lent(scales)))
    }

    /// Adds NVFP4's tensor scale.
    #[must_use]
    pub fn with_tensor_scale(self, tensor_scale: TensorViewMut<'a, f32>) -> Self {
        Self(self.0.with_tensor_scale(lent(tensor_scale)))
    }

    /// Adds the zero points.
    #[must_use]
    pub fn with_zero_points(self, zero_points: TensorViewMut<'a, impl Kind>) -> Self {
        Self(self.0.with_zero_points(lent(zero_points)))
    }
}

/// A [`Quantized`] in your own buffers, as a destination.
///
/// ```
/// # use castiron::{DType, Tensor, TensorViewMut, quant::{PartsMut, QuantizedMut, Scheme}};
/// let mut arena = [0u8; 3];
/// let (elements, scales) = TensorViewMut::from_slice(&mut arena, [3])?.split_at(0, 2)?;
/// let parts = PartsMut::new(elements.view_as(DType::F4E2M1, [4])?, scales.view_as(DType::F8E8M0, [1])?);
/// let x = Tensor::from_vec(vec![1.0f32, 2.0, 12.0, -12.0], [4])?;
/// x.quantize_into(&mut QuantizedMut::from_parts(Scheme::MXFP4, parts)?)?;
/// assert_eq!(arena, [0x21, 0xf7, 128]);
/// # Ok::<(), castiron::Error>(())
/// ```
#[derive(Debug)]
pub struct QuantizedMut<'a>(
    /// Nothing else uses the parts for `'a`, so no clone of them may outlive a borrow of this.
    Quantized<'a>,
);

impl<'a> QuantizedMut<'a> {
    /// As [`Quantized::from_parts`]. A scheme that [needs the peak](Scheme::needs_peak) allocates four bytes for it.
    pub fn from_parts(scheme: Scheme, parts: PartsMut<'a>) -> Result<Self> {
        Quantized::from_parts(scheme, parts.0).map(Self)
    }

    /// Lends the value for reading.
    pub fn view(&self) -> Quantized<'_> {
        let mut view = self.0.clone();
        view.peak = None;
        view
    }
}

/// The parts that a quantiser writes, which nothing else uses for `'a`.
pub struct Lent<'a> {
    pub(super) scheme: Scheme,
    /// The elements, the scales, and the tensor scale or the zero points. An affine scheme has only the elements.
    pub(super) raws: Vec<Raw<'a>>,
    /// What an affine scheme reads: its scales and zero points.
    pub(super) given: Vec<TensorView<'a, Dyn>>,
    /// Of the scales. See `Operand::swizzled`.
    pub(super) swizzled: Option<Placement>,
    /// The padding of swizzled scales may not be zero.
    pub(super) needs_clearing: bool,
    pub(super) peak: Option<&'a mut Tensor<f32>>,
}

/// A [`Quantized`] that has its buffers to itself, or a [`QuantizedMut`]. Sealed.
pub trait Target {
    #[doc(hidden)]
    fn lend(&mut self) -> Result<Lent<'_>>;
}

impl Target for QuantizedMut<'_> {
    fn lend(&mut self) -> Result<Lent<'_>> {
        Lent::new(&mut self.0)
    }
}

impl Target for Quantized<'_> {
    fn lend(&mut self) -> Result<Lent<'_>> {
        let is_affine = self.scheme().family == Family::Affine;
        let Parts { elements, scales, tensor_scale, zero_points } = &mut self.parts;
        let found = [scales].into_iter().chain(zero_points).filter(|_| !is_affine);
        found.chain([elements]).try_for_each(|part| part.view_mut().map(drop))?;
        tensor_scale.iter_mut().try_for_each(|part| part.view_mut().map(drop))?;
        Lent::new(self)
    }
}

impl<'a> Lent<'a> {
    /// Nothing else may use the parts that are written.
    fn new(quantized: &'a mut Quantized<'_>) -> Result<Self> {
        let scheme = quantized.scheme();
        let Quantized { parts, peak, is_blank, .. } = quantized;
        let (Parts { elements, scales, tensor_scale, zero_points }, peak) = (&*parts, peak.as_mut());
        let mut lent = Self {
            scheme,
            raws: vec![elements.raw.borrowed()],
            given: Vec::new(),
            swizzled: None,
            needs_clearing: false,
            peak,
        };
        if scheme.family == Family::Affine {
            if *is_blank {
                return Err(scheme.refusal(
                    "`Quantized::zeros` has no scales to divide by; give yours with `quantize_affine` or `from_parts`, \
                     or have them found by `Scheme::int` or `Scheme::int_with_zero_points`",
                ));
            }
            lent.given = [scales].into_iter().chain(zero_points).cloned().collect();
            return Ok(lent);
        }
        check_dtype(scheme.scale_dtype(), scales.dtype())?;
        let single = |raw: &'a Raw<'_>| as_single(&raw.borrowed(), elements.shape().len());
        let by_group =
            |raw: &'a Raw<'_>| if scheme.group() == Group::Tensor { single(raw) } else { Ok(raw.borrowed()) };
        lent.raws.push(by_group(&scales.raw)?);
        lent.raws.extend(tensor_scale.as_ref().map(|scale| single(&scale.raw)).transpose()?);
        lent.raws.extend(zero_points.as_ref().map(|points| by_group(&points.raw)).transpose()?);
        lent.raws.iter().try_for_each(|raw| raw.layout.check_writable())?;
        lent.swizzled = scheme.swizzled_placement(elements.shape(), &scales.raw)?;
        lent.needs_clearing =
            !*is_blank && lent.swizzled.as_ref().is_some_and(|plain| plain.layout.len() < scales.len());
        Ok(lent)
    }

    pub(super) fn shape(&self) -> &[usize] {
        self.raws[0].layout.shape()
    }
}
