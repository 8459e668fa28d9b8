"""Autograd, torch.compile, streams and graphs."""

import castiron
import pytest
import torch
from castiron import Scheme, fuse, nn
from support import assert_same
from torch._dynamo.testing import CompileCounterWithBackend


@fuse
def add_and_norm(residual, x, eps):
    total = residual + x
    return total, total * ((total * total).mean(-1) + eps).rsqrt()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_a_tensor_that_requires_a_gradient_is_refused_in_grad_mode(device):
    x = torch.nn.Parameter(torch.ones(3, device=device))
    with torch.no_grad():
        assert not any(castiron.cast(x, "f16").requires_grad for _ in range(3))
    for call in (lambda: castiron.cast(x, "f16"), lambda: castiron.cast(x.detach() * 2, out=x)):
        for each in (call, torch.compile(call, backend="eager")):
            with pytest.raises(RuntimeError, match="requires a gradient"):
                each()


def test_autograd_sees_a_write(device):
    weight, x = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
    for out in (x, x, x, [x[:1], x[1:]]):
        loss = (weight * x).sum()
        castiron.clip(out, 0, 0.5, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        y = torch.ones(2, device=device)
        assert castiron.clip(y, 0, 0.5, out=y).tolist() == [0.5, 0.5]


def everything(x, residual, weights):
    x = castiron.cast(x.sin().T, torch.bfloat16, round="up").T.float()
    castiron.clip(x, -0.5, 0.5, out=x)
    _, normed = add_and_norm(residual, x, eps=1e-5, out=(residual, None))
    q, small = castiron.quantize(normed, "mxfp4"), castiron.quantize(x, Scheme.int("i4", 16))
    castiron.quantize(x * 2, out=small)
    castiron.clip(weights, 0, None, out=weights)
    largest = fuse_max(x, -1)
    return q, small, q.dequantize("f32") * 2 + small.dequantize(), nn.softmax(x), largest, castiron.cast(weights, "f16")


fuse_max = fuse(castiron.Expr.max)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiling_breaks_no_graph(device, backend):
    def arguments():
        torch.manual_seed(1)
        x, residual, weights = torch.randn(3, 4, 64, device=device).round()
        return x, residual.clone(), [weights.clone(), weights[0].clone()]

    ours, theirs = arguments(), arguments()
    assert_same(torch.compile(everything, backend=backend, fullgraph=True)(*ours), everything(*theirs))
    assert_same(ours, theirs)


def test_one_graph_serves_every_batch_size_and_seed(device):
    def function(x, seed):
        q = castiron.quantize(x, Scheme.MXFP8.swizzled())
        return (
            q,
            add_and_norm(x, x, 0.5),
            castiron.cast(x, "bf16", seed=seed),
            castiron.quantize(x, "mxfp6").dequantize(),
        )

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for seed, rows in enumerate((129, 130, 257, 200, 640), 2):
        x = torch.randn(rows, 64, device=device)
        assert_same(compiled(x, seed), function(x, seed))
    # The first is for constants.
    assert counter.frame_count == 2


def test_lengths_that_must_agree_can_all_be_symbols(device):
    def function(x, weight):
        return castiron.quantize(nn.rms_norm(x, weight, 1e-5), Scheme.NVFP4.swizzled_per_matrix()).dequantize()

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in [(2, 3, 32), (3, 3, 32), (4, 129, 48)]:
        x, weight = torch.randn(shape, device=device), torch.randn(shape[-1], device=device)
        assert_same(compiled(x, weight), function(x, weight))


def test_work_goes_to_the_current_stream_and_the_host_does_not_wait(gpu):
    x, stream = torch.zeros(1 << 16, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for turn in range(5):
            torch.cuda._sleep(1 << 29)
            x.fill_(turn)
            y = castiron.cast(x, "f16")
            # A first call may load a kernel, which the driver makes wait.
            assert turn < 2 or not stream.query()
            assert y.unique().tolist() == [turn]


@pytest.mark.parametrize("warm_ups", [0, 1, 3])
def test_a_graph_captures_everything(gpu, warm_ups):
    x, residual, counter = (
        torch.randn(64, 512, device="cuda"),
        torch.zeros(64, 512, device="cuda"),
        torch.tensor(0).cuda(),
    )
    long = torch.randn(1 << 22, device="cuda")
    total = fuse(lambda items: items.list_sum())

    def step(residual):
        _, normed = add_and_norm(residual, x, 1e-5, out=(residual, None))
        noisy = castiron.cast(normed, "bf16", seed=1, offset=counter)
        return noisy, castiron.quantize(normed, Scheme.NVFP4.swizzled()), fuse_max(long), total([x, long])

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(warm_ups):
            step(residual)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(residual)
    for _ in range(3):
        x.normal_(), long.normal_(), counter.add_(x.numel())
        expected = step(residual.clone())
        graph.replay()
        assert_same(captured, expected)
