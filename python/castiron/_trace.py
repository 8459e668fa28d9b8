"""Running a function on stand-ins, once for each set of types."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from castiron import _native
from castiron._expr import Expr
from castiron._structure import Layout, destinations, flatten, rebuild, rebuilder
from castiron._tape import Number, Recording, Step, Trace, is_whole, plain

Kinds: TypeAlias = Sequence[tuple[str, Any]]
"""For each leaf of the arguments: "array" or "list" with its type, or "number" or "static" with its value."""

# With more traces than these, a function starts afresh.
MAX_KEYS, MAX_TRACES_OF_A_KEY = 1024, 16


class Traced:
    """A function's tape, and what the native half needs around it."""

    def __init__(self, function: Callable[..., Any], layout: Layout | None, kinds: Kinds, knows_values: bool) -> None:
        values = [plain(value) for kind, value in kinds if kind == "number"]
        trace = Trace(values if knows_values else None)
        leaves = stand_ins(trace, kinds)
        args, kwargs = (leaves, {}) if layout is None else rebuild(layout, iter(leaves))
        outputs: list[Any] = []
        self.results = results = flatten(function(*args, **kwargs), outputs)
        if strays := [output for output in outputs or [None] if not isinstance(output, Expr)]:
            raise TypeError(f"a fused function must return expressions of its arrays, not {strays[0]!r}")
        recording = Recording(trace, outputs)
        self.record = recording.steps(), recording.products(), recording.held_arrays()
        self.tape = _native.Tape(*self.record)
        self.outputs = tuple((output.dtype, output._step.is_list) for output in outputs)
        self.pinned = sorted(trace.pinned)
        self.pinned_values = self.values_pinned(values)
        self.derive = recording.derivation()
        self.rebuild = rebuilder(results)

    def values_pinned(self, numbers: Sequence[Any]) -> str:
        # Text tells the two zeros apart, and makes NaN equal itself.
        return repr([numbers[index] for index in self.pinned])

    def places(self, out: Layout, leaves: int) -> list[int | None]:
        """For each leaf of the results: the leaf of `out` that it goes to, or `None` for a new array."""
        return destinations(self.results, rebuild(out, iter(range(leaves))))


def stand_ins(trace: Trace, kinds: Kinds) -> list[Any]:
    leaves: list[Any] = []
    arrays = numbers = 0
    for kind, detail in kinds:
        if kind == "static":
            leaves.append(detail)
        elif kind == "number":
            step = Step("number", detail=numbers, trace=trace)
            leaves.append(Number(step, operator.itemgetter(numbers), frozenset([numbers]), is_whole(detail)))
            numbers += 1
        else:
            step = Step("array", detail=arrays, trace=trace)
            step.is_list = kind == "list"
            leaves.append(Expr(step, detail))
            arrays += 1
    return leaves


class Traces:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.known: dict[Any, list[Traced]] = {}

    def find(self, layout: Layout | None, kinds: Kinds, knows_values: bool = True) -> Traced:
        """Without a layout, the leaves are the positional arguments."""
        key = layout, *[is_whole(it) if kind == "number" else (kind, type(it), it) for kind, it in kinds]
        values, known = [plain(it) for kind, it in kinds if kind == "number"], self.known.get(key, [])
        for traced in known:
            if not traced.pinned or (knows_values and traced.values_pinned(values) == traced.pinned_values):
                return traced
        traced = Traced(self.function, layout, kinds, knows_values)
        if len(self.known) >= MAX_KEYS:
            self.known = {}
        self.known[key] = [traced, *known][:MAX_TRACES_OF_A_KEY]
        return traced

    def plan(self, layouts: tuple[Layout, Layout] | None, kinds: Kinds, outs: int) -> tuple[Traced, list[int | None]]:
        """What the native half asks when it meets new layouts."""
        layout, out = layouts or (None, flatten(0 if outs else None, []))
        traced = self.find(layout, kinds)
        return traced, traced.places(out, outs)
