"""NumPy with ml_dtypes, and CuPy, which has the same interface."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from work import CLIP_BOUNDS, DTYPES, FUSED_LIMIT, FUSED_SCALE, HOST_BUFFERS, Buffers, CannotError, Library, View, Work


class NumPy(Library):
    def __init__(self, _device: str, _threads: int) -> None:
        self.xp: Any = np
        self.buffers = HOST_BUFFERS
        self.version = f"{np.__version__} with ml_dtypes {importlib.import_module('ml_dtypes').__version__}"
        np.seterr(all="ignore")

    def dtype(self, name: str) -> np.dtype[Any]:
        if name not in DTYPES:
            raise CannotError
        return np.dtype(DTYPES[name])

    def view(self, buffer: Any, start: int, shape: list[int], dtype: np.dtype[Any], strides: list[int]) -> Any:
        return np.ndarray(shape, dtype, buffer, start, strides)

    def operation(self, work: Work) -> Callable[..., Any]:
        """A function of the output and the inputs. Temporaries are made once, here."""
        xp, scalar, target = self.xp, self.dtype(work.source).type, self.dtype(work.target)
        spare = xp.empty(work.shape, scalar) if work.op == "scale_clip_cast" else None

        def cast(out: Any, x: Any) -> Any:
            xp.copyto(out, x, casting="unsafe")
            return out

        def scale_clip_cast(out: Any, x: Any) -> Any:
            xp.multiply(x, scalar(FUSED_SCALE), out=spare)
            return cast(out, xp.clip(spare, scalar(-FUSED_LIMIT), scalar(FUSED_LIMIT), out=spare))

        operations: dict[str, Callable[..., Any]] = {
            "cast": cast,
            "cast_to_new": lambda _, x: x.astype(target),
            "clip": lambda out, x: xp.clip(x, *map(scalar, CLIP_BOUNDS), out=out),
            "scale_clip_cast": scale_clip_cast,
            "mul_add": lambda out, a, b, row: xp.add(xp.multiply(a, b, out=out), row, out=out),
        }
        if work.op not in operations:
            raise CannotError
        return operations[work.op]

    def calls(self, work: Work) -> list[Callable[[], Any]]:
        operation = self.operation(work)
        source, target = self.buffers.holding(work)

        def typed(buffer: Any, slot: int, name: str, view: View) -> Any:
            dtype = self.dtype(name)
            start = slot * work.slot_bytes + view.offset * dtype.itemsize
            return self.view(buffer, start, work.shape, dtype, [stride * dtype.itemsize for stride in view.strides])

        return [
            partial(
                operation,
                typed(target, slot, work.target, work.output),
                *(typed(source, slot, work.source, view) for view in work.inputs),
            )
            for slot in range(work.slots)
        ]

    def window(self, target: str, result: Any, start: int, end: int) -> bytes:
        return bytes(result.reshape(-1)[start:end].tobytes())


class CuPy(NumPy):
    def __init__(self, device: str, _threads: int) -> None:
        self.xp = cupy = importlib.import_module("cupy")
        cupy.cuda.Device(int(device.partition(":")[2] or 0)).use()
        self.buffers = Buffers(lambda size: cupy.empty(size, np.uint8), cupy.asarray)
        self.version = cupy.__version__

    def dtype(self, name: str) -> np.dtype[Any]:
        if name == "bf16" and int(self.version.split(".")[0]) >= 14:
            importlib.import_module("ml_dtypes")  # It teaches NumPy the name.
        elif name == "bf16" or name.startswith(("f8", "f6e")):
            raise CannotError
        return super().dtype(name)

    def view(self, buffer: Any, start: int, shape: list[int], dtype: np.dtype[Any], strides: list[int]) -> Any:
        return self.xp.ndarray(tuple(shape), dtype, memptr=buffer.data + start, strides=tuple(strides))

    def seconds(self, run: Callable[[], None]) -> float:
        start, stop = self.xp.cuda.Event(), self.xp.cuda.Event()
        start.record()
        run()
        stop.record()
        stop.synchronize()
        return float(self.xp.cuda.get_elapsed_time(start, stop)) / 1e3
