"""Serves the benchmark's Python peers: `serve.py DEVICE THREADS LIBRARY...`. See ../README.md."""

from __future__ import annotations

import importlib
import itertools
import logging
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

try:
    from work import CannotError, Library, Step, Work
except ImportError as missing:
    print(f"= lack {', '.join(sys.argv[3:])}: {missing}; run `pip install numpy`\n= ready")
    sys.exit()

# The module and class of each library, and what to install.
LIBRARIES = {
    "numpy": ("array_peers", "NumPy", "numpy ml_dtypes"),
    "cupy": ("array_peers", "CuPy", "cupy-cuda13x"),
    "torch": ("torch_peers", "Eager", "torch"),
    "torch.compile": ("torch_peers", "Compiled", "torch"),
    "torchao": ("torch_peers", "TorchAO", "torch torchao"),
}


def reply(text: str) -> None:
    print(f"\n= {' '.join(text.split())}", flush=True)


class Contender:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.calls: Iterator[Callable[[], Any]] = iter(())
        # Once it is captured: a function that replays the graph, and how many calls that holds.
        self.graph: tuple[Callable[[], None], int] | None = None

    def setup(self, request: str) -> str:
        work = Work(request)
        return self.start(lambda: self.library.calls(work), work.target, work.windows)

    def step(self, request: str) -> str:
        step = Step(request)
        return self.start(lambda: self.library.step_calls(step), "", step.windows)

    def start(self, make: Callable[[], list[Callable[[], Any]]], target: str, windows: list[tuple[int, int]]) -> str:
        # The old calls hold the old buffers.
        self.calls, self.graph = iter(()), None
        calls = make()
        result = self.library.compared(calls[0]())
        self.calls = itertools.cycle(calls)
        return b"".join(self.library.window(target, result, start, end) for start, end in windows).hex()

    def run(self, count: int) -> None:
        for call in itertools.islice(self.calls, count):
            call()

    def capture(self, count: str) -> str:
        # Whatever is compiled or tuned on first use must be so by then, in every slot.
        self.run(int(count))
        self.graph = self.library.capture(lambda: self.run(int(count))), int(count)
        return ""

    def time(self, count: str) -> str:
        if self.graph is None:
            return repr(self.library.seconds(lambda: self.run(int(count))))
        replay, calls = self.graph
        replays = math.ceil(int(count) / calls)

        def run() -> None:
            for _ in range(replays):
                replay()

        return repr(self.library.seconds(run) * int(count) / (replays * calls))


def main() -> None:
    device, threads, *names = sys.argv[1:]
    logging.disable(logging.WARNING)
    contenders = {}
    for name in names:
        module, class_name, packages = LIBRARIES[name]
        try:
            library = getattr(importlib.import_module(module), class_name)(device, int(threads))
        except Exception as error:  # noqa: BLE001 - whatever is wrong with one library, the others can run
            reply(f"lack {name}: {str(error)[:200]}; run `pip install {packages}`")
        else:
            contenders[name] = Contender(library)
            reply(f"have {name} {library.version}")
    reply("ready")
    for line in sys.stdin:
        verb, name, request = line.rstrip("\n").split(" ", 2)
        try:
            reply(f"ok {getattr(contenders[name], verb)(request)}")
        except CannotError:
            reply("cannot")
        except Exception as error:  # noqa: BLE001 - the harness reports it
            reply(f"failed {type(error).__name__}: {str(error)[:200]}")


if __name__ == "__main__":
    main()
