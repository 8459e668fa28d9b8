//! The quantising methods of tensors and expressions.

use super::quantized::{Parts, Quantized, allocate, check_destination, check_dtype, check_single};
use super::scheme::{Family, Group, Scheme};
use super::target::{Lent, Target};
use super::task::Task;
use crate::error::Result;
use crate::expr::{Expr, Pass};
use crate::layout::shape_error;
use crate::tensor::kind::Kind;
use crate::tensor::{Device, Dyn, Operand, TensorView, TensorViewMut};

impl<T: Kind> TensorView<'_, T> {
    /// Finds the scales and casts the elements, into new tensors on the same device. See [`quant`](crate::quant).
    pub fn quantize(&self, scheme: Scheme) -> Result<Quantized<'static>> {
        self.lazy().quantize(scheme)
    }

    /// See [`Expr::quantize_into`].
    pub fn quantize_into(&self, destination: &mut impl Target) -> Result<()> {
        self.lazy().quantize_into(destination)
    }
}

impl<T: Kind> Expr<'_, T> {
    /// Evaluates, casts to `f32` and quantises, with no temporary tensor.
    ///
    /// A group that holds a NaN or an infinity gets a NaN scale and zero elements.
    pub fn quantize(&self, scheme: Scheme) -> Result<Quantized<'static>> {
        self.quantize_anew(scheme, None)
    }

    /// [`quantize`](Self::quantize) into an existing value of the same shape, by its scheme. An affine one keeps its
    /// scales and zero points.
    ///
    /// It allocates no device memory and waits for nothing, so a CUDA graph can capture it. It fails while another
    /// tensor shares one of the destination's buffers. For buffers of your own, see [`QuantizedMut`](super::QuantizedMut).
    pub fn quantize_into(&self, destination: &mut impl Target) -> Result<()> {
        let lent = destination.lend()?;
        if lent.scheme.family != Family::Affine {
            return write_scaled(&self.cast(), None, lent);
        }
        let mut pass = Pass::new();
        pass.add_parts(lent, self.clone().into_dyn(), None)?;
        pass.run()
    }

    /// ONNX's `QuantizeLinear`: `round(x / scale) + zero point`, with ties to even, saturating. NaN gives 0.
    ///
    /// The division is in the scales' type if this expression has it too, and otherwise in `f32`.
    ///
    /// ```
    /// # use castiron::{DType, Tensor, quant::{Group, Scheme}};
    /// let x = Tensor::from_vec(vec![-1.0f32, 0.25, 900.0], [3])?;
    /// let (scale, zero) = (Tensor::from_vec(vec![0.5f32], [])?, Tensor::from_vec(vec![128u8], [])?.into_dyn());
    /// let q = x.lazy().quantize_affine(Scheme::affine(DType::U8, Group::Tensor), &scale, Some(&zero))?;
    /// assert_eq!(q.elements().to_bytes()?, [126, 128, 255]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn quantize_affine<'s>(
        &self,
        scheme: Scheme,
        scales: &TensorView<'s, impl Kind>,
        zero_points: Option<&TensorView<'s, Dyn>>,
    ) -> Result<Quantized<'s>> {
        if scheme.family != Family::Affine {
            return Err(scheme.refusal("it finds its own scales; use `quantize`"));
        }
        let elements = allocate::<Dyn>(scales.device(), scheme.element(), &self.flatten()?.shape()?)?;
        let parts = Parts { zero_points: zero_points.cloned(), ..Parts::new(elements, scales.clone()) };
        let mut result = Quantized::from_parts(scheme, parts)?;
        self.quantize_into(&mut result).map(|()| result)
    }

    /// Raises the one element of `peak` to the largest magnitude, for a scheme that [needs it](Scheme::needs_peak).
    /// NVFP4 passes over NaN and the infinities. For fp8 they count, and NaN is the largest.
    ///
    /// With [`quantize_with_peak`](Self::quantize_with_peak), this quantises a tensor in pieces.
    ///
    /// ```
    /// # use castiron::{Tensor, quant::Scheme};
    /// let pieces = [Tensor::from_vec(vec![1.0f32; 16], [1, 16])?, Tensor::from_vec(vec![-21.0f32; 16], [1, 16])?];
    /// let mut peak = Tensor::from_vec(vec![0.0f32], [])?;
    /// for piece in &pieces {
    ///     piece.lazy().record_peak(Scheme::NVFP4, &mut peak.view_mut()?)?;
    /// }
    /// let first = pieces[0].lazy().quantize_with_peak(Scheme::NVFP4, &peak)?;
    /// assert_eq!(first.tensor_scale().unwrap().to_vec()?, [21.0 / 2688.0]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn record_peak(&self, scheme: Scheme, peak: &mut TensorViewMut<'_, f32>) -> Result<()> {
        scheme.check_needs_peak()?;
        check_single("use a peak of", &peak.raw)?;
        let x = self.cast();
        // SAFETY: a mutable view is exclusive, and this one is borrowed mutably.
        unsafe { Task::Peak(scheme).write(&x, x.flatten()?, None, &[(&peak.raw).into()]) }
    }

    /// [`quantize`](Self::quantize) in one pass, as part of a tensor whose largest magnitude is the one element of `peak`.
    /// Greater values saturate.
    pub fn quantize_with_peak(&self, scheme: Scheme, peak: &TensorView<'_, f32>) -> Result<Quantized<'static>> {
        self.quantize_anew(scheme, Some(peak))
    }

    /// [`quantize_with_peak`](Self::quantize_with_peak) in the manner of [`quantize_into`](Self::quantize_into).
    pub fn quantize_with_peak_into(&self, peak: &TensorView<'_, f32>, destination: &mut impl Target) -> Result<()> {
        write_scaled(&self.cast(), Some(peak), destination.lend()?)
    }

    /// The cast of fp8 training with delayed scaling. From one read, it:
    ///
    /// - writes `x × multiplier` to `destination`, which is of an fp8 type, saturating;
    /// - writes the same to `transposed`, whose last two axes are swapped;
    /// - raises `peak` to the largest magnitude of `x`. NaN is the largest.
    ///
    /// `multiplier` and `peak` have one element each. A CUDA graph can capture the call.
    ///
    /// ```
    /// # use castiron::{F8E4M3, Tensor};
    /// let x = Tensor::from_vec(vec![1.0f32, -3.0, 0.5, 2.0], [2, 2])?;
    /// let (multiplier, mut peak) = (Tensor::from_vec(vec![64.0f32], [])?, Tensor::from_vec(vec![0.0f32], [])?);
    /// let (mut y, mut yt) = (x.cast::<F8E4M3>()?, x.cast::<F8E4M3>()?);
    /// x.lazy().cast_scaled_into(&multiplier, &mut peak.view_mut()?, &mut y.view_mut()?, Some(&mut yt.view_mut()?))?;
    /// assert_eq!(yt.cast::<f32>()?.to_vec()?, [64.0, 32.0, -192.0, 128.0]);
    /// assert_eq!(peak.to_vec()?, [3.0]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn cast_scaled_into<D: Kind>(
        &self,
        multiplier: &TensorView<'_, f32>,
        peak: &mut TensorViewMut<'_, f32>,
        destination: &mut TensorViewMut<'_, D>,
        transposed: Option<&mut TensorViewMut<'_, D>>,
    ) -> Result<()> {
        let (element, shape) = (destination.dtype(), destination.shape());
        Scheme::fp8(element, Group::Tensor).check()?;
        check_single("use a multiplier of", &multiplier.raw)?;
        check_single("use a peak of", &peak.raw)?;
        let turn_back = |transposed: &mut TensorViewMut<'_, D>| {
            check_dtype(element, transposed.dtype())?;
            let too_flat = || shape_error("transpose", shape, "it has fewer than two axes");
            let rows = shape.len().checked_sub(2).ok_or_else(too_flat)?;
            check_destination(destination.raw.layout.transpose(rows, rows + 1)?.shape(), transposed.shape())?;
            transposed.raw.layout.transpose(rows, rows + 1)
        };
        let transposed =
            transposed.map(|view| turn_back(view).map(|layout| view.raw.with_layout(layout))).transpose()?;
        let x = self.cast();
        let source = x.flatten()?;
        check_destination(&source.shape()?, shape)?;
        let outputs: Vec<_> =
            [&destination.raw].into_iter().chain(&transposed).chain([&peak.raw]).map(Operand::from).collect();
        // SAFETY: mutable views are exclusive, and these are borrowed mutably. The copies have the element type.
        unsafe { Task::Delayed { element, copies: outputs.len() - 1 }.write(&x, source, Some(multiplier), &outputs) }
    }

    fn quantize_anew(&self, scheme: Scheme, peak: Option<&TensorView<'_, f32>>) -> Result<Quantized<'static>> {
        scheme.check_finds_scales()?;
        let flattened = self.flatten()?;
        let device = flattened.tensors.first().map_or_else(Device::cpu, |tensor| tensor.raw.device.clone());
        let mut result = Quantized::allocate(scheme, &flattened.shape()?, &device)?;
        write_scaled(&self.cast(), peak, result.lend()?).map(|()| result)
    }
}

