import castiron
import numpy as np
import pytest
import torch
from castiron import Quantized, Scheme, fuse, quantize
from support import assert_same, bits, thrice

# With the shape of the scales for [4, 64], and the most relative error.
SCHEMES = [
    ("mxfp8", (4, 2), 0.05),
    ("mxfp6", (4, 2), 0.05),
    (Scheme.mx("f4e2m1", "rceil").with_least_squares(), (4, 2), 0.15),
    ("nvfp4", (4, 4), 0.13),
    (Scheme.NVFP4.swizzled(), (1, 1, 32, 4, 4), 0.13),
    (Scheme.MXFP8.along(-2).swizzled_per_matrix(), (1, 1, 32, 4, 4), 0.05),
    (Scheme.fp8(torch.float8_e4m3fn, "tensor"), (), 0.04),
    (Scheme.fp8("f8e4m3", (2, 32)), (2, 2), 0.04),
    (Scheme.fp8_by_division("f8e4m3", "row").with_floor(1e-4).with_power_of_two_scales(), (4, 1), 0.04),
    (Scheme.int("i4", 16).with_scale_dtype("bf16"), (4, 4), 0.12),
    (Scheme.int_with_zero_points("u8", "row"), (4, 1), 0.01),
]


@pytest.mark.parametrize(("scheme", "scales", "error"), SCHEMES, ids=str)
def test_schemes(device, scheme, scales, error):
    x = torch.randn(4, 64).to(device)
    q = thrice(quantize, x, scheme)
    assert tuple(q.scales.shape) == scales
    back = thrice(q.dequantize)
    assert 0 < (back - x).norm() / x.norm() < error
    assert_same(q, quantize(x.cpu(), scheme))
    assert quantize(x.cpu().numpy(), scheme).dequantize(np.float32).tobytes() == bytes(bits(back))
    if "swizzled" not in str(scheme):
        assert_same(fuse(lambda x: x.quantize(scheme).dequantize())(x), back)
    for factor in (2, 3, 4):
        assert quantize(x * factor, out=q) is q
        assert_same(q, quantize(x * factor, scheme))


def test_known_codes():
    q = quantize(torch.tensor([1.0, 2.0, 12.0, -12.0]), "mxfp4")
    assert (bits(q.elements), bits(q.scales)) == ([0x21, 0xF7], [128])
    stored = Quantized("mxfp4", castiron.Array(np.array([0x21, 0xF7], np.uint8), "f4e2m1"), q.scales)
    assert stored.dequantize().tolist() == [1, 2, 12, -12]


@pytest.mark.parametrize(("group", "shape", "spread"), [("tensor", (), ()), ("channel", (3,), (3, 1))])
def test_affine(device, group, shape, spread):
    x, scheme = torch.randn(3, 8, device=device) * 9, Scheme.affine("u8", group).along(0)
    scales, points = torch.rand(shape, device=device) + 0.1, torch.randint(256, shape, device=device).byte()
    q = thrice(quantize, x, scheme, scales=scales, zero_points=points)
    assert_same(q.elements, ((x / scales.view(spread)).round() + points.view(spread)).clamp(0, 255).byte())
    assert_same(thrice(q.dequantize), (q.elements.float() - points.view(spread)) * scales.view(spread))
    assert_same(quantize(-x, out=q), quantize(-x, scheme, scales=scales, zero_points=points))


def test_pieces_with_a_given_peak(device):
    x = torch.randn(4, 32, device=device)
    piece = thrice(quantize, x[2:], "nvfp4", peak=x.abs().max())
    assert_same(piece.dequantize(), quantize(x, "nvfp4").dequantize()[2:])


def test_quantising_fuses_with_its_neighbours(device):
    x, residual = torch.randn(2, 4, 64, device=device)

    @fuse
    def layer(q, residual):
        total = q.dequantize() + residual
        return total.quantize(Scheme.MXFP8.swizzled()), total

    q = quantize(x, Scheme.MXFP8.swizzled())
    for _ in range(3):
        total = q.dequantize() + residual
        layer(q, residual, out=(q, residual))
        assert_same((q, residual), (quantize(total, q.scheme), total))


def test_parts_go_to_indexed_rows(device):
    @fuse
    def append(keys, slots):
        q = keys.quantize("mxfp8")
        return q.elements.put(0, slots), q.scales.put(0, slots)

    keys, slots = torch.randn(2, 64, device=device), torch.tensor([3, 1], device=device)
    cache = quantize(torch.zeros(4, 64, device=device), "mxfp8")
    append(keys, slots, out=(cache.elements, cache.scales))
    assert_same(cache.dequantize()[slots], quantize(keys, "mxfp8").dequantize())


def test_lists_and_nothing(device):
    items = [torch.randn(2, 32, device=device), torch.randn(0, 5, device=device)]
    assert_same(quantize(items, "mxfp8"), [quantize(item, "mxfp8") for item in items])
    assert thrice(quantize(items[1], "nvfp4").dequantize).shape == (0, 5)
