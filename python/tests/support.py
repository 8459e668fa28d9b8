import subprocess
import sys
import textwrap

import castiron
import torch


def bits(x):
    x = x.bytes if isinstance(x, castiron.Array) else x
    if x.dtype == torch.float4_e2m1fn_x2:
        x = x.view(torch.uint8)
    return x.detach().cpu().contiguous().reshape(-1).view(torch.uint8).tolist()


def assert_same(found, expected):
    """In type, shape and every bit."""
    if isinstance(expected, castiron.Quantized):
        found, expected = ([part for part in value._parts() if part is not None] for value in (found, expected))
    if isinstance(expected, (tuple, list)):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
        return
    assert (type(found), found.dtype, tuple(found.shape)) == (type(expected), expected.dtype, tuple(expected.shape))
    assert bits(found) == bits(expected)


def thrice(function, *args, **kwargs):
    """A first call builds its work, a second binds it, and a third is warm. All must agree."""
    first = function(*args, **kwargs)
    for _ in range(2):
        assert_same(function(*args, **kwargs), first)
    return first


def run_python(code):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=200, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
