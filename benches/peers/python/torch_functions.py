"""The work in plain PyTorch. Each function allocates its results, and returns first the one that is compared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from work import CLIP_BOUNDS, EPSILON, FUSED_LIMIT, FUSED_SCALE, LARGEST_FP8

FP8 = torch.float8_e4m3fn
RATE, BETAS, ADAM_EPSILON = 1e-3, (0.9, 0.999), 1e-8
ADAMW_RATE, ADAMW_STEP, WEIGHT_DECAY = 0.25, 10, 0.01


def silu_mul(a: Tensor, b: Tensor) -> Tensor:
    return functional.silu(a) * b


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[1:], weight[0], EPSILON)


def fp8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    multiplier = LARGEST_FP8 / x.abs().amax(-1, keepdim=True).float()
    return (x * multiplier).to(FP8, memory_format=torch.contiguous_format), multiplier.reciprocal()


def fp8_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    return fp8_rows(torch.unflatten(x, 1, (-1, 128)))


def mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = torch.unflatten(x, 1, (-1, 32))
    codes = ((blocks.abs().amax(-1, keepdim=True).float().view(torch.int32) >> 23) - 8).clamp(min=0)
    scaled = blocks * ((254 - codes) << 23).view(torch.float32)
    return scaled.clamp(-LARGEST_FP8, LARGEST_FP8).to(FP8), codes.to(torch.uint8)


def add_rms_norm_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    total = x + residual
    y = rms_norm(total, weight)
    scale = y.abs().amax(1, keepdim=True).float() / LARGEST_FP8
    return (y * scale.reciprocal()).to(FP8), total, scale


# Of inputs that have one shape. An input of one row comes repeated for each row.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "clip": lambda x: x.clamp(*CLIP_BOUNDS),
    "scale_clip_cast": lambda x: (x * FUSED_SCALE).clamp(-FUSED_LIMIT, FUSED_LIMIT).to(FP8),
    "add": lambda a, b: a + b,
    "div": lambda a, b: a / b,
    "mul_add": lambda a, b, c: a * b + c,
    "relu": lambda x: x.relu(),
    "exp": lambda x: x.exp(),
    "tanh": lambda x: x.tanh(),
    "sigmoid": lambda x: x.sigmoid(),
    "gelu": lambda x: functional.gelu(x),
    "geglu": lambda a, b: functional.gelu(a) * b,
    "silu_mul": silu_mul,
    "quantize_mx": mxfp8,
    "fp8_rows": fp8_rows,
    "fp8_blocks": fp8_blocks,
    "silu_mul_fp8_rows": lambda a, b: fp8_rows(silu_mul(a, b)),
    "silu_mul_fp8_blocks": lambda a, b: fp8_blocks(silu_mul(a, b)),
    "rms_norm": rms_norm,
    "add_rms_norm_fp8": add_rms_norm_fp8,
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, x.shape[1:], weight[0], bias[0], EPSILON),
    "softmax": lambda x: torch.softmax(x, 1),
    "row_sum": lambda x: x.sum(1),
    "column_sum": lambda x: x.sum(0),
    "tensor_norm": lambda x: torch.linalg.vector_norm(x),
}


def adam(gradient: Tensor, weight: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
    mean = mean * BETAS[0] + gradient * (1 - BETAS[0])
    variance = variance * BETAS[1] + gradient * gradient * (1 - BETAS[1])
    return weight - mean * RATE / (variance.sqrt() + ADAM_EPSILON), mean, variance


def normalize(images: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    return ((images.permute(0, 3, 1, 2) - mean) / deviation).to(torch.float16, memory_format=torch.contiguous_format)


def cast_and_transpose(x: Tensor, multiplier: Tensor, peak: Tensor) -> tuple[Tensor, ...]:
    y = (x.float() * multiplier).clamp(-LARGEST_FP8, LARGEST_FP8).to(FP8)
    return y, y.t().contiguous(), torch.maximum(peak, x.abs().amax())


def rope_in_place(positions: Tensor, cosines: Tensor, sines: Tensor, x: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cosines[positions], sines[positions]
    return x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))


def residual_norm_fp8(x: Tensor, weight: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    return fp8_rows(functional.rms_norm(residual.add_(x), weight.shape, weight, EPSILON))


def paged_fp8_cache(keys: Tensor, values: Tensor, slots: Tensor, multiplier: Tensor, *caches: Tensor) -> Tensor:
    for new, cache in zip((keys, values), caches, strict=True):
        cache[slots] = (new * multiplier).clamp(-LARGEST_FP8, LARGEST_FP8).to(FP8)
    return caches[0]


def moe_permute(x: Tensor, rows: Tensor) -> Tensor:
    permuted = x.new_empty(rows.numel(), x.shape[-1])
    permuted[rows] = x
    return permuted


def adamw(gradient: Tensor, weight: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    mean.lerp_(gradient, 1 - BETAS[0])
    variance.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
    root = (variance / (1 - BETAS[1] ** ADAMW_STEP)).sqrt() + ADAM_EPSILON
    return weight.mul_(1 - ADAMW_RATE * WEIGHT_DECAY).addcdiv_(mean, root, value=ADAMW_RATE / (BETAS[0] ** ADAMW_STEP - 1))


def norm_and_divisor(gradients: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The norm of all gradients, and what its clip divides them by."""
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)))
    most = 16 * sum(gradient.numel() for gradient in gradients) ** 0.5
    return norm, ((norm + 1e-6) / most).clamp(min=1)


