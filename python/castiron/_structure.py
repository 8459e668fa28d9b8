"""Arguments and results as a flat list of leaves, and a *layout* that says how they nest.

A list of arrays is one leaf. torch.compile follows `flatten` and `rebuild`, so they call nothing native.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from castiron._expr import Over
from castiron._quantized import Quantized
from castiron._scheme import Scheme, in_plain_values

Layout: TypeAlias = tuple[Any, ...]
"""A kind, what is particular to it, and the layouts of its items."""

LEAF: Layout = ("leaf", None, ())
ABSENT: Layout = ("absent", None, ())


def flatten(value: Any, leaves: list[Any]) -> Layout:
    """Appends the leaves."""
    if value is None:
        return ABSENT
    if not isinstance(value, (tuple, list, dict, Quantized, Scheme, Over)) or is_list_of_arrays(value):
        leaves.append(value)
        return LEAF
    if isinstance(value, (tuple, list)):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return kind, None, tuple([flatten(item, leaves) for item in value])
    if isinstance(value, dict):
        return "dict", tuple(value), tuple([flatten(item, leaves) for item in value.values()])
    if isinstance(value, Quantized):
        return "quantized", value.scheme._calls, tuple([flatten(part, leaves) for part in value._parts()])
    return ("scheme", value._calls, ()) if isinstance(value, Scheme) else ("over", (value.axis, value.sides), ())


def is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list) and (not value or hasattr(value[0], "__dlpack__"))


def rebuild(layout: Layout, leaves: Iterator[Any]) -> Any:
    kind, detail, inner = layout
    if kind == "leaf":
        return next(leaves)
    if kind == "absent":
        return None
    items = [rebuild(item, leaves) for item in inner]
    if kind in ("tuple", "list"):
        return tuple(items) if kind == "tuple" else items
    if kind == "quantized":
        return Quantized(Scheme(detail), *items)
    if kind == "dict":
        return dict(zip(detail, items, strict=True))
    return Scheme(detail) if kind == "scheme" else Over(*detail)


def rebuilder(layout: Layout) -> Callable[[list[Any]], Any] | None:
    """`rebuild` for a list of leaves, and quick for the usual results. `None` if the one leaf is the result."""
    kind, detail, inner = layout
    if kind == "tuple" and set(inner) == {LEAF}:
        return tuple
    if kind == "quantized" and inner == (LEAF, LEAF, ABSENT, ABSENT):
        scheme = Scheme(detail)
        return lambda leaves: Quantized(scheme, *leaves)
    return None if kind == "leaf" else lambda leaves: rebuild(layout, iter(leaves))


def destinations(layout: Layout, out: Any) -> list[Any]:
    """For each leaf of the results: the leaf of `out` that it goes to, or `None` for a new array."""
    kind, detail, inner = layout
    if kind == "leaf" and not isinstance(out, (Quantized, tuple, list, dict)):
        return [out]
    if out is None:
        parts: Any = [None] * len(inner)
    elif kind == "quantized" and isinstance(out, Quantized):
        if in_plain_values(out.scheme) != in_plain_values(Scheme(detail)):
            raise ValueError(f"the result is of {Scheme(detail)}, but `out` is of {out.scheme}")
        parts = out._parts()
        if any((part is None) != (item == ABSENT) for part, item in zip(parts, inner, strict=True)):
            raise ValueError(f"`out` does not have the parts that {out.scheme} has")
    elif kind == "dict" and isinstance(out, dict) and all(key in detail for key in out):
        parts = [out.get(key) for key in detail]
    elif kind in ("tuple", "list") and isinstance(out, (tuple, list)) and len(out) == len(inner):
        parts = out
    else:
        names = {"leaf": "an array", "quantized": "a Quantized", "dict": f"a dict of {detail}", "absent": "None"}
        raise TypeError(f"`out` must be {names.get(kind, f'a tuple of {len(inner)}')}, as the result is")
    return [leaf for item, part in zip(inner, parts, strict=True) for leaf in destinations(item, part)]
