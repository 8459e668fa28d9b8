"""The tests use the devices that they find. `CASTIRON_DEVICES=cpu,cuda` names them, and then a missing one fails."""

import functools
import os

import pytest

# JAX would otherwise take most of a GPU's memory in each process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
NAMED = os.environ.get("CASTIRON_DEVICES")


def require(device, is_present=lambda: True):
    if NAMED is not None and device not in NAMED.split(","):
        pytest.skip(f"CASTIRON_DEVICES leaves out {device}")
    if not is_present():
        (pytest.skip if NAMED is None else pytest.fail)(f"there is no {device} device")


@functools.cache
def torch_has_cuda():
    import torch

    return torch.cuda.is_available()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """One of PyTorch's."""
    import torch

    require(request.param, lambda: request.param == "cpu" or torch_has_cuda())
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def gpu():
    """For tests that need PyTorch to have one."""
    require("cuda", torch_has_cuda)


@pytest.fixture
def driver():
    """The tests' own producer, on a GPU or the simulator."""
    import producer

    require("cuda", producer.start)
    return producer
