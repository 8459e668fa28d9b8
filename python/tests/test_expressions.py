"""Fused functions, against PyTorch."""

import math
import operator

import castiron
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from castiron import Expr, Over, fuse
from support import assert_same, thrice

EXACT = {
    **{name: getattr(torch, name) for name in ("abs", "sign", "relu", "floor", "ceil", "round", "trunc")},
    "is_nan": torch.isnan,
    "is_finite": torch.isfinite,
}
CLOSE = {
    **{name: getattr(torch, name) for name in ("sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "erf", "sigmoid")},
    "recip": torch.reciprocal,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
INTEGER_OPERATORS = [
    "add",
    "sub",
    "mul",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
    "mod",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
]


def test_the_example(device):
    x, w = torch.randn(8, 4096, device=device).bfloat16(), torch.ones(4096, device=device).bfloat16()
    y = castiron.cast(x, "f8e4m3", round="up", overflow="saturate")
    assert (y.dtype, y.device) == (torch.float8_e4m3fn, x.device)
    assert (y.float() >= x).all()
    clipped = x.clamp(-1, 1)
    assert castiron.clip(x, -1, 1, out=x) is x
    assert_same(x, clipped)
    q = castiron.quantize(x, "mxfp8")
    assert_same(q.dequantize("f32"), q.elements.float() * q.scales.float().repeat_interleave(32, 1))

    @castiron.fuse
    def rms_norm(x, w, eps):
        x = x.cast("f32")
        return (x * ((x * x).mean(-1) + eps).rsqrt()).cast("bf16") * w

    torch.testing.assert_close(thrice(rms_norm, x, w, 1e-5), F.rms_norm(x, [4096], w, 1e-5))


@pytest.mark.parametrize("name", [*EXACT, *CLOSE])
def test_functions(name):
    x = torch.tensor([-2.5, -0.3, 0.0, 0.5, 1.5, 7.25])
    found = fuse(getattr(Expr, name))(x)
    torch.testing.assert_close(
        found, (EXACT | CLOSE)[name](x), equal_nan=True, **({"rtol": 0, "atol": 0} if name in EXACT else {})
    )


@pytest.mark.parametrize("name", INTEGER_OPERATORS)
def test_operators_take_a_number_on_either_side(name):
    a, b, apply = np.array([1, 3, 7], np.int32), np.array([2, 3, 1], np.int32), getattr(operator, name)
    fused = fuse(lambda a, b, n: (apply(a, b), apply(a, n), apply(n, a)))
    for n in (3, 3, 5, 1):
        for found, expected in zip(fused(a, b, n), (apply(a, b), apply(a, n), apply(n, a)), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_the_other_operations(device):
    x = torch.tensor([-2.0, 0.5, math.nan, math.inf], device=device)

    @fuse
    def others(x):
        y = x.nan_to_num(1, 4)
        return (
            y,
            -y / 4,
            y.mul_add(y, 1),
            y.minimum(0.75).maximum(y * 0),
            (y > 0).select(y, 9),
            (~(y > 0)).select(1, 2),
            y.reinterpret("i32"),
        )

    y = x.nan_to_num(1, 4)
    chosen = torch.where(y > 0, y, 9), torch.where(y > 0, 2, 1)
    assert_same(
        thrice(others, x), (y, -y / 4, y * y + 1, y.clamp(max=0.75).maximum(y * 0), *chosen, y.view(torch.int32))
    )
    torch.testing.assert_close(fuse(lambda y: 2**y + y**2)(y), 2**y + y**2)


@pytest.mark.parametrize("axis", [0, -1, (1, 2), (-2, -1), None])
def test_reductions(device, axis):
    x = torch.randperm(120, device=device).reshape(4, 5, 6).float() - 70
    found = thrice(fuse(lambda x, axis: (x.sum(axis), x.max(axis), x.min(axis), x.amax(axis), x.mean(axis))), x, axis)
    dim = {"dim": (0, 1, 2) if axis is None else axis, "keepdim": True}
    assert_same(found[:4], (x.sum(**dim), x.amax(**dim), x.amin(**dim), x.abs().amax(**dim)))
    torch.testing.assert_close(found[4], x.mean(**dim))


def test_positions_blocks_and_tiles(device):
    x = torch.randn(4, 16, device=device)
    assert_same(fuse(lambda x: (x.argmax(-1), x.argmin(-1)))(x), (x.argmax(-1, True), x.argmin(-1, True)))
    assert_same(fuse(lambda x: (x.index(-1) <= x.index(-2)).select(x, 0))(x), x.tril())
    peaks = fuse(Expr.max)(x, Over.blocks(-1, 8))
    assert_same(peaks, x.view(4, 2, 8).amax(2))
    assert_same(fuse(lambda x, p: x - p.repeat(Over.blocks(1, 8)))(x, peaks), x - peaks.repeat_interleave(8, 1))
    assert_same(fuse(Expr.max)(x, Over.tiles(-2, (2, 8))), x.view(2, 2, 2, 8).amax((1, 3)))


def test_indexed_rows(device):
    table, ids = torch.randn(5, 8, device=device), torch.tensor([4, -1, 0], device=device)
    rows = thrice(fuse(lambda table, ids: table.take(-2, ids)), table, ids)
    assert_same(rows, torch.stack([table[4], table[0].abs() * 0, table[0]]))
    store = fuse(lambda rows, ids: rows.cast("bf16").put(-2, ids))
    for _ in range(3):
        cache = torch.ones(5, 8, device=device).bfloat16()
        assert store(rows, ids, out=cache) is cache
        assert_same(cache, torch.cat([table[:1], torch.ones_like(table[1:4]), table[4:]]).bfloat16())
    assert fuse(lambda ids: ids.out_of_range(4))(ids).tolist() == [True, False, False]


def test_several_outputs_in_place_and_new(device):
    @fuse
    def add_and_scale(residual, x):
        total = residual + x
        return {"total": total, "unit": total / total.amax(-1)}

    residual, x = torch.randn(2, 3, 40, device=device)
    for _ in range(3):
        total = residual + x
        results = add_and_scale(residual, x=x, out={"total": residual})
        assert results["total"] is residual
        assert_same((residual, results["unit"]), (total, total / total.abs().amax(-1, True)))


def test_destinations_may_overlap_the_arguments(device):
    x = torch.arange(64.0, device=device).reshape(8, 8)
    swap = fuse(lambda a, b: (b, a))
    for _ in range(3):
        expected = x.T.clone()
        assert_same(castiron.cast(x.T, out=x), expected)
        expected[1:] = x[:-1].clone()
        castiron.cast(x[:-1], out=x[1:])
        assert_same(x, expected)
        swap(x[:, :4], x[:, 4:], out=(x[:, :4], x[:, 4:]))
        assert_same(x, expected.roll(4, 1))


def test_one_array_given_twice_does_not_spoil_later_calls(device):
    subtract, (a, b) = fuse(operator.sub), torch.randn(2, 9, device=device)
    for pair in [(a, a)] * 3 + [(a, b)] * 3 + [(b, b), (b, a)]:
        assert_same(subtract(*pair), pair[0] - pair[1])


def test_a_function_is_traced_once_for_each_set_of_types():
    traced = []

    @fuse
    def scale(x, factor, negate=False):
        traced.append(x.dtype)
        return (-x if negate else x) * (1 - factor / 2)

    for length, factor in [(1, 0.5), (2, 1.5), (2, 1.5), (2, np.float32(0.25)), (2, 3.0)]:
        assert scale(np.ones(length), factor).tolist() == [1 - factor / 2] * length
    assert scale(np.ones(1, np.float32), 1.0).tolist() == [0.5]
    assert scale(np.ones(1), 1.0, True).tolist() == [-0.5]
    assert traced == ["f64", "f32", "f64"]


def test_a_number_that_is_looked_at_is_traced_for_each_value():
    fused = fuse(lambda x, n: x * math.sqrt(n) if n > 0 else -x)
    assert [fused(np.ones(1), n).item() for n in (4, 4, 4, 9, -1, 4)] == [2, 2, 2, 3, -1, 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int8, torch.float8_e5m2])
def test_a_warm_call_holds_numbers_as_a_first_one_does(device, dtype):
    def function(x, a, b):
        scaled = () if dtype == torch.float8_e5m2 else (x * a, b - x)
        return x.clip(a, b), x < a, x == b, (x >= b).select(x, a), x.nan_to_num(a), *scaled

    x, warm = torch.tensor([-100, -1, 0, 0.1, 1, 3, 100], device=device).to(dtype), fuse(function)
    floats = [(0.1, 0.1), (-1e9, 65536.0), (1e-30, math.inf), (-0.0, 2.9999)]
    for numbers in [(1.0, 2.0)] * 2 + [(-128.0, 3.0), (0.0, 1.0)] + floats * dtype.is_floating_point:
        assert_same(warm(x, *numbers), fuse(function)(x, *numbers))


def test_a_number_that_is_refused_leaves_the_launch_as_it_was():
    fused, x = fuse(lambda x, n: x.clip(n, None) + n), np.array([1], np.uint8)
    assert [fused(x, 2).item() for _ in range(3)] == [4] * 3
    with pytest.raises(ValueError, match="300 is not a value of u8"):
        fused(x, 300)
    assert fused(x, 2).item() == 4


def test_numbers_beside_16_bits_are_held_as_f32():
    assert fuse(operator.mul)(torch.tensor([0.5]).half(), 65536.0).tolist() == [32768]
    assert castiron.clip(np.array([2**64 - 1], np.uint64), -(10**30), 2**64 - 2).item() == 2**64 - 2


def test_stochastic_rounding(device):
    x = torch.full((4096,), 1 + 2**-9, device=device)
    y = thrice(castiron.cast, x, "bf16", seed=7)
    assert y.float().unique().tolist() == [1, 1 + 2**-7]
    assert abs((y > 1).float().mean() - 0.25) < 0.03
    assert_same(y.cpu(), castiron.cast(x.cpu(), "bf16", round="stochastic", seed=7))
    assert not y.equal(castiron.cast(x, "bf16", seed=2**64 - 1))
    for offset in (96, torch.tensor(96, device=device)):
        assert_same(thrice(castiron.cast, x[96:], "bf16", seed=7, offset=offset), y[96:])
    assert_same(torch.cat(castiron.cast([x[:96], x[96:]], "bf16", seed=7)), y)


def test_lists(device):
    weights = [torch.randint(-9, 9, shape, device=device).float() for shape in [(3, 5), (), (70,), (0,)]]
    assert_same(thrice(castiron.cast, weights, "f16"), [weight.half() for weight in weights])
    weights.pop()

    @fuse
    def step(weight, count):
        total = (weight * weight).list_sum()
        return (
            weight - total + count,
            count + 1,
            weight.list_max(),
            weight.list_min(),
            weight.list_amax(),
            weight.sum().stack(),
        )

    count = torch.zeros((), device=device)
    for turn in range(2):
        old = [weight.clone() for weight in weights]
        flat = torch.cat([weight.flatten() for weight in old])
        _, _, *found = step(weights, count, out=(weights, count, None, None, None, None))
        assert_same(weights, [weight - flat.square().sum() + turn for weight in old])
        assert_same(found, (flat.max(), flat.min(), flat.abs().max(), torch.stack([weight.sum() for weight in old])))
        assert count == turn + 1
        castiron.clip(weights, -turn - 5, 5, out=weights)


def test_custom_code(gpu):
    x = torch.tensor([3.0], device="cuda")
    assert fuse(lambda x: Expr.custom("hypotf(x0, x1)", "f32", x, x + 1))(x).item() == 5
    with pytest.raises(RuntimeError, match="compiling"):
        fuse(lambda x: Expr.custom("no_such(x0)", "f32", x))(x)
