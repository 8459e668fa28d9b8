"""The operations that take one line. Each works on arrays, on lists of them, and inside a fused function."""

from __future__ import annotations

from sys import modules
from typing import Any

from castiron._array import DType
from castiron._expr import Expr, Overflow, Round, decode, expression
from castiron._fuse import fuse
from castiron._quantized import Quantized
from castiron._scheme import Scheme


def dtype_of(out: Any) -> DType:
    array = out[0] if isinstance(out, list) and out else out
    if not hasattr(array, "dtype"):
        raise TypeError("name the type to cast to, or give an array as `out`")
    return array.dtype


@fuse
def _cast(x: Expr, dtype: DType, round: Any = None, overflow: Any = None, seed: Any = None, offset: Any = 0) -> Expr:
    return expression(x).cast(dtype, round=round, overflow=overflow, seed=seed, offset=offset)


def cast(
    x: Any,
    dtype: DType = None,
    *,
    round: Round | None = None,
    overflow: Overflow | None = None,
    seed: int | None = None,
    offset: Any = 0,
    out: Any = None,
) -> Any:
    """Rounds each element's exact value once to `dtype`, or to the type of `out`. To its own type, it copies.

    By default it rounds to nearest-even for a float and toward zero for an integer. What overflows becomes infinity
    where the type has one, and otherwise its largest value; between integers it wraps.

    With a `seed`, rounding is stochastic, and depends only on that and on `offset` plus the element's row-major index.
    `offset` may be an integer array of rank 0, which each replay of a CUDA graph reads anew.
    """
    if dtype is None:
        dtype = dtype_of(out)
    is_plain = round is None and overflow is None and seed is None
    arguments = (x, dtype) if is_plain else (x, dtype, round, overflow, seed, offset)
    # This is how every fused function starts. Calling one would take as long as a small cast does.
    is_compiling = "torch" in modules and modules["torch"].compiler.is_dynamo_compiling()
    result = NotImplemented if is_compiling else _run_cast(None, arguments, out)
    return _cast(*arguments, out=out) if result is NotImplemented else result


@fuse
def _clip(x: Expr, min: Any, max: Any) -> Expr:
    return expression(x).clip(min, max)


def clip(x: Any, min: Any = None, max: Any = None, *, out: Any = None) -> Any:
    """Limits each element to a range. NaN passes through, and crossed bounds give `max`.

    A bound is a number, which is rounded inward to the elements' type, an array of that type, or `None`.
    """
    is_compiling = "torch" in modules and modules["torch"].compiler.is_dynamo_compiling()
    result = NotImplemented if is_compiling else _run_clip(None, (x, min, max), out)
    return _clip(x, min, max, out=out) if result is NotImplemented else result


_run_cast, _run_clip = vars(_cast)["_run"], vars(_clip)["_run"]


@fuse
def _quantize(x: Expr, scheme: Scheme | str, peak: Expr | None) -> Quantized:
    return expression(x).quantize(scheme, peak=peak)


@fuse
def _affine_elements(x: Expr, scheme: Scheme | str, scales: Expr, zero_points: Expr | None, peak: Expr | None) -> Any:
    return expression(x).quantize(scheme, scales=scales, zero_points=zero_points, peak=peak).elements


def quantize(
    x: Any,
    scheme: Scheme | str | None = None,
    *,
    scales: Any = None,
    zero_points: Any = None,
    peak: Any = None,
    out: Any = None,
) -> Any:
    """Finds the scales and casts the elements, by `scheme` or by that of `out`. Gives a `Quantized`, or a list of them.

    A group that holds a NaN or an infinity gets a NaN scale and zero elements.

    An affine scheme is given its `scales` and perhaps `zero_points`, or keeps those of `out`. Where a scale depends on
    the whole tensor, `peak` may give that tensor's largest magnitude, as one `f32` element, to quantise it in pieces.
    """
    if isinstance(x, list):
        outs = [None] * len(x) if out is None else out
        if not isinstance(outs, list) or len(outs) != len(x):
            raise TypeError(f"`out` must be a list of {len(x)}, as the result is")
        given = {"scales": scales, "zero_points": zero_points, "peak": peak}
        return [quantize(item, scheme, **given, out=into) for item, into in zip(x, outs, strict=True)]
    if out is not None and not isinstance(out, Quantized):
        raise TypeError("`out` must be a Quantized, as the result is")
    if scheme is None:
        if out is None:
            raise TypeError("name the scheme, or give a Quantized as `out`")
        scheme = out.scheme
    if out is not None and out.scheme._is_affine() and scales is None:
        scales, zero_points = out.scales, out.zero_points
    if scales is None and zero_points is None:
        result = _quantize(x, scheme, peak, out=out)
        return result if out is None else out
    elements = _affine_elements(x, scheme, scales, zero_points, peak, out=None if out is None else out.elements)
    return Quantized(scheme, elements, scales, None, zero_points)


@fuse
def dequantize(dtype: DType, scheme: Scheme, *parts: Expr | None) -> Expr:
    return decode(Quantized(scheme, *parts)).cast(dtype)
