"""Fused functions as operators of PyTorch's, so that torch.compile keeps them in its graph.

torch.compile follows `call`. The graph then holds an operator and the name of a `Call`, which runs as any other call
does. The name is a digest of all that the results' shapes depend on, because graphs are cached across processes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from castiron import _native
from castiron._array import SUB_BYTE, Array, byte_shape, dtype_name
from castiron._frameworks import row_major, torch_dtype
from castiron._fuse import TRACES
from castiron._structure import Layout, flatten, rebuild
from castiron._symbolic import Described, example, symbolic_shapes
from castiron._tape import ValuesNeeded

Kind: TypeAlias = tuple[Any, ...]
"""How a leaf travels: `("static", value)`, `("number", 0 or 0.0)`, or `("arrays", dtype, length, has_shapes)`.

The length is `None` for one array. With `has_shapes`, each tensor is followed by an empty one whose leading axes are
the elements', as the types that PyTorch lacks or counts in pairs need.
"""

FP4_PAIRS = getattr(torch, "float4_e2m1fn_x2", None)


def takes(leaves: Sequence[Any]) -> bool:
    firsts = [leaf[0] if isinstance(leaf, list) and leaf else leaf for leaf in leaves]
    return any(isinstance(it.bytes if isinstance(it, Array) else it, torch.Tensor) for it in firsts)


def pack(leaf: Any, tensors: list[Any], numbers: list[Any], has_shapes: bool = False) -> Kind:
    if isinstance(leaf, (int, float)) and not isinstance(leaf, bool):
        numbers.append(leaf)
        return "number", 0 if isinstance(leaf, int) else 0.0
    if not isinstance(leaf, (list, Array, torch.Tensor)):
        return "static", leaf
    items = leaf if isinstance(leaf, list) else [leaf]
    has_shapes = has_shapes or any(isinstance(item, Array) or item.dtype == FP4_PAIRS for item in items)
    for item in items:
        tensors.append(item.bytes if isinstance(item, Array) else item)
        if has_shapes:
            tensors.append(tensors[-1].new_empty((*element_shape(item), 0), dtype=torch.uint8))
    return "arrays", items[0].dtype, len(items) if isinstance(leaf, list) else None, has_shapes


def element_shape(array: Any) -> list[Any]:
    shape = list(array.shape)
    if not isinstance(array, Array) and array.dtype == FP4_PAIRS:
        is_transposed = len(shape) > 1 and array.stride(-1) != 1 and array.stride(-2) == 1
        shape[-2 if is_transposed else -1] *= 2
    return shape


def unpack(kind: Kind, tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    if kind[0] != "arrays":
        return next(numbers) if kind[0] == "number" else kind[1]
    _, dtype, length, has_shapes = kind
    items = []
    for _ in range(1 if length is None else length):
        items.append(next(tensors))
        shape = next(tensors).shape[:-1] if has_shapes else None
        if has_shapes and items[-1].dtype == torch.uint8:
            items[-1] = Array(items[-1], dtype, shape)
    return items[0] if length is None else items


class Call:
    """A fused function, with all about a call but its tensors and numbers."""

    def __init__(self, name: str, layouts: tuple[Layout, Layout], kinds: Any, outs: Any, values: Any) -> None:
        traces, numbers = TRACES[name], iter(values or ())
        described = [
            ("array" if kind[2] is None else "list", dtype_name(kind[1]))
            if kind[0] == "arrays"
            else (kind[0], next(numbers, kind[1]) if kind[0] == "number" else kind[1])
            for kind in kinds
        ]
        self.traced = traced = traces.find(layouts[0], described, knows_values=values is not None)
        self.run, self.layout, self.kinds = _native.Function(traces.plan).run, layouts[0], kinds
        self.places = tuple(traced.places(layouts[1], len(outs)))
        length = next((kind[2] for kind in kinds if kind[0] == "arrays" and kind[2] is not None), None)
        self.results = tuple(
            ("arrays", dtype, length if is_list else None, dtype in SUB_BYTE) if place is None else outs[place]
            for (dtype, is_list), place in zip(traced.outputs, self.places, strict=True)
        )
        self.new = tuple(kind for kind, place in zip(self.results, self.places, strict=True) if place is None)

    def arguments(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[Any, ...]:
        sources = iter(tensors), iter(numbers)
        return tuple(unpack(kind, *sources) for kind in self.kinds)

    def empty_results(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        """Tensors for the results that have no destination. Their sizes may be symbols."""
        arrays: list[tuple[list[Described], bool]] = []
        for kind, leaf in zip(self.kinds, self.arguments(tensors, numbers), strict=True):
            if kind[0] == "arrays":
                arrays.append(([describe(item) for item in (leaf if kind[2] else [leaf])], kind[2] is not None))
        values, is_new = list(map(example, numbers)), [place is None for place in self.places]
        values = self.traced.derive(values) if self.traced.derive else values

        def infer(arrays: Any) -> list[Described]:
            results = zip(_native.results(self.traced.tape, arrays, values, is_new), is_new, strict=True)
            return [item for items, is_wanted in results if is_wanted for item in items]

        return [it for result in symbolic_shapes(infer, arrays) for it in empty(*result, tensors[0].device)]


def describe(array: Any) -> Described:
    shape, dtype = element_shape(array), dtype_name(array.dtype)
    is_plain = not isinstance(array, Array) and dtype not in SUB_BYTE
    return dtype, shape, [example(it) for it in array.stride()] if is_plain else row_major(list(map(example, shape)))


def empty(dtype: str, shape: Sequence[Any], strides: Sequence[int], device: Any) -> list[Any]:
    own, stored = torch_dtype(torch, dtype, shape) or (torch.uint8, byte_shape(dtype, shape))
    if dtype in SUB_BYTE:
        # The last byte of an odd number of elements is only half written.
        new = torch.zeros if own == torch.uint8 and len(stored) == 1 else torch.empty
        return [new(stored, dtype=own, device=device), torch.empty((*shape, 0), dtype=torch.uint8, device=device)]
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return [torch.empty_permuted(shape, order, dtype=own, device=device)]


class Calls:
    """Each `Call` by its name. torch.compile would not see what is added to a dict while it works."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def register(name: str, layouts: tuple[Layout, Layout], kinds: Any, outs: Any, values: Any) -> str:
    """Gives the name of a `Call`, or "" if the function looks at its numbers and `values` is `None`."""
    try:
        new = Call(name, layouts, kinds, outs, values)
    except ValuesNeeded:
        return ""
    described = name, layouts, kinds, outs, values, new.traced.record
    key = f"call_{hashlib.sha256(repr(described).encode()).hexdigest()[:32]}"
    if not hasattr(Calls, key):
        setattr(Calls, key, new)
    return key


