//! Quantised values as some of the outputs of a pass or a program.

use super::dequantize::by_group;
use super::quantized::check_single;
use super::recipe::{Encoding, encode_affine};
use super::scheme::{Family, Scheme};
use super::target::{Lent, Target};
use super::task::Task;
use crate::error::Result;
use crate::expr::{Expr, Fit, Pass, Swizzler};
use crate::layout::{MAX_RANK, shape_error};
use crate::program::Placement;
use crate::tensor::kind::Kind;
use crate::tensor::{Dyn, TensorView, TensorViewMut};
use std::sync::Arc;

impl<'a> Pass<'a> {
    /// Quantises a result of the destination's shape, as [`Expr::quantize_into`] does.
    ///
    /// A scheme that [needs the peak](Scheme::needs_peak) takes more launches, and scratch memory.
    pub fn quantize<T: Kind>(&mut self, destination: &'a mut impl Target, value: impl Into<Expr<'a, T>>) {
        let added = destination.lend().and_then(|lent| self.add_parts(lent, value.into().into_dyn(), None));
        added.unwrap_or_else(|error| self.fail(error));
    }

    /// [`quantize`](Self::quantize) in the manner of [`Expr::quantize_with_peak`].
    pub fn quantize_with_peak<T: Kind>(
        &mut self,
        destination: &'a mut impl Target,
        value: impl Into<Expr<'a, T>>,
        peak: &TensorView<'a, f32>,
    ) {
        let added = destination.lend().and_then(|lent| {
            lent.scheme.check_needs_peak()?;
            check_single("use a peak of", &peak.raw)?;
            self.add_parts(lent, value.into().into_dyn(), Some(peak))
        });
        added.unwrap_or_else(|error| self.fail(error));
    }

    pub(super) fn add_parts(
        &mut self,
        lent: Lent<'a>,
        x: Expr<'a, Dyn>,
        peak: Option<&TensorView<'a, f32>>,
    ) -> Result<()> {
        let (scheme, shape) = (lent.scheme, lent.shape());
        let parts = match &lent.given[..] {
            [] => Task::Encode(scheme).expressions(&x.cast(), shape, peak)?.split_off(1),
            [scales, zero_points @ ..] => vec![affine_elements(x, scheme, shape, scales, zero_points.first())],
        };
        let Lent { raws, swizzled, needs_clearing, .. } = lent;
        let swizzler = swizzled.is_some().then(|| Arc::new(scheme) as Arc<dyn Swizzler>);
        let mut fits =
            [Fit { is_exact: true, ..Fit::default() }, Fit { is_exact: false, swizzled, swizzler, needs_clearing }]
                .into_iter();
        for (raw, part) in raws.into_iter().zip(parts) {
            // SAFETY: the part is lent for writing for `'a`.
            self.write_fitted(unsafe { TensorViewMut::from_raw(raw) }, part, fits.next().unwrap_or_default());
        }
        Ok(())
    }
}

fn affine_elements<'a>(
    x: Expr<'a, Dyn>,
    scheme: Scheme,
    shape: &[usize],
    scales: &TensorView<'a, Dyn>,
    zero_points: Option<&TensorView<'a, Dyn>>,
) -> Expr<'a, Dyn> {
    if shape.contains(&0) {
        return x.cast_to(scheme.element(), crate::Mode::new());
    }
    let repeated = |part| by_group(scheme, shape, part);
    encode_affine(x, repeated(scales), zero_points.map(repeated), scheme.element())
}

impl Swizzler for Scheme {
    fn stored_shape(&self, elements: &[usize]) -> Result<Vec<usize>> {
        self.scale_shape(elements)
    }

    fn placement(&self, elements: &[usize], scales: &Placement) -> Result<Placement> {
        Ok(self.swizzled_within(elements, scales.dtype, &scales.layout)?.unwrap_or_else(|| scales.clone()))
    }
}

impl<'a, T: Kind> Expr<'a, T> {
    /// The parts of [`quantize`](Self::quantize) as expressions, for a [`Program`](crate::Program) or to
    /// [put](Pass::put) into some rows: the elements, the scales, and any tensor scale or zero points.
    ///
    /// `rank` is that of this expression, and of every part. Swizzled scales need [`Pass::quantize`].
    ///
    /// ```
    /// # use castiron::{Tensor, quant::Scheme};
    /// let parts = Tensor::from_vec(vec![1.0f32, 2.0, 12.0, -12.0], [4])?.lazy().encode(Scheme::MXFP4, 1)?;
    /// assert_eq!(parts[1].eval()?.to_bytes()?, [128]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn encode(&self, scheme: Scheme, rank: usize) -> Result<Vec<Expr<'a, Dyn>>> {
        scheme.check_finds_scales()?;
        if scheme.padding.is_some() {
            return Err(scheme.refusal("an expression has no swizzle; use `quantize_into` or `Pass::quantize`"));
        }
        let shape = [1; MAX_RANK]
            .get(..rank)
            .ok_or_else(|| shape_error("quantise", &[], format!("it cannot have {rank} axes")))?;
        Ok(Task::Encode(scheme).expressions(&self.cast(), shape, None)?.split_off(1))
    }

    /// The elements of [`quantize_affine`](Self::quantize_affine) as an expression.
    pub fn encode_affine(
        &self,
        scheme: Scheme,
        scales: &TensorView<'a, Dyn>,
        zero_points: Option<&TensorView<'a, Dyn>>,
    ) -> Result<Expr<'a, Dyn>> {
        if scheme.family != Family::Affine {
            return Err(scheme.refusal("it finds its own scales; use `quantize`"));
        }
        let shape = self.flatten()?.shape()?;
        scheme.check_by_group(&shape, scales, zero_points)?;
        Ok(affine_elements(self.clone().into_dyn(), scheme, &shape, scales, zero_points))
    }
}

impl<'a> Expr<'a, f32> {
    /// The values that the parts from [`encode`](Self::encode) stand for: a quantiser's rounding, with nothing stored.
    ///
    /// ```
    /// # use castiron::{Expr, Tensor, quant::Scheme};
    /// let parts = Tensor::from_vec(vec![1.1f32, 12.0], [2])?.lazy().encode(Scheme::MXFP4, 1)?;
    /// assert_eq!(Expr::decode(Scheme::MXFP4, &parts)?.eval()?.to_vec()?, [1.0, 12.0]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn decode(scheme: Scheme, parts: &[Expr<'a, Dyn>]) -> Result<Self> {
        let (elements, scales, tensor_scale, zero_points) = match (parts, scheme.family) {
            ([elements, scales, third], Family::Nvfp4) => (elements, scales, Some(third.typed()), None),
            ([elements, scales, third], Family::Asymmetric) => (elements, scales, None, Some(third.clone())),
            ([elements, scales], Family::Mx(_) | Family::Fp8 | Family::Symmetric { .. }) => {
                (elements, scales, None, None)
            }
            _ => return Err(scheme.refusal(format!("`encode` does not give {} parts for it", parts.len()))),
        };
        Ok(Encoding { elements: elements.clone(), scales: scales.clone(), tensor_scale, zero_points }.decode())
    }
}
