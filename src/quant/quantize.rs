//! The quantising methods of tensors and expressions.

use super::elementwise::write_affine;
use super::quantized::{Parts, Quantized, allocate, check_destination, check_dtype};
use super::reduce::Operands;
use super::scheme::{Family, Group, Scheme};
use crate::backend::quant::{Recipe, Rule};
use crate::error::Result;
use crate::expr::Expr;
use crate::layout::shape_error;
use crate::tensor::kind::Kind;
use crate::tensor::{Device, Dyn, Pass, Raw, TensorView, TensorViewMut};

impl<T: Kind> TensorView<'_, T> {
    /// Finds the scales and casts the elements, into new tensors on the same device. See [`quant`](crate::quant).
    pub fn quantize(&self, scheme: Scheme) -> Result<Quantized<'static>> {
        self.lazy().quantize(scheme)
    }

    /// See [`Expr::quantize_into`].
    pub fn quantize_into(&self, destination: &mut Quantized<'_>) -> Result<()> {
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
    /// tensor shares one of the destination's buffers.
    pub fn quantize_into(&self, destination: &mut Quantized<'_>) -> Result<()> {
        let flattened = self.flatten()?;
        let (pass, scheme) = (flattened.pass()?, destination.scheme());
        if scheme.family != Family::Affine {
            return write_scaled(&pass, None, destination);
        }
        check_destination(&pass.shape, destination.shape())?;
        let Parts { elements, scales, zero_points, .. } = &mut destination.parts;
        let (elements, zero_points) = (elements.view_mut()?, zero_points.as_ref().map(|points| &points.raw));
        // SAFETY: a mutable view is exclusive, and the shapes of the parts were checked when they were put together.
        unsafe { write_affine(self.clone().into_dyn(), scheme, &scales.raw, zero_points, &elements.raw) }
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
        let elements = allocate::<Dyn>(scales.device(), scheme.element(), &self.flatten()?.pass()?.shape)?;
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
        let operands = Operands { result: Some(&peak.raw), ..Operands::default() };
        // SAFETY: a mutable view is exclusive, and this one is borrowed mutably.
        unsafe { operands.launch(&self.flatten()?.pass()?, scheme.peak_recipe()?, peak.device()) }
    }

    /// [`quantize`](Self::quantize) in one pass, as part of a tensor whose largest magnitude is the one element of `peak`.
    /// Greater values saturate.
    pub fn quantize_with_peak(&self, scheme: Scheme, peak: &TensorView<'_, f32>) -> Result<Quantized<'static>> {
        self.quantize_anew(scheme, Some(&peak.raw))
    }

    /// [`quantize_with_peak`](Self::quantize_with_peak) in the manner of [`quantize_into`](Self::quantize_into).
    pub fn quantize_with_peak_into(&self, peak: &TensorView<'_, f32>, destination: &mut Quantized<'_>) -> Result<()> {
        write_scaled(&self.flatten()?.pass()?, Some(&peak.raw), destination)
    }

    /// The cast of fp8 training with delayed scaling. From one read, it:
    ///
    /// - writes `x × multiplier` to `destination`, which is `f8e4m3` or `f8e5m2`, saturating;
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
        let mut axes = Vec::new();
        let mut turn_back = |transposed: &mut TensorViewMut<'_, D>| {
            check_dtype(element, transposed.dtype())?;
            let too_flat = || shape_error("transpose", shape, "it has fewer than two axes");
            let rows = shape.len().checked_sub(2).ok_or_else(too_flat)?;
            check_destination(destination.raw.layout.transpose(rows, rows + 1)?.shape(), transposed.shape())?;
            axes.extend([(rows + 1, 1), (rows, 1)]);
            transposed.raw.layout.transpose(rows, rows + 1)
        };
        let transposed =
            transposed.map(|view| turn_back(view).map(|layout| view.raw.with_layout(layout))).transpose()?;
        let operands = Operands {
            elements: Some(&destination.raw),
            transposed: transposed.as_ref(),
            given: Some(&multiplier.raw),
            result: Some(&peak.raw),
            axes: &axes,
            ..Operands::default()
        };
        let recipe = Recipe { rule: Rule::Multiply, element };
        // SAFETY: mutable views are exclusive, and these are borrowed mutably.
        unsafe { operands.launch(&self.flatten()?.pass()?, recipe, destination.device()) }
    }

    /// Compiles all that `device` needs to quantise this expression by this scheme, at any shape and layout.
    /// Per-tensor fp8 includes [`cast_scaled_into`](Self::cast_scaled_into).
    ///
    /// [`Expr::input`] can stand for each tensor, numbered in the order of first use.
    ///
    /// ```
    /// # use castiron::{Device, Expr, bf16, quant::Scheme};
    /// Expr::<bf16>::input(0).prepare_quantize(Scheme::MXFP8, &Device::auto())?;
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn prepare_quantize(&self, scheme: Scheme, device: &Device) -> Result<()> {
        let (quantizer, recipe, program) = (device.backend.quantizer()?, scheme.recipe()?, self.flatten()?.program);
        let peak = scheme.needs_peak().then(|| scheme.peak_recipe()).transpose()?;
        let delayed = (recipe.rule == Rule::TensorFp8).then_some(Recipe { rule: Rule::Multiply, ..recipe });
        [recipe]
            .into_iter()
            .chain(peak)
            .chain(delayed)
            .try_for_each(|recipe| quantizer.prepare(&program.lowered.kernel, recipe))
    }

    fn quantize_anew(&self, scheme: Scheme, peak: Option<&Raw<'_>>) -> Result<Quantized<'static>> {
        scheme.recipe()?;
        let flattened = self.flatten()?;
        let pass = flattened.pass()?;
        let mut result = Quantized::allocate(scheme, &pass.shape, pass.device().unwrap_or(&Device::cpu()))?;
        write_scaled(&pass, peak, &mut result).map(|()| result)
    }
}

