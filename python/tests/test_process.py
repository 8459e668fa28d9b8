"""Threads, forks, the command, and what importing costs."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import castiron
import numpy as np
import pytest
from support import run_python


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    """In the package's own folder, a new process would import its source and not what is installed."""
    monkeypatch.chdir(tmp_path)


def test_importing_needs_no_framework():
    assert run_python("import castiron, sys; print({'numpy', 'torch', 'jax', 'cupy'} & set(sys.modules))") == "set()"


def test_the_command():
    command = [sys.executable, "-m", "castiron"]
    assert subprocess.check_output([*command, "--version"], text=True) == f"castiron {castiron.__version__}\n"
    refused = subprocess.run([*command, "--no-such-option"], capture_output=True, text=True, check=False)
    assert (refused.returncode, "--no-such-option" in refused.stderr) == (2, True)


def test_long_work_releases_the_gil():
    x, started, is_over = np.zeros(1 << 22), threading.Event(), False
    sine, seen = castiron.fuse(lambda x: x.sin()), []
    for _ in range(2):
        sine(x, out=x)
    watcher, interval = (
        threading.Thread(target=lambda: started.wait() and seen.append(is_over)),
        sys.getswitchinterval(),
    )
    # No thread is then made to give up the GIL.
    sys.setswitchinterval(1000)
    try:
        watcher.start()
        started.set()
        for _ in range(200):
            if not seen:
                sine(x, out=x)
        is_over = True
        watcher.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen == [False]


def test_threads_share_a_function():
    scale, x = castiron.fuse(lambda x, factor: x * factor), np.ones(1 << 16, np.int32)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda factor: int(scale(x, factor).sum()) >> 16, range(200))) == list(range(200))


def test_no_array_is_kept():
    x = np.ones(4)
    references = [weakref.ref(castiron.quantize(x, "mxfp8").elements) for _ in range(3)] + [weakref.ref(x)]
    del x
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not fork")
def test_a_forked_worker_works_while_its_parent_does():
    code = """
        import os, signal, threading
        import castiron, numpy as np

        x, stop = np.ones(1 << 19, np.float32), threading.Event()
        work = lambda: castiron.quantize(x, "nvfp4").dequantize().sum() == x.size and castiron.cast(x, "f16").all()
        assert work()

        def busy():
            while not stop.is_set():
                work()

        thread = threading.Thread(target=busy)
        thread.start()
        statuses = []
        for _ in range(4):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if work() else 1)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        print(set(statuses))
    """
    assert run_python(code) == "{0}"


def test_everything_public_has_a_docstring():
    values = [getattr(module, name) for module in (castiron, castiron.nn) for name in module.__all__]
    for kind in [value for value in values if isinstance(value, type)]:
        values += [getattr(kind, name) for name in vars(kind) if name[0] != "_" and callable(getattr(kind, name))]
    assert [value for value in values if not value.__doc__] == []
