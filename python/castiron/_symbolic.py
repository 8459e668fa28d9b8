"""The shapes of results where torch.compile has made symbols of the arguments' lengths.

The library infers shapes from numbers. So this asks it again with one length changed, and sees what follows. A result's
length is nearly always one argument's, or that over a block's length, rounded up. A symbol on which a result depends in
another way is made a constant, which costs a compilation for each of its values but is still right.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

Described: TypeAlias = tuple[str, Sequence[Any], Sequence[int]]
"""A type, a shape and strides."""
Arrays: TypeAlias = Sequence[tuple[Sequence[Described], bool]]
"""For each argument: its arrays, and whether it is a list."""

# Long enough to tell one block's length from the next.
LONG, LONGEST_BLOCK = 1 << 30, 1 << 14


def example(number: Any) -> Any:
    """A number, or the value that a symbol has in the call that is being compiled."""
    if isinstance(number, (int, float)):
        return number
    return int(number) if number.node.hint is None else number.node.hint


def scaled(length: Any, ratio: Fraction) -> Any:
    return (length * ratio.numerator + ratio.denominator - 1) // ratio.denominator


def symbolic_shapes(infer: Callable[[Arrays], list[Described]], arrays: Arrays) -> list[Described]:
    def with_length(old: int, new: int) -> list[Described]:
        def at(length: Any) -> int:
            return int(new if not isinstance(length, int) and example(length) == old else example(length))

        # Strides decide only the results' layout, which is taken from the examples.
        return infer(
            [
                ([(dtype, list(map(at, shape)), strides) for dtype, shape, strides in it], is_list)
                for it, is_list in arrays
            ]
        )

    def lengths(results: list[Described]) -> list[int]:
        return [length for _, shape, _ in results for length in shape]

    symbols: dict[int, Any] = {}
    for length in (length for items, _ in arrays for _, shape, _ in items for length in shape):
        # Lengths that are equal here change together, and the comparison makes torch.compile check that they stay so.
        if not isinstance(length, int) and symbols.setdefault(example(length), length) != length:
            raise AssertionError("symbols with one value differ")
    results = with_length(-1, -1)
    examples = lengths(results)
    found: list[Any] = list(examples)
    for value, symbol in symbols.items():
        try:
            long, longer = lengths(with_length(value, LONG)), lengths(with_length(value, LONG + 1))
        except ValueError:
            int(symbol)
            continue
        changed = [axis for axis, length in enumerate(examples) if long[axis] != length]
        ratios = {axis: Fraction(long[axis], LONG).limit_denominator(LONGEST_BLOCK) for axis in changed}
        if all(
            isinstance(found[axis], int)
            and [scaled(length, ratio) for length in (value, LONG, LONG + 1)]
            == [examples[axis], long[axis], longer[axis]]
            for axis, ratio in ratios.items()
        ):
            found = [scaled(symbol, ratios[axis]) if axis in ratios else length for axis, length in enumerate(found)]
        else:
            int(symbol)
    rest = iter(found)
    return [(dtype, [next(rest) for _ in shape], strides) for dtype, shape, strides in results]
