"""Expressions: what a fused function gets in place of arrays."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeAlias

from castiron import _native
from castiron._array import Array, DType, dtype_name
from castiron._frameworks import framework_of
from castiron._quantized import Quantized
from castiron._scheme import Scheme, in_plain_values
from castiron._tape import Number, Step, Value, constant, is_whole, plain

Round: TypeAlias = Literal["default", "nearest_even", "nearest_away", "toward_zero", "down", "up", "stochastic"]
Overflow: TypeAlias = Literal["default", "saturate", "non_finite"]


@dataclass(frozen=True)
class Over:
    """Groups that are smaller than an axis, for a reduction or `Expr.repeat`."""

    axis: int
    sides: tuple[int, ...]

    @staticmethod
    def blocks(axis: int, length: int) -> Over:
        """Runs of `length` elements along an axis. The last may be short."""
        return Over(axis, (length,))

    @staticmethod
    def tiles(axis: int, sides: tuple[int, int]) -> Over:
        """Boxes of this height and width on an axis and the next one. Those at the edges may be smaller."""
        height, width = sides
        return Over(axis, (height, width))


Axes: TypeAlias = int | Sequence[int] | Over | None
"""An axis, neighbouring axes, blocks or tiles, or `None` for all axes."""


def groups(axis: Axes) -> Value:
    """The axes, and the sides of a block or a tile."""
    if isinstance(axis, Over):
        return constant("over", ([operator.index(axis.axis)], list(map(operator.index, axis.sides))))
    axes = None if axis is None else list(map(operator.index, axis if isinstance(axis, Sequence) else [axis]))
    return constant("over", (axes, []))


def operand(value: Any) -> Any:
    if isinstance(plain(value), (Expr, Number, int, float)):
        return value
    if isinstance(value, Array) or framework_of(type(value)):
        raise TypeError("a fused function cannot reach an array from outside; pass it as an argument")
    raise TypeError(f"an operand is an expression or a number, not a {type(value).__name__}")


def optional(value: Any) -> Any:
    return None if value is None else operand(value)


def expression(value: Any) -> Expr:
    if not isinstance(value, Expr):
        raise TypeError(f"expected an array or an expression, not a {type(value).__name__.lower()}")
    return value


def mode(round: Round | None, overflow: Overflow | None, seed: Any, offset: Any) -> list[Any]:
    """The arguments that say how a step rounds."""
    if seed is None and round == "stochastic":
        raise ValueError("stochastic rounding needs a seed")
    if seed is not None and round not in (None, "stochastic"):
        raise ValueError(f"a seed asks for stochastic rounding, which cannot also be {round!r}")
    if not all(isinstance(name, str | None) for name in (round, overflow)):
        raise TypeError("round and overflow are names, such as 'up' and 'saturate'")
    return [round if seed is None else None, overflow, optional(seed), operand(offset)]


def axis_of(x: Expr, axis: int) -> int:
    """For indexed rows."""
    if x._step.is_list and operator.index(axis) < 0:
        raise ValueError("the arrays of a list may differ in rank, so count this axis from the start")
    return operator.index(axis)


def scheme_step(name: str, arguments: Sequence[Any], parts: int | None = None) -> Step:
    step = Step(name, arguments, parts)
    if step.is_list:
        raise TypeError(f"`{name}` takes one array at a time inside a fused function, not a list")
    return step


class Expr(Value):
    """Stands for an array, or for what is computed from arrays, while `fuse` traces a function.

    Operands have one type, with no promotion, and broadcast as in NumPy. On integers `/` truncates, and `%` is its
    remainder. A reduction keeps its axes, with length 1, so that its result broadcasts back.
    """

    __slots__ = ("dtype",)

    def __init__(self, step: Step, dtype: str, index: int = 0) -> None:
        super().__init__(step, index)
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"<castiron.Expr of {self.dtype}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression has no value to branch on; use `condition.select(a, b)`, `&` and `|`")

    def _apply(self, name: str, *others: Operand) -> Expr:
        return Expr(Step(name, [self, *map(operand, others)]), self.dtype)

    def _reflected(self, name: str, other: Operand) -> Expr:
        return Expr(Step(name, [operand(other), self]), self.dtype)

    def _predicate(self, name: str, *others: Operand) -> Expr:
        return Expr(Step(name, [self, *map(operand, others)]), "bool")

    def cast(
        self,
        dtype: DType,
        *,
        round: Round | None = None,
        overflow: Overflow | None = None,
        seed: int | None = None,
        offset: Expr | int = 0,
    ) -> Expr:
        """Rounds once to another type. See `castiron.cast`."""
        name = dtype_name(dtype)
        return Expr(Step("cast", [self, name, *mode(round, overflow, seed, offset)]), name)

    def cast_like(self, other: Expr) -> Expr:
        """`cast` to the type of another expression."""
        return self.cast(expression(other).dtype)

    def reinterpret(self, dtype: DType) -> Expr:
        """The same bits as another type of that width, which may not be `bool`."""
        name = dtype_name(dtype)
        return Expr(Step("reinterpret", [self, name]), name)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Expr:
        """Limits the value to a range. See `castiron.clip`."""
        return Expr(Step("clip", [self, optional(min), optional(max)]), self.dtype)

    def nan_to_num(
        self, nan: Operand | None = None, infinity: Operand | None = None, neg_infinity: Operand | None = None
    ) -> Expr:
        """Replaces NaN and the infinities: by default with 0, the largest finite value and the most negative one."""
        return Expr(Step("nan_to_num", [self, *map(optional, (nan, infinity, neg_infinity))]), self.dtype)

    def select(self, if_true: Operand, if_false: Operand) -> Expr:
        """`if_true` where this is true, and `if_false` elsewhere. Two numbers give `i64` or `f64`."""
        choices = [operand(if_true), operand(if_false)]
        of_numbers = "i64" if all(map(is_whole, choices)) else "f64"
        dtype = next((choice.dtype for choice in choices if isinstance(choice, Expr)), of_numbers)
        return Expr(Step("select", [self, *choices, dtype]), dtype)

    def take(self, axis: int, indices: Expr) -> Expr:
        """The rows along an axis that integers name. Their axes replace it, and an index outside it reads zeros."""
        return Expr(Step("take", [self, axis_of(self, axis), expression(indices)]), self.dtype)

    def put(self, axis: int, indices: Expr) -> Expr:
        """As a result with an `out`: goes to the rows of that which integers name. An index outside it is skipped."""
        return Expr(Step("put", [self, axis_of(self, axis), expression(indices)]), self.dtype)

    def out_of_range(self, length: int) -> Expr:
        """Which indices, other than -1, are outside `range(length)`. Its `max` says whether any is."""
        return Expr(Step("out_of_range", [self, operand(length)]), "bool")

    def quantize(
        self,
        scheme: Scheme | str,
        *,
        scales: Expr | None = None,
        zero_points: Expr | None = None,
        peak: Expr | None = None,
    ) -> Quantized:
        """Finds the scales and casts the elements. See `castiron.quantize`."""
        scheme = in_plain_values(scheme)
        described, dtypes = constant("scheme", scheme._calls), _native.part_dtypes(scheme._calls)
        if scales is None and scheme._is_affine():
            raise ValueError(f"{scheme} needs scales from you; pass `scales`, or use `Scheme.int`")
        if scales is None and zero_points is None:
            places = [place for place, dtype in enumerate(dtypes) if dtype]
            step = scheme_step("quantize", [self, described, None if peak is None else expression(peak)], len(places))
            parts = [Expr(step, dtype, places.index(place)) if dtype else None for place, dtype in enumerate(dtypes)]
            return Quantized(scheme, *parts)
        if peak is not None:
            raise TypeError("with given scales there is no use for a peak")
        given = [expression(scales), None if zero_points is None else expression(zero_points)]
        elements = Expr(scheme_step("quantize_affine", [self, described, *given]), str(dtypes[0]))
        return Quantized(scheme, elements, scales, None, zero_points)

    @staticmethod
    def custom(code: str, dtype: DType, *arguments: Expr) -> Expr:
        """An operation written as a CUDA C++ expression of `x0`, `x1` and so on. Other devices refuse it.

        The code runs on the GPU unchecked. It must depend only on its arguments, and be defined for all their values.
        """
        name = dtype_name(dtype)
        return Expr(Step("custom", [code, name, *map(expression, arguments)]), name)

    def sum(self, axis: Axes = None) -> Expr:
        """Each group's sum, by a fixed tree, so that its bits depend on its elements alone. Integers wrap."""
        return Expr(Step("sum", [self, groups(axis)]), self.dtype)

    def mean(self, axis: Axes = None) -> Expr:
        """Each group's unrounded sum, divided by its number of elements."""
        return Expr(Step("mean", [self, groups(axis)]), self.dtype)

    def max(self, axis: Axes = None) -> Expr:
        """Each group's greatest element; NaN if any is."""
        return Expr(Step("max", [self, groups(axis)]), self.dtype)

    def min(self, axis: Axes = None) -> Expr:
        """Each group's least element; NaN if any is."""
        return Expr(Step("min", [self, groups(axis)]), self.dtype)

    def amax(self, axis: Axes = None) -> Expr:
        """Each group's largest magnitude; NaN if any element is."""
        return Expr(Step("amax", [self, groups(axis)]), self.dtype)

    def argmax(self, axis: Axes = None) -> Expr:
        """The `i64` number, within its group, of the first greatest element or the first NaN."""
        return Expr(Step("argmax", [self, groups(axis)]), "i64")

    def argmin(self, axis: Axes = None) -> Expr:
        """The `i64` number, within its group, of the first least element or the first NaN."""
        return Expr(Step("argmin", [self, groups(axis)]), "i64")

    def index(self, axis: Axes = None) -> Expr:
        """Each element's `i64` number in its group, which must be of whole axes. The other axes have length 1."""
        return Expr(Step("index", [self, groups(axis)]), "i64")

    def repeat(self, axis: Axes = None) -> Expr:
        """Takes each element of an argument to stand for a group, as the result of a reduction does."""
        return Expr(Step("repeat", [self, groups(axis)]), self.dtype)

    def _over_list(self, name: str) -> Expr:
        if not self._step.is_list:
            raise TypeError(f"`{name}` is for what is computed from a list of arrays")
        return self._apply(name)

    def list_sum(self) -> Expr:
        """The sum of all elements of a list's arrays, with rank 0: of each array, and then of those sums in order."""
        return self._over_list("list_sum")

    def list_max(self) -> Expr:
        """The greatest element in all of a list's arrays, with rank 0."""
        return self._over_list("list_max")

    def list_min(self) -> Expr:
        """The least element in all of a list's arrays, with rank 0."""
        return self._over_list("list_min")

    def list_amax(self) -> Expr:
        """The largest magnitude in all of a list's arrays, with rank 0."""
        return self._over_list("list_amax")

    def stack(self) -> Expr:
        """A vector of what has one element for each array of a list, such as its `sum()`."""
        return self._over_list("stack")

    def mul_add(self, factor: Operand, addend: Operand) -> Expr:
        """`self * factor + addend`, with one rounding. Nothing else is ever contracted."""
        return self._apply("mul_add", factor, addend)

    def minimum(self, other: Operand) -> Expr:
        """The lesser value; NaN if either is. -0 is below +0."""
        return self._apply("minimum", other)

    def maximum(self, other: Operand) -> Expr:
        """The greater value; NaN if either is. -0 is below +0."""
        return self._apply("maximum", other)

    def pow(self, exponent: Operand) -> Expr:
        """This value to a power, with the special cases of C's `pow`."""
        return self._apply("pow", exponent)

    def abs(self) -> Expr:
        """The magnitude. The least value of a signed integer wraps to itself."""
        return self._apply("abs")

    def sign(self) -> Expr:
        """-1, 1, or the value itself if it is zero or NaN."""
        return self._apply("sign")

    def relu(self) -> Expr:
        """`maximum(0)`."""
        return self._apply("relu")

    def floor(self) -> Expr:
        """Rounds down to a whole number."""
        return self._apply("floor")

    def ceil(self) -> Expr:
        """Rounds up to a whole number."""
        return self._apply("ceil")

    def round(self) -> Expr:
        """Rounds to the nearest whole number, and a tie to the even one."""
        return self._apply("round")

    def trunc(self) -> Expr:
        """Rounds toward zero to a whole number."""
        return self._apply("trunc")

    def sqrt(self) -> Expr:
        """The correctly rounded square root."""
        return self._apply("sqrt")

    def rsqrt(self) -> Expr:
        """`1 / sqrt(x)`, each step correctly rounded."""
        return self._apply("rsqrt")

    def recip(self) -> Expr:
        """`1 / x`."""
        return self._apply("recip")

    def exp(self) -> Expr:
        """e to this power."""
        return self._apply("exp")

    def log(self) -> Expr:
        """The natural logarithm."""
        return self._apply("log")

    def sin(self) -> Expr:
        """The sine, in radians."""
        return self._apply("sin")

    def cos(self) -> Expr:
        """The cosine, in radians."""
        return self._apply("cos")

    def tanh(self) -> Expr:
        """The hyperbolic tangent."""
        return self._apply("tanh")

    def erf(self) -> Expr:
        """The error function."""
        return self._apply("erf")

    def sigmoid(self) -> Expr:
        """`1 / (1 + exp(-x))`."""
        return self._apply("sigmoid")

    def silu(self) -> Expr:
        """`x * sigmoid(x)`."""
        return self._apply("silu")

    def gelu(self) -> Expr:
        """`x / 2 * (1 + erf(x / sqrt(2)))`."""
        return self._apply("gelu")

    def gelu_tanh(self) -> Expr:
        """The `tanh` approximation to `gelu`."""
        return self._apply("gelu_tanh")

    def is_nan(self) -> Expr:
        """Whether the value is NaN."""
        return self._predicate("is_nan")

    def is_finite(self) -> Expr:
        """Whether the value is neither NaN nor an infinity."""
        return self._predicate("is_finite")

    def eq(self, other: Operand) -> Expr:
        """`==`, which is false for NaN."""
        return self._predicate("eq", other)

    def ne(self, other: Operand) -> Expr:
        """`!=`, which is true for NaN."""
        return self._predicate("ne", other)

    def lt(self, other: Operand) -> Expr:
        """`<`."""
        return self._predicate("lt", other)

    def le(self, other: Operand) -> Expr:
        """`<=`."""
        return self._predicate("le", other)

    def gt(self, other: Operand) -> Expr:
        """`>`."""
        return self._predicate("gt", other)

    def ge(self, other: Operand) -> Expr:
        """`>=`."""
        return self._predicate("ge", other)

    __eq__, __ne__ = eq, ne  # type: ignore[assignment]
    __lt__, __le__, __gt__, __ge__, __abs__, __pow__ = lt, le, gt, ge, abs, pow

    def __neg__(self) -> Expr:
        return self._apply("neg")

    def __invert__(self) -> Expr:
        return self._apply("not")

    def __add__(self, other: Operand) -> Expr:
        return self._apply("add", other)

    def __radd__(self, other: Operand) -> Expr:
        return self._reflected("add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self._apply("sub", other)

    def __rsub__(self, other: Operand) -> Expr:
        return self._reflected("sub", other)

    def __mul__(self, other: Operand) -> Expr:
        return self._apply("mul", other)

    def __rmul__(self, other: Operand) -> Expr:
        return self._reflected("mul", other)

    def __truediv__(self, other: Operand) -> Expr:
        return self._apply("div", other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return self._reflected("div", other)

    def __mod__(self, other: Operand) -> Expr:
        return self._apply("rem", other)

    def __rmod__(self, other: Operand) -> Expr:
        return self._reflected("rem", other)

    def __and__(self, other: Operand) -> Expr:
        return self._apply("and", other)

    def __rand__(self, other: Operand) -> Expr:
        return self._reflected("and", other)

    def __or__(self, other: Operand) -> Expr:
        return self._apply("or", other)

    def __ror__(self, other: Operand) -> Expr:
        return self._reflected("or", other)

    def __xor__(self, other: Operand) -> Expr:
        return self._apply("xor", other)

    def __rxor__(self, other: Operand) -> Expr:
        return self._reflected("xor", other)

    def __lshift__(self, other: Operand) -> Expr:
        return self._apply("shl", other)

    def __rlshift__(self, other: Operand) -> Expr:
        return self._reflected("shl", other)

    def __rshift__(self, other: Operand) -> Expr:
        return self._apply("shr", other)

    def __rrshift__(self, other: Operand) -> Expr:
        return self._reflected("shr", other)

    def __rpow__(self, other: Operand) -> Expr:
        return self._reflected("pow", other)


Operand: TypeAlias = Expr | float


def decode(quantized: Quantized) -> Expr:
    """The `f32` values that a quantised value's expressions stand for."""
    elements, scales, *others = quantized._parts()
    parts = [expression(elements), expression(scales), *(None if part is None else expression(part) for part in others)]
    return Expr(
        scheme_step("dequantize", [constant("scheme", in_plain_values(quantized.scheme)._calls), *parts]), "f32"
    )
