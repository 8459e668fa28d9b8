"""Times the Python package beside PyTorch and ml_dtypes: `binding.py DEVICE THREADS`. See ../README.md."""

from __future__ import annotations

import importlib
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Call = Callable[[], Any]
# Well short of the driver's queue, so that no launch waits for the GPU.
BATCH = 64
TYPES = {"f32": "float32", "bf16": "bfloat16", "f8e4m3": "float8_e4m3fn"}


class Contest:
    """castiron's call, PyTorch's, and any other library's."""

    def __init__(self, device: str, threads: int) -> None:
        os.environ["RAYON_NUM_THREADS"] = str(threads)
        self.castiron, self.torch, self.ml_dtypes = map(importlib.import_module, ("castiron", "torch", "ml_dtypes"))
        self.torch.set_num_threads(threads)
        self.device, self.threads = device if device.startswith("cuda") else "cpu", threads
        self.calls: list[Call] = []
        self.times_the_host = False

    def small(self, name: str, length: int) -> list[Call]:
        castiron, torch, functional = self.castiron, self.torch, self.torch.nn.functional
        x = torch.randn(4, length // 4, device=self.device)
        y, weight, bounds = x.bfloat16(), x[0].clone(), itertools.cycle([1.5, 1.5, 2.5, 2.5])
        add, row_sums = castiron.fuse(lambda a, b: a + b), castiron.fuse(lambda a: a.sum(-1))
        rows = castiron.Scheme.fp8_by_division("f8e4m3", "row")

        def torch_fp8_rows() -> Any:
            scales = x.abs().amax(-1, True) / 448
            return (x / scales).to(torch.float8_e4m3fn), scales

        def our_fp8_rows() -> Any:
            quantized = castiron.quantize(x, rows)
            return quantized.elements, quantized.scales

        return {
            "cast": [lambda: castiron.cast(x, torch.bfloat16), lambda: x.to(torch.bfloat16)],
            "cast into": [lambda: castiron.cast(x, out=y), lambda: y.copy_(x)],
            "clip in place": [lambda: castiron.clip(x, -1, 1, out=x), lambda: torch.clamp(x, -1, 1, out=x)],
            "clip to changing bounds": [
                lambda: castiron.clip(x, -1, next(bounds)),
                lambda: torch.clamp(x, -1, next(bounds)),
            ],
            "add": [lambda: add(x, weight), lambda: x + weight],
            "sum": [lambda: row_sums(x), lambda: x.sum(-1, True)],
            "rms_norm": [
                lambda: castiron.nn.rms_norm(x, weight, 1e-5),
                lambda: functional.rms_norm(x, [length // 4], weight, 1e-5),
            ],
            "softmax": [lambda: castiron.nn.softmax(x, -1), lambda: x.softmax(-1)],
            "quantize fp8 row": [our_fp8_rows, torch_fp8_rows],
        }[name]

    def large(self, source: str, target: str, length: int) -> list[Call]:
        """Each casts into a destination that exists."""
        torch, numpy = self.torch, importlib.import_module("numpy")
        x = torch.randn(1 << 10, device=self.device).to(getattr(torch, TYPES[source])).repeat(length >> 10)
        y = torch.empty(length, dtype=getattr(torch, TYPES[target]), device=self.device)
        calls = [lambda: self.castiron.cast(x, out=y), lambda: y.copy_(x)]
        if self.device == "cpu" and self.threads == 1:
            host_x, host_y = (it.view(torch.uint8).numpy().view(TYPES[name]) for it, name in ((x, source), (y, target)))
            calls.append(lambda: numpy.copyto(host_y, host_x, casting="unsafe"))
        return calls

    def setup(self, length: int, name: str) -> str:
        self.calls = []
        _, kind, work = name.split(" ", 2)
        self.times_the_host = kind == "call"
        source, _, target = work.partition(" to ")
        self.calls = self.small(work, length) if self.times_the_host else self.large(source, target, length)
        # The third call is the first warm one.
        for _ in range(3):
            ours, theirs = (self.sample(call()) for call in self.calls[:2])
            self.torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        return " ".join(["ml_dtypes"][: len(self.calls) - 2])

    def sample(self, results: Any) -> list[Any]:
        """Copies the start of each result, which it then spoils, so that the next contender must write it again."""
        results = results if isinstance(results, tuple) else [results]
        samples = [result.flatten()[:4096].double() for result in results]
        if not self.times_the_host:
            results[0].view(self.torch.uint8).zero_()
        return samples

    def time(self, count: int, who: str) -> str:
        call, seconds = self.calls[int(who)], 0.0
        for done in range(0, count, BATCH):
            self.wait()
            started = time.perf_counter()
            for _ in range(min(BATCH, count - done)):
                call()
            if not self.times_the_host:
                self.wait()
            seconds += time.perf_counter() - started
        return repr(seconds)

    def wait(self) -> None:
        if self.device != "cpu":
            self.torch.cuda.synchronize(self.device)


def reply(text: str) -> None:
    print(f"\n= {' '.join(text.split())}", flush=True)


def main() -> None:
    try:
        contest = Contest(sys.argv[1], int(sys.argv[2]))
    except ImportError as missing:
        return reply(f"failed {missing}")
    reply("ok")
    for line in sys.stdin:
        verb, number, rest = line.rstrip("\n").split(" ", 2)
        try:
            reply(f"ok {getattr(contest, verb)(int(number), rest)}")
        except Exception as error:  # noqa: BLE001 - the harness reports it
            reply(f"failed {type(error).__name__}: {str(error)[:200]}")


if __name__ == "__main__":
    main()
