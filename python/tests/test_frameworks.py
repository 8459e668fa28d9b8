"""Each framework's arrays go in and come out."""

import castiron
import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same, bits, thrice

ML_TYPES = [
    *("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "int4"),
]
VIEWS = {
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1::2, 3:],
    "column": lambda x: x[:, 5],
    "element": lambda x: x[2, 3, ...],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int32, torch.bool])
def test_torch_casts_agree_with_torch(device, dtype):
    x = torch.randn(33, 65, device=device) * 20
    y = thrice(castiron.cast, x, dtype)
    assert y.device == x.device
    assert_same(y, x.to(dtype))


@pytest.mark.parametrize("view", [*VIEWS.values(), lambda x: x[:1].expand(4, 9)], ids=[*VIEWS, "expanded"])
def test_torch_views_go_in_and_results_keep_their_order(device, view):
    x = view(torch.randn(6, 9, device=device))
    y = thrice(castiron.cast, x, "bf16")
    assert_same(y, x.bfloat16())
    assert y.stride() == x.bfloat16().stride()


def test_a_result_is_the_allocators_own(device):
    y = castiron.cast(torch.ones(4, device=device), "f16")
    assert y.untyped_storage().resizable()
    assert castiron.cast(np.ones(4), "f16").flags.owndata


def test_a_negated_view_gives_its_values(device):
    x = torch.randn(5, dtype=torch.complex64, device=device).conj().imag
    assert x.is_neg()
    assert_same(castiron.cast(x, "f64"), x.double())


@pytest.mark.parametrize("name", ML_TYPES)
def test_ml_dtypes_agree_in_both_directions(name):
    dtype, x = getattr(ml_dtypes, name), np.linspace(-5.9, 5.9, 301, dtype=np.float32)
    y = castiron.cast(x, dtype)
    assert y.dtype == dtype
    assert y.tobytes() == x.astype(dtype).tobytes()
    assert castiron.cast(y[::-2], np.float32).tobytes() == y[::-2].astype(np.float32).tobytes()


@pytest.mark.parametrize("view", [*VIEWS.values(), lambda x: x[::-1, ::-2]], ids=[*VIEWS, "reversed"])
def test_numpy_views_go_in_and_are_written_through(view):
    whole = np.arange(54, dtype=np.float32).reshape(6, 9)
    expected = whole.copy()
    np.clip(view(expected), 10, 30, out=view(expected))
    np.testing.assert_array_equal(castiron.clip(view(whole), 10, 30), view(expected), strict=True)
    castiron.clip(view(whole), 10, 30, out=view(whole))
    np.testing.assert_array_equal(whole, expected)


def test_numpy_arrays_that_are_swapped_or_misaligned_are_read():
    records = np.array([(1, 1.5), (2, -2.5)], dtype=[("tag", "u1"), ("value", "f4")])
    for x in (records["value"], records["value"].astype(">f4")):
        assert castiron.cast(x, "f64").tolist() == [1.5, -2.5]
        with pytest.raises(ValueError, match="misaligned or in the other byte order"):
            castiron.clip(x, 0, 1, out=x)


def test_a_read_only_array_is_read_and_not_written():
    x = np.frombuffer(b"\x01\x09", np.uint8)
    assert castiron.clip(x, 2, 5).tolist() == [2, 5]
    with pytest.raises(ValueError, match="read-only"):
        castiron.clip(x, 2, 5, out=x)


@pytest.mark.parametrize(
    "dtype", ["bf16", "torch.bfloat16", torch.bfloat16, ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)]
)
def test_types_have_many_names(dtype):
    assert castiron.cast(torch.ones(1), dtype).dtype == torch.bfloat16


