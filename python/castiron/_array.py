"""Types, and arrays of the types that a framework lacks."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any, TypeAlias

from castiron import _native

DType: TypeAlias = object
"""A name such as "bf16" or "float8_e4m3fn", or a framework's own object, such as `torch.bfloat16`."""

FOUR_BIT = ("f4e2m1", "i4", "u4")
SUB_BYTE = (*FOUR_BIT, "f6e2m3", "f6e3m2")


def dtype_name(dtype: DType) -> str:
    """castiron's name for a type."""
    if isinstance(dtype, str):
        return _native.dtype_name(dtype)
    try:
        return _native.dtype_name(dtype.__name__ if isinstance(dtype, type) else str(dtype))
    except ValueError as error:
        raise TypeError(str(error)) from None


def byte_shape(dtype: str, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the bytes that hold an `Array`: a row of them for each row, unless rows share a byte."""
    bits = _native.stored_bits(dtype)
    if shape and shape[-1] * bits % 8 == 0:
        return (*shape[:-1], shape[-1] * bits // 8)
    for length in shape:
        bits *= length
    return ((bits + 7) // 8,)


class Array:
    """Row-major elements of any type, held in a framework's contiguous array of `uint8`.

    A result is one of these if its framework lacks its type. It goes into castiron again, whose results are then that
    framework's, and into any library that takes its type through DLPack.

    4-bit elements lie two to a byte, the first in the low half, and 6-bit ones take a byte each. Without `shape`, each
    row of `bytes` is a row of elements: `Array(packed, "f4e2m1")` views a checkpoint's weights.
    """

    __slots__ = ("bytes", "dtype", "shape")

    def __init__(self, bytes: Any, dtype: DType, shape: Sequence[int] | None = None) -> None:
        self.bytes = bytes
        # torch.compile cannot follow native code, and meets only these names.
        self.dtype: str = dtype if isinstance(dtype, str) and dtype in SUB_BYTE else dtype_name(dtype)
        if shape is None:
            bits = 4 if self.dtype in FOUR_BIT else 8 if self.dtype in SUB_BYTE else _native.stored_bits(self.dtype)
            self.shape: tuple[int, ...] = (*bytes.shape[:-1], *(n * 8 // bits for n in bytes.shape[-1:]))
        else:
            self.shape = tuple(shape)

    def __repr__(self) -> str:
        return f"castiron.Array({self.dtype}{list(self.shape)})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """A copy on the host, for `numpy.asarray`. The types that NumPy lacks need ml_dtypes."""
        if copy is False:
            raise ValueError("NumPy needs a copy of a castiron.Array")
        numpy, cast = importlib.import_module("numpy"), importlib.import_module("castiron").cast
        on_host = Array(numpy.from_dlpack(Array(self.bytes, "u8"), device="cpu"), self.dtype, self.shape)
        elements = cast(on_host, self.dtype)
        if isinstance(elements, Array):
            raise TypeError(f"NumPy has no {self.dtype} without ml_dtypes; install that, or cast to another type")
        return numpy.asarray(elements, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, number = self.bytes.__dlpack_device__()
        return int(kind), number

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return _native.export(self, stream, max_version is not None and max_version[0] >= 1, dl_device, copy)
