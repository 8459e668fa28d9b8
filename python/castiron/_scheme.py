"""Quantised formats."""

from __future__ import annotations

import builtins
import operator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from castiron._array import DType, dtype_name
from castiron._tape import known

Group: TypeAlias = Literal["tensor", "row", "channel"] | int | tuple[int, int]
"""The elements that share a scale: all, a row, a channel, a block of this length, or a tile with these sides."""


@dataclass(frozen=True, repr=False)
class Scheme:
    """A quantised format: the element type, which elements share a scale, and how scales are found and stored.

    Start from a constant or a static method. A combination that does not exist is a `ValueError` where it is used.
    Wherever a scheme is taken, so are the names "mxfp8", "mxfp6", "mxfp4" and "nvfp4".
    """

    # Each is a method's name and its arguments.
    _calls: tuple[tuple[Any, ...], ...]

    MXFP8: ClassVar[Scheme]
    MXFP6: ClassVar[Scheme]
    MXFP4: ClassVar[Scheme]
    NVFP4: ClassVar[Scheme]

    @staticmethod
    def mx(element: DType, rule: Literal["floor", "rceil"] = "floor") -> Scheme:
        """Blocks of 32 fp8, fp6 or fp4, with an `f8e8m0` scale each, by OCP's rule or cuBLAS's."""
        return Scheme((("mx", element, rule),))

    @staticmethod
    def fp8(element: DType, group: Group) -> Scheme:
        """fp8 with `f32` scales. Elements are multiplied by the scale's reciprocal, as TransformerEngine does it."""
        return Scheme((("fp8", element, group),))

    @staticmethod
    def fp8_by_division(element: DType, group: Group) -> Scheme:
        """fp8 with `f32` scales. Elements are divided by the scale, as vLLM does it."""
        return Scheme((("fp8_by_division", element, group),))

    @staticmethod
    def int(element: DType, group: Group) -> Scheme:
        """`i8` or `i4` with `f32` scales, which take each group's largest magnitude to 127 or 7."""
        return Scheme((("int", element, group),))

    @staticmethod
    def int_with_zero_points(element: DType, group: Group) -> Scheme:
        """8-bit or 4-bit integers with `f32` scales and zero points, which spread a group's range over the type's."""
        return Scheme((("int_with_zero_points", element, group),))

    @staticmethod
    def affine(element: DType, group: Group) -> Scheme:
        """8-bit or 4-bit integers with scales and zero points that you give, as in ONNX's `QuantizeLinear`."""
        return Scheme((("affine", element, group),))

    def along(self, axis: builtins.int) -> Scheme:
        """Runs the groups along this axis in place of the last."""
        return self._then("along", axis)

    def swizzled(self) -> Scheme:
        """Stores MX or NVFP4 scales in the order that cuBLASLt reads."""
        return self._then("swizzled")

    def swizzled_per_matrix(self) -> Scheme:
        """`swizzled` for a batched GEMM: each matrix of the last two axes is padded by itself."""
        return self._then("swizzled_per_matrix")

    def with_least_squares(self) -> Scheme:
        """For MX, NVFP4 and `int`: tries a few scales for each group, and keeps the one with the least error."""
        return self._then("with_least_squares")

    def with_floor(self, floor: float) -> Scheme:
        """For `int` and `fp8_by_division`: takes a group's largest magnitude to be at least this."""
        return self._then("with_floor", floor)

    def with_power_of_two_scales(self) -> Scheme:
        """For `int` and `fp8_by_division`: rounds each scale up to a power of two."""
        return self._then("with_power_of_two_scales")

    def with_scale_dtype(self, dtype: DType) -> Scheme:
        """For `int` and `fp8_by_division`: rounds each scale up to `bf16` or `f16`, and stores it so."""
        return self._then("with_scale_dtype", dtype)

    def _is_affine(self) -> bool:
        return bool(self._calls[0][0] == "affine")

    def _then(self, *call: Any) -> Scheme:
        return Scheme((*self._calls, call))

    def __repr__(self) -> str:
        return "Scheme" + "".join(f".{name}({', '.join(map(repr, arguments))})" for name, *arguments in self._calls)


Scheme.MXFP8, Scheme.MXFP6, Scheme.MXFP4 = map(Scheme.mx, ("f8e4m3", "f6e2m3", "f4e2m1"))
Scheme.NVFP4 = Scheme((("nvfp4",),))
NAMED = {"mxfp8": Scheme.MXFP8, "mxfp6": Scheme.MXFP6, "mxfp4": Scheme.MXFP4, "nvfp4": Scheme.NVFP4}


def scheme_of(scheme: Scheme | str) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    if not isinstance(scheme, str):
        raise TypeError(f"a scheme is a name or a castiron.Scheme, not a {type(scheme).__name__}")
    if (found := NAMED.get(scheme.strip().lower())) is None:
        raise ValueError(f"{scheme!r} is not a scheme; expected one of {', '.join(NAMED)}, or a castiron.Scheme")
    return found


def in_plain_values(scheme: Scheme | str) -> Scheme:
    """The same scheme, with castiron's names for its types, and no stand-in for a number."""

    def call(name: str, *arguments: Any) -> tuple[Any, ...]:
        if name == "with_floor":
            return name, float(arguments[0])
        if name == "along":
            return name, operator.index(arguments[0])
        return (name, dtype_name(arguments[0]), *known(arguments[1:])) if arguments else (name,)

    return Scheme(tuple(call(*each) for each in scheme_of(scheme)._calls))
