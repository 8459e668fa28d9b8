"""What the harness asks for, and what a library must offer to take part."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

CLIP_BOUNDS = (-1, 3)
FUSED_SCALE = 0.75
FUSED_LIMIT = 240.0
EPSILON = 1e-5
LARGEST_FP8 = 448.0

# castiron's names, and the one that NumPy, ml_dtypes and PyTorch share.
DTYPES = {
    "bool": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e4m3fnuz": "float8_e4m3fnuz",
    "f8e5m2fnuz": "float8_e5m2fnuz",
    "f8e8m0": "float8_e8m0fnu",
    "f6e2m3": "float6_e2m3fn",
    "f6e3m2": "float6_e3m2fn",
}


class CannotError(Exception):
    """The library has no such operation or type."""


@dataclass(frozen=True)
class View:
    """Elements of a buffer."""

    offset: int
    strides: list[int]


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]


def windows_in(text: str) -> list[tuple[int, int]]:
    return list(zip(numbers(text)[::2], numbers(text)[1::2], strict=True))


class Work:
    """The fields of a `setup` request."""

    def __init__(self, request: str) -> None:
        self.op, self.source, self.target, shape, inputs, slots, slot_bytes, windows, pattern = request.split(" ", 8)
        self.shape = numbers(shape)
        self.inputs = [View(offset, strides) for offset, *strides in map(numbers, inputs.split("/"))]
        dense = [int(np.prod(self.shape[axis + 1 :])) for axis in range(len(self.shape))]
        self.output = View(self.inputs[0].offset, dense)
        self.slots, self.slot_bytes = int(slots), int(slot_bytes)
        self.windows = windows_in(windows)
        self.pattern = Path(pattern)


class Step:
    """The fields of a `step` request."""

    def __init__(self, request: str) -> None:
        self.op, operands, slots, windows, folder = request.split(" ", 4)
        fields = (operand.split(":") for operand in operands.split("/"))
        self.operands = [(dtype, numbers(shape), Path(folder, str(at))) for at, (dtype, shape) in enumerate(fields)]
        self.slots, self.windows = int(slots), windows_in(windows)


Array = TypeVar("Array")


class Buffers(Generic[Array]):
    """A source full of the pattern, and a target. They are kept from row to row, as the harness keeps its own."""

    def __init__(self, allocate: Callable[[int], Array], upload: Callable[[Any], Array]) -> None:
        self.allocate, self.upload = allocate, upload
        self.pair: list[Any] = []
        self.filled = (Path(), 0)

    def holding(self, work: Work) -> list[Array]:
        size = work.slots * work.slot_bytes
        if not self.pair or len(self.pair[0]) < size:
            self.pair, self.filled = [], (Path(), 0)
            self.pair = [self.allocate(size), self.allocate(size)]
        if self.filled[0] != work.pattern or self.filled[1] < size:
            source, period = self.pair[0], np.fromfile(work.pattern, np.uint8)
            copies, rest = divmod(size, len(period))
            source[: size - rest].reshape(copies, len(period))[...] = self.upload(period)
            source[size - rest : size] = self.upload(period[:rest])
            self.filled = (work.pattern, size)
        self.pair[1][: work.slot_bytes] = 0xA5
        return self.pair


def aligned(size: int) -> Any:
    """Host bytes that start a huge page. NumPy asks the system for those."""
    page = 2 << 20
    memory = np.empty(size + page, np.uint8)
    start = -memory.ctypes.data % page
    return memory[start : start + size]


HOST_BUFFERS = Buffers(aligned, lambda array: array)


class Library:
    """One peer."""

    version: str

    def calls(self, work: Work) -> list[Callable[[], Any]]:
        """For each slot, a function that does the work there and returns the row-major result."""
        raise NotImplementedError

    def step_calls(self, step: Step) -> list[Callable[[], Any]]:
        """The same for a step."""
        raise CannotError

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """A function that replays what `run` launches."""
        raise CannotError

    def compared(self, result: Any) -> Any:
        """The part of a call's result that is held to the definition."""
        return result

    def window(self, target: str, result: Any, start: int, end: int) -> bytes:
        """The bytes of some of a result's elements. `target` names their type, unless it is a step's."""
        raise NotImplementedError

    def seconds(self, run: Callable[[], None]) -> float:
        started = time.perf_counter()
        run()
        return time.perf_counter() - started