def adamw_list(
    gradients: list[Tensor], weights: list[Tensor], means: list[Tensor], variances: list[Tensor]
) -> list[Tensor]:
    """For the compiler, which makes few kernels only of `_foreach` operations. It has no skip, and rounds to nearest."""
    clipped = torch._foreach_div(gradients, norm_and_divisor(gradients)[1])
    torch._foreach_lerp_(means, clipped, 1 - BETAS[0])
    torch._foreach_mul_(variances, BETAS[1])
    torch._foreach_addcmul_(variances, clipped, clipped, 1 - BETAS[1])
    roots = torch._foreach_sqrt(torch._foreach_div(variances, 1 - BETAS[1] ** ADAMW_STEP))
    torch._foreach_mul_(weights, 1 - ADAMW_RATE * WEIGHT_DECAY)
    rate = ADAMW_RATE / (BETAS[0] ** ADAMW_STEP - 1)
    torch._foreach_addcdiv_(weights, means, torch._foreach_add(roots, ADAM_EPSILON), rate)
    return weights


def fused_adamw(gradients: list[Tensor], *state: list[Tensor], is_clipped: bool) -> Callable[[], list[Tensor]]:
    """The call that `torch.optim.AdamW(fused=True)` makes, without its Python. It rounds to nearest."""
    weights, means, variances = state
    steps = [torch.tensor(float(ADAMW_STEP), device=weights[0].device)] * len(weights)
    settings: dict[str, Any] = {"lr": ADAMW_RATE, "beta1": BETAS[0], "beta2": BETAS[1], "eps": ADAM_EPSILON}
    settings |= {"weight_decay": WEIGHT_DECAY, "amsgrad": False, "maximize": False}

    def call() -> list[Tensor]:
        if is_clipped:
            norm, divisor = norm_and_divisor(gradients)
            settings.update(grad_scale=divisor, found_inf=(~norm.isfinite()).float())
        torch._fused_adamw_(weights, gradients, means, variances, [], steps, **settings)
        return weights

    return call


# Of a step's inputs, and then of the outputs that it updates.
STEPS: dict[str, Callable[..., Any]] = {
    "where": lambda mask, a, b: torch.where(mask, a, b),
    "adam": adam,
    "rope": lambda x, cosines, sines: (x * cosines + x.flip(2) * sines).to(x.dtype),
    "normalize": normalize,
    "cast_and_transpose": cast_and_transpose,
    "cross_entropy": lambda logits, targets: functional.cross_entropy(logits, targets[:, 0], reduction="none").float(),
    "rope_in_place": rope_in_place,
    "residual_norm_fp8": residual_norm_fp8,
    "embedding": lambda table, ids: functional.embedding(ids, table),
    "paged_fp8_cache": paged_fp8_cache,
    "moe_permute": moe_permute,
    "moe_combine": lambda y, rows, weights: (functional.embedding(rows, y) * weights).sum(1).to(y.dtype),
    "adamw": adamw,
    "adamw_list": adamw_list,
}