fn write_scaled(x: &Expr<'_, f32>, given_peak: Option<&TensorView<'_, f32>>, lent: Lent<'_>) -> Result<()> {
    let Lent { scheme, raws, swizzled, needs_clearing, peak, .. } = lent;
    let (device, shape) = (&raws[0].device, raws[0].layout.shape());
    scheme.check_finds_scales()?;
    if let Some(peak) = given_peak {
        scheme.check_needs_peak()?;
        check_single("use a peak of", &peak.raw)?;
    }
    let source = x.flatten()?;
    check_destination(&source.shape()?, shape)?;
    let sources = source.tensors.iter().map(|tensor| tensor.raw).chain(given_peak.map(|peak| &peak.raw));
    sources.into_iter().try_for_each(|raw| device.check_same(&raw.device))?;

    let mut outputs: Vec<_> = raws.iter().map(Operand::from).collect();
    outputs[1].swizzled = swizzled.as_ref();

    let mut own_peak = peak.filter(|_| given_peak.is_none()).map(TensorView::view_mut).transpose()?;
    if let Some(peak) = &mut own_peak {
        // SAFETY: a mutable view is exclusive.
        unsafe { peak.raw.clear()? };
        x.record_peak(scheme, peak)?;
    }
    let own_peak = own_peak.as_ref().map(TensorViewMut::view);
    // SAFETY: mutable views are exclusive, and the parts' types and shapes were checked when they were put together.
    unsafe {
        if needs_clearing {
            raws[1].clear()?;
        }
        Task::Encode(scheme).write(x, source, given_peak.or(own_peak.as_ref()), &outputs)
    }
}