def call(name: str, layouts: tuple[Layout, Layout], leaves: Sequence[Any], outs: Sequence[Any]) -> Any:
    tensors: list[Any] = []
    numbers: list[Any] = []
    given: list[Any] = []
    kinds = tuple([pack(leaf, tensors, numbers) for leaf in leaves])
    out_kinds = tuple([pack(leaf, given, []) for leaf in outs])
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors + given):
        raise RuntimeError(_native.NO_GRADIENTS)
    # Giving the numbers' values makes constants of them, and so has each compiled for.
    key = register(name, layouts, kinds, out_kinds, None) or register(name, layouts, kinds, out_kinds, tuple(numbers))
    this: Call = getattr(Calls, key)
    if not outs:
        made = torch.ops.castiron.run(key, tensors, numbers)
    else:
        made = torch.ops.castiron.empty_results(key, tensors, numbers) if this.new else []
    sources = iter(made), iter(())
    new = iter([unpack(kind, *sources) for kind in this.new])
    results = [next(new) if place is None else outs[place] for place in this.places]
    if outs:
        targets: list[Any] = []
        for result in results:
            pack(result, targets, [])
        torch.ops.castiron.run_into(key, tensors, numbers, targets)
    return rebuild(this.traced.results, iter(results))


def run(key: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    this: Call = getattr(Calls, key)
    results: list[Any] = []
    made: list[Any] = []
    flatten(this.run((this.layout, flatten(None, [])), this.arguments(tensors, numbers), ()), results)
    for result in results:
        pack(result, made, [])
    return made


def run_into(key: str, tensors: Sequence[Any], numbers: Sequence[Any], targets: Sequence[Any]) -> None:
    this: Call = getattr(Calls, key)
    sources = iter(targets), iter(())
    outs = tuple(unpack(kind, *sources) for kind in this.results)
    this.run((this.layout, this.traced.results), this.arguments(tensors, numbers), outs)


def empty_results(key: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    this: Call = getattr(Calls, key)
    return this.empty_results(tensors, numbers)


LIBRARY: Any = torch.library.Library("castiron", "DEF")  # type: ignore[no-untyped-call, unused-ignore]


def define(real: Callable[..., Any], fake: Callable[..., Any], rest: str) -> None:
    name = real.__name__
    LIBRARY.define(f"{name}(str key, Tensor[] tensors, Scalar[] numbers{rest}", tags=torch.Tag.pt2_compliant_tag)
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"castiron::{name}", fake, lib=LIBRARY)


define(run, empty_results, ") -> Tensor[]")
define(empty_results, empty_results, ") -> Tensor[]")
define(run_into, lambda *_: None, ", Tensor(a!)[] targets) -> ()")