@pytest.mark.parametrize(("dtype", "shape"), [("i4", (3, 8)), ("u4", (3, 5)), ("f6e2m3", (2, 4)), ("f4e2m1", (3,))])
def test_a_type_that_torch_lacks_goes_in_again(device, dtype, shape):
    x = torch.randint(0, 5, shape, device=device).float()
    y = thrice(castiron.cast, x, dtype)
    assert (type(y), y.dtype, y.shape, y.bytes.device) == (castiron.Array, dtype, shape, x.device)
    assert_same(castiron.cast(y, "f32"), x)
    np.testing.assert_array_equal(np.asarray(y).astype(np.float32), x.cpu().numpy())


def test_fp4_is_torchs_type_of_pairs(device):
    x = torch.tensor([[0.5, 1.0, 6.0, -6.0]], device=device)
    y = castiron.cast(x, torch.float4_e2m1fn_x2)
    assert (y.dtype, y.shape, bits(y)) == (torch.float4_e2m1fn_x2, (1, 2), [0x21, 0xF7])
    assert_same(castiron.cast(y, "f32"), x)
    assert_same(castiron.cast(castiron.Array(y.view(torch.uint8), "f4e2m1"), "f32"), x)


def test_an_array_is_exported_without_a_copy(device):
    x = torch.arange(4.0, device=device)
    exported = torch.from_dlpack(castiron.Array(x.view(torch.uint8), "f32"))
    assert exported.data_ptr() == x.data_ptr()
    assert_same(exported, x)


def test_frameworks_mix_and_the_first_decides():
    add = castiron.fuse(lambda a, b: a + b)
    assert_same(add(torch.ones(2), np.ones(2, np.float32)), torch.full((2,), 2.0))
    assert type(add(np.ones(2, np.float32), torch.ones(2))) is np.ndarray


def test_jax(device):
    import jax
    import jax.numpy as jnp

    x = jax.device_put(np.linspace(-3, 3, 64, dtype=np.float32).reshape(2, 32), jax.devices(device)[0])
    for dtype in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.int32) * 3:
        y = castiron.cast(x, dtype)
        assert isinstance(y, jax.Array)
        assert (y.dtype, y.device, y.tobytes()) == (dtype, x.device, np.asarray(x).astype(dtype).tobytes())
    for lacking in ("f64", "f6e2m3"):
        held = castiron.cast(jnp.round(x), lacking)
        assert isinstance(held, castiron.Array)
        assert castiron.cast(held, "f32").tolist() == jnp.round(x).tolist()
    back = castiron.quantize(x, "mxfp4").dequantize()
    assert isinstance(back, jax.Array)
    assert back.tolist() == castiron.quantize(np.asarray(x), "mxfp4").dequantize().tolist()
    assert castiron.cast(x[:0], "f16").shape == (0, 32)
    with pytest.raises(ValueError, match="read-only"):
        castiron.clip(x, 0, 1, out=x)
    with pytest.raises(TypeError, match="outside them"):
        jax.jit(lambda x: castiron.cast(x, "f16"))(x)


def test_cupy(gpu):
    import cupy

    host = np.random.default_rng(0).normal(size=(64, 96)).astype(np.float32)
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(host)
        for _ in range(3):
            y = castiron.cast(x.T[::-1], cupy.float16)
            assert type(y) is cupy.ndarray
            np.testing.assert_array_equal(y.get(), host.T[::-1].astype(np.float16), strict=True)
        assert (
            castiron.cast(castiron.cast(x, "bf16"), "f32").get().tobytes()
            == host.astype(ml_dtypes.bfloat16).astype("f4").tobytes()
        )
        q = castiron.quantize(x, "nvfp4")
        np.testing.assert_array_equal(q.dequantize().get(), castiron.quantize(host, "nvfp4").dequantize())
        castiron.clip(x[::2], -1, 1, out=x[::2])
        np.testing.assert_array_equal(x.get()[::2], host[::2].clip(-1, 1))
        with pytest.raises(ValueError, match="streams differ"):
            castiron.cast(x, out=torch.empty(64, 96, device="cuda"))
