"""Ready-made operations for neural networks. Each works on arrays and lists of them, and inside a fused function.

Libraries round at different points, so each function says where it does. `T(...)` is one rounding to the input's type,
and all else is calculated in `f32`, or in `f64` for `f64`. Weights and tables may be of any float type. On arrays, each
also takes `out`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from castiron._expr import Axes, Expr, expression, groups, mode, operand, optional
from castiron._fuse import fuse
from castiron._tape import Step

__all__ = [
    "AdamW",
    "clip_factor",
    "cross_entropy",
    "cross_entropy_gradient",
    "geglu",
    "geglu_tanh",
    "layer_norm",
    "llama_rms_norm",
    "log_softmax",
    "rms_norm",
    "rope",
    "softmax",
    "swiglu",
    "widen",
]


def _like_first(name: str, x: Expr, *others: Any) -> Expr:
    return Expr(Step(f"nn.{name}", [expression(x), *map(operand, others)]), x.dtype)


@fuse
def rms_norm(x: Expr, weight: Expr | float, eps: float) -> Expr:
    """RMSNorm over the last axis, as `torch.nn.functional.rms_norm` rounds: `T(x * rsqrt(mean(x * x) + eps) * weight)`."""
    return _like_first("rms_norm", x, weight, eps)


@fuse
def llama_rms_norm(x: Expr, weight: Expr | float, eps: float) -> Expr:
    """`rms_norm` that also rounds before the weight, as transformers' Llama does."""
    return _like_first("llama_rms_norm", x, weight, eps)


@fuse
def layer_norm(x: Expr, weight: Expr | float, bias: Expr | float, eps: float) -> Expr:
    """LayerNorm over the last axis, rounded once. For no bias, pass 0."""
    return _like_first("layer_norm", x, weight, bias, eps)


@fuse
def softmax(x: Expr, axis: Axes = -1) -> Expr:
    """`T(e * (1 / sum(e)))`, where `e = exp(x - max(x))`. Minus infinity masks an element."""
    return Expr(Step("nn.softmax", [expression(x), groups(axis)]), x.dtype)


@fuse
def log_softmax(x: Expr, axis: Axes = -1) -> Expr:
    """`T(s - log(sum(exp(s))))`, where `s = x - max(x)`."""
    return Expr(Step("nn.log_softmax", [expression(x), groups(axis)]), x.dtype)


@fuse
def cross_entropy(logits: Expr, targets: Expr) -> Expr:
    """Each row's loss, as `f32`. The classes are the last axis, where `targets` and the result have length 1.

    A negative target, such as PyTorch's -100, is ignored and gives 0.
    """
    return Expr(Step("nn.cross_entropy", [expression(logits), expression(targets)]), "f32")


@fuse
def cross_entropy_gradient(logits: Expr, targets: Expr, scale: Expr | float) -> Expr:
    """`T((softmax(logits) - one_hot(target)) * scale)`, and 0 in a row that is ignored."""
    return _like_first("cross_entropy_gradient", logits, targets, scale)


@fuse
def swiglu(gate: Expr, up: Expr) -> Expr:
    """`T(T(silu(gate)) * up)`, as `F.silu(gate) * up` rounds."""
    return _like_first("swiglu", gate, up)


@fuse
def geglu(gate: Expr, up: Expr) -> Expr:
    """`swiglu` with `gelu`."""
    return _like_first("geglu", gate, up)


@fuse
def geglu_tanh(gate: Expr, up: Expr) -> Expr:
    """`swiglu` with `gelu_tanh`, as in Gemma."""
    return _like_first("geglu_tanh", gate, up)


@fuse
def rope(point: tuple[Expr, Expr], cos: Expr, sin: Expr) -> tuple[Expr, Expr]:
    """Turns each point `(a, b)` by an angle: `(a * cos - b * sin, b * cos + a * sin)`.

    With tables of the input's type each product is rounded to it, as in transformers. Otherwise only the result is.
    """
    a, b = point
    step = Step("nn.rope", list(map(expression, (a, b, cos, sin))))
    return Expr(step, a.dtype, 0), Expr(step, b.dtype, 1)


@fuse
def widen(x: Expr) -> Expr:
    """The same values in the type that the operations here calculate in."""
    return Expr(Step("nn.widen", [expression(x)]), "f64" if x.dtype == "f64" else "f32")


@fuse
def clip_factor(norm: Expr, most: float) -> Expr:
    """What `torch.nn.utils.clip_grad_norm_` multiplies the gradients by, given their `f32` norm."""
    return _like_first("clip_factor", norm, most)


@fuse
def _adamw(state: tuple[Expr, Expr, Expr], gradient: Expr, numbers: Any, scale: Any, skip: Any, noise: Any) -> Any:
    weight, mean, variance = map(expression, state)
    arguments = [weight, mean, variance, expression(gradient), *map(operand, numbers), optional(scale), optional(skip)]
    step = Step("nn.adamw", [*arguments, *mode(None, None, *noise)])
    return Expr(step, weight.dtype, 0), Expr(step, mean.dtype, 1), Expr(step, variance.dtype, 2)


@dataclass(frozen=True, eq=False)
class AdamW:
    """One step of AdamW, by PyTorch's formula and with its defaults.

    `learning_rate` and `step`, which counts from 1, are numbers or arrays of rank 0, which each replay of a CUDA graph
    reads anew. So are `gradient_scale`, which multiplies the gradient, and `skip`, which keeps the state as it is.

    With a `seed`, 16-bit results are rounded stochastically, with new noise at each step. The tensors of a list get
    different noise; give separate calls an `offset` each, below 2**40.
    """

    learning_rate: Any
    step: Any
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    gradient_scale: Any = None
    skip: Any = None
    seed: int | None = None
    offset: int = 0

    def apply(self, state: tuple[Any, Any, Any], gradient: Any, *, out: Any = None) -> Any:
        """The new weight, mean and variance, from the old. `out=state` updates them in place."""
        first, second = self.betas
        numbers = self.learning_rate, self.step, first, second, self.eps, self.weight_decay
        return _adamw(
            tuple(state), gradient, numbers, self.gradient_scale, self.skip, (self.seed, self.offset), out=out
        )
