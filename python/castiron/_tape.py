"""The record of a traced function: a list of steps, which the native half replays as the library's expressions.

A step is a name and a detail. That of an argument or a constant says which it is, and that of any other step is a list of
the results of earlier ones, each as `(step, index)`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from castiron._frameworks import is_from

Calculation: TypeAlias = Callable[[Sequence[Any]], Any]
"""Gives a number, from those that a function was called with."""

OVER_LISTS = ("stack", "list_sum", "list_max", "list_min", "list_amax")


class ValuesNeeded(BaseException):
    """The function looked at a number, in a trace that was begun without their values."""


class Trace:
    """One run of a function on stand-ins."""

    def __init__(self, numbers: Sequence[Any] | None) -> None:
        self.numbers = numbers
        # The numbers whose values the function has looked at, for which alone its tape then holds.
        self.pinned: set[int] = set()


class Step:
    __slots__ = ("arguments", "detail", "is_list", "name", "trace")

    def __init__(
        self, name: str, arguments: Sequence[Any] = (), detail: Any = None, trace: Trace | None = None
    ) -> None:
        self.name, self.detail, self.trace = name, detail, trace
        self.arguments: list[Value] = [value_of(argument) for argument in arguments]
        # Whether it has a result for each item of a list.
        self.is_list: bool = name not in OVER_LISTS and any(argument._step.is_list for argument in self.arguments)


class Value:
    """One of a step's results."""

    __slots__ = ("_index", "_step")
    # NumPy's scalars then leave `scalar * value` to this class.
    __array_ufunc__ = None

    def __init__(self, step: Step, index: int = 0) -> None:
        self._step, self._index = step, index


def is_number(kind: type) -> bool:
    """Whether values of this type are kernel arguments. A `bool` is not, since functions branch on it."""
    if is_from(kind, "numpy", "generic"):
        return not (issubclass(kind, (str, bytes)) or is_from(kind, "numpy", "bool_"))
    return kind in (int, float)


def plain(number: Any) -> Any:
    return number.item() if is_from(type(number), "numpy", "generic") else number


def constant(name: str, detail: Any) -> Value:
    return Value(Step(name, detail=detail))


def value_of(argument: Any) -> Value:
    if isinstance(argument, Value):
        return argument
    return constant("none" if argument is None else "text" if isinstance(argument, str) else "literal", argument)


def _arithmetic(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, name)

    def method(self: Number, *others: Any) -> Any:
        if not all(isinstance(plain(other), (Number, int, float)) for other in others):
            return NotImplemented
        operands = [*map(plain, others), self] if reflected else [self, *map(plain, others)]
        numbers = [each for each in operands if isinstance(each, Number)]
        if any(number._step.trace is not self._step.trace for number in numbers):
            raise ValueError(FOREIGN)

        def calculate(given: Sequence[Any]) -> Any:
            return function(*[each._calculate(given) if isinstance(each, Number) else each for each in operands])

        is_integer = name not in ("truediv", "pow") and all(map(is_whole, operands))
        sources = frozenset().union(*(number._sources for number in numbers))
        return Number(Step("number", trace=self._step.trace), calculate, sources, is_integer)

    return method


