"""The library's own tests hold these to PyTorch's roundings. Here each argument must only reach its place."""

import pytest
import torch
import torch.nn.functional as F
from castiron import fuse, nn
from support import assert_same, thrice
from torch.testing import assert_close


def test_norms(device):
    x, (w, b) = torch.randn(3, 40, device=device), torch.randn(2, 40, device=device)
    for eps in (0.5, 0.5, 0.5, 1e-5, 1e-5, 1e-5, 0.5):
        assert_close(nn.rms_norm(x, w, eps), F.rms_norm(x, [40], w, eps))
    assert_close(nn.llama_rms_norm(x, w, eps=0.5), F.rms_norm(x, [40], w, 0.5))
    assert_close(nn.layer_norm(x, w, b, 0.5), F.layer_norm(x, [40], w, b, 0.5))
    assert_close(nn.layer_norm(x, 1, 0, 0.5), F.layer_norm(x, [40], eps=0.5))
    assert_same(fuse(lambda x, w: nn.rms_norm(x, w, 0.5).cast("f16"))(x, w), nn.rms_norm(x, w, 0.5).half())


def test_softmax_and_its_loss(device):
    x, targets = torch.randn(3, 40, device=device, requires_grad=True), torch.tensor([5, -100, 39], device=device)
    losses = F.cross_entropy(x, targets, reduction="none")
    (losses.sum() / 2).backward()
    with torch.no_grad():
        assert_close(nn.softmax(x), x.softmax(-1))
        assert_close(nn.log_softmax(x, 0), x.log_softmax(0))
        assert_close(nn.cross_entropy(x, targets[:, None])[:, 0], losses)
        assert_close(nn.cross_entropy_gradient(x, targets[:, None], 0.5), x.grad)


def test_gates_and_rope(device):
    a, b, angle = torch.randn(3, 2, 8, device=device)
    assert_close(nn.swiglu(a, b), F.silu(a) * b)
    assert_close(nn.geglu(a, b), F.gelu(a) * b)
    assert_close(nn.geglu_tanh(a, b), F.gelu(a, approximate="tanh") * b)
    assert_same(nn.widen(a.half()), a.half().float())
    turned = torch.complex(a, b) * torch.polar(torch.ones_like(angle), angle)
    nn.rope((a, b), angle.cos(), angle.sin(), out=(a, b))
    assert_close(torch.complex(a, b), turned)


@pytest.mark.parametrize("as_list", [False, True])
def test_adamw_with_clipping_follows_torch(device, as_list):
    theirs = [torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 7), (9,)]]
    state = [weight.detach().clone() for weight in theirs], *([torch.zeros_like(it) for it in theirs] for _ in range(2))
    optimizer = torch.optim.AdamW(theirs, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)
    clip = fuse(lambda gradient: nn.clip_factor((gradient * gradient).list_sum().sqrt(), 1.0))
    for step in range(1, 6):
        gradients = [torch.randn_like(weight) for weight in theirs]
        adamw = nn.AdamW(0.1 / step, step, (0.8, 0.9), 1e-3, 0.1, gradient_scale=clip(gradients))
        for *each, gradient in [(*state, gradients)] if as_list else zip(*state, gradients, strict=True):
            adamw.apply(each, gradient, out=tuple(each))
        for weight, gradient in zip(theirs, gradients, strict=True):
            weight.grad = gradient
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        optimizer.param_groups[0]["lr"] = 0.1 / step
        optimizer.step()
        assert_close(state[0], theirs)


def test_adamw_skips_and_rounds_stochastically(device):
    state = tuple(torch.ones(3, 1000, device=device).bfloat16())
    assert_same(nn.AdamW(0.1, 1, skip=torch.tensor(True, device=device)).apply(state, state[0]), state)
    assert nn.AdamW(1e-3, 1).apply(state, state[0])[0].min() == 1
    assert thrice(nn.AdamW(1e-3, torch.tensor(1, device=device), seed=3).apply, state, state[0])[0].min() < 1
