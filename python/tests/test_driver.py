"""The CUDA path, through a producer that needs only the driver. Each result must have the CPU's bits."""

import os
import signal
import time

import castiron
import numpy as np
import pytest
from castiron import Expr, Scheme, fuse, nn

HOST = np.random.default_rng(0).normal(size=(6, 64)).astype(np.float32)


@fuse
def add_and_norm(residual, x, eps):
    total = residual + x
    return total, total * ((total * total).mean(-1) + eps).rsqrt()


@pytest.mark.parametrize("kind", ["Tensor", "OwningTensor"])
def test_work_goes_to_the_current_stream(driver, kind):
    # Work on another stream would find the memory before the copy into it.
    for _ in range(2):
        with driver.new_stream():
            for offset in range(4):
                y = castiron.cast(getattr(driver, kind).of(HOST + offset), "f16", seed=1, offset=offset)
                assert type(y) is driver.Tensor
                assert y.tobytes() == castiron.cast(HOST + offset, "f16", seed=1, offset=offset).tobytes()


def test_a_producer_of_capsules_is_waited_for_and_gets_its_arrays_back(driver):
    with driver.new_stream():
        for offset in range(3):
            y = castiron.cast(driver.Plain.of(HOST + offset), "f16")
            assert (type(y), y.__dlpack_device__()) == (castiron.Array, (2, 0))
            np.testing.assert_array_equal(np.asarray(castiron.cast(y, "f64")), (HOST + offset).astype(np.float16))
    driver.call("cuCtxSynchronize")
    deadline = time.monotonic() + 30
    while driver.lent and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not driver.lent


def test_updates_lists_and_quantisers(driver):
    state, expected = [driver.Tensor.of(HOST * 0 + 1) for _ in range(3)], tuple(np.ones((3, 6, 64), np.float32))
    with driver.new_stream():
        driver.call("cuCtxSynchronize")
        x = driver.Tensor.of(HOST)
        for step in range(1, 5):
            for each, gradient in ((tuple(state), x), (expected, HOST)):
                nn.AdamW(0.1 / step, step).apply(each, gradient, out=each)
            assert [part.tobytes() for part in state] == [part.tobytes() for part in expected]
        norm = fuse(lambda items: (items * items).list_sum().sqrt())
        assert norm(state).tobytes() == norm(list(expected)).tobytes()
        for scheme in (Scheme.NVFP4.swizzled(), "mxfp8") * 3:
            q, on_host = castiron.quantize(x, scheme), castiron.quantize(HOST, scheme)
            assert (q.scales.tobytes(), q.dequantize().tobytes()) == (
                on_host.scales.tobytes(),
                on_host.dequantize().tobytes(),
            )


@pytest.mark.parametrize("warm_ups", [0, 1, 3])
def test_a_graph_captures_it(driver, warm_ups):
    norm, peak = fuse(add_and_norm.__wrapped__), fuse(lambda x: x / x.amax(0) / x.amax(1))
    with driver.new_stream():
        x, residual, y, z = (driver.Tensor.of(HOST) for _ in range(4))

        def step():
            norm(residual, x, 0.5, out=(residual, y))
            peak(y, out=z)

        for _ in range(warm_ups):
            step()
        launch, total = driver.capture(step), HOST
        residual.fill(HOST)
        for turn in range(2):
            x.fill(HOST + turn)
            launch()
            total, normed = add_and_norm(total, HOST + turn, 0.5)
            assert (residual.tobytes(), z.tobytes()) == (total.tobytes(), peak(normed).tobytes())


def test_errors(driver):
    x = driver.Tensor.of(HOST)
    with pytest.raises(ValueError, match="cuda:0 and on cpu"):
        add_and_norm(x, HOST, 0.5)
    with pytest.raises(RuntimeError, match="no_such"):
        fuse(lambda x: Expr.custom("no_such(x0)", "f32", x))(x)
    assert fuse(lambda x: Expr.custom("-x0", "f32", x))(x).tobytes() == (-HOST).tobytes()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_gets_an_error_on_the_gpu_and_works_on_the_cpu(driver):
    x = driver.Tensor.of(HOST)
    castiron.cast(x, "f16")
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            with pytest.raises(RuntimeError, match="does not survive a fork"):
                castiron.cast(x, "f16")
            status = int(castiron.cast(HOST, "f16").tobytes() != HOST.astype(np.float16).tobytes())
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
