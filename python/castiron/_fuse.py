"""Turning a function of expressions into one of arrays."""

from __future__ import annotations

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from sys import modules
from typing import Any, Literal

from castiron import _native
from castiron._array import Array
from castiron._frameworks import Framework, compiler_folders, framework_of
from castiron._quantized import Quantized
from castiron._structure import flatten
from castiron._tape import Value, is_number
from castiron._trace import Traces

# By a name, which torch.compile can hold as a constant, as it cannot a closure.
TRACES: weakref.WeakValueDictionary[str, Traces] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


def classify(kind: type) -> Framework | Literal["number", "bytes", "nested", "static"]:
    """What the native half makes of an argument of this type."""
    if is_number(kind):
        return "number"
    if issubclass(kind, Array):
        return "bytes"
    if issubclass(kind, (tuple, list, dict, Quantized, Value)):
        return "nested"
    return framework_of(kind) or "static"


_native.configure(classify, compiler_folders)


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function of expressions run on arrays, in the fewest passes over memory, usually one.

    The function is traced once for each set of types. Its arguments may be:

    - arrays and `Quantized` values, which it sees as expressions;
    - lists of arrays, all of one length, to each of whose items it is applied;
    - `int` and `float`, which are kernel arguments, so that another value traces and compiles nothing;
    - tuples and dicts of arguments;
    - anything else that can be hashed, for each value of which it is traced again.

    It returns expressions or `Quantized` values, alone or in a tuple or a dict. The fused function takes `out` too:
    destinations in the same arrangement, with `None` for a new array. They may be its arguments.

    Called on expressions, inside another fused function, it is simply the function.
    """
    if "out" in inspect.signature(function).parameters:
        raise TypeError("`out` is the fused function's own argument; return the results, or rename the parameter")
    name = f"#{next(_serial_numbers)}"
    TRACES[name] = traces = Traces(function)
    run = _native.Function(traces.plan).run

    @functools.wraps(function)
    def fused(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        is_compiling = "torch" in modules and modules["torch"].compiler.is_dynamo_compiling()
        if not (is_compiling or kwargs) and (result := run(None, args, out)) is not NotImplemented:
            return result
        leaves: list[Any] = []
        outs: list[Any] = []
        layouts = flatten((args, kwargs), leaves), flatten(out, outs)
        for leaf in leaves:
            if isinstance(leaf, Value):
                if outs:
                    raise TypeError("inside a fused function, return a result; `out` is for the call from outside")
                return function(*args, **kwargs)
        if is_compiling:
            from castiron import _torch

            if _torch.takes(leaves):
                return _torch.call(name, layouts, leaves, outs)
        return run(layouts, tuple(leaves), tuple(outs))

    vars(fused)["_run"] = run
    return fused
