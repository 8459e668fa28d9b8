"""A small library of GPU arrays, on the CUDA driver alone, so that it runs on the simulator too.

`Plain` has only `__dlpack__`. `Tensor` also has DLPack's C exchange API, with a current stream and an allocator.
"""

import contextlib
import ctypes as c
import functools
import itertools

import numpy as np

KINDS = {"i": 0, "u": 1, "f": 2}
CUDA = 2
# A capsule does not keep its name alive.
EXCHANGE_API, VERSIONED = b"dlpack_exchange_api", b"dltensor_versioned"


class Description(c.Structure):
    _fields_ = [
        *[("data", c.c_void_p), ("device_type", c.c_int32), ("device_id", c.c_int32), ("rank", c.c_int32)],
        *[("code", c.c_uint8), ("bits", c.c_uint8), ("lanes", c.c_uint16)],
        *[("shape", c.POINTER(c.c_int64)), ("strides", c.POINTER(c.c_int64)), ("byte_offset", c.c_uint64)],
    ]


class Managed(c.Structure):
    _fields_ = [
        *[("major", c.c_uint32), ("minor", c.c_uint32), ("manager", c.c_void_p)],
        *[("deleter", c.CFUNCTYPE(None, c.c_void_p)), ("flags", c.c_uint64), ("tensor", Description)],
    ]


@functools.cache
def library():
    return c.CDLL("libcuda.so.1")


def call(name, *arguments):
    status = getattr(library(), name)(*arguments)
    assert status == 0, f"{name} gave {status}"


def made_by(name, *arguments):
    handle = c.c_void_p()
    call(name, c.byref(handle), *arguments)
    return handle


@functools.cache
def start():
    """Whether there is a GPU."""
    try:
        call("cuInit", 0)
    except (OSError, AssertionError):
        return False
    call("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))
    return True


streams = [c.c_void_p()]
# The arrays that a consumer holds, by the address of their `Managed`.
lent = {}


@contextlib.contextmanager
def new_stream():
    streams.append(made_by("cuStreamCreate", 1))
    try:
        yield streams[-1]
    finally:
        call("cuStreamSynchronize", streams[-1])
        call("cuStreamDestroy_v2", streams.pop())


def capture(work):
    """Gives a function that launches the work again."""
    graph = c.c_void_p()
    call("cuStreamBeginCapture_v2", streams[-1], 0)
    try:
        work()
    finally:
        call("cuStreamEndCapture", streams[-1], c.byref(graph))
    executable = made_by("cuGraphInstantiateWithFlags", graph, c.c_uint64(0))
    return lambda: call("cuGraphLaunch", executable, streams[-1])


@c.CFUNCTYPE(None, c.c_void_p)
def give_back(address):
    del lent[address]


def capsule(pointer, name):
    new = c.pythonapi.PyCapsule_New
    new.restype, new.argtypes = c.py_object, [c.c_void_p, c.c_char_p, c.c_void_p]
    return new(pointer, name, None)


class Plain:
    """Row-major. Its memory is never freed."""

    def __init__(self, shape, code, bits):
        self.shape, self.code, self.bits, self.stream = tuple(shape), code, bits, streams[-1]
        self.size = int(np.prod(shape)) * bits // 8
        self.pointer = made_by("cuMemAlloc_v2", c.c_size_t(max(self.size, 1)))
        strides = [*itertools.accumulate(reversed(shape), lambda a, b: a * b, initial=1)][-2::-1]
        self.dims = [(c.c_int64 * len(shape))(*values) for values in (shape, strides)]
        self.description = Description(self.pointer, CUDA, 0, len(shape), code, bits, 1, *self.dims, 0)

    @classmethod
    def of(cls, host):
        return cls(host.shape, KINDS[host.dtype.kind], 8 * host.itemsize).fill(host)

    def fill(self, host):
        """Queues a copy from pinned memory, which the simulator makes only once something waits for it."""
        pinned = made_by("cuMemHostAlloc", c.c_size_t(max(self.size, 1)), 0)
        c.memmove(pinned, host.tobytes(), self.size)
        call("cuMemcpyHtoDAsync_v2", self.pointer, pinned, c.c_size_t(self.size), streams[-1])
        self.stream = streams[-1]
        return self

    def tobytes(self):
        """Waits for the current stream only."""
        host = c.create_string_buffer(self.size)
        call("cuMemcpyDtoHAsync_v2", host, self.pointer, c.c_size_t(self.size), streams[-1])
        call("cuStreamSynchronize", streams[-1])
        return host.raw

    def lend(self):
        managed = Managed(1, 1, None, give_back, 0, self.description)
        lent[c.addressof(managed)] = managed, self
        return c.addressof(managed)

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, *, stream, max_version):
        ready = made_by("cuEventCreate", 2)
        call("cuEventRecord", ready, self.stream)
        call("cuStreamWaitEvent", c.c_void_p(None if stream == 1 else stream), ready, 0)
        return capsule(self.lend(), VERSIONED)


def allocate(prototype, result, _context, _set_error):
    like = prototype.contents
    result[0] = Tensor(like.shape[: like.rank], like.code, like.bits).lend()
    return 0


def export(array, result):
    result[0] = array.lend()
    return 0


def adopt(address, result):
    array = lent.pop(address)[1]
    c.pythonapi.Py_IncRef(c.py_object(array))
    result[0] = id(array)
    return 0


def describe(array, result):
    result[0] = array.description
    return 0


def current_stream(_device_type, _device_id, result):
    result[0] = streams[-1].value
    return 0


OUT = c.POINTER(c.c_void_p)
FUNCTIONS = [
    c.CFUNCTYPE(c.c_int, c.POINTER(Description), OUT, c.c_void_p, c.c_void_p)(allocate),
    c.CFUNCTYPE(c.c_int, c.py_object, OUT)(export),
    c.CFUNCTYPE(c.c_int, c.c_void_p, OUT)(adopt),
    c.CFUNCTYPE(c.c_int, c.py_object, c.POINTER(Description))(describe),
    c.CFUNCTYPE(c.c_int, c.c_int32, c.c_int32, OUT)(current_stream),
]
# The version is 1.3, and there is no older table.
TABLE = (c.c_void_p * 7)(1 | 3 << 32, None, *(c.cast(function, c.c_void_p) for function in FUNCTIONS))
WITHOUT_DESCRIBE = (c.c_void_p * 7)(*TABLE[:5], None, TABLE[6])


class Tensor(Plain):
    __dlpack_c_exchange_api__ = capsule(c.addressof(TABLE), EXCHANGE_API)

    def __dlpack__(self, **_):
        raise AssertionError("the exchange API is the faster way")


class OwningTensor(Tensor):
    """It leaves out the one function that is optional."""

    __dlpack_c_exchange_api__ = capsule(c.addressof(WITHOUT_DESCRIBE), EXCHANGE_API)