def _looking(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if any(isinstance(other, Value) and not isinstance(other, Number) for other in others):
            return NotImplemented
        return function(*map(known, (self, *others)))

    return method


class Number(Value):
    """Stands for a number that was passed to a fused function.

    Arithmetic on it is Python's own, and is done again at each call. Any other use looks at its value, and so has the
    function traced again for another.
    """

    __slots__ = ("_calculate", "_is_integer", "_sources")

    def __init__(self, step: Step, calculate: Calculation, sources: frozenset[int], is_integer: bool) -> None:
        super().__init__(step)
        self._calculate, self._sources, self._is_integer = calculate, sources, is_integer

    def __repr__(self) -> str:
        return "<a number that was passed to a fused function>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (hasattr(int, name) or hasattr(float, name)):
            raise AttributeError(f"a number has no attribute {name!r}; pass an array to make it an expression")
        return getattr(known(self), name)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and_", "or_", "xor"):
    setattr(Number, f"__{_name.rstrip('_')}__", _arithmetic(_name))
    setattr(Number, f"__r{_name.rstrip('_')}__", _arithmetic(_name, reflected=True))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Number, f"__{_name}__", _arithmetic(_name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "index"):
    setattr(Number, f"__{_name}__", _looking(getattr(operator, _name)))
for _function in (bool, int, float, str, round, hash, format, divmod):
    setattr(Number, f"__{_function.__name__}__", _looking(_function))

FOREIGN = "the function uses a value from the trace of another; pass it as an argument"


def is_whole(number: Any) -> bool:
    return number._is_integer if isinstance(number, Number) else isinstance(plain(number), int)


def known(argument: Any) -> Any:
    """A `Number`'s value in the call that is being traced, and anything else as it is."""
    if isinstance(argument, (tuple, list)):
        return tuple(map(known, argument))
    if not isinstance(argument, Number):
        return plain(argument)
    trace = argument._step.trace
    if trace is None or trace.numbers is None:
        raise ValuesNeeded
    trace.pinned |= argument._sources
    return argument._calculate(trace.numbers)


class Recording:
    """The steps that some outputs depend on, each after its arguments, in the form that `_native.Tape` takes."""

    def __init__(self, trace: Trace, outputs: Sequence[Value]) -> None:
        self.places: dict[Step, int] = {}
        self.numbers: list[Number] = []
        pending = list(reversed(outputs))
        while pending:
            value = pending.pop()
            step = value._step
            if step.trace not in (None, trace):
                raise ValueError(FOREIGN)
            if missing := [argument for argument in reversed(step.arguments) if argument._step not in self.places]:
                pending += [value, *missing]
            elif step not in self.places:
                self.places[step] = len(self.places)
                if isinstance(value, Number):
                    self.numbers.append(value)
        # Unless the function calculates with its numbers, the tape's are the call's own.
        self.calculates = any(number._step.detail is None for number in self.numbers)
        self.outputs = outputs

    def reference(self, value: Value) -> tuple[int, int]:
        return self.places[value._step], value._index

    def steps(self) -> list[tuple[str, Any]]:
        calculated = {number._step: place for place, number in enumerate(self.numbers) if self.calculates}
        return [
            (step.name, list(map(self.reference, step.arguments)) or calculated.get(step, step.detail))
            for step in self.places
        ]

    def products(self) -> list[tuple[tuple[int, int], int, bool]]:
        """Each output, but that the parts of a quantised value are one product where they follow one another."""
        products, references = [], list(map(self.reference, self.outputs))
        start = 0
        while start < len(references):
            step = self.outputs[start]._step
            whole = [(self.places[step], part) for part in range(step.detail if step.name == "quantize" else 0)]
            parts = len(whole) if whole and references[start : start + len(whole)] == whole else 1
            products.append((references[start], parts, step.is_list))
            start += parts
        return products

    def held_arrays(self) -> list[int]:
        """The array arguments that the library takes only as tensors."""
        held: list[Step] = []
        for step in self.places:
            if step.name == "quantize_affine":
                held += self.places
            elif step.name in ("quantize", "dequantize"):
                held += [argument._step for argument in step.arguments[1:]]
        return sorted({step.detail for step in held if step.name == "array"})

    def derivation(self) -> Callable[[Sequence[Any]], list[Any]] | None:
        """Gives the tape's numbers from the call's."""
        calculations = [number._calculate for number in self.numbers]

        def derive(given: Sequence[Any]) -> list[Any]:
            values = [number if type(number) in (int, float) else plain(number) for number in given]
            return [calculate(values) for calculate in calculations]

        return derive if self.calculates else None
