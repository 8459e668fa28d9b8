"""Serves the benchmark's Python peers: `serve.py DEVICE THREADS LIBRARY...`. See ../README.md."""

from __future__ import annotations

import importlib
import itertools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

try:
    from work import CannotError, Library, Work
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

    def setup(self, request: str) -> str:
        # The old calls hold the old buffers.
        work, self.calls = Work(request), iter(())
        calls = self.library.calls(work)
        result = calls[0]()
        self.calls = itertools.cycle(calls)
        return b"".join(self.library.window(work, result, start, end) for start, end in work.windows).hex()

    def time(self, count: str) -> str:
        def run() -> None:
            for call in itertools.islice(self.calls, int(count)):
                call()

        return repr(self.library.seconds(run))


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
            reply(f"ok {(contenders[name].setup if verb == 'setup' else contenders[name].time)(request)}")
        except CannotError:
            reply("cannot")
        except Exception as error:  # noqa: BLE001 - the harness reports it
            reply(f"failed {type(error).__name__}: {str(error)[:200]}")


if __name__ == "__main__":
    main()
