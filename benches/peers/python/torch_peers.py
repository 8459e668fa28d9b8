"""PyTorch, eager and compiled, and torchao's quantisers."""

from __future__ import annotations

import importlib
import math
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_functions import FUNCTIONS, STEPS, fused_adamw
from work import (
    CLIP_BOUNDS,
    DTYPES,
    FUSED_LIMIT,
    FUSED_SCALE,
    HOST_BUFFERS,
    Buffers,
    CannotError,
    Library,
    Step,
    View,
    Work,
)


def dtype(name: str) -> torch.dtype:
    found = getattr(torch, DTYPES.get(name, "missing"), None)
    if not isinstance(found, torch.dtype):
        raise CannotError
    return found


@cache
def gpu_buffers(device: torch.device) -> Buffers[torch.Tensor]:
    return Buffers(
        lambda size: torch.empty(size, dtype=torch.uint8, device=device),
        lambda array: torch.from_numpy(array).to(device),
    )


class Eager(Library):
    """The fewest kernels that eager mode allows, into buffers that exist already."""

    def __init__(self, device: str, threads: int) -> None:
        self.device, self.threads, self.version = torch.device(device), threads, str(torch.__version__)
        torch.set_num_threads(threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def operations(self, work: Work) -> dict[str, Callable[..., Any]]:
        """Functions of the output and the inputs."""
        source, target, aten = dtype(work.source), dtype(work.target), torch.ops.aten
        spare = torch.empty(work.shape if work.op == "scale_clip_cast" else 0, dtype=source, device=self.device)
        return {
            **dict.fromkeys(FUNCTIONS, lambda _, *inputs: FUNCTIONS[work.op](*inputs)),
            **dict.fromkeys(
                ["add", "div", "exp", "tanh", "sigmoid"], lambda out, *inputs: getattr(torch, work.op)(*inputs, out=out)
            ),
            "relu": lambda out, x: torch.clamp_min(x, 0, out=out),
            "softmax": lambda out, x: aten.softmax.int_out(x, 1, out=out),
            "cast": torch.Tensor.copy_,
            "cast_to_new": lambda _, x: x.to(target),
            "clip": lambda out, x: torch.clamp(x, *CLIP_BOUNDS, out=out),
            "scale_clip_cast": lambda out, x: out.copy_(
                torch.mul(x, FUSED_SCALE, out=spare).clamp_(-FUSED_LIMIT, FUSED_LIMIT)
            ),
            "mul_add": lambda out, a, b, c: torch.addcmul(c, a, b, out=out),
            "geglu": lambda out, a, b: aten.gelu.out(a, out=out).mul_(b),
            "silu_mul": lambda out, a, b: aten.silu.out(a, out=out).mul_(b),
            "gelu": lambda out, x: aten.gelu.out(x, out=out),
        }

    def calls(self, work: Work) -> list[Callable[[], Any]]:
        operation = self.operations(work).get(work.op)
        if operation is None:
            raise CannotError
        if self.device.type == "cuda":
            source, target = gpu_buffers(self.device).holding(work)
        else:
            source, target = map(torch.from_numpy, HOST_BUFFERS.holding(work))

        def typed(buffer: torch.Tensor, slot: int, name: str, view: View) -> torch.Tensor:
            elements = buffer[slot * work.slot_bytes :][: work.slot_bytes].view(dtype(name))
            return elements.as_strided(work.shape, view.strides, elements.storage_offset() + view.offset)

        return [
            partial(
                operation,
                typed(target, slot, work.target, work.output) if work.target in DTYPES else None,
                *(typed(source, slot, work.source, view) for view in work.inputs),
            )
            for slot in range(work.slots)
        ]

    def operands(self, step: Step) -> list[Any]:
        """A new set. Those of a list are cut into tensors, each with a buffer of its own."""

        def operand(name: str, shape: list[int], pattern: Path) -> torch.Tensor:
            period = torch.from_numpy(np.fromfile(pattern, np.uint8)).to(self.device)
            size = math.prod(shape) * dtype(name).itemsize
            return period.repeat(math.ceil(size / len(period)))[:size].view(dtype(name)).reshape(shape).clone()

        operands = [operand(*fields) for fields in step.operands]
        if step.op != "adamw_list":
            return operands
        sizes = operands.pop(1).tolist()
        return [[part.clone() for part in torch.split(whole, sizes)] for whole in operands]

    def step_calls(self, step: Step) -> list[Callable[[], Any]]:
        def call(operands: list[Any]) -> Callable[[], Any]:
            if step.op == "adamw":
                return fused_adamw(*([operand] for operand in operands), is_clipped=False)
            if step.op == "adamw_list":
                return fused_adamw(*operands, is_clipped=True)
            return partial(STEPS[step.op], *operands)

        return [call(self.operands(step)) for _ in range(step.slots)]

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return graph.replay

    def compared(self, result: Any) -> Any:
        if isinstance(result, list):
            return torch.cat(result)
        return result[0] if isinstance(result, tuple) else result

    def window(self, target: str, result: Any, start: int, end: int) -> bytes:
        bits = 4 if target == "f4e2m1" else 8 * result.element_size()
        return bytes(result.reshape(-1).view(torch.uint8)[start * bits // 8 : end * bits // 8].cpu().numpy().tobytes())

    def seconds(self, run: Callable[[], None]) -> float:
        if self.device.type == "cpu":
            seconds = super().seconds(run)
            if self.threads > 1:
                # OpenMP's threads spin for a while, which would slow the next contender.
                time.sleep(0.02)
            return seconds
        event: Any = torch.cuda.Event
        start, stop = event(enable_timing=True), event(enable_timing=True)
        start.record()
        run()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of the inputs, compiled for their shapes. Its result comes from PyTorch's caching allocator."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


class Compiled(Eager):
    def operations(self, work: Work) -> dict[str, Callable[..., Any]]:
        target = dtype(work.target)
        functions = {**FUNCTIONS, "cast": lambda x: x.to(target, copy=True, memory_format=torch.contiguous_format)}
        if work.op not in functions:
            raise CannotError
        kernel = compiled(functions[work.op])
        return {work.op: lambda _, *inputs: kernel(*inputs)}

    def step_calls(self, step: Step) -> list[Callable[[], Any]]:
        kernel = compiled(STEPS[step.op])
        return [partial(kernel, *self.operands(step)) for _ in range(step.slots)]


class TorchAO(Eager):
    """The reference quantisers: eager on the CPU, and compiled on a GPU, as torchao advises."""

    def __init__(self, device: str, threads: int) -> None:
        super().__init__(device, threads)
        self.version = importlib.import_module("torchao").__version__
        self.to_mx = importlib.import_module("torchao.prototype.mx_formats.mx_tensor").to_mx

    def operations(self, work: Work) -> dict[str, Callable[..., Any]]:
        if work.op != "quantize_mx":
            raise CannotError
        element = torch.float4_e2m1fn_x2 if work.target == "f4e2m1" else dtype(work.target)

        def to_mx(x: torch.Tensor) -> Any:
            return self.to_mx(x, element, 32)

        quantize = compiled(to_mx) if self.device.type == "cuda" else to_mx
        return {work.op: lambda _, x: quantize(x)[1]}
