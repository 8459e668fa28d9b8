//! The AdamW optimiser.

use super::{refused, widen, widen_like};
use crate::traits::Float;
use crate::{Dyn, Expr, Mode};

/// Each step rounds three tensors, and each of those has 2^40 positions of the random sequence to itself.
const NOISE_SHIFT: u64 = 40;

/// One step of AdamW, by PyTorch's formula.
///
/// What changes from step to step is an expression: a value, or a tensor of rank 0, which a CUDA graph reads anew at
/// each replay.
///
/// ```
/// # use castiron::{Tensor, nn::AdamW};
/// let [w, m, v, gradient] = [1.0f32, 0.0, 0.0, 4.0].map(|value| Tensor::from_vec(vec![value], [1]).unwrap());
/// let adamw = AdamW { weight_decay: 0.0, ..AdamW::new(0.25, 1) };
/// let (w, m, v) = castiron::eval_all(adamw.apply((&w, &m, &v), &gradient))?;
/// assert!((w.to_vec()?[0] - 0.75).abs() < 1e-6);
/// # Ok::<(), castiron::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct AdamW<'a> {
    /// The learning rate of this step.
    pub learning_rate: Expr<'a, f32>,
    /// The number of this step, from 1. A step that is skipped should not count.
    pub step: Expr<'a, u64>,
    /// How much of the mean and of the variance a step keeps: at least 0, and below 1.
    pub betas: [f64; 2],
    /// Added to the root of the variance.
    pub eps: f64,
    /// Times the learning rate, the part of each weight that a step takes away.
    pub weight_decay: f64,
    /// Multiplies the gradient: a [`clip_factor`], the inverse of a loss scale, or their product.
    pub gradient_scale: Option<Expr<'a, f32>>,
    /// Where it is true, the weight and both moments keep their bits.
    pub skip: Option<Expr<'a, bool>>,
    /// How the three results go back to 16 bits. [`Mode::stochastic`] keeps the updates that rounding to nearest would
    /// lose. Each step draws new noise from the one seed; give each tensor or list an offset of its own,
    /// below 2^40.
    pub rounding: Mode,
}

impl<'a> AdamW<'a> {
    /// With PyTorch's defaults: betas of 0.9 and 0.999, an `eps` of 10^−8 and a weight decay of 0.01.
    pub fn new(learning_rate: impl Into<Expr<'a, f32>>, step: impl Into<Expr<'a, u64>>) -> Self {
        Self {
            learning_rate: learning_rate.into(),
            step: step.into(),
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: 0.01,
            gradient_scale: None,
            skip: None,
            rounding: Mode::new(),
        }
    }

    /// The new weight, mean and variance. Each is rounded once, and the weight is made from the unrounded moments.
    pub fn apply<W: Float, M: Float, V: Float, G: Float>(
        &self,
        (weight, mean, variance): (impl Into<Expr<'a, W>>, impl Into<Expr<'a, M>>, impl Into<Expr<'a, V>>),
        gradient: impl Into<Expr<'a, G>>,
    ) -> (Expr<'a, W>, Expr<'a, M>, Expr<'a, V>) {
        let (weight, mean, variance, [beta1, beta2]) = (weight.into(), mean.into(), variance.into(), self.betas);
        let w = self.checked(widen(&weight));
        let (m, v, g) =
            (widen_like(mean.clone(), &w), widen_like(variance.clone(), &w), widen_like(gradient.into(), &w));
        let g = self.gradient_scale.as_ref().map_or(g.clone(), |scale| g * scale.cast_like(&w));
        let (rate, step) = (self.learning_rate.cast_like(&w), self.step.cast_like(&w));

        let m = (&g - &m).mul_add(1.0 - beta1, m);
        let v = (&g * (1.0 - beta2)).mul_add(g, v * beta2);
        let direction = &m / v.sqrt().mul_add(bias_correction(beta2, &step).sqrt(), self.eps);
        let w = direction.mul_add(-&rate * bias_correction(beta1, &step), w * (rate * -self.weight_decay + 1.0));
        (self.stored(&w, weight, 0), self.stored(&m, mean, 1), self.stored(&v, variance, 2))
    }

    fn stored<T: Float>(&self, new: &Expr<'a, Dyn>, old: Expr<'a, T>, which: u64) -> Expr<'a, T> {
        let new = new.cast_like_with(&old, self.rounding, (&self.step * 3 + which) << NOISE_SHIFT);
        self.skip.as_ref().map_or(new.clone(), |skip| skip.select(old, new))
    }

    fn checked(&self, weight: Expr<'a, Dyn>) -> Expr<'a, Dyn> {
        let Self { betas, eps, weight_decay, .. } = *self;
        let [eps_fits, decay_fits] = [eps, weight_decay].map(|value| (0.0..f64::INFINITY).contains(&value));
        if betas.iter().all(|beta| (0.0..1.0).contains(beta)) && eps_fits && decay_fits {
            return weight;
        }
        let needs = "AdamW needs betas in 0..1, and a finite eps and weight decay of at least 0";
        refused(weight.dtype(), format!("{needs}, but has {betas:?}, {eps} and {weight_decay}"))
    }
}

/// `1 / (1 − beta^step)`, by way of `tanh`: that does not cancel, and unlike `pow` has the same bits on every device.
fn bias_correction<'a>(beta: f64, step: &Expr<'a, Dyn>) -> Expr<'a, Dyn> {
    (step * (libm::log(beta) / -2.0)).tanh().recip().mul_add(0.5, 0.5)
}

/// What `torch.nn.utils.clip_grad_norm_` multiplies the gradients by, given their norm: `min(1, most / (norm + 10^−6))`.
pub fn clip_factor<'a>(norm: impl Into<Expr<'a, f32>>, most: f32) -> Expr<'a, f32> {
    (most / (norm.into() + 1e-6)).minimum(1.0)
}
