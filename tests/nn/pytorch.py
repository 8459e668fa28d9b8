"""Prints, as JSON, the inputs of each operation of `castiron::nn` and what PyTorch makes of them."""

import json
import sys
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

Case = tuple[str, list[Tensor], list[Tensor]]
EPS = 1e-5


def norms(dtype: torch.dtype) -> Iterator[Case]:
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ([2, 5, 300], [300], [300]))
    x[0, 0] *= 1e-3  # where eps matters
    yield "rms_norm", [x, weight], [functional.rms_norm(x, [300], weight, EPS)]
    yield "layer_norm", [x + 3, weight, bias], [functional.layer_norm(x + 3, [300], weight, bias, EPS)]
    if dtype != torch.float64:  # which transformers would calculate in float32
        llama = LlamaRMSNorm(300, EPS)
        llama.weight.data = weight
        yield "llama_rms_norm", [x, weight], [llama(x)]


def softmaxes(dtype: torch.dtype) -> Iterator[Case]:
    x = (torch.randn(12, 300) * 3 + 100).to(dtype)
    x[0, 7:] = -torch.inf
    # On the CPU, PyTorch rounds parts of a 16-bit log_softmax. Models widen their logits first.
    wide = x.to(torch.promote_types(dtype, torch.float32)).clone().requires_grad_()
    yield "softmax", [x], [x.softmax(-1), x.softmax(0)]
    yield "log_softmax", [x], [wide.log_softmax(-1).to(dtype)]
    targets = torch.tensor([3, -100, 0, 299, *range(50, 58)])
    losses = functional.cross_entropy(wide, targets, reduction="none")
    (gradient,) = torch.autograd.grad(losses.sum() * 64, wide)
    yield "cross_entropy", [x, targets[:, None]], [losses.float()[:, None], gradient.to(dtype)]


def gates(dtype: torch.dtype) -> Iterator[Case]:
    gate, up = torch.randn(2, 10, 300).to(dtype)
    yield "swiglu", [gate, up], [functional.silu(gate) * up]
    yield "geglu", [gate, up], [functional.gelu(gate) * up]
    yield "geglu_tanh", [gate, up], [functional.gelu(gate, approximate="tanh") * up]


def ropes(dtype: torch.dtype) -> Iterator[Case]:
    x, angles = torch.randn(1, 3, 10, 64).to(dtype), torch.rand(10, 32) * 7
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    turned, _ = apply_rotary_pos_emb(x, x, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))
    yield "rope_halves", [x, cos, sin], [turned]
    wide = torch.promote_types(dtype, torch.float32)
    points = torch.view_as_complex(torch.unflatten(x.to(wide), -1, (32, 2)))
    turned = torch.view_as_real(points * torch.complex(angles.cos().to(wide), angles.sin().to(wide)))
    yield "rope_pairs", [x, angles.cos(), angles.sin()], [turned.flatten(-2).to(dtype)]


def adamw(dtype: torch.dtype) -> Iterator[Case]:
    """Single steps from PyTorch's own state, with a clip that acts on every other one."""
    weight = torch.nn.Parameter(torch.randn(3000).to(torch.promote_types(dtype, torch.float32)))
    optimiser = torch.optim.AdamW([weight], lr=2**-5, betas=(0.8, 0.999), eps=1e-3, weight_decay=0.1)
    state = [weight.data, torch.zeros_like(weight), torch.zeros_like(weight)]
    for step in range(1, 1001):
        gradient = (torch.randn(3000) * (1 if step % 2 else 0.25)).to(dtype)
        before = [part.copy_(part.to(dtype)).to(dtype, copy=True) for part in state]
        weight.grad = gradient.to(weight.dtype, copy=True)
        norm = weight.grad.norm().float()
        torch.nn.utils.clip_grads_with_norm_(weight, 16.0, norm)
        optimiser.step()
        state[1:] = (optimiser.state[weight][name] for name in ("exp_avg", "exp_avg_sq"))
        if step in (1, 2, 7, 1000):
            yield "adamw", [*before, gradient, norm, torch.tensor(step)], [part.to(dtype, copy=True) for part in state]


def described(tensor: Tensor) -> dict[str, object]:
    stored = tensor.detach().contiguous().flatten().view(torch.uint8)
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": tensor.shape, "bytes": stored.tolist()}


torch.manual_seed(0)
torch.set_num_threads(1)
cases = [
    {"name": name, "inputs": list(map(described, inputs)), "outputs": list(map(described, outputs))}
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)
    for family in (norms, softmaxes, gates, ropes, adamw)
    for name, inputs, outputs in family(dtype)
]
sys.stdout.write(json.dumps(cases))
