"""Elements with their scales."""

from __future__ import annotations

from typing import Any

from castiron._array import DType
from castiron._scheme import Scheme, scheme_of


class Quantized:
    """Elements, their scales and their scheme: arrays, or inside a fused function expressions.

    `castiron.quantize` makes one. So does this, from a checkpoint's parts, which are checked where they are used.
    `tensor_scale` is NVFP4's one `f32` for the whole tensor. `zero_points` has the elements' type and the scales' shape.
    """

    __slots__ = ("elements", "scales", "scheme", "tensor_scale", "zero_points")

    def __init__(
        self, scheme: Scheme | str, elements: Any, scales: Any, tensor_scale: Any = None, zero_points: Any = None
    ) -> None:
        self.scheme: Scheme = scheme_of(scheme)
        self.elements: Any = elements
        self.scales: Any = scales
        self.tensor_scale: Any = tensor_scale
        self.zero_points: Any = zero_points

    def dequantize(self, dtype: DType = None, *, out: Any = None) -> Any:
        """`(element - zero point) * scale * tensor scale` in `f32`, cast once to `dtype`, or to that of `out`."""
        # It is made of expressions, which in turn make values of this class.
        import castiron._operations as operations

        if dtype is None:
            dtype = "f32" if out is None else operations.dtype_of(out)
        return operations.dequantize(dtype, self.scheme, *self._parts(), out=out)

    def _parts(self) -> tuple[Any, Any, Any, Any]:
        return self.elements, self.scales, self.tensor_scale, self.zero_points

    def __repr__(self) -> str:
        parts = [part for part in self._parts() if part is not None]
        described = ", ".join(f"{getattr(part, 'dtype', '?')}{list(getattr(part, 'shape', ()))}" for part in parts)
        return f"castiron.Quantized({self.scheme}, {described})"