fn write_scaled(pass: &Pass<'_>, given_peak: Option<&Raw<'_>>, destination: &mut Quantized<'_>) -> Result<()> {
    let (scheme, device) = (destination.scheme(), destination.device().clone());
    let (recipe, axes) = (scheme.recipe()?, scheme.grouped_axes(destination.shape())?);
    if given_peak.is_some() {
        scheme.peak_recipe()?;
    }
    let Quantized { parts: Parts { elements, scales, tensor_scale, .. }, peak, .. } = destination;
    check_dtype(scheme.scale_dtype(), scales.dtype())?;
    let (elements, scales) = (elements.view_mut()?, scales.view_mut()?);
    let tensor_scale = tensor_scale.as_mut().map(TensorView::view_mut).transpose()?;
    let own_peak = peak.as_mut().filter(|_| given_peak.is_none()).map(TensorView::view_mut).transpose()?;
    let (own_peak, has_groups) = (own_peak.as_ref().map(|peak| &peak.raw), recipe.rule.has_groups());
    let operands = Operands {
        elements: Some(&elements.raw),
        scales: has_groups.then_some(&scales.raw),
        transposed: None,
        given: given_peak.or(own_peak),
        result: if has_groups { tensor_scale.as_ref().map(|scale| &scale.raw) } else { Some(&scales.raw) },
        axes: &axes,
        is_swizzled: scheme.is_swizzled,
    };
    // SAFETY: mutable views are exclusive, and the parts' types and shapes were checked when they were put together.
    // The value's own peak is the whole of a buffer that it allocated.
    unsafe {
        if let Some(peak) = own_peak {
            operands.check(pass, &device)?;
            device.backend.quantizer()?.clear(peak.memory(), 0..size_of::<f32>())?;
            Operands { result: own_peak, ..Operands::default() }.launch(pass, scheme.peak_recipe()?, &device)?;
        }
        operands.launch(pass, recipe, &device)
    }
}
