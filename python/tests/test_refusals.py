"""Bad input raises an error that names the cause."""

import castiron
import numpy as np
import pytest
import torch
from castiron import Array, Expr, Over, Quantized, Scheme, cast, clip, fuse, nn, quantize

x, ids = torch.ones(2, 32), torch.tensor([0])
add, pair = fuse(lambda a, b: a + b), fuse(lambda a: (a, -a))


def freed():
    tensor = torch.ones(1024)[512:]
    tensor.untyped_storage().resize_(0)
    return tensor


def leaked():
    kept = []
    fuse(lambda a: kept.append(a) or a)(x)
    return fuse(lambda a: a + kept[0])(x)


def deep(a):
    for _ in range(5000):
        a = a.abs() + a
    return a


class Broken:
    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **_):
        return "no capsule"


REFUSALS = [
    (ValueError, "not a dtype", lambda: cast(x, "f12")),
    (ValueError, "several dtypes", lambda: cast(x, "fp8")),
    (TypeError, "not a dtype", lambda: cast(x, torch.complex64)),
    (TypeError, "name the type", lambda: cast(x)),
    (ValueError, "nearest_even", lambda: cast(x, "f16", round="sideways")),
    (ValueError, "needs a seed", lambda: cast(x, "f16", round="stochastic")),
    (ValueError, "-1 is not a value of u64", lambda: cast(x, "f16", seed=-1)),
    (ValueError, "NaN", lambda: clip(x, float("nan"), 1)),
    (ValueError, "beyond the range", lambda: clip(x, 10**400)),
    (TypeError, "expected an array", lambda: cast("text", "f32")),
    (TypeError, "expected an array", lambda: cast([1.0, 2.0], "f32")),
    (TypeError, "expected an array", lambda: cast([x, 2.0], "f32")),
    (TypeError, "hashed", lambda: add(x, {1})),
    (TypeError, "real number", lambda: add(x, np.complex64(1))),
    (TypeError, "no type for", lambda: cast(np.array(["a"]), "f32")),
    (TypeError, "no type for", lambda: cast(np.array([None]), "f32")),
    (TypeError, "mask", lambda: cast(np.ma.ones(2), "f32")),
    (TypeError, "type code", lambda: cast(x.cfloat(), "f32")),
    (TypeError, "cannot use this Tensor", lambda: cast(x.to_sparse(), "f16")),
    (TypeError, "cannot use this Tensor", lambda: cast(x.to("meta"), "f16")),
    (TypeError, "cannot use this Tensor", lambda: torch.vmap(lambda row: cast(row, "f16"))(x)),
    (TypeError, "memory", lambda: cast(freed(), "f16")),
    (TypeError, "DLPack capsule", lambda: cast(Broken(), "f16")),
    (TypeError, "f32.*f16", lambda: add(x, x.half())),
    (TypeError, "i64", lambda: fuse(Expr.exp)(ids)),
    (TypeError, "expected f32 but found f16", lambda: cast([x, x.half()], "f64")),
    (ValueError, "broadcast", lambda: add(x, x[:, :3])),
    (ValueError, "lengths", lambda: add([x, x], [x])),
    (ValueError, "empty", lambda: cast([], "f32")),
    (TypeError, "the result is f16 but `out` is f32", lambda: cast(x, "f16", out=x)),
    (ValueError, "the result has shape", lambda: cast(x, out=x[0].clone())),
    (ValueError, "overlap|repeat", lambda: cast(x, out=torch.ones(1).expand(2, 32))),
    (ValueError, "destinations 0 and 1 overlap", lambda: pair(x[0].clone(), out=(x[0], x.view(-1)[8:40]))),
    (TypeError, "a tuple of 2", lambda: pair(x, out=x)),
    (TypeError, "`out` must be one", lambda: cast(x, "f32", out=3)),
    (TypeError, "must be a list", lambda: cast([x], out=x)),
    (ValueError, "has shape", lambda: fuse(lambda a, b: (-a, b))([x], x + 1, out=([x], torch.ones(3)))),
    (ValueError, "a list of 1, for 2", lambda: cast([x, x], out=[x.clone()])),
    (ValueError, "lacks those axes", lambda: fuse(Expr.sum)(x, -3)),
    (ValueError, "no array has the axis", lambda: fuse(Expr.sum)(x, 2**63)),
    (ValueError, "neighbouring", lambda: fuse(Expr.sum)(x, (0, 2))),
    (ValueError, "empty", lambda: fuse(Expr.sum)(x, Over.blocks(1, 0))),
    (ValueError, "no elements", lambda: fuse(Expr.max)(x[:0])),
    (ValueError, "needs a destination", lambda: fuse(Expr.put)(x, 0, ids)),
    (TypeError, "only be returned", lambda: fuse(lambda a, i: a.put(0, i) + 1)(x, ids)),
    (TypeError, "list of arrays", lambda: fuse(Expr.list_sum)(x)),
    (TypeError, "branch", lambda: fuse(lambda a: a if a > 0 else -a)(x)),
    (TypeError, "from outside", lambda: fuse(lambda a: a + x)(x)),
    (TypeError, "must return expressions", lambda: fuse(lambda a: 1)(x)),
    (ValueError, "trace of another", leaked),
    (ValueError, "1024 nodes", lambda: fuse(deep)(x)),
    (ValueError, "not a scheme", lambda: quantize(x, "mxfp9")),
    (ValueError, "elements must be", lambda: quantize(x, Scheme.mx("i8"))),
    (ValueError, "not a group", lambda: quantize(x, Scheme.int("i8", -1))),
    (ValueError, "no axis -3", lambda: quantize(x, Scheme.MXFP8.along(-3))),
    (ValueError, "needs scales from you", lambda: quantize(x, Scheme.affine("u8", "row"))),
    (ValueError, "`out` is of", lambda: quantize(x, "mxfp4", out=quantize(x, "mxfp8"))),
    (ValueError, r"needs \[2, 1\]", lambda: Quantized(Scheme.int("i8", "row"), x.char(), x).dequantize()),
    (ValueError, "bytes are not", lambda: cast(Array(x.byte(), "i4", (1000,)), "f32")),
    (ValueError, "not a shape", lambda: cast(Array(x.byte(), "i4", (-1,)), "f32")),
    (ValueError, "betas", lambda: nn.AdamW(0.1, 1, betas=(1, 1)).apply((x, x, x), x)),
    (RuntimeError, "does not support", lambda: fuse(lambda a: Expr.custom("x0", "f32", a))(x)),
    (TypeError, "own argument", lambda: castiron.fuse(lambda out: out)),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSALS, ids=[message for _, message, _ in REFUSALS])
def test_refusals(error, message, call):
    for _ in range(3):
        with pytest.raises(error, match=message):
            call()
    assert x.unique().tolist() == [1]


def test_devices_do_not_mix(gpu):
    with pytest.raises(ValueError, match="move them to one"):
        add(x.cuda(), x)
